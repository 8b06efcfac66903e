"""Playing an env one step at a time, and keeping what happened as an episode."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.chunks import add_frame, drop_later_violations, note_violations
from epviz.engine.errors import require_int
from epviz.engine.film import Frame
from epviz.engine.leaves import is_tensor, resolve_device
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.values import freeze, map_leaves
from epviz.engine.view import AgentView, ChunkView
from epviz.envs.actions import Chooser, Policies
from epviz.envs.aec import AecDriver
from epviz.envs.buffer_watch import BufferWatch
from epviz.envs.driver import ByAgent, Driver, EnvResult, describe, env_attribute
from epviz.envs.infos import without_large_objects
from epviz.envs.policies import Choice, Situation
from epviz.envs.rendering import take_frame
from epviz.envs.step_drivers import (
    GymnasiumDriver,
    ParallelDriver,
    RllibDriver,
    TurnBasedDriver,
    turn_based_game,
)
from epviz.envs.sub_envs import Flock
from epviz.extras import is_a
from epviz.wording import named

ModuleMapping = Callable[[Any, MultiAgentEpisode], Any]

MAX_SILENCE = 100_000
"""With no `max_steps`, an episode stops after this many env steps in a row with no observation."""


class Arena:
    """An env, and how it is to be played. Bad arguments are refused before the env is touched.

    Attributes:
        env: The env, or the first of a vector env's.
        size: How many episodes can be played side by side.
    """

    def __init__(
        self,
        env: Any,
        policy: Policies,
        seed: int | None,
        mapping: ModuleMapping | None,
        views: Any,
        device: Any,
    ) -> None:
        if is_a(env, "torchrl", "EnvBase"):
            raise TypeError(
                "Expected an env that takes actions, got a TorchRL env, which takes TensorDicts. "
                "Let it play itself, and pass the result on: epviz.show(env.rollout(100, policy))."
            )
        self._flock = Flock.of(env)
        self._envs = [env] if self._flock is None else self._flock.envs
        self.env, self.size = self._envs[0], len(self._envs)
        self._driver_class = driver_class(self.env)
        if seed is not None:
            require_int("seed", seed, least=0)
        if mapping is not None and not self._driver_class.multi_agent:
            raise ValueError(
                f"agent_to_module_mapping_fn needs a multi-agent env, but {type(env).__name__} was "
                "recognised as a single-agent one. Leave it out, or give the env possible_agents."
            )
        self._policy, self._seed, self._mapping, self._views = policy, seed, mapping, views
        self._device = None if device is None else resolve_device(device)

    def playthrough(self, number: int, again: Any = None, index: int = 0) -> "Playthrough":
        """Episode `number` on an env, before its reset. Played `again`, it keeps its modules."""
        seed = None if self._seed is None else int(self._seed) + number
        driver = self._driver_class(self._envs[index])
        chooser = Chooser(self._policy, self._views, self._device, driver, seed)
        lives = () if again is None else ChunkView(again).agents.values()
        # A mapping may draw at random, or hash the episode's id.
        modules = {life.id: life.module_id for life in lives if life.module_id is not None}
        return Playthrough(driver, chooser, seed, self._mapping or chooser.mapping, modules)

    def step_together(self, plays: Mapping[int, "Playthrough"]) -> None:
        """Has a vector env take the actions that some of its envs' playthroughs have chosen."""
        if self._flock is not None:
            self._flock.step({index: play.env_action() for index, play in plays.items()})


