"""Work and size grow with what happened, however many agents have finished. Nothing is timed."""

import copy
import pickle
import sys

import numpy as np
import pytest
from gymnasium import spaces

import epviz
from epviz import EpisodeError, MultiAgentEpisode, concat
from epviz.engine import agent_tables, sums, window
from epviz.engine.view import ChunkView
from tests.engine import test_laws
from tests.engine.support import refused, single, snapshot


def module_of(agent, episode):
    return f"team {agent % 2}"


def start():
    episode = MultiAgentEpisode("crowd", agent_to_module_mapping_fn=module_of)
    episode.add_env_reset(observations=dict.fromkeys(range(3), 0))
    return episode


def step(episode):
    """Agent `t - 1` ends at env step `t`, and agent `t + 2` joins."""
    t = episode.env_t + 1
    alive = range(t - 1, t + 2)
    episode.observation_space[t + 2] = spaces.Discrete(10_000 + t)
    data = dict.fromkeys([*alive, t + 2], t), dict.fromkeys(alive, 1), dict.fromkeys(alive, 0.5)
    episode.add_env_step(*data, terminateds={t - 1: True})
    return episode


def play(steps, every=None):
    chunks = [start()]
    for t in range(steps):
        if every and t and t % every == 0:
            chunks.append(chunks[-1].cut(1))
        step(chunks[-1])
    return chunks


def lines_run(work, *arguments):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work(*arguments)
    finally:
        sys.settrace(before)
    return count


def join_next(episode):
    episode.concat_episode(step(episode.cut(1)))


@pytest.mark.parametrize(
    "work",
    [
        step,
        join_next,
        lambda episode: episode.cut(2),
        lambda episode: episode[50:55],
        lambda episode: pickle.dumps(episode[50:55]),
        lambda episode: (episode.get_observations(-1), episode.get_agents_to_act()),
        lambda episode: (episode.get_rewards(-1), episode.get_infos(50, 50)),
    ],
)
def test_finished_agents_cost_nothing(work):
    (short,), (long,) = play(100), play(400)
    assert lines_run(work, long) <= 1.02 * lines_run(work, short)


def totals(episode):
    return episode.get_return(), episode.get_return(True), episode.agent_steps()


def test_reading_totals_after_each_step_skips_the_finished_agents():
    (short,), (long,) = play(100), play(400)
    assert (totals(short), totals(long)) == ((150, 150, 300), (600, 600, 1200))
    assert lines_run(totals, step(long)) <= lines_run(totals, step(short))
    assert totals(long) == (601.5, 601.5, 1203)


@pytest.mark.parametrize("as_numpy", [False, True])
def test_totals_follow_edits_to_a_finished_agent(as_numpy):
    (episode,) = play(100)
    episode = episode.to_numpy() if as_numpy else episode
    assert episode.get_return() == 150
    episode.set_rewards(new_data={5: 10.5}, at_indices=0)
    assert episode.get_return() == 160
    episode.agent_episodes[6].set_rewards(new_data=1.5, at_indices=1)
    assert episode.get_return() == 161
    episode.agent_episodes[7].rewards[2] = 2.5
    join_next(episode)
    assert totals(episode) == totals(copy.deepcopy(episode)) == (164.5, 164.5, 303)


@pytest.mark.parametrize("table", [dict, spaces.Dict])
def test_joining_stored_chunks_takes_linear_work_and_leaves_their_spaces_alone(table):
    chunk, stored = start(), []
    chunk.observation_space = table()
    for _ in range(200):
        stored.append(copy.deepcopy(step(step(chunk))))
        chunk = chunk.cut(1)
    assert lines_run(concat, stored) <= 4.2 * lines_run(concat, stored[:50])
    assert [len(e.observation_space) for e in (concat(stored), stored[0])] == [400, 2]


@pytest.mark.parametrize("live", [True, False])
def test_stored_chunks_do_not_grow_with_the_episode(tmp_path, live):
    chunks = play(400, every=20) if live else play(400)[0].split(range(20, 400, 20))
    sizes = []
    for chunk in chunks[6], chunks[-1]:
        epviz.save(chunk, tmp_path / "chunk.epv")
        sizes.append([(tmp_path / "chunk.epv").stat().st_size, len(pickle.dumps(chunk))])
    assert np.all(np.divide(sizes[1], sizes[0]) < 1.1)
    assert len(ChunkView(chunks[-1]).agents) < 30


def test_chunks_that_were_saved_as_they_came_rejoin_with_every_space_and_module(tmp_path):
    chunk = start()
    for number in range(4):
        for _ in range(20):
            step(chunk)
        epviz.save(chunk, tmp_path / f"{number}.epv")
        chunk = chunk.cut(1)
    whole, (expected,) = concat(epviz.load(tmp_path)), play(80)
    assert whole.observation_space == expected.observation_space
    assert whole.get_observations() == expected.get_observations()
    assert [whole.module_for(agent) for agent in range(83)] == [f"team {a % 2}" for a in range(83)]


