"""The formats that epviz reads. A new one is a `contract.Format`, and a line in `FORMATS`."""

from __future__ import annotations

from epviz.io.formats.contract import Format
from epviz.io.formats.datasets.array_files import Hdf5Format, NpzFormat
from epviz.io.formats.datasets.minari_folders import MinariFormat
from epviz.io.formats.epv.epv_files import EpvFormat
from epviz.io.formats.offline.offline_files import OfflineFormat
from epviz.io.formats.pickles.pickled_episodes import PickleFormat

FORMATS: list[Format] = [
    EpvFormat(),
    PickleFormat(),
    OfflineFormat(),
    NpzFormat(),
    Hdf5Format(),
    MinariFormat(),
]
"""The first that knows a file or folder gets it."""
