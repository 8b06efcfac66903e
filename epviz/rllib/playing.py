"""Playing with a restored checkpoint, as an env runner would.

Connectors need RLlib's own episodes, and may rewrite them. So each recorded step is added to such
an episode too, and the pipelines and the module run once after each.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces import space_utils

from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.spaces import map_space, map_with_space
from epviz.engine.values import map_leaves
from epviz.engine.view import AgentView, ChunkView
from epviz.envs.policies import Choice, Situation, seeded
from epviz.envs.teams import Team, happening_at
from epviz.io.formats.capture import MODEL_ACTIONS
from epviz.rllib.connectors import pieces_of
from epviz.rllib.env_steps import own_leaf
from epviz.rllib.forwarding import fresh, with_estimates
from epviz.rllib.restoring import Restored
from epviz.wording import LONE_AGENT, named, shorten

_CPU = torch.device("cpu")


class CheckpointPolicy(Team):
    """What `epviz.rllib.policy` returns.

    Attributes:
        skipped: For episodes that RLlib sampled, the positions of the pieces that have already
            rewritten their observations. For other episodes it is None.
    """

    def __init__(
        self, restored: Restored, explore: bool | None, skipped: list[int] | None = None
    ) -> None:
        self.restored, self.skipped, config = restored, skipped, restored.config
        self.explore = bool(config.explore) if explore is None else explore
        self.is_multi_agent = bool(config.is_multi_agent)
        self.module_for = config.policy_mapping_fn if self.is_multi_agent else None
        pieces = pieces_of(restored.env_to_module)
        self.left_out = [type(pieces[at]).__name__ for at in skipped or ()]

    def __repr__(self) -> str:
        return f"epviz.rllib.policy({str(self.restored.folder)!r}, explore={self.explore})"

    def __str__(self) -> str:
        return self.restored.folder.name

    def begin(self) -> _Players:
        return _Players(self)

    def after_runner(self, chunk: ChunkView) -> Team:
        """Pieces that rewrite are skipped, unless the observations cannot be what they make."""
        twin = CheckpointPolicy(self.restored, self.explore, self._rewriting())
        lives = [life for life in chunk.agents.values() if life.held and not life.pruned]
        if twin.skipped and not any(
            _has_form(life.observations[life.held[0]], twin.spaces_of(life.id)[0])
            for life in lives
            if twin.why_not(life) is None
        ):
            return CheckpointPolicy(self.restored, self.explore, [])
        return twin

    def _rewriting(self) -> list[int]:
        """Found by running the pieces on a made-up observation."""
        restored, found = self.restored, []
        observation = copy.deepcopy(restored.observation_space).sample()
        given = {name: getattr(restored, name) for name in ("observation_space", "action_space")}
        if self.is_multi_agent:
            by_agent = {name: dict(space) for name, space in given.items()}
            episode = _InOrder(agent_to_module_mapping_fn=self.module_for, **by_agent)
            episode.add_env_reset(observations=dict(observation))
            lives, module = list(episode.agent_episodes.values()), restored.module
        else:
            episode = SingleAgentEpisode(**given)
            episode.add_env_reset(observation)
            lives, module = [episode], restored.module[DEFAULT_MODULE_ID]
        batch: Any = {}
        shared = {"rl_module": module, "episodes": [episode], "explore": False, "shared_data": {}}
        for at, piece in enumerate(pieces_of(copy.deepcopy(restored.env_to_module))):
            before = [life.get_observations(-1) for life in lives]
            batch = piece(batch=batch, metrics=None, **shared)
            pairs = zip(lives, before, strict=True)
            found += [at] * any(life.get_observations(-1) is not old for life, old in pairs)
        return found

    def spaces_of(self, agent: Hashable) -> tuple[Any, Any]:
        """Those of the env that it was trained on, or of the last piece that is skipped."""
        observations, actions = self.restored.observation_space, self.restored.action_space
        if self.skipped:
            last = pieces_of(self.restored.env_to_module)[self.skipped[-1]]
            observations = last.observation_space
        if not self.is_multi_agent:
            return observations, actions
        return observations[agent], actions[agent]

    def why_not(self, life: AgentView) -> str | None:
        """Why it cannot act for an agent."""
        if self.is_multi_agent and life.id not in (known := self.restored.observation_space.spaces):
            is_lone = life.id in (None, LONE_AGENT)
            got = "the env has a single agent" if is_lone else f"not for {life.id!r}"
            agents = shorten(repr(list(known)), 200)
            return f"The checkpoint was trained for the agents {agents}, but {got}."
        observations, actions = self.spaces_of(life.id)
        for kind, ours, theirs in (
            ("observation", observations, None if self.skipped else life.observation_space),
            ("action", actions, life.action_space),
        ):
            if theirs is not None and _form(ours, kind) != _form(theirs, kind):
                return (
                    f"The checkpoint was trained on the {kind} space {shorten(str(ours), 300)}, "
                    f"but {named(life.id)} has {shorten(str(theirs), 300)}. Make and wrap the env "
                    "as in training."
                )
        return None


def _form(space: Any, kind: str) -> Any:
    """What a module depends on. The bounds of observations, and dtypes, are not among it."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, spaces.Box) and kind == "action":
            return np.array([leaf.low, leaf.high], np.float32).tolist()
        return leaf.shape if isinstance(leaf, spaces.Box | spaces.MultiBinary) else str(leaf)

    return map_space(of_leaf, space)


