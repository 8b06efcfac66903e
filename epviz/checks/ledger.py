"""The reward ledger: when each reward was paid, which action got it, and what became of it."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.checks.fed_steps import PASSED_OVER, FedSteps
from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.sums import net
from epviz.engine.transitions import is_reward
from epviz.engine.view import AgentView, ChunkView, Ints, lives_of
from epviz.io.formats.capture import settings_of

NO_ACTION = np.iinfo(np.int64).min
NO_CHUNK = -1
_Numbered = list[tuple[int, ChunkView]]
_Paid = tuple[Ints, NDArray[np.float64], Ints]
_UNPAID = np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.int64)


class Fate(IntEnum):
    HANDED_ON = 0  # A chunk has its transition among its steps. No Learner was seen to get it.
    HANGING = 1  # Its transition is still open, or lies beyond the chunks that are there.
    LOST = 2
    CHANGED = 3  # Its transition is handed on with another reward.
    ELSEWHERE = 4  # RLlib put it into another episode of its own.
    TRAINED = 5  # A Learner was seen to train on its transition.
    DROPPED = 6  # A Learner got it, and did not train its module on that batch.


_HANDED_ON, _HANGING, _LOST, *_ = map(int, Fate)  # numpy is slow to take in an enum.


class Transitions(NamedTuple):
    """One agent's actions, complete or not, by the env step of the observation that each is on."""

    env_t: Ints
    chunk: Ints  # The chunk that hands it on or hangs it; else NO_CHUNK.
    fate: Ints
    cut: Ints  # For a lost one, the env step of the chunk edge at which it was lost.


class Account(NamedTuple):
    """One agent's rewards that are not zero, in order of payment. A vector counts as its sum."""

    env_t: Ints
    amount: NDArray[np.float64]
    action_t: Ints  # The env step of the observation whose action got it, or NO_ACTION.
    chunk: Ints
    fate: Ints

    def payments(self, chosen: NDArray[np.bool_]) -> dict[int, float]:
        """Some of the amounts, by the env step at which they were paid."""
        return dict(zip(self.env_t[chosen].tolist(), self.amount[chosen].tolist(), strict=True))

    def total(self, fate: Fate | None = None) -> float:
        amounts = self.amount if fate is None else self.amount[self.fate == fate]
        return net(float(amounts.sum()), lambda: amounts)


def distinct(chunks: Sequence[ChunkView]) -> _Numbered:
    """The chunks with their positions, but for those that lie within another."""
    kept: _Numbered = []
    for index, chunk in enumerate(chunks):
        if kept and len(last := kept[-1][1]):
            if chunk.start < last.stop >= chunk.stop:
                continue
            if chunk.start == last.start:
                kept.pop()
        kept.append((index, chunk))
    return kept


class Stretches:
    """Finds the few chunks that concern an agent, so that its account costs only what it did."""

    def __init__(self, chunks: Sequence[ChunkView]) -> None:
        self._chunks = [chunk for _, chunk in distinct(chunks)]
        self.spans: dict[AgentID, tuple[int, int]] = {}  # The env steps that concern each agent.
        for chunk in self._chunks:
            for agent, life in chunk.agents.items():
                stop = chunk.stop if life.end is None else max(life.end.env_t, chunk.start)
                if agent not in self.spans:
                    self.spans[agent] = life.env_t(life.held[0]) if life.held else stop, stop
                elif not life.ended_by(chunk.start):
                    self.spans[agent] = self.spans[agent][0], stop

    def around(self, spans: Iterable[tuple[int, int]]) -> list[ChunkView]:
        """The chunks that touch these env steps or lie between them, and one more on each side."""
        starts, stops = zip(*spans, strict=True)
        first = bisect_left(self._chunks, min(starts), key=lambda chunk: chunk.stop)
        last = bisect_right(self._chunks, max(stops), key=lambda chunk: chunk.start)
        return self._chunks[max(first - 1, 0) : last + 1]


def last_seen(life: AgentView | None) -> int | None:
    """The env step of the agent's last observation in a chunk, if there is one."""
    return None if life is None or not (held := life.held) else life.env_t(held[-1])


def account(
    agent: AgentID, chunks: Sequence[Any], truth: Sequence[Any] = (), fed: FedSteps | None = None
) -> Account:
    """The payments come from the true episode if there is one, and their fate from `chunks`.

    Both may be episodes or their views. With `fed`, a fate goes on to the Learner.
    """
    chunks, truth = (
        [c if isinstance(c, ChunkView) else ChunkView(c) for c in side] for side in (chunks, truth)
    )
    actions = transitions(agent, chunks, truth)
    if not truth:
        return settle(agent, chunks, actions)
    if not any(chunk.provenance.replayed for chunk in chunks):
        apply_mishaps(lives_of(agent, truth), actions)
    paid = settle(agent, truth, actions)
    changed = changed_rewards(agent, chunks, actions, paid)[0]
    paid.fate[np.isin(paid.action_t, actions.env_t[changed])] = Fate.CHANGED
    if fed:
        apply_learner(lives_of(agent, truth), actions, fed)
        handed_on = paid.fate == _HANDED_ON
        paid.fate[handed_on] = actions.fate[actions.env_t.searchsorted(paid.action_t[handed_on])]
    return paid


