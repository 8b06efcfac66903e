"""`MultiAgentEpisode`: several agents' tracks in one window."""

from __future__ import annotations

import builtins
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Self

from epviz.engine import agent_tables, construction, states
from epviz.engine.buffer import InfiniteLookbackBuffer
from epviz.engine.episode import Episode, return_text
from epviz.engine.errors import AgentID, EpisodeError
from epviz.engine.getters import MultiAgentAccess
from epviz.engine.mappings import ByListedAgent, Derived
from epviz.engine.rllib_layout import exporter, importer
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.spaces import space_for
from epviz.engine.time_maps import SKIP, TimeMap, time_map
from epviz.engine.track import Hanging, Track
from epviz.engine.transitions import ALL, ByAgent, add_reset, add_step
from epviz.engine.values import copied
from epviz.engine.window import Window

DEFAULT_MODULE_ID = "default_policy"


def default_module_for(agent_id: AgentID, episode: Any = None, **kwargs: Any) -> str:
    return DEFAULT_MODULE_ID


def _window_flag(name: str) -> Any:
    return property(
        lambda self: getattr(self._window, name),
        lambda self, value: setattr(self._window, name, bool(value)),
        doc=f"Whether the whole episode is {name} at this chunk's right edge.",
    )


def _cache(edge: str, part: str, default: Callable[[], Any] | None = None) -> Any:
    """One of RLlib's hanging caches, as a read-only property."""

    def derive(self: MultiAgentEpisode) -> Derived[Any]:
        hanging = getattr(self, f"hanging_{edge}").items()
        entries = ((a, h) for a, h in hanging if part == "reward" or h.action is not None)
        return Derived(((agent, getattr(h, part)) for agent, h in entries), default)

    return property(derive)


