"""The debugger at scale: `python -m benchmarks.debugger [--kernel-only | --run-screen]`.

`--quick` leaves out the largest run of the Run screen.

A redraw is all that a change of the window costs: layout, figure, controls, the open panel and
the messages to the page. The browser's part needs what the browser tests need.
"""

from __future__ import annotations

import gc
import json
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any
from unittest import mock

import ipywidgets
import numpy as np

import epviz
from epviz.debugger.session.commands import KEYS
from epviz.debugger.session.operations import Rerun
from epviz.debugger.session.state import State
from epviz.drawing.run_charts import CHARTS
from epviz.io.formats.capture import note_settings

BUDGET = 3
BUDGET_KB = 100
SIZES = {"8 x 1,000": (8, 1000), "8 x 1,000,000": (8, 10**6), "1,000 x 1,000": (1000, 1000)}
RUNS = (21, 10_000) if "--quick" in sys.argv else (21, 10_000, 100_000)
SIGNALS = "value", "advantage", "entropy", "reward", "outputs/vf_preds", "outputs/noise"
WINDOWS = 24
ROUNDS = 3


def crowd(
    agents: int,
    steps: int,
    shape: tuple[int, ...] = (16,),
    dtype: str = "f4",
    seed: int = 0,
    outputs: bool = False,
) -> Any:
    """Agents of 4 modules that observe in 3 of 4 steps. A third of the actions are paid."""
    rng = np.random.default_rng(seed)
    env_t = {
        f"agent_{i}": np.flatnonzero(np.r_[True, rng.random(steps - 1) < 0.75, True])
        for i in range(agents)
    }
    frames = rng.integers(0, 256, (steps + 1, *shape), np.uint8).astype(dtype)
    widths = {"vf_preds": (), "noise": (), "action_dist_inputs": (4,)} if outputs else {}
    extras = {
        a: {key: rng.random((len(t) - 1, *width), np.float32) for key, width in widths.items()}
        for a, t in env_t.items()
    }
    return epviz.MultiAgentEpisode.from_arrays(
        {a: frames[: len(t)] for a, t in env_t.items()},
        {a: rng.integers(0, 4, len(t) - 1) for a, t in env_t.items()},
        {a: rng.choice([0.0, 0, 0, 0, 1, -1], len(t) - 1) for a, t in env_t.items()},
        env_t=env_t,
        extra_model_outputs=extras,
        terminateds=True,
        agent_module_ids={a: f"team_{i % 4}" for i, a in enumerate(env_t)},
    )


def many() -> list[Any]:
    return [crowd(2, 20, seed=3 + i) for i in range(10_000)]  # Unlike `plain`, so it is drawn.


def images() -> list[Any]:
    return [crowd(2, 1000, (84, 84, 4), "u1", seed=i) for i in range(3)]


def plain() -> list[Any]:
    return [crowd(2, 20, seed=i) for i in range(3)]


SOURCES = {"3 short episodes": plain, "10,000 episodes": many, "84x84x4 images": images}


def windows(steps: int) -> list[tuple[int, int]]:
    """From 10 steps to all of them, evenly on a log scale, each at a random place."""
    rng = np.random.default_rng(0)
    spans = np.geomspace(10, steps, WINDOWS).round().astype(int).tolist()
    return [(start := int(rng.integers(steps - span + 1)), start + span) for span in spans]


def shown(source: Any) -> Any:
    """A debugger that sends its messages, as one on a page does."""
    debugger = epviz.show(source)
    debugger.episode = 0
    ipywidgets.Box([debugger])
    return debugger


def do(debugger: Any, *command: Any) -> None:
    debugger._receive({"id": 0, "command": command})


def look(debugger: Any, start: int, stop: int) -> None:
    do(debugger, "look", start, stop)


def cost(work: Callable[[], Any]) -> tuple[float, float]:
    """CPU milliseconds, and the kilobytes of the messages that all widgets send meanwhile."""
    sent = []

    def send(_widget: Any, message: Any, buffers: Any = None) -> None:
        sent.append(len(json.dumps(message, ensure_ascii=False).encode()))
        sent.extend(len(buffer) for buffer in buffers or ())

    with mock.patch.object(ipywidgets.Widget, "_send", send):
        start = time.process_time()
        work()
        return (time.process_time() - start) * 1e3, sum(sent) / 1e3


def table(*heads: str) -> None:
    print(f"\n| {' | '.join(heads)} |\n|---|{'--:|' * (len(heads) - 1)}")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def report_redraws(where: str, costs: dict[str, list[list[tuple[float, float]]]]) -> None:
    """`costs` has, for each size and round, the time and the kilobytes of each window."""
    table(f"Agents x steps, {where}", "Median", "Slowest", "Slowest first draw", "Most sent")
    base = None
    for name, rounds in costs.items():
        times, sizes = np.moveaxis(np.array(rounds), 2, 0)
        each = np.median(times, axis=0)
        figures = np.array([np.median(each), each.max(), times[0].max()])
        base = figures if base is None else base
        cells = (
            f"{ms:.1f} ms, {ratio:.1f}x{', missed' * bool(ratio > BUDGET)}"
            for ms, ratio in zip(figures, figures / base, strict=True)
        )
        row(name, *cells, f"{sizes.max():.0f} KB{', missed' * bool(sizes.max() > BUDGET_KB)}")


