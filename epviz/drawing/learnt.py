"""What an episode's steps taught: the Learner's numbers, and those that other cuts would give."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.checks.fed_steps import NOT_SEEN, VALUE_OUTPUTS, FedSteps
from epviz.drawing.briefs import scalar
from epviz.drawing.scores import Scorer, Scores
from epviz.engine.sums import amounts
from epviz.engine.view import AgentView, ChunkView, Values, lives_of
from epviz.io.formats.capture import settings_of
from epviz.io.trained import Flags, Floats, Trained, folded
from epviz.rollouts.places import place_of
from epviz.sources import EpisodeRecord
from epviz.trainers.habits import habits_of
from epviz.views.advantages import gae

STORED_OUTPUTS = "advantages", "value_targets"
"""The outputs under which a trainer's buffer has what it computed."""
_PPO_DEFAULTS = 0.99, 1.0

Asked = tuple[float | None, float | None]
"""The gamma and the lambda that the user has chosen, if any."""


class Discount(NamedTuple):
    gamma: float
    lambda_: float
    assumed: tuple[str, ...]  # The names of those that were neither recorded nor chosen.

    def __str__(self) -> str:
        pairs = ("gamma", self.gamma), ("lambda", self.lambda_)
        return ", ".join(f"{n} {x:.6g}" + " (assumed)" * (n in self.assumed) for n, x in pairs)


class Learnt:
    """Of one episode, however it is cut on the screen. An agent is read when it is asked for.

    Attributes:
        fed: False if no Learner was seen to get anything of it.
        cuts: The env steps at which the chunks that reached a Learner end.
        buffered: The chunks that a trainer's buffer has of it. They may be the episode itself.
    """

    def __init__(self, record: EpisodeRecord) -> None:
        self.truth, self.trained = list(map(ChunkView, record.truth)), folded(record.trained)
        self.fed, self.cuts = FedSteps(record), sorted(stop for _, stop in record.reached)
        self.spans = {(chunk.start, chunk.stop) for chunk in self.truth}
        self.settings = settings_of(record.truth[0])
        self.is_paired = bool(record.pairing and record.handed_on)
        self.buffered = list(map(ChunkView, record.handed_on)) if self.is_paired else self.truth
        self.habits = habits_of(self.buffered[0].episode)
        self._agents: dict[Hashable, Taught] = {}
        self._scores: Scores | None = None

    def scored_by(self, scorer: Scorer) -> Scores:
        """What another policy makes of the episode. That is not called yet."""
        if self._scores is None or self._scores.scorer is not scorer:
            self._scores = Scores(scorer, self.truth)
        return self._scores

    @cached_property
    def has_values(self) -> bool:
        lives = (life for chunk in self._all for life in chunk.agents.values())
        return any(rows.value is not None for rows in self.trained) or any(map(_value_key, lives))

    @cached_property
    def has_stored_advantages(self) -> bool:
        """Whether a trainer other than RLlib left its own, beside the values."""
        lives = (life for c in self.buffered if place_of(c.episode) for life in c.agents.values())
        return any(STORED_OUTPUTS[0] in life.output_names for life in lives)

    @property
    def _all(self) -> list[ChunkView]:
        return self.truth + self.buffered * self.is_paired

    def __getitem__(self, agent: Hashable) -> Taught:
        if agent not in self._agents:
            self._agents[agent] = Taught(self, agent)
        return self._agents[agent]

    def discount(self, asked: Asked, rows: Sequence[Trained] | None = None) -> Discount:
        """That of the user, else that of the Learner's `rows`, else that of the run's config."""
        numbers, assumed = [], []
        for name, chosen, default in zip(("gamma", "lambda_"), asked, _PPO_DEFAULTS, strict=True):
            seen = (getattr(one, name) for one in reversed(self.trained if rows is None else rows))
            recorded = getattr(self.habits, name), self.settings.config.get(name)
            known = [x for x in (chosen, *seen, *recorded) if x is not None]
            numbers.append(float(known[0] if known else default))
            assumed += [] if known else [name.rstrip("_")]
        return Discount(numbers[0], numbers[1], tuple(assumed))


