"""An episode chunk: a window of env steps over the agents' tracks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from epviz.engine import stamps
from epviz.engine.census import FEW, Census, Departed, Departure
from epviz.engine.columns import Column, Rows
from epviz.engine.errors import AgentID, EpisodeError, Violation
from epviz.engine.film import Film
from epviz.engine.leaves import Device
from epviz.engine.stamps import count_by
from epviz.engine.sums import total
from epviz.engine.track import Hanging, Track
from epviz.wording import about


class Provenance(Enum):
    """How a chunk came to be: what last gave it its left edge. Copies and concats keep it.

    To blame RLlib for what happened at an edge, or to word a fix as RLlib's setting, ask
    `by_rllib`, `cut_by_rllib` and `sliced_by_rllib`. They hold for single-agent chunks too, and
    alike for pickles, captures and `what_if`. A chunk's `inferred` is another fact: its rewards are
    RLlib's sums. That stays true of our own slice of RLlib's chunk, which is `SLICED`.
    """

    RECORDED = "recorded"  # Stepped or constructed here, or a capture's true episode.
    CUT = "cut"  # By our `cut` or `split`.
    SLICED = "sliced"  # By our `slice`.
    IMPORTED = "imported"  # Put together from the rows of an offline file.
    RLLIB_CUT = "rllib-cut"  # As RLlib sampled it, from a reset or a cut.
    RLLIB_SLICE = "rllib-slice"
    REPLAYED_CUT = "replayed-cut"  # The same two, when `what_if` ran RLlib.
    REPLAYED_SLICE = "replayed-slice"

    def __init__(self, value: str) -> None:
        """Checks ask at every turn, so these are plain attributes."""
        maker, _, how = value.partition("-")
        self.cut_by_rllib, self.sliced_by_rllib = how == "cut", how == "slice"
        self.by_rllib, self.replayed = bool(how), maker == "replayed"


@dataclass(slots=True, eq=False)
class Window:
    """The env steps from `start` to `stop`, and `lookback` more before them. All are absolute.

    Beside what those steps hold, each track keeps its last observation at or before `start` with
    what followed it. An agent that finished earlier stays finished: it keeps an empty track with
    its end, or if there are more than `FEW` such agents, they are all in `departed` instead.
    """

    start: int = 0
    stop: int = 0
    lookback: int = 0
    asked_lookback: int = 0  # Before it was clipped, or extended to reach a waiting agent.
    tracks: dict[AgentID, Track] = field(default_factory=dict)
    is_reset: bool = False
    terminated: bool = False
    truncated: bool = False
    violations: list[Violation] = field(default_factory=list)
    inferred: bool = False  # The source held only sums, so the rewards' timing is a guess.
    packed: bool = False
    device: Device = None  # Of all tensors among the payloads; None if there are none.
    provenance: Provenance = Provenance.RECORDED
    origin: Any = None  # The run that it was read from. Copies and slices keep it; states do not.
    departed: Departed | None = None
    indices: dict[AgentID, int] | None = None  # With `departed`: see `index_of`. It never changes.
    film: Film | None = None  # What the env drew, lookback included.
    counted: Census | None = field(default=None, init=False)  # Dropped when the past is edited.

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle of an episode's `extra_model_outputs` holds the window itself."""
        newer = dict.fromkeys(("origin", "departed", "indices", "film"))
        for name, value in {**newer, **state[1], "counted": None}.items():
            setattr(self, name, value)
        if "provenance" not in state[1]:
            self.presume_provenance(self.inferred, timed=False)

    def presume_provenance(self, by_rllib: bool, timed: bool) -> None:
        """The one guess, for stored states that do not say: RLlib's, and the first release's.

        Both libraries note the time at which a chunk is first stepped, and neither gives it to a
        slice. A chunk of ours that owns a transition from before its edge was cut there.
        """
        if by_rllib:
            self.provenance = Provenance.RLLIB_CUT if timed else Provenance.RLLIB_SLICE
        elif self.start <= 0:
            self.provenance = Provenance.RECORDED
        elif timed or any(t.crossing_row(self.start) >= t.first for t in self.tracks.values()):
            self.provenance = Provenance.CUT
        else:
            self.provenance = Provenance.SLICED

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def is_done(self) -> bool:
        return self.terminated or self.truncated

    def copy(self) -> Window:
        tracks = {agent: track.copy() for agent, track in self.tracks.items()}
        return replace(self, tracks=tracks, violations=list(self.violations))

    def census(self) -> Census:
        # It is put back only once it is whole, in case of an interrupt or of another thread.
        census, self.counted = self.counted or Census(self.departed), None
        census.update(self.tracks, self.stop)
        self.counted = census
        return census

    def during(self, start: int, stop: int) -> Collection[tuple[AgentID, Track]]:
        """In order, at least the tracks that hold or await something from `start` to `stop`."""
        if len(self.tracks) <= FEW:
            return self.tracks.items()
        return [member[1:] for member in self.census().during(start, stop)]

    def total(self, name: Hashable, of: Callable[[Track], Any], zero: Any) -> Any:
        """A sum over all tracks, of something that stays the same once an agent has finished."""
        if len(self.tracks) <= FEW:
            return sum(map(of, self.tracks.values()), zero)
        return self.census().total(name, of, zero)

    def forget_totals(self) -> None:
        """For whoever changes the rewards of a finished agent."""
        if self.counted is not None:
            self.counted.sums.clear()

    def departure_of(self, agent: AgentID) -> Departure | None:
        return None if self.departed is None else self.departed.get(agent)

    def index_of(self, agent: AgentID, position: int) -> int:
        """How many agents of the episode appeared before the one at a position in `tracks`."""
        if self.departed is None:
            return position
        return (self.indices or {}).get(agent, self.departed.count + position)

    def end_with_last_agent(self) -> None:
        """Ends the episode if some agent has finished and no other that has observed is left."""
        present = self.during(self.stop, self.stop)
        if not self.is_done and all(track.end or not track.obs_t for _, track in present):
            ends = [track.end for track in self.tracks.values() if track.end]
            earlier = self.departed is not None and self.departed.terminated
            self.terminated = earlier or any(end.terminated for end in ends)
            self.truncated = bool(ends) and not self.terminated

    def stored(self, column: Column) -> Column:
        """The column in this window's kind of storage."""
        if self.packed:
            return column.pack(self.device)
        return Rows(column.rows()) if column.packed else column

    def new_column(self) -> Column:
        return self.stored(Rows.of())

    def adopt(self, agent: AgentID, track: Track) -> None:
        """Adds a track, and stores its columns the way that the others are stored."""
        track.map_columns(self.stored)
        self.tracks[agent] = track

    def pack(self, device: Device) -> None:
        """Stacks all columns into numpy arrays (None) or into tensors on `device`."""
        tracks = self.tracks.values()
        # All are packed before any is replaced, so that a failure leaves the window as it was.
        packed = iter([column.pack(device) for track in tracks for column in track.columns()])
        for track in tracks:
            track.map_columns(lambda _: next(packed))
        self.packed, self.device = True, device
        self.forget_totals()

    def device_with(self, devices: set[Device], env_t: int) -> Device:
        """The window's device once tensors from `devices` are added; raises if they are mixed."""
        if self.packed and self.device is None:
            found = {"numpy", *(str(device) for device in devices if device.type != "cpu")}
            result = None
        else:
            everything = (devices | {self.device}) - {None}
            found, result = set(map(str, everything)), next(iter(everything), None)
        if len(found) > 1:
            raise EpisodeError(
                f"Env step {env_t}: expected payloads on one device, got "
                f"{' and '.join(sorted(found))}. Move the values first, or the episode with "
                "`episode.to(device)`."
            )
        return result

    def begin_of(self, track: Track) -> Hanging | None:
        if track.ended_by(self.start):
            return None
        if track.last_row_by(self.start) < 0:
            return track.hanging(-1, self.stop)
        row = track.crossing_row(self.start)
        return track.hanging(row, self.start) if row >= 0 else None

    def end_of(self, track: Track) -> Hanging | None:
        if not track.obs_t or track.ended_by(self.start):
            return None
        return track.hanging(len(track.obs_t) - 1, self.stop)

    def counted_events(self, track: Track) -> range:
        """The reward events of the chunk's transitions, crossing ones and orphans included."""
        since = self.start
        if not track.ended_by(since):
            row = track.last_row_by(since)
            if row < 0:
                return range(len(track.reward_t))
            since = track.obs_t[row]
        return range(bisect_right(track.reward_t, since), len(track.reward_t))

    def paid(self) -> float:
        """All reward that was paid in this window's own steps. Neighbours do not overlap."""
        spans = (
            (track.rewards, range(bisect_right(track.reward_t, self.start), len(track.reward_t)))
            for track in self.tracks.values()
        )
        return float(sum(np.sum(total(*span)) for span in spans))

    def slice(self, start: int, stop: int, lookback: int, keep_crossing: bool) -> Window:
        """The window from `start` to `stop`. It shares the payloads."""
        if lookback < 0:
            raise ValueError(f"Expected a lookback of 0 or more env steps, got {lookback}.")
        reach, kept = lookback, set()
        if keep_crossing or start == self.start:
            for agent, track in self.during(start, start):
                row = track.crossing_row(start)
                if row >= 0 and (keep_crossing or row >= track.first):
                    kept.add(agent)
                    reach = max(reach, start - track.obs_t[row])
        if reach > (held := start - self.start + self.lookback):
            reach = held
        members, departed, indices = self._cast(start - reach, stop)
        tracks = {}
        for agent, track in members:
            part = _slice_track(track, start, stop, reach, agent in kept)
            if part.obs_t or part.reward_t or part.end is not None:
                tracks[agent] = part
        at_start, at_end = start == self.start, stop == self.stop
        return Window(
            start,
            stop,
            reach,
            lookback,
            tracks,
            self.is_reset,
            self.terminated and at_end,
            self.truncated and at_end,
            [v for v in self.violations if (at_start or v.env_t > start) and v.env_t <= stop],
            self.inferred,
            self.packed,
            self.device,
            Provenance.SLICED,
            self.origin,
            departed,
            indices and {agent: indices[agent] for agent in tracks},
            self.film and self.film.between(start - reach, stop),
        )

    def _cast(
        self, start: int, stop: int
    ) -> tuple[Collection[tuple[AgentID, Track]], Departed | None, dict[AgentID, int] | None]:
        """The tracks to slice for some env steps, and that slice's `departed` and `indices`."""
        if len(self.tracks) <= FEW and self.departed is None:
            return self.tracks.items(), None, None
        census = self.census()
        members, gone = census.during(start, stop), census.retired_before(start)
        if (departed := census.departed[gone]).count <= FEW:
            return [m[1:] for m in sorted([*census.retired[:gone], *members])], None, None
        indices = {agent: self.index_of(agent, position) for position, agent, _ in members}
        return [member[1:] for member in members], departed, indices

    def cut(self, lookback: int) -> Window:
        """The empty window at the end, with copies of the little that it needs."""
        if self.is_done:
            raise EpisodeError(
                f"Cannot cut at env step {self.stop}: the episode is done, so nothing can follow. "
                "Use `split` to cut it at an earlier step."
            )
        successor = self.slice(self.stop, self.stop, lookback, keep_crossing=True)
        successor.violations, successor.provenance = [], Provenance.CUT
        successor.film = successor.film and Film(successor.film)
        for track in successor.tracks.values():
            track.map_columns(lambda column: column.compact())
        return successor

    def validate(self) -> None:
        for agent, track in self.tracks.items():
            if (problem := _defect(track, self.stop)) is not None:
                raise EpisodeError(about(agent, self.stop, f"the record is damaged: {problem}."))


