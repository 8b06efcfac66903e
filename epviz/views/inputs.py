"""`input_dict`: what a model gets at one step, and where each value came from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from epviz.engine import leaves
from epviz.engine.chunks import Chunk
from epviz.engine.errors import AgentID
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.rllib_layout.conversion import as_ours
from epviz.engine.values import map_leaves
from epviz.engine.view import AgentView, ChunkView
from epviz.views.series import Origin, Series, apply_view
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
    chunk = ChunkView(as_ours(episode))
    agent = _choose(agents_of(chunk), agent_id, env_t)
    env_t = agent.env_t(agent.held[-1]) if env_t is None else env_t
    agent_t = agent.step_at(env_t)
    if agent_t is None or agent_t not in (agent.steps if training else agent.shown):
        raise ValueError(_no_input(agent, agent_t, env_t))
    chosen = views_for(views, module_of(agent))
    return build(agent, default_views() if chosen is None else chosen, agent_t, training)


def build(
    agent: AgentView, views: ViewSet, agent_t: int, training: bool = False, trusting: bool = False
) -> InputDict:
    """The input dict at one of an agent's steps."""
    inputs = InputDict()
    inputs.elements, inputs.missing = {}, []
    for key, view in views.items():
        if not (view.used_for_training if training else view.used_for_compute_actions):
            continue
        series = Series(agent, key, view, None if training else agent_t, trusting=trusting)
        if not training and max(view._offsets) + series.lead > 0:
            raise ValueError(
                f"View {key!r} looks into the future (column {view.data_col or key!r}, shift "
                f"{view.shift!r}), which is not known when acting. Give it "
                "`used_for_compute_actions=False`."
            )
        inputs[key] = map_leaves(leaves.clone, apply_view(series, agent_t, agent_t + 1))
        inputs.elements[key] = [_element(series, agent_t, offset) for offset in view._offsets]
        if (missing := missing_history(series, agent_t, agent_t + 1)) is not None:
            inputs.missing.append(missing)
    if views.recurrent and not training:
        inputs.setdefault("seq_lens", leaves.move(np.ones(1, np.int64), agent.device))
    return inputs


def missing_history(series: Series, start: int, stop: int, every: int = 1) -> MissingHistory | None:
    """What a view lacks on every so many agent steps from `start` up to `stop`."""
    offsets = series.view._offsets
    if series.low == series.birth or start + min(offsets) >= series.low:
        return None
    found = (series.oldest_missing(range(start + s, stop + s, every)) for s in offsets)
    agent_t = min((step for step in found if step is not None), default=None)
    if agent_t is None:
        return None
    agent = series.agent
    edge, env_t = agent.chunk.start, agent.time_of(agent_t)
    where = agent.episode.id_, agent.id, agent_t, edge
    return MissingHistory(series.key, *where, edge - (env_t or 0), env_t is not None, series.custom)


def _element(series: Series, agent_t: int, offset: int) -> Element:
    origin, source = series.origin(agent_t + offset), agent_t + offset + series.lead
    env_t = None
    if origin is not Origin.NOT_KNOWN_YET or source == agent_t:
        known = max(source, series.birth) if series.repeats else source
        env_t = series.agent.time_of(known) if known >= series.birth else None
    return Element(offset, source, env_t, origin)


def agents_of(chunk: ChunkView) -> list[AgentView]:
    """The agents whose observations a chunk shows, in the order in which they first appeared."""
    return [agent for agent in chunk.agents.values() if agent.shown and not agent.pruned]


def module_of(agent: AgentView) -> Any:
    return DEFAULT_MODULE_ID if agent.module_id is None else agent.module_id


def modules_in(chunks: Iterable[Chunk]) -> list[Any]:
    agents = (agent for chunk in chunks for agent in agents_of(ChunkView(chunk)))
    return list(dict.fromkeys(map(module_of, agents)))


def _choose(agents: list[AgentView], agent_id: AgentID, env_t: int | None) -> AgentView:
    if not agents:
        raise ValueError("The episode holds no observation. Reset it first.")
    if agent_id is None and len(agents) > 1:
        at = agents[0].chunk.stop if env_t is None else env_t
        found = [agent for agent in agents if agent.step_at(at) is not None]
        if len(found) != 1:
            raise ValueError(
                f"{len(found)} agents observe at env step {at}. Pass one of "
                f"{[agent.id for agent in found or agents]} as agent_id."
            )
        return found[0]
    for agent in agents:
        if agent_id in (None, LONE_AGENT if agent.id is None else agent.id):
            return agent
    raise ValueError(
        f"Agent {agent_id!r} has no observation in this chunk. There are "
        f"{[agent.id for agent in agents]}."
    )


def _no_input(agent: AgentView, agent_t: int | None, env_t: int) -> str:
    chunk = agent.chunk
    opening = f"There is no model input for {named(agent.id)} at env step {env_t}"
    if agent_t is not None and agent_t >= agent.steps.start:
        return f"{opening} when training: no complete transition starts there."
    if agent_t is not None and agent_t in agent.shown:
        return f"{opening} when training: that step is lookback, and trained on in another chunk."
    if not chunk.start - chunk.lookback <= env_t <= chunk.stop:
        return f"{opening}: this chunk covers the env steps {chunk.start} to {chunk.stop}."
    if (last := agent.last_step_by(env_t)) is not None:
        return f"{opening}: it does not observe there. It last did at env step {agent.env_t(last)}."
    return f"{opening}: it first observes at env step {agent.env_t(agent.held.start)}."
