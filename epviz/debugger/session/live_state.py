"""The episodes of a live env on show: the last one grows, and may have an old line beneath it."""

from __future__ import annotations

from collections.abc import Hashable

from epviz.checks.differences import Difference
from epviz.debugger.session.operations import Cut, Rerun, Slice
from epviz.debugger.session.scripts import variable_of
from epviz.debugger.session.state import History, State
from epviz.debugger.session.viewport import Cursor
from epviz.engine.chunks import Chunk
from epviz.live.game import Game
from epviz.sources import EpisodeRecord, Episodes, episodes_of

FOLLOWED_STEPS = 14
"""The timeline grows to so many steps, and then scrolls."""


class LiveState(State):
    """It shows copies, so the game may go on between two calls of `take_in`.

    Attributes:
        old_lines: What is drawn beneath an episode, by that episode's id.
        taken_over: The cells at which the user chose the action, likewise.
    """

    side_names = "this line", "old line"

    def __init__(self, game: Game, env: object) -> None:
        self._game, self._env = game, env
        self.old_lines: dict[str, Chunk | None] = {}
        self.taken_over: dict[str, frozenset[tuple[Hashable, int]]] = {}
        super().__init__([game.episode])

    @property
    def is_live(self) -> bool:
        """Whether the open episode is the one that the env is in."""
        return self.episode_id == str(self._game.episode.id_)

    def number_of(self, episode: int) -> str:
        """The earliest episodes of a long run are no longer kept, but they count."""
        number = self._game.number + 1
        return f"{number - (len(self.episodes) - 1 - episode):,} of {number:,}"

    def take_in(self) -> None:
        """Opens the running episode as it is now."""
        game, before, span = self._game, self.episode_id, self.view.stop - self.view.start
        id_, was_whole = str(game.episode.id_), self.shows_all()
        self.source = [*game.earlier, game.episode]
        episodes = episodes_of(self.source)
        self.note_take_overs()
        for by_id in (self.old_lines, self.taken_over, self._histories):
            for gone in by_id.keys() - episodes.ids:
                del by_id[gone]
        history = self._histories.setdefault(id_, History())
        history.undo_to(history.before(Slice, Rerun))  # They would hide the new steps.
        self._move_to(episodes, None, len(episodes) - 1)
        if not (was_whole and span > FOLLOWED_STEPS and id_ == before):  # Else Fit was asked for.
            span = FOLLOWED_STEPS if was_whole or id_ != before else span
            self.look(game.env_t - span, game.env_t)

    def note_take_overs(self) -> None:
        self.taken_over[str(self._game.episode.id_)] = frozenset(self._game.taken_over)

    def _cut_at(self, cursor: Cursor) -> Cut:
        """At the latest step too, as a runner does. The new chunk is empty until the next step."""
        last = self.chunks[-1]
        if cursor.env_t == last.env_t and self.is_live and self._game.can_step and len(last):
            return Cut(len(self.chunks) - 1, last.env_t, len(last), self.lookback)
        return super()._cut_at(cursor)

    def compare_with(self, line: Chunk | None) -> None:
        """Draws another old line beneath the open episode, or none."""
        self.old_lines[self.episode_id] = line
        self._move_to(self.episodes, None, self._index_in(self.episodes) or 0)

    def counts(self, difference: Difference) -> bool:
        """That one line has gone further than the other is no difference."""
        stop = self.lanes.compared[-1].env_t
        has_arrived = difference.leaf.startswith(("obs", "infos", "rewards", "end", "episode/end"))
        return difference.env_t < stop + has_arrived

    def code(self) -> str:
        """For the running episode, a test that replays it."""
        if not self.is_live:
            return super().code()
        return self._game.test_script(variable_of(self._env))

    def _records_at(
        self, episodes: Episodes, others: Episodes | None, episode: int
    ) -> tuple[EpisodeRecord, EpisodeRecord | None]:
        line = self.old_lines.get(episodes.ids[episode])
        return episodes.record(episode), None if line is None else episodes_of(line).record(0)
