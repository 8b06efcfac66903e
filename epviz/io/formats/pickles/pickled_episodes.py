"""The episodes in a pickle, wherever they lie in it: as objects or states, alone or in buffers."""

from __future__ import annotations

import re
import zipfile
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode, leaves
from epviz.engine.chunks import Chunk
from epviz.engine.errors import UnsupportedError
from epviz.engine.values import ATOMS, rebuild
from epviz.engine.view import ChunkView
from epviz.io import archives, limits
from epviz.io.catalog import Entry
from epviz.io.formats.contract import Format, Input, Tell, untold
from epviz.io.formats.pickles import unpickler
from epviz.io.formats.pickles.gym_spaces import Spaces
from epviz.io.formats.pickles.unpickler import StandIn

_SIGN = re.compile(rb"\x80[\x02-\x0f]|\(+[ld]p\d|\(*[\]}]q|\(*c[\w.]+\n[\w.]+\n[pq(]")
_COLUMNS = ("observations", "actions", "rewards")
_SHARED = ("id_", "is_terminated", "is_truncated", "_start_time", "_last_step_time")
_OLD_NAMES = {
    "_hanging_actions_end": ("_hanging_actions", "_agent_buffered_actions"),
    "_hanging_rewards_end": ("_hanging_rewards", "_agent_buffered_rewards"),
    "_hanging_extra_model_outputs_end": (
        "_hanging_extra_model_outputs",
        "_agent_buffered_extra_model_outputs",
    ),
    "_hanging_rewards_begin": (),
    "_agent_to_module_mapping": (),
    "custom_data": ("_custom_data",),
}
_MAX_UNRECORDED_STEPS = 100_000
"""How much longer than its longest time map a chunk may claim to be."""


class PickleFormat(Format):
    """Pickles, alone or in the archive that `torch.save` puts around one."""

    name = "pickle"
    parsed_whole = True

    def knows_file(self, head: bytes) -> bool:
        return bool(_SIGN.match(head))

    def knows_zip(self, members: list[str]) -> bool:
        folder = _folder(members)
        return f"{folder}/data.pkl" in members and f"{folder}/version" in members

    def entries(self, given: Input) -> list[Entry]:
        return [Entry.of(chunk, summed=True) for chunk in chunks_of(given)]


def chunks_of(given: Input) -> list[Chunk]:
    with given.path.open("rb") as file:
        if not file.read(4).startswith(archives.ZIP):
            file.seek(0)
            return chunks_in(file.read(), given.tell)
    allowance = limits.archive_allowance(given.path.stat().st_size)
    with zipfile.ZipFile(given.path) as archive:
        folder = _folder(archive.namelist())

        def member(name: str) -> bytes:
            return archives.read_member(archive, f"{folder}/{name}", allowance)

        return chunks_in(member("data.pkl"), untold, lambda key: member(f"data/{key}"))


def _folder(members: list[str]) -> str:
    return members[0].partition("/")[0] if members else ""


def chunks_in(data: bytes, tell: Tell, storages: unpickler.Storages | None = None) -> list[Chunk]:
    """The chunks in the pickles of a file, in order. The arguments are `unpickler.load_all`'s.

    Raises:
        ValueError: There are none, or the file is damaged. The text can follow the file's name.
    """
    chunks: list[Chunk] = []
    spaces, held = Spaces(), ""
    for value in unpickler.load_all(data, tell, storages):
        held = held or _describe(value)
        for fields in _find(value):
            try:
                chunks.append(_chunk(fields, spaces))
            except UnsupportedError as error:
                raise ValueError(f"in its episode number {len(chunks) + 1}, {error}") from error
            except MemoryError:
                raise
            except Exception as error:  # Any value can stand anywhere in a damaged state.
                raise ValueError(
                    f"its episode number {len(chunks) + 1} is damaged, or has an unknown layout "
                    f"({type(error).__name__}: {str(error)[:200]})"
                ) from error
    if not chunks:
        raise ValueError(f"it is a pickle of {held}, with no RLlib episode or episode state in it")
    return chunks


