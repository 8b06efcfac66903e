"""What the screens say of Box actions that were rescaled or typed, and of named actions."""

import itertools
import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.sac import SACConfig

import epviz
from epviz.rllib import policy
from tests.debugger.runs import checked, curves, duel, text
from tests.debugger.support import Page
from tests.rllib.checkpoints import Drift, saved, small

THRUST = {"actions": spaces.Box(2, 6, (1,)), "observations": spaces.Box(-1, 1, (2,)), "n": 4}


class Bare(torch.nn.Module):
    """An RLModule, as far as `record` looks. It draws this number from a standard Gaussian."""

    def __init__(self, drawn):
        super().__init__()
        self.view_requirements, self.drawn = {"obs": epviz.ViewRequirement()}, drawn

    def forward_exploration(self, batch):
        drawn = torch.tensor([[self.drawn]])
        logp = torch.distributions.Normal(0.0, 1.0).log_prob(drawn)[0]
        return {"actions": drawn, "action_dist_inputs": torch.zeros(1, 2), "action_logp": logp}


def marks(d):
    return re.findall(r"(?:drew|played|would play) -?[\d.]+", Page(d, "Policy").text)


@pytest.mark.parametrize(("drawn", "mark"), [(0.5, "played 5"), (1.5, "drew 7")])
def test_a_bare_modules_rescaled_actions_are_read(drawn, mark):
    episode = epviz.record(Drift(THRUST), Bare(drawn))[0]
    d = epviz.show(episode)
    assert marks(d) == [mark] and "mean 4, deviation 2" in Page(d, "Policy").text
    assert epviz.table(episode)["entropy"].tolist() == pytest.approx([1.4189], abs=1e-4)


def test_an_action_that_the_user_typed_is_not_called_a_draw():
    d = epviz.debug(Drift(THRUST), Bare(0.5))
    assert marks(d) == ["would play 5"]
    for env_t, typed in enumerate([2.5, 6]):
        d.step({"agent": [typed]})
        d.cursor = "agent", env_t
        assert marks(d) == [f"played {typed}"]


def test_a_clipped_action_is_not_taken_for_a_rescaled_one():
    """A draw of 7 gives the bound either way. The step before it tells which way it was."""

    def clipping(_):
        drawn = np.float32([next(draws)])
        logp = torch.distributions.Normal(0.0, 1.0).log_prob(torch.tensor(drawn[0])).item()
        outputs = {"action_dist_inputs": np.zeros(2), "action_logp": logp, "model_actions": drawn}
        return drawn.clip(2, 6), outputs

    draws = itertools.cycle([3, 7])
    d = epviz.debug(Drift(THRUST), clipping)
    d.step()
    assert marks(d) == ["drew 7"]
    draws = itertools.cycle([3, 7])
    episode = epviz.record(Drift(THRUST), clipping)[0]
    d = epviz.show(episode, policy=clipping)
    d.cursor = "agent", 1
    assert Page(d, "Policy").text.count("mean 0, deviation 1") == 2


def test_taking_over_from_sac_leaves_its_odds_readable(tmp_path):
    saved(small(SACConfig, **THRUST), tmp_path)
    d = epviz.debug(Drift(THRUST), policy(tmp_path), seed=0)
    d.step()
    d.step({"agent": [2.5]})
    d.step({"agent": [6]})
    for env_t, mark in (0, "played"), (1, "played 2.5"), (2, "played 6"):
        d.cursor = "agent", env_t
        assert "squashed by tanh" in Page(d, "Policy").text and marks(d)[0].startswith(mark)
    d.rewind(0)
    d.step({"agent": [2.5]})
    d.cursor = "agent", 0
    assert "no action_logp to confirm" in Page(d, "Policy").text


def test_the_run_screen_names_each_sides_actions():
    names = {"red": ["duck", "<jab>"], "blue": {2: "block"}}
    d = checked([duel(n) for n in range(21)], action_names=names)
    found = sorted(sorted(curves(d, f"{number} actions")) for number in (0, 1))
    assert found == [["&lt;jab&gt;", "duck"], ["block"]] and "<jab>" in text(d)


def test_a_chart_of_several_agents_has_only_the_names_that_they_share():
    def episode():
        made = epviz.MultiAgentEpisode(agent_module_ids={0: "both", 1: "both"})
        made.add_env_reset(observations={0: 0, 1: 0})
        for action in 0, 1:
            made.add_env_step({0: 1, 1: 1}, {0: action, 1: action}, {0: 0.0, 1: 0.0})
        return made

    d = checked([episode() for _ in range(21)], action_names={0: ["wait", "a"], 1: ["wait", "b"]})
    assert list(curves(d, "0 actions")) == ["wait", "1"]


def test_the_run_screen_names_the_parts_of_an_action():
    action = {"gear": np.array([0, 1]), "gas": np.float32([0.5]), "turn": np.float32([1, 2])}
    arrays = {"observations": [0, 1], "rewards": [1], "len_lookback_buffer": 0}
    names = {"gear": [["off", "on"], ["low", "high"]], "gas": ["pedal"], "turn": ["yaw", "roll"]}
    episodes = [epviz.SingleAgentEpisode(actions=[action], **arrays) for _ in range(21)]
    d = checked(episodes, action_names=names)
    assert [list(curves(d, f"{number} actions")) for number in (0, 1)] == [["off"], ["high"]]
    assert "action pedal" in text(d) and "action yaw" in text(d)
