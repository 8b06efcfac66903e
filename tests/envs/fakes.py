"""Small envs whose every answer a test dictates, and readers of recorded episodes."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Scripted:
    """Returns the given reset and step results in order, and keeps the actions that it got."""

    def __init__(self, reset, *steps):
        self.first, self.steps, self.received = reset, steps, []

    def reset(self, *, seed=None, options=None):
        self.received = []
        return self.first

    def step(self, action):
        self.received.append(action)
        result = self.steps[len(self.received) - 1]
        if isinstance(result, BaseException):
            raise result
        return result


class ScriptedGym(Scripted, gymnasium.Env):
    action_space = spaces.Discrete(2)


class ScriptedRllib(Scripted):
    possible_agents = ("a", "b")

    def get_action_space(self, agent_id):
        return spaces.Discrete(2)


class ScriptedParallel(Scripted):
    """Each step's result is followed by what `env.agents` becomes."""

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.first[0])
        return super().reset()

    def step(self, actions):
        *result, self.agents = super().step(actions)
        return tuple(result)


class ScriptedAec(AECEnv):
    """A correct AEC env. A move is (rewards, agents that it terminates, the next live mover).

    The observation is [env step, agent's index].
    """

    possible_agents = ("a", "b", "c")

    def __init__(self, *moves):
        self.moves, self.buffer = moves, np.zeros(2, int)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,), int)

    def observe(self, agent):
        self.buffer[:] = self.t, self.possible_agents.index(agent)
        return self.buffer.copy()

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, list(self.possible_agents), "a"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.start_turn()
        rewards, ending, self.agent_selection = self.moves[self.t]
        self.t += 1
        self._clear_rewards()
        self.rewards.update(rewards)
        self.terminations.update(dict.fromkeys(ending, True))
        self._accumulate_rewards()
        self._deads_step_first()

    def start_turn(self):
        self._cumulative_rewards[self.agent_selection] = 0


def violations(episode):
    return [(v.code, v.agent_id, v.env_t) for v in episode.violations]


def payments(episode):
    """The rewards that are not zero, as {agent: [(env step that paid it, reward)]}."""
    return {
        agent: [
            (int(env_t), track.rewards.item(row))
            for row, env_t in enumerate(track.reward_t)
            if track.rewards.item(row)
        ]
        for agent, track in episode._window.tracks.items()
    }


def actions(episode):
    """Each agent's actions, the one that hangs at the end included."""
    taken = {
        agent: np.asarray(own.get_actions()).tolist()
        for agent, own in episode.agent_episodes.items()
    }
    for agent, hanging in episode.hanging_end.items():
        taken[agent].append(hanging.action)
    return taken
