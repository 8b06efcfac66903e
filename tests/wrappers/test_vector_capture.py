"""Captures of vector envs, against the account that each of their envs keeps."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

import epviz
from epviz.engine.values import map_leaves
from epviz.io.formats.capture import settings_of
from tests.wrappers.walks import KINDS, Walk, account_of, vector_of


def play(env, kind, steps=30):
    """With resets midway, partial ones too, and writes at any point."""
    rng = np.random.default_rng(0)
    if kind == "sb3":
        env.seed(0)
    env.reset() if kind == "sb3" else env.reset(seed=0)
    for t in range(steps):
        env.note({"t": np.full(3, t), "env": torch.arange(3)}, iteration=t // 10)
        actions = rng.integers(3, size=3)
        results = env.step(actions)
        env.note({"action": actions}, after_step=True)
        actions[:], results[0]["at"][:], results[1][:] = -1, -1, -1  # Loops reuse them.
        if kind == "Disabled" and (ended := results[2] | results[3]).any():
            env.reset(options={"reset_mask": ended})
        if t % 7 == 5 and kind != "sb3":
            env.reset(options={"reset_mask": np.arange(3) == t % 3})
        if t == 20:
            env.reset()
        if rng.random() < 0.3:
            env.flush()


@pytest.mark.parametrize("kind", KINDS)
def test_each_env_is_captured_as_it_played(kind, tmp_path):
    inner = vector_of(kind)
    env = epviz.capture(inner, tmp_path, render_every=1)
    assert isinstance(env, VecEnv if kind == "sb3" else gym.vector.VectorEnv)
    play(env, kind)
    played = [[one for one in own if len(one) > 1] for own in inner.get_attr("played")]
    env.close()
    found = [[], [], []]
    for episode in sorted(epviz.load(tmp_path), key=lambda e: settings_of(e).first_step):
        settings, (start, *actions) = settings_of(episode), account_of(episode)
        found[settings.env_index].append([start, *actions])
        outputs = [list(episode.get_extra_model_outputs(key)) for key in ("t", "env", "action")]
        steps = list(range(settings.first_step, settings.first_step + len(episode)))
        assert outputs == [steps, [settings.env_index] * len(episode), actions]
        assert (settings.iteration, settings.trainer_unknown) == (steps[0] // 10, True)
        assert settings.abandoned == (not episode.is_done and steps[-1] < 29)
        frames = [f"{start} at {t}" for t in range(len(episode) + 1)]
        if episode.is_done and settings.autoreset == "same_step":
            frames[-1] = None
        assert list(map(episode.get_frame, range(len(frames)))) == frames
    assert found == played


def test_every_nth_episode_is_kept(tmp_path):
    for every in (1, 5):
        env = epviz.capture(vector_of("NextStep"), tmp_path / str(every), every=every)
        play(env, "NextStep", 60)
        env.close()
    whole, some = (list(map(account_of, epviz.load(tmp_path / name))) for name in "15")
    assert len(whole) // 7 < len(some) < len(whole) // 4
    assert all(episode in whole for episode in some)


class OnTensors(gym.vector.VectorWrapper):
    def step(self, actions):
        *results, infos = self.env.step(actions.numpy())
        return *map_leaves(torch.as_tensor, results), infos


@pytest.mark.parametrize("wrap", [DictInfoToList, OnTensors])
def test_lists_of_infos_and_tensors_are_read(wrap, tmp_path):
    inner = vector_of("NextStep")
    env = epviz.capture(wrap(inner), tmp_path)
    env.reset(seed=0)
    for _ in range(12):
        env.step(torch.ones(3, dtype=int) if wrap is OnTensors else np.ones(3, int))
    env.close()
    played = [one for own in inner.get_attr("played") for one in own if len(one) > 1]
    assert sorted(map(account_of, epviz.load(tmp_path))) == sorted(played)


def test_an_env_that_passes_over_the_reset_mask_has_no_episodes_glued(tmp_path):
    env = epviz.capture(gym.make_vec("CartPole-v1", 2, "vector_entry_point"), tmp_path)
    for options in (None, {"reset_mask": np.array([True, False])}):
        env.reset(options=options)
        env.step(np.ones(2, int))
    env.close()
    assert [len(episode) for episode in epviz.load(tmp_path)] == [1, 1, 1]


def test_a_missing_last_observation_is_not_taken_from_the_next_episode(tmp_path):
    inner = vector_of("sb3", size=1)
    wait = inner.step_wait
    inner.step_wait = lambda: (*wait()[:3], [{}])
    env = epviz.capture(inner, tmp_path)
    env.reset()
    while not env.step(np.zeros(1, int))[2][0]:
        pass
    env.close()
    (episode,) = epviz.load(tmp_path)
    assert len({seen["at"][0] for seen in episode.get_observations()}) == 1
    assert episode.is_done


@pytest.mark.parametrize(
    ("outputs", "error", "says"),
    [
        ({"value": np.zeros(2)}, ValueError, r"each of the 3 envs, got the shape \(2,\)"),
        ({"value": 0.5}, ValueError, "'value' to have a row"),
        (np.zeros(3), TypeError, "as a dict"),
    ],
)
def test_outputs_that_are_no_batch_are_refused(outputs, error, says, tmp_path):
    with pytest.raises(error, match=says):
        epviz.capture(vector_of("NextStep"), tmp_path).note(outputs)


def test_ppo_learns_the_same_and_its_buffer_holds_the_captured_steps(tmp_path):
    def trained(wrap):
        env = wrap(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2)), 2))
        model = PPO("MlpPolicy", env, n_steps=48, batch_size=96, n_epochs=1, seed=0).learn(96)
        env.close()
        return model

    bare, model = trained(lambda env: env), trained(lambda env: epviz.capture(env, tmp_path))
    assert np.array_equal(bare.policy.parameters_to_vector(), model.policy.parameters_to_vector())
    stored, episodes = model.rollout_buffer.observations.reshape(2, 48, -1), epviz.load(tmp_path)
    assert sum(map(len, episodes)) == 96
    for episode in episodes:
        where = settings_of(episode)
        rows = stored[where.env_index, where.first_step :][: len(episode)]
        assert np.array_equal(rows, episode.get_observations()[:-1])


def test_a_step_whose_results_went_elsewhere_ends_the_episodes(tmp_path):
    inner = vector_of("sb3", Walk)
    env, actions = epviz.capture(inner, tmp_path), np.zeros(3, int)
    env.reset()
    env.step(actions)
    env.step_async(actions)
    inner.step_wait()
    for _ in range(9):
        env.step(actions)
    env.close()
    lengths = [len(account_of(episode)) - 1 for episode in epviz.load(tmp_path)]
    assert lengths[:3] == [1, 1, 1]
    assert len(lengths) > 3


def test_a_stored_capture_opens():
    found = []
    for episode in epviz.load(Path(__file__).parents[1] / "data" / "version-2-wrapper"):
        where, values = settings_of(episode), list(episode.get_extra_model_outputs("vf_preds"))
        found.append(
            (account_of(episode), where.env_index, where.first_step, where.iteration, values)
        )
    assert sorted(found) == [
        ([472, 1, 1], 1, 0, 0, [0, 0.5]),
        ([511, 1, 1, 1], 1, 3, 1, [1.5, 2, 2.5]),
        ([636, 1, 1], 0, 4, 1, [2, 2.5]),
        ([849, 1, 1, 1], 0, 0, 0, [0, 0.5, 1]),
    ]
