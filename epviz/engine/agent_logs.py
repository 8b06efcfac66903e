"""A log of env steps turned on its side: for each agent, a column for each kind of event.

Where the log keeps the protocol, its columns are a track's, and no step needs to be replayed.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import stamps
from epviz.engine.assembly import LoggedStep, Roster, logged_episode
from epviz.engine.chunks import Chunk
from epviz.engine.columns import Rows
from epviz.engine.errors import AgentID, Violation
from epviz.engine.leaves import read_only
from epviz.engine.track import NO_INFO, End, Track
from epviz.engine.transitions import ALL
from epviz.engine.values import NUMBERS
from epviz.engine.window import Window


class Stacked(NamedTuple):
    """Values as the rows of a read-only array. With `as_python` they are Python's own numbers."""

    array: NDArray[Any]
    as_python: bool


Events = tuple[Any, Any]
"""The env steps in which something happened, as an `array("q")`, and the values. Those are a list,
or `Stacked`, or for dicts with the same keys a dict of either."""
AgentLog = dict[str, Events]
"""By the names of `LoggedStep`'s fields. Actions, outputs and inputs have the env step that they
leave from."""

_EARLIER = {"actions": 1, "outputs": 1, "inputs": 1}
# In this order an agent joins an episode.
_FIELDS = "observations", "rewards", "actions", "inputs", "terminateds", "truncateds"
_PLACES = [(LoggedStep._fields.index(name), name, _EARLIER.get(name, 0)) for name in _FIELDS]
_NONE: Events = stamps.empty(), []


def by_agent(steps: Sequence[LoggedStep], last_env_t: int) -> dict[AgentID, AgentLog]:
    """It keeps an info for each observation, if any has one, and outputs for each action."""
    logs: defaultdict[AgentID, AgentLog] = defaultdict(dict)
    first = last_env_t - len(steps) + 1
    for env_t, step in enumerate(steps, first):
        for at, name, earlier in _PLACES:
            if values := step[at]:
                for agent, value in values.items():
                    if (events := logs[agent].get(name)) is None:
                        events = logs[agent][name] = stamps.empty(), []
                    events[0].append(env_t - earlier)
                    events[1].append(value)
    has_infos = any(step.infos for step in steps)
    for agent, log in logs.items():
        if times := log.get("actions", _NONE)[0]:
            log["outputs"] = times, [steps[t + 1 - first].outputs.get(agent, {}) for t in times]
        times = log.get("observations", _NONE)[0] if has_infos else ()
        infos = [steps[t - first].infos.get(agent) for t in times]
        if any(info is not None and (type(info) is not dict or info) for info in infos):
            log["infos"] = times, [{} if info is None else info for info in infos]
    return logs


def as_rows(values: Any) -> Rows:
    """A list of the values, in whichever form they are."""
    if type(values) is Stacked:
        return Rows.over(*values)
    if type(values) is not dict:
        return Rows(values)
    rows = zip(*map(as_rows, values.values()), strict=True)
    return Rows([dict(zip(values, row, strict=True)) for row in rows])


def as_steps(logs: Mapping[AgentID, AgentLog], env_ts: range) -> list[LoggedStep]:
    """Reverses `by_agent`."""
    steps = {env_t: LoggedStep({}, {}, {}, {}, {}, {}, {}, {}) for env_t in env_ts}
    for agent, log in logs.items():
        for name, (times, values) in log.items():
            at, later = LoggedStep._fields.index(name), _EARLIER.get(name, 0)
            for env_t, value in zip(times, as_rows(values), strict=True):
                steps[env_t + later][at][agent] = value
    return list(steps.values())


def joined(pieces: Sequence[dict[AgentID, AgentLog]]) -> dict[AgentID, AgentLog]:
    """One log for some consecutive ones."""
    if len(pieces) == 1:
        return pieces[0]
    parts: dict[AgentID, defaultdict[str, list[Events]]] = {}
    for piece in pieces:
        for agent, log in piece.items():
            own = parts.setdefault(agent, defaultdict(list))
            for name, events in log.items():
                own[name].append(events)
    return {
        agent: {
            name: (array("q", b"".join(t for t, _ in each)), _in_one([v for _, v in each]))
            for name, each in own.items()
        }
        for agent, own in parts.items()
    }


def _in_one(parts: list[Any]) -> Any:
    first, kinds = parts[0], set(map(type, parts))
    if kinds == {dict} and all(list(part) == list(first) for part in parts):
        return {key: _in_one([part[key] for part in parts]) for key in first}
    if kinds == {Stacked} and len({(a.dtype, a.shape[1:], how) for a, how in parts}) == 1:
        return Stacked(read_only(np.concatenate([part.array for part in parts])), first.as_python)
    return list(chain.from_iterable(map(as_rows, parts)))


