"""Checks of the env's protocol: what a record set aside, and how its agents ended."""

from __future__ import annotations

import numpy as np

from epviz.checks.findings import (
    ONE_COPY,
    WHOLE_EPISODES,
    Evidence,
    Report,
    Severity,
    finds,
)
from epviz.engine import Violation
from epviz.wording import named, sentence

_REJOIN = (
    "Join and slice RLlib's chunks after epviz.from_rllib, not with RLlib's own methods. Its "
    f"replay buffers join chunks too, unless they get whole episodes: {WHOLE_EPISODES}."
)

# What a violation becomes: its finding's code, severity and fix.
_VIOLATIONS: dict[str, tuple[str, Severity, str]] = {
    "after-done": (
        "after-done",
        "error",
        "Leave a finished agent out of every later step, or end it only in the last step that "
        "pays it.",
    ),
    "no-final-observation": (
        "no-final-observation",
        "error",
        "Have the env give every waiting agent an observation in the step that truncates it.",
    ),
    "time-map": ("time-map", "error", _REJOIN),
    "stale-hanging": ("stale-hanging", "error", _REJOIN),
    "reused-buffer": (
        "reused-buffer",
        "warning",
        "Have the env return a new array or dict each time, with .copy() for instance.",
    ),
    "observation-mismatch": (
        "chunk-gap",
        "error",
        "Pass all files of the recording, and keep its rows in the order in which they were made.",
    ),
    "missing-new-obs": ("no-final-observation", "warning", "Record the column `new_obs` too."),
    "missing-rewards": ("protocol", "error", "Record the column `rewards` for every step."),
    "steps-after-end": (
        "after-done",
        "error",
        "Give each episode an id of its own, and flag only its last step as done.",
    ),
    "repeated-steps": ("duplicate-chunk", "warning", ONE_COPY),
    "module-changed": (
        "module-changed",
        "warning",
        "Map each agent to one policy for a whole episode, and give each episode an id of its own.",
    ),
    "extra-outputs-changed": (
        "ragged-columns",
        "error",
        "Have the policy give the same extra outputs at every step.",
    ),
    "column-length": ("ragged-columns", "error", "Give each column one value for each step."),
    "mixed-storage": (
        "ragged-columns",
        "warning",
        "Keep lists with config.env_runners(episodes_to_numpy=False), or slice after "
        "epviz.from_rllib.",
    ),
    "bad-action-mask": ("protocol", "warning", "Give one 0 or 1 for each action, and allow one."),
    "no-seed": ("protocol", "info", "Let the env's reset take `seed` and `options`."),
}
_OTHER: tuple[str, Severity, str] = (
    "protocol",
    "error",
    "Change the env as the message says; epviz.testing.assert_keeps_protocol tests it.",
)


@finds(*(code for code, _, _ in _VIOLATIONS.values()))
def set_aside(episode: Evidence, report: Report) -> None:
    for chunk in (*episode.truth, *episode.chunks):
        for violation in chunk.violations:
            code, severity, fix = _VIOLATIONS.get(violation.code, _OTHER)
            severity, fix = _special(violation) or (severity, fix)
            topic = violation.data["leaf"] if code == "reused-buffer" else violation.code
            where = violation.agent_id, violation.env_t
            report.add(code, severity, *where, violation.message, fix, topic)


def _special(violation: Violation) -> tuple[Severity, str] | None:
    """The severity and fix, where they depend on more than the violation's code."""
    code, data = violation.code, violation.data if isinstance(violation.data, dict) else {}
    if code == "time-map" and data.get("understood"):
        return "warning", (
            "Read such chunks with env_steps=False, or after epviz.from_rllib. A final observation "
            f"for every agent and {WHOLE_EPISODES} keep the map right."
        )
    if code == "stale-hanging" and (data.get("reward") is None or not np.any(data["reward"])):
        return "warning", _REJOIN
    if code == "reused-buffer" and data.get("whole"):
        return "error", _VIOLATIONS[code][2]
    return None


@finds("terminated-and-truncated")
def endings(episode: Evidence, report: Report) -> None:
    for chunk in episode.own:
        for agent, life in chunk.agents.items():
            if report.has("lost-bootstrap", agent):
                continue
            if (end := life.end) is not None and end.terminated and end.truncated:
                message = (
                    f"{sentence(named(agent))} is both terminated and truncated at env step "
                    f"{end.env_t}. It counts as terminated, so its last value is not bootstrapped."
                )
                fix = "Set `truncated` only at a limit, and only if `terminated` is not set."
                report.add("terminated-and-truncated", "warning", agent, end.env_t, message, fix)
