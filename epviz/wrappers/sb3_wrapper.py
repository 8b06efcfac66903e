"""The wrapper for Stable-Baselines3's `VecEnv`. Users' pickles name it."""

from __future__ import annotations

from functools import partial
from typing import Any

from epviz.wrappers.scribes import Capturing
from epviz.wrappers.vector_scribe import VectorScribe


class CapturedVecEnv(Capturing):
    """Stands in for a `VecEnv`, with its class and attributes.

    A `VecEnvWrapper` would be one more layer. `EvalCallback` wants the training env to have the
    same layers as the evaluation env, and raises if it does not and one is a `VecNormalize`.
    """

    _env: Any

    def __init__(self, venv: Any, **limits: Any) -> None:
        vars(self).update(_env=venv, _scribe=VectorScribe(venv, limits))

    def reset(self) -> Any:
        return self._scribe.reset(self._env.reset)

    def step(self, actions: Any) -> Any:
        return self._scribe.step(self._env.step, actions)

    def step_async(self, actions: Any) -> None:
        self._scribe.send(actions)
        self._env.step_async(actions)

    def step_wait(self) -> Any:
        return self._scribe.receive(self._env.step_wait)

    def close(self) -> None:
        self._scribe.close()
        self._env.close()

    def getattr_recursive(self, name: str) -> Any:
        """How the wrappers around this one reach `note` and `flush`."""
        return getattr(self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._env.__class__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Such as `__deepcopy__`, which would copy the env alone.
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):  # A method is patched where it is looked up.
            vars(self)[name] = value
        else:
            setattr(self._env, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._scribe.limits._asdict()), (self._env,)
