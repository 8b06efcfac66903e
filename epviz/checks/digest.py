"""The few numbers of an episode that a run's tables, charts and lists are made of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from operator import contains, itemgetter
from typing import Any, NamedTuple

import numpy as np

from epviz.checks.distributions import choices_of
from epviz.checks.fed_steps import FedSteps, env_steps_in
from epviz.checks.findings import lives_by_agent
from epviz.checks.ledger import distinct
from epviz.engine.chunks import Chunk, Chunks
from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.sums import net
from epviz.engine.values import NUMBERS, leaves_with_paths, path_text
from epviz.engine.view import AgentView, ChunkView, End, Values
from epviz.io.formats.capture import settings_of
from epviz.io.trained import Floats
from epviz.rollouts.places import place_of

MAX_COMPONENTS = 8
"""Of an action that is a vector. Further ones are left out."""
MAX_LEAVES = 257
"""Of each level of an info or a model output: one more than a table takes, so that it warns."""
_PLAIN = frozenset((int, float, bool, str))
_sum = np.add.reduce


class Stamp(NamedTuple):
    """Where in its run an episode began. Each field is None if the source does not say."""

    trial: str | None = None
    iteration: int | None = None
    weights_version: int | None = None
    time: float | None = None  # In seconds since 1970.
    runner: int | None = None
    evaluation: bool | None = None


class Learning(NamedTuple):
    """Each is None where it was not seen."""

    entropy: float | None = None  # The mean over the steps.
    explained_variance: float | None = None  # Of the value targets by the values, from -1 to 1.
    trained: float | None = None  # The share of the steps whose fate is known.


class AgentDigest(NamedTuple):
    agent_id: AgentID
    module_id: Any
    length: int  # Its complete transitions.
    total_reward: float  # All that it was paid.
    ending: str
    scalars: dict[str, Any]  # By column: "info/x", "last_info/x", "outputs/x" and "action/x".
    actions: dict[str, int]  # How often it took each discrete action, such as "3" or "move=3".
    learning: Learning = Learning()
    # To pool explained variance: the count, then the sum and the sum of squares of the value
    # targets, and those of their errors.
    fit: tuple[float, ...] = ()
    # How many of its steps a train batch held, and of how many the fate was not seen.
    fates: tuple[int, int] = (0, 0)


class Digest(NamedTuple):
    length: int  # In env steps.
    total_reward: float
    ending: str
    agents: list[AgentDigest]
    learning: Learning = Learning()
    frames: int = 0  # How many of its env steps have one, the reset included.


def stamp_of(chunks: Chunks) -> Stamp:
    s = settings_of(chunks[0])
    evaluation = s.evaluation if s.captured else None
    return Stamp(s.trial, s.iteration, s.weights_version, s.time, s.worker_index, evaluation)


def digest_of(chunks: Chunks, fed: FedSteps | None = None) -> Digest:
    """Steps that several of the chunks hold count once."""
    views = [view for _, view in distinct(list(map(ChunkView, chunks)))]
    everyone = lives_by_agent(views).values()
    owned = [list(own_steps(lives)) for lives in everyone]
    parts = [[_learnt(*part, fed) for part in own] for own in owned]
    agents = list(map(_agent, everyone, owned, parts))
    learning = agents[0].learning if len(agents) == 1 else _learning(list(chain(*parts)))
    length = env_steps_in((view.start, view.stop) for view in views)
    returns = [agent.total_reward for agent in agents]
    total = net(sum(returns) + 0.0, lambda: returns)
    frames = len({env_t for view in views for env_t, _ in view.film if env_t >= view.start})
    return Digest(length, total, _ending(views[-1], chunks[0]), agents, learning, frames)


def _learnt(life: AgentView, steps: range, fed: FedSteps | None) -> dict[str, Floats]:
    found = {} if (choices := choices_of(life, steps)) is None else {"entropy": choices.entropy()}
    if fed:
        times = fed.times(life, steps)
        value, target = (fed.numbers(name, life, steps) for name in ("value", "value_target"))
        known = np.isfinite(value) & np.isfinite(target)
        found["trained"] = np.sign(times[times >= 0])
        found |= {"value": value[known], "target": target[known]}
    return found


def _learning(parts: list[dict[str, Floats]]) -> Learning:
    if not any(parts):
        return Learning()

    def pooled(name: str) -> Floats:
        own = [part[name] for part in parts if name in part] or [np.zeros(0)]
        return own[0] if len(own) == 1 else np.concatenate(own)

    def mean(values: Floats) -> float | None:
        return float(_sum(values, None, float)) / len(values) if len(values) else None

    explained = None
    if len(target := pooled("target")) and (spread := float(target.var())) > 1e-12:
        explained = max(1 - float((target - pooled("value")).var()) / spread, -1.0)
    return Learning(mean(pooled("entropy")), explained, mean(pooled("trained")))


def _fit(parts: list[dict[str, Floats]]) -> tuple[float, ...]:
    pairs = [(p["target"], p["target"] - p["value"]) for p in parts if "target" in p]
    sums = [(len(t), t.sum(), t @ t, e.sum(), e @ e) for t, e in pairs if len(t)]
    return tuple(float(sum(column)) for column in zip(*sums, strict=True))


def own_steps(lives: Sequence[AgentView]) -> Iterator[tuple[AgentView, range]]:
    """An agent's complete transitions in each of its chunks, without those of an earlier one.

    One that fell between two slices goes with the second: it happened, though neither owns it.
    """
    reached = None
    for life in lives:
        steps = life.steps
        if life is not lives[0] and life.crossing is not None and life.crossing in life.acted:
            steps = range(life.crossing, life.held.stop - 1)
        if steps and reached is not None:
            steps = range(max(steps.start, int(life.next_steps([reached])[0])), steps.stop)
        if steps:
            reached = life.env_t(steps.stop)
            yield life, steps


def host_leaves(
    values: Values, steps: range, width: int | None = MAX_LEAVES
) -> Iterable[tuple[tuple[Any, ...], Any]]:
    """Each leaf of some steps' values with its keys, as a numpy array with a row for each step."""
    if not steps:
        return ()
    if (array := values.array(steps.start, steps.stop)) is not None:
        return (((), array),)
    if values.packed and _is_meta(values):
        return ()
    return leaves_with_paths(values.on_host(steps.start, steps.stop), width=width)


