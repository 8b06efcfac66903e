"""RLlib's offline data: the recorder's Parquet and the old stack's JSON. It needs no Ray."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from gymnasium import spaces

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.chunks import Chunk
from epviz.engine.columns import Rows
from epviz.io.catalog import Entry
from epviz.io.errors import LoadError
from epviz.io.formats.offline.cells import Cells, at, cause_of
from epviz.io.formats.offline.episodes import episode_of, observation_times, span
from epviz.io.formats.offline.json_lines import json_records
from epviz.io.formats.offline.parquet import parquet_rows
from epviz.io.formats.offline.runs import Runs, StepRun
from epviz.io.formats.offline.steps import StepReader, StoredStep

_Records = Callable[[IO[bytes], Cells], Iterator[tuple[str, Any]]]


class OfflineReader:
    """Reads the files of one load, in order. The steps of an episode may span any number of them.

    `add_parquet` and `add_json` return the chunks that are complete so far, and `finish` the rest.
    Chunks that are made of steps come in the order of their first steps. A file that raises
    `LoadError` has added nothing.
    """

    def __init__(self) -> None:
        self._runs = Runs()

    def add_parquet(self, file: IO[bytes], name: str) -> list[Entry]:
        return self._add(parquet_rows, file, name)

    def add_json(self, file: IO[bytes], name: str) -> list[Entry]:
        return self._add(json_records, file, name)

    def finish(self) -> list[Entry]:
        return [entry_of(run) for run in self._runs.finish()]

    def _add(self, records: _Records, file: IO[bytes], name: str) -> list[Entry]:
        whole, steps = contents(records, file, name)
        return [*map(Entry.of, whole), *map(entry_of, self._runs.add(steps, name))]


def contents(records: _Records, file: IO[bytes], name: str) -> tuple[list[Chunk], list[StoredStep]]:
    """The chunks that one file holds whole, and its loose steps."""
    cells = Cells()
    reader, whole = StepReader(cells), []
    with _reading(name):
        for place, record in records(file, cells):
            if (packed := _packed_episode(record)) is None:
                reader.add(place, record)
            else:
                with at(place):
                    whole.append(_from_state(cells.unpack(packed)))
        return whole, reader.steps()


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (LoadError, ModuleNotFoundError):
        raise
    except Exception as error:  # The file may be a stream that is unpacked as it is read.
        raise LoadError(name, cause_of(error)) from error


def entry_of(run: StepRun) -> Entry:
    return Entry(run.episode_id, *span(observation_times(run)), None, partial(_read, run))


def _read(run: StepRun) -> Chunk:
    with _reading(run.source), at(f"episode {run.episode_id}"):
        return episode_of(run)


def _packed_episode(record: Any) -> bytes | None:
    """The cell of a row that the recorder wrote in episode mode."""
    if isinstance(record, dict) and "obs" not in record:
        cell = record.get("item")
        return cell if isinstance(cell, bytes) else None
    return None


def _from_state(state: Any) -> Chunk:
    if not isinstance(state, dict) or "id_" not in state:
        raise ValueError("expected the state of an RLlib episode in column 'item'")
    if "agent_episodes" in state:
        return MultiAgentEpisode.from_state(state)
    episode = SingleAgentEpisode.from_state(state)
    track = episode._track
    for name in ("observation", "action"):
        space, column = getattr(track, f"{name}_space"), getattr(track, f"{name}s")
        if isinstance(space, (spaces.Tuple, spaces.Dict)) and not column.packed:
            setattr(track, f"{name}s", Rows(_with_tuples(value, space) for value in column))
    episode.validate()
    return episode


def _with_tuples(value: Any, space: Any) -> Any:
    """msgpack stores tuples as lists, and the space says which they were."""
    if isinstance(space, spaces.Tuple) and isinstance(value, list) and len(value) == len(space):
        return tuple(map(_with_tuples, value, space.spaces))
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {key: _with_tuples(child, space.spaces.get(key)) for key, child in value.items()}
    return value