def test_a_chunk_shows_the_same_as_if_it_kept_a_track_for_everyone(monkeypatch):
    def shown():
        chunks = play(48, every=6)
        whole = concat(chunks)
        parts = [chunks[-1], whole[40:44], whole.slice(slice(44, 48), len_lookback_buffer=6)[2:]]
        parts += [concat([whole[40:42], whole.slice(slice(42, 44), len_lookback_buffer=9)])]
        parts += [step(pickle.loads(pickle.dumps(whole[40:44])))]
        indices = [{a: ChunkView(p).agents[a].index for a in p.agent_ids} for p in parts]
        return list(map(snapshot, parts)), indices, [part.module_for(30) for part in parts]

    found = shown()
    monkeypatch.setattr(window, "FEW", 1000)
    assert found == shown()


@pytest.mark.parametrize(
    "law",
    [
        test_laws.test_live_cuts_hold_each_transition_once_and_rejoin,
        test_laws.test_concat_is_associative_and_gives_the_direct_slice,
        test_laws.test_a_slice_of_a_slice_is_the_direct_slice,
        test_laws.test_copies_are_exact_and_go_on_alone,
        test_laws.test_getters_by_env_step_give_what_was_emitted,
    ],
)
def test_the_laws_hold_when_no_finished_agent_keeps_a_track(monkeypatch, law):
    for module in window, agent_tables:
        monkeypatch.setattr(module, "FEW", 0)
    law(backend="lists")


@pytest.mark.parametrize("what", range(3))
def test_an_agent_that_left_long_ago_stays_finished(what):
    chunk = play(60, every=10)[-1].cut(0)
    for episode, agent in (chunk, 0), (copy.copy(chunk), 0), (copy.deepcopy(chunk), 50):
        data = [{agent: 1} if part == what else {} for part in range(3)]
        with refused(episode, error=EpisodeError, says=[f"finished at env step {agent + 1}"]):
            episode.add_env_step(*data)


def test_two_futures_of_a_chunk_do_not_share_their_dead():
    (past,) = play(40)
    futures = []
    for name in "left", "right":
        future = past.cut(0)
        future.agent_to_module_mapping_fn = lambda agent, episode: "visitors"
        future.add_env_step({name: 0}, {}, {}, terminateds={name: True})
        future.add_env_step({}, {}, {})
        futures.append((name, future.cut(0)))
    for (own, future), (other, _) in zip(futures, futures[::-1], strict=True):
        future.add_env_step({other: 0}, {}, {})
        with refused(future, error=EpisodeError, says=["finished at env step 41"]):
            future.add_env_step({own: 0}, {}, {})


@pytest.mark.parametrize(
    "read",
    [
        lambda episode: (episode.get_return(), episode.get_return(True)),
        lambda episode: episode.env_t_to_agent_t["a"].get(-1),
        lambda episode: episode.env_t_to_agent_t["a"].get(slice(-3, None)),
    ],
)
def test_reading_after_each_step_costs_the_same_each_time(read):
    episode, costs = MultiAgentEpisode(observations=[{"a": 0}]), []
    for t in range(300):
        episode.add_env_step({"a": t}, {"a": 0}, {"a": np.array([0.1])})
        costs.append(lines_run(read, episode))
    assert costs[-1] == costs[10]


@pytest.mark.parametrize("kind", [float, np.float32, np.atleast_1d, lambda x: np.array([x, 1])])
def test_a_return_does_not_depend_on_when_it_was_read(monkeypatch, kind):
    monkeypatch.setattr(sums, "BLOCK", 8)
    rewards = list(map(kind, np.random.default_rng(0).normal(size=30)))
    episode = single([0])
    for t, reward in enumerate(rewards, 1):
        episode.add_env_step(0, 0, reward)
        found = episode.get_return()
        assert np.all(found == copy.copy(episode).to_numpy().get_return())
        assert found == pytest.approx(np.sum(rewards[:t], 0, np.float64).squeeze())
    episode.set_rewards(new_data=rewards[0] + 100, at_indices=0)
    assert episode.get_return() == pytest.approx(found + 100)


def test_a_time_map_stays_as_it_was_and_its_edits_reach_no_episode():
    (episode,) = play(2)
    before, edited = episode.env_t_to_agent_t[3], episode.env_t_to_agent_t[3]
    step(episode)
    edited.append("S")
    edited[0] = 9
    assert (before.data, before.get(-1), before[[0, 1]]) == (["S", 0, 1], 1, ["S", 0])
    assert (edited.data, edited.get(-1)) == ([9, 0, 1, "S"], "S")
    assert pickle.loads(pickle.dumps(episode.env_t_to_agent_t[3])).data == ["S", 0, 1, 2]


@pytest.mark.parametrize("at", range(3))
@pytest.mark.parametrize("keys", [(), ("vf",), ("vf", "logp")])
def test_a_slice_of_a_slice_takes_the_extra_outputs_that_the_direct_slice_takes(at, keys):
    episode = single([0])
    for t in range(3):
        episode.add_env_step(t, 0, 0.0, extra_model_outputs={"vf": 0.5})
    for chunk in episode[at:at], episode[0:3][at:at], copy.copy(episode)[at:][:0]:
        outputs = dict.fromkeys(keys, 1.0)
        if at == 0 or keys == ("vf",):
            chunk.add_env_step(9, 0, 0.0, extra_model_outputs=outputs)
        else:
            with refused(chunk, error=EpisodeError, says=["extra model outputs"]):
                chunk.add_env_step(9, 0, 0.0, extra_model_outputs=outputs)
