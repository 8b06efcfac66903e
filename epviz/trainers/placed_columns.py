"""Placing one column of a buffer in a capture, and learning in which form it stores the steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from epviz.engine.view import Ints
from epviz.trainers.aligning import Aligner, Channel, Hashes, Leg, Placement, blended, hashes
from epviz.trainers.habits import habits_of
from epviz.trainers.matches import Match, Recoding
from epviz.trainers.recodings import Undo, action_undoings, counterpart, reshapings
from epviz.trainers.tapes import StoredTape, TrueSteps, action_hashes


class PlacedColumn:
    """Where one column of a buffer lies among the true steps.

    Attributes:
        rows: The buffer's rows that have a place. `true_rows` has that of each.
    """

    def __init__(self, truth: TrueSteps, stored: StoredTape) -> None:
        self.truth, self.stored = truth, stored
        self._forms = dict(self._observation_forms())
        self._seen = {path: stored.seen(*form) for path, form in self._forms.items()}
        known = [path for path, found in self._seen.items() if self._known(path, found).any()]
        seen, finals = None, np.zeros(0, np.uint64)
        if known:
            sides = truth.seen, self._seen, truth.finals
            true, own, finals = (blended([side[path] for path in known]) for side in sides)
            seen = Channel(("observations", *known), true, own)
        paid, actions = Channel("rewards", truth.paid, hashes(stored.rewards)), self._action_forms()
        self.placement = Placement()
        for channels in [[channel, paid] for _, channel in actions] or [[paid]]:
            self._aligner = Aligner(truth.tape, seen, finals, channels, stored.starts, stored.env)
            self.placement = self._aligner.placement()
            if self.placement.legs or self.placement.is_ambiguous:
                break
        legs = self.placement.legs
        self.rows: Ints = np.concatenate([np.arange(0), *(np.r_[leg.rows] for leg in legs)])
        self.true_rows: Ints = np.concatenate([np.arange(0), *(np.r_[x.true_rows] for x in legs)])
        hits = [np.sum(one.true[self.true_rows] == one.stored[self.rows]) for _, one in actions]
        self.actions: Recoding = actions[np.argmax(hits)][0] if actions else {}

    def _known(self, path: str, found: Hashes) -> np.ndarray:
        ever = self.truth.ever_seen[path]
        return np.asarray(ever[ever.searchsorted(found).clip(max=len(ever) - 1)] == found)

    def _observation_forms(self) -> Iterator[tuple[str, tuple[str, Undo]]]:
        true, stored = self.truth.observation_shapes, self.stored.observation_shapes
        for path, shape in true.items():
            if (other := counterpart(path, true, stored)) is not None:
                ways = list(reshapings(stored[other], shape))
                if len(ways) > 1:
                    ways.sort(key=lambda x: -self._known(path, self.stored.seen(other, x)).sum())
                yield from ((path, (other, undo)) for undo in ways[:1])

    def _action_forms(self) -> list[tuple[Recoding, Channel]]:
        """The first way of reading each leaf, then the second, and so on."""
        true, stored, ways = self.truth.action_shapes, self.stored.action_shapes, {}
        for path, shape in true.items():
            if (other := counterpart(path, true, stored)) is not None:
                undoings = action_undoings(stored[other], shape, self.truth.action_space, path)
                if options := [(other, undo) for undo in undoings]:
                    ways[path] = options
        found: list[tuple[Recoding, Channel]] = []
        for at in range(max(map(len, ways.values()), default=0)):
            form = {path: options[min(at, len(options) - 1)] for path, options in ways.items()}
            own = [action_hashes(undo(self.stored.acted(other))) for other, undo in form.values()]
            theirs = blended([self.truth.acted[path] for path in form])
            found.append((form, Channel(("actions", *form), theirs, blended(own))))
        return found

    @cached_property
    def observations(self) -> Recoding:
        """Without the leaves that are rewritten throughout."""
        return {
            path: self._forms[path]
            for path, own in self._seen.items()
            if not _is_rewritten(
                self._known(path, own[self.rows]),
                own[self.rows],
                self.truth.seen[path][self.true_rows],
            )
        }

    @property
    def not_compared(self) -> list[str]:
        true = self.truth
        lacks_seen = len(self.observations) < len(true.observation_shapes)
        lacks_acted = len(self.actions) < len(true.action_shapes)
        return ["observations"] * lacks_seen + ["actions"] * lacks_acted

    def matches(self, compares_rewards: bool) -> Iterator[tuple[str, int, Match]]:
        """Each with the id of its true episode, and the position of its piece in the column."""
        legs, edges = self.placement.legs, self.truth.tape.edges
        for before, leg, after in zip([None, *legs], legs, [*legs[1:], None], strict=False):
            true = self.truth.lives[leg.episode]
            to_true = true.steps.start + leg.shift - int(edges[leg.episode])
            ends = true.has_ended and leg.stop + to_true == true.steps.stop
            for piece, rows in self.stored.pieces(leg.start, leg.stop):
                life, is_last = self.stored.lives[piece], ends and rows.stop == leg.stop
                match = Match(
                    true.agent,
                    range(rows.start + to_true, rows.stop + to_true),
                    life.episode,
                    life.id,
                    life.steps.start - int(self.stored.edges[piece]) - to_true,
                    self.observations,
                    self.actions,
                    compares_rewards,
                    self._skipped(before, leg) if rows.start == leg.start else 0,
                    is_last and self._reset_follows(leg, after),
                    is_last and self._ends_on_reset(leg, after, piece),
                )
                yield true.episode_id, piece, match

    def _are_neighbours(self, before: Leg, after: Leg) -> bool:
        return after.episode == before.episode + 1 and bool(self.truth.tape.follows[after.episode])

    def _skipped(self, before: Leg | None, leg: Leg) -> int:
        if before is None or before.stop != leg.start:
            return 0
        edge = self.truth.tape.edges[leg.episode]
        is_new = self._are_neighbours(before, leg) and before.true_rows.stop == edge
        is_same = before.episode == leg.episode and not self.stored.starts[leg.start]
        return max(leg.shift - before.shift, 0) if is_new or is_same else 0

    def _reset_follows(self, leg: Leg, after: Leg | None) -> bool:
        if after is not None and after.start == leg.stop:
            return False
        if after is not None and self._are_neighbours(leg, after) and after.shift == leg.shift - 1:
            return True
        return self._aligner.is_reset(leg.stop, leg.episode)

    @cached_property
    def _has_reset_rows(self) -> bool:
        legs, edges = self.placement.legs, self.truth.tape.edges
        return any(
            leg.true_rows.stop == edges[leg.episode + 1] and self._reset_follows(leg, after)
            for leg, after in pairwise(legs)
        )

    def _ends_on_reset(self, leg: Leg, after: Leg | None, piece: int) -> bool:
        if leg.stop != self.stored.edges[piece + 1]:
            return False
        lives, later = self.truth.lives, leg.episode + 1
        meets = self.stored.ends_as_next_starts(piece)
        if stored := {p: self.stored.final(piece, *form) for p, form in self.observations.items()}:
            is_first = all(own in self.truth.firsts[path] for path, own in stored.items())
            is_true = all(
                own == int(self.truth.finals[p][leg.episode]) for p, own in stored.items()
            )
            return not is_true and (meets or is_first)
        # The observations cannot be compared, but the true episodes do not meet in one. The next
        # row must be the next episode's first, since a reset's row starts from the final one too.
        if not meets or after is None or not self._are_neighbours(leg, after):
            return False
        if (after.start, after.shift) != (leg.stop, leg.shift) or self._has_reset_rows:
            return False
        return any(own[-1] != lives[later].seen[p][0] for p, own in lives[later - 1].seen.items())


def _is_rewritten(is_known: np.ndarray, stored: Hashes, true: Hashes) -> bool:
    """Most values are new ones, and as varied as the true. A slip of an index makes no new ones."""
    return bool(is_known.mean() < 0.5 and 2 * len(np.unique(stored)) >= len(np.unique(true)))


def are_rewards_rescaled(columns: Sequence[PlacedColumn]) -> bool:
    """Whether they differ by a factor that drifts, as that of a running normaliser does."""
    true = np.concatenate([one.truth.rewards[one.true_rows] for one in columns])
    stored = np.concatenate([one.stored.rewards[one.rows] for one in columns])
    paid = np.isfinite(true) & np.isfinite(stored) & (true != 0)
    if not paid.any():
        return False
    own, theirs = hashes(stored[paid]), hashes(true[paid])
    if not _is_rewritten(np.isin(own, theirs), own, theirs):
        return False
    factor = stored[paid] / true[paid]
    low, high = np.quantile(factor, [0.25, 0.75])
    is_known = habits_of(columns[0].stored.lives[0].episode).normalises
    return bool(low > 0 and (is_known or high / low > 1 + 1e-6))
