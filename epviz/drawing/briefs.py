"""Any recorded value as an array on the host, or as one short line of plain text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from epviz.engine.chunks import Chunks
from epviz.engine.leaves import to_host
from epviz.engine.values import is_vector, named_parts
from epviz.wording import shorten


def number(value: float, signed: bool = False) -> str:
    """Four significant digits, or all of the whole part."""
    sign = "+" if signed and value > 0 else ""
    return sign + (f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value + 0.0:.4g}")


def steps_of(chunks: Chunks) -> str:
    """The env steps that a verdict on these chunks covers."""
    return f"env steps {chunks[0].env_t_started:,} to {chunks[-1].env_t:,}"


def host_array(value: Any) -> np.ndarray | None:
    """A number, array or tensor as a numpy array; None for anything else."""
    value = to_host(value)
    if isinstance(value, np.ndarray | np.number | np.bool_ | int | float) or is_vector(value):
        return np.asarray(value)
    return None


def scalar(value: Any) -> float | None:
    """The number in a value that holds just one."""
    array = host_array(value)
    if array is None or array.size != 1 or array.dtype.kind not in "biuf":
        return None
    return float(array.item())


def brief(value: Any, limit: int = 24) -> str:
    """One short line for an action, a reward or any other value."""
    return shorten(_brief(value), limit)


def _brief(value: Any) -> str:
    if isinstance(value, int | np.integer):
        return str(value)
    if isinstance(value, float | np.floating):
        return number(float(value))
    if (items := named_parts(value)) is not None:
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{key}: {_brief(part)}" for key, part in items) + "}"
        return "(" + ", ".join(_brief(part) for _, part in items) + ")"
    array = host_array(value)
    if array is None:
        return repr(str(value) if isinstance(value, str) else value)
    if array.ndim == 0:
        return _brief(array.item())
    if array.ndim == 1 and array.size <= 4:
        return "[" + ", ".join(map(_brief, array.tolist())) + "]"
    return f"array{array.shape}"
