"""The two rows of controls above the timeline."""

from __future__ import annotations

from collections.abc import Callable
from html import escape

import ipywidgets as w

from epviz.debugger import gestures
from epviz.debugger.diagnosis import Diagnosis
from epviz.debugger.panels import Act
from epviz.debugger.parts import bar, button, group, on_value, set_visible
from epviz.debugger.state import State
from epviz.drawing.briefs import number
from epviz.drawing.lanes import Lanes
from epviz.io.errors import LoadError
from epviz.sources import Summary
from epviz.wording import count, shorten

EPISODES_LISTED = 50
MAX_LOOKBACK = 10**9


class EpisodePicker:
    """Lists only the episodes around the open one, so that the others need not be read."""

    def __init__(self, act: Act) -> None:
        self.back = button(act, "◀", "Previous episode ([)", gestures.KEYS["["])
        self.forward = button(act, "▶", "Next episode (])", gestures.KEYS["]"])
        self.menu = w.Dropdown()
        self.number = w.BoundedIntText(1, min=1, max=1, tooltip="Go to an episode by its number")
        on_value(self.menu, act, State.open)
        on_value(self.number, act, lambda state, number: state.open(number - 1))
        self.widget = group(self.back, self.menu, self.forward, self.number)
        self._listed: tuple[object, tuple[int, ...]] | None = None

    def refresh(self, state: State) -> None:
        total = len(state.episodes)
        position = state.position
        first = position - position % EPISODES_LISTED
        page = (*state.order[max(first - 1, 0) : first + EPISODES_LISTED + 1], state.counts is None)
        if self._listed != (state.episodes, page):
            self._listed = (state.episodes, page)
            self.menu.options = [(self._label(state, i), i) for i in page[:-1]]
        self.menu.value = state.episode
        self.number.max, self.number.value = total, state.episode + 1
        self.back.disabled, self.forward.disabled = position == 0, position == total - 1
        set_visible(self.number, total > EPISODES_LISTED)
        for arrow in (self.back, self.forward):
            set_visible(arrow, total > 1)

    @staticmethod
    def _label(state: State, index: int) -> str:
        head = f"episode {index + 1:,} of {len(state.episodes):,}"
        try:
            summary: Summary = state.episodes.summary(index)
        except Exception as error:  # One odd episode must not hide the others.
            return f"{head} · {shorten(str(error), 40)}"
        id_ = summary.id[:6] if len(summary.id) == 32 else shorten(summary.id, 20)
        label = f"{head} · {id_} · {count(summary.steps, 'step')}"
        repeats = f" · {count(summary.repeats, 'repeat')}" if summary.repeats else ""
        label += f" · return {number(summary.total_reward)}{repeats}"
        if state.counts is not None:
            errors, others = state.counts[index]
            label += f" · {count(errors, 'error') if errors else count(others, 'finding')}"
        return label


class AgentFilter:
    """A list that drops down from a button. Its values are positions, as ids can be anything."""

    def __init__(self, act: Act) -> None:
        self.toggle = w.ToggleButton(tooltip="Choose the agents to show")
        self.menu = w.SelectMultiple()
        self.everyone = button(act, "Show all", "Show every agent", self._show_all)
        hint = w.Label("Ctrl or Shift picks several.")
        popover = w.VBox([self.menu, hint, self.everyone]).add_class("epviz-popover")
        set_visible(popover, False)
        self.toggle.observe(lambda event: set_visible(popover, event["new"]), "value")
        on_value(self.menu, act, self._choose)
        self.widget = group(self.toggle, popover)
        self._lanes: Lanes | None = None

    def _show_all(self, state: State) -> None:
        state.filter(None)
        self.toggle.value = False

    @staticmethod
    def _choose(state: State, positions: tuple[int, ...]) -> None:
        agents = list(state.lanes.names)
        state.filter([agents[position] for position in positions])

    def refresh(self, state: State) -> None:
        names, chosen = state.lanes.names, set(state.view.agents or ())
        if self._lanes is not state.lanes:
            self._lanes = state.lanes
            self.menu.options = [(name, i) for i, name in enumerate(names.values())]
            self.menu.rows = min(len(names) + 1, 10)
        self.menu.value = [i for i, agent in enumerate(names) if agent in chosen] if chosen else []
        which = f"{len(chosen):,} of {len(names):,}" if chosen else "all"
        self.toggle.description = f"agents: {which} ▾"


def _problems(problems: list[LoadError]) -> str:
    if not problems:
        return ""
    lines = "".join(f"<div>{escape(str(problem))}</div>" for problem in problems[:100])
    more = f"<div>… and {len(problems) - 100:,} more</div>" if problems[100:] else ""
    title = f"{count(len(problems), 'file')} could not be read"
    return f'<details class="epviz-error"><summary>{title}</summary>{lines}{more}</details>'


