"""Episodes that are put together from what files hold: a log of env steps, or each agent's columns.

Nothing that they hold is refused. What contradicts the protocol becomes a violation.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import spaces

from epviz.engine import stamps
from epviz.engine.chunks import Chunk
from epviz.engine.columns import Rows, column_of
from epviz.engine.construction import infos_column, own_clock_window
from epviz.engine.errors import AgentID, Violation
from epviz.engine.multi_agent import DEFAULT_MODULE_ID, MultiAgentEpisode
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.track import NO_INFO, End, Track
from epviz.engine.transitions import Introduce, add_reset, add_step
from epviz.engine.values import freeze
from epviz.engine.window import Provenance, Window


class LoggedStep(NamedTuple):
    """What went into an env step and came out, by agent. A lone agent's id is None.

    A reset is a step with observations and infos only.
    """

    observations: dict[AgentID, Any]
    infos: dict[AgentID, Any]
    actions: dict[AgentID, Any]
    rewards: dict[AgentID, Any]
    terminateds: dict[AgentID, Any]
    truncateds: dict[AgentID, Any]
    outputs: dict[AgentID, Any]
    inputs: dict[AgentID, Any]


class Open(NamedTuple):
    """An agent's last observation before a piece, and what followed it.

    With these, a piece can be read although the one before it is missing.
    """

    agent_t: int
    env_t: int
    observation: Any
    info: Any
    acted: list[Any]  # Its action and model outputs, if it has acted.
    rewards: list[tuple[int, Any]]


class Roster(NamedTuple):
    """What a log says about its agents, by agent."""

    episode_ids: dict[AgentID, Any]
    module_ids: dict[AgentID, Any]
    observation_spaces: dict[AgentID, Any]
    action_spaces: dict[AgentID, Any]


def from_log(
    id_: Any,
    roster: Roster,
    start: int,
    opened: Mapping[AgentID, Open],
    steps: Sequence[LoggedStep],
    violations: Iterable[Violation],
    multi_agent: bool,
) -> Chunk:
    """The episode from env step `start` on. From 0 its first step is the reset, else `opened`."""

    def introduce(agent: AgentID, track: Track) -> None:
        track.id_ = roster.episode_ids.get(agent, track.id_)
        track.module_id = roster.module_ids.get(agent)
        track.observation_space = roster.observation_spaces.get(agent)
        track.action_space = roster.action_spaces.get(agent)

    if start:
        window = _resumed(start, opened, introduce)
    else:
        window = Window()
        add_reset(window, steps[0].observations, steps[0].infos, introduce)
    _add_steps(window, steps if start else steps[1:], introduce)
    return logged_episode(id_, roster, window, violations, multi_agent)


def logged_episode(
    id_: Any, roster: Roster, window: Window, violations: Iterable[Violation], multi_agent: bool
) -> Chunk:
    """The episode over a window that holds a log's steps."""
    window.violations = sorted([*window.violations, *violations], key=lambda v: v.env_t)
    window.provenance = Provenance.RECORDED
    if not multi_agent:
        return SingleAgentEpisode._over(window, None, None)
    episode = MultiAgentEpisode(
        id_,
        observation_space=roster.observation_spaces,
        action_space=roster.action_spaces,
        agent_episode_ids=roster.episode_ids,
        agent_module_ids=roster.module_ids,
    )
    episode._window = window
    return episode


def _resumed(start: int, opened: Mapping[AgentID, Open], introduce: Introduce) -> Window:
    """The empty window that a cut at `start` would have given."""
    earliest = min((last.env_t for last in opened.values()), default=start)
    window = Window(earliest, start, is_reset=True)
    for agent, last in opened.items():
        track = window.tracks[agent] = Track()
        introduce(agent, track)
        track.t0 = last.agent_t
        track.obs_t.append(last.env_t)
        track.observations.append(freeze(last.observation))
        track.infos.append(NO_INFO if last.info is None else freeze(last.info))
        if last.acted:
            action, outputs = freeze(last.acted)
            track.act_t.append(last.env_t)
            track.actions.append(action)
            track.extras = {key: Rows([value]) for key, value in outputs.items()}
        for env_t, reward in last.rewards:
            track.reward_t.append(env_t)
            track.rewards.append(freeze(reward))
    window.validate()
    return window.cut(0)


