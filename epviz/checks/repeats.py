"""Episodes that are alike because one seed was used again."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from epviz.checks.across import MAX_FOLLOWED, Basis, RunCheck
from epviz.checks.findings import Evidence, Finding
from epviz.checks.sightings import Table, actors, fingerprint, table_of
from epviz.rollouts.places import place_of
from epviz.sources import Episodes
from epviz.wording import count

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

STEPS = 16
"""Of an agent. Episodes are compared by so many of their first."""
MAX_KINDS = 256
MIN_DRAWN = 3
"""So many numbers must look drawn at random, or the env may just have a fixed start."""
MIN_STUCK, MIN_TWINS, TWIN_SHARE = 6, 12, 0.8

_SEED_ONCE = (
    "Seed each env once: in `reset`, pass on the `seed` that it gets, and never a fixed one. In "
    'RLlib, leave `seed` out of the config if `batch_mode` is "complete_episodes". An env that is '
    "meant to start alike needs no change."
)
_SEED_APART = (
    "Give each env a seed of its own: draw from `self.np_random` after `super().reset(seed=seed)`, "
    "or add the `worker_index` and `vector_index` of its config to the seed. Do not seed numpy or "
    "torch alike on all runners."
)
_SEED_ANY_ONCE = (
    "Seed each env once: pass `seed` to its first `reset` only, and have the env use no fixed one. "
    "An env that is meant to start alike needs no change."
)
_SEED_ANY_APART = (
    "Give each env a seed of its own, such as `seed + index`, and have it draw from "
    "`self.np_random` after `super().reset(seed=seed)`. Check too that neither the env nor a "
    "wrapper passes a fixed seed to `reset`."
)


@dataclass
class _Kind:
    """Episodes with one fingerprint."""

    numbers: tuple[float, ...]
    play: int
    plays_differ: bool = False
    basis: Basis = field(default_factory=Basis)


class _Sample:
    """The kinds with the lowest fingerprints: a fair sample, and each of them counted in full."""

    def __init__(self) -> None:
        self.kinds: dict[int, _Kind] = {}
        self.episodes = 0
        self._highest: list[int] = []

    def add(self, key: int, numbers: Any, play: int, position: int, outcome: Outcome) -> None:
        self.episodes += 1
        if (kind := self.kinds.get(key)) is None:
            if len(self.kinds) == MAX_KINDS:
                if key > -self._highest[0]:
                    return
                del self.kinds[-heapq.heappop(self._highest)]
            heapq.heappush(self._highest, -key)
            kind = self.kinds[key] = _Kind(numbers, play)
        kind.plays_differ |= play != kind.play
        kind.basis.add(position, outcome)

    def stuck(self, most: int) -> list[_Kind]:
        """The `most` commonest kinds that repeat often, if nearly all episodes are of those."""
        kinds = sorted(self.kinds.values(), key=lambda kind: -kind.basis.episodes)[:most]
        kinds = [kind for kind in kinds if kind.basis.episodes >= 3]
        held = sum(kind.basis.episodes for kind in kinds)
        is_all = held >= max(0.9 * self.episodes, MIN_STUCK)
        return kinds if is_all and all(_looks_drawn(kind.numbers) for kind in kinds) else []

    def twins(self, copies: int) -> list[_Kind]:
        """Those that came just `copies` times, if nearly all did. Chance spreads the counts out."""
        kinds = [kind for kind in self.kinds.values() if kind.basis.episodes == copies]
        return kinds if len(kinds) >= max(TWIN_SHARE * len(self.kinds), MIN_TWINS) else []


class Repeats(RunCheck):
    """Evaluation is left out, since it is often seeded alike on purpose."""

    codes = ("repeated-episodes",)

    def __init__(self) -> None:
        self._starts, self._sights, self._plays = _Sample(), _Sample(), _Sample()
        self._runners: set[int | None] = set()
        self._envs = 1
        self._is_other = False  # Whether the trainer is known not to be RLlib.

    @staticmethod
    def note(episode: Evidence) -> Any:
        settings, last = episode.settings, episode.chunks[-1]
        place = place_of(last.episode)
        if settings.evaluation or episode.chunks[0].start or (place and not place.start_seen):
            return None
        start = sight = actions = 0
        at_start: list[float] = []
        later: list[float] = []
        is_whole = None
        for life, *rest in actors(episode, 2):
            steps = life.steps[:STEPS]
            if not (seen := table_of(life.observations, range(steps.start, steps.stop + 1))):
                return None
            if life.env_t(steps.start) == 0:  # A later one depends on what the others did.
                start = fingerprint(seen, 0, start)
                _add_fractions(seen, slice(0, 1), at_start)
            if len(at_start) < MIN_DRAWN:
                _add_fractions(seen, slice(0, 8), later)
            sight = fingerprint(seen, before=sight)
            actions = fingerprint(table_of(life.actions, steps), before=actions)
            is_whole = is_whole is not False and (
                len(steps) == STEPS or (last.is_done and not rest)
            )
        if is_whole is None:
            return None
        whole = (sight, tuple(later), actions) if is_whole else None
        return settings.num_envs or (place.env + 1 if place else 1), start, tuple(at_start), whole

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        envs, start, at_start, whole = note
        self._envs, self._is_other = max(self._envs, envs), outcome.coverage.is_of_other_trainer
        if len(self._runners) < 16 * MAX_FOLLOWED:
            self._runners.add(outcome.stamp.runner)
        self._starts.add(start, at_start, 0, position, outcome)
        if whole is not None:
            sight, later, actions = whole
            self._sights.add(sight, later, actions, position, outcome)
            self._plays.add(sight ^ actions, (), 0, position, outcome)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        runners = len(self._runners)
        envs = runners * self._envs
        kinds, what = self._starts.stuck(envs), "first observation"
        if not kinds:  # Equal actions give equal sights in any env that has no chance in it.
            kinds, what = self._sights.stuck(envs), "opening sequence"
            kinds = kinds if all(kind.plays_differ for kind in kinds) else []
        if kinds:
            basis = _joined(kinds)
            message = (
                f"{count(basis.episodes, 'episode')} have only {count(len(kinds), what)} among "
                "them, although the numbers observed look drawn at random. The env seems to get "
                "the same seed at every reset. An env with a fixed start is correct to do so."
            )
            fix = _SEED_ANY_ONCE if self._is_other else _SEED_ONCE
            yield basis.finding("repeated-episodes", "warning", message, fix, "each reset")
            return
        size = f"{count(runners, 'runner')} of {count(self._envs, 'env')}"
        size = count(envs, "env") if self._is_other else size
        samples = (self._plays, "observations and actions"), (self._starts, "observation")
        for sample, what in samples:
            for copies in sorted({envs, runners, self._envs} - {1}, reverse=True):
                if kinds := sample.twins(copies):
                    message = (
                        f"Of {len(sample.kinds):,} different episodes that were compared by their "
                        f"first {what}, {len(kinds):,} were played exactly {copies:,} times. The "
                        f"run has {size}, so "
                        "these seem to share a seed, and add no new data. That is correct only if "
                        "you repeat episodes on purpose."
                    )
                    basis, fix = _joined(kinds), _SEED_ANY_APART if self._is_other else _SEED_APART
                    yield basis.finding("repeated-episodes", "warning", message, fix, "envs")
                    return


def _joined(kinds: list[_Kind]) -> Basis:
    basis = Basis()
    for kind in kinds:
        basis.join(kind.basis)
    return basis


def _add_fractions(seen: Table, rows: slice, numbers: list[float]) -> None:
    """Collects a few different numbers that are not whole."""
    for leaf in seen.values():
        for number in leaf[rows, :32].ravel().tolist() if leaf.dtype.kind == "f" else ():
            if len(numbers) > MIN_DRAWN + 1:
                return
            if number % 1 > 0 and number not in numbers:
                numbers.append(number)


def _looks_drawn(numbers: tuple[float, ...]) -> bool:
    """People write short decimals and simple fractions, such as 0.125, 2/7 and 13/255."""

    def is_written(number: float) -> bool:
        near = Fraction(number).limit_denominator(256), float(f"{number:.4g}")
        return any(math.isclose(number, plain, rel_tol=2e-7) for plain in near)

    return sum(not is_written(number) for number in numbers) >= MIN_DRAWN
