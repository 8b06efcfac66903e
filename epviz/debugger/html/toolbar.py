"""The controls above the timeline: two rows, and a third for long or crowded episodes."""

from __future__ import annotations

from functools import partial
from typing import Any

from markupsafe import Markup

from epviz.checks.suite import check_stops
from epviz.debugger.session import Session
from epviz.debugger.session.state import State
from epviz.drawing import overview
from epviz.drawing.briefs import number
from epviz.report import markup
from epviz.report.markup import join, muted, tag
from epviz.sources import is_path
from epviz.wording import count, shorten

EPISODES_LISTED = 50
FEW_AGENTS = 8
MAX_PROBLEMS = 100

_bar = partial(tag, "div", "epviz-bar")
_group = partial(tag, "div", "epviz-group")
_right = partial(tag, "div", "epviz-group epviz-right")


def _button(text: str, title: str, *do: Any, **more: Any) -> Markup:
    return markup.button(text, *do, title=title, **more)


def toolbar(session: Session) -> Markup:
    return join(
        _browsing(session), _editing(session), _problems(session.state), _stops(session.state)
    )


def _browsing(session: Session) -> Markup:
    state, findings = session.state, session.diagnosis.findings or ()
    several, is_sorted = len(state.episodes) > 1, state.counts is not None
    shown = state.episodes, state.episode, is_sorted
    worst_first = "Check every episode, and list the worst first"
    has_error = any(finding.severity == "error" for finding in findings)
    kind = "epviz-button epviz-badge" + " epviz-errors" * has_error
    found = count(len(findings), "finding")
    helping = session.popup == "help"
    return _bar(
        session.memo("picker", shown, lambda: _picker(session)),
        _agents(session),
        _find_box(session),
        _group(
            _button("Sort by findings", worst_first, "sort", active=is_sorted) * several,
            _button("↻ Refresh", "Read the files again", "reload") * is_path(state.source),
        ),
        _right(
            _button(found, "List the findings", "tab", "Findings", kind=kind) * bool(findings),
            _button("Export", "Write an offline HTML report of this", "export"),
            _button("?", "Marks, mouse and keys (?)", "toggle", "help", active=helping),
        ),
    )


def _picker(session: Session) -> Markup:
    """It lists only the episodes around the open one, so that the others need not be read."""
    state = session.state
    total, position = len(state.episodes), state.position
    first = position - position % EPISODES_LISTED
    listed = state.order[max(first - 1, 0) : first + EPISODES_LISTED + 1]
    options = ((index, _label(state, index), index == state.episode) for index in listed)
    by_number = {"value": state.episode + 1, "min": 1, "max": total, "change": ("open_number",)}
    return tag(
        "div",
        "epviz-group epviz-picker",
        _button("◀", "Previous episode ([)", "turn_episode", -1, enabled=position > 0)
        * (total > 1),
        markup.select("episode", options, "open"),
        _button("▶", "Next episode (])", "turn_episode", 1, enabled=position < total - 1)
        * (total > 1),
        tag("input", type="number", title="Go to an episode by its number", **by_number)
        * (total > EPISODES_LISTED),
    )


def _label(state: State, index: int) -> str:
    head = f"episode {index + 1:,} of {len(state.episodes):,}"
    try:
        summary = state.episodes.summary(index)
    except Exception as error:  # One odd episode must not hide the others.
        return f"{head} · {shorten(str(error), 40)}"
    id_ = summary.id[:6] if len(summary.id) == 32 else shorten(summary.id, 20)
    parts = [head, id_, count(summary.steps, "step"), f"return {number(summary.total_reward)}"]
    parts += [count(summary.repeats, "repeat")] if summary.repeats else []
    if state.counts is not None:
        errors, others = state.counts[index]
        parts.append(count(errors, "error") if errors else count(others, "finding"))
    return " · ".join(parts)


def _agents(session: Session) -> Markup:
    names, chosen = session.state.lanes.names, set(session.state.view.agents or ())
    text = f"agents: {len(chosen):,} of {len(names):,} ▾" if chosen else "agents ▾"
    is_open = session.popup == "agents"
    toggle = _button(text, "Choose the agents to show", "toggle", "agents", active=is_open)
    if not is_open:
        return _group(toggle)
    options = ((i, name, agent in chosen) for i, (agent, name) in enumerate(names.items()))
    size = min(len(names) + 1, 10)
    menu = markup.select("agents", options, "show_agents", multiple=True, size=size)
    everyone = _button("Show all", "Show every agent", "show_all_agents")
    hint = muted("Ctrl or Shift picks several.")
    return _group(toggle, tag("div", "epviz-popover", menu, hint, everyone))


def _find_box(session: Session) -> Markup:
    box = {"name": "rule", "value": session.search.text, "placeholder": "find: reward < 0"}
    hint = "Go to the next step that matches, across episodes (Enter). The ? has examples."
    return tag(
        "form",
        "epviz-joined epviz-find",
        tag("input", title=hint, aria_label="find", autocomplete="off", spellcheck="false", **box),
        _button("‹", "Previous match (Shift+N)", "find", -1),
        _button("›", "Next match (N)", "find", 1),
        draft=("type_rule",),
        submit=("find", 1),
    )