class Taught:
    """One agent's complete transitions, in order. Each array has an item for each; NaN is unknown.

    Attributes:
        env_t: The env step at which a transition starts, and `until` that at which it ends.
        batch: The position in `batches` of the latest rows that hold it, or -1.
        times: How many train batches held it.
        not_trained: A Learner was seen to get its steps, and did not train on it.
        value: The Learner's if it has any, and else the model's output in sampling.
        next_value: That of the observation after it.
        reward: The env's. If `has_other_rewards`, it is the Learner's wherever that has a row.
    """

    def __init__(self, learning: Learnt, agent: Hashable) -> None:
        self._learning, self._agent = learning, agent
        self.batches = [rows for rows in learning.trained if rows.agent_id == agent]
        self.has_learners_values = any(rows.value is not None for rows in self.batches)
        lives = [life for life in lives_of(agent, learning.truth) if life.steps]
        parts = [_transitions(life, learning.fed) for life in lives] or [
            [np.zeros(0, np.int64)] * 7
        ]
        columns = list(map(np.concatenate, zip(*parts, strict=True)))
        if len(parts) > 1:  # A chunk may be there twice.
            once = np.unique(columns[0], return_index=True)[1]
            columns = [column[once] for column in columns]
        self.env_t, self.until, outcomes = columns[:3]
        self.times, self.not_trained = outcomes.clip(0), (outcomes <= 0) & (outcomes != NOT_SEEN)
        self.reward, self.value, self.next_value, self.version = (
            column.astype(float, copy=False) for column in columns[3:]
        )
        self.is_terminated = bool(lives and lives[-1].end and lives[-1].end.terminated)
        self.batch = np.full(len(self.env_t), -1, np.int32)
        self.has_other_rewards = False
        if self.batches:
            self._take_rows()
        if learning.is_paired:
            self.value = np.where(np.isnan(self.value), self.stored(*VALUE_OUTPUTS), self.value)
        self._follows = self.until[:-1] == self.env_t[1:]
        known = self._follows & ~np.isnan(self.value[1:])
        self.next_value[:-1][known] = self.value[1:][known]
        self._uncut: tuple[Discount, Floats] | None = None

    def _take_rows(self) -> None:
        for at, rows in enumerate(self.batches):
            self.batch[self._places(rows)[0]] = at
        if self.has_learners_values:
            self.value, self.next_value = self.seen("value"), np.full(len(self.env_t), np.nan)
            self.version = self.seen("weights_version")
            for rows in self.batches:
                last = self.at(int(rows.env_t[-1])) if len(rows.env_t) else None
                if last is not None and rows.next_value is not None:
                    self.next_value[last] = rows.next_value
            # A step that no batch held was still valued, as the end of the rows before it.
            lost = np.isnan(self.value[1:]) & (self.until[:-1] == self.env_t[1:])
            self.value[1:][lost] = self.next_value[:-1][lost]
        # A reward that changes only at a cut is part of what the cut costs.
        theirs = self.seen("reward")
        before, after = (
            np.searchsorted(self._learning.cuts, t) for t in (self.env_t + 1, self.until)
        )
        inside = ~np.isnan(theirs) & (before == after)
        if not np.allclose(theirs[inside], self.reward[inside], 1e-4, 1e-6):
            self.has_other_rewards = True
            self.reward = np.where(np.isnan(theirs), self.reward, theirs)

    def _places(self, rows: Trained) -> tuple[NDArray[np.intp], Flags]:
        held = np.isin(rows.env_t, self.env_t[self.between(rows.env_t.min(), rows.env_t.max())])
        return self.env_t.searchsorted(rows.env_t[held]), held

    def between(self, start: int, stop: int) -> slice:
        """The transitions that start from one env step to another, both counted."""
        return slice(*self.env_t.searchsorted([start, stop + 1]).tolist())

    def at(self, env_t: int) -> int | None:
        found = self.between(env_t, env_t)
        return found.start if found.start < found.stop else None

    def seen(self, name: str) -> Floats:
        """A field of `Trained`, from the latest batch that held each transition."""
        found = np.full(len(self.env_t), np.nan)
        for rows in self.batches:
            if (column := getattr(rows, name)) is not None:
                where, held = self._places(rows)
                found[where] = column[held] if np.ndim(column) else column
        return found

    def stored(self, *keys: str) -> Floats:
        """The first of some outputs that the trainer's buffer has. With no key, its reward."""
        found = np.full(len(self.env_t), np.nan)
        for life in lives_of(self._agent, self._learning.buffered):
            steps, key = life.steps, next((key for key in keys if key in life.output_names), None)
            at = self.env_t.searchsorted(life.observed_at(steps))
            if key is not None:
                found[at] = numbers_of(life.outputs[key], steps)
            elif not keys:
                found[at] = amounts(life.rewards(steps.start, steps.stop), range(len(steps)))
        return found

    def discount(self, asked: Asked) -> Discount:
        return self._learning.discount(asked, self.batches)

    def is_as_trained(self, life: AgentView) -> bool:
        """Whether a chunk is shown with the Learner's advantages. One that was cut here is not."""
        chunk = life.chunk
        return self.has_learners_values and (chunk.start, chunk.stop) in self._learning.spans

    def is_whole(self, life: AgentView) -> bool:
        """Whether a chunk is all that there is of the episode."""
        return self._learning.spans == {(life.chunk.start, life.chunk.stop)}

    def own(self, life: AgentView) -> slice:
        """The transitions that a chunk owns."""
        steps = life.steps
        return self.between(life.env_t(steps[0]), life.env_t(steps[-1])) if steps else slice(0, 0)

    def uncut(self, asked: Asked) -> Floats:
        """The advantages of the episode in one piece."""
        discount = self.discount(asked)
        if self._uncut is None or self._uncut[0] != discount:
            self._uncut = discount, self.computed(slice(0, len(self.env_t)), asked)
        return self._uncut[1]

    def computed(self, part: slice, asked: Asked) -> Floats:
        """The advantages of some transitions as a chunk of their own.

        They are unknown up to the last value or transition that is missing. If only the value at
        the very end is, the last transition is left out, and its own value ends the others.
        """
        found, stop = np.full(part.stop - part.start, np.nan), self.horizon(part)
        if stop <= part.start:
            return found
        is_last = self.is_terminated and stop == len(self.env_t)
        breaks = np.isnan(self.value[part.start : stop])
        breaks[:-1] |= ~self._follows[part.start : stop - 1]
        start = part.start + int(np.flatnonzero(breaks).max(initial=-1)) + 1
        values = np.append(self.value[start:stop], [] if is_last else self.next_value[stop - 1])
        gamma, lambda_, _ = self.discount(asked)
        with np.errstate(all="ignore"):
            advantages = gae(self.reward[start:stop], values, gamma, lambda_)
        found[start - part.start : stop - part.start] = advantages
        return found

    def horizon(self, part: slice) -> int:
        """The transition before which `computed` stops."""
        is_last = self.is_terminated and part.stop == len(self.env_t)
        lacks_end = part.stop > part.start and not is_last and np.isnan(self.next_value[part][-1])
        return int(part.stop - lacks_end)

    def versions(self, part: slice) -> int:
        """How many different weights gave these values, as far as that is known."""
        known = self.version[part]
        known = known[~np.isnan(known)]
        return len(np.unique(known[np.diff(known, prepend=np.nan) != 0]))


