"""Checks of a whole run: each notes a little of every episode, and adds the notes up."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from epviz.checks.findings import Evidence, Finding, Severity, worst_first
from epviz.engine.errors import AgentID
from epviz.sources import Episodes
from epviz.wording import count

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

K = TypeVar("K")
V = TypeVar("V")
MAX_NOTED = 8
"""The most agents of an episode whose values a note speaks of."""
MAX_FOLLOWED = 256
"""The most agents, modules or runners that a check keeps an account of."""


class RunCheck(ABC):
    """An instance adds up one trial, in memory that does not grow with it.

    What it finds may depend on the order of the episodes, but not on where they were noted.
    """

    codes: ClassVar[tuple[str, ...]]

    @staticmethod
    @abstractmethod
    def note(episode: Evidence) -> Any:
        """What it needs of one episode, or None. It is cached, so it must be small and plain."""

    @abstractmethod
    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        """Takes a note that is not None. `position` is that of the episode in the run."""

    @abstractmethod
    def findings(self, run: Episodes) -> Iterable[Finding]:
        """Each names an example in `episode_id`, and has `_episodes` and `_since` filled in."""


def account_of(accounts: dict[K, V], key: K, new: Callable[[], V]) -> V:
    """Beyond `MAX_FOLLOWED` keys it is a new one that is not kept, so memory stays flat."""
    if (account := accounts.get(key)) is None:
        account = new()
        if len(accounts) < MAX_FOLLOWED:
            accounts[key] = account
    return account


@dataclass
class Basis:
    """The episodes that a finding rests on. The first of them is its example."""

    episodes: int = 0
    steps: int = 0
    example: tuple[str, AgentID, int] = ("", None, 0)  # The episode, the agent and the env step.
    first: int | None = None
    last: int | None = None
    since: int | None = None

    def add(
        self, position: int, outcome: Outcome, agent: AgentID = None, env_t: int = 0, steps: int = 0
    ) -> None:
        """An episode counts once, however many of its agents are added."""
        self.steps += steps
        if self.first is None:
            self.first, self.example = position, (outcome.episode_id, agent, env_t)
        self.episodes, self.last = self.episodes + (position != self.last), position
        if outcome.stamp.iteration != self.since:
            self.since = earliest(self.since, outcome.stamp.iteration)

    def join(self, other: Basis) -> None:
        """Adds other episodes, none of which are among its own."""
        if other.first is not None and (self.first is None or other.first < self.first):
            self.first, self.example = other.first, other.example
        self.episodes, self.steps = self.episodes + other.episodes, self.steps + other.steps
        self.since = earliest(self.since, other.since)

    def finding(
        self, code: str, severity: Severity, message: str, fix: str, cause: str, topic: str = ""
    ) -> Finding:
        found = Finding(code, severity, *self.example, message, fix, 1, self.example[2:], topic)
        facts = {"_episodes": self.episodes, "_since": self.since, "_position": self.first}
        return replace(found, _cause=cause, **facts)  # type: ignore[arg-type]


def earliest(*numbers: int | None) -> int | None:
    return min((number for number in numbers if number is not None), default=None)


class Trials:
    """The run-wide checks of each trial. Trials are apart, since each has models of its own."""

    def __init__(self, kinds: Sequence[type[RunCheck]]) -> None:
        self._kinds = kinds
        self.checks: dict[str | None, list[RunCheck]] = {}
        self._sizes: Counter[str | None] = Counter()

    def add(self, position: int, outcome: Outcome) -> None:
        if not outcome.notes:
            return
        self._sizes[outcome.stamp.trial] += 1
        if (checks := self.checks.get(outcome.stamp.trial)) is None:
            checks = self.checks[outcome.stamp.trial] = [kind() for kind in self._kinds]
        for check, note in zip(checks, outcome.notes, strict=True):
            if note is not None:
                check.add(position, outcome, note)

    def findings(self, run: Episodes) -> list[Finding]:
        """Each ends by saying what share of its trial it rests on."""
        found = []
        for trial, checks in self.checks.items():
            where = f"In trial {trial}: " if trial is not None and len(self.checks) > 1 else ""
            size = count(self._sizes[trial], "episode")
            for finding in (finding for check in checks for finding in check.findings(run)):
                share = f" This rests on {finding._episodes:,} of {size}."
                found.append(
                    replace(finding, message=where + finding.message + share, _trial=trial)
                )
        return worst_first(found)
