"""A call again after 1% more files, against the first time: `python -m benchmarks.caching`.

Each figure comes from a fresh process, and is the CPU time of the call without the imports. The
first time has an empty cache. The second has the cache of a check that saw all but the last 1% of
the files, and must give the same result. Needs Linux.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import epviz
from epviz.envs.examples import TicTacToe
from epviz.io.discovery import natural_order

BUDGET = 10
PER_FILE = 40
CALLS = {
    "`epviz check`": "scan([run]).to_dict()",
    "`check`": "epviz.check(run)",
    "`table`": "epviz.table(run)",
    "`table` of agents": "epviz.table(run, 'agent')",
    "Opening, with ids": "(lambda e: (e.ids, e.versions()))(episodes_of(run))",
}

# VmHWM starts afresh in a new program, unlike `ru_maxrss`.
_CHILD = """
import hashlib, json, pathlib, sys, time, epviz
from epviz.checks.scan import scan
from epviz.sources import episodes_of
run, call = sys.argv[1:]
if "table" in call:
    epviz.table([])
start = time.process_time()
result = eval(call)
seconds = time.process_time() - start
peak = int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
text = result.to_csv() if "table" in call else repr(result)
print(json.dumps([seconds, peak * 1024 / 1e6, hashlib.sha256(text.encode()).hexdigest()]))
"""


def capture(folder: Path, episodes: int) -> None:
    """A real runner's games of Nim. Each loses a reward, and some span two files."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    from epviz.io.formats.capture import writer
    from notebooks.make_capture import Nim

    writer.BURST = episodes  # A file for each sample, as when there is training in between.
    config = (
        PPOConfig()
        .environment(Nim)
        .env_runners(num_envs_per_env_runner=8)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .debugging(seed=0)
    )
    runner = MultiAgentEnvRunner(epviz.rllib.capture(config, folder, max_bytes=None))
    while episodes > 0:
        episodes -= sum(chunk.is_done for chunk in runner.sample(num_timesteps=6 * PER_FILE))
        runner.get_metrics()  # As training does; it lets go of the finished episodes.
    runner.stop()


def saved(folder: Path, episodes: int, per_file: int = PER_FILE) -> None:
    games = epviz.record(TicTacToe(), episodes=20, seed=0)

    def game(number: int) -> Any:
        twin = copy.copy(games[number % len(games)])
        twin.id_ = f"{number:032x}"
        return twin

    for start in range(0, episodes, per_file):
        epviz.save(map(game, range(start, start + per_file)), folder / f"{start}.epv")


CASES = {"capture": capture, "saved": saved, "single": lambda *given: saved(*given, per_file=1)}


def measured(run: Path, call: str, cache: Path) -> tuple[float, float, str]:
    """CPU seconds, peak resident megabytes, and a hash of the result."""
    env = os.environ | {"EPVIZ_CACHE_DIR": str(cache)}
    return json.loads(subprocess.check_output([sys.executable, "-c", _CHILD, run, call], env=env))


def rows(run: Path, scratch: Path, calls: list[str]) -> Iterator[str]:
    files = sorted(run.rglob("*.epv"), key=lambda file: natural_order(str(file)))
    late = {file: file.with_name(f".{file.name}") for file in files[-math.ceil(len(files) / 101) :]}
    for file, hidden in late.items():
        file.rename(hidden)
    measured(run, CALLS["`epviz check`"], primed := scratch / "primed")
    for file, hidden in late.items():
        hidden.rename(file)
    size = sum(file.stat().st_size for file in primed.rglob("*"))
    for number, name in enumerate(calls):
        first = measured(run, CALLS[name], scratch / f"empty-{number}")
        again = measured(run, CALLS[name], shutil.copytree(primed, scratch / f"primed-{number}"))
        if first[2] != again[2]:
            raise RuntimeError(f"The cache has changed the result of {name}.")
        ratio = first[0] / again[0]
        missed = ", missed" * (ratio < BUDGET and name.startswith("`"))
        times = f"{first[0]:.1f} s | {again[0]:.2f} s | {ratio:.0f}x{missed}"
        yield f"{name} | {times} | {first[1]:.0f} MB, {again[1]:.0f} MB | {size / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--episodes", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--calls", nargs="+", default=[""], help="Words of the calls' names.")
    options = parser.parse_args()
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    calls = [name for name in CALLS if any(word in name for word in options.calls)]
    print("| Input | Episodes | Call | First | Again | Ratio | Their peaks | Cache |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    for case in options.cases:
        for episodes in options.episodes:
            with tempfile.TemporaryDirectory() as scratch:
                (run := Path(scratch, "run")).mkdir()
                CASES[case](run, episodes)
                for row in rows(run, Path(scratch), calls):
                    print(f"| {case.title()} | {episodes:,} | {row} |", flush=True)


if __name__ == "__main__":
    main()
