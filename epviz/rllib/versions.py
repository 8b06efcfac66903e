"""The oldest Ray with which each function works."""

from __future__ import annotations

import re

from epviz.extras import require

OLDEST = {
    "capture": (2, 54),  # Older env runners keep their running episodes to themselves.
    "policy": (2, 54),  # It is tested with nothing older.
    "to_rllib": (2, 46),  # Older episodes have no `custom_data`.
    "what_if": (2, 44),  # With 2.40 it reports a loss that is none.
}


def require_ray_for(function: str) -> None:
    """Refuses a Ray with which a function would fail later, or give a wrong answer.

    Raises:
        ImportError: Ray is too old, or is not installed.
    """
    installed = require("ray", "rllib").__version__
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < OLDEST[function]:
        oldest = ".".join(map(str, OLDEST[function]))
        raise ImportError(
            f"epviz's {function} needs Ray {oldest} or later, but {installed} is installed. "
            f'Run `pip install "ray[rllib]>={oldest}"`.',
            name="ray",
        )
