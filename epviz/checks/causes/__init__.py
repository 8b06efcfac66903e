"""Cause and effect: whose actions move whose reward, measured on the first steps of a trial.

Those steps are read a second time, since no small note would do. They stay the same while a run
grows, so the result can be kept, and they are where a policy is the most random.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from epviz.checks.across import RunCheck, earliest
from epviz.checks.causes.effects import MIN_STEPS, CauseMap, Gap, map_of
from epviz.checks.causes.sample import MAX_STEPS, Sample
from epviz.checks.causes.suspects import FIXES, finding_of, suspects_in
from epviz.checks.distributions import DIST_INPUTS
from epviz.checks.findings import Evidence, Finding
from epviz.engine.view import ChunkView
from epviz.io.cache import Label
from epviz.sources import Episodes, read, sides

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

MAX_EPISODES = 400
_SHELF = "causes"
# The Run screen sums a run up again and again, and that run may have no cache.
_LATEST: WeakKeyDictionary[Episodes, dict[int, tuple[Label, CauseMap]]] = WeakKeyDictionary()


class Causes(RunCheck):
    """Picks the sample. Its `map` is that of the last call of `findings`."""

    codes = tuple(FIXES)

    def __init__(self) -> None:
        self.map = CauseMap(Gap.NOT_RECORDED)
        self._positions: dict[str, int] = {}  # By the episode's id.
        self._steps = 0
        self._since: int | None = None

    @staticmethod
    def note(episode: Evidence) -> int | None:
        """Its env steps, if any agent left its probabilities."""
        lives = (life for lives in episode.own_lives.values() for life in lives)
        if any(DIST_INPUTS in life.output_names for life in lives):
            return episode.own[-1].stop - episode.own[0].start
        return None

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        if outcome.stamp.evaluation:  # It tends to be greedy, and may have an env of its own.
            self.map = CauseMap(Gap.EVALUATION)
        elif self._steps < MAX_STEPS and len(self._positions) < MAX_EPISODES:
            self._positions[outcome.episode_id] = position
            self._steps += note
            self._since = earliest(self._since, outcome.stamp.iteration)

    def findings(self, run: Episodes) -> Iterable[Finding]:
        if self._steps >= MIN_STEPS:
            self.map = _kept_map(run, list(self._positions.values()))
        elif self._positions:
            self.map = CauseMap(Gap.TOO_FEW)
        found = []
        for suspect in suspects_in(self.map):
            actor = self.map.actors[suspect.agent]
            position = self._positions[str(actor.example[0])]
            found.append(finding_of(suspect, actor, position, self._since))
        return found


def _kept_map(run: Episodes, positions: list[int]) -> CauseMap:
    episodes = run.only(positions)
    labels = episodes.labels(range(len(episodes)))
    label = labels[0][0], int.from_bytes(hashlib.sha256(ascii(labels).encode()).digest()[:7])
    latest = _LATEST.setdefault(run, {})
    if (known := latest.get(positions[0])) is not None and known[0] == label:
        return known[1]
    if (causes := next(run.cache.get(_SHELF, [label]))) is None:
        causes, is_whole = _read_map(episodes)
        if is_whole:
            run.forget_lost(_SHELF)
            run.cache.put(_SHELF, [(label, causes)])
    latest[positions[0]] = label, causes
    return causes


def _read_map(episodes: Episodes) -> tuple[CauseMap, bool]:
    """The map, and whether all of the episodes could still be read."""
    sample, lost = Sample(), 0
    with np.errstate(all="ignore"):
        for at in range(len(episodes)):
            try:
                sample.add(list(map(ChunkView, read(sides(episodes.entries(at))[0]))))
            except Exception:  # It has rotated away, or is odd. That must not cost the report.
                lost += 1
        causes = map_of(sample)
    return CauseMap(Gap.GONE) if lost and causes.gap is Gap.TOO_FEW else causes, not lost
