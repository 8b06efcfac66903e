"""The getters and setters of `MultiAgentEpisode`, with RLlib's signatures."""

from __future__ import annotations

from typing import Any

from epviz.engine.getters import EXTRAS, Query, latest_observations
from epviz.engine.index_rules import Indices
from epviz.engine.leaves import Device
from epviz.engine.track_buffers import TrackBuffer
from epviz.engine.transitions import ByAgent
from epviz.engine.window import Window


class MultiAgentAccess:
    """Reads and writes a window's data by agent."""

    _window: Window

    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
    ) -> Any:
        """`{agent: observation}` for an int, and `{agent: observations}` otherwise.

        Agents with nothing at the indices are left out. Arrays are read-only and may be views.

        Args:
            indices: An int, a list or a slice, counted from the chunk's start; None for all.
            agent_ids: One agent id or several; None for all.
            env_steps: Whether the indices count env steps, or each agent's own steps.
            neg_index_as_lookback: Negative indices count back from 0, not from the end.
            fill: Stands in for skipped steps, and for indices beyond the data.
            one_hot_discrete: Gives Discrete and MultiDiscrete leaves as one-hot vectors.
            return_list: Gives a list with a dict for each env step.
        """
        plain = agent_ids is None and fill is None and env_steps
        options = neg_index_as_lookback or one_hot_discrete or return_list
        if type(indices) is int and indices == -1 and plain and not options:
            return latest_observations(self._window)
        query = Query("observations", None, indices, neg_index_as_lookback, fill, one_hot_discrete)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_infos(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
    ) -> Any:
        """The infos that came with the observations; see `get_observations`."""
        query = Query("infos", None, indices, neg_index_as_lookback, fill, False)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
    ) -> Any:
        """Actions, hanging ones too, each under its observation's step; see `get_observations`."""
        query = Query("actions", None, indices, neg_index_as_lookback, fill, one_hot_discrete)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_rewards(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
    ) -> Any:
        """Each action's summed reward, under the action's step and not the steps that paid it."""
        query = Query("rewards", None, indices, neg_index_as_lookback, fill, False)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_extra_model_outputs(
        self,
        key: str | None = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
    ) -> Any:
        """One extra output of the agents that have it, or with no key a dict of them all."""
        query = Query(EXTRAS, key, indices, neg_index_as_lookback, fill, False)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def set_observations(
        self, *, new_data: ByAgent, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrites observations, given as `{agent: values}`. The indices count agent steps."""
        self._set("observations", None, new_data, at_indices, neg_index_as_lookback)

    def set_actions(
        self, *, new_data: ByAgent, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrites the actions of complete transitions; see `set_observations`."""
        self._set("actions", None, new_data, at_indices, neg_index_as_lookback)

    def set_rewards(
        self, *, new_data: ByAgent, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Each new reward replaces all the parts in which the old one was paid."""
        self._set("rewards", None, new_data, at_indices, neg_index_as_lookback)

    def set_extra_model_outputs(
        self,
        *,
        key: str,
        new_data: ByAgent,
        at_indices: Indices = None,
        neg_index_as_lookback: bool = False,
    ) -> None:
        """Overwrites values of an extra output that the agents have; see `set_observations`."""
        self._set(EXTRAS, key, new_data, at_indices, neg_index_as_lookback)

    def _set(
        self, what: str, key: str | None, new_data: ByAgent, at: Indices, as_lookback: bool
    ) -> None:
        devices: set[Device] = set()
        plans = []
        for agent, data in new_data.items():
            track = self._window.tracks.get(agent)
            if track is None or not track.listed:
                raise KeyError(f"Agent {agent!r} has no observation in this chunk.")
            if key is not None and key not in track.extras:
                raise KeyError(
                    f"Agent {agent!r} has no extra model output {key!r}, only {list(track.extras)}."
                )
            buffer = TrackBuffer(self._window, agent, what, key)
            try:
                plans.append((buffer, buffer._plan_set(data, at, as_lookback, devices)))
            except IndexError as error:
                raise IndexError(f"Agent {agent!r}, {what}: {error}") from None
        for buffer, plan in plans:
            buffer._write(*plan)
