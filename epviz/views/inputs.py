"""`input_dict`: what a model gets at one step, and where each value came from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from epviz.engine import SingleAgentEpisode, leaves
from epviz.engine.chunks import Chunk
from epviz.engine.conversion import as_ours
from epviz.engine.errors import AgentID
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.values import map_leaves
from epviz.views.series import Agent, Origin, Series, apply_view
from epviz.views.view_sets import ViewSet, default_views, views_for
from epviz.wording import LONE_AGENT, named


class Element(NamedTuple):
    """One offset of one view. `env_t` is the source's observation time, if there is one."""

    offset: int
    agent_t: int
    env_t: int | None
    origin: Origin


class MissingHistory(NamedTuple):
    """A view reaches further back than a chunk's lookback does.

    `lookback` is in env steps and is enough. If `least` is False, a smaller one may do too: the
    chunk no longer knows when the step happened, so this one reaches back to the reset.
    No lookback helps if the column is `custom`: a stage wrote it, for the chunk's own steps alone.
    """

    key: str
    episode_id: Any
    agent_id: AgentID
    agent_t: int  # The oldest step that is needed.
    env_t_started: int
    lookback: int
    least: bool
    custom: bool = False

    def __str__(self) -> str:
        advice = f"A lookback of {self.lookback} would keep it."
        if self.custom:
            advice = "A custom column has no lookback: record it, or concat the chunks."
        return (
            f"View {self.key!r} needs step {self.agent_t} of {named(self.agent_id)}, which the "
            f"chunk from env step {self.env_t_started} no longer holds. {advice}"
        )


class InputDict(dict[str, Any]):
    """A model's inputs by key, each with a batch axis of 1.

    Attributes:
        elements: For each view, an `Element` for each of its offsets.
        missing: The views that got zeros in place of history, and the lookback that each needs.
    """

    elements: dict[str, list[Element]]
    missing: list[MissingHistory]

    @property
    def origins(self) -> dict[str, list[Origin]]:
        """For each view, where the value at each of its offsets came from."""
        return {key: [e.origin for e in elements] for key, elements in self.elements.items()}


def input_dict(
    episode: Any,
    views: Any,
    *,
    agent_id: AgentID = None,
    env_t: int | None = None,
    training: bool = False,
) -> InputDict:
    """The inputs that a model gets when an agent acts, as copies on the episode's device.

    Before the episode's start, observations and infos repeat the reset entry, states are the
    initial state, and the rest is zeros. What is not known yet is a placeholder, never the future.
    History that the chunk has lost is zeros, and is listed in `.missing`.

    Args:
        episode: A single- or multi-agent episode, ours or RLlib's.
        views: A dict of `ViewRequirement`s, a policy, or a dict of either by module id.
        agent_id: May be left out if only one agent observes at that step.
        env_t: The absolute env step of the agent's observation; by default its latest.
        training: Gives the step's row of the train batch instead, which may look ahead.
    """
    agents = agents_of(as_ours(episode))
    agent = _choose(agents, agent_id, env_t)
    track = agent.track
    row = len(track.obs_t) - 1 if env_t is None else track.row_at(env_t)
    if row < track.back or (training and not track.first <= row < len(track.obs_t) - 1):
        raise ValueError(_no_input(agent, row, track.obs_t[-1] if env_t is None else env_t))
    chosen = views_for(views, module_of(agent))
    return build(agent, default_views() if chosen is None else chosen, row, training)


def build(
    agent: Agent, views: ViewSet, row: int, training: bool = False, trusting: bool = False
) -> InputDict:
    """The input dict at a row of an agent's track."""
    inputs = InputDict()
    inputs.elements, inputs.missing = {}, []
    for key, view in views.items():
        if not (view.used_for_training if training else view.used_for_compute_actions):
            continue
        series = Series(agent, key, view, None if training else row, trusting=trusting)
        if not training and max(view._offsets) + series.lead > 0:
            raise ValueError(
                f"View {key!r} looks into the future (column {view.data_col or key!r}, shift "
                f"{view.shift!r}), which is not known when acting. Give it "
                "`used_for_compute_actions=False`."
            )
        inputs[key] = map_leaves(leaves.clone, apply_view(series, row, row + 1))
        inputs.elements[key] = [_element(series, row, offset) for offset in view._offsets]
        if (missing := missing_history(series, row, row + 1)) is not None:
            inputs.missing.append(missing)
    if views.recurrent and not training:
        inputs.setdefault("seq_lens", leaves.move(np.ones(1, np.int64), agent.window.device))
    return inputs


