"""Pickle files as a format, with the archive that `torch.save` puts around a pickle."""

from __future__ import annotations

import re
import zipfile

from epviz.engine.chunks import Chunk
from epviz.io import archives
from epviz.io.catalog import Entry
from epviz.io.formats.contract import Format, Input
from epviz.io.formats.pickles import pickled_episodes

_SIGN = re.compile(rb"\x80[\x02-\x0f]|\(+[ld]p\d|\(*[\]}]q|\(*c[\w.]+\n[\w.]+\n[pq(]")


class PickleFormat(Format):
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
            return pickled_episodes.chunks_in(file.read(), given.tell)
    allowance = archives.Allowance(given.path.stat().st_size)
    with zipfile.ZipFile(given.path) as archive:
        folder = _folder(archive.namelist())

        def member(name: str) -> bytes:
            return archives.read_member(archive, f"{folder}/{name}", allowance)

        data = member("data.pkl")
        return pickled_episodes.chunks_in(data, None, lambda key: member(f"data/{key}"))


def _folder(members: list[str]) -> str:
    return members[0].partition("/")[0] if members else ""
