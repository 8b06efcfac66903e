"""Concatenation: check that two windows meet, then append the right one to the left."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np

from epviz.engine import leaves
from epviz.engine.errors import AgentID, EpisodeError
from epviz.engine.film import Film
from epviz.engine.savepoints import restore, savepoint
from epviz.engine.track import End, Hanging, Track
from epviz.engine.values import copied, on_host, same
from epviz.engine.window import Window
from epviz.wording import about

_REMEDY = "Concat neighbouring chunks of one episode, unedited at their shared edge."


def join(left: Window, right: Window) -> None:
    """Appends `right` to `left`, or raises and changes nothing. `right` is never changed."""
    edge = left.stop
    _check_edges(left, right)
    device = left.device_with({right.device} - {None}, edge)
    inferred = left.inferred or right.inferred
    for agent in {**dict(left.during(edge, edge)), **right.tracks}:
        problem = mismatch(_known(left, agent), right.tracks.get(agent), edge, inferred)
        if problem is not None:
            raise EpisodeError(f"Cannot concat. {about(agent, edge, problem)}. {_REMEDY}")

    if right is left:
        return  # Only an empty chunk meets itself.
    continued = [left.tracks[agent] for agent in right.tracks if agent in left.tracks]
    sizes = [x for t in continued for column in t.extras.values() for x in (column, len(column))]
    saved = savepoint(left, continued)
    try:
        left.device = device
        _append_window(left, right, inferred)
    except BaseException:
        restore(left, saved, sizes)
        raise


def _known(window: Window, agent: AgentID) -> Track | None:
    """An agent's track, or if it has departed, one that holds only its end."""
    if (departure := window.departure_of(agent)) is not None:
        return Track(end=End(departure.env_t, False, False))
    return window.tracks.get(agent)


def _append_window(left: Window, right: Window, inferred: bool) -> None:
    edge = left.stop
    for agent, track in right.tracks.items():
        _append(left, agent, track, edge, inferred)
    left.violations.extend(
        [v for v in right.violations if v.env_t > edge or v not in left.violations]
    )
    if right.film:
        first = edge + 1 if left.film and left.film.at(edge) else edge
        left.film = (left.film or Film()).plus(right.film.between(first, right.stop))
    left.stop, left.inferred = right.stop, inferred
    left.is_reset |= right.is_reset
    left.terminated |= right.terminated
    left.truncated |= right.truncated


def _check_edges(left: Window, right: Window) -> None:
    where = f"The left chunk stops at env step {left.stop}, the right one starts at {right.start}"
    if right.start > left.stop:
        raise EpisodeError(f"Cannot concat: there is a gap. {where}. Add the chunk in between.")
    if right.start < left.stop:
        raise EpisodeError(
            f"Cannot concat: the chunks overlap. {where}. Put them in order, or slice the shared "
            "steps off one of them."
        )
    if left.is_done and len(right):
        raise EpisodeError(
            f"Cannot concat: the episode ended at env step {left.stop}, but the right chunk goes "
            f"on to {right.stop}. {_REMEDY}"
        )


def mismatch(left: Track | None, right: Track | None, edge: int, inferred: bool) -> str | None:
    """How two tracks disagree about the agent's state at the edge, if they do."""
    if left is not None and left.end is not None:
        if right is not None and right.obs_t and right.obs_t[-1] > edge:
            return f"it finished at env step {left.end.env_t}, but observes in the right chunk"
        return None
    row = len(left.obs_t) - 1 if left is not None else -1
    other = right.last_row_by(edge) if right is not None and not right.ended_by(edge) else -1
    if left is None or row < 0:
        if right is not None and other >= 0:
            return f"the left chunk does not have its observation of env step {right.obs_t[other]}"
        return None
    if right is None or other < 0:
        if left.waiting:
            return (
                f"the hanging caches disagree: the left chunk hangs its action of env step "
                f"{left.act_t[-1]}, and the right chunk has lost that transition"
            )
        if right is not None and right.obs_t and right.obs_t[-1] > edge:
            return f"the right chunk does not have its observation of env step {left.obs_t[row]}"
        return None
    if left.obs_t[row] != right.obs_t[other]:
        return (
            f"it last observed at env step {left.obs_t[row]} in the left chunk, but at "
            f"{right.obs_t[other]} in the right one"
        )
    if not (left.pruned or right.pruned):
        if left.t0 + row != right.t0 + other:
            return (
                f"it is at agent step {left.t0 + row} in the left chunk, but at "
                f"{right.t0 + other} in the right one"
            )
        if not same(left.observations.item(row), right.observations.item(other)):
            return f"the chunks hold different observations for env step {left.obs_t[row]}"
    if left.obs_t[row] < edge:
        end, begin = left.hanging(row, edge), right.hanging(other, edge)
        if not _agree(end, begin, inferred):
            return (
                f"the hanging caches disagree: the left chunk's hanging end is {_describe(end)}, "
                f"the right chunk's hanging begin is {_describe(begin)}"
            )
    if (
        left.extras.keys() != right.extras.keys()
        and len(right.act_t) > bisect_left(right.act_t, edge)
        and len(left.act_t) > left.first
    ):
        return (
            f"it has the extra model outputs {list(left.extras)} in the left chunk, but "
            f"{list(right.extras)} in the right one"
        )
    return None


