"""Breakpoints: what a running episode is watched for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from string import ascii_letters
from typing import Any, NamedTuple

from epviz.checks.agent_step import AgentStep
from epviz.checks.findings import Finding
from epviz.checks.rules import Rule, holds, names_sought, rule_of
from epviz.checks.suite import RUN_CHECKS, check_episode, known_codes
from epviz.checks.text_rules import TextRule
from epviz.engine.chunks import as_multi_agent
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.view import AgentView, ChunkView
from epviz.envs.playthrough import Playthrough
from epviz.wording import LONE_AGENT, count, named, sentence, shorten

MAX_EPISODES = 1000
"""A search for a breakpoint gives up after so many, unless the user says how long to go on."""
_IN_CODES = frozenset(ascii_letters + "-_")


class Halt(NamedTuple):
    """Why play has stopped, and the place that it concerns. `agent` may be None."""

    words: str
    agent: Hashable
    env_t: int
    error: BaseException | None = None

    def __str__(self) -> str:
        return self.words


Watch = Callable[[bool], Halt | None]
"""Is asked once after the reset and after each step, and is told if no further step will come."""


class Breakpoint(ABC):
    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def watch(self, play: Playthrough) -> Watch:
        """It is hit only by what happens from now on."""


class Lookout:
    """Watches one episode for breakpoints, which may change between steps."""

    def __init__(self, play: Playthrough) -> None:
        self._play = play
        self._watches: dict[Breakpoint, Watch] = {}

    def watch(self, breakpoints: Iterable[Breakpoint]) -> None:
        known = self._watches
        self._watches = {
            point: known.get(point) or point.watch(self._play) for point in breakpoints
        }

    def look(self, is_last: bool) -> Halt | None:
        """The first that the latest step has hit."""
        self._play.doing = f"testing the breakpoints at env step {self._play.driver.env_t}"
        halts = [watch(is_last) for watch in self._watches.values()]
        return next(filter(None, halts), None)


def breakpoints_of(given: Any) -> list[Breakpoint]:
    """What a user passed as `until` or `break_when`."""
    if given is None:
        return []
    if isinstance(given, list | tuple):
        return [point for one in given for point in breakpoints_of(one)]
    return [given if isinstance(given, Breakpoint) else _breakpoint_of(given)]


def _breakpoint_of(given: Any) -> Breakpoint:
    if isinstance(given, str):
        given = given.strip()
        if given.isdecimal():
            return AtEnvStep(int(given))
        if given in _BY_WORD:
            return _BY_WORD[given]
        if any(given in kind.codes for kind in RUN_CHECKS):
            raise ValueError(
                f"{given!r} is found across a whole run, so no single step can stop for it. "
                "Record some episodes, and pass them to epviz.check."
            )
        if given in known_codes():
            return OnFinding(given)
        near = get_close_matches(given.lower(), known_codes(), n=1, cutoff=0.85)
        if near and set(given) <= _IN_CODES:
            raise ValueError(f"No finding has the code {given!r}. Did you mean {near[0]!r}?")
    elif isinstance(given, Integral) and not isinstance(given, bool):
        if int(given) < 0:
            raise ValueError(f"Expected an env step of 0 or more as a breakpoint, got {given}.")
        return AtEnvStep(int(given))
    elif not callable(given):
        raise TypeError(
            'Expected a rule, an env step, "reward", "end", "finding" or the code of a finding as '
            f"a breakpoint, got {type(given).__name__}."
        )
    return OnRule(rule_of(given))


def none_hit(breakpoints: Sequence[Breakpoint], episodes: int) -> str:
    """It names what a typed rule has sought in vain, which may be a typing error."""
    labels = "; ".join(point.label for point in breakpoints)
    absent = names_sought(p.rule for p in breakpoints if isinstance(p, OnRule)).absent
    return " ".join([f"No breakpoint was hit in {count(episodes, 'episode')} ({labels}).", *absent])


def shown_id(agent: Hashable) -> Hashable:
    """The id under which the debugger, findings and rules know a playthrough's agent."""
    return LONE_AGENT if agent is None else agent


@dataclass(frozen=True)
class AtEnvStep(Breakpoint):
    env_t: int

    @property
    def label(self) -> str:
        return f"env step {self.env_t}"

    def watch(self, play: Playthrough) -> Watch:
        halt = Halt(f"Env step {self.env_t} is reached.", None, self.env_t)
        return lambda _: halt if len(play.episode) == self.env_t else None


