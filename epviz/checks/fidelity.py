"""RLlib's chunks held against the true episode: observations, actions and endings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from epviz.checks.comparing import Comparer, contrast, plainly_equal
from epviz.checks.findings import (
    JOIN_EARLIER,
    ONE_LEARNER,
    Evidence,
    Report,
    finds,
    is_out_of_step,
    lives_by_agent,
)
from epviz.engine import EpisodeError, concat
from epviz.engine.columns import Packed
from epviz.engine.view import AgentView, ChunkView, End, Values
from epviz.io.formats.capture import MODEL_ACTIONS, CaptureSettings
from epviz.io.formats.capture.settings import PLAIN_PIECES
from epviz.wording import named, sentence

# RLlib's env-to-module pieces that build the model's batch and leave the episode as it is.
_READING_PIECES = PLAIN_PIECES | {"FrameStacking", "_FrameStacking"}
_COMPARER = Comparer(rtol=1e-5, atol=1e-8)
_ONLY_ALL = (
    'In the step that ends the episode, send only truncateds={"__all__": True}, and no agent\'s '
    "own truncated flag."
)
_ALL_FLAGGED = (
    "when every agent has ended by a flag of its own and one of them was terminated, RLlib marks "
    "the last ones as terminated too"
)


def rewriting_pieces(settings: CaptureSettings) -> list[str]:
    """The run's env-to-module pieces that may write other observations into RLlib's chunks."""
    return [name for name in settings.connectors if name not in _READING_PIECES]


def blame(chunk: ChunkView, part: str) -> tuple[str, str]:
    """The cause and the fix where a part of a chunk, such as its "rewards", is not the env's."""
    if chunk.provenance.sliced_by_rllib:
        return "sliced by RLlib", f"RLlib's slicing changed it. {ONE_LEARNER}"
    if chunk.provenance.replayed:  # No code of the user's has run.
        return "late action", (
            "RLlib expects each agent to act in the step right after its observation, so let it."
        )
    return "edited", (
        f"Remove the callback or connector of yours that edits {part}, unless that is its purpose."
    )


class _Pair(NamedTuple):
    """An agent in a chunk and in the true episode, where its agent steps are higher by `shift`.

    The clocks differ once RLlib has lost a transition, since it then counts from 0 again.
    """

    life: AgentView
    true: AgentView
    shift: int


def _joined(truth: Sequence[ChunkView]) -> Sequence[ChunkView]:
    """In as few pieces as can be, since one of RLlib's chunks may reach across their edges."""
    if len(truth) > 1:
        with suppress(EpisodeError):
            return [ChunkView(concat([chunk.episode for chunk in truth]))]
    return truth


def _pairs(episode: Evidence) -> Iterator[_Pair]:
    """Each agent that has steps in a chunk, if the true episode covers that chunk."""
    is_whole = len(episode.truth) == 1
    truth = episode.own_lives if is_whole else lives_by_agent(_joined(episode.truth))
    for chunk in episode.chunks if truth else ():
        # Where RLlib's time map is broken, nothing tells which true step a value belongs to.
        broken = (v for v in chunk.violations if v.code == "time-map")
        guessed = {v.agent_id for v in broken if not v.data["understood"]}
        for agent, life in chunk.agents.items():
            steps = life.steps
            for true in truth.get(agent, ()) if steps and agent not in guessed else ():
                first = true.step_at(life.env_t(steps.start))
                if first is not None and first + len(steps) in true.held:
                    yield _Pair(life, true, first - steps.start)
                    break


@finds("changed-observation", "changed-action", "lost-bootstrap", "changed-ending")
def against_the_truth(episode: Evidence, report: Report) -> None:
    pairs = list(_pairs(episode)) if episode.truth and not is_out_of_step(report) else []
    rewriting = bool(pairs and rewriting_pieces(episode.settings))
    for pair in pairs:
        life, true, _ = pair
        rewritten = rewriting and not life.chunk.provenance.replayed  # Then no connector has run.
        if not rewritten and not report.has("reused-buffer", life.id):
            _compare(report, pair, "obs", true.observations, life.observations)
        # RLlib keeps the model's action, and the env may get it rescaled or clipped.
        chosen = true.outputs[MODEL_ACTIONS] if MODEL_ACTIONS in true.output_names else true.actions
        _compare(report, pair, "actions", chosen, life.actions)
    _endings(episode, report, pairs)


