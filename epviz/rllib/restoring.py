"""Building the acting parts of an Algorithm from its checkpoint. This runs the checkpoint's code.

No env runner or Learner is built, so no callback is called, and no env or GPU is asked for.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgpack
import torch
from pyarrow.fs import LocalFileSystem
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.utils.checkpoints import try_import_msgpack
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from epviz.rllib.checkpoints import MODULES
from epviz.rllib.connectors import pieces_of
from epviz.wording import printable

_BUILD = "class_and_ctor_args.pkl"
_TO_MODULE, _TO_ENV = "env_to_module_connector", "module_to_env_connector"
# Those of the local runner; of an algorithm that has only remote ones; of an offline algorithm.
_PIPELINES = "env_runner", ".", "eval_env_runner"


class Restored(NamedTuple):
    """`module` is the Learner's MultiRLModule, which unlike a runner's has the value function.

    The spaces are the env's, in a Dict by agent if the config is multi-agent.
    """

    folder: Path
    config: Any
    module: Any
    env_to_module: Any
    module_to_env: Any
    observation_space: Any
    action_space: Any
    env_steps: int


def restore(folder: Path) -> Restored:
    unpatched = dict(vars(msgpack))
    try:
        with torch.random.fork_rng([]):  # The weights are drawn before they are overwritten.
            return _restore(folder)
    except ImportError as error:
        raise ImportError(
            f"The checkpoint {printable(str(folder))} needs code that cannot be imported here: "
            f"{error}. Install it, or put its folder on sys.path, under the name that it had in "
            "training.",
            name=error.name,
        ) from error
    except Exception as error:
        error.add_note(f"epviz was restoring the checkpoint {printable(str(folder))}.")
        raise
    finally:  # To read a msgpack state, RLlib makes all of msgpack unpickle what it is given.
        vars(msgpack).update(unpatched)


def _restore(folder: Path) -> Restored:
    (config, *_), _ = _unpickled(folder / _BUILD)["ctor_args_and_kwargs"]
    config = AlgorithmConfig.from_state(config) if isinstance(config, dict) else config
    if config.is_multi_agent and isinstance(config.policy_mapping_fn, _Unimportable):
        raise config.policy_mapping_fn.error
    module = _modules(folder / MODULES)
    home = next((folder / one for one in _PIPELINES if (folder / one / _TO_MODULE).is_dir()), None)
    if home is None and getattr(config, "is_online", True):
        raise ValueError(
            f"The checkpoint has no {_TO_MODULE}, so what its modules were fed is not known. Copy "
            "the whole folder."
        )
    pair = config.observation_space, config.action_space
    if home is not None:
        pair = _unpickled(home / _TO_MODULE / _BUILD)["ctor_args_and_kwargs"][0]
    spaces = dict.fromkeys([INPUT_ENV_SPACES, INPUT_ENV_SINGLE_SPACES], pair)
    to_module = _pipeline(
        lambda: config.build_env_to_module_connector(spaces=spaces, device=torch.device("cpu")),
        home and home / _TO_MODULE,
    )
    to_env = _pipeline(
        lambda: config.build_module_to_env_connector(spaces=spaces), home and home / _TO_ENV
    )
    return Restored(folder, config, module, to_module, to_env, pair[0], pair[1], _steps(folder))


def _modules(folder: Path) -> Any:
    """RLlib passes over weights that are missing, which would leave those layers random."""
    modules = _built(folder)
    for module_id, module in modules.items():
        saved = _state(folder / module_id / module.STATE_FILE_NAME)
        if missing := sorted(module.get_state().keys() - saved.keys()):
            raise ValueError(
                f"The checkpoint has no weights for {', '.join(missing[:4])} of the module "
                f"{module_id!r}. Has {type(module).__name__} changed since it was trained?"
            )
    modules.restore_from_path(folder, filesystem=LocalFileSystem())
    return modules


def _pipeline(build: Callable[[], Any], folder: Path | None) -> Any:
    """From the config, since a piece's saved arguments lack what it took as `**kwargs`.

    Those serve if the config's function needs an env, or the pipeline was edited afterwards.
    """
    if folder is None:
        return build()
    saved = _unpickled(folder / _BUILD)["ctor_args_and_kwargs"][1]["connectors"]
    try:
        pipeline = build()
        kinds = [type(piece).__name__ for piece in pipeline.connectors]
    except (AttributeError, TypeError, LookupError):
        kinds = None
    if kinds != [kind.__name__ for kind, *_ in saved]:
        pipeline = _built(folder)
    for piece in pipeline.connectors:
        if piece.get_state():  # RLlib would pass over a state that is missing.
            _state(folder / type(piece).__name__ / piece.STATE_FILE_NAME)
    pipeline.restore_from_path(folder, filesystem=LocalFileSystem())
    for piece in pieces_of(pipeline):
        if hasattr(piece, "_update_stats"):
            piece._update_stats = False
        if type(piece).__name__ == "NumpyToTensor":
            piece._device, piece._pin_memory = torch.device("cpu"), False
    return pipeline


def _steps(folder: Path) -> int:
    """How far training was, which sets DQN's epsilon."""
    metrics = MetricsLogger(root=True)
    metrics.set_state(_state(folder / "algorithm_state")["metrics_logger"])
    return int(metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))


def _built(folder: Path) -> Any:
    saved = _unpickled(folder / _BUILD)
    args, kwargs = saved["ctor_args_and_kwargs"]
    return saved["class"](*args, **kwargs)


def _state(stem: Path) -> Any:
    if (packed := stem.with_suffix(".msgpack")).is_file():
        return try_import_msgpack(error=True).unpackb(packed.read_bytes(), strict_map_key=False)
    return _unpickled(stem.with_suffix(".pkl"))


def _unpickled(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _LenientUnpickler(file).load()
    except (FileNotFoundError, EOFError, pickle.UnpicklingError) as error:
        what = "missing" if isinstance(error, FileNotFoundError) else "damaged or cut short"
        raise ValueError(f"{printable(str(path))} is {what}. Copy the checkpoint again.") from error


class _Unimportable(type):
    """Stands for a class or a function that cannot be imported, and raises once it is used."""

    error: ImportError

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise cls.error


class _LenientUnpickler(pickle.Unpickler):
    """A config also names the env, the callbacks and the Learner, which playing does not need."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as cause:
            error = ImportError(f"{module}.{name} ({cause})", name=module)
            return _Unimportable(name.rpartition(".")[2], (), {"error": error})
