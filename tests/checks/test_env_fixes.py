"""Each fix that a finding about the env offers, at work in `record` and in RLlib's env runners."""

from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.utils.error import MultiAgentEnvError

import epviz
from epviz.rllib import capture
from epviz.testing import assert_keeps_protocol

Box, Discrete = gym.spaces.Box, gym.spaces.Discrete


class Pair(MultiAgentEnv):
    """Agents "a" and "b" act together for four steps. The config holds what is to be different.

    Its "steps" replace who observes, who is paid, and the flags, by env step. "see" makes what an
    agent sees of the env step.
    """

    def __init__(self, config):
        super().__init__()
        self.config, self.buffer = config, np.zeros(1, np.float32)
        self.agents = self.possible_agents = ["a", "b", "b2"]
        space = gym.spaces.Dict(
            x=config.get("space", Box(0, 99, (1,))), action_mask=Box(0, 1, (2,))
        )
        self.observation_spaces = dict.fromkeys(self.agents, space)
        self.action_spaces = dict.fromkeys(self.agents, config.get("actions", Discrete(2)))

    def observe(self, agents):
        x = self.config.get("see", lambda env: np.float32([env.t]))(self)
        mask = self.config.get("mask", [1, 1])
        return {agent: {"x": x, "action_mask": np.float32(mask)} for agent in agents}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe("ab"), {}

    def step(self, actions):
        self.t += 1
        step = {"seen": "ab", "terminateds": {"__all__": self.t == 4}, "truncateds": {}}
        step |= self.config.get("always", {}) | self.config.get("steps", {}).get(self.t, {})
        rewards = dict.fromkeys(step.get("paid", step["seen"]), 1.0)
        return self.observe(step["seen"]), rewards, step["terminateds"], step["truncateds"], {}


class Fixed(TorchRLModule):
    """Prefers action 1, or draws far from 0. With "masks" it gives forbidden actions no chance."""

    def _forward(self, batch, **_):
        mask = batch["obs"]["action_mask"]
        logits = torch.tensor([-50.0, 0.0]).repeat(len(mask), 1)
        return {"action_dist_inputs": logits + mask.log() if self.model_config["masks"] else logits}


def policy_for(config):
    def policy(observation):
        if "actions" in config:
            action = np.float32([-50]).clip(0 if config.get("rescales") else None, 1)
            return action, {"action_dist_inputs": np.float32([-50, 0])}
        return int(observation["action_mask"][1]) if config.get("masks") else 1

    return policy


def findings_of(config, envs, folder, refused=False):
    """From `record` if there are no envs, and else from the capture of a runner."""
    if not envs:
        found = epviz.check(epviz.record(Pair(config), policy_for(config), max_steps=24))
    else:
        spec = RLModuleSpec(Fixed, model_config={"masks": config.get("masks")})
        settings = (
            PPOConfig()
            .environment(Pair, env_config=config, normalize_actions=config.get("rescales", False))
            .multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
            .env_runners(num_envs_per_env_runner=envs, episodes_to_numpy=False)
            .rl_module(rl_module_spec=spec)
            .debugging(seed=0)
        )
        runner = MultiAgentEnvRunner(capture(settings, folder))
        with pytest.raises(MultiAgentEnvError) if refused else nullcontext():
            runner.sample(num_timesteps=(24 if "always" in config else 8) * envs)
        runner.stop()
        found = epviz.check(folder)
    return {(finding.code, finding.severity) for finding in found}, " ".join(f.fix for f in found)


def reused(env):
    env.buffer[:] = env.t
    return env.buffer


def ends(*agents):
    return {"terminateds": {"__all__": False, **dict.fromkeys(agents, True)}}


LIMIT = {"terminateds": {"__all__": False}, "truncateds": {"__all__": True}}
DIES = {2: ends("b"), 3: {"seen": "a"}, 4: {"seen": "a"}}
BONUS = {**DIES, 3: {"seen": "a", "paid": "ab"}}
REBORN = {**DIES, 3: {"seen": ["a", "b2"], "paid": "a"}, 4: {"seen": ["a", "b2"]}}
WIDE = {"see": lambda env: np.float64([env.t])}
HALVES = {"see": lambda env: np.float32([env.t / 2]), "space": Box(0, 9, (1,), int)}
STEER = {"actions": Box(0, 1, (1,))}

