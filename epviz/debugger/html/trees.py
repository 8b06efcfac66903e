"""Values in panels: as a foldable tree with each leaf's shape and exact digits, or in one line."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from epviz.debugger.html import plots
from epviz.debugger.html.paging import Pages
from epviz.drawing.briefs import brief, host_array
from epviz.engine import leaves
from epviz.engine.values import Keys, Parts, leaves_with_paths, named_parts, path_text
from epviz.report import markup
from epviz.report.markup import chip, join, tag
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
PAGE_LINES, LINE_VALUES = 16, 12
_ROUNDED: Any = {"float_kind": "{:.3g}".format, "int_kind": str}


def tree(
    value: Any, name: str, link: Link = None, pages: Pages | None = None, unfolded: bool = False
) -> Markup:
    """Render `value`. `name` keys its folds; `link(path)` adds HTML to each numeric leaf.

    `unfolded` shows the exact values of arrays at once.
    """
    return _Tree(name, link, pages or Pages(), unfolded).node(value, ())


def _parts(value: Any) -> Parts:
    """An array of objects is a container too."""
    return enumerate(value) if leaves.is_object(value) and value.ndim else named_parts(value)


def numeric_leaves(value: Any) -> dict[Keys, np.ndarray]:
    """Each leaf that can be plotted, by the keys that lead to it."""
    arrays = ((path, host_array(leaf)) for path, leaf in leaves_with_paths(value, _parts))
    return {path: array for path, array in arrays if array is not None and _plottable(array)}


def flat_leaves(columns: Mapping[Any, Any]) -> dict[str, Any]:
    """The leaves of a batch, each under a name such as `obs/pos`."""
    return {path_text(*path): leaf for path, leaf in leaves_with_paths(columns, named_parts)}


def label(text: str) -> Markup:
    """A name or a shape, however long."""
    return tag("code", "", text)


def shape_text(leaf: Any, rows: int | None = None) -> str:
    shape = tuple(np.shape(leaf))
    shape = shape if rows is None else (rows, *shape[1:])
    dtype = str(getattr(leaf, "dtype", type(leaf).__name__))
    device = str(getattr(leaf, "device", "cpu"))
    return f"{shape} {dtype}" + ("" if device == "cpu" else f" on {device}")


def value_text(value: Any, limit: int = MAX_CHIP) -> tuple[str, bool]:
    """A value in one short line, and whether that is all of it. If not, "⚠" marks a NaN in it."""
    if (text := _whole_line(value, limit)) is not None:
        return text, True
    return "⚠ " * bool(_not_finite(value)) + _short_line(value, limit), False


def _whole_line(value: Any, limit: int) -> str | None:
    if leaves.is_array(value) and prod(value.shape) > limit:
        return None
    array = host_array(value)
    if array is not None and array.dtype.kind in "biufc":
        text = " ".join(exact(array).split())
    elif any(leaves.is_array(leaf) for _, leaf in leaves_with_paths(value, named_parts)):
        return None  # The repr of an array is rounded.
    else:
        text = _repr(value)
    return text if len(text) <= limit and "\n" not in text else None


def _short_line(value: Any, limit: int) -> str:
    if leaves.is_array(value) and prod(value.shape) > limit:
        return f"array{tuple(value.shape)}"
    array = host_array(value)
    if array is None or array.dtype.kind not in "biuf":
        return shorten(" ".join(brief(value, limit).split()), limit)
    text = " ".join(np.array2string(array, separator=", ", formatter=_ROUNDED).split())
    return f"≈ {text}" if len(text) <= limit else text[: text.rfind(",", 0, limit)] + ", …]"


def _repr(value: Any) -> str:
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(str(value) if isinstance(value, str) else value)


def leaf_at(value: Any, path: Keys) -> np.ndarray | None:
    """The numeric leaf at `path`, or None if this value has none there."""
    for key in path:
        value = dict(_parts(value) or ()).get(key)
    array = host_array(value)
    return array if array is not None and _plottable(array) else None


def _plottable(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.size > 0


def _not_finite(value: Any) -> Markup:
    """How many numbers are NaN or infinite, at any depth, and where the first is."""
    total, first = 0, ""
    for path, array in numeric_leaves(value).items():
        if array.dtype.kind == "f" and (bad := ~np.isfinite(array)).any():
            index = index_text(int(bad.argmax()), array.shape) if array.size > 1 else ""
            total, first = total + int(bad.sum()), first or path_text(*path) + index
    where = first and f", {'the first ' * (total > 1)}at {first}"
    return markup.bad(f"⚠ {total:,} not finite{where}") if total else Markup()


def index_text(position: int, shape: tuple[int, ...]) -> str:
    """The index of an element, from its position in the flattened array."""
    return str([int(i) for i in np.unravel_index(position, shape)])


class _Tree(NamedTuple):
    name: str
    link: Link
    pages: Pages
    unfolded: bool

    def node(self, value: Any, path: Keys) -> Markup:
        title = join(tag("span", "epviz-key", str(path[-1])), " ") if path else Markup()
        key, items = f"{self.name}{path!r}", _parts(value)
        if items is None or not len(value):
            return tag("div", "epviz-leaf", title, self._leaf(value, key, path))
        head = title + _type(f"{type(value).__name__} of {len(value):,}")
        if path and len(path) % MAX_DEPTH == 0 and not self.pages.get(f"{key} deeper"):
            deeper = markup.link("open", "turn", f"{key} deeper", 1, 1)
            return tag("div", "epviz-leaf", head, _not_finite(value), deeper)
        shown, controls = self.pages.window(key, len(value), MAX_CHILDREN, "parts")
        children = islice(items, shown.start, shown.stop)
        body = controls + join(self.node(child, (*path, name)) for name, child in children)
        if not path and isinstance(value, Mapping):
            return (_not_finite(value) if controls else Markup()) + body
        summary, branch = (head, " ", _not_finite(value)), tag("div", "epviz-branch", body)
        return markup.fold(key, summary, branch, opened=len(path) < 3 or len(path) % MAX_DEPTH == 0)

    def _leaf(self, value: Any, key: str, path: Keys) -> Markup:
        array = host_array(value)
        if array is None:
            return self._text(_repr(value), key) + _type(type(value).__name__)
        head = _type(_describe(value, array))
        if not _plottable(array):
            return self._text(exact(array), key) + head
        head += _not_finite(array)
        if self.link is not None:
            head += self.link(path)
        if array.size == 1:
            return chip(exact(array)) + head
        if array.ndim == 1 and array.size <= MAX_INLINE and len(text := exact(array)) <= MAX_INLINE:
            plot = plots.bars(array) + head
            return chip(text) + plot if len(text) <= 20 else plot + chip(text)
        low, high = plots.finite_range(array)
        extent = markup.muted("{} to {}".format(*plots.range_texts(low, high, 6)))
        if array.ndim == 1:
            return plots.bars(array) + head + extent + self._digits(array, key)
        planes, controls = self._planes(array, key)
        if all(plane.ndim == 2 and max(plane.shape) <= MAX_GRID_SIDE for _, plane in planes):
            grids = [(name, plots.grid(plane, low, high)) for name, plane in planes]
            return head + controls + _gallery(grids)
        side = 168 if len(planes) == 1 else 100
        pictures = _gallery([(name, plots.image(plane, low, high, side)) for name, plane in planes])
        readout = tag("code", "epviz-pixel")
        return head + extent + readout + controls + pictures + self._digits(array, key)

    def _text(self, text: str, key: str) -> Markup:
        shown, controls = self.pages.window(f"{key} text", len(text), MAX_TEXT, "characters")
        return controls + chip(text[shown.start : shown.stop])

    def _digits(self, array: np.ndarray, key: str) -> Markup:
        """A large array comes in pages, and each line starts with the index of its first value."""
        key = f"{key} values"
        fold = partial(markup.fold, key, markup.muted("exact values"), opened=self.unfolded)
        if array.size <= MAX_EXACT:
            return fold(tag("pre", "", exact(array, 72)))
        width = LINE_VALUES // array.shape[-1] * array.shape[-1] or LINE_VALUES
        shown, controls = self.pages.window(key, array.size, width * PAGE_LINES, "values")
        lines = (
            f"{index_text(at, array.shape)}  {', '.join(map(str, array.flat[at : at + width]))}\n"
            for at in shown[::width]
        )
        return fold((controls, tag("pre", "", lines)))

    def _planes(self, array: np.ndarray, key: str) -> tuple[list[tuple[str, np.ndarray]], Markup]:
        """A page of (H, W) or (H, W, 3) planes, each named by its index, and their controls."""
        if array.ndim == 2:
            return [("", array)], Markup()
        layouts = _layouts(array)
        chosen = min(self.pages.get(f"{key} axis", 0), len(layouts) - 1)
        layout, other = layouts[chosen], (chosen + 1) % len(layouts)
        stack = np.moveaxis(array, layout.axis, -1 if layout.colour else -3)
        outer = stack.shape[: -3 if layout.colour else -2]
        shown, controls = self.pages.window(f"{key} planes", prod(outer), MAX_PLANES, "planes")
        planes = []
        for at in shown:
            index = np.unravel_index(at, outer) if outer else ()
            names = list(map(str, index))
            if layout is _PLANES_LAST:
                names.insert(-1, ":, :")
            planes.append((", ".join(names), stack[index]))
        switch = ("turn", f"{key} axis", other - chosen, len(layouts) - 1)
        return planes, markup.link(layouts[other].offer, *switch) + controls


def _type(text: str) -> Markup:
    return tag("code", "epviz-type", text)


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
        threshold=sys.maxsize,
        max_line_width=width,
        formatter={"float_kind": str, "int_kind": str, "bool": str, "complex_kind": str},
    )


class _Layout(NamedTuple):
    """Which of an array's last three axes counts the planes or the colours."""

    axis: int
    colour: bool
    offer: str


