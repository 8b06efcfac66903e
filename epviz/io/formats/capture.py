"""The records that `epviz.rllib.capture` writes, and the episodes that are built from them.

A capture must cost training little, so it stores logs, and the engine runs when they are read.
Each file has one `RUN` record with the runner's settings, a `STEPS` record for each piece of a
true episode, and a `CHUNK` record for each chunk that RLlib handed on.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from gymnasium import spaces

from epviz.engine.assembly import LoggedStep, Open, Roster, from_log
from epviz.engine.chunks import Chunk, set_provenance
from epviz.engine.errors import AgentID, Violation
from epviz.engine.rllib_layout.conversion import from_rllib_state
from epviz.engine.time_maps import SKIP
from epviz.engine.transitions import ALL
from epviz.engine.values import freeze, same
from epviz.engine.view import Provenance
from epviz.io.catalog import Entry, Stop
from epviz.io.errors import DAMAGE, LoadError
from epviz.io.formats.contract import Fragment, Joint, Placed, Unfinished
from epviz.io.formats.epv.container import Record

RUN, STEPS, CHUNK = "capture-run", "capture-steps", "capture-chunk"
STOP = "capture-stop"
"""A record with the fields of a `Stop`, and no value."""
NOTES = "epviz_capture"
"""The key in `custom_data` under which a captured episode or chunk has its run's settings."""
MODEL_ACTIONS = "model_actions"
"""The extra output that holds the model's action, where the env may have got another."""
STAMP = "iteration", "weights_version", "time"
"""The settings that each episode has of its own."""
MAX_SKIPS = 10**7
"""The most skips at the start of a time map that a file may give as a number."""

ByAgent = dict[AgentID, Any]


class Mishap(StrEnum):
    """A way in which RLlib parted from what the env did. Files hold the values."""

    # Why some steps reached no chunk
    ENOUGH_EPISODES = "enough-episodes"
    ENV_FAILED = "env-failed"
    RAISED = "raised"
    LEFT_OUT = "left-out"
    NO_OBSERVATION = "no-observation"
    # RLlib ended an episode, and the env went on
    NOT_RESET = "not-reset"
    UNSEEN_RESET = "unseen-reset"
    NO_RESET_BEFORE = "no-reset-before"  # This one is noted on RLlib's chunk.
    # The env was reset in the step that ended its episode
    LAST_OBSERVATION = "last-observation"
    FIRST_STEP = "first-step"


@dataclass(frozen=True)
class CaptureSettings:
    """What is known of the run that a chunk comes from. docs/capture.md explains each field.

    The defaults are those of a chunk that was not captured: None is "not known". Files and
    `custom_data` hold the settings as a plain dict, so that they open without this class.
    """

    captured: bool = False
    handed_on: bool = False
    abandoned: bool = False
    episode_lookback_horizon: int | None = None
    rollout_fragment_length: int | None = None
    batch_mode: str | None = None
    num_learners: int | None = None
    learner_connector: bool = False
    connectors: Sequence[str] = ()
    num_frames: int = 1  # Without a frame stack, the model sees one frame.
    stateful: Mapping[str, bool] = field(default_factory=dict)
    worker_index: int | None = None
    evaluation: bool = False
    ray_version: str | None = None
    every: int = 1
    model_inputs: bool = False
    num_envs: int | None = None
    mishaps: Sequence[tuple[str, int, int]] = ()  # A `Mishap`, and from which env step to which.
    raised: str | None = None
    trial: str | None = None
    iteration: int | None = None
    weights_version: int | None = None
    time: float | None = None
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def parted_at(self) -> int | None:
        """The env step after which RLlib put the episode's steps into others, if it did."""
        parts = Mishap.NOT_RESET, Mishap.UNSEEN_RESET
        return min((stop for why, _, stop in self.mishaps if why in parts), default=None)


_SETTINGS = frozenset(setting.name for setting in fields(CaptureSettings)) - {"captured"}
_NOT_CAPTURED = CaptureSettings()


def settings_of(chunk: Chunk) -> CaptureSettings:
    """The settings that a capture or a replay left on a chunk. Unknown ones are passed over."""
    if NOTES not in chunk.custom_data:
        return _NOT_CAPTURED
    stored = chunk.custom_data[NOTES] or {}
    known = {name: stored[name] for name in _SETTINGS if stored.get(name) is not None}
    return CaptureSettings(captured=True, **known)


def note_settings(chunk: Chunk, like: Chunk | None = None, **settings: Any) -> None:
    """Leaves settings on a chunk: a copy of those of `like`, with `settings` in their place."""
    inherited = {} if like is None else like.custom_data.get(NOTES) or {}
    chunk.custom_data[NOTES] = copy.deepcopy({**inherited, **settings})


