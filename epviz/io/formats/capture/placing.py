"""Finding the steps of a true episode that a Learner's rows stand for.

RLlib's own counts of an agent's steps go wrong where it cuts and slices, but a chunk's env steps do
not. So an agent's rows are counted back from its last observation in the chunk.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tree
from numpy.typing import NDArray

from epviz.engine.chunks import Chunks
from epviz.engine.view import AgentView, ChunkView, Values
from epviz.io.formats.capture.learner_rows import FLAGS, NUMBERS, AgentRows, Fed, fingerprints
from epviz.io.formats.capture.settings import (
    MODEL_ACTIONS,
    PLAIN_PIECES,
    CaptureSettings,
    Mishap,
    settings_of,
)
from epviz.io.trained import Span, Trained

_LATE_STARTS = Mishap.FIRST_STEP, Mishap.NO_OBSERVATION
# RLlib's pieces that put their result into the episode, so that its chunks hold what the model got.
_IN_PLACE_PIECES = frozenset(("MeanStdFilter", "FlattenObservations"))


def placed(
    records: Iterable[Fed], truth: Chunks, handed_on: Chunks
) -> tuple[list[Trained], list[Span]]:
    """The rows, the oldest batch first, and the env steps of the chunks that reached a Learner.

    Rows are left out whose steps the true episode lacks.
    """
    settings, stretches = settings_of(truth[0]), list(map(ChunkView, truth))
    offset = max((stop for why, _, stop in settings.mishaps if why in _LATE_STARTS), default=0)
    sampled = _Sampled(settings, handed_on)
    found: list[Trained] = []
    spans: list[Span] = []
    replayed: dict[Any, list[AgentRows]] = {}
    for fed in {fed.name: fed for fed in records}.values():
        if fed.start == fed.stop:
            for own in fed.agents:
                replayed.setdefault((own.agent_id, own.module_id), []).append(own)
            continue
        start, stop = fed.start + offset, fed.stop + offset
        chunk = next((chunk for chunk in stretches if chunk.start < stop <= chunk.stop), None)
        if chunk is not None:
            spans.append((start, stop))
            for own in fed.agents:
                life = _life(chunk, own)
                if life is not None and (rows := _of_chunk(own, life, stop, sampled)) is not None:
                    found.append(rows)
    found.sort(key=lambda rows: (rows.weights_version or 0, rows.env_t[0]))
    for parts in replayed.values():
        lives = (life for chunk in stretches if (life := _life(chunk, parts[0])) is not None)
        found += filter(None, (_added_up(parts, life, offset) for life in lives))
    return found, sorted(set(spans))


def _life(chunk: ChunkView, own: AgentRows) -> AgentView | None:
    if own.agent_id is None and len(chunk.agents) == 1:
        return next(iter(chunk.agents.values()))
    return chunk.agents.get(own.agent_id)


def _of_chunk(own: AgentRows, life: AgentView, stop: int, sampled: _Sampled) -> Trained | None:
    last = life.last_step_by(stop)
    if last is None or not (steps := range(max(last - len(own.rows), life.acted.start), last)):
        return None
    rows, names = own.rows[-len(steps) :], own.rows.dtype.names or ()
    columns: dict[str, Any] = {name: rows[name].astype(float) for name in NUMBERS if name in names}
    columns |= {name: rows[name] for name in FLAGS if name in names}
    if "observation" in names:
        got = sampled.observations(life, steps, stop)
        columns["same_observation"] = _same(rows["observation"], got)
    if "action" in names:
        chosen = life.outputs[MODEL_ACTIONS] if MODEL_ACTIONS in life.output_names else life.actions
        columns["same_action"] = _same(rows["action"], _on_host(chosen, steps))
    times = rows["times"].astype(np.int64)
    return Trained(life.id, own.module_id, life.observed_at(steps), times, **own.facts, **columns)


def _added_up(parts: list[AgentRows], life: AgentView, offset: int) -> Trained | None:
    steps = life.steps
    agent_t = np.concatenate([own.rows["agent_t"] for own in parts]).astype(np.int64)
    agent_t += offset * (parts[0].agent_id is None) - steps.start
    weights = np.concatenate([own.rows["times"] for own in parts])
    held = (agent_t >= 0) & (agent_t < len(steps))
    if not held.any():
        return None
    times = np.bincount(agent_t[held], weights[held]).astype(np.int64)
    at = np.unique(agent_t[held])
    return Trained(life.id, parts[0].module_id, life.observed_at(steps)[at], times[at])


def _same(fed: NDArray[np.uint32], sampled: Any) -> NDArray[np.bool_] | None:
    sums = None if sampled is None else fingerprints(sampled, len(fed))
    return None if sums is None else sums == fed


def _on_host(values: Values, steps: range) -> Any:
    if steps.start not in values.steps or steps.stop > values.steps.stop:
        return None
    try:
        return values.on_host(steps.start, steps.stop)
    except (ValueError, TypeError):  # They differ in form, which has a finding of its own.
        return None


class _Sampled:
    """What the model got in sampling, where a capture has that."""

    def __init__(self, settings: CaptureSettings, handed_on: Sequence[Any]) -> None:
        self._pieces, self._handed_on = set(settings.connectors) - PLAIN_PIECES, handed_on

    def observations(self, life: AgentView, steps: range, stop: int) -> Any:
        if life.has_inputs:
            rows = life.inputs_under("obs", life.acted_at(steps).tolist())
            if all(row is not None for row in rows):
                return tree.map_structure(lambda *leaves: np.concatenate(leaves), *rows)
        if not self._pieces:
            return _on_host(life.observations, steps)
        if self._pieces <= _IN_PLACE_PIECES:
            at = bisect_left(self._handed_on, stop, key=lambda chunk: chunk.env_t)
            for chunk in map(ChunkView, self._handed_on[at : at + 1]):
                own = chunk.agents.get(life.id) if chunk.start < stop <= chunk.stop else None
                if own is not None and (last := own.last_step_by(stop)) is not None:
                    return _on_host(own.observations, range(last - len(steps), last))
        return None
