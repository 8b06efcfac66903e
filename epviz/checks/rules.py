"""Users' own conditions on a step, for searching and for checks of their own."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from epviz.checks.agent_step import AgentStep
from epviz.checks.coverage import Coverage
from epviz.checks.digest import own_steps
from epviz.checks.findings import Finding, Report, lives_by_agent
from epviz.checks.ledger import distinct
from epviz.checks.suite import known_codes
from epviz.checks.text_rules import TextRule, truth
from epviz.engine.chunks import Chunks
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, ChunkView
from epviz.expressions import ExpressionError
from epviz.wording import named, shorten

Rule = Callable[[AgentStep], Any]
Rules = Mapping[str, Rule]


class RuleError(ValueError):
    """A rule raised, or gave no yes or no."""


def rule_of(rule: Any) -> Rule:
    """A function as it is, and text parsed."""
    if not (callable(rule) or isinstance(rule, str)):
        raise TypeError(
            'Expected a function of a step, or text such as "reward < 0", as a rule, got '
            f"{type(rule).__name__}."
        )
    return rule if callable(rule) else TextRule(rule)


def rules_of(given: Any) -> Rules:
    """What a user passed as `rules`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f'Expected rules as {{"my-code": rule}}, got {type(given).__name__}.')
    rules = {}
    for code, rule in given.items():
        if not isinstance(code, str) or not re.fullmatch(r"[\w.\- ]{1,60}", code):
            raise ValueError(f"Expected a short code such as 'my-code' for a rule, got {code!r}.")
        if code in known_codes():
            raise ValueError(f"{code!r} is the code of one of epviz's findings. Choose another.")
        try:
            rules[code] = rule_of(rule)
        except ExpressionError as error:
            raise ExpressionError(f"The rule {code!r} cannot be used. {error}") from None
    return rules


def steps_in(
    chunks: Sequence[ChunkView], since: int | None = None, until: int | None = None, by: int = 1
) -> Iterator[tuple[AgentID, Iterator[AgentStep]]]:
    """Each agent's complete transitions, each once: in order, or with `by` = -1 backwards.

    `since` and `until` are the first and the last env step at which they may begin.
    """

    def steps_of(lives: list[AgentView]) -> Iterator[AgentStep]:
        for life, steps in list(own_steps(lives))[::by]:
            within = life.steps_within(since or 0, sys.maxsize if until is None else until)
            for t in range(max(steps.start, within.start), min(steps.stop, within.stop))[::by]:
                yield AgentStep(life, t)

    for agent, lives in lives_by_agent(chunk for _, chunk in distinct(chunks)).items():
        yield agent, steps_of(lives)


def names_sought(rules: Iterable[Rule]) -> Coverage:
    """What typed rules have looked for so far, and whether any step had it."""
    coverage = Coverage()
    for rule in rules:
        coverage.add(Coverage(names=rule.names if isinstance(rule, TextRule) else {}))
    return coverage


def warn_of_absent(coverage: Coverage) -> None:
    if coverage.absent:
        warnings.warn(f"Is a rule mistyped? {' '.join(coverage.absent)}", stacklevel=3)


def holds(rule: Rule, step: AgentStep) -> bool:
    """Raises RuleError, which names the step."""
    try:
        with np.errstate(all="ignore"):
            return truth(rule(step))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        cause = str(error) if isinstance(rule, TextRule) else cause
        where = f"episode {step._life.episode.id_}, {named(step.agent_id)}, env step {step.env_t}"
        raise RuleError(
            f"The rule failed in {where}: {shorten(cause, 300).rstrip('.')}."
        ) from error


def broken_rules(chunks: Chunks, rules: Rules) -> list[Finding]:
    """A step that matches a rule is an error under the rule's code."""
    report, views = Report(chunks[0].id_), list(map(ChunkView, chunks))
    for code, rule in rules.items():
        said = f" ({rule.text})" if isinstance(rule, TextRule) else ""
        for agent, steps in steps_in(views):
            if times := [step.env_t for step in steps if holds(rule, step)]:
                message = (
                    f"The step of {named(agent)} at env step {times[0]} matches your rule "
                    f"{code!r}{said}."
                )
                fix = "This is a rule of your own. `d.find(rule)` in the debugger goes to the step."
                report.add(code, "error", agent, times, message, fix)
    return report.findings()
