"""`debug`, and the debugger that it returns: a live env, with Python's way to drive it."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from markupsafe import Markup

from epviz.debugger.html.live_controls import controls, status_of
from epviz.debugger.panels.live_panels import LIVE_PANELS
from epviz.debugger.screen import Screen, screen_of, static
from epviz.debugger.session.live_commands import LIVE_COMMANDS, LIVE_KEYS
from epviz.debugger.session.live_session import Goal, LiveSession
from epviz.debugger.session.models import Models
from epviz.debugger.widget import Debugger
from epviz.drawing.action_names import ActionNames
from epviz.drawing.signals import Extras
from epviz.drawing.traces import Spec
from epviz.live.breakpoints import Halt, breakpoints_of
from epviz.live.game import Game


class LiveDebugger(Debugger):
    """A debugger of an env that is running. It also does all that `show`'s does.

    An error of the env or the policy is not raised. The game stops, and `stopped` has the error.
    """

    _session: LiveSession

    def __init__(self, session: LiveSession) -> None:
        super().__init__(session)
        self._keys = LIVE_KEYS
        session.tell = lambda text: self.send({"status": text})

    def __repr__(self) -> str:
        return f"<epviz LiveDebugger: {' · '.join(status_of(self._session))}>"

    @property
    def env_t(self) -> int:
        """The env step that the env is at."""
        return self._session.game.env_t

    @property
    def stopped(self) -> Halt | None:
        """Why the last step or run stopped by itself: `words`, `agent`, `env_t` and `error`."""
        return self._session.game.halt

    @property
    def next_actions(self) -> dict[Hashable, Any]:
        """Who acts next, each with what the policy would play. That is None if it has raised."""
        turns = self._session.turns.items()
        return {agent: turn.choice and turn.choice.action for agent, turn in turns}

    @property
    def breakpoints(self) -> list[Any]:
        """What stops a run. Set it to anything that `break_when` takes, or add to it with `+=`."""
        return list(self._session.game.breakpoints)

    @breakpoints.setter
    def breakpoints(self, given: Any) -> None:
        def replace() -> None:
            self._session.game.breakpoints[:] = breakpoints_of(given)

        self._change(replace)

    def step(self, actions: Any = None) -> None:
        """Take one env step. `actions`, by agent id, are played in place of the policy's.

        The action of a Gymnasium env needs no dict around it.
        """
        self._change(lambda: self._session.step(actions))

    def run(self, max_steps: int | None = None, *, until_turn_of: Hashable = None) -> None:
        """Play until a breakpoint, an error or `max_steps`. An interrupt pauses it.

        With breakpoints it goes on through episodes, and with none it stops at the episode's end.
        `until_turn_of` also stops it before that agent's next turn, or at the episode's end.
        """
        goal = Goal(max_steps, frozenset([] if until_turn_of is None else [until_turn_of]))
        self._carry_out(lambda: self._session.start(goal))

    def rewind(self, env_t: int) -> None:
        """Go back to an env step of the latest episode. The old line stays, to compare in Diff.

        Raises:
            ValueError: The env does not repeat its steps. The message says where it first differs.
        """
        self._change(lambda: self._session.rewind(env_t))

    def close(self) -> None:
        """Takes the widget off the page, and pauses. The env is not closed."""
        self._session.pause()
        super().close()

    def _carry_out(self, change: Callable[[], object]) -> None:
        """Makes a change, and blocks until a run that it has begun is over."""
        session = self._session
        with self._lock:
            before = session.goal
            self._change(change)
            if (goal := session.goal) is None or goal is before:
                return
            goal.by_page = False

        def finish() -> None:
            session.goal = None if session.goal is goal else session.goal
            session.take_in()

        with _noting_interrupts() as is_interrupted:
            try:
                while session.goal is goal:
                    with self._lock:
                        if session.goal is goal:  # Else a page that was heard has ended it.
                            session.burst(is_interrupted)
                        if session.goal is goal and self.comm is not None:
                            self._change(session.take_in)
            finally:
                self._change(finish)

    def _screen(self) -> Screen:
        session = self._session
        screen = screen_of(session)
        if session.on_run:
            return screen
        help_ = Markup(static("live-help.html")) * (session.popup == "help")
        overlay = screen.overlay and [*screen.overlay, *_take_overs(session)]
        # The bar for long episodes goes beneath, or Pause would move away as a run goes on.
        html, notice = controls(session) + screen.navigation, help_ + screen.notice
        return screen._replace(navigation="", controls=html, notice=notice, overlay=overlay)

    def _draw(self) -> None:
        """The notebook's still picture waits until a run is over."""
        if self._session.goal is None:
            super()._draw()
        else:
            super(Debugger, self)._draw()


