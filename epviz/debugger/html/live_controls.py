"""The controls of a live env: stepping, where it stands, breakpoints, and each agent's actions."""

from __future__ import annotations

import traceback
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from markupsafe import Markup

from epviz.debugger.session.action_fields import blanks_of
from epviz.debugger.session.live_commands import why_no_rewind
from epviz.debugger.session.live_session import LiveSession
from epviz.drawing.briefs import scalar
from epviz.drawing.labels import agent_names, text_width
from epviz.envs.masks import forbids
from epviz.live.breakpoints import breakpoints_of
from epviz.live.game import Game, Turn
from epviz.report import markup
from epviz.report.markup import bold, button, join, link, muted, tag
from epviz.wording import count, shorten

AGENTS_AT_ONCE = 4
OPTIONS_AT_ONCE = 20
FIELDS_AT_ONCE = 12
_OFFERED = {
    "reward": "Stop when any agent is paid",
    "end": "Stop when an agent is terminated or truncated",
    "finding": "Stop at any finding, such as a masked action",
}

_line = partial(tag, "div", "epviz-live-line")


def controls(session: LiveSession) -> Markup:
    goal = session.goal
    return tag(
        "div",
        "epviz-live",
        _line(_stepping(session), _status(session), data_key="stepping"),
        _line(_breakpoints(session), _old_lines(session), data_key="breakpoints"),
        markup.error_line(session.refusal) * bool(session.refusal),
        markup.guarded("The actions", lambda: join(_actions(session))),
        _error(session),
        data_repeat=goal is not None and goal.by_page and "advance",
    )


def _name(agent: Hashable) -> str:
    return shorten(str(agent), 22)


def _stepping(session: LiveSession) -> Markup:
    game, cursor = session.game, session.state.cursor
    wide = partial(button, kind="epviz-button epviz-run")
    run = wide("▶▶ Run", "run", title="Let the policy play until a breakpoint or the end (P)")
    if session.goal is not None:
        is_heard = session.goal.by_page  # A kernel that runs a cell may hear no click.
        run = wide("❚❚ Pause", "pause", title="Pause (P)", active=is_heard, enabled=is_heard)
    whose = "the cursor's agent" if cursor is None else _name(cursor.lane.agent)
    hint = f"Step until it is the turn of {whose} again (T)"
    to_turn = button("Step to turn", "step_to_turn", title=hint, enabled=game.can_step)
    reason = why_no_rewind(session)
    hint = reason or "Go back to the cursor's step, and keep this line to compare with (B)"
    return markup.group(
        button("Step", "step_env", title="Take one env step (.)", enabled=game.can_step),
        to_turn * (len(session.agents) > 1),
        run,
        button("Rewind to cursor", "rewind", title=hint, enabled=reason is None),
        button("Next episode", "next_episode", title="Reset the env, with the next seed (E)"),
    )


def status_of(session: LiveSession) -> tuple[str, str]:
    """Where the game stands, and why it has stopped."""
    game = session.game
    seed = [] if game.seed is None else [f"seed {game.seed}"]
    parts = [f"episode {game.number + 1:,}", *seed, f"env step {game.env_t:,}"]
    if session.goal is not None:
        in_cell = "Running in a cell. Interrupt the kernel to pause."
        return " · ".join(parts), "Running…" if session.goal.by_page else in_cell
    if acting := list(session.turns):
        who = ", ".join(map(_name, acting)) if len(acting) < 3 else count(len(acting), "agent")
        parts.append(f"{who} to act")
    why = "Paused." if game.can_step else _end_in_words(game)
    return " · ".join(parts), why if game.halt is None else game.halt.words


def _end_in_words(game: Game) -> str:
    return "The episode is over." if game.episode.is_done else "The env cannot go on from here."


def _status(session: LiveSession) -> Markup:
    (where, why), halt = status_of(session), session.game.halt
    kind = "muted" if halt is None else "hanging" if halt.error is None else "bad"
    cursor = session.state.cursor
    is_away = not session.live.is_live or (cursor and cursor.env_t != session.game.env_t)
    back = link("cursor to now", "to_now", title="Steps and actions go on from the latest step")
    return tag(
        "div",
        "epviz-live-status",
        muted(where, " · "),
        tag("span", f"epviz-{kind}", shorten(why, 400)),
        (" " + back) * bool(is_away),
        role="status" if session.goal is None else None,
    )


