"""record's arguments: policies, masks, seeds and limits."""

import functools
import random

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces

from epviz.envs import record
from epviz.envs.examples import Rescue, TicTacToe
from tests.envs.fakes import Scripted, ScriptedGym, ScriptedRllib, actions, payments, violations


def one_step():
    observations = {"a": "seen by a", "b": "seen by b"}
    end = (observations, {"a": 0, "b": 0}, {"__all__": True}, {}, {})
    return ScriptedRllib((observations, {"a": {"n": 1}}), end)


def masked(space, mask, in_info=False):
    observation, info = (0, {"action_mask": mask}) if in_info else ({"action_mask": mask}, {})
    env = ScriptedGym((observation, info), *[(observation, 0, False, False, info)] * 60)
    env.action_space = space
    return env, record(env, max_steps=60, seed=0)[0]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (lambda obs: obs, "seen by a"),
        (lambda obs, agent: (obs, agent), ("seen by a", "a")),
        (lambda agent_id, obs: (obs, agent_id), ("seen by a", "a")),
        (lambda obs, *, info: [obs, info], ["seen by a", {"n": 1}]),
        (lambda obs, greedy=True, agent_id=None: (obs, greedy, agent_id), ("seen by a", True, "a")),
        (lambda *args, **kwargs: [args, kwargs], [("seen by a",), {}]),
        (functools.partial(lambda model, obs: (model, obs), 5), (5, "seen by a")),
        (lambda: 3, 3),
        (str, "seen by a"),
    ],
)
def test_a_policy_gets_what_its_signature_asks_for(policy, expected):
    env = one_step()
    record(env, policy)
    assert env.received[0]["a"] == expected


def test_policies_by_agent_and_by_module():
    policies = {"fast": lambda obs: 1, "slow": lambda obs: 2, "medic": None}
    (episode,) = record(Rescue(), policies, seed=1, agent_to_module_mapping_fn=Rescue.module_for)
    chosen = {agent: set(own) for agent, own in actions(episode).items()}
    assert (chosen["scout"], chosen["carrier"]) == ({1}, {2})
    assert len(chosen["medic"]) > 1


def test_a_torch_module_is_a_policy():
    class Push(torch.nn.Module):
        def forward(self, observation):
            return int(observation[2] > 0)

    (episode,) = record(gymnasium.make("CartPole-v1"), Push(), seed=0)
    leaning = [int(observation[2] > 0) for observation in episode.get_observations()]
    assert list(episode.get_actions()) == leaning[:-1]


def test_neither_the_env_nor_the_policy_can_rewrite_the_record():
    class Clips(ScriptedGym):
        def step(self, action):
            action[:] = 0
            return super().step(action)

    def policy(observation):
        observation[:] = -1
        return np.array([5.0])

    (episode,) = record(Clips((np.array([3]), {}), (np.array([4]), 0, True, False, {})), policy)
    assert np.array(episode.get_observations()).tolist() == [[3], [4]]
    assert episode.get_actions(0).tolist() == [5]


@pytest.mark.parametrize("in_info", [False, True])
@pytest.mark.parametrize("mask", [[0, 1, 0, 1], np.float32([0, 1, 0, 1]), np.bool_([0, 1, 0, 1])])
def test_discrete_masks(mask, in_info):
    env, episode = masked(spaces.Discrete(4, start=10), mask, in_info)
    assert set(env.received) == {11, 13}
    assert violations(episode) == []


@pytest.mark.parametrize("mask", [([0, 1], [1, 0, 1]), np.array([0, 1, 1, 0, 1])])
def test_multi_discrete_masks(mask):
    env, _ = masked(spaces.MultiDiscrete([2, 3]), mask)
    assert set(map(tuple, env.received)) == {(1, 0), (1, 2)}


def test_nested_masks():
    pair = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])
    space = spaces.Dict(pair=pair, force=spaces.Box(0, 1))
    env, _ = masked(space, {"pair": ([0, 0, 1], [1, 2])})
    assert {(a["pair"][0], *a["pair"][1]) for a in env.received} == {(2, 1, 0), (2, 1, 1)}
    assert all(map(space.contains, env.received))


