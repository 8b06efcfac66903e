"""Many episodes at once, as windows over columns that hold all of their agents end to end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import stamps
from epviz.engine.chunks import Chunk
from epviz.engine.columns import Packed, Rows
from epviz.engine.errors import AgentID
from epviz.engine.leaves import Device
from epviz.engine.multi_agent import MultiAgentEpisode
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.track import NO_INFO, End, Track
from epviz.engine.window import Provenance, Window


class Strand(NamedTuple):
    """One kind of data of many lives. Life k has the rows from `bounds[k]` to `bounds[k + 1]`."""

    values: Any  # Arrays, possibly nested, that nobody else will write to.
    env_t: NDArray[np.int64]
    bounds: NDArray[np.intp]


class Role(NamedTuple):
    """What stays the same about an agent in every episode."""

    agent_id: AgentID
    module_id: Any = None
    observation_space: Any = None
    action_space: Any = None


class Stock:
    """The lives of agents whose values have the same shapes. A life is one agent in one episode.

    Args:
        outputs: By name, a value for each action.
        infos: One for each observation, or None for empty ones.
    """

    def __init__(
        self,
        observations: Strand,
        actions: Strand,
        rewards: Strand,
        outputs: Mapping[str, Any],
        infos: list[Any] | None,
        device: Device,
    ) -> None:
        self._strands = [
            (Packed.from_batch(values, device), stamps.from_array(env_t), bounds.tolist())
            for values, env_t, bounds in (observations, actions, rewards)
        ]
        self._outputs = [(key, Packed.from_batch(part, device)) for key, part in outputs.items()]
        self._infos = [NO_INFO] * len(observations.env_t) if infos is None else infos

    def set_infos(self, rows: Sequence[int], info: dict[str, Any]) -> None:
        for row in rows:
            self._infos[row] = info

    def track(self, life: int, id_: str, role: Role, end: End | None) -> Track:
        (seen, obs_t, o), (done, act_t, a), (paid, reward_t, r) = self._strands
        o0, o1, a0, a1, r0, r1 = o[life], o[life + 1], a[life], a[life + 1], r[life], r[life + 1]
        return Track(
            id_,
            role.module_id,
            role.observation_space,
            role.action_space,
            obs_t=obs_t[o0:o1],
            act_t=act_t[a0:a1],
            reward_t=reward_t[r0:r1],
            observations=seen.window(o0, o1),
            infos=Rows(self._infos[o0:o1]),
            actions=done.window(a0, a1),
            extras={key: column.window(a0, a1) for key, column in self._outputs if a1 > a0},
            rewards=paid.window(r0, r1),
            end=end,
        )


Life = tuple[Stock, int, Role, End | None]
"""A life's stock and its position there, whose it is, and how it ended."""


class EpisodeFrame(NamedTuple):
    """An episode, less its data."""

    id_: str
    steps: int
    terminated: bool
    truncated: bool
    lives: list[Life]


def episodes_from(
    outlines: Sequence[EpisodeFrame], roles: Sequence[Role] | None, device: Device
) -> Iterator[Chunk]:
    """Without `roles` they are single-agent episodes, each of one life that has no gaps."""
    like = None if roles is None else _blank(roles)
    for id_, steps, terminated, truncated, lives in outlines:
        window = Window(
            stop=steps,
            is_reset=True,
            terminated=terminated,
            truncated=truncated,
            packed=True,
            device=device,
            provenance=Provenance.IMPORTED,
        )
        if like is None:
            ((stock, life, role, end),) = lives
            window.tracks[None] = stock.track(life, id_, role, end)
            yield SingleAgentEpisode._over(window, None, None)
            continue
        for stock, life, role, end in lives:
            track = stock.track(life, f"{id_}-{role.agent_id}", role, end)
            if track.module_id is None:
                track.module_id = like.module_for(role.agent_id)
            window.tracks[role.agent_id] = track
        episode = like._like(window)
        episode.id_ = id_
        yield episode


def _blank(roles: Sequence[Role]) -> MultiAgentEpisode:
    def given(name: str) -> dict[AgentID, Any]:
        pairs = ((role.agent_id, getattr(role, name)) for role in roles)
        return {agent: value for agent, value in pairs if value is not None}

    return MultiAgentEpisode(
        observation_space=given("observation_space"),
        action_space=given("action_space"),
        agent_module_ids=given("module_id"),
    )
