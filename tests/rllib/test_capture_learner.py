"""What a capture sees of the Learner."""

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import epviz
from epviz.engine.view import ChunkView
from epviz.rllib import capture
from tests.rllib.training import ppo, records, train

pytestmark = pytest.mark.filterwarnings("error:epviz capture")


class Turns(MultiAgentEnv):
    """Two agents take turns for 9 steps. Each sees the env step, and earns it plus 1 for acting."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys("ab", gym.spaces.Box(0, 99, (1,)))
        self.action_spaces = dict.fromkeys("ab", gym.spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": np.float32([0])}, {}

    def step(self, actions):
        self.t += 1
        over = self.t == 9
        seen = {agent: np.float32([self.t]) for agent in ("ab" if over else "ab"[self.t % 2])}
        return (
            seen,
            dict.fromkeys(actions, float(self.t)),
            {"__all__": over},
            {"__all__": False},
            {},
        )


def turns(**model):
    mapping = {"policies": {"a", "b"}, "policy_mapping_fn": lambda agent, *_, **__: agent}
    return ppo(Turns, **model).multi_agent(**mapping)


LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}
CONFIGS = {
    "single": ppo,
    "continuous": lambda: ppo("Pendulum-v1"),
    "several envs": lambda: ppo().env_runners(num_envs_per_env_runner=3),
    "recurrent": lambda: ppo(**LSTM),
    "turns": turns,
    "turns in several envs": lambda: turns().env_runners(num_envs_per_env_runner=2),
    "recurrent turns": lambda: turns(**LSTM),
}


def each_life(folder):
    for record in records(folder):
        for rows in record.trained:
            life = ChunkView(record.truth[0]).agents[rows.agent_id]
            yield rows, life, [life.step_at(env_t) for env_t in rows.env_t]


def gae(rows):
    found, later, following = [], 0.0, rows.next_value
    for reward, value, ended in np.c_[rows.reward, rows.value, rows.terminated][::-1]:
        error = reward + rows.gamma * following * (not ended) - value
        later, following = error + rows.gamma * rows.lambda_ * later, value
        found.append(later)
    return found[::-1]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_row_is_the_step_that_was_sampled(name, tmp_path):
    # RLlib cannot train a recurrent module on a chunk that was cut while its agent waited.
    steps = 45 if name == "recurrent turns" else 42
    train(capture(CONFIGS[name]().training(gamma=0.9, lambda_=0.8), tmp_path), steps=steps)
    count = 0
    for rows, life, steps in each_life(tmp_path):
        count += len(steps)
        sampled = [life.outputs_at(t) for t in steps]
        assert rows.times.tolist() == [1] * len(steps)
        assert rows.same_observation.all() and rows.same_action.all() and rows.loss_mask.all()
        assert rows.reward == pytest.approx([life.reward(t) for t in steps], rel=1e-6)
        ended = [bool(life.end and life.end.terminated and t == life.steps[-1]) for t in steps]
        assert rows.terminated.tolist() == ended
        assert rows.value_target == pytest.approx(rows.value + rows.advantage, abs=1e-4)
        assert (rows.gamma, rows.lambda_, rows.is_noisy) == (0.9, 0.8, False)
        assert rows.advantage == pytest.approx(gae(rows), abs=1e-3)
        fresh = np.array([own["weights_seq_no"] == rows.weights_version for own in sampled])
        logp = np.array([own["action_logp"] for own in sampled])
        assert fresh[1:].all()
        if "recurrent" not in name or rows.weights_version == 0:
            assert rows.logp[fresh] == pytest.approx(logp[fresh], abs=1e-5)
    chunks = epviz.load(tmp_path, rllib_chunks=True)
    assert count == sum(chunk.agent_steps() for chunk in chunks) > 70
