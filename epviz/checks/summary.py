"""The findings of any number of episodes, grouped so that they take bounded memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from epviz.checks.across import RunCheck, Trials, earliest
from epviz.checks.coverage import Coverage
from epviz.checks.digest import Digest, Stamp
from epviz.checks.findings import SEVERITIES, Finding, amount
from epviz.checks.suite import RUN_CHECKS
from epviz.io.errors import LoadError
from epviz.io.formats.capture.folders import is_rotation
from epviz.sources import Episodes
from epviz.wording import count

C = TypeVar("C", bound=RunCheck)
VERSION = 1
"""Of the JSON. It rises when a key goes or changes its meaning, and not when one is added."""
MAX_EXAMPLES = 3
MAX_AGENTS = 8
MAX_GROUPS = 10
"""For one code and severity. Further kinds share one more group."""


class Outcome(NamedTuple):
    """What checking one episode gave: findings, or why there are none."""

    episode_id: str
    findings: Sequence[Finding] = ()
    chunks: int = 0
    env_steps: int = 0
    coverage: Coverage = Coverage()
    problem: LoadError | None = None  # Why it was not checked.
    misfit: str | None = None  # Why it was checked without the views.
    error: Exception | None = None  # What was raised for either. It does not leave a worker.
    stamp: Stamp = Stamp()
    digest: Digest | None = None
    notes: tuple[Any, ...] = ()  # For the checks of a whole run.
    capture: str | None = None  # The folder of the capture that has the episode.

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)


@dataclass
class Group:
    """Findings with one code, severity, leaf or view, and cause."""

    examples: list[tuple[str, Finding]] = field(default_factory=list)  # Each in another episode.
    agents: list[Any] = field(default_factory=list)
    more_agents: bool = False
    episodes: int = 0
    occurrences: int = 0
    last_episode: str | None = None
    lost_gains: float = 0.0  # Losses of either sign are summed apart, or they would cancel out.
    lost_penalties: float = 0.0
    first_position: int | None = None  # Of the first episode that has it, counted from 0.
    first_iteration: int | None = None
    by_trial: dict[str | None, int] = field(default_factory=dict)  # Only if it is run-wide.

    @property
    def is_run_wide(self) -> bool:
        """Whether no episode shows it alone. Then only its examples are known by name."""
        return bool(self.by_trial)

    @property
    def first(self) -> Finding:
        return self.examples[0][1]

    def add(self, episode_id: str, finding: Finding) -> None:
        if episode_id != self.last_episode:
            self.episodes += 1
            self.last_episode = episode_id
            if len(self.examples) < MAX_EXAMPLES:
                self.examples.append((episode_id, finding))
        if finding._size > self.first._size:  # The fix that is shown must be enough for all.
            others = [example for example in self.examples if example[0] != episode_id]
            self.examples = [(episode_id, finding), *others][:MAX_EXAMPLES]
        self.occurrences += int(finding.count)
        if math.isfinite(finding._lost):
            self.lost_gains += finding._lost_apart[0]
            self.lost_penalties += finding._lost_apart[1]
        if (agent := _agent(finding)) is not None and agent not in self.agents:
            if len(self.agents) < MAX_AGENTS:
                self.agents.append(agent)
            else:
                self.more_agents = True

    def add_about_run(self, finding: Finding) -> None:
        """Findings of one trial may rest on the same episodes, so the greatest number counts."""
        id_ = "" if finding.episode_id is None else str(finding.episode_id)
        is_shown = finding._episodes and any(id_ == shown for shown, _ in self.examples)
        self.last_episode = id_ if is_shown else None
        self.add(id_, finding)
        if finding._episodes:
            trial = finding._trial
            self.by_trial[trial] = max(self.by_trial.get(trial, 0), finding._episodes)
        self.episodes = sum(self.by_trial.values())
        self.seen_at(finding._position, finding._since)

    def seen_at(self, position: int | None, iteration: int | None) -> None:
        self.first_position = earliest(self.first_position, position)
        self.first_iteration = earliest(self.first_iteration, iteration)

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.first.code,
            "severity": self.first.severity,
            "message": self.first.message,
            "fix": self.first.fix,
            "run_wide": self.is_run_wide,
            "episodes": self.episodes,
            "occurrences": self.occurrences,
            "lost_reward": {"positive": self.lost_gains, "negative": self.lost_penalties},
            "first_episode": self.first_position,
            "first_iteration": self.first_iteration,
            "agents": self.agents,
            "more_agents": self.more_agents,
            "examples": [
                {"episode_id": id_, "agent_id": _agent(finding), "env_t": int(finding.env_t)}
                | {"count": int(finding.count), "message": finding.message, "fix": finding.fix}
                for id_, finding in self.examples
            ],
        }


def _agent(finding: Finding) -> Any:
    """An agent id that JSON cannot hold is its repr."""
    agent = finding.agent_id
    if agent is None or type(agent) is int:
        return agent
    return str(agent) if isinstance(agent, str) else repr(agent)


def lost_in_words(gains: float, penalties: float) -> str:
    """What a group cost, such as "+3 and -2". It is empty for nothing."""
    return " and ".join(amount(lost) for lost in (gains, penalties) if lost)


def run_wide_in_words(severities: Iterable[str]) -> str:
    """What a count of episodes with errors leaves out, to follow it. It is empty for nothing."""
    counts = Counter(severities)
    parts = [count(counts[name], name) for name in ("error", "warning") if counts[name]]
    return f" The run as a whole has {' and '.join(parts)}." * bool(parts)


def misfit_text(outcome: Outcome) -> str:
    return (
        f"The views do not fit episode {outcome.episode_id}, so it and any like it were checked "
        f"without them. {outcome.misfit}"
    )


class RunSummary:
    """Takes outcomes one by one. It depends on their order alone, not on where they were made."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self.coverage, self._ignored = Coverage(), ignored
        self.files = self.episodes = self.chunks = self.env_steps = self.skipped = 0
        self._trials = Trials(RUN_CHECKS)
        self._problems: dict[str, str] = {}
        self._misfit: str | None = None
        self._affected: Counter[str] = Counter()
        self._groups: dict[tuple[str, str, bool], dict[tuple[str, str] | None, Group]] = {}

    def add_problem(self, problem: LoadError) -> None:
        """Only a file's first problem is kept. One that was rotated away has none."""
        if not is_rotation(problem):
            self._problems.setdefault(problem.path, problem.cause)

    def add(self, outcome: Outcome, position: int | None = None) -> None:
        """`position` is the episode's in the run, if some are left out."""
        if outcome.problem is not None:
            self.skipped += 1
            self.add_problem(outcome.problem)
            self.coverage.add(outcome.coverage)
            return
        if outcome.misfit is not None and self._misfit is None:
            self._misfit = misfit_text(outcome)
        position = self.episodes + self.skipped if position is None else position
        self._trials.add(position, outcome)
        self.episodes += 1
        self.chunks += outcome.chunks
        self.env_steps += outcome.env_steps
        self.coverage.add(outcome.coverage)
        findings = [finding for finding in outcome.findings if finding.code not in self._ignored]
        self._affected.update({finding.severity for finding in findings})
        for finding in findings:
            group = self._group_for(finding)
            group.add(outcome.episode_id, finding)
            group.seen_at(position, outcome.stamp.iteration)

    def conclude(self, run: Episodes, *, guesses: bool = True) -> list[Finding]:
        """Adds and returns what the episodes show together. What is no error there is a guess."""
        found = [f for f in self._trials.findings(run) if guesses or f.severity == "error"]
        self.add_about_run(found)
        return found

    def run_checks(self, kind: type[C]) -> dict[str | None, C]:
        """Each trial's check of one kind."""
        return {t: c for t, cs in self._trials.checks.items() for c in cs if isinstance(c, kind)}

    def add_about_run(self, findings: Iterable[Finding]) -> None:
        """Such a finding names an episode as its example, and says how many it rests on."""
        for finding in findings:
            if finding.code not in self._ignored:
                self._group_for(finding).add_about_run(finding)

    def _group_for(self, finding: Finding) -> Group:
        kinds = self._groups.setdefault((finding.code, finding.severity, finding._episodes > 0), {})
        kind = finding._topic, finding._cause
        return kinds.setdefault(kind if kind in kinds or len(kinds) < MAX_GROUPS else None, Group())

    @property
    def exit_status(self) -> int:
        if self._problems or self._misfit or not (self.episodes or self._groups):
            return 2
        return int(any(severity == "error" for _, severity, _ in self._groups))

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
            "seen": self.coverage.seen,
            "not_seen": self.coverage.not_seen,
            "limits": self.coverage.limits,
            "evidence": self.coverage.sentences(),
            "ignored": sorted(self._ignored),
            "findings": [group.to_dict() for group in self.groups()],
            "unreadable": [{"path": p, "cause": c} for p, c in sorted(self._problems.items())],
            "episodes_skipped": self.skipped,
            "failure": self._misfit,
        }
