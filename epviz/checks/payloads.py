"""Checks of the values themselves: not finite, outside their space, or changing shape."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.checks.findings import Evidence, Report, Severity, finds, is_without_rllib
from epviz.checks.masked_actions import BY_POLICY
from epviz.engine import leaves
from epviz.engine.columns import Column, Packed
from epviz.engine.errors import AgentID
from epviz.engine.values import descend, leaves_of, parts_of
from epviz.engine.view import AgentView, ChunkView, Ints, Provenance, Values
from epviz.io.formats.capture import MODEL_ACTIONS
from epviz.rollouts.places import place_of
from epviz.wording import named

BLOCK_ELEMENTS = 1 << 24
"""Columns are scanned in blocks of about this many numbers, so that images take little memory."""

_RAGGED = (spaces.Sequence, spaces.Graph, spaces.Text, spaces.OneOf)
_OURS = (Provenance.RECORDED, Provenance.CUT, Provenance.SLICED)
_NO_TIMES: Ints = np.zeros(0, np.int64)
_FINITE = frozenset(("obs", "actions", "rewards"))
"""A model's outputs may be infinite on purpose, as the logits of masked actions are."""
_FIT_ACTIONS = "Clip or rescale the model's actions before the env gets them."
_NORMALIZE = " RLlib does that with config.environment(normalize_actions=True)."
_EXPLORE = " In RLlib, keep `explore` the same throughout."


@finds("non-finite", "out-of-space", "shape-drift")
def values(episode: Evidence, report: Report) -> None:
    scans: dict[AgentID, _Scan] = {}
    for chunk in episode.own:
        if chunk.device is None or chunk.device.type != "meta":
            for agent, life in chunk.agents.items():
                if not life.pruned:
                    if agent not in scans:
                        scans[agent] = _Scan(report, agent)
                    scans[agent].life(life, chunk)


