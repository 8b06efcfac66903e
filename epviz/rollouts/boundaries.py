"""Where a rollout's episodes begin and end, from its flags alone.

A **cell** is one row of one env, numbered `env * T + row`, so an episode is a range of cells.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.rollouts.layouts import AgentGroup, Mask

Cells = NDArray[np.intp]


class Edges(NamedTuple):
    """What the source says beside the agents' flags. Each is for `[T, envs]`."""

    done: Mask | None  # The env's episode ended. None if the agents' flags must tell.
    starts: Mask  # The row is an episode's first.
    breaks: Mask  # The row does not follow from the one before it.
    done_before: Mask  # In row 0: the step before the rollout ended an episode.


class Extents(NamedTuple):
    """The episodes, by env and then time. All but `resets` have an item for each."""

    first: Cells
    stop: Cells
    ended: Mask
    start_seen: Mask
    followed: Mask  # If there is a next row, it has the observations after the last step.
    resets: Cells  # The cells that are no steps, since the env was reset in them.


class MaskIndex:
    """The positions at which a mask holds, to search in bulk."""

    def __init__(self, mask: Mask) -> None:
        self.at = np.append(np.flatnonzero(mask), mask.size)

    def rank(self, positions: Cells) -> Cells:
        """How many marks lie before each position."""
        return self.at.searchsorted(positions)

    def next(self, positions: Cells) -> Cells:
        """The first mark at or after each position, or else the mask's size."""
        return self.at[self.rank(np.minimum(positions, self.at[-1]))]


def by_cell(mask: Mask) -> Mask:
    """`[T, envs]` as `[cells]`, or `[T, envs, agents]` as `[agents, cells]`."""
    return mask.T.reshape(*mask.shape[2:], mask.shape[0] * mask.shape[1])


def extents_of(groups: Sequence[AgentGroup], edges: Edges, next_step: bool, lone: bool) -> Extents:
    steps = len(edges.starts)
    acted = np.concatenate([by_cell(group.acted) for group in groups])
    flagged = np.concatenate([by_cell(group.terminated | group.truncated) for group in groups])
    starts, done_before = by_cell(edges.starts), by_cell(edges.done_before)
    breaks = starts | by_cell(edges.breaks)
    breaks[::steps] = True
    skips = done_before & ~starts & next_step

    if edges.done is not None:
        done = by_cell(edges.done)
    elif (flagged == flagged[0]).all():
        done = flagged[0]
    else:
        done = _last_deaths(acted, flagged, breaks, skips, next_step)
    resets = _resets(done, breaks, skips) if next_step else skips
    done = done & ~resets

    follows_end = _after(done | resets) & ~breaks
    opens = np.flatnonzero(breaks | follows_end | resets)
    kept = ~resets[opens]
    first, stop = opens[kept], np.append(opens[1:], len(done))[kept]
    start_seen, ended = (starts | follows_end | done_before)[first], done[stop - 1]
    goes_on = (stop % steps == 0) | ~breaks[stop % len(done)]
    followed = goes_on & (next_step | ~ended)

    if any(group.active is not None for group in groups):
        # Rows in which nothing happens are padding, if they come before an episode's first step.
        paid = [by_cell(group.paid).any(0) for group in groups if group.paid is not None]
        busy = MaskIndex(np.any([acted.any(0), *paid], axis=0))
        first = busy.next(first)
        if lone:
            last = np.where(ended, stop, busy.at[busy.rank(stop) - 1] + 1)
            followed, stop = followed & (last == stop), np.minimum(stop, last)
    some = first < stop
    found = (part[some] for part in (first, stop, ended, start_seen, followed))
    return Extents._make((*found, np.flatnonzero(resets)))


def _after(mask: Mask) -> Mask:
    return np.concatenate([[False], mask[:-1]])


def _resets(done: Mask, breaks: Mask, skips: Mask) -> Mask:
    """The cell after each end. A flag in such a cell ends nothing, so they alternate in a run."""
    cells = np.arange(len(done))
    due = _after(done) & ~breaks
    run_start = np.maximum.accumulate(np.where(due, 0, cells))
    return np.asarray((cells - run_start + skips[run_start]) % 2 == 1)


def _last_deaths(acted: Mask, flagged: Mask, breaks: Mask, skips: Mask, next_step: bool) -> Mask:
    """The cells in which the last agent that has acted in an episode finishes.

    A dead agent's flag may stay up or drop again, so each end depends on where its episode began.
    One round finds the next end of every env.
    """
    agents, size = acted.shape
    lanes = np.arange(agents) * size
    actions, flags, everyone = (
        MaskIndex(acted),
        MaskIndex(flagged),
        MaskIndex(np.asarray(flagged.all(0))),
    )
    # A flag that stays up for an agent that does not act says that the episode goes on.
    lingers = np.zeros(size + 1, bool)
    lingers[: size - 1] = (flagged[:, :-1] & flagged[:, 1:] & ~acted[:, 1:]).any(0) & ~breaks[1:]
    done, begin = np.zeros(size, bool), np.flatnonzero(breaks)
    begin, limit = begin + skips[begin], np.append(begin[1:], size)
    while (running := begin < limit).any():
        begin, limit = begin[running], limit[running]
        joined = np.minimum(actions.next(begin[:, None] + lanes) - lanes, size)
        died = np.minimum(flags.next(joined + lanes) - lanes, size)
        order = joined.argsort(1)
        all_dead = np.maximum.accumulate(np.take_along_axis(died, order, 1), 1)
        newcomer = np.take_along_axis(joined, order, 1)[:, 1:]
        closes = ~lingers[all_dead]
        closes[:, :-1] &= newcomer > all_dead[:, :-1]
        end = np.minimum(np.where(closes, all_dead, size).min(1), everyone.next(begin))
        done[end[end < limit]] = True
        begin = end + 1 + next_step
    return done
