"""Listening in on one Learner.

RLlib has no callback there, so the recorder wraps methods of the Learner object: the one that makes
a train batch, and the one that decides which of its modules are trained.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epviz.io.formats.capture import writer
from epviz.io.formats.capture.folders import writer_name
from epviz.io.formats.capture.interrupts import Interrupts
from epviz.io.formats.capture.learner_rows import AgentRows, write_rows
from epviz.io.formats.capture.settings import LEARNER, ROWS
from epviz.rllib.capturing import replay_counts, train_batches
from epviz.rllib.capturing.extra_pass import log_probabilities
from epviz.rllib.capturing.positions import position_of
from epviz.rllib.capturing.tracing import TRACER, Carried, RowTracer, Trace
from epviz.rllib.capturing.wrapping import Tap, replaced

if TYPE_CHECKING:
    from epviz.rllib.capturing import Capture

_WRAPPED = (
    "_make_batch_if_necessary",
    "_create_iterator_if_necessary",
    "before_gradient_based_update",
)

Safely = Callable[..., Any]


@dataclass
class _Seen:
    """What is known of a train batch. It stays on the batch while that waits in a queue."""

    trace: Trace = field(default_factory=Trace)
    columns: dict[Any, train_batches.Columns] = field(default_factory=dict)
    replayed: list[replay_counts.Step] = field(default_factory=list)


class LearnerRecorder:
    """Logs the rows that a Learner trains on. What fails here costs rows, and never the run."""

    def __init__(self, learner: Any, options: Capture) -> None:
        self._learner, self._token = learner, os.urandom(4).hex()
        name = writer_name(LEARNER, getattr(learner, "_learner_index", 0), self._token)
        run = self._run if options.when_full == "rotate" else None
        self._sink = writer.Sink(Path(options.folder, name), options.max_bytes, dict, run)
        self._counts = _Counted(self._sink)
        self._interrupts = Interrupts()
        self._made = threading.local()  # APPO and IMPALA train in a thread of their own.
        self._announced: int | None = None  # The weights' version when an update last began.
        self._is_async = hasattr(learner, "_learner_thread")
        self._replays = bool(getattr(learner.config, "replay_buffer_config", None))
        if missing := [name for name in _WRAPPED if not hasattr(learner, name)]:
            text = f"{type(learner).__name__} has no method {missing[0]}."
            self._sink.warn("learner", f"does not see the Learner's batches, since {text}")
            return
        wrappers: Any = self._make_batch, self._create_iterator, self._before_update
        for name, wrapper in zip(_WRAPPED, wrappers, strict=True):
            setattr(learner, name, partial(wrapper, getattr(learner, name)))
        if self._replays:
            weakref.finalize(self, self._counts.write, True)

    def settle(self, is_last: bool) -> None:
        """Writes what is waiting, at the end of an iteration or of the run."""
        self._counts.write(is_last)

    # The Learner's methods

    def _make_batch(self, make: Callable[..., Any], training_data: Any) -> Any:
        learner, safely = self._learner, self._sink.safely
        seen = safely(self._carried_by, training_data.batch)
        if self._sink.full or not training_data.episodes or learner._learner_connector is None:
            batch = make(training_data=training_data)
        elif self._replays:
            seen = _Seen(replayed=safely(replay_counts.steps_in, training_data.episodes) or [])
            batch = make(training_data=training_data)
        else:
            seen = _Seen()
            tap = Tap(learner._learner_connector, partial(self._through, seen))
            with replaced(learner, "_learner_connector", tap):
                batch = make(training_data=training_data)
            seen = safely(self._with_columns, seen, batch)
        if seen is not None and batch is not None:
            batch._epviz_seen = seen
        self._made.batch = batch if seen is not None else None
        return batch

    def _through(self, seen: _Seen, pipeline: Any, **call: Any) -> Any:
        batch, seen.trace = traced(pipeline, call, self._sink.safely, not self._is_async)
        return batch

    def _create_iterator(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._made.batch = None
        minibatches = create(*args, **kwargs)
        batch, self._made.batch = self._made.batch, None
        if batch is not None and not self._sink.full:
            trained = {} if minibatches is None else batch.policy_batches
            self._sink.safely(self._log, batch._epviz_seen, trained)
        return minibatches

    def _before_update(self, before: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._announced = self._learner._weights_seq_no
        if self._replays:
            self._sink.safely(self._counts.hear, kwargs.get("timesteps") or {})
        return before(*args, **kwargs)

    # Logging

    def _carried_by(self, batch: Any) -> _Seen | None:
        """Of a batch that was made earlier, here or by an aggregator actor."""
        modules = getattr(batch, "policy_batches", {}).values()
        columns = [dict.pop(own, TRACER) for own in modules if TRACER in own]
        if traces := [trace for column in columns if (trace := getattr(column, "cargo", None))]:
            batch._epviz_seen = self._with_columns(_Seen(traces[0]), batch)
        return getattr(batch, "_epviz_seen", None)

    def _with_columns(self, seen: _Seen, batch: Any) -> _Seen | None:
        values, seen.trace.values = seen.trace.values, {}
        for module, numbers in seen.trace.numbers.items():
            if (own := batch.policy_batches.get(module)) is not None and numbers.any():
                seen.columns[module] = train_batches.columns_of(own, numbers, values.get(module))
        return seen if seen.trace.parts else None

    def _log(self, seen: _Seen, trained: dict[Any, Any]) -> None:
        if seen.replayed:
            self._counts.add(seen.replayed, trained)
            return
        tables = {module: self._table(seen, module, trained) for module in seen.columns}
        records = []
        for part in seen.trace.parts:
            agents = []
            for agent, module, first, count in (r for r in part.runs if r.module_id in tables):
                table, facts = tables[module]
                if "value" in seen.columns[module]:
                    after = float(table["value"][first + count])
                    facts = facts | {"next_value": after} if math.isfinite(after) else facts
                agents.append(AgentRows(agent, module, table[first : first + count], facts))
            records.append(_record(*part[:3], agents))
        seen.columns = {module: {} for module in tables}  # APPO may train on the batch again.
        with self._interrupts.watched():
            self._interrupts.held(self._write, records)

    def _table(self, seen: _Seen, module_id: Any, trained: dict[Any, Any]) -> tuple[Any, Any]:
        learner, columns = self._learner, seen.columns[module_id]
        numbers = seen.trace.numbers[module_id]
        facts = {
            "iteration": position_of(learner).iteration,
            "weights_version": self._weights_version(),
            **self._discounts(module_id),
        }
        if module_id in trained and not self._is_async:
            module, own = learner.module[module_id].unwrapped(), trained[module_id]
            found = self._sink.safely(log_probabilities, module, own) or (None, False)
            if (logp := train_batches.scalars(found[0], numbers.shape)) is not None:
                columns, facts["is_noisy"] = columns | {"logp": logp}, found[1] or None
        table = train_batches.by_number(columns, numbers, seen.trace.size)
        if module_id not in trained:
            table["times"] = 0
        return table, {name: fact for name, fact in facts.items() if fact is not None}

    def _weights_version(self) -> int:
        """Ray 2.54 announces and counts an update before making the batch, later ones after."""
        version = int(self._learner._weights_seq_no)
        return version - (self._announced == version - 1)

    def _discounts(self, module_id: Any) -> dict[str, float]:
        """Those of the piece that computes advantages, which ignores a module's own config."""
        pieces = getattr(self._learner._learner_connector, "connectors", ())
        owners = [p for p in pieces if hasattr(p, "gamma") and hasattr(p, "lambda_")]
        if owners:
            return {"gamma": float(owners[-1].gamma), "lambda_": float(owners[-1].lambda_)}
        return {"gamma": float(self._learner.config.get_config_for_module(module_id).gamma)}

    def _write(self, records: list[Any]) -> None:
        for record in records:
            self._sink.add([record])
        self._sink.flush_soon()

    def _run(self) -> str:
        return position_of(self._learner).run or self._token