def _take_overs(session: LiveSession) -> Iterator[Spec]:
    """A word under each transition whose action the user chose."""
    layout, taken_over = session.layout, session.live.taken_over
    font = {"size": 10, "color": layout.colours.violet, "weight": "bold"}
    label = {"text": "you" if layout.step_px > 28 else "▴", "font": font}
    for row in () if layout.bin_steps else layout.rows:
        first, last = max(row.lane.first, layout.view.start), min(row.lane.last, layout.view.stop)
        for agent, env_t in sorted(taken_over.get(str(row.lane.episode.id_), ()), key=repr):
            if agent == row.lane.agent and first <= env_t < last:
                box = {"x0": env_t, "x1": env_t + 1, "y0": row.y + 3, "y1": row.y + 15}
                yield {"type": "rect", "name": "you", "line": {"width": 0}, "label": label, **box}


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[Callable[[], bool]]:
    """The first interrupt waits for the step to end. A second is for a step that never does."""
    seen = threading.Event()

    def note(*_: object) -> None:
        if seen.is_set():
            raise KeyboardInterrupt
        seen.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note))
        yield seen.is_set


def debug(
    env: Any,
    policy: Any = None,
    *,
    seed: int | None = None,
    break_when: Any = None,
    play_as: Any = None,
    views: Any = None,
    action_names: Any = None,
    agent_to_module_mapping_fn: Any = None,
    device: Any = None,
    render: bool | None = None,
) -> LiveDebugger:
    """A debugger for a live env, paused at the reset: step it, run it, take over and rewind.

    Leave the result as a cell's last value, or pass it to `display`. It works with no page too.

    Args:
        env: Any env that `epviz.record` takes. It is reset, and never closed.
        policy: As for `epviz.record`. None plays at random, within the action mask.
        seed: Episode `i` is reset with `seed + i`. By default one is drawn, and shown.
        break_when: What stops a run: a rule as a function or as text, an env step, "reward", "end",
            "finding", a finding's code such as "masked-action", or a list of those.
        play_as: An agent, or a list of them, that you play on the page. If others move first, they
            do so at once.
        views: As for `epviz.record`. The Model input and Train batch panels use them too.
        action_names: As for `epviz.show`.
        agent_to_module_mapping_fn: As for `epviz.record`.
        device: Likewise.
        render: Whether to keep the env's frames. By default they are kept if it has a render mode.
    """
    extras, models = Extras(None, ActionNames(action_names)), Models(_views_of(policy, views))
    game = Game(
        env,
        policy,
        seed=seed,
        break_when=break_when,
        agent_to_module_mapping_fn=agent_to_module_mapping_fn,
        views=views,
        device=device,
        render=render,
    )
    session = LiveSession(game, env, LIVE_COMMANDS, LIVE_PANELS, models)
    session.extras = extras
    session.catch_up()
    debugger = LiveDebugger(session)
    if play_as is not None:
        agents = play_as if isinstance(play_as, list | set) else [play_as]
        debugger._carry_out(lambda: session.play_as(agents))
    return debugger


def _views_of(policy: Any, views: Any) -> Any:
    """A policy with views or a state of its own gets input dicts by them."""
    has_own = hasattr(policy, "view_requirements") or hasattr(policy, "get_initial_state")
    return policy if views is None and has_own else views
