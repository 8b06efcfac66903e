"""Checks of how chunks meet and agents end, and of what recording or an import set aside."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from epviz.checks.findings import WHOLE_EPISODES, Report, Severity
from epviz.engine import Violation
from epviz.engine.chunks import Chunks
from epviz.engine.joins import mismatch
from epviz.wording import named, sentence

_REJOIN = (
    "Join and slice RLlib's chunks after epviz.from_rllib, not with RLlib's own methods. Its "
    f"replay buffers join chunks too, unless they get whole episodes: {WHOLE_EPISODES}."
)
_ONE_COPY = "Keep one copy of these steps, since training on all of them counts them again."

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
    "repeated-steps": ("duplicate-chunk", "warning", _ONE_COPY),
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


def violations(report: Report, chunks: Chunks) -> None:
    for chunk in chunks:
        for violation in chunk._window.violations:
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


def endings(report: Report, chunks: Chunks) -> None:
    for chunk in chunks:
        for agent, track in chunk._window.tracks.items():
            if (end := track.end) is not None and end.terminated and end.truncated:
                message = (
                    f"{sentence(named(agent))} is both terminated and truncated at env step "
                    f"{end.env_t}. It counts as terminated, so its last value is not bootstrapped."
                )
                fix = "Set `truncated` only at a limit, and only if `terminated` is not set."
                report.add("terminated-and-truncated", "warning", agent, end.env_t, message, fix)


def edges(report: Report, chunks: Chunks) -> None:
    """`chunks` are in order of their starts."""
    windows = [chunk._window for chunk in chunks if len(chunk)]
    reached = windows[0].stop if windows else 0
    for left, right in pairwise(windows):
        if right.start > reached:
            message = f"No chunk holds the env steps from {reached} to {right.start}."
            fix = "Pass all chunks of the episode, with the file that holds these steps."
            report.add("chunk-gap", "error", None, reached, message, fix)
        elif right.start < reached:
            until = min(reached, right.stop)
            message = f"The env steps from {right.start} to {until} are there more than once."
            report.add("duplicate-chunk", "warning", None, right.start, message, _ONE_COPY)
        elif left.stop == right.start:
            for agent in {**left.tracks, **right.tracks}:
                pair = left.tracks.get(agent), right.tracks.get(agent)
                problem = mismatch(*pair, left.stop, left.inferred or right.inferred)
                if problem is not None and not report.has("lost-transition", agent):
                    message = (
                        f"The chunks disagree about {named(agent)} where they meet: {problem}."
                    )
                    cause = "edited"
                    fix = "Edit an episode before it is cut, or edit both chunks alike."
                    if left.inferred or right.inferred:
                        cause = "sliced by RLlib"
                        fix = (
                            "RLlib's own slices cause this, as when it shares a batch among "
                            "Learners: use config.learners(num_learners=1), and slice its chunks "
                            "only after epviz.from_rllib."
                        )
                    report.add("chunk-gap", "warning", agent, left.stop, message, fix, None, cause)
        reached = max(reached, right.stop)


def columns(report: Report, chunks: Chunks) -> None:
    first_of: dict[object, tuple[object, set[str]]] = {}
    for chunk in chunks:
        for agent, track in chunk._window.tracks.items():
            if not track.steps:
                continue
            other, keys = first_of.setdefault(track.module_id, (agent, set(track.extras)))
            if keys != track.extras.keys():
                message = (
                    f"Agents {other!r} and {agent!r} share the module {track.module_id!r}, but "
                    f"only one of them has {sorted(map(str, keys ^ track.extras.keys()))}. "
                    "RLlib would build columns of unequal length."
                )
                fix = "Record the same extra outputs for both, or give them modules of their own."
                env_t = track.obs_t[track.first]
                report.add("ragged-columns", "error", agent, env_t, message, fix, "agents")
