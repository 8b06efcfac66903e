"""Values in panels: as a foldable tree with each leaf's shape and exact digits, or in one line."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from markupsafe import Markup

from epviz.debugger.html import markup, plots
from epviz.debugger.html.markup import chip, join, tag
from epviz.drawing.briefs import brief, host_array
from epviz.engine.values import Keys, leaves_with_paths, named_parts, path_text
from epviz.wording import shorten

Link = Callable[[Keys], Markup] | None

MAX_CHILDREN = 100
MAX_DEPTH = 12
MAX_EXACT = 2048
MAX_INLINE = 100
MAX_CHIP = 44
MAX_GRID_SIDE = 12
MAX_PLANES = 12
MAX_TEXT = 4000
_ROUNDED: Any = {"float_kind": "{:.3g}".format, "int_kind": str}


def tree(value: Any, name: str, link: Link = None) -> Markup:
    """Render `value`. `name` keys its folds; `link(path)` adds HTML to each numeric leaf."""
    return _node(value, "", (), name, link)


def _leaves(value: Any) -> Iterator[tuple[Keys, Any]]:
    return leaves_with_paths(value, named_parts, depth=MAX_DEPTH, width=MAX_CHILDREN)


def numeric_leaves(value: Any) -> dict[Keys, np.ndarray]:
    """Each leaf that can be plotted, by the keys that lead to it."""
    arrays = ((path, host_array(leaf)) for path, leaf in _leaves(value))
    return {path: array for path, array in arrays if array is not None and _plottable(array)}


def flat_leaves(columns: Mapping[Any, Any]) -> dict[str, Any]:
    """The leaves of a batch, each under a name such as `obs/pos`."""
    return {path_text(k, *path): leaf for k, v in columns.items() for path, leaf in _leaves(v)}


def shape_text(leaf: Any, rows: int | None = None) -> str:
    shape = tuple(np.shape(leaf))
    shape = shape if rows is None else (rows, *shape[1:])
    dtype = str(getattr(leaf, "dtype", type(leaf).__name__))
    device = str(getattr(leaf, "device", "cpu"))
    return f"{shape} {dtype}" + ("" if device == "cpu" else f" on {device}")


def value_text(value: Any, limit: int = MAX_CHIP) -> tuple[str, bool]:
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


def leaf_at(value: Any, path: Keys) -> np.ndarray | None:
    """The numeric leaf at `path`, or None if this value has none there."""
    for key in path:
        value = dict(named_parts(value) or ()).get(key)
    array = host_array(value)
    return array if array is not None and _plottable(array) else None


def _plottable(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.size > 0


def _node(value: Any, key: str, path: Keys, name: str, link: Link) -> Markup:
    title = join(tag("span", "epviz-key", key), " ") if path else Markup()
    fold = f"{name}{path!r}"
    items = named_parts(value)
    if items is None or not len(value) or len(path) >= MAX_DEPTH:
        return tag("div", "epviz-leaf", title, _leaf(value, fold, path, link))
    body = join(
        _node(child, str(child_key), (*path, child_key), name, link)
        for child_key, child in islice(items, MAX_CHILDREN)
    )
    if len(value) > MAX_CHILDREN:
        body += markup.aside(f"… and {len(value) - MAX_CHILDREN:,} more")
    if not path and isinstance(value, Mapping):
        return body
    kind = _type(f"{type(value).__name__} of {len(value):,}")
    return markup.fold(fold, title + kind, tag("div", "epviz-branch", body), opened=len(path) < 3)


def _type(text: str) -> Markup:
    return tag("code", "epviz-type", text)


def _leaf(value: Any, fold: str, path: Keys, link: Link) -> Markup:
    array = host_array(value)
    if array is None:
        text = repr(str(value) if isinstance(value, str) else value)
        return chip(shorten(text, MAX_TEXT)) + _type(type(value).__name__)
    head = _type(_describe(value, array))
    if not _plottable(array):
        return chip(shorten(exact(array), MAX_TEXT)) + head
    bad = array.size - int(np.isfinite(array).sum())
    if bad:
        head += markup.bad(f"⚠ {bad:,} not finite")
    if link is not None:
        head += link(path)
    if array.ndim == 0 or array.size == 1:
        return chip(exact(array)) + head
    if array.ndim == 1 and array.size <= MAX_INLINE and len(text := exact(array)) <= MAX_INLINE:
        plot = plots.bars(array) + head
        return chip(text) + plot if len(text) <= 20 else plot + chip(text)
    low, high = plots.finite_range(array)
    extent = markup.muted(f"{low:.6g} to {high:.6g}")
    if array.ndim == 1:
        return plots.bars(array) + head + extent + _exact_fold(array, fold)
    planes, total = _planes(array)
    if total <= MAX_PLANES and all(
        plane.ndim == 2 and max(plane.shape) <= MAX_GRID_SIDE for _, plane in planes
    ):
        return head + _gallery([(name, plots.grid(plane, low, high)) for name, plane in planes])
    side = 168 if total == 1 else 100
    pictures = [(name, plots.image(plane, low, high, side)) for name, plane in planes]
    if total > len(planes):
        extent += markup.muted(f"first {len(planes)} of {total:,} planes")
    readout = tag("code", "epviz-pixel")
    return head + extent + readout + _gallery(pictures) + _exact_fold(array, fold)


def _describe(value: Any, array: np.ndarray) -> str:
    """The shape and dtype of the value as it is stored, not of its copy on the host."""
    if not hasattr(value, "dtype"):
        return type(value).__name__ + (f" of {len(array):,}" if array.ndim else "")
    return shape_text(value).removeprefix("() ")


def exact(array: np.ndarray, width: int = 10**6) -> str:
    """The shortest digits that give each element back, whatever numpy's print options are."""
    return np.array2string(
        array,
        separator=", ",
        threshold=MAX_EXACT,
        edgeitems=4,
        max_line_width=width,
        formatter={"float_kind": str, "int_kind": str, "bool": str, "complex_kind": str},
    )


