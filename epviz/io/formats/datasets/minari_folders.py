"""Minari datasets on disk, read without Minari. Of their metadata, only ids and spaces are used."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from epviz.engine import SingleAgentEpisode
from epviz.extras import is_a
from epviz.io import limits
from epviz.io.catalog import Entry, FileNote, Loaded, announce
from epviz.io.disk import FileVersion
from epviz.io.errors import located, reporting
from epviz.io.formats.contract import Format, Fragment, Input, Noted
from epviz.io.formats.datasets import members
from epviz.io.formats.datasets.hdf5_members import Hdf5File
from epviz.io.formats.datasets.members import Nest, Unread
from epviz.io.formats.datasets.minari_arrow import arrow_columns
from epviz.io.formats.datasets.minari_episodes import COLUMNS, decoded, episode_from, space_from

MAIN, METADATA = "main_data.hdf5", "metadata.json"
EPISODE = re.compile(r"episode_(\d{1,18})")
_PART = re.compile(r"part-(\d{1,9})\.(arrow|parquet)")
_SPACES = ("observation_space", "action_space")


class MinariFormat(Format):
    """A dataset's `data` folder, or the folder around it if that has nothing else to read."""

    name = "Minari"

    def knows_folder(self, folder: Path) -> bool:
        if _is_data(folder):
            return True
        return _is_data(folder / "data") and all(
            child.name == "data" or child.name.startswith(".") or child.suffix == ".md"
            for child in folder.iterdir()
        )

    def folders_in(self, members: list[str]) -> Iterator[str]:
        names = set(members)
        for path in map(PurePosixPath, members):
            folder = path.parent if path.name == MAIN else path.parent.parent
            is_part = path.parent.name == "0" and _PART.fullmatch(path.name)
            if (path.name == MAIN or is_part) and str(folder / METADATA) in names:
                yield str(folder)

    def entries(self, given: Input) -> Iterator[Entry | Fragment]:
        if not _is_data(given.path):
            given = given._replace(path=_inside(given.path, "data"))
        return dataset_entries(given)


def _is_data(folder: Path) -> bool:
    """It goes by names alone, so that a damaged dataset is reported as one."""
    if not (folder / METADATA).is_file():
        return False
    parts = (folder / "0").glob("part-*")
    return (folder / MAIN).exists() or any(_PART.fullmatch(part.name) for part in parts)


def is_main_file(path: Path) -> bool:
    """Whether an HDF5 file is laid out as Minari's."""
    file = Hdf5File(path)
    with file.opened() as root:
        name = next(filter(EPISODE.fullmatch, root), None)
        first: Any = None if name is None else file.child(root, name)
        return isinstance(first, Unread) or (
            hasattr(first, "keys") and "terminations" in list(first)
        )


def is_dataset(source: Any) -> bool:
    return is_a(source, "minari", "MinariDataset")


def loaded_from(dataset: Any) -> Loaded:
    """The episodes that a `MinariDataset` has chosen, in its order. Its folder is read."""
    folder, chosen = Path(dataset.storage.data_path), list(map(int, dataset.episode_indices))
    with reporting(folder):
        given = Input(folder.absolute(), str(folder))
        listed = list(dataset_entries(given, chosen)) if chosen else []
    announce(notes := [item.note for item in listed if isinstance(item, Noted)], stacklevel=3)
    return Loaded([item for item in listed if isinstance(item, Entry)], (), (), notes=notes)


def _inside(folder: Path, name: str) -> Path:
    if (path := folder / name).is_symlink():
        raise ValueError(
            f"{name!r} is a link, which epviz does not follow in a dataset. Copy the dataset with "
            "`cp -rL`"
        )
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{name!r} is a pipe or a device, not a file")
    return path


def _json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, located(f"its {METADATA} is damaged"):
        found = json.loads(limits.read_within(file, limits.MAX_CELL_BYTES))
        if not isinstance(found, dict):
            raise ValueError(f"expected an object, got {type(found).__name__}")
        return found


