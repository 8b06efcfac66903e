"""The findings of any number of episodes, grouped so that they take bounded memory."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from epviz.checks.findings import SEVERITIES, Finding

VERSION = 1
"""Of the JSON. It rises when a key goes or changes its meaning, and not when one is added."""
MAX_EXAMPLES = 3
MAX_AGENTS = 8
MAX_GROUPS = 10
"""For one code and severity. Further kinds share one more group."""

_PARTICULARS = re.compile(r"""\d+|(?<!\w)'[^']*'|"[^"]*\"""")


class Case(NamedTuple):
    """A finding as plain data. An agent id that JSON cannot hold is its repr."""

    code: str
    severity: str
    topic: str
    agent_id: str | int | None
    env_t: int
    times: int
    message: str
    fix: str

    @staticmethod
    def of(finding: Finding) -> Case:
        agent: Any = finding.agent_id
        if not (agent is None or type(agent) in (str, int)):
            agent = str(agent) if isinstance(agent, str) else repr(agent)
        where = agent, int(finding.env_t), int(finding.count)
        kind = finding.code, finding.severity, finding._topic
        return Case(*kind, *where, finding.message, finding.fix)


class Outcome(NamedTuple):
    """What checking one episode gave: findings, or why there are none."""

    episode_id: str
    chunks: int = 0
    env_steps: int = 0
    cases: tuple[Case, ...] = ()
    problem: tuple[str, str] | None = None  # A file's name, and what is wrong with it.
    misfit: str | None = None  # Why it was checked without the views.


@dataclass
class Group:
    """Findings with one code, severity, leaf or view, and remedy."""

    examples: list[tuple[str, Case]] = field(default_factory=list)  # Each in another episode.
    agents: list[Any] = field(default_factory=list)
    more_agents: bool = False
    episodes: int = 0
    occurrences: int = 0
    last_episode: str | None = None

    @property
    def first(self) -> Case:
        return self.examples[0][1]

    def add(self, episode_id: str, case: Case) -> None:
        if episode_id != self.last_episode:
            self.episodes += 1
            self.last_episode = episode_id
            if len(self.examples) < MAX_EXAMPLES:
                self.examples.append((episode_id, case))
        if case.code == "short-lookback" and _numbers(case.fix) > _numbers(self.first.fix):
            # The fix that is shown must be enough for every episode.
            others = [example for example in self.examples if example[0] != episode_id]
            self.examples = [(episode_id, case), *others][:MAX_EXAMPLES]
        self.occurrences += case.times
        if case.agent_id is not None and case.agent_id not in self.agents:
            if len(self.agents) < MAX_AGENTS:
                self.agents.append(case.agent_id)
            else:
                self.more_agents = True

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.first.code,
            "severity": self.first.severity,
            "message": self.first.message,
            "fix": self.first.fix,
            "episodes": self.episodes,
            "occurrences": self.occurrences,
            "agents": self.agents,
            "more_agents": self.more_agents,
            "examples": [
                {"episode_id": id_, "agent_id": case.agent_id, "env_t": case.env_t}
                | {"count": case.times, "message": case.message, "fix": case.fix}
                for id_, case in self.examples
            ],
        }


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", text)]


class RunSummary:
    """Takes outcomes one by one. It depends on their order alone, not on where they were made."""

    def __init__(self) -> None:
        self.files = self.episodes = self.chunks = self.env_steps = self.skipped = 0
        self._problems: dict[str, str] = {}
        self._misfit: str | None = None
        self._affected: Counter[str] = Counter()
        self._groups: dict[tuple[str, str], dict[tuple[str, str] | None, Group]] = {}

    def add_problem(self, path: str, cause: str) -> None:
        """Only a file's first problem is kept."""
        self._problems.setdefault(path, cause)

    def add(self, outcome: Outcome) -> None:
        if outcome.problem is not None:
            self.skipped += 1
            self.add_problem(*outcome.problem)
            return
        if outcome.misfit is not None and self._misfit is None:
            self._misfit = (
                f"The views do not fit episode {outcome.episode_id}, so it and any like it were "
                f"checked without them. {outcome.misfit}"
            )
        self.episodes += 1
        self.chunks += outcome.chunks
        self.env_steps += outcome.env_steps
        self._affected.update({case.severity for case in outcome.cases})
        for case in outcome.cases:
            kinds = self._groups.setdefault((case.code, case.severity), {})
            kind = case.topic, _PARTICULARS.sub("", case.fix)
            key = kind if kind in kinds or len(kinds) < MAX_GROUPS else None
            kinds.setdefault(key, Group()).add(outcome.episode_id, case)

    @property
    def exit_status(self) -> int:
        if self._problems or self._misfit or not self.episodes:
            return 2
        return 1 if self._affected["error"] else 0

    def groups(self) -> list[Group]:
        """The worst first, then those in the most episodes."""
        groups = [group for kinds in self._groups.values() for group in kinds.values()]
        groups.sort(key=lambda g: (SEVERITIES.index(g.first.severity), -g.episodes, g.first.code))
        return groups

    def to_dict(self) -> dict[str, Any]:
        """The report, as docs/headless.md describes it."""
        return {
            "version": VERSION,
            "exit_status": self.exit_status,
            "files": self.files,
            "episodes": self.episodes,
            "chunks": self.chunks,
            "env_steps": self.env_steps,
            "episodes_with": {severity: self._affected[severity] for severity in SEVERITIES},
            "findings": [group.to_dict() for group in self.groups()],
            "unreadable": [{"path": p, "cause": c} for p, c in sorted(self._problems.items())],
            "episodes_skipped": self.skipped,
            "failure": self._misfit,
        }
