"""Addressing one part of a nested value, as `"obs/pos"` does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def descend(value: Any, path: list[str]) -> tuple[Any, list[str]]:
    """Follows a path as far as it goes: the part reached, and the rest. A key may hold slashes."""
    while path:
        names = names_in(value)
        taken = next((n for n in range(1, len(path) + 1) if "/".join(path[:n]) in names), 0)
        if not taken:
            break
        value, path = value[names["/".join(path[:taken])]], path[taken:]
    return value, path


def names_in(value: Any) -> dict[str, Any]:
    """The keys or positions of a container, by the text that addresses them."""
    if isinstance(value, Mapping):
        return {str(key): key for key in value}
    if isinstance(value, tuple | list):
        fields = {name: at for at, name in enumerate(getattr(value, "_fields", ()))}
        return {**{str(at): at for at in range(len(value))}, **fields}
    return {}
