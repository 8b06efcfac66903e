"""Taking back a change that was cut short, as by Ctrl-C, so that a window holds whole steps only.

Steps and concats only append, and what they append is stamped after the window's end. So little
has to be noted beforehand, and recording pays almost nothing for this.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from operator import attrgetter
from typing import Any, TypeAlias

from epviz.engine.track import Track
from epviz.engine.window import Window

Savepoint: TypeAlias = tuple[Any, ...]

_WINDOW = ("stop", "is_reset", "terminated", "truncated", "inferred", "device", "film")
_TRACK = tuple(field.name for field in fields(Track))
_of_window, _of_track = attrgetter(*_WINDOW), attrgetter(*_TRACK)


def savepoint(window: Window, replaced: Iterable[Track] = ()) -> Savepoint:
    """`replaced` are the tracks that may get new attributes, and not only longer ones."""
    tracks = [(track, _of_track(track)) for track in replaced] if replaced else ()
    return _of_window(window), len(window.tracks), len(window.violations), tracks


def restore(window: Window, saved: Savepoint, extras: list[Any], last: int | None = None) -> None:
    """Returns to a savepoint.

    Args:
        extras: A column of extra outputs, its former length, a column, and so on. They have no
            stamps of their own. One that has a value for each action may be left out.
        last: The last env step to keep. By default, the one at which the window stopped.
    """
    state, agents, violations, tracks = saved
    for name, value in zip(_WINDOW, state, strict=True):
        setattr(window, name, value)
    for track, attributes in tracks:
        for name, value in zip(_TRACK, attributes, strict=True):
            setattr(track, name, value)
    window.counted = None
    del window.violations[violations:]
    while len(window.tracks) > agents:
        window.tracks.popitem()
    sizes = dict(zip(map(id, extras[::2]), extras[1::2], strict=True))
    for track in window.tracks.values():
        track.rewind(window.stop if last is None else last)
        for key, column in track.extras.items():
            if len(column) > (size := sizes.get(id(column), len(track.act_t))):
                track.extras[key] = column.window(0, size)
