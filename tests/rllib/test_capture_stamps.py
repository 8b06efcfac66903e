"""Each episode's trial, iteration, weights version and time, in real runs on loopback."""

import time

import pytest
import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig

import epviz
from epviz.io.formats.capture import settings_of
from epviz.io.formats.capture.folders import rotating_run
from epviz.rllib.capturing.positions import trial_in
from tests.rllib.test_capture import runner_of, walk_config

pytestmark = pytest.mark.filterwarnings("error:epviz capture")


def small(config, runners=0):
    return (
        config.environment("CartPole-v1")
        .env_runners(num_env_runners=runners, rollout_fragment_length=60)
        .training(train_batch_size_per_learner=60, minibatch_size=60, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [4]})
        .reporting(min_time_s_per_iteration=0)
        .debugging(seed=0)
    )


def stamps(folder, known):
    """(evaluation, iteration, weights version) of the episodes that are new since the last call."""
    new = [episode for episode in epviz.load(folder) if episode.id_ not in known]
    known.update(episode.id_ for episode in new)
    return {(s.evaluation, s.iteration, s.weights_version) for s in map(settings_of, new)}


def test_a_runner_without_an_algorithm_knows_no_trial_and_no_iteration(tmp_path):
    config = walk_config(size=3, token="secret").training(gamma=0.5, vf_clip_param=float("inf"))
    began = time.time()
    runner_of(epviz.rllib.capture(config, tmp_path)).sample(num_timesteps=5)
    for chunk in (*epviz.load(tmp_path), *epviz.load(tmp_path, rllib_chunks=True)):
        found = settings_of(chunk)
        assert (found.trial, found.iteration, found.weights_version) == (None, None, 0)
        assert began - 0.001 <= found.time <= time.time()
        expected = {"algorithm": "PPO", "gamma": 0.5, "lambda_": 1.0, "env_config/size": 3}
        assert expected.items() <= found.config.items()
        assert float(found.config["vf_clip_param"]) == float("inf")
        assert "secret" not in found.config.values()


def test_iterations_follow_training_evaluation_and_a_restore(cluster, tmp_path):
    folder, known = tmp_path / "run", set()
    config = small(PPOConfig()).evaluation(evaluation_interval=1, evaluation_duration=1)
    algorithm = epviz.rllib.capture(config, folder).build_algo()
    for number in (1, 2):
        assert algorithm.train()["training_iteration"] == number
        assert stamps(folder, known) == {(False, number, number - 1), (True, number, number)}
    algorithm.save_to_path(tmp_path / "checkpoint")
    algorithm.stop()
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    restored.evaluate()
    assert stamps(folder, known) == {(True, 2, 2)}
    assert restored.train()["training_iteration"] == 3
    assert stamps(folder, known) == {(False, 3, 2), (True, 3, 3)}
    restored.stop()


def test_the_remote_runners_of_an_asynchronous_algorithm(cluster, tmp_path):
    config = small(APPOConfig(), 1).learners(num_learners=0).reporting(min_time_s_per_iteration=0.3)
    config.evaluation(evaluation_interval=2, evaluation_num_env_runners=1, evaluation_duration=1)
    algorithm = epviz.rllib.capture(config, tmp_path, when_full="rotate").build_algo()
    began = {}

    def has_a_later_episode():
        found = map(settings_of, epviz.load(tmp_path))
        return any(s.iteration > 1 for s in found if not s.evaluation)

    try:
        while len(began) < 3 or not has_a_later_episode():
            assert len(began) < 200
            now = time.time()
            began[algorithm.train()["training_iteration"]] = now
        (actor,) = algorithm.env_runner_group._worker_manager.actors().values()
        ray.get(actor.ping.remote())
    finally:
        algorithm.stop()
    episodes = list(epviz.load(tmp_path))
    for episode in episodes:
        version = episode.get_extra_model_outputs("weights_seq_no", 0)
        assert settings_of(episode).weights_version == version
    evaluated = {s.iteration for s in map(settings_of, episodes) if s.evaluation}
    assert evaluated == {number for number in began if number % 2 == 0}
    assert len({rotating_run(folder.name) for folder in tmp_path.iterdir()} - {None}) == 1
    found = [s for s in map(settings_of, episodes) if not s.evaluation]
    iterations = [s.iteration for s in found]
    assert iterations == sorted(iterations) and iterations[0] == 1 < iterations[-1]
    assert all(s.time >= began[s.iteration] - 0.001 for s in found)
    assert {s.config["algorithm"] for s in found} == {"APPO"}


def test_two_trials_in_one_folder_stay_apart(cluster, tmp_path):
    config = small(PPOConfig()).training(lr=tune.grid_search([0.001, 0.002]))
    epviz.rllib.capture(config, tmp_path / "run", when_full="rotate")
    run = tune.RunConfig(
        storage_path=str(tmp_path / "tune"),
        stop={"training_iteration": 2},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        verbose=0,
    )
    results = tune.Tuner(PPO, param_space=config, run_config=run).fit()
    found = map(settings_of, epviz.load(tmp_path / "run"))
    assert {(s.trial, s.config["lr"], s.iteration) for s in found} == {
        (result.metrics["trial_id"], result.config["lr"], iteration)
        for result in results
        for iteration in (1, 2)
    }
    assert len(results) == 2
    assert len({rotating_run(folder.name) for folder in (tmp_path / "run").iterdir()}) == 2


def test_an_algorithm_that_a_tuned_function_builds(cluster, tmp_path):
    config = epviz.rllib.capture(small(PPOConfig()), tmp_path / "run")

    def train(_):
        tune.report({"iteration": config.build_algo().train()["training_iteration"]})

    run = tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0)
    (result,) = tune.Tuner(train, run_config=run).fit()
    found = map(settings_of, epviz.load(tmp_path / "run"))
    assert {(s.trial, s.iteration) for s in found} == {(result.metrics["trial_id"], 1)}


@pytest.mark.parametrize(
    ("folder", "trial"),
    [
        ("PPO_run_20240101_53211_00012_12_lr=0.0010_2026-03-01_14-25-00", "53211_00012"),
        ("PPO_MyEnv_9f2c41d7_3_tag=a_12345678_1_b_2026-03-01_14-25-00", "9f2c41d7"),
        ("mine_20240101_0_2026-03-01_14-25-00", None),
    ],
)
def test_a_trial_is_named_by_its_id_or_else_by_its_folder(folder, trial):
    assert trial_in(folder, "PPO") == (trial or folder)
