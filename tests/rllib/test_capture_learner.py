"""What a capture sees of the Learner."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import epviz
from epviz.debugger.panels import rewards_panel
from epviz.engine.view import ChunkView
from epviz.rllib import capture
from tests.debugger.support import as_text
from tests.rllib.training import built, ppo, records, train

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


def said(folder, episode=0):
    """The accounting line of an episode, and its Rewards panel."""
    session = epviz.show(epviz.load(folder)[int(episode)])._session
    return session.balance, as_text(rewards_panel.render(session))


@pytest.fixture(scope="module")
def sliced(tmp_path_factory):
    """Two batches of 9 env steps, each divided after the fourth as for two Learners."""
    train(capture(turns(), folder := tmp_path_factory.mktemp("sliced")), steps=9, shards=2)
    return folder


def test_a_transition_that_falls_between_two_learners_is_lost(sliced):
    steps = epviz.table(sliced, "step")
    assert steps["trained"].tolist() == [1, 1, 1, 0, 1, 1, 1, 1, 1] * 2
    assert steps["advantage"].isna().tolist() == (steps["trained"] == 0).tolist()
    assert all(r.same_observation.all() and r.same_action.all() for r, *_ in each_life(sliced))
    balance, panel = said(sliced)
    assert balance == ("9 transitions: 8 trained on, 1 lost with reward +4 of b", False)
    assert "= trained on + hanging + lost a 25 25 0 0 b 20 16 0 4 ✗" in panel
    assert panel.count("✓ trained on") == 5
    assert epviz.table(sliced)["trained"].tolist() == pytest.approx([8 / 9] * 2)
    assert epviz.table(sliced, "agent")["trained"].tolist() == [1, 0.75, 1, 0.75]


def test_tables_have_the_learners_numbers(sliced):
    steps = epviz.table(sliced, "step")
    for rows, life, agent_ts in each_life(sliced):
        own = steps[(steps.episode_id == life.episode.id_) & (steps.agent_id == rows.agent_id)]
        own = own.set_index("env_t").loc[rows.env_t]
        for name in ("value", "advantage", "value_target"):
            assert own[name].tolist() == getattr(rows, name).tolist()
        logits = torch.tensor(np.array([life.outputs["action_dist_inputs"][t] for t in agent_ts]))
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        assert own["entropy"].tolist() == pytest.approx(entropy.tolist(), rel=1e-5)
    for per, keys in ("episode", ["episode_id"]), ("agent", ["episode_id", "agent_id"]):
        rows, groups = epviz.table(sliced, per), [g for _, g in steps.groupby(keys, sort=False)]
        assert rows["entropy"].tolist() == pytest.approx([g.entropy.mean() for g in groups])
        explained = [1 - (g.value_target - g.value).var() / g.value_target.var() for g in groups]
        assert rows["explained_variance"].tolist() == pytest.approx(explained)


def test_a_module_that_is_not_trained_has_rows_that_no_batch_held(tmp_path):
    train(capture(turns().multi_agent(policies_to_train=["a"]), tmp_path), 1, steps=9)
    assert epviz.table(tmp_path, "step")["trained"].tolist() == [1, 0] * 4 + [1]
    assert {rows.agent_id: rows.logp is None for rows, *_ in each_life(tmp_path)}["b"]
    text = "9 transitions: 5 trained on, 4 of a module that was not trained"
    assert said(tmp_path)[0] == (text, True)


def test_steps_that_no_learner_got_are_no_loss(tmp_path):
    runner, learner = built(config := capture(turns(), tmp_path))
    chunks = runner.sample(num_timesteps=4)
    assert "the Learner's batches" in epviz.check(tmp_path).not_seen
    assert "trained on" not in str(said(tmp_path))
    learner.update(episodes=chunks)
    runner.sample(num_timesteps=14)
    evaluation = config.copy(copy_frozen=False)
    evaluation.in_evaluation = True
    type(runner)(config=evaluation).sample(num_episodes=1)
    found = epviz.check(tmp_path)
    assert "lost-transition" not in {finding.code for finding in found}
    assert "the Learner's batches" not in found.not_seen
    assert [limit.partition(",")[0] for limit in found.limits] == [
        "No Learner was seen to get 1 of 3 episodes",
        "No Learner was seen to get some chunks of 1 of 3 episodes",
    ]
    table = epviz.table(tmp_path)
    (at,) = table.index[table["trained"].notna()]
    assert table["trained"][at] == 1
    balance, panel = said(tmp_path, at)
    assert balance == ("9 transitions: 3 trained on, 6 handed on", None)
    assert (panel.count("✓ trained on"), panel.count("✓ handed on")) == (2, 3)
