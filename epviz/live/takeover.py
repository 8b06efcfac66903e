"""An action of the user's in place of the policy's, and what that does to the policy's outputs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import tree
from gymnasium import Space, spaces

from epviz.checks.distributions import DIST_INPUTS, LOGP, Choices, read_parts
from epviz.engine import leaves
from epviz.engine.spaces import map_with_space
from epviz.engine.values import map_leaves
from epviz.envs.policies import Choice
from epviz.io.formats.capture import MODEL_ACTIONS
from epviz.wording import named, shorten

_IN_MODEL_UNITS = (MODEL_ACTIONS, "raw_actions")
_PROB = "action_prob"


def action_in(space: Space[Any] | None, action: Any, agent: Hashable) -> Any:
    """The action in the types that the space has, so that `[0.5, 0]` will do for a Box."""
    if space is None:
        return action
    try:
        typed = _typed(space, action)
        if space.contains(map_leaves(leaves.to_host, typed)):
            return typed
    except (ValueError, TypeError, LookupError, OverflowError):
        pass
    raise ValueError(
        f"Expected an action in {shorten(str(space), 200)} for {named(agent)}, got "
        f"{shorten(repr(action), 200)}."
    )


def _typed(space: Space[Any], action: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _typed(space[key], action[key]) for key in {**space.spaces, **action}}
    if isinstance(space, spaces.Tuple):
        return tuple(_typed(*pair) for pair in zip(space.spaces, action, strict=True))
    if space.shape is None or space.dtype is None or leaves.is_tensor(action):
        return action
    given = np.asarray(action)
    with np.errstate(all="ignore"):
        typed = given.astype(space.dtype)
    if given.dtype.kind not in "biuf" or (space.dtype.kind != "f" and (typed != given).any()):
        raise ValueError(action)
    if isinstance(space, spaces.Discrete):
        return typed[()]
    return typed.reshape(space.shape) if typed.ndim == 0 else typed


def instead_of(choice: Choice, action: Any, space: Space[Any] | None) -> Choice:
    """The outputs that describe the policy's own action then describe this one, or are None."""
    outputs = dict(choice.outputs or {})
    drawn, played = map_leaves(leaves.to_host, (choice.action, action))
    for key in (key for key in _IN_MODEL_UNITS if key in outputs):
        own = map_leaves(leaves.to_host, outputs[key])
        is_stretched = _close(_stretched(own, space), choice.action)
        drawn, played = own, _stretched(action, space, back=True) if is_stretched else action
        outputs[key] = _like(outputs[key], played)
    logp = _logp(outputs, space, drawn, played)
    for key, value in ((LOGP, logp), (_PROB, None if logp is None else np.exp(logp))):
        if key in outputs:
            outputs[key] = None if value is None else _like(outputs[key], value)
    return Choice(action, outputs)


def _logp(outputs: Mapping[str, Any], space: Any, drawn: Any, played: Any) -> float | None:
    """It is known if the distribution, as it is read, gives the policy's own log-probability."""
    if outputs.get(DIST_INPUTS) is None or outputs.get(LOGP) is None:
        return None
    inputs, logp = _batch(outputs[DIST_INPUTS]), _batch(outputs[LOGP])
    own = read_parts(space, inputs, map_leaves(_batch, drawn), logp)
    other = read_parts(space, inputs, map_leaves(_batch, played))
    if own is None or other is None or any(getattr(part, "is_squashed", False) for part in own):
        return None
    return float(Choices(range(1), other).logp()[0])


def _batch(leaf: Any) -> Any:
    return np.asarray(leaves.to_host(leaf))[None]


def _stretched(action: Any, space: Any, back: bool = False) -> Any:
    """From [-1, 1] to the bounds of each Box, as RLlib does by default, or `back`."""

    def stretch(leaf: Any, part: Any) -> Any:
        if not (isinstance(part, spaces.Box) and part.is_bounded()):
            return leaf
        leaf, half = np.reshape(leaves.to_host(leaf), part.shape), (part.high - part.low) / 2
        if back:
            return (leaf - part.low) / np.where(half == 0, 1, half) - 1
        return np.clip(part.low + (leaf + 1) * half, part.low, part.high)

    return map_with_space(stretch, action, space)


def _close(a: Any, b: Any) -> bool:
    pairs = zip(tree.flatten(a), tree.flatten(b), strict=True)
    return all(np.allclose(leaves.to_host(x), leaves.to_host(y), 1e-4, 1e-5) for x, y in pairs)


def _like(old: Any, new: Any) -> Any:
    """`new` in the type and shape of `old`, and on its device."""

    def convert(was: Any, leaf: Any) -> Any:
        host = np.asarray(leaves.to_host(was))
        array = np.asarray(leaves.to_host(leaf), host.dtype).reshape(host.shape)
        if leaves.is_tensor(was):
            return leaves.move(array, was.device)
        return array if isinstance(was, np.ndarray) else type(was)(array)

    return tree.map_structure(convert, old, new, check_types=False)
