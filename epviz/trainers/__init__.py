"""Other libraries' objects as sources. A new one is an `Adapter`, and a line in `ADAPTERS`."""

from __future__ import annotations

from epviz.trainers.adapter import Adapter
from epviz.trainers.minari_datasets import MINARI
from epviz.trainers.sb3_buffers import SB3
from epviz.trainers.torchrl_batches import TORCHRL

ADAPTERS: list[Adapter] = [SB3, MINARI, TORCHRL]