def _agree(end: Hanging | None, begin: Hanging | None, inferred: bool) -> bool:
    if end is None or begin is None:
        held = end or begin  # On a device, a reward with no action may be a zero.
        return held is None or (held.action is None and not on_host(held.reward))
    return (
        same(end.action, begin.action)
        and same(end.extra_model_outputs, begin.extra_model_outputs)
        and (inferred or _close(end.reward, begin.reward))
    )


def _close(a: Any, b: Any) -> bool:
    """Sums of the same events differ in the last bits if one side was promoted to a wider type."""
    if same(a, b):
        return True
    if not (on_host(a) and on_host(b)) or np.shape(a) != np.shape(b):
        return False
    return bool(np.allclose(leaves.to_host(a), leaves.to_host(b), rtol=1e-6, atol=0))


def _describe(hanging: Hanging | None) -> str:
    if hanging is None:
        return "empty"
    outputs = hanging.extra_model_outputs
    text = f"action {hanging.action}, reward {hanging.reward}"
    return f"({text}, extra outputs {outputs})" if outputs else f"({text})"


def _append(window: Window, agent: AgentID, right: Track, edge: int, inferred: bool) -> None:
    left = window.tracks.get(agent)
    if left is None:
        if right.ended_by(edge):
            if window.departed is not None:
                return
            window.counted = None
        window.adopt(agent, right.copy())
        return
    if left.end is not None:
        return
    if not right.ended_by(edge):
        if left.pruned and not right.pruned and left.obs_t:
            _restore_observation(window, left, right, edge)
        if not left.obs_t:
            left.t0, left.pruned = right.t0, right.pruned
        _append_rows(window, left, right, edge)
        _append_events(left, right, edge, inferred)
    left.end = right.end
    if right.ended_by(edge):
        window.counted = None
    left.inputs.update(right.inputs)
    left.custom_data.update(copied(right.custom_data))


def _restore_observation(window: Window, left: Track, right: Track, edge: int) -> None:
    """A pruned track has one row, whose observation the next chunk carries."""
    row = right.last_row_by(edge)
    left.observations = window.new_column()
    left.observations.join(right.observations.window(row, row + 1))
    left.infos, left.id_, left.pruned = right.infos.window(row, row + 1), right.id_, False
    left.t0 = right.t0 + row


def _append_rows(window: Window, left: Track, right: Track, edge: int) -> None:
    seen, acted = bisect_right(right.obs_t, edge), bisect_left(right.act_t, edge)
    if acted < len(right.act_t):
        if left.extras.keys() != right.extras.keys():
            left.extras = {key: left.extras.get(key) or window.new_column() for key in right.extras}
        for key, column in right.extras.items():
            left.extras[key].join(column, max(acted - right.extra_offset(key), 0))
        left.act_t.extend(right.act_t[acted:])
        left.actions.join(right.actions, acted)
    left.obs_t.extend(right.obs_t[seen:])
    left.observations.join(right.observations, seen)
    left.infos.join(right.infos, seen)


def _append_events(left: Track, right: Track, edge: int, inferred: bool) -> None:
    since = edge
    if inferred and (row := right.crossing_row(edge)) >= 0:
        # Only sums are known, and the right chunk has the later one.
        since = right.obs_t[row]
        kept = bisect_right(left.reward_t, since)
        left.reward_t, left.rewards = left.reward_t[:kept], left.rewards.window(0, kept)
        left.totals = None
    first = bisect_right(right.reward_t, since)
    left.reward_t.extend(right.reward_t[first:])
    left.rewards.join(right.rewards, first)
