"""`record`: run an env, and keep what happened as episodes."""

from collections.abc import Callable, Hashable
from typing import Any

import gymnasium

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.chunks import drop_later_violations, note_violations
from epviz.engine.errors import require_int
from epviz.engine.leaves import resolve_device
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.values import freeze
from epviz.engine.view import AgentView, ChunkView
from epviz.envs.actions import Chooser, Policies
from epviz.envs.aec import AecDriver
from epviz.envs.buffer_watch import BufferWatch
from epviz.envs.driver import Driver, EnvResult, describe, env_attribute
from epviz.envs.infos import without_large_objects
from epviz.envs.policies import Choice, Situation
from epviz.envs.step_drivers import (
    GymnasiumDriver,
    ParallelDriver,
    RllibDriver,
    TurnBasedDriver,
    turn_based_game,
)
from epviz.envs.vec_envs import OnlyEnv, is_vec_env
from epviz.wording import named

_ModuleMapping = Callable[[Any, MultiAgentEpisode], Any]

MAX_SILENCE = 100_000
"""With no `max_steps`, an episode stops after this many env steps in a row with no observation."""


def record(
    env: Any,
    policy: Policies = None,
    *,
    episodes: int = 1,
    max_steps: int | None = None,
    seed: int | None = None,
    agent_to_module_mapping_fn: _ModuleMapping | None = None,
    views: Any = None,
    device: Any = None,
) -> list[Any]:
    """Play episodes in a Gymnasium, PettingZoo (AEC or parallel) or RLlib-style multi-agent env.

    An env that breaks its protocol is still recorded: see `episode.violations`. If the env or the
    policy raises, the exception carries what was recorded until then as `epviz_episodes`.

    Args:
        env: The env. It is reset for each episode, unless it has just begun another game by
            itself, and it is not closed.
        policy: A function from an observation to an action. It also gets the agent's id and info
            if it has parameters named `agent_id` (or `agent`) and `info`. A dict gives each agent
            id or module id its own policy. None plays at random, within the `"action_mask"` of the
            observation or the info. To store extra model outputs, return `(action, outputs)`, or a
            dict of outputs with the action under `"actions"`. A Stable-Baselines3 model, or its
            `predict` method, is a policy too.
        episodes: How many episodes to play.
        max_steps: The most env steps of each episode. One that reaches it is left unfinished: it
            is neither terminated nor truncated.
        seed: Episode `i` seeds the env's reset and the random actions with `seed + i`.
        agent_to_module_mapping_fn: `(agent_id, episode) -> module_id`, as in RLlib.
        views: View requirements, or a dict of them by module id. The policy then gets an input
            dict in place of the observation, and its results may have a batch axis of 1. A policy
            with `view_requirements` or `get_initial_state` always gets one.
        device: Gives the policy tensors there. By default a torch module gets them on its own.

    Returns:
        A `MultiAgentEpisode` for each episode, or a `SingleAgentEpisode` for a Gymnasium env.

    Example:
        >>> from epviz.envs.examples import TicTacToe
        >>> first_free = lambda observation: observation["action_mask"].argmax()
        >>> record(TicTacToe(), first_free)[0].get_actions(agent_ids="o", env_steps=False)
        {'o': [np.int64(1), np.int64(3), np.int64(5)]}
    """
    if is_vec_env(env) and env.num_envs == 1:
        env = OnlyEnv(env)
    driver_class = _driver_class(env)
    require_int("episodes", episodes, least=1)
    if max_steps is not None:
        require_int("max_steps", max_steps, least=0)
    if seed is not None:
        require_int("seed", seed, least=0)
    if agent_to_module_mapping_fn is not None and not driver_class.multi_agent:
        raise ValueError(
            f"agent_to_module_mapping_fn needs a multi-agent env, but {type(env).__name__} was "
            "recognised as a single-agent one. Leave it out, or give the env possible_agents."
        )

    device = None if device is None else resolve_device(device)
    runs: list[_Playthrough] = []
    try:
        for index in range(episodes):
            episode_seed = None if seed is None else int(seed) + index
            driver = driver_class(env)
            chooser = Chooser(policy, views, device, driver, episode_seed)
            resumes = bool(runs) and runs[-1].restarted
            runs.append(_Playthrough(driver, chooser, episode_seed, agent_to_module_mapping_fn))
            runs[-1].play(max_steps, resumes)
    except (Exception, KeyboardInterrupt) as error:
        if runs:  # Otherwise an argument is wrong, and the env has not been touched.
            doing = f"{runs[-1].doing} in episode {len(runs) - 1}"
            _explain(error, doing, [run.salvage() for run in runs if run.started])
        raise
    return [run.episode for run in runs]