def _error(session: LiveSession) -> Markup:
    """The traceback begins in the user's code, if the error came from there."""
    halt = session.game.halt
    if halt is None or halt.error is None:
        return Markup()
    error, frames = halt.error, halt.error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("epviz."):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
    trace = tag("pre", "", lines)
    return tag("div", "epviz-error", markup.fold("halt", "traceback", trace, opened=True))


def _breakpoints(session: LiveSession) -> Iterator[Markup]:
    labels = session.labelled_breakpoints
    yield tag("span", "epviz-muted epviz-live-label", "break on")
    for label in labels:
        remove: dict[str, Any] = {
            "title": f"Remove this breakpoint: {label}",
            "aria_label": f"Remove {label}",
        }
        kind = "epviz-button epviz-breakpoint"
        yield button(f"{shorten(label, 48)} ✕", "remove_breakpoint", label, kind=kind, **remove)
    box = tag(
        "input",
        name="breakpoint",
        value=session.typed,
        placeholder="reward < 0, or an env step",
        title="A rule as in the find box, an env step, or a finding's code (Enter)",
        aria_label="breakpoint",
        aria_invalid=bool(session.refusal) and "true",
        autocomplete="off",
        spellcheck="false",
    )
    events = {"draft": ("type_breakpoint",), "submit": ("add_typed_breakpoint",)}
    yield tag("form", "epviz-joined epviz-break", box, markup.submit("Add"), **events)
    for word, hint in _OFFERED.items():
        if breakpoints_of(word)[0].label not in labels:
            yield link(f"+ {word}", "add_breakpoint", word, title=hint)


def _old_lines(session: LiveSession) -> Markup:
    lines, live = session.game.old_lines, session.live
    if not (lines and live.is_live):
        return Markup()
    shown = live.old_lines.get(live.episode_id)
    texts = [f"old line {n}, {count(len(line), 'step')}" for n, line in enumerate(lines, 1)]
    chosen = next((n for n, line in enumerate(lines, 1) if line is shown), 0)
    choice = markup.choice("compare with", ["nothing", *texts], chosen, "compare_line")
    return markup.right_group(muted("compare with"), choice)


def _actions(session: LiveSession) -> Iterator[Markup]:
    """The agents that the user plays come first."""
    acting = sorted(session.turns, key=lambda agent: agent not in session.played)
    names, pages = agent_names(acting), session.pages
    shown, paging = pages.window("acting", len(acting), AGENTS_AT_ONCE, "agents")
    labels = {agent: shorten(names[agent], 22) for agent in acting[shown.start : shown.stop]}
    widest = max((text_width(label, 14) for label in labels.values()), default=0)
    aligned = len(labels) > 1 and f"min-width: {widest + 4:.0f}px"
    for agent, label in labels.items():
        turn = session.turns[agent]
        ways = _options if isinstance(turn.space, spaces.Discrete) else _fields
        is_picked = agent in session.chosen or agent in session.drafts
        yield _line(
            tag("b", "epviz-live-label", label, style=aligned),
            ways(session, agent, turn),
            link("back to the policy's", "unpick", repr(agent)) * is_picked,
            _taking_over(session, agent),
            data_key="actions",
        )
    if not acting:
        game = session.game
        # A breakpoint's words take the place of the end's in the status line.
        why = _end_in_words(game) if game.halt and not game.can_step else "Nobody acts now."
        words = f"{why} Rewind to an earlier step, or go on to the next episode."
        yield _line(muted(words), data_key="actions")
    if len(acting) > 1:
        legend = _legend(session.turns[agent] for agent in labels)
        yield _line(paging, muted(_how_to_play(session)), legend, data_key="paging")


def _how_to_play(session: LiveSession) -> str:
    """Where several agents act, a click may only pick an action."""
    picked = session.chosen.keys() | session.drafts.keys()
    if ready := [agent for agent in session.turns if session.plays_at_once(agent)]:
        how = f"Choosing an action for {_name(ready[0])} plays the step."
    else:
        how = "Press Step to play." if picked else "Pick actions, then press Step."
    rest = " The policy chooses for the rest." * (len(picked) < len(session.turns))
    return f"{count(len(picked), 'action')} picked. " * bool(picked) + how + rest