def apply_learner(lives: list[AgentView], actions: Transitions, fed: FedSteps) -> None:
    """Settles the actions that chunks hand on, by what a Learner was seen to do with them."""
    for life in lives:
        times, at = (
            fed.outcomes(life, life.steps),
            actions.env_t.searchsorted(life.observed_at(life.steps)),
        )
        is_open = actions.fate[at] == _HANDED_ON
        fates = (times > 0, Fate.TRAINED), (times == 0, Fate.DROPPED), (times == PASSED_OVER, _LOST)
        for chosen, fate in fates:
            actions.fate[at[is_open & chosen]] = fate


def fates(chunks: Sequence[ChunkView], truth: Sequence[ChunkView], fed: FedSteps) -> Counter[Fate]:
    """How many of a captured episode's transitions met each fate. Open ones are left out."""
    found: Counter[Fate] = Counter()
    true, handed_on = Stretches(truth), Stretches(chunks)
    for agent, span in true.spans.items():
        near = true.around([span])
        actions, lives = transitions(agent, handed_on.around([span]), near), lives_of(agent, near)
        apply_mishaps(lives, actions)
        apply_learner(lives, actions, fed)
        complete = np.concatenate([life.observed_at(life.steps) for life in lives])
        counted = actions.fate[(actions.fate != _HANGING) | np.isin(actions.env_t, complete)]
        found.update({Fate(fate): n for fate, n in enumerate(np.bincount(counted).tolist()) if n})
    return found


def apply_mishaps(lives: list[AgentView], actions: Transitions) -> list[tuple[str, Ints]]:
    """Settles the actions that no chunk hands on by what the capture saw their runner do.

    It returns each mishap with the actions that it dropped.
    """
    drops = []
    for life in lives:
        settings, seen = settings_of(life.episode), life.observed_at()
        following = np.append(seen, np.iinfo(np.int64).max)
        completed = following[seen.searchsorted(actions.env_t, "right")]
        hanging = (actions.fate == _HANGING) & np.isin(actions.env_t, seen)
        if settings.parted_at is not None:
            actions.fate[hanging & (completed > settings.parted_at)] = Fate.ELSEWHERE
        for why, start, stop in settings.mishaps:
            dropped = hanging & (start < completed) & (completed <= stop)
            actions.fate[dropped], actions.chunk[dropped] = _LOST, NO_CHUNK
            drops.append((str(why), actions.env_t[dropped]))
    return drops


def is_unbroken(chunks: Sequence[ChunkView], truth: Sequence[ChunkView]) -> bool:
    """Whether the chunks follow on one another, within one piece of the truth if there is any."""
    reached = start = chunks[0].start
    for chunk in chunks:
        if not chunk.start == reached < chunk.stop:
            return False
        reached = chunk.stop
    return not truth or (len(truth) == 1 and truth[0].start <= start and reached <= truth[0].stop)


def balances(lives: Sequence[AgentView], true: AgentView | None) -> bool:
    """Whether unbroken chunks hand on each of an agent's actions, with all that it was paid.

    That is so for most agents, and takes a few comparisons of whole columns to prove. Where it
    cannot be proved, only an account tells whether anything is wrong.
    """
    owned, pending, all_books = array("q"), None, []
    for life in lives:
        books = life.books()
        if books is None or (true is None and _may_be_unrecorded(life)):
            return False
        if pending is not None and books.owned:
            if books.owned[0] != pending or not books.restates:
                return False
            pending = None
        if books.pending is not None:
            if pending not in (None, books.pending):
                return False
            pending = books.pending
        if owned and books.owned and books.owned[0] <= owned[-1]:
            return False
        owned += books.owned
        all_books.append(books)
    for books in all_books:
        at = bisect_left(owned, books.acted[0]) if books.acted else 0
        if owned[at : at + len(books.acted)] != books.acted:
            return False
    if pending is not None or true is None:
        return pending is None
    due = true.books()
    if due is None or due.pending is not None or not due.acted == due.owned == owned:
        return False
    parts = [books.earned for books in all_books]
    return due.earned.tobytes() == b"".join(map(np.ndarray.tobytes, parts)) or bool(
        _are_close(due.earned, np.concatenate(parts)).all()
    )


