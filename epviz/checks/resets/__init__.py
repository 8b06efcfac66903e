"""The autoreset bugs, in episodes that someone else's loop has stored.

`outlines` keeps a little of each episode, `seams` judges the places where episodes meet, and
`merges` the places where they should have. docs/autoreset.md has the method.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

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
FEW = 32
"""So many episodes show how a run's episodes usually start and end."""
MIN_FLAGGED = 16
"""It takes so many rows to say that an env has a flag in all of them, or in none."""


@dataclass
class _Thinned(Generic[T]):
    """Items spread evenly over all that were added."""

    most: int = field(default_factory=lambda: MAX_KEPT)
    kept: list[T] = field(default_factory=list)
    _added: int = 0
    _stride: int = 1

    def add(self, item: T) -> None:
        if self._added % self._stride == 0:
            self.kept.append(item)
            if len(self.kept) == self.most:
                self.kept, self._stride = self.kept[::2], 2 * self._stride
        self._added += 1


class _Met(NamedTuple):
    """An episode, and where it is in the run."""

    outline: Outline
    position: int
    outcome: Outcome

    def count_in(self, basis: Basis, env_t: int) -> None:
        basis.add(self.position, self.outcome, None, env_t)


class _Seams:
    """Those after episodes that ended alike. A sample is judged, and all are counted."""

    def __init__(self) -> None:
        self.sample: _Thinned[Seam] = _Thinned()
        # By whether only chained seams count, and whether it is their later episode that does.
        self.bases: defaultdict[tuple[bool, bool], Basis] = defaultdict(Basis)

    def add(self, before: _Met, after: _Met, is_chance: bool) -> None:
        self.sample.add(seam := Seam(before.outline, after.outline, is_chance))
        for is_chained in {False, seam.is_chained}:
            before.count_in(self.bases[is_chained, False], before.outline.stop)
            after.count_in(self.bases[is_chained, True], 0)


class _Stream:
    """Episodes that were stored in one way, and whose observations can be compared."""

    def __init__(self) -> None:
        self._seams: defaultdict[tuple[str | None, bool], _Seams] = defaultdict(_Seams)
        self._all: _Thinned[Outline] = _Thinned(FEW)
        self._openers: _Thinned[Outline] = _Thinned(FEW)
        self._leaping: _Thinned[_Met] = _Thinned()
        self._singles: _Thinned[tuple[Outline, Outline]] = _Thinned()  # One-step neighbours.
        self._flagged = Basis()  # The episodes of those.
        self._kinds: Counter[str] = Counter()  # Of the longer episodes.
        self._previous: _Met | None = None
        self._finals: list[_Met] = []
        self._final_prints: list[int] = []
        self._middles: list[int] = []

    def add(self, met: _Met) -> None:
        outline = met.outline
        self._all.add(outline)
        if outline.leaps.env_ts:
            self._leaping.add(met)
        self._kinds["ended"] += bool(outline.ending) and outline.steps > 1
        self._kinds["unflagged"] += not outline.ending and outline.steps >= MIN_FLAGGED
        before, is_chance = self._before(outline)
        if before is None:
            self._openers.add(outline)
        elif before.outline.steps > 1:
            self._seams[before.outline.ending, before.outline.has_final].add(before, met, is_chance)
        elif outline.column is not None:
            self._singles.add((before.outline, outline))
            before.count_in(self._flagged, 1)
        self._previous = met if outline.ending else None
        if outline.ending and outline.column is None:
            self._finals.append(met)
            self._final_prints.append(outline.last)
            self._middles.append(outline.middle)
            del self._finals[:-MAX_KEPT], self._final_prints[:-MAX_KEPT], self._middles[:-MAX_KEPT]

    def _before(self, outline: Outline) -> tuple[_Met | None, bool]:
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
            if suspicion := suspicion_of(seams.sample.kept, self._openers.kept):
                # What a false final observation costs depends on the ending. The rest does not.
                kind = suspicion.bug, suspicion.bug is ResetBug.AS_FINAL and ending
                known, basis, _ = found.get(kind, (suspicion, Basis(), None))
                basis.join(seams.bases[suspicion.is_chained, suspicion.is_at_start])
                found[kind] = suspicion if suspicion.is_proved else known, basis, ending
        for suspicion, basis, ending in found.values():
            yield explanations.of_seams(suspicion, basis, ending)
        if self._has_reused_flags():
            yield explanations.of_reused_flags(self._flagged, self._kinds["unflagged"])
        elif not found:
            yield from self._merged()

    def _merged(self) -> Iterator[Finding]:
        if merging := merging_of([met.outline for met in self._leaping.kept], self._all.kept):
            basis, chosen = Basis(), set(merging.outlines)
            for met in self._leaping.kept:
                if met.outline in chosen:
                    leaps = met.outline.leaps.env_ts
                    met.count_in(
                        basis, next((t for t in leaps if t >= (merging.period or 0)), leaps[0])
                    )
            yield explanations.of_merging(merging, basis)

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
        account_of(self._streams, kind, _Stream).add(_Met(note, position, outcome))

    def findings(self, run: Episodes) -> Iterator[Finding]:
        for stream in self._streams.values():
            yield from stream.findings()
