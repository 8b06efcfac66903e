"""Where in its run a runner is. Only the algorithm knows that, so it tells its runners."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

_TRIAL_ID = r"[0-9a-f]{5}_\d{5}|[0-9a-f]{8}"  # Of a grid or random search, and of any other.


class Position(NamedTuple):
    """What a runner has been told. None is "not known"."""

    trial: str | None = None
    run: str | None = None  # Eight hex digits that all runners of one run share.
    iteration: int | None = None


def position_of(runner: Any) -> Position:
    return getattr(runner, "_epviz_position", Position())


def _start(algorithm: Any) -> Position:
    """A run is known by its trial's folder, so a trial that Tune restarts is still the same run."""
    from ray.train._internal.session import get_session

    if (storage := algorithm._storage) is not None:
        trial = trial_in(storage.trial_dir_name, type(algorithm).__name__)
    elif (session := get_session()) is not None:  # Tune runs a function that has built it.
        trial, storage = session.trial_id, session.storage
    else:
        return Position(None, os.urandom(4).hex())
    return Position(trial, hashlib.sha256(ascii(storage.trial_fs_path).encode()).hexdigest()[:8])


def trial_in(folder: str, algorithm: str) -> str:
    """The id in the name that Tune gives a trial's folder, or all of any other name.

    RLlib drops the id that Tune passes, so `Algorithm.trial_id` is always "default".
    """
    found = re.match(rf"{re.escape(algorithm)}(?:_[^=]*)?_({_TRIAL_ID})_\d+_", folder)
    return found[1] if found else folder


def stamp_now(runner: Any) -> tuple[int | None, int, float]:
    """The values of `STAMP` for an episode that takes its first step now."""
    return position_of(runner).iteration, int(runner._weights_seq_no), round(time.time(), 3)


class Announcer:
    """Tells an algorithm's runners the number of each `train()` call before they sample for it.

    It waits for no runner. An actor takes its calls in order, so the number arrives after the
    samples that were asked for earlier, and before those that are asked for later.
    """

    def __init__(self, algorithm: Any, tells_learners: bool) -> None:
        self._algorithm, self._training = algorithm, False
        self._tells_learners = tells_learners
        self._position = _start(algorithm)
        algorithm.step = partial(self._step, algorithm.step)
        algorithm.evaluate = partial(self._evaluate, algorithm.evaluate)
        self.tell()

    def _step(self, step: Callable[[], Any]) -> Any:
        self._announce(self._algorithm.iteration + 1)
        self._training = True
        try:
            return step()
        finally:
            self._training = False

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._training:  # A checkpoint may have been restored since the last `train()`.
            self._announce(self._algorithm.iteration)
        return evaluate(*args, **kwargs)

    def _announce(self, iteration: int) -> None:
        self._position = self._position._replace(iteration=int(iteration))
        self.tell()

    def tell(self) -> None:
        for name in ("env_runner_group", "eval_env_runner_group"):
            if (group := getattr(self._algorithm, name, None)) is not None:
                group.foreach_env_runner(partial(_hear, self._position), timeout_seconds=0.0)
        if self._tells_learners and (group := self._algorithm.learner_group) is not None:
            group.foreach_learner(partial(_hear, self._position), timeout_seconds=0.0)


def _hear(position: Position, runner: Any) -> None:
    runner._epviz_position = position