class FindingControls:
    """A badge that counts the open episode's findings, and a switch that sorts by them."""

    def __init__(self, act: Act, diagnosis: Diagnosis, open_panel: Callable[[], object]) -> None:
        self._diagnosis = diagnosis
        self.badge = w.Button(tooltip="Open the Findings panel").add_class("epviz-badge")
        self.badge.on_click(lambda _: open_panel())
        self.sort = w.ToggleButton(
            description="Sort by findings", tooltip="Check every episode, and list the worst first"
        )
        self.progress = w.IntProgress(layout={"width": "120px", "display": "none"})
        on_value(self.sort, act, self._sort)

    def _sort(self, state: State, wanted: bool) -> None:
        if not wanted:
            state.sort(None)
            return
        total = self.progress.max = len(state.episodes)

        def advance(done: int) -> None:
            if done % (total // 100 + 1) == 0:
                self.progress.value = done

        set_visible(self.progress, True)
        try:
            state.sort(self._diagnosis.counts(state.episodes, advance))
        finally:
            set_visible(self.progress, False)

    def refresh(self, state: State) -> None:
        findings = self._diagnosis.findings or []
        self.badge.description = count(len(findings), "finding")
        errors = any(finding.severity == "error" for finding in findings)
        (self.badge.add_class if errors else self.badge.remove_class)("epviz-errors")
        set_visible(self.badge, bool(findings))
        self.sort.value = state.counts is not None
        set_visible(self.sort, len(state.episodes) > 1)


class Controls:
    def __init__(
        self,
        act: Act,
        play: Callable[[State], object],
        reload: Callable[[State], object],
        findings: FindingControls,
    ) -> None:
        def key(label: str, tooltip: str, name: str) -> w.Button:
            return button(act, label, tooltip, gestures.KEYS[name])

        self.picker, self.agents = EpisodePicker(act), AgentFilter(act)
        self.reload = button(act, "↻ Refresh", "Read the files again, for new episodes", reload)
        self.problems, self.findings = w.HTML(), findings
        self.export = w.Button(description="Export", tooltip="Write an offline HTML report of this")
        self.earlier = key("«", "Earlier steps (Page Up)", "PageUp")
        self.later = key("»", "Later steps (Page Down)", "PageDown")
        self.zoom_out = key("−", "Zoom out (-)", "-")
        self.zoom_in = key("+", "Zoom in, to the selection if there is one (+)", "+")
        self.fit = key("Fit", "Show all steps (0)", "0")
        self.help = w.ToggleButton(description="?", tooltip="Marks, mouse and keys (?)")
        zoom = group(
            w.Label("zoom").add_class("epviz-roomy"),
            self.zoom_out,
            self.zoom_in,
            self.fit,
            self.earlier,
            self.later,
        ).add_class("epviz-right")

        self.play = button(act, "▶ Play", "Play or pause (Space)", play)
        self.play.layout.min_width = "76px"
        self.lookback = w.BoundedIntText(
            1, min=0, max=MAX_LOOKBACK, tooltip="Env steps of lookback for slices and cuts"
        )
        on_value(self.lookback, act, lambda state, steps: setattr(state, "lookback", steps))
        self.undo, self.redo = key("Undo", "Undo (U)", "u"), key("Redo", "Redo (R)", "r")
        self.account = w.HTML().add_class("epviz-right").add_class("epviz-account")
        stepping = group(
            key("‹ step", "One env step back (←)", "ArrowLeft"),
            self.play,
            key("step ›", "One env step on (→)", "ArrowRight"),
        )
        editing = group(
            key("Slice selection", "Keep only the selected steps (S)", "s"),
            key("Cut at cursor", "Split the chunk as an env runner would (C)", "c"),
            key("Concat", "Join the selected chunks, or all of them (J)", "j"),
            w.Label("lookback"),
            self.lookback,
        )
        self.sorting = group(findings.sort, findings.progress, self.reload)
        browsing = (
            self.picker.widget,
            self.sorting,
            self.agents.widget,
            zoom,
            group(findings.badge, self.export, self.help),
        )
        history = group(self.undo, self.redo)
        bars = bar(bar(*browsing), bar(stepping, editing, history, self.account))
        self.rows = [bars, self.problems]

    def refresh(self, state: State, playing: bool, files: bool) -> None:
        view = state.view
        set_visible(self.reload, files)
        set_visible(self.sorting, files or len(state.episodes) > 1)
        self.problems.value = _problems(state.episodes.problems)
        set_visible(self.problems, bool(self.problems.value))
        self.picker.refresh(state)
        self.findings.refresh(state)
        self.agents.refresh(state)
        self.earlier.disabled = view.start <= state.lanes.start
        self.later.disabled = view.stop >= state.lanes.stop
        self.zoom_out.disabled = self.fit.disabled = self.earlier.disabled and self.later.disabled
        self.play.description = "❚❚ Pause" if playing else "▶ Play"
        self.lookback.value = state.lookback
        self.undo.disabled, self.redo.disabled = not state.history.done, not state.history.undone
        text, balanced = state.account
        style, sign = {None: ("muted", ""), True: ("good", "✓ "), False: ("bad", "✗ ")}[balanced]
        self.account.value = f'<span class="epviz-{style}">{sign}{escape(text)}</span>'
