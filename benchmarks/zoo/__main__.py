"""Which seeded bugs `epviz.check` names, and what it says about healthy runs.

python -m benchmarks.zoo [NAME ...] [--folder FOLDER] [--again] [--messages]
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from benchmarks.zoo.bugs import BUGS
from benchmarks.zoo.healthy import HEALTHY
from benchmarks.zoo.training import Case, checked, notes_of, train
from epviz import Finding

CASES = {case.name: case for case in [*BUGS, *HEALTHY]}
Found = dict[int, list[Finding]]


def listed(codes: Iterable[str]) -> str:
    return ", ".join(f"`{code}`" for code in sorted(set(codes)))


def bug_row(case: Case, found: Found) -> list[str]:
    """A bug counts as named from the prefix after which every prefix has a right code."""
    since = None
    for steps, findings in found.items():
        named = any(each.code in case.codes for each in findings)
        since = (since or steps) if named else None
    right = {each.code for each in found[max(found)]} & set(case.codes)
    others = {each.code for findings in found.values() for each in findings} - set(case.codes)
    verdict = f"{since:,}" if since else f"**not in {max(found):,}**"
    return [listed(right or case.codes), verdict, listed(others)]


def healthy_row(case: Case, found: Found) -> list[str]:
    """What any prefix gave."""
    every = [each for findings in found.values() for each in findings]
    by_severity = [
        listed(each.code for each in every if each.severity == severity) or "none"
        for severity in ("error", "warning", "info")
    ]
    return [f"{max(found):,}", *by_severity]


TABLES = [
    (BUGS, bug_row, ["Case", "Env", "Bug", "Right code", "Named from", "Other codes"]),
    (HEALTHY, healthy_row, ["Case", "Env", "Run", "Env steps", "Errors", "Warnings", "Infos"]),
]


def print_messages(folder: Path, found: Found) -> None:
    if raised := json.loads(notes_of(folder).read_text())["raised"]:
        print(f"    The run raised {raised}")
    latest = {each.code: (steps, each) for steps, findings in found.items() for each in findings}
    for steps, finding in latest.values():
        print(f"    At {steps:,} steps: {finding}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--folder", type=Path, help="keep the captures here, and use them again")
    parser.add_argument("--again", action="store_true", help="train even if there is a capture")
    parser.add_argument("--steps", type=int, help="env steps to train for, in place of the case's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--messages", action="store_true", help="print a finding of each code")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}; --help lists them")
    with tempfile.TemporaryDirectory() as scratch:
        for cases, row, header in TABLES:
            chosen = [case for case in cases if case.name in (options.names or CASES)]
            if chosen:
                print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
            for case in chosen:
                steps = options.steps or case.steps
                folder = Path(options.folder or scratch, f"{case.name}-{steps}-{options.seed}")
                if options.again or not notes_of(folder).exists():
                    train(case, folder, steps, options.seed)
                found = checked(folder)
                cells = [case.name, case.env, case.story, *row(case, found)]
                print(f"| {' | '.join(cells)} |", flush=True)
                if options.messages:
                    print_messages(folder, found)


if __name__ == "__main__":
    torch.set_num_threads(1)  # Tiny nets are slower on several.
    os.environ["EPVIZ_CACHE_DIR"] = "off"  # Each prefix is checked once, and then deleted.
    logging.disable(logging.WARNING)  # RLlib prints all weights at each NaN gradient.
    main()