@dataclass(frozen=True)
class OnReward(Breakpoint):
    """It stops when the reward is paid, although that may hang until the agent's next turn."""

    label = "a reward"

    def watch(self, play: Playthrough) -> Watch:
        def look(_: bool) -> Halt | None:
            env_t = len(play.episode)
            for agent, life in _lives(play, play.latest.rewards):
                paid = life.payments.between(env_t - 1, env_t)
                if len(paid) and paid.amounts.any():
                    words = f"{_who(agent)} was paid {paid.total():+g} at env step {env_t}."
                    return Halt(words, shown_id(agent), env_t)
            return None

        return look


@dataclass(frozen=True)
class OnEnd(Breakpoint):
    label = "an agent's end"

    def watch(self, play: Playthrough) -> Watch:
        def look(_: bool) -> Halt | None:
            env_t = len(play.episode)
            for agent, life in _touched(play):
                if life.end is not None and life.end.env_t == env_t:
                    how = "terminated" if life.end.terminated else "truncated"
                    words = f"{_who(agent)} was {how} at env step {env_t}."
                    return Halt(words, shown_id(agent), env_t)
            return None

        return look


class _LoneStep(AgentStep):
    """The step of a Gymnasium env, under the ids that `check` gives it."""

    agent_id = property(lambda _: LONE_AGENT)
    module_id = property(lambda _: DEFAULT_MODULE_ID)


@dataclass(frozen=True, eq=False)
class OnRule(Breakpoint):
    """It is tested on each step when that step's transition is complete."""

    rule: Rule

    @property
    def label(self) -> str:
        rule = self.rule
        if isinstance(rule, TextRule):
            return rule.text
        name = getattr(rule, "__name__", "")
        return f"the rule {name}" if name.isidentifier() else "your rule"

    def watch(self, play: Playthrough) -> Watch:
        tested = {agent: life.steps.stop for agent, life in ChunkView(play.episode).agents.items()}
        kind = AgentStep if play.driver.multi_agent else _LoneStep

        def look(_: bool) -> Halt | None:
            fresh: list[AgentStep] = []
            for agent, life in _touched(play):
                fresh += (kind(life, t) for t in range(tested.get(agent, 0), life.steps.stop))
                tested[agent] = life.steps.stop
            for step in sorted(fresh, key=lambda step: step.env_t):
                if holds(self.rule, step):
                    place = f"The step of {named(step.agent_id)} at env step {step.env_t}"
                    words = f"{place} matches {shorten(self.label, 120)}."
                    return Halt(words, step.agent_id, step.env_t)
            return None

        return look


@dataclass(frozen=True)
class OnFinding(Breakpoint):
    """Each new occurrence of one code, or with None of any error or warning.

    Checking the whole episode at each step would take ever longer. So that is done when the latest
    step alone shows something, each time that the length has doubled, and at the end.
    """

    code: str | None = None

    @property
    def label(self) -> str:
        return self.code or "any finding"

    def watch(self, play: Playthrough) -> Watch:
        known: Counter[Any] = Counter()

        def news() -> list[tuple[int, Finding]]:
            found = []
            for finding in self._in(play.episode):
                key = finding.code, finding.severity, finding.agent_id, finding._topic
                if finding.count > known[key]:
                    is_listed = finding.count == len(finding.env_ts)
                    found.append((finding.env_ts[-1] if is_listed else len(play.episode), finding))
                known[key] = finding.count
            return found

        def look(is_last: bool) -> Halt | None:
            env_t = len(play.episode)
            is_due = is_last or env_t & (env_t - 1) == 0 or self._in(play.episode[env_t - 1 :])
            if not (is_due and (found := news())):
                return None
            at, finding = found[0]
            again = f" again at env step {at}. The first time" if at != finding.env_t else ""
            return Halt(f"{finding.code}{again}: {finding.message}", finding.agent_id, at)

        if play.started:
            news()
        return look

    def _in(self, chunk: Any) -> list[Finding]:
        found = check_episode([as_multi_agent(chunk)])
        return [f for f in found if (f.code == self.code if self.code else f.severity != "info")]


_BY_WORD = {"reward": OnReward(), "end": OnEnd(), "finding": OnFinding()}


def _lives(play: Playthrough, agents: Iterable[Hashable]) -> list[tuple[Hashable, AgentView]]:
    return [(agent, life) for agent in agents if (life := play.life(agent)) is not None]


def _touched(play: Playthrough) -> list[tuple[Hashable, AgentView]]:
    """The agents whose transition or life the latest step may have ended."""
    if play.episode.is_done:
        return list(ChunkView(play.episode).agents.items())
    step = play.latest
    return _lives(play, {**step.observations, **step.terminateds, **step.truncateds})


def _who(agent: Hashable) -> str:
    return sentence(named(agent))
