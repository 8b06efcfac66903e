"""TorchRL's rollouts, collector batches and replay buffers. docs/torchrl.md has the rules."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from epviz.engine import leaves
from epviz.engine.values import same
from epviz.extras import is_a
from epviz.io.catalog import Entry
from epviz.rollouts.boundaries import Edges
from epviz.rollouts.continuity import breaks_in
from epviz.rollouts.keyed import Keyed, groups_in
from epviz.rollouts.layouts import AgentGroup, Mask, host_flags
from epviz.rollouts.splitting import SAME_STEP, RolloutPiece, split_groups
from epviz.trainers.adapter import Adapter

_HASHED_ROWS = 256


def _is_batch(source: Any) -> bool:
    return is_a(source, "tensordict", "TensorDictBase")


def _knows(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and all(map(_is_batch, source))
    return _is_batch(source) or is_a(source, "torchrl", "ReplayBuffer", "BaseCollector")


def _entries(source: Any) -> Iterator[Entry]:
    if is_a(source, "torchrl", "BaseCollector"):
        raise TypeError(
            "Expected a collector's batches, got the collector, whose envs epviz would have to "
            "step. Pass one batch, or a list such as `[batch.clone() for batch in collector]`."
        )
    if is_a(source, "torchrl", "ReplayBuffer"):
        source = source[:] if len(source) else []
        source = source.exclude("index") if _is_batch(source) else source  # It marks a sample.
    batches = list(source) if isinstance(source, list | tuple) else [source]
    if odd := [type(batch).__name__ for batch in batches if not _is_batch(batch)]:
        raise TypeError(f"Expected a TorchRL replay buffer of TensorDicts, got one of {odd[0]}.")
    read = (_keyed(batch) for batch in batches if batch.numel() and 0 not in batch.batch_size)
    for _, alike in groupby(read, Keyed.layout):
        yield from (Entry.of(piece.chunk) for piece in _pieces(list(alike)))


TORCHRL = Adapter("TorchRL's rollouts, batches and replay buffers", _knows, _entries)


def _keyed(batch: Any) -> Keyed:
    """Its tensors by path, as `[T, envs, ...]`. Time is the axis of that name, or else the last."""
    is_ordered = "time" in batch.names
    batch = batch if batch.ndim else batch.unsqueeze(0)
    axes = batch.ndim
    time, found, sizes = batch.names.index("time") if is_ordered else axes - 1, {}, {}

    def walk(node: Any, path: tuple[Any, ...]) -> None:
        if node.ndim > axes:
            sizes[path] = node.shape[axes]
        try:
            parts = [(key, node.get(key)) for key in node.keys()]  # noqa: SIM118  # It has no iter.
        except RuntimeError as error:  # A lazy stack of tensors that differ in shape.
            if node.ndim == axes or node.shape[axes] == 1:
                raise ValueError(
                    f"Expected the same shapes in every step and env of {path or 'the batch'}. "
                    f"Pass envs that differ one by one. TensorDict says: {error}"
                ) from error
            parts = [(at, one.unsqueeze(axes)) for at, one in enumerate(node.unbind(axes))]
        for key, part in parts:
            if _is_batch(part) and not sys.modules["tensordict"].is_non_tensor(part):
                walk(part, (*path, key))
            elif leaves.is_tensor(part):
                if part.is_nested:
                    raise ValueError("Expected padded trajectories, got nested tensors.")
                part = part.detach().movedim(time, 0)
                envs = part.shape[1:axes].numel()
                found[*path, key] = part.reshape(len(part), envs, *part.shape[axes:])

    walk(batch, ())
    is_padded = ("collector", "mask") in found or ("mask",) in found
    return Keyed(found, sizes, ("index",) in found or not (is_ordered or is_padded))


def _pieces(batches: list[Keyed]) -> list[RolloutPiece]:
    """Batches with the same keys are read as one, so that episodes go on across them."""
    masks = list(map(_real_rows, batches))
    if len({mask.shape[1] for mask in masks}) == 1 and all(mask.all() for mask in masks):
        data = batches[0].joined(batches[1:])
        if _is_scattered(_trajectories(data)) and ("index",) not in data.arrays:
            data = _by_trajectory(batches, masks)
    else:
        data = _by_trajectory(batches, masks)
    if not data.shape[0]:
        return []
    groups, done, lone, endings_known = groups_in(data)
    edges = _edges(data, groups, done)
    return split_groups(groups, edges, SAME_STEP, lone, _fingerprint(data), endings_known)


def _numbers(data: Keyed, *paths: tuple[str, ...]) -> Any:
    """On the host, the first of these entries that has one value for each row and env."""
    for path in paths:
        part = data.arrays.get(path)
        if part is not None and part.shape[2:].numel() == 1 and not part.is_meta:
            return leaves.to_host(part).reshape(data.shape)
    return None


def _trajectories(data: Keyed) -> Any:
    return _numbers(data, ("collector", "traj_ids"), ("traj_ids",))


def _is_scattered(ids: Any) -> bool:
    """Whether a trajectory comes in several runs of rows, as an asynchronous collector gives it."""
    return ids is not None and ids.shape[1] + (ids[1:] != ids[:-1]).sum() > len(np.unique(ids))


def _real_rows(data: Keyed) -> Mask:
    """Not the padding of `split_trajs`, nor that of `break_when_all_done`.

    With the latter, an env that has finished repeats its last row until all have.
    """
    if (mask := _numbers(data, ("collector", "mask"), ("mask",))) is not None:
        return host_flags("mask", mask)
    real, done = np.ones(data.shape, bool), _numbers(data, ("next", "done"))
    if done is None or data.is_sample or data.shape[1] == 1 or done[0].all():
        return real
    over = np.logical_or.accumulate(done)[:-1]
    if over.any() and done[1:][over].all():
        rows, envs = np.nonzero(over)
        before, after = (data.taken(rows + later, envs).under("next") for later in (0, 1))
        real[1:] = ~(over & same(before, after))
    return real


def _by_trajectory(batches: list[Keyed], masks: list[Mask]) -> Keyed:
    """The real rows as those of one env, with each trajectory's together and in order."""
    parts = []
    for data, mask in zip(batches, masks, strict=True):
        envs, rows = np.nonzero(mask.T)
        parts.append(data.taken(rows, envs))
    data = parts[0].joined(parts[1:])
    if (ids := _trajectories(data)) is None or ("index",) in data.arrays:
        return data
    order = np.argsort(ids[:, 0], kind="stable")
    return data.taken(order, np.zeros_like(order))


