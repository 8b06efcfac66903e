"""Where the time of a first `epviz check` goes: `python -m benchmarks.stages FOLDER`.

It looks at the stack after every few milliseconds of CPU time. A profiler that traces calls would
overrate the stages that make many small ones. It prints each stage's share of the process as JSON.
"""

from __future__ import annotations

import contextlib
import io
import json
import signal
import sys
import time
from collections import Counter
from typing import Any

import epviz.cli

START, REST = "Starting Python, and imports", "The cache, freeing memory and the rest"
# A sample counts for the outermost of these functions that is running.
STAGES = {
    "RunMap.__init__": "Listing the files",
    "read_true": "Reading the true episodes",
    "read_chunk": "Reading RLlib's chunks",
    "check_record": "The checks of one episode",
    "notes_on": "Findings across a run",
    "RunSummary.add": "Findings across a run",
    "RunSummary.conclude": "Cause and effect",
    "digest_of": "The numbers for tables and charts",
}


def shares(folder: str) -> dict[str, float]:
    samples: Counter[str] = Counter()

    def sample(_: int, frame: Any) -> None:
        stage = REST
        while frame is not None:
            stage, frame = STAGES.get(frame.f_code.co_qualname, stage), frame.f_back
        samples[stage] += 1

    started, sys.argv = time.process_time(), ["epviz", "check", folder, "--json", "--no-progress"]
    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.004, 0.004)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        epviz.cli.main()
    signal.setitimer(signal.ITIMER_PROF, 0)
    start = started / time.process_time()
    each = (1 - start) / samples.total()
    return {START: start} | {stage: samples[stage] * each for stage in (*STAGES.values(), REST)}


if __name__ == "__main__":
    print(json.dumps(shares(sys.argv[1])))
