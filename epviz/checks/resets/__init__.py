"""The autoreset bugs, in episodes that someone else's loop has stored.

`outlines` keeps a little of each episode, `seams` judges the places where episodes meet, and
`merges` the places where they should have. docs/autoreset.md has the method.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from epviz.checks.across import Basis, RunCheck, account_of
from epviz.checks.findings import Evidence, Finding
from epviz.checks.resets import explanations
from epviz.checks.resets.merges import is_one_path, merging_of
from epviz.checks.resets.outlines import Outline, outline_of
from epviz.checks.resets.seams import ResetBug, Seam, Suspicion, suspicion_of
from epviz.sources import Episodes

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

T = TypeVar("T")
MAX_KEPT = 512
"""The most seams of one kind that are judged, and the most endings that wait for a start."""
MIN_FLAGGED = 16
"""It takes so many rows to say that an env has a flag in all of them, or in none."""


@dataclass
class _Thinned(Generic[T]):
    """Items spread evenly over all that were added, each with its episode."""

    items: list[tuple[T, Basis]] = field(default_factory=list)
    _added: int = 0
    _stride: int = 1

    def add(self, item: T, position: int, outcome: Outcome, env_t: int = 0) -> None:
        if self._added % self._stride == 0:
            basis = Basis()
            basis.add(position, outcome, None, env_t)
            self.items.append((item, basis))
            if len(self.items) == MAX_KEPT:
                self.items, self._stride = self.items[::2], 2 * self._stride
        self._added += 1

    @property
    def kept(self) -> list[T]:
        return [item for item, _ in self.items]

    def basis(self, among: Iterable[T] | None = None) -> Basis:
        """The episodes of all items, or of some."""
        chosen, joined = set(map(id, self.kept if among is None else among)), Basis()
        for item, basis in self.items:
            if id(item) in chosen:
                joined.join(basis)
        return joined


@dataclass
class _Ended:
    outline: Outline
    position: int
    outcome: Outcome


class _Stream:
    """Episodes that were stored in one way, and whose observations can be compared."""

    def __init__(self) -> None:
        self._seams: dict[tuple[str | None, bool], _Thinned[tuple[Seam, Basis]]] = {}
        self._openers: _Thinned[Outline] = _Thinned()
        self._leaping: _Thinned[Outline] = _Thinned()
        self._all: _Thinned[Outline] = _Thinned()
        self._previous: _Ended | None = None
        self._finals: list[_Ended] = []
        self._final_prints: list[int] = []
        self._middles: list[int] = []
        self._singles: _Thinned[tuple[Outline, Outline]] = _Thinned()  # One-step neighbours.
        self._kinds: Counter[str] = Counter()  # Of the longer episodes.

    def add(self, position: int, outcome: Outcome, outline: Outline) -> None:
        self._all.add(outline, position, outcome)
        if outline.leaps.env_ts:
            self._leaping.add(outline, position, outcome, outline.leaps.env_ts[0])
        before, is_chance = self._before(outline)
        self._kinds["ended"] += bool(outline.ending) and outline.steps > 1
        self._kinds["unflagged"] += not outline.ending and outline.steps >= MIN_FLAGGED
        if before is None:
            self._openers.add(outline, position, outcome)
        elif before.outline.steps > 1:
            old, start = before.outline, Basis()
            start.add(position, outcome, None, 0)
            seams = self._seams.setdefault((old.ending, old.has_final), _Thinned())
            end = old.rows[1] - (0 if old.column is None else old.rows[0])
            seams.add((Seam(old, outline, is_chance), start), before.position, before.outcome, end)
        elif outline.column is not None:
            self._singles.add((before.outline, outline), position, outcome, 1)
        self._previous = _Ended(outline, position, outcome) if outline.ending else None
        if self._previous and outline.column is None:
            self._finals.append(self._previous)
            self._final_prints.append(outline.last)
            self._middles.append(outline.middle)
            del self._finals[:-MAX_KEPT], self._final_prints[:-MAX_KEPT], self._middles[:-MAX_KEPT]

    def _before(self, outline: Outline) -> tuple[_Ended | None, bool]:
        """The episode that it follows, and whether it would seem to follow the middle of one.

        A file does not say which env played an episode, so any ending that fits is taken.
        """
        previous = self._previous
        if outline.column is not None:
            if previous is None or not outline.is_after(previous.outline):
                return None, False
            return previous, previous.outline.middle == outline.first
        if outline.rows[0]:
            return None, False
        if is_chance := outline.first in self._middles:
            self._middles.remove(outline.first)
        if outline.first in self._final_prints:
            at = -1 - self._final_prints[::-1].index(outline.first)
            del self._final_prints[at]
            previous = self._finals.pop(at)
        return previous, is_chance

    def findings(self) -> Iterator[Finding]:
        found: dict[Any, tuple[Suspicion, Basis, str | None]] = {}
        for (ending, _), seams in self._seams.items():
            if suspicion := suspicion_of([seam for seam, _ in seams.kept], self._openers.kept):
                # What a false final observation costs depends on the ending. The rest does not.
                kind = suspicion.bug, suspicion.bug is ResetBug.AS_FINAL and ending
                known, basis, _ = found.get(kind, (suspicion, Basis(), None))
                is_start = suspicion.bug in (ResetBug.AS_TRANSITION, ResetBug.EARLY)
                for (seam, start), end in seams.items:
                    if seam.is_chained or not suspicion.is_chained:
                        basis.join(start if is_start else end)
                found[kind] = suspicion if suspicion.is_proved else known, basis, ending
        for suspicion, basis, ending in found.values():
            yield explanations.of_seams(suspicion, basis, ending)
        if self._has_reused_flags():
            yield explanations.of_reused_flags(self._singles.basis(), self._kinds["unflagged"])
        elif not found and (merging := merging_of(self._leaping.kept, self._all.kept)):
            yield explanations.of_merging(merging, self._leaping.basis(merging.outlines))

    def _has_reused_flags(self) -> bool:
        """Each env then has the flag of its last step in all rows."""
        if len(singles := self._singles.kept) < MIN_FLAGGED or self._kinds["ended"]:
            return False
        return bool(self._kinds["unflagged"]) or is_one_path(singles)


class Resets(RunCheck):
    codes = ("autoreset",)

    def __init__(self) -> None:
        self._streams: dict[tuple[Any, ...], _Stream] = {}

    @staticmethod
    def note(episode: Evidence) -> Outline | None:
        return outline_of(episode)

    def add(self, position: int, outcome: Outcome, note: Outline) -> None:
        kind = note.width, note.declared, note.column is None
        account_of(self._streams, kind, _Stream).add(position, outcome, note)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        for stream in self._streams.values():
            yield from stream.findings()