_PLANES_FIRST = _Layout(-3, False, "planes first")
_PLANES_LAST = _Layout(-1, False, "planes last")
_COLOUR_FIRST = _Layout(-3, True, "in colour")
_COLOUR_LAST = _Layout(-1, True, "in colour")


def _layouts(array: np.ndarray) -> list[_Layout]:
    """The ways to draw it, the likeliest first: a board's two sides are about equally long.

    A last axis of 4 is taken for stacked frames, which in RL is far likelier than transparency.
    """
    first, middle, last = array.shape[-3:]
    as_first, as_last = (max(side, middle) / min(side, middle) for side in (last, first))
    leads = (as_first, first) < (as_last, last)
    planes = [_PLANES_FIRST, _PLANES_LAST] if leads else [_PLANES_LAST, _PLANES_FIRST]
    pictorial = array.dtype == np.uint8 and array.max() > 31 and not (leads and middle == last)
    if last == 3 and (pictorial or min(first, middle) > MAX_GRID_SIDE):
        return [_COLOUR_LAST, *planes]
    if first == 3 and min(middle, last) > MAX_GRID_SIDE:
        return [_COLOUR_FIRST, *planes]
    return planes


def _gallery(pictures: list[tuple[str, Markup]]) -> Markup:
    figures = (
        tag("figure", "", picture, name and tag("figcaption", "", f"[{name}]"))
        for name, picture in pictures
    )
    return tag("div", "epviz-planes", figures)
