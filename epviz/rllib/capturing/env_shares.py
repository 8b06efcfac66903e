"""One env's share of what passes through a vectorised env runner, as copies by agent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from epviz.engine.assembly import LoggedStep
from epviz.engine.leaves import is_array
from epviz.engine.transitions import ALL
from epviz.engine.values import ATOMS, map_leaves
from epviz.envs.vec_envs import FINAL_INFO, FINAL_OBS
from epviz.io.formats.capture import MODEL_ACTIONS, ByAgent
from epviz.io.formats.capture.copies import Copier

NOTHING: ByAgent = {}
_FOR_ENV = "actions_for_env"


class MultiAgentSteps(Copier):
    """`MultiAgentEnvRunner` passes lists with a dict by agent for each env."""

    clock = "env_t"

    def pick(self, batch: Any, index: int) -> ByAgent:
        if not (values := batch[index]):
            return NOTHING
        copies = {}
        for agent, part in values.items():
            copies[agent] = part if type(part) in ATOMS else self.copy(part)
        return copies

    def flags(self, batch: Any, index: int) -> ByAgent:
        flags = batch[index]
        return {agent: True for agent in flags if flags[agent]} if any(flags.values()) else NOTHING

    def infos(self, batch: Any, index: int) -> ByAgent:
        return self.pick(batch, index)

    def reset_infos(self, batch: Any, index: int) -> ByAgent:
        return self.infos(batch, index)

    def outputs(self, to_env: Mapping[str, Any], index: int, version: int) -> ByAgent:
        outputs: ByAgent = {}
        for column, batch in to_env.items():
            if column != _FOR_ENV:
                name = MODEL_ACTIONS if column == "actions" else column
                for agent, value in batch[index].items():
                    if agent not in outputs:
                        outputs[agent] = {"weights_seq_no": version}
                    outputs[agent][name] = value if type(value) in ATOMS else self.copy(value)
        return outputs

    def inputs(self, batch: Any, rows: Any, episodes: list[Any]) -> Iterator[tuple[Any, ...]]:
        """The episode id, agent and inputs of each row of the model's batch."""
        for module_id, owners in (rows or {}).items():
            for row, (episode_id, agent) in enumerate(owners if module_id in batch else ()):
                yield episode_id, agent, _row_of(batch[module_id], row, len(owners))

    def watch(self, log: Any, env: Any, index: int, infos: Any, step: LoggedStep) -> None:
        """Shows the log the env's own objects, of which the vector env hands on copies."""
        if returned := getattr(env, "_observations", None):
            log.watch("observations", returned[index], step.observations)
        if step.infos:
            log.watch("infos", infos[index], step.infos)


class SingleAgentSteps(MultiAgentSteps):
    """`SingleAgentEnvRunner` passes nested arrays with a row for each env."""

    clock = "t"

    def pick(self, batch: Any, index: int) -> ByAgent:
        if type(batch) is list:
            return {None: self.copy(batch[index])}
        return {None: map_leaves(lambda leaf: self.copy(leaf[index]), batch)}

    def flags(self, batch: Any, index: int) -> ByAgent:
        return {ALL: True} if batch[index] else NOTHING

    def infos(self, batch: Any, index: int) -> ByAgent:
        return {None: self.copy(batch[index])} if batch[index] else NOTHING

    def reset_infos(self, batch: Any, index: int) -> ByAgent:
        """Without what the vector env put there of the episode before."""
        info = {k: v for k, v in batch[index].items() if k not in (FINAL_OBS, FINAL_INFO)}
        return self.infos([info], 0)

    def outputs(self, to_env: Mapping[str, Any], index: int, version: int) -> ByAgent:
        outputs = {"weights_seq_no": version}
        for column, batch in to_env.items():
            if column != _FOR_ENV:
                name = MODEL_ACTIONS if column == "actions" else column
                outputs[name] = self.pick(batch, index)[None]
        return {None: outputs}

    def inputs(self, batch: Any, rows: Any, episodes: list[Any]) -> Iterator[tuple[Any, ...]]:
        owners = rows or [episode.id_ for episode in episodes]
        for row, episode_id in enumerate(owners):
            yield episode_id, None, _row_of(batch, row, len(owners))

    def watch(self, log: Any, env: Any, index: int, infos: Any, step: LoggedStep) -> None:
        if returned := getattr(env.unwrapped, "_env_obs", None):
            log.watch("observations", {None: returned[index]}, step.observations)


def alone(value: Any, index: int) -> list[Any]:
    """A batch in which only one env's share is known."""
    return [*[None] * index, value]


def _row_of(batch: Mapping[str, Any], row: int, size: int) -> dict[str, Any]:
    """A batch of one. What has no row for each agent is the same for all, and is kept whole."""

    def cut(value: Any) -> Any:
        batched = isinstance(value, list) or (is_array(value) and value.ndim > 0)
        return value[row : row + 1] if batched and len(value) == size else value

    return {
        column: cut(value) if isinstance(value, list) else map_leaves(cut, value)
        for column, value in batch.items()
    }
