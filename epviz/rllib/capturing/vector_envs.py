"""What a vector env's step did to each of its envs: a step, a reset, or both."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from gymnasium.vector import SyncVectorEnv

from epviz.engine.film import Frame
from epviz.envs.rendering import frame_of, mode_of, take_frame
from epviz.envs.vec_envs import FINAL_OBS, NEXT_STEP, SAME_STEP, autoreset_of


class VectorWatch:
    """Envs that are stepped one by one in this process are listened to.

    Of any other vector env only the results can be seen, so its autoreset mode says what it did.

    Attributes:
        returned: What each env's own `step` gave in the last step, even if another env raised.
        on_step: Is told an env's index once it has stepped, and before anything can reset it.
    """

    def __init__(self, env: Any, multi_agent: bool) -> None:
        self._vector = vector = env.unwrapped
        self.listens = multi_agent or type(vector) is SyncVectorEnv
        self._mode = autoreset_of(env)
        self._ended: Collection[int] = ()
        self.returned: dict[int, Any] = {}
        self.on_step: Callable[[int], None] | None = None
        self._envs: Any = vector.envs if self.listens else None
        self._drawn: Any = None

    def env_at(self, index: int) -> Any:
        """One env, or the vector env where its own cannot be reached."""
        return self._envs[index] if self.listens else self._vector

    def frame_of(self, index: int) -> Frame | None:
        """Envs that cannot be reached draw all together, once a step."""
        if self.listens:
            return take_frame(self._envs[index])
        if self._drawn is None:
            self._drawn = self._vector.render()
        return None if self._drawn is None else frame_of(self._drawn[index], mode_of(self._vector))

    def step(self, step: Callable[..., Any], *args: Any) -> Any:
        self.returned, self._drawn = {}, None
        if not self.listens:
            return step(*args)
        self._envs = envs = self._vector.envs
        self._vector.envs = [_Heard(env, index, self) for index, env in enumerate(envs)]
        try:
            return step(*args)
        finally:
            self._vector.envs = envs

    def resets(self, results: Any) -> tuple[Collection[int], Collection[int]]:
        """The envs that were reset in place of the last step, and those reset right after it."""
        _, _, terminateds, truncateds, infos = results
        envs = range(len(infos))
        if self.listens and self._mode != SAME_STEP:
            return [index for index in envs if index not in self.returned], ()
        instead, ended = self._ended, [i for i in envs if terminateds[i] or truncateds[i]]
        if self._mode is None and ended:  # It names no mode, so its first ending has to tell.
            self._mode = SAME_STEP if FINAL_OBS in infos[ended[0]] else NEXT_STEP
        self._ended = ended if self._mode == NEXT_STEP else ()
        return instead, ended if self._mode == SAME_STEP else ()


class _Heard:
    """Stands in for an env while its vector env steps, so that the env itself is not changed."""

    def __init__(self, env: Any, index: int, watch: VectorWatch) -> None:
        self._env, self._index, self._watch = env, index, watch

    def step(self, action: Any) -> Any:
        self._watch.returned[self._index] = results = self._env.step(action)
        if self._watch.on_step is not None:
            self._watch.on_step(self._index)
        return results

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)
