"""Episodes in `.epv` files: `save`, and the format that lists them."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.assembly import stored_state
from epviz.engine.chunks import Chunk, add_frames, without_frames
from epviz.engine.errors import EpisodeError
from epviz.engine.film import readable
from epviz.engine.rllib_layout.conversion import as_ours, each_episode
from epviz.engine.view import ChunkView
from epviz.io.catalog import Entry
from epviz.io.disk import atomic, hold_version
from epviz.io.errors import LoadError, reporting
from epviz.io.formats.capture.folders import is_rotated_away
from epviz.io.formats.capture.step_logs import Version1File
from epviz.io.formats.capture.stretches import CaptureFile
from epviz.io.formats.contract import Format, Fragment, Input
from epviz.io.formats.epv.codec import Encoder, UnstorableError
from epviz.io.formats.epv.container import MAGIC, Record, Writer, read_records
from epviz.io.formats.epv.packed import PackedFile
from epviz.io.formats.epv.reels import FRAMES, Reel
from epviz.wording import printable

KINDS: dict[str, Any] = {"multi-agent": MultiAgentEpisode, "single-agent": SingleAgentEpisode}


def save(episodes: Any, path: str | os.PathLike[str]) -> None:
    """Writes an episode or several, ours or RLlib's, to an `.epv` file, all or nothing.

    The agents' module ids are stored, but not the function that chose them.

    Raises:
        ValueError: A value cannot be stored, or an episode is damaged. The message names it, and
            `path` is as it was.
    """
    target = Path(path).expanduser()
    name, folder = printable(str(target)), printable(str(target.parent))
    if target.is_dir():
        raise IsADirectoryError(f"Expected the name of a file to save to, got the folder {name}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {name}: there is no folder {folder}.")
    with atomic(target.resolve()) as file:
        writer = Writer(file, Encoder(borrow=True))
        try:
            for episode in each_episode(episodes):
                _add(writer, as_ours(episode), replaces=target.exists())
            writer.close()
        finally:
            writer.abandon()


def _add(writer: Writer, chunk: Chunk, replaces: bool) -> None:
    """A file that it `replaces` may be the last to hold a frame, so then none is left out."""
    try:
        state, view = stored_state(without_frames(chunk)), ChunkView(chunk)
    except EpisodeError as error:
        raise ValueError(f"Cannot save episode {chunk.id_!r}. {error}") from None
    if view.device is not None and view.device.type == "meta":
        raise ValueError(f"Cannot save episode {chunk.id_!r}: meta tensors have no values.")
    paid = view.paid()
    about = {
        "kind": "multi-agent" if isinstance(chunk, MultiAgentEpisode) else "single-agent",
        "id": str(chunk.id_),
        "start": int(view.start),
        "stop": int(view.stop),
        "paid": paid if math.isfinite(paid) else None,
    }
    try:
        writer.add(about, state, view.film if replaces else readable(view.film))
    except LoadError as error:
        error.add_note("To leave out the frames that cannot be read, save under a new name.")
        raise
    except UnstorableError as error:
        raise ValueError(
            f"Cannot save episode {chunk.id_!r}: {_where(state, error.path)} is {error.what}. "
            "Replace it with arrays, numbers, text or containers of those."
        ) from None


def _where(state: dict[str, Any], path: list[Any]) -> str:
    """A path into a state, in the user's terms."""
    owner = "its"
    if path[:2] == ["window", "tracks"]:
        agent, track = state["window"]["tracks"][path[2]]
        owner, path = "its" if agent is None else f"agent {agent!r}'s", path[4:] or ["id"]
        if path[0] in ("observations", "infos", "actions") and type(track[path[0]]) is list:
            owner = f"at env step {track['obs_t'][path[1]]}, {owner}"
            path = [path[0], *path[2:]]
    elif path[0] == "_agent_to_module_mapping":
        return f"the id of agent {path[1]!r}, or its module id,"
    elif path[0] == "window":
        path = path[1:]
    return f"{owner} {path[0]}" + "".join(f"[{key!r}]" for key in path[1:6])


def _with_frames(build: Callable[[Any], Chunk], record: Record, state: Any) -> Chunk:
    """Users' pickles name this function."""
    chunk, reel = build(state), Reel(record.file, record.about[FRAMES], hold_version(record.file))
    add_frames(chunk, reel.shots(state[FRAMES]))
    return chunk


class EpvFormat(Format):
    """What `save` writes, and the files of a capture."""

    name = ".epv"

    def knows_file(self, head: bytes) -> bool:
        return head[:4] == b"PK\x03\x04" and head[30:].startswith(MAGIC.encode())

    def entries(self, given: Input) -> Iterator[Entry | Fragment]:
        try:
            yield from self._entries(given)
        except LoadError:
            if not is_rotated_away(given.path):
                raise

    def _entries(self, given: Input) -> Iterator[Entry | Fragment]:
        with reporting(given.name, explained=False):
            packed = PackedFile.at(given.path, given.name)
            listed = None if packed is None else CaptureFile(packed)
        if listed is not None:
            yield listed
            return
        captured = Version1File()
        records = read_records(given.path, given.name)
        for record in records:
            try:
                if str(kind := record.about["kind"]).startswith("capture"):
                    captured.add(record)
                    continue
                build = KINDS[kind].from_state
                if FRAMES in record.about:
                    build = partial(_with_frames, build, record)
                read = partial(record.read, build)
                entry = Entry(*record.span(), record.paid(), read)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                deque(records, 0)  # A wrong checksum at the index's end is the better cause.
                raise ValueError(f"its index is damaged ({error!r})") from error
            yield entry
        yield captured
