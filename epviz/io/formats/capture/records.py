"""The pieces of true episodes, and RLlib's chunks, as records of columns. It needs no Ray.

A chunk's columns refer to the pieces of its episode wherever they have the very same bytes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from epviz.engine.agent_logs import (
    AgentLog,
    Stacked,
    as_rows,
    as_steps,
    from_agent_logs,
    joined,
)
from epviz.engine.assembly import Roster
from epviz.engine.chunks import Chunk, add_frames
from epviz.engine.errors import AgentID
from epviz.engine.rllib_layout.exporter import BUFFERS
from epviz.engine.time_maps import SKIP
from epviz.engine.values import same
from epviz.io.errors import LoadError, reporting
from epviz.io.formats.capture import building
from epviz.io.formats.capture.folders import ROTATED_AWAY, is_rotated_away
from epviz.io.formats.capture.settings import MODEL_ACTIONS
from epviz.io.formats.epv import packed
from epviz.io.formats.epv.column_codec import ColumnReader, ColumnWriter, Written
from epviz.io.formats.epv.packed import Footage, Spot

Piece = tuple[int, int, Spot]
"""The env steps at which a piece of a true episode starts and stops, and where it is."""

_OUTPUTS = "extra_model_outputs"
_FLAGS = "terminateds", "truncateds"
_KNOWN_TO_THE_PARENT = "agent_id", "multi_agent_episode_id", "_start_time", "_last_step_time"


# Writing


def write_piece(
    facts: dict[str, Any],
    logs: Mapping[AgentID, AgentLog],
    span: tuple[int, int],
    written: Written,
    columns: ColumnWriter,
) -> list[Any]:
    """With all but the last argument, a `Fill`. It notes its columns in `written`.

    Args:
        facts: All that is known beside the steps. `building.true_episode` reads it.
    """
    columns.remember_in(written, span[0])
    agents = []
    for agent, log in logs.items():
        fields: dict[str, list[Any]] = {}
        for name, (times, values) in log.items():
            fields[name] = [columns.raw(times.tobytes()), len(times)]
            if name not in _FLAGS:
                fields[name].append(columns.column(values, (agent, name)))
        agents.append([columns.encode(agent), fields])
    # A byte for each step, so that a small file cannot claim endless steps with no events.
    count = columns.raw(bytes(span[1] - span[0]))
    stated = {name: fact for name, fact in facts.items() if fact or name == "id"}
    return [columns.encode(stated), count, agents]


def write_chunk(state: dict[str, Any], written: Written, columns: ColumnWriter) -> list[Any]:
    """With all but the last argument, a `Fill` for a `plain_state`, which is used up."""
    written = _by_rllibs_names(written)
    if "agent_episodes" not in state:
        return _write_agent(state, None, written, columns)
    agents, maps = [], []
    for agent, part in state.pop("agent_episodes").items():
        own = {name: value for name, value in part.items() if name not in _KNOWN_TO_THE_PARENT}
        agents.append([columns.encode(agent), _write_agent(own, agent, written, columns)])
    for agent, time_map in state.pop("env_t_to_agent_t").items():
        entries = [-1 if entry == SKIP else entry for entry in time_map["data"]]
        if entries.count(-1) == time_map["data"].count(SKIP):
            time_map |= {"data": None}
        told = None if time_map["data"] else columns.column(entries)
        maps.append([columns.encode(agent), columns.encode(time_map), told])
    return [columns.encode(_stated(state)), {"agents": agents, "maps": maps}]


def _by_rllibs_names(written: Written) -> Written:
    """RLlib has a column for each output, and keeps the model's action in place of the env's."""
    found = dict(written)
    for path, parts in written.items():
        if path[1] == "outputs" and isinstance(path[2], tuple):
            name = ("actions",) if path[2][1] == MODEL_ACTIONS else (_OUTPUTS, path[2][1])
            found[path[0], *name, *path[3:]] = parts
    return found


def _write_agent(
    state: dict[str, Any], agent: AgentID, written: Written, columns: ColumnWriter
) -> list[Any]:
    def stored(buffer: dict[str, Any], *path: Any) -> list[Any]:
        columns.refer_to(written, lookback := int(buffer["lookback"]))
        return [lookback, columns.column(buffer["data"], (agent, *path))]

    buffers = [stored(state.pop(name), name) for name in BUFFERS]
    outputs = [
        [columns.encode(key), *stored(buffer, _OUTPUTS, key)]
        for key, buffer in state.pop(_OUTPUTS).items()
    ]
    return [columns.encode(_stated(state)), buffers, outputs]


def _stated(state: dict[str, Any]) -> dict[str, Any]:
    """Without what a reader takes for granted."""
    return {k: v for k, v in state.items() if v is not None and (type(v) is not dict or v)}


# Reading


def fail(spot: Spot, error: Exception) -> NoReturn:
    """Turns what reading a record has raised into a LoadError."""
    if is_rotated_away(packed.path_of(spot)):
        raise LoadError(packed.name_of(spot), ROTATED_AWAY) from None
    with reporting(packed.name_of(spot), explained=False):
        raise error


def read_chunk(spot: Spot, pieces: Sequence[Piece]) -> Chunk:
    """One of RLlib's chunks, given the pieces that it refers to."""
    earlier = {}
    for start, _, piece in pieces:
        try:
            earlier[start] = packed.bytes_of(piece)
        except Exception as error:
            fail(piece, error)
    try:
        line, columns = packed.read(spot)
        columns.earlier = earlier
        state = _read_agent(columns, *line) if len(line) == 3 else _read_agents(columns, *line)
        return building.handed_on_chunk(packed.common_of(spot), state)
    except Exception as error:
        fail(spot, error)