def from_agent_logs(
    id_: Any,
    roster: Roster,
    logs: Mapping[AgentID, AgentLog],
    stop: int,
    violations: Iterable[Violation],
    multi_agent: bool,
) -> Chunk | None:
    """What `from_log` gives from the reset on, or None if a step has to be judged by itself.

    The values must be frozen and on the host, and the outputs in a dict by key.
    """
    window, everyone = Window(0, stop, is_reset=True), logs.get(ALL, {})
    if everyone.keys() - {"terminateds", "truncateds"}:
        return None
    if any(times.tolist() != [stop] for times, _ in everyone.values()):
        return None
    window.terminated, window.truncated = "terminateds" in everyone, "truncateds" in everyone
    flagged = False
    for agent, log in logs.items():
        flagged |= any(stop in log[n][0][-1:] for n in ("terminateds", "truncateds") if n in log)
        if "observations" in log or "rewards" in log or "actions" in log:
            if (track := _track(agent, log, roster, window)) is None:
                return None
            window.tracks[agent] = track
    if flagged:
        window.end_with_last_agent()
    window.validate()
    return logged_episode(id_, roster, window, violations, multi_agent)


def _track(agent: AgentID, log: AgentLog, roster: Roster, window: Window) -> Track | None:
    obs_t, observations = log.get("observations", _NONE)
    act_t, actions = log.get("actions", _NONE)
    reward_t, rewards = log.get("rewards", _NONE)
    acts_at_once = act_t == obs_t[: len(act_t)] and len(obs_t) - len(act_t) <= 1
    is_flat = type(rewards) is Stacked and rewards.array.ndim == 1
    rewards = as_rows(rewards)
    if not (acts_at_once and (is_flat or NUMBERS.issuperset(map(type, rewards)))):
        return None
    if reward_t != obs_t[1:] and _lacks_a_reward(obs_t, reward_t):
        return None
    input_t, inputs = log.get("inputs", _NONE)
    if input_t and not set(input_t) <= set(act_t):
        return None
    track = Track(
        roster.episode_ids.get(agent),
        roster.module_ids.get(agent),
        roster.observation_spaces.get(agent),
        roster.action_spaces.get(agent),
        obs_t=obs_t[:],
        act_t=act_t[:],
        reward_t=reward_t[:],
        observations=as_rows(observations),
        infos=_infos(obs_t, *log.get("infos", _NONE)),
        actions=as_rows(actions),
        rewards=rewards,
        inputs=dict(zip(input_t, as_rows(inputs), strict=True)) if input_t else {},
    )
    if act_t:
        track.extras = {key: as_rows(column) for key, column in log["outputs"][1].items()}
    if (end := _end(log, track, window)) is not None:
        last = max([*obs_t[-1:], *reward_t[-1:], act_t[-1] + 1 if act_t else 0])
        if last > end.env_t or (track.waiting and end.truncated):
            return None
        track.finish(end)
    return track


def _lacks_a_reward(obs_t: stamps.Stamps, reward_t: stamps.Stamps) -> bool:
    """Whether an agent that observed in two env steps in a row was not paid in the second."""
    return not set(obs_t).intersection(map((1).__add__, obs_t)).issubset(reward_t)


def _infos(obs_t: stamps.Stamps, times: stamps.Stamps, infos: Any) -> Rows:
    if not times:
        return Rows([NO_INFO] * len(obs_t))
    infos = as_rows(infos)
    if times != obs_t:
        known = dict(zip(times, infos, strict=True))
        infos = [known.get(env_t, NO_INFO) for env_t in obs_t]
    return Rows([NO_INFO if type(info) is dict and not info else info for info in infos])


def _end(log: AgentLog, track: Track, window: Window) -> End | None:
    """At its first flag since it joined, or else with the episode."""
    since, flags = min(track.obs_t[:1] + track.reward_t[:1]), []
    for name in ("terminateds", "truncateds"):
        times = log.get(name, _NONE)[0]
        row = bisect_left(times, since)
        flags.append(times[row] if row < len(times) else window.stop + 1)
    env_t = min(*flags, window.stop)
    at_end = env_t == window.stop
    terminated = flags[0] == env_t or (at_end and window.terminated)
    truncated = flags[1] == env_t or (at_end and window.truncated)
    if not (terminated or truncated):
        return None
    named = at_end and window.truncated and flags[1] == env_t
    return End(env_t, terminated, truncated, track.waiting and not truncated, named)