def _compare(report: Report, pair: _Pair, name: str, true: Values, got: Values) -> None:
    """One column, with its lookback and its hanging value."""
    life, shift, held, known = pair.life, pair.shift, got.steps, true.steps
    start, stop = max(held.start, known.start - shift), min(held.stop, known.stop - shift)
    if start >= stop:
        return
    batches = true.on_host(start + shift, stop + shift), got.on_host(start, stop)
    if plainly_equal(*batches):
        return
    ours, theirs = (Packed.from_batch(batch, None) for batch in batches)
    rows = np.arange(stop - start)
    noun = "observation" if name == "obs" else "action"
    changed: dict[str, tuple[Any, Any, list[int]]] = {}
    for row in _COMPARER.suspects(ours, rows, theirs, rows):
        for path, a, b in _COMPARER.values(name, ours.item(row), theirs.item(row)):
            changed.setdefault(path, (a, b, []))[2].append(pair.true.env_t(start + shift + row))
    for path, (a, b, env_ts) in changed.items():
        message = (
            f"The true {noun} of {named(life.id)} at env step {env_ts[0]} is not the one in "
            f"RLlib's chunk. They differ in {path!r}: {contrast(a, b)}."
        )
        cause, fix = blame(life.chunk, f"{noun}s")
        report.add(f"changed-{noun}", "warning", life.id, env_ts, message, fix, path, cause)


def _endings(episode: Evidence, report: Report, pairs: list[_Pair]) -> None:
    for life, true, shift in pairs:
        env_t, end = true.env_t(life.held[-1] + shift), life.end
        if end is not None and not life.chunk.inferred:  # It may come after the observation.
            env_t = end.env_t
        was = ending_in_words(true.end if true.ended_by(env_t) else None)
        if was != ending_in_words(end):
            _changed_ending(report, life, true, env_t, was)
    last = episode.own[-1]
    if last.inferred and last.provenance.cut_by_rllib and last.terminated:
        _suspect_bootstrap(report, last)


def ending_in_words(end: End | None) -> str:
    """An agent that has both flags counts as terminated."""
    if end is None or not (end.terminated or end.truncated):
        return "still running"
    return "terminated" if end.terminated else "truncated"


def _changed_ending(report: Report, life: AgentView, true: AgentView, env_t: int, was: str) -> None:
    got, (cause, fix) = ending_in_words(life.end), blame(life.chunk, "the flags")
    message = (
        f"{sentence(named(life.id))} is {was} at env step {env_t}, but RLlib's chunk has it as "
        f"{got}"
    )
    if got != "terminated":
        message += ", so its last value is bootstrapped." if was == "terminated" else "."
        report.add("changed-ending", "warning", life.id, env_t, message, fix, cause, cause)
        return
    message += ", so its last value is not bootstrapped"
    ends = (other.end for other in true.chunk.agents.values())
    last = life.chunk.terminated and env_t == life.chunk.stop and life.end and life.end.truncated
    if last and any(end and end.terminated and end.env_t <= env_t for end in ends):
        cause, fix, message = "own flags", _ONLY_ALL, f"{message}: {_ALL_FLAGGED}"
        if env_t < true.chunk.stop:  # The env went on, with an agent that RLlib did not know.
            if report.has_any("lost-transition"):
                return  # A cut made RLlib forget it.
            cause, fix = "late newcomer", JOIN_EARLIER
    report.add("lost-bootstrap", "error", life.id, env_t, f"{message}.", fix, cause, cause)


def _suspect_bootstrap(report: Report, last: ChunkView) -> None:
    """Without the true episode, only the trace is left: both flags, after another agent's death."""
    ends = {agent: life.end for agent, life in last.agents.items() if life.end is not None}
    if all(end.truncated for end in ends.values()):
        return
    for agent, end in ends.items():
        if end.terminated and end.truncated and end.env_t == last.stop:
            message = (
                f"{sentence(named(agent))} is both terminated and truncated in RLlib's chunk, so "
                "its last value is not bootstrapped. The env may only have truncated it: "
                f"{_ALL_FLAGGED}. A capture would tell."
            )
            where = agent, end.env_t
            report.add("lost-bootstrap", "warning", *where, message, _ONLY_ALL, cause="own flags")