class MultiAgentEpisode(MultiAgentAccess, Episode):
    """A chunk of an episode whose agents step on their own clocks, with RLlib's API.

    The constructor takes lists with a dict for each env step. `rewards[i]` is paid at step i + 1,
    a missing reward is 0, and an observation with no action ends its agent unless it is the last
    in the list. With the default `len_lookback_buffer="auto"` all of that data is lookback; pass 0
    to make it the chunk's steps.

    >>> episode = MultiAgentEpisode()
    >>> episode.add_env_reset(observations={"x": 0})
    >>> episode.add_env_step(observations={"o": 1}, actions={"x": 4}, rewards={"x": 0.5})
    >>> episode.env_t_to_agent_t["x"].data, episode.hanging_end["x"].reward
    ([0, 'S'], 0.5)
    """

    SKIP_ENV_TS_TAG = SKIP
    _ATTRIBUTES = Episode._ATTRIBUTES | {
        *("id_", "observation_space", "action_space", "agent_to_module_mapping_fn"),
        *("_agent_to_module_mapping", "_given_episode_ids", "_custom_data", "_lone"),
    }
    _lone: tuple[Any, Any, Any] | None = None  # The ids of a single-agent episode that it wraps.

    is_terminated = _window_flag("terminated")
    is_truncated = _window_flag("truncated")

    _hanging_actions_begin = _cache("begin", "action")
    _hanging_rewards_begin = _cache("begin", "reward", float)
    _hanging_extra_model_outputs_begin = _cache("begin", "extra_model_outputs", dict)
    _hanging_actions_end = _cache("end", "action")
    _hanging_rewards_end = _cache("end", "reward", float)
    _hanging_extra_model_outputs_end = _cache("end", "extra_model_outputs", dict)

    def __init__(
        self,
        id_: str | None = None,
        *,
        observations: Sequence[ByAgent] | None = None,
        observation_space: Any = None,
        infos: Sequence[ByAgent] | None = None,
        actions: Sequence[ByAgent] | None = None,
        action_space: Any = None,
        rewards: Sequence[ByAgent] | None = None,
        terminateds: ByAgent | bool = False,
        truncateds: ByAgent | bool = False,
        extra_model_outputs: Sequence[ByAgent] | None = None,
        env_t_started: int | None = None,
        agent_t_started: Mapping[AgentID, int] | None = None,
        len_lookback_buffer: int | str = "auto",
        agent_episode_ids: Mapping[AgentID, str] | None = None,
        agent_module_ids: Mapping[AgentID, Any] | None = None,
        agent_to_module_mapping_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.id_ = id_ or uuid.uuid4().hex
        self.observation_space = {} if observation_space is None else observation_space
        self.action_space = {} if action_space is None else action_space
        self.agent_to_module_mapping_fn = agent_to_module_mapping_fn or default_module_for
        self._agent_to_module_mapping: agent_tables.Modules = dict(agent_module_ids or {})
        self._given_episode_ids = dict(agent_episode_ids or {})
        self._custom_data: dict[Any, Any] = {}
        self._window = Window(env_t_started or 0, env_t_started or 0)
        terminated, truncated = map(construction.flags_of, (terminateds, truncateds))
        if observations:
            construction.fill_from_lists(
                self._window,
                self._introduce,
                observations=observations,
                infos=infos or (),
                actions=actions or (),
                rewards=rewards or (),
                extras=extra_model_outputs or (),
                terminateds=terminated,
                truncateds=truncated,
                agent_t_started=agent_t_started or {},
                lookback=len_lookback_buffer,
            )
        elif actions or rewards:
            raise EpisodeError("Got actions or rewards but no observations. Pass those too.")
        self.is_terminated, self.is_truncated = terminated.get(ALL), truncated.get(ALL)

    @classmethod
    def from_arrays(
        cls,
        observations: ByAgent,
        actions: ByAgent,
        rewards: ByAgent,
        *,
        env_t: ByAgent | None = None,
        reward_env_t: ByAgent | None = None,
        infos: ByAgent | None = None,
        extra_model_outputs: ByAgent | None = None,
        terminateds: ByAgent | bool = False,
        truncateds: ByAgent | bool = False,
        env_steps: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """An episode from arrays or tensors by agent, copied without a Python loop over steps.

        Args:
            observations: n observations an agent, with time as the first axis of each leaf.
            actions: n - 1 actions an agent, or n if it is waiting at the end.
            rewards: One for each action, paid a step after it; or one for each `reward_env_t`.
            env_t: The rising env steps at which an agent observed. By default 0, 1, 2 and so on.
            reward_env_t: The rising env steps at which an agent's rewards were paid.
            infos: A list of n infos an agent.
            extra_model_outputs: `{agent: {name: a value for each action}}`.
            terminateds: True, or a dict as for `add_env_step`. An agent that is named there ends
                with its last data, and the others with the episode.
            truncateds: Likewise.
            env_steps: The episode's length, if it goes on beyond the last data.
            **kwargs: The constructor's `id_`, spaces, agent episode ids and module mapping.
        """
        allowed = {"id_", "observation_space", "action_space", "agent_episode_ids"}
        allowed |= {"agent_module_ids", "agent_to_module_mapping_fn"}
        if unknown := kwargs.keys() - allowed:
            raise TypeError(f"from_arrays() got unexpected arguments {sorted(unknown)}.")
        episode = cls(**kwargs)
        construction.fill_from_arrays(
            episode._window,
            episode._introduce,
            observations=observations,
            actions=actions,
            rewards=rewards,
            env_t=env_t or {},
            reward_env_t=reward_env_t or {},
            infos=infos or {},
            extras=extra_model_outputs or {},
            terminateds=construction.flags_of(terminateds),
            truncateds=construction.flags_of(truncateds),
            env_steps=env_steps,
        )
        return episode

    def _like(self, window: Window) -> Self:
        episode = object.__new__(type(self))
        episode.id_, episode._window = self.id_, window
        episode.observation_space, episode.action_space = self.observation_space, self.action_space
        episode.agent_to_module_mapping_fn = self.agent_to_module_mapping_fn
        episode._agent_to_module_mapping = agent_tables.inherit(
            self._agent_to_module_mapping, window
        )
        episode._given_episode_ids = self._given_episode_ids
        episode._custom_data, episode._lone = copied(self._custom_data), self._lone
        return episode

    def _introduce(self, agent: AgentID, track: Track) -> None:
        track.id_ = self._given_episode_ids.get(agent, track.id_)
        track.module_id = self.module_for(agent)
        track.observation_space = space_for(self.observation_space, agent)
        track.action_space = space_for(self.action_space, agent)

    # Recording

    def add_env_reset(self, *, observations: ByAgent, infos: ByAgent | None = None) -> None:
        """Records the first observations and their infos, as copies."""
        add_reset(self._window, observations, infos, self._introduce)
        self._start_time = time.perf_counter()

    def add_env_step(
        self,
        observations: ByAgent,
        actions: ByAgent,
        rewards: ByAgent,
        infos: ByAgent | None = None,
        *,
        terminateds: ByAgent | None = None,
        truncateds: ByAgent | None = None,
        extra_model_outputs: ByAgent | None = None,
    ) -> None:
        """Records the `actions` that went into an env step and what came out, as copies.

        An info is kept with its agent's observation, and extra outputs with its action.

        Raises:
            EpisodeError: The step breaks the protocol. Nothing was changed.
        """
        add_step(
            self._window,
            observations,
            actions,
            rewards,
            infos,
            terminateds,
            truncateds,
            extra_model_outputs,
            self._introduce,
            True,
        )
        self._clock_step()

    # What is derived from the tracks

    @property
    def env_t_started(self) -> int:
        """The absolute env step of the chunk's left edge."""
        return self._window.start

    @property
    def env_t(self) -> int:
        """The absolute env step of the chunk's right edge."""
        return self._window.stop

    def __len__(self) -> int:
        return self._window.stop - self._window.start

    @property
    def is_reset(self) -> bool:
        """Whether the episode has started."""
        return self._window.is_reset

    @property
    def is_done(self) -> bool:
        """Whether the whole episode is terminated or truncated."""
        return self._window.is_done

    @property
    def custom_data(self) -> dict[Any, Any]:
        return self._custom_data

    @property
    def agent_episodes(self) -> Mapping[AgentID, SingleAgentEpisode]:
        """A live view of each agent that has an observation in this chunk or its lookback."""
        window = self._window
        return ByListedAgent(window, lambda a: SingleAgentEpisode._over(window, a, self.id_, True))

    @property
    def env_t_to_agent_t(self) -> Mapping[AgentID, InfiniteLookbackBuffer]:
        """For each env step, the absolute agent step observed there or `SKIP_ENV_TS_TAG`."""
        window = self._window
        return ByListedAgent(window, lambda agent: TimeMap(window, window.tracks[agent]))

    def _listed(self) -> dict[AgentID, Track]:
        return {agent: track for agent, track in self._window.tracks.items() if track.listed}

    @property
    def agent_ids(self) -> set[AgentID]:
        """The agents in `agent_episodes`, as a new set."""
        return set(self._listed())

    @property
    def agent_episode_ids(self) -> dict[AgentID, str]:
        """The id of each entry of `agent_episodes`, as a new dict."""
        return {agent: track.id_ for agent, track in self._listed().items()}

    @property
    def agent_t_started(self) -> dict[AgentID, int]:
        """The absolute agent step of each agent's observation 0 in this chunk."""
        return Derived(((a, track.t0 + track.row0) for a, track in self._listed().items()), int)

    @property
    def hanging_begin(self) -> dict[AgentID, Hanging]:
        """What each waiting agent had open at the left edge, and rewards paid before it joined."""
        return self._hanging(self._window.begin_of)

    @property
    def hanging_end(self) -> dict[AgentID, Hanging]:
        """What each waiting agent has open at the right edge, with its reward up to there."""
        return self._hanging(self._window.end_of)

    def _hanging(self, of: Callable[[Track], Hanging | None]) -> dict[AgentID, Hanging]:
        found = ((agent, of(track)) for agent, track in self._window.tracks.items())
        return Derived((agent, hanging) for agent, hanging in found if hanging is not None)

    def module_for(self, agent_id: AgentID) -> Any:
        """The agent's module id. The mapping function is asked once for each agent."""
        if agent_id not in self._agent_to_module_mapping:
            met = self._window.tracks.get(agent_id) or self._window.departure_of(agent_id)
            if met is not None and met.module_id is not None:
                return met.module_id
            module_id = self.agent_to_module_mapping_fn(agent_id, self)
            self._agent_to_module_mapping[agent_id] = module_id
        return self._agent_to_module_mapping[agent_id]

    def agent_steps(self) -> int:
        """The number of complete transitions of all agents."""
        return self._window.total("steps", attrgetter("steps"), 0)

    def get_terminateds(self) -> dict[AgentID, bool]:
        """Whether each agent is terminated, and under "__all__" the episode."""
        ended = {a: t.end is not None and t.end.terminated for a, t in self._listed().items()}
        return {**ended, ALL: self.is_terminated}

    def get_truncateds(self) -> dict[AgentID, bool]:
        """Whether each agent is truncated, and under "__all__" the episode."""
        ended = {a: t.end is not None and t.end.truncated for a, t in self._listed().items()}
        return {**ended, ALL: self.is_truncated}

    def get_agents_that_stepped(self) -> set[AgentID]:
        """The agents with an observation at the last env step."""
        stop = self._window.stop
        present = self._window.during(stop, stop)
        return {agent for agent, track in present if track.listed and track.obs_t[-1] == stop}

    def get_agents_to_act(self) -> set[AgentID]:
        """The agents with an observation at the last env step that are not finished."""
        tracks = self._window.tracks
        return {agent for agent in self.get_agents_that_stepped() if tracks[agent].end is None}

    def get_return(self, include_hanging_rewards: bool = False) -> float:
        """The sum of the rewards of this chunk's complete transitions.

        `include_hanging_rewards` adds, once each, those of transitions that cross an edge and
        those that no action carries. Neighbouring chunks then overlap: concat before summing.
        """
        window, hanging = self._window, include_hanging_rewards
        events = window.counted_events if hanging else Track.own_events
        return window.total(events.__name__, lambda t: t.return_of(events(t), hanging), 0.0)

    # Chunks

    def slice(
        self,
        slice_: builtins.slice,
        *,
        len_lookback_buffer: int | None = None,
        keep_crossing: bool = False,
    ) -> Self:
        """A chunk of the given env steps, counted from this chunk's start. It shares the payloads.

        An agent's steps start at its first observation inside the slice. A transition that crosses
        the left edge is kept as the hanging begin, and `concat` restores it.

        Args:
            slice_: The env steps.
            len_lookback_buffer: In env steps. By default this chunk's; clipped to what it holds.
            keep_crossing: Makes crossing transitions steps of the slice, as `cut` does.
        """
        return self._slice(slice_, len_lookback_buffer, keep_crossing)

    def _take_tables(self, later: Sequence[Self]) -> None:
        for other in later:
            agent_tables.merge(self._agent_to_module_mapping, other._agent_to_module_mapping)
        for name in ("observation_space", "action_space"):
            theirs = [(getattr(other, name), other._window) for other in later]
            setattr(self, name, agent_tables.completed(getattr(self, name), theirs))

    # Plain data

    def get_sample_batch(self) -> dict[AgentID, dict[str, Any]]:
        """`{agent: {column: array}}` for the agents that have a complete transition."""
        episodes = self.agent_episodes.items()
        return {agent: episode.get_sample_batch() for agent, episode in episodes if len(episode)}

    def _state(self) -> dict[str, Any]:
        stored = partial(agent_tables.stored, window=self._window)
        return {
            "id_": self.id_,
            "agent_to_module_mapping_fn": self.agent_to_module_mapping_fn,
            "_agent_to_module_mapping": dict(stored(self._agent_to_module_mapping)),
            "agent_episode_ids": dict(stored(self._given_episode_ids)),
            "observation_space": stored(self.observation_space),
            "action_space": stored(self.action_space),
            "custom_data": dict(self.custom_data),
            **self._history(),
            "window": states.window_state(self._window),
        }

    def get_state(self) -> dict[str, Any]:
        """RLlib's state, plus the entry "window", from which our `from_state` rebuilds it."""
        return {**self._state(), **exporter.multi_agent_state(self)}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> MultiAgentEpisode:
        """Rebuilds an episode from `get_state`, ours or RLlib's."""
        episode = MultiAgentEpisode(
            state["id_"],
            observation_space=state.get("observation_space"),
            action_space=state.get("action_space"),
            agent_episode_ids=state.get("agent_episode_ids"),
            agent_module_ids=state.get("_agent_to_module_mapping"),
            agent_to_module_mapping_fn=state.get("agent_to_module_mapping_fn"),
        )
        if "window" in state:
            episode._window = states.window_from_state(state["window"])
        else:
            episode._window = importer.multi_agent_window(state)
        for agent, track in episode._window.tracks.items():
            if track.module_id is not None:
                episode._agent_to_module_mapping.setdefault(agent, track.module_id)
        episode.custom_data.update(copied(state.get("custom_data")))
        episode._restore_history(state)
        return episode

    def print(self) -> None:
        """Prints the time maps: a row for each agent, and a bar after the lookback."""
        window = self._window
        rows = [["env step", *map(str, range(window.start - window.lookback, window.stop + 1))]]
        for agent, track in window.tracks.items():
            name = agent if isinstance(agent, str) and agent.isprintable() else repr(agent)
            rows.append([name, *map(str, time_map(window, track))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *entries in rows:
            cells = [entry.rjust(width) for entry, width in zip(entries, widths[1:], strict=True)]
            if window.lookback:
                cells.insert(window.lookback, "|")
            print(name.ljust(widths[0]), *cells, sep="  ")

    def __repr__(self) -> str:
        return (
            f"MultiAgentEpisode(id_={self.id_!r}, env_steps={self.env_t_started}..{self.env_t}, "
            f"agents={len(self._window.tracks)}, return={return_text(self)}, done={self.is_done})"
        )