def window_costs(debuggers: dict[str, Any]) -> dict[str, Any]:
    costs: dict[str, Any] = {name: [[] for _ in range(ROUNDS)] for name in SIZES}
    gc.collect()
    for turn in range(ROUNDS):
        for index in range(WINDOWS):
            for name, (_, steps) in SIZES.items():
                work = partial(look, debuggers[name], *windows(steps)[index])
                costs[name][turn].append(cost(work))
    return costs


def redraws_in_kernel() -> None:
    debuggers, opening = {}, {}
    epviz.show(plain())  # The imports.
    for name, size in SIZES.items():
        episode, start = crowd(*size), time.process_time()
        debuggers[name] = shown(episode)
        opening[name] = (time.process_time() - start) * 1e3
    report_redraws("kernel", window_costs(debuggers))
    table("Agents x steps, kernel", "Open", "Next lanes", "Next reward", "Next gap", "Cut", "Undo")
    for name, debugger in debuggers.items():
        do(debugger, "fit")
        debugger.cursor = ("agent_0", SIZES[name][1] // 2)
        turn_page = partial(do, debugger, "turn_page", 1)
        works = [turn_page, *(partial(press, debugger, key) for key in "wgcu")]
        row(name, f"{opening[name]:.0f} ms", *(f"{cost(work)[0]:.0f} ms" for work in works))


def redraws_with_signals() -> None:
    """Six signals, which is the most, from values and logits that each action has."""
    debuggers, choosing = {}, {}
    for name, size in SIZES.items():
        debuggers[name] = shown(crowd(*size, outputs=True))
        choosing[name] = cost(partial(setattr, debuggers[name], "signals", SIGNALS))[0]
    report_redraws("signals", window_costs(debuggers))
    table("Agents x steps, signals", "Choose them", "Next lanes", "Cut")
    for name, debugger in debuggers.items():
        debugger.cursor = ("agent_0", SIZES[name][1] // 2)
        works = partial(do, debugger, "turn_page", 1), partial(press, debugger, "c")
        row(name, f"{choosing[name]:.0f} ms", *(f"{cost(work)[0]:.0f} ms" for work in works))


def press(debugger: Any, key: str) -> None:
    do(debugger, *KEYS[key.lower()])


def medians(costs: list[tuple[float, float]]) -> str:
    times, sizes = zip(*costs, strict=True)
    size = f"{max(sizes):.0f} KB{', missed' * (max(sizes) > BUDGET_KB)}"
    return f"{statistics.median(times):.0f} ms, {size}"


def sources_in_kernel() -> None:
    table("Source, kernel", "Open", "Step", "Pick an episode")
    for name, build in SOURCES.items():
        source, start = build(), time.process_time()
        debugger = shown(source)
        opening = (time.process_time() - start) * 1e3
        steps = [cost(partial(press, debugger, "ArrowRight")) for _ in range(9)]
        picks = [cost(partial(setattr, debugger, "episode", i)) for i in picked(len(source))]
        row(name, f"{opening:.0f} ms", medians(steps), medians(picks))


def picked(episodes: int) -> list[int]:
    """Episodes far apart, so that the picker must list others each time."""
    return [(1 + turn * 1111) % episodes for turn in range(9)]


def game(number: int, total: int) -> Any:
    """Two players, up to 100 iterations, and a reward that is NaN in one game of 20.

    They leave their logits, so entropy and cause and effect are measured too.
    """
    rng = np.random.default_rng(number)
    steps, won = int(rng.integers(3, 9)), float(rng.choice([1, -1]))
    last = {"red": np.nan if number % 20 == 7 else won, "blue": -won}
    episode = epviz.MultiAgentEpisode.from_arrays(
        {agent: rng.random((steps + 1, 16), "f4") for agent in last},
        {agent: rng.integers(0, 7, steps) for agent in last},
        {agent: np.r_[np.zeros(steps - 1), paid] for agent, paid in last.items()},
        extra_model_outputs={a: {"action_dist_inputs": np.zeros((steps, 7), "f4")} for a in last},
        terminateds=True,
        agent_module_ids={agent: agent for agent in last},
    )
    note_settings(episode, iteration=number * min(total, 100) // total)
    return episode


# Each command is new to the debugger, so nothing that it needs has been computed before.
RUN_COMMANDS: dict[str, list[tuple[Any, ...]]] = {
    "Turn the page": [("turn", "episodes", by, 2) for by in (1, 1, -1, -1, 1)],
    "Drag across a chart": [("drag_chart", at, at + 12) for at in range(5)],
    "Type a `where`": [("where", {"where": f"length > {n} and errors == 0"}) for n in range(5)],
    "Sort": [("sort_by", name) for name in ("length", "return/blue", "iteration", "findings")]
    + [("preset", name) for name in ("best", "oddest", "latest")],
    "Add a chart": [("add_chart", at) for at in range(len(CHARTS), len(CHARTS) + 3)],
    "Chart by agent": [("chart_by", "agent")],
}


def run_screen() -> None:
    debuggers = {}
    table("Episodes in files", "First paint", "All checked", "Memory of the process")
    with tempfile.TemporaryDirectory() as folder:
        len(epviz.show([game(0, 1)]).table)  # The imports.
        for total in RUNS:
            (run := Path(folder, str(total))).mkdir()
            for first in range(0, total, 1000):
                games = [game(at, total) for at in range(first, min(first + 1000, total))]
                epviz.save(games, run / f"{first}.epv")
            start = time.process_time()
            debuggers[total] = debugger = epviz.show(run)
            painted = time.process_time() - start
            ipywidgets.Box([debugger])
            len(debugger.table)
            checked, peak = time.process_time() - start, getrusage(RUSAGE_SELF).ru_maxrss / 1e3
            row(f"{total:,}", f"{painted:.2f} s", f"{checked:.1f} s", f"{peak:,.0f} MB")
        gc.collect()
        table("Run screen, kernel", *(f"{total:,} episodes" for total in RUNS), "Most sent")
        for name, commands in RUN_COMMANDS.items():
            costs = np.array(
                [[cost(partial(do, d, *one)) for d in debuggers.values()] for one in commands]
            )
            times, size = np.median(costs[..., 0], axis=0), costs[..., 1].max()
            cells = (
                f"{ms:.1f} ms, {ms / times[0]:.1f}x{', missed' * bool(ms > BUDGET * times[0])}"
                for ms in times
            )
            row(name, *cells, f"{size:.0f} KB{', missed' * bool(size > BUDGET_KB)}")


def history_kilobytes(steps: int, replay: bool) -> float:
    """The memory that is freed by forgetting 20 operations, once they have been undone."""
    state = State(crowd(2, steps))
    split = partial(state.replay, Rerun(steps // 2, 1, 1)) if replay else state.cut
    tracemalloc.start()
    for _ in range(10):
        state.place("agent_0", steps // 2)
        split()
        state.concat()
    state.history.undone, state.history.done = state.history.done[::-1], []
    state.open(0)
    gc.collect()
    before = tracemalloc.get_traced_memory()[0]
    state.history.undone.clear()
    gc.collect()
    freed = before - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return freed / 1e3


def history() -> None:
    State(crowd(2, 20)).replay(Rerun(10, 1, 1))  # The imports.
    table("History of 20 operations", "Short episode", "Long episode")
    for name, replay, lengths in (("Cuts", False, (1000, 10**6)), ("What if", True, (20, 200))):
        row(name, *(f"{history_kilobytes(n, replay):.1f} KB at {n:,} steps" for n in lengths))


# From the request to the kernel until a frame after plotly has drawn the answer.
_TIMED = """async ([plot, code]) => {
    const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    const drawn = new Promise((resolve, reject) => {
        plot.once("plotly_afterplot", resolve);
        setTimeout(() => reject(new Error(`Nothing was drawn after ${code}`)), 30000);
    });
    const start = performance.now();
    await Promise.all([drawn, kernel.requestExecute({code, store_history: false}).done]);
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - start;
}"""


def in_browser() -> None:
    from tests.browser.lab import jupyterlab

    frames: list[int] = []
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as lab:
        notebook = lab.open("from benchmarks.debugger import *", "d = epviz.show(crowd(2, 5))\nd")
        plot = notebook.debugger().plot.element_handle()
        notebook.page.expose_function("countBytes", frames.append)
        notebook.page.evaluate(
            """() => window.jupyterapp.shell.currentWidget.sessionContext.session.kernel
                .iopubMessage.connect((_, message) => {
                    countBytes(new Blob([JSON.stringify(message.content)]).size);
                })"""
        )

        def timed(code: str) -> tuple[float, float]:
            frames.clear()
            return notebook.page.evaluate(_TIMED, [plot, code]), sum(frames) / 1e3

        def rounds(size: tuple[int, int]) -> Iterator[list[tuple[float, float]]]:
            notebook.run(f"source = crowd{size}")
            timed("d.chunks = source")
            for _ in range(ROUNDS):
                yield [timed(f"look(d, {start}, {stop})") for start, stop in windows(size[1])]

        report_redraws("browser", {name: list(rounds(size)) for name, size in SIZES.items()})
        table("Source, browser", "Open", "Step", "Pick an episode")
        for name, build in SOURCES.items():
            episodes = notebook.run(f"source = {build.__name__}()", "len(source)")
            opening = timed("d.chunks = source; d.episode = 0")
            steps = [timed("press(d, 'ArrowRight')") for _ in range(9)]
            picks = [timed(f"d.episode = {index}") for index in picked(episodes)]
            row(name, medians([opening]), medians(steps), medians(picks))
        notebook.close()


if __name__ == "__main__":
    run_screen()
    if "--run-screen" in sys.argv:
        sys.exit()
    redraws_in_kernel()
    redraws_with_signals()
    sources_in_kernel()
    history()
    if "--kernel-only" not in sys.argv:
        in_browser()
