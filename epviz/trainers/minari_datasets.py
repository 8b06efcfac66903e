"""The episodes that a Minari dataset gives. The dataset itself is read from its folder."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from epviz.engine import leaves
from epviz.extras import is_a
from epviz.io.catalog import Entry, FileNote, announce
from epviz.io.disk import fingerprint
from epviz.io.formats.datasets import members
from epviz.io.formats.datasets.minari_episodes import COLUMNS, episode_from
from epviz.trainers.adapter import Adapter


def _knows(source: Any) -> bool:
    return is_a(source, "minari", "EpisodeData")


def _entries(source: Any) -> Iterator[Entry]:
    stored = {name: getattr(source, name) for name in COLUMNS} | {"infos": source.infos or {}}
    columns = members.mapped(_array, stored)
    # It does not know its dataset, and every dataset numbers its episodes from 0.
    mark = fingerprint(pickle.dumps([columns["actions"], columns["rewards"], _first(columns)]))
    id_, left_out = f"minari@{mark >> 8:08x}/episode_{source.id}", dict[str, str]()
    yield Entry.of(episode_from(id_, columns, (None, None), left_out), summed=True)
    if left_out:
        announce([FileNote(id_, members.left_out_text(left_out))], stacklevel=1)


def _array(column: Any) -> Any:
    return leaves.objects(column) if isinstance(column, list) else np.asarray(column)


def _first(columns: dict[str, Any]) -> Any:
    return members.mapped(lambda column: column[:1], columns["observations"])


MINARI = Adapter("a Minari dataset", _knows, _entries)
