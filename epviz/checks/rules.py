"""Users' own conditions on a step, for searching and for checks of their own."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from epviz.checks.coverage import Coverage
from epviz.checks.digest import own_steps
from epviz.checks.findings import Finding, Report, lives_by_agent
from epviz.checks.ledger import distinct
from epviz.checks.suite import known_codes
from epviz.engine.chunks import Chunks
from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.values import leaves_of, names_in
from epviz.engine.view import AgentView, ChunkView
from epviz.expressions import Expression, ExpressionError, Named, Reference, require_known
from epviz.wording import named, shorten

Rule = Callable[["AgentStep"], Any]
Rules = Mapping[str, Rule]
_SHORT = {"obs": "observation", "next_obs": "next_observation"}


class AgentStep:
    """One complete transition of one agent, as a rule gets it.

    `observation` and `info` came at `env_t`. `action` and `outputs` are the answer to them, and
    `reward` is all that was paid until `next_observation` and `next_info` came. The flags say
    whether the agent ended then.
    """

    __slots__ = ("_life", "agent_t")

    def __init__(self, life: AgentView, agent_t: int) -> None:
        self._life, self.agent_t = life, agent_t

    def __repr__(self) -> str:
        return f"<step of {named(self.agent_id)} at env step {self.env_t}>"

    agent_id = property(lambda self: self._life.id)
    module_id = property(lambda self: self._life.module_id)
    env_t = property(lambda self: self._life.env_t(self.agent_t))
    observation = property(lambda self: self._life.observations[self.agent_t])
    info = property(lambda self: self._life.infos[self.agent_t])
    action = property(lambda self: self._life.actions[self.agent_t])
    outputs = property(lambda self: self._life.outputs_at(self.agent_t))
    reward = property(lambda self: self._life.reward(self.agent_t))
    next_observation = property(lambda self: self._life.observations[self.agent_t + 1])
    next_info = property(lambda self: self._life.infos[self.agent_t + 1])
    terminated = property(lambda self: self._is_last() and bool(self._life.end.terminated))
    truncated = property(lambda self: self._is_last() and bool(self._life.end.truncated))

    def _is_last(self) -> bool:
        return self._life.end is not None and self.agent_t + 2 == self._life.held.stop


FIELDS = [name for name in dir(AgentStep) if not name.startswith("_")]


class RuleError(ValueError):
    """A rule raised, or gave no yes or no."""


class _Lacking:
    """What a step lacks. Nothing that is said of it is true."""

    def _itself(self, *_: Any, **__: Any) -> Any:
        return self

    __array_ufunc__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _itself


_ABSENT = _Lacking()


def _truth(value: Any) -> bool:
    if value is _ABSENT:
        return False
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if (size := np.size(value := to_host(value))) != 1 and isinstance(value, np.ndarray):
        raise ValueError(f"it gives {size} values, not one. Put any(...) or all(...) around them")
    return bool(value)


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    def applied(*values: Any) -> Any:
        return _ABSENT if any(value is _ABSENT for value in values) else function(*values)

    return applied


def _numbers(*values: Any) -> Any:
    return np.concatenate([np.ravel(to_host(leaf)) for leaf in leaves_of(values)])


def _over_leaves(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return _on_values(lambda *values: function(_numbers(*values)))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "and": lambda values: all(map(_truth, values)),
    "or": lambda values: any(map(_truth, values)),
    "not": lambda value: not _truth(value),
    "in": _on_values(lambda item, items: item in items),
    "isnull": lambda value: value is None or value is _ABSENT,
    "isnan": _over_leaves(lambda numbers: np.isnan(numbers).any()),
    "abs": _on_values(lambda value: np.abs(value)),
    "len": _on_values(len),
    **{f.__name__: _over_leaves(f) for f in (np.any, np.all, np.min, np.max, np.sum, np.mean)},
}


class TextRule:
    """A rule that was typed, such as `reward < 0 and info.crashed`.

    Attributes:
        names: The parts of fields that it has looked for, and whether any step had each.
    """

    def __init__(self, text: str) -> None:
        self.text, self._condition = text, Expression(text, _OPERATIONS, _is_path)
        for name, *keys in self._condition.references:
            for field in (name.partition("/")[0], *(key for key in keys if type(key) is Named)):
                require_known(_SHORT.get(field, field), FIELDS, "field")
        self.names: dict[str, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TextRule, (self.text,)

    def __call__(self, step: AgentStep) -> Any:
        return self._condition(lambda reference: self._look_up(step, reference))

    def _look_up(self, step: AgentStep, reference: Reference) -> Any:
        name, *path = reference[0].split("/")
        value = getattr(step, _SHORT.get(name, name))
        for key in (*path, *reference[1:]):
            if type(key) is Named:
                key = np.asarray(self._look_up(step, (str(key),))).item()
            if (value := _part(to_host(value), key)) is _ABSENT:
                self.names.setdefault(_text_of(reference), False)
                return value
        if path or reference[1:]:
            self.names[_text_of(reference)] = True
        return to_host(value)


def _is_path(name: str) -> bool:
    return name.removeprefix("next_").startswith(("obs/", "observation/", "info/", "outputs/"))


def _text_of(reference: Reference) -> str:
    return "/".join(map(str, reference))


def _part(value: Any, key: Any) -> Any:
    """Only containers are looked into, and never an object's attributes."""
    if isinstance(value, np.ndarray) and isinstance(key, str) and key.isdecimal():
        key = int(key)
    if isinstance(value, np.ndarray | tuple | list) and isinstance(key, int | slice):
        is_there = np.ndim(value) if isinstance(value, np.ndarray) else True
        fits = is_there and (isinstance(key, slice) or -len(value) <= key < len(value))
        return value[key] if fits else _ABSENT
    names = names_in(value)
    return value[names[str(key)]] if str(key) in names else _ABSENT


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
            return _truth(rule(step))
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
