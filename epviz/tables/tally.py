"""A run's outcomes as they come in, and the tables and grouped findings that they add up to."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from epviz.checks.coverage import Coverage
from epviz.checks.findings import Finding
from epviz.checks.suite import check_stops
from epviz.checks.summary import Group, Outcome, RunSummary
from epviz.io.errors import LoadError
from epviz.io.formats.capture.folders import is_rotation
from epviz.sources import Episodes
from epviz.tables.frames import FRAMES, frame_of, joined
from epviz.tables.outcome_rows import (
    AGENT_COLUMNS,
    EPISODE_COLUMNS,
    MAX_SIDES,
    agent_rows,
    episode_row,
)

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Positions = NDArray[np.intp]
GroupKey = tuple[str, ...]
_Packed = tuple[tuple[str, ...], tuple[Any, ...]]
"""A dict as its keys, which many share, and its values."""
_NO_FIT = (0.0,) * 5
_OF_THE_EPISODE = "episode_id", "trial", "iteration", "time", "evaluation"


def key_of(group: Group) -> GroupKey:
    """It stays the same while the run grows."""
    return _key(group.first)


def _key(finding: Finding) -> GroupKey:
    return finding.code, finding.severity, finding._topic, finding._cause


class RunVerdict(NamedTuple):
    """The findings of a run, or of one of its trials."""

    summary: RunSummary
    members: dict[GroupKey, Positions]  # The episodes that have each group's findings.
    problems: Sequence[LoadError] = ()  # One for each episode that could not be checked.

    @property
    def rotated(self) -> int:
        """How many episodes a capture dropped before they were checked."""
        return self.summary.skipped - len(self.problems)


_NO_VERDICT = RunVerdict(RunSummary(), {})


class ActionCounts(NamedTuple):
    """How often a row of the agents took a discrete action: an item for each such pair."""

    rows: Positions
    codes: Positions  # Into `names`.
    counts: NDArray[np.float64]
    names: list[str]


@dataclass(frozen=True, eq=False)
class RunFacts:
    """What is known of a run at one moment. It never changes, so any thread may read it.

    Attributes:
        outcomes: They have no digests. None stands for an episode that has not been checked.
        table: That of `epviz.table`. An episode that has not been checked has its id, and nulls.
        agents: A row for each agent of a checked episode. `owners` has its episode's position.
        fits: The `fit` of each of `agents`, or zeros.
        fates: The `fates` of each of `agents`.
        verdicts: By trial, and under None for the whole run.
    """

    episodes: Episodes
    outcomes: Sequence[Outcome | None]
    table: pd.DataFrame
    agents: pd.DataFrame
    owners: Positions
    actions: ActionCounts
    fits: NDArray[np.float64]
    fates: NDArray[np.float64]
    verdicts: dict[str | None, RunVerdict]
    _memos: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def checked(self) -> int:
        return len(self.outcomes) - self.outcomes.count(None)

    @property
    def is_complete(self) -> bool:
        return self.checked == len(self.episodes)

    @property
    def trials(self) -> list[str]:
        return [trial for trial in self.verdicts if trial is not None]

    def verdict(self, trial: str | None) -> RunVerdict:
        """A trial that has no checked episode has no findings."""
        return self.verdicts.get(trial) or _NO_VERDICT

    def instances(self, key: GroupKey, trial: str | None) -> Iterator[tuple[str, Finding]]:
        """A group's example, with its episode's id, and then its other findings, the last first."""
        verdict = self.verdict(trial)
        for group in verdict.summary.groups():
            if key_of(group) == key:
                yield from group.examples if group.is_run_wide else group.examples[:1]
        members = (self.outcomes[at] for at in verdict.members.get(key, ())[::-1])
        for outcome in filter(None, members):
            yield from ((outcome.episode_id, f) for f in outcome.findings if _key(f) == key)

    @cached_property
    def sides(self) -> list[str]:
        """The columns that have the return of one agent or module, unless that is the total."""
        sides = [name for name in self.table.columns if name.startswith("return/")]
        is_total = len(sides) == 1 and self.table[sides[0]].equals(self.table["total_reward"])
        return [] if is_total else sides

    @cached_property
    def is_whole(self) -> NDArray[np.bool_]:
        """Whether each episode was seen from its reset to its end."""
        codes, endings = self.codes("ending")
        is_over = np.array([*(ending != "unfinished" for ending in endings), False])[codes]
        begun = [one is not None and not one.coverage.may_lack_start for one in self.outcomes]
        return np.asarray(is_over & np.array(begun, bool))

    @cached_property
    def filmed(self) -> frozenset[str]:
        """The ids of the episodes that have frames."""
        places = np.flatnonzero(self.numbers(FRAMES) > 0) if FRAMES in self.table else ()
        return frozenset(self.episodes.ids[at] for at in places)

    def filmed_instance(self, key: GroupKey, trial: str | None) -> tuple[str, Finding] | None:
        """The first of `instances` whose episode has frames."""
        instances = self.instances(key, trial) if self.filmed else ()
        return next((one for one in instances if one[0] in self.filmed), None)

    def is_nan(self, column: str, at: int) -> bool:
        """Whether an episode's return is NaN. The table has the same for one that it lacks."""
        if not np.isnan(self.numbers(column)[at]):
            return False
        own = np.arange(*np.searchsorted(self.owners, [at, at + 1]))
        spoiled = own[~np.isfinite(self.numbers("total_reward", True)[own])].tolist()
        by = "module_id" if len(own) > MAX_SIDES else "agent_id"
        sides = (f"return/{self.agents[by].iloc[row]}" for row in spoiled)
        return any(column in ("total_reward", side) for side in sides)

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memos:
            self._memos[key] = compute()
        result: T = self._memos[key]
        return result

    def numbers(self, column: str, of_agents: bool = False) -> NDArray[np.float64]:
        """A column of numbers or flags, with NaN for null."""
        frame = self.agents if of_agents else self.table
        key = "numbers", column, of_agents
        return self.memo(key, lambda: frame[column].to_numpy(float, na_value=np.nan))

    def codes(self, column: str, of_agents: bool = False) -> tuple[Positions, list[str]]:
        """A column as indices into its distinct values, with -1 for null."""

        def factorize() -> tuple[Positions, list[str]]:
            values = (self.agents if of_agents else self.table)[column]
            codes, names = (
                values.astype("string") if values.dtype == object else values
            ).factorize()
            return codes, list(map(str, names))

        return self.memo(("codes", column, of_agents), factorize)

    def in_trial(self, trial: str | None) -> NDArray[np.bool_]:
        codes, names = self.codes("trial")
        if trial is None or trial not in names:
            return np.full(len(codes), trial is None)
        return np.asarray(codes == names.index(trial))