def _is_meta(values: Values) -> bool:
    return getattr(getattr(values.column(0, 0), "device", None), "type", None) == "meta"


def scalars_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The numbers, flags and texts in nested dicts, as plain values under their column's name."""
    kind = type(value)
    if kind is int and value.bit_length() > 1000:  # An id or a hash, which no float holds.
        yield name, hex(value)
    elif kind in NUMBERS or isinstance(value, str):
        yield name, value.item() if isinstance(value, np.generic) else value
    elif isinstance(value, dict):
        for key, _ in zip(value, range(MAX_LEAVES), strict=False):
            yield from scalars_in(f"{name}/{key}", value[key])
    elif getattr(value, "shape", None) in ((), (1,)) and not getattr(value, "is_meta", False):
        yield from scalars_in(name, to_host(value).item())


def _ending(end: End | ChunkView | None, chunk: Chunk) -> str:
    if end is None or not (end.terminated or end.truncated):
        return "unfinished"
    if (place := place_of(chunk)) and not place.ending_known:
        return "done"
    return "terminated" if end.terminated else "truncated"


def _agent(
    lives: list[AgentView], owned: list[tuple[AgentView, range]], parts: list[dict[str, Floats]]
) -> AgentDigest:
    sums: dict[str, tuple[float, int]] = {}
    actions: dict[str, int] = {}

    def add(name: str, total: Any, count: int) -> None:
        before = sums.get(name, (0.0, 0))
        sums[name] = before[0] + float(total), before[1] + count

    length = 0
    for life, steps in owned:
        length += len(steps)
        for name, column in _components(life.actions, steps):
            if column.dtype.kind == "f":
                add(path_text("action", *name), _sum(column, None, float), len(column))
                continue
            prefix = f"{path_text(*name)}=" if name else ""
            for action, times in Counter(column.tolist()).items():
                text = f"{prefix}{action}"
                actions[text] = actions.get(text, 0) + times
        for key, output in life.outputs.items():
            for keys, leaf in host_leaves(output, steps):
                if leaf.size == len(leaf) and not leaf.dtype.hasobject:
                    add(path_text("outputs", key, *keys), _sum(leaf, None, float), len(leaf))
    last, paid, reached, end = {}, 0.0, None, None
    for life in lives:
        chunk = life.chunk
        since = chunk.start if reached is None else max(chunk.start, reached)
        paid += life.payments.between(since, None).total()
        seen = life.steps_within(since + (reached == since), chunk.stop)
        if infos := list(filter(None, life.infos.column(seen.start, seen.stop).rows())):
            for path, values in _scalar_columns("info", infos):
                last[f"last_{path}"] = values[-1]
                if numbers := _without_text(values):
                    add(path, sum(numbers, 0.0), len(numbers))
        reached, end = chunk.stop, life.end or end
    means = {name: total / count for name, (total, count) in sums.items()}
    known = [part["trained"] for part in parts if "trained" in part]
    fates = int(sum(map(np.count_nonzero, known))), length - sum(map(len, known))
    ending = _ending(end, lives[0].episode)
    facts = length, paid, ending, means | last, actions, _learning(parts), _fit(parts), fates
    return AgentDigest(lives[0].id, lives[-1].module_id, *facts)


def _scalar_columns(name: str, rows: list[Any]) -> Iterable[tuple[str, list[Any]]]:
    """What `scalars_in` finds in some rows, by column. Rows that are alike are taken together."""
    kinds = set(map(type, rows))
    if int in kinds and any(type(row) is int and row.bit_length() > 1000 for row in rows):
        kinds = {object}
    if kinds <= _PLAIN:
        return [(name, rows)]
    if len(kinds) == 1 and kinds <= NUMBERS:
        return [(name, np.array(rows).tolist())]
    if kinds == {dict} and len(keys := dict.fromkeys(chain.from_iterable(rows))) <= MAX_LEAVES:
        found: list[tuple[str, list[Any]]] = []
        for key in keys:
            having = compress(rows, map(contains, rows, repeat(key)))
            found += _scalar_columns(f"{name}/{key}", list(map(itemgetter(key), having)))
        return found
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for path, value in scalars_in(name, row):
            columns.setdefault(path, []).append(value)
    return columns.items()


def _without_text(values: list[Any]) -> list[Any]:
    if not any(issubclass(kind, str) for kind in set(map(type, values))):
        return values
    return [value for value in values if not isinstance(value, str)]


def _components(actions: Values, steps: range) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for keys, leaf in host_leaves(actions, steps):
        if leaf.dtype.kind not in "biuf":
            continue
        if leaf.ndim == 1:
            yield keys, leaf
        else:
            rows = leaf.reshape(len(leaf), -1)
            for at in range(min(rows.shape[1], MAX_COMPONENTS)):
                yield (*keys, at) if rows.shape[1] > 1 else keys, rows[:, at]
