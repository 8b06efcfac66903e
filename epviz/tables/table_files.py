"""Writing a table to Parquet or CSV, with one batch in memory at a time."""

from __future__ import annotations

import io
import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from epviz.extras import require
from epviz.io.disk import atomic
from epviz.io.formats.offline.parquet import TABLE_MARK
from epviz.tables.frames import OTHER, TEXT, Cells, Schema, encodable

# Where the decimal mark is a comma, a spreadsheet starts a new cell at each semicolon.
_FORMULA = re.compile(r'^(?=[\t\r\n]|\s*[-=+@＝＋－＠])|(?<=;)(?=[\s"]*[-=+@＝＋－＠])')
_TIME = "%Y-%m-%d %H:%M:%S.%f+00:00"  # pandas would drop a fraction of 0, and then not read both.


def require_table_path(path: Path) -> None:
    """Raises before any work is done, and so that a slip cannot overwrite other kinds of file."""
    if path.suffix.lower() not in (".parquet", ".csv"):
        raise ValueError(f"Expected a file name that ends in .parquet or .csv, got {path}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if path.suffix.lower() == ".parquet":
        require("pyarrow", "offline")


def write_table(path: Path, schema: Schema, batches: Iterable[Cells]) -> None:
    """A file begins with its columns, which the last row can add to. So the rows wait on disk."""
    is_csv = path.suffix.lower() == ".csv"
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        number, is_ascii = 0, True
        for cells in batches:
            pickle.dump(cells, spool, pickle.HIGHEST_PROTOCOL)
            number, is_ascii = number + 1, is_ascii and (not is_csv or _is_ascii(cells))
        spool.seek(0)
        spooled = (pickle.load(spool) for _ in range(number)) if number else [{}]
        frames = (_flat(schema, cells, is_csv) for cells in spooled)
        with atomic(path) as file:
            if is_csv:  # Excel reads UTF-8 as such only after a mark, which other tools trip over.
                _write_csv(file, frames, "ascii" if is_ascii else "utf-8-sig")
            else:
                _write_parquet(file, frames)


def _is_ascii(cells: Cells) -> bool:
    texts = (v for values in (cells, *cells.values()) for v in values if isinstance(v, str))
    return all(map(str.isascii, texts))


def _flat(schema: Schema, cells: Cells, is_csv: bool) -> pd.DataFrame:
    """With text in place of nested values, and of a column's values if their types are mixed."""
    frame = schema.frame([cells])
    for name, kind in schema.kinds.items():
        if kind == OTHER or (kind == TEXT and is_csv):
            values = cells.get(name) or [None] * len(frame)
            frame[encodable(name)] = pd.array([_text(value, is_csv) for value in values], TEXT)
    return frame


def _text(value: Any, is_csv: bool) -> str | None:
    if isinstance(value, str):
        return _inert(encodable(value)) if is_csv else encodable(value)
    text = None if value is None else json.dumps(_for_json(value), default=repr)
    return text and text.replace(";", r"\u003b")  # JSON has a semicolon only inside its text.


def _inert(text: str) -> str:
    return _FORMULA.sub("'", text)


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _for_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _write_csv(file: IO[bytes], frames: Iterator[pd.DataFrame], encoding: str) -> None:
    text = io.TextIOWrapper(file, encoding, newline="")
    for at, frame in enumerate(frames):
        header = not at and list(map(_inert, frame.columns))
        frame.to_csv(text, header=header, index=False, lineterminator="\r\n", date_format=_TIME)
    text.detach()


def _write_parquet(file: IO[bytes], frames: Iterator[pd.DataFrame]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    first = pa.Table.from_pandas(next(frames), preserve_index=False)
    first = first.replace_schema_metadata(first.schema.metadata | {TABLE_MARK: b"1"})
    with ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(pa.Table.from_pandas(frame, first.schema, preserve_index=False))
