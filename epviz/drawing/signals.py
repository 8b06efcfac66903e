"""The numbers that can be drawn under a lane: which there are, and their values by env step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from epviz.checks.distributions import DIST_INPUTS, Choices, choices_of
from epviz.drawing.action_names import NO_NAMES, ActionNames
from epviz.drawing.briefs import scalar
from epviz.drawing.lanes import Lane, Lanes
from epviz.drawing.learnt import STORED_OUTPUTS, Asked, Taught, numbers_of, value_in
from epviz.drawing.scores import Scorer, Scores
from epviz.engine.values import descend, leaves_with_paths, path_text
from epviz.engine.view import AgentView, Ints
from epviz.io.trained import Floats

MAX_SIGNALS = 6
MAX_AGENTS_UNASKED = 8
BUILT_IN = "value", "advantage", "trained", "entropy", "reward"
SCORED = "policy/value", "policy/prob", "policy/gap", "policy/entropy"
OUTPUTS, INFO = "outputs/", "info/"
_BLOCK = 64
_STEPS_AT_ONCE = 50_000
_LANES_SAMPLED, _INFOS_SAMPLED, _MAX_LEAVES = 40, 64, 100


@dataclass(frozen=True)
class Extras:
    """What the user wants on and under the lanes. No `signals` means those of the Learner."""

    signals: tuple[str, ...] | None = None
    action_names: ActionNames = NO_NAMES
    gamma: float | None = None
    lambda_: float | None = None
    scorer: Scorer | None = None
    scorings: int = 0  # How often the user has asked for more steps to be scored.

    def __post_init__(self) -> None:
        for name, number in zip(("gamma", "lambda_"), self.asked, strict=True):
            if number is not None and not 0 <= number <= 1:
                raise ValueError(f"Expected a {name} from 0 to 1, got {number!r}.")

    @property
    def asked(self) -> Asked:
        return self.gamma, self.lambda_


def signal_names(names: Iterable[str] | str | None) -> tuple[str, ...] | None:
    """What a user gave, checked. An episode that lacks one of them just has no row for it."""
    if names is None:
        return None
    chosen = tuple(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in chosen:
        if name not in BUILT_IN + SCORED and not (
            isinstance(name, str) and name.startswith((OUTPUTS, INFO))
        ):
            raise ValueError(
                f"Expected one of the signals {', '.join(BUILT_IN)}, or a path such as "
                f"'outputs/action_logp' or 'info/lives', got {name!r}."
            )
    if len(chosen) > MAX_SIGNALS:
        raise ValueError(f"There is room for {MAX_SIGNALS} signals, got {len(chosen)}.")
    return chosen


class Points(NamedTuple):
    """A curve in a window. If it is binned, `y` are means, between `low` and `high`."""

    x: Floats
    y: Floats
    low: Floats
    high: Floats
    is_binned: bool


class Curve:
    """The finite ones of some numbers, by env step."""

    def __init__(self, env_t: Ints, numbers: Floats) -> None:
        known = np.isfinite(numbers)
        self.env_t, self.y = (env_t, numbers) if known.all() else (env_t[known], numbers[known])

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def _blocks(self) -> list[Floats]:
        """The sum and extremes of each block, so that a long window does not cost its steps."""
        starts = np.arange(0, len(self), _BLOCK)
        return [f.reduceat(self.y, starts) for f in (np.add, np.minimum, np.maximum)]

    def within(self, start: int, stop: int, most: int) -> Points:
        """From one env step to another, in at most so many points, or in half as many bins."""
        first, end = self.env_t.searchsorted([start, stop + 1]).tolist()
        if end - first <= most:
            y = self.y[first:end]
            return Points(self.env_t[first:end].astype(float), y, y, y, False)
        most //= 2
        size = -(-(stop - start + 1) // most)
        cuts = self.env_t.searchsorted(np.arange(start // size + 1, stop // size + 1) * size)
        head, tail = -(-first // _BLOCK), end // _BLOCK
        if end - first < 8 * _BLOCK * most:
            places, parts = np.arange(first, end), [self.y[first:end]] * 3
        else:  # Whole blocks, with the single steps before and after them.
            before, after = slice(first, head * _BLOCK), slice(tail * _BLOCK, end)
            places = np.r_[before, np.arange(head, tail) * _BLOCK, after]
            parts = [np.r_[self.y[before], b[head:tail], self.y[after]] for b in self._blocks]
        starts = np.unique(np.r_[0, places.searchsorted(cuts)])
        starts = starts[starts < len(places)]
        edges = np.r_[places[starts], end]
        functions = np.add, np.minimum, np.maximum
        sums, low, high = (f.reduceat(p, starts) for f, p in zip(functions, parts, strict=True))
        middles = (self.env_t[edges[:-1]] + self.env_t[edges[1:] - 1]) // 2
        return Points(middles.astype(float), sums / np.diff(edges), low, high, True)


class Signal(NamedTuple):
    """One row's numbers. `meaning` and `beside_means` say where they come from."""

    curve: Curve
    meaning: str = ""
    as_bars: bool = False
    beside: Curve | None = None  # For comparison.
    beside_means: str = ""
    marked: Ints = np.zeros(0, np.int64)  # Env steps at which `mark` is said instead.
    mark: str = "not finite"
    beside_is: str = "uncut"