class _Tallied(NamedTuple):
    version: Hashable
    outcome: Outcome  # Without its digest.
    row: _Packed
    agents: tuple[_Packed, ...]
    actions: tuple[_Packed, ...]
    fits: tuple[tuple[float, ...], ...]
    fates: tuple[tuple[int, int], ...]


class Tally:
    """Keeps each episode's outcome by its id, so that only new and changed ones need checking."""

    def __init__(self) -> None:
        self._kept: dict[str, _Tallied] = {}
        self._keys: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._coverages: dict[Hashable, Coverage] = {}

    def lacking(self, ids: Sequence[str], versions: Sequence[Hashable]) -> list[int]:
        """Forgets the episodes that have gone or changed, and says which are still to be added."""
        known = ((id_, self._kept.get(id_), v) for id_, v in zip(ids, versions, strict=True))
        self._kept = {id_: one for id_, one, v in known if one is not None and one.version == v}
        return [at for at, id_ in enumerate(ids) if id_ not in self._kept]

    def add(self, outcome: Outcome, version: Hashable = None) -> None:
        agents = agent_rows(outcome)
        for row, name in itertools.product(agents, _OF_THE_EPISODE):
            del row[name]
        digests = outcome.digest.agents if outcome.digest else []
        seen = outcome.coverage
        seen = self._coverages.setdefault((*seen.facts.items(), *seen.names.items()), seen)
        self._kept[outcome.episode_id] = _Tallied(
            version,
            outcome._replace(digest=None, error=None, coverage=seen),
            self._packed(episode_row(outcome)),
            tuple(map(self._packed, agents)),
            tuple(self._packed(agent.actions) for agent in digests),
            tuple(agent.fit or _NO_FIT for agent in digests),
            tuple(agent.fates for agent in digests),
        )

    def _packed(self, row: Mapping[str, Any]) -> _Packed:
        keys = tuple(row)
        return self._keys.setdefault(keys, keys), tuple(row.values())

    def facts(self, episodes: Episodes) -> RunFacts:
        kept = list(map(self._kept.get, episodes.ids))
        found = [(at, one) for at, one in enumerate(kept) if one is not None]
        pairs = zip(episodes.ids, kept, strict=True)
        rows = ((("episode_id",), (id_,)) if one is None else one.row for id_, one in pairs)
        of_agents = {k: kind for k, kind in AGENT_COLUMNS.items() if k not in _OF_THE_EPISODE}
        outcomes = [(at, one.outcome) for at, one in found]
        by_trial = defaultdict(list)
        for at, outcome in outcomes:
            by_trial[outcome.stamp.trial].append((at, outcome))
        verdicts: dict[str | None, RunVerdict] = {None: _verdict(episodes, outcomes)}
        for trial in sorted(filter(None, by_trial)):
            is_all = len(by_trial) == 1
            verdicts[trial] = verdicts[None] if is_all else _verdict(episodes, by_trial[trial])
        return RunFacts(
            episodes,
            [one and one.outcome for one in kept],
            _frame(rows, EPISODE_COLUMNS),
            _frame((row for _, one in found for row in one.agents), of_agents),
            np.array([at for at, one in found for _ in one.agents], np.intp),
            _action_counts([taken for _, one in found for taken in one.actions]),
            np.array([fit for _, one in found for fit in one.fits], float).reshape(
                -1, len(_NO_FIT)
            ),
            np.array([pair for _, one in found for pair in one.fates], float).reshape(-1, 2),
            verdicts,
        )


