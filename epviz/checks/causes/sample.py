"""The steps of some episodes, laid end to end on one clock, in arrays of bounded size."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from epviz.checks.digest import host_leaves, own_steps
from epviz.checks.distributions import DIST_INPUTS, Choices, Pick, choices_of
from epviz.checks.findings import lives_by_agent
from epviz.checks.ledger import distinct
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, ChunkView, Ints
from epviz.io.trained import Floats

MAX_STEPS = 4096
"""Env steps."""
MAX_AGENTS = 6
MAX_NOISE = 16
"""Columns for one action. Further options share a column, and further parts are left out."""
MAX_NUMBERS = 128
"""Of one observation. Neighbours in a larger one are added up."""
NO_COINCIDENCE = 30.0
"""Actions with a log-probability below minus this do not come twice by chance."""


class Moves(NamedTuple):
    """An agent's transitions, each from `start` to `stop` on the sample's clock.

    Attributes:
        noise: What chance added to the action. Its mean is 0, whatever came before.
        probs: That of each option, and NaN in the columns of a Gaussian.
        surprise: How much less likely the action was than usual, in nats, and the variance of that.
        parts: The part of the action that each column belongs to.
    """

    start: Ints
    stop: Ints
    noise: Floats
    probs: Floats
    surprise: Floats
    parts: tuple[int, ...]


class Sights(NamedTuple):
    """An agent's observations. Each is its latest from `start` up to `stop`."""

    start: Ints
    stop: Ints
    numbers: Floats


class Pay(NamedTuple):
    time: Ints
    amount: Floats


@dataclass
class Player:
    """One agent's pieces, in order of time."""

    moves: list[Moves] = field(default_factory=list)
    sights: list[Sights] = field(default_factory=list)
    pay: list[Pay] = field(default_factory=list)
    has_outputs: bool = False
    episodes: int = 0  # Those that have some of `moves`.
    example: tuple[Any, int] = None, 0  # The episode and env step of its first move.

    def all_moves(self) -> Moves | None:
        """Those with another action space than the first are left out, as are rows with a NaN."""
        if not self.moves:
            return None
        parts = self.moves[0].parts
        start, stop, noise, probs, surprise = _joined(
            m[:-1] for m in self.moves if m.parts == parts
        )
        kept = np.isfinite(noise).all(1)
        return Moves(start[kept], stop[kept], noise[kept], probs[kept], surprise[kept], parts)

    def all_sights(self) -> Sights | None:
        if not self.sights:
            return None
        width = self.sights[0].numbers.shape[1]
        return Sights(*_joined(one for one in self.sights if one.numbers.shape[1] == width))

    def all_pay(self) -> Pay:
        return Pay(*_joined([(np.zeros(0, np.int64), np.zeros(0)), *self.pay]))


def _joined(pieces: Iterable[tuple[Any, ...]]) -> list[Any]:
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


class Sample:
    """Takes episodes until it has `MAX_STEPS`, and follows the first `MAX_AGENTS` that act."""

    def __init__(self) -> None:
        self.players: dict[AgentID, Player] = {}
        self.env_steps = self.episodes = self.repeats = 0
        self.has_more_agents = False
        self._recent: deque[tuple[int, float]] = deque(maxlen=32)
        self._played: set[tuple[int, ...]] = set()

    def add(self, chunks: Sequence[ChunkView]) -> None:
        chunks = [chunk for _, chunk in distinct(chunks)]
        first = chunks[0].start
        last = min(chunks[-1].stop, first + MAX_STEPS - self.env_steps)
        shift = self.env_steps + self.episodes - first  # A step apart, so that none runs on.
        lives = lives_by_agent(chunks)
        for agent in sorted(lives, key=lambda id_: DIST_INPUTS not in lives[id_][-1].output_names):
            if agent not in self.players and any(life.steps for life in lives[agent]):
                if len(self.players) == MAX_AGENTS:
                    self.has_more_agents = True
                    break
                self.players[agent] = Player()
        played = {a: _played(lives[a], first, last, shift) for a in self.players if a in lives}
        if self._is_repeat([moves for new in played.values() for moves in new.moves]):
            self.repeats += 1
            return
        for agent, new in played.items():
            player = self.players[agent]
            if new.moves and not player.moves:
                player.example = chunks[0].episode.id_, int(new.moves[0].start[0]) - shift
            player.moves += new.moves
            player.sights += new.sights
            player.pay += new.pay
            player.episodes += bool(new.moves)
            player.has_outputs |= new.has_outputs
        self.env_steps, self.episodes = self.env_steps + last - first, self.episodes + 1

    def _is_repeat(self, moves: list[Moves]) -> bool:
        """Runners that share a seed repeat their luck, and a coincidence would pass for a law.

        A short episode may well come twice, so it is known together with those before it.
        """
        mark, nats = [], 0.0
        for one in moves:
            is_gaussian = np.isnan(one.probs)
            luck = np.where(is_gaussian, one.noise.round(2), one.noise > 0)
            mark.append(luck.tobytes())
            nats -= np.log(np.where(is_gaussian, 0.1, one.probs)[luck > 0]).sum()
        self._recent.appendleft((hash(tuple(mark)), nats))
        key: tuple[int, ...] = ()
        total = 0.0
        for earlier, nats in self._recent:
            key, total = (*key, earlier), total + nats
            if total > NO_COINCIDENCE:
                is_known = key in self._played
                self._played.add(key)
                return is_known
        return False


