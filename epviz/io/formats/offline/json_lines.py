"""The records of a JSON file: one a line, as RLlib writes them, or reformatted by other tools."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from epviz.io import limits
from epviz.io.formats.offline.cells import Cells, at

_BLANK = re.compile(r"[\s\ufeff]*")
_OPENING = re.compile(r"[\s\ufeff]*([\[{]|\Z)", re.ASCII)
_LONG_WHOLE = re.compile(r"\.0(?<=\d{16}\.0)(?!\d)")  # An id that a float would round.


def is_json(head: bytes) -> bool:
    return bool(_OPENING.match(head.decode(json.detect_encoding(head), "replace")))


def json_records(file: io.BufferedReader, cells: Cells) -> Iterator[tuple[str, Any]]:
    """Each record with its place. A list at the top stands for its items."""
    with io.TextIOWrapper(file, json.detect_encoding(file.peek()), "surrogatepass") as text:
        for line, document in _documents(text, cells):
            if isinstance(document, list):
                for index, record in enumerate(document, 1):
                    yield f"item {index} of the list on line {line}", record
            else:
                yield f"line {line}", document


def _documents(file: IO[str], cells: Cells) -> Iterator[tuple[int, Any]]:
    number = 0
    while True:
        number += 1
        with at(f"from line {number} on"):
            line = file.readline(limits.MAX_CELL_BYTES + 1)
        if not line:
            return
        with at(f"line {number}"):
            if len(line) > limits.MAX_CELL_BYTES:
                raise limits.too_large(limits.MAX_CELL_BYTES)
            cells.spend(len(line))
        if line.isspace():
            continue
        try:
            exact = _exact if _LONG_WHOLE.search(line) else None
            document = json.loads(line.lstrip("\ufeff"), parse_float=exact)
        except (ValueError, RecursionError):
            with at(f"line {number} is no complete JSON value, and with what follows"):
                rest = "".join(limits.blocks_within(file, limits.MAX_CELL_BYTES))
            yield from _free_form(line + rest, number)
            return
        yield number, document


def _exact(number: str) -> int | float:
    return int(number[:-2]) if number.endswith(".0") and 17 < len(number) < 23 else float(number)


def _free_form(text: str, line: int) -> Iterator[tuple[int, Any]]:
    """The documents in the rest of a file, wherever its lines break."""
    decoder, start, stop = json.JSONDecoder(parse_float=_exact), 0, 0
    while (blank := _BLANK.match(text, stop)) and blank.end() < len(text):
        line += text.count("\n", start, blank.end())
        start = blank.end()
        with at(f"line {line}"):
            try:
                document, stop = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                problem = f"{error.msg.removesuffix(' at')} at character {error.pos - start + 1}"
                raise ValueError(f"its JSON is cut short or damaged ({problem})") from error
        yield line, document
