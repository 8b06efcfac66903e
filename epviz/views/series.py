"""One column of one agent along its own clock, and where each of its values comes from.

Acting and training both read through a `Series`, which is why they cannot disagree.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.engine import leaves
from epviz.engine.columns import Packed, Rows
from epviz.engine.spaces import empty_batch
from epviz.engine.values import descend, map_leaves, names_in, zip_leaves
from epviz.engine.view import AgentView, Values
from epviz.views.arrays import (
    batch_of,
    cast,
    holding,
    join,
    narrow,
    repeat,
    rewards_of,
    side_by_side,
    stacked,
    zeros,
)
from epviz.views.requirement import ViewRequirement, is_state_out
from epviz.wording import named

_WITH_OBSERVATION = ("obs", "infos", "t")
_IDS = ("eps_id", "unroll_id", "agent_index", "env_id")
_COUNTERS = ("t", *_IDS)
_FLAGS = ("terminateds", "truncateds", "dones")
COLUMNS = ("obs", "new_obs", "infos", "actions", "rewards", *_FLAGS, *_COUNTERS)


class Origin(StrEnum):
    RECORDED = "recorded"
    LOOKBACK = "lookback"
    PADDING = "padding"
    NOT_KNOWN_YET = "not known yet"
    MISSING = "missing"  # It happened, but this chunk's lookback is too short.


class UnknownColumnError(ValueError):
    """A view reads a column that the agent does not have."""


class Series:
    """What one view reads from one agent, by `agent_t`.

    Args:
        now: When acting, the agent step of the current observation; None when training.
        written: Columns from a custom stage, with a row for each of the chunk's own steps.
        trusting: Takes an extra output that has no values yet for one that is to come.
    """

    def __init__(
        self,
        agent: AgentView,
        key: str,
        view: ViewRequirement,
        now: int | None,
        written: Mapping[str, Any] | None = None,
        trusting: bool = False,
    ) -> None:
        self.agent, self.key, self.view, self.now = agent, key, view, now
        self._device, written = agent.device, written or {}
        name = view.data_col or key
        whole = name in COLUMNS or name in written or name in agent.outputs
        self.column, *self.path = [name] if whole else name.split("/")
        self.lead = int(self.column == "new_obs")  # `new_obs[t]` is `obs[t + 1]`.
        self.column = "obs" if self.lead else self.column
        self.repeats = self.column in ("obs", "infos") and view.fill is None

        # The first step that the chunk shows, the first of its own, and the first unknown one.
        held = agent.held
        self.low, self.own = agent.shown.start, agent.t_started
        self.high = (held.stop - 1 if now is None else now) + (self.column in _WITH_OBSERVATION)
        self.birth = min(held.start, 0)  # The step of the agent's first observation.
        self.custom = False  # A custom stage wrote the column, so no lookback holds it.
        self._space: Any = view.space
        self._values = self._recorded(written, trusting)

    def _recorded(self, written: Mapping[str, Any], trusting: bool) -> Values | None:
        """The values that the view reads, or None for a column that `_fetch` works out."""
        agent, column = self.agent, self.column
        if column == "obs":
            return agent.observations
        if column == "actions":
            self._space = self._space if agent.action_space is None else agent.action_space
            return agent.actions
        if column in _COUNTERS:  # These are known without a record, for every step so far.
            self.low, self.own = self.birth, self.birth
            self.high += column in _IDS
            self.repeats = column in _IDS
        if column in COLUMNS:
            return agent.infos if column == "infos" and self.path else None
        outputs = agent.outputs
        if column in outputs:
            self.low = max(self.low, outputs[column].steps.start)
            return outputs[column]
        if column in written:
            self.low, self.custom = self.own, True
            return Values(Packed.from_batch(written[column], self._device), self.own)
        expected = trusting or self.view._has_own_space() or is_state_out(column)
        if expected and not (agent.acted or outputs):
            return Values(Rows(), 0)
        hint = "" if agent.acted else " If it is an output that is yet to come, give it a `space`."
        if self.now is None:
            hint = " Record it, or have a stage of your own write it before the stage `views`."
        raise UnknownColumnError(
            f"View {self.key!r} reads the column {column!r}, which {named(agent.id)} does not "
            f"have. It has {list(dict.fromkeys([*COLUMNS, *outputs, *written]))}.{hint}"
        )

    def _fetch(self, start: int, stop: int) -> Any:
        """The values of some steps that are known."""
        if self._values is not None:
            return self._payload(self._values, start, stop)
        if self.column == "rewards":
            return self._rewards(start, stop)
        if self.column == "infos":
            return leaves.objects(self.agent.infos.column(start, stop).read(0, stop - start))
        if self.column in _FLAGS:
            return self._select(leaves.move(self._flags(start, stop), self._device))
        return leaves.move(self._counter(start, stop), self._device)

    def _counter(self, start: int, stop: int) -> Any:
        agent = self.agent
        if self.path:
            raise self._no_leaf(self.path[0], None)
        if self.column == "t":
            return np.arange(start, stop)
        if self.column == "eps_id":
            return leaves.objects([agent.episode.id_] * (stop - start))
        ids = {"unroll_id": agent.chunk.start, "agent_index": agent.index, "env_id": 0}
        return np.full(stop - start, ids[self.column])

    def _rewards(self, start: int, stop: int) -> Any:
        payments = self.agent.payments
        if start < stop and payments:
            return self._select(rewards_of(self.agent, start, stop))
        # Nothing was paid here. Rewards may be vectors, so the zeros take the shape of any other.
        paid = Values(payments.column(), 0)
        like = batch_of(paid, 0, 1, self._device) if payments else self._unrecorded()
        blank = np.zeros((stop - start, *like.shape[1:]), np.float32)
        return self._select(leaves.move(blank, self._device))

    def _flags(self, start: int, stop: int) -> Any:
        agent, end = self.agent, self.agent.end
        raised = end is not None and (
            (end.terminated and self.column != "truncateds")
            or (end.truncated and self.column != "terminateds")
        )
        if raised and self.now is not None and not agent.ended_by(agent.env_t(self.now)):
            raised = False  # An agent that owes an action ends after its last observation.
        return (np.arange(start, stop) == agent.held.stop - 2) & raised

    def _payload(self, values: Values, start: int, stop: int) -> Any:
        if not values:
            return self._emptied(values)
        a = start if stop > start else self._example_step(values)
        b = stop if stop > start else a + 1
        if not self.path:
            batch = batch_of(values, a, b, self._device)
        elif values.packed and (leaf := self._walk(values.batch(a, b, self._device))) is not None:
            batch = map_leaves(narrow, leaf)
        else:
            batch = stacked(self._parts(values, a, b), self._device)
        return batch if stop > start else map_leaves(lambda leaf: leaf[:0], batch)

    def _example_step(self, values: Values) -> int:
        """The step that gives an empty range its shapes. The reset's info often lacks a key."""
        first = values.steps.start
        if self.column != "infos":
            return first
        infos = enumerate(values.column(first, values.steps.stop).rows(), first)
        return next((agent_t for agent_t, info in infos if self._find(info) is not None), first)

    def _parts(self, values: Values, start: int, stop: int) -> list[Any]:
        """The addressed part of each value. Infos that lack it get the fill."""
        rows = values.column(start, stop).rows()
        if self.column != "infos" or self.view.fill is None:
            return list(map(self._select, rows))
        parts = list(map(self._find, rows))
        if all(part is not None for part in parts):
            return parts
        like = self._find(values[self._example_step(values)])
        like = self._unrecorded() if like is None else stacked([like], self._device)
        like = map_leaves(lambda leaf: holding(leaf, self.view.fill), like)
        fill = map_leaves(lambda leaf: leaf[0], self._filled(like, 1))
        return [fill if part is None else part for part in parts]

    def _find(self, value: Any) -> Any:
        part, rest = descend(value, self.path)
        return None if rest else part

    def _emptied(self, values: Values) -> Any:
        """An empty batch for a column without values. Arrays that were cut off keep their shape."""
        if values.packed and self.agent.held.start:
            kept = values.batch(values.steps.start, values.steps.start, self._device)
            shapeless = leaves.is_array(kept) and kept.ndim == 1 and narrow(kept) is not kept
            if not shapeless and (part := self._walk(kept)) is not None:
                return map_leaves(narrow, part)
        return self._part_of(self._unrecorded())

    def _part_of(self, value: Any) -> Any:
        """A space or an initial state describes the whole column, or only the addressed leaf."""
        return self._select(value) if names_in(value) else value

    def _unrecorded(self) -> Any:
        """An empty batch for a column with no values yet, shaped by a space or an initial state."""
        if isinstance(self._space, spaces.Space):
            return map_leaves(narrow, empty_batch(self._space, self._device))
        return map_leaves(lambda leaf: leaf[:0], stacked([self._space], self._device))

    def _walk(self, batch: Any) -> Any:
        """The addressed part of a batch, or None if the path leads into a ragged leaf."""
        part, rest = descend(batch, self.path)
        if rest and not leaves.is_object(part):
            raise self._no_leaf(rest[0], part)
        return None if rest else part

    def _select(self, value: Any) -> Any:
        part, rest = descend(value, self.path)
        if rest:
            raise self._no_leaf(rest[0], part)
        return part

    def _no_leaf(self, part: str, value: Any) -> ValueError:
        found = f"it has {list(names_in(value))}" if names_in(value) else "it has no parts"
        hint = " Give the view a `fill` for steps that lack it." if self.column == "infos" else ""
        return ValueError(
            f"View {self.key!r} reads {self.view.data_col or self.key!r}, but "
            f"{named(self.agent.id)} has no {part!r} there: {found}.{hint}"
        )

    def origin(self, agent_t: int) -> Origin:
        """Where the value for an agent step comes from."""
        agent_t += self.lead
        if agent_t < self.birth:
            return Origin.MISSING if self.repeats and self.birth < self.low else Origin.PADDING
        if agent_t < self.low:
            return Origin.MISSING
        if agent_t < self.high:
            return Origin.LOOKBACK if agent_t < self.own else Origin.RECORDED
        over = self.now is None and self.agent.end is not None
        return Origin.PADDING if over else Origin.NOT_KNOWN_YET

    def oldest_missing(self, steps: range) -> int | None:
        """The oldest agent step that the values for `steps` need and the chunk lacks."""
        unborn = 0 if self.repeats else bisect_left(steps, self.birth - self.lead)
        if unborn == len(steps) or self.origin(steps[unborn]) is not Origin.MISSING:
            return None
        return max(steps[unborn] + self.lead, self.birth)

    def read(self, start: int, stop: int) -> Any:
        """The values for the steps from `start` up to `stop`, padded wherever there are none."""
        start, stop = start + self.lead, stop + self.lead
        low, high = max(start, self.low), min(stop, self.high)
        data = self._fetch(low, high) if low < high else self._fetch(self.low, self.low)
        fill = self.view.fill
        if fill is not None:
            data = map_leaves(lambda leaf: holding(leaf, fill), data)
        if high - low == stop - start:
            return data
        parts = []
        if start < self.birth:
            unborn = min(stop, self.birth) - start
            parts.append(self._padding(data, unborn, self.origin(start - self.lead), True))
        if self.birth < self.low and (lost := min(stop, self.low) - max(start, self.birth)) > 0:
            parts.append(self._padding(data, lost, Origin.MISSING, False))
        if low < high:
            parts.append(data)
        if stop > self.high and (ahead := stop - max(start, self.high, self.low)) > 0:
            parts.append(self._padding(data, ahead, self.origin(stop - 1 - self.lead), False))
        return join(parts) if len(parts) > 1 else parts[0]

    def _padding(self, like: Any, size: int, origin: Origin, before_start: bool) -> Any:
        padding, fill = origin is Origin.PADDING, self.view.fill
        if padding and fill is not None:
            return self._filled(like, size)
        if padding and before_start and self.repeats:
            return repeat(self._fetch(self.birth, self.birth + 1), size)
        is_initial = before_start or origin is Origin.NOT_KNOWN_YET
        if (
            is_initial
            and origin is not Origin.MISSING
            and not isinstance(self._space, spaces.Space)
        ):
            state = stacked([self._part_of(self._space)], self._device)
            return repeat(self._as_recorded(state, like), size)
        return zeros(like, size, self.column == "infos" and not self.path)

    def _filled(self, like: Any, size: int) -> Any:
        fill: Any = self.view.fill

        def full(leaf: Any) -> Any:
            try:
                return leaves.full(leaf, (size,), fill)
            except (ValueError, RuntimeError):
                raise ValueError(
                    f"View {self.key!r}: expected a fill that fits values of the shape "
                    f"{list(leaf.shape[1:])}, got one of {list(np.shape(fill))}."
                ) from None

        return map_leaves(full, like)

    def _as_recorded(self, state: Any, like: Any) -> Any:
        def fit(pair: list[Any]) -> Any:
            leaf, recorded = pair
            if leaf.shape[1:] != recorded.shape[1:]:
                raise ValueError
            return cast(leaf, recorded)

        try:
            return zip_leaves(fit, [state, like])
        except ValueError:
            got, expected = (map_leaves(lambda x: list(x.shape[1:]), s) for s in (state, like))
            raise ValueError(
                f"View {self.key!r}: the initial state has the shape {got}, but "
                f"{named(self.agent.id)} recorded {self.column!r} with {expected}."
            ) from None


def apply_view(series: Series, start: int, stop: int, every: int = 1) -> Any:
    """The view at every so many steps from `start` up to `stop`. May be a read-only view."""
    offsets = series.view._offsets
    first, count = offsets[0], len(offsets)
    if count == 1:
        batch = series.read(start + first, stop + first)
    elif series.view._consecutive:
        span = series.read(start + first, stop + offsets[-1])
        batch = map_leaves(lambda leaf: leaves.windows(leaf, count), span)
    else:
        parts = [series.read(start + offset, stop + offset) for offset in offsets]
        batch = side_by_side(parts)
    return batch if every == 1 else map_leaves(lambda leaf: leaf[::every], batch)
