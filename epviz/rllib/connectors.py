"""Running a user's `ConnectorPipelineV2` piece by piece, on copies of it and of the episodes."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tree
from gymnasium import spaces

from epviz.engine import MultiAgentEpisode, leaves
from epviz.engine.chunks import Chunks, as_lists
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.values import freeze
from epviz.engine.view import ChunkView
from epviz.extras import require
from epviz.io.formats.capture import settings_of
from epviz.io.formats.capture.settings import PLAIN_PIECES
from epviz.rllib.env_steps import Recording
from epviz.rllib.exchange import to_rllib

MAX_HISTORY = 500
"""An env-to-module pipeline is run on at most so many env steps before the one that is shown."""


class RefusedStepError(Exception):
    """RLlib's own episode raised on a step or a cut, so a pipeline cannot be run past it."""


class Piece(NamedTuple):
    """The batch after one piece, as `{module: {column: array}}` whatever RLlib's layout was then.

    `agents` names the agent of each row of a module, where that is known. A piece that raised has
    its `error`, and is the last.
    """

    name: str
    modules: dict[Any, dict[str, Any]]
    agents: dict[Any, list[Any]]
    error: Exception | None = None


def pieces_of(pipeline: Any) -> list[Any]:
    if not hasattr(pipeline, "connectors"):
        return [pipeline]
    return [piece for part in pipeline.connectors for piece in pieces_of(part)]


def is_for_learner(pipeline: Any) -> bool:
    """Whether a pipeline builds train batches, rather than inputs to act on."""
    kinds = {kind.__name__ for kind in type(pipeline).__mro__}
    if "ConnectorV2" not in kinds:
        raise TypeError(
            "Expected an RLlib ConnectorPipelineV2, such as config.build_learner_connector(...) or "
            f"config.build_env_to_module_connector(...), got {type(pipeline).__name__}."
        )
    if kinds & {"LearnerConnectorPipeline", "EnvToModulePipeline"}:
        return "LearnerConnectorPipeline" in kinds
    return any(
        getattr(piece, "_as_learner_connector", False) or ".learner." in type(piece).__module__
        for piece in pieces_of(pipeline)
    )


def may_rewrite(pipeline: Any) -> bool:
    """Whether an env-to-module pipeline has more than RLlib's default pieces, which only read."""
    return any(type(piece).__name__ not in PLAIN_PIECES for piece in pieces_of(pipeline))


def has_been_through_runner(chunk: MultiAgentEpisode) -> bool:
    """Whether a chunk's observations are as RLlib's env-to-module pieces left them."""
    if (settings := settings_of(chunk)).captured:
        return settings.handed_on
    view = ChunkView(chunk)
    return view.inferred or any("weights_seq_no" in agent.outputs for agent in view.agents.values())


def step_through(pipeline: Any, chunks: Chunks, rl_module: Any = None) -> Iterator[Piece]:
    """A learner pipeline. Without `rl_module`, stateless modules with no weights stand in."""
    pieces = pieces_of(copy.deepcopy(pipeline))
    multi = _is_multi_agent(pieces, chunks)
    episodes = [_for_rllib(chunk, True, multi) for chunk in chunks]
    return _shown(pieces, episodes, _stand_in(chunks, True) if rl_module is None else rl_module)


def step_through_acting(
    pipeline: Any,
    episode: MultiAgentEpisode,
    env_t: int,
    cuts: Mapping[int, int] | None,
    rl_module: Any = None,
) -> Iterator[Piece]:
    """An env-to-module pipeline at one env step.

    A piece may rewrite the newest observation, and a later one read the older ones. So RLlib's own
    episode is stepped up to `env_t` as in an env runner, and the pieces run after each step.

    Args:
        cuts: The lookback of each cut on the way, by env step. None skips the earlier steps, and
            takes the episode's history as it is.
    """
    pieces = pieces_of(copy.deepcopy(pipeline))
    multi, stop = _is_multi_agent(pieces, [episode]), env_t - episode.env_t_started
    module = _stand_in([episode], multi) if rl_module is None else rl_module
    if cuts is None:
        yield from _shown(pieces, [_for_rllib(episode[:stop], False, multi)], module, True)
        return
    writers = list(pieces)
    while writers and type(writers[-1]).__name__ in PLAIN_PIECES:
        writers.pop()
    recent = episode.slice(slice(max(stop - MAX_HISTORY, 0), stop), keep_crossing=True)
    recording, live = Recording([recent]), _empty_like(episode, multi)
    for t in range(recording.origin, env_t + 1):
        try:
            if t - 1 in cuts and t - 1 > recording.origin:
                live = live.cut(len_lookback_buffer=cuts[t - 1])
            _add_step(live, vars(recording.step(t)), multi, is_reset=t == recording.origin)
        except Exception as error:
            raise RefusedStepError(f"RLlib's own episode refused env step {t:,}") from error
        for name, _, _, raised in _run(writers if t < env_t else [], [live], module):
            if raised is not None:
                yield Piece(f"{name} at env step {t:,}", {}, {}, raised)
                return
    yield from _shown(pieces, [live], module, True)


def _is_multi_agent(pieces: list[Any], chunks: Chunks) -> bool:
    mapped = any(type(piece).__name__ == "AgentToModuleMapping" for piece in pieces)
    return mapped or any(len(ChunkView(chunk).agents) > 1 for chunk in chunks)


