"""The modules that the first release's pickles of a `load` result name, and that have moved."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from types import ModuleType

from epviz.engine.chunks import Chunk
from epviz.io.disk import FileVersion
from epviz.io.errors import reporting
from epviz.io.formats.capture import building, step_logs
from epviz.io.formats.contract import Input
from epviz.io.formats.epv.container import Record
from epviz.io.formats.offline import episodes, steps
from epviz.io.formats.pickles.pickled_episodes import chunks_of


class _KeptPickles:
    _kept: Mapping[FileVersion, list[Chunk]]

    def _read(self, file: FileVersion, name: str, index: int) -> Chunk:
        with reporting(name):
            if file not in self._kept:
                file.require_unchanged()
                self._kept = {file: chunks_of(Input(file.path, name))}
            return copy.copy(self._kept[file][index])


class _Run(steps.StepRun):
    """It has no slots, so that it takes the fields that a run has lost."""


def _read_unpacked(scratch: object, read: Callable[[], Chunk]) -> Chunk:
    return read()


_MOVED: dict[str, dict[str, object]] = {
    "container": {"Record": Record},
    "captures": {
        "_Piece": step_logs.LogPiece,
        "_chunk": building.handed_on_chunk,
        "_true": step_logs.read_true,
    },
    "loading": {"_read_unpacked": _read_unpacked},
    "offline.reader": {"_read": episodes.episode_of},
    "offline.runs": {"Run": _Run},
    "offline.steps": {"Step": steps.StoredStep, "_Mark": steps._Absence},
    "pickles.files": {"PickleFiles": _KeptPickles},
}
for _name, _members in _MOVED.items():
    _module = sys.modules[f"epviz.io.{_name}"] = ModuleType(f"epviz.io.{_name}")
    vars(_module).update(_members)