class _Scan:
    """One agent's values, chunk after chunk."""

    def __init__(self, report: Report, agent: AgentID) -> None:
        self.report, self.agent, self.unclipped = report, agent, False
        self.sampled = self.typed = False
        self.episode: Any = None
        self.rows: Column | None = None  # The block that is being scanned, and its env steps.
        self.row_times = _NO_TIMES
        self.layouts: dict[str, Any] = {}  # The first shape or nesting that each path had.

    def subject(self, path: str) -> str:
        return f"The leaf {path!r} of {named(self.agent)}"

    def for_rllib(self, advice: str) -> str:
        return "" if is_without_rllib(self.episode) else advice

    def life(self, life: AgentView, chunk: ChunkView) -> None:
        imported = chunk.inferred
        space, outputs = life.observation_space, life.output_names
        if imported and isinstance(space, spaces.Dict) and self.agent in space.spaces:
            space = None  # RLlib's FlattenObservations leaves the space of all agents here.
        # RLlib stores a model's actions before it rescales or clips them. A capture has both.
        self.sampled = "action_dist_inputs" in outputs
        # Our cut or slice of RLlib's chunk is known by an output that only its runners add.
        theirs = chunk.provenance not in _OURS or "weights_seq_no" in outputs
        self.unclipped = (imported or (self.sampled and theirs)) and MODEL_ACTIONS not in outputs
        if not self.unclipped and (self.sampled or "action_logp" in outputs):
            self.unclipped = place_of(chunk.episode) is not None  # Other trainers do the same.
        self.episode = chunk.episode
        self.typed = chunk.provenance is not Provenance.IMPORTED  # JSON has no dtypes.
        start, stop = life.t_started, life.held.stop
        observations, actions = life.observations, life.actions
        for name, held, its in (
            ("obs", observations, space),
            ("actions", actions, life.action_space),
        ):
            if not self.is_sound(name, _at_hand(held, start, stop), its):
                self.column(
                    name, held.column(start, stop), life.observed_at(range(start, stop)), its
                )
        paid = life.payments
        if not self.is_sound("rewards", paid.array(), None):
            self.column("rewards", paid.column(), paid.env_t, None)
        for key, output in life.outputs.items():
            if not self.is_sound(str(key), _at_hand(output, start, stop), None):
                times = life.observed_at(range(max(start, output.steps.start), stop))
                self.column(str(key), output.column(start, stop), times, None)

    def is_sound(self, path: str, leaf: Any, space: Any) -> bool:
        """Whether a glance at a batch shows that there is nothing to report.

        It knows the common spaces. Whatever it doubts goes through `column`.
        """
        if type(leaf) is dict:
            keys, parts = frozenset(leaf), space.spaces if type(space) is spaces.Dict else {}
            if (space is not None and parts.keys() != keys) or self.layouts.get(path, keys) != keys:
                return False
            self.layouts[path] = keys
            return all(self.is_sound(f"{path}/{k}", leaf[k], parts.get(k)) for k in leaf)
        if type(leaf) is not np.ndarray or not 0 < leaf.size <= BLOCK_ELEMENTS:
            return False
        shape, kind = leaf.shape[1:], leaf.dtype.kind
        if kind not in "biuf" or (kind == "f" and np.count_nonzero(np.isfinite(leaf)) < leaf.size):
            return False
        if space is None:
            fits = True
        elif type(space) is spaces.Box:
            fits = space.shape == shape and space.dtype == leaf.dtype
            if fits and not (path == "actions" and self.unclipped):
                fits = not (
                    np.count_nonzero(leaf < space.low) or np.count_nonzero(leaf > space.high)
                )
        elif type(space) is spaces.Discrete and kind != "f" and not shape:
            taken, first = set(leaf.tolist()), int(space.start)
            fits = first <= min(taken) and max(taken) < first + int(space.n)
        else:
            return False
        return fits and self.layouts.setdefault(path, shape) == shape

    def column(self, name: str, column: Column, times: Ints, space: Any) -> None:
        if not len(column):
            return
        sizes = (prod(getattr(leaf, "shape", ())) for leaf in leaves_of(column.item(0)))
        block = max(BLOCK_ELEMENTS // max(sum(sizes), 1), 1)
        for start in range(0, len(column), block):
            rows = column if len(column) <= block else column.window(start, start + block)
            part = rows.pack(None)
            self.rows, self.row_times = rows, times[start : start + len(part)]
            self.batch(name, part.read(0, len(part)), self.row_times, space)

    def batch(self, path: str, value: Any, times: Ints, space: Any) -> None:
        ragged = space is not None and isinstance(space, _RAGGED)
        if leaves.is_object(value):
            self.objects(path, value, times, space)
            return
        if not ragged:
            self.layout(path, _layout(value, 1), times, space)
        if (parts := parts_of(value)) is not None:
            for key, child in parts:
                self.batch(f"{path}/{key}", child, times, _part(space, key))
        elif isinstance(space, spaces.Sequence) and value.ndim > 1:
            if value.size:  # Each item becomes a row, with the env step of its sequence.
                items, times = value.reshape(-1, *value.shape[2:]), times.repeat(value.shape[1])
                self.batch(path, items, times, space.feature_space)
        else:
            self.numbers(path, value, times, space)

    def objects(self, path: str, rows: NDArray[Any], times: Ints, space: Any) -> None:
        """Rows that do not stack: each kind of row is checked as a batch of its own."""
        kinds: dict[Any, list[int]] = {}
        for at, row in enumerate(rows):
            kinds.setdefault(_layout(row, 0), []).append(at)
        for layout, chosen in kinds.items():
            stacked = Packed.from_rows(list(rows[chosen]), None).read(0, len(chosen))
            if not leaves.is_object(stacked):
                self.batch(path, stacked, times[chosen], space)
            elif not isinstance(space, _RAGGED):
                self.layout(path, layout, times[chosen], space)
            elif isinstance(space, spaces.Text):
                outside = np.array([not space.contains(row) for row in rows[chosen]])
                self.outside(path, rows[chosen], outside, times[chosen], space)

    def layout(self, path: str, layout: Any, times: Ints, space: Any) -> None:
        first = self.layouts.setdefault(path, layout)
        if layout != first:
            if "NoneType" in (layout, first) and self.report.has("ragged-columns", self.agent):
                return  # None stands in for an extra output that is missing.
            message = (
                f"{self.subject(path)} is {_words(layout)} at env step {times[0]}, but "
                f"was {_words(first)} before, so its steps cannot be batched."
            )
            fix = "Pad it to one shape, or declare a Sequence space for it."
            if space is None and "NoneType" in (layout, first):
                fix = "Give it a value at every step." + self.for_rllib(_EXPLORE)
            severity: Severity = "warning" if space is None else "error"
            self.report.add("shape-drift", severity, self.agent, times, message, fix, path)
        elif (expected := _declared(space)) not in (None, layout):
            message = (
                f"{self.subject(path)} is {_words(layout)}, but its space says {_words(expected)}."
            )
            fix = "Declare the space that the values really have."
            self.report.add("out-of-space", "warning", self.agent, times, message, fix, path)

    def numbers(self, path: str, leaf: NDArray[Any], times: Ints, space: Any) -> None:
        column = path.partition("/")[0]
        if leaf.dtype.kind in "fc":
            bad = ~np.isfinite(leaf) if column in _FINITE else np.isnan(leaf)
            if (rows := _rows_with(bad)).size:
                message = (
                    f"{self.subject(path)} is {leaf[bad].flat[0]} at env step "
                    f"{times[rows[0]]}, which spoils every loss that it enters."
                )
                fix = (
                    "Find the division, log or overflow behind it, or bound it with np.nan_to_num."
                )
                self.report.add("non-finite", "error", self.agent, times[rows], message, fix, path)
        if _declared(space) != leaf.shape[1:] or leaf.dtype.kind not in "biuf":
            return
        if isinstance(space, spaces.Box):
            if not (column == "actions" and self.unclipped):
                fitted = leaf.astype(space.dtype) if space.dtype.kind == "f" else leaf  # type: ignore[union-attr]
                outside = (fitted < space.low) | (fitted > space.high)
                if column == "obs" and fitted is leaf and leaf.dtype.kind == "f":
                    outside |= np.floor(leaf) < leaf
                self.outside(path, leaf, outside, times, space)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            start: Any = getattr(space, "start", 0)
            size: Any = space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n
            stop = start + (2 if isinstance(space, spaces.MultiBinary) else size)
            outside = (leaf < start) | (leaf >= stop)
            if leaf.dtype.kind == "f":
                outside |= np.floor(leaf) < leaf
            self.outside(path, leaf, outside, times, space)
        strict = self.typed and isinstance(space, spaces.Box | spaces.MultiDiscrete)
        if strict and column == "obs" and not np.can_cast(leaf.dtype, space.dtype):
            self.dtype(path, space)

    def dtype(self, path: str, space: Any) -> None:
        """Stacking gives all rows the widest dtype among them, so each is looked at as it came."""
        keys, wrong = path.split("/")[1:], {}
        for env_t, row in zip(self.row_times, self.rows.rows() if self.rows else (), strict=True):
            leaf = leaves.to_host(descend(row, keys)[0])
            # Gymnasium converts plain numbers itself, and packing makes arrays of them.
            if type(leaf) is np.ndarray and leaf.ndim and not np.can_cast(leaf.dtype, space.dtype):
                wrong[env_t] = leaf.dtype
        if wrong:
            env_t, dtype = next(iter(wrong.items()))
            message = (
                f"{self.subject(path)} has the dtype {dtype} at env step {env_t}, but its space "
                f"says {space.dtype}. The space's contains() rejects it, and whatever converts it "
                f"keeps only what {space.dtype} can hold."
            )
            fix = f"Convert it with .astype(np.{space.dtype}), or declare the space as {dtype}."
            self.report.add("out-of-space", "info", self.agent, wrong, message, fix, path, "dtype")

    def outside(self, path: str, leaf: Any, bad: NDArray[Any], times: Ints, space: Any) -> None:
        if (rows := _rows_with(bad)).size:
            declared = " ".join(str(space).split())
            message = (
                f"{self.subject(path)} has the value {leaf[bad].flat[0]} at env step "
                f"{times[rows[0]]}, which is outside {declared[:120]}."
            )
            fix, cause = "Clip the values, or widen the space.", "bounds"
            if self.sampled and path.partition("/")[0] == "actions":
                fix, cause = _FIT_ACTIONS + self.for_rllib(_NORMALIZE), BY_POLICY
            elif leaf.dtype.kind == "f" and np.dtype(space.dtype).kind != "f":
                fix, cause = "Round and clip the values, or declare a Box of floats.", "fractions"
            where = self.agent, times[rows]
            self.report.add("out-of-space", "warning", *where, message, fix, path, cause)


def _at_hand(values: Values, start: int, stop: int) -> Any:
    """Some steps as numpy arrays, if that copies little or nothing. Else None."""
    array = values.array(start, stop)
    if array is None and values.is_numpy and len(column := values.column(start, stop)):
        return column.read(0, len(column))
    return array


def _rows_with(bad: NDArray[Any]) -> NDArray[np.intp]:
    if bad.ndim > 1 and np.count_nonzero(bad):  # The reduction is slow, and seldom needed.
        bad = bad.reshape(len(bad), -1).any(axis=1)  # type: ignore[assignment]
    return bad.ravel().nonzero()[0]


def _layout(value: Any, batch_axes: int) -> Any:
    """The top level of a value: a dict's keys, a tuple's length, a shape, or a type's name."""
    if isinstance(value, dict):
        return frozenset(value)
    if isinstance(value, tuple | list):
        return len(value)
    if isinstance(value, np.ndarray | np.generic | int | float):
        return np.shape(value)[batch_axes:]
    return type(value).__name__


def _declared(space: Any) -> Any:
    """The layout that a space asks for, if any."""
    if (shape := getattr(space, "shape", None)) is not None or space is None:
        return shape
    if isinstance(space, spaces.Dict):
        return frozenset(space.keys())
    return len(space) if isinstance(space, spaces.Tuple) else None


def _words(layout: Any) -> str:
    if isinstance(layout, frozenset):
        return f"a dict of {sorted(map(str, layout))}"
    if isinstance(layout, int):
        return f"a sequence of {layout}"
    return f"a {layout}" if isinstance(layout, str) else f"of the shape {layout}"


def _part(space: Any, key: Any) -> Any:
    if isinstance(space, spaces.Sequence):
        if not space.stack:
            return space.feature_space
        part = _part(space.feature_space, key)
        return spaces.Sequence(spaces.Space() if part is None else part, stack=True)
    if isinstance(space, _RAGGED):
        return space
    if isinstance(space, spaces.Dict):
        return space.get(key)
    return space[key] if isinstance(space, spaces.Tuple) and key in range(len(space)) else None