def _has_form(value: Any, space: Any) -> bool:
    fits: list[bool] = []
    map_with_space(
        lambda leaf, part: fits.append(np.shape(leaf) == getattr(part, "shape", None)), value, space
    )
    return all(fits)


class _InOrder(MultiAgentEpisode):
    """RLlib takes agents from a set, whose order differs between processes. Draws then would."""

    def get_agents_that_stepped(self) -> Any:
        stepped = super().get_agents_that_stepped()
        return dict.fromkeys(sorted(stepped, key=repr)).keys()


class _Players:
    """A single-agent checkpoint plays each agent in an episode of its own.

    Attributes:
        module_ids: The module that plays each agent, if the checkpoint is multi-agent.
    """

    def __init__(self, policy: CheckpointPolicy) -> None:
        self._policy = policy
        self._runners: dict[Hashable, _Runner] = {}
        self.module_ids: dict[Hashable, Any] = {}

    def choose(self, situation: Situation, space: Any, rng: np.random.Generator) -> Choice:
        life, is_multi = situation.history, self._policy.is_multi_agent
        if life is None or not life.held:
            name = named(situation.agent_id)
            raise ValueError(f"The env wants an action of {name}, which has not observed.")
        agent = life.id
        key = None if is_multi else agent
        # One that raises halfway through a step is dropped, and the next starts from the reset.
        if (runner := self._runners.pop(key, None)) is None:
            runner = _Together(self._policy, self.module_ids) if is_multi else _Alone(self._policy)
        if (why := runner.why_not(life)) is None:
            runner.catch_up(life, rng)
        self._runners[key] = runner
        if why is not None:
            raise ValueError(why)
        if agent not in runner.choices:
            raise ValueError(f"The env wants an action of {named(agent)}, which is done.")
        return runner.choices[agent]


