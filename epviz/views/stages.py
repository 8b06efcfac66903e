"""The built-in stages of a train batch. None of them overwrites a column that is already there."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from epviz.engine import leaves
from epviz.engine.values import leaves_of, map_leaves, zip_leaves
from epviz.views.arrays import batch_of, concatenate, restack, rewards_of, zeros
from epviz.views.draft import Block, Draft
from epviz.views.inputs import missing_history
from epviz.views.requirement import ViewRequirement, is_state_in, is_state_out
from epviz.views.series import Series, apply_view


def _has_no_time_axis(key: Any) -> bool:
    return key == "seq_lens" or is_state_in(str(key).removeprefix("next_"))


def steps_per_row(block: Block, key: str) -> tuple[int, bool]:
    """How many steps a row of a column stands for so far, and whether it has an entry for each."""
    timed = block._sequenced and key not in block._per_sequence and not _has_no_time_axis(key)
    if block._max_seq_len and (timed or key in block._per_sequence or key == "seq_lens"):
        return block._max_seq_len, timed
    return block._views[key].batch_repeat_value if key in block._views else 1, False


def observations(draft: Draft, key: str = "obs", lead: int = 0) -> None:
    for block in draft.blocks:
        if block._wants(key):
            agent, start, stop = block._agent, block._start + lead, block._stop + lead
            block.columns[key] = batch_of(agent.observations, start, stop, agent.device)


def columns_from_episodes(draft: Draft) -> None:
    """Actions, rewards, the two flags, and each agent's own extra outputs but for its states."""
    for block in draft.blocks:
        agent, start, stop, columns = block._agent, block._start, block._stop, block.columns
        device, end = agent.device, agent.end
        if end is not None and stop != agent.steps.stop:
            end = None
        if block._wants("actions"):
            columns["actions"] = batch_of(agent.actions, start, stop, device)
        if block._wants("rewards"):
            columns["rewards"] = rewards_of(agent, start, stop)
        if block._wants("terminateds"):
            columns["terminateds"] = _flags(block.steps, end is not None and end.terminated)
        if block._wants("truncateds"):
            columns["truncateds"] = _flags(block.steps, end is not None and end.truncated)
        for key, values in agent.outputs.items():
            if block._wants(key) and not (is_state_in(key) or is_state_out(key)):
                columns[key] = batch_of(values, start, stop, device)


@lru_cache(maxsize=64)
def _flags(steps: int, raised: bool) -> Any:
    flags = np.zeros(steps, bool)
    flags[-1] = raised
    return leaves.read_only(flags)


def views(draft: Draft) -> None:
    for block in (block for block in draft.blocks if block._views):
        written = dict(block.columns)  # So that no view reads another, which it cannot when acting.
        for key, view in block._views.items():
            if view.used_for_training and key not in written:
                _add_view(draft, block, key, view, written)


def _add_view(
    draft: Draft,
    block: Block,
    key: str,
    view: ViewRequirement,
    written: dict[str, Any] | None = None,
) -> None:
    every, length = view.batch_repeat_value, block._max_seq_len
    if length is not None and is_state_out(view.data_col or key) and _has_no_time_axis(key):
        every = length
    elif length is not None and every not in (1, length):
        raise ValueError(
            f"View {key!r} has a row every {every} steps, which fits no sequences of {length}. "
            "Make its batch_repeat_value 1 or max_seq_len."
        )
    if length is not None and every == length and (every > 1 or _has_no_time_axis(key)):
        block._per_sequence += (key,)
    series = Series(block._agent, key, view, None, written)
    block.columns[key] = apply_view(series, block._start, block._stop, every)
    if (missing := missing_history(series, block._start, block._stop, every)) is not None:
        draft.missing.append(missing)


