"""A wrapper's limits, and what it keeps when the env, the disk or the process gives out."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import epviz
from epviz.io.formats.capture import settings_of
from epviz.wrappers import scribes
from tests.wrappers.walks import Walk, account_of, vector_of


class Failing(Walk):
    error = None

    def step(self, action):
        results = super().step(action)
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        return results


@pytest.mark.parametrize("error", [ValueError("fell over"), KeyboardInterrupt()])
@pytest.mark.parametrize("size", [0, 3])
def test_the_steps_before_a_raise_are_written_and_no_later_one_joins_them(size, error, tmp_path):
    inner = vector_of("SameStep", Failing) if size else Failing()
    env, action = epviz.capture(inner, tmp_path), np.zeros(size, int) if size else 0
    env.reset(seed=0)
    env.step(action)
    (inner.envs[1] if size else inner).error = error
    with pytest.raises(type(error)):
        env.step(action)
    first = list(epviz.load(tmp_path))
    assert [len(episode) for episode in first] == [1] * max(size, 1)
    assert ("fell over" in str(settings_of(first[0]).raised)) == isinstance(error, ValueError)
    env.step(action)
    env.close()
    assert list(map(account_of, epviz.load(tmp_path))) == list(map(account_of, first))


def test_a_folder_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    env = epviz.capture(Walk(), tmp_path / "file")
    assert len(epviz.record(env, episodes=2)) == 2
    with pytest.warns(RuntimeWarning, match="cannot write"):
        env.close()


@pytest.mark.filterwarnings("ignore:epviz capture has stopped")
@pytest.mark.parametrize("when_full", ["stop", "rotate"])
def test_a_full_folder_keeps_the_start_or_the_end(when_full, tmp_path):
    env = epviz.capture(vector_of("NextStep"), tmp_path, max_bytes=40_000, when_full=when_full)
    env.reset(seed=0)
    for t in range(200):
        env.note(iteration=t // 20)
        env.step(np.zeros(3, int))
    env.close()
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.epv")) <= 40_000
    iterations = {settings_of(episode).iteration for episode in epviz.load(tmp_path)}
    assert iterations & {0, 9} == ({0} if when_full == "stop" else {9})


def test_steps_are_written_once_the_loop_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr(scribes, "IDLE", 0.01)
    env = epviz.capture(Walk(), tmp_path)
    env.reset()
    env.step(0)
    deadline = time.monotonic() + 30
    while not list(tmp_path.rglob("0*.epv")) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(epviz.load(tmp_path)[0]) == 1


SCRIPT = """
import sys
import numpy as np
import epviz
from gymnasium.vector import AsyncVectorEnv
from tests.wrappers.walks import Walk

own = epviz.capture(Walk(), sys.argv[1])
own.reset(seed=0)
own.step(0)  # The workers are forked while this step waits to be written.
envs = AsyncVectorEnv([lambda: epviz.capture(Walk(), sys.argv[1]), lambda: own], context="fork")
envs.reset(seed=1)
envs.step(np.ones(2, int))
envs.step(np.ones(2, int))
envs.close()
own.step(0)
raise KeyboardInterrupt
"""


def test_workers_write_when_closed_and_a_process_without_that(tmp_path):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=60)
    assert b"KeyboardInterrupt" in done.stderr
    actions = sorted(account_of(episode)[1:] for episode in epviz.load(tmp_path))
    assert actions == [[0, 0], [1, 1], [1, 1]]