def _taking_over(session: LiveSession, agent: Hashable) -> Markup:
    if len(session.agents) < 2:
        return Markup()
    hint = "You play this agent. After each of its moves, the policy answers for the others."
    text, command = f"play as {_name(agent)}", ("toggle_played", repr(agent))
    return markup.checkbox(text, agent in session.played, *command, kind="epviz-right", title=hint)


def _options(session: LiveSession, agent: Hashable, turn: Turn) -> Iterator[Markup]:
    """If one page cannot hold them, the policy's comes first and the masked ones last."""
    space: Any = turn.space
    start, size = int(space.start), int(space.n)
    masked = np.zeros(size, bool) if turn.mask is None else turn.mask == 0
    own = None if turn.choice is None else scalar(turn.choice.action)
    order = np.arange(size)
    if size > OPTIONS_AT_ONCE:
        order = np.lexsort((masked, order + start != own))
    key = f"options of {agent!r}"
    shown, paging = session.pages.window(key, size, OPTIONS_AT_ONCE, "actions")
    verb, mover = "Play" if session.plays_at_once(agent) else "Pick", session.mover(agent)
    for at in order[shown.start : shown.stop].tolist():
        action = start + at
        name = session.extras.action_names.option(mover, (), action) or str(action)
        marks = ["the policy's choice"] * (action == own) + ["masked"] * bool(masked[at])
        yield button(
            shorten(name, 20),
            *("pick", repr(agent), action),
            kind="epviz-button epviz-action"
            + " epviz-own" * (action == own)
            + " epviz-barred" * bool(masked[at]),
            active=agent in session.chosen and bool(session.chosen[agent] == action),
            title=f"{verb} {name}" + f": {', '.join(marks)}" * bool(marks),
        )
    if paging:
        yield _fields(session, agent, turn)
        yield paging
    elif own is not None and not start <= own < start + size:
        yield markup.bad(f"the policy's choice, {own:g}, is outside the space")
    elif len(session.turns) == 1:
        yield _legend([turn])


def _legend(turns: Iterable[Turn]) -> Markup:
    """What the marks on these agents' buttons mean."""
    turns = [turn for turn in turns if isinstance(turn.space, spaces.Discrete)]
    has_own = any(turn.choice is not None for turn in turns)
    has_masked = any(turn.mask is not None and not turn.mask.all() for turn in turns)
    own, masked = tag("span", "epviz-own", "policy's choice"), tag("span", "epviz-barred", "masked")
    return tag("span", "epviz-live-legend", own * has_own, masked * has_masked)


def _fields(session: LiveSession, agent: Hashable, turn: Turn) -> Markup:
    default: Any = None if turn.choice is None else turn.choice.action
    blanks, draft = list(blanks_of(turn.space, default)), session.drafts.get(agent, {})
    key = f"fields of {agent!r}"
    shown, paging = session.pages.window(key, len(blanks), FIELDS_AT_ONCE, "parts")
    fields = []
    for at in shown:
        blank = blanks[at]
        fields.append(
            markup.field(
                shorten(blank.name, 24),
                name=str(at),
                value=draft.get(str(at), blank.text),
                size=min(max(len(blank.text) + 1, 7), 60),
                placeholder=blank.expects if blank.default is None else "the policy's",
                title=blank.expects,
                autocomplete="off",
                spellcheck="false",
            )
        )
    is_masked = forbids(turn.space, turn.mask, session.chosen.get(agent, default))
    return (
        tag(
            "form",
            "epviz-live-fields",
            fields,
            markup.submit("Play" if session.plays_at_once(agent) else "Pick"),
            muted(blanks[0].expects) if len(blanks) == 1 else None,
            bold("picked") * (agent in session.chosen),
            markup.bad("masked") * is_masked,
            draft=("type_action", repr(agent)),
            submit=("pick_typed", repr(agent)),
            data_key=key,
        )
        + paging
    )
