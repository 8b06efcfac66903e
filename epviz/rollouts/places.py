"""Where in a rollout an episode lay, and what the rollout did not show of it."""

from __future__ import annotations

from typing import NamedTuple

from epviz.engine.chunks import Chunk

PLACE = "epviz_rollout"
"""The key in `custom_data`. It holds a plain dict, which opens without this module."""

DATASET = "epviz_dataset"
"""The key for an episode that a dataset holds whole, and that so lies in no rollout. Its dict has
the "format", and under "left_out" a sentence about any members that could not be kept."""


class RolloutPlace(NamedTuple):
    """Facts about a whole episode, which its copies, slices and files keep."""

    rollout: str
    env: int
    first_row: int  # The row of env step 0.
    autoreset: str  # As it was declared.
    start_seen: bool  # Otherwise it may have begun before env step 0.
    final_seen: bool  # No agent's last observation is a stand-in.
    ending_known: bool  # Otherwise the source says "done", and not whether it was truncated.


def place_of(chunk: Chunk) -> RolloutPlace | None:
    """None for a chunk that came from no rollout."""
    stored = chunk.custom_data.get(PLACE)
    if not isinstance(stored, dict) or not stored.keys() >= set(RolloutPlace._fields):
        return None
    return RolloutPlace._make(stored[name] for name in RolloutPlace._fields)


def left_out_of(chunk: Chunk) -> str:
    """What a dataset held of an episode that could not be kept, as a sentence, if anything."""
    stored = chunk.custom_data.get(DATASET)
    return str(stored.get("left_out", "")) if isinstance(stored, dict) else ""
