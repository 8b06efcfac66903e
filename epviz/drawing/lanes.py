"""The lanes of a list of chunks: one for each agent in each chunk. All steps are absolute."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from epviz.checks.findings import Finding
from epviz.drawing.labels import agent_names, require_among
from epviz.drawing.learnt import Learnt
from epviz.engine import Hanging, MultiAgentEpisode, Violation
from epviz.engine.chunks import Chunks
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.view import AgentView, ChunkView, agents_in
from epviz.io.discovery import natural_order
from epviz.sources import EpisodeRecord

BUFFER_CHUNK = "trainer's buffer, chunk"


@dataclass(frozen=True, eq=False)
class Lane:
    """One agent in one chunk. It has a cell for each env step from `first` to `last`."""

    chunk: int
    agent: Hashable
    name: str
    episode: MultiAgentEpisode
    view: ChunkView
    life: AgentView
    first: int
    last: int
    signals: dict[str, Any] = field(default_factory=dict, repr=False)  # Those read so far.

    def has(self, env_t: int) -> bool:
        return self.first <= env_t <= self.last

    def nearest(self, env_t: int) -> int:
        """The env step of the cell that is closest to `env_t`."""
        return max(self.first, min(env_t, self.last))

    @cached_property
    def module(self) -> str:
        """The module id as text, or "" for RLlib's default, which says nothing."""
        return "" if self.life.module_id in (None, DEFAULT_MODULE_ID) else str(self.life.module_id)

    @cached_property
    def hanging_begin(self) -> Hanging | None:
        return self.life.hanging_begin

    @cached_property
    def hanging_end(self) -> Hanging | None:
        return self.life.hanging_end

    @property
    def unseen_at_start(self) -> bool:
        """Whether the agent had not observed by the left edge, so that early pay is orphaned."""
        return self.life.last_step_by(self.view.start) is None

    @cached_property
    def rewards(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Gains, losses and rewards that are not finite: their env steps, and their running sums.

        Built once, so that any later binned view costs its bins and not its steps.
        """
        paid = self.life.payments
        env_t, amounts = paid.env_t, paid.amounts
        finite = np.isfinite(amounts)
        kinds = {"gain": finite & (amounts > 0), "loss": finite & (amounts < 0), "odd": ~finite}
        return {
            kind: (times, np.concatenate([[0.0], np.where(finite, amounts, 0)[chosen].cumsum()]))
            for kind, chosen in kinds.items()
            if len(times := env_t[chosen])
        }

    @property
    def reward_times(self) -> list[np.ndarray]:
        """The env steps of all rewards other than 0, as several sorted arrays."""
        return [env_t for env_t, _ in self.rewards.values()]

    @cached_property
    def gaps(self) -> np.ndarray:
        """The env steps at which a run of skipped steps begins."""
        seen = self.life.observed_at()
        if not len(seen) or seen[0] > self.first:
            seen = np.concatenate([[self.first - 1], seen])
        starts: np.ndarray = seen[np.diff(seen, append=self.last + 1) > 1] + 1
        return starts[starts >= self.first]


class Beneath(NamedTuple):
    """Chunks that are drawn under the others for comparison, and what both groups are called."""

    chunks: Chunks = ()
    name: str = "RLlib's chunk"
    name_above: str = "true episode"
    is_another: bool = False  # Another episode, rather than what RLlib made of this one.
    findings: Sequence[Finding] | None = None  # Those of the replay that made these chunks.
    truth: Chunks = ()  # What RLlib was given. Verdicts cover it, whatever is cut or sliced.
    learning: Learnt | None = None  # That of the other episode.

    @staticmethod
    def of(record: EpisodeRecord) -> Beneath:
        """What RLlib handed on of an episode, or what another trainer's buffer has of it."""
        if record.pairing is None:
            return Beneath(record.handed_on)
        return Beneath(record.handed_on, BUFFER_CHUNK)


class Flag(NamedTuple):
    """A finding or a difference at a cell. `kind` is a severity, or "difference"."""

    agent: Hashable
    env_t: int
    kind: str
    title: str
    text: str


def flags_of(findings: Iterable[Finding]) -> list[Flag]:
    return [
        Flag(f.agent_id, env_t, f.severity, f.code, f.message if env_t == f.env_t else "again")
        for f in findings
        for env_t in f.env_ts or (f.env_t,)
    ]


class Lanes:
    """An index of chunks for drawing. Build a new one when the chunks change.

    `chunks` has the `own` chunks first, and then those `beneath`. `learnings` are of the episodes
    that the own chunks were cut from. By default the chunks are all of one episode.
    """

    def __init__(
        self, chunks: Chunks, beneath: Beneath | None = None, learnings: Sequence[Learnt] = ()
    ) -> None:
        self.learnings = learnings or [Learnt(EpisodeRecord(list(chunks), list(chunks)))]
        self.own, self.beneath = list(chunks), beneath or Beneath()
        self.chunks = chunks = [*chunks, *self.beneath.chunks]
        self.views = list(map(ChunkView, chunks))
        self.names = agent_names(agents_in(self.views))
        order = {agent: i for i, agent in enumerate(self.names)}
        self.by_chunk: list[dict[Hashable, Lane]] = [{} for _ in chunks]
        for index, (chunk, view) in enumerate(zip(chunks, self.views, strict=True)):
            first = view.start - view.lookback
            for life in sorted(view.agents.values(), key=lambda life: order[life.id]):
                last = view.stop if life.end is None else life.end.env_t
                if last >= first:  # An agent that finished before the lookback has no cell here.
                    lane = Lane(index, life.id, self.names[life.id], chunk, view, life, first, last)
                    self.by_chunk[index][life.id] = lane
        self.start = min(view.start - view.lookback for view in self.views)
        self.stop = max(view.stop for view in self.views)
        self._matched: tuple[object, list[list[Lane]]] | None = None

    @cached_property
    def every(self) -> list[Lane]:
        return [lane for group in self.by_chunk for lane in group.values()]

    def of(self, agent: Hashable) -> list[Lane]:
        """An agent's lane in each chunk that has one."""
        return [group[agent] for group in self.by_chunk if agent in group]

    def is_own(self, lane: Lane) -> bool:
        return lane.chunk < len(self.own)

    def learning_of(self, lane: Lane) -> Learnt:
        if not self.is_own(lane) and self.beneath.learning is not None:
            return self.beneath.learning
        own = (one for one in self.learnings if one.truth[0].episode.id_ == lane.episode.id_)
        return next(own, self.learnings[0])

    @cached_property
    def modules(self) -> Counter[str]:
        """The number of agents of each module."""
        pairs = {(lane.module, lane.agent) for lane in self.every}
        return Counter(module for module, _ in pairs)

    def matching(
        self, agents: tuple[Hashable, ...] | None, search: str, grouped: bool
    ) -> list[list[Lane]]:
        """For each chunk, the lanes of `agents` whose name or module contains `search`.

        The last answer is kept, because every redraw asks again. Do not change it.
        """
        if self._matched is None or self._matched[0] != (agents, search, grouped):
            groups = [
                list(group.values()) if agents is None else [group[a] for a in agents if a in group]
                for group in self.by_chunk
            ]
            if text := search.strip().casefold():
                groups = [
                    [ln for ln in group if text in f"{ln.name}\n{ln.module}".casefold()]
                    for group in groups
                ]
            if grouped:
                order = {module: natural_order(module) for module in self.modules}
                groups = [sorted(group, key=lambda lane: order[lane.module]) for group in groups]
            self._matched = (agents, search, grouped), groups
        return self._matched[1]

    def group(self, chunk: int) -> range:
        """The chunks that belong with this one: the own ones, or those beneath."""
        own = len(self.own)
        return range(own) if chunk < own else range(own, len(self.chunks))

    @property
    def handed_on(self) -> range:
        """The chunks beneath, if they are those that a capture saw RLlib hand on."""
        captured = not self.beneath.is_another and self.beneath.findings is None
        return range(len(self.own), len(self.chunks)) if captured else range(0)

    @property
    def sides(self) -> tuple[str, str]:
        """What the own chunks and those beneath are called."""
        return self.beneath.name_above, self.beneath.name

    @property
    def compared(self) -> Chunks:
        """The side of a comparison that ends first. Nothing later can be called equal."""
        return min(self.own, self.beneath.chunks, key=lambda chunks: chunks[-1].env_t)

    def title(self, chunk: int) -> str:
        group = self.group(chunk)
        number = chunk - group.start + 1
        if group.start and not self.beneath.is_another:
            return f"{self.beneath.name} {number}"
        if not self.beneath.chunks:
            return f"chunk {number}"
        name = self.beneath.name if group.start else self.beneath.name_above
        return name + (f", chunk {number}" if len(group) > 1 else "")

    def repeats(self, chunk: int) -> bool:
        """Whether a chunk has the id and the steps of the one before it."""
        if chunk - 1 not in self.group(chunk):
            return False
        a, b = self.chunks[chunk - 1 : chunk + 1]
        return (a.id_, a.env_t_started, a.env_t) == (b.id_, b.env_t_started, b.env_t)

    def chosen(self, agents: Any) -> tuple[Hashable, ...]:
        """`agents`, or one id alone, as a tuple. Raises if one of them is in no chunk."""
        alone = isinstance(agents, str) or not isinstance(agents, Iterable)
        if alone or (isinstance(agents, tuple) and agents in self.names):
            agents = [agents]
        chosen = tuple(dict.fromkeys(agents))
        require_among(self.names, chosen)
        return chosen

    def violations(self, chunk: int) -> dict[tuple[Lane | None, int], list[Violation]]:
        """A chunk's violations by lane and env step. The lane is None if they concern no lane."""
        found: dict[tuple[Lane | None, int], list[Violation]] = {}
        for violation in self.views[chunk].violations:
            lane = self.by_chunk[chunk].get(violation.agent_id)
            found.setdefault((lane, violation.env_t), []).append(violation)
        return found
