"""The sandbox's HTML: the cells to click, and beneath them what each chunk holds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any

from markupsafe import Markup

from epviz.course.script import (
    ACTION_BASE,
    MAX_AGENTS,
    MAX_STEPS,
    TERMINATED,
    Problem,
    Script,
    Square,
    chunks_of,
    play,
)
from epviz.engine import MultiAgentEpisode
from epviz.engine.view import ChunkView
from epviz.report import markup
from epviz.report.markup import Content, bold, button, tag
from epviz.wording import shorten

_PARTS = {"observes": "observes", "reward": "is paid", "end": "ends"}
_group = partial(tag, "div", "epviz-group")
_HELP = (
    "Click a cell to change it, and again for its next value. T is terminated, X truncated. An "
    f"observation is its env step, and the agent answers it at once with action {ACTION_BASE} + "
    "that step. In the time maps, S is a step without an observation, and hatching is lookback. "
    "A dashed circle repeats the last observation of an agent that was terminated while waiting."
)
_EARLY = (
    "Rewards up to an agent's first observation belong to no action. They add up in "
    "the hanging begin, even those paid within the chunk, and never appear in a hanging end."
)


def grid(script: Script) -> Markup:
    episode, problems = play(script)
    head = (tag("td", "", bold(str(t))) for t in range(script.steps + 1))
    rows = [_row("", "env step", head), _cut_row(script, len(episode))]
    for index, agent in enumerate(script.rows):
        rows += _agent_rows(script, index, agent, problems)
    chunks = chunks_of(script, episode)
    for number, chunk in enumerate(chunks, 1):
        rows += _chunk_rows(script, number, chunk)
    early = any(held.action is None for chunk in chunks for held in chunk.hanging_begin.values())
    notes = (tag("p", "sb-muted", text) for text in [_EARLY] * early + [_HELP])
    return markup.join(tag("div", "epviz-scroll", tag("table", "", rows)), notes)


def _named(text: str, name: str, *do: Any, kind: str = "", enabled: bool = True) -> Markup:
    """A button whose text says too little."""
    return button(
        text, *do, kind=f"epviz-button {kind}", enabled=enabled, aria_label=name, title=name
    )


def toolbar(script: Script, can_undo: bool) -> Markup:
    """Its commands say by how much, and not to what, so that every quick click counts."""
    steps, lookback = script.steps, script.lookback
    free = set(range(1, len(play(script)[0]))) - set(script.cuts)
    return tag(
        "div",
        "epviz-bar epviz-navigation",
        _group(
            button("+ step", "steps", 1, enabled=steps < MAX_STEPS),
            button("− step", "steps", -1, enabled=steps > 1),
        ),
        _group(
            button("+ agent", "add_agent", enabled=len(script.rows) < MAX_AGENTS),
            button("+ cut", "add_cut", enabled=bool(free)),
        ),
        _group(
            markup.muted("lookback"),
            _named("−", "Less lookback", "lookback", -1, enabled=lookback > 0),
            bold(str(lookback)),
            _named("+", "More lookback", "lookback", 1, enabled=lookback < MAX_STEPS),
        ),
        _group(
            button("Undo", "undo", enabled=can_undo),
            button("Start over", "reset", enabled=can_undo),
        ),
    )


def _row(
    name: Content, left: str, cells: Iterable[Markup], right: str = "", kind: str = ""
) -> Markup:
    return tag(
        "tr",
        kind,
        tag("th", "", name),
        tag("td", "sb-left", left),
        cells,
        tag("td", "sb-right", right),
    )


def _name(agent: Hashable) -> Markup:
    """A long one is cut short, and shown whole on hover."""
    short = shorten(str(agent), 24)
    return tag("span", "", short, title=short != str(agent) and str(agent))


def _td(script: Script, env_t: int, content: str, kind: str = "") -> Markup:
    return tag("td", f"sb-cell {kind}{' sb-cut' * (env_t in script.cuts)}", content)


def _cut_row(script: Script, played: int) -> Markup:
    def scissors(t: int) -> str:
        if t in script.cuts:
            return _named("✂", f"Remove the cut at {t}", "cut", t, kind="sb-scissors")
        return _named("", f"Cut at {t}", "cut", t) if 0 < t < played else ""

    return _row("", "cut", (_td(script, t, scissors(t)) for t in range(script.steps + 1)))


def _mark(cell: Square, part: str) -> tuple[str, str]:
    """A button's text and class."""
    if part == "observes" and cell.observes:
        return "●", "sb-seen"
    if part == "reward" and cell.reward is not None:
        return f"{cell.reward:+.15g}".replace("-", "−"), "sb-loss" if cell.reward < 0 else "sb-gain"
    if part == "end" and cell.end:
        return cell.end, "sb-terminated" if cell.end == TERMINATED else "sb-truncated"
    return "", ""


