"""An opponent for PettingZoo's connect four, which the tour begins with."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

_ROWS, _COLUMNS = 6, 7
_FOURS = np.array(
    [
        [(row + n * down) * _COLUMNS + column + n * right for n in range(4)]
        for row, column in itertools.product(range(_ROWS), range(_COLUMNS))
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + 3 * down < _ROWS and 0 <= column + 3 * right < _COLUMNS
    ]
)
_WIN = 30.0
_WORTH = np.array([0, 0.15, 0.6, 1.5])  # Of a line that one side can still fill, by its discs.
_MASKED = -1e9


class Opponent:
    """It takes a win, blocks a loss, and otherwise draws among the moves that build lines.

    It looks two moves ahead, so a double threat beats it. Its outputs are those of an RLlib policy.
    """

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)

    def __call__(self, observation: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        planes = observation["observation"].astype(int)
        scores = _scores(planes[..., 0] - planes[..., 1], ahead=2)
        logits = np.where(observation["action_mask"], 3 * scores, _MASKED).astype(np.float32)
        logp = logits - np.logaddexp.reduce(logits)
        action = int(np.argmax(logp + self._rng.gumbel(size=_COLUMNS)))
        return action, {"action_dist_inputs": logits, "action_logp": logp[action]}


def _scores(board: np.ndarray, ahead: int) -> np.ndarray:
    """What each column is worth to the side whose discs are 1. A full one is worth nothing."""
    scores = np.full(_COLUMNS, -np.inf)
    for column in np.flatnonzero(board[0] == 0):
        after = board.copy()
        after[np.flatnonzero(board[:, column] == 0)[-1], column] = 1
        fours = after.ravel()[_FOURS]
        mine, theirs = (fours == 1).sum(axis=1), (fours == -1).sum(axis=1)
        if mine.max() == 4:
            scores[column] = _WIN
        elif ahead > 1 and not after[0].all():
            scores[column] = -_scores(-after, ahead - 1).max()
        else:
            scores[column] = _WORTH[mine[theirs == 0]].sum() - _WORTH[theirs[mine == 0]].sum()
    return scores
