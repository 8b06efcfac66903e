"""Recordings that are interrupted, and recordings whose agents never stop coming."""

import itertools
import sys
from contextlib import contextmanager

import pytest
from gymnasium import spaces

import epviz
from epviz.envs import playthrough
from tests.envs.fakes import ScriptedAec, ScriptedGym, ScriptedRllib, violations
from tests.envs.test_broken_envs import BOTH, MOVES


@contextmanager
def on_each_line(module, action):
    def trace(frame, event, _):
        if event == "line":
            action()
        return trace if frame.f_code.co_filename == module.__file__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    "env",
    [
        ScriptedGym((0, {}), (1, 1.0, False, False, None), (2, 2.0, True, False, {})),
        ScriptedRllib((BOTH, {}), (BOTH, BOTH, {}, {}, 7), (BOTH, BOTH, {"__all__": True}, {}, {})),
        ScriptedAec(*MOVES[:2], ({}, "abc", "a")),
    ],
)
def test_ctrl_c_on_any_line_of_the_recorder_leaves_whole_steps(env):
    def play(**options):
        return epviz.record(env, lambda observation: 1, **options)

    whole = [play(max_steps=steps)[0] for steps in range(4)]
    handed_over = []
    for line in itertools.count():
        lines = itertools.count()

        def interrupt(line=line, lines=lines):
            if next(lines) == line:
                raise KeyboardInterrupt

        try:
            with on_each_line(playthrough, interrupt):
                play()
            break
        except KeyboardInterrupt as error:
            handed_over.append(getattr(error, "epviz_episodes", []))
        for episode in handed_over[-1]:
            episode.validate()
            assert epviz.diff(episode, whole[len(episode)]) == []
            assert violations(episode) == violations(whole[len(episode)])
    lengths = [len(episodes[0]) for episodes in handed_over if episodes]
    assert lengths == sorted(lengths)
    assert set(lengths) == set(range(len(whole[-1]) + 1))


class Relay:
    """Five agents are alive at a time. At each step the oldest ends, and a new one joins."""

    possible_agents = ()

    def get_action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(range(5), 0), {}

    def step(self, actions):
        self.t += 1
        seen = dict.fromkeys(range(self.t - 1, self.t + 5), 0)
        return seen, dict.fromkeys(actions, 1.0), {self.t - 1: True, "__all__": False}, {}, {}


def test_the_recorder_reads_each_new_agent_once(monkeypatch):
    made, make = itertools.count(), epviz.engine.view.AgentView.__init__
    monkeypatch.setattr(
        "epviz.engine.view.AgentView.__init__", lambda *parts: (next(made), make(*parts))[1]
    )
    views = {"obs": epviz.ViewRequirement()}
    (episode,) = epviz.record(Relay(), lambda inputs: 0, views=views, max_steps=100)
    assert next(made) <= len(episode.agent_ids) == 105
