"""Small pieces of HTML that panels share. Arguments are plain text, unless named `html`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from epviz.timeline.text import brief, children, host_array, shorten
from epviz.widgets.values import MAX_CHILDREN, MAX_DEPTH, exact

MAX_INLINE = 44
_ROUNDED: Any = {"float_kind": "{:.3g}".format, "int_kind": str}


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
