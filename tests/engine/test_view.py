"""The read-only view of a chunk, against the ledger and against the public getters."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import epviz
from epviz import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine import chunks as operations
from epviz.engine.errors import Violation
from epviz.engine.view import ChunkView, agents_in, lives_of
from tests.engine.support import EVERYTHING, scenario, scenario_chunks, single, snapshot
from tests.scripts import Ledger, plain, play, play_chunks, rows, scripts

backends = pytest.mark.parametrize("backend", ["lists", "numpy", "tensors", "cpu"])
law = settings(max_examples=15)
SCRIPTS = scripts(min_steps=3) | scripts(patterns=("turns", "sparse"), min_steps=5)


def some_chunks(data, script, backend):
    """The whole episode, a slice of it, and a runner's chunks."""
    whole, lookback = play(script, backend=backend), data.draw(st.integers(0, 3))
    start, stop = sorted(data.draw(st.integers(0, len(script))) for _ in range(2))
    keep = data.draw(st.booleans())
    part = whole.slice(slice(start, stop), len_lookback_buffer=lookback, keep_crossing=keep)
    cuts = [min(start, len(script) - Ledger(script).done)]
    return [whole, part, *play_chunks(script, backend=backend, cuts=cuts, lookback=lookback)]


def listed(column):
    return rows(column.read(0, len(column)))


def check_clocks(agent, ledger):
    chunk, times = agent.chunk, list(ledger.seen[agent.id])
    held = {agent_t: times[agent_t] for agent_t in agent.held}
    assert agent.observed_at().tolist() == [agent.env_t(t) for t in held] == list(held.values())
    assert agent.observed_at(agent.steps).tolist() == [held[t] for t in agent.steps]
    assert [agent.time_of(t) for t in range(agent.held.stop)] == times[: agent.held.stop]
    assert agent.time_of(agent.held.stop) is None
    assert list(agent.shown) == [t for t in held if held[t] >= chunk.start - chunk.lookback]
    assert agent.acted_at().tolist() == [list(ledger.acted[agent.id])[t] for t in agent.acted]
    for env_t in range(-1, chunk.stop + 1):
        assert agent.step_at(env_t) == next((t for t in held if held[t] == env_t), None)
        assert agent.last_step_by(env_t) == max((t for t in held if held[t] <= env_t), default=None)
        after = [t for t in held if held[t] >= env_t]
        assert agent.next_steps([env_t]).tolist() == [min(after, default=agent.held.stop)]
        assert list(agent.steps_within(env_t, env_t + 1)) == [
            t for t in after if held[t] <= env_t + 1
        ]
        assert agent.ended_by(env_t) == ledger.ended_by(agent.id, env_t)
    last = ledger.last_seen(agent.id, chunk.start)
    crosses = last not in (None, chunk.start) and not ledger.ended_by(agent.id, chunk.start)
    assert agent.crossing == (times.index(last) if crosses else None)
    assert agent.waiting == (ledger.waiting(agent.id, chunk.stop) is not None)


def check_values(agent, ledger):
    for t in ledger.transitions(agent.id)[agent.held.start : max(agent.held.stop - 1, 0)]:
        at = t.agent_t
        assert plain((agent.observations[at], agent.infos[at])) == (t.observation, t.info)
        assert plain((agent.actions[at], agent.outputs_at(at))) == (t.action, t.extras)
        assert plain({key: values[at] for key, values in agent.outputs.items()}) == t.extras
        assert plain(agent.reward(at)) == agent.payments_for(at).total() == t.reward


def check_payments(agent, ledger):
    chunk, paid = agent.chunk, ledger.paid[agent.id]
    own = agent.payments.between(chunk.start, None)
    expected = {t: reward for t, reward in paid.items() if chunk.start < t <= chunk.stop}
    assert dict(zip(own.env_t.tolist(), own.amounts.tolist(), strict=True)) == expected
    assert plain(list(own)) == listed(own.column()) == list(expected.values())
    assert len(own.between(None, chunk.start + 1)) == (chunk.start + 1 in expected)
    assert agent.counted.total() == ledger.counted(agent.id, chunk.start, chunk.stop)


@backends
@law
@given(script=SCRIPTS, data=st.data())
def test_it_shows_what_the_env_emitted(backend, script, data):
    ledger = Ledger(script)
    for chunk in map(ChunkView, some_chunks(data, script, backend)):
        paid = sum(ledger.paid_between(a, chunk.start, chunk.stop) for a in script.agents)
        assert chunk.paid() == paid
        assert [agent.index for agent in chunk.agents.values()] == list(range(len(chunk.agents)))
        for agent in chunk.agents.values():
            check_clocks(agent, ledger)
            check_values(agent, ledger)
            check_payments(agent, ledger)


