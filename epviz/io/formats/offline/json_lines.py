"""The records of a JSON file: one a line, as RLlib writes them, or reformatted by other tools."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from epviz.io import limits
from epviz.io.errors import located
from epviz.io.formats.contract import Tell
from epviz.io.formats.offline.cells import Cells

SIGN = re.compile(rb"(\xef\xbb\xbf)?\s*([\[{]|\Z)|(\xff\xfe|\xfe\xff)[\0\s]*[\[{]")
_BLANK = re.compile(r"[\s\ufeff]*")
_LONG_WHOLE = re.compile(rb"\.0(?<=\d{16}\.0)(?!\d)")  # An id that a float would round.


def json_records(file: IO[bytes], cells: Cells, tell: Tell) -> Iterator[tuple[str, Any]]:
    """Each record with its place. A list at the top stands for its items."""
    for line, document in _documents(file, cells, tell):
        if isinstance(document, list):
            for index, record in enumerate(document, 1):
                yield f"item {index} of the list on line {line}", record
        else:
            yield f"line {line}", document


def _documents(file: IO[bytes], cells: Cells, tell: Tell) -> Iterator[tuple[int, Any]]:
    number = position = 0
    while line := file.readline(limits.MAX_CELL_BYTES + 1):
        number, position = number + 1, position + len(line)
        tell(position)
        with located(f"line {number}"):
            if len(line) > limits.MAX_CELL_BYTES:
                raise limits.too_large(limits.MAX_CELL_BYTES)
            cells.spend(len(line))
        if line.isspace():
            continue
        try:
            document = json.loads(line, parse_float=_exact if _LONG_WHOLE.search(line) else None)
        except (ValueError, RecursionError):
            with located(f"line {number} is no complete JSON value, and with what follows"):
                rest = line + limits.read_within(file, limits.MAX_CELL_BYTES)
                documents = json.loads(rest, cls=_FreeForm, line=number)
            yield from documents
            return
        yield number, document


def _exact(number: str) -> int | float:
    return int(number[:-2]) if number.endswith(".0") and 17 < len(number) < 23 else float(number)


class _FreeForm(json.JSONDecoder):
    """Has `json.loads` give each document from `line` on, wherever their lines break."""

    def __init__(self, line: int) -> None:
        super().__init__(parse_float=_exact)
        self._line = line

    def decode(self, text: str) -> Iterator[tuple[int, Any]]:  # type: ignore[override]
        line, start, stop = self._line, 0, 0
        while (blank := _BLANK.match(text, stop)) and blank.end() < len(text):
            line += text.count("\n", start, blank.end())
            start = blank.end()
            with located(f"line {line}"):
                try:
                    document, stop = self.raw_decode(text, start)
                except json.JSONDecodeError as error:
                    where = f"line {self._line + error.lineno - 1}, column {error.colno}"
                    problem = f"{error.msg.removesuffix(' at')} at {where}"
                    raise ValueError(f"its JSON is cut short or damaged ({problem})") from error
            yield line, document