# The env and policy with the fault, its finding, a phrase of the fix, and the same with the fix.
CASES = {
    "mask": ({"mask": [1, 0]}, "masked-action warning", "-inf", {"mask": [1, 0], "masks": True}),
    "stall, then observations": (
        {"always": {"seen": "", **ends()}},
        "no-progress info",
        "return an observation",
        {"always": ends()},
    ),
    "stall, then an end": (
        {"always": {"seen": "", **ends()}},
        "no-progress info",
        "end the episode",
        {"always": {"seen": ""}, "steps": {4: {"seen": "ab"}}},
    ),
    "respawn": ({"steps": {2: ends("b")}}, "after-done error", "a new id", {"steps": REBORN}),
    "bonus left out": ({"steps": BONUS}, "after-done error", "Leave", {"steps": DIES}),
    "bonus in time": (
        {"steps": BONUS},
        "after-done error",
        "last step that pays",
        {"steps": {3: ends("b"), 4: {"seen": "a"}}},
    ),
    "both flags": (
        {"steps": {4: {"truncateds": {"__all__": True}}}},
        "terminated-and-truncated info",
        "not `terminated`",
        {"steps": {4: LIMIT}},
    ),
    "dtype converted": (WIDE, "out-of-space info", ".astype(np.float32)", {}),
    "dtype declared": (
        WIDE,
        "out-of-space info",
        "space as float64",
        {**WIDE, "space": Box(0, 99, (1,), np.float64)},
    ),
    "bounds": ({"space": Box(0, 2, (1,))}, "out-of-space warning", "widen", {}),
    "actions": (STEER, "out-of-space warning", "normalize_actions", {**STEER, "rescales": True}),
    "buffer": (
        {"see": reused},
        "reused-buffer warning",
        ".copy()",
        {"see": lambda env: reused(env).copy()},
    ),
    "nan": (
        {"see": lambda env: np.float32([np.nan])},
        "non-finite error",
        "nan_to_num",
        {"see": lambda env: np.nan_to_num(np.float32([np.nan]))},
    ),
}


@pytest.mark.parametrize("envs", [0, 1, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_fix_removes_the_finding_and_brings_no_other(name, envs, tmp_path):
    faulty, finding, phrase, fixed = CASES[name]
    raises = "after-done" in finding  # RLlib then hands on none of the steps before.
    found, fixes = findings_of(faulty, envs, tmp_path / "before", raises)
    assert found == {tuple(finding.split()), *[("discarded-steps", "warning")] * (raises and envs)}
    assert phrase in fixes
    assert findings_of(fixed, envs, tmp_path / "after")[0] == set()


@pytest.mark.parametrize("envs", [1, 3])
def test_no_all_key_is_an_error_because_rllib_raises(envs, tmp_path):
    faulty = {"always": {"terminateds": {}}, "steps": {4: {"terminateds": {"a": True, "b": True}}}}
    found, fix = findings_of(faulty, 0, None)
    assert (found, '"__all__" into terminateds' in fix) == ({("protocol", "error")}, True)
    with pytest.raises((KeyError, RuntimeError)):
        findings_of(faulty, envs, tmp_path / "before")
    assert findings_of({}, envs, tmp_path / "after")[0] == set()


@pytest.mark.parametrize("envs", [0, 1, 3])
@pytest.mark.parametrize(
    ("last", "finding"),
    [(LIMIT, ("no-final-observation", "error")), ({}, ("time-map", "info"))],
)
def test_a_final_observation_for_a_waiting_agent(last, finding, envs, tmp_path):
    faulty = {"steps": {4: {"seen": "a", **last}}}
    found, _ = findings_of(faulty, envs, tmp_path / "before", refused=last is LIMIT)
    assert finding in found if envs or last else not found
    assert findings_of({"steps": {4: last}}, envs, tmp_path / "after")[0] == set()


def test_fractions_in_a_box_of_whole_numbers_and_both_fixes():
    found, fixes = findings_of(HALVES, 0, None)
    assert (("out-of-space", "warning") in found, "Round" in fixes) == (True, True)
    assert not findings_of({**HALVES, "see": lambda env: np.array([env.t // 2])}, 0, None)[0]
    assert not findings_of({**HALVES, "space": Box(0, 9, (1,))}, 0, None)[0]


@pytest.mark.parametrize("name", ["mask", "both flags", "dtype converted", "actions"])
def test_what_a_correct_env_can_give_does_not_fail_it(name):
    config = CASES[name][0]
    assert_keeps_protocol(Pair(config), policy_for(config))
    with pytest.raises(AssertionError, match=CASES[name][1].split()[0]):
        assert_keeps_protocol(Pair(config), policy_for(config), severity="info")


def pausing(*observes_at):
    return Pair(
        {"always": {"seen": "", **ends()}, "steps": {t: {"seen": "ab"} for t in observes_at}}
    )


@pytest.mark.parametrize(
    ("observes_at", "steps", "expected"),
    [
        ((), 19, []),
        ((3,), 30, [("info", 3)]),
        ((30,), 90, []),
        ((30,), 91, [("info", 30)]),
        ((), 1000, [("warning", 0)]),
    ],
)
def test_a_pause_counts_only_if_it_is_long_and_unusual(observes_at, steps, expected):
    (episode,) = epviz.record(pausing(*observes_at), max_steps=steps)
    for source in (episode, episode.split([5, 10])):
        assert [(f.severity, f.env_t) for f in epviz.check(source)] == expected
    assert epviz.check(episode[: steps - 1]) == []


def test_only_an_env_that_never_answers_fails_the_assertion():
    assert_keeps_protocol(pausing(1), episodes=1)
    with pytest.raises(AssertionError, match="no-progress"):
        assert_keeps_protocol(pausing(), episodes=1)


def test_a_stalled_env_does_not_hang_the_recording(monkeypatch):
    monkeypatch.setattr("epviz.envs.playthrough.MAX_SILENCE", 50)
    (episode,) = epviz.record(pausing(2))
    assert (len(episode), episode.is_done) == (52, False)
    assert [(f.code, f.severity) for f in epviz.check(episode)] == [("no-progress", "warning")]
    assert len(epviz.record(pausing(2), max_steps=60)[0]) == 60