class Playthrough:
    """The playing of one episode. A lone agent's id is None.

    Attributes:
        latest: What the last reset or step gave, and who is to act next.
        doing: For the message, should the env or the policy raise.
    """

    def __init__(
        self,
        driver: Driver,
        chooser: Chooser,
        seed: int | None,
        mapping: ModuleMapping | None,
        modules: ByAgent,
    ) -> None:
        self.driver, self._chooser, self.seed = driver, chooser, seed
        self.latest = EnvResult()
        self._observed: dict[Hashable, tuple[Any, Any]] = {}  # each agent's observation and info
        self._agents: dict[Hashable, AgentView | None] = {}
        self._buffers = BufferWatch()
        self._observed_at = 0  # the latest env step at which any agent observed
        self._last_frame: Frame | None = None
        self._actions: ByAgent = {}
        self._kept: dict[Hashable, Choice] = {}
        self.started = False
        self.doing = "resetting the env"
        self.episode: Any
        if driver.multi_agent:
            self.episode = MultiAgentEpisode(
                observation_space={},
                action_space={},
                agent_module_ids=modules,
                agent_to_module_mapping_fn=mapping,
            )
        else:
            self.episode = SingleAgentEpisode(
                observation_space=driver.space("observation", None),
                action_space=driver.space("action", None),
            )

    @property
    def running(self) -> bool:
        return self.started and self.driver.running

    def salvage(self) -> Any:
        """The episode, with nothing of a step that an exception has cut short."""
        self._keep_violations()
        drop_later_violations(self.episode)
        return self.episode

    def reset(self, resumes: bool = False) -> None:
        """It `resumes` on an env that has begun another game by itself."""
        driver = self.driver
        step = driver.resume(self.seed) if resumes else driver.reset(self.seed)
        self._add_reset(step or EnvResult())
        self.latest, self.started = step or EnvResult(), True
        self._keep_violations()

    def life(self, agent: Hashable) -> AgentView | None:
        """None if the episode has never heard of the agent."""
        if (life := self._agents.get(agent)) is None:
            life = self._agents[agent] = ChunkView(self.episode).newcomer(agent)
        return life

    def situation(self, agent: Hashable) -> Situation:
        history = self.life(agent)
        module_id = self.episode.module_for(agent) if history is None else history.module_id
        module_id = DEFAULT_MODULE_ID if module_id is None else module_id
        latest = self._observed.get(agent, (None, None))
        return Situation(agent, module_id, history, *latest, self.driver.env, self.episode)

    def note_choosing(self, agent: Hashable) -> None:
        self.doing = f"choosing the action of {named(agent)} at env step {self.driver.env_t}"

    def choose(self, agent: Hashable) -> tuple[Choice, Choice]:
        """The choice, and a copy to keep, since policies and envs reuse their buffers."""
        self.note_choosing(agent)
        choice = self._chooser.choose(self.situation(agent))
        if len(self.latest.actors) > 1:  # The policy is asked again before the env gets this.
            choice = Choice(map_leaves(_unshared, choice.action), choice.outputs, choice.inputs)
        return choice, Choice(freeze(choice.action), freeze(choice.outputs))

    def step(self, actions: ByAgent, kept: Mapping[Hashable, Choice]) -> None:
        """Gives the env `actions`, and records `kept`. The env may break its protocol."""
        driver = self.driver
        driver.env_t += 1
        self.doing = f"taking env step {driver.env_t}"
        step = driver.step(actions)
        self._keep_violations()
        self.latest = step or EnvResult()
        if step is not None:
            self._add_step(step, kept)
        if driver.running and self.episode.is_done:
            driver.end_early()
            self._keep_violations()

    def choose_all(self, is_alone: bool) -> None:
        """Unless it `is_alone`, the policy is asked for other envs before this one is stepped."""
        choices = {agent: self.choose(agent) for agent in self.latest.actors}
        actions = {agent: choice.action for agent, (choice, _) in choices.items()}
        self._actions = actions if is_alone else map_leaves(_unshared, actions)
        self._kept = {agent: kept for agent, (_, kept) in choices.items()}
        self.doing = f"taking env step {self.driver.env_t + 1}"

    def env_action(self) -> Any:
        """What was chosen, as the env's `step` takes it."""
        return self._actions if self.driver.multi_agent else self._actions[None]

    def step_as_chosen(self) -> None:
        self.step(self._actions, self._kept)

    def keep_frame(self) -> None:
        """An env that has begun another game no longer shows this one."""
        self.doing = f"rendering env step {self.driver.env_t}"
        frame, self._last_frame = self._last_frame, None
        if frame is None and not self.driver.restarted:
            frame = take_frame(self.driver.env)
        add_frame(self.episode, len(self.episode), frame)
        self.expect_frames()

    def expect_frames(self) -> None:
        """Has the last frame drawn while the env still has its agents, without whom it may not."""

        def draw() -> None:
            with suppress(Exception):  # `keep_frame` tries again, once the step is recorded.
                self._last_frame = take_frame(self.driver.env)

        self.driver.on_last_move = draw

    def stop_if_stalled(self) -> None:
        if self.driver.running and self.driver.env_t - self._observed_at >= MAX_SILENCE:
            message = f"No agent has observed for {MAX_SILENCE:,} env steps."
            self.driver.give_up("no-progress", None, message)
            self._keep_violations()

    def _add_reset(self, step: EnvResult) -> None:
        self._meet(step)
        if self.driver.multi_agent:
            self.episode.add_env_reset(observations=step.observations, infos=step.infos)
        else:
            self.episode.add_env_reset(step.observations[None], step.infos[None])
        self._watch_buffers(step)

    def _add_step(self, step: EnvResult, choices: Mapping[Hashable, Choice]) -> None:
        self._meet(step)
        actions = {agent: choice.action for agent, choice in choices.items()}
        outputs = {agent: choice.outputs for agent, choice in choices.items()}
        data = step.observations, actions, step.rewards, step.infos
        self.episode._record_step(*data, step.terminateds, step.truncateds, outputs)
        self._watch_buffers(step)

    def _watch_buffers(self, step: EnvResult) -> None:
        env_t = len(self.episode)
        for field, returned in (("observations", step.observations), ("infos", step.infos)):
            if found := self._buffers.see(field, returned, freeze(returned), env_t):
                note_violations(self.episode, found)

    def _meet(self, step: EnvResult) -> None:
        """Ask for spaces as agents appear, since some envs make up their agents as they go."""
        if self.driver.multi_agent:
            for agent in {**step.observations, **step.rewards}:
                if agent not in self._observed:
                    self._set_spaces(agent)
        for agent, observation in step.observations.items():
            self._observed[agent] = (observation, step.infos.get(agent))
            self._observed_at = self.driver.env_t
        step.infos = {agent: without_large_objects(info) for agent, info in step.infos.items()}

    def _set_spaces(self, agent: Hashable) -> None:
        for kind in ("observation", "action"):
            space = self.driver.space(kind, agent)
            if space is not None:
                getattr(self.episode, f"{kind}_space")[agent] = space

    def _keep_violations(self) -> None:
        found, self.driver.violations = self.driver.violations, []
        note_violations(self.episode, found)