def time_axis(draft: Draft) -> None:
    """Cuts each agent's rows into sequences, fills the last with zeros, and adds its states."""
    for block in draft.blocks:
        length, steps, columns = block._max_seq_len, block.steps, block.columns
        if length is None:
            continue
        _add_states(draft, block)
        count = -(-steps // length)
        columns.setdefault("loss_mask", np.ones(steps, bool))
        for key, column in columns.items():
            if key not in block._per_sequence and not _has_no_time_axis(key):
                block._expect_rows(key, steps)
                reads = block._views[key].data_col if key in block._views else None
                columns[key] = _sequences(column, steps, count, length, (reads or key) == "infos")
        columns.setdefault("seq_lens", np.minimum(steps - length * np.arange(count), length))
        block._sequenced = True


def _add_states(draft: Draft, block: Block) -> None:
    """The state before each sequence, and with `new_obs` the one after its first step."""
    for name in block._agent.outputs:
        if is_state_out(name):
            key = name.replace("state_out", "state_in", 1)
            if block._wants(key):
                _add_view(draft, block, key, ViewRequirement(name, shift=-1))
            if "new_obs" in block.columns and block._wants(f"next_{key}"):
                _add_view(draft, block, f"next_{key}", ViewRequirement(name))


def _sequences(column: Any, steps: int, count: int, length: int, infos: bool) -> Any:
    if steps < count * length:
        padding = zeros(column, count * length - steps, infos)
        column = zip_leaves(leaves.concatenate, [column, padding])
    return map_leaves(lambda leaf: leaf.reshape(count, length, *leaf.shape[1:]), column)


def agent_to_module_mapping(draft: Draft) -> None:
    draft._groups = {}
    for block in draft.blocks:
        draft._groups.setdefault(block.module_id, []).append(block)


def batching(draft: Draft) -> None:
    """Joins each module's blocks. The result is a copy, which the caller may change."""
    agent_to_module_mapping(draft)  # A custom stage may have dropped or moved blocks since.
    for module_id, blocks in draft._groups.items():
        first, keys = blocks[0], blocks[0].columns.keys()
        for block in blocks:
            if block.columns.keys() != keys:
                raise ValueError(_other_columns(first, block))
        batch = draft.modules.setdefault(module_id, {})
        for key in first.columns:
            if key not in batch:
                batch[key] = _join(key, blocks)
    draft._batched = True


def _join(key: str, blocks: list[Block]) -> Any:
    parts = [block.columns[key] for block in blocks]
    try:
        return zip_leaves(concatenate, parts)
    except (ValueError, RuntimeError) as error:
        failure = error
    if any(map(leaves.is_object, leaves_of(parts))) and not blocks[0]._sequenced:
        return restack(parts)
    shapes = [map_leaves(lambda leaf: list(leaf.shape[1:]), part) for part in parts]
    for block, shape in zip(blocks, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(
                f"{_sharing(blocks[0], block)}, but their {key!r} has the shapes {shapes[0]} and "
                f"{shape}. Give them modules of their own, or one space."
            ) from None
    raise failure


def _sharing(a: Block, b: Block) -> str:
    return (
        f"Agent {a.agent_id!r} (episode {a.episode.id_!r}) and agent {b.agent_id!r} (episode "
        f"{b.episode.id_!r}) share the module {a.module_id!r}"
    )


def _other_columns(a: Block, b: Block) -> str:
    only = [
        f"only {block.agent_id!r} has {keys}"
        for block, other in ((a, b), (b, a))
        if (keys := [key for key in block.columns if key not in other.columns])
    ]
    return (
        f"{_sharing(a, b)}, but differ in their columns: {' and '.join(only)}. Record the same "
        "extra model outputs for both, or give them modules of their own."
    )


def device(draft: Draft) -> None:
    """Moves the batch. Text, infos and other objects stay on the host."""
    target = draft._device
    if target is not None:

        def move(leaf: Any) -> Any:
            return leaves.move(leaf, target) if leaves.is_array(leaf) else leaf

        for batch in draft.modules.values():
            batch.update({key: map_leaves(move, column) for key, column in batch.items()})


STAGES: dict[str, Callable[[Draft], None]] = {
    "observations": observations,
    "columns": columns_from_episodes,
    "next_observations": partial(observations, key="new_obs", lead=1),
    "views": views,
    "time_axis": time_axis,
    "module_mapping": agent_to_module_mapping,
    "batching": batching,
    "device": device,
}
