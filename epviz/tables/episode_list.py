"""Which of a run's episodes a list has, and in what order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.tables.tally import GroupKey, Positions, RunFacts

NUMBER = "number"
"""An episode's place in its run, from 1. `where` and the sorts know it beside the columns."""
ODDNESS, RECENCY = " oddness", " recency"  # No column begins with a space.


class Filter(NamedTuple):
    where: str = ""
    trial: str | None = None
    group: GroupKey | None = None


class Sort(NamedTuple):
    column: str = NUMBER
    descending: bool = False


def kept_by(run: RunFacts, chosen: Filter) -> NDArray[np.bool_]:
    """Whether each episode passes. It raises ExpressionError if `where` does not fit."""
    kept = run.in_trial(chosen.trial)
    if chosen.where.strip():
        from epviz.tables.filtering import matching  # It imports pandas.

        frame = run.memo(NUMBER, lambda: run.table.assign(**{NUMBER: run.table.index + 1}))
        kept &= matching(frame, chosen.where)
    if chosen.group is not None:
        members = np.zeros_like(kept)
        members[run.verdict(chosen.trial).members.get(chosen.group, [])] = 1
        kept &= members
    return kept


def ranked(run: RunFacts, sort: Sort) -> Positions:
    """All episodes. Nulls come last, and equal ones stay in the run's order."""

    def order() -> Positions:
        keys = _keys(run, sort.column)
        return np.argsort(-keys if sort.descending else keys, kind="stable")

    return run.memo(sort, order)


def _keys(run: RunFacts, column: str) -> NDArray[np.float64]:
    if column == ODDNESS:
        return _oddness(run)
    if column == RECENCY:
        known = run.table[["time", "iteration"]].sort_values(
            ["time", "iteration"], na_position="first"
        )
        return np.argsort(known.index.to_numpy()).astype(float)  # Ties keep the run's order.
    if column == "findings":
        codes, names = run.codes(column)
        has_any = np.array([*map(bool, names), False])[codes]
        return np.asarray(run.numbers("errors") * 1e9 + run.numbers("warnings") * 2 + has_any)
    if column not in run.table:
        return np.arange(len(run.table), dtype=float)
    if run.table[column].dtype.kind in "biuf":
        return run.numbers(column)
    codes, names = run.codes(column)
    return np.asarray(np.append(np.argsort(np.argsort(names)), np.nan)[codes])


def _oddness(run: RunFacts) -> NDArray[np.float64]:
    """The most standard deviations from the mean in length, a return, or having its ending."""
    codes, endings = run.codes("ending")
    columns = [run.numbers(name) for name in ("length", "total_reward", *run.sides)]
    ends = (at for at, ending in enumerate(endings) if ending != "unfinished")
    columns += [np.where(codes == at, 1.0, 0.0) for at in ends]
    judged = run.is_whole if run.is_whole.any() else codes >= 0  # A part is short, and not odd.
    oddness = np.where(codes >= 0, 0.0, np.nan)
    for values in columns:
        known = judged & np.isfinite(values)
        if known.any() and (spread := values[known].std()) > 1e-9 * np.abs(values[known]).max():
            distance = np.abs(values[known] - values[known].mean()) / spread
            oddness[known] = np.maximum(oddness[known], distance)
    oddness[(codes >= 0) & ~np.isfinite(run.numbers("total_reward"))] = np.inf
    return oddness


def telling_return(run: RunFacts) -> str:
    """The column that says how an episode went: a side's if the sides always add up alike."""

    def choose() -> str:
        totals = run.numbers("total_reward")
        totals = totals[np.isfinite(totals)]
        # Unfinished games and the odd penalty must not hide that a game is zero-sum.
        is_constant = len(totals) and np.isclose(totals, np.median(totals)).mean() >= 0.9
        differ = (side for side in run.sides if run.table[side].nunique() > 1)
        return next(differ, "total_reward") if is_constant else "total_reward"

    return run.memo("telling", choose)
