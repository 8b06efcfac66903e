"""What a policy could have done at each step, from the `action_dist_inputs` that it left.

Those are read as RLlib's own distributions read them. A model may have another distribution, so
where `action_logp` was recorded, a reading counts only if it gives that too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import tree
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.engine.view import AgentView
from epviz.envs.policies import RAW_ACTIONS
from epviz.io.formats.capture import MODEL_ACTIONS
from epviz.io.trained import Floats

DIST_INPUTS, LOGP = "action_dist_inputs", "action_logp"
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_SQUASHED_LOG_STD = -5.0, 2.0  # RLlib holds it within these.
_EDGE = 1 - 1e-6
_FEW_COLUMNS = 8
"""numpy reduces shorter rows far quicker if they lie column by column, and in the same order."""
_sum, _max = np.add.reduce, np.maximum.reduce  # The arrays' methods take a detour through Python.


class Pick(NamedTuple):
    """One choice among some options, with a row for each step.

    Attributes:
        path: Its keys within the action, and its index within a MultiDiscrete.
        chosen: The option's index, which counts from 0 wherever the space starts.
    """

    path: tuple[Any, ...]
    log_probs: Floats
    chosen: NDArray[np.intp]

    @property
    def probs(self) -> Floats:
        return np.exp(self.log_probs)

    def logp(self) -> Floats:
        return self.log_probs[np.arange(len(self.chosen)), self.chosen]

    def entropy(self) -> Floats:
        return np.asarray(-_sum(self.probs * np.maximum(self.log_probs, -1e300), 1))

    def noise(self) -> Floats:
        return np.asarray((np.arange(self.log_probs.shape[1]) == self.chosen[:, None]) - self.probs)


class Draw(NamedTuple):
    """Independent Gaussians for the numbers of a Box, with a row for each step.

    Attributes:
        drawn: In the model's own units, before it was squashed, rescaled or clipped.
        is_squashed: The action is the tanh of what was drawn, as in SAC.
    """

    path: tuple[Any, ...]
    space: spaces.Box
    mean: Floats
    log_std: Floats
    drawn: Floats
    is_squashed: bool = False

    def logp(self) -> Floats:
        each = -(self.noise() ** 2) / 2 - self.log_std - _LOG_ROOT_TWO_PI
        if self.is_squashed:
            each -= np.log1p(-(np.tanh(self.drawn) ** 2))
        return np.asarray(each.sum(1))

    def entropy(self) -> Floats:
        """That of the Gaussians, also where they are squashed."""
        return np.asarray((self.log_std + _LOG_ROOT_TWO_PI + 0.5).sum(1))

    def noise(self) -> Floats:
        return np.asarray((self.drawn - self.mean) * np.exp(-self.log_std))


class Choices(NamedTuple):
    """The distribution of an agent's action at each of `steps`. Its parts are independent."""

    steps: range
    parts: list[Pick | Draw]

    def logp(self) -> Floats:
        return np.asarray(sum(part.logp() for part in self.parts))

    def entropy(self) -> Floats:
        return np.asarray(sum(part.entropy() for part in self.parts))

    def noise(self) -> Floats:
        """What chance added to each action. If that was sampled, it owes nothing to the past."""
        return np.concatenate([part.noise() for part in self.parts], 1)


def drawn_in(outputs: Mapping[str, Any], otherwise: Any = None) -> Any:
    """The output with the model's own action, of a model whose env may get another."""
    return outputs.get(MODEL_ACTIONS, outputs.get(RAW_ACTIONS, otherwise))


