"""Checks of a record's form: what it set aside, its endings, chunk edges and columns."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from epviz.checks.findings import (
    ONE_COPY,
    WHOLE_EPISODES,
    Evidence,
    Report,
    Severity,
    finds,
    is_rllibs,
)
from epviz.engine import Violation
from epviz.engine.view import agents_in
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
_DISAGREEMENTS = {
    "edited": "Edit an episode before it is cut, or edit both chunks alike.",
    "sliced by RLlib": "RLlib's own slices cause this, as when it shares a batch among Learners: "
    "use config.learners(num_learners=1), and slice its chunks only after epviz.from_rllib.",
}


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
            if (end := life.end) is not None and end.terminated and end.truncated:
                message = (
                    f"{sentence(named(agent))} is both terminated and truncated at env step "
                    f"{end.env_t}. It counts as terminated, so its last value is not bootstrapped."
                )
                fix = "Set `truncated` only at a limit, and only if `terminated` is not set."
                report.add("terminated-and-truncated", "warning", agent, end.env_t, message, fix)


@finds("chunk-gap", "duplicate-chunk")
def edges(episode: Evidence, report: Report) -> None:
    chunks = [chunk for chunk in episode.chunks if len(chunk)]
    reached = chunks[0].stop if chunks else 0
    for left, right in pairwise(chunks):
        if right.start > reached:
            message = f"No chunk holds the env steps from {reached} to {right.start}."
            fix = "Pass all chunks of the episode, with the file that holds these steps."
            report.add("chunk-gap", "error", None, reached, message, fix)
        elif right.start < reached:
            until = min(reached, right.stop)
            message = f"The env steps from {right.start} to {until} are there more than once."
            report.add("duplicate-chunk", "warning", None, right.start, message, ONE_COPY)
        elif left.stop == right.start:
            for agent in agents_in((left, right)):
                why = left.mismatch(right, agent)
                if why and not report.has("lost-transition", agent):
                    message = f"The chunks disagree about {named(agent)} where they meet: {why}."
                    cause = "sliced by RLlib" if is_rllibs(left) or is_rllibs(right) else "edited"
                    fix = _DISAGREEMENTS[cause]
                    report.add("chunk-gap", "warning", agent, left.stop, message, fix, cause=cause)
        reached = max(reached, right.stop)


@finds("ragged-columns")
def columns(episode: Evidence, report: Report) -> None:
    first_of: dict[object, tuple[object, set[str]]] = {}
    for life in (life for chunk in episode.chunks for life in chunk.agents.values() if life.steps):
        own = set(life.outputs)
        other, keys = first_of.setdefault(life.module_id, (life.id, own))
        if keys != own:
            message = (
                f"Agents {other!r} and {life.id!r} share the module {life.module_id!r}, but only "
                f"one of them has {sorted(map(str, keys ^ own))}. "
                "RLlib would build columns of unequal length."
            )
            fix = "Record the same extra outputs for both, or give them modules of their own."
            env_t = life.env_t(life.steps.start)
            report.add("ragged-columns", "error", life.id, env_t, message, fix, "agents")
