"""Following each step through a learner pipeline, to the row of the train batch that it becomes.

A column of numbers is added just before RLlib pads, maps and batches, and taken out at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.multi_agent import DEFAULT_MODULE_ID

TRACER = "epviz_rows"
LEFT_OUT = "epviz_left_out"
"""The key in `custom_data` by which a runner tells a Learner that `every` skips an episode."""
_SHAPERS = "AddTimeDimToBatchAndZeroPad", "AgentToModuleMapping", "BatchIndividualItems"


class Run(NamedTuple):
    """An agent's steps in one chunk. They have the numbers from `first` on, and one is spare."""

    agent_id: AgentID
    module_id: Any
    first: int
    size: int


class Part(NamedTuple):
    episode_id: str
    start: int
    stop: int
    runs: list[Run]


@dataclass
class Trace:
    """Where the steps of some chunks are in a train batch.

    Attributes:
        size: All numbers are below it. 0 stands for padding, and for steps that are not followed.
        numbers: For each module, that of each row, in the batch's shape.
        values: For each module, what its value function last gave within the pipeline.
    """

    parts: list[Part] = field(default_factory=list)
    size: int = 1
    numbers: dict[Any, NDArray[np.int64]] = field(default_factory=dict)
    values: dict[Any, Any] = field(default_factory=dict)


def agents_of(chunk: Any) -> Iterable[Any]:
    return chunk.agent_episodes.values() if hasattr(chunk, "agent_episodes") else (chunk,)


def module_of(episode: Any) -> Any:
    return DEFAULT_MODULE_ID if episode.module_id is None else episode.module_id


class RowTracer:
    """For one call of a pipeline. Make it first, since the pieces rename and extend the chunks."""

    def __init__(self, episodes: list[Any]) -> None:
        self.trace = trace = Trace()
        self._runs: dict[int, tuple[Any, Run]] = {}  # The episode is kept, so that its id is.
        self._left_out: dict[int, Any] = {}
        for chunk in episodes:
            if LEFT_OUT in chunk.custom_data or not len(chunk):
                self._left_out |= {id(own): own for own in agents_of(chunk)}
                continue
            start = int(getattr(chunk, "env_t_started", None) or getattr(chunk, "t_started", 0))
            trace.parts.append(part := Part(str(chunk.id_), start, start + len(chunk), []))
            for own in filter(len, agents_of(chunk)):
                part.runs.append(run := Run(own.agent_id, module_of(own), trace.size, len(own)))
                self._runs[id(own)] = own, run
                trace.size += run.size + 1

    def pieces(self, pieces: list[Any], safely: Callable[..., Any]) -> list[Any]:
        """Those of a pipeline, of which the first to shape the batch gets the column too."""
        for at, piece in enumerate(pieces):
            if any(kind.__name__ in _SHAPERS for kind in type(piece).__mro__):
                before = _Before(piece, lambda call: safely(self._add, call))
                return [*pieces[:at], before, *pieces[at + 1 :]]
        raise LookupError("the learner pipeline has none of RLlib's pieces that make a batch")

    def _add(self, call: dict[str, Any]) -> None:
        from ray.rllib.utils.spaces.space_utils import BatchedNdArray

        batch, numbers = call["batch"], np.arange(self.trace.size)
        column: dict[Any, list[Any]] = {key: [] for key in batch["rewards"]}  # In their order.
        for key, own in _keyed(call["episodes"]):
            if key in column and (count := len(own)):
                run = self._runs.get(id(own), (None, None))[1]
                if run is not None and count - run.size in (0, 1):
                    items = numbers[run.first : run.first + count]
                elif id(own) in self._left_out:
                    items = np.zeros(count, np.int64)
                else:
                    raise LookupError("a learner piece has replaced or resized the episodes")
                column[key].append(items.view(BatchedNdArray))
        if not all(column.values()):
            raise LookupError("the batch has rows that are of none of the episodes")
        batch[TRACER] = column

    def take_from(self, batch: dict[Any, Any]) -> None:
        batch.pop(TRACER, None)
        found = {module: own.pop(TRACER) for module, own in batch.items() if _has_tracer(own)}
        self.trace.numbers = {module: to_host(own).astype(int) for module, own in found.items()}


def _has_tracer(columns: Any) -> bool:
    return isinstance(columns, dict) and TRACER in columns


def _keyed(episodes: list[Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each agent's episode, after the key that its items have in a column."""
    for chunk in episodes:
        for own in agents_of(chunk):
            if own.agent_id is None:
                yield (own.id_,), own
            else:
                yield (own.multi_agent_episode_id, own.agent_id, own.module_id), own


class _Before:
    """Stands in for a piece, under its name, by which the pipeline logs its time."""

    def __init__(self, piece: Any, first: Callable[[dict[str, Any]], None]) -> None:
        self._piece, self._first = piece, first

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._piece)

    def __call__(self, **call: Any) -> Any:
        self._first(call)
        return self._piece(**call)


class Carried(np.ndarray[Any, Any]):
    """A column of zeros that takes a trace from an aggregator actor to a Learner."""

    cargo: Trace | None = None

    @staticmethod
    def of(shape: tuple[int, ...], trace: Trace | None) -> Carried:
        column = np.zeros(shape, np.int8).view(Carried)
        column.cargo = trace
        return column

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Carried.of, (self.shape, self.cargo)
