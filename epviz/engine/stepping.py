"""The one path by which env data enters a window. A step is checked whole, then applied."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from epviz.engine import leaves
from epviz.engine.errors import AgentID, EpisodeError, Violation, about
from epviz.engine.leaves import Device
from epviz.engine.track import NO_INFO, End, Track
from epviz.engine.values import ATOMS, NUMBERS, freeze
from epviz.engine.window import Window

ALL = "__all__"

ByAgent: TypeAlias = Mapping[Any, Any]
NewTrack: TypeAlias = Callable[[AgentID], Track]

_NOTHING: dict[Any, Any] = {}

_PROBLEMS = {
    "after-done": (
        "got {what} after it had finished at env step {since}. Send nothing more for a finished "
        "agent, or keep it alive until the last step that concerns it."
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
    window: Window, observations: ByAgent, infos: ByAgent | None, new_track: NewTrack
) -> None:
    if window.is_reset or window.is_done:
        raise EpisodeError(
            f"Cannot reset at env step {window.stop}: the episode has started. Make a new episode."
        )
    _require_dicts(window.stop, observations=observations, infos=infos or _NOTHING)
    devices: set[Device] = set()
    seen = [(agent, freeze(value, devices)) for agent, value in observations.items()]
    device = window.device_with(devices, window.stop)
    tracks = [new_track(agent) for agent, _ in seen]
    window.is_reset, window.device = True, device
    for (agent, value), track in zip(seen, tracks, strict=True):
        window.adopt(agent, track)
        track.obs_t.append(window.stop)
        track.observations.append(value)
        track.infos.append(_info(infos, agent))


def add_step(
    window: Window,
    observations: ByAgent,
    actions: ByAgent,
    rewards: ByAgent,
    infos: ByAgent | None,
    terminateds: ByAgent | None,
    truncateds: ByAgent | None,
    extras: ByAgent | None,
    new_track: NewTrack,
    strict: bool,
) -> None:
    """Appends an env step, at a cost that depends only on the agents that it names.

    With `strict`, a bad step raises. Otherwise its valid part is applied, and the rest is kept in
    `window.violations`. The loops are written out because recording spends its time here.
    """
    before, now, tracks = window.stop, window.stop + 1, window.tracks
    if window.terminated or window.truncated or not window.is_reset:
        raise _not_running(window, observations, actions, rewards)
    step = None  # Made only when something unusual happens.
    devices: set[Device] = set()
    try:
        acted = []
        for agent, action in actions.items():
            track = tracks.get(agent)
            if track is None or track.end is not None or len(track.act_t) == len(track.obs_t):
                step = step or _Unusual(window)
                step.stray_action(agent, track, action)
                continue
            outputs = (extras.get(agent) or _NOTHING) if extras else _NOTHING
            if outputs.keys() != track.extras.keys():
                step = step or _Unusual(window)
                outputs = step.other_outputs(agent, track, outputs)
            if type(action) not in ATOMS:
                action = freeze(action, devices)
            if not ATOMS.issuperset(map(type, outputs.values())):
                outputs = {key: freeze(value, devices) for key, value in outputs.items()}
            acted.append((track, action, outputs))

        observed = []
        for agent, value in observations.items():
            track = tracks.get(agent)
            if track is None or track.end is not None:
                step = step or _Unusual(window)
                if not step.admit(agent, "an observation", value):
                    continue
            elif len(track.act_t) != len(track.obs_t) and not (
                agent in actions and agent in rewards
            ):
                step = step or _Unusual(window)
                if not step.early_observation(agent, track, value, agent in actions):
                    continue
            info = _info(infos, agent) if infos else NO_INFO
            observed.append((agent, freeze(value, devices), info))

        paid = []
        for agent, reward in rewards.items():
            track = tracks.get(agent)
            if type(reward) not in NUMBERS or track is None or track.end is not None:
                step = step or _Unusual(window)
                if not (step.is_reward(agent, reward) and step.admit(agent, "a reward", reward)):
                    continue
                reward = freeze(np.asarray(reward) if type(reward) is list else reward, devices)
            paid.append((agent, reward))

        if (terminateds and any(terminateds.values())) or (truncateds and any(truncateds.values())):
            step = step or _Unusual(window)
            step.plan_ends(observations, actions, terminateds or _NOTHING, truncateds or _NOTHING)
    except AttributeError:
        _require_dicts(
            now,
            observations=observations,
            actions=actions,
            rewards=rewards,
            infos=infos or _NOTHING,
            terminateds=terminateds or _NOTHING,
            truncateds=truncateds or _NOTHING,
            extra_model_outputs=extras or _NOTHING,
        )
        _require_dicts(
            now, **{f"extra_model_outputs[{a!r}]": v or {} for a, v in (extras or {}).items()}
        )
        raise

    device = window.device_with(devices, now) if devices else window.device
    if step is not None:
        step.begin(new_track, strict)

    for track, action, outputs in acted:
        track.act_t.append(before)
        track.actions.append(action)
        for key, value in outputs.items():
            track.extras[key].append(value)
    for agent, value, info in observed:
        track = tracks[agent]
        track.obs_t.append(now)
        track.observations.append(value)
        track.infos.append(info)
    for agent, reward in paid:
        track = tracks[agent]
        track.reward_t.append(now)
        track.rewards.append(reward)
    window.stop, window.device = now, device
    if step is not None and step.ends_something:
        step.finish()


class _Unusual:
    """The plan for whatever in a step is more than known agents acting, observing and earning."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.now = window.stop + 1
        self.problems: list[Violation] = []
        self.joining: dict[AgentID, None] = {}
        self.new_outputs: list[tuple[Track, list[str]]] = []
        self.ends: dict[AgentID, End] = {}
        self.terminated = self.truncated = False

    @property
    def ends_something(self) -> bool:
        return bool(self.ends) or self.terminated or self.truncated

    def report(self, code: str, agent: AgentID, data: Any = None, **parts: Any) -> None:
        message = about(agent, self.now, _PROBLEMS[code].format(**parts))
        self.problems.append(Violation(code, agent, self.now, message, freeze(data)))

    def admit(self, agent: AgentID, what: str, value: Any) -> bool:
        """Whether the agent can still get data. One that is new will join."""
        track = self.window.tracks.get(agent)
        if track is None:
            self.joining[agent] = None
        elif track.end is not None:
            data = {what.split()[-1]: value}
            self.report("after-done", agent, data, what=what, since=track.end.env_t)
            return False
        return True

    def stray_action(self, agent: AgentID, track: Track | None, action: Any) -> None:
        if action is None:
            return  # PettingZoo's way to say that an agent does not act.
        if track is not None and track.end is not None:
            self.admit(agent, "an action", action)
            return
        detail = ""
        if track is not None and track.act_t:
            detail = f" (it is still waiting on its action of env step {track.act_t[-1]})"
        self.report("action-without-observation", agent, {"action": action}, detail=detail)

    def other_outputs(self, agent: AgentID, track: Track, outputs: ByAgent) -> ByAgent:
        """An agent's first action in a chunk may bring new keys; after that they are fixed."""
        recorded = {key for key, column in track.extras.items() if len(column)}
        if len(track.act_t) <= track.first and recorded <= outputs.keys():
            self.new_outputs.append((track, list(outputs)))
            return outputs
        data = {"extra_model_outputs": dict(outputs)}
        self.report(
            "extra-outputs-changed", agent, data, expected=list(track.extras), what=list(outputs)
        )
        return {key: outputs.get(key) for key in track.extras}

    def early_observation(self, agent: AgentID, track: Track, value: Any, acted: bool) -> bool:
        """Judges an observation for an agent that was not waiting and is not paid, or idled."""
        if acted:
            self.report("missing-reward", agent)
        else:
            data = {"observation": value}
            self.report("observation-without-action", agent, data, since=track.obs_t[-1])
        return acted

    def is_reward(self, agent: AgentID, reward: Any) -> bool:
        if reward is None:
            return False
        if is_reward(reward):
            return True
        self.report("bad-reward", agent, {"reward": reward}, what=repr(reward))
        return False

    def plan_ends(
        self, observations: ByAgent, actions: ByAgent, terminateds: ByAgent, truncateds: ByAgent
    ) -> None:
        tracks = self.window.tracks
        self.terminated, self.truncated = bool(terminateds.get(ALL)), bool(truncateds.get(ALL))
        everyone = self.terminated or self.truncated
        for agent in [*tracks, *self.joining] if everyone else {**terminateds, **truncateds}:
            terminated = self.terminated or bool(terminateds.get(agent))
            truncated = self.truncated or bool(truncateds.get(agent))
            track = tracks.get(agent)
            running = agent in self.joining if track is None else track.end is None
            if not (running and (terminated or truncated)):
                continue
            waits = (
                track is not None
                and agent not in observations
                and (track.waiting or (agent in actions and len(track.obs_t) > 0))
            )
            if track is not None and waits and truncated:
                since = track.act_t[-1] if track.waiting else self.now - 1
                self.report("no-final-observation", agent, since=since)
            self.ends[agent] = End(self.now, terminated, truncated, waits and not truncated)

    def begin(self, new_track: NewTrack, strict: bool) -> None:
        """The last point at which the step can fail, and the first at which anything changes."""
        window = self.window
        if strict and self.problems:
            raise EpisodeError("\n".join(problem.message for problem in self.problems))
        for agent, track in [(agent, new_track(agent)) for agent in self.joining]:
            window.adopt(agent, track)
        window.violations.extend(self.problems)
        for track, keys in self.new_outputs:
            track.extras = {key: track.extras.get(key) or window.new_column() for key in keys}

    def finish(self) -> None:
        window = self.window
        for agent, end in self.ends.items():
            window.tracks[agent].finish(end)
        window.terminated, window.truncated = self.terminated, self.truncated
        tracks = window.tracks.values()
        if not window.is_done and all(t.end is not None or not t.obs_t for t in tracks):
            window.terminated = any(t.end is not None and t.end.terminated for t in tracks)
            window.truncated = not window.terminated


def is_reward(value: Any) -> bool:
    """Whether a value can be a reward: a number, or an array or tensor of numbers."""
    if leaves.is_tensor(value):
        return True
    if not isinstance(value, int | float | np.generic | np.ndarray | list):
        return False
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except ValueError:
        return False


def _info(infos: ByAgent | None, agent: AgentID) -> Any:
    info = infos.get(agent) if infos else None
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
