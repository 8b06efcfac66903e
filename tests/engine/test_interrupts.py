"""Ctrl-C at any line of a reset, step or concat leaves the episode as before it or as after it."""

import copy
import itertools
import sys

import numpy as np
import pytest

from epviz import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.assembly import stored_state
from epviz.engine.chunks import set_inferred
from tests.scripts import plain

WRITERS = ("transitions.py", "joins.py", "track.py", "window.py", "census.py")


def interrupted(work, episode, line):
    """Whether the work was still going when it came to so many lines."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(WRITERS) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work(episode)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def held(episode):
    state = plain(stored_state(episode)["window"])
    for _, track in state["tracks"]:
        del track["id_"]  # A newcomer's is random.
    return state


def check_every_line(episode, work):
    finished = copy.copy(episode)
    work(finished)
    before, after = held(copy.copy(episode)), held(finished)
    for line in itertools.count():
        twin = copy.copy(episode)
        if not interrupted(work, twin, line):
            break
        if held(twin) == before:
            work(twin)
        assert held(twin) == after, line
    assert line > 10


def add(episode, seen, acted, paid, **flags):
    t = episode.env_t + 1
    episode._record_step(
        {agent: np.float32([t]) for agent in seen},
        dict.fromkeys(acted, t),
        dict.fromkeys(paid, t / 2),
        {agent: {"t": t} for agent in seen},
        extra_model_outputs={agent: {"vf": t} for agent in acted},
        **flags,
    )


def running(packed):
    episode = MultiAgentEpisode("e")
    episode.add_env_reset(observations=dict.fromkeys("ab", np.float32([0])))
    add(episode, "ab", "ab", "ab")
    return episode.to_numpy() if packed else episode


STEPS = {
    "lockstep": lambda e: add(e, "ab", "ab", "ab"),
    "a wait": lambda e: add(e, "a", "ab", "ab"),
    "a newcomer and a violation": lambda e: add(e, "ac", "az", "ac"),
    "an end": lambda e: add(e, "a", "ab", "a", terminateds={"__all__": True}),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_step(name, packed):
    check_every_line(running(packed), STEPS[name])


def test_the_first_step_which_settles_the_extra_outputs():
    check_every_line(running(False)[:0], STEPS["lockstep"])


@pytest.mark.parametrize("name", ["lockstep", "a wait"])
def test_a_step_after_a_lookback_that_has_no_extra_outputs(name):
    seen, zeros = dict.fromkeys("ab", np.float32([0])), dict.fromkeys("ab", 0)
    episode = MultiAgentEpisode(observations=[seen] * 3, actions=[zeros] * 2, rewards=[zeros] * 2)
    STEPS["lockstep"](episode)
    check_every_line(episode, STEPS[name])


def test_a_reset():
    check_every_line(SingleAgentEpisode(), lambda episode: episode.add_env_reset(1))


@pytest.mark.parametrize("rllibs", [False, True])
def test_a_concat(rllibs):
    left = running(packed=rllibs)
    add(left, "a", "ab", "ab")
    right = left.cut(1)
    add(right, "abc", "az", "ab", terminateds={"b": True})
    if rllibs:
        set_inferred(right)
    check_every_line(left, lambda episode: episode.concat_episode(right))
