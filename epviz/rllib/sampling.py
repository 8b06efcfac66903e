"""RLlib's own classes, run on a recording in the order of its env runners' and Learners' calls."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from epviz.engine import MultiAgentEpisode
from epviz.engine.errors import AgentID
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.transitions import ALL
from epviz.engine.values import map_leaves
from epviz.engine.view import ChunkView
from epviz.extras import require
from epviz.rllib.env_steps import EnvStep, Recording


class MultiAgentSampler:
    """Stands where `MultiAgentEnvRunner` would, with a recording in place of env and model.

    Attributes:
        env_t: The env step that it has reached.
        doing: What RLlib was last asked to do, to be named if it raises.
    """

    clocks = ("env_t_started", "env_t")

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.env_t, self.doing = recording.origin, "adding the reset"
        self._import()
        pieces = require("ray.rllib.connectors.env_to_module", "rllib")
        self._add_observations = pieces.AddObservationsFromEpisodesToBatch()

    def chunks(self, fragment_length: int, lookback: int) -> Iterator[Any]:
        """RLlib's chunks. What the recording has as lookback comes first, as a chunk of its own."""
        recording = self.recording
        origin, start, stop = recording.origin, recording.start, recording.stop
        episode = self._reset(recording.truth[0], recording.step(origin))
        if origin == start:
            self._set_clock(episode)
        for self.env_t in range(origin + 1, stop + 1):
            self.doing = "adding the env step"
            self._step(episode, recording.step(self.env_t))
            if episode.is_done:
                self._prune(episode)
            self.doing = "reading the observations for the model"
            self._add_observations(rl_module=None, batch={}, episodes=[episode])
            if episode.is_done:
                yield self._hand_on(episode)
                return
            taken = self.env_t - start
            if taken >= 0 and (taken % fragment_length == 0 or self.env_t == stop):
                self.doing = "cutting the episode"
                successor = episode.cut(len_lookback_buffer=lookback)
                episode.validate()
                if not taken:
                    self._set_clock(episode, successor)
                yield self._hand_on(episode)
                episode = successor

    def _set_clock(self, *episodes: Any) -> None:
        """RLlib resets only at step 0, so a recording that starts midway is moved afterwards."""
        for episode in episodes:
            for clock in self.clocks:
                setattr(episode, clock, getattr(episode, clock) + self.recording.origin)

    def _import(self) -> None:
        self._kind = require("ray.rllib.env.multi_agent_episode", "rllib").MultiAgentEpisode
        self._runner = require("ray.rllib.env.multi_agent_env_runner", "rllib").MultiAgentEnvRunner

    def _reset(self, like: MultiAgentEpisode, step: EnvStep) -> Any:
        agents = [a for chunk in self.recording.truth for a in ChunkView(chunk).agents.values()]
        modules = {agent.id: agent.module_id for agent in agents}
        episode = self._kind(
            like.id_,
            observation_space={agent.id: agent.observation_space for agent in agents},
            action_space={agent.id: agent.action_space for agent in agents},
            agent_to_module_mapping_fn=lambda agent, _: modules.get(agent, DEFAULT_MODULE_ID),
        )
        episode.add_env_reset(observations=step.observations, infos=step.infos)
        return episode

    def _step(self, episode: Any, step: EnvStep) -> None:
        episode.add_env_step(**vars(step))

    def _hand_on(self, episode: Any) -> Any:
        self.doing = "stacking the chunk into arrays"
        self._prune(episode)
        return episode.to_numpy()

    def _prune(self, episode: Any) -> None:
        self._runner._prune_zero_len_sa_episodes(episode)


class SingleAgentSampler(MultiAgentSampler):
    """The same for `SingleAgentEnvRunner`."""

    clocks = ("t_started", "t")

    def _import(self) -> None:
        self._kind = require("ray.rllib.env.single_agent_episode", "rllib").SingleAgentEpisode

    def _reset(self, like: MultiAgentEpisode, step: EnvStep) -> Any:
        ((self._agent, agent),) = ChunkView(like).agents.items()
        episode = self._kind(
            like.id_, observation_space=agent.observation_space, action_space=agent.action_space
        )
        episode.add_env_reset(step.observations[self._agent], step.infos.get(self._agent))
        return episode

    def _step(self, episode: Any, step: EnvStep) -> None:
        agent = self._agent
        episode.add_env_step(
            observation=step.observations.get(agent),
            action=step.actions.get(agent),
            reward=step.rewards.get(agent),
            infos=step.infos.get(agent),
            terminated=step.terminateds[ALL],
            truncated=step.truncateds[ALL],
            extra_model_outputs=step.extra_model_outputs.get(agent),
        )

    def _prune(self, episode: Any) -> None:
        """There are no agents to leave out."""


def shards(chunks: list[Any], num_learners: int, lookback: int) -> list[Any]:
    """The pieces into which a `LearnerGroup` slices a batch of these chunks, in no order."""
    sharder = require("ray.rllib.utils.minibatch_utils", "rllib").ShardEpisodesIterator
    shares = sharder(chunks, num_shards=num_learners, len_lookback_buffer=lookback)
    return [piece for share in shares for piece in share]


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
    state = episode.get_extra_model_outputs("state_out", 0)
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