class _Runner:
    """RLlib's episode, the pipelines that work on it, and each agent's latest choice."""

    def __init__(self, policy: CheckpointPolicy) -> None:
        self.policy, restored = policy, policy.restored
        self.module = restored.module
        self.to_module, self.to_env = copy.deepcopy(
            (restored.env_to_module, restored.module_to_env)
        )
        if policy.skipped:
            pieces = enumerate(pieces_of(self.to_module))
            self.to_module.connectors = [one for at, one in pieces if at not in policy.skipped]
        self.episode: Any = None
        self.choices: dict[Hashable, Choice] = {}
        self._reasons: dict[Hashable, str | None] = {}
        self._shared: dict[str, Any] = {}

    def why_not(self, life: AgentView) -> str | None:
        if life.id not in self._reasons:
            self._reasons[life.id] = self.policy.why_not(life)
        return self._reasons[life.id]

    def catch_up(self, life: AgentView, rng: np.random.Generator) -> None:
        """Takes in the steps that the agent's episode has gained."""
        raise NotImplementedError

    def played(self, life: AgentView, agent_t: int) -> tuple[Any, dict[str, Any]]:
        """The action that was played, in the model's units, and our own outputs for that step."""
        action, config = _own(life.actions[agent_t]), self.policy.restored.config
        outputs = dict(self.choices[life.id].outputs or {})
        if outputs.pop(MODEL_ACTIONS, None) is None or self.policy.skipped is not None:
            return action, outputs
        space = self.policy.spaces_of(life.id)[1]
        # The recorded draw may be that of a move that was then replaced.
        if (drawn := _own(life.outputs_at(agent_t).get(MODEL_ACTIONS))) is not None:
            fit = (
                space_utils.unsquash_action if config.normalize_actions else space_utils.clip_action
            )
            given = fit(drawn, space_utils.get_base_struct_from_space(space))
            if all(map(np.allclose, tree.flatten(given), tree.flatten(action))):
                return drawn, outputs
        if config.normalize_actions:
            action = map_with_space(_normalised, action, space)
        return action, outputs

    def forward(self, rng: np.random.Generator) -> tuple[dict[str, Any], Any]:
        """What the module-to-env pipeline gives, and the batch that the module got."""
        explore, multi = self.policy.explore, self.policy.is_multi_agent
        module = self.module if multi else self.module[DEFAULT_MODULE_ID]
        shared = {"rl_module": module, "episodes": [self.episode], "explore": explore}
        shared |= {"shared_data": self._shared, "metrics": None}
        seed = int(rng.integers(2**63))
        with torch.no_grad(), seeded(_CPU, seed):
            if not (batch := self.to_module(batch={}, **shared)):
                return {}, batch
            for _, one in self.module.items():
                if not isinstance(one, torch.nn.Module):  # RandomRLModule draws from its space.
                    one.action_space.seed(seed)
            if explore:
                outputs = module.forward_exploration(fresh(batch), t=self.policy.restored.env_steps)
            else:
                outputs = module.forward_inference(fresh(batch))
            if multi:
                outputs = {
                    id_: with_estimates(module[id_], batch[id_], own, explore)
                    for id_, own in outputs.items()
                }
            else:
                outputs = with_estimates(module, batch, outputs, explore)
            return self.to_env(batch=outputs, **shared), batch

    def keep(self, agent: Hashable, outputs: dict[str, Any], inputs: Any) -> None:
        drawn = outputs.pop("actions")
        action = outputs.pop("actions_for_env", drawn)
        leaves = space_utils.flatten_space(self.policy.spaces_of(agent)[1])
        if any(isinstance(leaf, spaces.Box) for leaf in leaves):
            outputs[MODEL_ACTIONS] = drawn
        self.choices[agent] = Choice(_own(action), outputs, inputs)

    def rows(self) -> Any:
        """By module, the (episode id, agent) of each row of the latest batch."""
        return self._shared.get("memorized_map_structure", {})


class _Alone(_Runner):
    def catch_up(self, life: AgentView, rng: np.random.Generator) -> None:
        first = life.held.start + (0 if self.episode is None else len(self.episode) + 1)
        for agent_t in range(first, life.held.stop):
            observation, info = _own(life.observations[agent_t]), life.infos[agent_t]
            if self.episode is None:
                observations, actions = self.policy.spaces_of(life.id)
                self.episode = SingleAgentEpisode(
                    observation_space=observations, action_space=actions
                )
                self.episode.add_env_reset(observation, info)
            else:
                action, outputs = self.played(life, agent_t - 1)
                reward = life.payments_for(agent_t - 1).total()
                self.episode.add_env_step(
                    observation, action, reward, info, extra_model_outputs=outputs
                )
            columns, batch = self.forward(rng)
            for key in {"actions", "actions_for_env"} & columns.keys():
                columns[key] = space_utils.unbatch(columns[key])
            self.keep(life.id, {key: rows[0] for key, rows in columns.items()}, batch)