def chosen_signals(lanes: Lanes, extras: Extras) -> tuple[str, ...]:
    """Unasked, an advantage that rests on a guess is shown only to compare chunks."""
    learning = lanes.learnings[0]
    if extras.signals is not None or len(lanes.names) > MAX_AGENTS_UNASKED:
        return extras.signals or ()
    if extras.scorer is not None:
        return "policy/value", "policy/prob", "policy/gap"
    if not learning.has_values:
        return ("trained",) if learning.fed else ()
    if learning.has_stored_advantages:
        return "value", "advantage"
    is_guess = learning.discount(extras.asked).assumed and len(lanes.own) == 1
    return ("value",) if is_guess else ("value", "advantage")


def offered_signals(lanes: Lanes, extras: Extras, first: Sequence[Lane]) -> list[str]:
    """Those that the episode has. Of a large one it looks at a sample, with the `first` lanes."""
    learning = lanes.learnings[0]
    lives = [lane.life for lane in islice(dict.fromkeys([*first, *lanes.every]), _LANES_SAMPLED)]
    names = ["value", "advantage"] * learning.has_values
    names += ["trained"] * bool(learning.fed)
    names += ["entropy"] * any(DIST_INPUTS in life.output_names for life in lives)
    names += SCORED * (extras.scorer is not None)
    return [*names, "reward", *sorted({name for life in lives for name in _scalars(life)})]