def _played(lives: list[AgentView], first: int, last: int, shift: int) -> Player:
    """What an agent did from one env step to another."""
    new, reached = Player(), first
    for life in lives:
        paid = life.payments.between(max(reached, life.chunk.start), last)
        new.pay.append(Pay(paid.env_t + shift, paid.amounts))
        reached = life.chunk.stop
    for life, owned in own_steps(lives):
        within = life.steps_within(first, last)
        if not (steps := range(max(owned.start, within.start), min(owned.stop, within.stop - 1))):
            continue
        times = life.observed_at(range(steps.start, steps.stop + 1)) + shift
        new.sights.append(Sights(times[:-1], times[1:], _numbers(life, steps)))
        new.has_outputs |= DIST_INPUTS in life.output_names
        if (choices := choices_of(life, steps)) is not None:
            times = times[choices.steps.start - steps.start : choices.steps.stop - steps.start + 1]
            new.moves.append(_moves(choices, times))
    return new


def _moves(choices: Choices, times: Ints) -> Moves:
    noises: list[Floats] = []
    probs: list[Floats] = []
    room, surprise = MAX_NOISE, np.zeros((len(choices.steps), 2))
    for part in choices.parts:
        if room < 2:
            break
        if isinstance(part, Pick):
            chances, nats = part.probs, np.minimum(-part.log_probs, 1e3)
            nats = nats - (chances * nats).sum(1, keepdims=True)
            surprise[:, 0] += nats[np.arange(len(nats)), part.chosen]
            surprise[:, 1] += (chances * nats**2).sum(1)
            probs.append(chances := _folded(chances, room))
            noises.append((np.arange(chances.shape[1]) == part.chosen[:, None] % room) - chances)
        else:  # Near the best action, the reward depends on the noise's size and not on its sign.
            drawn = part.noise()[:, : room // 2].clip(-6, 6)
            noises.append(np.hstack([drawn, (drawn**2 - 1) / math.sqrt(2)]))
            probs.append(np.full(noises[-1].shape, np.nan))
        room -= noises[-1].shape[1]
    parts = tuple(at for at, noise in enumerate(noises) for _ in range(noise.shape[1]))
    return Moves(times[:-1], times[1:], np.hstack(noises), np.hstack(probs), surprise, parts)


def _folded(probs: Floats, width: int) -> Floats:
    if probs.shape[1] <= width:
        return probs
    padded = np.pad(probs, ((0, 0), (0, -probs.shape[1] % width)))
    return np.asarray(padded.reshape(len(probs), -1, width).sum(1))


def _numbers(life: AgentView, steps: range) -> Floats:
    """A row for each observation. It is empty if they do not stack."""
    pieces = (steps[at : at + 256] for at in range(0, len(steps), 256))  # Images are large.
    try:
        return np.vstack([np.hstack(list(_pooled_leaves(life, piece))) for piece in pieces])
    except (ValueError, TypeError):
        return np.zeros((len(steps), 0))


def _pooled_leaves(life: AgentView, steps: range) -> Iterator[Floats]:
    leaves = [np.asarray(leaf) for _, leaf in host_leaves(life.observations, steps)]
    leaves = [leaf for leaf in leaves if leaf.dtype.kind in "biuf" and leaf.size][:MAX_NUMBERS]
    room = MAX_NUMBERS
    for at, leaf in enumerate(sorted(leaves, key=np.size)):
        pooled = _pooled(leaf, room // (len(leaves) - at))
        room -= pooled.shape[1]
        yield pooled


def _pooled(leaf: Any, most: int) -> Floats:
    """Sums over the cells of a grid that has at most so many."""
    grid = list(leaf.shape[1:])
    while math.prod(grid) > most:
        longest = grid.index(max(grid))
        grid[longest] = min(grid[longest] - 1, math.ceil(grid[longest] * 0.9))
    for axis, cells in enumerate(grid, 1):
        if cells < leaf.shape[axis]:
            edges = np.arange(cells + 1) * leaf.shape[axis] // cells
            parts = np.split(leaf, edges[1:-1], axis)
            leaf = np.stack([part.sum(axis, np.float32) for part in parts], axis)
    return np.asarray(leaf.reshape(len(leaf), -1), float)