def check_against_getters(agent, episode):
    steps, shown, device = agent.steps, agent.shown, agent.device
    assert (agent.t_started, len(steps)) == (episode.t_started, len(episode))
    observations = rows(episode.get_observations(**EVERYTHING))
    assert listed(agent.observations.column(shown.start, shown.stop)) == observations
    assert rows(agent.observations.batch(shown.start, shown.stop, device)) == observations
    assert plain(list(agent.infos))[-len(shown) :] == plain(episode.get_infos(**EVERYTHING))
    assert listed(agent.actions.column(steps.start, steps.stop)) == rows(episode.get_actions())
    assert listed(agent.rewards(steps.start, steps.stop)) == rows(episode.get_rewards())
    for key, values in agent.outputs.items():
        found = listed(values.column(steps.start, steps.stop))
        assert found == rows(episode.get_extra_model_outputs(key))


@backends
@law
@given(script=SCRIPTS, data=st.data())
def test_it_agrees_with_the_getters_on_our_chunks_and_on_rllibs(backend, script, data):
    ours = some_chunks(data, script, backend)
    for episode in [*ours, *epviz.from_rllib(epviz.to_rllib(ours))]:
        chunk = ChunkView(episode)
        assert (chunk.start, chunk.stop) == (episode.env_t_started, episode.env_t)
        assert (len(chunk), chunk.is_done) == (len(episode), episode.is_done)
        assert list(chunk.violations) == episode.violations
        for agent in chunk.agents.values():
            assert plain(agent.hanging_begin) == plain(episode.hanging_begin.get(agent.id))
            assert plain(agent.hanging_end) == plain(episode.hanging_end.get(agent.id))
        for agent_id, part in episode.agent_episodes.items():
            check_against_getters(chunk.agents[agent_id], part)
            check_against_getters(ChunkView(part).agents[agent_id], part)


def spoil(value):
    """Writes into a value in every way that it allows."""
    if isinstance(value, torch.Tensor):
        value.zero_()
    elif isinstance(value, np.ndarray):
        if value.flags.writeable:
            value[...] = 0
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            spoil(part)
        if not isinstance(value, tuple):
            value.clear()


def spoil_column(column, backend):
    if len(column):
        spoil(column.take(np.arange(len(column))))
        if backend != "cpu":  # A range of packed tensors is a view, and torch cannot lock one.
            spoil(column.read(0, len(column)))
        column.assign([0], [column.item(len(column) - 1)])
        column.join(column.window(0, 1))


@backends
@law
@given(script=SCRIPTS, data=st.data())
def test_nothing_that_it_hands_out_changes_the_episode(backend, script, data):
    for episode in some_chunks(data, script, backend)[:2]:
        before = snapshot(episode)
        for agent in ChunkView(episode).agents.values():
            spoil([agent.observed_at(), agent.acted_at(), agent.hanging_begin, agent.hanging_end])
            spoil([agent.payments.env_t, agent.payments.amounts, list(agent.payments)])
            spoil([(agent.reward(t), agent.outputs_at(t)) for t in agent.acted])
            spoil_column(agent.payments.column(), backend)
            spoil_column(agent.rewards(agent.steps.start, agent.steps.stop), backend)
            for values in (agent.observations, agent.infos, agent.actions, *agent.outputs.values()):
                spoil([list(values), [values[t] for t in values.steps]])
                spoil_column(values.column(values.steps.start, values.steps.stop), backend)
            agent.outputs.clear()
        assert snapshot(episode) == before


def test_its_attributes_cannot_be_set():
    chunk = ChunkView(scenario("turns"))
    for owner, name in ((chunk, "start"), (chunk, "provenance"), (chunk.agents["x"], "end")):
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)
    with pytest.raises(TypeError):
        chunk.agents["y"] = None


def test_recorded_model_inputs_come_as_copies():
    episode = scenario("turns")
    episode._window.tracks["x"].inputs[2] = {"obs": [1]}
    agent = ChunkView(episode).agents["x"]
    agent.inputs[2]["obs"].clear()
    assert (dict(agent.inputs), 3 in agent.inputs) == ({2: {"obs": [1]}}, False)


def test_agent_steps_can_be_negative():
    data = {"observations": [5, 6, 7, 8], "actions": [1, 2, 3], "rewards": [0.5, 1.5, 2.5]}
    episode = SingleAgentEpisode(**data, len_lookback_buffer=2, agent_id="solo")
    agent = ChunkView(episode).agents["solo"]
    assert (agent.held, agent.acted, agent.steps) == (range(-2, 2), range(-2, 1), range(1))
    assert (agent.step_at(-1), agent.last_step_by(-2), agent.last_step_by(-3)) == (-1, -2, None)
    assert (agent.observations[-1], agent.actions[-2], agent.reward(-1)) == (6, 1, 1.5)
    assert agent.observations.batch(-2, 0, None).tolist() == [5, 6]
    assert listed(agent.rewards(-1, 1)) == [1.5, 2.5]


