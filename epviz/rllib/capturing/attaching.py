"""Giving each Learner of a run its recorder. The config keeps the user's class and connectors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epviz.io.formats.capture.writer import Sink
from epviz.rllib.capturing.learners import LearnerRecorder, listen_to_aggregator
from epviz.rllib.capturing.replay_counts import listening_to

if TYPE_CHECKING:
    from epviz.rllib.capturing import Capture

WAIT_SECONDS = 30.0
"""The longest that stopping an algorithm waits for its Learners to write."""


def attach(options: Capture, learner: Any) -> None:
    if not hasattr(learner, "_epviz_recorder"):
        learner._epviz_recorder = LearnerRecorder(learner, options)


def _settle(is_last: bool, learner: Any) -> None:
    if hasattr(learner, "_epviz_recorder"):
        learner._epviz_recorder.settle(is_last)


def attach_to_algorithm(options: Capture, algorithm: Any) -> None:
    if (group := algorithm.learner_group) is None:
        return
    safely = Sink(Path(options.folder), None, dict).safely
    safely(group.foreach_learner, partial(attach, options))
    if (actors := getattr(algorithm, "_aggregator_actor_manager", None)) is not None:
        safely(actors.foreach_actor, partial(listen_to_aggregator, options))
    step, cleanup = algorithm.step, algorithm.cleanup

    def settle(is_last: bool) -> None:
        if not getattr(group, "_is_shut_down", False):
            work = partial(_settle, is_last)
            safely(partial(group.foreach_learner, work, timeout_seconds=WAIT_SECONDS))

    def step_and_settle() -> Any:
        try:
            with listening_to(algorithm.local_replay_buffer, safely):
                return step()
        finally:
            settle(False)

    def settle_and_clean_up() -> None:
        settle(True)
        cleanup()

    algorithm.cleanup = settle_and_clean_up
    if algorithm.local_replay_buffer is not None:
        algorithm.step = step_and_settle


@functools.cache
def attach_when_built(options_of: Callable[[Any], Capture | None]) -> None:
    """Covers Learners that are built without an algorithm, for which RLlib calls no hook.

    It wraps the two methods of the config's class that build them. Configs that hold no capture get
    what they always did.
    """
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    def wrap(name: str, use: Callable[[Any, Any], Any]) -> None:
        @functools.wraps(build := getattr(AlgorithmConfig, name))
        def build_and_attach(config: Any, *args: Any, **kwargs: Any) -> Any:
            built = build(config, *args, **kwargs)
            if (options := options_of(config)) is not None:
                use(built, partial(attach, options))
            return built

        setattr(AlgorithmConfig, name, build_and_attach)

    wrap("build_learner", lambda learner, work: work(learner))
    wrap("build_learner_group", lambda group, work: group.foreach_learner(work))
