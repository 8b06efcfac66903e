"""Bugs in connectors, callbacks and models. The first line of each docstring is for the table."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2

from benchmarks.zoo.games import Masked

Batch = dict[str, Any]


class ClipRewards(ConnectorV2):
    """A learner piece from an Atari set-up clips rewards to ±1."""

    def __call__(self, *, batch: Batch, episodes: list[Any], **_: Any) -> Batch:
        for episode in self.single_agent_episode_iterator(episodes, False):
            clipped = np.clip(episode.get_rewards(), -1, 1)
            episode.set_rewards(new_data=clipped, at_indices=slice(0, len(episode)))
        return batch


class StandardiseForLearner(ConnectorV2):
    """Observations are standardised in the learner pipeline alone."""

    def __call__(self, *, batch: Batch, episodes: list[Any], **_: Any) -> Batch:
        for episode in self.single_agent_episode_iterator(episodes, False):
            seen = episode.get_observations(slice(0, len(episode)))
            scaled = seen / np.float32([0.1, 0.5, 0.1, 0.8])
            self.add_n_batch_items(batch, "obs", scaled, len(episode), episode)
        return batch


class ScaleForActing(ConnectorV2):
    """An env-to-module piece scales the batch, and leaves the episode as it was."""

    def __call__(self, *, batch: Batch, episodes: list[Any], **_: Any) -> Batch:
        for episode in self.single_agent_episode_iterator(episodes):
            scaled = episode.get_observations(-1) / np.float32([1, 1, 8])
            self.add_batch_item(batch, "obs", scaled, episode)
        return batch


class ClipStoredActions(RLlibCallback):
    """A callback clips the stored Gaussian actions, which keep their log-probabilities."""

    def on_sample_end(self, *, samples: list[Any], **_: Any) -> None:
        for episode in samples:
            clipped = np.clip(episode.get_actions(), -1, 1)
            episode.set_actions(new_data=clipped, at_indices=slice(0, len(episode)))


class WithDropout(Masked):
    """The policy has a dropout layer."""

    def setup(self) -> None:
        super().setup()
        self.body.append(torch.nn.Dropout(0.2))


class MaskedOnlyToAct(Masked):
    """The mask is applied in sampling, and not in `_forward_train`."""

    def _forward_train(self, batch: Batch, **_: Any) -> Batch:
        return {"action_dist_inputs": self.policy(self.features(batch))}


class Unmasked(Masked):
    """The model never reads the action mask."""

    def _forward(self, batch: Batch, **_: Any) -> Batch:
        return {"action_dist_inputs": self.policy(self.features(batch))}


class FlatAdvantages(ConnectorV2):
    def __call__(self, *, rl_module: Any, batch: Batch, **_: Any) -> Batch:
        for module, rows in batch.items():
            with torch.no_grad():
                values = rl_module[module].compute_values(rows)
            advantages, ahead, next_value = torch.zeros_like(values), 0.0, 0.0
            for t in reversed(range(len(values))):
                ahead = rows["rewards"][t] + 0.99 * next_value - values[t] + 0.99 * 0.95 * ahead
                advantages[t], next_value = ahead, values[t]
            rows["value_targets"] = advantages + values
            rows["advantages"] = (advantages - advantages.mean()) / advantages.std()
        return batch


class OwnAdvantages(PPOTorchLearner):
    """A Learner's own GAE runs down the whole batch, and never reads the flags."""

    def build(self) -> None:
        super().build()
        self._learner_connector.append(FlatAdvantages())


class KeepsState(DefaultPPOTorchRLModule):
    """The model keeps its LSTM's state in an attribute, which no reset clears."""

    state = None

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        outputs = super()._forward({**batch, "state_in": self.state or batch["state_in"]}, **kwargs)
        self.state = dict(outputs["state_out"])
        return outputs