def _scalars(life: AgentView) -> Iterator[str]:
    held = life.held
    infos = [
        life.infos[t] for t in (*held[:: len(held) // _INFOS_SAMPLED + 1], *held[1:2], *held[-1:])
    ]
    outputs = [life.outputs_at(t) for t in life.acted[-1:]]
    for prefix, values in (OUTPUTS, outputs), (INFO, infos):
        for value in values:
            if isinstance(value, Mapping):
                for path, leaf in islice(leaves_with_paths(value), _MAX_LEAVES):
                    if scalar(leaf) is not None:
                        yield prefix + path_text(*path)


def signal_of(lanes: Lanes, lane: Lane, name: str, extras: Extras) -> Signal | None:
    """None if the lane has none of it. It is kept with the lane, so a redraw reads no steps."""
    asked: object = (extras.scorer, extras.scorings) if name in SCORED else None
    asked = extras.asked if name == "advantage" else asked
    if name not in lane.signals or lane.signals[name][0] != asked:
        found = _read(lanes, lane, name, extras)
        is_empty = found is None or not (found.curve or found.beside or len(found.marked))
        lane.signals[name] = asked, None if is_empty else found
    signal: Signal | None = lane.signals[name][1]
    return signal


def _read(lanes: Lanes, lane: Lane, name: str, extras: Extras) -> Signal | None:
    life, learning, asked = lane.life, lanes.learning_of(lane), extras.asked
    if name in SCORED:
        if extras.scorer is None:
            return None
        recorded = _read(lanes, lane, "value", extras) if name == "policy/value" else None
        return _scored(learning.scored_by(extras.scorer), life, name, recorded)
    if name in ("value", "advantage"):
        if not learning.has_values:
            return None
        taught = learning[lane.agent]
        if name == "advantage" and learning.has_stored_advantages:
            own = taught.own(life)
            stored = Curve(taught.env_t[own], taught.stored(STORED_OUTPUTS[0])[own])
            return Signal(stored, "as in the trainer's buffer", True)
        return _value(taught, life) if name == "value" else _advantage(taught, life, asked)
    if name == "trained":
        return _trained(learning[lane.agent], life) if learning.fed else None
    if name == "reward":
        paid = life.payments.between(lane.first - 1, None)
        return _plain(paid.env_t, paid.amounts)._replace(as_bars=True)
    if name == "entropy":
        return _of_choices(life, Choices.entropy)
    return _recorded(life, name)


def _plain(env_t: Ints, numbers: Floats) -> Signal:
    return Signal(Curve(env_t, numbers), marked=env_t[~np.isfinite(numbers)])


def _value(taught: Taught, life: AgentView) -> Signal:
    own = taught.own(life)
    whose = "the Learner's, before its update" if taught.has_learners_values else "as sampled"
    env_t, values = taught.env_t[own], taught.value[own]
    if not taught.has_learners_values and life.acted and life.acted[-1] >= life.steps.stop:
        hanging = life.acted[-1]  # It is no transition yet, but its value is known.
        env_t = np.append(env_t, life.env_t(hanging))
        values = np.append(values, np.array(value_in(life.outputs_at(hanging)), float))
    return Signal(Curve(env_t, values), whose)


def _advantage(taught: Taught, life: AgentView, asked: Asked) -> Signal:
    own = taught.own(life)
    env_t, uncut = taught.env_t[own], taught.uncut(asked)[own]
    beside = Curve(env_t, uncut)
    means = f"computed for the uncut episode, with {taught.discount(asked)}"
    if taught.is_as_trained(life):
        lost = taught.not_trained[own]
        seen = Curve(env_t, np.where(lost, np.nan, taught.seen("advantage")[own]))
        meaning = "the Learner's, before standardising"
        return Signal(seen, meaning, True, beside, means, env_t[lost], "not trained")
    if taught.is_whole(life):
        return Signal(beside, f"computed, with {taught.discount(asked)}", True)
    cut = Curve(env_t, taught.computed(own, asked))
    return Signal(cut, "computed for the chunks as shown", True, beside, means)


def _trained(taught: Taught, life: AgentView) -> Signal:
    own = taught.own(life)
    env_t, times, lost = taught.env_t[own], taught.times[own], taught.not_trained[own]
    curve = Curve(env_t, np.where(times > 0, times, np.nan))
    meaning = "how many train batches held the step"
    return Signal(curve, meaning, True, marked=env_t[lost], mark="not trained")


def _of_choices(life: AgentView, read: Callable[[Choices], Floats]) -> Signal | None:
    acted, times, numbers = life.acted, [], []
    for start in acted[::_STEPS_AT_ONCE]:
        if choices := choices_of(life, range(start, min(start + _STEPS_AT_ONCE, acted.stop))):
            times.append(life.observed_at(choices.steps))
            numbers.append(read(choices))
    return _plain(np.concatenate(times), np.concatenate(numbers)) if times else None


def _scored(scores: Scores, life: AgentView, name: str, recorded: Signal | None) -> Signal | None:
    """What the given policy makes of a lane's steps, beside what was recorded of them."""
    scores.advance()
    if (scored := scores.agents.get(life.id)) is None or not life.acted:
        return None
    first, last = (life.env_t(life.acted[at]) for at in (0, -1))
    rows = slice(*np.searchsorted(scored.env_t, [first, last + 1]))
    env_t, as_played = np.array(scored.env_t[rows], np.int64), scored.parts_as_played(rows)
    numbers, meaning = None, "computed now"
    if name == "policy/value":
        numbers = np.array([value_in(outputs) for outputs in scored.outputs[rows]], float)
    elif name == "policy/entropy" and (parts := scored.parts(rows)):
        numbers, recorded = Choices(range(0), parts).entropy(), _of_choices(life, Choices.entropy)
    elif name == "policy/prob" and as_played:
        numbers = _chance(Choices(range(0), as_played))
        recorded, meaning = _of_choices(life, _chance), "of the played action, computed now"
    elif name == "policy/gap" and not as_played and len(env_t):
        numbers = scored.gaps(rows, scores.by_runner)
        meaning = "from its action to the played one, computed now"
    curve = Curve(env_t[:0], np.zeros(0)) if numbers is None else Curve(env_t, numbers)
    beside = recorded.curve if recorded is not None and curve else None
    signal = Signal(curve, meaning, False, beside, "as recorded", beside_is="recorded")
    if scored.failure is not None and scored.failure[0] <= last:
        if curve or (name == "policy/value" and not len(env_t)):
            at = np.array([max(scored.failure[0], first)])
            return signal._replace(marked=at, mark="the policy failed: see the Policy panel")
    elif curve and scores.until < last:
        at = np.array([scores.until + 1])
        return signal._replace(marked=at, mark="scored up to here: go on in the Policy panel")
    return signal


def _chance(choices: Choices) -> Floats:
    return np.exp(choices.logp())


def _recorded(life: AgentView, name: str) -> Signal | None:
    """An output or an info."""
    path = name.split("/")[1:]
    values, path = descend(life.outputs, path) if name.startswith(OUTPUTS) else (life.infos, path)
    if isinstance(values, dict):
        return None
    steps = values.steps
    if not path and steps and scalar(values[steps.start]) is not None:
        return _plain(life.observed_at(steps), numbers_of(values, steps))
    if not path:
        return None
    found = {}
    for at, row in enumerate(values.column(steps.start, steps.stop).rows()):
        leaf, rest = (
            (row[path[0]], path[1:]) if type(row) is dict and path[0] in row else (row, path)
        )
        leaf, rest = descend(leaf, rest) if rest else (leaf, rest)
        if not rest and (number := leaf if type(leaf) is float else scalar(leaf)) is not None:
            found[at] = number
    return _plain(life.observed_at(steps)[list(found)], np.array(list(found.values()), float))