def choices_of(life: AgentView, steps: range) -> Choices | None:
    """For those of some agent steps that have the output. None if it cannot be read for sure."""
    if DIST_INPUTS not in life.output_names or getattr(life.device, "type", None) == "meta":
        return None
    outputs = life.outputs
    keys = DIST_INPUTS, LOGP, MODEL_ACTIONS, RAW_ACTIONS
    needed = [outputs[key].steps for key in keys if key in outputs]
    start = max(steps.start, *(held.start for held in needed))
    stop = min(steps.stop, needed[0].stop)
    if start >= stop:
        return None
    actions = drawn_in(outputs, life.actions).on_host(start, stop)
    logp = outputs[LOGP].on_host(start, stop) if LOGP in outputs else None
    parts = read_parts(life.action_space, outputs[DIST_INPUTS].on_host(start, stop), actions, logp)
    return None if parts is None else Choices(range(start, stop), parts)


def read_parts(space: Any, inputs: Any, actions: Any, logp: Any = None) -> list[Pick | Draw] | None:
    """From an array for each leaf, with a row for each step."""
    with np.errstate(all="ignore"):
        for squashed in (False, True):
            try:
                parts = _parts(space, np.asarray(inputs, float), actions, squashed)
                found = reduce(np.add, [part.logp() for part in parts])
                # Most steps will do, since squashing loses the digits of a draw far out.
                told = found if logp is None else np.asarray(logp, float).reshape(found.shape)
                agreeing = np.abs(found - told) <= 1e-3 * (1 + np.abs(told))
                # A step that the user took over may have no log-probability, and then no say.
                if np.count_nonzero(agreeing) > np.count_nonzero(told == told) / 2:
                    return parts
            except (ValueError, TypeError, LookupError):  # They do not fit the space.
                return None
    return None


def _parts(space: Any, inputs: Floats, actions: Any, squashed: bool) -> list[Pick | Draw]:
    inputs = inputs.reshape(len(inputs), -1)
    if inputs.shape[1] < _FEW_COLUMNS:
        inputs = np.asfortranarray(inputs)
    if space is None and np.asarray(actions).dtype.kind in "iu":
        space = spaces.Discrete(inputs.shape[1])
    parts: list[Pick | Draw] = []
    for path, leaf, taken in _leaves(space, actions):
        taken = np.asarray(taken).reshape(len(inputs), -1)
        if isinstance(leaf, spaces.Box) and leaf.dtype is not None and leaf.dtype.kind == "f":
            size = math.prod(leaf.shape)
            own, inputs = _split(inputs, 2 * size)
            mean, log_std, drawn = own[:, :size], own[:, size:], taken.astype(float)
            if squashed:
                log_std = log_std.clip(*_SQUASHED_LOG_STD)
                drawn = np.arctanh(drawn.clip(-_EDGE, _EDGE))
            parts.append(Draw(path, leaf, mean, log_std, drawn.reshape(mean.shape), squashed))
            continue
        if not isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            raise TypeError(leaf)
        is_one = isinstance(leaf, spaces.Discrete)
        sizes = [int(leaf.n)] if isinstance(leaf, spaces.Discrete) else leaf.nvec.ravel().tolist()
        for at, (size, chosen) in enumerate(zip(sizes, taken.T.astype(np.intp), strict=True)):
            logits, inputs = _split(inputs, size)
            if _max(chosen.view(np.uintp)) >= size:  # A negative one is then huge.
                raise IndexError(chosen)
            shifted = logits - _max(logits, 1, keepdims=True)
            log_probs = shifted - np.log(_sum(np.exp(shifted), 1, keepdims=True))
            parts.append(Pick(path if is_one else (*path, at), log_probs, chosen))
    if inputs.size or not parts:
        raise ValueError("There are more inputs than the space takes.")
    return parts


def _split(inputs: Floats, width: int) -> tuple[Floats, Floats]:
    if inputs.shape[1] < width:
        raise ValueError("There are fewer inputs than the space takes.")
    return inputs[:, :width], inputs[:, width:]


def _leaves(space: Any, actions: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """In RLlib's order, in which a dict's keys are sorted."""
    if isinstance(actions, np.ndarray):
        yield path, space, actions
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = sorted(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
        for key in keys:
            yield from _leaves(space[key], actions[key], (*path, key))
    elif tree.is_nested(actions):
        raise TypeError(actions)
    else:
        yield path, space, actions
