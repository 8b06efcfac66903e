"""Agents that see one thing all the time, or do one thing whatever they see."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from epviz.checks.across import Basis, RunCheck, account_of
from epviz.checks.digest import own_steps
from epviz.checks.findings import Evidence, Finding
from epviz.checks.sightings import Table, actors, differing, fingerprint, table_of
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView
from epviz.envs.masks import MASK
from epviz.sources import Episodes
from epviz.wording import named, sentence, shorten

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

MIN_CONSTANT, MIN_IN_ONE = 50, 1000
"""Steps. It takes more in a single episode, in which an agent may just be stuck."""
MIN_STALE_EPISODES, MIN_STALE_STEPS = 10, 3
"""It takes so many episodes of so many steps to say that `step` never changes an observation."""
# An action scores 1 if it is the usual one, and -PENALTY if not. The score stops at MAX_SCORE, so
# that a policy which has recovered is soon cleared.
PENALTY, MIN_SCORE, MAX_SCORE = 50, 200, 1000
_GLANCE = 4

_SHOW_THE_STATE = (
    "Have `reset` and `step` build a new observation from the env's present state, and check "
    "that no wrapper or cast flattens it. A game that has no state needs no change."
)
_RENEW = (
    "Have `step` build a new observation from the env's present state, and check that no wrapper "
    "returns a stored one. A game whose state is set once, at the reset, needs no change."
)
_EXPLORE = (
    "Keep the policy exploring: sample its actions instead of taking the best, raise "
    "`entropy_coeff`, or lower `lr`. If one action is always the best, nothing is wrong."
)


@dataclass
class _Sights:
    seen: set[int] = field(default_factory=set)  # Two fingerprints are enough.
    basis: Basis = field(default_factory=Basis)

    def see(self, sights: tuple[int, ...]) -> None:
        if len(self.seen) < 2:
            self.seen.update(sights)


@dataclass
class _Streak(_Sights):
    """An agent's latest episodes on one runner, as far back as one action rules them."""

    action: str = ""
    score: int = 0
    usual: int = 0


class Monotony(RunCheck):
    """Evaluation is left out: it may have another env, and it is greedy on purpose."""

    codes = "constant-observation", "policy-collapsed"

    def __init__(self) -> None:
        self._sights: dict[AgentID, _Sights] = {}
        self._stale: dict[AgentID, Basis] | None = {}  # None once any agent has seen a change.
        self._streaks: dict[tuple[AgentID, Any], dict[int | None, _Streak]] = {}

    @staticmethod
    def note(episode: Evidence) -> Any:
        if episode.settings.evaluation:
            return None
        return tuple(filter(None, map(_note, actors(episode)))) or None

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        for agent, module, env_t, steps, sights, action, usual, choices in note:
            account = account_of(self._sights, agent, _Sights)
            if len(account.seen) < 2:
                account.see(sights)
                account.basis.add(position, outcome, agent, env_t, steps)
            if len(sights) > 1:
                self._stale = None
            elif self._stale is not None and steps >= MIN_STALE_STEPS:
                account_of(self._stale, agent, Basis).add(position, outcome, agent, env_t, steps)
            if not choices:
                continue
            streaks = account_of(self._streaks, (agent, module), dict)
            streak = streaks.get(runner := outcome.stamp.runner)
            if streak is not None and streak.action == action:
                streak.score += usual - PENALTY * (choices - usual)
            elif streak is not None and streak.score > PENALTY * choices:
                streak.score, usual = streak.score - PENALTY * choices, 0
            else:
                streak = _Streak(action=action, score=usual - PENALTY * (choices - usual))
                streaks[runner] = streak
            streak.score = min(streak.score, MAX_SCORE)
            if streak.score <= 0:
                streaks[runner] = _Streak()
                continue
            streak.usual += usual
            streak.see(sights)
            streak.basis.add(position, outcome, agent, env_t, choices)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        for agent, account in self._sights.items():
            enough = MIN_CONSTANT if account.basis.episodes > 1 else MIN_IN_ONE
            if len(account.seen) == 1 and account.basis.steps >= enough:
                message = (
                    f"{sentence(named(agent))} got the same observation at all "
                    f"{account.basis.steps:,} steps at which it acted, so its policy has nothing "
                    "to go by. That is correct only in a game that has no state."
                )
                yield account.basis.finding(
                    "constant-observation", "warning", message, _SHOW_THE_STATE, "constant"
                )
        for agent, basis in (self._stale or {}).items():
            is_enough = basis.episodes >= MIN_STALE_EPISODES and basis.steps >= MIN_CONSTANT
            if is_enough and len(self._sights.get(agent, _Sights()).seen) > 1:
                message = (
                    f"{sentence(named(agent))} got a new observation only when an episode began. "
                    f"It acted on that first one at all {basis.steps:,} steps, so its policy "
                    "cannot see what happens. That is correct only if an episode has one state."
                )
                yield basis.finding("constant-observation", "warning", message, _RENEW, "stale")
        for (agent, _), by_runner in self._streaks.items():
            yield from _collapse(agent, list(by_runner.values()))


