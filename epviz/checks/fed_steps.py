"""What a Learner was seen to do with each step of an episode, looked up by agent and env step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, Ints
from epviz.io.formats.capture import settings_of
from epviz.io.trained import Floats, Span, Trained
from epviz.sources import EpisodeRecord

VALUE_OUTPUTS = "vf_preds", "value", "values"
"""The outputs that are taken for the value of an observation. The first that is there counts."""
NOT_SEEN, PASSED_OVER = -2, -1


class FedSteps:
    """It is false if no Learner was seen to get anything of the episode."""

    def __init__(self, record: EpisodeRecord) -> None:
        self._rows: dict[AgentID, list[Trained]] = {}
        for rows in record.trained:
            self._rows.setdefault(rows.agent_id, []).append(rows)
        self._is_seen = bool(record.trained or record.reached)
        self._is_replayed = self._is_seen and not record.reached
        is_parted = record.reached and settings_of(record.truth[0]).parted_at is not None
        self._spans = [] if is_parted else merged(record.reached)

    def __bool__(self) -> bool:
        return self._is_seen

    def outcomes(self, life: AgentView, steps: range) -> Ints:
        """For some complete transitions, how many train batches held each.

        It is 0 where the Learner dropped the batch. With no row, it is `PASSED_OVER` if all the env
        steps of the transition reached a Learner, and else `NOT_SEEN`.
        """
        observed = life.observed_at(range(steps.start, steps.stop + 1))
        env_t, completed = observed[:-1], observed[1:]
        found = np.full(len(env_t), NOT_SEEN)
        for start, stop in self._spans:
            found[(start <= env_t) & (completed <= stop)] = PASSED_OVER
        for rows, at, chosen in self._matches(life.id, env_t):
            found[at] = np.maximum(found[at], 0) + rows.times[chosen]
        return found

    def times(self, life: AgentView, steps: range) -> Floats:
        """As `outcomes`, with 0 where that is known and else NaN. Replay may yet raise a count."""
        found = self.outcomes(life, steps)
        is_unknown = (found == NOT_SEEN) & (not self._is_replayed)
        return np.where(is_unknown, np.nan, np.maximum(found, 0))

    def numbers(self, name: str, life: AgentView, steps: range) -> Floats:
        """A column of `Trained`, from the last batch that had it for each step, or else NaN."""
        env_t = life.observed_at(steps)
        found = np.full(len(env_t), np.nan)
        for rows, at, chosen in self._matches(life.id, env_t):
            if (column := getattr(rows, name)) is not None:
                found[at] = column[chosen]
        return found

    def _matches(
        self, agent: AgentID, env_t: Ints
    ) -> list[tuple[Trained, Ints, NDArray[np.bool_]]]:
        found = []
        for rows in self._rows.get(agent, ()) if len(env_t) else ():
            at = np.minimum(env_t.searchsorted(rows.env_t), len(env_t) - 1)
            chosen = env_t[at] == rows.env_t
            found.append((rows, at[chosen], chosen))
        return found


def env_steps_in(spans: Iterable[Span]) -> int:
    """Those that several of the spans have count once."""
    return sum(stop - start for start, stop in merged(sorted(spans)))


def merged(spans: Sequence[Span]) -> list[Span]:
    """Spans that are in order, with those joined that touch."""
    found: list[Span] = []
    for start, stop in spans:
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        else:
            found.append((start, stop))
    return found
