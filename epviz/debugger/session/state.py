"""The episodes on show, and the history of what was done to each."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from epviz.checks.coverage import coverage_of
from epviz.checks.differences import Difference
from epviz.debugger.session.accounting import Balance, account, describe
from epviz.debugger.session.operations import Chunks, Concat, Cut, Operation, Rerun, Slice
from epviz.debugger.session.scripts import script_for
from epviz.debugger.session.viewport import Cursor, Viewport
from epviz.drawing.lanes import Beneath, Lanes
from epviz.drawing.learnt import Learnt
from epviz.engine import MultiAgentEpisode
from epviz.io.errors import LoadError
from epviz.sources import EpisodeRecord, Episodes, episodes_of

MAX_LOOKBACK = 10**9
_Records = tuple[EpisodeRecord, EpisodeRecord | None]  # Unedited: a, and b.


@dataclass
class History:
    """Operations, not chunks: undo replays those that are left, so memory stays flat."""

    done: list[Operation] = field(default_factory=list)
    undone: list[Operation] = field(default_factory=list)

    def before(self, *kinds: type) -> list[Operation]:
        """What was done before the first operation of one of these kinds."""
        return list(takewhile(lambda operation: not isinstance(operation, kinds), self.done))

    def undo_to(self, kept: list[Operation]) -> None:
        self.undone += reversed(self.done[len(kept) :])
        self.done = kept


class State(Viewport):
    """The episodes, and what was done to each. A method that raises has changed nothing.

    Attributes:
        episode: The index of the open one. None if a followed run has dropped it meanwhile.
        order: The indices of those that the Run screen lists.
    """

    side_names = "a", "b"  # Of an episode, and of the one that it is compared with.

    def __init__(self, source: Any, other: Any = None, episodes: Episodes | None = None) -> None:
        super().__init__()
        source = list(source) if isinstance(source, Iterator) else source  # It is read again.
        other = list(other) if isinstance(other, Iterator) else other
        self.source, self.episodes = source, episodes or _some_episodes(source)
        self._other = other
        self.others = None if other is None else episodes_of(other)
        self.episode: int | None
        self.order: Sequence[int] = range(len(self.episodes))
        self.balance: Balance
        self._records: _Records
        self.lookback = 1
        self.bad_lookback: str | None = None  # What stands in the field, if that was refused.
        self._histories: dict[str, History] = {}
        self._open_first()

    def _open_first(self) -> None:
        """One that is damaged, or rotated away by now, must not cost the rest of the run."""
        for episode in range(len(self.episodes)):
            with contextlib.suppress(LoadError):
                return self.open(episode)
        return self.open(0)

    @property
    def chunks(self) -> Chunks:
        return self.lanes.own

    @property
    def history(self) -> History:
        return self._histories[self.episode_id]

    @property
    def unedited(self) -> Chunks:
        return self._records[0].own

    @property
    def episode_id(self) -> str:
        return str(self.unedited[0].id_)

    @property
    def title(self) -> str:
        place = "" if self.episode is None else f" {self.number_of(self.episode)}"
        title = f"Episode{place}: {self.chunks[0].id_}"
        return title if self.rerun is None else f"{title}, replayed with {self.rerun}"

    def number_of(self, episode: int) -> str:
        return f"{episode + 1:,} of {len(self.episodes):,}"

    @property
    def rerun(self) -> Rerun | None:
        """The replay whose chunks are shown."""
        return _last_rerun(self.history.done)

    def record(self, other: bool = False) -> EpisodeRecord:
        """What verdicts on the episode, or on the `other` one, rest on.

        What RLlib did to an episode is a fact, which editing the chunks on show does not change.
        """
        beneath, (record, compared) = self.lanes.beneath, self._records
        if beneath.findings is not None:
            truth = list(beneath.truth)
            return EpisodeRecord(truth, truth, beneath.chunks, is_replay=True)
        shown = self.chunks
        if other and compared is not None:
            record, shown = compared, list(beneath.chunks)
        if not self.history.done:
            return record
        if record.handed_on or coverage_of(record).is_of_rllib:
            return record._replace(own=shown)
        return EpisodeRecord(shown, shown)

    def counts(self, difference: Difference) -> bool:
        """Whether a difference from the other episode is worth showing."""
        return True

    def handed_on(self) -> Sequence[MultiAgentEpisode]:
        """What a capture saw RLlib make of the cursor's episode, be that drawn or not."""
        if self.rerun is not None:
            return ()
        record, other = self._records
        record = other if self.is_beneath and other is not None else record
        return () if record.pairing else record.handed_on

    def chunks_of(self, episode: int) -> Chunks:
        """Those that `open` would show."""
        if episode == self.episode:
            return self.chunks
        chunks = self.episodes[episode]
        for operation in self._histories.get(str(chunks[0].id_), History()).done:
            planned = operation.of(chunks) if isinstance(operation, Slice) else operation
            chunks = planned.apply(chunks)
        return chunks

    def set_lookback(self, steps: int) -> None:
        if not 0 <= operator.index(steps) <= MAX_LOOKBACK:
            raise ValueError(
                f"Expected a lookback of 0 to {MAX_LOOKBACK:,} env steps, got {steps}."
            )
        self.lookback, self.bad_lookback = operator.index(steps), None

    def turn_episode(self, by: int) -> None:
        """From an episode that the list lacks, the way on leads to its first."""
        position = self.position
        if 0 <= (place := by - 1 if position is None else position + by) < len(self.order):
            self.open(self.order[place])

    def open(self, episode: int | str) -> None:
        """Show another episode, as it was left. Text is its id, or how that begins."""
        count = len(self.episodes)
        episode = _index_of(episode, self.episodes.ids) if isinstance(episode, str) else episode
        if not -count <= operator.index(episode) < count:
            raise IndexError(f"Expected an episode from 0 to {count - 1}, got {episode}.")
        episode = operator.index(episode) % count
        records = self._records_at(self.episodes, self.others, episode)
        history = self._histories.get(str(records[0].own[0].id_), History())
        self._show(records, history.done)
        self.episode, self._histories[self.episode_id] = episode, history
        self.cursor = None
        self._settle(refit=True)

    def reload(self) -> None:
        """Read the source again. Episodes keep their order and histories, and the place stays."""
        episodes, others = _some_episodes(self.source).after(self.episodes), self.others
        others = None if others is None else episodes_of(self._other).after(others)
        self._move_to(episodes, others, self._index_in(episodes) or 0)

    def keep_up(self, episodes: Episodes) -> None:
        """Take a later reading. The open episode stays on show, even if that lacks it."""
        old, new = self.episode, self._index_in(episodes)
        before = None if old is None else self.episodes.only([old]).versions()
        if new is not None and episodes.only([new]).versions() != before:
            with contextlib.suppress(ValueError):  # Its files may have gone since.
                self._move_to(episodes, self.others, new)
        self.episodes, self.episode = episodes, new

    def _index_in(self, episodes: Episodes) -> int | None:
        return episodes.ids.index(self.episode_id) if self.episode_id in episodes.ids else None

    def _move_to(self, episodes: Episodes, others: Episodes | None, episode: int) -> None:
        old, cursor, selection, refit = self.lanes, self.cursor, self.selection, self.shows_all()
        is_same = episodes.ids[episode] == self.episode_id
        history = self._histories.setdefault(episodes.ids[episode], History())
        self._show(self._records_at(episodes, others, episode), history.done)
        self.episodes, self.others, self.episode = episodes, others, episode
        self._settle(refit)
        if cursor is not None and is_same:
            chunk = cursor.lane.chunk
            chunk += 0 if old.is_own(cursor.lane) else len(self.chunks) - len(old.own)
            lanes = (lane for lane in self.lanes.of(cursor.lane.agent) if lane.chunk == chunk)
            if lane := next(lanes, None):
                self.cursor = Cursor(lane, lane.nearest(cursor.env_t))
            if selection and self.lanes.start <= selection[0] and selection[1] <= self.lanes.stop:
                self.selection = selection

    @property
    def position(self) -> int | None:
        """Of the open episode in `order`, if that has it."""
        is_listed = self.episode is not None and self.episode in self.order
        return self.order.index(self.episode) if is_listed else None

    # Operations

    def replay(self, operation: Rerun) -> None:
        """A replay takes the place of the one before it."""
        done = self.history.done
        if not done or not isinstance(done[-1], Rerun):
            return self._do(operation)
        refit = self.shows_all()
        self._show(self._records, [*done[:-1], operation])
        done[-1], self.history.undone = operation, []
        self._settle(refit)

    def leave_replay(self) -> None:
        """Undo every replay, and what was done since."""
        kept = self.history.before(Rerun)
        self._show(self._records, kept)
        self.history.undo_to(kept)
        self._settle(refit=True)

    def slice(self) -> None:
        if self.selection is None:
            raise ValueError("Nothing is selected. Drag across the timeline to select steps.")
        beneath = self.lanes.beneath
        others = list(beneath.chunks) if beneath.is_another else []
        self._do(Slice.plan(self.chunks, *self.selection, self.lookback, others))

    def cut(self) -> None:
        if self.cursor is None:
            raise ValueError("Cannot cut: no agent has a step here to put the cursor on.")
        self._do(self._cut_at(self.cursor))

    def _cut_at(self, cursor: Cursor) -> Cut:
        preferred = min(cursor.lane.chunk, len(self.chunks) - 1)
        return Cut.plan(self.chunks, preferred, cursor.env_t, self.lookback)

    def concat(self) -> None:
        self._do(Concat.plan(self.chunks, self.selection))

    def undo(self) -> None:
        history = self.history
        if not history.done:
            raise ValueError("Nothing to undo.")
        refit = self.shows_all() or isinstance(history.done[-1], Slice)
        self._show(self._records, history.done[:-1])
        history.undone.append(history.done.pop())
        self._settle(refit)

    def redo(self) -> None:
        if not self.history.undone:
            raise ValueError("Nothing to redo.")
        *later, operation = self.history.undone
        self._do(operation)
        self.history.undone = later

    def code(self) -> str:
        """Python that rebuilds `chunks`."""
        return script_for(self.source, self.episode_id, self.history.done)

    def _do(self, operation: Operation) -> None:
        refit = self.shows_all() or isinstance(operation, Slice)
        operations = [operation]
        self.lanes, self.balance = _applied(
            operations, self.chunks, self.lanes.beneath, self.lanes.learnings
        )
        self.history.done += operations
        self.history.undone = []
        self._settle(refit)

    def _records_at(self, episodes: Episodes, others: Episodes | None, episode: int) -> _Records:
        index = episode if others is None or len(others) > 1 else 0
        other = others.record(index) if others and index < len(others) else None
        return episodes.record(episode), other

    def _show(self, records: _Records, operations: list[Operation]) -> None:
        record, other = records
        beneath = Beneath.of(record)
        if other is not None:
            above, below = self.side_names
            beneath = Beneath(other.own, below, above, is_another=True, learning=Learnt(other))
        if record.handed_on or coverage_of(record).is_of_rllib:
            beneath = beneath._replace(truth=record.truth)
        is_same = records is getattr(self, "_records", None)
        learnings = self.lanes.learnings if is_same else [Learnt(record)]
        self.lanes, self.balance = _applied(operations, record.own, beneath, learnings)
        self._records = records


