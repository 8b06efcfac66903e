"""Checks of the env's protocol: what a record set aside, and how its agents ended."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from epviz.checks.fidelity import blame
from epviz.checks.findings import (
    ONE_COPY,
    WHOLE_EPISODES,
    Evidence,
    Report,
    Severity,
    finds,
    is_without_rllib,
)
from epviz.checks.masked_actions import forbidden_actions
from epviz.engine import Violation
from epviz.engine.view import ChunkView, Provenance
from epviz.io.formats.capture import Mishap
from epviz.wording import named, sentence

NOTABLE_SILENCE, SUSPECT_SILENCE = 20, 1000
"""From how many env steps with no observation `no-progress` is an info, and a warning."""

_SLICES = (Provenance.SLICED, Provenance.RLLIB_SLICE, Provenance.REPLAYED_SLICE)
_MOVE_ON = (
    "Have step() return an observation for each agent that is to act next, or end the episode "
    'with "__all__".'
)
_KEEP_FLAGS = (
    "If an episode ended there, its done flag was lost: store both `terminated` and `truncated`. "
    "Otherwise keep all rows of an episode, in the order in which they were made."
)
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
        "pays it. If it comes back to life, give it a new id for each life.",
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
    "missing-all": (
        "protocol",
        "error",
        'Put "__all__" into terminateds at every step: False until the whole episode terminates.',
    ),
    "no-progress": ("no-progress", "warning", _MOVE_ON),
    "autoreset": (
        "autoreset",
        "error",
        'Pass autoreset="same-step" if the env resets in the step that ends an episode, or if the '
        "loop leaves its reset steps out. Otherwise store each done flag in the row of the step "
        "that returned it, and as a copy.",
    ),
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
            if violation.code == "observation-without-action" and _is_skipped(episode, violation):
                continue
            code, severity, fix = _verdict(violation)
            if fix == _REJOIN and chunk.provenance.replayed:  # Nobody has joined these.
                fix = blame(chunk, "chunks")[1]
            if violation.code == "observation-mismatch" and is_without_rllib(chunk.episode):
                fix = _KEEP_FLAGS
            topic = violation.data["leaf"] if code == "reused-buffer" else violation.code
            where = violation.agent_id, violation.env_t
            report.add(code, severity, *where, violation.message, fix, topic)


def is_harmless(violation: Violation) -> bool:
    """Whether its finding is only a note, so that nothing should show it as an error."""
    return _verdict(violation)[1] == "info"


def _verdict(violation: Violation) -> tuple[str, Severity, str]:
    code, severity, fix = _VIOLATIONS.get(violation.code, _OTHER)
    return code, *(_special(violation) or (severity, fix))


def _is_skipped(episode: Evidence, violation: Violation) -> bool:
    """In a step that it takes for a reset, RLlib lets nobody act. That is not the env's doing."""
    mishaps = (mishap for settings in episode.own_settings for mishap in settings.mishaps)
    return any(why == Mishap.NOT_RESET and stop == violation.env_t for why, _, stop in mishaps)


def _special(violation: Violation) -> tuple[Severity, str] | None:
    """The severity and fix, where they depend on more than the violation's code."""
    code, data = violation.code, violation.data if isinstance(violation.data, dict) else {}
    if code == "time-map" and data.get("understood"):
        return "info", (
            "Train batches are not built from this map. To read such chunks yourself, pass "
            "env_steps=False, or use epviz.from_rllib. The map is right if every agent gets a "
            "final observation, and none joins after a cut."
        )
    if code == "stale-hanging" and (data.get("reward") is None or not np.any(data["reward"])):
        return "info", _REJOIN
    if code == "reused-buffer" and data.get("whole"):
        return "error", _VIOLATIONS[code][2]
    return None


@finds("terminated-and-truncated")
def endings(episode: Evidence, report: Report) -> None:
    lives = [life for chunk in episode.own for life in chunk.agents.values()]
    ends = {life.id: life.end for life in lives if life.end is not None}
    both = {agent: end.env_t for agent, end in ends.items() if end.terminated and end.truncated}
    if not both:
        return
    # PettingZoo sets both flags to end a game on an illegal move, which is reported already.
    cheats = (life for life in lives if report.has("masked-action", life.id))
    explained = {env_t + 1 for life in cheats for env_t in forbidden_actions(life)}
    for agent, env_t in both.items():
        if env_t not in explained and not report.has("lost-bootstrap", agent):
            message = (
                f"{sentence(named(agent))} is both terminated and truncated at env step {env_t}. "
                "It counts as terminated, so its last value is not bootstrapped."
            )
            fix = (
                "Change nothing if it really ended just as a limit was reached. If only the limit "
                "ended it, set `truncated` and not `terminated`."
            )
            report.add("terminated-and-truncated", "info", agent, env_t, message, fix)


@finds("no-progress")
def progress(episode: Evidence, report: Report) -> None:
    """An unfinished episode whose last steps have no observation, far longer than any before."""
    last = episode.own[-1]
    if last.is_done or last.provenance in _SLICES or report.has("no-progress", None):
        return
    chunks = _unbroken_tail(episode.own)
    lives = [life for chunk in chunks for life in chunk.agents.values() if life.held]
    since = max((life.env_t(life.held[-1]) for life in lives), default=chunks[0].start)
    if (silence := last.stop - since) < NOTABLE_SILENCE:
        return
    seen = np.unique(np.concatenate([[since], *(life.observed_at() for life in lives)]))
    if silence > 2 * np.diff(seen).max(initial=0):
        message = (
            f"No agent observed in the {silence:,} env steps after env step {since}, where the "
            "record of this episode ends, so they gave nothing to train on. The env has stalled, "
            "unless it is meant to run that long on its own."
        )
        severity: Severity = "warning" if silence >= SUSPECT_SILENCE else "info"
        report.add("no-progress", severity, None, since, message, _MOVE_ON)


def _unbroken_tail(chunks: Sequence[ChunkView]) -> Sequence[ChunkView]:
    """The chunks after the last gap, in which agents may have observed."""
    gaps = [at for at in range(1, len(chunks)) if chunks[at].start > chunks[at - 1].stop]
    return chunks[max(gaps, default=0) :]
