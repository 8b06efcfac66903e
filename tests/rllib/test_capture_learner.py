"""What a capture sees of the Learner."""

import copy
import pickle
import random
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import epviz
from epviz.debugger.panels import rewards_panel
from epviz.engine.view import ChunkView
from epviz.io.formats.epv.packed import PackedFile
from epviz.rllib import capture
from epviz.rllib.capturing import learners, replay_counts
from epviz.sources import episodes_of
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


class Restless(DefaultPPOTorchRLModule):
    """Each forward pass draws from several generators, and moves several running figures."""

    def setup(self):
        super().setup()
        self.noise = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.3))
        self.own_random, self.drift, self.calls = np.random.default_rng(0), torch.zeros(4), 0

    def _forward_train(self, batch, **kwargs):
        self.calls += 1
        self.drift += self.own_random.random()
        self.drift += np.random.random() + random.random()  # noqa: NPY002
        obs = self.noise(batch["obs"]) + (self.drift + self.calls) / 10
        return super()._forward_train({**batch, "obs": obs}, **kwargs)


def weights(learner):
    return {name: t.tolist() for name, t in learner.module["default_policy"].state_dict().items()}


@pytest.mark.parametrize("name", ["recurrent", "restless"])
def test_the_weights_are_the_same_without_it(name, tmp_path):
    def config():
        spec = RLModuleSpec(Restless, model_config={"fcnet_hiddens": [8]})
        return ppo(**LSTM) if name == "recurrent" else ppo().rl_module(rl_module_spec=spec)

    assert weights(train(capture(config(), tmp_path))) == weights(train(config()))
    assert {rows.is_noisy for rows, *_ in each_life(tmp_path)} == {name == "restless"}


class Meddling(ConnectorV2):
    """It doubles the rewards, and shifts the observations, on the Learner's side only."""

    def __call__(self, *, batch, episodes, **kwargs):
        for own in self.single_agent_episode_iterator(episodes, False):
            seen = own.get_observations(slice(0, len(own)))
            self.add_n_batch_items(batch, "obs", seen + (seen == 2), len(own), own)
            self.add_n_batch_items(batch, "rewards", own.get_rewards() * 2, len(own), own)
        return batch


