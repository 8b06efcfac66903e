"""The sandbox widget: it turns clicks into edits of a script."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from epviz.course.grid import render
from epviz.course.script import Script, chunks_of, parse, play
from epviz.debugger.host import Sheet, static
from epviz.engine import MultiAgentEpisode
from epviz.wording import count

_FIRST_ROWS = {"fast": "o o o+1 o o o o", "slow": "o . +1 . +2 o ."}


class Sandbox(Sheet):
    """An episode to write by clicking. `episode` and `chunks` are new objects each time."""

    _css = static("palette.css") + (Path(__file__).parent / "sandbox.css").read_text("utf-8")

    def __init__(self, script: Script) -> None:
        super().__init__(self._act)
        self._history = [script]
        self._lock = threading.Lock()
        self.add_class("epviz-sandbox")
        self.html = render(script, can_undo=False)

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

    def _act(self, action: str) -> None:
        with self._lock:
            history = self._history
            if action == "undo":
                self._history = history[:-1] or history
            else:
                edited = history[0] if action == "reset" else _edited(history[-1], action)
                if edited != history[-1]:
                    history.append(edited)
            self.html = render(self._history[-1], can_undo=len(self._history) > 1)


def _edited(script: Script, action: str) -> Script:
    """A quick click can name a cell that has just been removed. It changes nothing."""
    verb, *words = action.split()
    agents = list(script.rows)
    match verb, [int(word) for word in words]:
        case "observes" | "reward" | "end", [row, t] if row < len(agents) and t <= script.steps:
            return script.cycled(agents[row], t, verb)
        case "steps", [steps]:
            return script.resized(steps)
        case "add-agent", []:
            return script.with_agent()
        case "remove", [row] if row < len(agents):
            return script.without(agents[row])
        case "cut", [t] if t < script.steps:
            return script.with_cut_at(t)
        case "add-cut", []:
            return script.with_another_cut(len(play(script)[0]))
        case "lookback", [steps]:
            return replace(script, lookback=steps)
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
