"""The agent steps in a record of offline data: a single row, or a batch of columns."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epviz.engine.transitions import is_reward
from epviz.engine.values import leaves_of, same
from epviz.io import limits
from epviz.io.errors import located
from epviz.io.formats.offline.cells import Cells, is_compressed
from epviz.io.formats.pickles.unpickler import StandIn


class _Absence(enum.Enum):  # A member is still itself after pickling.
    ABSENT = enum.auto()


ABSENT: Any = _Absence.ABSENT
"""Stands for a column that the record does not have."""

_STEP_BYTES = 512
_LATEST = 1 << 62
_ALIASES = {"next_obs": "new_obs"}
# These hold one number a step, so they tell a batch from a row, and give its length.
_FLAT = ("eps_id", "t", "terminateds", "dones", "truncateds", "agent_index")
_OWN = frozenset((*_FLAT, "agent_id", "module_id", "obs", "new_obs", "actions", "rewards", "infos"))


@dataclass(slots=True, eq=False)
class StoredStep:
    """One transition of one agent."""

    episode_id: str | None
    agent: Any
    module: Any
    t: int | None  # The env step before the agent's next observation.
    obs: Any
    action: Any
    reward: Any
    new_obs: Any
    terminated: bool
    truncated: bool
    info: Any
    info_is_next: bool  # Files that say `dones` keep the info that came with `new_obs`.
    extras: dict[str, Any]
    misfits: dict[str, Any] | None = None  # Its batch's columns that have no value for each step.

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


@dataclass(slots=True, eq=False)
class StepRun:
    """What becomes one chunk. Where its steps have a `t`, it rises for each agent."""

    episode_id: str
    source: str  # The file in which it begins.
    multi_agent: bool
    timed: bool
    original: StepRun | None  # The episode's first run, if this one repeats agents of it.
    agents: dict[Any, list[StoredStep]] = field(default_factory=dict)
    place: int = 0  # Among the chunks of all files.
    repeats_seen: int = 0  # The stream's count of repeats when this run last grew.


def follows(last: StoredStep, step: StoredStep) -> bool:
    """Whether nothing says that steps are missing between these two."""
    return last.new_obs is ABSENT or same(last.new_obs, step.obs)


class StepReader:
    """Reads the records of one file."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._tuples: set[tuple[Any, ...]] = set()  # The columns that are known to be tuples.
        self._batches: list[tuple[str, Any, dict[str, Any]]] = []
        self._parts: list[StoredStep | int] = []  # A row's step, or an index into `_batches`.

    def add(self, place: str, record: Any) -> None:
        with located(place):
            if not isinstance(record, dict):
                raise ValueError(f"expected a step or a batch, got a {type(record).__name__}")
            kind = record.get("type")
            if kind == "MultiAgentBatch" or record.get("policy_batches") is not None:
                if not isinstance(policies := record["policy_batches"], dict):
                    raise ValueError("expected `policy_batches` to hold a batch for each policy")
                for policy, batch in policies.items():
                    if batch is not None:
                        self._add_batch(place, policy, self._decode(batch))
                return
            columns = self._decode(record)
            typed = isinstance(kind, str) and kind == "SampleBatch"
            if typed:
                del columns["type"]
                columns.pop("count", None)
            markers = (*_FLAT, "rewards") if typed else _FLAT
            if _is_sequence(next((columns[key] for key in markers if key in columns), None)):
                self._add_batch(place, None, columns)
            else:
                self._parts.append(self._step(columns, None))

    def steps(self) -> list[StoredStep]:
        """All steps, in order. Batches are split last, once the file has shown its tuples."""
        steps = []
        for part in self._parts:
            if isinstance(part, StoredStep):
                steps.append(part)
            else:
                place, policy, columns = self._batches[part]
                with located(place):
                    steps += self._split(policy, columns)
        return steps

    def _decode(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise ValueError(f"expected a batch of columns, got a {type(record).__name__}")
        columns: dict[Any, Any] = {}
        for key, cell in record.items():
            name = _ALIASES.get(key, key)
            name = key if name in record else name
            if isinstance(cell, (dict, list)) or is_compressed(cell):
                with located(f"column {key!r}"):
                    if name == "infos" and not is_compressed(cell):
                        limits.check_depth(cell)
                    else:
                        cell = self._cells.value(cell)
            if cell is not None or name not in _FLAT:
                columns[name] = cell
        return columns

    def _add_batch(self, place: str, policy: Any, columns: dict[str, Any]) -> None:
        if columns:
            size = _size(columns)
            for key, column in columns.items():
                self._note_tuples((policy, key), column, size)
            self._parts.append(len(self._batches))
            self._batches.append((place, policy, columns))

    def _note_tuples(self, path: tuple[Any, ...], column: Any, size: int) -> None:
        """JSON has no tuples: a tuple of columns shows by having another length than its batch."""
        if isinstance(column, dict):
            for key, part in column.items():
                self._note_tuples((*path, key), part, size)
        elif _is_sequence(column) and len(column) != size and _is_tuple_of_columns(column, size):
            self._tuples.add(path)
            for index, part in enumerate(column):
                self._note_tuples((*path, index), part, size)

    def _rows(self, path: tuple[Any, ...], column: Any, size: int) -> list[Any] | None:
        """A value for each step, or None if the column has another length."""
        if isinstance(column, dict):
            keys, parts = list(column), list(column.values())
        elif isinstance(column, tuple) or (path in self._tuples and _is_sequence(column)):
            keys, parts = list(range(len(column))), list(column)
        elif not _is_sequence(column) or len(column) != size:
            return None
        else:
            plain = isinstance(column, np.ndarray) and column.ndim == 1 and column.itemsize == 8
            return column.tolist() if plain else list(column)
        self._cells.spend(64 * size * (1 + len(keys)))
        split = []
        for key, part in zip(keys, parts, strict=True):
            if (rows := self._rows((*path, key), part, size)) is None:
                return None
            split.append(rows)
        if isinstance(column, dict):
            return [{k: rows[i] for k, rows in zip(keys, split, strict=True)} for i in range(size)]
        return [tuple(rows[i] for rows in split) for i in range(size)]

    def _split(self, policy: Any, columns: dict[str, Any]) -> list[StoredStep]:
        size = _size(columns)
        self._cells.spend(64 * size * len(columns))
        split, misfits = {}, {}
        for key, column in columns.items():
            if column is None:
                continue
            recurrent = key == "seq_lens" or key.startswith("state_in_")
            rows = None if key == "seq_lens" else self._rows((policy, key), column, size)
            if rows is None and recurrent:
                rows = _by_sequence(column, columns.get("seq_lens"), size)
            if rows is not None:
                split[key] = rows
            elif key in _OWN and (unread := _unread(column)):
                raise ValueError(f"column {key!r} is made by {unread!a}, which epviz does not run")
            elif key in _OWN:
                got = len(column) if _is_sequence(column) else "another number"
                raise ValueError(f"expected {size} values in column {key!r}, got {got}")
            else:
                misfits[key] = column
        rows_of_all = zip(*split.values(), strict=True)
        steps = [self._step(dict(zip(split, row, strict=True)), policy) for row in rows_of_all]
        if steps and misfits:
            steps[0].misfits = misfits
        return steps

    def _step(self, row: dict[str, Any], policy: Any) -> StoredStep:
        self._cells.spend(_STEP_BYTES)
        for key in ("obs", "actions"):
            if key not in row:
                found = ", ".join(map(repr, list(row)[:20])) or "none"
                raise ValueError(f"expected RLlib's column {key!r}, but the columns are {found}")
        reward = row.get("rewards", ABSENT)
        if reward is None:
            reward = math.nan  # pandas writes NaN as null.
        elif reward is not ABSENT and not is_reward(reward):
            raise ValueError(f"expected a number in column 'rewards', got {reward!r:.60}")
        episode_id, agent = _label(row, "eps_id"), _label(row, "agent_id")
        module = _label(row, "module_id")
        truncated, old = _flag(row, "truncateds"), "terminateds" not in row and "dones" in row
        return StoredStep(
            None if episode_id is None else str(episode_id),
            _label(row, "agent_index") if agent is None else agent,
            policy if module is None else module,
            _time(row.get("t")),
            row["obs"],
            row["actions"],
            reward,
            row.get("new_obs", ABSENT),
            (_flag(row, "dones") and not truncated) if old else _flag(row, "terminateds"),
            truncated,
            row.get("infos"),
            old,
            {key: value for key, value in row.items() if key not in _OWN},
        )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _unread(column: Any) -> str | None:
    """The name of what makes a part of a pickled column, if the reader did not rebuild that."""
    return next((leaf.name for leaf in leaves_of(column) if isinstance(leaf, StandIn)), None)


def _size(columns: dict[str, Any]) -> int:
    for key in (*_FLAT, "rewards", "actions", "obs"):
        if _is_sequence(columns.get(key)):
            return len(columns[key])
    raise ValueError("expected a batch with a list of values in each column")


def _is_tuple_of_columns(column: Any, size: int) -> bool:
    def fits(part: Any) -> bool:
        if isinstance(part, dict):
            return bool(part) and all(map(fits, part.values()))
        return _is_sequence(part) and (len(part) == size or _is_tuple_of_columns(part, size))

    return len(column) > 0 and all(map(fits, column))


def _by_sequence(column: Any, lengths: Any, size: int) -> list[Any] | None:
    """A recurrent model's values, each on the first step of its sequence."""
    if not (isinstance(lengths, np.ndarray) and lengths.ndim == 1 and _is_sequence(column)):
        return None
    if len(column) != len(lengths) or lengths.sum() != size or np.any(lengths < 1):
        return None
    rows: list[Any] = [None] * size
    for start, value in zip(np.cumsum(lengths) - lengths, column, strict=True):
        rows[int(start)] = value
    return rows


def _plain(value: Any) -> Any:
    """A number as Python's, and whole if it is, since tools turn integer columns into floats."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _label(row: dict[str, Any], key: str) -> Any:
    value = _plain(row.get(key))
    if value is not None and not isinstance(value, (str, int)):
        raise ValueError(f"expected a text or a whole number in column {key!r}, got {value!r:.60}")
    return value


def _flag(row: dict[str, Any], key: str) -> bool:
    value = _plain(row.get(key))
    if value is not None and not (isinstance(value, int) and value in (0, 1)):
        raise ValueError(f"expected true or false in column {key!r}, got {value!r:.60}")
    return bool(value)


def _time(stored: Any) -> int | None:
    value = _plain(stored)
    if value is not None and not (isinstance(value, int) and -1 <= value < _LATEST):
        raise ValueError(f"expected an env step in column 't', got {value!r:.60}")
    return value
