"""Time and peak memory of `epviz check` as a run grows: `python -m benchmarks.checking`.

Each figure comes from a fresh process. The peer is `epviz.load` and one read of each chunk, with no
check. Episodes are TicTacToe games in two chunks, and in a folder the two lie in different files.
Name some cases, as in `python -m benchmarks.checking pickle`, to run only those. Needs Linux.
"""

from __future__ import annotations

import copy
import json
import pickle
import resource
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import epviz
from epviz.envs.examples import TicTacToe
from epviz.io.formats import capture as captures
from epviz.io.formats.epv.codec import Encoder
from epviz.io.formats.epv.container import Writer, read_records

SIZES = (1_000, 10_000)
PER_FILE = 100

# Both sides import the same. VmHWM starts afresh in a new program, unlike `ru_maxrss`.
_CHILD = """
import atexit, pathlib, sys, epviz, epviz.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
if sys.argv[1] == "check":
    epviz.cli.main()
print(sum(1 for _ in epviz.load(sys.argv[2], progress=False)))
"""


def halves(episodes: int) -> Iterator[Any]:
    """All first chunks, then all second ones, so that each episode's lie far apart."""
    games = [game.split([2]) for game in epviz.record(TicTacToe(), episodes=20, seed=0)]
    for half in (0, 1):
        for number in range(episodes):
            chunk = copy.copy(games[number % len(games)][half])
            chunk.id_ = f"{number:032x}"
            yield chunk


def in_files(items: Iterator[Any], size: int) -> Iterator[tuple[int, list[Any]]]:
    return enumerate(iter(lambda: list(islice(items, size)), []))


def one_file(folder: Path, episodes: int) -> None:
    epviz.save(halves(episodes), folder / "run.epv")


def many_files(folder: Path, episodes: int) -> None:
    for number, chunks in in_files(halves(episodes), 2):
        epviz.save(chunks, folder / f"{number}.epv")


def pickles(folder: Path, episodes: int) -> None:
    states: dict[Any, Any] = {}

    def state(chunk: Any) -> Any:
        key = int(chunk.id_, 16) % 20, chunk.env_t_started
        if key not in states:
            states[key] = pickle.dumps(_without_functions(epviz.to_rllib(chunk).get_state()))
        return pickle.loads(states[key]) | {"id_": chunk.id_}

    for number, chunks in in_files(halves(episodes), PER_FILE):
        (folder / f"{number}.pkl").write_bytes(pickle.dumps(list(map(state, chunks))))


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"agent_to_module_mapping_fn": None}


def json_steps(folder: Path, episodes: int) -> None:
    def row(number: int, t: int) -> dict[str, Any]:
        board, after = (np.eye(9)[at].tolist() for at in (t, t + 2))
        step = {"eps_id": number, "agent_index": t % 2, "t": t, "obs": board, "new_obs": after}
        return step | {"actions": t, "rewards": 0.0}

    rows = (
        json.dumps(row(number, t) | {"terminateds": t >= 4})
        for times in (range(2), range(2, 6))
        for number in range(episodes)
        for t in times
    )
    for number, lines in in_files(rows, 6 * PER_FILE):
        (folder / f"{number}.json").write_text("\n".join(lines))


def capture(folder: Path, episodes: int) -> None:
    """A real runner's capture of 100 games, written again and again under new ids."""
    from benchmarks.capture import runner

    with tempfile.TemporaryDirectory() as first, warnings.catch_warnings(action="ignore"):
        sampler, games = runner(1, first), set()
        while len(games) <= PER_FILE:
            games |= {chunk.id_ for chunk in sampler.sample(num_timesteps=50)}
        sampler.stop()
        files = sorted(Path(first).rglob("*.epv"))
        stored = [[(r.about, r.read()) for r in read_records(file)] for file in files]
    ids = dict.fromkeys(about["id"] for file in stored for about, _ in file if "id" in about)
    kept = set(islice(ids, PER_FILE))
    for round_ in range(episodes // PER_FILE):
        for number, records in enumerate(stored):
            with (folder / f"{round_}-{number}.epv").open("wb") as file:
                writer = Writer(file, Encoder(), 64)
                for about, value in records:
                    if about["kind"] == captures.RUN:
                        writer.add(about, value)
                    elif about["id"] in kept:
                        writer.add(*(_renamed(part, round_) for part in (about, value)))
                writer.close()


def _renamed(fields: dict[str, Any], round_: int) -> dict[str, Any]:
    return fields | {key: f"{fields[key]}-{round_}" for key in {"id", "id_", "key"} & fields.keys()}


CASES: dict[str, Callable[[Path, int], None]] = {
    "One `.epv` file": one_file,
    "An `.epv` file for each episode": many_files,
    "A capture": capture,
    "RLlib's pickles": pickles,
    "RLlib's JSON": json_steps,
}


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measured(*arguments: str) -> tuple[float, float, Any]:
    """CPU seconds, peak resident megabytes, and what was printed."""
    start = _cpu_seconds()
    done = subprocess.run(
        [sys.executable, "-c", _CHILD, *arguments], capture_output=True, text=True
    )
    seconds = _cpu_seconds() - start
    if done.returncode > 1 or not done.stdout:
        raise RuntimeError(done.stdout + done.stderr)
    peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return seconds, peak, json.loads(done.stdout)


def main() -> None:
    print("| Input | Episodes | Reading | Checking | Ratio | Reading's peak | Checking's peak |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, write in CASES.items():
        for episodes in SIZES if any(word in name for word in sys.argv[1:] or [""]) else ():
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), episodes)
                read, read_peak, chunks = measured("read", folder)
                checked, peak, report = measured("check", folder, "--json", "--no-progress")
            if not chunks >= report["episodes"] == episodes:
                raise RuntimeError(f"Expected {episodes} episodes, got {report['episodes']}.")
            times = f"{read:.1f} s | {checked:.1f} s | {checked / read:.1f}x"
            print(
                f"| {name} | {episodes:,} | {times} | {read_peak:.0f} MB | {peak:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
