"""`capture`: the one hook that goes into a user's config."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, TypeVar

from epviz.io.formats.capture.quotas import Limits
from epviz.rllib.capturing.attaching import attach_to_algorithm, attach_when_built
from epviz.rllib.capturing.positions import Announcer
from epviz.rllib.versions import require_ray_for

Config = TypeVar("Config")


def capture(
    config: Config,
    folder: str | os.PathLike[str],
    *,
    every: int = 1,
    model_inputs: bool = False,
    max_bytes: int | None = 1 << 30,
    when_full: str = "stop",
    learner: bool = True,
    render_every: int | None = None,
) -> Config:
    """Makes each env runner of an `AlgorithmConfig` write what it samples, and returns the config.

    The runners record the env's own steps and the chunks that RLlib hands on, and the Learners the
    rows that they train on. Samples and weights stay the same, and a failure to write only warns.
    Call this after `config.callbacks(...)`.

    Args:
        config: It is changed in place. A second call replaces the first.
        folder: A folder that all runners can reach. It is made if need be.
        every: Each runner keeps its first episode and every n-th after it.
        model_inputs: Also records the batch that the model got for each action.
        max_bytes: The most that the folder's captures may take together. None for no limit.
        when_full: "stop" keeps the start of the run. "rotate" keeps its end, by deleting this
            run's oldest files, and never any others.
        learner: Whether to record the Learner's rows.
        render_every: Of the episodes that a runner keeps, the first and every n-th after it also
            keep what the env draws at each step. The env needs a render mode.

    Raises:
        ImportError: The installed Ray is too old.
    """
    settings: Any = config
    if isinstance(config, type) or not hasattr(config, "callbacks_on_environment_created"):
        raise TypeError(
            f"Expected an RLlib AlgorithmConfig, got {type(config).__name__}. Call "
            "`capture(config, folder)` before building the algorithm."
        )
    require_ray_for("capture")
    if not settings.enable_env_runner_and_connector_v2:
        raise ValueError(
            "Capture needs RLlib's env runners, but this config uses the old API stack. There, "
            "write JSON with `config.offline_data(output=folder)`, which `epviz.load` reads."
        )
    limits = Limits.checked(folder, every, max_bytes, when_full, render_every)
    hook = Capture(model_inputs=bool(model_inputs), learner=bool(learner), **limits._asdict())
    if learner:
        attach_when_built(_for_learners)
    hooks = {
        "on_environment_created": hook,
        "on_algorithm_init": _on_algorithm_init,
        "on_env_runners_recreated": _on_env_runners_recreated,
    }
    for event, ours in hooks.items():
        others = [f for f in _listed(getattr(settings, f"callbacks_{event}")) if not _is_ours(f)]
        settings.callbacks(**{event: [*others, ours]})
    return config


@dataclass(frozen=True)
class Capture:
    """What to capture. It travels in the config, and so in checkpoints: it holds no state."""

    folder: str
    every: int
    model_inputs: bool
    max_bytes: int | None
    when_full: str = "stop"  # Older checkpoints lack it, and get this from the class.
    learner: bool = False  # Likewise.
    render_every: int | None = None  # Likewise.

    def __call__(self, *, env_runner: Any, **kwargs: Any) -> None:
        from epviz.rllib.capturing.recorder import Recorder

        if not hasattr(env_runner, "_epviz_recorder"):  # A failed env is made again.
            env_runner._epviz_recorder = Recorder(env_runner, self)
            config = env_runner.config  # The runner's own copy.
            others = [f for f in _listed(config.callbacks_on_sample_end) if not _is_ours(f)]
            config.callbacks_on_sample_end = [*others, _on_sample_end]


def _on_sample_end(*, env_runner: Any, samples: list[Any], **kwargs: Any) -> None:
    """It runs after the user's callbacks, which may change the samples."""
    if hasattr(env_runner, "_epviz_recorder"):
        env_runner._epviz_recorder.hand_on(samples)


def _on_algorithm_init(*, algorithm: Any, **kwargs: Any) -> None:
    if (options := _for_learners(algorithm.config)) is not None:
        attach_to_algorithm(options, algorithm)
    algorithm._epviz_announcer = Announcer(algorithm, options is not None)


def _for_learners(config: Any) -> Capture | None:
    hooks = _listed(config.callbacks_on_environment_created)
    return next((hook for hook in hooks if isinstance(hook, Capture) and hook.learner), None)


def _on_env_runners_recreated(*, algorithm: Any, **kwargs: Any) -> None:
    if hasattr(algorithm, "_epviz_announcer"):
        algorithm._epviz_announcer.tell()


def _is_ours(hook: Any) -> bool:
    functions = _on_sample_end, _on_algorithm_init, _on_env_runners_recreated
    return isinstance(hook, Capture) or hook in functions


def _listed(hooks: Any) -> list[Any]:
    return list(hooks) if isinstance(hooks, list | tuple) else [] if hooks is None else [hooks]
