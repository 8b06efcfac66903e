"""Stable-Baselines3's policies, tensors on a device, and objects in infos."""

import functools
import pickle
from collections import UserDict, deque
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import epviz
from epviz.envs import record
from tests.envs.fakes import ScriptedAec, ScriptedGym, ScriptedParallel, payments, violations
from tests.envs.test_broken_envs import MOVES, PAID
from tests.envs.test_record import masked


class Model:
    """Answers as Stable-Baselines3's models do. A recurrent one counts its steps in its state."""

    def __init__(self, recurrent=False):
        self.recurrent, self.calls = recurrent, []

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        self.calls.append((state, episode_start))
        return np.array(1), ((state or (0,))[0] + 1, 0) if self.recurrent else None


@pytest.mark.parametrize(
    "policy",
    [
        Model(),
        Model().predict,
        lambda observation: Model(recurrent=True).predict(observation),
        functools.partial(Model().predict, deterministic=True),
        lambda observation: Model().predict(observation),
    ],
)
def test_predict_gives_the_env_the_action_alone(policy):
    (episode,) = record(gymnasium.make("FrozenLake-v1"), policy, seed=0)
    assert set(episode.get_actions()) == {1}
    assert epviz.check(episode) == []


def test_a_recurrent_model_gets_its_state_back_within_an_episode():
    model = Model(recurrent=True)
    record(gymnasium.make("CartPole-v1"), model.predict, episodes=2, max_steps=3)
    calls = [(state, start.tolist()) for state, start in model.calls]
    assert calls == [(None, [True]), ((1, 0), [False]), ((2, 0), [False])] * 2


def test_a_maskable_model_gets_the_mask_of_the_env_or_of_the_info():
    def predict(observation, state=None, episode_start=None, action_masks=None):
        return np.array(np.argmax(action_masks)), None

    env = ScriptedGym((0, {"action_mask": [0, 1]}), (0, 0, True, False, {}))
    assert list(record(env, predict)[0].get_actions()) == [1]
    env.action_masks = lambda: [1, 0]
    assert list(record(gymnasium.Wrapper(env), predict)[0].get_actions()) == [0]


def test_a_pair_stays_an_action_where_the_space_may_hold_one():
    env = ScriptedGym((0, {}), (0, 0, True, False, {}))
    env.action_space = spaces.Tuple([spaces.Discrete(2), spaces.Space()])
    record(env, lambda observation: (1, None))
    assert env.received == [(1, None)]