def _some_episodes(source: Any) -> Episodes:
    if not len(episodes := episodes_of(source)):
        raise ValueError(f"Expected at least one episode to show, got none.{episodes.why_empty()}")
    return episodes


def _index_of(text: str, ids: list[str]) -> int:
    if text in ids:
        return ids.index(text)
    found = [at for at, id_ in enumerate(ids) if id_.startswith(text)]
    if not found:
        raise ValueError(f"There is no episode {text!r} among these {len(ids):,}.")
    if found[1:]:
        some = " and ".join(repr(ids[at]) for at in found[:2])
        raise ValueError(f"{len(found):,} ids begin with {text!r}, such as {some}. Give more.")
    return found[0]


def _applied(
    operations: list[Operation], chunks: Chunks, beneath: Beneath, learnings: Sequence[Learnt]
) -> tuple[Lanes, Balance]:
    """Only the last replay is run through RLlib, as only its chunks are shown.

    Slices are planned again, in place, because a refresh may have made the chunks longer.
    """
    before, shown = chunks, _last_rerun(operations)
    for at, operation in enumerate(operations):
        if isinstance(operation, Slice):
            operation = operations[at] = operation.of(chunks)
        if operation is shown or not isinstance(operation, Rerun):
            beneath = _beneath_after(operation, chunks, beneath)
        before, chunks = chunks, operation.apply(chunks)
    line = account(before, chunks, operations[-1]) if operations else describe(chunks)
    return Lanes(chunks, beneath, learnings), line


def _beneath_after(operation: Operation, before: Chunks, beneath: Beneath) -> Beneath:
    """A replay puts its chunks there, and a slice takes the same steps of the other episode."""
    if isinstance(operation, Rerun):
        return operation.beneath(before)
    if isinstance(operation, Slice) and beneath.is_another:
        theirs = list(beneath.chunks)
        theirs = operation.of(theirs).apply(theirs)
        return beneath._replace(chunks=theirs) if theirs else Beneath(truth=beneath.truth)
    return beneath


def _last_rerun(operations: list[Operation]) -> Rerun | None:
    return next((step for step in reversed(operations) if isinstance(step, Rerun)), None)