class _Playthrough:
    """The playing of one episode."""

    def __init__(
        self, driver: Driver, chooser: Chooser, seed: int | None, mapping: _ModuleMapping | None
    ) -> None:
        self._driver, self._chooser, self._seed = driver, chooser, seed
        self._latest: dict[Hashable, tuple[Any, Any]] = {}  # each agent's observation and info
        self._agents: dict[Hashable, AgentView | None] = {}
        self._buffers = BufferWatch()
        self._observed_at = 0  # the latest env step at which any agent observed
        self.started = False
        self.doing = "resetting the env"
        self.episode: Any
        if driver.multi_agent:
            self.episode = MultiAgentEpisode(
                observation_space={}, action_space={}, agent_to_module_mapping_fn=mapping
            )
        else:
            self.episode = SingleAgentEpisode(
                observation_space=driver.space("observation", None),
                action_space=driver.space("action", None),
            )

    @property
    def restarted(self) -> bool:
        return self._driver.restarted

    def salvage(self) -> Any:
        """The episode, with nothing of a step that an exception has cut short."""
        drop_later_violations(self.episode)
        return self.episode

    def play(self, max_steps: int | None, resumes: bool) -> None:
        """Reset, and step until the episode ends, the env breaks, or `max_steps` have passed."""
        driver = self._driver
        try:
            step = driver.resume(self._seed) if resumes else driver.reset(self._seed)
            self._add_reset(step or EnvResult())
            self.started = True
            while step is not None and driver.running and driver.env_t != max_steps:
                choices = {agent: self._choose(agent) for agent in step.actors}
                actions = {agent: choice.action for agent, (choice, _) in choices.items()}
                driver.env_t += 1
                self.doing = f"taking env step {driver.env_t}"
                step = driver.step(actions)
                self._keep_violations()
                if step is not None:
                    self._add_step(step, {a: kept for a, (_, kept) in choices.items()})
                if driver.running and self.episode.is_done:
                    driver.give_up(
                        "ended-early",
                        None,
                        "Every agent that has observed so far is done, which ends an episode, but "
                        "the env wants to go on. Keep one agent alive, or end the env's episode.",
                    )
                elif driver.running and max_steps is None:
                    self._stop_if_stalled()
        finally:
            self._keep_violations()

    def _stop_if_stalled(self) -> None:
        if self._driver.env_t - self._observed_at >= MAX_SILENCE:
            message = f"No agent has observed for {MAX_SILENCE:,} env steps."
            self._driver.give_up("no-progress", None, message)

    def _choose(self, agent: Hashable) -> tuple[Choice, Choice]:
        """The choice, and a copy of it, since policies and envs reuse their buffers."""
        self.doing = f"choosing the action of {named(agent)} at env step {self._driver.env_t}"
        if (history := self._agents.get(agent)) is None:
            history = self._agents[agent] = ChunkView(self.episode).newcomer(agent)
        module_id = self.episode.module_for(agent) if history is None else history.module_id
        module_id = DEFAULT_MODULE_ID if module_id is None else module_id
        latest = self._latest.get(agent, (None, None))
        situation = Situation(agent, module_id, history, *latest, self._driver.env, self.episode)
        choice = self._chooser.choose(situation)
        return choice, freeze(choice)

    def _add_reset(self, step: EnvResult) -> None:
        self._meet(step)
        if self._driver.multi_agent:
            self.episode.add_env_reset(observations=step.observations, infos=step.infos)
        else:
            self.episode.add_env_reset(step.observations[None], step.infos[None])
        self._watch_buffers(step)

    def _add_step(self, step: EnvResult, choices: dict[Hashable, Choice]) -> None:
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
        if self._driver.multi_agent:
            for agent in {**step.observations, **step.rewards}:
                if agent not in self._latest:
                    self._set_spaces(agent)
        for agent, observation in step.observations.items():
            self._latest[agent] = (observation, step.infos.get(agent))
            self._observed_at = self._driver.env_t
        step.infos = {agent: without_large_objects(info) for agent, info in step.infos.items()}

    def _set_spaces(self, agent: Hashable) -> None:
        for kind in ("observation", "action"):
            space = self._driver.space(kind, agent)
            if space is not None:
                getattr(self.episode, f"{kind}_space")[agent] = space

    def _keep_violations(self) -> None:
        found, self._driver.violations = self._driver.violations, []
        note_violations(self.episode, found)


def _driver_class(env: Any) -> type[Driver]:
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
    if isinstance(env, gymnasium.vector.VectorEnv) or is_vec_env(env):
        raise TypeError(
            f"Expected one env, got a vector env of {env.num_envs}. Pass a single env, and "
            "`episodes=` for several episodes."
        )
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


def _explain(error: BaseException, doing: str, episodes: list[Any]) -> None:
    """Say where the recording was, and hand over what it had."""
    error.add_note(f"epviz.record was {doing}.")
    vars(error)["epviz_episodes"] = episodes
    if episodes:
        error.add_note("To see what led up to this: epviz.show(sys.last_value.epviz_episodes)")