def inert(value: Any) -> Any:
    """An unpickled value with text in place of each object that was not rebuilt."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is np.ndarray:
        if not value.dtype.hasobject:
            return value
        return leaves.objects(inert(value.ravel().tolist())).reshape(value.shape)
    if isinstance(value, dict):
        return kind({inert(key): inert(child) for key, child in value.items()})
    if isinstance(value, list | tuple):
        return rebuild(value, [inert(child) for child in value])
    if isinstance(value, set | frozenset | deque):
        return kind(map(inert, value))
    return repr(value) if isinstance(value, StandIn | np.dtype) else value


def _describe(value: Any) -> str:
    if isinstance(value, StandIn):
        return ascii(value.name)
    if isinstance(value, dict) and value:
        return f"a dict with the keys {ascii(inert(list(value)[:6]))[:200]}"
    empty = isinstance(value, dict | list | tuple) and not value
    return f"an empty {type(value).__name__}" if empty else f"a {type(value).__name__}"


def _fields(value: Any) -> dict[Any, Any]:
    """The attributes of an object, or the entries of a state. Older states are lists of pairs."""
    if isinstance(value, StandIn):
        return value.attributes
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and all(map(_is_entry, value)):
        return dict(value)
    return {}


def _is_entry(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str


def _find(value: Any) -> Iterator[dict[Any, Any]]:
    fields = _fields(value)
    if "window" in fields and isinstance(fields["window"], dict) and "tracks" in fields["window"]:
        yield fields  # One of epviz's own.
        return
    if "id_" in fields and ("agent_episodes" in fields or "observations" in fields):
        yield fields
        return
    children: Any = ()
    if "episodes" in fields and "episode_id_to_index" in fields:  # A replay buffer.
        children = [fields["episodes"]]
    elif isinstance(value, StandIn):
        children = [value.args, value.state]
    elif isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple | deque):
        children = value
    elif isinstance(value, np.ndarray) and value.dtype.kind == "O":
        children = value.ravel()
    for child in children:
        if type(child) not in ATOMS:
            yield from _find(child)


def _chunk(fields: dict[Any, Any], spaces: Spaces) -> Chunk:
    chunk: Chunk
    if "window" in fields:
        kind = MultiAgentEpisode if "_agent_to_module_mapping" in fields else SingleAgentEpisode
        chunk = kind.from_state(_own_state(fields, spaces))
    elif "agent_episodes" in fields:
        chunk = MultiAgentEpisode.from_state(_multi_agent_state(fields, spaces))
    else:
        chunk = SingleAgentEpisode.from_state(_single_agent_state(fields, spaces))
    hash(chunk.id_)
    chunk.validate()
    ChunkView(chunk).paid()
    return chunk


def _own_state(fields: dict[Any, Any], spaces: Spaces) -> dict[str, Any]:
    state: dict[str, Any] = {**inert(fields), "agent_to_module_mapping_fn": None}
    pairs = zip(fields["window"]["tracks"], state["window"]["tracks"], strict=True)
    for source, target in [(fields, state), *((old[1], new[1]) for old, new in pairs)]:
        for name in {"observation_space", "action_space"} & source.keys():
            target[name] = spaces.of(source[name])
    return state


def _either(fields: dict[Any, Any], name: str) -> Any:
    names = (name, *_OLD_NAMES[name])
    return inert(next((fields[name] for name in names if name in fields), None))


def _buffer(value: Any) -> dict[str, Any]:
    """The state of a lookback buffer. The oldest episodes have bare lists and arrays."""
    fields = _fields(value)
    if not ("data" in fields and "lookback" in fields):
        fields = {"data": [] if value is None else value, "lookback": 0}
    data, lookback = fields["data"], int(fields["lookback"])
    if isinstance(data, StandIn):
        raise UnsupportedError(f"a column is made by {data.name!a}, which epviz does not run")
    if isinstance(data, str | bytes) or lookback < 0:
        raise ValueError("a column is not a list or an array with a lookback")
    return {"data": inert(data), "lookback": lookback}


def _single_agent_state(fields: dict[Any, Any], spaces: Spaces) -> dict[str, Any]:
    names = (*_SHARED, "agent_id", "module_id", "multi_agent_episode_id")
    state = {name: inert(fields.get(name)) for name in names}
    state.update({name: _buffer(fields[name]) for name in _COLUMNS})
    outputs = fields.get("extra_model_outputs") or {}
    for name in ("observation_space", "action_space"):
        state[f"_{name}"] = spaces.of(fields.get(f"_{name}", fields.get(name)))
    return {
        **state,
        "infos": _buffer(fields.get("infos")),
        "extra_model_outputs": {inert(key): _buffer(column) for key, column in outputs.items()},
        "t_started": fields.get("t_started") or 0,
        "custom_data": _either(fields, "custom_data"),
    }


def _multi_agent_state(fields: dict[Any, Any], spaces: Spaces) -> dict[str, Any]:
    maps = {inert(agent): _buffer(times) for agent, times in fields["env_t_to_agent_t"].items()}
    start, stop = int(fields["env_t_started"]), int(fields["env_t"])
    claimed = max([stop - start, *(times["lookback"] for times in maps.values())])
    recorded = max((len(times["data"]) for times in maps.values()), default=0)
    if claimed > recorded + _MAX_UNRECORDED_STEPS:
        raise UnsupportedError(
            f"the chunk claims {claimed:,} env steps but has the times of {recorded:,}, and the "
            f"limit is {_MAX_UNRECORDED_STEPS:,} more"
        )
    return {
        **{name: inert(fields.get(name)) for name in _SHARED},
        **{name: _either(fields, name) for name in _OLD_NAMES},
        **{name: spaces.of(fields.get(name)) for name in ("observation_space", "action_space")},
        "env_t_started": start,
        "env_t": stop,
        "env_t_to_agent_t": maps,
        "agent_episodes": [
            (inert(agent), _single_agent_state(_fields(episode), spaces))
            for agent, episode in dict(fields["agent_episodes"]).items()
        ],
    }
