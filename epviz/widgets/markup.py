"""Small pieces of HTML that panels share. Arguments are plain text, unless named `html`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from epviz.engine.wording import shorten
from epviz.timeline.values import brief, children, host_array
from epviz.widgets.values import MAX_CHILDREN, MAX_DEPTH, exact

MAX_INLINE = 44
_ROUNDED: Any = {"float_kind": "{:.3g}".format, "int_kind": str}


class Pager:
    """Pages of a long list. It shows the page of the cursor, until the user turns to another."""

    def __init__(self, size: int = 12) -> None:
        self._size = size
        self._turned: tuple[Any, int] | None = None

    def turn(self, page: int, cursor: Any) -> None:
        self._turned = cursor, page

    def lines(self, total: int, at_cursor: int, cursor: Any) -> range:
        page = (
            self._turned[1]
            if self._turned and self._turned[0] == cursor
            else at_cursor // self._size
        )
        start = max(min(page, (total - 1) // self._size), 0) * self._size
        return range(start, min(start + self._size, total))

    def buttons(self, shown: range, total: int) -> str:
        if total <= self._size:
            return ""
        page = shown.start // self._size
        turns = button("‹ earlier", f"page={page - 1}") + button("later ›", f"page={page + 1}")
        return turns + muted(f"{shown.start + 1:,} to {shown.stop:,} of {total:,}")


def muted(text: str) -> str:
    return f'<span class="epviz-muted">{escape(text)}</span>'


def error_line(text: str) -> str:
    return f'<div class="epviz-error" role="alert">{escape(text)}</div>'


def button(label: str, action: str, *, active: bool = False, link: bool = False) -> str:
    kind = "epviz-link" if link else "epviz-button"
    pressed = ' aria-pressed="true"' if active else ""
    return (
        f'<button type="button" class="{kind}" data-action="{escape(action)}"{pressed}>'
        f"{escape(label)}</button>"
    )


def select(action: str, label: str, options: Sequence[str], chosen: int) -> str:
    """A drop-down that reports `action=index`."""
    items = "".join(
        f'<option value="{i}"{" selected" if i == chosen else ""}>{escape(option)}</option>'
        for i, option in enumerate(options)
    )
    return f'<select data-change="{action}" aria-label="{escape(label)}">{items}</select>'


def bar(*html: str) -> str:
    return f'<div class="epviz-row">{"".join(html)}</div>'


def table(heads: Iterable[str], rows_html: Iterable[str]) -> str:
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    body = "".join(rows_html)
    return (
        f'<div class="epviz-scroll"><table class="epviz-table"><tr>{head}</tr>{body}</table></div>'
    )


def row(cells_html: Iterable[str], *, action: str = "", kind: str = "") -> str:
    attributes = f' data-action="{escape(action)}"' if action else ""
    attributes += f' class="{kind}"' if kind else ""
    return f"<tr{attributes}>{''.join(f'<td>{cell}</td>' for cell in cells_html)}</tr>"


def code(text: str) -> str:
    return f"<code>{escape(shorten(text, 60))}</code>"


def tag(text: str, kind: str, hover: str = "") -> str:
    title = f' title="{escape(hover)}"' if hover else ""
    return f'<code class="epviz-value epviz-{kind}"{title}>{escape(text)}</code>'


def flat_leaves(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The leaves of a batch, each with a name such as `obs/pos`."""
    parts = children(value) if depth < MAX_DEPTH else None
    if parts is None:
        yield name, value
        return
    for key, child in list(parts)[:MAX_CHILDREN]:
        yield from flat_leaves(child, f"{name}/{key}", depth + 1)


def shape_text(leaf: Any, rows: int | None = None) -> str:
    shape = tuple(np.shape(leaf))
    shape = shape if rows is None else (rows, *shape[1:])
    dtype = str(getattr(leaf, "dtype", type(leaf).__name__))
    device = str(getattr(leaf, "device", "cpu"))
    return f"{shape} {dtype}" + ("" if device == "cpu" else f" on {device}")


def value_text(value: Any, limit: int = MAX_INLINE) -> tuple[str, bool]:
    """A value in one short line, and whether that is all of it."""
    if np.ndim(value) and hasattr(value, "shape") and np.prod(value.shape) > limit:
        return f"array{tuple(value.shape)}", False
    array = host_array(value)
    text = " ".join((repr(value) if array is None else exact(array)).split())
    if len(text) <= limit:
        return text, True
    if array is None or array.dtype.kind not in "biuf":
        return brief(value, limit), False
    text = " ".join(np.array2string(array, separator=", ", formatter=_ROUNDED).split())
    return (text if len(text) <= limit else text[: text.rfind(",", 0, limit)] + ", …]"), False