def _read_agents(columns: ColumnReader, rest: Any, parts: dict[str, Any]) -> dict[str, Any]:
    decode = columns.decode
    state: dict[str, Any] = decode(rest)
    state["agent_episodes"] = {decode(a): _read_agent(columns, *own) for a, own in parts["agents"]}
    maps = state["env_t_to_agent_t"] = {}
    for agent, facts, told in parts["maps"]:
        time_map = maps[decode(agent)] = decode(facts)
        if told is not None:
            entries = columns.column(told)
            if type(entries) is not list or -1 in entries:
                entries = [SKIP if entry == -1 else entry for entry in entries]
            time_map["data"] = entries
    return state


def _read_agent(columns: ColumnReader, rest: Any, buffers: Any, outputs: Any) -> dict[str, Any]:
    state: dict[str, Any] = columns.decode(rest)
    for name, (lookback, told) in zip(BUFFERS, buffers, strict=True):
        state[name] = {"data": columns.column(told), "lookback": lookback}
    state[_OUTPUTS] = {
        columns.decode(key): {"data": columns.column(told), "lookback": lookback}
        for key, lookback, told in outputs
    }
    return state


def read_true(pieces: Sequence[Piece], filmed: Sequence[Footage] = ()) -> Chunk:
    """An unbroken stretch of a true episode, with the frames of those pieces that have any."""
    episode = _read_steps(pieces)
    for footage in filmed:
        try:
            add_frames(episode, packed.shots_of(footage))
        except Exception as error:
            fail(footage[0], error)
    return episode


def _read_steps(pieces: Sequence[Piece]) -> Chunk:
    facts, parts, on_host = [], [], True
    for start, stop, spot in pieces:
        try:
            (stated, count, agents), columns = packed.read(spot)
            columns.raw(count, stop - start)
            facts.append(columns.decode(stated))
            parts.append({columns.decode(a): _read_log(columns, fields) for a, fields in agents})
            on_host &= not columns.devices
        except Exception as error:
            fail(spot, error)
    start, stop, last = pieces[0][0], *pieces[-1][1:]
    try:
        logs, episode = joined(parts), None
        if on_host and not start and not building.missed_resets(facts):
            episode = _in_bulk(facts, logs, stop)
        if episode is None:
            steps = as_steps(logs, range(start + bool(start), stop + 1))
            episode = building.replayed(start, facts, steps)
        return building.true_episode(episode, facts, packed.common_of(last))
    except Exception as error:
        fail(last, error)


def _read_log(columns: ColumnReader, fields: dict[str, Any]) -> AgentLog:
    log = {}
    for name, (offset, count, *told) in fields.items():
        log[name] = columns.times(offset, count), columns.stacked(*told) if told else [True] * count
    return log


def _in_bulk(facts: list[dict[str, Any]], logs: dict[AgentID, AgentLog], stop: int) -> Chunk | None:
    roster = building.roster_of(facts)
    if (settled := _with_settled_outputs(logs, roster)) is None:
        return None
    violations, multi_agent = building.violations_in(facts), bool(facts[0].get("multi_agent"))
    return from_agent_logs(facts[0]["id"], roster, settled, stop, violations, multi_agent)


def _with_settled_outputs(
    logs: dict[AgentID, AgentLog], roster: Roster
) -> dict[AgentID, AgentLog] | None:
    """As `building` settles them. None unless all actions of a module have the same outputs."""
    keys: dict[Any, Any] = {}
    rescaled, outputs = set(), {}
    for agent, log in logs.items():
        if "actions" in log:
            module, own = roster.module_ids.get(agent), log["outputs"][1]
            if not isinstance(own, dict) and any(as_rows(own)):
                return None
            own = outputs[agent] = own if isinstance(own, dict) else {}
            if keys.setdefault(module, own.keys()) != own.keys():
                return None
            if MODEL_ACTIONS in own and (
                building.is_continuous(roster.action_spaces.get(agent))
                or not _same_actions(log["actions"][1], own[MODEL_ACTIONS])
            ):
                rescaled.add(module)
    settled = dict(logs)
    for agent, own in outputs.items():
        if roster.module_ids.get(agent) not in rescaled:
            own = {key: column for key, column in own.items() if key != MODEL_ACTIONS}
        settled[agent] = logs[agent] | {"outputs": (logs[agent]["outputs"][0], own)}
    return settled


def _same_actions(sent: Any, chosen: Any) -> bool:
    if type(sent) is type(chosen) is Stacked:
        return same(sent.array, chosen.array)
    return same(as_rows(sent), as_rows(chosen))
