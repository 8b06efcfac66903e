"""What a view must give, worked out one value at a time from a script's ledger."""

from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import tree
from hypothesis import strategies as st

from epviz import ViewRequirement
from tests.scripts import plain

INITIAL = {"h": np.full(2, -7, np.float32)}


class View(NamedTuple):
    column: str
    offsets: tuple
    fill: Any = None

    def build(self, script):
        """With a space, since an agent that has not acted yet shows no shapes."""
        spaces = {"actions": script_action_space(script), "state": INITIAL, "state/h": INITIAL}
        return ViewRequirement(
            self.column,
            spaces.get(self.column),
            list(self.offsets),
            used_for_compute_actions=self.acts,
            fill=self.fill,
        )

    @property
    def acts(self):
        return max(self.offsets) + (self.column == "new_obs") <= 0


def script_action_space(script):
    vectors = gymnasium.spaces.Box(0, 9999, (2,))
    return vectors if script.vector_actions else gymnasium.spaces.Discrete(9999)


@st.composite
def view_sets(draw, script):
    columns = ["obs", "obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "t"]
    columns += ["infos"] + ["obs/pos", "obs/parts/1"] * script.nested
    if all("state" in keys for keys in script.extra_keys.values()):
        columns += ["state", "state/h"] * 2
    offset = st.sampled_from([-1, 0, -2, -3, -5, 1, 2])
    shifts = st.one_of(
        st.lists(offset, min_size=1, max_size=3),
        st.builds(lambda last, size: range(last - size, last + 1), offset, st.integers(1, 3)),
    )
    views = {}
    for index in range(draw(st.integers(2, 5))):
        column = draw(st.sampled_from(columns))
        fill = None if column == "infos" else draw(st.sampled_from([None, None, 0, None, -1, 0.5]))
        views[f"v{index}"] = View(column, tuple(draw(shifts)), fill)
    return views


def built(views, script):
    return {key: view.build(script) for key, view in views.items()}


def like(value, number):
    return tree.map_structure(lambda _: number, value)


def part(value, column):
    for name in column.split("/")[1:]:
        value = value[int(name) if name.isdigit() else name]
    return value


def row_of(batch, *index):
    """One row of nested arrays, in plain values."""
    if isinstance(batch, dict):
        return {key: row_of(child, *index) for key, child in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(child, *index) for child in batch)
    return plain(batch[index])


def places(batch):
    """Where the numbers of a batch are: "numpy", or the types of torch devices."""
    return {
        leaf.device.type if isinstance(leaf, torch.Tensor) else "numpy"
        for leaf in tree.flatten(list(batch.values()))
        if leaf.dtype != object
    }


class Chunk:
    """An agent within the env steps `start` to `stop`, which a runner cut with a lookback."""

    def __init__(self, ledger, agent, start, stop, lookback):
        self.ledger, self.agent, self.start, self.stop = ledger, agent, start, stop
        self.times = [t for t in ledger.seen[agent] if t <= stop]
        self.steps = [step for step in ledger.transitions(agent) if step.next_env_t <= stop]
        self.own = [step for step in self.steps if step.next_env_t > start]
        alive = [a for a in ledger.seen if not ledger.ended_by(a, start)]
        waiting_since = [t for a in alive if (t := ledger.last_seen(a, start)) is not None]
        self.since = min([start - lookback, *waiting_since])
        self.held = [k for k, t in enumerate(self.times) if t >= self.since]

    def _recorded(self, column, k, env_t):
        name, ledger = column.split("/")[0], self.ledger
        if name in ("obs", "infos"):
            return part(ledger.seen[self.agent][self.times[k]][name == "infos"], column)
        if name == "t":
            return k
        if name in ("terminateds", "truncateds"):
            last = k == len(self.times) - 2 and ledger.ended_by(self.agent, env_t)
            return last and ledger.ends[self.agent][1 + (name == "truncateds")]
        step = self.steps[k]
        return part({"actions": step.action, "rewards": step.reward, **step.extras}[name], column)

    def _zeros(self, column):
        script, agent = self.ledger.script, self.agent
        shaped = {"obs": script.observation(agent, 0), "actions": script.action(agent, 0)}
        example = {**shaped, "state": INITIAL, "infos": {}}.get(column.split("/")[0], 0)
        return like(part(plain(example), column), 0)

    def value(self, view, agent_t, offset, acting):
        """`(value, origin, the agent step that it needs)`."""
        column, k = view.column, agent_t + offset
        if column == "new_obs":
            column, k = "obs", k + 1
        name, zeros = column.split("/")[0], self._zeros(column)
        blank = part(plain(INITIAL), column) if name == "state" else zeros
        env_t = self.times[agent_t] if acting else self.stop
        newest = (agent_t if acting else len(self.times) - 1) - (name not in ("obs", "infos", "t"))
        if k < 0 and view.fill is not None:
            return like(zeros, view.fill), "padding", None
        if k < 0 and name not in ("obs", "infos"):
            return blank, "padding", None
        if k > newest and k >= 0:
            if acting or not self.ledger.ended_by(self.agent, self.stop):
                return blank, "not known yet", None
            return like(zeros, view.fill or 0), "padding", None
        if max(k, 0) not in self.held and name != "t":
            return zeros, "missing", max(k, 0)
        first = self.own[0].agent_t if self.own else len(self.times) - 1
        origin = "padding" if k < 0 else "lookback" if k < first and name != "t" else "recorded"
        return self._recorded(column, max(k, 0), env_t), origin, max(k, 0)

    def row(self, view, agent_t, acting):
        """The values at each offset, their origins, and the oldest agent step that is lost."""
        found = [self.value(view, agent_t, offset, acting) for offset in view.offsets]
        lost = min((k for _, origin, k in found if origin == "missing"), default=None)
        return [value for value, _, _ in found], [origin for _, origin, _ in found], lost


def at_offsets(column, view, *index):
    """What a view gave in one row, as a list with a value for each offset."""
    if len(view.offsets) == 1:
        return [row_of(column, *index)]
    return [row_of(column, *index, k) for k in range(len(view.offsets))]
