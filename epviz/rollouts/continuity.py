"""Which rows follow from each other, for sources that may have been sampled or rearranged."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from epviz.engine.values import leaves_of, zip_leaves
from epviz.rollouts.layouts import AgentGroup, Mask, anywhere

SHUFFLED = 1 / 3
"""Where fewer neighbours than this share fit together, those that do fit by chance."""


def _jumps(group: AgentGroup) -> Iterator[Mask]:
    """For each leaf, where a row's observation is not the one that the row before led to.

    They are compared on their device. NaN equals NaN, and values that cannot be read are equal.
    """

    def differs(pair: list[Any]) -> Mask | None:
        one, other = pair[0][1:], pair[1][:-1]
        return anywhere((one != other) & ((one == one) | (other == other)))

    found = leaves_of(zip_leaves(differs, [group.observations, group.next_observations]))
    return (np.asarray(marks.any(2)) for marks in found if marks is not None)


def breaks_in(groups: Sequence[AgentGroup], done: Mask, apart: Mask) -> Mask:
    """The rows that do not go on from the row before, although that ended no episode.

    Args:
        apart: For each row but the first, whether something else says so, such as a counter.
    """
    running = ~done[:-1]
    jumps = np.any([apart, *(marks for group in groups for marks in _jumps(group))], 0) & running
    if (running & ~jumps).sum() < SHUFFLED * running.sum():
        jumps = running
    return np.concatenate([np.zeros_like(done[:1]), jumps])
