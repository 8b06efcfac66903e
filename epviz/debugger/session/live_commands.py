"""The commands of a live env's controls. They name an agent by the repr of its id."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from epviz.debugger.session import Command
from epviz.debugger.session.commands import COMMANDS, KEYS, show_run
from epviz.debugger.session.live_session import Goal, LiveSession

LIVE_KEYS: dict[str, tuple[Any, ...]] = KEYS | {
    ".": ("step_env",),
    "t": ("step_to_turn",),
    "p": ("run_or_pause",),
    "b": ("rewind",),
    "e": ("next_episode",),
}


def _acting(session: LiveSession, name: str) -> Hashable:
    """A quick second click may be meant for a turn that has passed."""
    for agent in session.turns:
        if repr(agent) == name:
            return agent
    raise ValueError(f"It is no longer the turn of agent {name}, so nothing was played.")


def step_env(session: LiveSession) -> None:
    session.step()


def step_to_turn(session: LiveSession) -> None:
    if session.state.cursor is None:
        raise ValueError("No agent has a step here to put the cursor on.")
    session.go(Goal(turns_of=frozenset([session.state.cursor.lane.agent])))


def run(session: LiveSession) -> None:
    if session.goal is None:
        session.go(Goal())


def run_or_pause(session: LiveSession) -> None:
    (run if session.goal is None else LiveSession.pause)(session)


def why_no_rewind(session: LiveSession) -> str | None:
    cursor, game = session.state.cursor, session.game
    if not session.live.is_live:
        return "Only the latest episode can be rewound."
    if (
        cursor is None
        or cursor.env_t > game.env_t
        or (cursor.env_t == game.env_t and game.can_step)
    ):
        return "Put the cursor on an earlier step, to play on from there."
    return None


def rewind(session: LiveSession) -> None:
    if reason := why_no_rewind(session):
        raise ValueError(reason)
    session.rewind(session.state.cursor.env_t if session.state.cursor else 0)


def to_now(session: LiveSession) -> None:
    chosen, drafts = session.chosen, session.drafts
    session.take_in()
    session.chosen, session.drafts = chosen, drafts
    session.state.approach(next(iter(session.turns), None), session.game.env_t)


def compare_line(session: LiveSession, number: int) -> None:
    session.live.compare_with([None, *session.game.old_lines][number])


def pick(session: LiveSession, name: str, action: int) -> None:
    session.pick(_acting(session, name), action)


def unpick(session: LiveSession, name: str) -> None:
    agent = _acting(session, name)
    session.chosen.pop(agent, None)
    session.drafts.pop(agent, None)


def type_action(session: LiveSession, name: str, fields: dict[str, str]) -> None:
    agent = _acting(session, name)
    session.drafts[agent] = {**session.drafts.get(agent, {}), **fields}


def pick_typed(session: LiveSession, name: str, fields: dict[str, str]) -> None:
    type_action(session, name, fields)
    session.pick_draft(_acting(session, name))


def toggle_played(session: LiveSession, name: str) -> None:
    played = session.played
    session.play_as(a for a in session.agents if (a in played) != (repr(a) == name))


def type_breakpoint(session: LiveSession, fields: dict[str, str]) -> None:
    session.typed, session.refusal = fields["breakpoint"], ""


def add_typed_breakpoint(session: LiveSession, fields: dict[str, str]) -> None:
    """A bad one stays in its box, with the reason beneath, even while the env runs."""
    text = fields["breakpoint"].strip()
    try:
        if text:
            session.add_breakpoint(text)
        session.typed = session.refusal = ""
    except (ValueError, TypeError) as error:
        session.typed, session.refusal = fields["breakpoint"], str(error)


def remove_breakpoint(session: LiveSession, label: str) -> None:
    labelled = session.labelled_breakpoints
    session.game.breakpoints[:] = [one for name, one in labelled.items() if name != label]


def _show_run(session: LiveSession) -> None:
    session.pause()
    show_run(session)


_ALL: tuple[Command, ...] = (
    *(step_env, step_to_turn, run, run_or_pause, rewind, to_now, compare_line),
    *(LiveSession.advance, LiveSession.pause, LiveSession.next_episode, LiveSession.add_breakpoint),
    *(pick, unpick, type_action, pick_typed, toggle_played),
    *(type_breakpoint, add_typed_breakpoint, remove_breakpoint),
)
LIVE_COMMANDS = COMMANDS._replace(
    shared={**COMMANDS.shared, "show_run": _show_run},
    of_episode={**COMMANDS.of_episode, **{command.__name__: command for command in _ALL}},
)