def _may_be_unrecorded(life: AgentView) -> bool:
    chunk = life.chunk
    return chunk.inferred and not life.waiting and last_seen(life) == chunk.start


def _are_close(earned: NDArray[np.float64], got: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.isclose(earned, got, rtol=1e-5, atol=1e-8, equal_nan=True)


def changed_rewards(
    agent: AgentID, chunks: Sequence[ChunkView], actions: Transitions, true: Account
) -> tuple[Ints, NDArray[np.float64], NDArray[np.float64]]:
    """Which actions are handed on with another reward, what they earned, and what they have."""
    sums = []
    for side in (true, settle(agent, chunks, actions, {})):
        handed_on = side.fate == _HANDED_ON
        at = actions.env_t.searchsorted(side.action_t[handed_on])
        sums.append(np.bincount(at, side.amount[handed_on], len(actions.env_t)))
    earned, got = sums
    wrong = (earned != got).nonzero()[0]
    if len(wrong):
        times = actions.env_t[wrong]
        known = np.isin(times, true.action_t) | (times < true.env_t.max(initial=-1))
        wrong = wrong[known & ~_are_close(earned[wrong], got[wrong])]
    return wrong, earned[wrong], got[wrong]


def transitions(
    agent: AgentID, chunks: Sequence[ChunkView], truth: Sequence[ChunkView]
) -> Transitions:
    """What became of each action that the chunks know of, or that the true episode has.

    An action that no chunk hands on is lost if the chunks go on, with no gap, to where it should
    have completed. One from before the first chunk or beyond a gap is merely hanging.
    """
    kept = distinct(chunks)
    lives = lives_of(agent, [chunk for _, chunk in kept + distinct(truth)])
    cuts = (t for t in _unrecorded(agent, kept) if not any(c.start <= t < c.stop for c in truth))
    unrecorded = np.fromiter(cuts, np.int64)  # Where the truth is known, nothing need be inferred.
    env_t = np.concatenate([*(life.observed_at()[: len(life.acted)] for life in lives), unrecorded])
    acted = np.concatenate([*(life.acted_at() for life in lives), unrecorded])
    if len(unrecorded) or len(lives) > 1:
        env_t, chosen = np.unique(env_t, return_index=True)
        acted = acted[chosen]
    holder, cut = np.full(len(env_t), NO_CHUNK), np.zeros(len(env_t), np.int64)
    fate = np.full(len(env_t), _HANGING)
    for index, chunk in kept:
        if (life := chunk.agents.get(agent)) is not None and (steps := life.steps):
            owned = env_t.searchsorted(life.observed_at(steps))
            holder[owned], fate[owned] = index, _HANDED_ON
    for at in (fate != _HANDED_ON).nonzero()[0].tolist():
        first = bisect_right(kept, acted[at], key=lambda pair: pair[1].start) - 1
        if first >= 0 and acted[at] < kept[first][1].stop:
            holder[at], fate[at], cut[at] = _follow(agent, seen := int(env_t[at]), kept, first)
            hangs = fate[at] == _HANGING and holder[at] != NO_CHUNK
            if hangs and _completes_by(agent, truth, seen, chunks[holder[at]].stop):
                holder[at], fate[at] = NO_CHUNK, _LOST
    return Transitions(env_t, holder, fate, cut)


def _unrecorded(agent: AgentID, chunks: _Numbered) -> list[int]:
    """The cuts at which the agent was to act, but after which RLlib's chunk has nothing from it.

    RLlib's runners always let it act, and store nothing if that step ends it with no observation.
    """
    cuts = []
    for position, (_, chunk) in enumerate(chunks):
        life = chunk.agents.get(agent) if chunk.inferred and len(chunk) else None
        if life is None or life.waiting or last_seen(life) != chunk.start:
            continue
        alive = life.end is None
        if life.pruned:  # Only the chunk before can tell it from one that had finished.
            left = chunks[position - 1][1].agents if _follows_on(chunks, position) else {}
            alive = chunk.start == 0 or (agent in left and left[agent].end is None)
        if alive:
            cuts.append(chunk.start)
    return cuts


def _completes_by(agent: AgentID, truth: Sequence[ChunkView], env_t: int, by: int) -> bool:
    lives = lives_of(agent, truth)
    return any(t.step_at(env_t) is not None and t.steps_within(env_t + 1, by) for t in lives)


def _follow(agent: AgentID, env_t: int, chunks: _Numbered, first: int) -> tuple[int, Fate, int]:
    """Follows an action that no chunk hands on, from the chunk in which it was taken."""
    holder, edge = NO_CHUNK, 0
    for position in range(first, len(chunks)):
        index, chunk = chunks[position]
        follows = _follows_on(chunks, position)
        if position > first and not follows:
            break
        edge, life = chunk.start, chunk.agents.get(agent)
        if not follows and env_t < edge and last_seen(life) not in (None, env_t):
            break  # A late action on an observation from before the chunks that are there.
        if life is None or not life.waiting or last_seen(life) != env_t:
            return NO_CHUNK, Fate.LOST, edge
        if life.end is not None or chunk.is_done:
            return index, Fate.LOST, chunk.stop if life.end is None else life.end.env_t
        holder = index
    return holder, Fate.HANGING, edge


def _follows_on(chunks: _Numbered, position: int) -> bool:
    return position > 0 and chunks[position - 1][1].stop == chunks[position][1].start


def settle(
    agent: AgentID,
    paying: Sequence[ChunkView],
    actions: Transitions,
    refused: Mapping[AgentID, list[_Paid]] | None = None,
) -> Account:
    """Gives each of the payments in `paying` to its action.

    Whoever settles many agents passes `refused_rewards(paying)`, to have them looked for once.
    """
    chunks = [chunk for _, chunk in distinct(paying)]
    refused = refused_rewards(chunks) if refused is None else refused
    env_t, paid, action_t = _payments(agent, chunks, refused.get(agent, []))
    holder, fate = np.full(len(env_t), NO_CHUNK), np.full(len(env_t), _LOST)
    at = actions.env_t.searchsorted(action_t)
    carried = at < len(actions.env_t)
    carried[carried] = actions.env_t[at[carried]] == action_t[carried]
    holder[carried], fate[carried] = actions.chunk[at[carried]], actions.fate[at[carried]]
    if not carried.all():
        for chunk, after in zip(chunks, [*chunks[1:], None], strict=True):
            life = chunk.agents.get(agent)
            goes_on = after is not None and after.start <= chunk.stop
            if life and life.held and not (life.end or chunk.is_done or goes_on):
                fate[~carried & (action_t == last_seen(life))] = _HANGING  # It may yet act.
    return Account(env_t, paid, np.where(carried, action_t, NO_ACTION), holder, fate)


def refused_rewards(chunks: Sequence[ChunkView]) -> dict[AgentID, list[_Paid]]:
    """Rewards for agents that had finished, which the episode kept aside."""
    refused: dict[AgentID, list[_Paid]] = {}
    for v in (v for _, chunk in distinct(chunks) for v in chunk.violations):
        if v.code == "after-done" and isinstance(v.data, dict) and is_reward(v.data.get("reward")):
            paid = np.array([np.sum(to_host(v.data["reward"]))])
            part = np.array([v.env_t]), paid, np.array([NO_ACTION])
            refused.setdefault(v.agent_id, []).append(part)
    return refused


def _payments(agent: AgentID, chunks: list[ChunkView], refused: list[_Paid]) -> _Paid:
    """Each reward once: when it was paid, how much, and the env step of the observation before."""
    parts: list[_Paid] = []
    reached, seen_at, waiting = NO_ACTION, NO_ACTION, False
    for chunk in chunks:
        overlap, reached = reached if chunk.start < reached else None, chunk.stop
        was_waiting, life = waiting, chunk.agents.get(agent)
        waiting = life is not None and life.waiting
        if life is None:
            continue
        counted, seen = life.counted, np.concatenate([[NO_ACTION], life.observed_at()])
        env_t = counted.env_t
        part = env_t, counted.amounts, seen[seen.searchsorted(env_t) - 1]
        shared = seen[seen.searchsorted(chunk.start, "right") - 1]
        repeats = not life.ended_by(chunk.start)
        if chunk.inferred and shared == NO_ACTION:
            # RLlib takes an agent whose action it dropped for a newcomer. It carries the reward of
            # that action over the cut, but none from before an agent's first observation.
            part[2][part[2] == NO_ACTION] = shared = seen_at
            repeats = was_waiting
        seen_at = seen[-1] if len(seen) > 1 else seen_at
        if overlap is not None:
            part = _select(part, env_t > overlap)
        elif repeats and len(env_t) and part[2][0] == shared:
            # Of a transition that several chunks know, the latest knows most.
            while parts and parts[-1][2][-1] == shared:
                earlier = parts.pop()
                if len((earlier := _select(earlier, earlier[2] != shared))[0]):
                    parts.append(earlier)
        if len(part[0]):
            parts.append(part)
    env_t, paid, action_t = map(np.concatenate, zip(_UNPAID, *parts, *refused, strict=True))
    order = paid.nonzero()[0]
    return _select((env_t, paid, action_t), order[env_t[order].argsort(kind="stable")])


def _select(part: _Paid, chosen: NDArray[Any]) -> _Paid:
    return part[0][chosen], part[1][chosen], part[2][chosen]
