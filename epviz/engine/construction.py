"""Windows from data that is already there: RLlib's list forms, and arrays."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.engine import stamps
from epviz.engine.buffer import column_from
from epviz.engine.columns import Column, Rows
from epviz.engine.errors import AgentID, EpisodeError
from epviz.engine.leaves import Device
from epviz.engine.track import NO_INFO, PAST, End, Track
from epviz.engine.transitions import ALL, ByAgent, Introduce, add_reset, add_step, is_reward
from epviz.engine.values import NUMBERS, freeze
from epviz.engine.window import Window
from epviz.wording import about


def lookback_of(asked: int | str, available: int) -> int:
    if asked == "auto":
        return available
    if isinstance(asked, str) or asked < 0:
        raise ValueError(f"Expected 'auto' or a lookback of 0 or more, got {asked!r}.")
    return min(int(asked), available)


def flags_of(flags: ByAgent | bool | None) -> ByAgent:
    return flags if isinstance(flags, Mapping) else {ALL: bool(flags)}


def fill_from_lists(
    window: Window,
    introduce: Introduce,
    *,
    observations: Sequence[ByAgent],
    infos: Sequence[ByAgent],
    actions: Sequence[ByAgent],
    rewards: Sequence[ByAgent],
    extras: Sequence[ByAgent],
    terminateds: ByAgent,
    truncateds: ByAgent,
    agent_t_started: Mapping[AgentID, int],
    lookback: int | str,
) -> None:
    """Replays lists of per-step dicts into an empty window.

    What RLlib's constructor ignores (an action with no observation, a reward for a finished agent)
    is kept in `violations`.
    """

    def at(steps: Sequence[ByAgent], index: int) -> ByAgent:
        step = steps[index] if index < len(steps) else {}
        if not isinstance(step, Mapping):
            raise EpisodeError(
                f"Expected a list with one dict for each env step, got {step!r} at index {index}."
            )
        return step

    steps = max(len(observations) - 1, len(actions), len(rewards))
    start, window.lookback = window.start, lookback_of(lookback, steps)
    window.asked_lookback = window.lookback
    window.stop = start - window.lookback
    tracks = window.tracks
    for index in range(steps + 1):
        seen, last = at(observations, index), index == steps
        if index == 0:
            add_reset(window, seen, at(infos, 0), introduce)
        else:
            _refuse_the_finished(window, seen)
            acted = at(actions, index - 1)
            paid = {agent: 0.0 for agent in acted if agent in seen}
            for agent, reward in at(rewards, index - 1).items():
                finished = agent in tracks and tracks[agent].end is not None
                if not (finished and type(reward) in NUMBERS and reward == 0):
                    paid[agent] = reward
            ends = (terminateds, truncateds) if last else ({}, {})
            data = seen, acted, paid, at(infos, index), ends[0], ends[1], at(extras, index - 1)
            add_step(window, *data, introduce, False)
            window.terminated = window.truncated = False
        for agent in seen:
            flagged = terminateds.get(agent) or truncateds.get(agent)
            stops = index < len(observations) - 1 or flagged or (last and steps == 0)
            if stops and agent not in at(actions, index) and tracks[agent].end is None:
                tracks[agent].end = _end(agent, window.stop, terminateds, truncateds, not last)
    for violation in window.violations:
        if violation.code in ("extra-outputs-changed", "bad-reward"):
            raise EpisodeError(violation.message)

    window.terminated, window.truncated = bool(terminateds.get(ALL)), bool(truncateds.get(ALL))
    for agent, track in tracks.items():
        # A transition that is still open belongs to this chunk, as after a cut.
        track.first = min(bisect_left(track.obs_t, start), max(len(track.obs_t) - 1, 0))
        track.t0 = agent_t_started.get(agent, 0) - track.first


def _refuse_the_finished(window: Window, observations: ByAgent) -> None:
    for agent in observations:
        if (track := window.tracks.get(agent)) is not None and track.end is not None:
            problem = (
                f"observes again, but its observation of env step {track.end.env_t} has no action, "
                "which ends an agent. Add that action to `actions`."
            )
            raise EpisodeError(about(agent, window.stop + 1, problem))


def _end(
    agent: AgentID, env_t: int, terminateds: ByAgent, truncateds: ByAgent, early: bool
) -> End | None:
    """An agent that stops `early`, before the episode does, counts as terminated by default."""
    terminated, truncated = bool(terminateds.get(agent)), bool(truncateds.get(agent))
    if early:
        return End(env_t, terminated or not truncated, truncated)
    terminated |= bool(terminateds.get(ALL))
    truncated |= bool(truncateds.get(ALL))
    return End(env_t, terminated, truncated) if terminated or truncated else None


def infos_column(infos: Any, size: int) -> Rows:
    """`size` infos, of which the oldest are empty if too few are given."""
    given = [] if infos is None else list(infos.data if hasattr(infos, "lookback") else infos)
    given = given[max(len(given) - size, 0) :]
    column = Rows([NO_INFO] * (size - len(given)))
    column.extend(NO_INFO if info is None else freeze(info) for info in given)
    return column


def rewards_column(rewards: Any, devices: set[Device], who: str) -> Column:
    column = column_from(rewards, devices)
    for reward in [column.read(0, len(column))] if column.packed else column.rows():
        if type(reward) not in NUMBERS and not is_reward(reward):
            raise EpisodeError(f"{who}: expected numbers as rewards, got {reward!r}.")
    return column


def own_clock_window(
    track: Track, lookback: int, t_started: int, terminated: bool, truncated: bool
) -> Window:
    """A window of one agent, filed under None, whose env steps are its own steps.

    `track` has its columns, with one reward a transition; this stamps them.
    """
    seen = len(track.observations)
    track.t0, track.first, track.back = t_started - lookback, lookback, 0
    track.obs_t = stamps.from_array(np.arange(track.t0, track.t0 + seen))
    track.act_t, track.reward_t = track.obs_t[:-1], track.obs_t[1:]
    track.past_t = stamps.from_array(np.arange(max(track.t0 - PAST, 0), track.t0))
    stop = track.obs_t[-1] if seen else t_started
    track.end = End(stop, terminated, truncated) if terminated or truncated else None
    return Window(
        t_started, stop, lookback, lookback, {None: track}, seen > 0, terminated, truncated
    )


def settle(window: Window, packed: bool, devices: set[Device]) -> None:
    """Brings the columns of a window that was built by hand into one kind of storage."""
    device = window.device_with(devices, window.stop)
    window.packed, window.device = packed, device
    for track in window.tracks.values():
        track.map_columns(window.stored)


def fill_from_arrays(
    window: Window,
    introduce: Introduce,
    *,
    observations: ByAgent,
    actions: ByAgent,
    rewards: ByAgent,
    env_t: ByAgent,
    reward_env_t: ByAgent,
    infos: ByAgent,
    extras: ByAgent,
    terminateds: ByAgent,
    truncateds: ByAgent,
    env_steps: int | None,
) -> None:
    """Fills an empty window from per-agent arrays; see `MultiAgentEpisode.from_arrays`."""
    devices: set[Device] = set()
    ended = [a for flags in (terminateds, truncateds) for a in flags if flags[a] and a != ALL]
    for agent in (*actions, *rewards, *env_t, *reward_env_t, *infos, *extras, *ended):
        if agent not in observations:
            raise EpisodeError(f"Agent {agent!r} has data but no observations. Add its array.")
    for agent, data in observations.items():
        who, track = f"Agent {agent!r}", Track()
        introduce(agent, track)
        track.observations = column_from(data, devices)
        track.actions = column_from(actions.get(agent, []), devices)
        track.rewards = rewards_column(rewards.get(agent, []), devices, who)
        track.extras = {k: column_from(v, devices) for k, v in extras.get(agent, {}).items()}
        seen, acted = len(track.observations), len(track.actions)
        _expect(who, "actions", acted, seen - 1, seen)
        for key, column in track.extras.items():
            _expect(who, f"values of {key!r}", len(column), acted)
        if agent in infos:
            _expect(who, "infos", len(infos[agent]), seen)
        track.infos = infos_column(infos.get(agent), seen)
        obs_t = _times(who, "env_t", env_t.get(agent, np.arange(seen)), 0)
        _expect(who, "entries in env_t", len(obs_t), seen)
        reward_t = _times(who, "reward_env_t", reward_env_t.get(agent, obs_t[:acted] + 1), 1)
        _expect(who, "rewards", len(track.rewards), len(reward_t))
        track.obs_t, track.reward_t = stamps.from_array(obs_t), stamps.from_array(reward_t)
        track.act_t = track.obs_t[:acted]
        window.tracks[agent] = track

    needed = max((_last_step(track) for track in window.tracks.values()), default=0)
    if env_steps is not None and env_steps < needed:
        raise EpisodeError(f"Expected env_steps of at least {needed}, got {env_steps}.")
    window.stop, window.is_reset = needed if env_steps is None else env_steps, True
    settle(window, True, devices)
    for agent, track in window.tracks.items():
        _end_from_flags(window, agent, track, terminateds, truncateds)
    window.terminated, window.truncated = bool(terminateds.get(ALL)), bool(truncateds.get(ALL))
    window.end_with_last_agent()


def _end_from_flags(
    window: Window, agent: AgentID, track: Track, terminateds: ByAgent, truncateds: ByAgent
) -> None:
    own = bool(terminateds.get(agent) or truncateds.get(agent))
    end = _end(agent, _last_step(track) if own else window.stop, terminateds, truncateds, own)
    if end is not None and track.waiting:
        if end.truncated:
            problem = (
                "is truncated, but its last action has no observation to bootstrap from. Add one."
            )
            raise EpisodeError(about(agent, end.env_t, problem))
        end = end._replace(repeated=True)
    if end is not None:
        track.finish(end)


def _last_step(track: Track) -> int:
    acted = [track.act_t[-1] + 1] if track.act_t else []
    return max([0, *track.obs_t[-1:], *track.reward_t[-1:], *acted])


def _expect(who: str, what: str, actual: int, *allowed: int) -> None:
    if actual not in allowed:
        expected = " or ".join(str(count) for count in allowed if count >= 0)
        raise EpisodeError(f"{who}: expected {expected} {what}, got {actual}.")


def _times(who: str, name: str, values: Any, lowest: int) -> NDArray[np.int64]:
    times = np.asarray(values)
    whole = times.ndim == 1 and (times.dtype.kind in "iu" or not times.size)
    if not whole or np.any(np.diff(times.astype(np.int64), prepend=lowest - 1) <= 0):
        raise EpisodeError(
            f"{who}: expected {name} to be rising whole env steps from {lowest} on, got {times}."
        )
    return times.astype(np.int64)


def single_agent_window(
    track: Track,
    *,
    observations: Any,
    infos: Any,
    actions: Any,
    rewards: Any,
    extras: Mapping[str, Any],
    terminated: bool,
    truncated: bool,
    t_started: int,
    lookback: int | str,
) -> Window:
    """A window from `SingleAgentEpisode`'s constructor arguments: lists, batches or buffers."""
    devices: set[Device] = set()
    who = "The episode"
    given = {
        "observations": (observations, column_from(_or_empty(observations), devices)),
        "actions": (actions, column_from(_or_empty(actions), devices)),
        "rewards": (rewards, rewards_column(_or_empty(rewards), devices, who)),
    }
    default = lookback_of(lookback, len(given["rewards"][1]))
    pasts = {name: getattr(data, "lookback", default) for name, (data, _) in given.items()}
    shared = min(pasts.values())
    track.observations, track.actions, track.rewards = (
        column.window(pasts[name] - shared, len(column)) for name, (_, column) in given.items()
    )
    seen = len(track.observations)
    steps = max(seen - 1, 0)
    _expect(who, f"actions for {seen} observations", len(track.actions), steps)
    _expect(who, f"rewards for {seen} observations", len(track.rewards), steps)
    if isinstance(infos, list) and infos:
        _expect(who, "infos", len(infos), len(given["observations"][1]))
    track.infos = infos_column(infos, seen)
    for key, data in extras.items():
        column = column_from(data, devices)
        past = getattr(data, "lookback", default)
        _expect(who, f"values of {key!r}", len(column), steps - shared + past)
        track.extras[key] = column.window(max(past - shared, 0), len(column))
    window = own_clock_window(track, shared, t_started, terminated, truncated)
    settle(window, track.observations.packed, devices)
    return window


def _or_empty(data: Any) -> Any:
    return [] if data is None else data