class Reversing(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        for own in batch.values():
            own.update({name: column.flip(0) for name, column in own.items()})
            own["advantages"] = own["rewards"] * 3
        return batch


class OwnLearner(PPOTorchLearner):
    def build(self):
        super().build()
        self._learner_connector.append(Reversing())


def test_it_keeps_the_users_learner_and_pieces_and_sees_what_they_do(tmp_path):
    def config():
        return turns().learners(learner_class=OwnLearner, learner_connector=lambda *_: Meddling())

    learner, plain = train(capture(config(), tmp_path), 1, 9), train(config(), 1, 9)
    assert type(learner) is OwnLearner
    pieces = [list(map(type, own._learner_connector.connectors)) for own in (learner, plain)]
    assert pieces[0] == pieces[1]
    (record,) = records(tmp_path)
    for rows in record.trained:
        assert rows.reward.tolist() == (2 * rows.env_t + 2).tolist()
        assert rows.advantage.tolist() == (3 * rows.reward).tolist()
        assert rows.same_observation.tolist() == (rows.env_t != 2).tolist()
        assert rows.same_action.all()
    assert len(record.trained) == 2 and epviz.check(tmp_path).limits == []


class Shifting(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for own in self.single_agent_episode_iterator(episodes):
            self.add_batch_item(batch, "obs", own.get_observations(-1) + 1, own)
        return batch


@pytest.mark.parametrize(
    ("piece", "model_inputs", "expected"),
    [
        (MeanStdFilter, False, {True}),
        (MeanStdFilter, True, {True}),
        (Shifting, False, {None}),
        (Shifting, True, {False}),
    ],
)
def test_observations_are_compared_only_where_the_models_are_known(
    piece, model_inputs, expected, tmp_path
):
    config = ppo().env_runners(env_to_module_connector=lambda *_: piece())
    train(capture(config, tmp_path, model_inputs=model_inputs))
    compared = [rows.same_observation for rows, *_ in each_life(tmp_path)]
    assert {same for own in compared for same in ([None] if own is None else own)} == expected


def test_the_rows_go_wherever_their_episode_does(sliced, tmp_path):
    def rows(source):
        return [[r.env_t.tolist() for r in record.trained] for record in records(source)]

    whole, loaded = rows(sliced), epviz.load(sliced)
    assert whole == [[[0, 2], [1], [4, 6, 8], [5, 7]]] * 2
    assert rows(sliced) == rows(loaded) == rows(list(loaded)) == whole
    assert rows(pickle.loads(pickle.dumps(loaded))) == whole
    assert rows(loaded[1:]) == rows(loaded[0][2:5]) == rows(episodes_of(sliced)[1]) == whole[:1]
    assert len(epviz.load(sliced, rllib_chunks=True)) == 2
    (runner,), (learner,) = sliced.glob("*-runner-*"), sliced.glob("*-learner-*")
    assert rows([runner, learner, shutil.copytree(learner, tmp_path / "copy")]) == whole
    assert rows([[learner], epviz.load(runner)[:0]]) == rows(learner) == []
    assert len(epviz.load(learner)) == len(epviz.load(learner, rllib_chunks=True)) == 0


def test_a_cached_check_learns_of_rows_that_come_later(sliced, tmp_path):
    for role, trained in ("runner", [-1, -1]), ("learner", [8 / 9] * 2):
        shutil.copytree(next(sliced.glob(f"*-{role}-*")), tmp_path / role)
        for _ in range(2):
            assert epviz.table(tmp_path)["trained"].fillna(-1).tolist() == trained


def test_the_learner_leaves_out_what_every_does(tmp_path):
    train(capture(turns(), tmp_path, every=3), 2, steps=31)
    files = map(PackedFile.at, tmp_path.glob("*-learner-*/*.epv"))
    stored = {about["id"] for file in files for about in file.records}
    assert stored == {episode.id_ for episode in epviz.load(tmp_path)} and len(stored) == 3
    assert all(r.same_observation.all() and r.same_action.all() for r, *_ in each_life(tmp_path))


def test_the_learners_files_count_towards_max_bytes(tmp_path):
    runner, learner = built(capture(turns(), tmp_path, max_bytes=30_000))
    chunks = runner.sample(num_timesteps=9)
    with pytest.warns(RuntimeWarning, match="has stopped"):
        for _ in range(20):
            learner.update(episodes=copy.deepcopy(chunks))
    assert 25_000 < sum(file.stat().st_size for file in tmp_path.rglob("*.epv")) <= 30_000
    (stop,) = epviz.check(tmp_path)
    assert "Nothing that it trained on later was seen" in stop.message


def test_learner_false_and_older_checkpoints_leave_the_learner_alone(tmp_path):
    older = capture(ppo(), tmp_path)
    del vars(older.callbacks_on_environment_created[-1])["learner"]
    for config in capture(ppo(), tmp_path, learner=False), pickle.loads(pickle.dumps(older)):
        assert not hasattr(train(config, 1), "_epviz_recorder")
    assert not list(tmp_path.glob("*-learner-*"))
    assert "the Learner's batches" in epviz.check(tmp_path).not_seen


class Copying(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        episodes[:] = copy.deepcopy(episodes)
        return batch


@pytest.mark.parametrize("fault", ["piece", "disk", "forward"])
def test_a_failure_warns_and_training_goes_on(fault, tmp_path, monkeypatch):
    def config():
        return ppo().learners(learner_connector=lambda *_: [Copying()] * (fault == "piece"))

    (tmp_path / "file").touch()
    if fault == "forward":
        monkeypatch.setattr(learners, "log_probabilities", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="Training goes on"):
        learner = train(capture(config(), tmp_path / ("file/run" if fault == "disk" else "run")))
    assert weights(learner) == weights(train(config()))
    if fault != "disk":
        trained = epviz.table(tmp_path / "run", "step")["trained"].fillna(-1)
        assert set(trained) == {-1 if fault == "piece" else 1}


def test_more_replay_of_the_same_steps_writes_no_more_counts():
    counts, written = replay_counts.Counts(), 0
    steps = [(f"episode {n // 50}", None, "module", n % 50) for n in range(20_000)]
    counts.sampled, total = len(steps), 0
    for update in range(41):
        counts.add(steps, {"module"})
        if counts.may_be_written or update == 40:
            rows = np.concatenate([own.rows for _, agents in counts.take() for own in agents])
            written, total = written + len(rows), total + rows["times"].sum()
    assert total == 41 * len(steps)
    assert written <= replay_counts.BURST + replay_counts.WRITES_PER_STEP * len(steps)
