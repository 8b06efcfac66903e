"""The records of a JSON file: one a line, as RLlib writes them, or reformatted by other tools."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from epviz.io import limits
from epviz.io.formats.offline.cells import Cells, at

_BLANK = re.compile(r"[\s\ufeff]*")
_LONG_WHOLE = re.compile(rb"\.0(?<=\d{16}\.0)(?!\d)")  # An id that a float would round.


def json_records(file: IO[bytes], cells: Cells) -> Iterator[tuple[str, Any]]:
    """Each record with its place. A list at the top stands for its items."""
    for line, document in _documents(file, cells):
        if isinstance(document, list):
            for index, record in enumerate(document, 1):
                yield f"item {index} of the list on line {line}", record
        else:
            yield f"line {line}", document


def _documents(file: IO[bytes], cells: Cells) -> Iterator[tuple[int, Any]]:
    number = 0
    while line := file.readline(limits.MAX_CELL_BYTES + 1):
        number += 1
        with at(f"line {number}"):
            if len(line) > limits.MAX_CELL_BYTES:
                raise limits.too_large(limits.MAX_CELL_BYTES)
            cells.spend(len(line))
        if line.isspace():
            continue
        try:
            document = json.loads(line, parse_float=_exact if _LONG_WHOLE.search(line) else None)
        except (ValueError, RecursionError):
            with at(f"line {number} is no complete JSON value, and with what follows"):
                rest = limits.read_within(file, limits.MAX_CELL_BYTES)
            yield from _free_form(line + rest, number)
            return
        yield number, document


def _exact(number: str) -> int | float:
    return int(number[:-2]) if number.endswith(".0") and 17 < len(number) < 23 else float(number)


def _free_form(data: bytes, line: int) -> Iterator[tuple[int, Any]]:
    """The documents in the rest of a file, wherever its lines break."""
    with at(f"from line {line} on"):
        text = data.decode(json.detect_encoding(data))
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