def numbers_of(values: Values, steps: range) -> Floats:
    """A column that has one number for each step. It is NaN wherever it has none."""
    found = np.full(len(steps), np.nan)
    start, stop = max(steps.start, values.steps.start), min(steps.stop, values.steps.stop)
    if start < stop:
        batch = values.on_host(start, stop)
        if isinstance(batch, np.ndarray) and batch.size == stop - start:
            numbers = list(map(scalar, batch)) if batch.dtype.hasobject else batch.reshape(-1)
            found[start - steps.start : stop - steps.start] = numbers
    return found


def value_in(outputs: Mapping[str, Any]) -> float | None:
    """The value among the outputs of one step."""
    return next((scalar(outputs[key]) for key in VALUE_OUTPUTS if key in outputs), None)


def _value_key(life: AgentView) -> str | None:
    return next((key for key in VALUE_OUTPUTS if key in life.output_names), None)


def _transitions(life: AgentView, fed: FedSteps) -> list[NDArray[np.generic]]:
    steps = life.steps
    observed, outputs = range(steps.start, steps.stop + 1), life.outputs
    times = life.observed_at(observed)
    values, versions = (
        numbers_of(outputs[key], observed) if key in outputs else np.full(len(observed), np.nan)
        for key in (_value_key(life) or "", "weights_seq_no")
    )
    rewards = amounts(life.rewards(steps.start, steps.stop), range(len(steps)))
    outcomes = fed.outcomes(life, steps) if fed else np.full(len(steps), NOT_SEEN, np.int8)
    return [times[:-1], times[1:], outcomes, rewards, values[:-1], values[1:], versions[:-1]]