def _editing(session: Session) -> Markup:
    state, history = session.state, session.state.history
    text, balanced = session.balance
    style, sign = {None: ("muted", ""), True: ("good", "✓ "), False: ("bad", "✗ ")}[balanced]
    play = "❚❚ Pause" if session.playing else "▶ Play"
    lookback = {"value": state.lookback, "title": "Env steps of lookback for slices and cuts"}
    if state.bad_lookback is not None:
        lookback |= {"value": state.bad_lookback, "aria_invalid": "true"}
    return _bar(
        _group(
            _button("‹", "One env step back (←)", "step", -1),
            _button(play, "Play or pause (Space)", "play", kind="epviz-button epviz-play"),
            _button("›", "One env step on (→)", "step", 1),
        ),
        _group(
            _button("Slice", "Keep only the selected steps (S)", "slice"),
            _button("Cut", "Split the chunk at the cursor, as an env runner would (C)", "cut"),
            _button("Concat", "Join the selected chunks, or all of them (J)", "concat"),
            markup.field("lookback", type="number", min=0, change=("lookback",), **lookback),
        ),
        _group(
            _button("Undo", "Undo (U)", "undo", enabled=bool(history.done)),
            _button("Redo", "Redo (R)", "redo", enabled=bool(history.undone)),
        ),
        tag("div", f"epviz-account epviz-{style}" + " epviz-long" * (len(text) > 56), sign, text),
        _group(
            _button("−", "Zoom out (-)", "zoom", 2, enabled=not state.shows_all()),
            _button("+", "Zoom in, to the selection if there is one (+)", "zoom_in"),
            _button("Fit", "Show all steps (0)", "fit", enabled=not state.shows_all()),
        ),
    )


def _problems(state: State) -> Markup:
    if not (problems := state.episodes.problems):
        return Markup()
    lines = [str(problem) for problem in problems[:MAX_PROBLEMS]]
    lines += [f"… and {len(problems) - MAX_PROBLEMS:,} more"] if problems[MAX_PROBLEMS:] else []
    title = f"{count(len(problems), 'file')} could not be read"
    return tag("div", "epviz-error", markup.fold("problems", title, "\n".join(lines)))


def _stops(state: State) -> Markup:
    theirs = () if state.others is None else state.others.stops
    if not (stops := check_stops(dict.fromkeys([*state.episodes.stops, *theirs]))):
        return Markup()
    title = "capture-stopped: the capture does not hold the whole run"
    lines = [f"{stop.message} Fix: {stop.fix}" for stop in stops[:MAX_PROBLEMS]]
    return tag("div", "epviz-error", markup.fold("stops", title, "\n".join(lines)))


def navigation(session: Session) -> Markup:
    """Jumps, and the search, grouping and pages of lanes. A small episode does without."""
    lanes, view, layout = session.state.lanes, session.state.view, session.layout
    paged = layout.lane_count > view.page_size
    crowded = paged or len(lanes.names) > FEW_AGENTS or bool(view.search) or view.grouped
    if not (crowded or overview.is_needed(lanes, layout)):
        return Markup()
    jumps = (
        tag(
            "div",
            "epviz-joined",
            _button("‹", f"Previous {noun} (Shift+{key})", f"to_{noun}", -1),
            _button(f"{noun} ›", f"Next {noun} ({key})", f"to_{noun}", 1),
        )
        for noun, key in (("reward", "W"), ("gap", "G"), ("finding", "F"))
    )
    pan = _right(
        _button("«", "Earlier steps (Page Up)", "pan", -0.8, enabled=view.start > lanes.start),
        _button("»", "Later steps (Page Down)", "pan", 0.8, enabled=view.stop < lanes.stop),
    )
    tools = _lane_tools(session) if crowded else None
    return tag("div", "epviz-bar epviz-navigation", _group(muted("jump to"), jumps), tools, pan)


def _lane_tools(session: Session) -> Markup:
    view, layout = session.state.view, session.layout
    total, first = layout.lane_count, layout.page * view.page_size
    last, paged = first + len(layout.rows), total > view.page_size
    hint = "Find agent or module"
    return _group(
        tag("input", "epviz-search", placeholder=hint, value=view.search, type_in=("search",)),
        _button("By module", "Group the lanes by module", "group", active=view.grouped)
        * (view.grouped or len(session.state.lanes.modules) > 1),
        _button("▲", "Earlier lanes (Shift+↑)", "turn_page", -1, enabled=first > 0) * paged,
        _button("▼", "Later lanes (Shift+↓)", "turn_page", 1, enabled=last < total) * paged,
        muted(f"lanes {first + 1:,}–{last:,} of {total:,}" if total else "no lanes"),
    )
