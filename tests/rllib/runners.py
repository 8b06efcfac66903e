"""RLlib's env runners, built directly with no cluster, on envs that replay a script."""

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner


class ScriptedEnv(MultiAgentEnv):
    """Emits the steps of `config["script"]`, whatever the agents do."""

    def __init__(self, config):
        super().__init__()
        self.script = config["script"]
        steps = self.script["steps"]
        names = [*self.script["reset"], *(a for step in steps for a in step["observations"])]
        self.agents = self.possible_agents = sorted(set(names))
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-99, 99, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(self.script["reset"]), {}

    def step(self, actions):
        step = self.script["steps"][self.t]
        self.t += 1
        flags = ({"__all__": False, **step[name]} for name in ("terminateds", "truncateds"))
        return self.observe(step["observations"]), dict(step["rewards"]), *flags, {}

    def observe(self, values):
        return {agent: np.float32([value]) for agent, value in values.items()}


def scripted_config(script):
    return (
        PPOConfig()
        .environment(ScriptedEnv, env_config={"script": script}, disable_env_checking=True)
        .multi_agent(
            policies={"default_policy"}, policy_mapping_fn=lambda *a, **k: "default_policy"
        )
        .rl_module(model_config={"fcnet_hiddens": [4]})
        .debugging(seed=0)
    )


def scripted_runner(script):
    config = scripted_config(script).multi_agent(policies={"default_policy", "unused"})
    return MultiAgentEnvRunner(config)


def sample(runner, fragment, steps):
    return [c for _ in range(0, steps, fragment) for c in runner.sample(num_timesteps=fragment)]
