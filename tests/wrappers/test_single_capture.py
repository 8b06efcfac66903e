"""Captures of one env, against what `record` makes of the same steps."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.test.example_envs import generated_agents_env_v0, generated_agents_parallel_v0
from pettingzoo.utils import turn_based_aec_to_parallel
from pettingzoo.utils.wrappers import MultiEpisodeEnv
from stable_baselines3.common import env_checker

import epviz
from epviz.envs.examples import TicTacToe
from epviz.io.formats.capture import settings_of, writer
from epviz.testing import assert_episodes_equal
from tests.envs.fakes import ScriptedAec, ScriptedGym, ScriptedParallel, violations
from tests.wrappers.walks import Walk, account_of, vector_of

pytestmark = pytest.mark.filterwarnings("error:epviz capture")
MOVES = ({"a": 1}, "", "b"), ({"c": 2}, "b", "c"), ({"a": -1}, "ac", "a")


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


class Overpaying(ScriptedAec):
    def start_turn(self):
        pass


class Reusing(ScriptedAec):
    def observe(self, agent):
        super().observe(agent)
        return self.buffer


class Stuck(ScriptedAec):
    def _was_dead_step(self, action):
        pass


def vanishing():
    step = {"a": 1}, {"a": 1.0}, {"a": True}, {}, {}, []
    return ScriptedParallel(({"a": 0, "b": 0}, {}), step)


ENVS = {
    "gymnasium": (Walk, None),
    "old gym": (lambda: ScriptedGym(0, (1, 1.0, False, {}), (2, 1.0, True, {})), "bad-return"),
    "aec": (tictactoe, None),
    "aec with newcomers": (lambda: generated_agents_env_v0.raw_env(max_cycles=8), None),
    "aec that restarts": (lambda: MultiEpisodeEnv(tictactoe(), 3), None),
    "overpaying": (lambda: Overpaying(*MOVES), "reward-mismatch"),
    "reusing": (lambda: Reusing(({}, "", "a"), *MOVES), "reused-buffer"),
    "stuck": (lambda: Stuck(*MOVES), "bad-dead-step"),
    "parallel": (lambda: generated_agents_parallel_v0.parallel_env(max_cycles=20), None),
    "in turns": (lambda: turn_based_aec_to_parallel(tictactoe()), None),
    "vanishing": (vanishing, "left-without-end"),
}


@pytest.mark.parametrize("interval", [600, 0])
@pytest.mark.parametrize("name", ENVS)
def test_a_capture_equals_the_recording(name, interval, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "INTERVAL", interval or 1e-9)
    make, code = ENVS[name]
    env = epviz.capture(make(), tmp_path)
    recorded = epviz.record(env, episodes=3, seed=1, max_steps=40)
    if name != "aec with newcomers":  # Its observations do not follow from its seed.
        assert_episodes_equal(recorded, epviz.record(make(), episodes=3, seed=1, max_steps=40))
    env.flush()
    captured = epviz.load(tmp_path)
    assert_episodes_equal(recorded, captured)
    assert list(map(violations, captured)) == list(map(violations, recorded))
    assert code is None or code in {found.code for found in captured[0].violations}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_passes_the_checker_of_its_library(tmp_path):
    check_env(epviz.capture(gym.make("FrozenLake-v1"), tmp_path), skip_render_check=True)
    env_checker.check_env(epviz.capture(gym.make("CartPole-v1"), tmp_path))
    api_test(epviz.capture(tictactoe(), tmp_path), 20)
    parallel_api_test(epviz.capture(pettingzoo.make("parallel", "classic/rps-v2"), tmp_path), 20)


def test_the_very_same_objects_pass_through(tmp_path):
    inner, action = ScriptedGym((np.zeros(1), {}), (np.ones(1), 1.0, False, False, {})), np.ones(1)
    env = epviz.capture(inner, tmp_path)
    assert env.reset() is inner.first
    assert env.step(action) is inner.steps[0]
    assert inner.received[0] is action
    assert action.flags.writeable


def test_an_aec_env_is_asked_for_no_observation_twice_and_outputs_go_to_the_mover(tmp_path):
    class Counting(ScriptedAec):
        asked = 0

        def observe(self, agent):
            self.asked += 1
            return np.array([self.asked])

    env = epviz.capture(Counting(*MOVES), tmp_path)
    env.reset()
    for turn, agent in enumerate(env.agent_iter(), 1):
        (seen,), _, terminated, _, _ = env.last()
        assert seen == turn
        env.note({agent: {"value": torch.tensor(turn / 2, requires_grad=True)}})
        env.step(None if terminated else 1)
        env.flush()
        if not terminated and env.agents and agent == "a":
            env.note({agent: {"late": 7}}, after_step=True)
    (episode,) = epviz.load(tmp_path)
    own = episode.agent_episodes
    assert {a: np.ravel(own[a].get_observations()).tolist() for a in own} == {
        "a": [1, 5],
        "b": [2, 3],
        "c": [4, 6],
    }
    assert [own[a].get_extra_model_outputs("value", 0) for a in "abc"] == [0.5, 1, 2]
    assert own["a"].get_extra_model_outputs("late", 0) == 7
    with pytest.raises(TypeError, match="by agent"):
        env.note({"value": 1})


def test_an_aec_loop_that_leaves_at_the_first_ending_loses_nothing(tmp_path):
    env = epviz.capture(tictactoe(), tmp_path)
    for _ in range(2):
        env.reset()
        while not (turn := env.last())[2]:
            env.step(turn[0]["action_mask"].argmax())
    env.close()
    for episode in map(epviz.load(tmp_path).__getitem__, range(2)):
        assert [own.get_return() for own in episode.agent_episodes.values()] == [1, -1]
        assert (len(episode), episode.is_terminated, episode.violations) == (7, True, [])
        assert not settings_of(episode).abandoned


def test_frames_are_those_of_the_recording(tmp_path):
    env = epviz.capture(Walk(), tmp_path, every=2, render_every=2)
    recorded = epviz.record(env, episodes=5, seed=0, render=True)[::2]
    env.close()
    captured = epviz.load(tmp_path)
    assert_episodes_equal(recorded, captured)
    for t in range(3):
        first, _, last = (episode.get_frame(t) for episode in recorded)
        assert [episode.get_frame(t) for episode in captured] == [first, None, last]


def test_a_gymnasium_envs_outputs_and_reused_buffers_are_kept(tmp_path):
    buffer = np.zeros(1)
    env = epviz.capture(ScriptedGym((buffer, {}), *[(buffer, 1.0, False, False, {})] * 2), tmp_path)
    env.reset()
    for t in (1, 2):
        buffer[0] = t
        env.note({"vf_preds": torch.tensor(t, dtype=torch.bfloat16)}, iteration=t)
        env.step(0)
        env.note({"late": -t}, after_step=True)
        env.flush()
    (episode,) = epviz.load(tmp_path)
    assert np.ravel(episode.get_observations()).tolist() == [0, 1, 2]
    assert [list(episode.get_extra_model_outputs(k)) for k in ("vf_preds", "late")] == [
        [1, 2],
        [-1, -2],
    ]
    assert violations(episode) == [("reused-buffer", None, 1)]
    assert settings_of(episode).iteration == 1


def test_steps_after_the_end_are_left_out_with_a_warning(tmp_path):
    env = epviz.capture(Walk(), tmp_path)
    (recorded,) = epviz.record(env, seed=0)
    with pytest.warns(RuntimeWarning, match="did not reset"):
        assert env.step(0)[0]["at"][1] == len(recorded) + 1
    env.close()
    assert_episodes_equal(recorded, epviz.load(tmp_path))


def test_an_env_that_resets_itself_is_followed(tmp_path):
    inner = Walk()
    env = epviz.capture(gym.wrappers.Autoreset(inner), tmp_path, every=2)
    env.reset(seed=0)
    for _ in range(30):
        env.step(1)
    env.close()
    assert list(map(account_of, epviz.load(tmp_path))) == [p for p in inner.played[::2] if p[1:]]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("kind", ["one", "NextStep", "sb3", "aec"])
def test_a_copy_keeps_episodes_from_its_own_reset_on(kind, clone, tmp_path):
    make = {"one": Walk, "aec": lambda: ScriptedAec(*MOVES)}.get(kind, lambda: vector_of(kind))
    env = epviz.capture(make(), tmp_path)
    action = np.zeros(3, int) if (size := getattr(env, "num_envs", 1)) > 1 else 0
    env.reset()
    env.step(action)
    other = clone(env)
    other.step(action)
    other.reset()
    other.step(action)
    other.close()
    env.close()
    assert [len(episode) for episode in epviz.load(tmp_path)] == [1] * 2 * size


@pytest.mark.parametrize(
    ("env", "options", "error", "says"),
    [
        (TicTacToe(), {}, TypeError, "epviz.rllib.capture"),
        ("CartPole-v1", {}, TypeError, "gymnasium.make"),
        (Walk(), {"every": 0}, ValueError, "`every`"),
        (Walk(), {"when_full": "drop"}, ValueError, "rotate"),
    ],
)
def test_bad_arguments(env, options, error, says, tmp_path):
    with pytest.raises(error, match=says):
        epviz.capture(env, tmp_path, **options)
