"""Checks of what a model gets: history that a cut loses, and other inputs than in training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epviz.checks.findings import (
    KEEP_WHOLE,
    ONE_LEARNER,
    Evidence,
    Report,
    Severity,
    finds,
    lives_by_agent,
)
from epviz.engine.errors import AgentID
from epviz.engine.leaves import is_object, stack, to_host
from epviz.engine.values import parts_of
from epviz.engine.view import AgentView, ChunkView, lives_of
from epviz.io.formats.capture import CaptureSettings
from epviz.views.inputs import MissingHistory, agents_of, missing_history, module_of
from epviz.views.requirement import ViewRequirement, is_state_out
from epviz.views.series import Series
from epviz.views.view_sets import ViewSet, is_by_module
from epviz.wording import count, named

FRAME_STACK = "the frame stack"
"""The topic of a finding about RLlib's own frame stacking."""


class _Need(NamedTuple):
    """Something that reads history, as the message speaks of it."""

    topic: str
    subject: str
    effect: str = "gets zeros in its place"


_STATE = _Need(
    "the recurrent state",
    "The recurrent state",
    "starts from a wrong state, or RLlib's learner raises IndexError",
)


@finds("short-lookback")
def lookback(episode: Evidence, report: Report) -> None:
    """Beside the views, it checks the history that a run is known to need once it is cut."""
    if not (episode.views or episode.settings.num_frames > 1 or _has_state(episode)):
        return
    lost: dict[tuple[AgentID, _Need], list[MissingHistory]] = {}
    dropped_at: dict[tuple[AgentID, _Need], int] = {}
    from_rllib, reader = bool(episode.truth), _Reader(episode.views, episode.settings)
    for position, chunk in enumerate(episode.chunks):
        for life in agents_of(chunk):
            from_rllib |= chunk.inferred or "weights_seq_no" in life.output_names
            for need, view in reader.needs(life, bool(position or from_rllib)).items():
                if (missing := _missing(life, need.topic, view)) is not None:
                    if (key := (life.id, need)) not in lost:
                        dropped_at[key] = losing_cut(episode.chunks, position, missing)
                    lost.setdefault(key, []).append(missing)
    if not lost:
        return
    # One number for all agents and views, since there is only one setting.
    needed = max(missing.lookback for found in lost.values() for missing in found)
    fix = (
        f"Keep a lookback of {count(needed, 'env step')} at every cut, which is enough for this "
        f"episode: len_lookback_buffer={needed}."
    )
    if from_rllib:  # Its cuts fall elsewhere in every episode.
        anywhere = enough_lookback(episode.own, episode.views, episode.settings)
        needed = anywhere if episode.truth else max(anywhere, needed)
        fix = lookback_fix(needed, episode.settings)
    for (agent, need), found in lost.items():
        cuts, cause = [m.env_t_started for m in found], "cut by RLlib" if from_rllib else "cut"
        message = (
            f"{need.subject} needs step {found[0].agent_t} of {named(agent)}, which the chunk from "
            f"env step {cuts[0]} no longer holds, so the model {need.effect}. The cut at env step "
            f"{dropped_at[agent, need]} dropped it. Lookback counts env steps, but history counts "
            "the agent's own."
        )
        report.add("short-lookback", "error", agent, cuts, message, fix, need.topic, cause, needed)


def _has_state(episode: Evidence) -> bool:
    return any("state_out" in one.output_names for lives in episode.lives.values() for one in lives)


class _Reader:
    """What reads an agent's history: its module's views, a frame stack and a recurrent state."""

    def __init__(self, views: Mapping[Any, ViewSet], settings: CaptureSettings) -> None:
        self._asked = {
            module_id: {
                _Need(key, f"The view {key!r}"): view
                for key, view in own.items()
                if view.used_for_training or view.used_for_compute_actions
            }
            for module_id, own in views.items()
        }
        self._stacked = {}
        if (frames := settings.num_frames) > 1:
            view = ViewRequirement("obs", shift=f"{1 - frames}:0", fill=0)
            self._stacked[_Need(FRAME_STACK, f"The stack of {frames} frames")] = view

    def needs(self, life: AgentView, is_cut: bool = True) -> dict[_Need, ViewRequirement]:
        known, outputs = dict(self._stacked), life.output_names
        if "state_out" in outputs and "state_in" not in outputs:
            known[_STATE] = ViewRequirement("state_out", shift=-1)
        return (known if is_cut else {}) | self._asked.get(module_of(life), {})


