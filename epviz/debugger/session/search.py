"""Going to the next step that matches a rule, through the episodes in the order of their list."""

from __future__ import annotations

import heapq
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from epviz.checks.agent_step import AgentStep
from epviz.checks.rules import Rule, holds, names_sought, rule_of, steps_in
from epviz.debugger.session.state import State
from epviz.engine.chunks import Chunks
from epviz.engine.view import ChunkView, agents_in
from epviz.io.errors import LoadError
from epviz.io.formats.capture.folders import is_rotation
from epviz.wording import count, named

PATIENCE_SECONDS = 5.0
"""A search from the page pauses after so long, since nothing else is answered meanwhile."""

Place = tuple[int, int]
"""An env step, and the rank of an agent."""


class Result(NamedTuple):
    found: bool
    news: str
    doubt: str = ""  # Why a match may have been missed.


class Search:
    """It remembers where it stopped, so that the same search goes on from there."""

    def __init__(self) -> None:
        self.text = ""  # In the box on the page.
        self._landed: Any = None
        self._paused: tuple[Any, set[str]] = None, set()

    def find(
        self,
        state: State,
        given: Any,
        by: int,
        patience: float,
        progress: Callable[[str], object],
    ) -> Result:
        """Moves the cursor forwards (`by` = 1) or back (-1), and never around the end."""
        rule, began = rule_of(given), time.monotonic()
        self.text = given if isinstance(given, str) else self.text
        key = given, by, _whereabouts(state)
        ahead = list(state.order[state.position :: by])
        done = self._searched(state, ahead) if self._paused[0] == key else 0
        self._paused, told = (None, set()), began
        missed: Counter[str] = Counter()
        for at, episode in enumerate(ahead[done:], done):
            if (now := time.monotonic()) - began > patience and at > done:
                self._paused = key, {state.episodes.ids[index] for index in ahead[:at]}
                searched = f"{at:,} of {count(len(ahead), 'episode')}"
                return Result(False, f"No match so far, in {searched}. Search again to go on.")
            if now - told > 0.25:
                told = now
                progress(f"Searched {at:,} of {len(ahead):,} episodes…")
            try:
                chunks = state.chunks_of(episode)
            except LoadError as error:
                missed["rotated away" if is_rotation(error) else "could not be read"] += 1
                continue
            after = self._cursor_place(state, by) if episode == state.episode else None
            if step := _first_match(chunks, rule, by, after):
                return self._land(state, episode, step)
        doubts = names_sought([rule]).absent_from("searched step")
        doubts += [f"{count(episodes, 'episode')} {why}." for why, episodes in missed.items()]
        noun = "listed episode" if len(state.order) < len(state.episodes) else "episode"
        among = f", in {count(len(ahead), noun)}" * (len(state.episodes) > 1)
        news = f"No step {'after' if by > 0 else 'before'} the cursor matches{among}."
        return Result(False, news, " ".join(doubts))

    def _searched(self, state: State, ahead: list[int]) -> int:
        """How many were searched before the pause. By id, since a followed run changes."""
        ids, searched = state.episodes.ids, self._paused[1]
        return next(
            (at for at, index in enumerate(ahead) if ids[index] not in searched), len(ahead)
        )

    def _land(self, state: State, episode: int, step: AgentStep) -> Result:
        moved = episode != state.episode
        if moved:
            state.open(episode)
        state.jump(step.agent_id, step.env_t)
        self._landed = _whereabouts(state)
        where = f" of episode {state.chunks[0].id_}" * moved
        return Result(True, f"Match: {named(step.agent_id)} at env step {step.env_t}{where}.")

    def _cursor_place(self, state: State, by: int) -> Place | None:
        """None where an episode opens, so that its very first step can be found too."""
        if state.cursor is None:
            return None
        ranks = _ranks(list(map(ChunkView, state.chunks)))
        place = state.cursor.env_t, ranks.get(state.cursor.lane.agent, len(ranks))
        is_at_start = place == (state.chunks[0].env_t_started, 0)
        return None if by > 0 and is_at_start and self._landed != _whereabouts(state) else place


def _whereabouts(state: State) -> Any:
    cell = state.cursor and (state.cursor.lane.agent, state.cursor.env_t)
    return state.chunks[0].id_, cell


def _ranks(chunks: list[ChunkView]) -> dict[Hashable, int]:
    return {agent: rank for rank, agent in enumerate(agents_in(chunks))}


def _first_match(chunks: Chunks, rule: Rule, by: int, after: Place | None) -> AgentStep | None:
    """By env step, and then by agent."""
    views = list(map(ChunkView, chunks))
    ranks = _ranks(views)

    def place(step: AgentStep) -> Place:
        return step.env_t, ranks[step.agent_id]

    since, until = (after[0], None) if after and by > 0 else (None, after and after[0])
    lanes = (steps for _, steps in steps_in(views, since, until, by))
    for step in heapq.merge(*lanes, key=place, reverse=by < 0):
        is_beyond = after is None or (place(step) > after if by > 0 else place(step) < after)
        if is_beyond and holds(rule, step):
            return step
    return None
