"""An episode as a grid of cells, and what the engine makes of it. Edits give a new script."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from epviz.engine import MultiAgentEpisode
from epviz.wording import about

MAX_STEPS, MAX_AGENTS = 24, 8
ACTION_BASE = 100
TERMINATED, TRUNCATED = "T", "X"
_CELL = re.compile(r"(o)?([+-]\d{1,9}(?:\.\d+)?)?([TX])?")
_CYCLES: dict[str, tuple[Any, ...]] = {
    "observes": (False, True),
    "reward": (None, 1, 2, 4, -1),
    "end": ("", TERMINATED, TRUNCATED),
}


class Square(NamedTuple):
    """What the env does for one agent at one env step."""

    observes: bool = False
    reward: float | None = None
    end: str = ""


class Problem(NamedTuple):
    agent: Hashable
    env_t: int
    message: str


@dataclass(frozen=True)
class Script:
    """`rows[agent][env_t]` is a cell. Env step 0 is the reset."""

    rows: Mapping[Hashable, tuple[Square, ...]]
    cuts: tuple[int, ...] = ()
    lookback: int = 1

    @property
    def steps(self) -> int:
        return len(next(iter(self.rows.values()))) - 1

    def cycled(self, agent: Hashable, env_t: int, part: str) -> Script:
        """With the next value of one part of a cell."""
        row, values = list(self.rows[agent]), _CYCLES[part]
        now = getattr(row[env_t], part)
        following = values[(values.index(now) + 1) % len(values) if now in values else 0]
        row[env_t] = row[env_t]._replace(**{part: following})
        return replace(self, rows={**self.rows, agent: tuple(row)})

    def resized(self, steps: int) -> Script:
        steps = min(max(steps, 1), MAX_STEPS)
        rows = {agent: (*row, *[Square()] * steps)[: steps + 1] for agent, row in self.rows.items()}
        return replace(self, rows=rows, cuts=tuple(cut for cut in self.cuts if cut < steps))

    def with_agent(self) -> Script:
        if len(self.rows) >= MAX_AGENTS:
            return self
        names = (f"agent {number}" for number in itertools.count(len(self.rows) + 1))
        name = next(name for name in names if name not in self.rows)
        return replace(self, rows={**self.rows, name: (Square(True), *[Square()] * self.steps)})

    def without(self, agent: Hashable) -> Script:
        rows = {name: row for name, row in self.rows.items() if name != agent}
        return replace(self, rows=rows or self.rows)

    def with_cut_at(self, env_t: int) -> Script:
        """Removes the cut that is there, or else moves the nearest one there."""
        nearest = min(self.cuts, key=lambda cut: abs(cut - env_t), default=None)
        kept = {*self.cuts} - {nearest}
        return replace(self, cuts=tuple(sorted(kept if nearest == env_t else {*kept, env_t})))

    def with_another_cut(self, before: int) -> Script:
        free = [env_t for env_t in range(1, before) if env_t not in self.cuts]
        return replace(self, cuts=tuple(sorted([*self.cuts, *free[len(free) // 2 :][:1]])))


def parse(rows: Mapping[Any, str], cuts: int | Iterable[int] = (), lookback: int = 1) -> Script:
    """Reads rows such as `"o . +2 o+1T"`. Short rows are filled with empty cells."""
    if not isinstance(rows, Mapping) or not all(isinstance(row, str) for row in rows.values()):
        raise TypeError(f'Expected a text for each agent, as in {{"a": "o . o+1"}}, got {rows!r}.')
    if not 1 <= len(rows) <= MAX_AGENTS or "__all__" in rows:
        raise ValueError(f"Expected 1 to {MAX_AGENTS} agents, none `__all__`, got {list(rows)}.")
    cells = {
        agent: tuple(_cell(word, agent, env_t) for env_t, word in enumerate(row.split()))
        for agent, row in rows.items()
    }
    steps = max(map(len, cells.values())) - 1
    if not 1 <= steps <= MAX_STEPS:
        raise ValueError(f"Expected 2 to {MAX_STEPS + 1} cells in a row, got {steps + 1}.")
    at = sorted(set(map(operator.index, cuts if isinstance(cuts, Iterable) else [cuts])))
    if not all(0 < cut < steps for cut in at):
        raise ValueError(f"Expected cuts after env step 0 and before env step {steps}, got {at}.")
    if not 0 <= operator.index(lookback) <= MAX_STEPS:
        raise ValueError(f"Expected a lookback of 0 to {MAX_STEPS}, got {lookback}.")
    filled = {agent: (*row, *[Square()] * (steps + 1 - len(row))) for agent, row in cells.items()}
    return Script(filled, tuple(at), lookback)


def _cell(word: str, agent: Hashable, env_t: int) -> Square:
    if word == ".":
        return Square()
    found = _CELL.fullmatch(word)
    if found is None:
        form = "`.`, or any of `o`, a signed reward, and `T` or `X`, in this order"
        raise ValueError(about(agent, env_t, f"expected {form}, got {word!r}."))
    seen, paid, end = found.groups()
    if env_t == 0 and (paid or end):
        raise ValueError(about(agent, 0, f"a reset only gives observations, got {word!r}."))
    return Square(bool(seen), float(paid) if paid else None, end or "")


def play(script: Script) -> tuple[MultiAgentEpisode, list[Problem]]:
    """Records a script as `epviz.record` would: what breaks the protocol is set aside.

    An observation is its env step, and the action on it is `ACTION_BASE` more.
    """
    episode, problems = MultiAgentEpisode("sandbox"), []
    acting = [agent for agent, row in script.rows.items() if row[0].observes]
    episode.add_env_reset(observations=dict.fromkeys(acting, 0))
    joined, ended = set(acting), set()
    for env_t in range(1, script.steps + 1):
        cells = {agent: row[env_t] for agent, row in script.rows.items() if row[env_t] != Square()}
        if episode.is_done:
            text = (
                f"the episode ended at env step {episode.env_t}, when its last agent finished, so "
                "this step never happens. Clear this cell, or keep an agent going."
            )
            problems += [Problem(agent, env_t, about(agent, env_t, text)) for agent in cells]
            continue
        seen = [agent for agent, cell in cells.items() if cell.observes]
        paid = {agent: float(c.reward) for agent, c in cells.items() if c.reward is not None}
        joined |= {*seen, *paid}
        ends = {agent: cell.end for agent, cell in cells.items() if cell.end}
        for agent in ends:
            if agent in ended or agent not in joined:
                why = "it has already finished" if agent in ended else "it has not joined yet"
                text = f"cannot end, as {why}. Clear this ending."
                problems.append(Problem(agent, env_t, about(agent, env_t, text)))
        episode._record_step(
            observations=dict.fromkeys(seen, env_t),
            actions=dict.fromkeys(acting, ACTION_BASE + env_t - 1),
            rewards={agent: 0.0 for agent in acting if agent in seen} | paid,
            terminateds={agent: end == TERMINATED for agent, end in ends.items()},
            truncateds={agent: end == TRUNCATED for agent, end in ends.items()},
        )
        ended |= ends.keys() & joined
        acting = [agent for agent in seen if agent not in ended]
    problems += [Problem(v.agent_id, v.env_t, v.message) for v in episode.violations]
    return episode, sorted(problems, key=lambda problem: problem.env_t)


def chunks_of(script: Script, episode: MultiAgentEpisode) -> list[MultiAgentEpisode]:
    """A cut at or after the episode's end has nothing to cut."""
    return episode.split([cut for cut in script.cuts if cut < len(episode)], script.lookback)
