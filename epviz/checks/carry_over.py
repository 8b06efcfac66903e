"""Stored outputs that run on from one episode into the next: states, and advantages."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from epviz.checks.across import Basis, RunCheck, account_of
from epviz.checks.fed_steps import VALUE_OUTPUTS
from epviz.checks.findings import Evidence, Finding, amount
from epviz.checks.sightings import actors, fingerprint, rewards_of, scalars_of, table_of
from epviz.engine.columns import Rows
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, Values
from epviz.io.trained import Floats
from epviz.sources import Episodes
from epviz.views.requirement import is_state_in, is_state_out
from epviz.wording import count, named, sentence

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

MAX_STATES = 2048
"""So many last states are remembered. Envs that run side by side end episodes in between."""
TOLERANCE = 1e-4
_TARGETS = "value_targets", "value_target", "returns"
_ADVANTAGES = "advantages", "advantage"

RESET_THE_STATE = (
    "Go back to the initial state whenever an env is reset, for that env's agents alone. "
    "Meta-learning that carries its memory on needs no change."
)
STOP_AT_ENDS = (
    "Stop the GAE recursion at every end of an episode, terminated or truncated. Bootstrap from "
    "the episode's own last observation after a truncation, and from 0 after a termination, as "
    "`epviz.advantages` does."
)


@dataclass
class _Starts:
    initial: int | None = None  # The state with which the agent began its first episode.
    others: int = 0  # How often it began with another.
    carried: Basis = field(default_factory=Basis)


class CarriedStates(RunCheck):
    """A learned or random initial state varies too, but it is not one that an episode ended on."""

    codes = ("state-not-reset",)

    def __init__(self) -> None:
        self._starts: dict[AgentID, _Starts] = {}
        self._last: OrderedDict[int, None] = OrderedDict()

    @staticmethod
    def note(episode: Evidence) -> Any:
        found = []
        for lives in actors(episode):
            first, last = lives[0], lives[-1]
            if outs := sorted(filter(is_state_out, last.output_names)):
                ended = _print_of([last.outputs[key] for key in outs], last.acted[-1])
                began = _first_state(first) if first.steps.start == 0 else None
                found.append((first.id, first.env_t(first.steps.start), began, ended))
        return tuple(found) if any(began is not None for _, _, began, _ in found) else None

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        for agent, env_t, began, _ in note:
            starts = account_of(self._starts, agent, _Starts)
            if starts.initial is None:
                starts.initial = began
            elif began not in (None, starts.initial):
                starts.others += 1
                if began in self._last:
                    starts.carried.add(position, outcome, agent, env_t)
        for *_, ended in note:
            self._last[ended] = None
            self._last.move_to_end(ended)
            if len(self._last) > MAX_STATES:
                self._last.popitem(last=False)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        for agent, starts in self._starts.items():
            if starts.carried.episodes >= max(starts.others / 2, 1):
                message = (
                    f"{sentence(named(agent))} began {count(starts.carried.episodes, 'episode')} "
                    "with the very `state_out` on which an earlier one had ended, so its recurrent "
                    "state is not reset. Only meta-learning does so on purpose."
                )
                yield starts.carried.finding(
                    "state-not-reset", "warning", message, RESET_THE_STATE, "stored states"
                )


def _first_state(life: AgentView) -> int | None:
    """From its outputs, or else from what a capture saw the model get."""
    if ins := sorted(filter(is_state_in, life.output_names)):
        return _print_of([life.outputs[key] for key in ins], 0)
    (state,) = life.inputs_under("state_in", [life.env_t(0)])
    return None if state is None else _print_of([Values(Rows([state]), 0)], 0)


def _print_of(columns: Sequence[Values], agent_t: int) -> int | None:
    found = 0
    for column in columns:
        table = table_of(column, range(agent_t, agent_t + 1)) if agent_t in column.steps else {}
        if not table:
            return None
        ordered = sorted(table, key=str)
        with np.errstate(all="ignore"):
            state = {keys: table[keys].astype(np.float32) for keys in ordered}
        found = fingerprint(state, 0, found)
    return found


@dataclass
class _Ends:
    """Of one agent. `last` is its latest episode, which waits for the next."""

    last: tuple[int, Outcome, Any] | None = None
    weights: tuple[float, float] | None = None
    tested: Counter[str] = field(default_factory=Counter)
    leaks: dict[str, tuple[Basis, float]] = field(default_factory=dict)  # With the first's size.

    def test(self, kind: str, leaks: bool, agent: AgentID) -> None:
        self.tested[kind] += 1
        if leaks and self.last is not None:
            position, outcome, (_, env_t, surplus, _) = self.last
            self.leaks.setdefault(kind, (Basis(), surplus))[0].add(position, outcome, agent, env_t)


class CarriedAdvantages(RunCheck):
    """GAE makes a target of its reward, the next value and the next advantage, by two weights.

    Those are fitted within an episode. If they then give its last target from the first step of
    the next episode, the recursion has run across the end.
    """

    codes = ("advantage-leak",)

    def __init__(self) -> None:
        self._ends: dict[AgentID, _Ends] = {}

    @staticmethod
    def note(episode: Evidence) -> Any:
        names = *_TARGETS, *_ADVANTAGES
        having = (ls for ls in actors(episode) if not ls[-1].output_names.isdisjoint(names))
        with np.errstate(all="ignore"):
            return tuple(filter(None, map(_edges, having))) or None

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        for agent, start, weights, end in note:
            ends = account_of(self._ends, agent, _Ends)
            if ends.last is not None and ends.weights is not None and start is not None:
                kind, _, surplus, tolerance = ends.last[2]
                of_value, of_advantage = np.multiply(ends.weights, start).tolist()
                if abs(of_advantage) > 10 * tolerance:  # Else a right bootstrap could match too.
                    ends.test(kind, abs(surplus - of_value - of_advantage) <= tolerance, agent)
            ends.weights = weights or ends.weights
            ends.last = end and (position, outcome._replace(digest=None), end)
            if end and end[0] == "termination" and ends.weights is not None:
                ends.test("bootstrap", abs(end[2]) > 10 * end[3], agent)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        for agent, ends in self._ends.items():
            for kind in ("termination", "truncation", "bootstrap"):
                basis, surplus = ends.leaks.get(kind, (Basis(), 0.0))
                if basis.episodes < max(ends.tested[kind] / 2, 1):
                    continue
                end, why = kind, "just what GAE takes from the first step of the next episode"
                if kind == "bootstrap":
                    end, why = "termination", "although nothing follows a termination"
                message = (
                    f"The stored advantages of {named(agent)} run across {basis.episodes:,} of "
                    f"the {count(ends.tested[kind], end)} that could be tested. At env step "
                    f"{basis.example[2]} its value target is the reward plus {amount(surplus)}, "
                    f"{why}. Only a task that is meant to go on through resets is trained so."
                )
                yield basis.finding("advantage-leak", "warning", message, STOP_AT_ENDS, "stored")
                break


def _edges(lives: list[AgentView]) -> tuple[Any, ...] | None:
    """The first value and advantage, GAE's weights, and what the last target has beyond reward."""
    first, last = lives[0], lives[-1]
    steps = last.steps[-24:]
    head, tail = _estimates(first, first.steps[:1]), _estimates(last, steps)
    if head is None or tail is None:
        return None
    values, targets = tail
    rewards = rewards_of(last, steps)
    if rewards is None or not np.isfinite(surplus := targets - rewards).all():
        return None
    tolerance = TOLERANCE * float(max(np.abs(values).max(), np.abs(targets).max()))
    following = np.stack([values, targets - values], 1)[1:]
    # A cut may lie among the steps, so the last few are tried alone too.
    fits = (gae_weights(following[-n:], surplus[:-1][-n:], tolerance) for n in (len(steps), 4))
    start = (float(head[0][0]), float(head[1][0] - head[0][0])) if first.steps.start == 0 else None
    end = None
    if last.end is not None and (last.end.terminated or last.end.truncated):
        kind = "termination" if last.end.terminated and not last.end.truncated else "truncation"
        end = kind, last.env_t(steps[-1]), float(surplus[-1]), tolerance
    return first.id, start, next(filter(None, fits), None), end


def _estimates(life: AgentView, steps: range) -> tuple[Floats, Floats] | None:
    """Values and targets. Without values, the targets are plain discounted returns."""
    outputs = life.outputs

    def column(names: tuple[str, ...]) -> Floats | None:
        found = next((scalars_of(outputs[name], steps) for name in names if name in outputs), None)
        return found if found is not None and np.isfinite(found).all() else None

    values, targets = column(VALUE_OUTPUTS), column(_TARGETS)
    values = np.zeros(len(steps)) if values is None else values
    if targets is None and (advantages := column(_ADVANTAGES)) is not None:
        targets = advantages + values
    return None if targets is None else (values, targets)


def gae_weights(following: Floats, surplus: Floats, tolerance: float) -> tuple[float, float] | None:
    """Gamma, and gamma times lambda, if more steps bear them out than it takes to find them."""
    if len(surplus) < 2:
        return None
    weights, _, rank, _ = np.linalg.lstsq(following, surplus, rcond=1e-6)
    is_exact = np.abs(following @ weights - surplus).max() <= tolerance / 20
    if not (is_exact and 0 < rank < len(surplus) and -1e-3 < min(weights) <= max(weights) < 1.001):
        return None
    return float(weights[0]), float(weights[1])
