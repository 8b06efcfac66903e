"""A session over a live env: stepping, running in bursts, taking over and rewinding."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from epviz.debugger.session import CommandSets, Panel, Session
from epviz.debugger.session.action_fields import action_from
from epviz.debugger.session.diagnosis import MAX_UNASKED, Diagnosis
from epviz.debugger.session.live_state import LiveState
from epviz.debugger.session.models import Models
from epviz.debugger.session.run_state import RunState
from epviz.drawing.action_names import AgentIds
from epviz.drawing.labels import require_among
from epviz.engine.errors import require_int
from epviz.engine.values import same
from epviz.engine.view import ChunkView
from epviz.envs.driver import env_attribute
from epviz.live.breakpoints import Breakpoint, breakpoints_of
from epviz.live.game import Game, Turn
from epviz.wording import named, sentence

BURST_SECONDS = 0.25
"""A run plays for so long between two redraws, and the page is heard between two bursts."""
LONG_EPISODE = 200_000
"""Beyond so many transitions a burst grows as a redraw does, so that steps get no slower."""
MAX_CHECKED_WHILE_RUNNING = 2_000
PATIENCE_SECONDS = 0.75
"""While the game keeps the page waiting, the page is told so often what it is doing."""


@dataclass
class Goal:
    """Where a run stops, unless the game halts before.

    Attributes:
        turns_of: It stops before a turn of one of these agents, or at the episode's end.
        by_page: Whether the page asks for each burst. Otherwise a cell does.
    """

    steps: int | None = None
    turns_of: frozenset[Hashable] = frozenset()
    by_page: bool = True


class LiveSession(Session):
    """The screen shows the game as it was at the last `take_in`.

    Attributes:
        turns: Who acts next, and what the policy would do.
        chosen: The actions that the user has picked for the next step.
        drafts: What stands in the fields of an agent's action.
        played: The agents that the user plays. After their moves the others answer.
        goal: That of the run that is going on.
        typed: What stands in the box for a breakpoint, and `refusal` why that is none.
        tell: Puts a text on the page at once, from any thread. An empty one takes it away.
    """

    name_of_whole = "All"  # "Run" is what the env does.

    def __init__(
        self, game: Game, env: object, commands: CommandSets, panels: list[Panel], models: Models
    ) -> None:
        self.game, self.live = game, LiveState(game, env)
        self.turns: dict[Hashable, Turn] = {}
        self.chosen: dict[Hashable, Any] = {}
        self.drafts: dict[Hashable, Mapping[str, str]] = {}
        self.played: dict[Hashable, None] = {}
        self.goal: Goal | None = None
        self.typed = self.refusal = ""
        self.tell: Callable[[str], object] = lambda text: None
        declared = env_attribute(env, "possible_agents")
        self._declared = [] if declared is None else list(declared)
        super().__init__(None, None, commands, panels, models, Diagnosis(models))
        self.take_in()

    def _begin(self, source: Any, follow: bool) -> None:
        self._state = self.live
        self.whole = RunState(self.live.source, self.live.episodes, self.models)
        self.on_run = self.has_opened = False

    def load(self, source: Any) -> None:
        raise ValueError("This debugger shows its env. Pass other episodes to epviz.show.")

    def reload(self) -> None:
        self.take_in()

    def catch_up(self) -> None:
        """Checking a long episode after each burst would take longer than playing it."""
        self.diagnosis.max_unasked = MAX_CHECKED_WHILE_RUNNING if self.goal else MAX_UNASKED
        super().catch_up()

    def take_in(self) -> None:
        """Shows the game as it is now, with the cursor where it stopped or on who acts next."""
        game, live = self.game, self.live
        self.chosen, self.drafts, self.turns = {}, {}, {}
        try:
            with self._telling():
                self.turns = game.turns()
        finally:  # The policy may be interrupted.
            before = [live.cursor.lane.agent] if live.cursor else []
            live.take_in()
            self.whole.source = live.source
            self.whole.read_anew(live.episodes)
            self.on_run, self.playing, self.no_frames = False, False, game.no_frames
            agents = [
                *(a for a in (*before, *self.played) if a in self.turns),
                *self.turns,
                *before,
            ]
            env_t = game.env_t
            if game.halt is not None:
                agents, env_t = [game.halt.agent, *agents], game.halt.env_t
            shown = live.view.agents or live.lanes.names
            if game.halt is not None and game.halt.agent is not None:
                shown = live.lanes.names
            live.approach(next((agent for agent in agents if agent in shown), None), env_t)

    @contextmanager
    def _telling(self, purpose: str = "") -> Iterator[None]:
        """Without a word, the page would take a slow env or policy for a kernel that has died."""
        done = threading.Event()

        def tell() -> None:
            has_told = False
            while not done.wait(PATIENCE_SECONDS):
                self.tell(sentence(f"{purpose}{self.game.doing}…"))
                has_told = True
            if has_told:
                self.tell("")

        teller = threading.Thread(target=tell, daemon=True)
        teller.start()
        try:
            yield
        finally:
            done.set()
            teller.join()

    # Moving on

    def step(self, actions: Any = None) -> None:
        """One env step. `actions` come before those picked on the page, and those the policy's."""
        try:
            self._step(actions)
        except KeyboardInterrupt:  # The env may have lost its place.
            self.take_in()
            raise
        self.take_in()

    def _step(self, actions: Any) -> None:
        if actions is None or (isinstance(actions, Mapping) and actions.keys() <= set(self.turns)):
            for agent in [agent for agent in self.drafts if agent not in (actions or {})]:
                self._read_draft(agent)
            actions = {**self.chosen, **(actions or {})}
        with self._telling():
            self.game.step(actions)
        self.goal, self.chosen, self.drafts = None, {}, {}
        self.live.note_take_overs()

    def start(self, goal: Goal) -> None:
        """Begins a run, which `burst` carries out. What the user has picked is its first step."""
        if goal.steps is not None:
            require_int("max_steps", goal.steps, least=0)
        require_among(self.agents, goal.turns_of)
        if (self.chosen or self.drafts) and goal.steps != 0:
            self._step(None)
            if self._has_arrived(goal, 1):
                return self.take_in()
        self.goal = goal

    def burst(self, stop: Callable[[], bool] = lambda: False) -> None:
        """Plays on towards the goal for a moment, or until `stop()`. It does not `take_in`."""
        if (goal := self.goal) is None:
            return
        game = self.game
        stretch = max(1, game.episode.agent_steps() / LONG_EPISODE)
        deadline = time.monotonic() + BURST_SECONDS * stretch

        def pause() -> bool:
            return stop() or time.monotonic() > deadline or self._is_turn_of(goal.turns_of)

        self.goal = None  # In case it raises.
        with self._telling():
            if not self._has_arrived(goal, game.run(goal.steps, pause=pause)) and not stop():
                self.goal = goal

    def _has_arrived(self, goal: Goal, steps: int) -> bool:
        game = self.game
        goal.steps = None if goal.steps is None else goal.steps - steps
        is_over = not (game.can_step or game.breakpoints)
        return goal.steps == 0 or is_over or self._is_turn_of(goal.turns_of) or bool(game.halt)

    def _is_turn_of(self, agents: frozenset[Hashable]) -> bool:
        """Or whether none of them will have another."""
        if not agents:
            return False
        if not (self.game.can_step and agents.isdisjoint(self.game.turns())):
            return True
        lives = ChunkView(self.game.episode).agents
        return all(agent in lives and lives[agent].end is not None for agent in agents)

    def go(self, goal: Goal) -> None:
        """Begins a run with its first burst."""
        self.start(goal)
        self.advance()

    def advance(self) -> None:
        if self.goal is not None and self.goal.by_page:
            self.burst()
            self.take_in()

    def pause(self) -> None:
        self.goal = None

    def next_episode(self) -> None:
        self.goal = None
        with self._telling():
            self.game.next_episode()
        self._let_others_answer()

    def rewind(self, env_t: int) -> None:
        self.goal, game, line = None, self.game, self.game.episode
        try:
            with self._telling(f"rewinding to env step {env_t}: "):
                game.rewind(env_t)
        finally:  # A refusal leaves a game that cannot go on.
            if game.episode is not line:
                self.live.old_lines[str(game.episode.id_)] = game.old_line
            if game.episode is not line or not game.can_step:
                self.take_in()

    # Taking over

    def pick(self, agent: Hashable, action: Any) -> None:
        """If the step waits for no other choice of the user's, it is played."""
        self.drafts.pop(agent, None)
        self.chosen[agent] = action
        self._play_if_ready(agent)

    def pick_draft(self, agent: Hashable) -> None:
        self._read_draft(agent)
        self._play_if_ready(agent)

    def plays_at_once(self, agent: Hashable) -> bool:
        """Whether picking this agent's action takes the step."""
        if len(self.turns) == 1:
            return True
        waiting = (self.played.keys() & self.turns.keys()) - {*self.chosen, *self.drafts}
        return agent in self.played and waiting <= {agent}

    def _play_if_ready(self, agent: Hashable) -> None:
        if self.plays_at_once(agent):
            try:
                self._step(None)
            except ValueError:
                self.chosen.pop(agent, None)
                raise
            self._let_others_answer()

    def _read_draft(self, agent: Hashable) -> None:
        turn = self.turns[agent]
        default = None if turn.choice is None else turn.choice.action
        namer = partial(self.extras.action_names.option, self.mover(agent))
        try:
            action = action_from(turn.space, default, self.drafts[agent], namer)
        except ValueError as error:
            raise ValueError(f"The action of {named(agent)} is not played. {error}") from None
        self.chosen[agent] = action
        if turn.choice is not None and same(action, default):
            del self.chosen[agent]

    def play_as(self, agents: Iterable[Hashable]) -> None:
        played = dict.fromkeys(agents)
        require_among(self.agents, played)
        self.played = played
        if played and self.goal is None and not self._is_turn_of(frozenset(played)):
            self.go(Goal(turns_of=frozenset(played)))

    def _let_others_answer(self) -> None:
        played = frozenset(self.played)
        with self._telling():
            is_theirs = played and not self._is_turn_of(played)
        if is_theirs and self.game.halt is None:
            self.goal = Goal(turns_of=played)
            self.burst()
        self.take_in()

    @property
    def agents(self) -> list[Hashable]:
        """Those that the env declares, and those that have appeared."""
        return list(dict.fromkeys([*self._declared, *self.live.lanes.names, *self.turns]))

    def mover(self, agent: Hashable) -> AgentIds:
        lanes = self.live.lanes.of(agent)
        return AgentIds(agent, lanes[0].life.module_id if lanes else None)

    # Breakpoints

    @property
    def labelled_breakpoints(self) -> dict[str, Breakpoint]:
        """Two functions may have one name, as lambdas do. The second then gets a number."""
        labelled, seen = {}, Counter[str]()
        for one in dict.fromkeys(self.game.breakpoints):
            seen[one.label] += 1
            labelled[one.label + f" ({seen[one.label]})" * (seen[one.label] > 1)] = one
        return labelled

    def add_breakpoint(self, given: Any) -> None:
        labels = {one.label for one in self.game.breakpoints}
        self.game.breakpoints += [one for one in breakpoints_of(given) if one.label not in labels]
