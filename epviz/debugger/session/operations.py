"""What the buttons do to a list of chunks. Each operation can also write itself as Python."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from epviz.drawing.lanes import Beneath
from epviz.engine import MultiAgentEpisode, concat
from epviz.engine.chunks import as_multi_agent
from epviz.rllib import what_if
from epviz.wording import count

Chunks: TypeAlias = list[MultiAgentEpisode]


@dataclass(frozen=True)
class Slice:
    """Keep the absolute env steps from `start` to `stop`."""

    start: int
    stop: int
    lookback: int
    # For each chunk that is kept: its index, and its own steps to keep (None for all of them).
    parts: tuple[tuple[int, tuple[int, int] | None], ...]

    @staticmethod
    def plan(chunks: Chunks, start: int, stop: int, lookback: int, others: Chunks) -> Slice:
        """`others` are the chunks of a compared episode, which is sliced too."""
        planned = Slice(start, stop, lookback, ()).of(chunks)
        if not planned.parts:
            whose = " of a" if others else ""
            raise ValueError(
                f"Cannot slice: no chunk{whose} has steps of its own between {start} and {stop}. "
                "Select steps inside a chunk's box; lookback does not count."
            )
        if planned.of([*chunks, *others]).parts == tuple(
            (index, None) for index in range(len(chunks) + len(others))
        ):
            raise ValueError("Nothing to slice off: the selection covers every step.")
        return planned

    def of(self, chunks: Chunks) -> Slice:
        """The same env steps of other chunks."""
        parts = []
        for index, chunk in enumerate(chunks):
            a = max(self.start - chunk.env_t_started, 0)
            b = min(self.stop - chunk.env_t_started, len(chunk))
            if a < b:
                parts.append((index, None if b - a == len(chunk) else (a, b)))
        return replace(self, parts=tuple(parts))

    def apply(self, chunks: Chunks) -> Chunks:
        return [
            chunks[i].slice(slice(*steps), len_lookback_buffer=self.lookback)
            if steps
            else chunks[i]
            for i, steps in self.parts
        ]

    def code(self, name: str) -> str:
        parts = [
            f"{name}[{i}]"
            + (f".slice(slice{steps}, len_lookback_buffer={self.lookback})" if steps else "")
            for i, steps in self.parts
        ]
        body = parts[0] if len(parts) == 1 else "".join(f"\n    {part}," for part in parts) + "\n"
        return f"# Slice env steps {self.start} to {self.stop}.\n{name} = [{body}]"


@dataclass(frozen=True)
class Cut:
    """Split chunk `index` at the absolute step `env_t`, which is its own step `at`."""

    index: int
    env_t: int
    at: int
    lookback: int

    @staticmethod
    def plan(chunks: Chunks, preferred: int, env_t: int, lookback: int) -> Cut:
        for index in (preferred, *range(len(chunks))):
            chunk = chunks[index]
            if chunk.env_t_started < env_t < chunk.env_t:
                return Cut(index, env_t, env_t - chunk.env_t_started, lookback)
        chunk = chunks[preferred]
        start, stop = chunk.env_t_started, chunk.env_t
        where = "in the lookback" if env_t < start else "an edge"
        remedy = f"Put the cursor on a step from {start + 1} to {stop - 1}."
        raise ValueError(
            f"Cannot cut at env step {env_t}: it is {where} of chunk {preferred + 1}. "
            + (remedy if len(chunk) > 1 else "That chunk is too short to cut.")
        )

    def apply(self, chunks: Chunks) -> Chunks:
        halves = chunks[self.index].split([self.at], len_lookback_buffer=self.lookback)
        return [*chunks[: self.index], *halves, *chunks[self.index + 1 :]]

    def code(self, name: str) -> str:
        i = self.index
        split = f"{name}[{i}].split([{self.at}], len_lookback_buffer={self.lookback})"
        return f"# Cut at env step {self.env_t}.\n{name}[{i}:{i + 1}] = {split}"


@dataclass(frozen=True)
class Concat:
    """Join the chunks from index `first` up to `stop`."""

    first: int
    stop: int

    @staticmethod
    def plan(chunks: Chunks, selection: tuple[int, int] | None) -> Concat:
        """Join the chunks that the selection reaches into if there are several, or else all."""
        if len(chunks) < 2:
            raise ValueError("Nothing to concat: there is only one chunk. Cut it first.")
        if selection is not None:
            start, stop = selection
            touched = [
                i for i, c in enumerate(chunks) if c.env_t_started < stop and c.env_t > start
            ]
            if len(touched) > 1:
                return Concat(touched[0], touched[-1] + 1)
        return Concat(0, len(chunks))

    def apply(self, chunks: Chunks) -> Chunks:
        return [*chunks[: self.first], concat(chunks[self.first : self.stop]), *chunks[self.stop :]]

    def code(self, name: str) -> str:
        part = f"{name}[{self.first}:{self.stop}]"
        return f"# Concat chunks {self.first + 1} to {self.stop}.\n{part} = [epviz.concat({part})]"


@dataclass(frozen=True, eq=False)
class Rerun:
    """Cut the episode as a runner should, to be drawn above what RLlib makes of it."""

    fragment_length: int
    lookback: int
    num_learners: int
    views: Any = None
    version: int = 0  # That of the models, when those views were copied.

    def __str__(self) -> str:
        learners = count(self.num_learners, "Learner")
        return f"fragment length {self.fragment_length:,}, lookback {self.lookback:,}, {learners}"

    def beneath(self, chunks: Chunks) -> Beneath:
        """Run RLlib. The result is not kept, or the history would grow with the episode."""
        whole = concat(chunks)
        result = what_if(
            whole,
            fragment_length=self.fragment_length,
            lookback=self.lookback,
            num_learners=self.num_learners,
            views=self.views,
        )
        theirs = list(map(as_multi_agent, result.chunks))
        names = "replay: RLlib's chunk", "as it should be"
        return Beneath(theirs, *names, findings=result.findings, truth=[whole])

    def apply(self, chunks: Chunks) -> Chunks:
        whole, length = concat(chunks), self.fragment_length
        return list(whole.split(range(length, len(whole), length), self.lookback))

    def code(self, name: str) -> str:
        settings = f"fragment_length={self.fragment_length}, lookback={self.lookback}"
        return (
            "# Replay through RLlib. `replayed` has its .chunks and .findings.\n"
            + "# Add views= to check the lookback against your views, as the panel did.\n"
            * (self.views is not None)
            + f"whole = epviz.concat({name})\n"
            f"replayed = epviz.rllib.what_if(whole, {settings}, num_learners={self.num_learners})\n"
            f"cuts = range({self.fragment_length}, len(whole), {self.fragment_length})\n"
            f"{name} = whole.split(cuts, len_lookback_buffer={self.lookback})"
        )


Operation: TypeAlias = Slice | Cut | Concat | Rerun