def _missing(life: AgentView, key: str, view: ViewRequirement) -> MissingHistory | None:
    start, stop = life.steps.start, life.held.stop - (life.end is not None)  # Where it acts.
    has_a_past = life.acted or life.outputs or life.held.start
    if not (min(view._offsets) < 0 and has_a_past and start < stop):
        return None
    if is_state_out(view.data_col or key) and not (
        life.acted and any(map(is_state_out, life.outputs))
    ):
        view = ViewRequirement("rewards", shift=view.shift)  # The same steps, and it exists.
    return missing_history(Series(life, key, view, None, trusting=True), start, stop)


def losing_cut(chunks: Sequence[ChunkView], position: int, missing: MissingHistory) -> int:
    """The env step of the cut that dropped what the chunk at `position` misses.

    It may be an earlier one than the chunk's own, whose lookback cannot bring the step back.
    """
    env_t = missing.env_t_started - missing.lookback
    while position and missing.least:
        before = chunks[position - 1]
        if before.stop != chunks[position].start or before.start - before.lookback <= env_t:
            break
        position -= 1
    return chunks[position].start


def enough_lookback(
    chunks: Sequence[ChunkView], views: Mapping[Any, ViewSet], settings: CaptureSettings
) -> int:
    """A lookback that keeps all the history that is read, wherever the cuts fall."""
    reader, enough = _Reader(views, settings), 0
    for lives in lives_by_agent(chunks).values():
        reads = (view for life in lives for view in reader.needs(life).values())
        if (depth := max((-min(view._offsets) for view in reads), default=0)) > 0:
            times = np.unique(np.concatenate([life.observed_at() for life in lives]))
            if lives[-1].end is None:
                times = np.append(times, lives[-1].chunk.stop + 1)
            # The worst cut for a step comes just before the next observation.
            oldest = times[np.maximum(np.arange(len(times) - 1) - depth, 0)]
            enough = max(enough, int((times[1:] - 1 - oldest).max(initial=0)))
    return enough


def lookback_fix(needed: int, settings: CaptureSettings) -> str:
    """For history that RLlib has lost. If the lookback was enough, it is not to blame."""
    if needed <= (settings.episode_lookback_horizon or 0):
        return ONE_LEARNER if (settings.num_learners or 0) > 1 else KEEP_WHOLE
    return (
        f"Keep a lookback of {count(needed, 'env step')}, which is enough for this episode "
        f"wherever it is cut: config.env_runners(episode_lookback_horizon={needed})."
    )


@finds("input-mismatch")
def acting_and_training(episode: Evidence, report: Report) -> None:
    unchecked, settings = dict(episode.views), episode.settings
    # A true episode has the observations from before the env-to-module pieces.
    recorded = settings.handed_on and settings.model_inputs
    for chunk in episode.chunks if unchecked or recorded else ():
        for life in agents_of(chunk):
            if merged := unchecked.pop(module_of(life), None):
                _views_differ(report, life, merged, episode.given_views)
            if recorded:
                _recorded_differs(episode, report, life)


def _views_differ(report: Report, life: AgentView, views: ViewSet, given: Any) -> None:
    """Views that are used both for acting and for training, but not with the same values."""
    both = {k: v for k, v in views.items() if v.used_for_compute_actions and v.used_for_training}
    agent, env_t = life.id, life.env_t(life.t_started)
    for key, view in both.items():
        column = (view.data_col or key).partition("/")[0]
        if column in ("actions", "rewards", *life.outputs) and key != column and 0 in view._offsets:
            message = (
                f"The view {key!r} of {named(agent)} includes offset 0 of {column!r}. "
                "That is not known yet when acting, but is there in training."
            )
            fix = "End the shift at -1, or give the view used_for_compute_actions=False."
            report.add("input-mismatch", "error", agent, env_t, message, fix, key, "offset 0")
    if not is_old_stack(given.get(module_of(life)) if is_by_module(given) else given):
        return
    depth = max(
        -min(v._offsets) + ((v.data_col or k) in ("obs", "infos")) for k, v in views.items()
    )
    for key in ("prev_actions", "prev_rewards"):
        if key in both and depth > 1:
            message = (
                f"With a view that reaches {depth} steps back, RLlib's AgentCollector gives "
                f"{named(agent)} a {key!r} that is one step stale when acting, but not in training."
            )
            shift = [offset + 1 for offset in both[key]._offsets]
            fix = (
                f"Give {key!r} used_for_compute_actions=False. When acting, read a view of another "
                f"name instead: ViewRequirement({key.removeprefix('prev_')!r}, "
                f"shift={shift[0] if len(shift) == 1 else shift}, used_for_training=False). "
                "There RLlib's offset 0 is the last completed step."
            )
            report.add("input-mismatch", "error", agent, env_t, message, fix, key, f"stale {shift}")