def _empty_like(episode: MultiAgentEpisode, multi: bool) -> Any:
    """An episode of RLlib's with the same id, spaces and modules, before its reset."""
    agents = ChunkView(episode).agents
    known = {
        name: {agent: getattr(life, name) for agent, life in agents.items()}
        for name in ("observation_space", "action_space")
    }
    if not multi:
        kind = require("ray.rllib.env.single_agent_episode", "rllib").SingleAgentEpisode
        return kind(episode.id_, **{name: next(iter(of.values())) for name, of in known.items()})
    kind = require("ray.rllib.env.multi_agent_episode", "rllib").MultiAgentEpisode
    modules = {agent: life.module_id for agent, life in agents.items()}
    # Its cut forgets the ids of agents that have yet to join, but keeps the function.
    return kind(episode.id_, agent_to_module_mapping_fn=lambda agent, _: modules[agent], **known)


def _add_step(live: Any, step: dict[str, Any], multi: bool, is_reset: bool) -> None:
    if multi and is_reset:
        live.add_env_reset(observations=step["observations"], infos=step["infos"])
    elif multi:
        live.add_env_step(**step)
    else:
        one = {name: next(iter(part.values()), None) for name, part in step.items()}
        if is_reset:
            live.add_env_reset(one["observations"], one["infos"])
        else:
            parts = (one[name] for name in ("observations", "actions", "rewards", "infos"))
            live.add_env_step(*parts, extra_model_outputs=one["extra_model_outputs"])


def _run(
    pieces: list[Any], episodes: list[Any], module: Any
) -> Iterator[tuple[str, Any, Any, Exception | None]]:
    """Each piece's name, the batch and the shared data after it, and what it raised."""
    batch: dict[Any, Any] = {}
    shared: dict[str, Any] = {}
    for piece in pieces:
        try:
            batch = piece(
                rl_module=module,
                batch=batch,
                episodes=episodes,
                explore=False,
                shared_data=shared,
                metrics=None,
            )
        except Exception as error:  # The user's piece, or RLlib's: either is worth showing.
            yield type(piece).__name__, batch, shared, error
            return
        yield type(piece).__name__, batch, shared, None


def _shown(
    pieces: list[Any], episodes: list[Any], module: Any, acting: bool = False
) -> Iterator[Piece]:
    last = Piece("", {}, {})
    for name, batch, shared, error in _run(pieces, episodes, module):
        last = (
            _snapshot(name, batch, last) if error is None else last._replace(name=name, error=error)
        )
        if (
            acting
            and (owners := shared.get("memorized_map_structure"))
            and isinstance(owners, dict)
        ):
            # The mapping to modules drops the agents that are done.
            last = last._replace(
                agents={m: [agent for _, agent in rows] for m, rows in owners.items()}
            )
        yield last


def _for_rllib(chunk: MultiAgentEpisode, learner: bool, multi: bool) -> Any:
    """RLlib trains on arrays, and acts on lists."""
    chunk = copy.copy(chunk).to_numpy() if learner else as_lists(chunk)
    if multi:
        return to_rllib(chunk, prune=learner)
    episode = to_rllib(next(iter(chunk.agent_episodes.values())))
    episode.agent_id = episode.module_id = episode.multi_agent_episode_id = None
    return episode


def _stand_in(chunks: Chunks, multi: bool) -> Any:
    core = "ray.rllib.core.rl_module"
    kind = require(f"{core}.torch", "rllib").TorchRLModule
    agents = {a.module_id: a for chunk in chunks for a in ChunkView(chunk).agents.values()}
    spec = require(f"{core}.rl_module", "rllib").RLModuleSpec
    anything: Any = spaces.Discrete(1)
    specs = {
        module_id: spec(
            kind,
            anything if agent.observation_space is None else agent.observation_space,
            anything if agent.action_space is None else agent.action_space,
            model_config={},
        )
        for module_id, agent in agents.items()
    }
    if not multi:
        return next(iter(specs.values())).build()
    return (
        require(f"{core}.multi_rl_module", "rllib").MultiRLModuleSpec(rl_module_specs=specs).build()
    )


def _snapshot(name: str, batch: dict[Any, Any], last: Piece) -> Piece:
    items: dict[Any, dict[str, Any]] = {}
    agents: dict[Any, dict[str, list[Any]]] = {}
    for key, value in batch.items():
        if isinstance(value, dict) and value and all(type(part) is tuple for part in value):
            for owner, entries in value.items():  # {column: {(episode, agent, module): [items]}}
                agent, module_id = owner[1:] if len(owner) == 3 else (None, DEFAULT_MODULE_ID)
                items.setdefault(module_id, {}).setdefault(key, []).extend(entries)
                rows = sum(map(_rows_in, entries))
                agents.setdefault(module_id, {}).setdefault(key, []).extend([agent] * rows)
        elif isinstance(value, dict) and (key in last.modules or key == DEFAULT_MODULE_ID):
            items.setdefault(key, {}).update(value)  # {module: {column: [items] or array}}
        else:
            items.setdefault(DEFAULT_MODULE_ID, {})[key] = value
    modules = {
        module_id: {key: _joined(value) for key, value in columns.items()}
        for module_id, columns in items.items()
    }
    known = {module_id: next(iter(columns.values())) for module_id, columns in agents.items()}
    return Piece(name, modules, {**last.agents, **known})


def _rows_in(item: Any) -> int:
    """An item is one step, or a block of steps that RLlib has tagged."""
    first = next(iter(tree.flatten(item)), None)
    return len(first) if type(first).__name__ == "BatchedNdArray" else 1  # type: ignore[arg-type]


def _joined(value: Any) -> Any:
    if not isinstance(value, list):
        return freeze(value)
    join = require("ray.rllib.utils.spaces.space_utils", "rllib").batch
    try:
        joined = join(value, individual_items_already_have_batch_dim="auto")
    except (ValueError, TypeError, IndexError):  # Infos, or items that RLlib cannot join either.
        joined = None
    if joined is None or (isinstance(joined, dict) and not joined):
        return leaves.objects(freeze(value))
    return tree.map_structure(np.array, joined)
