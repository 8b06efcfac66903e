"""The check for history that a model needs and that a chunk's lookback does not reach."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from epviz.checks.findings import Report
from epviz.engine.chunks import Chunks
from epviz.engine.errors import AgentID
from epviz.io.formats.capture import NOTES
from epviz.views.inputs import MissingHistory, agents_of, missing_history, module_of
from epviz.views.requirement import ViewRequirement, is_state_out
from epviz.views.series import Agent, Series
from epviz.views.view_sets import ViewSet
from epviz.wording import named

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


def check(report: Report, chunks: Chunks, truth: Chunks, views: Mapping[Any, ViewSet]) -> None:
    lost: dict[tuple[AgentID, _Need], list[MissingHistory]] = {}
    asked = {
        module_id: {_Need(key, f"The view {key!r}"): view for key, view in own.items()}
        for module_id, own in views.items()
    }
    from_rllib = bool(truth)
    for position, chunk in enumerate(chunks):
        for agent in agents_of(chunk):
            from_rllib |= chunk._window.inferred or "weights_seq_no" in agent.track.extras
            was_cut = position > 0 or from_rllib
            implied = _implied(agent, chunk.custom_data.get(NOTES) or {}) if was_cut else {}
            for need, view in (implied | asked.get(module_of(agent), {})).items():
                if (missing := _missing(agent, need.topic, view)) is not None:
                    lost.setdefault((agent.agent_id, need), []).append(missing)
    for (_, need), found in lost.items():
        _report(report, need, found, from_rllib)


def _implied(agent: Agent, settings: Mapping[str, Any]) -> dict[_Need, ViewRequirement]:
    """The history that a run is known to need, although nobody named a view."""
    needs = {}
    if (frames := settings.get("num_frames") or 1) > 1:
        stack = ViewRequirement("obs", shift=f"{1 - frames}:0", fill=0)
        needs[_Need(FRAME_STACK, f"The stack of {frames} frames")] = stack
    if "state_out" in agent.track.extras and "state_in" not in agent.track.extras:
        needs[_STATE] = ViewRequirement("state_out", shift=-1)
    return needs


def _missing(agent: Agent, key: str, view: ViewRequirement) -> MissingHistory | None:
    track = agent.track
    stop = len(track.obs_t) - (track.end is not None)  # Each observation that it acts on.
    used = view.used_for_training or view.used_for_compute_actions
    has_a_past = track.act_t or track.extras or track.t0
    if not (used and min(view._offsets) < 0 and has_a_past and track.first < stop):
        return None
    if not track.act_t and is_state_out(view.data_col or key):
        view = ViewRequirement("rewards", shift=view.shift)  # The same steps, and it exists.
    return missing_history(Series(agent, key, view, None, trusting=True), track.first, stop)


def lookback_fix(needed: int, from_rllib: bool) -> str:
    setting = f"len_lookback_buffer={needed}"
    if from_rllib:
        setting = f"config.env_runners(episode_lookback_horizon={needed})"
    return f"Keep a lookback of {needed} env steps, which is enough for this episode: {setting}."


def _report(report: Report, need: _Need, found: list[MissingHistory], from_rllib: bool) -> None:
    first = found[0]
    message = (
        f"{need.subject} needs step {first.agent_t} of {named(first.agent_id)}, which the chunk "
        f"from env step {first.env_t_started} no longer holds, so the model {need.effect}. "
        "Lookback counts env steps, but history counts the agent's own."
    )
    needed = max(missing.lookback for missing in found)
    fix, cause = lookback_fix(needed, from_rllib), "cut by RLlib" if from_rllib else "cut"
    cuts = [missing.env_t_started for missing in found]
    report.add(
        "short-lookback", "error", first.agent_id, cuts, message, fix, need.topic, cause, needed
    )
