"""The wrappers for PettingZoo's two APIs. Users' pickles name them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from epviz.wrappers.aec_scribe import AecScribe
from epviz.wrappers.scribes import Capturing
from epviz.wrappers.single_scribes import SingleScribe


class CapturedParallelEnv(Capturing, BaseParallelWrapper):
    def __init__(self, env: Any, **limits: Any) -> None:
        BaseParallelWrapper.__init__(self, env)
        self._scribe = SingleScribe(env, limits)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._scribe.reset(self.env.reset, *args, **kwargs)

    def step(self, actions: Any) -> Any:
        return self._scribe.step(self.env.step, actions)

    def close(self) -> None:
        self._scribe.close()
        self.env.close()


class CapturedAecEnv(Capturing, BaseWrapper):
    _scribe: AecScribe

    def __init__(self, env: Any, **limits: Any) -> None:
        BaseWrapper.__init__(self, env)
        self._scribe = AecScribe(env, limits)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._scribe.reset(self.env.reset, *args, **kwargs)

    def step(self, action: Any) -> Any:
        return self._scribe.step(self.env.step, action)

    def observe(self, agent: Hashable) -> Any:
        observation = self.env.observe(agent)
        self._scribe.observed(agent, observation)
        return observation

    def last(self, observe: bool = True) -> Any:
        results = self.env.last(observe)
        if observe:
            self._scribe.observed(self.env.agent_selection, results[0])
        return results

    def agent_iter(self, *args: Any, **kwargs: Any) -> Any:
        return self.env.agent_iter(*args, **kwargs)

    def close(self) -> None:
        self._scribe.close()
        self.env.close()
