"""The engine's laws, on every backend, against a ledger of what the env emitted."""

import copy
import pickle
from itertools import combinations_with_replacement, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epviz import EpisodeError, MultiAgentEpisode, SingleAgentEpisode, concat
from tests.engine.support import check_chunk, check_steps, reach, refused, snapshot
from tests.scripts import (
    BACKENDS,
    Ledger,
    advance,
    plain,
    play,
    play_chunks,
    rows,
    scripts,
    single_agent_scripts,
)

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
law = settings(max_examples=30)
SCRIPTS = scripts(min_steps=3) | scripts(patterns=("turns", "sparse"), min_steps=5) | scripts()
LOOKBACKS = st.integers(0, 3) | st.just(100)
COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda episode: pickle.loads(pickle.dumps(episode)),
    "state": lambda episode: type(episode).from_state(episode.get_state()),
}


def points(data, last, count=None):
    """Sorted env steps from 0 to `last`, which may repeat."""
    steps = st.lists(st.integers(0, max(last, 0)), min_size=count or 1, max_size=count or 3)
    return sorted(data.draw(steps)) if last >= 0 else []


def live_cuts(data, script):
    """Cut points for a runner, which cannot cut a finished episode."""
    return points(data, len(script) - Ledger(script).done)


def moment(data, script):
    return data.draw(st.none() | st.integers(0, len(script)), label="pack_at")


@law
@given(script=SCRIPTS, data=st.data())
def test_a_live_episode_holds_what_was_emitted_after_every_step(backend, script, data):
    ledger, pack_at = Ledger(script), moment(data, script)
    for stop in range(len(script) + 1):
        episode = play(script, backend=backend, pack_at=pack_at, stop=stop)
        check_chunk(episode, ledger, 0, stop, crossing=False, lookback=0)
        stepped = {agent for agent, seen in ledger.seen.items() if stop in seen}
        assert episode.get_agents_to_act() == {a for a in stepped if not ledger.ended_by(a, stop)}
    assert episode.get_return(include_hanging_rewards=True) == ledger.total_paid()
    assert type(episode.get_return()) is float


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, keep=st.booleans())
def test_every_slice_holds_its_steps_and_edges(backend, script, lookback, keep):
    ledger, episode = Ledger(script), play(script, backend=backend)
    for start, stop in combinations_with_replacement(range(len(script) + 1), 2):
        chunk = episode.slice(slice(start, stop), len_lookback_buffer=lookback, keep_crossing=keep)
        back = reach(ledger, start, lookback) if keep else min(lookback, start)
        check_chunk(chunk, ledger, start, stop, crossing=keep, lookback=back)


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, keep=st.booleans())
def test_slices_rejoin_at_every_point(backend, script, lookback, keep):
    episode = play(script, backend=backend)
    whole = snapshot(episode)
    for t in range(len(script) + 1):
        right = episode.slice(slice(t, None), len_lookback_buffer=lookback, keep_crossing=keep)
        assert snapshot(concat([episode[:t], right])) == whole


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, data=st.data())
def test_live_cuts_hold_each_transition_once_and_rejoin(backend, script, lookback, data):
    ledger, cuts = Ledger(script), live_cuts(data, script)
    chunks = play_chunks(
        script, backend=backend, cuts=cuts, lookback=lookback, pack_at=moment(data, script)
    )
    for k, (start, stop) in enumerate(pairwise([0, *cuts, len(script)])):
        back = reach(ledger, start, lookback)
        check_chunk(chunks[k], ledger, start, stop, crossing=True, lookback=back)
    assert sum(c.agent_steps() for c in chunks) == sum(
        len(ledger.transitions(agent)) for agent in script.agents
    )
    assert snapshot(concat(chunks)) == snapshot(play(script, backend=backend))


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, data=st.data())
def test_split_gives_the_chunks_of_a_runner(backend, script, lookback, data):
    episode, cuts = play(script, backend=backend), live_cuts(data, script)
    live = play_chunks(script, backend=backend, cuts=cuts, lookback=lookback)
    assert list(map(snapshot, episode.split(cuts, lookback))) == list(map(snapshot, live))
    to_the_end = episode.split([*cuts, len(script)], lookback)
    assert sum(chunk.agent_steps() for chunk in to_the_end) == episode.agent_steps()
    assert snapshot(concat(to_the_end)) == snapshot(episode)


@law
@given(script=SCRIPTS, data=st.data())
def test_concat_is_associative_and_gives_the_direct_slice(backend, script, data):
    episode, edges = play(script, backend=backend), points(data, len(script), 4)
    options = [
        {"len_lookback_buffer": data.draw(LOOKBACKS), "keep_crossing": data.draw(st.booleans())}
        for _ in range(3)
    ]
    a, b, c = (episode.slice(slice(*s), **o) for s, o in zip(pairwise(edges), options, strict=True))
    direct = snapshot(episode.slice(slice(edges[0], edges[-1]), **options[0]))
    assert snapshot(concat([concat([a, b]), c])) == direct
    assert snapshot(concat([a, concat([b, c])])) == direct


