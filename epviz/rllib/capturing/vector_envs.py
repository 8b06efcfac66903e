"""What a vector env's step did to each of its envs: a step, a reset, or both."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from gymnasium.vector import SyncVectorEnv

FINAL_OBS, FINAL_INFO = "final_obs", "final_info"
"""The keys in an info under which a vector env that resets at once keeps the step's own results."""


class VectorWatch:
    """Envs that are stepped one by one in this process are listened to.

    Of any other vector env only the results can be seen, so its autoreset mode says what it did.

    Attributes:
        returned: What each env's own `step` gave in the last step, even if another env raised.
    """

    def __init__(self, env: Any, multi_agent: bool) -> None:
        self._vector = vector = env.unwrapped
        self.listens = multi_agent or type(vector) is SyncVectorEnv
        # The attribute comes first, since Gymnasium's vector envs share one dict of metadata.
        mode = getattr(vector, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = str(getattr(mode, "value", mode)).replace("_", "").lower()
        self._ended: Collection[int] = ()
        self.returned: dict[int, Any] = {}

    def step(self, step: Callable[..., Any], *args: Any) -> Any:
        self.returned = {}
        if not self.listens:
            return step(*args)
        envs = self._vector.envs
        self._vector.envs = [_Heard(env, index, self.returned) for index, env in enumerate(envs)]
        try:
            return step(*args)
        finally:
            self._vector.envs = envs

    def resets(self, results: Any) -> tuple[Collection[int], Collection[int]]:
        """The envs that were reset in place of the last step, and those reset right after it."""
        _, _, terminateds, truncateds, infos = results
        envs = range(len(infos))
        if self.listens and self._mode != "samestep":
            return [index for index in envs if index not in self.returned], ()
        instead, ended = self._ended, [i for i in envs if terminateds[i] or truncateds[i]]
        if self._mode == "none" and ended:  # It names no mode, so its first ending has to tell.
            self._mode = "samestep" if FINAL_OBS in infos[ended[0]] else "nextstep"
        self._ended = ended if self._mode == "nextstep" else ()
        return instead, ended if self._mode == "samestep" else ()


class _Heard:
    """Stands in for an env while its vector env steps, so that the env itself is not changed."""

    def __init__(self, env: Any, index: int, returned: dict[int, Any]) -> None:
        self._env, self._index, self._returned = env, index, returned

    def step(self, action: Any) -> Any:
        self._returned[self._index] = results = self._env.step(action)
        return results

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)
