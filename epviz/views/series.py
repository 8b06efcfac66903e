"""One column of one agent along its own clock, and where each of its values comes from.

Acting and training both read through a `Series`, which is why they cannot disagree.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.engine import leaves
from epviz.engine.columns import Packed, Rows
from epviz.engine.errors import AgentID
from epviz.engine.lookups import empty_batch
from epviz.engine.track import Track
from epviz.engine.values import map_leaves, zip_leaves
from epviz.engine.window import Window
from epviz.views.arrays import (
    batch_of,
    cast,
    holding,
    join,
    narrow,
    repeat,
    rewards_of,
    side_by_side,
    zeros,
)
from epviz.views.paths import descend, names_in
from epviz.views.requirement import ViewRequirement, is_state_out
from epviz.wording import named

Fetch = Callable[[int, int], Any]

_WITH_OBSERVATION = ("obs", "infos", "t")
_IDS = ("eps_id", "unroll_id", "agent_index", "env_id")
_FLAGS = ("terminateds", "truncateds", "dones")
COLUMNS = ("obs", "new_obs", "infos", "actions", "rewards", *_FLAGS, "t", *_IDS)


class Origin(StrEnum):
    RECORDED = "recorded"
    LOOKBACK = "lookback"
    PADDING = "padding"
    NOT_KNOWN_YET = "not known yet"
    MISSING = "missing"  # It happened, but this chunk's lookback is too short.


@dataclass(slots=True)
class Agent:
    """An agent of a chunk, as views read it."""

    window: Window
    agent_id: AgentID
    track: Track
    episode_id: Any
    index: int  # In the order in which the agents first appeared.

    @property
    def name(self) -> str:
        return named(self.agent_id)

    def lookback_for(self, agent_t: int) -> tuple[int, bool]:
        """A lookback in env steps that would hold an agent step, and whether it is the least."""
        env_t = self.track.time_of(agent_t)
        return (self.window.start, False) if env_t is None else (self.window.start - env_t, True)


class Series:
    """What one view reads from one agent.

    Args:
        now: When acting, the row of the current observation; None when training.
        written: Columns from a custom stage, with a row for each of the chunk's own steps.
        trusting: Takes an extra output that has no values yet for one that is to come.
    """

    def __init__(
        self,
        agent: Agent,
        key: str,
        view: ViewRequirement,
        now: int | None,
        written: Mapping[str, Any] | None = None,
        trusting: bool = False,
    ) -> None:
        self.agent, self.key, self.view, self.now = agent, key, view, now
        track, written = agent.track, written or {}
        name = view.data_col or key
        whole = name in COLUMNS or name in track.extras or name in written
        self.column, *self.path = [name] if whole else name.split("/")
        self.lead = int(self.column == "new_obs")  # `new_obs[t]` is `obs[t + 1]`.
        self.column = "obs" if self.lead else self.column
        self.repeats = self.column in ("obs", "infos") and view.fill is None

        # The rows that the chunk holds, the first of its own steps, and the first unknown one.
        self.low, self.own = track.back, track.row0
        self.high = (len(track.obs_t) - 1 if now is None else now) + (
            self.column in _WITH_OBSERVATION
        )
        self.birth = min(-track.t0, 0)  # The row of the agent's first observation.
        self.custom = False  # A custom stage wrote the column, so no lookback holds it.
        self._space: Any = view.space
        self._fetch = self._source(written, trusting)

    def _source(self, written: Mapping[str, Any], trusting: bool) -> Fetch:
        agent, track, column = self.agent, self.agent.track, self.column
        device = agent.window.device
        if column in _IDS or column == "t":
            # These are known without a record, for every step that has happened.
            self.low, self.own = self.birth, self.birth
            self.high += column in _IDS
            self.repeats = column in _IDS
            return lambda a, b: leaves.move(self._counter(a, b), device)
        if column == "obs":
            return self._payload(track.observations, 0)
        if column == "infos":
            if self.path:
                return self._payload(track.infos, 0)
            return lambda a, b: leaves.objects(track.infos.read(a, b))
        if column == "actions":
            self._space = self._space if track.action_space is None else track.action_space
            return self._payload(track.actions, 0)
        if column == "rewards":
            return self._rewards
        if column in _FLAGS:
            return lambda a, b: self._select(leaves.move(self._flags(a, b), device))
        if column in track.extras:
            self.low = max(self.low, track.extra_offset(column))
            return self._payload(track.extras[column], track.extra_offset(column))
        if column in written:
            self.low, self.custom = self.own, True
            return self._payload(Packed.from_batch(written[column], device), self.own)
        expected = trusting or self.view._has_own_space() or is_state_out(column)
        if expected and not (track.act_t or track.extras):
            return self._payload(Rows(), 0)
        hint = "" if track.act_t else " If it is an output that is yet to come, give it a `space`."
        if self.now is None:
            hint = " Record it, or have a stage of your own write it before the stage `views`."
        raise ValueError(
            f"View {self.key!r} reads the column {column!r}, which {agent.name} does not have. "
            f"It has {list(dict.fromkeys([*COLUMNS, *track.extras, *written]))}.{hint}"
        )

    def _counter(self, start: int, stop: int) -> Any:
        agent, track = self.agent, self.agent.track
        if self.path:
            raise self._no_leaf(self.path[0], None)
        if self.column == "t":
            return np.arange(track.t0 + start, track.t0 + stop)
        if self.column == "eps_id":
            return leaves.objects([agent.episode_id] * (stop - start))
        ids = {"unroll_id": agent.window.start, "agent_index": agent.index, "env_id": 0}
        return np.full(stop - start, ids[self.column])

    def _rewards(self, start: int, stop: int) -> Any:
        track, device = self.agent.track, self.agent.window.device
        if start < stop and len(track.rewards):
            return self._select(rewards_of(track, start, stop, device))
        # Nothing was paid here. Rewards may be vectors, so the zeros take the shape of any other.
        like = batch_of(track.rewards, 0, 1, device) if len(track.rewards) else self._unrecorded()
        blank = np.zeros((stop - start, *like.shape[1:]), np.float32)
        return self._select(leaves.move(blank, device))

    def _flags(self, start: int, stop: int) -> Any:
        track, end = self.agent.track, self.agent.track.end
        raised = end is not None and (
            (end.terminated and self.column != "truncateds")
            or (end.truncated and self.column != "terminateds")
        )
        if self.now is not None and not track.ended_by(track.obs_t[self.now]):
            raised = False  # An agent that owes an action ends after its last observation.
        return (np.arange(start, stop) == len(track.obs_t) - 2) & raised

    def _payload(self, column: Rows | Packed, offset: int) -> Fetch:
        device = self.agent.window.device

        def fetch(start: int, stop: int) -> Any:
            if not len(column):
                return self._emptied(column)
            a = start - offset if stop > start else self._example_row(column)
            b = a + max(stop - start, 1)
            if not self.path:
                batch = batch_of(column, a, b, device)
            elif isinstance(column, Packed) and (leaf := self._walk(column.read(a, b))) is not None:
                batch = map_leaves(narrow, leaf)
            else:
                batch = batch_of(self._parts(column, a, b), 0, b - a, device)
            return batch if stop > start else map_leaves(lambda leaf: leaf[:0], batch)

        return fetch

    def _example_row(self, column: Rows | Packed) -> int:
        """The row that gives an empty range its shapes. The reset's info often lacks a key."""
        if self.column != "infos":
            return 0
        return next((k for k, info in enumerate(column.rows()) if self._find(info) is not None), 0)

    def _parts(self, column: Rows | Packed, start: int, stop: int) -> Rows:
        """The addressed part of each row. Infos that lack it get the fill."""
        rows = column.window(start, stop).rows()
        if self.column != "infos" or self.view.fill is None:
            return Rows(map(self._select, rows))
        parts = list(map(self._find, rows))
        if all(part is not None for part in parts):
            return Rows(parts)
        like = self._find(column.item(self._example_row(column)))
        device = self.agent.window.device
        like = self._unrecorded() if like is None else batch_of(Rows([like]), 0, 1, device)
        like = map_leaves(lambda leaf: holding(leaf, self.view.fill), like)
        fill = map_leaves(lambda leaf: leaf[0], self._filled(like, 1))
        return Rows(fill if part is None else part for part in parts)

    def _find(self, value: Any) -> Any:
        part, rest = descend(value, self.path)
        return None if rest else part

    def _emptied(self, column: Rows | Packed) -> Any:
        """An empty batch for a column without rows. Arrays that were cut off keep their shapes."""
        if isinstance(column, Packed) and self.agent.track.t0:
            kept = column.read(0, 0)
            shapeless = leaves.is_array(kept) and kept.ndim == 1 and narrow(kept) is not kept
            if not shapeless and (part := self._walk(kept)) is not None:
                return map_leaves(narrow, part)
        return self._part_of(self._unrecorded())

    def _part_of(self, value: Any) -> Any:
        """A space or an initial state describes the whole column, or only the addressed leaf."""
        return self._select(value) if names_in(value) else value

    def _unrecorded(self) -> Any:
        """An empty batch for a column with no values yet, shaped by a space or an initial state."""
        device = self.agent.window.device
        if isinstance(self._space, spaces.Space):
            return map_leaves(narrow, empty_batch(self._space, device))
        state = batch_of(Rows([self._space]), 0, 1, device)
        return map_leaves(lambda leaf: leaf[:0], state)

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
            f"View {self.key!r} reads {self.view.data_col or self.key!r}, but {self.agent.name} "
            f"has no {part!r} there: {found}.{hint}"
        )

    def origin(self, row: int) -> Origin:
        """Where the value for a row of the track comes from."""
        row += self.lead
        if row < self.birth:
            return Origin.MISSING if self.repeats and self.birth < self.low else Origin.PADDING
        if row < self.low:
            return Origin.MISSING
        if row < self.high:
            return Origin.LOOKBACK if row < self.own else Origin.RECORDED
        over = self.now is None and self.agent.track.end is not None
        return Origin.PADDING if over else Origin.NOT_KNOWN_YET

    def oldest_missing(self, rows: range) -> int | None:
        """The oldest agent step that some rows need and the chunk lacks."""
        unborn = 0 if self.repeats else bisect_left(rows, self.birth - self.lead)
        if unborn == len(rows) or self.origin(rows[unborn]) is not Origin.MISSING:
            return None
        return self.agent.track.t0 + max(rows[unborn] + self.lead, self.birth)

    def read(self, start: int, stop: int) -> Any:
        """The values for the rows from `start` up to `stop`, padded wherever there are none."""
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
            state = batch_of(Rows([self._part_of(self._space)]), 0, 1, self.agent.window.device)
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
                f"View {self.key!r}: the initial state has the shape {got}, but {self.agent.name} "
                f"recorded {self.column!r} with {expected}."
            ) from None


def apply_view(series: Series, start: int, stop: int, every: int = 1) -> Any:
    """The view at every so many rows from `start` up to `stop`. May be a read-only view."""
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
