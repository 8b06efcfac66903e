"""RLlib's own learner pieces that read history, run on one of its chunks."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from epviz.engine.errors import AgentID
from epviz.engine.values import map_leaves
from epviz.extras import require

STATE = "state_out"


def agent_episodes(chunk: Any) -> Iterator[tuple[AgentID, Any]]:
    """The agents of one of RLlib's chunks that have something to train on."""
    parts = getattr(chunk, "agent_episodes", {None: chunk})
    return ((agent, part) for agent, part in parts.items() if len(part))


def zeroed_frames(episode: Any, num_frames: int, birth: int) -> int:
    """How many real frames `FrameStackingLearner` makes zeros in one agent's part of a chunk.

    That piece takes only images, and a black one would look like a lost one. So each observation
    is replaced by a picture of one pixel that holds its number. Steps before `birth` never existed.
    """
    piece = require("ray.rllib.connectors.learner.frame_stacking", "rllib").FrameStackingLearner
    numbered = copy.copy(episode)
    numbered.observations = frames = copy.copy(episode.observations)
    frames.data = np.arange(1.0, frames.len_incl_lookback() + 1).reshape(-1, 1, 1, 1)
    frames.finalized, frames.space = True, Box(0, np.inf, (1, 1, 1), np.float64)
    batch = piece(num_frames=num_frames)(rl_module=None, batch={}, episodes=[numbered])
    (items,) = batch["obs"].values()
    stacks = np.concatenate(items).reshape(len(episode), num_frames)
    steps = episode.t_started + np.arange(len(episode))[:, None] + np.arange(1 - num_frames, 1)
    return int(np.sum((stacks == 0) & (steps >= birth)))


def add_states(episode: Any) -> None:
    """Runs `AddStatesFromEpisodesToBatch` on one agent's part of a chunk, to see if it raises."""
    module = require("ray.rllib.connectors.common.add_states_from_episodes_to_batch", "rllib")
    state = episode.get_extra_model_outputs(STATE, 0)
    piece = module.AddStatesFromEpisodesToBatch(as_learner_connector=True)
    piece(rl_module=_Recurrent(state), batch={}, episodes=[episode])


class _Recurrent:
    """As much of a stateful RLModule as that piece asks for."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self.model_config = {"max_seq_len": 20}

    def __getitem__(self, module_id: Any) -> _Recurrent:
        return self

    def is_stateful(self) -> bool:
        return True

    def get_initial_state(self) -> Any:
        return map_leaves(np.zeros_like, self._state)
