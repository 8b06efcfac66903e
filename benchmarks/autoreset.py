"""How often `autoreset` names a bug, and how often it is wrong: `python -m benchmarks.autoreset`.

The envs and loops are those of the tests. docs/autoreset.md has the results.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import epviz
from tests.checks.loops import BUGGY, ENVS, HEALTHY, LOOK_ALIKES, autoresets, played, stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--envs", type=int, default=4)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    named: Counter[tuple[str, str]] = Counter()
    misnamed: Counter[tuple[str, str]] = Counter()
    alarms: Counter[tuple[str, ...]] = Counter()
    for name, seed in product(ENVS | LOOK_ALIKES, range(options.seeds)):
        size = options.envs, options.steps, seed
        for loop, (mode, how) in HEALTHY.items():
            with tempfile.TemporaryDirectory() as folder:
                found = epviz.check(stored(played(name, mode, *size), how, Path(folder)))
            alarms.update({(name, loop, one.severity, one.code, one._cause) for one in found})
        for loop, (mode, how, words) in BUGGY.items() if name in ENVS else ():
            with tempfile.TemporaryDirectory() as folder:
                found = autoresets(stored(played(name, mode, *size), how, Path(folder)))
            named[loop, name] += any(words in one.message for one in found)
            misnamed[loop, name] += any(words not in one.message for one in found)

    print(f"Runs in which the bug was named, of {options.seeds}:\n")
    print("| Bug |", " | ".join(ENVS), "|\n|---|" + "--:|" * len(ENVS))
    for loop in BUGGY:
        print(f"| {loop} |", " | ".join(str(named[loop, name]) for name in ENVS), "|")
    print(f"\nRuns in which another bug was named: {misnamed.total()}", dict(+misnamed))
    runs = len(HEALTHY) * options.seeds
    print(
        f"\nFindings of any code in {runs * len(ENVS)} healthy runs of those envs, and in ", end=""
    )
    print(f"{runs * len(LOOK_ALIKES)} of correct envs that look like a bug: {alarms.total()}")
    for where, times in alarms.items():
        print(f"  {times} x {', '.join(where)}")


if __name__ == "__main__":
    main()
