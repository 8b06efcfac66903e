"""What an episode shows through its public API, and what the ledger says that it should show."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from epviz import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.view import ChunkView
from tests.scripts import plain, rows

SCENARIOS = json.loads((Path(__file__).parents[1] / "data" / "scenarios.json").read_text())
EVERYTHING = {"indices": slice(-1000, None), "neg_index_as_lookback": True}


def scenario_chunks(name, cuts=(), lookback=1, stop=None, add="add_env_step"):
    scenario = SCENARIOS[name]
    chunks = [MultiAgentEpisode(name)]
    chunks[0].add_env_reset(observations=scenario["reset"])
    for env_t, step in enumerate([None, *scenario["steps"][:stop]]):
        if step:
            getattr(chunks[-1], add)(**step)
        if env_t in cuts:
            chunks.append(chunks[-1].cut(lookback))
    return chunks


def scenario(name, **options):
    return scenario_chunks(name, **options)[0]


def single(observations, **options):
    """An episode with these observations, the actions 10, 11, ... and the rewards 1, 2, ..."""
    episode = SingleAgentEpisode("one", **options)
    episode.add_env_reset(observations[0])
    for t, observation in enumerate(observations[1:]):
        episode.add_env_step(observation, 10 + t, 1.0 + t)
    return episode


def rewards_by_agent(*chunks):
    """Each agent's rewards, one a transition, over all the chunks."""
    found = {}
    for chunk in chunks:
        for agent, view in chunk.agent_episodes.items():
            found.setdefault(agent, []).extend(rows(view.get_rewards()))
    return {agent: rewards for agent, rewards in found.items() if rewards}


def hanging(by_agent):
    return {agent: plain(tuple(entry)) for agent, entry in by_agent.items()}


def columns(view, **where):
    outputs = {key: rows(buffer.get(**where)) for key, buffer in view.extra_model_outputs.items()}
    return {
        "observations": rows(view.get_observations(**where)),
        "infos": plain(view.get_infos(**where)),
        "actions": rows(view.get_actions(**where)),
        "rewards": rows(view.get_rewards(**where)),
        "extras": {key: values for key, values in outputs.items() if values},
    }


def snapshot(episode, lookback=True):
    """All that an episode shows, as plain values. Without `lookback`, only its own steps."""
    where = EVERYTHING if lookback else {}
    shown = {"done": (episode.is_terminated, episode.is_truncated), "return": episode.get_return()}
    if isinstance(episode, SingleAgentEpisode):
        return {**shown, "steps": (episode.t_started, episode.t), **columns(episode, **where)}
    views = episode.agent_episodes.items()
    starts = [episode[:t] for t in range(len(episode))]
    shown |= {
        "steps": (episode.id_, episode.env_t_started, episode.env_t),
        "agents": {a: snapshot(view, lookback) for a, view in views if lookback or len(view)},
        "begin": hanging(episode.hanging_begin),
        "reward timing": [(hanging(e.hanging_end), e.get_return(True)) for e in [*starts, episode]],
        "violations": episode.violations,
    }
    maps = {agent: buffer.get(**where) for agent, buffer in episode.env_t_to_agent_t.items()}
    return {**shown, "maps": {a: m for a, m in maps.items() if a in shown["agents"]}}


@contextmanager
def refused(*episodes, error, says=()):
    """Expects the error, with each of `says` in its message, and no change to the episodes."""
    before = [snapshot(episode) for episode in episodes]
    with pytest.raises(error) as raised:
        yield
    for words in says:
        assert words.lower() in str(raised.value).lower()
    assert [snapshot(episode) for episode in episodes] == before


def check_steps(view, transitions):
    """The agent episode holds exactly these transitions."""
    assert len(view) == len(transitions)
    if not transitions:
        return
    first, last = transitions[0], transitions[-1]
    assert (view.t_started, view.t) == (first.agent_t, last.agent_t + 1)
    assert columns(view) == {
        "observations": [t.observation for t in transitions] + [last.next_observation],
        "infos": [t.info for t in transitions] + [last.next_info],
        "actions": [t.action for t in transitions],
        "rewards": [t.reward for t in transitions],
        "extras": {key: [t.extras[key] for t in transitions] for key in first.extras},
    }


def reach(ledger, start, asked):
    """The lookback of a cut at `start`: as asked, or as far as the longest wait."""
    seen = [ledger.last_seen(a, start) for a in ledger.seen if not ledger.ended_by(a, start)]
    return min(max([asked, *(start - t for t in seen if t is not None)]), start)


def check_chunk(chunk, ledger, start, stop, *, crossing, lookback):
    """The chunk is the ledger's steps from `start` to `stop`, with or without crossing ones."""
    chunk.validate()
    assert (chunk.env_t_started, chunk.env_t, len(chunk)) == (start, stop, stop - start)
    assert chunk.is_done == (ledger.done and stop == len(ledger.script))
    views, owned, listed = chunk.agent_episodes, [], set()
    for agent, seen in ledger.seen.items():
        done = [t for t in ledger.transitions(agent) if t.next_env_t <= stop]
        own = [t for t in done if (t.next_env_t > start if crossing else t.env_t >= start)]
        owned += own
        shown = [t for t in seen if start - lookback <= t <= stop]
        end = ledger.ends[agent] if ledger.ended_by(agent, stop) else (None, False, False)
        if shown in ([], [end[0]]):
            continue
        listed.add(agent)
        view = views[agent]
        check_steps(view, own)
        assert (view.is_terminated, view.is_truncated) == end[1:]
        assert rows(view.get_observations(**EVERYTHING)) == [seen[t][0] for t in shown]
        assert rows(view.get_rewards(**EVERYTHING)) == [t.reward for t in done if t.env_t in shown]
        agent_t = {env_t: k for k, env_t in enumerate(seen)}
        time_map = chunk.env_t_to_agent_t[agent]
        assert time_map.lookback == lookback
        assert time_map.data == [agent_t.get(t, "S") for t in range(start - lookback, stop + 1)]
    assert set(views) == chunk.agent_ids == listed
    assert chunk.agent_steps() == len(owned)
    assert chunk.get_return() == sum(t.reward for t in owned)
    assert chunk.get_return(True) == sum(ledger.counted(a, start, stop) for a in ledger.seen)
    _check_edges(chunk, ledger, start, stop)


def _check_edges(chunk, ledger, start, stop):
    begin, end = hanging(chunk.hanging_begin), hanging(chunk.hanging_end)
    for agent, seen in ledger.seen.items():
        for found, edge in ((begin, start), (end, stop)):
            since = ledger.last_seen(agent, edge)
            if ledger.ended_by(agent, start):
                assert agent not in found
            elif waiting := ledger.waiting(agent, edge):
                assert found[agent] == waiting
            elif since is None and found is end:
                assert agent not in found
            else:  # Rewards that no action carries: before it joined, or before it acted.
                after, until = (0, min([stop, *seen])) if since is None else (since, edge)
                paid = [r for t, r in ledger.paid[agent].items() if after < t <= until]
                entry = (None, sum(paid), {})
                if any(paid):
                    assert found[agent] == entry
                elif agent in found:  # Only a GPU's zeros are listed, and never drawn.
                    side = "hanging_begin" if found is begin else "hanging_end"
                    assert getattr(chunk, side)[agent].reward.is_cuda
                    assert found[agent] == entry
                    assert getattr(ChunkView(chunk).agents[agent], side) is None