def _slice_track(track: Track, start: int, stop: int, lookback: int, owns: bool) -> Track:
    obs_t, reward_t, end = track.obs_t, track.reward_t, track.end
    first = count_by(obs_t, start - 1)
    held = back = count_by(obs_t, start - lookback - 1) if lookback else first
    first_event = count_by(reward_t, start - lookback)
    if end is None or end.env_t > start:
        anchor = first if first < len(obs_t) and obs_t[first] == start else first - 1
        if anchor < 0:
            first_event = 0  # Not seen yet: what it has been paid stays hanging.
        elif anchor < back:
            held, first_event = anchor, count_by(reward_t, obs_t[anchor])
        if owns:
            first, back = anchor, held
    part = track.cropped(
        range(held, count_by(obs_t, stop)),
        count_by(track.act_t, stop - 1),
        range(first_event, count_by(reward_t, stop)),
    )
    part.first, part.back = first - held, back - held
    if end is not None and end.env_t <= stop:
        part.end = end
    return part


def _defect(track: Track, stop: int) -> str | None:
    seen, acted = len(track.obs_t), len(track.act_t)
    if not seen == len(track.observations) == len(track.infos):
        return f"{seen} times, {len(track.observations)} observations, {len(track.infos)} infos"
    if acted != len(track.actions) or not seen - 1 <= acted <= seen:
        return f"{seen} observations, {len(track.actions)} actions with {acted} times"
    if len(track.reward_t) != len(track.rewards):
        return f"{len(track.rewards)} rewards with {len(track.reward_t)} times"
    if not 0 <= track.back <= track.first <= seen:
        return f"its steps start on row {track.first} of {seen}, its lookback on row {track.back}"
    for key, column in track.extras.items():
        if not acted - track.first <= len(column) <= acted:
            return f"{acted} actions, {len(column)} values of the extra output {key!r}"
    for times in (track.obs_t, track.act_t, track.reward_t):
        if times and (times[-1] > stop or not stamps.rise(times)):
            return "its times do not rise, or lie after the chunk's end"
    return None