class _MinariFacts(NamedTuple):
    id: str | None
    episodes: Any
    spaces: tuple[Any, Any]


@lru_cache(maxsize=8)
def _about(file: FileVersion) -> _MinariFacts:
    """From metadata.json. Before Minari 0.5, the same was in the attributes of the HDF5 file."""
    file.require_unchanged()
    if file.path.name == METADATA:
        stored = _json(file.path)
    else:
        with Hdf5File(file.path).opened() as root:
            stored = {
                key: root.attrs.get(key) for key in ("dataset_id", "total_episodes", *_SPACES)
            }
    found = []
    for key in _SPACES:
        with located(f"the {key} in its metadata is damaged"):
            found.append(space_from(stored.get(key)))
    id_ = stored.get("dataset_id")
    return _MinariFacts(
        id_ if isinstance(id_, str) else None, stored.get("total_episodes"), (*found,)
    )


class _MinariEpisode(NamedTuple):
    number: int
    steps: int
    paid: float | None
    files: tuple[FileVersion, ...]
    group: str = ""  # In an HDF5 file.


def dataset_entries(given: Input, chosen: list[int] | None = None) -> Iterator[Entry | Fragment]:
    """For a data folder, or an HDF5 file. Minari's own name for that brings its metadata along."""
    version = partial(FileVersion.at, alias=given.name)
    path, label = given.path, PurePosixPath(given.name).name
    if path.name == MAIN and (path.parent / METADATA).is_file() and not path.is_symlink():
        path = path.parent
    if path.is_dir():
        metadata, main = version(_inside(path, METADATA)), _inside(path, MAIN)
        label = path.parent.name if path.name == "data" else "minari"
    else:
        metadata, main = version(path), path
    about = _about(metadata)
    prefix = members.id_prefix(about.id or label, given._replace(path=path))
    left_out: dict[str, str] = {}
    if main.exists():
        listed = list(_in_hdf5(version(main), chosen, left_out))
    else:
        listed = list(_in_folders(path, given.name, chosen))
    for own in listed:
        id_ = f"{prefix}/episode_{own.number}"
        yield Entry(id_, 0, own.steps, own.paid, _MinariRead(id_, metadata, own), source=given.name)
    if left_out:
        yield Noted(FileNote(given.name, members.left_out_text(left_out)))
    stated = about.episodes
    if chosen is None and isinstance(stated, int | np.integer) and stated != len(listed):
        text = f"Its metadata counts {stated:,} episodes, but it holds {len(listed):,}."
        yield Noted(FileNote(given.name, text))


def _in_hdf5(
    version: FileVersion, chosen: list[int] | None, left_out: dict[str, str]
) -> Iterator[_MinariEpisode]:
    file, allowance = Hdf5File(version.path), limits.declared_allowance(version.size)
    with file.opened() as root:
        names = {name: EPISODE.fullmatch(name) for name in root}
        groups = {int(match[1]): name for name, match in names.items() if match}
        left_out.update({name: "is no episode" for name, match in names.items() if not match})
        for number in sorted(groups) if chosen is None else chosen:
            if number not in groups:
                raise ValueError(f"it has no episode {number}")
            with located(name := groups[number]):
                stored = file.members(_group(file, root, name), ["rewards"])
                members.require_readable(stored, "")
                rewards = members.read_rows(stored["rewards"], None, allowance)
                paid = members.numbers(rewards, "rewards")
            yield _MinariEpisode(number, len(paid), float(paid.sum(dtype=float)), (version,), name)


def _group(file: Hdf5File, root: Any, name: str) -> Any:
    if isinstance(group := file.child(root, name), Unread):
        raise ValueError(f"it {group.reason}")
    _require_columns(list(group) if hasattr(group, "keys") else [])
    return group


