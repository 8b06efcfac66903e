"""The episodes on show, and the history of what was done to each."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from IPython.core.getipython import get_ipython

from epviz.debugger.session.accounting import Balance, account, describe
from epviz.debugger.session.operations import Chunks, Concat, Cut, Operation, Rerun, Slice
from epviz.debugger.session.viewport import Viewport
from epviz.drawing.lanes import Beneath, Lanes
from epviz.sources import episodes_of

MAX_LOOKBACK = 10**9


@dataclass
class History:
    """Operations, not chunks: undo replays those that are left, so memory stays flat."""

    done: list[Operation] = field(default_factory=list)
    undone: list[Operation] = field(default_factory=list)


class State(Viewport):
    """The episodes, and what was done to each. A method that raises has changed nothing."""

    def __init__(self, source: Any, other: Any = None) -> None:
        super().__init__()
        self.source, self.episodes = source, episodes_of(source)
        self.others = None if other is None else episodes_of(other)
        self.counts: list[tuple[int, int]] | None = None  # Errors and other findings, if sorted.
        self.order: Sequence[int] = range(len(self.episodes))
        if not len(self.episodes):
            raise ValueError("Expected at least one episode to show, got none.")
        self.balance: Balance
        self.lookback = 1
        self._histories: dict[int, History] = {}
        self.open(0)

    @property
    def chunks(self) -> Chunks:
        return self.lanes.own

    @property
    def history(self) -> History:
        return self._histories[self.episode]

    @property
    def title(self) -> str:
        return f"Episode {self.episode + 1:,} of {len(self.episodes):,}: {self.chunks[0].id_}"

    def set_lookback(self, steps: int) -> None:
        if not 0 <= operator.index(steps) <= MAX_LOOKBACK:
            raise ValueError(
                f"Expected a lookback of 0 to {MAX_LOOKBACK:,} env steps, got {steps}."
            )
        self.lookback = operator.index(steps)

    def turn_episode(self, by: int) -> None:
        if 0 <= self.position + by < len(self.episodes):
            self.open(self.order[self.position + by])

    def open(self, episode: int) -> None:
        """Show another episode, as it was left."""
        count = len(self.episodes)
        if not -count <= operator.index(episode) < count:
            raise IndexError(f"Expected an episode from 0 to {count - 1}, got {episode}.")
        episode = operator.index(episode) % count
        history = self._histories.get(episode, History())
        self._replay(episode, history.done)
        self.episode, self._histories[episode] = episode, history
        self.cursor = None
        self._settle(refit=True)

    def reload(self) -> None:
        """Read the source again, and stay on the same episode and cell with the same history."""
        fresh = State(self.source, self.others)
        positions = {id_: index for index, id_ in enumerate(fresh.episodes.ids)}
        old_ids, cursor, all_shown = self.episodes.ids, self.cursor, self.shows_all()
        fresh._histories = {
            positions[old_ids[index]]: history
            for index, history in self._histories.items()
            if old_ids[index] in positions
        }
        fresh.open(positions.get(old_ids[self.episode], 0))
        self.episodes, self.episode = fresh.episodes, fresh.episode
        self.sort(None)
        self.lanes, self.balance, self._histories = fresh.lanes, fresh.balance, fresh._histories
        self.cursor = cursor
        self._settle(refit=all_shown)

    def sort(self, counts: list[tuple[int, int]] | None) -> None:
        """List the episodes with the most errors first and open the first; None undoes that."""
        self.counts, self.order = counts, range(len(self.episodes))
        if counts is not None:
            self.order = sorted(self.order, key=lambda index: counts[index], reverse=True)
            self.open(self.order[0])

    @property
    def position(self) -> int:
        """Of the open episode, in `order`."""
        return self.order.index(self.episode)

    # Operations

    def replay(self, operation: Rerun) -> None:
        """A replay takes the place of the one before it."""
        done = self.history.done
        if not done or not isinstance(done[-1], Rerun):
            return self._do(operation)
        refit = self.shows_all()
        self._replay(self.episode, [*done[:-1], operation])
        done[-1], self.history.undone = operation, []
        self._settle(refit)

    def slice(self) -> None:
        if self.selection is None:
            raise ValueError("Nothing is selected. Drag across the timeline to select steps.")
        self._do(Slice.plan(self.chunks, *self.selection, self.lookback))

    def cut(self) -> None:
        if self.cursor is None:
            raise ValueError("Cannot cut: no agent has a step here to put the cursor on.")
        preferred = min(self.cursor.lane.chunk, len(self.chunks) - 1)
        self._do(Cut.plan(self.chunks, preferred, self.cursor.env_t, self.lookback))

    def concat(self) -> None:
        self._do(Concat.plan(self.chunks, self.selection))

    def undo(self) -> None:
        history = self.history
        if not history.done:
            raise ValueError("Nothing to undo.")
        refit = self.shows_all() or isinstance(history.done[-1], Slice)
        self._replay(self.episode, history.done[:-1])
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
        source = _expression_for(self.source)
        name = "edited" if source == "chunks" else "chunks"
        done = self.history.done
        head = ["import epviz"] if any(isinstance(step, Concat | Rerun) for step in done) else []
        head += [
            "from epviz.sources import chunks_of",
            "",
            "# The argument is what you gave to epviz.show. This works on copies of its episodes.",
            f"{name} = chunks_of({source}, episode={self.episode})",
        ]
        return "\n".join([*head, *(step.code(name) for step in done)]) + "\n"

    def _do(self, operation: Operation) -> None:
        refit = self.shows_all() or isinstance(operation, Slice)
        chunks = operation.apply(self.chunks)
        line = account(self.chunks, chunks, operation)
        beneath = self._beneath(self.episode, [operation], self.chunks)
        self.lanes, self.balance = Lanes(chunks, beneath), line
        self.history.done.append(operation)
        self.history.undone = []
        self._settle(refit)

    def _replay(self, episode: int, operations: list[Operation]) -> None:
        before = chunks = self.episodes[episode]
        for operation in operations:
            before, chunks = chunks, operation.apply(chunks)
        line = account(before, chunks, operations[-1]) if operations else describe(chunks)
        self.lanes, self.balance = Lanes(chunks, self._beneath(episode, operations, before)), line

    def _beneath(self, episode: int, operations: list[Operation], before: Chunks) -> Beneath:
        """`before` is what the last of the operations was applied to."""
        if operations and isinstance(operations[-1], Rerun):
            return operations[-1].beneath(before)
        if self.others is None:
            return Beneath(self.episodes.handed_on(episode))
        index = 0 if len(self.others) == 1 else episode
        if index >= len(self.others):
            return Beneath()
        return Beneath(self.others[index], "b", "a", is_another=True)


def _expression_for(source: Any) -> str:
    """The path, or the notebook's variable that holds the source, or else "source"."""
    if isinstance(source, str | os.PathLike):
        return repr(os.fspath(source))
    shell = get_ipython()
    variables = list(shell.user_ns.items()) if shell is not None else []
    return next((name for name, v in variables if v is source and name[0] != "_"), "source")
