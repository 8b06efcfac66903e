"""`record` and `debug` on vector envs, against the same on one env."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import vmas
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from torchrl.envs import GymEnv

import epviz
from epviz.live.game import Game
from epviz.testing import assert_episodes_equal
from tests.wrappers.walks import KINDS, StrictWalk, Walk, account_of, vector_of


@pytest.mark.parametrize("kind", KINDS)
def test_a_vector_env_gives_the_episodes_of_one_env(kind):
    env = vector_of(kind, StrictWalk)
    for options in (
        {"episodes": 8},
        {"episodes": 4, "max_steps": 3},
        {"until": lambda step: step.env_t == 3 and step.action == 1},
        {"until": lambda step: step.action == 2},
    ):
        found = epviz.record(env, seed=3, render=True, **options)
        expected = epviz.record(Walk(), seed=3, render=True, **options)
        assert list(map(account_of, found)) == list(map(account_of, expected))
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.get_frame(len(ours) - 1) == theirs.get_frame(len(ours) - 1)
            is_lost = ours.is_done and kind in ("SameStep", "async", "sb3")
            assert ours.get_frame(len(ours)) == (None if is_lost else theirs.get_frame(len(ours)))
    env.close()


def test_a_policy_may_reuse_its_buffer_between_envs():
    buffer = np.zeros(1, np.float32)

    def policy(observation):
        buffer[0] = observation[0]
        return buffer

    envs = gym.make_vec("Pendulum-v1", 2, "sync"), gym.make("Pendulum-v1")
    assert_episodes_equal(*(epviz.record(e, policy, episodes=2, seed=0, max_steps=3) for e in envs))


def test_a_model_plays_its_vec_env():
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 2), seed=0)
    episodes = epviz.record(model.get_env(), model, episodes=3, seed=0)
    assert [e.get_infos(-1)["episode"]["l"] for e in episodes] == list(map(len, episodes))


def test_an_error_names_the_episode_and_keeps_the_round():
    def policy(observation):
        return 1 // int(observation["at"][0] != second) - 1

    second = account_of(epviz.record(Walk(), seed=1)[0])[0]
    with pytest.raises(ZeroDivisionError) as caught:
        epviz.record(vector_of("NextStep"), policy, episodes=3, seed=0)
    assert "in episode 1" in caught.value.__notes__[0]
    assert len(caught.value.epviz_episodes) == 3


@pytest.mark.parametrize("kind", ["Disabled", "sb3"])
def test_the_debugger_follows_the_first_env_and_rewinds(kind):
    game = Game(vector_of(kind, StrictWalk))
    game.run()
    assert_episodes_equal(game.episode, epviz.record(Walk(), seed=game.seed))
    game.rewind(1)
    game.step(0)
    assert account_of(game.episode)[2:] == [0]


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_the_debuggers_test_script_makes_the_vector_env_again(mode):
    game, script = Game(gym.make_vec("CartPole-v1", 3, mode)), {}
    game.run()
    exec(game.test_script(), script)
    assert_episodes_equal(script["replay"](), game.episode)


@pytest.mark.parametrize(
    "options",
    [{}, {"dict_spaces": True, "terminated_truncated": True, "continuous_actions": False}],
)
def test_vmas_is_recorded_as_it_plays_the_same_actions(options):
    env = vmas.make_env("balance", num_envs=2, max_steps=3, n_agents=2, **options)
    episodes = epviz.record(env, episodes=2, seed=5)
    assert [(len(e), e.is_terminated, e.is_truncated) for e in episodes] == [(3, False, True)] * 2
    assert epviz.check(episodes) == []
    names = [agent.name for agent in env.agents]
    lives = [[episode.agent_episodes[name] for episode in episodes] for name in names]
    env.reset(seed=5)
    for t in range(3):
        actions = [torch.tensor(np.stack([e.get_actions(t) for e in own])) for own in lives]
        seen, paid, *_ = env.step(actions)
        for at, own in enumerate(lives):
            key = names[at] if options else at
            assert torch.equal(seen[key], torch.stack([e.get_observations(t + 1) for e in own]))
            assert paid[key].tolist() == [float(e.get_rewards(t)) for e in own]
    with pytest.raises(TypeError, match="from_rollout"):
        epviz.capture(env, "unused")


def test_a_torchrl_env_is_pointed_to_its_rollout():
    with pytest.raises(TypeError, match=r"env\.rollout"):
        epviz.record(GymEnv("CartPole-v1"))
