"""The sandbox widget: it turns clicks into edits of a script."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from epviz.course.grid import grid, toolbar
from epviz.course.script import MAX_STEPS, Script, chunks_of, parse, play
from epviz.debugger.host import Host
from epviz.debugger.screen import Screen, static
from epviz.engine import MultiAgentEpisode
from epviz.report.markup import tag
from epviz.wording import count

_FIRST_ROWS = {"fast": "o o o+1 o o o o", "slow": "o . +1 . +2 o ."}


class Sandbox(Host):
    """An episode to write by clicking. `episode` and `chunks` are new objects each time."""

    _css = Host._css + static("sandbox.css")

    def __init__(self, script: Script) -> None:
        self._history = [script]
        super().__init__()

    def __repr__(self) -> str:
        script = self._history[-1]
        size = f"{count(len(script.rows), 'agent')}, {count(script.steps, 'env step')}"
        return f"<epviz Sandbox: {size}>"

    @property
    def episode(self) -> MultiAgentEpisode:
        """The whole episode. What a step got wrong is in its `violations`."""
        return play(self._history[-1])[0]

    @property
    def chunks(self) -> list[MultiAgentEpisode]:
        """The episode, split at the cuts."""
        script = self._history[-1]
        return chunks_of(script, play(script)[0])

    def _do(self, name: str, *arguments: Any) -> None:
        history = self._history
        edited = history[0] if name == "reset" else _edited(history[-1], name, *arguments)
        if name == "undo":
            self._history = history[:-1] or history
        elif edited != history[-1]:
            history.append(edited)

    def _screen(self) -> Screen:
        script = self._history[-1]
        controls = toolbar(script, len(self._history) > 1)
        return Screen(panel=tag("div", "epviz-sandbox", controls, grid(script)))


def _edited(script: Script, *command: Any) -> Script:
    """A quick click can name a cell that has just been removed. It changes nothing."""
    agents = list(script.rows)
    match command:
        case "observes" | "reward" | "end" as part, row, t if row < len(agents):
            return script.cycled(agents[row], t, part) if t <= script.steps else script
        case "steps", by:
            return script.resized(script.steps + by)
        case ("add_agent",):
            return script.with_agent()
        case "remove", name:
            return next((script.without(a) for a in agents if repr(a) == name), script)
        case "cut", t if t < script.steps:
            return script.with_cut_at(t)
        case ("add_cut",):
            return script.with_another_cut(len(play(script)[0]))
        case "lookback", by:
            return replace(script, lookback=min(max(script.lookback + by, 0), MAX_STEPS))
    return script


def sandbox(
    rows: Mapping[Any, str] | None = None, *, cuts: int | Iterable[int] = (), lookback: int = 1
) -> Sandbox:
    """A grid in which you write an episode by clicking, and see its time maps and hanging caches.

    Args:
        rows: The episode to start from: for each agent, a word for each env step from the reset
            on. `o` observes, `+2` or `-1` is paid, `T` is terminated, `X` is truncated, and `.` is
            none of these. They combine in that order, as in `"o . +2 o-1T"`.
        cuts: The env steps at which the episode is cut into chunks.
        lookback: The env steps of lookback that each cut asks for.
    """
    return Sandbox(parse(_FIRST_ROWS if rows is None else rows, cuts, lookback))