def test_a_step_that_is_not_held_is_refused():
    agent = ChunkView(single([5, 6, 7, 8]).to_numpy()[1:2]).agents[None]
    reads = [
        *(lambda: agent.observations[0], lambda: agent.observations[3], lambda: agent.env_t(-1)),
        *(lambda: agent.actions.batch(1, 3, None), lambda: agent.rewards(0, 2)),
    ]
    for read in reads:
        with pytest.raises(IndexError, match=r"in range\(1, [23]\), got"):
            read()
    assert listed(agent.observations.column(-5, 9)) == [6, 7]


def test_a_view_follows_the_steps_that_are_added():
    episode = single([5])
    agent = ChunkView(episode).agents[None]
    episode.add_env_step(6, 1, 0.5)
    assert (agent.steps, agent.observations[1], agent.chunk.stop) == (range(1), 6, 1)


def test_a_view_frees_its_episode_without_a_collection():
    episode = scenario("turns")
    chunk, alive = ChunkView(episode), weakref.ref(episode)
    agent = chunk.agents["x"]
    assert agent.chunk is chunk
    gc.disable()
    try:
        epviz.input_dict(episode, None, agent_id="x")
        del episode, chunk
        assert agent.chunk.stop == 5
        del agent
        assert alive() is None
    finally:
        gc.enable()


def test_agents_across_chunks():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"b": 0})
    episode.add_env_step({"a": 1}, {"b": 0}, {})
    episode.add_env_step({"b": 2}, {"a": 0}, {})
    chunks = [ChunkView(episode[:0]), ChunkView(episode[1:])]
    assert agents_in(chunks) == ["b", "a"]
    assert [life.chunk.start for life in lives_of("a", chunks)] == [1]


def test_neighbours_say_how_they_disagree():
    left, right = scenario_chunks("turns", cuts=[2])
    assert ChunkView(left).mismatch(ChunkView(right), "x") is None
    right.set_observations(new_data={"x": 99}, at_indices=0)
    problem = ChunkView(left).mismatch(ChunkView(right), "x")
    assert problem == "the chunks hold different observations for env step 2"


def test_times_are_passed_on_to_rllibs_chunks():
    theirs = epviz.to_rllib(scenario_chunks("turns", cuts=[4], lookback=0), prune=False)
    chunks = epviz.from_rllib(theirs)
    assert ChunkView(chunks[1]).agents["x"].time_of(1) is None
    operations.pass_on_times(chunks)
    assert ChunkView(chunks[1]).agents["x"].time_of(1) == 2


def test_copies_in_another_storage_leave_the_chunk_as_it_is():
    episode = scenario("turns")
    packed = operations.as_arrays(episode)
    assert operations.as_arrays(packed) is packed
    unpacked = operations.as_lists(packed)
    assert [chunk.is_numpy for chunk in (episode, packed, unpacked)] == [False, True, False]
    assert snapshot(unpacked) == snapshot(episode)


def test_a_widened_chunk_owns_its_lookback():
    chunk = scenario("turns").split([3], 3)[1]
    wide = ChunkView(operations.widened(chunk, 0, ["x"]))
    assert (wide.start, wide.lookback, list(wide.agents)) == (0, 0, ["x"])
    assert (wide.agents["x"].steps, ChunkView(chunk).agents["x"].steps) == (range(3), range(1, 3))


def test_clocks_are_shifted_and_violations_noted():
    episode, problem = scenario("turns"), Violation("no-seed", None, 0, "No seed.")
    operations.shift_agent_steps(episode, {"x": 10})
    operations.note_violations(episode, [problem])
    assert (episode.agent_t_started, episode.violations) == ({"x": 10, "o": 0}, [problem])


def test_a_list_as_an_array_follows_steps_and_edits():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": np.float32([0, 0])})
    life = ChunkView(episode).agents["a"]
    assert life.observations.array(0, 9).tolist() == [[0, 0]]
    episode.add_env_step({"a": np.float32([1, 1])}, {"a": 4}, {"a": 1.0})
    assert life.observations.array(1, 9).tolist() == [[1, 1]]
    assert life.payments.array().tolist() == [1]
    episode.set_rewards(new_data={"a": [2.0]})
    assert life.payments.array().tolist() == [2]
    assert not life.observations.array(0, 2).flags.writeable
    episode.add_env_step({"a": np.float64([2, 2])}, {"a": 2**70}, {"a": 1})
    assert life.observations.array(0, 2) is life.actions.array(0, 2) is None
    assert life.payments.array().tolist() == [2, 1]