def _agent_rows(
    script: Script, index: int, agent: Hashable, problems: list[Problem]
) -> Iterator[Markup]:
    own = [problem for problem in problems if problem.agent == agent]
    bad, name = {problem.env_t for problem in own}, shorten(str(agent), 24)
    others = len(script.rows) > 1
    remove = _named("×", f"Remove {name}", "remove", repr(agent), kind="sb-remove", enabled=others)
    for part, verb in _PARTS.items():
        cells, first = [], part == "observes"
        for t, cell in enumerate(script.rows[agent]):
            text, kind = _mark(cell, part)
            control = _named(text, f"{name} {verb} at {t}", part, index, t, kind=kind)
            cells.append(_td(script, t, control if t or first else "", "sb-bad" * (t in bad)))
        yield _row((_name(agent) + remove) * first, verb, cells, kind="sb-first" * first)
    if own:
        said, *rest = (tag("div", "", problem.message) for problem in own)
        more = markup.fold(f"problems {index}", f"{len(rest)} more", rest) if rest else None
        box = tag(
            "div", "sb-problem", bold("This breaks the env protocol."), said, more, role="alert"
        )
        yield tag("tr", "sb-problems", tag("td", "", box, colspan=script.steps + 4))


def _cache(hanging: Any, edge: str) -> Markup:
    if hanging is None:
        return tag("span", "", "–", data_cache=edge)
    action = "no action" if hanging.action is None else f"action {hanging.action}"
    parts = tag("span", "", action, " ·"), " ", tag("span", "", f"reward {hanging.reward:.15g}")
    return tag("span", "sb-hanging", parts, data_cache=edge)


def _why_unmapped(chunk: MultiAgentEpisode, agent: Hashable) -> str:
    if (life := ChunkView(chunk).agents.get(agent)) is None or not life.held:
        return "none: it has not observed yet" if life and life.end is None else ""
    return "none: its first observation is its last" if life.held == range(1) else ""


def _chunk_rows(script: Script, number: int, chunk: MultiAgentEpisode) -> Iterator[Markup]:
    start, stop = chunk.env_t_started, chunk.env_t
    title = tag("td", "", f"time map, env steps {start} to {stop}", colspan=script.steps + 1)
    yield _row(f"Chunk {number}", "hanging begin", [title], "hanging end", "sb-first sb-title")
    for agent in script.rows:
        entries = chunk.env_t_to_agent_t[agent].data if agent in chunk.agent_ids else []
        by_step = dict(enumerate(entries, stop + 1 - len(entries)))
        cells = []
        for t in range(script.steps + 1):
            entry = by_step.get(t, "")
            repeat = "" if script.rows[agent][t].observes else " sb-repeat"
            html = tag("span", f"sb-step{repeat}", str(entry)) if type(entry) is int else entry
            kind = "" if t not in by_step else "sb-map sb-lookback" if t < start else "sb-map"
            cells.append(_td(script, t, html, kind))
        if not entries and (why := _why_unmapped(chunk, agent)):
            cells = [tag("td", "sb-map", why, colspan=script.steps + 1)]
        begin = _cache(chunk.hanging_begin.get(agent), "begin")
        end = _cache(chunk.hanging_end.get(agent), "end")
        yield _row(_name(agent), begin, cells, end, "sb-result")