def pack(steps: Sequence[LoggedStep]) -> dict[str, Any]:
    """Steps as a few long columns, which are far quicker to encode than many small dicts.

    Empty fields are left out, but for the observations: steps in which nothing happened count too.
    """
    return {
        name: {
            "counts": list(map(len, dicts)),
            "agents": list(chain.from_iterable(dicts)),
            "values": _columns(list(chain.from_iterable(map(dict.values, dicts)))),
        }
        for name, dicts in zip(LoggedStep._fields, zip(*steps, strict=True), strict=False)
        if name == "observations" or any(dicts)
    }


def _columns(values: list[Any]) -> Any:
    """A dict of columns for dicts that have the same keys. Other values stay a list."""
    first = values[0] if values else None
    if type(first) is dict and first:
        keys = list(first)
        if all(type(value) is dict and list(value) == keys for value in values):
            return {key: _columns([value[key] for value in values]) for key in keys}
    return values


def _rows(columns: Any) -> list[Any]:
    if not isinstance(columns, dict):
        return list(columns)
    rows = zip(*map(_rows, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _unpack(packed: dict[str, Any]) -> list[LoggedStep]:
    found = {}
    for name, column in packed.items():
        pairs = zip(column["agents"], _rows(column["values"]), strict=True)
        found[name] = [dict(islice(pairs, count)) for count in column["counts"]]
    size = max(map(len, found.values()), default=0)
    columns = (found.get(name) or [{} for _ in range(size)] for name in LoggedStep._fields)
    return [LoggedStep(*parts) for parts in zip(*columns, strict=True)]


class LogPiece(NamedTuple):
    """Some consecutive steps of a true episode, not yet read."""

    start: int
    stop: int
    episode_id: str
    paid: float | None
    record: Record
    settings: dict[str, Any]


class CapturedFile(Fragment):
    """RLlib's chunks in one file of a capture, and its pieces of true episodes, from its index."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self._listed: list[Entry | tuple[str, LogPiece]] = []
        self._stops: list[Stop] = []

    def add(self, record: Record) -> None:
        kind = record.about["kind"]
        if kind == RUN:
            self._settings = dict(record.about["settings"])
        elif kind == STOP:
            self._stops.append(Stop._make(record.about[name] for name in Stop._fields))
            hash(self._stops[-1])  # It raises for a damaged one, whose fields are not plain.
        elif kind == CHUNK:
            read, file = partial(record.read, partial(_chunk, self._settings)), record.file
            where: dict[str, Any] = {"source": file.name, "files": (str(file.path),)}
            where["is_stray"] = "within" in record.about
            self._listed.append(Entry(*record.span(), None, read, handed_on=True, **where))
        elif kind == STEPS:
            episode_id, start, stop = record.span()
            piece = LogPiece(start, stop, episode_id, record.paid(), record, self._settings)
            self._listed.append((str(record.about["key"]), piece))

    def join(self, joint: Joint) -> Iterator[Placed]:
        joint.stops += self._stops
        for item in self._listed:
            if isinstance(item, Entry):
                yield joint.next_place(), item
                continue
            episode = joint.unfinished(_TrueEpisode, item[0])
            if not episode.pieces:
                episode.place = joint.next_place()
            episode.pieces.append(item[1])


@dataclass
class _TrueEpisode(Unfinished):
    place: int = 0
    pieces: list[LogPiece] = field(default_factory=list)

    def entries(self) -> Iterator[Placed]:
        """One for each unbroken stretch, since files in the middle may be missing."""
        stretches: list[list[LogPiece]] = []
        for piece in sorted(self.pieces, key=lambda piece: piece[:2]):
            reached = stretches[-1][-1].stop if stretches else -math.inf
            if piece.start == reached:
                stretches[-1].append(piece)
            elif reached < piece.start < piece.stop:
                stretches.append([piece])  # What is left is a copy of a file, or has no steps.
        for stretch in stretches:
            sums = [piece.paid for piece in stretch if piece.paid is not None]
            first, files = stretch[0], (str(piece.record.file.path) for piece in stretch)
            entry = Entry(
                first.episode_id,
                first.start,
                stretch[-1].stop,
                sum(sums) if len(sums) == len(stretch) else None,
                partial(_true, stretch),
                is_truth=True,
                source=first.record.file.name,
                files=tuple(dict.fromkeys(files)),
            )
            yield self.place, entry


def _chunk(settings: dict[str, Any], state: dict[str, Any]) -> Chunk:
    notes = {"mishaps": mishaps} if (mishaps := state.pop("mishaps", None)) else {}
    notes.update(zip(STAMP, state.pop("stamp", ()), strict=False))
    for time_map in state.get("env_t_to_agent_t", {}).values():
        if skips := time_map.pop("skips", 0):
            if skips > MAX_SKIPS:
                raise ValueError(f"a time map starts with {skips} skips")
            time_map["data"] = [SKIP] * skips + time_map["data"]
    chunk = from_rllib_state(state)
    set_provenance(chunk, Provenance.RLLIB_CUT)  # A runner hands on what it has cut.
    chunk.custom_data[NOTES] = {**copy.deepcopy(settings), "handed_on": True, **notes}
    return chunk


def _true(stretch: list[LogPiece]) -> Chunk:
    logs = [piece.record.read() for piece in stretch]
    try:
        episode = _replay(stretch[0].start, logs)
        abandoned = any(log["abandoned"] for log in logs)
        notes: dict[str, Any] = {"handed_on": False, "abandoned": abandoned}
        notes.update(zip(STAMP, logs[0].get("stamp", ()), strict=False))
        mishaps = (mishap for log in logs for mishap in log.get("mishaps", ()))
        if distinct := {(str(why), int(start), int(stop)): None for why, start, stop in mishaps}:
            notes["mishaps"] = list(distinct)
        if raised := [log["raised"] for log in logs if "raised" in log]:
            notes["raised"] = str(raised[-1])
    except DAMAGE as error:
        cause = f"the steps of episode {stretch[0].episode_id!r} are damaged ({error!r:.200})."
        raise LoadError(stretch[0].record.file.name, cause) from error
    episode.custom_data[NOTES] = {**copy.deepcopy(stretch[-1].settings), **notes}
    return episode


def _replay(start: int, logs: list[dict[str, Any]]) -> Chunk:
    def merged(name: str) -> ByAgent:
        return {agent: value for log in logs for agent, value in log[name].items()}

    names = "agent_episode_ids", "modules", "observation_spaces", "action_spaces"
    roster, first = Roster(*map(merged, names)), logs[0]
    steps = [step for log in logs for step in _unpack(log["steps"])]
    mishaps = (mishap for log in logs for mishap in log.get("mishaps", ()))
    if unreset := [stop for why, _, stop in mishaps if why == Mishap.NOT_RESET]:
        _drop_false_endings(dict(enumerate(steps, start + 1 if start else 0)), unreset)
    opened = {agent: Open(*parts) for agent, parts in first["open"].items()}
    _settle_outputs(steps, opened, roster)
    violations = [
        Violation(code, agent, env_t, text, freeze(data))
        for log in logs
        for code, agent, env_t, text, data in log["violations"]
    ]
    return from_log(first["id"], roster, start, opened, steps, violations, first["multi_agent"])


def _drop_false_endings(steps: dict[int, LoggedStep], unreset: list[int]) -> None:
    """Around the env steps that RLlib took for resets, drops the flags that the env played past."""
    last_seen = {agent: env_t for env_t, step in steps.items() for agent in step.observations}
    for env_t in unreset:
        for flags in (steps[env_t].terminateds, steps[env_t].truncateds):
            for agent in [agent for agent in flags if last_seen.get(agent, env_t) > env_t]:
                del flags[agent]
    for step in list(steps.values())[:-1]:
        step.terminateds.pop(ALL, None)
        step.truncateds.pop(ALL, None)


def _settle_outputs(steps: list[LoggedStep], opened: dict[AgentID, Open], roster: Roster) -> None:
    """Keeps the outputs that all of a module's actions have: random ones have none.

    A random action reaches the env unchanged, so it is its own model action.
    """
    taken = [(agent, *last.acted) for agent, last in opened.items() if last.acted]
    for step in steps:
        taken += ((a, action, step.outputs.setdefault(a, {})) for a, action in step.actions.items())
    by_module: dict[Any, list[tuple[Any, ...]]] = {}
    for act in taken:
        by_module.setdefault(roster.module_ids.get(act[0]), []).append(act)
    for acts in by_module.values():
        kept = set.intersection(*(set(outputs) for *_, outputs in acts)) - {MODEL_ACTIONS}
        if any(
            _is_continuous(roster.action_spaces.get(agent))
            or not same(action, outputs[MODEL_ACTIONS])
            for agent, action, outputs in acts
            if MODEL_ACTIONS in outputs
        ):
            kept.add(MODEL_ACTIONS)
        for _, action, outputs in acts:
            outputs.setdefault(MODEL_ACTIONS, action)
            for key in outputs.keys() - kept:
                del outputs[key]


def _is_continuous(space: Any) -> bool:
    """Whether RLlib may rescale or clip the actions of a space on their way to the env."""
    if isinstance(space, spaces.Dict):
        return any(map(_is_continuous, space.values()))
    if isinstance(space, spaces.Tuple):
        return any(map(_is_continuous, space))
    return isinstance(space, spaces.Box)
