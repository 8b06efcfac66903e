"""The Policy panel's numbers, beside those of RLlib's own distributions."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import epviz
from epviz.debugger.html.densities import Bell
from tests.debugger.support import Page
from tests.rllib.training import ppo

THRUST = spaces.Box(0, 10, (2,))


class Still(gym.Env):
    def __init__(self, config):
        self.action_space, self.observation_space = config["space"], spaces.Box(0, 1, (1,))
        self.info = config.get("info", {})

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), self.info

    def step(self, action):
        return np.ones(1, np.float32), 0.0, False, False, self.info


def sampled(folder, space, normalize=True, names=None, **env_config):
    """The panel on a capture's step 1, RLlib's distribution there, and both episodes."""
    config = ppo(Still, {"space": space, **env_config}).environment(normalize_actions=normalize)
    runner = SingleAgentEnvRunner(config=epviz.rllib.capture(config, folder))
    (chunk,) = runner.sample(num_timesteps=3)
    runner.stop()
    inputs = torch.tensor(chunk.get_extra_model_outputs("action_dist_inputs", 1))[None]
    d = epviz.show(folder, action_names=names)
    d.cursor = "agent", 1
    theirs = runner.module.get_exploration_action_dist_cls().from_logits(inputs)
    return Page(d, "Policy"), theirs, chunk, d.chunks[0].get_actions(1)


def said(page, word):
    return [float(number) for number in re.findall(rf"{word} (-?[\d.e-]*\d)", page.text)]


def near(tensor):
    return pytest.approx(np.ravel(tensor).tolist(), rel=6e-3, abs=6e-4)


def test_discrete_with_names_and_a_mask(tmp_path):
    names, info = ["up", "<b>down", "wait"], {"action_mask": np.array([1, 0, 1])}
    page, theirs, _, action = sampled(tmp_path, spaces.Discrete(3), names=names, info=info)
    assert [row[0] for row in page.rows()] == names
    assert [float(row[2]) for row in page.rows()] == near(theirs._dist.probs)
    assert ["played" in row[3] for row in page.rows()] == [i == action for i in range(3)]
    assert ["masked" in row[3] for row in page.rows()] == [False, True, False]
    assert f"{theirs._dist.probs[0, 1]:.1%} of the probability is on masked" in page.text
    assert said(page, "entropy") == near(theirs.entropy())
    assert "<b>down" not in page.html


def test_multi_discrete_with_one_long_mask(tmp_path):
    info = {"action_mask": np.array([1, 1, 1, 1, 0])}
    names = [["off", "on"], ["a", "b", "c"]]
    page, theirs, _, action = sampled(
        tmp_path, spaces.MultiDiscrete([2, 3]), names=names, info=info
    )
    probs = torch.cat([part._dist.probs[0] for part in theirs._cats])
    assert [float(row[2]) for row in page.rows()] == near(probs)
    played = [row[0] for row in page.rows() if "played" in row[3]]
    assert played == [names[0][action[0]], names[1][action[1]]]
    assert [row[0] for row in page.rows() if "masked" in row[3]] == ["c"]
    assert said(page, "entropy")[:1] == near(theirs.entropy())


@pytest.mark.parametrize("normalize", [True, False])
def test_a_box_is_in_the_envs_units(tmp_path, normalize):
    page, theirs, chunk, action = sampled(tmp_path, THRUST, normalize)
    shift, scale = (5, 5) if normalize else (0, 1)
    normal = torch.distributions.Normal(
        shift + scale * theirs._dist.loc, scale * theirs._dist.scale
    )
    assert said(page, "mean") == near(normal.loc)
    assert said(page, "deviation") == near(normal.scale)
    assert np.clip(said(page, "(?:drew|played)"), 0, 10).tolist() == near(np.clip(action, 0, 10))
    outside = normal.cdf(torch.tensor(0)) + 1 - normal.cdf(torch.tensor(10))
    assert re.findall(r"(\d+%) outside", page.text) == [f"{share:.0%}" for share in outside[0]]
    assert said(page, "entropy") == near(theirs.entropy())
    # RLlib's own chunk does not say what the env got.
    d = epviz.show(chunk)
    d.cursor = "agent", 1
    assert said(page := Page(d, "Policy"), "mean") == near(theirs._dist.loc)
    assert "In the model's units" in page.text


def test_nested_with_many_options(tmp_path):
    space = spaces.Dict(move=THRUST, aim=spaces.Tuple([spaces.Discrete(30)]))
    page, theirs, _, action = sampled(tmp_path, space, names={"move": ["x", "y"]})
    aim, move = theirs._flat_child_distributions
    assert page.rows()[0][::3] == [str(action["aim"][0]), "played"]
    page.click("next ›", times=2)
    assert len(page.rows()) == 6
    options = [int(row[0]) for row in page.rows()]
    assert [float(row[2]) for row in page.rows()] == near(aim._dist.probs[0, options])
    assert said(page, "[xy] mean") == near(5 + 5 * move._dist.loc)
    assert said(page, "entropy")[:1] == near(theirs.entropy())


def test_a_squashed_density_is_rllibs():
    theirs = TorchSquashedGaussian.from_logits(torch.tensor([[0.4, -0.3]]))
    bell = Bell(0.4, np.exp(-0.3), 0.0, True, shift=5.0, scale=5.0, low=0.0, high=10.0)
    for x in (-1.0, 0.2, 1.5):
        expected = theirs.logp(torch.tensor([[x]]).tanh()).exp() / 5
        assert [bell.density(x)] == near(expected)


@pytest.mark.parametrize(
    ("outputs", "text"),
    [
        ({}, "left no action_dist_inputs"),
        ({"action_dist_inputs": np.zeros(2), "action_logp": -3.0}, "cannot be read"),
        ({"action_dist_inputs": np.zeros(2)}, "No action_logp confirms"),
    ],
)
def test_it_says_no_more_than_the_outputs_do(outputs, text):
    episode = epviz.SingleAgentEpisode()
    episode.add_env_reset(0)
    episode.add_env_step(1, 1, 0.0, extra_model_outputs=outputs)
    page = Page(d := epviz.show(episode), "Policy")
    assert text in page.text
    assert "no Learner was seen" in page.text
    d.cursor = "agent", 1
    assert "takes no action" in page.text


@pytest.mark.parametrize(("logit", "most"), [(-1e30, "0.693 with this mask"), (0.0, "1.1 ")])
def test_the_most_entropy_is_that_of_the_actions_that_the_policy_can_take(logit, most):
    episode = epviz.SingleAgentEpisode(action_space=spaces.Discrete(3))
    episode.add_env_reset(0, {"action_mask": np.array([1, 0, 1])})
    outputs = {"action_dist_inputs": np.array([0, logit, 0], np.float32)}
    episode.add_env_step(1, 0, 0.0, extra_model_outputs=outputs)
    assert f"of at most {most}" in Page(epviz.show(episode), "Policy").text
