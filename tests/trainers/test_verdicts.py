"""What `check` says of a healthy Minari dataset, however it is given."""

import gymnasium as gym
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import epviz


def test_a_minari_dataset_is_not_rllibs(tmp_path):
    env = gym.make("CartPole-v1")
    storage = MinariStorage.new(tmp_path / "data", env.observation_space, env.action_space)
    storage.update_metadata({"dataset_id": "cart-v0", "minari_version": minari.__version__})
    for episode in epviz.record(env, episodes=12, seed=0):
        ends = np.arange(1, len(episode) + 1) == len(episode)
        buffer = EpisodeBuffer(
            observations=np.array(episode.get_observations()),
            actions=np.array(episode.get_actions()),
            rewards=list(episode.get_rewards()),
            terminations=ends.tolist(),
            truncations=[False] * len(episode),
        )
        storage.update_episodes([buffer])
    dataset = minari.MinariDataset(storage)
    for source in (tmp_path / "data", dataset, list(dataset), epviz.load(tmp_path / "data")):
        found = epviz.check(source)
        assert (found, found.limits) == ([], [])
        assert found.not_seen == ["env steps", "model inputs", "train batches"]
