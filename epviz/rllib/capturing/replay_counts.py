"""How often each step is drawn from a replay buffer and trained on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from epviz.io.formats.capture.learner_rows import AgentRows, row_type
from epviz.rllib.capturing.tracing import LEFT_OUT, agents_of, module_of
from epviz.rllib.capturing.wrapping import replaced

SOURCE = "epviz_source"
"""The key in a drawn episode's `custom_data` for the id and step that it was drawn from."""
WRITES_PER_STEP = 16
"""For each env step that is sampled, so many counts may be written, however long training takes."""
BURST = 200_000
"""So many more may be written, which keeps the counts of a short run up to date."""
RECORD_COST = 16
"""A record takes about as many bytes as so many counts."""
MAX_WAITING = 1 << 20

Step = tuple[Any, Any, Any, int]  # The ids of the episode, agent and module, and the agent step.
_ROW = row_type(("times", "agent_t"))


def name_sources(buffer: Any, drawn: Any, in_sequences: bool) -> None:
    """RLlib's buffers count steps from the first that they hold, and one of them drops the id."""
    if not isinstance(drawn, list) or not hasattr(buffer, "episode_id_to_index"):
        return
    evicted = buffer._num_episodes_evicted
    for at, own in enumerate(drawn):
        number = buffer.episode_id_to_index.get(_episode_id(own))
        is_slice = in_sequences and number is not None and own.agent_id is None  # It counts right.
        if number is None:
            leaf = buffer._last_sampled_indices[at]
            number = buffer._indices[buffer._tree_idx_to_sample_idx[leaf]][0]
        stored = buffer.episodes[number - evicted]
        whole = getattr(stored, "agent_episodes", {}).get(own.agent_id, stored)
        if LEFT_OUT in stored.custom_data:
            own.custom_data[LEFT_OUT] = True
        elif not is_slice:
            own.custom_data[SOURCE] = stored.id_, whole.t_started + own.t_started


def _episode_id(own: Any) -> Any:
    return own.id_ if own.multi_agent_episode_id is None else own.multi_agent_episode_id


def steps_in(episodes: list[Any]) -> list[Step]:
    steps: list[Step] = []
    for chunk in episodes:
        if LEFT_OUT not in (notes := chunk.custom_data):
            for own in agents_of(chunk):
                id_, first = notes.get(SOURCE, (_episode_id(own), own.t_started))
                agent, module = own.agent_id, module_of(own)
                steps += [(id_, agent, module, t) for t in range(first, first + len(own))]
    return steps


class Counts:
    """The counts that wait to be written. The longer they wait, the fewer bytes they take.

    Attributes:
        sampled: The env steps of the run so far.
    """

    def __init__(self) -> None:
        self._waiting: Counter[Step] = Counter()
        self._spent = self.sampled = 0

    def add(self, steps: list[Step], trained: Container[Any]) -> None:
        kept = [step for step in steps if step[2] in trained]
        self._waiting.update(kept)
        if len(kept) < len(steps):
            self._waiting.update({step: 0 for step in steps if step[2] not in trained})

    @property
    def may_be_written(self) -> bool:
        allowed = BURST + WRITES_PER_STEP * self.sampled
        return self._spent < allowed or len(self._waiting) > MAX_WAITING

    def take(self) -> Iterator[tuple[str, list[AgentRows]]]:
        waiting, self._waiting = self._waiting, Counter()
        episodes: dict[Any, dict[tuple[Any, Any], list[tuple[int, int]]]] = {}
        for (id_, agent, module, agent_t), times in waiting.items():
            episodes.setdefault(id_, {}).setdefault((agent, module), []).append((times, agent_t))
        self._spent += len(waiting) + RECORD_COST * len(episodes)
        for id_, agents in episodes.items():
            yield str(id_), [AgentRows(*ids, np.array(r, _ROW), {}) for ids, r in agents.items()]


def listening_to(buffer: Any, safely: Callable[..., Any]) -> AbstractContextManager[None]:
    """Only within the block, so that the buffer can still be pickled."""
    sample = buffer.sample

    def sample_and_name(*args: Any, **kwargs: Any) -> Any:
        drawn = sample(*args, **kwargs)
        safely(name_sources, buffer, drawn, bool(kwargs.get("batch_length_T")))
        return drawn

    return replaced(buffer, "sample", sample_and_name)
