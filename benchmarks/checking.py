"""Time and peak memory of a first `epviz check`: `python -m benchmarks.checking`.

Captures are checked by this tree and by the first release, each in the format that it writes.
Other inputs are held against `epviz.load` and one read of each chunk. Each figure comes from a
fresh process with an empty cache. Name some cases, as in `python -m benchmarks.checking long
pickle`, to run only those. `--quick` leaves out the larger size. The smaller captures are also
profiled. Needs Linux, and git's history.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import os
import pickle
import re
import resource
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

import epviz
from epviz.envs.examples import TicTacToe

ROOT = Path(__file__).parents[1]
RELEASE = "c237436"
BUDGET = 5
SAMPLED = 10_000
"""So many steps come from a real runner. A larger capture repeats them under new ids."""
CAPTURES = {"long": ("env_steps", 100_000, 1_000_000), "short": ("episodes", 10_000, 100_000)}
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


def repeat(sampled: Path, folder: Path, rounds: range) -> None:
    """Copies a capture under new ids, once for each round."""
    for file in sampled.rglob("*.epv"):
        with zipfile.ZipFile(file) as archive:
            members = {name: _renamer(name, archive.read(name)) for name in archive.namelist()}
        for round_ in rounds:
            runner = folder / f"{round_:04}-{file.parent.name}"
            runner.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(runner / file.name, "w") as archive:
                for name, renamed in members.items():
                    archive.writestr(zipfile.ZipInfo(name), renamed(b"%08x" % round_))


def _renamer(name: str, data: bytes) -> Callable[[bytes], bytes]:
    """Gives a part of a file with other digits at the start of each id and key, in either format.

    Copies that shared a key would be taken for one true episode.
    """
    if name.endswith(".z"):
        inflated = _renamer("", zlib.decompress(data))
        return lambda digits: zlib.compress(inflated(digits))
    if name.startswith("packed/"):
        pools = safetensors.numpy.load(data)
        text = _renamer("json.z", pools["json.z"].tobytes())
        return lambda digits: safetensors.numpy.save(
            pools | {"json.z": np.frombuffer(text(digits), np.uint8)}
        )
    pieces = re.split(rb'(?<=")[0-9a-f]{8}(?=[0-9a-f]{8}|-\d+")', data)
    return lambda digits: digits.join(pieces)


CASES: dict[str, Callable[[Path, int], None]] = {
    "One `.epv` file": one_file,
    "An `.epv` file for each episode": many_files,
    "RLlib's pickles": pickles,
    "RLlib's JSON": json_steps,
}


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Measured(NamedTuple):
    seconds: float  # Of CPU time.
    peak: float  # In resident megabytes.
    printed: Any


def python(tree: Path, *arguments: Any) -> subprocess.CompletedProcess[str]:
    """Runs Python on the epviz of a source tree, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPATH": str(tree), "EPVIZ_CACHE_DIR": cache}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tree, env=env)


def measured(tree: Path, *arguments: Any) -> Measured:
    start = _cpu_seconds()
    done = python(tree, "-c", _CHILD, *arguments)
    seconds = _cpu_seconds() - start
    if done.returncode > 1 or not done.stdout:
        raise RuntimeError(done.stdout + done.stderr)
    peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return Measured(seconds, peak, json.loads(done.stdout))


def checked(tree: Path, folder: Path) -> Measured:
    return measured(tree, "check", folder, "--json", "--no-progress")


def verdict(report: dict[str, Any]) -> tuple[Any, ...]:
    found = sorted((group["code"], group["occurrences"]) for group in report["findings"])
    return report["episodes"], report["env_steps"], found


def captures(kind: str, release: Path, quick: bool, profiles: dict[str, Any]) -> Iterator[str]:
    """A row for each size. Both sides sample with one seed, and must come to one verdict.

    The profile of the first size goes into `profiles`.
    """
    unit, *sizes = CAPTURES[kind]
    with tempfile.TemporaryDirectory() as temporary:
        sides = [(release, Path(temporary, "release")), (ROOT, Path(temporary, "ours"))]
        for tree, folder in sides:
            done = python(tree, ROOT / "benchmarks" / "runs.py", kind, SAMPLED, folder / "sampled")
            if done.returncode:
                raise RuntimeError(done.stderr)
        sampled, written = checked(ROOT, sides[1][1] / "sampled").printed, 0
        each = sampled[unit]
        for size in sizes[:1] if quick else sizes:
            rounds = math.ceil(size / each)
            for _, folder in sides:
                repeat(folder / "sampled", folder / "run", range(written, rounds))
            theirs, ours = (checked(tree, folder / "run") for tree, folder in sides)
            report, ratio, written = ours.printed, theirs.seconds / ours.seconds, rounds
            if verdict(theirs.printed) != verdict(report) or report[unit] != rounds * each:
                raise RuntimeError(f"Expected {verdict(theirs.printed)}, got {verdict(report)}.")
            if report["evidence"] != sampled["evidence"]:
                raise RuntimeError(f"Expected {sampled['evidence']}, got {report['evidence']}.")
            if kind not in profiles:
                done = python(ROOT, "-m", "benchmarks.stages", sides[1][1] / "run")
                profiles[kind] = json.loads(done.stdout)
            yield (
                f"| {kind.title()} | {report['episodes']:,} | {report['env_steps']:,} | "
                f"{theirs.seconds:.1f} s | {ours.seconds:.1f} s | "
                f"{ratio:.1f}x{', missed' * (ratio < BUDGET)} | "
                f"{theirs.peak:.0f} MB | {ours.peak:.0f} MB |"
            )


def other_input(name: str, episodes: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        CASES[name](Path(folder), episodes)
        read, check = measured(ROOT, "read", folder), checked(ROOT, Path(folder))
    if not read.printed >= check.printed["episodes"] == episodes:
        raise RuntimeError(f"Expected {episodes} episodes, got {check.printed['episodes']}.")
    times = f"{read.seconds:.1f} s | {check.seconds:.1f} s | {check.seconds / read.seconds:.1f}x"
    return f"| {name} | {episodes:,} | {times} | {read.peak:.0f} MB | {check.peak:.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    kinds, names = (
        [n for n in known if any(w in n for w in options.words)] for known in (CAPTURES, CASES)
    )
    if kinds:
        print(
            "| Capture | Episodes | Env steps | Release | epviz | Ratio | Release's peak | Peak |"
        )
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        with tempfile.TemporaryDirectory() as release:
            archive = Path(release, "release.zip")
            subprocess.run(
                ["git", "archive", "-o", archive, RELEASE, "epviz"], cwd=ROOT, check=True
            )
            with zipfile.ZipFile(archive) as files:
                files.extractall(release)
            profiles: dict[str, Any] = {}
            for kind in kinds:
                for row in captures(kind, Path(release), options.quick, profiles):
                    print(row, flush=True)
        print(f"\n| Stage | {' | '.join(map(str.title, kinds))} |\n|---|{'--:|' * len(kinds)}")
        for stage in profiles[kinds[0]]:
            print(f"| {stage} | {' | '.join(f'{profiles[kind][stage]:.0%}' for kind in kinds)} |")
    if names:
        print(
            "\n| Input | Episodes | Reading | Checking | Ratio | Reading's peak | Checking's peak |"
        )
        print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        for episodes in SIZES[:1] if options.quick else SIZES:
            print(other_input(name, episodes), flush=True)


if __name__ == "__main__":
    main()
