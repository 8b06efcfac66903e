"""Short plain-text forms of ids, rewards and actions. Whoever shows them escapes them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from html import escape
from typing import Any

import numpy as np

from epviz.engine.leaves import to_host


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters. The middle goes, because ids tend to differ at their ends."""
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 3
    return f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"


def printable(text: str) -> str:
    """Text that a terminal shows as it is: control characters other than newlines are spelt out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def for_plotly(text: str) -> str:
    """Text that plotly shows as it is: no tags, no LaTeX, no templates."""
    return escape(text, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def text_width(text: str, size: float) -> float:
    """A generous guess at the width in pixels. The kernel does not know the page's font."""
    narrow = sum(character in " .,:;'()[]|!ilftjr-" for character in text)
    wide = sum(ord(character) > 0x2E7F for character in text)
    return size * (0.63 * len(text) - 0.27 * narrow + 0.4 * wide)


def agent_names(agents: Iterable[Hashable]) -> dict[Hashable, str]:
    """A name for each id. Ids that would read alike, such as 7 and "7", get their reprs."""
    names = {agent: str(agent) for agent in agents}
    uses = Counter(names.values())
    return {a: name if uses[name] == 1 and name.strip() else repr(a) for a, name in names.items()}


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted as people count: "team_2" comes before "team_10"."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


def number(value: float, signed: bool = False) -> str:
    """Four significant digits, or all of the whole part."""
    sign = "+" if signed and value > 0 else ""
    return sign + (f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value + 0.0:.4g}")


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and parts of a container, or None for a leaf. A list of numbers is one leaf."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, list) and not _is_vector(value):
        return enumerate(value)
    return None


def _is_vector(value: list[Any]) -> bool:
    kinds = set(map(type, value))
    return len(kinds) == 1 and issubclass(kinds.pop(), int | float | np.number)


def host_array(value: Any) -> np.ndarray | None:
    """A number, array or tensor as a numpy array; None for anything else."""
    value = to_host(value)
    if isinstance(value, np.ndarray | np.number | np.bool_ | int | float) or (
        isinstance(value, list) and _is_vector(value)
    ):
        return np.asarray(value)
    return None


def brief(value: Any, limit: int = 24) -> str:
    """One short line for an action, a reward or any other value."""
    return shorten(_brief(value), limit)


def _brief(value: Any) -> str:
    if isinstance(value, int | np.integer):
        return str(value)
    if isinstance(value, float | np.floating):
        return number(float(value))
    if (items := children(value)) is not None:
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
