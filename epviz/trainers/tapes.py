"""The steps of a capture, and those of a buffer's column, laid end to end to be aligned."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from epviz.engine.errors import AgentID
from epviz.engine.sums import amounts
from epviz.engine.view import AgentView
from epviz.io.formats.capture import settings_of
from epviz.io.trained import Floats
from epviz.trainers.aligning import Hashes, TrueTape, hashes
from epviz.trainers.recodings import Leaves, Shape, Undo, numeric_leaves


def action_hashes(rows: Any) -> Hashes:
    """They are rounded coarsely, since scaling an action back does not give its very bits."""
    return hashes(rows, np.float16)


def rewards_of(life: AgentView) -> Floats:
    return amounts(life.rewards(life.steps.start, life.steps.stop), range(len(life.steps)))


def _columns(life: AgentView) -> tuple[Leaves, Leaves]:
    """The observations, with the one after the last step, and the actions."""
    start, stop = life.steps.start, life.steps.stop
    seen = numeric_leaves(life.observations, start, stop + 1)
    return seen, numeric_leaves(life.actions, start, stop)


def _shapes(leaves: Leaves) -> tuple[tuple[str, Shape], ...]:
    return tuple(sorted((path, leaf.shape[1:]) for path, leaf in leaves.items()))


class TrueLife(NamedTuple):
    """All that is kept of one agent in one true episode: a few numbers a step."""

    episode_id: str
    agent: AgentID
    steps: range
    lane: tuple[str, int, str]  # Its wrapper, env and agent.
    began: int  # At which of the wrapper's steps.
    next_by: float  # An episode of that env that begins later need not be the very next one.
    is_first: bool  # `steps` start with the episode.
    has_ended: bool
    seen: dict[str, Hashes]
    acted: dict[str, Hashes]
    rewards: Floats


class TrueSteps:
    """Those of all the agents whose observations and actions have the same shapes."""

    def __init__(self, seen: dict[str, Shape], acted: dict[str, Shape], action_space: Any) -> None:
        self.observation_shapes, self.action_shapes, self.action_space = seen, acted, action_space
        self._added: list[TrueLife] = []

    @staticmethod
    def add(kinds: dict[Hashable, TrueSteps], life: AgentView) -> None:
        (seen, acted), settings = _columns(life), settings_of(life.episode)
        if (kind := (_shapes(seen), _shapes(acted))) not in kinds:
            kinds[kind] = TrueSteps(dict(kind[0]), dict(kind[1]), life.action_space)
        began, has_holes = settings.first_step or 0, settings.every > 1 or settings.rotated
        next_by = began + life.chunk.stop + (settings.autoreset == "next_step")
        found = TrueLife(
            str(life.episode.id_),
            life.id,
            life.steps,
            (str(settings.wrapper), settings.env_index or 0, repr(life.id)),
            began,
            next_by if has_holes else np.inf,
            life.steps.start == 0,
            life.end is not None,
            {path: hashes(leaf) for path, leaf in seen.items()},
            {path: action_hashes(leaf) for path, leaf in acted.items()},
            rewards_of(life),
        )
        kinds[kind]._added.append(found)

    @cached_property
    def lives(self) -> list[TrueLife]:
        return sorted(self._added, key=lambda life: (life.lane, life.began, life.steps.start))

    @cached_property
    def tape(self) -> TrueTape:
        follows = [
            a.lane == b.lane and a.began < b.began <= a.next_by and b.is_first
            for a, b in pairwise(self.lives)
        ]
        edges = np.cumsum([0, *(len(life.steps) for life in self.lives)])
        envs = np.array([life.lane[1] for life in self.lives])
        return TrueTape(edges, np.array([False, *follows]), envs)

    @cached_property
    def seen(self) -> dict[str, Hashes]:
        paths = self.observation_shapes
        return {p: np.concatenate([life.seen[p][:-1] for life in self.lives]) for p in paths}

    @cached_property
    def finals(self) -> dict[str, Hashes]:
        return {p: np.array([life.seen[p][-1] for life in self.lives]) for p in self.seen}

    @cached_property
    def firsts(self) -> dict[str, set[int]]:
        return {p: {int(x.seen[p][0]) for x in self.lives if x.is_first} for p in self.seen}

    @cached_property
    def ever_seen(self) -> dict[str, Hashes]:
        return {path: np.union1d(self.seen[path], self.finals[path]) for path in self.seen}

    @cached_property
    def acted(self) -> dict[str, Hashes]:
        paths = self.action_shapes
        return {p: np.concatenate([life.acted[p] for life in self.lives]) for p in paths}

    @cached_property
    def rewards(self) -> Floats:
        return np.concatenate([life.rewards for life in self.lives])

    @cached_property
    def paid(self) -> Hashes:
        return hashes(self.rewards)


class StoredTape:
    """One agent's rows in one env's column of a buffer. `lives` has it in each piece, in order."""

    def __init__(self, lives: Sequence[AgentView], env: int) -> None:
        self.lives, self.env = lives, env
        self._seen, self._acted = zip(*map(_columns, lives), strict=True)
        self.observation_shapes = dict(_shapes(self._seen[0]))
        self.action_shapes = dict(_shapes(self._acted[0]))
        self.edges = np.cumsum([0, *(len(life.steps) for life in lives)])
        self.rewards = np.concatenate([rewards_of(life) for life in lives])
        self.starts = np.isin(np.arange(len(self.rewards)), self.edges[1:])

    def seen(self, path: str, undo: Undo) -> Hashes:
        return np.concatenate([hashes(undo(leaves[path][:-1])) for leaves in self._seen])

    def final(self, piece: int, path: str, undo: Undo) -> int:
        return int(hashes(undo(self._seen[piece][path][-1:]))[0])

    def acted(self, path: str) -> Any:
        return np.concatenate([leaves[path] for leaves in self._acted])

    def ends_as_next_starts(self, piece: int) -> bool:
        if piece + 1 == len(self.lives):
            return False
        before, after = self._seen[piece : piece + 2]
        return all(np.array_equal(before[path][-1], after[path][0]) for path in before)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """The pieces that have some of these rows, each with its share."""
        for at in range(self.edges.searchsorted(start, "right") - 1, self.edges.searchsorted(stop)):
            yield at, range(max(start, self.edges[at]), min(stop, self.edges[at + 1]))
