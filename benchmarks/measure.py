"""Timing two implementations of the same work, interleaved, and printing the ratios."""

from __future__ import annotations

import gc
import os
import platform
import time
import tracemalloc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree

ROUNDS = 21


@dataclass
class Side:
    """One implementation. `prepare` is not timed; `run` gets its result."""

    run: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None
    calls: int = 1  # Calls in each timed round, for work too short to time once.


@dataclass
class Result:
    name: str
    peer: float
    ours: float
    budget: float | None
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


def compare(
    name: str,
    budget: float | None,
    peer: Side,
    ours: Side,
    read: Callable[[Any], Any] = lambda result: result,
    same: Callable[[Any, Any], None] = np.testing.assert_array_equal,
    rounds: int = ROUNDS,
) -> Result:
    """CPU milliseconds in the round with the median ratio, after a warm-up with equal results.

    A shared machine's speed drifts, so each time is held against the one next to it.
    """
    results = [read(side.run(side.prepare())) for side in (peer, ours)]
    tree.map_structure(same, *results)
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for side, taken in zip((peer, ours), times, strict=True):
            argument = side.prepare()
            gc.collect()
            start = time.process_time()
            for _ in range(side.calls):
                side.run(argument)
            taken.append((time.process_time() - start) * 1e3 / side.calls)
            del argument  # Freed later, it would leave the allocator's tidying to the next call.
    pairs = sorted(zip(*times, strict=True), key=lambda pair: pair[0] / pair[1])
    return Result(name, *pairs[rounds // 2], budget)


def kept_megabytes(build: Callable[[], Any]) -> float:
    """The memory that the result of `build` keeps alive."""
    gc.collect()
    tracemalloc.start()
    try:
        result = build()
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        del result
        return kept / 1e6
    finally:
        tracemalloc.stop()


def report(peer: str, results: Iterable[Result], ours: str = "epviz") -> None:
    """Prints a Markdown table, a row at a time."""
    print(f"Python {platform.python_version()}, numpy {np.__version__}, {os.cpu_count()} cores\n")
    print(f"| Work | {peer} | {ours} | Ratio | Budget |\n|---|--:|--:|--:|--:|")
    for result in results:
        budget = "" if result.budget is None else f"{result.budget:g}x"
        if result.budget is not None and result.ratio < result.budget:
            budget += ", missed"
        figures = " | ".join(f"{_digits(x)} {result.unit}" for x in (result.peer, result.ours))
        print(f"| {result.name} | {figures} | {_digits(result.ratio)}x | {budget} |", flush=True)


def _digits(value: float) -> str:
    """Three significant digits, with 2,220 for 2.22e+03."""
    return f"{float(f'{value:.3g}'):,g}"
