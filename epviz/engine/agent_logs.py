"""A log of env steps turned on its side: for each agent, a column for each kind of event.

Where the log keeps the protocol, its columns are a track's, and no step needs to be replayed.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from epviz.engine import stamps
from epviz.engine.assembly import LoggedStep, Roster, logged_episode
from epviz.engine.chunks import Chunk
from epviz.engine.columns import Rows
from epviz.engine.errors import AgentID, Violation
from epviz.engine.track import NO_INFO, End, Track
from epviz.engine.transitions import ALL
from epviz.engine.values import NUMBERS
from epviz.engine.window import Window

Events = tuple[Any, Any]
"""The env steps in which something happened, as an `array("q")`, and a list of the values."""
AgentLog = dict[str, Events]
"""By the names of `LoggedStep`'s fields. Actions, outputs and inputs have the env step that they
leave from. The values of outputs may be a dict of lists instead of a list of dicts."""

_EARLIER = {"actions": 1, "outputs": 1, "inputs": 1}
# In this order an agent joins an episode.
_FIELDS = "observations", "rewards", "actions", "inputs", "terminateds", "truncateds"
_NONE: Events = stamps.empty(), []


def by_agent(steps: Sequence[LoggedStep], last_env_t: int) -> dict[AgentID, AgentLog]:
    """It keeps an info for each observation, if any has one, and outputs for each action."""
    logs: defaultdict[AgentID, AgentLog] = defaultdict(dict)
    first = last_env_t - len(steps) + 1
    for env_t, step in enumerate(steps, first):
        for name in _FIELDS:
            for agent, value in getattr(step, name).items():
                if (events := logs[agent].get(name)) is None:
                    events = logs[agent][name] = stamps.empty(), []
                events[0].append(env_t - (name in _EARLIER))
                events[1].append(value)
    for agent, log in logs.items():
        if times := log.get("actions", _NONE)[0]:
            log["outputs"] = times, [steps[t + 1 - first].outputs.get(agent, {}) for t in times]
        times = log.get("observations", _NONE)[0]
        infos = [steps[t - first].infos.get(agent) for t in times]
        if any(info is not None and (type(info) is not dict or info) for info in infos):
            log["infos"] = times, [{} if info is None else info for info in infos]
    return logs


def as_rows(values: Any) -> list[Any]:
    """A list of dicts for a dict of lists."""
    if not isinstance(values, dict):
        return values  # type: ignore[no-any-return]
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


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
    """One log for some consecutive ones, which are used up."""
    logs = pieces[0]
    for piece in pieces[1:]:
        for agent, log in piece.items():
            own = logs.setdefault(agent, {})
            for name, (times, values) in log.items():
                if name not in own:
                    own[name] = times, values
                else:
                    own[name][0].extend(times)
                    own[name] = own[name][0], _extended(own[name][1], values)
    return logs


def _extended(values: Any, more: Any) -> Any:
    if isinstance(values, dict) and isinstance(more, dict) and values.keys() == more.keys():
        for key, column in values.items():
            column += more[key]
        return values
    rows = as_rows(values)
    rows += as_rows(more)
    return rows


def from_agent_logs(
    id_: Any,
    roster: Roster,
    logs: Mapping[AgentID, AgentLog],
    stop: int,
    violations: Iterable[Violation],
    multi_agent: bool,
) -> Chunk | None:
    """What `from_log` gives from the reset on, or None if a step has to be judged by itself.

    The values must be frozen and on the host, and the outputs a dict of lists.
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
    if not (acts_at_once and NUMBERS.issuperset(map(type, rewards))):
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
        observations=Rows(observations),
        infos=_infos(obs_t, *log.get("infos", _NONE)),
        actions=Rows(actions),
        rewards=Rows(rewards),
        inputs=dict(zip(input_t, inputs, strict=True)),
    )
    if act_t:
        track.extras = {key: Rows(column) for key, column in log["outputs"][1].items()}
    if (end := _end(log, track, window)) is not None:
        last = max([*obs_t[-1:], *reward_t[-1:], act_t[-1] + 1 if act_t else 0])
        if last > end.env_t or (track.waiting and end.truncated):
            return None
        track.finish(end)
    return track


def _lacks_a_reward(obs_t: stamps.Stamps, reward_t: stamps.Stamps) -> bool:
    """Whether an agent that observed in two env steps in a row was not paid in the second."""
    return not set(obs_t).intersection(map((1).__add__, obs_t)).issubset(reward_t)


def _infos(obs_t: stamps.Stamps, times: stamps.Stamps, infos: list[Any]) -> Rows:
    if not times:
        return Rows([NO_INFO] * len(obs_t))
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
