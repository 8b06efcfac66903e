"""The Code panel's script, which starts from whatever in the notebook holds the episode."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from IPython.core.getipython import get_ipython

from epviz.debugger.session.operations import Concat, Operation, Rerun
from epviz.engine.rllib_layout.conversion import is_episode
from epviz.sources import is_path

_DEBUGGERS = "epviz.debugger.widget", "epviz.debugger.live_widget"


def script_for(source: Any, episode_id: str, done: Sequence[Operation]) -> str:
    """It picks the episode by its id, so it stays right if the source is sorted or grows."""
    start = next(_expressions_for(source, episode_id), "source")
    name = "edited" if start == "chunks" else "chunks"
    head = ["import epviz"] if any(isinstance(step, Concat | Rerun) for step in done) else []
    head += [
        "from epviz.sources import chunks_of",
        "",
        "# The first argument holds what you gave to epviz.show. This works on copies.",
        f"{name} = chunks_of({start}, episode={episode_id!r})",
    ]
    return "\n".join([*head, *(step.code(name) for step in done)]) + "\n"


def variable_of(value: object) -> str | None:
    """The name of a variable of the notebook that holds this very object."""
    return next((name for name, one in _namespace() if one is value and name[0] != "_"), None)


def _namespace() -> list[tuple[str, Any]]:
    shell = get_ipython()
    return [] if shell is None else list(shell.user_ns.items())


def _expressions_for(source: Any, episode_id: str) -> Iterator[str]:
    """The plainest first: paths, the source's variable, a list that has it, or its debugger."""
    if isinstance(source, str | os.PathLike):
        yield repr(os.fspath(source))
    everything = _namespace()
    variables = [(name, value) for name, value in everything if name[0] != "_"]
    yield from (name for name, value in variables if value is source)
    if is_path(source):
        yield repr([os.fspath(path) for path in source])
    for name, value in variables:
        if type(value) in (list, tuple) and any(item is source for item in value):
            namesakes = sum(str(getattr(item, "id_", None)) == episode_id for item in value)
            if namesakes == 1 and all(map(is_episode, value)):
                yield name
    outputs = [(name, value) for name, value in everything if name[1:].isdecimal()]
    for name, value in variables + outputs:
        if type(value).__module__ in _DEBUGGERS and value.source is source:
            yield f"{name}.source"
