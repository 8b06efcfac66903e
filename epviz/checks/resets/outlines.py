"""The little that is kept of an episode to tell where its env was really reset."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.checks.findings import Evidence
from epviz.checks.sightings import Table, actors, fingerprint, rewards_of, table_of
from epviz.engine.view import AgentView, ChunkView, Provenance
from epviz.io.trained import Floats
from epviz.rollouts.places import place_of
from epviz.wording import LONE_AGENT

WIDTH = 12
"""An observation is sketched in so many numbers. A wider one is summed in blocks."""
HEAD, TAIL = 3, 4
"""So many of the first and of the last observations are kept."""
MAX_LEAPS = 8
_MIN_MOVES = 8
_BLOCK = 256
_MAX_STEPS = 50_000
_PACKED = Provenance.RLLIB_CUT, Provenance.RLLIB_SLICE


class Leaps(NamedTuple):
    """Steps in the middle of an episode that are far larger than those around them."""

    env_ts: tuple[int, ...] = ()
    points: bytes = b""  # The sketches before and after each.


class Outline(NamedTuple):
    """Of one episode. Its last observation is the last real one, and never a stand-in."""

    column: Hashable  # The rollout and env. None if the source does not say.
    rows: tuple[int, int]  # Of the rollout. Without one, the episode's env steps.
    declared: str | None  # The rollout's autoreset mode.
    ending: str | None  # "terminated", "truncated", or "done" if the source does not say which.
    has_final: bool
    steps: int
    first: int  # The fingerprints of three observations.
    middle: int
    last: int
    is_fine: bool  # The first has numbers with many digits, which chance does not repeat.
    points: bytes  # The sketches of the head and the tail, and the size of a usual step.
    unpaid: tuple[bool, int, bool]  # The first step, how many in between, and the last.
    leaps: Leaps
    is_blank: bool  # Its final observation is all zeros, and was taken for none.

    @property
    def width(self) -> int:
        return len(self.points) // (4 * (HEAD + TAIL + 1))

    @property
    def stop(self) -> int:
        """Its last env step."""
        return self.rows[1] - (0 if self.column is None else self.rows[0])

    def is_after(self, other: Outline) -> bool:
        """Whether it is the next episode in the same column of a rollout."""
        return self.column == other.column and 0 <= self.rows[0] - other.rows[1] <= 1


def unpacked(points: list[bytes], width: int) -> Floats:
    """An array of [item, sketch, number]."""
    return np.frombuffer(b"".join(points), np.float32).reshape(len(points), -1, width).astype(float)


def sizes(changes: Floats, usual: Floats) -> Floats:
    """Of steps, in usual steps. A number that never moves counts for much when it does."""
    floor = 1e-3 * usual.max(-1, keepdims=True) + 1e-30
    scaled = np.minimum(np.abs(changes) / np.maximum(usual, floor), 100)
    return np.asarray(np.sqrt(np.square(scaled).mean(-1)))


def outline_of(episode: Evidence) -> Outline | None:
    """None for what epviz or RLlib got from an env itself, and for an episode in several chunks."""
    head, tail = episode.own[0], episode.own[-1]
    place = place_of(head.episode)
    is_rows = place is not None or head.provenance is Provenance.IMPORTED
    # RLlib's offline files may hold whole single-agent episodes, too.
    is_packed = head.provenance in _PACKED and _is_made_by_hand(head)
    if episode.own_settings[0].captured or not (is_rows or is_packed) or (place and head.start):
        return None
    if head is not tail or not (lives := _in_step(episode)):
        return None
    life, ending = lives[0], _ending(head)
    lacks_final = any(one.code == "missing-new-obs" for one in head.violations)
    has_final = not lacks_final and (place is None or place.final_seen)
    shown = range(life.steps.start, life.steps.stop + has_final)
    # Of a very long episode, the steps in the middle are left out.
    body = shown if len(shown) <= _MAX_STEPS + TAIL else shown[:_MAX_STEPS]
    try:
        with np.errstate(all="ignore"):
            opening = _seen(lives, body[:_BLOCK])
            later = (
                _seen(lives, body[at : at + _BLOCK]) for at in range(_BLOCK, len(body), _BLOCK)
            )
            path = np.concatenate([_sketch(opening), *map(_sketch, later)])
            end = path if body is shown else _sketch(_seen(lives, shown[-TAIL:]))
    except ValueError:  # The observations are no numbers, or their shape changes.
        return None
    # A library that cannot get at the final observation may leave zeros, as TorchRL does.
    is_blank = bool(has_final and ending and not end[-1].any() and path[0].any())
    is_blank &= path.shape[1] > 1 and not (place and place.autoreset == "next-step")
    if is_blank:
        has_final, shown, path, end = False, shown[:-1], path[: len(shown) - 1], end[:-1]
    moves = np.abs(path[1:] - path[:-1])
    inner = moves[1:-1] if len(moves) > 2 else moves
    usual = inner.mean(0) if len(inner) else np.zeros(path.shape[1])
    edges = path.take(range(HEAD), 0, mode="clip")
    closing = end.take(range(len(end) - TAIL, len(end)), 0, mode="clip")
    unpaid = np.ones(len(life.steps), bool)
    for one in lives:
        paid = rewards_of(one, one.steps)
        unpaid &= False if paid is None else paid == 0
    first, middle, last = (
        fingerprint(opening, at) if at < _BLOCK else fingerprint(_seen(lives, shown[at : at + 1]))
        for at in (0, (len(shown) - 1) // 2, len(shown) - 1)
    )
    may_merge = is_rows and len(moves) >= _MIN_MOVES
    start = head.start if place is None else place.first_row
    return Outline(
        place and (place.rollout, place.env),
        (start, start + len(head)),
        place and place.autoreset,
        "done" if ending and place and not place.ending_known else ending,
        has_final,
        len(life.steps),
        first,
        middle,
        last,
        bool(np.abs(path[0] - path[0].round(3)).max() > 1e-5),
        _packed(np.vstack([edges, closing, usual])),
        (bool(unpaid[0]), int(unpaid[1:-1].sum()), bool(unpaid[-1])),
        _leaps(life, path, sizes(moves, usual), unpaid) if may_merge else Leaps(),
        is_blank,
    )


def _is_made_by_hand(chunk: ChunkView) -> bool:
    """RLlib's env runners do their own resetting, and mark each step with the weights' version."""
    lives = chunk.agents
    return list(lives) == [LONE_AGENT] and "weights_seq_no" not in lives[LONE_AGENT].outputs


def _ending(chunk: ChunkView) -> str | None:
    return "terminated" if chunk.terminated else "truncated" if chunk.truncated else None


def _in_step(episode: Evidence) -> list[AgentView]:
    """One of the agents that start and stay longest, and a few that observe whenever it does."""
    lives = [life for life, *_ in actors(episode)]
    if len(lives) < 2:
        return lives
    lead = min(lives, key=lambda life: (life.env_t(life.steps.start), -len(life.steps)))
    times = lead.observed_at()
    return [
        one for one in lives if one.steps == lead.steps and np.array_equal(one.observed_at(), times)
    ]


def _seen(lives: list[AgentView], steps: range) -> Table:
    tables = (table_of(life.observations, steps) for life in lives)
    return {(at, *keys): leaf for at, table in enumerate(tables) for keys, leaf in table.items()}


def _sketch(seen: Table) -> Floats:
    rows = np.concatenate([_narrow(leaf) for leaf in seen.values()], 1)
    rows = _narrow(rows)
    return np.where(np.abs(rows) < 1e30, rows, 0)


def _narrow(rows: NDArray[Any]) -> Floats:
    if rows.shape[1] <= WIDTH:
        return rows.astype(float)
    blocks = np.array_split(rows, WIDTH, 1)
    return np.stack([block.sum(1, dtype=float) for block in blocks], 1)


def _packed(points: Floats) -> bytes:
    return points.astype(np.float32).tobytes()


def _leaps(life: AgentView, path: Floats, moved: Floats, unpaid: NDArray[np.bool_]) -> Leaps:
    """The large steps, unless there is a surer sign of resets.

    A reset that is stored as a step pays 0, and one that is not breaks the chain of observations.
    """
    around = np.maximum.reduce([moved[:-4], moved[1:-3], moved[3:-1], moved[4:]])
    own = moved[2:-2]
    # On a grid, a usual move stands out among steps that go nowhere. So it has to be rare too.
    is_leap = (own > 2 * np.maximum(around, 1)) & (own > 1.25 * np.sort(moved)[len(moved) * 7 // 8])
    rows, idle = np.flatnonzero(is_leap) + 2, np.flatnonzero(unpaid[: len(moved)])
    if 0 < len(idle) < len(moved) / 8 and moved[idle].mean() > 1.5 * moved.mean():
        rows = idle
    breaks = (one.env_t for one in life.chunk.violations if one.code == "observation-mismatch")
    if known := {at - 1 - life.steps.start for at in map(life.step_at, breaks) if at}:
        rows = np.array(sorted(row for row in known if 0 <= row < len(moved)), int)
    rows = rows[:MAX_LEAPS]
    env_ts = (life.env_t(life.steps.start + row + 1) for row in rows.tolist())
    return Leaps(tuple(env_ts), _packed(np.stack([path[rows], path[rows + 1]], 1)))