def missing_history(series: Series, start: int, stop: int, every: int = 1) -> MissingHistory | None:
    """What a view lacks on every so many rows from `start` up to `stop`."""
    if series.low == series.birth:
        return None
    found = (series.oldest_missing(range(start + s, stop + s, every)) for s in series.view._offsets)
    agent_t = min((step for step in found if step is not None), default=None)
    if agent_t is None:
        return None
    agent = series.agent
    where = agent.episode_id, agent.agent_id, agent_t, agent.window.start
    return MissingHistory(series.key, *where, *agent.lookback_for(agent_t), series.custom)


def _element(series: Series, row: int, offset: int) -> Element:
    track, origin = series.agent.track, series.origin(row + offset)
    source = row + offset + series.lead
    env_t = None
    if origin is not Origin.NOT_KNOWN_YET or source == row:
        known = max(source, series.birth) if series.repeats else source
        env_t = track.time_of(track.t0 + known) if known >= series.birth else None
    return Element(offset, track.t0 + source, env_t, origin)


def agents_of(episode: Chunk) -> list[Agent]:
    """The agents whose observations a chunk holds, in the order in which they first appeared."""
    window = episode._readable()
    if isinstance(episode, SingleAgentEpisode):
        tracks = [(episode.agent_id, track) for track in window.tracks.values()]
    else:
        tracks = list(window.tracks.items())
    return [
        Agent(window, agent, track, episode.id_, index)
        for index, (agent, track) in enumerate(tracks)
        if len(track.obs_t) > track.back and not track.pruned
    ]


def module_of(agent: Agent) -> Any:
    return DEFAULT_MODULE_ID if agent.track.module_id is None else agent.track.module_id


def modules_in(chunks: Iterable[Chunk]) -> list[Any]:
    return list(dict.fromkeys(module_of(agent) for chunk in chunks for agent in agents_of(chunk)))


def _choose(agents: list[Agent], agent_id: AgentID, env_t: int | None) -> Agent:
    if not agents:
        raise ValueError("The episode holds no observation. Reset it first.")
    if agent_id is None and len(agents) > 1:
        at = agents[0].window.stop if env_t is None else env_t
        found = [agent for agent in agents if agent.track.row_at(at) >= 0]
        if len(found) != 1:
            raise ValueError(
                f"{len(found)} agents observe at env step {at}. Pass one of "
                f"{[agent.agent_id for agent in found or agents]} as agent_id."
            )
        return found[0]
    for agent in agents:
        if agent_id in (None, LONE_AGENT if agent.agent_id is None else agent.agent_id):
            return agent
    raise ValueError(
        f"Agent {agent_id!r} has no observation in this chunk. There are "
        f"{[agent.agent_id for agent in agents]}."
    )


def _no_input(agent: Agent, row: int, env_t: int) -> str:
    window, track = agent.window, agent.track
    opening = f"There is no model input for {agent.name} at env step {env_t}"
    if not window.start - window.lookback <= env_t <= window.stop and row < track.back:
        return f"{opening}: this chunk covers the env steps {window.start} to {window.stop}."
    if row >= track.first:
        return f"{opening} when training: no complete transition starts there."
    if row >= track.back:
        return f"{opening} when training: that step is lookback, and trained on in another chunk."
    if (last := track.last_row_by(env_t)) >= 0:
        return f"{opening}: it does not observe there. It last did at env step {track.obs_t[last]}."
    return f"{opening}: it first observes at env step {track.obs_t[0]}."
