"""What checks need to know about a runner and its config, as plain JSON."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.rllib.capturing.positions import position_of
from epviz.rllib.connectors import pieces_of

_COMPUTED = ("train_batch_size_per_learner", "total_train_batch_size")
_MAX_TEXT = 200
_MAX_NESTED = 64


def run_settings(runner: Any) -> dict[str, Any]:
    config = runner.config
    pieces = pieces_of(runner._env_to_module)
    frames = [int(piece.num_frames) for piece in pieces if hasattr(piece, "num_frames")]
    modules = {} if runner.module is None else {DEFAULT_MODULE_ID: runner.module}
    if hasattr(runner.module, "foreach_module"):
        modules = dict(runner.module.items())
    fragment = config.get_rollout_fragment_length(runner.worker_index or 0)
    return {
        "episode_lookback_horizon": int(config.episode_lookback_horizon),
        "rollout_fragment_length": int(fragment),
        "batch_mode": str(config.batch_mode),
        "num_envs": int(runner.num_envs),
        "num_frames": max(frames, default=None),
        "stateful": {str(name): bool(module.is_stateful()) for name, module in modules.items()},
        "connectors": [type(piece).__name__ for piece in pieces],
        "learner_connector": config._learner_connector is not None,
        "num_learners": int(config.num_learners or 0),
        "worker_index": int(runner.worker_index or 0),
        "evaluation": bool(config.in_evaluation),
        "ray_version": sys.modules["ray"].__version__,
        "trial": position_of(runner).trial,
        "config": _scalar_settings(config),
    }


def _scalar_settings(config: Any) -> dict[str, Any]:
    """The config's numbers, flags and short texts, with the algorithm's name.

    Of the dicts within it, such as `env_config`, it takes no text, which may be a password.
    """
    public = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    public |= {name: getattr(config, name, None) for name in _COMPUTED}
    public["algorithm"] = getattr(config.algo_class, "__name__", None)
    parts = {"env_config": config.env_config, "model_config": config._model_config}
    parts |= {
        f"modules/{m}": own for m, own in config.algorithm_config_overrides_per_module.items()
    }
    for name, nested in parts.items():
        items = nested if isinstance(nested, Mapping) else getattr(nested, "__dict__", {})
        counted = [(k, v) for k, v in items.items() if isinstance(v, numbers.Real)]
        public |= {f"{name}/{key}": value for key, value in counted[:_MAX_NESTED]}
    found = {name: _scalar(value) for name, value in public.items()}
    # RLlib leaves -1 in the settings that it no longer reads.
    return {k: v for k, v in found.items() if v is not None and (v != -1 or "/" in k)}


def _scalar(value: Any) -> Any:
    """The value as JSON holds it, or None. An infinity is the text "inf"."""
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else repr(float(value))
    return str.__str__(value) if isinstance(value, str) and len(value) <= _MAX_TEXT else None
