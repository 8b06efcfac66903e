"""One more forward pass of a Learner's module, which leaves no trace in what is learnt."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tree

_State = tuple[Callable[[], Any], Callable[[Any], Any]]
"""What reads the state of a random generator, and what sets it."""


def log_probabilities(module: Any, batch: Any) -> tuple[Any, bool]:
    """Those of the batch's actions, and whether the model drew noise or changed its buffers."""
    import torch

    given = tree.map_structure(lambda leaf: leaf, dict(dict.items(batch)))
    device = tree.flatten(given["actions"])[0].device
    with torch.no_grad(), _undone(module, device) as changes:
        inputs = module.forward_train(given).get("action_dist_inputs")
        logp = None
        if inputs is not None:
            logp = module.get_train_action_dist_cls().from_logits(inputs).logp(given["actions"])
    return logp, any(changes)


@contextlib.contextmanager
def _undone(module: Any, device: Any) -> Iterator[list[bool]]:
    """Puts back the random generators, and each layer's attributes, buffers and frozen weights.

    Afterwards, the list that it gives says which generators and arrays had changed.
    """
    import torch

    layers = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
    tables = [
        (own[name], dict(own[name])) for own, _ in layers for name in ("_buffers", "_parameters")
    ]
    arrays, generators = [], _shared_generators(device)
    kinds = torch.Tensor, np.ndarray, torch.Generator, np.random.Generator, np.random.RandomState
    held = (v for _, old in layers + tables for v in old.values() if type(v) not in _PLAIN)
    for value in (value for value in held if isinstance(value, (*kinds, random.Random))):
        if isinstance(value, np.ndarray):
            arrays += [(value, value.copy())] if value.dtype.kind in "biuf" else []
        elif not isinstance(value, torch.Tensor):
            generators.append(_state_of(value))
        elif not value.requires_grad and value.layout == torch.strided:
            arrays.append((value, value.clone()))
    states = [get() for get, _ in generators]
    changes: list[bool] = []
    try:
        yield changes
    finally:
        for own, old in layers + tables:
            own.clear()
            own.update(old)
        for (get, put), state in zip(generators, states, strict=True):
            changes.append(_bytes(get()) != _bytes(state))
            put(state)
        for array, copy in arrays:
            changes.append(bool(((array != copy) & (copy == copy)).any()))
            if changes[-1]:
                array[...] = copy


_PLAIN = frozenset((dict, set, bool, int, float, str, type(None)))


def _shared_generators(device: Any) -> list[_State]:
    import torch

    found: list[_State] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        (torch.get_rng_state, torch.set_rng_state),
    ]
    if device.type != "cpu":
        kind = getattr(torch, device.type)
        found.append(
            (partial(kind.get_rng_state, device), partial(kind.set_rng_state, device=device))
        )
    return found


def _state_of(generator: Any) -> _State:
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.Generator):
        return lambda: generator.bit_generator.state, partial(
            setattr, generator.bit_generator, "state"
        )
    return generator.get_state, generator.set_state


def _bytes(state: Any) -> bytes:
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)
