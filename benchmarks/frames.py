"""What frames cost: `python -m benchmarks.frames`.

One episode of MPE's simple_spread, with 1,000 steps that are drawn at 700 x 700 pixels. The peer
is a list of the arrays that `render` returns.
"""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from mpe2 import simple_spread_v4

import epviz
from benchmarks.measure import Result, Side, compare, kept_megabytes, report
from epviz.engine.chunks import without_frames
from epviz.engine.film import Frame

STEPS, TIMED_STEPS = 1000, 20


def recorded(steps: int, render: bool) -> Any:
    env = simple_spread_v4.parallel_env(max_cycles=steps, render_mode="rgb_array")
    return epviz.record(env, seed=0, render=render)[0]


def main() -> None:
    episode = recorded(STEPS, True)
    pixels = episode.get_frame(STEPS // 2)
    raw = pixels.nbytes * (STEPS + 1) / 1e6
    noise = np.random.default_rng(0).integers(0, 256, pixels.shape, np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        filmed, bare = Path(folder, "filmed.epv"), Path(folder, "bare.epv")
        epviz.save(episode, filmed)
        epviz.save(without_frames(episode), bare)
        loaded = epviz.load(filmed)[0]
        np.testing.assert_array_equal(loaded.get_frame(STEPS // 2), pixels)
        sizes = {
            "In memory, as recorded": kept_megabytes(lambda: recorded(STEPS, True)),
            "In memory, as loaded": kept_megabytes(lambda: epviz.load(filmed)[0]),
            "On disk": filmed.stat().st_size / 1e6,
            "The same number of frames of pure noise": (
                len(Frame.of_pixels(noise).packed()) * (STEPS + 1) / 1e6
            ),
        }
        report("Unpacked", (Result(name, raw, size, None, "MB") for name, size in sizes.items()))

        def versus(
            name: str, without: Any, with_frames: Any, read: Any = len, calls: int = 1
        ) -> Result:
            return compare(
                name, None, Side(without, calls=calls), Side(with_frames, calls=calls), read
            )

        plain = without_frames(episode)
        print()
        report(
            "No frames",
            [
                versus(
                    f"Record {TIMED_STEPS} steps",
                    lambda _: recorded(TIMED_STEPS, False),
                    lambda _: recorded(TIMED_STEPS, True),
                ),
                versus("Copy", lambda _: copy.copy(plain), lambda _: copy.copy(episode), calls=200),
                versus("Load", lambda _: epviz.load(bare)[0], lambda _: epviz.load(filmed)[0]),
                versus("Check", lambda _: epviz.check(plain), lambda _: epviz.check(loaded)),
            ],
        )
        peer, ours = Side(lambda _: pixels.copy()), Side(lambda _: loaded.get_frame(STEPS // 2))
        print()
        report("Copy an array", [compare("Read a frame from the file", None, peer, ours)])


if __name__ == "__main__":
    main()
