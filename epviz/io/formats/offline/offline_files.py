"""RLlib's offline data: the recorder's Parquet and the old stack's JSON. It needs no Ray."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from epviz.engine import SingleAgentEpisode
from epviz.engine.assembly import restore_tuples
from epviz.engine.chunks import Chunk
from epviz.engine.rllib_layout.conversion import from_rllib_state
from epviz.io import limits
from epviz.io.catalog import Entry
from epviz.io.errors import located
from epviz.io.formats.contract import Format, Fragment, Input
from epviz.io.formats.offline.cells import Cells
from epviz.io.formats.offline.json_lines import SIGN, json_records
from epviz.io.formats.offline.parquet import MAGIC, parquet_rows
from epviz.io.formats.offline.runs import LooseSteps
from epviz.io.formats.offline.steps import StepReader


class OfflineFormat(Format):
    """A record is a whole chunk, or loose steps, whose episode may span any number of files."""

    name = "Parquet, JSON"
    parsed_whole = True

    def knows_file(self, head: bytes) -> bool:
        return head.startswith(MAGIC) or bool(SIGN.match(head))

    def entries(self, given: Input) -> Iterator[Entry | Fragment]:
        cells = Cells(limits.MAX_UNPACKED_BYTES)
        reader = StepReader(cells)
        with given.path.open("rb", 1 << 16) as file, located(None):
            records = parquet_rows if file.read(4) == MAGIC else json_records
            file.seek(0)
            for place, record in records(file, cells, given.tell):
                if (packed := _packed_episode(record)) is None:
                    reader.add(place, record)
                else:
                    with located(place):
                        entry = Entry.of(_from_state(cells.unpack(packed)))
                    yield entry
            steps = reader.steps()
        if steps:
            yield LooseSteps(steps, given.name)


def _packed_episode(record: Any) -> bytes | None:
    """The cell of a row that the recorder wrote in episode mode."""
    if isinstance(record, dict) and "obs" not in record:
        cell = record.get("item")
        return cell if isinstance(cell, bytes) else None
    return None


def _from_state(state: Any) -> Chunk:
    if not isinstance(state, dict) or "id_" not in state:
        raise ValueError("expected the state of an RLlib episode in column 'item'")
    episode = from_rllib_state(state)
    if isinstance(episode, SingleAgentEpisode):
        restore_tuples(episode)
        episode.validate()
    return episode