class _Together(_Runner):
    """It follows every agent that the checkpoint knows, since a connector may look at them all."""

    def __init__(self, policy: CheckpointPolicy, module_ids: dict[Hashable, Any]) -> None:
        super().__init__(policy)
        self._next_env_t, self._module_ids = 0, module_ids

    def catch_up(self, life: AgentView, rng: np.random.Generator) -> None:
        chunk = ChunkView(life.episode)
        for env_t in range(self._next_env_t, chunk.stop + 1):
            lives = [
                one
                for one in chunk.agents.values()
                if one.held and not one.ended_by(env_t - 1) and self.why_not(one) is None
            ]
            if self._add(lives, env_t):
                self._decide(rng)
        self._next_env_t = chunk.stop + 1

    def _add(self, lives: list[AgentView], env_t: int) -> bool:
        """Whether anyone is to act."""
        if self.episode is None or self.episode.is_done:  # Others may join after all are done.
            mapping = self._module_ids
            self.episode = _InOrder(agent_to_module_mapping_fn=lambda agent, _: mapping[agent])
            self.episode.observation_space, self.episode.action_space = {}, {}
        episode = self.episode
        names = "observations", "actions", "rewards", "infos", "extra_model_outputs"
        step: dict[str, Any] = {name: {} for name in (*names, "terminateds", "truncateds")}
        for life in lives:
            agent, (acted, reward, observed, end) = life.id, happening_at(life, env_t)
            if agent in episode.agent_episodes:
                step["rewards"][agent] = reward or 0.0
            elif observed is None or end is not None:
                continue
            else:
                self._module_ids[agent] = self._module_of(life)
                spaces_ = self.policy.spaces_of(agent)
                episode.observation_space[agent], episode.action_space[agent] = spaces_
            if acted is not None:
                step["actions"][agent], step["extra_model_outputs"][agent] = self.played(
                    life, acted
                )
            if observed is not None:
                step["observations"][agent] = _own(life.observations[observed])
                step["infos"][agent] = life.infos[observed]
            if end is not None:  # RLlib refuses a truncation that comes with no observation.
                is_cut = end.truncated and observed is not None
                step["truncateds" if is_cut else "terminateds"][agent] = True
        if episode.agent_episodes:
            episode.add_env_step(**step)
        elif step["observations"]:
            episode.add_env_reset(observations=step["observations"], infos=step["infos"])
        for agent in *step["terminateds"], *step["truncateds"]:
            self.choices.pop(agent, None)
        return bool(step["observations"]) and not episode.is_done

    def _module_of(self, life: AgentView) -> Any:
        """The recorded one if the checkpoint has it: a mapping may be random."""
        if life.id in self._module_ids:
            return self._module_ids[life.id]
        if life.module_id in self.module:
            return life.module_id
        module_id = self.policy.restored.config.policy_mapping_fn(life.id, life.episode)
        if module_id not in self.module:
            raise ValueError(
                f"The checkpoint maps {named(life.id)} to the module {module_id!r}, but has only "
                f"{list(self.module.keys())}. Pass an agent_to_module_mapping_fn."
            )
        return module_id

    def _decide(self, rng: np.random.Generator) -> None:
        columns, batch = self.forward(rng)
        for module_id, rows in self.rows().items() if batch else ():
            for row, (_, agent) in enumerate(rows):
                outputs = {key: of[0][agent] for key, of in columns.items() if agent in of[0]}
                self.keep(agent, outputs, _row(batch[module_id], row))


def _row(batch: Any, row: int) -> Any:
    """With a batch axis of 1."""
    return tree.map_structure(lambda leaf: leaf[row : row + 1] if np.ndim(leaf) else leaf, batch)


def _own(value: Any) -> Any:
    """Connectors and envs may write into what they are given."""
    return map_leaves(own_leaf, value)


def _normalised(leaf: Any, space: Any) -> Any:
    """The inverse of RLlib's `unsquash_action`."""
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        return leaf
    if not np.issubdtype(space.low.dtype, np.floating):
        return leaf - space.low
    width = np.where(space.high > space.low, space.high - space.low, 1)
    return (2 * (leaf - space.low) / width - 1).astype(space.dtype)