def _add_steps(window: Window, steps: Sequence[LoggedStep], introduce: Introduce) -> None:
    for step in steps:
        window.terminated = window.truncated = False  # An env may go on after its last agent.
        for agent, inputs in step.inputs.items():
            if agent in window.tracks:
                window.tracks[agent].inputs[window.stop] = freeze(inputs)
        data = step.observations, step.actions, step.rewards, step.infos
        add_step(window, *data, step.terminateds, step.truncateds, step.outputs, introduce, False)


class AgentColumns(NamedTuple):
    """One agent's complete transitions. It acts at once on each observation but the last."""

    episode_id: str
    module_id: Any
    observed_at: list[int]  # The env step of each observation.
    observations: list[Any]
    infos: list[Any]  # One for each observation, or None.
    actions: list[Any]
    rewards: list[Any]
    outputs: dict[str, list[Any]]
    terminated: bool
    truncated: bool


def single_agent_from(
    own: AgentColumns, agent_id: AgentID, violations: list[Violation]
) -> SingleAgentEpisode:
    """Its clock starts at its first observation's env step, and then counts its own steps."""
    window = own_clock_window(_track(own), 0, own.observed_at[0], own.terminated, own.truncated)
    window.violations, window.provenance = violations, Provenance.IMPORTED
    return SingleAgentEpisode._over(window, agent_id, None)


def multi_agent_from(
    id_: str,
    agents: Mapping[AgentID, AgentColumns],
    violations: list[Violation],
    *,
    first_agent_t: int,
    inferred: bool,
    terminated: bool,
    truncated: bool,
) -> MultiAgentEpisode:
    """Each reward is taken to be paid on the env step after its action.

    Args:
        first_agent_t: The agent step of each agent's first observation.
        inferred: Whether the times are a guess.
    """
    times = [own.observed_at for own in agents.values()]
    window = Window(min(own[0] for own in times), max(own[-1] for own in times), is_reset=True)
    window.terminated, window.truncated, window.inferred = terminated, truncated, inferred
    window.violations, window.provenance = violations, Provenance.IMPORTED
    for agent, own in agents.items():
        track = window.tracks[agent] = _track(own)
        track.module_id = DEFAULT_MODULE_ID if own.module_id is None else own.module_id
        track.t0, track.obs_t = first_agent_t, stamps.from_array(own.observed_at)
        track.act_t = track.obs_t[:-1]
        track.reward_t = stamps.from_array([env_t + 1 for env_t in own.observed_at[:-1]])
        if own.terminated or own.truncated:
            track.end = End(own.observed_at[-1], own.terminated, own.truncated)
    modules = {agent: track.module_id for agent, track in window.tracks.items()}
    episode = MultiAgentEpisode(id_, agent_module_ids=modules)
    episode._window = window
    return episode


def _track(own: AgentColumns) -> Track:
    """An agent's columns, not yet stamped."""
    track = Track(own.episode_id, own.module_id)
    track.observations = column_of(own.observations)
    track.infos = infos_column(own.infos, len(track.observations))
    track.actions, track.rewards = column_of(own.actions), column_of(own.rewards)
    track.extras = {key: column_of(values) for key, values in own.outputs.items()}
    return track


def restore_tuples(episode: SingleAgentEpisode) -> None:
    """For a state that was stored with lists in place of tuples. Its spaces say which they were."""
    track = episode._track
    for name in ("observation", "action"):
        space, column = getattr(track, f"{name}_space"), getattr(track, f"{name}s")
        if isinstance(space, (spaces.Tuple, spaces.Dict)) and not column.packed:
            setattr(track, f"{name}s", Rows(_with_tuples(value, space) for value in column))


def _with_tuples(value: Any, space: Any) -> Any:
    """msgpack stores tuples as lists, and the space says which they were."""
    if isinstance(space, spaces.Tuple) and isinstance(value, list) and len(value) == len(space):
        return tuple(map(_with_tuples, value, space.spaces))
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {key: _with_tuples(child, space.spaces.get(key)) for key, child in value.items()}
    return value


def stored_state(chunk: Chunk) -> dict[str, Any]:
    """What `from_state` needs, as data alone. docs/files.md describes it.

    Raises:
        EpisodeError: The chunk is damaged, so `from_state` would refuse it.
    """
    chunk._readable().validate()
    state = chunk._state()
    state.pop("agent_to_module_mapping_fn", None)
    return state
