"""Notices an env that returns one array again and again, changed in place."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from epviz.engine.errors import Violation, violation
from epviz.engine.values import Keys, parts_of, path_text, same
from epviz.envs.driver import ByAgent

_NO_LEAF = None, None


class BufferWatch:
    """Watches one episode, and reports each agent's leaf once.

    Args:
        has_objects: Whether the copies hold foreign objects, and not their reprs.
    """

    def __init__(self, has_objects: bool = True) -> None:
        self._has_objects = has_objects
        self._last: dict[Keys, tuple[Any, Any]] = {}
        self._reused: set[Keys] = set()

    def see(self, field: str, returned: ByAgent, copies: ByAgent, env_t: int) -> list[Violation]:
        """Takes the env's own "observations" or "infos", and copies of them that never change."""
        found = []
        leaves: list[tuple[Keys, Any, Any]]
        for agent, kept in copies.items():
            value = returned.get(agent)
            if type(value) is type(kept) is np.ndarray:
                leaves = [((agent, field), value, kept)]
            else:
                leaves = list(_arrays((agent, field), value, kept))
            if field == "infos" and type(value) is dict:  # RLlib keeps this very dict.
                leaves.insert(0, ((agent, field), value, kept))
            for path, leaf, copy in leaves:
                if self._is_reused(path, leaf, copy):
                    found.append(_violation(path, leaf, env_t))
        return found

    def passes(self, path: Keys, leaf: Any, kept: Any) -> bool:
        """Takes the usual case at little cost: a new array after another. Else call `see`."""
        before = self._last.get(path, _NO_LEAF)[0]
        are_arrays = type(leaf) is type(before) is np.ndarray
        if are_arrays and leaf is not before and leaf.base is before.base is None:
            self._last[path] = leaf, kept
            return True
        return False

    def _is_reused(self, path: Keys, leaf: Any, kept: Any) -> bool:
        before, was = self._last.get(path, _NO_LEAF)
        self._last[path] = leaf, kept
        if type(before) is not type(leaf) or path in self._reused:
            return False
        if type(leaf) is dict or (leaf.dtype.hasobject and not self._has_objects):
            changed = leaf is before and not same(kept, was)
        else:
            apart = leaf.flags.owndata and before.flags.owndata  # Far quicker, and most common.
            shared = leaf is before or (not apart and np.may_share_memory(leaf, before))
            changed = shared and not same(before.astype(was.dtype).ravel(), was.ravel())
        if changed:
            self._reused.add(path)
        return changed


def _violation(path: Keys, leaf: Any, env_t: int) -> Violation:
    agent, name = path[0], path_text(*path[1:])
    text = (
        f"the env returned the same {'dict' if type(leaf) is dict else 'array'} for {name} again, "
        "changed in place. Whatever keeps the earlier one without a copy now holds the new values."
    )
    return violation("reused-buffer", agent, env_t, text, {"leaf": name})


def _arrays(path: Keys, value: Any, kept: Any) -> Iterator[tuple[Keys, Any, Any]]:
    """The arrays in a nested value, with their paths and their copies in `kept`."""
    if isinstance(value, np.ndarray):
        if isinstance(kept, np.ndarray | np.generic):
            yield path, value, kept
    elif (copies := parts_of(kept)) is not None:
        parts = dict(parts_of(value) or ())
        for key, copy in copies:
            yield from _arrays((*path, key), parts.get(key), copy)
