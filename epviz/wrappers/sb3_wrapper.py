"""The wrapper for Stable-Baselines3's `VecEnv`. Users' pickles name it."""

from __future__ import annotations

from functools import partial
from typing import Any

from stable_baselines3.common.vec_env import VecEnvWrapper

from epviz.wrappers.scribes import Capturing
from epviz.wrappers.vector_scribe import VectorScribe


class CapturedVecEnv(Capturing, VecEnvWrapper):
    def __init__(self, venv: Any, **limits: Any) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.metadata = venv.metadata
        self._scribe = VectorScribe(venv, limits)

    def reset(self) -> Any:
        observations = self._scribe.reset(self.venv.reset)
        self.reset_infos = self.venv.reset_infos
        return observations

    def step_async(self, actions: Any) -> None:
        self._scribe.send(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        results = self._scribe.receive(self.venv.step_wait)
        self.reset_infos = self.venv.reset_infos
        return results

    def close(self) -> None:
        self._scribe.close()
        self.venv.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A `VecEnvWrapper` cannot be copied by itself."""
        return partial(type(self), **self._scribe.limits._asdict()), (self.venv,)
