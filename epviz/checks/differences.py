"""`diff`: where two episodes differ, by env step, agent and leaf."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import EpisodeError, MultiAgentEpisode, concat, leaves, stamps
from epviz.engine.columns import Column, Rows
from epviz.engine.errors import AgentID
from epviz.engine.track import Track
from epviz.engine.values import same, thaw
from epviz.engine.window import Window
from epviz.sources import episodes_of

_ORDER = ("episode", "rewards", "obs", "infos", "end", "actions")  # As they happen within a step.


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


ABSENT: Any = _Absent()
"""Stands for the side of a difference that has no value there."""


class Difference(NamedTuple):
    """One value that differs. `leaf` is a path such as "obs/pos", "rewards" or "end".

    An action and its extra outputs are at the env step of their observation, and a reward at the
    step that paid it. `agent_id` is None for the leaves "episode/start" and "episode/stop".
    """

    env_t: int
    agent_id: AgentID
    leaf: str
    a: Any
    b: Any

    def __str__(self) -> str:
        who = "" if self.leaf.startswith("episode") else f", agent {self.agent_id!r}"
        a, b = (" ".join(repr(_plain(side)).split())[:200] for side in (self.a, self.b))
        return f"env step {self.env_t}{who}, {self.leaf}: {a} != {b}"


def _plain(value: Any) -> Any:
    return (
        value.tolist() if isinstance(value, np.generic | np.ndarray) and value.size <= 16 else value
    )


def diff(a: Any, b: Any, *, rtol: float = 1e-6, atol: float = 1e-9) -> list[Difference]:
    """The differences between two episodes, earliest first; an empty list if there are none.

    Observations, infos, actions, extra outputs, rewards and endings are compared. Ids, spaces,
    lookback, dtypes and the kind of storage are not. NaN equals NaN. If either side has only
    RLlib's sums of rewards, sums are compared, at the env step of their action.

    Args:
        a: One episode, or its chunks: anything that `epviz.show` takes.
        b: Likewise.
        rtol: Floats are equal if they differ by at most `atol + rtol * abs(b)`. Ints never are.
        atol: See `rtol`.
    """
    return diff_chunks(one_episode(a, "a"), one_episode(b, "b"), rtol, atol)


def one_episode(source: Any, name: str) -> list[MultiAgentEpisode]:
    episodes = episodes_of(source)
    if len(episodes) != 1:
        raise ValueError(f"Expected one episode as `{name}`, got {len(episodes)}. Pick one.")
    return episodes[0]


def diff_chunks(
    a: Sequence[MultiAgentEpisode], b: Sequence[MultiAgentEpisode], rtol: float, atol: float
) -> list[Difference]:
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Expected tolerances of 0 or more, got rtol={rtol} and atol={atol}.")
    sides = _Side(a), _Side(b)
    summed = any(window.inferred for side in sides for window in side.windows)
    comparer = _Comparer(rtol, atol)
    found = [
        Difference(min(edges), None, f"episode/{name}", *edges)
        for name, edges in zip(
            ("start", "stop"), zip(*(s.span for s in sides), strict=True), strict=True
        )
        if edges[0] != edges[1]
    ]
    agents = {agent: None for side in sides for w in side.windows for agent in w.tracks}
    for agent in agents:
        left, right = (side.series(agent, summed) for side in sides)
        for name in {**left, **right}:
            pair = left.get(name, _NONE), right.get(name, _NONE)
            found += (Difference(t, agent, *rest) for t, *rest in comparer.series(name, *pair))

    def order(difference: Difference) -> tuple[int, int]:
        column = difference.leaf.partition("/")[0]
        late = column not in _ORDER or (summed and column == "rewards")
        return difference.env_t, len(_ORDER) if late else _ORDER.index(column)

    return sorted(found, key=order)


class _Series(NamedTuple):
    env_t: NDArray[np.int64]
    values: Column


_NONE = _Series(np.zeros(0, np.int64), Rows())


class _Side:
    """One episode. Chunks that cannot be joined are compared for the steps that they hold."""

    def __init__(self, chunks: Sequence[MultiAgentEpisode]) -> None:
        try:
            chunks = [concat(chunks)]
        except EpisodeError:
            chunks = list(chunks)
        self.windows = [copy.copy(chunk).to_numpy()._window for chunk in chunks]
        self.span = self.windows[0].start, max(window.stop for window in self.windows)

    def series(self, agent: AgentID, summed: bool) -> dict[str, _Series]:
        merged: dict[str, _Series] = {}
        for window in self.windows:
            if (track := window.tracks.get(agent)) is None:
                continue
            for name, (env_t, values) in _series_of(window, track, summed).items():
                if name in merged and len(env_t):  # The later chunk knows more of a shared step.
                    kept = int(np.searchsorted(merged[name].env_t, env_t[0]))
                    earlier = merged[name].values.window(0, kept)
                    earlier.join(values)
                    env_t, values = np.append(merged[name].env_t[:kept], env_t), earlier
                if len(env_t):
                    merged[name] = _Series(env_t, values)
        return merged


def _series_of(window: Window, track: Track, summed: bool) -> dict[str, _Series]:
    crossing = track.crossing_row(window.start)
    first = crossing if crossing >= 0 else min(track.first, len(track.obs_t))
    times, acted = stamps.to_array(track.obs_t), max(len(track.act_t), first)
    found = {"actions": _Series(times[first:acted], track.actions.window(first, acted))}
    if not track.pruned:
        found["obs"] = _Series(times[first:], track.observations.window(first, len(times)))
        found["infos"] = _Series(times[first:], track.infos.window(first, len(times)))
    for key, column in track.extras.items():
        offset = track.extra_offset(key)
        start = max(first, offset)
        found[str(key)] = _Series(times[start:acted], column.window(start - offset, len(column)))
    if summed:
        found["rewards"] = _Series(times[first:acted], track.transition_rewards(first, acted))
    else:
        events = window.counted_events(track)
        paid = stamps.to_array(track.reward_t[events.start : events.stop])
        found["rewards"] = _Series(paid, track.rewards.window(events.start, events.stop))
    if (
        (end := track.end) is not None
        and end.env_t >= window.start
        and (end.terminated or end.truncated)
    ):
        how = " and ".join(flag for flag in ("terminated", "truncated") if getattr(end, flag))
        found["end"] = _Series(np.array([end.env_t]), Rows([how]))
    return found


class _Comparer(NamedTuple):
    rtol: float
    atol: float

    def series(self, name: str, a: _Series, b: _Series) -> Iterator[tuple[int, str, Any, Any]]:
        shared, rows_a, rows_b = np.intersect1d(a.env_t, b.env_t, True, return_indices=True)
        for side, rows, is_a in ((a, rows_a, True), (b, rows_b, False)):
            for row in np.setdiff1d(np.arange(len(side.env_t)), rows, True).tolist():
                value = side.values.item(row)
                if name == "rewards" and not any(self.values(name, value, np.zeros_like(value))):
                    continue  # Not being paid is being paid 0.
                if name != "infos":  # The observation that it came with is reported.
                    yield (
                        int(side.env_t[row]),
                        name,
                        *((value, ABSENT) if is_a else (ABSENT, value)),
                    )
        for row in self.suspects(a.values, rows_a, b.values, rows_b).tolist():
            pair = a.values.item(int(rows_a[row])), b.values.item(int(rows_b[row]))
            yield from ((int(shared[row]), *found) for found in self.values(name, *pair))

    def suspects(self, a: Column, rows_a: Any, b: Column, rows_b: Any) -> NDArray[np.intp]:
        """The shared rows that may differ, found a block at a time where the leaves allow it."""
        if not (a.packed and b.packed):
            pairs = zip(rows_a.tolist(), rows_b.tolist(), strict=True)
            left, right = a.rows(), b.rows()
            return np.flatnonzero([left[i] is not right[j] for i, j in pairs])
        blocks = (slice(start, start + 1024) for start in range(0, len(rows_a), 1024))
        masks = [
            self.unequal(a.take(rows_a[at]), b.take(rows_b[at]), len(rows_a[at])) for at in blocks
        ]
        return np.flatnonzero(np.concatenate([np.zeros(0, bool), *masks]))

    def unequal(self, a: Any, b: Any, size: int) -> NDArray[np.bool_]:
        if (parts := _paired(a, b)) is not None:
            masks = [self.unequal(x, y, size) for _, x, y in parts]
            return np.logical_or.reduce(masks) if masks else np.zeros(size, bool)  # type: ignore[no-any-return]
        if not (_is_numeric(a) and _is_numeric(b)) or a.shape != b.shape:
            return np.ones(size, bool)
        return ~self.close(a, b).all(axis=tuple(range(1, a.ndim)))  # type: ignore[return-value]

    def close(self, a: Any, b: Any) -> NDArray[np.bool_]:
        if a.dtype.kind in "fc" or b.dtype.kind in "fc":
            return np.isclose(a, b, self.rtol, self.atol, equal_nan=True)
        return np.equal(a, b)  # type: ignore[no-any-return]

    def values(self, path: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
        if (parts := _paired(a, b)) is not None:
            for key, x, y in parts:
                yield from self.values(f"{path}/{key}", x, y)
            return
        x, y = (_as_numbers(side) for side in (a, b))
        if x is not None and y is not None:
            equal = x.shape == y.shape and bool(self.close(x, y).all())
        else:
            equal = type(a) is not _Absent and type(b) is not _Absent and same(a, b)
        if not equal:
            yield path, *(side if side is ABSENT else thaw(side) for side in (a, b))  # type: ignore[misc]


def _paired(a: Any, b: Any) -> list[tuple[Any, Any, Any]] | None:
    """The matching parts of two containers, or None if they are to be compared whole."""
    if isinstance(a, dict) and isinstance(b, dict):
        return [(key, a.get(key, ABSENT), b.get(key, ABSENT)) for key in {**a, **b}]
    if isinstance(a, tuple | list) and isinstance(b, tuple | list) and len(a) == len(b):
        return [(index, *pair) for index, pair in enumerate(zip(a, b, strict=True))]
    return None


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in leaves.NUMERIC_KINDS


def _as_numbers(value: Any) -> NDArray[Any] | None:
    value = leaves.to_host(value)
    if isinstance(value, int | float | complex | np.generic):
        value = np.asarray(value)
    return value if _is_numeric(value) else None