def _require_columns(names: Iterable[str]) -> None:
    if missing := [name for name in COLUMNS if name not in names]:
        found = members.listing(map(repr, names), 20) or "nothing"
        raise ValueError(f"expected Minari's {members.listing(map(repr, missing), 5)}, got {found}")


def _in_folders(data: Path, name: str, chosen: list[int] | None) -> Iterator[_MinariEpisode]:
    if chosen is None:
        names = (child.name for child in data.iterdir())
        chosen = sorted(int(each) for each in names if re.fullmatch(r"0|[1-9][0-9]*", each))
    for number in chosen:
        with located(f"episode {number}"):
            folder = _inside(data, str(number))
            found = (_PART.fullmatch(child.name) for child in folder.iterdir())
            matches = sorted(filter(None, found), key=lambda match: int(match[1]))
            parts = tuple(FileVersion.at(_inside(folder, match[0]), name) for match in matches)
            if not parts:
                raise ValueError("it has no Arrow or Parquet file")
            steps = _facts_beside(parts[0].path).get("total_steps")
            if type(steps) is not int or not 0 <= steps < 1 << 40:
                steps = len(_arrow_episode(parts, _allowance(parts))["rewards"])
        yield _MinariEpisode(number, steps, None, parts)


def _facts_beside(part: Path) -> dict[str, Any]:
    path = _inside(part.parent, METADATA)
    return _json(path) if path.exists() else {}


def _allowance(files: Iterable[FileVersion]) -> limits.Allowance:
    return limits.archive_allowance(sum(file.size for file in files))


def _arrow_episode(parts: Iterable[FileVersion], allowance: limits.Allowance) -> dict[str, Nest]:
    """Without the last row of what is padded to the length of the observations."""
    columns = arrow_columns([part.path for part in parts], allowance)
    _require_columns(columns)
    for name in COLUMNS[1:]:
        columns[name] = members.mapped(lambda column: column[:-1], columns[name])
    return columns


@dataclass
class _MinariRead:
    """Reads one episode. Users' pickles of what `load` gives name it, and `_MinariEpisode`."""

    id: str
    metadata: FileVersion
    listed: _MinariEpisode

    def __call__(self) -> SingleAgentEpisode:
        own, name = self.listed, self.metadata.name
        left_out: dict[str, str] = {}
        with reporting(name):
            for file in own.files:
                file.require_unchanged()
            spaces, allowance = _about(self.metadata).spaces, _allowance(own.files)
            with located(f"episode {own.number}"):
                columns, seed = self._stored(allowance, left_out)
                for key, space in zip(COLUMNS, spaces, strict=False):
                    with located(key):
                        columns[key] = decoded(columns[key], space, allowance)
                episode = episode_from(self.id, columns, spaces, left_out)
                if len(episode) != own.steps:
                    raise ValueError(f"it announces {own.steps:,} steps, and has {len(episode):,}")
        if isinstance(seed, int | np.integer):
            episode.custom_data["seed"] = int(seed)
        if left_out:
            warnings.warn(str(FileNote(name, members.left_out_text(left_out))), stacklevel=1)
        return episode

    def _stored(
        self, allowance: limits.Allowance, left_out: dict[str, str]
    ) -> tuple[dict[str, Nest], Any]:
        """The columns, and the seed of the reset if there was one."""
        own = self.listed
        if own.group:
            file = Hdf5File(own.files[0].path)
            with file.opened() as root:
                stored = file.members(group := _group(file, root, own.group))
                needed = {name: stored.pop(name) for name in COLUMNS}
                members.require_readable(needed, "")
                others = members.with_rows(stored, (own.steps, own.steps + 1), left_out) or {}
                columns = members.read_rows(needed | others, None, allowance)
                seed = group.attrs.get("seed")
        else:
            columns = _arrow_episode(own.files, allowance)
            seed = _facts_beside(own.files[0].path).get("seed")
        return columns, seed