@pytest.mark.parametrize("mask", [[1, 1], [0, 0, 0], [0, -np.inf, 0], "abc", {"x": 1}])
def test_a_bad_mask_is_reported_once_and_ignored(mask):
    env, episode = masked(spaces.Discrete(3), mask)
    assert set(env.received) == {0, 1, 2}
    assert violations(episode) == [("bad-action-mask", None, 0)]


def test_a_seed_repeats_each_episode_on_its_own():
    def summary(episodes):
        return [(actions(episode), payments(episode)) for episode in episodes]

    three = summary(record(Rescue(), episodes=3, seed=5))
    assert three == summary(record(Rescue(), episodes=3, seed=5))
    assert three[2:] == summary(record(Rescue(), seed=7))
    assert three[0] != three[1]


def test_agents_that_share_a_space_do_not_mirror_each_other():
    (episode,) = record(pettingzoo.make("parallel", "classic/rps-v2"), seed=0)
    first, second = actions(episode).values()
    assert first != second


@pytest.mark.parametrize("seed", [0, None])
def test_random_actions_disturb_no_other_generator(seed):
    env = TicTacToe()
    space = env.action_spaces["x"]

    def states():
        legacy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), legacy[1].tolist(), legacy[2], space.np_random.bit_generator.state

    before = states()
    record(env, episodes=2, seed=seed)
    assert states() == before


@pytest.mark.parametrize(
    "make",
    [
        TicTacToe,
        lambda: pettingzoo.make("aec", "classic/rps-v2"),
        lambda: gymnasium.make("Pendulum-v1"),
    ],
)
@pytest.mark.parametrize("max_steps", [0, 3])
def test_max_steps_leaves_each_episode_unfinished(make, max_steps):
    episodes = record(make(), episodes=2, max_steps=max_steps, seed=0)
    assert [(len(e), e.is_done, violations(e)) for e in episodes] == [(max_steps, False, [])] * 2
    assert episodes[0].id_ != episodes[1].id_


def test_an_env_needs_no_spaces_when_there_is_a_policy():
    scripted = one_step()
    env = Scripted(scripted.first, *scripted.steps)
    assert actions(record(env, lambda observation: 1)[0]) == {"a": [1], "b": [1]}
    with pytest.raises(ValueError, match="no Gymnasium action space for agent 'a'"):
        record(env)


def test_a_dict_space_keyed_by_agent_is_split():
    scripted = one_step()
    env = Scripted(scripted.first, *scripted.steps)
    env.agents = ["a", "b"]
    env.action_space = spaces.Dict(a=spaces.Discrete(1, start=4), b=spaces.Discrete(1, start=6))
    assert actions(record(env)[0]) == {"a": [4], "b": [6]}


@pytest.mark.parametrize(
    ("env", "arguments", "error", "says"),
    [
        ("CartPole-v1", {}, TypeError, r"gymnasium.make\('CartPole-v1'\)"),
        (TicTacToe, {}, TypeError, r"TicTacToe\(\)"),
        (lambda: None, {}, TypeError, "Call it"),
        (TicTacToe(), {"episodes": 0}, ValueError, "episodes must be at least 1"),
        (TicTacToe(), {"max_steps": 1e3}, TypeError, "max_steps must be an int"),
        (TicTacToe(), {"seed": -1}, ValueError, "seed must be at least 0"),
        (TicTacToe(), {"policy": 3}, TypeError, "must be a function"),
        (TicTacToe(), {"policy": lambda obs, who: 0}, TypeError, "'who'"),
        (TicTacToe(), {"policy": {"x": None}}, ValueError, "no policy for agent 'o'"),
        (ScriptedGym(0), {"agent_to_module_mapping_fn": max}, ValueError, "multi-agent"),
    ],
)
def test_bad_arguments(env, arguments, error, says):
    with pytest.raises(error, match=says):
        record(env, **arguments)
