"""The sandbox's HTML: the cells to click, and beneath them what each chunk holds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from html import escape
from typing import Any

from epviz.course.script import (
    ACTION_BASE,
    MAX_AGENTS,
    MAX_STEPS,
    TERMINATED,
    Cell,
    Problem,
    Script,
    chunks_of,
    play,
)
from epviz.debugger import markup
from epviz.engine import MultiAgentEpisode
from epviz.wording import shorten

_PARTS = {"observes": "observes", "reward": "is paid", "end": "ends"}
_button = partial(markup.button, kind="")
_HELP = (
    "Click a cell to change it, and again for its next value. T is terminated, X truncated. An "
    f"observation is its env step, and the agent answers it at once with action {ACTION_BASE} + "
    "that step. In the time maps, S is a step without an observation, and hatching is lookback. "
    "A dashed circle repeats the last observation of an agent that was terminated while waiting."
)


def render(script: Script, can_undo: bool) -> str:
    episode, problems = play(script)
    rows = [_head(script), _cut_row(script, len(episode))]
    for index, agent in enumerate(script.rows):
        rows += _agent_rows(script, index, agent, problems)
    for number, chunk in enumerate(chunks_of(script, episode), 1):
        rows += _chunk_rows(script, number, chunk)
    return (
        f"{_toolbar(script, len(episode), can_undo)}<table>{''.join(rows)}</table>"
        f'<p class="sb-muted">{escape(_HELP)}</p>'
    )


def _toolbar(script: Script, played: int, can_undo: bool) -> str:
    steps, lookback = script.steps, script.lookback
    free = set(range(1, played)) - set(script.cuts)
    groups = [
        _button("+ step", f"steps {steps + 1}", enabled=steps < MAX_STEPS)
        + _button("− step", f"steps {steps - 1}", enabled=steps > 1),
        _button("+ agent", "add-agent", enabled=len(script.rows) < MAX_AGENTS)
        + _button("+ cut", "add-cut", enabled=bool(free)),
        "lookback"
        + _button("−", f"lookback {lookback - 1}", label="Less lookback", enabled=lookback > 0)
        + f"<b>{lookback}</b>"
        + _button(
            "+", f"lookback {lookback + 1}", label="More lookback", enabled=lookback < MAX_STEPS
        ),
        _button("Undo", "undo", enabled=can_undo)
        + _button("Start over", "reset", enabled=can_undo),
    ]
    return f'<div class="sb-bar">{"".join(f"<span>{group}</span>" for group in groups)}</div>'


def _row(name: str, left: str, cells: Iterable[str], right: str = "", kind: str = "") -> str:
    return (
        f'<tr class="{kind}"><th>{name}</th><td class="sb-left">{left}</td>{"".join(cells)}'
        f'<td class="sb-right">{right}</td></tr>'
    )


def _td(script: Script, env_t: int, html: str, kind: str = "") -> str:
    return f'<td class="{kind}{" sb-cut" if env_t in script.cuts else ""}">{html}</td>'


def _head(script: Script) -> str:
    return _row("", "env step", (f"<td><b>{t}</b></td>" for t in range(script.steps + 1)))


def _cut_row(script: Script, played: int) -> str:
    def scissors(t: int) -> str:
        if t in script.cuts:
            return _button("✂", f"cut {t}", kind="sb-scissors", label=f"Remove the cut at {t}")
        return _button("", f"cut {t}", label=f"Cut at {t}") if 0 < t < played else ""

    return _row("", "cut", (_td(script, t, scissors(t)) for t in range(script.steps + 1)))


def _mark(cell: Cell, part: str) -> tuple[str, str]:
    """A button's text and class."""
    if part == "observes" and cell.observes:
        return "●", "sb-seen"
    if part == "reward" and cell.reward is not None:
        return f"{cell.reward:+g}".replace("-", "−"), "sb-loss" if cell.reward < 0 else "sb-gain"
    if part == "end" and cell.end:
        return cell.end, "sb-terminated" if cell.end == TERMINATED else "sb-truncated"
    return "", ""


def _agent_rows(
    script: Script, index: int, agent: Hashable, problems: list[Problem]
) -> Iterator[str]:
    own = [problem for problem in problems if problem.agent == agent]
    bad, name = {problem.env_t for problem in own}, shorten(str(agent), 24)
    remove = _button(
        "×",
        f"remove {index}",
        kind="sb-remove",
        label=f"Remove {name}",
        enabled=len(script.rows) > 1,
    )
    for part, verb in _PARTS.items():
        cells, first = [], part == "observes"
        for t, cell in enumerate(script.rows[agent]):
            text, kind = _mark(cell, part)
            button = _button(text, f"{part} {index} {t}", kind=kind, label=f"{name} {verb} at {t}")
            cells.append(_td(script, t, button if t or first else "", "sb-bad" * (t in bad)))
        yield _row((escape(name) + remove) * first, verb, cells, kind="sb-first" * first)
    if own:
        lines = f"<div>{escape(own[0].message)}</div>"
        if len(own) > 1:
            rest = "".join(f"<div>{escape(problem.message)}</div>" for problem in own[1:])
            lines += markup.fold(f"problems {index}", f"{len(own) - 1} more", rest)
        yield (
            f'<tr><td colspan="{script.steps + 4}"><div class="sb-problem" role="alert">'
            f"<b>This breaks the env protocol.</b>{lines}</div></td></tr>"
        )


def _cache(hanging: Any, edge: str) -> str:
    if hanging is None:
        return f'<span data-cache="{edge}">–</span>'
    action = "no action" if hanging.action is None else f"action {hanging.action}"
    text = f"{action} · reward {hanging.reward:g}"
    return f'<span class="sb-hanging" data-cache="{edge}">{text}</span>'


def _chunk_rows(script: Script, number: int, chunk: MultiAgentEpisode) -> Iterator[str]:
    start, stop = chunk.env_t_started, chunk.env_t
    title = f'<td colspan="{script.steps + 1}">time map, env steps {start} to {stop}</td>'
    yield _row(f"Chunk {number}", "hanging begin", [title], "hanging end", "sb-first sb-title")
    for agent in script.rows:
        entries = chunk.env_t_to_agent_t[agent].data if agent in chunk.agent_ids else []
        by_step = dict(enumerate(entries, stop + 1 - len(entries)))
        cells = []
        for t in range(script.steps + 1):
            entry = by_step.get(t, "")
            repeat = "" if script.rows[agent][t].observes else " sb-repeat"
            html = f'<span class="sb-step{repeat}">{entry}</span>' if type(entry) is int else entry
            kind = "" if t not in by_step else "sb-map sb-lookback" if t < start else "sb-map"
            cells.append(_td(script, t, html, kind))
        begin = _cache(chunk.hanging_begin.get(agent), "begin")
        end = _cache(chunk.hanging_end.get(agent), "end")
        yield _row(escape(shorten(str(agent), 24)), begin, cells, end, "sb-result")
