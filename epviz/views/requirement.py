"""`ViewRequirement`: which column a model reads, and at which offsets from the current step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.engine.leaves import to_host
from epviz.engine.rllib_layout.space_dicts import space_from_dict, space_to_dict
from epviz.engine.values import map_leaves

ARGUMENTS = (
    "data_col",
    "space",
    "shift",
    "index",
    "batch_repeat_value",
    "used_for_compute_actions",
    "used_for_training",
)
MAX_OFFSETS = 1 << 20
_RANGE = re.compile(r"\s*([-+]?[0-9]+)\s*:\s*([-+]?[0-9]+)\s*(?::\s*([-+]?[0-9]+)\s*)?")
_ANY_SCALAR = spaces.Box(-np.inf, np.inf, (), np.float32)


class ViewRequirement:
    """One entry of a model's input dict. At agent step t, offset s means `column[t + s]`.

    Args:
        data_col: The column to read; by default the view's own key. `"obs/pos"` reads one leaf.
        space: Shapes the zeros of a column with no values yet. An array here, nested or not, is
            the initial state that pads a `state_out` column.
        shift: An offset, a list of them, or `"a:b"` or `"a:b:step"` with both ends included.
            Several offsets add an axis after the batch axis.
        index: Kept for RLlib's sake, and not used.
        batch_repeat_value: In training, gives a row only at every so many steps.
        used_for_compute_actions: Whether the view is in the dict when acting.
        used_for_training: Whether the view is in the train batch.
        fill: A number or array that pads the column in place of the usual padding.

    >>> ViewRequirement("obs", shift="-4:0:2").shift_arr
    array([-4, -2,  0])
    """

    _overrides = ""  # Whose view of the same key this one took the place of, and what that read.

    def __init__(
        self,
        data_col: str | None = None,
        space: Any = None,
        shift: Any = 0,
        index: int | None = None,
        batch_repeat_value: int = 1,
        used_for_compute_actions: bool = True,
        used_for_training: bool = True,
        *,
        fill: Any = None,
    ) -> None:
        if data_col is not None and not isinstance(data_col, str):
            raise TypeError(f"Expected the name of a column as data_col, got {data_col!r}.")
        if not _is_int(batch_repeat_value) or batch_repeat_value < 1:
            raise ValueError(
                f"Expected a batch_repeat_value of 1 or more, got {batch_repeat_value!r}."
            )
        self.data_col = data_col
        self.space = _ANY_SCALAR if space is None else space
        self.shift = shift
        self.index = index
        self.batch_repeat_value = int(batch_repeat_value)
        self.used_for_compute_actions = used_for_compute_actions
        self.used_for_training = used_for_training
        self.fill = None if fill is None else _as_fill(fill)
        self._asked_by = "policy"

    @property
    def shift(self) -> Any:
        """The offsets as they were written."""
        return self._shift

    @shift.setter
    def shift(self, shift: Any) -> None:
        offsets = parse_shift(shift)
        self._offsets, self._shift = offsets, shift
        self._consecutive = offsets == tuple(range(offsets[0], offsets[0] + len(offsets)))

    @property
    def shift_arr(self) -> NDArray[np.int64]:
        """The offsets, in order."""
        return np.array(self._offsets, np.int64)

    def _replace(self, key: str, old: ViewRequirement) -> None:
        """Notes that this view takes the place of `old`, if someone else asked for that."""
        self._overrides = old._overrides
        if old._asked_by not in (self._asked_by, "default"):
            self._overrides = f"the {old._asked_by}'s {old.data_col or key} at {old.shift}"

    def _has_own_space(self) -> bool:
        return not (isinstance(self.space, spaces.Box) and self.space == _ANY_SCALAR)

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready data. RLlib reads it too, unless it has a fill or an initial state."""
        data = {name: getattr(self, name) for name in ARGUMENTS}
        data["space"] = _space_data(self.space)
        if not isinstance(self.shift, str):
            data["shift"] = np.asarray(self.shift).tolist()
        if self.fill is not None:
            data["fill"] = np.asarray(to_host(self.fill)).tolist()
        return data

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> ViewRequirement:
        """Reverses `to_dict`, ours or RLlib's, and leaves `d` as it is."""
        if unknown := d.keys() - {*ARGUMENTS, "fill"}:
            raise ValueError(f"Expected only the keys {ARGUMENTS} and 'fill', got {unknown}.")
        return cls(**{**d, "space": _space_from_data(d.get("space"))})

    def __copy__(self) -> ViewRequirement:
        """Each input dict copies its views, and the general way takes four times as long."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ViewRequirement) and self.to_dict() == other.to_dict()

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        usual = ViewRequirement()
        names = [name for name in (*ARGUMENTS, "fill") if name != "space"]
        shown = [n for n in names if not np.array_equal(getattr(self, n), getattr(usual, n))]
        shown += ["space"] if self._has_own_space() else []
        return f"ViewRequirement({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"


def parse_shift(shift: Any) -> tuple[int, ...]:
    """The offsets that a shift stands for."""
    offsets: Any = None
    if _is_int(shift):
        offsets = (int(shift),)
    elif isinstance(shift, str) and (match := _RANGE.fullmatch(shift)):
        first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
        offsets = range(first, last + (1 if step > 0 else -1), step) if step else ()
    elif isinstance(shift, range):
        offsets = shift
    elif isinstance(shift, list | tuple | np.ndarray) and getattr(shift, "ndim", 1) == 1:
        offsets = [int(offset) for offset in shift] if all(map(_is_int, shift)) else None
    if offsets is None:
        raise ValueError(
            f"Expected a shift such as -1, [-3, -1], '-3:0' or '-4:0:2', got {shift!r}."
        )
    if not offsets:
        raise ValueError(
            f"The shift {shift!r} has no offsets. A range rises, as in '-3:-1', or has a negative "
            "step, as in '-1:-3:-1'."
        )
    if offsets[MAX_OFFSETS:]:
        raise ValueError(f"Expected at most {MAX_OFFSETS} offsets, but {shift!r} has more.")
    return tuple(offsets)


def is_state_out(name: Any) -> bool:
    """Whether a column is a state: `state_out` or `state_out_0`, but not `state_outcome`."""
    return f"{name}_".startswith(("state_out_", "state_out/"))


def is_state_in(name: Any) -> bool:
    return f"{name}_".startswith("state_in_")


def _as_fill(fill: Any) -> Any:
    """A Python number, or a numpy array of its own."""
    values = np.array(to_host(fill))
    if values.dtype.kind not in "biuf":
        raise ValueError(f"Expected a number or an array of numbers as fill, got {fill!r}.")
    return values if values.ndim else values.item()


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _space_data(space: Any) -> Any:
    if isinstance(space, spaces.Space):
        return space_to_dict(space)
    if isinstance(space, dict):
        return {"space": "state-dict", "parts": {k: _space_data(v) for k, v in space.items()}}
    if isinstance(space, tuple):
        return {"space": "state-tuple", "parts": [_space_data(part) for part in space]}
    state = np.asarray(map_leaves(to_host, space))
    return {"space": "state", "values": state.tolist(), "dtype": state.dtype.str}


def _space_from_data(data: Any) -> Any:
    match data.get("space") if isinstance(data, Mapping) else None:
        case "state-dict":
            return {key: _space_from_data(part) for key, part in data["parts"].items()}
        case "state-tuple":
            return tuple(_space_from_data(part) for part in data["parts"])
        case "state":
            return np.array(data["values"], data["dtype"])
    return space_from_dict(data)