def _collapse(agent: AgentID, streaks: list[_Streak]) -> Iterator[Finding]:
    """All runners have to end on the same action."""
    if len({s.action for s in streaks}) != 1 or sum(s.score for s in streaks) < MIN_SCORE:
        return
    if len(set().union(*(streak.seen for streak in streaks))) < 2:
        return  # It has never seen anything else.
    basis = Basis()
    for streak in streaks:
        basis.join(streak.basis)
    message = (
        f"{sentence(named(agent))} took the action {streaks[0].action} at "
        f"{sum(streak.usual for streak in streaks):,} of its last {basis.steps:,} steps, although "
        "its observations differed. That is correct only if this action is always the best."
    )
    yield basis.finding("policy-collapsed", "warning", message, _EXPLORE, "one action")


def _note(lives: list[AgentView]) -> tuple[Any, ...] | None:
    """Up to two different sights, and how often it took its usual action where it had a choice."""
    first, sights, total, choices = lives[0], dict[int, None](), 0, 0
    taken: dict[str, int] = {}
    for life, steps in own_steps(lives):
        seen = table_of(life.observations, steps[:_GLANCE])
        if len(steps) > _GLANCE and ((MASK,) in seen or not _add_sights(seen, sights)):
            seen = table_of(life.observations, steps)
        _add_sights(seen, sights)
        total += len(steps)
        actions = table_of(life.actions, steps)
        if (MASK,) in seen:  # A forced move says nothing of the policy.
            is_free = np.count_nonzero(seen[MASK,], 1) > 1
            actions = {keys: leaf[is_free] for keys, leaf in actions.items()}
        if size := min(map(len, actions.values()), default=0):
            action, times = _usual(actions, size)
            taken[action], choices = taken.get(action, 0) + times, choices + size
    if not sights or _has_one_value(first.observation_space):
        return None
    action = max(taken, key=taken.__getitem__, default="")
    choices *= not _has_one_value(first.action_space)
    where = first.id, first.module_id, first.env_t(first.steps.start)
    return *where, total, tuple(sights), action, taken.get(action, 0), choices


def _add_sights(seen: Table, sights: dict[int, None]) -> bool:
    """Whether there are two now. A mask that changes does not tell the policy anything."""
    if (MASK,) in seen:
        seen = {keys: leaf for keys, leaf in seen.items() if keys != (MASK,)}
    if seen and len(sights) < 2:
        sights[fingerprint(seen, 0)] = sights[fingerprint(seen, -1)] = None
        if len(sights) < 2:
            sights[fingerprint(seen, int(differing(seen, 0).argmax()))] = None
    return len(sights) > 1


def _usual(actions: Table, size: int) -> tuple[str, int]:
    """A guess at the commonest action, and its count. It is right if nearly all rows have one."""
    leaves = [
        leaf.tolist() if leaf.shape[1] > 1 else leaf[:, 0].tolist() for leaf in actions.values()
    ]
    rows = leaves[0] if len(leaves) == 1 else list(zip(*leaves, strict=True))
    usual = rows[0] if rows[0] == rows[-1] else rows[size // 2]
    return shorten(str(usual), 60), rows.count(usual)


def _has_one_value(space: Any) -> bool:
    return isinstance(space, spaces.Discrete) and bool(space.n == 1)