def _unshared(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.clone() if is_tensor(leaf) else leaf


def driver_class(env: Any) -> type[Driver]:
    """Tell the env's API from its attributes, so that neither PettingZoo nor Ray is imported."""
    if isinstance(env, str):
        raise TypeError(
            f"Expected an env, got the text {env!r}. Make one first, with gymnasium.make({env!r}) "
            "for instance."
        )
    if isinstance(env, type):
        raise TypeError(f"Expected an env, got its class. Pass {env.__name__}() instead.")
    if not all(callable(getattr(env, name, None)) for name in ("reset", "step")):
        hint = " Call it to make one." if callable(env) else ""
        raise TypeError(f"Expected an env with reset() and step(), got {describe(env)}.{hint}")
    if hasattr(env, "agent_iter") and hasattr(env, "last"):
        return AecDriver
    action_space = getattr(env, "action_space", None)
    if callable(action_space):
        return ParallelDriver if turn_based_game(env) is None else TurnBasedDriver
    marks = ("get_action_space", "action_spaces", "possible_agents")
    if any(env_attribute(env, mark) is not None for mark in marks):
        return RllibDriver
    if isinstance(env, gymnasium.Env) or not (action_space is None or hasattr(env, "agents")):
        return GymnasiumDriver
    return RllibDriver
