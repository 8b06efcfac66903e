"""`train_batch`: from episodes to one batch for each module, through named stages."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from epviz.engine import leaves
from epviz.engine.chunks import as_arrays
from epviz.engine.rllib_layout.conversion import as_ours, each_episode
from epviz.engine.view import ChunkView
from epviz.views.draft import Block, Draft, TrainBatch
from epviz.views.inputs import module_of
from epviz.views.stages import STAGES
from epviz.views.view_sets import ViewSet, views_for

Stage = Callable[[Draft], None]
_ESSENTIAL = ("module_mapping", "batching")


def train_batch(
    episodes: Any,
    views: Any = None,
    *,
    max_seq_len: int | Mapping[Any, int | None] | None = None,
    device: Any = None,
    before: Mapping[str, Any] | None = None,
    after: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
) -> TrainBatch:
    """`{module: {column: array}}`, with rows by episode, then agent, then time.

    The stages are `observations`, `columns`, `next_observations`, `views`, `time_axis`,
    `module_mapping`, `batching` and `device`. The episodes are not changed.

    Args:
        episodes: An episode or a list of them, ours or RLlib's, or a replay buffer.
        views: A dict of `ViewRequirement`s, a policy, or a dict of either by module id. A view
            replaces the built-in column of the same name.
        max_seq_len: Adds a time axis of this length, with `seq_lens`, `loss_mask` and `state_in`.
            A dict gives it by module id. By default a recurrent policy in `views` gives its own.
        device: Gives torch tensors there. By default the batch stays where the episodes are.
        before: Your own stages, as `{name of a stage: function or list of functions}`. Each gets
            the `Draft` and changes it in place. No built-in stage overwrites what it writes.
        after: Likewise.
        skip: Built-in stages to leave out.
    """
    draft = new_draft(episodes, views, max_seq_len, device)
    for _ in run_stages(draft, before, after, skip):
        pass
    return TrainBatch._of(draft)


def new_draft(episodes: Any, views: Any, max_seq_len: Any, device: Any) -> Draft:
    chunks = list(map(as_ours, each_episode(episodes)))
    devices = {chunk.device for chunk in chunks} - {None}
    if len(devices) > 1:
        raise ValueError(
            f"Expected episodes on one device, got {' and '.join(sorted(map(str, devices)))}. "
            "Move them with `episode.to(device)`."
        )
    settings: dict[Any, tuple[ViewSet, int | None]] = {}
    blocks = []
    for index, chunk in enumerate(chunks):
        for agent in ChunkView(as_arrays(chunk)).agents.values():
            if steps := agent.steps:
                module_id = module_of(agent)
                if module_id not in settings:
                    settings[module_id] = _settings(module_id, views, max_seq_len)
                place = index, agent, steps.start, steps.stop
                block = Block(chunk, agent.id, module_id, len(steps), *place, *settings[module_id])
                blocks.append(block)
    named = list(max_seq_len) if isinstance(max_seq_len, Mapping) else []
    if named and settings and settings.keys().isdisjoint(named):
        # No error, since a batch may just happen to lack the recurrent modules.
        text = f"max_seq_len names {named}, but the modules are {list(settings)}."
        warnings.warn(text, stacklevel=3)
    target = next(iter(devices), None) if device is None else leaves.resolve_device(device)
    return Draft(blocks, target)


def _settings(module_id: Any, views: Any, max_seq_len: Any) -> tuple[ViewSet, int | None]:
    chosen = views_for(views, module_id)
    chosen = ViewSet() if chosen is None else chosen
    length = chosen.max_seq_len if max_seq_len is None else max_seq_len
    if isinstance(length, Mapping):
        length = length.get(module_id, chosen.max_seq_len)
    if length is not None and (
        type(length) is bool or not hasattr(length, "__index__") or length < 1
    ):
        raise ValueError(f"Expected a max_seq_len of 1 or more, got {length!r}.")
    return chosen, length


def run_stages(
    draft: Draft,
    before: Mapping[str, Any] | None = None,
    after: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
) -> Iterator[str]:
    """Runs the pipeline, and yields the name of each stage once it has run."""
    before, after, skip = before or {}, after or {}, [skip] if isinstance(skip, str) else skip
    for name in (*before, *after, *skip):
        if name not in STAGES:
            raise ValueError(f"There is no stage {name!r}, only {list(STAGES)}.")
    if essential := [name for name in skip if name in _ESSENTIAL]:
        raise ValueError(f"There is no batch without the stages {essential}.")
    for name, stage in STAGES.items():
        yield from _run_custom(draft, before.get(name, ()))
        if name not in skip:
            stage(draft)
            yield name
        yield from _run_custom(draft, after.get(name, ()))


def _run_custom(draft: Draft, stages: Any) -> Iterator[str]:
    for stage in [stages] if callable(stages) else stages:
        name = getattr(stage, "__name__", type(stage).__name__)
        earlier = {id(block): dict(block.columns) for block in draft.blocks}
        stage(draft)
        for block in draft.blocks:
            for key, column in list(block.columns.items()):
                if column is not earlier.get(id(block), {}).get(key):
                    if draft._batched:
                        raise ValueError(
                            f"The stage {name!r} wrote {key!r} to a block, but the blocks are "
                            "joined. Write to `draft.modules`, or run it before `batching`."
                        )
                    block._adopt(key)
        yield name
