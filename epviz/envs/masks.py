"""Action masks: where envs put them, and which actions they allow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from epviz.engine.leaves import to_host
from epviz.engine.values import map_leaves
from epviz.envs.driver import describe

MASK = "action_mask"


def mask_in(observation: Any, info: Any) -> Any:
    """The mask of the observation, or else that of the info, or None."""
    for part in (observation, info):
        if isinstance(part, Mapping) and part.get(MASK) is not None:
            return part[MASK]
    return None


def fit_mask(space: Space[Any], mask: Any) -> Any:
    """The mask as `space.sample` takes it, or None for a space that has no use for one.

    Raises:
        ValueError, TypeError: The mask does not fit the space, or allows nothing.
    """
    return _fit(space, map_leaves(to_host, mask))


def forbids(space: Space[Any] | None, mask: Any, action: Any) -> bool:
    """Whether the mask has a 0 for the action. One that `fit_mask` refuses forbids nothing."""
    try:
        action = map_leaves(to_host, action)
        if space is None and np.asarray(action).dtype.kind in "iu":
            space = spaces.Discrete(len(mask)) if len(mask) else None
        return space is not None and _is_zero_at(space, fit_mask(space, mask), action)
    except (ValueError, TypeError, LookupError):
        return False


def _is_zero_at(space: Space[Any], mask: Any, action: Any) -> bool:
    if mask is None:
        return False
    if isinstance(space, spaces.Dict):
        return any(_is_zero_at(part, mask[key], action[key]) for key, part in space.items())
    if isinstance(space, spaces.Tuple):
        return any(map(_is_zero_at, space.spaces, mask, action))
    if isinstance(space, spaces.MultiBinary):
        # Envs differ on whether a 1 allows a bit or demands it, so only the 0s count.
        return bool(np.any(np.logical_and(action, mask == 0)))
    return _picks_zero(mask, np.reshape(action, space.shape or ()) - getattr(space, "start", 0))


def _picks_zero(mask: Any, index: Any) -> bool:
    if isinstance(mask, tuple):
        return any(map(_picks_zero, mask, index))
    return bool(0 <= index < len(mask) and not mask[int(index)])


def _fit(space: Space[Any], mask: Any) -> Any:
    if mask is None:
        return None
    if isinstance(space, spaces.Discrete):
        return _choices(mask, int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return _multi_choices(mask, space.nvec)
    if isinstance(space, spaces.MultiBinary):
        bits = np.asarray(mask).astype(np.int8)
        if bits.shape != space.shape or not np.isin(bits, (0, 1, 2)).all():
            raise ValueError(f"expected 0, 1 or 2 in the shape {space.shape}")
        return bits
    if isinstance(space, spaces.Dict):
        if not isinstance(mask, Mapping):
            raise ValueError(f"expected a dict like the action space, got {describe(mask)}")
        return {key: _fit(part, mask.get(key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if len(mask) != len(space):
            raise ValueError(f"expected {len(space)} masks, got {len(mask)}")
        return tuple(map(_fit, space.spaces, mask))
    return None


def _choices(mask: Any, n: int) -> np.ndarray:
    allowed = np.asarray(mask, dtype=float)
    if allowed.shape != (n,):
        raise ValueError(f"expected the shape ({n},), got {allowed.shape}")
    if not np.isin(allowed, (0, 1)).all():
        raise ValueError("expected only 0 (forbidden) and 1 (allowed)")
    if not allowed.any():
        raise ValueError("it allows no action, although the agent has to act")
    return allowed.astype(np.int8)


def _multi_choices(mask: Any, sizes: np.ndarray) -> Any:
    """Takes a mask for each dimension, or all of them end to end."""
    if sizes.ndim == 0:
        return _choices(mask, int(sizes))
    if sizes.ndim == 1 and len(mask) == sizes.sum() and np.ndim(mask[0]) == 0:
        mask = np.split(np.asarray(mask), np.cumsum(sizes)[:-1])
    if len(mask) != len(sizes):
        raise ValueError(f"expected {len(sizes)} masks or {sizes.sum()} entries, got {len(mask)}")
    return tuple(map(_multi_choices, mask, sizes))
