"""`diff`: where two episodes differ, by env step, agent and leaf."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.checks.comparing import ABSENT, Comparer
from epviz.engine import EpisodeError, MultiAgentEpisode, concat, leaves, stamps
from epviz.engine.chunks import Chunks
from epviz.engine.columns import Column, Packed, Rows
from epviz.engine.errors import AgentID
from epviz.engine.track import Track
from epviz.engine.values import map_leaves
from epviz.engine.window import Window
from epviz.sources import episodes_of
from epviz.wording import shorten

_EXTRAS = "extra_model_outputs"
# As things happen within an env step. Extra outputs go by their own names.
_ORDER = (
    *("episode/start", "rewards", "obs", "infos", "end", "episode/end", "episode/stop"),
    *("actions", "acted_at", _EXTRAS, "summed rewards"),
)
_WHOLE_EPISODE = ("episode/start", "episode/end", "episode/stop")
_MAX_TEXT = 200


class Difference(NamedTuple):
    """One value that differs. `leaf` is a path such as "obs/pos", "rewards" or "end".

    An action and its extra outputs are at the env step of their observation, and a reward at the
    step that paid it. `agent_id` is None for "episode/start", "episode/stop" and "episode/end".
    """

    env_t: int
    agent_id: AgentID
    leaf: str
    a: Any
    b: Any

    def __str__(self) -> str:
        who = "" if self.leaf in _WHOLE_EPISODE else f", agent {self.agent_id!r}"
        return f"env step {self.env_t}{who}, {self.leaf}: {_contrast(self.a, self.b)}"


def _contrast(a: Any, b: Any) -> str:
    """Of two large arrays it shows the element that differs most, which a repr would leave out."""
    x, y = leaves.to_host(a), leaves.to_host(b)
    if all(isinstance(side, np.ndarray) and side.dtype.kind in "biufc" for side in (x, y)):
        if x.shape != y.shape and max(x.size, y.size) > 16:
            return f"shape {x.shape} != shape {y.shape}"
        if x.size > 16:
            unequal = (x != y) & ((x == x) | (y == y))
            with np.errstate(all="ignore"):
                gaps = np.where(unequal, np.abs(x.astype(complex) - y), -1)
            at = tuple(map(int, np.unravel_index(np.argmax(gaps), x.shape)))
            return f"{x[at]} != {y[at]} at {list(at)} ({unequal.sum():,} of {x.size:,} differ)"
    return f"{_text(x)} != {_text(y)}"


def _text(value: Any) -> str:
    def plain(leaf: Any) -> Any:
        small = isinstance(leaf, np.generic | np.ndarray) and leaf.size <= 16
        return leaf.tolist() if small else leaf

    text = repr(map_leaves(plain, value))
    return shorten(" ".join(text.split()) if "\n" in text else text, _MAX_TEXT)


def diff(
    a: Any, b: Any, *, rtol: float = 1e-6, atol: float = 1e-9, limit: int | None = None
) -> list[Difference]:
    """The differences between two episodes, earliest first; an empty list if there are none.

    Observations, infos, actions, extra outputs, rewards and endings are compared. Ids, spaces,
    lookback, violations, dtypes and the kind of storage are not. NaN equals NaN. If either side
    has only RLlib's sums of rewards, sums are compared, at the env step of their action.

    Args:
        a: One episode, or its chunks: anything that `epviz.show` takes.
        b: Likewise.
        rtol: Floats are equal if they differ by at most `atol + rtol * abs(b)`. Ints have no
            tolerance.
        atol: See `rtol`.
        limit: Stops after this many differences.
    """
    return diff_chunks(_one_episode(a, "a"), _one_episode(b, "b"), rtol, atol, limit)


def _one_episode(source: Any, name: str) -> list[MultiAgentEpisode]:
    episodes = episodes_of(source)
    if len(episodes) != 1:
        raise ValueError(f"Expected one episode as `{name}`, got {len(episodes)}. Pick one.")
    return episodes[0]


def diff_chunks(
    a: Chunks,
    b: Chunks,
    rtol: float = 1e-6,
    atol: float = 1e-9,
    limit: int | None = None,
) -> list[Difference]:
    """`diff` for the chunks of two episodes, each in order."""
    if not (0 <= rtol < np.inf and 0 <= atol < np.inf):
        raise ValueError(f"Expected finite tolerances of 0 or more, got {rtol=} and {atol=}.")
    if limit is not None and limit < 1:
        raise ValueError(f"Expected a limit of 1 or more, or None, got {limit}.")
    left, right, comparer = _Side(a), _Side(b), Comparer(rtol, atol)
    windows = [*left.windows, *right.windows]
    summed = any(window.inferred for window in windows)
    streams = [_ranked(iter([found]), found.leaf) for found in _outlines(left, right)]
    for agent in dict.fromkeys(agent for window in windows for agent in window.tracks):
        ours, theirs = left.series(agent, summed), right.series(agent, summed)
        for name in {**ours, **theirs}:
            found = _compare(comparer, agent, name, ours.get(name, _NONE), theirs.get(name, _NONE))
            streams.append(
                _ranked(found, "summed rewards" if summed and name == "rewards" else name)
            )
    merged = heapq.merge(*streams, key=lambda item: item[:2])
    return [difference for _, _, difference in islice(merged, limit)]


def _ranked(found: Iterator[Difference], name: str) -> Iterator[tuple[int, int, Difference]]:
    rank = _ORDER.index(name if name in _ORDER else _EXTRAS)
    return ((difference.env_t, rank, difference) for difference in found)


def _outlines(a: _Side, b: _Side) -> Iterator[Difference]:
    if a.start != b.start:
        yield Difference(min(a.start, b.start), None, "episode/start", a.start, b.start)
    if a.stop != b.stop:
        yield Difference(min(a.stop, b.stop), None, "episode/stop", a.stop, b.stop)
    elif (endings := (_ending(a.windows[-1]), _ending(b.windows[-1])))[0] != endings[1]:
        yield Difference(a.stop, None, "episode/end", *endings)


def _ending(flags: Any) -> Any:
    return " and ".join(f for f in ("terminated", "truncated") if getattr(flags, f)) or ABSENT


class _Series(NamedTuple):
    env_t: NDArray[np.int64]
    values: Column


_NONE = _Series(np.zeros(0, np.int64), Rows())


class _Side:
    """One episode. Chunks that cannot be joined are compared for the steps that they hold."""

    def __init__(self, chunks: Chunks) -> None:
        try:
            chunks = [concat(chunks)]
        except EpisodeError:
            chunks = list(chunks)
        self.windows: list[Window] = []
        for chunk in chunks:
            if not self.windows or chunk.env_t > self.windows[-1].stop:  # Else it is a repeat.
                self.windows.append(copy.copy(chunk).to_numpy()._window)
        self.start, self.stop = self.windows[0].start, self.windows[-1].stop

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
    if summed and not track.t0 and len(track.obs_t) == 1 and track.end is not None:
        return {}  # RLlib has no place for an agent whose first observation is its last.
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
        name = f"{_EXTRAS}/{key}" if key in _ORDER else str(key)
        found[name] = _Series(times[start:acted], column.window(start - offset, len(column)))
    if summed:
        found["rewards"] = _Series(times[first:acted], track.transition_rewards(first, acted))
    else:
        events = window.counted_events(track)
        paid = stamps.to_array(track.reward_t[events.start : events.stop])
        found["rewards"] = _Series(paid, track.rewards.window(events.start, events.stop))
        when = Packed.from_batch(stamps.to_array(track.act_t[first:]), None)
        found["acted_at"] = _Series(times[first:acted], when)
    end = track.end
    if end is not None and len(times) and end.env_t >= window.start and _ending(end) is not ABSENT:
        ended = times[-1:] if summed else np.array([end.env_t])  # RLlib keeps no time for an end.
        found["end"] = _Series(ended, Rows([_ending(end)]))
    return found


def _compare(
    comparer: Comparer, agent: AgentID, name: str, a: _Series, b: _Series
) -> Iterator[Difference]:
    """The differences in one column, in order."""
    if np.array_equal(a.env_t, b.env_t):
        shared, rows_a = a.env_t, np.arange(len(a.env_t))
        rows_b = rows_a
    else:
        shared, rows_a, rows_b = np.intersect1d(a.env_t, b.env_t, True, return_indices=True)

    def in_both() -> Iterator[Difference]:
        for at in comparer.suspects(a.values, rows_a, b.values, rows_b):
            pair = a.values.item(int(rows_a[at])), b.values.item(int(rows_b[at]))
            for found in comparer.values(name, *pair):
                yield Difference(int(shared[at]), agent, *found)

    def only_in(side: _Series, rows: NDArray[np.intp], is_a: bool) -> Iterator[Difference]:
        if len(rows) == len(side.env_t) or name in ("infos", "acted_at"):
            return  # The observation or action that these came with is reported.
        for row in np.delete(np.arange(len(side.env_t)), rows).tolist():
            value = side.values.item(row)
            if name == "rewards" and not any(comparer.values(name, value, np.zeros_like(value))):
                continue  # Not being paid is being paid 0.
            pair = (value, ABSENT) if is_a else (ABSENT, value)
            yield Difference(int(side.env_t[row]), agent, name, *pair)

    parts = in_both(), only_in(a, rows_a, True), only_in(b, rows_b, False)
    return iter(heapq.merge(*parts, key=lambda difference: difference.env_t))