@law
@given(
    script=SCRIPTS, lookback=LOOKBACKS, keep=st.tuples(st.booleans(), st.booleans()), data=st.data()
)
def test_a_slice_of_a_slice_is_the_direct_slice(backend, script, lookback, keep, data):
    episode = play(script, backend=backend)
    outer, start, stop, end = points(data, len(script), 4)
    parent = episode.slice(slice(outer, end), len_lookback_buffer=lookback, keep_crossing=keep[0])
    nested = parent.slice(slice(start - outer, stop - outer), keep_crossing=keep[1])
    owns = keep[1] or (keep[0] and start == outer)
    direct = episode.slice(slice(start, stop), keep_crossing=owns)
    assert snapshot(nested, lookback=False) == snapshot(direct, lookback=False)


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, data=st.data())
def test_slices_and_splits_of_cut_chunks_rejoin(backend, script, lookback, data):
    ledger, cuts = Ledger(script), live_cuts(data, script)[:1]
    *before, chunk = play_chunks(script, backend=backend, cuts=cuts, lookback=lookback)
    start, whole = chunk.env_t_started, snapshot(play(script, backend=backend))
    back = reach(ledger, start, lookback)
    for t in range(len(chunk) + 1):
        check_chunk(chunk[:t], ledger, start, start + t, crossing=True, lookback=back)
        check_chunk(chunk[t:], ledger, start + t, len(script), crossing=t == 0, lookback=back)
    (t,) = points(data, len(chunk), 1)
    assert snapshot(concat([*before, chunk[:t], chunk[t:]])) == whole
    assert snapshot(concat(chunk.split([t], lookback))) == snapshot(chunk)


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, data=st.data())
def test_getters_by_env_step_give_what_was_emitted(backend, script, lookback, data):
    ledger, (start, stop) = Ledger(script), points(data, len(script), 2)
    chunk = play(script, backend=backend).slice(slice(start, stop), len_lookback_buffer=lookback)
    back, agents = min(lookback, start), chunk.agent_ids
    observed, acted = {}, {}
    for agent in agents:
        seen = ledger.seen[agent]
        observed[agent] = {t: seen[t] for t in seen if start - back <= t <= stop}
        made = [
            (t.env_t, t.action, t.reward, t.extras)
            for t in ledger.transitions(agent)
            if t.next_env_t <= stop
        ]
        if waiting := ledger.waiting(agent, stop):
            made.append((ledger.last_seen(agent, stop), *waiting))
        acted[agent] = {t: values for t, *values in made if t >= start - back}
    getters = [
        (chunk.get_observations, observed, 0, stop + 1),
        (chunk.get_infos, observed, 1, stop + 1),
        (chunk.get_actions, acted, 0, stop),
        (chunk.get_rewards, acted, 1, stop),
    ]
    for get, table, part, until in getters:
        steps = [{a: v[t][part] for a, v in table.items() if t in v} for t in range(until)]
        for t in range(start - back, until):
            assert plain(get(t - start, neg_index_as_lookback=True)) == steps[t]
            assert plain(get(t - until)) == steps[t]
        own = {a: [step[a] for step in steps[start:] if a in step] for a in agents}
        assert {a: rows(v) for a, v in get().items()} == {a: v for a, v in own.items() if v}
        if agents:
            assert plain(get(return_list=True)) == steps[start:]
    filled = chunk.get_rewards(
        slice(-back - 1, len(chunk) + 1), neg_index_as_lookback=True, fill=-7
    )
    times = range(start - back - 1, stop + 1)
    assert plain(filled) == {
        a: [v[t][1] if t in v else -7 for t in times] for a, v in acted.items()
    }


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, how=st.sampled_from(list(COPIES)), data=st.data())
def test_copies_are_exact_and_go_on_alone(backend, script, lookback, how, data):
    start, stop = points(data, len(script), 2)
    episode = play(script, backend=backend)
    options = {"len_lookback_buffer": lookback, "keep_crossing": data.draw(st.booleans())}
    chunk = episode.slice(slice(start, stop), **options)
    twin, before = COPIES[how](chunk), snapshot(chunk)
    assert snapshot(twin) == before
    assert (twin.is_numpy, twin.agent_episode_ids) == (chunk.is_numpy, chunk.agent_episode_ids)
    for env_t in range(stop + 1, len(script) + 1):
        advance(twin, script, env_t, backend)
    assert snapshot(twin) == snapshot(episode.slice(slice(start, None), **options))
    assert snapshot(chunk) == before


def overwrite(episode):
    """Sets each agent's newest and oldest observation, action and reward to other values."""
    for view in episode.agent_episodes.values():
        for buffer in (view.observations, view.actions, *view.extra_model_outputs.values()):
            if buffer.len_incl_lookback():
                oldest, newest = buffer.get(-buffer.len_incl_lookback()), buffer.get(-1)
                buffer.set(oldest, at_indices=-1)
                buffer.set(newest, at_indices=-buffer.len_incl_lookback())
        if len(view):
            view.set_rewards(new_data=-999, at_indices=0)
            assert view.get_rewards(0) == -999


