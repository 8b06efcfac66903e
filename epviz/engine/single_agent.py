"""`SingleAgentEpisode`: one track in a window."""

from __future__ import annotations

import builtins
import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from epviz.engine import construction, lookups, states
from epviz.engine.buffer import InfiniteLookbackBuffer
from epviz.engine.episode import Episode, return_text
from epviz.engine.errors import AgentID, EpisodeError, Violation
from epviz.engine.film import Film
from epviz.engine.leaves import move
from epviz.engine.lookups import Indices
from epviz.engine.rllib_layout import exporter, importer
from epviz.engine.track import End, Track
from epviz.engine.track_buffers import EXTRAS, ExtraBuffers, TrackBuffer, agent_rows, field_of
from epviz.engine.transitions import ALL, add_reset, add_step
from epviz.engine.window import Window


def _track_attribute(name: str, doc: str) -> Any:
    return property(
        lambda self: getattr(self._track, name),
        lambda self, value: setattr(self._track, name, value),
        doc=doc,
    )


class SingleAgentEpisode(Episode):
    """A chunk of one agent's episode, with RLlib's API. Indices count the agent's own steps.

    The constructor takes lists, batches of arrays or lookback buffers. With the default
    `len_lookback_buffer="auto"` all of that data is lookback; pass 0 to make it the chunk's steps.

    An entry of `MultiAgentEpisode.agent_episodes` is a live view: its setters write through, it
    cannot be stepped, and its slices and copies stand alone.

    >>> episode = SingleAgentEpisode()
    >>> episode.add_env_reset(observation=10)
    >>> episode.add_env_step(observation=11, action=0, reward=0.5)
    >>> episode.get_observations(), episode.get_return()
    ([10, 11], 0.5)
    """

    id_ = _track_attribute("id_", "The id that all chunks of this episode share.")
    module_id = _track_attribute("module_id", "The module that the agent is mapped to, or None.")
    observation_space = _track_attribute("observation_space", "Shapes fills and one-hot vectors.")
    action_space = _track_attribute("action_space", "Shapes fills and one-hot vectors.")

    _ATTRIBUTES = Episode._ATTRIBUTES | {"agent_id", "multi_agent_episode_id", "_key", "_is_view"}
    _key: AgentID = None  # The track's key in the window.
    _is_view = False

    def __init__(
        self,
        id_: str | None = None,
        *,
        observations: Any = None,
        observation_space: Any = None,
        infos: Any = None,
        actions: Any = None,
        action_space: Any = None,
        rewards: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        extra_model_outputs: Mapping[str, Any] | None = None,
        t_started: int | None = None,
        len_lookback_buffer: int | str = "auto",
        agent_id: AgentID = None,
        module_id: Any = None,
        multi_agent_episode_id: Any = None,
    ) -> None:
        self.agent_id = agent_id
        self.multi_agent_episode_id = multi_agent_episode_id
        self._window = construction.single_agent_window(
            Track(id_, module_id, observation_space, action_space),
            observations=observations,
            infos=infos,
            actions=actions,
            rewards=rewards,
            extras=extra_model_outputs or {},
            terminated=bool(terminated),
            truncated=bool(truncated),
            t_started=t_started or 0,
            lookback=len_lookback_buffer,
        )

    @classmethod
    def _over(cls, window: Window, agent_id: AgentID, parent_id: Any, view: bool = False) -> Self:
        episode = cls.__new__(cls)
        episode._window, episode.agent_id = window, agent_id
        episode.multi_agent_episode_id = parent_id
        if view:
            episode._key, episode._is_view = agent_id, True
        return episode

    def _like(self, window: Window) -> Self:
        if None not in window.tracks:
            window.tracks[None] = self._track.blank()
        return self._over(window, self.agent_id, self.multi_agent_episode_id)

    def _introduce(self, agent: AgentID, track: Track) -> None:
        """The only track gets its ids and spaces from the constructor."""

    @property
    def _track(self) -> Track:
        return self._window.tracks[self._key]

    def _readable(self) -> Window:
        """For a view: the agent's complete transitions, on the agent's own clock."""
        if not self._is_view:
            return self._window
        source, seen = self._track, len(self._track.obs_t)
        track = source.cropped(range(source.back, seen), seen - 1, range(0))
        track.rewards = source.transition_rewards(source.back, seen - 1)
        track.inputs = {source.t0 + source.row_at(t): got for t, got in track.inputs.items()}
        window = construction.own_clock_window(
            track, source.row0 - source.back, self.t_started, self.is_terminated, self.is_truncated
        )
        window.packed, window.device = self._window.packed, self._window.device
        window.provenance = self._window.provenance
        if film := self._window.film:
            steps = enumerate(source.obs_t[source.back :], source.t0 + source.back)
            window.film = Film((t, frame) for t, env_t in steps if (frame := film.at(env_t)))
        return window

    def _writable(self, operation: str) -> Window:
        if self._is_view and operation != "convert":
            raise EpisodeError(
                f"Cannot {operation} agent {self.agent_id!r} at env step {self._window.stop}: "
                "this is a view of a multi-agent episode. Do it there, or on `copy.copy(view)`, or "
                "give RLlib's connectors a copy from `epviz.to_rllib`."
            )
        return self._window

    # What the episode holds

    @property
    def observations(self) -> InfiniteLookbackBuffer:
        """A live view, indexed by agent step. Its entries can be set, but not added or removed."""
        return TrackBuffer(self._window, self._key, "observations")

    @property
    def infos(self) -> InfiniteLookbackBuffer:
        """A live view, with an entry for each observation."""
        return TrackBuffer(self._window, self._key, "infos")

    @property
    def actions(self) -> InfiniteLookbackBuffer:
        """A live view, with an entry for each complete transition."""
        return TrackBuffer(self._window, self._key, "actions")

    @property
    def rewards(self) -> InfiniteLookbackBuffer:
        """A live view, with the summed reward of each complete transition."""
        return TrackBuffer(self._window, self._key, "rewards")

    @property
    def extra_model_outputs(self) -> ExtraBuffers:
        """A live view of each extra output, by name."""
        return ExtraBuffers(self._window, self._key)

    @property
    def custom_data(self) -> dict[Any, Any]:
        return self._track.custom_data

    @property
    def violations(self) -> list[Violation]:
        return [v for v in self._window.violations if not self._is_view or v.agent_id == self._key]

    @property
    def t_started(self) -> int:
        """The agent step of observation 0."""
        return self._track.t0 + self._track.row0

    @property
    def t(self) -> int:
        """The agent step of the last observation."""
        return self.t_started + len(self)

    @property
    def is_reset(self) -> bool:
        """Whether it has an observation."""
        return bool(self._track.obs_t)

    @property
    def is_terminated(self) -> bool:
        """Whether the agent reached a terminal state within this chunk."""
        return (end := self._track.end) is not None and end.terminated

    @is_terminated.setter
    def is_terminated(self, value: bool) -> None:
        self._set_end(bool(value), self.is_truncated)

    @property
    def is_truncated(self) -> bool:
        """Whether the agent was stopped at a limit within this chunk."""
        return (end := self._track.end) is not None and end.truncated

    @is_truncated.setter
    def is_truncated(self, value: bool) -> None:
        self._set_end(self.is_terminated, bool(value))

    @property
    def is_done(self) -> bool:
        """Whether it is terminated or truncated."""
        return self.is_terminated or self.is_truncated

    def _set_end(self, terminated: bool, truncated: bool) -> None:
        end = self._track.end or End(self._window.stop, False, False)
        end = end._replace(terminated=terminated, truncated=truncated)
        self._track.end, self._window.counted = end if terminated or truncated else None, None
        if not self._is_view:
            self._window.terminated, self._window.truncated = terminated, truncated

    def __len__(self) -> int:
        return self._track.steps

    def agent_steps(self) -> int:
        """The number of complete transitions, without the lookback."""
        return len(self)

    def get_return(self) -> float:
        """The sum of the rewards of this chunk's steps, without the lookback."""
        track = self._track
        return track.return_of(track.own_events())

    # Recording

    def add_env_reset(self, observation: Any, infos: Any = None) -> None:
        """Records the first observation and its info, as copies."""
        add_reset(self._writable("reset"), {None: observation}, {None: infos}, self._introduce)
        self._start_time = time.perf_counter()

    def add_env_step(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        infos: Any = None,
        *,
        terminated: bool = False,
        truncated: bool = False,
        extra_model_outputs: Mapping[str, Any] | None = None,
    ) -> None:
        """Records a step, as copies. A bad one raises EpisodeError and changes nothing."""
        add_step(
            self._writable("step"),
            {None: observation},
            {None: action},
            {None: reward},
            {None: infos},
            {ALL: terminated},
            {ALL: truncated},
            {None: extra_model_outputs},
            self._introduce,
            strict=True,
        )
        self._clock_step()

    # Getters and setters

    def get_observations(
        self,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
    ) -> Any:
        """One observation for an int, and a list of them (a batch, once stacked) otherwise.

        Arrays are read-only and may be views. Tensors are copies.

        Args:
            indices: Agent steps from the chunk's start: an int, a list or a slice; None for all.
            neg_index_as_lookback: Negative indices count back from 0, not from the end.
            fill: Stands in for indices beyond the data.
            one_hot_discrete: Gives Discrete and MultiDiscrete leaves as one-hot vectors.
        """
        return self._get("observations", indices, neg_index_as_lookback, fill, one_hot_discrete)

    def get_infos(
        self, indices: Indices = None, *, neg_index_as_lookback: bool = False, fill: Any = None
    ) -> Any:
        """Copies of the infos that came with the observations; see `get_observations`."""
        return self._get("infos", indices, neg_index_as_lookback, fill, False)

    def get_actions(
        self,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
    ) -> Any:
        """Actions, each under the step of its observation; see `get_observations`."""
        return self._get("actions", indices, neg_index_as_lookback, fill, one_hot_discrete)

    def get_rewards(
        self, indices: Indices = None, *, neg_index_as_lookback: bool = False, fill: Any = None
    ) -> Any:
        """Each action's summed reward, under the action's step; see `get_observations`."""
        return self._get("rewards", indices, neg_index_as_lookback, fill, False)

    def get_extra_model_outputs(
        self,
        key: str,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
    ) -> Any:
        """One extra output of each action; see `get_observations`."""
        buffer = self.extra_model_outputs[key]
        return buffer.get(indices, neg_index_as_lookback=neg_index_as_lookback, fill=fill)

    def _get(self, what: str, indices: Indices, as_lookback: bool, fill: Any, one_hot: bool) -> Any:
        track = self._window.tracks[self._key]
        source, offset, space = field_of(track, what)
        first, size, lookback = agent_rows(track, what, offset, hanging=False)
        at = lookups.resolve(indices, size, lookback, as_lookback, fill is not None)
        return lookups.read(source, lookups.shift(at, first), space, fill, one_hot)

    def _set(self, what: str, key: Any, new_data: Any, at: Indices, as_lookback: bool) -> None:
        outputs = self.extra_model_outputs
        if what == EXTRAS and key not in outputs and at is None:
            outputs[key] = new_data
        else:
            buffer = outputs[key] if what == EXTRAS else getattr(self, what)
            buffer.set(new_data, at_indices=at, neg_index_as_lookback=as_lookback)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> Self:
        """A chunk of the given steps. Its lookback defaults to this one's, and is clipped."""
        return self._slice(slice_, len_lookback_buffer, False)

    # Plain data

    def get_data_dict(self) -> dict[str, Any]:
        """A column for each kind of data, with a row for each step, under RLlib's names."""
        steps = len(self)
        last = np.arange(steps) == steps - 1
        derived = {
            "terminateds": last & self.is_terminated,
            "truncateds": last & self.is_truncated,
            "t": np.arange(self.t_started, self.t),
            "eps_id": np.array([self.id_] * steps),
        }
        packed = self._window.packed
        return {
            **{k: move(v, self.device) if packed else v.tolist() for k, v in derived.items()},
            "obs": self.get_observations(slice(0, steps)),
            "infos": self.get_infos(slice(0, steps)),
            "actions": self.get_actions(),
            "rewards": self.get_rewards(),
            **{key: buffer.get() for key, buffer in self.extra_model_outputs.items()},
        }

    def get_sample_batch(self) -> dict[str, Any]:
        """`get_data_dict` with arrays in place of lists, but for the infos."""
        packed = self.__copy__()
        packed._window.pack(self.device)
        return packed.get_data_dict()

    def _identity(self) -> dict[str, Any]:
        return {
            "agent_id": self.agent_id,
            "multi_agent_episode_id": self.multi_agent_episode_id,
            **self._history(),
        }

    def _state(self) -> dict[str, Any]:
        return {**self._identity(), "window": states.window_state(self._readable())}

    def get_state(self) -> dict[str, Any]:
        """Plain data in RLlib's layout, which the `from_state` of either library reads."""
        state = {**self._identity(), **exporter.single_agent_state(self)}
        if (self.violations or self._window.film) and not self._is_view:
            state["window"] = states.window_state(self._window)
        return state

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> SingleAgentEpisode:
        """Rebuilds an episode from `get_state`, ours or RLlib's."""
        if "window" in state:
            window = states.window_from_state(state["window"])
        else:
            window = importer.single_agent_window(state)
        episode = SingleAgentEpisode._over(
            window, state.get("agent_id"), state.get("multi_agent_episode_id")
        )
        episode._restore_history(state)
        return episode

    def __repr__(self) -> str:
        return (
            f"SingleAgentEpisode(id_={self.id_!r}, steps={self.t_started}..{self.t}, "
            f"return={return_text(self)}, done={self.is_done})"
        )
