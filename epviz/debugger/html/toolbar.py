"""The controls at the top: a row for a run, and for an episode two, or three if it is large."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from markupsafe import Markup

from epviz.checks.findings import is_without_rllib
from epviz.checks.suite import check_stops
from epviz.debugger.html.picker import picker
from epviz.debugger.session import Session
from epviz.drawing import overview
from epviz.drawing.signals import chosen_signals, offered_signals
from epviz.report import markup
from epviz.report.markup import group, join, muted, right_group, tag
from epviz.report.run_overview import size_in_words
from epviz.sources import Episodes, is_path
from epviz.wording import count, shorten

FEW_AGENTS = 8
MAX_PROBLEMS = 100

_bar = partial(tag, "div", "epviz-bar")


def _button(text: str, title: str, *do: Any, **more: Any) -> Markup:
    return markup.button(text, *do, title=title, **more)


def toolbar(session: Session) -> Markup:
    episodes = session.whole.episodes
    others = session.state.others if session.has_episode else None
    rows = [_of_run(session)] if session.on_run else [_browsing(session), _editing(session)]
    about_files = _problems(episodes), _file_notes(episodes), _stops(episodes, others)
    return join(rows, _checking(session), about_files)


def _switch(session: Session) -> Markup:
    """A single episode in memory has no run to show."""
    whole, on_run = session.whole, session.on_run
    if not (on_run or len(whole.episodes) > 1 or is_path(whole.source)):
        return Markup()
    hint = "The whole run: findings, charts and list"
    run = _button(session.name_of_whole, hint, "show_run", active=on_run)
    one = {"active": not on_run, "enabled": session.has_episode}
    return tag("div", "epviz-joined", run, _button("Episode", "One episode", "show_episode", **one))


def _ending(session: Session) -> Markup:
    helping = session.popup == "help"
    return join(
        _button("Export", "Write an offline HTML report of this", "export"),
        _button("?", "Marks, mouse and keys (?)", "toggle", "help", active=helping),
    )


def _reading(session: Session) -> Markup:
    if session.whole.following:
        return _button("● Following", "Stop keeping up", "toggle_following", active=True)
    refresh = "↻ Refresh" if session.on_run else "↻"
    return join(
        _button(refresh, "Read the files again", "reload", aria_label="↻ Refresh"),
        _button("Follow", "Keep up with training", "toggle_following") * session.on_run,
    ) * is_path(session.whole.source)


def _of_run(session: Session) -> Markup:
    whole, facts = session.whole, session.whole.facts
    name, trials = whole.episodes.name, [None, *facts.trials]
    about = [size_in_words(facts)] + [shorten(name, 36)] * is_path(whole.source)
    texts = ["all trials", *(f"trial {shorten(trial, 40)}" for trial in facts.trials)]
    chosen = trials.index(whole.filter.trial) if whole.filter.trial in trials else 0
    choice = markup.choice("trial", texts, chosen, "choose_trial")
    return _bar(
        _switch(session),
        tag("div", "epviz-about epviz-muted", " · ".join(about), title=f"{about[0]} · {name}"),
        _progress(session),
        right_group(
            tag("div", "epviz-trials", choice) * (len(trials) > 2 or bool(whole.filter.trial)),
            _reading(session),
            _ending(session),
        ),
    )


def _progress(session: Session) -> Markup:
    whole = session.whole
    done, total = whole.survey.progress if whole.survey else (0, len(whole.episodes))
    if whole.is_complete or (whole.survey and whole.survey.error):
        return Markup()
    bar = tag("progress", value=done, max=max(total, 1))
    return tag("div", "epviz-group epviz-progress", bar, muted(f"checked {done:,} of {total:,}"))


def _checking(session: Session) -> Markup:
    whole, survey = session.whole, session.whole.survey
    if survey is not None and survey.error is not None:
        return markup.failure("Checking the run has stopped", survey.error)
    notes = [survey.trouble] if survey is not None else []
    if whole.following and not len(whole.episodes):
        notes.insert(0, "Waiting for the first episode.")
    return markup.note(" ".join(notes)) * any(notes)


def _browsing(session: Session) -> Markup:
    findings = session.diagnosis.findings or ()
    has_error = any(finding.severity == "error" for finding in findings)
    kind = "epviz-button epviz-badge" + " epviz-errors" * has_error
    found = count(len(findings), "finding")
    return tag(
        "div",
        "epviz-bar epviz-wrapping",
        _switch(session),
        picker(session),
        _agents(session),
        _signals(session),
        _find_box(session),
        right_group(
            _button(found, "List the findings", "tab", "Findings", kind=kind) * bool(findings),
            _reading(session),
            _ending(session),
        ),
    )


def _agents(session: Session) -> Markup:
    names, chosen = session.state.lanes.names, set(session.state.view.agents or ())
    text = f"agents: {len(chosen):,} of {len(names):,} ▾" if chosen else "agents ▾"
    is_open = session.popup == "agents"
    toggle = _button(text, "Choose the agents to show", "toggle", "agents", active=is_open)
    if not is_open:
        return group(toggle)
    options = ((i, name, agent in chosen) for i, (agent, name) in enumerate(names.items()))
    size = min(len(names) + 1, 10)
    menu = markup.select("agents", options, "show_agents", multiple=True, size=size)
    everyone = _button("Show all", "Show every agent", "show_all_agents")
    hint = muted("Ctrl or Shift picks several.")
    return group(toggle, tag("div", "epviz-popover", menu, hint, everyone))


def _signals(session: Session) -> Markup:
    lanes, extras, is_open = session.state.lanes, session.extras, session.popup == "signals"
    hint = "Choose the rows under each lane"
    toggle = _button("signals ▾", hint, "toggle", "signals", active=is_open)
    if not is_open:
        return group(toggle)
    chosen, on_page = chosen_signals(lanes, extras), [row.lane for row in session.layout.rows]
    offered = session.memo("signals", on_page, lambda: offered_signals(lanes, extras, on_page))
    options = (
        markup.checkbox(
            (shorten(name, 40), muted(" not in this episode") * (name not in offered)),
            name in chosen,
            *("toggle_signal", name),
        )
        for name in dict.fromkeys([*offered, *chosen])
    )
    known = lanes.learnings[0].discount((None, None))
    fields = (
        markup.field(
            name,
            size=5,
            value="" if asked is None else asked,
            placeholder=f"{usual:.6g}" + "?" * (name in known.assumed),
            change=("set_discount", name == "lambda"),
        )
        for name, asked, usual in zip(("gamma", "lambda"), extras.asked, known, strict=False)
    )
    ending = muted("For values and advantages, capture the Learner or record the output vf_preds.")
    if is_without_rllib(lanes.own[0]):
        ending = muted("For values and advantages, give the policy's output vf_preds.")
    if "advantage" in offered:
        ending = join(muted("For computed advantages:"), group(fields))
    menu = tag("div", "epviz-options", options)
    return group(toggle, tag("div", "epviz-popover epviz-signals", menu, ending))


def _find_box(session: Session) -> Markup:
    box = {"name": "rule", "value": session.search.text, "placeholder": "find: reward < 0"}
    hint = "Go to the next step that matches, across episodes (Enter). The ? has examples."
    return tag(
        "form",
        "epviz-joined epviz-find",
        tag("input", title=hint, aria_label="find", autocomplete="off", spellcheck="false", **box),
        _button("‹", "Previous match (Shift+N)", "find", -1, aria_label="Previous match"),
        _button("›", "Next match (N)", "find", 1, aria_label="Next match"),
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
        group(
            _button("‹", "One env step back (←)", "step", -1),
            _button(play, "Play or pause (Space)", "play", kind="epviz-button epviz-play"),
            _button("›", "One env step on (→)", "step", 1),
        ),
        group(
            _button("Slice", "Keep only the selected steps (S)", "slice"),
            _button("Cut", "Split the chunk at the cursor, as an env runner would (C)", "cut"),
            _button("Concat", "Join the selected chunks, or all of them (J)", "concat"),
            markup.field("lookback", type="number", min=0, change=("lookback",), **lookback),
        ),
        group(
            _button("Undo", "Undo (U)", "undo", enabled=bool(history.done)),
            _button("Redo", "Redo (R)", "redo", enabled=bool(history.undone)),
        ),
        tag("div", f"epviz-account epviz-{style}" + " epviz-long" * (len(text) > 56), sign, text),
        group(
            _button("−", "Zoom out (-)", "zoom", 2, enabled=not state.shows_all()),
            _button("+", "Zoom in, to the selection if there is one (+)", "zoom_in"),
            _button("Fit", "Show all steps (0)", "fit", enabled=not state.shows_all()),
        ),
    )


def _problems(episodes: Episodes) -> Markup:
    if not (problems := episodes.problems):
        return Markup()
    title = f"{count(len(problems), 'file')} could not be read"
    return tag("div", "epviz-error", markup.fold("problems", title, "\n".join(_first(problems))))


def _file_notes(episodes: Episodes) -> Markup:
    if not (notes := episodes.notes):
        return Markup()
    title = f"{count(len(notes), 'note')} on how the files were read"
    return tag(
        "div", "epviz-note", markup.fold("notes", title, map(markup.paragraph, _first(notes)))
    )


def _first(remarks: Sequence[object]) -> list[str]:
    rest = len(remarks[MAX_PROBLEMS:])
    return [*map(str, remarks[:MAX_PROBLEMS]), *[f"… and {rest:,} more"] * bool(rest)]


def _stops(episodes: Episodes, others: Episodes | None) -> Markup:
    theirs = () if others is None else others.stops
    if not (stops := check_stops(dict.fromkeys([*episodes.stops, *theirs]))):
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
    pan = right_group(
        _button("«", "Earlier steps (Page Up)", "pan", -0.8, enabled=view.start > lanes.start),
        _button("»", "Later steps (Page Down)", "pan", 0.8, enabled=view.stop < lanes.stop),
    )
    tools = _lane_tools(session) if crowded else None
    return tag("div", "epviz-bar epviz-navigation", group(muted("jump to"), jumps), tools, pan)


def _lane_tools(session: Session) -> Markup:
    view, layout = session.state.view, session.layout
    total, first = layout.lane_count, layout.page * view.page_size
    last, paged = first + len(layout.rows), total > view.page_size
    hint = "Find agent or module"
    return group(
        tag("input", "epviz-search", placeholder=hint, value=view.search, type_in=("search",)),
        _button("By module", "Group the lanes by module", "group", active=view.grouped)
        * (view.grouped or len(session.state.lanes.modules) > 1),
        _button("▲", "Earlier lanes (Shift+↑)", "turn_page", -1, enabled=first > 0) * paged,
        _button("▼", "Later lanes (Shift+↓)", "turn_page", 1, enabled=last < total) * paged,
        muted(f"lanes {first + 1:,}–{last:,} of {total:,}" if total else "no lanes"),
    )
