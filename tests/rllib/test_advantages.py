"""`epviz.advantages` beside PPO's real Learner, and beside GAE's definition."""

import copy

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import epviz
from epviz.views.advantages import gae
from notebooks.make_capture import Nim
from tests.scripts import needs_cuda

GAE = {"gamma": 0.9, "lambda_": 0.8}


def nim(config):
    modules = {"policies": {"red", "blue"}, "policy_mapping_fn": lambda agent, *_, **__: agent}
    return MultiAgentEnvRunner(config.environment(Nim).multi_agent(**modules))


def cart_pole(config):
    return SingleAgentEnvRunner(
        config=config.environment("CartPole-v1", env_config={"max_episode_steps": 16})
    )


@pytest.mark.parametrize("runner_of", [nim, cart_pole])
def test_it_equals_what_the_learner_trains_on(runner_of):
    config = PPOConfig().training(**GAE).rl_module(model_config={"fcnet_hiddens": [8]})
    runner = runner_of(config.debugging(seed=0))
    learner = runner.config.build_learner(spaces=runner.get_spaces())
    chunks = [chunk for _ in range(8) for chunk in runner.sample(num_timesteps=23)]
    endings = {(chunk.is_terminated, chunk.is_truncated) for chunk in chunks}
    assert endings >= {(True, False), (False, False), (False, runner_of is cart_pole)}
    value_fns = {
        name: lambda obs, module=module: module.compute_values({"obs": torch.tensor(obs)})
        for name, module in learner.module.items()
    }
    for chunk in chunks:
        ours = epviz.advantages(chunk, value_fns, **GAE)
        if not ours:
            continue
        batch = learner._learner_connector(
            rl_module=learner.module, episodes=[copy.deepcopy(chunk)], batch={}, shared_data={}
        )
        theirs = {}
        for name, rows in batch.items():
            found = rows["value_targets"] - learner.module[name].compute_values(rows)
            if rows["loss_mask"].any():
                theirs[name if runner_of is nim else None] = found[rows["loss_mask"]].detach()
        assert ours.keys() == theirs.keys()
        for agent in ours:
            np.testing.assert_allclose(ours[agent], theirs[agent], atol=1e-5)


@pytest.mark.parametrize("steps", [1, 2, 37, 700, 5000])
@pytest.mark.parametrize(("gamma", "lambda_"), [(0.99, 0.95), (1, 1), (0.9, 0), (0.5, 0.4), (0, 1)])
def test_it_follows_the_definition_at_any_length(steps, gamma, lambda_):
    rewards, values = np.random.default_rng(steps).normal(size=(2, steps + 1))
    for terminated in (False, True):
        expected, later, after = np.zeros(steps), 0.0, 0.0 if terminated else values[-1]
        for t in reversed(range(steps)):
            later = expected[t] = rewards[t] + gamma * after - values[t] + gamma * lambda_ * later
            after = values[t]
        for kind in (np.array, torch.tensor):
            found = gae(kind(rewards[:-1]), kind(values[: steps + 1 - terminated]), gamma, lambda_)
            np.testing.assert_allclose(found, expected, atol=1e-9)


def turns(**ending):
    """a acts at 0 and 2, and is also paid while it waits. An observation is its own value."""
    episode = epviz.MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 1.0})
    episode.add_env_step({"b": 5.0}, {"a": 0}, {"a": 1.0})
    episode.add_env_step({"a": 2.0}, {"b": 0}, {"a": 2.0})
    episode.add_env_step({"a": 8.0, "b": 6.0}, {"a": 0}, {"a": 4.0, "b": -1.0}, **ending)
    return episode


def of(chunk, value_fn=lambda obs: obs):
    found = epviz.advantages(chunk, value_fn, gamma=0.5, lambda_=1)
    return {agent: array.tolist() for agent, array in found.items()}


def test_it_counts_on_the_agents_clock_and_bootstraps_unless_terminated():
    assert of(turns(terminateds={"__all__": True})) == {"a": [4, 2], "b": [-6]}
    assert of(turns(truncateds={"__all__": True})) == of(turns()) == {"a": [6, 6], "b": [-3]}
    assert list(map(of, turns().split([1]))) == [{}, of(turns())]
    assert list(map(of, turns().split([2], 2))) == [{"a": [3]}, {"a": [6], "b": [-3]}]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
def test_it_stays_on_the_device(device):
    weight = torch.ones(1, device=device, requires_grad=True)
    chunk = turns().to(device)
    found = epviz.advantages(chunk, lambda obs: (weight * obs)[:, None], gamma=0.5, lambda_=1)["a"]
    assert (found.device.type, found.shape, found.dtype) == (device, (2,), torch.float32)
    assert not found.requires_grad
    assert device == "meta" or (found.tolist(), of(chunk)) == ([6, 6], of(turns()))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="gamma from 0 to 1, got 99"):
        epviz.advantages(turns(), abs, gamma=99, lambda_=1)
    with pytest.raises(ValueError, match=r"3 observations of agent 'a', got the shape \[2\]"):
        of(turns(), lambda obs: obs[1:])
    with pytest.raises(ValueError, match=r"module 'default_policy' of agent 'a'.* \['other'\]"):
        of(turns(), {"other": abs})
    with pytest.raises(TypeError, match="Expected an episode"):
        of([turns()])
    vectors = epviz.SingleAgentEpisode(
        observations=[0.0, 1.0], actions=[0], rewards=[np.ones(2)], len_lookback_buffer=0
    )
    with pytest.raises(ValueError, match="one number as each reward"):
        of(vectors)
