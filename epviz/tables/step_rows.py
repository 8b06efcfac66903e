"""The table of steps, a column at a time: each complete transition of each agent is a row."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from epviz.checks.digest import (
    MAX_COMPONENTS,
    MAX_LEAVES,
    host_leaves,
    own_steps,
    scalars_in,
    stamp_of,
)
from epviz.checks.distributions import choices_of
from epviz.checks.fed_steps import VALUE_OUTPUTS, FedSteps
from epviz.checks.findings import lives_by_agent
from epviz.checks.ledger import distinct
from epviz.engine.chunks import Chunk
from epviz.engine.leaves import is_object, to_host
from epviz.engine.sums import amounts
from epviz.engine.values import map_leaves, path_text
from epviz.engine.view import AgentView, ChunkView, Values
from epviz.rollouts.places import place_of
from epviz.sources import EpisodeRecord
from epviz.tables.frames import FLAG, REAL, TEXT, WHOLE, Cells, cells_of, joined
from epviz.tables.outcome_rows import plain_id

MAX_SPREAD = 64
"""An observation's leaf has a column for each number up to so many, and else one of arrays."""

_STORED = {
    "value": VALUE_OUTPUTS,
    "advantage": ("advantages",),
    "value_target": ("value_targets",),
}
"""Where no Learner was seen, the outputs that hold the same. The first that is there counts."""

STEP_COLUMNS = {
    "episode_id": TEXT,
    "agent_id": TEXT,
    "module_id": TEXT,
    "env_t": WHOLE,
    "agent_t": WHOLE,
    "action": WHOLE,
    **dict.fromkeys(("reward", "logp", "entropy", "value", "advantage", "value_target"), REAL),
    "trained": WHOLE,
    "terminated": FLAG,
    "truncated": FLAG,
    "trial": TEXT,
    "iteration": WHOLE,
}


class StepRows:
    """Gives an episode's rows, by env step and then by agent.

    Args:
        observations: True for all leaves of the observations, or the paths of some.

    Attributes:
        leaves: The paths of the observations' leaves that it has come across.
    """

    def __init__(self, observations: bool | Collection[str] = False) -> None:
        self._all = observations is True
        self._wanted = () if isinstance(observations, bool) else observations
        self.leaves: dict[str, None] = {}

    def __call__(self, record: EpisodeRecord, trial: str | None) -> Cells:
        """`trial` is for an episode that has none."""
        chunks, fed = record.own, FedSteps(record)
        views = [view for _, view in distinct(list(map(ChunkView, chunks)))]
        lives = lives_by_agent(views).values()
        parts = (part for agent in lives for part in own_steps(agent))
        cells = joined([_cells(*part, fed) | dict(self._observations(*part)) for part in parts])
        if record.pairing and record.handed_on:
            cells = _with_stored(cells, record.handed_on)
        order = np.argsort(cells.get("env_t", ()), kind="stable").tolist()
        stamp = stamp_of(chunks)
        same = {
            "episode_id": str(chunks[0].id_),
            "trial": stamp.trial or trial,
            "iteration": stamp.iteration,
        }
        ordered = {name: [values[at] for at in order] for name, values in cells.items()}
        return {name: [value] * len(order) for name, value in same.items()} | ordered

    @property
    def missing(self) -> list[str]:
        """The paths that were asked for, and that no observation had."""
        return [path for path in self._wanted if not any(_under(x, path) for x in self.leaves)]

    def _observations(self, life: AgentView, steps: range) -> Iterator[tuple[str, list[Any]]]:
        if not (self._all or self._wanted):
            return
        for keys, leaf in host_leaves(life.observations, steps, MAX_LEAVES if self._all else None):
            self.leaves[path := path_text(*keys)] = None
            if self._all or any(_under(path, wanted) for wanted in self._wanted):
                name = path_text("observation", *keys)
                if leaf[0:1].size > MAX_SPREAD:
                    yield name, list(leaf)
                else:
                    yield from _spread(name, leaf)


