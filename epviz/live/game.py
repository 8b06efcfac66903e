"""A live env that is stepped by hand or run to a breakpoint, and rewound by playing it again."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from gymnasium import Space

from epviz.checks.rules import RuleError
from epviz.engine.errors import require_int
from epviz.envs.actions import Policies
from epviz.envs.driver import takes_seed
from epviz.envs.masks import fit_mask, mask_in
from epviz.envs.playthrough import Arena, ModuleMapping
from epviz.envs.policies import Choice
from epviz.envs.rendering import why_no_frames
from epviz.envs.vec_envs import is_vec_env
from epviz.live.breakpoints import MAX_EPISODES, Halt, breakpoints_of, none_hit, shown_id
from epviz.live.line import LineOfPlay
from epviz.live.replay_script import script_of
from epviz.live.takeover import action_in
from epviz.wording import named, sentence, shorten

MAX_KEPT = 100
"""So many earlier episodes are kept, and so many old lines of the running one."""


class Turn(NamedTuple):
    """An agent that is about to act. `choice` is None if its policy has raised."""

    space: Space[Any] | None
    mask: Any
    choice: Choice | None


class Game:
    """One env, played episode after episode. Its agents have the ids that the debugger shows.

    What the env, the policy or a rule raises is not passed on, but is in `halt`.

    Attributes:
        number: Of the running episode, from 0.
        earlier: The episodes before it, oldest first.
        old_lines: What rewinding has left behind of the running episode, oldest first.
        halt: Why the last step or run stopped, unless it just did what it was asked to.
        no_frames: Why there are none, if they are wanted.
    """

    def __init__(
        self,
        env: Any,
        policy: Policies = None,
        *,
        seed: int | None = None,
        break_when: Any = None,
        agent_to_module_mapping_fn: ModuleMapping | None = None,
        views: Any = None,
        device: Any = None,
        render: bool | None = None,
    ) -> None:
        """With no seed it draws one, since an episode cannot be played again without."""
        if seed is None and (is_vec_env(env) or takes_seed(getattr(env, "reset", None))):
            seed = secrets.randbelow(10**6)
        self._env = env
        self._arena = Arena(env, policy, seed, agent_to_module_mapping_fn, views, device)
        self.breakpoints = breakpoints_of(break_when)
        self.no_frames = None if render is False else why_no_frames(self._arena.env)
        if render and self.no_frames:
            raise ValueError(self.no_frames)
        self._renders = render is not False and self.no_frames is None
        self.earlier: list[Any] = []
        self.old_lines: list[Any] = []
        self.halt: Halt | None = None
        self.number, self._fruitless = 0, 0  # The latter counts episodes since the last halt.
        self._line = self._begin(0)
        self._arrive()

    @property
    def episode(self) -> Any:
        """It grows in place. A rewind or the next episode makes another."""
        return self._line.play.episode

    @property
    def seed(self) -> int | None:
        return self._line.play.seed

    @property
    def env_t(self) -> int:
        return len(self.episode)

    @property
    def can_step(self) -> bool:
        return self._line.play.running

    @property
    def old_line(self) -> Any:
        return self.old_lines[-1] if self.old_lines else None

    @property
    def taken_over(self) -> list[tuple[Hashable, int]]:
        """Each agent and env step at which the user gave the action."""
        return self._line.taken_over

    @property
    def doing(self) -> str:
        """What the env, the policy or a rule is busy with. Another thread may ask."""
        return self._newest.play.doing

    def turns(self) -> dict[Hashable, Turn]:
        """The agents that act next. Their policies are asked once a step."""
        line, turns = self._line, {}
        for agent in self._actors():
            choice = None
            with self._guarded(agent):
                choice = line.choice(agent)
            situation, space = line.play.situation(agent), line.play.driver.space("action", agent)
            mask = _usable(space, mask_in(situation.observation, situation.info))
            if choice and choice.inputs is situation.observation is not None:
                # The policy may have changed it in place.
                choice = choice._replace(inputs=line.last_observation(agent))
            turns[shown_id(agent)] = Turn(space, mask, choice)
        return turns

    def step(self, actions: Any = None) -> None:
        """`actions` take the place of the policy's. A lone agent's needs no dict around it."""
        if not self.can_step:
            raise ValueError(self._why_stuck())
        self._step(self._checked(actions))

    def run(
        self, max_steps: int | None = None, *, pause: Callable[[], bool] = lambda: False
    ) -> int:
        """Steps until something halts it, and returns the number of steps.

        It goes past the end of an episode only in search of a breakpoint, or if it starts there.
        """
        if max_steps is not None:
            require_int("max_steps", max_steps, least=0)
        taken, self.halt = 0, None
        while taken != max_steps and self.halt is None:
            if self.can_step:
                self._step({})
                taken += 1
            elif self.breakpoints and self._fruitless >= MAX_EPISODES and max_steps is None:
                self._stop(Halt(none_hit(self.breakpoints, MAX_EPISODES), None, self.env_t))
            else:
                self.next_episode()
            if not (self.can_step or self.breakpoints) or pause():
                break
        return taken

    def next_episode(self) -> None:
        self.halt, last = None, self._line
        last.abandon()
        try:
            self._line = self._begin(self.number + 1)
        except Exception as error:
            words = f"Resetting the env for the next episode raised {_named(error)}"
            return self._stop(Halt(words, None, self.env_t, error))
        self.earlier = [*self.earlier, last.play.episode][-MAX_KEPT:]
        self.number, self.old_lines = self.number + 1, []
        return self._arrive()

    def rewind(self, env_t: int) -> None:
        """Resets the env with the same seed, and plays the same actions up to `env_t`."""
        require_int("env_t", env_t, least=0)
        if env_t > self.env_t:
            raise ValueError(f"Expected an env step from 0 to {self.env_t}, got {env_t}.")
        old, new = self._line, self._new_line(self.number, self.episode)
        old.abandon()
        new.replay(old, int(env_t))
        if env_t < self.env_t:
            self.old_lines = [*self.old_lines, old.play.episode][-MAX_KEPT:]
        self._line, self.halt = new, None

    def test_script(self, env_source: str | None = None) -> str:
        """A pytest test that plays this line again. `env_source` is an expression for the env."""
        return script_of(self._env, self._line, env_source)

    def _new_line(self, number: int, replayed: Any = None) -> LineOfPlay:
        self._newest = LineOfPlay(self._arena.playthrough(number, replayed))
        return self._newest

    def _begin(self, number: int) -> LineOfPlay:
        line = self._new_line(number)
        line.lookout.watch(self.breakpoints)
        line.play.reset()
        return line

    def _step(self, actions: Mapping[Hashable, Any]) -> None:
        line, self.halt = self._line, None
        for agent in self._actors():
            if agent not in actions:
                with self._guarded(agent):
                    line.choice(agent)
        if self.halt is None:
            with self._guarded():
                line.lookout.watch(self.breakpoints)
                line.step(actions)
        if self.halt is None:
            self._arrive()

    def _arrive(self) -> None:
        """What follows each reset and step."""
        line = self._line
        self._fruitless += not self.can_step
        if self._renders:
            try:
                line.play.keep_frame()
            except Exception as error:
                self._renders, self.no_frames = False, f"env.render() raised {_named(error)}"
        with self._guarded():
            if halt := line.lookout.look(not self.can_step):
                self._stop(halt)

    @contextmanager
    def _guarded(self, agent: Hashable = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raised = f"{sentence(self._line.play.doing)} raised {_named(error)}"
            words = str(error) if isinstance(error, RuleError) else raised
            self._stop(Halt(words, agent, self.env_t, error))

    def _stop(self, halt: Halt) -> None:
        self.halt, self._fruitless = halt, 0

    def _actors(self) -> list[Hashable]:
        return self._line.play.latest.actors if self.can_step else []

    def _checked(self, actions: Any) -> dict[Hashable, Any]:
        """The user's actions, by the playthrough's ids."""
        driver, actors = self._line.play.driver, {shown_id(a): a for a in self._actors()}
        if actions is None:
            return {}
        if not (driver.multi_agent or (isinstance(actions, Mapping) and set(actions) <= {*actors})):
            actions = dict.fromkeys(actors, actions)
        if not isinstance(actions, Mapping):
            raise TypeError(f"Expected actions as {{agent_id: action}}, got {_short(actions)}.")
        for agent in actions:
            if agent not in actors:
                raise ValueError(
                    f"It is not the turn of {named(agent)} at env step {self.env_t}. The agents "
                    f"that act now are {_short(list(actors))}."
                )
        return {
            actors[agent]: action_in(driver.space("action", actors[agent]), action, agent)
            for agent, action in actions.items()
        }

    def _why_stuck(self) -> str:
        cause = "is over" if self.episode.is_done else "cannot go on, as the env has lost its place"
        return f"This episode {cause}. Rewind it, or run to begin the next."


def _usable(space: Space[Any] | None, mask: Any) -> Any:
    try:
        return mask if space is None else fit_mask(space, mask)
    except (ValueError, TypeError):
        return None


def _named(error: BaseException) -> str:
    return shorten(f"{type(error).__name__}: {error}".rstrip(": "), 300)


def _short(value: Any) -> str:
    return shorten(repr(value), 200)
