"""The wrappers for Gymnasium's envs and vector envs. Users' pickles and env specs name them."""

from __future__ import annotations

from typing import Any

import gymnasium

from epviz.wrappers.scribes import Capturing
from epviz.wrappers.single_scribes import GymnasiumScribe
from epviz.wrappers.vector_scribe import VectorScribe


class CapturedEnv(
    Capturing, gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs
):
    def __init__(self, env: Any, **limits: Any) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, **limits)
        gymnasium.Wrapper.__init__(self, env)
        self._scribe = GymnasiumScribe(env, limits)

    def reset(self, **kwargs: Any) -> Any:
        return self._scribe.reset(self.env.reset, **kwargs)

    def step(self, action: Any) -> Any:
        return self._scribe.step(self.env.step, action)

    def close(self) -> None:
        self._scribe.close()
        super().close()


class CapturedVectorEnv(Capturing, gymnasium.vector.VectorWrapper):
    def __init__(self, env: Any, **limits: Any) -> None:
        super().__init__(env)
        self._scribe = VectorScribe(env, limits)

    def reset(self, **kwargs: Any) -> Any:
        return self._scribe.reset(self.env.reset, **kwargs)

    def step(self, actions: Any) -> Any:
        return self._scribe.step(self.env.step, actions)

    def close(self, **kwargs: Any) -> Any:
        self._scribe.close()
        return self.env.close(**kwargs)

    def __getattr__(self, name: str) -> Any:
        """Loops use more than the API, such as `call` and `envs`."""
        # Steps that went past the wrapper would be missing from its episodes.
        if name.startswith("_") or name == "env" or name.endswith(("_async", "_wait")):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.env, name)