def _cells(life: AgentView, steps: range, fed: FedSteps | None) -> Cells:
    # An agent that ends while an action is waiting has not ended after the step before that.
    size, end = len(steps), life.end if steps.stop == life.acted.stop else None
    cells: Cells = {
        "agent_id": [plain_id(life.id)] * size,
        "module_id": [plain_id(life.module_id)] * size,
        "env_t": life.observed_at(steps).tolist(),
        "agent_t": list(steps),
        "reward": amounts(life.rewards(steps.start, steps.stop), range(size)).tolist(),
        **dict(_actions(life.actions, steps)),
    }
    for flag in ("terminated", "truncated"):
        cells[flag] = [False] * (size - 1) + [end is not None and bool(getattr(end, flag))]
        if end is not None and (place := place_of(life.episode)) and not place.ending_known:
            cells[flag][-1] = None
    for key, output in life.outputs.items():
        held = range(max(steps.start, output.steps.start), steps.stop)
        for keys, leaf in host_leaves(output, held):
            if not is_object(leaf) and leaf.size == len(leaf):
                values = [None] * (size - len(held)) + leaf.ravel().tolist()
                cells[path_text("outputs", key, *keys)] = values
    if "outputs/action_logp" in cells:
        cells["logp"] = cells.pop("outputs/action_logp")
    if (choices := choices_of(life, steps)) is not None:
        before, after = choices.steps.start - steps.start, steps.stop - choices.steps.stop
        cells["entropy"] = [None] * before + choices.entropy().tolist() + [None] * after
    for name, keys in _STORED.items():
        if found := [key for key in keys if f"outputs/{key}" in cells]:
            cells[name] = cells[f"outputs/{found[0]}"]
    if fed:
        times = fed.times(life, steps).tolist()
        cells["trained"] = [None if math.isnan(n) else int(n) for n in times]
        for name in _STORED:
            if not np.isnan(numbers := fed.numbers(name, life, steps)).all():
                cells[name] = numbers.tolist()
    infos = life.infos.column(steps.start, steps.stop).rows()
    cells |= cells_of([dict(scalars_in("info", info)) if info else {} for info in infos])
    return cells


def _with_stored(cells: Cells, buffered: Sequence[Chunk]) -> Cells:
    """The true steps, with what only the trainer's buffer has of each."""
    lives = (life for chunk in buffered for life in ChunkView(chunk).agents.values())
    stored = joined([_cells(life, life.steps, None) for life in lives])
    rows = {
        key: row for row, key in enumerate(zip(stored["agent_id"], stored["agent_t"], strict=True))
    }
    found = [rows.get(key) for key in zip(cells["agent_id"], cells["agent_t"], strict=True)]
    names = (n for n in stored if n in ("logp", "entropy", *_STORED) or n.startswith("outputs/"))
    return {n: [None if row is None else stored[n][row] for row in found] for n in names} | cells


def _under(path: str, wanted: str) -> bool:
    return f"{path}/".startswith(f"{wanted}/")


def _actions(actions: Values, steps: range) -> Iterator[tuple[str, list[Any]]]:
    """The action whole. One that has several numbers also gets a column for each."""
    leaves = list(host_leaves(actions, steps))
    for keys, leaf in leaves:
        if leaf[0:1].size <= MAX_COMPONENTS:
            yield from _spread(path_text("action", *keys), leaf)
    if leaves and (leaves[0][0] or leaves[0][1][0:1].size != 1):
        yield "action", [map_leaves(_plain, actions[step]) for step in steps]


def _spread(name: str, leaf: Any) -> Iterator[tuple[str, list[Any]]]:
    if leaf.size == len(leaf):
        values = leaf.ravel().tolist()
        yield name, list(map(_plain, values)) if is_object(leaf) else values
    else:
        for at in np.ndindex(leaf.shape[1:]):
            yield path_text(name, *at), leaf[:, *at].tolist()


def _plain(value: Any) -> Any:
    value = to_host(value)
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
