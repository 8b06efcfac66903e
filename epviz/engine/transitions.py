"""How env data enters a window. A step is checked whole, then applied."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from epviz.engine import leaves, stamps
from epviz.engine.columns import Column
from epviz.engine.errors import AgentID, EpisodeError, Violation, violation
from epviz.engine.leaves import Device
from epviz.engine.savepoints import restore, savepoint
from epviz.engine.track import NO_INFO, End, Track
from epviz.engine.values import ATOMS, NUMBERS, freeze
from epviz.engine.window import Window

ALL = "__all__"

ByAgent: TypeAlias = Mapping[Any, Any]
Introduce: TypeAlias = Callable[[AgentID, Track], None]
"""Gives the track of a new agent its ids and spaces."""

_NOTHING: dict[Any, Any] = {}

_PROBLEMS = {
    "after-done": (
        "got another {what} after it had finished at env step {since}. Send nothing more for a "
        "finished agent, or keep it alive until the last step that concerns it."
    ),
    "action-without-observation": (
        "acted with no observation to act on{detail}. Pass actions only for agents that have "
        "observed since they last acted."
    ),
    "observation-without-action": (
        "observed again without having acted on its observation of env step {since}. Pass an "
        "action for each agent that observed."
    ),
    "missing-reward": "acted and observed, but got no reward. Pass a reward for it, if only 0.",
    "bad-reward": "expected a number as the reward, got {what}. Pay numbers only.",
    "no-final-observation": (
        "was truncated while waiting on its action of env step {since}, with no final observation "
        "to bootstrap from. Give every waiting agent an observation when truncating."
    ),
    "extra-outputs-changed": (
        "expected the extra model outputs {expected}, got {what}. Give an agent the same keys "
        "at every step."
    ),
}


def add_reset(
    window: Window, observations: ByAgent, infos: ByAgent | None, introduce: Introduce
) -> None:
    if window.is_reset or window.is_done:
        raise EpisodeError(
            f"Cannot reset at env step {window.stop}: the episode has started. Make a new episode."
        )
    _require_dicts(window.stop, observations=observations, infos=infos or _NOTHING)
    devices: set[Device] = set()
    seen = [(agent, freeze(value, devices)) for agent, value in observations.items()]
    device = window.device_with(devices, window.stop)
    tracks = [window.tracks.get(agent) or Track() for agent, _ in seen]
    for (agent, _), track in zip(seen, tracks, strict=True):
        introduce(agent, track)
    saved = savepoint(window)
    try:
        window.is_reset, window.device = True, device
        for (agent, value), track in zip(seen, tracks, strict=True):
            window.adopt(agent, track)
            track.obs_t.append(window.stop)
            track.observations.append(value)
            track.infos.append(_info(infos or _NOTHING, agent))
    except BaseException:
        restore(window, saved, [], window.stop - 1)
        raise


def add_step(
    window: Window,
    observations: ByAgent,
    actions: ByAgent,
    rewards: ByAgent,
    infos: ByAgent | None,
    terminateds: ByAgent | None,
    truncateds: ByAgent | None,
    extras: ByAgent | None,
    introduce: Introduce,
    strict: bool,
) -> None:
    """Appends an env step, at a cost that depends only on the agents that it names.

    With `strict`, a bad step raises. Otherwise its valid part is applied, and the rest is kept in
    `window.violations`.
    """
    if window.terminated or window.truncated or not window.is_reset:
        raise _not_running(window, observations, actions, rewards)
    extras = extras or _NOTHING
    try:
        ends = (terminateds and any(terminateds.values())) or (
            truncateds and any(truncateds.values())
        )
        if not ends and _add_in_lockstep(window, observations, actions, rewards, infos, extras):
            return
        plan = _Plan(window)
        plan.act(actions, extras)
        plan.observe(observations, infos, actions, rewards)
        plan.pay(rewards)
        if ends:
            plan.end(observations, actions, terminateds or _NOTHING, truncateds or _NOTHING)
    except (AttributeError, TypeError):
        _require_dicts(
            window.stop + 1,
            observations=observations,
            actions=actions,
            rewards=rewards,
            infos=infos or _NOTHING,
            terminateds=terminateds or _NOTHING,
            truncateds=truncateds or _NOTHING,
            extra_model_outputs=extras,
        )
        outputs = {f"extra_model_outputs[{a!r}]": value or {} for a, value in extras.items()}
        _require_dicts(window.stop + 1, **outputs)
        raise
    plan.apply(introduce, strict)


def _add_in_lockstep(
    window: Window,
    observations: ByAgent,
    actions: ByAgent,
    rewards: ByAgent,
    infos: ByAgent | None,
    extras: ByAgent,
) -> bool:
    """A shortcut for the commonest step, in which the same agents act, observe and are paid.

    It does what `_Plan` would in half the time. For any other step it does nothing and says so.
    """
    if not len(observations) == len(actions) == len(rewards):
        return False
    tracks, before, now = window.tracks, window.stop, window.stop + 1
    devices: set[Device] = set()
    transitions = []
    sizes: list[Any] = []
    for agent, value in observations.items():
        track, action, reward = tracks.get(agent), actions.get(agent), rewards.get(agent)
        if track is None or action is None or type(reward) not in NUMBERS:
            return False
        outputs, columns, acted = extras.get(agent) or _NOTHING, track.extras, len(track.act_t)
        if track.end or acted == len(track.obs_t) or len(outputs) != len(columns):
            return False
        for key in outputs:
            if key not in columns:
                return False
            if type(outputs[key]) not in ATOMS:
                outputs = {**outputs, key: columns[key].admit(outputs[key], devices)}
            if track.first and len(columns[key]) != acted:
                sizes += columns[key], len(columns[key])
        if type(action) not in ATOMS:
            action = track.actions.admit(action, devices)
        if type(value) is ndarray and not value.dtype.hasobject:  # As `admit`, less two calls.
            value = value.copy()
            value.setflags(False)  # type: ignore[call-arg]
        else:
            value = track.observations.admit(value, devices)
        info = _info(infos, agent) if infos else NO_INFO
        transitions.append((track, action, outputs, reward, value, info))
    device = window.device_with(devices, now) if devices else window.device
    left, reached = stamps.single(before), stamps.single(now)
    try:
        for track, action, outputs, reward, value, info in transitions:
            track.act_t.frombytes(left)
            track.actions.push(action)
            for key in outputs:
                track.extras[key].push(outputs[key])
            track.reward_t.frombytes(reached)
            track.rewards.push(reward)
            track.obs_t.frombytes(reached)
            track.observations.push(value)
            track.infos.push(info)
        window.stop, window.device = now, device
    except BaseException:
        if window.stop == before:
            restore(window, savepoint(window), sizes)
        raise
    return True


class _Plan:
    """What a step would write, and what is wrong with it. Only `apply` changes the window."""

    terminated = truncated = False

    def __init__(self, window: Window) -> None:
        self.window = window
        self.now = window.stop + 1
        # A method that appends, its value, a method, and so on. Pairs would cost a tuple each.
        self.writes: list[Any] = []
        self.sizes: list[Any] = []  # Likewise each column of extra outputs, and its length.
        self.devices: set[Device] = set()
        self.problems: list[Violation] = []
        self.joining: dict[AgentID, Track] = {}
        self.new_extras: dict[Track, dict[str, Column]] = {}
        self.ends: dict[AgentID, End] = {}

    def report(self, code: str, agent: AgentID, data: Any = None, **parts: Any) -> None:
        self.problems.append(
            violation(code, agent, self.now, _PROBLEMS[code].format(**parts), data)
        )

    def track_for(self, agent: AgentID, what: str, value: Any) -> Track | None:
        """The track for an agent's data, or None if it has finished. One that is new will join."""
        track = self.window.tracks.get(agent) or self.joining.get(agent)
        end = self.window.departure_of(agent) if track is None else track.end
        if end is not None:
            self.report("after-done", agent, {what: value}, what=what, since=end.env_t)
            return None
        if track is None:
            track = self.joining[agent] = Track()
            track.map_columns(self.window.stored)
        return track

    def act(self, actions: ByAgent, extras: ByAgent) -> None:
        for agent, action in actions.items():
            track = self.window.tracks.get(agent)
            if track is None or track.end is not None or len(track.act_t) == len(track.obs_t):
                self.stray_action(agent, track, action)
                continue
            if type(action) not in ATOMS:
                action = track.actions.admit(action, self.devices)
            self.writes += track.act_t.append, self.now - 1, track.actions.push, action
            outputs = extras.get(agent) or _NOTHING
            if outputs or track.extras:
                for key, column in self.extra_columns(agent, track, outputs).items():
                    if type(value := outputs.get(key)) not in ATOMS:
                        value = column.admit(value, self.devices)
                    self.writes += column.push, value
                    self.sizes += column, len(column)

    def stray_action(self, agent: AgentID, track: Track | None, action: Any) -> None:
        if action is None:
            return  # PettingZoo's way to say that an agent does not act.
        if self.window.departure_of(agent) if track is None else track.end:
            self.track_for(agent, "action", action)
            return
        detail = ""
        if track is not None and track.act_t:
            detail = f" (it is still waiting on its action of env step {track.act_t[-1]})"
        self.report("action-without-observation", agent, {"action": action}, detail=detail)

    def extra_columns(self, agent: AgentID, track: Track, outputs: ByAgent) -> dict[str, Column]:
        """An agent's first action may bring new keys; after that they are fixed."""
        if outputs.keys() == track.extras.keys():
            return track.extras
        recorded = {key for key, column in track.extras.items() if len(column)}
        first_action = len(track.act_t) <= track.first and not track.extras_fixed
        if first_action and recorded <= outputs.keys():
            columns = {key: track.extras.get(key) or self.window.new_column() for key in outputs}
            self.new_extras[track] = columns
            return columns
        data = {"extra_model_outputs": dict(outputs)}
        expected, got = list(track.extras), list(outputs)
        self.report("extra-outputs-changed", agent, data, expected=expected, what=got)
        return track.extras

    def observe(
        self, observations: ByAgent, infos: ByAgent | None, actions: ByAgent, rewards: ByAgent
    ) -> None:
        for agent, value in observations.items():
            track = self.window.tracks.get(agent)
            if track is None or track.end is not None:
                track = self.track_for(agent, "observation", value)
            if track is None:
                continue
            if len(track.act_t) < len(track.obs_t):  # It owes an action.
                if agent not in actions:
                    data = {"observation": value}
                    self.report("observation-without-action", agent, data, since=track.obs_t[-1])
                    continue
                if rewards.get(agent) is None:
                    self.report("missing-reward", agent)
            column, info = track.observations, _info(infos, agent) if infos else NO_INFO
            value = column.admit(value, self.devices)
            self.writes += track.obs_t.append, self.now, column.push, value, track.infos.push, info

    def pay(self, rewards: ByAgent) -> None:
        for agent, reward in rewards.items():
            if reward is None:
                continue
            if type(reward) not in NUMBERS:
                if not is_reward(reward):
                    self.report("bad-reward", agent, {"reward": reward}, what=repr(reward))
                    continue
                reward = np.asarray(reward) if type(reward) is list else reward
                reward = freeze(reward, self.devices)
            track = self.window.tracks.get(agent)
            if track is None or track.end is not None:
                track = self.track_for(agent, "reward", reward)
            if track is not None:
                add = track.rewards.push if type(reward) in NUMBERS else track.rewards.append
                self.writes += track.reward_t.append, self.now, add, reward

    def end(
        self, observations: ByAgent, actions: ByAgent, terminateds: ByAgent, truncateds: ByAgent
    ) -> None:
        tracks = self.window.tracks
        self.terminated, self.truncated = bool(terminateds.get(ALL)), bool(truncateds.get(ALL))
        everyone = self.terminated or self.truncated
        for agent in [*tracks, *self.joining] if everyone else {**terminateds, **truncateds}:
            terminated = self.terminated or bool(terminateds.get(agent))
            truncated = self.truncated or bool(truncateds.get(agent))
            track = tracks.get(agent) or self.joining.get(agent)
            if track is None or track.end is not None or not (terminated or truncated):
                continue
            acts = agent in actions and len(track.obs_t) > 0
            waits = (track.waiting or acts) and agent not in observations
            if waits and truncated:
                since = track.act_t[-1] if track.waiting else self.now - 1
                self.report("no-final-observation", agent, since=since)
            named = self.truncated and bool(truncateds.get(agent))
            self.ends[agent] = End(self.now, terminated, truncated, waits and not truncated, named)

    def apply(self, introduce: Introduce, strict: bool) -> None:
        window = self.window
        if strict and self.problems:
            raise EpisodeError("\n".join(problem.message for problem in self.problems))
        device = window.device_with(self.devices, self.now) if self.devices else window.device
        ends = self.ends or self.terminated or self.truncated
        saved = None  # A step that only appends can be taken back without one.
        if self.joining or self.problems or self.new_extras or ends:
            for agent, track in self.joining.items():
                introduce(agent, track)  # The last thing that can fail.
            saved = savepoint(window, self.new_extras)
        try:
            if saved:
                window.tracks.update(self.joining)
                window.violations += self.problems
                for track, columns in self.new_extras.items():
                    track.extras = columns
            writes = iter(self.writes)
            for write in writes:
                write(next(writes))
            window.stop, window.device = self.now, device
            if ends:
                self.finish()
        except BaseException:
            if saved or window.stop < self.now:
                restore(window, saved or savepoint(window), self.sizes)
            raise

    def finish(self) -> None:
        self.window.terminated, self.window.truncated = self.terminated, self.truncated
        for agent, end in self.ends.items():
            self.window.tracks[agent].finish(end)
        self.window.end_with_last_agent()


def is_reward(value: Any) -> bool:
    """Whether a value can be a reward: a number, or an array or tensor of numbers."""
    if leaves.is_tensor(value):
        return True
    if not isinstance(value, int | float | np.generic | ndarray | list):
        return False
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except ValueError:
        return False


def _info(infos: ByAgent, agent: AgentID) -> Any:
    info = infos.get(agent)
    return NO_INFO if info is None or (type(info) is dict and not info) else freeze(info)


def _require_dicts(env_t: int, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Mapping):
            raise EpisodeError(
                f"Env step {env_t}: expected `{name}` to be a dict, got {type(value).__name__}. "
                "Multi-agent data is keyed by agent id, and extra outputs by name."
            ) from None


def _not_running(window: Window, *data: ByAgent) -> EpisodeError:
    named = {agent: None for part in data if isinstance(part, Mapping) for agent in part}
    agents = ", ".join(repr(agent) for agent in named if agent is not None)
    what = f"Cannot add env step {window.stop + 1}" + (f" (data for {agents})" if agents else "")
    if window.is_done:
        return EpisodeError(
            f"{what}: the episode ended at env step {window.stop}. Start a new episode."
        )
    return EpisodeError(f"{what}: the episode has no observation yet. Call `add_env_reset` first.")
