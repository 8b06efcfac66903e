"""Checks of a whole run: each notes a little of every episode, and adds the notes up."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from epviz.checks.findings import Evidence, Finding, worst_first
from epviz.sources import Episodes

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome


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


class Trials:
    """The run-wide checks of each trial. Trials are apart, since each has models of its own."""

    def __init__(self, kinds: Sequence[type[RunCheck]]) -> None:
        self._kinds = kinds
        self.checks: dict[str | None, list[RunCheck]] = {}

    def add(self, position: int, outcome: Outcome) -> None:
        if not outcome.notes:
            return
        if (checks := self.checks.get(outcome.stamp.trial)) is None:
            checks = self.checks[outcome.stamp.trial] = [kind() for kind in self._kinds]
        for check, note in zip(checks, outcome.notes, strict=True):
            if note is not None:
                check.add(position, outcome, note)

    def findings(self, run: Episodes) -> list[Finding]:
        found = []
        for trial, checks in self.checks.items():
            where = f"In trial {trial}: " if trial is not None and len(self.checks) > 1 else ""
            for check in checks:
                found += [replace(f, message=where + f.message) for f in check.findings(run)]
        return worst_first(found)