def _edges(data: Keyed, groups: list[AgentGroup], done: Mask) -> Edges:
    ids, steps = _trajectories(data), _numbers(data, ("step_count",))
    apart = np.zeros_like(done[1:]) if ids is None else ids[1:] != ids[:-1]
    # Samplers and `set_truncated` flag the end of a batch, so what follows need not be a start.
    doubted = done[:-1] & (data.is_sample or ids is not None)
    starts = np.zeros_like(done)
    if steps is not None:
        starts, apart = steps == 0, apart | (steps[1:] <= steps[:-1])
        doubted = done[:-1]
    elif not data.is_sample:
        if (is_init := _numbers(data, ("is_init",))) is not None:
            starts = host_flags("is_init", is_init)
        doubted &= ~apart | data.is_rearranged
    if (index := _numbers(data, ("index",))) is not None:
        apart |= (index[1:] != index[:-1] + 1) & (index[1:] != 0)
    breaks = breaks_in(groups, done, apart)
    breaks[1:] |= doubted
    return Edges(done, starts, breaks, np.zeros_like(done))


def _fingerprint(data: Keyed) -> str:
    """The same data gets the same episode ids at each reading."""
    digest = hashlib.blake2b(repr(data.shape).encode(), digest_size=4)
    cells = np.linspace(0, np.prod(data.shape) - 1, _HASHED_ROWS).astype(int)
    some = data.taken(*np.divmod(np.unique(cells), data.shape[1]))
    for _, part in sorted(some.arrays.items(), key=lambda item: repr(item[0])):
        digest.update(b"" if part.is_meta else leaves.to_host(part).tobytes())
    return digest.hexdigest()