@law
@given(script=SCRIPTS, data=st.data())
def test_changing_one_episode_never_changes_another(backend, script, data):
    (t,) = points(data, len(script), 1)
    episode = play(script, backend=backend, pack_at=moment(data, script))
    left, right = episode.split([t], 2)
    family = [episode, left, right, episode[t:], copy.copy(episode), concat([left, right])]
    family.append(episode[:t])
    family[-1].concat_episode(right)
    if not left.is_done:
        family.append(left.cut(2))
    changed = family.pop(data.draw(st.integers(0, len(family) - 1)))
    before = list(map(snapshot, family))
    overwrite(changed)
    if not changed.is_done:
        changed.add_env_step({"new": 1}, {}, dict.fromkeys(changed.get_agents_to_act(), 5))
    assert list(map(snapshot, family)) == before


@law
@given(script=SCRIPTS, data=st.data())
def test_a_refused_step_changes_nothing(backend, script, data):
    ledger = Ledger(script)
    episode = play(script, backend=backend, stop=0, pack_at=moment(data, script))
    for env_t in range(1, len(script) + 1):
        step = script.step_arguments(env_t)
        step["observations"]["newcomer"] = script.observation(script.agents[0], 0)
        step["actions"]["ghost"] = 1
        with refused(episode, error=EpisodeError, says=["'ghost'", f"env step {env_t}"]):
            episode.add_env_step(**step)
        advance(episode, script, env_t, backend)
    check_chunk(episode, ledger, 0, len(script), crossing=False, lookback=0)


@law
@given(script=SCRIPTS, data=st.data())
def test_chunks_of_any_backend_join(backend, script, data):
    (t,) = points(data, len(script), 1)
    episode = play(script)
    other = play(script, backend=backend)
    if backend == "cuda":
        other.to("cpu")
    assert snapshot(concat([episode[:t], other[t:]])) == snapshot(episode)
    assert snapshot(concat([other[:t], episode[t:]])) == snapshot(episode)
    assert snapshot(other.to_numpy()) == snapshot(episode)


@law
@given(script=SCRIPTS, lookback=LOOKBACKS, data=st.data())
def test_an_agents_episode_stands_alone_once_copied(backend, script, lookback, data):
    start, stop = points(data, len(script), 2)
    chunk = play(script, backend=backend).slice(slice(start, stop), len_lookback_buffer=lookback)
    for view in chunk.agent_episodes.values():
        for make in COPIES.values():
            assert snapshot(make(view)) == snapshot(view)
        middle = len(view) // 2
        assert snapshot(concat([view[:middle], view[middle:]])) == snapshot(view)


@law
@given(script=single_agent_scripts(), lookback=LOOKBACKS, data=st.data())
def test_single_agent_chunks_hold_their_steps_and_rejoin(backend, script, lookback, data):
    transitions, cuts = Ledger(script).transitions(script.agents[0]), live_cuts(data, script)
    options = {"cls": SingleAgentEpisode, "backend": backend, "pack_at": moment(data, script)}
    episode = play(script, **options)
    check_steps(episode, transitions)
    assert episode.is_done == Ledger(script).done
    assert episode.get_return() == sum(t.reward for t in transitions)
    spans = list(pairwise([0, *cuts, len(script)]))
    live = play_chunks(script, cuts=cuts, lookback=lookback, **options)
    sliced = [episode.slice(slice(*span), len_lookback_buffer=lookback) for span in spans]
    for chunks in (live, sliced, episode.split(cuts, lookback)):
        for chunk, (start, stop) in zip(chunks, spans, strict=True):
            check_steps(chunk, transitions[start:stop])
            past = chunk.get_actions(slice(-1000, 0), neg_index_as_lookback=True)
            assert rows(past) == [t.action for t in transitions[max(start - lookback, 0) : start]]
        assert snapshot(concat(chunks)) == snapshot(episode)
        assert snapshot(concat([chunks[0], concat(chunks[1:])])) == snapshot(episode)
    for make in COPIES.values():
        assert snapshot(concat(map(make, live))) == snapshot(episode)


@law
@given(script=scripts(late_actions=False, leaving=False, min_steps=2))
def test_from_arrays_builds_what_stepping_builds(backend, script):
    ledger, episode = Ledger(script), play(script, backend=backend)
    views = episode.agent_episodes
    paid = {agent: ledger.paid[agent] for agent in views}
    built = MultiAgentEpisode.from_arrays(
        episode.get_observations(),
        episode.get_actions(),
        {agent: list(events.values()) for agent, events in paid.items()},
        env_t={agent: list(ledger.seen[agent]) for agent in views},
        reward_env_t={agent: list(events) for agent, events in paid.items()},
        infos=episode.get_infos(),
        extra_model_outputs=episode.get_extra_model_outputs(),
        terminateds=episode.is_terminated,
        truncateds=episode.is_truncated,
        env_steps=len(script),
        id_="script",
    )
    found, expected = snapshot(built), snapshot(episode)
    assert (found["agents"], found["maps"]) == (expected["agents"], expected["maps"])
    assert built.get_return(True) == sum(sum(events.values()) for events in paid.values())