def _frame(rows: Iterable[_Packed], fixed: Mapping[str, str]) -> pd.DataFrame:
    parts = [
        dict(zip(keys, map(list, zip(*map(itemgetter(1), alike), strict=True)), strict=True))
        for keys, alike in itertools.groupby(rows, itemgetter(0))
    ]
    return frame_of(joined(parts), fixed)


def _action_counts(taken: Sequence[_Packed]) -> ActionCounts:
    codes: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    return ActionCounts(
        np.repeat(np.arange(len(taken)), np.array([len(keys) for keys, _ in taken], np.intp)),
        np.array([codes[name] for keys, _ in taken for name in keys], np.intp),
        np.array([count for _, counts in taken for count in counts], float),
        list(codes),
    )


def _verdict(episodes: Episodes, outcomes: Iterable[tuple[int, Outcome]]) -> RunVerdict:
    summary, members, problems = RunSummary(), defaultdict(list), []
    summary.add_about_run(check_stops(episodes.stops))
    for at, outcome in outcomes:
        summary.add(outcome, at)
        if outcome.problem is not None and not is_rotation(outcome.problem):
            problems.append(outcome.problem)
        for group in summary.groups() if outcome.findings else ():
            if group.last_episode == outcome.episode_id:
                members[id(group)].append(at)
    summary.conclude(episodes)
    for group in summary.groups():
        if group.is_run_wide:
            members[id(group)] = sorted(episodes.ids.index(id_) for id_, _ in group.examples)
    by_key = {key_of(g): np.array(members[id(g)], np.intp) for g in summary.groups()}
    return RunVerdict(summary, by_key, problems)
