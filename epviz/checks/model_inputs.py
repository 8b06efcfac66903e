"""The check for model inputs that differ between acting and training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from epviz.checks.findings import Report, Severity
from epviz.engine.chunks import Chunks, tracks_of
from epviz.engine.leaves import to_host
from epviz.engine.track import Track
from epviz.io.formats.capture import NOTES
from epviz.views.inputs import agents_of, module_of
from epviz.views.series import Agent
from epviz.views.view_sets import ViewSet, is_by_module

_RESULTS = ("actions", "rewards")


def check(
    report: Report, chunks: Chunks, truth: Chunks, views: Mapping[Any, ViewSet], given: Any
) -> None:
    """`views` are merged and by module, and `given` is what the user passed for them."""
    unchecked = dict(views)
    for chunk in chunks:
        for agent in agents_of(chunk):
            if merged := unchecked.pop(module_of(agent), None):
                _views_differ(report, agent, merged, given)
            _recorded_differs(report, agent, truth, chunk.custom_data.get(NOTES) or {})


def _views_differ(report: Report, agent: Agent, views: ViewSet, given: Any) -> None:
    """Views that are used both for acting and for training, but not with the same values."""
    both = {k: v for k, v in views.items() if v.used_for_compute_actions and v.used_for_training}
    env_t = agent.track.obs_t[agent.track.row0]
    for key, view in both.items():
        column = (view.data_col or key).partition("/")[0]
        comes_later = column in _RESULTS or column in agent.track.extras
        if comes_later and key != column and 0 in view._offsets:
            message = (
                f"The view {key!r} of {agent.name} includes offset 0 of {column!r}. "
                "That is not known yet when acting, but is there in training."
            )
            fix = "End the shift at -1, or give the view used_for_compute_actions=False."
            report.add(
                "input-mismatch", "error", agent.agent_id, env_t, message, fix, key, "offset 0"
            )
    given = given.get(module_of(agent)) if is_by_module(given) else given
    if not _is_old_stack(given):
        return
    depth = max(
        -min(v._offsets) + ((v.data_col or k) in ("obs", "infos")) for k, v in views.items()
    )
    for key in ("prev_actions", "prev_rewards"):
        if key in both and depth > 1:
            message = (
                f"With a view that reaches {depth} steps back, RLlib's AgentCollector gives "
                f"{agent.name} a {key!r} that is one step stale when acting, but not in "
                "training."
            )
            offsets = [offset + 1 for offset in both[key]._offsets]
            fix = (
                f"Give {key!r} used_for_compute_actions=False. When acting, read a view of another "
                f"name instead: ViewRequirement({key.removeprefix('prev_')!r}, "
                f"shift={offsets[0] if len(offsets) == 1 else offsets}, used_for_training=False). "
                "There RLlib's offset 0 is the last completed step."
            )
            cause = f"stale at {offsets}"
            report.add("input-mismatch", "error", agent.agent_id, env_t, message, fix, key, cause)


def _is_old_stack(policy: Any) -> bool:
    views = getattr(policy, "view_requirements", policy)
    kinds = map(type, views.values()) if isinstance(views, Mapping) else ()
    return any(kind.__module__.startswith("ray.") for kind in kinds)


def _recorded_differs(
    report: Report, agent: Agent, truth: Chunks, settings: Mapping[str, Any]
) -> None:
    """Compares what a capture saw the model get with what RLlib's chunk gives the learner."""
    if not (settings.get("handed_on") and settings.get("model_inputs")):
        return  # A true episode has the observations from before the env-to-module pieces.
    recorded = [track.inputs for track in tracks_of(agent.agent_id, truth) if track.inputs]
    track = agent.track
    for row in range(track.first, track.first + track.steps) if recorded else ():
        env_t = track.obs_t[row]
        inputs: Any = next((found[env_t] for found in recorded if env_t in found), {})
        for key, stored in _stored(track, row).items():
            stacked = key == "obs" and (settings.get("num_frames") or 1) > 1
            path = _first_difference(key, inputs[key], stored, stacked) if key in inputs else None
            if path is not None:
                message = (
                    f"At env step {env_t} the model of {agent.name} acted on another "
                    f"{path} than the episode holds for training."
                )
                fix = (
                    "Have the env-to-module piece write its result into the episode, with "
                    "set_observations, or add the same piece to the learner pipeline."
                )
                severity: Severity = "error"
                if settings.get("learner_connector"):
                    severity = "info"
                    message += " That is fine if your learner pieces make the same change."
                report.add(
                    "input-mismatch",
                    severity,
                    agent.agent_id,
                    env_t,
                    message,
                    fix,
                    path,
                    "not stored",
                )


def _stored(track: Track, row: int) -> dict[str, Any]:
    stored = {"obs": track.observations.item(row)}
    if row > track.back and "state_out" in (previous := track.extras_at(row - 1)):
        stored["state_in"] = previous["state_out"]
    return stored


def _first_difference(path: str, got: Any, stored: Any, stacked: bool) -> str | None:
    """The first leaf that differs. `got` has a batch axis of 1, and may have a time axis of 1."""
    if isinstance(stored, dict | tuple):
        keys = list(stored) if isinstance(stored, dict) else range(len(stored))
        same_kind = isinstance(got, dict if isinstance(stored, dict) else tuple | list)
        if not same_kind or len(got) != len(stored) or any(_lacks(got, key) for key in keys):
            return path
        found = (_first_difference(f"{path}/{k}", got[k], stored[k], stacked) for k in keys)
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


def _lacks(value: Any, key: Any) -> bool:
    return isinstance(value, dict) and key not in value
