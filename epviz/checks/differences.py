"""`diff`: where two episodes differ, by env step, agent and leaf."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.checks.comparing import ABSENT, Comparer, contrast
from epviz.checks.findings import lives_by_agent
from epviz.engine import EpisodeError, MultiAgentEpisode, concat
from epviz.engine.chunks import Chunks
from epviz.engine.columns import Column, Packed, Rows
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, ChunkView, Ints, Values
from epviz.io.formats.capture import MODEL_ACTIONS
from epviz.sources import episodes_of

_EXTRAS = "extra_model_outputs"
# As things happen within an env step. Extra outputs go by their own names.
_ORDER = (
    *("episode/start", "rewards", "obs", "infos", "end", "episode/end", "episode/stop"),
    *("actions", "acted_at", _EXTRAS, "summed rewards"),
)
_WHOLE_EPISODE = ("episode/start", "episode/end", "episode/stop")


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
        return f"env step {self.env_t}{who}, {self.leaf}: {contrast(self.a, self.b)}"


def diff(
    a: Any, b: Any, *, rtol: float = 1e-6, atol: float = 1e-9, limit: int | None = None
) -> list[Difference]:
    """The differences between two episodes, earliest first; an empty list if there are none.

    Observations, infos, actions, extra outputs, rewards and endings are compared. Ids, spaces,
    lookback, violations, dtypes and the kind of storage are not. NaN equals NaN. If either side
    has only RLlib's sums of rewards, sums are compared, at the env step of their action. Against
    RLlib's chunks, a capture's actions are the model's, from before they were rescaled or clipped.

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
    a: Chunks, b: Chunks, rtol: float, atol: float, limit: int | None
) -> list[Difference]:
    """`diff` for the chunks of two episodes, each in order."""
    if not (0 <= rtol < np.inf and 0 <= atol < np.inf):
        raise ValueError(f"Expected finite tolerances of 0 or more, got {rtol=} and {atol=}.")
    if limit is not None and limit < 1:
        raise ValueError(f"Expected a limit of 1 or more, or None, got {limit}.")
    left, right, comparer = _joined(a), _joined(b), Comparer(rtol, atol)
    summed = any(chunk.inferred for chunk in left + right)
    streams = [_ranked(iter([found]), found.leaf) for found in _outlines(left, right)]
    sides = lives_by_agent(left), lives_by_agent(right)
    for agent in sides[0] | sides[1]:
        ours, theirs = (_series(side.get(agent, []), summed) for side in sides)
        for true, other, chunks in ((ours, theirs, right), (theirs, ours, left)):
            # RLlib's chunks hold the model's action, not the rescaled or clipped one of the env.
            if chunks[0].provenance.by_rllib and MODEL_ACTIONS in true.keys() - other.keys():
                true["actions"] = true.pop(MODEL_ACTIONS)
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


def _joined(chunks: Chunks) -> list[ChunkView]:
    """One episode, as arrays. Chunks that cannot be joined are compared for the steps they hold."""
    with suppress(EpisodeError):
        chunks = [concat(chunks)]
    views: list[ChunkView] = []
    for chunk in chunks:
        if not views or chunk.env_t > views[-1].stop:  # Else it is a repeat.
            views.append(ChunkView(copy.copy(chunk).to_numpy()))
    return views


def _outlines(a: list[ChunkView], b: list[ChunkView]) -> Iterator[Difference]:
    if len(set(starts := (a[0].start, b[0].start))) > 1:
        yield Difference(min(starts), None, "episode/start", *starts)
    if len(set(stops := (a[-1].stop, b[-1].stop))) > 1:
        yield Difference(min(stops), None, "episode/stop", *stops)
    elif len(set(endings := (_ending(a[-1]), _ending(b[-1])))) > 1:
        yield Difference(stops[0], None, "episode/end", *endings)


def _ending(flags: Any) -> Any:
    return " and ".join(f for f in ("terminated", "truncated") if getattr(flags, f)) or ABSENT


class _Series(NamedTuple):
    env_t: Ints
    values: Column


_NONE = _Series(np.zeros(0, np.int64), Rows())


def _series(lives: list[AgentView], summed: bool) -> dict[str, _Series]:
    """Each column of an agent, over all its chunks."""
    merged: dict[str, _Series] = {}
    for name, (env_t, values) in (pair for life in lives for pair in _series_of(life, summed)):
        if name in merged and len(env_t):  # The later chunk knows more of a shared step.
            kept = int(np.searchsorted(merged[name].env_t, env_t[0]))
            earlier = merged[name].values.window(0, kept)
            earlier.join(values)
            env_t, values = np.append(merged[name].env_t[:kept], env_t), earlier
        if len(env_t):
            merged[name] = _Series(env_t, values)
    return merged


def _series_of(life: AgentView, summed: bool) -> Iterator[tuple[str, _Series]]:
    if summed and life.held == range(1) and life.end is not None:
        return  # RLlib has no place for an agent whose first observation is its last.
    first = min(life.steps.start, life.held.stop) if life.crossing is None else life.crossing
    columns: dict[str, Values] = {"actions": life.actions}
    if not life.pruned:
        columns |= {"obs": life.observations, "infos": life.infos}
    for key, values in life.outputs.items():
        columns[f"{_EXTRAS}/{key}" if key in _ORDER else str(key)] = values
    times, acted = life.observed_at(range(first, life.held.stop)), range(first, life.acted.stop)
    for name, values in columns.items():
        steps = values.steps
        column, lacking = values.column(first, steps.stop), max(steps.start - first, 0)
        yield name, _Series(times[lacking : lacking + len(column)], column)
    if summed:
        yield "rewards", _Series(times[: len(acted)], life.rewards(acted.start, acted.stop))
    else:
        paid, when = life.counted, Packed.from_batch(life.acted_at(acted), None)
        yield "rewards", _Series(paid.env_t, paid.column())
        yield "acted_at", _Series(times[: len(acted)], when)
    end = life.end
    if end and life.held and end.env_t >= life.chunk.start and _ending(end) is not ABSENT:
        ended = life.env_t(life.held[-1]) if summed else end.env_t  # RLlib keeps no time for it.
        yield "end", _Series(np.array([ended]), Rows([_ending(end)]))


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