class VecEnv:
    """Answers as Stable-Baselines3's does: in batches, and with a reset in the last step."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs=1, timed_out=False):
        self.num_envs, self.timed_out, self.unwrapped = num_envs, timed_out, self
        self.seeds, self.reset_infos = [], [{"level": 1}]
        self.seed, self.has_attr = self.seeds.append, lambda name: True

    def env_method(self, name):
        return [[0, 1]]

    def reset(self):
        self.seen = np.zeros((1, 1), np.float32)
        return self.seen

    def step(self, actions):
        self.seen = self.seen + int(actions[0])
        if self.seen[0] < 2:
            return self.seen, np.ones(1), [False], [{"TimeLimit.truncated": False}]
        info = {"terminal_observation": self.seen[0], "TimeLimit.truncated": self.timed_out}
        return self.reset(), np.ones(1), [True], [info]


@pytest.mark.parametrize("timed_out", [False, True])
def test_a_vec_env_of_one_env_is_recorded_as_that_env_played(timed_out):
    def predict(observation, state=None, episode_start=None, action_masks=None):
        return np.array(np.argmax(action_masks)), None

    env = VecEnv(timed_out=timed_out)
    _, episode = record(env, predict, episodes=2, seed=7, max_steps=5)
    assert np.ravel(episode.get_observations()).tolist() == [0, 1, 2]
    assert (episode.is_terminated, episode.is_truncated) == (not timed_out, timed_out)
    assert list(episode.get_infos()) == [{"level": 1}, {}, {}]
    assert (env.seeds, episode.get_return(), epviz.check(episode)) == ([7, 8], 2, [])


class OnDevice(torch.Tensor):
    """Like a tensor on a GPU, it refuses numpy until it is moved."""

    def numpy(self, **_):
        raise TypeError("can't convert a device tensor to numpy")

    __array__ = numpy

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def on_device(value):
    if torch.cuda.is_available():
        return torch.tensor(value, device="cuda")
    return torch.tensor(value).as_subclass(OnDevice)


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.Discrete(3), on_device([False, False, True]), 2),
        (spaces.MultiDiscrete([2, 2]), on_device([0, 1, 1, 0]), [1, 0]),
        (spaces.Tuple([spaces.MultiBinary(2)]), (on_device([0, 1]),), [[0, 1]]),
    ],
)
def test_a_mask_on_a_device(space, mask, allowed):
    env, episode = masked(space, mask)
    assert np.array(env.received).tolist() == [allowed] * 60
    assert epviz.check(episode) == []


@pytest.mark.parametrize("zeroes", [True, False])
def test_aec_rewards_on_a_device(zeroes):
    def play(convert):
        moves = [
            ({a: convert(float(paid.get(a, 0))) for a in paid}, *rest) for paid, *rest in MOVES
        ]
        env = ScriptedAec(*moves)
        env.start_turn = env.start_turn if zeroes else lambda: None
        return record(env)[0]

    episode, plain = play(on_device), play(float)
    assert (payments(episode), violations(episode)) == (payments(plain), violations(plain))
    assert (payments(episode) == PAID) == zeroes


def test_a_zero_on_a_device_is_no_payment_to_an_agent_that_joins():
    paid = {"a": on_device(1.0), "b": on_device(0.0)}
    env = ScriptedParallel(({"a": 0}, {}), ({"a": 1, "b": 1}, paid, {}, {}, {}, ["a", "b"]))
    assert record(env, max_steps=1)[0].hanging_begin == {}


@dataclass
class Stats:
    score: int


class World:
    def __init__(self, cells):
        self.cells = cells

    def __deepcopy__(self, memo):
        pytest.fail("The world was copied.")

    def __repr__(self):
        return "World()"


@pytest.mark.parametrize(
    "cells", [np.zeros(500_000), torch.zeros(10**6), [Stats(n) for n in range(5000)]]
)
def test_a_large_object_in_an_info_is_kept_as_its_repr(cells, tmp_path):
    world, seen = World(cells), []
    env = ScriptedGym((0, {"of": [world]}), (1, 0, True, False, {"world": world, "n": 1}))
    (episode,) = record(env, lambda observation, info: seen.append(info) or 0)
    text = "<not stored: World()>"
    assert list(episode.get_infos()) == [{"of": [text]}, {"world": text, "n": 1}]
    assert seen == [{"of": [world]}]
    assert len(pickle.dumps(episode)) < 5000
    epviz.save(episode, tmp_path / "game.epv")


@pytest.mark.parametrize("kind", [set, deque, np.array, lambda items: UserDict(enumerate(items))])
def test_a_large_object_in_any_container(kind):
    info = {"units": kind([World(World(bytes(10**6)))]), "numbers": kind(range(10**5))}
    (episode,) = record(ScriptedGym((0, info)), max_steps=0)
    assert episode.get_infos(0)["units"] == f"<not stored: {info['units']!r}>"
    assert len(episode.get_infos(0)["numbers"]) == 10**5


@pytest.mark.parametrize("kind", [deque, np.array])
def test_copies_of_objects_without_equality_are_no_reused_buffer(kind):
    info = {"units": kind([object(), object()])}
    (episode,) = record(ScriptedGym((0, info), (1, 0, True, False, info)))
    assert violations(episode) == []


def test_the_last_info_of_an_aec_agent_too():
    class Shows(ScriptedAec):
        def start_turn(self):
            super().start_turn()
            self.infos = {agent: {"world": World(bytes(10**6))} for agent in self.agents}

    assert record(Shows(*MOVES))[0].get_infos(-1)["a"] == {"world": "<not stored: World()>"}


def test_small_objects_and_large_arrays_in_an_info_are_copied():
    stats, image = Stats(1), np.ones(10**6)
    (episode,) = record(ScriptedGym((0, {"stats": stats, "image": image})), max_steps=0)
    stats.score = image[0] = 2
    assert (episode.get_infos(0)["stats"], episode.get_infos(0)["image"][0]) == (Stats(1), 1)