def _exact_fold(array: np.ndarray, fold: str) -> Markup:
    title = "exact values" if array.size <= MAX_EXACT else "exact values at the edges"
    digits = shorten(exact(array, 72), 25 * MAX_EXACT)
    return markup.fold(f"{fold} values", markup.muted(title), tag("pre", "", digits))


def _planes(array: np.ndarray) -> tuple[list[tuple[str, np.ndarray]], int]:
    """The first few (H, W) or (H, W, 3) planes, each named by its index, and how many there are.

    A last axis of 4 is taken for stacked frames, which in RL is far likelier than transparency.
    """
    if array.ndim == 2:
        return [("", array)], 1
    *outer, first, middle, last = array.shape
    pictorial = array.dtype == np.uint8 and array.max() > 31
    inner: list[tuple[str, Callable[[np.ndarray], np.ndarray]]]
    if last == 3 and (pictorial or min(first, middle) > MAX_GRID_SIDE):
        inner = [("", lambda block: block)]
    elif first == 3 and min(middle, last) > MAX_GRID_SIDE:
        inner = [("", lambda block: np.moveaxis(block, 0, -1))]
    elif last <= first or (first == middle != last):
        inner = [(f":, :, {i}", _taker(i, 2)) for i in range(last)]
    else:
        inner = [(str(i), _taker(i, 0)) for i in range(first)]
    planes = (
        (", ".join([*map(str, index), *([name] if name else [])]), take(array[index]))
        for index in np.ndindex(*outer)
        for name, take in inner
    )
    return list(islice(planes, MAX_PLANES)), int(np.prod(outer)) * len(inner)


def _taker(index: int, axis: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda block: block.take(index, axis)


def _gallery(pictures: list[tuple[str, Markup]]) -> Markup:
    figures = (
        tag("figure", "", picture, name and tag("figcaption", "", f"[{name}]"))
        for name, picture in pictures
    )
    return tag("div", "epviz-planes", figures)
