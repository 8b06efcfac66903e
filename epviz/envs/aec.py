"""PettingZoo's AEC API, in which one agent moves at a time.

An env step is one move. `env.rewards` after it says what that move paid, and to whom. The
`step(None)` calls that retire finished agents are not env steps: what `env.last()` shows those
agents belongs to the move before. An env that brings its agents back after the last of these calls
has begun another game, and that is another episode.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from epviz.engine.leaves import to_host
from epviz.engine.transitions import is_reward
from epviz.engine.values import freeze
from epviz.envs.driver import ByAgent, Driver, EnvResult, describe, is_zero
from epviz.envs.infos import without_large_objects


class AecDriver(Driver):
    """Reads an AEC env as a training loop does, through `env.last()`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._owed: dict[Hashable, list[Any]] = {}  # each agent's rewards since its last turn
        self._playing: dict[Hashable, None] = {}  # agents that have observed and not ended
        self._ended: set[Hashable] = set()

    def reset(self, seed: int | None) -> EnvResult:
        self.call_reset(seed)
        return self.resume(seed)

    def resume(self, seed: int | None) -> EnvResult:
        return self._advance(EnvResult())

    def step(self, actions: ByAgent) -> EnvResult:
        (action,) = actions.values()
        self.env.step(action)
        return self._advance(self._paid())

    def _paid(self) -> EnvResult:
        """The start of a move's result: what it paid."""
        step = EnvResult()
        for agent, reward in self._rewards().items():
            if not is_zero(reward):
                step.rewards[agent] = reward = freeze(reward)
                if is_reward(reward):
                    self._owed.setdefault(agent, []).append(reward)
        return step

    def _rewards(self) -> ByAgent:
        rewards = getattr(self.env, "rewards", None)
        if isinstance(rewards, Mapping):
            return dict(rewards)
        message = f"env.rewards must be a dict by agent id, but is {describe(rewards)}."
        self.report_once("bad-return", None, message)
        return {}

    def _advance(self, step: EnvResult) -> EnvResult:
        """Retire finished agents until a live one is to move, or none is left."""
        retired: set[Hashable] = set()
        while self._has_turn(step, retired):
            agent = self.env.agent_selection
            if not self._take_turn(step, agent):
                step.actors = [agent]
            else:
                if not retired and self.on_last_move is not None and self._is_over():
                    self.on_last_move()
                retired.add(agent)
                self._retire(step, agent)
        return self._complete(step)

    def _has_turn(self, step: EnvResult, retired: set[Hashable]) -> bool:
        """Whether the selected agent's turn is still part of this step."""
        if not (self.running and self.env.agents) or step.actors or self.restarted:
            return False
        agent = self.env.agent_selection
        if agent not in self.env.agents:
            self._stop(step, agent, f"The env selected {agent!r}, which is not in env.agents.")
        elif agent in retired:
            self._stop(step, agent, f"step(None) did not remove the finished agent {agent!r}.")
        return self.running

    def _complete(self, step: EnvResult) -> EnvResult:
        self.running = bool(step.actors)
        listed = set(() if self.restarted else self.env.agents)
        for agent in [agent for agent in self._playing if agent not in listed]:
            del self._playing[agent]
            self.report_vanished(agent)
        return step

    def _is_over(self) -> bool:
        env = self.env
        return all(env.terminations.get(one) or env.truncations.get(one) for one in env.agents)

    def _retire(self, step: EnvResult, agent: Hashable) -> None:
        was_last = len(self.env.agents) == 1
        try:
            self.env.step(None)
        except Exception as error:  # The move before it is still worth recording.
            self._fail_to_retire(step, agent, error)
        else:
            self._notice_restart(was_last)

    def _fail_to_retire(self, step: EnvResult, agent: Hashable, error: BaseException) -> None:
        self._stop(step, agent, f"step(None) for agent {agent!r} raised {error!r}.")

    def _notice_restart(self, was_last: bool) -> None:
        env = self.env
        self.restarted = was_last and any(
            other in self._ended and not (env.terminations.get(other) or env.truncations.get(other))
            for other in env.agents
        )

    def _take_turn(self, step: EnvResult, agent: Hashable) -> bool:
        """Put what `env.last()` shows into the step. Returns whether the agent has finished."""
        observation, reported, terminated, truncated, info = self.env.last()
        finished = bool(terminated or truncated)
        if finished and agent in self._ended:
            message = f"Agent {agent!r} got another turn after step(None) should have removed it."
            self.report_once("bad-dead-step", agent, message)
        else:
            self._settle(step, agent, reported)
            self._observe(step, agent, observation, info, (terminated, truncated))
        return finished

    def _observe(
        self, step: EnvResult, agent: Any, observation: Any, info: Any, ending: tuple[Any, Any]
    ) -> None:
        """`ending` is whether the agent is terminated, and whether it is truncated."""
        has_acted = agent in self._playing
        if has_acted:
            step.rewards.setdefault(agent, 0.0)
        if any(ending):
            # The env runs on before this step is recorded, and may reuse its buffers.
            observation, info = freeze(observation), freeze(without_large_objects(info))
            step.terminateds[agent], step.truncateds[agent] = map(bool, ending)
            self._ended.add(agent)
            self._playing.pop(agent, None)
            if has_acted and observation is None:
                return  # The API's way to give no final observation.
        else:
            self._playing[agent] = None
        step.observations[agent], step.infos[agent] = observation, info

    def _settle(self, step: EnvResult, agent: Hashable, reported: Any) -> None:
        """Make the agent's rewards since its last turn add up to what `env.last()` reports."""
        parts = [np.asarray(to_host(part)) for part in self._owed.pop(agent, [])]
        if not parts and is_zero(reported):
            return
        if not is_reward(reported):
            message = f"env.last() gives agent {agent!r} {describe(reported)} as its reward."
            self.report_once("bad-reward", agent, message)
            return
        paid, reported = np.asarray(sum(parts, 0.0)), np.asarray(to_host(reported))
        rounding = 1e-5 * sum(np.abs(part).max() for part in parts)  # the env may sum in float32
        if np.allclose(reported, paid, rtol=0, atol=np.nan_to_num(rounding), equal_nan=True):
            return
        data = {"env.rewards": paid.tolist(), "env.last()": reported.tolist()}
        if self.env_t == 0:
            remedy = "No step paid that, so it was left out. Zero _cumulative_rewards in reset()."
        else:
            earlier = step.rewards.get(agent, 0.0)
            total = reported - paid + (to_host(earlier) if is_reward(earlier) else 0.0)
            step.rewards[agent] = total if total.ndim else float(total)
            remedy = (
                "A learner gets the former, so the difference was put on this step. In step(), "
                "zero the mover's _cumulative_rewards, clear env.rewards, pay, then accumulate."
            )
        self.report(
            "reward-mismatch",
            agent,
            f"env.last() reports a reward of {reported.tolist()} for agent {agent!r}, but "
            f"env.rewards paid it {paid.tolist()} since its last turn. {remedy}",
            data,
        )

    def _stop(self, step: EnvResult, agent: Hashable, problem: str) -> None:
        remedy = "Begin step() by passing finished agents to _was_dead_step(action)."
        self.give_up("bad-dead-step", agent, f"{problem} {remedy}")
        self._keep_endings(step)

    def _keep_endings(self, step: EnvResult) -> None:
        """Those that the env has announced, but that no turn will hand out."""
        env = self.env
        for agent in env.agents:
            ending = env.terminations.get(agent), env.truncations.get(agent)
            if any(ending) and agent not in self._ended:
                self._observe(step, agent, env.observe(agent), env.infos.get(agent), ending)
