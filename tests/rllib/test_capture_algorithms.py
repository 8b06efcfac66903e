"""The Learner's rows in whole algorithms, on a cluster that stays on loopback."""

from collections import Counter

import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.algorithms.utils import AggregatorActor
from ray.rllib.core.learner.learner import Learner

import epviz
from epviz.rllib import capture
from epviz.rllib.capturing.learners import listen_to_aggregator
from tests.rllib.test_capture_learner import Turns, each_life, turns
from tests.rllib.training import built, ppo

pytestmark = [pytest.mark.filterwarnings("error:epviz capture"), pytest.mark.usefixtures("cluster")]
BY_AGENT = {"policies": {"a", "b"}, "policy_mapping_fn": lambda agent, *_, **__: agent}


def small(config, env):
    config.environment(env, disable_env_checking=True).debugging(seed=0)
    config.env_runners(num_env_runners=0, rollout_fragment_length=10)
    config.rl_module(model_config={"fcnet_hiddens": [8], "head_fcnet_hiddens": []})
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=60)
    return config.multi_agent(**BY_AGENT) if env is Turns else config


def test_two_remote_learners_each_write_their_share(tmp_path):
    config = turns().learners(num_learners=2).training(train_batch_size_per_learner=32)
    config.env_runners(rollout_fragment_length=64)
    algorithm = capture(config, tmp_path).build_algo()
    try:
        algorithm.train()
    finally:
        algorithm.stop()
    assert len(list(tmp_path.glob("*-learner-00[01]-*"))) == 2
    for rows, life, steps in each_life(tmp_path):
        assert rows.same_observation.all() and rows.same_action.all() and rows.iteration == 1
        sampled = [life.outputs["action_logp"][t] for t in steps]
        assert rows.logp == pytest.approx(sampled, abs=1e-5)
    # The seventh game is divided after its fifth step, while an agent waits.
    assert epviz.table(tmp_path, "step")["trained"].tolist() == [1] * 58 + [0] + [1] * 4


def test_a_restored_algorithm_goes_on_recording_its_learner(tmp_path):
    config = ppo().training(train_batch_size_per_learner=40)
    algorithm = capture(config, folder := tmp_path / "run").build_algo()
    algorithm.train()
    algorithm.save_to_path(tmp_path / "checkpoint")
    algorithm.stop()
    algorithm = Algorithm.from_checkpoint(tmp_path / "checkpoint")
    algorithm.train()
    algorithm.stop()
    rows = Counter(own.iteration for own, _, steps in each_life(folder) for _ in steps)
    assert rows == {1: 40, 2: 40}


REPLAY = {
    "DQN": (DQNConfig, "CartPole-v1", "PrioritizedEpisodeReplayBuffer"),
    "DQN in turns": (DQNConfig, Turns, "MultiAgentPrioritizedEpisodeReplayBuffer"),
    "SAC": (SACConfig, "Pendulum-v1", "EpisodeReplayBuffer"),
}


@pytest.mark.parametrize("name", REPLAY)
def test_replayed_steps_are_counted_as_the_loss_gets_them(name, tmp_path):
    kind, env, buffer = REPLAY[name]
    config, got = small(kind(), env), Counter()

    class Counting(config.learner_class):
        def compute_loss_for_module(self, *, batch, **kwargs):
            got.update(map(tuple, batch["obs"].tolist()))
            return super().compute_loss_for_module(batch=batch, **kwargs)

    config.training(train_batch_size_per_learner=16, num_steps_sampled_before_learning_starts=20)
    config.training(replay_buffer_config={"type": buffer, "capacity": 999, "alpha": 1, "beta": 1})
    algorithm = capture(config.learners(learner_class=Counting), tmp_path).build_algo()
    try:
        algorithm.train()
        assert "sample" not in vars(algorithm.local_replay_buffer)
        counted = Counter()
        for rows, life, steps in each_life(tmp_path):
            for times, step in zip(rows.times, steps, strict=True):
                counted[tuple(life.observations[step].tolist())] += times
    finally:
        algorithm.stop()
    assert counted == got and max(got.values()) > 1
    assert epviz.table(tmp_path, "step")["trained"].sum() == got.total()


@pytest.mark.parametrize("kind", [APPOConfig, IMPALAConfig])
def test_asynchronous_learners_count_each_time_that_they_train(kind, tmp_path):
    config = small(kind(), "CartPole-v1").training(train_batch_size_per_learner=20)
    config.learners(num_learners=0)
    algorithm = capture(config, tmp_path).build_algo()
    learner = algorithm.learner_group._learner
    try:
        while learner._weights_seq_no < 4:
            algorithm.train()
    finally:
        algorithm.stop()
    learner._learner_thread.join(10)
    batches = Counter()
    for rows, *_ in each_life(tmp_path):
        batches[rows.weights_version] += rows.times.sum()
        assert rows.reward is None or (rows.same_observation.all() and rows.same_action.all())
    assert list(map(batches.get, range(4))) == [20] * 4


def test_an_aggregators_batch_is_followed_each_time_that_it_is_trained_on(tmp_path):
    config = small(APPOConfig(), "CartPole-v1")
    runner, learner = built(capture(config.learners(num_aggregator_actors_per_learner=1), tmp_path))
    try:
        actor = AggregatorActor(config, config.get_multi_rl_module_spec(spaces=runner.get_spaces()))
        listen_to_aggregator(config.callbacks_on_environment_created[-1], actor)
        batch = actor.get_batch([ray.put(runner.sample(num_timesteps=20))])
        batch = ray.get(ray.put(batch))
        for _ in range(2):  # As the Learner's own thread does.
            Learner.update(learner, batch=batch, timesteps={"num_env_steps_sampled_lifetime": 0})
    finally:
        learner.shutdown()
    assert "epviz_rows" not in batch["default_policy"]
    assert epviz.table(tmp_path, "step")["trained"].tolist() == [2] * 20
    first = [rows for rows, *_ in each_life(tmp_path) if rows.weights_version == 0]
    assert all(rows.same_observation.all() and rows.reward.all() for rows in first) and first


def test_the_learners_files_rotate_with_the_runners(tmp_path):
    config = turns().training(train_batch_size_per_learner=18, minibatch_size=9, num_epochs=1)
    folder = tmp_path / "run"
    algorithm = capture(config, folder, max_bytes=30_000, when_full="rotate").build_algo()
    try:
        for _ in range(8):
            algorithm.train()
    finally:
        algorithm.stop()
    assert sum(file.stat().st_size for file in folder.rglob("*.epv")) <= 30_000
    assert not list(folder.rglob("00000000.epv"))
    table = epviz.table(folder)
    assert 0 < len(table) < 16 and table["iteration"].max() == 8
    assert set(table["trained"]) == {1} and set(table["length"]) == {9}