def is_old_stack(policy: Any) -> bool:
    views = getattr(policy, "view_requirements", policy)
    kinds = map(type, views.values()) if isinstance(views, Mapping) else ()
    return any(kind.__module__.startswith("ray.") for kind in kinds)


def _recorded_differs(episode: Evidence, report: Report, life: AgentView) -> None:
    """Compares what a capture saw the model get with what RLlib's chunk holds."""
    truth = [true for true in lives_of(life.id, episode.truth) if true.has_inputs]
    if len(truth) == 1 and _all_agree(truth[0], life, episode.settings.num_frames > 1):
        return
    recorded = [true.inputs for true in truth]
    observations, states = life.observations, life.outputs.get("state_out")
    severity: Severity = "info" if episode.settings.learner_connector else "error"
    for agent_t in life.steps if recorded else ():
        env_t, stored = life.env_t(agent_t), {"obs": observations[agent_t]}
        if states is not None and agent_t > life.shown.start and agent_t - 1 in states.steps:
            stored["state_in"] = states[agent_t - 1]
        inputs: Any = next((found[env_t] for found in recorded if env_t in found), {})
        if report.has("changed-observation", life.id):
            del stored["obs"]  # It is the chunk that differs from the env, not the model's input.
        for key in filter(inputs.__contains__, stored):
            stacked = key == "obs" and episode.settings.num_frames > 1
            if path := _first_difference(key, inputs[key], stored[key], stacked):
                message = (
                    f"At env step {env_t} the model of {named(life.id)} acted on another "
                    f"{path} than RLlib's chunk holds."
                )
                if severity == "info":
                    message += " That is fine if your learner pieces make the same change."
                fix = (
                    "Have the env-to-module piece write its result into the episode, with "
                    "set_observations, or add the same piece to the learner pipeline."
                )
                report.add("input-mismatch", severity, life.id, env_t, message, fix, path, "stored")


def _all_agree(true: AgentView, life: AgentView, stacked: bool) -> bool:
    """Whether whole columns show that no step differs. If not, each step has to be looked at."""
    steps, states = life.steps, life.outputs.get("state_out")
    sides = [("obs", life.observations, steps, 0)]
    if states is not None:
        first = max(steps.start, life.shown.start + 1, states.steps.start + 1)
        sides.append(("state_in", states, range(first, steps.stop), 1))
    for key, stored, some, back in sides:
        got = true.inputs_under(key, life.observed_at(some).tolist())
        if got and not _rows_agree(
            got, stored.on_host(some.start - back, some.stop - back), stacked and key == "obs"
        ):
            return False
    return True


def _rows_agree(got: list[Any], stored: Any, stacked: bool) -> bool:
    kinds = set(map(type, got))
    if isinstance(stored, dict | tuple):
        parts = dict(parts_of(stored) or ())
        if kinds != {type(stored)} or set(map(len, got)) != {len(parts)}:
            return False
        try:
            return all(_rows_agree([row[k] for row in got], parts[k], stacked) for k in parts)
        except KeyError:
            return False
    if kinds != {np.ndarray} or type(stored) is not np.ndarray or is_object(stored):
        return False
    batch, stacked = stack(got, None), stacked and stored.ndim > 1
    if stacked and stored.size and batch.size % stored.size:
        return False
    return not is_object(batch) and _first_difference("column", batch, stored, stacked) is None


def _first_difference(path: str, got: Any, stored: Any, stacked: bool) -> str | None:
    """The first leaf that differs. `got` has a batch axis of 1, and may have a time axis of 1."""
    if isinstance(stored, dict | tuple):
        ours, theirs = dict(parts_of(stored) or ()), dict(parts_of(got) or ())
        same_kind = isinstance(got, dict if isinstance(stored, dict) else tuple | list)
        if not same_kind or ours.keys() != theirs.keys():
            return path
        found = (_first_difference(f"{path}/{k}", theirs[k], ours[k], stacked) for k in ours)
        return next(filter(None, found), None)
    if isinstance(got, dict | tuple):
        return path
    got, stored = np.asarray(to_host(got)), np.asarray(to_host(stored))
    if stacked and stored.ndim and stored.size and not got.size % stored.size:
        # The newest frame. Lost ones are "short-lookback".
        got = got.reshape(*stored.shape[:-1], -1)[..., -stored.shape[-1] :]
    if got.size != stored.size:
        return path
    if np.array_equal(got.ravel(), stored.ravel()):
        return None
    if got.dtype.kind not in "biuf" or stored.dtype.kind not in "biuf":
        return path
    close = np.allclose(got.ravel(), stored.ravel(), rtol=1e-5, atol=1e-7, equal_nan=True)
    return None if close else path
