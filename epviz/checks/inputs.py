"""Checks of what models get: lost history, and inputs that differ between acting and training."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from epviz.checks.findings import Report, Severity
from epviz.engine.chunks import Chunks, tracks_of
from epviz.engine.leaves import to_host
from epviz.engine.track import Track
from epviz.engine.wording import named, sentence
from epviz.io.captures import NOTES
from epviz.views.inputs import MissingHistory, agents_of, missing_history, module_of
from epviz.views.requirement import ViewRequirement
from epviz.views.series import Agent, Series
from epviz.views.view_sets import ViewSet, is_by_module, views_for

_RESULTS = ("actions", "rewards")


def check(report: Report, chunks: Chunks, truth: Chunks, views: Any) -> None:
    lost: dict[tuple[Any, str], list[MissingHistory]] = {}
    by_module: dict[Any, ViewSet] = {}
    from_rllib = bool(truth)
    for position, chunk in enumerate(chunks):
        settings = chunk.custom_data.get(NOTES) or {}
        for agent in agents_of(chunk):
            if (module_id := module_of(agent)) not in by_module:
                unknown = is_by_module(views) and module_id not in views
                by_module[module_id] = (
                    None if unknown else views_for(views, module_id)
                ) or ViewSet()
                _views_differ(report, agent, by_module[module_id], views)
            from_rllib |= chunk._window.inferred or "weights_seq_no" in agent.track.extras
            was_cut = position > 0 or from_rllib
            needs = {**(_implied(agent, settings) if was_cut else {}), **by_module[module_id]}
            for missing in _missing(agent, needs):
                lost.setdefault((agent.agent_id, missing.key), []).append(missing)
            _recorded_differs(report, agent, truth or [chunk], settings)
    for found in lost.values():
        _short_lookback(report, found, from_rllib)


def _implied(agent: Agent, settings: Mapping[str, Any]) -> dict[str, ViewRequirement]:
    """The history that a run is known to need, although nobody named a view."""
    needs = {}
    if (frames := settings.get("num_frames") or 1) > 1:
        needs[f"the stack of {frames} frames"] = ViewRequirement(
            "obs", shift=f"{1 - frames}:0", fill=0
        )
    for key in map(str, agent.track.extras):
        if key == "state_out" and "state_in" not in agent.track.extras:
            needs["the recurrent state"] = ViewRequirement(key, shift=-1)
    return needs


def _missing(agent: Agent, views: Mapping[str, ViewRequirement]) -> Iterator[MissingHistory]:
    track = agent.track
    stop = len(track.obs_t) - (track.end is not None)  # Each observation that it acts on.
    for key, view in views.items():
        used = view.used_for_training or view.used_for_compute_actions
        if (
            used
            and min(view._offsets) < 0
            and track.first < stop
            and (track.act_t or track.extras or track.t0)
        ):
            column = (view.data_col or key).partition("/")[0]
            if not track.act_t and column.startswith("state_out"):
                view = ViewRequirement(
                    "rewards", shift=view.shift
                )  # The same steps, and it exists.
            missing = missing_history(
                Series(agent, key, view, None, trusting=True), track.first, stop
            )
            if missing is not None:
                yield missing


def _short_lookback(report: Report, found: list[MissingHistory], from_rllib: bool) -> None:
    first, needed = found[0], max(missing.lookback for missing in found)
    what = first.key if " " in first.key else f"the view {first.key!r}"
    effect = "gets zeros in its place"
    if first.key == "the recurrent state":
        effect = "starts from a wrong state, or RLlib's learner raises IndexError"
    message = (
        f"{sentence(what)} needs step {first.agent_t} of {named(first.agent_id)}, "
        f"which the chunk from env step {first.env_t_started} no longer holds, so the model "
        f"{effect}. Lookback counts env steps, but history counts the agent's own."
    )
    setting = f"len_lookback_buffer={needed}"
    if from_rllib:
        setting = f"config.env_runners(episode_lookback_horizon={needed})"
    fix = f"Keep a lookback of {needed} env steps, which is enough for this episode: {setting}."
    cuts = [missing.env_t_started for missing in found]
    report.add("short-lookback", "error", first.agent_id, cuts, message, fix, first.key)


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
            report.add("input-mismatch", "error", agent.agent_id, env_t, message, fix, key)
    given = given.get(module_of(agent)) if is_by_module(given) else given
    originals = getattr(given, "view_requirements", given)
    if not isinstance(originals, Mapping) or not any(
        type(view).__module__.startswith("ray.") for view in originals.values()
    ):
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
            report.add("input-mismatch", "error", agent.agent_id, env_t, message, fix, key)


def _recorded_differs(
    report: Report, agent: Agent, sources: Chunks, settings: Mapping[str, Any]
) -> None:
    """Compares what a capture saw the model get with what the chunk gives the learner."""
    recorded = [track.inputs for track in tracks_of(agent.agent_id, sources) if track.inputs]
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
                report.add("input-mismatch", severity, agent.agent_id, env_t, message, fix, path)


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
