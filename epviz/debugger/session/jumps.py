"""Moving the cursor far: to the next reward, gap or finding, or to a place on the overview."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from epviz.debugger.session.viewport import JUMP_SPAN, Viewport
from epviz.drawing.lanes import Flag, Lane
from epviz.drawing.overview import Overview
from epviz.wording import count

_SHARE_AFTER_SEEK = 10


class NothingThereError(ValueError):
    """A jump has nowhere to go. It is news for the user rather than a fault."""


def to_reward(state: Viewport, by: int) -> None:
    """Go to the next (`by` = 1) or previous (-1) reward other than 0."""
    _to_event(state, by, "reward", lambda lane: lane.reward_times)


def to_gap(state: Viewport, by: int) -> None:
    """Go to the first skipped step of the next or previous gap."""

    def starts(lane: Lane) -> list[np.ndarray]:
        # A gap that is open at a lane's first cell began in the chunk before, if that has the cell.
        follows = lane.chunk - 1 in state.lanes.group(lane.chunk)
        before = state.lanes.by_chunk[lane.chunk - 1].get(lane.agent) if follows else None
        covered = before is not None and before.has(lane.first)
        return [lane.gaps[lane.gaps.searchsorted(lane.first + covered) :]]

    _to_event(state, by, "gap", starts)


def _to_event(
    state: Viewport, by: int, noun: str, times: Callable[[Lane], Iterable[np.ndarray]]
) -> None:
    """Through the events of all agents on show, by env step and then by agent."""
    if state.cursor is None:
        raise _nothing(noun, by)
    here, env_t = state.cursor
    view, ranks = state.view, {agent: rank for rank, agent in enumerate(state.lanes.names)}
    groups = state.lanes.matching(view.agents, view.search, view.grouped)
    shown = [lane for chunk in state.lanes.group(here.chunk) for lane in groups[chunk]]
    found = []
    for lane in shown:
        rank = (ranks[lane.agent] - ranks[here.agent]) * by
        since = env_t - by if rank > 0 else env_t  # A later agent may have one at this very step.
        for steps in times(lane):
            if (t := _beyond(steps, since, by)) is not None and lane.has(t):
                found.append((t * by, rank, t < lane.life.chunk.start, t, lane))
    if not found:
        hidden = len(ranks) - len({lane.agent for lane in shown})
        raise _nothing(noun, by, hidden * bool(view.agents or view.search))
    *_, t, lane = min(found, key=lambda event: event[:3])
    state.point(lane, t)
    state.zoom_to_cursor()


def _beyond(steps: np.ndarray, env_t: int, by: int) -> int | None:
    index = steps.searchsorted(env_t, "right") if by > 0 else steps.searchsorted(env_t) - 1
    return int(steps[index]) if 0 <= index < len(steps) else None


def to_finding(state: Viewport, flags: Sequence[Flag], by: int) -> None:
    """Go through the findings and differences of all agents, by env step and then by agent."""
    spans: dict[Hashable, list[Lane]] = {agent: [] for agent in state.lanes.names}
    for lane in state.lanes.every:
        if state.lanes.is_own(lane) or state.lanes.beneath.is_another or not spans[lane.agent]:
            spans[lane.agent].append(lane)
    every = [lane for lanes in spans.values() for lane in lanes]
    if state.cursor is None:
        raise _nothing("finding", by)
    ranks = {agent: rank for rank, agent in enumerate(spans)}

    def cell(flag: Flag) -> tuple[int, int]:
        """Where the cursor would land. A finding can lie beyond its agent's end, or have none."""
        cells = (
            (lane.nearest(flag.env_t), ranks[lane.agent]) for lane in spans.get(flag.agent) or every
        )
        return min(cells, key=lambda at: abs(at[0] - flag.env_t))

    here = state.cursor.env_t, ranks[state.cursor.lane.agent]
    ahead = [at for at in map(cell, flags) if (at > here if by > 0 else at < here)]
    if not ahead:
        raise _nothing("finding", by)
    env_t, rank = min(ahead) if by > 0 else max(ahead)
    state.jump(list(spans)[rank], env_t)


def _nothing(noun: str, by: int, hidden: int = 0) -> NothingThereError:
    text = f"There is no {noun} {'after' if by > 0 else 'before'} the cursor"
    if hidden:
        text += f" in the lanes on show. Those of {count(hidden, 'agent')} are hidden"
    return NothingThereError(f"{text}.")


def seek(state: Viewport, overview: Overview, x: float, reach: float) -> None:
    """Centre the window on env step `x`, or on a landmark within `reach`, with the cursor in it."""
    mark = overview.nearest(x, reach) if reach else None
    env_t = round(x) if mark is None else mark.env_t
    span = state.view.stop - state.view.start
    if state.shows_all() and span > 2 * JUMP_SPAN:  # It could not move.
        span = max(span // _SHARE_AFTER_SEEK, JUMP_SPAN)
    start = env_t - span // 2
    state.look(start, start + span)
    if state.cursor is not None:
        named = mark is not None and mark.agent in state.lanes.names
        state.approach(mark.agent if mark and named else state.cursor.lane.agent, env_t)
        state.look(start, start + span)  # The window stays, even if that agent has no cell in it.