class _Counted:
    """Writes the counts of replayed steps now and then. Any thread may call it."""

    def __init__(self, sink: writer.Sink) -> None:
        self._sink, self._counts, self._lock = sink, replay_counts.Counts(), threading.RLock()
        self._timer: threading.Timer | None = None

    def hear(self, timesteps: dict[str, Any]) -> None:
        self._counts.sampled = int(timesteps.get("num_env_steps_sampled_lifetime", 0))

    def add(self, steps: list[replay_counts.Step], trained: Container[Any]) -> None:
        with self._lock:
            self._counts.add(steps, trained)
            if self._timer is None:
                self._timer = threading.Timer(writer.INTERVAL, self.write, [False])
                self._timer.daemon = True
                self._timer.start()

    def write(self, is_last: bool) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None
            if is_last or self._counts.may_be_written:
                self._sink.safely(self._take)
            self._sink.safely(self._sink.flush)

    def _take(self) -> None:
        for episode_id, agents in self._counts.take():
            self._sink.add([_record(episode_id, 0, 0, agents)])


def _record(episode_id: str, start: int, stop: int, agents: list[AgentRows]) -> Any:
    about = {"kind": ROWS, "id": episode_id, "start": start, "stop": stop}
    return about, partial(write_rows, agents)


def traced(pipeline: Any, call: dict[str, Any], safely: Safely, values: bool) -> tuple[Any, Trace]:
    """Runs a learner pipeline. The trace is empty if the steps could not be followed."""
    tracer = safely(RowTracer, call["episodes"])
    pieces = tracer and tracer.trace.parts and safely(tracer.pieces, pipeline.connectors, safely)
    if not pieces:
        return pipeline(**call), Trace()
    trace = tracer.trace
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(pipeline, "connectors", pieces))
        for module_id, module in call["rl_module"].items() if values else ():
            if hasattr(own := module.unwrapped(), "compute_values"):
                note = partial(_noting, trace.values, module_id, own.compute_values)
                stack.enter_context(replaced(own, "compute_values", note))
        batch = pipeline(**call)
    safely(tracer.take_from, batch)
    return batch, trace if trace.numbers else Trace()


def _noting(notes: dict[Any, Any], key: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
    result = work(*args, **kwargs)
    notes[key] = result.detach() if hasattr(result, "detach") else result
    return result


def listen_to_aggregator(options: Capture, actor: Any) -> None:
    """It makes batches for a Learner, and writes nothing itself."""
    if not isinstance(actor._learner_connector, Tap):
        safely = writer.Sink(Path(options.folder), None, dict).safely
        actor._learner_connector = Tap(actor._learner_connector, partial(_aggregate, safely))


def _aggregate(safely: Safely, pipeline: Any, **call: Any) -> Any:
    batch, trace = traced(pipeline, call, safely, False)
    for module, numbers in trace.numbers.items():
        batch[module][TRACER] = Carried.of(numbers.shape, trace)
    return batch
