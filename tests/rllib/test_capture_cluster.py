"""Capture in a real PPO run with a remote env runner, on a cluster that stays on loopback."""

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe

import epviz
from epviz.io.formats.capture import NOTES
from tests.rllib.test_capture import chunks, true_episodes


def test_a_remote_runner_writes_while_training_and_loses_nothing_when_killed(cluster, tmp_path):
    config = (
        PPOConfig()
        .environment(TicTacToe)
        .multi_agent(policies={"player1", "player2"}, policy_mapping_fn=lambda agent, *_: agent)
        .env_runners(num_env_runners=1, num_envs_per_env_runner=2, rollout_fragment_length=25)
        .training(train_batch_size_per_learner=100, minibatch_size=50, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .debugging(seed=0)
    )
    folder = tmp_path / "run"
    algorithm = epviz.rllib.capture(config, folder, model_inputs=True).build_algo()
    try:
        sampled = algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]
        assert sum(map(len, true_episodes(folder))) == sampled >= 100
        algorithm.save_to_path(tmp_path / "checkpoint")
        sampled = algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]
        for actor in algorithm.env_runner_group._worker_manager.actors().values():
            ray.kill(actor)
        true, handed = true_episodes(folder), chunks(folder)
    finally:
        algorithm.stop()
    assert sum(map(len, true)) == sum(map(len, handed)) == sampled >= 200
    assert {episode.id_ for episode in true} == {chunk.id_ for chunk in handed}
    assert len(handed) > len(true)
    for episode in true:
        assert (episode.violations, episode.custom_data[NOTES]["worker_index"]) == ([], 1)
        for agent, track in episode._window.tracks.items():
            assert (track.module_id, list(track.inputs)) == (agent, list(track.act_t))
