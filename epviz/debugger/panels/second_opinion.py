"""The Policy panel's column for the policy that `show` was given."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from markupsafe import Markup

from epviz.debugger.panels.odds import NEIGHBOURS, Move, odds, value_line
from epviz.debugger.session import Command, Session
from epviz.drawing.lanes import Lane
from epviz.drawing.scores import UNASKED, Scored, Scorer, Scores
from epviz.report import markup
from epviz.report.markup import aside, bold, join, muted, paragraph
from epviz.wording import count

_PROGRESS_EVERY = 200


def computed_now(session: Session, scorer: Scorer, lane: Lane, played: Move, env_t: int) -> Markup:
    scores = session.state.lanes.learning_of(lane).scored_by(scorer)
    scores.advance(env_t)
    scored = scores.agents.get(lane.agent)
    module = "" if scored is None or scored.module_id is None else f" · module {scored.module_id}"
    head = paragraph(bold("Computed now"), muted(f" by {scorer.name}{module}"))
    return join(head, _opinion(session, scores, scored, played, env_t))


def _opinion(
    session: Session, scores: Scores, scored: Scored | None, played: Move, env_t: int
) -> Iterator[Markup | None]:
    row = None if scored is None else scored.row_at(env_t)
    if scored is None or row is None:
        yield _why_not(scores, scored, env_t)
        return
    rows = slice(max(row - NEIGHBOURS, 0), row + 1)
    nearby = list(zip(scored.actions[rows], scored.outputs[rows], strict=True))
    move = Move(*played[:3], scored.actions[row], scored.outputs[row], played.mask, nearby=nearby)
    if (parts := scored.parts(rows)) is None:
        yield from odds(session, move, None)
        gaps = scored.gaps(slice(row, row + 1), scores.by_runner)
        is_same = gaps is not None and gaps[0] == 0
        yield paragraph(f"That is {'the' if is_same else 'not the'} action that was played.")
    else:
        move = move._replace(played=played.action, is_played_as_drawn=scores.by_runner)
        yield from odds(session, move, parts, row - rows.start)
    yield value_line(move)
    yield from map(aside, _caveats(scores, scored, env_t))


def _why_not(scores: Scores, scored: Scored | None, env_t: int) -> Markup:
    if scored is not None and scored.failure is not None and scored.failure[0] <= env_t:
        at, error = scored.failure
        return markup.failure(f"The policy failed at env step {at:,}", error)
    if scores.until < env_t:
        return aside(
            f"The episode is scored up to env step {scores.until:,}. A policy may remember, so it "
            "is run on every step before this one."
        ) + markup.button(f"Score {count(env_t - scores.until, 'more env step')}", "score", env_t)
    if scored is None or scored.env_t:
        return aside("This step is not scored: the chunk in which it began is missing or lacks it.")
    return aside("The given policies have none for this agent.")


def _caveats(scores: Scores, scored: Scored, env_t: int) -> Iterator[str]:
    if starts := [start for start in scored.late_starts if start <= env_t]:
        yield (
            f"The agent's steps before env step {starts[-1]:,} were not recorded. If the policy "
            "has a recurrent state or a frame stack, that starts empty there."
        )
    if scores.by_runner:
        skipped = " and ".join(scored.skipped)
        yield (
            "This episode is RLlib's own, so its observations are as that run's connectors left "
            f"them{f', and {skipped} did not run again' * bool(skipped)}. A capture has the env's."
        )


def _score(session: Session, env_t: int) -> None:
    """It goes on for a while after `env_t`, so that the next steps need no click."""
    scorer, cursor = session.extras.scorer, session.state.cursor
    if scorer is None or cursor is None:
        return

    def tell(until: int) -> None:
        if until % _PROGRESS_EVERY == 0:
            session.progress(f"Scoring env step {until:,}…")

    scores = session.state.lanes.learning_of(cursor.lane).scored_by(scorer)
    scores.allow(env_t + math.ceil(UNASKED / max(len(scores.agents), 1)))
    try:
        scores.advance(progress=tell)
    finally:
        session.extras = replace(session.extras, scorings=session.extras.scorings + 1)


COMMANDS: dict[str, Command] = {"score": _score}
