"""What is known of how a trainer uses the steps that it has stored."""

from __future__ import annotations

from typing import NamedTuple

from epviz.engine.chunks import Chunk

HABITS = "epviz_trainer"
"""The key in `custom_data`. It holds a plain dict, which opens without this module."""


class Habits(NamedTuple):
    """The defaults claim nothing.

    Attributes:
        adds_bootstrap: It adds the discounted value of the last observation to the reward of a step
            that ran out of time, and then treats every end alike.
        never_bootstraps: It takes every end for a termination.
        normalises: A normaliser of rewards is among the wrappers of its env.
        lacks_last_flag: Whether the piece's last step ended the episode is not stored.
    """

    gamma: float | None = None
    lambda_: float | None = None
    adds_bootstrap: bool = False
    never_bootstraps: bool = False
    normalises: bool = False
    lacks_last_flag: bool = False


def habits_of(chunk: Chunk) -> Habits:
    stored = chunk.custom_data.get(HABITS)
    known = stored.items() if isinstance(stored, dict) else ()
    return Habits(**{name: value for name, value in known if name in Habits._fields})
