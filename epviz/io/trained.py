"""The rows that a Learner trained on, as a capture saw them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.engine.errors import AgentID

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Span = tuple[int, int]
"""The env steps at which a chunk starts and stops."""


@dataclass(frozen=True, eq=False)
class Trained:
    """Steps of one agent in one train batch, in order. Each array has an item for each row.

    With advantages, the rows are consecutive steps of one chunk, over which the Learner ran GAE.
    What the algorithm does not have, or the capture did not see, is None. Numbers were float32.

    Attributes:
        env_t: The env step of the row's observation in the true episode. It finds the agent step.
        times: How many train batches held the row. It is above 1 only where replayed steps are
            added up, and 0 where the batch was dropped, as for a module that is not trained.
        weights_version: That of the Learner before the update.
        advantage: Before standardising.
        next_value: The value that the Learner gave the observation after the last row.
        logp: The Learner's log-probability of the action, before the update.
        same_observation: Whether the row's observation is the one that the model got in sampling.
        is_noisy: The model drew random numbers or changed its buffers while it gave `logp`, as
            dropout and batch norm do. So `logp` may differ from the sampled one in a sound run.
    """

    agent_id: AgentID
    module_id: Any
    env_t: NDArray[np.int64]
    times: NDArray[np.int64]
    iteration: int | None = None
    weights_version: int | None = None
    gamma: float | None = None
    lambda_: float | None = None
    reward: Floats | None = None
    terminated: Flags | None = None
    truncated: Flags | None = None
    loss_mask: Flags | None = None
    value: Floats | None = None
    advantage: Floats | None = None
    value_target: Floats | None = None
    next_value: float | None = None
    logp: Floats | None = None
    same_observation: Flags | None = None
    same_action: Flags | None = None
    is_noisy: bool = False


def folded(trained: Sequence[Trained]) -> list[Trained]:
    """Adds the counts of replayed steps to the rows that they repeat. Other counts stay."""
    found = list(trained)
    for at, counts in enumerate(trained):
        if counts.reward is not None:
            continue
        left = np.ones(len(counts.env_t), bool)
        for other, rows in enumerate(found):
            if rows.reward is not None and rows.agent_id == counts.agent_id:
                hit = left & np.isin(counts.env_t, rows.env_t)
                times = rows.times.copy()
                times[rows.env_t.searchsorted(counts.env_t[hit])] += counts.times[hit]
                found[other], left = replace(rows, times=times), left & ~hit
        if not left.all():
            found[at] = Trained(
                counts.agent_id, counts.module_id, counts.env_t[left], counts.times[left]
            )
    return [rows for rows in found if len(rows.env_t)]
