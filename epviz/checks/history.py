"""The check for history that a model needs and that a chunk's lookback does not reach."""

from __future__ import annotations

from typing import NamedTuple

from epviz.checks.evidence import Evidence, finds
from epviz.checks.findings import Report
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView
from epviz.views.inputs import MissingHistory, agents_of, missing_history, module_of
from epviz.views.requirement import ViewRequirement, is_state_out
from epviz.views.series import Series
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


@finds("short-lookback")
def lookback(episode: Evidence, report: Report) -> None:
    """Beside the views, it checks the history that a run is known to need once it is cut."""
    asked = {
        module_id: {_Need(key, f"The view {key!r}"): view for key, view in own.items()}
        for module_id, own in episode.views.items()
    }
    stacked = {}
    if (frames := episode.settings.num_frames) > 1:
        stack = ViewRequirement("obs", shift=f"{1 - frames}:0", fill=0)
        stacked[_Need(FRAME_STACK, f"The stack of {frames} frames")] = stack
    lost: dict[tuple[AgentID, _Need], list[MissingHistory]] = {}
    from_rllib = bool(episode.truth)
    for position, chunk in enumerate(episode.chunks):
        for life in agents_of(chunk):
            outputs = life.outputs
            from_rllib |= chunk.inferred or "weights_seq_no" in outputs
            known = dict(stacked)
            if "state_out" in outputs and "state_in" not in outputs:
                known[_STATE] = ViewRequirement("state_out", shift=-1)
            needs = (known if position or from_rllib else {}) | asked.get(module_of(life), {})
            for need, view in needs.items():
                if (missing := _missing(life, need.topic, view)) is not None:
                    lost.setdefault((life.id, need), []).append(missing)
    for (agent, need), found in lost.items():
        cuts, needed = [m.env_t_started for m in found], max(m.lookback for m in found)
        message = (
            f"{need.subject} needs step {found[0].agent_t} of {named(agent)}, which the chunk from "
            f"env step {cuts[0]} no longer holds, so the model {need.effect}. "
            "Lookback counts env steps, but history counts the agent's own."
        )
        fix, cause = lookback_fix(needed, from_rllib), "cut by RLlib" if from_rllib else "cut"
        report.add("short-lookback", "error", agent, cuts, message, fix, need.topic, cause, needed)


def _missing(life: AgentView, key: str, view: ViewRequirement) -> MissingHistory | None:
    start, stop = life.steps.start, life.held.stop - (life.end is not None)  # Where it acts.
    used = view.used_for_training or view.used_for_compute_actions
    has_a_past = life.acted or life.outputs or life.held.start
    if not (used and min(view._offsets) < 0 and has_a_past and start < stop):
        return None
    if not life.acted and is_state_out(view.data_col or key):
        view = ViewRequirement("rewards", shift=view.shift)  # The same steps, and it exists.
    return missing_history(Series(life, key, view, None, trusting=True), start, stop)


def lookback_fix(needed: int, from_rllib: bool) -> str:
    setting = f"len_lookback_buffer={needed}"
    if from_rllib:
        setting = f"config.env_runners(episode_lookback_horizon={needed})"
    return f"Keep a lookback of {needed} env steps, which is enough for this episode: {setting}."
