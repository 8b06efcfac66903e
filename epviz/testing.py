"""Assertions for your own test suite. They raise AssertionError, and need no test framework."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from epviz.checks.differences import diff_chunks
from epviz.checks.examiner import Examiner
from epviz.checks.findings import SEVERITIES, Severity
from epviz.checks.masked_actions import BY_POLICY
from epviz.checks.rules import broken_rules, names_sought, rules_of, warn_of_absent
from epviz.checks.scan import outcomes
from epviz.checks.suite import check_stops, codes_in
from epviz.checks.summary import Outcome, RunSummary
from epviz.engine.view import ChunkView
from epviz.io.errors import LoadError, UnreadableWarning
from epviz.live.recording import record
from epviz.rllib.replaying import Replay
from epviz.sources import Episodes, episodes_of
from epviz.wording import count, printable, shorten

__all__ = ["assert_clean", "assert_episodes_equal", "assert_keeps_protocol"]

_MAX_ITEMS = 10
_MAX_LINE = 600


def assert_keeps_protocol(
    env: Any,
    policy: Any = None,
    *,
    episodes: int = 5,
    max_steps: int | None = 1000,
    seed: int | None = 0,
    ignore: Iterable[str] = (),
    severity: Severity = "warning",
) -> None:
    """Plays an env, and fails if it raises or if `epviz.check` objects to what it gave.

    Args:
        env: Any env that `epviz.record` takes.
        policy: As for `epviz.record`. None plays at random, within any action mask.
        episodes: How many episodes to play.
        max_steps: The most env steps of each. An episode that is cut short there is no fault.
        seed: Episode `i` is played with `seed + i`.
        ignore: Codes of findings that are accepted.
        severity: The mildest severity that fails. Warnings do by default, since an observation
            outside its space is one. What is only the policy's fault counts as an info.
    """
    __tracebackhide__ = True
    verdict = _Verdict(ignore, severity)
    try:
        played = record(env, policy, episodes=episodes, max_steps=max_steps, seed=seed)
    except Exception as error:
        if not hasattr(error, "epviz_episodes"):
            raise  # An argument is wrong, which says nothing about the env.
        where = [note for note in error.__notes__ if note.startswith("epviz.record was")]
        lines = [f"Playing the env raised {type(error).__name__}: {error}", *where]
        raise AssertionError(_text(lines)) from error
    for index, outcome in enumerate(outcomes(episodes_of(played), Examiner())):
        name = str(index) if seed is None else f"{index} (seed {seed + index})"
        found = [f for f in outcome.findings if f._cause != BY_POLICY or severity == "info"]
        verdict.add(outcome._replace(episode_id=name, findings=found))
    verdict.conclude("The env breaks the protocol")


def assert_clean(
    source: Any,
    views: Any = None,
    *,
    rules: Mapping[str, Any] | None = None,
    ignore: Iterable[str] = (),
    severity: Severity = "error",
) -> None:
    """Fails if `epviz.check` finds an error, if a file is unreadable, or if there is no step.

    Args:
        source: Anything that `epviz.check` takes, or the result of `epviz.rllib.what_if`.
        views: As for `epviz.check`.
        rules: Likewise.
        ignore: Codes of findings that are accepted.
        severity: The mildest severity that fails: "error", "warning" or "info". Of the findings
            across a run only errors do, since the others are guesses.
    """
    __tracebackhide__ = True
    examiner = Examiner(views, rules=rules_of(rules))
    verdict = _Verdict(ignore, severity, examiner.rules)
    if isinstance(source, Replay):
        if views is not None:
            raise ValueError("A replay has been checked already. Pass `views` to `what_if`.")
        name = str(source.findings[0].episode_id) if source.findings else ""
        found = list(source.findings)
        if examiner.rules and source.chunks:
            found += broken_rules(source.chunks, examiner.rules)
            name = str(source.chunks[0].id_)
        verdict.add(Outcome(name, found, env_steps=sum(map(len, source.chunks))))
    else:
        episodes = _episodes(source)
        verdict.summary.add_about_run(check_stops(episodes.stops))
        for outcome in outcomes(episodes, examiner):
            verdict.add(outcome)
        verdict.summary.conclude(episodes, guesses=False)
    warn_of_absent(names_sought(examiner.rules.values()))
    verdict.conclude(f"The {'replay' if isinstance(source, Replay) else 'run'} is not clean")


def assert_episodes_equal(a: Any, b: Any, *, rtol: float = 1e-6, atol: float = 1e-9) -> None:
    """Fails if `epviz.diff` finds a difference, or if there is nothing to compare.

    Args:
        a: One episode or several: anything that `epviz.show` takes. Several are paired in order.
        b: Likewise.
        rtol: As for `epviz.diff`.
        atol: As for `epviz.diff`.
    """
    __tracebackhide__ = True
    left, right = _episodes(a), _episodes(b)
    if len(left) != len(right):
        raise AssertionError(f"a has {count(len(left), 'episode')}, but b has {len(right):,}.")
    observed = False
    for index in range(len(left)):
        try:
            ours, theirs = left[index], right[index]
        except LoadError as error:
            raise AssertionError(_unreadable([error])) from None
        if found := diff_chunks(ours, theirs, rtol, atol, _MAX_ITEMS + 1):
            which = "The episodes" if len(left) == 1 else f"The episodes at index {index}"
            lines = [f"{which} differ (a != b, with {rtol=} and {atol=}):"]
            lines += (f"  {difference}" for difference in found[:_MAX_ITEMS])
            more = ["  ... and more, which epviz.diff lists."] if found[_MAX_ITEMS:] else []
            raise AssertionError(_text(lines + more))
        observed |= any(agent.held for chunk in ours for agent in ChunkView(chunk).agents.values())
    if not observed:
        raise AssertionError("Nothing was compared: neither side holds an observation.")


class _Verdict:
    """The findings that count, grouped across episodes as `epviz check` groups them."""

    def __init__(self, ignore: Iterable[str], severity: Severity, own: Iterable[str] = ()) -> None:
        self.ignore = codes_in(ignore, own)
        if severity not in SEVERITIES:
            raise ValueError(f"Expected one of {SEVERITIES} as `severity`, got {severity!r}.")
        self.failing = SEVERITIES[: SEVERITIES.index(severity) + 1]
        self.summary, self.faulty = RunSummary(self.ignore), 0

    def add(self, outcome: Outcome) -> None:
        __tracebackhide__ = True
        if isinstance(outcome.error, LoadError):
            raise AssertionError(_unreadable([outcome.error]))
        if outcome.error is not None:
            raise outcome.error
        found = outcome.findings
        counted = [f for f in found if f.severity in self.failing and f.code not in self.ignore]
        self.summary.add(outcome._replace(findings=counted))
        self.faulty += bool(counted)

    def conclude(self, failure: str) -> None:
        __tracebackhide__ = True
        episodes = count(self.summary.episodes, "episode")
        if self.summary.groups():
            where = f"in {self.faulty:,} of" if self.faulty else "about the whole of its"
            opening = f"{failure}: findings {where} {episodes}."
            raise AssertionError(_text([opening, *self.lines()]))
        if not self.summary.env_steps:
            raise AssertionError(f"Nothing was checked: there is no env step in {episodes}.")

    def lines(self) -> Iterator[str]:
        groups = self.summary.groups()
        for group in groups[:_MAX_ITEMS]:
            name, first = group.examples[0]
            where = f"in {count(group.episodes, 'episode')}, as at env step {first.env_t} of"
            where = f"{where} episode {name}" if group.episodes else "in the run"
            yield f"  {first.severity} {first.code} {where}"
            yield f"    {first.message}"
            yield f"    Fix: {first.fix}"
        if rest := groups[_MAX_ITEMS:]:
            codes = ", ".join(dict.fromkeys(group.first.code for group in rest))
            yield f"  ... and more ({codes}), which epviz.check lists."


def _episodes(source: Any) -> Episodes:
    __tracebackhide__ = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnreadableWarning)  # It fails instead.
            episodes = episodes_of(source)
    except LoadError as error:
        raise AssertionError(_unreadable([error])) from None
    except FileNotFoundError as error:
        raise AssertionError(_text([f"There is nothing to read: {error}"])) from None
    if episodes.problems:
        raise AssertionError(_unreadable(episodes.problems))
    return episodes


def _unreadable(problems: list[LoadError]) -> str:
    lines = [f"{count(len(problems), 'path')} could not be read:"]
    lines += (f"  {problem.path}: {problem.cause}" for problem in problems[:_MAX_ITEMS])
    if rest := len(problems[_MAX_ITEMS:]):
        lines.append(f"  ... and {rest:,} more.")
    return _text(lines)


def _text(lines: Iterable[str]) -> str:
    """Lines of bounded length, in which no control character from the data reaches a terminal."""
    return "\n".join(printable(shorten(line, _MAX_LINE)) for line in lines)
