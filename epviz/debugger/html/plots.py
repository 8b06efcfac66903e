"""Small pictures of arrays, as HTML: bars, shaded grids, images, and a leaf over time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from plotly.utils import image_array_to_data_uri

from epviz.report.markup import join, tag

MAX_BARS = 128
MAX_IMAGE_SIDE = 256
MAX_LINES = 6
MAX_STRIP_ROWS = 128

_WIDTH, _HEIGHT = 340, 146
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 276, 8, 124
_ALARM = (255, 0, 200)  # For what is not finite. It is rare in pictures.
_FRAME = {"x": _LEFT, "y": _TOP, "width": _RIGHT - _LEFT, "height": _BOTTOM - _TOP}


def finite_range(values: np.ndarray) -> tuple[float, float]:
    """The least and greatest finite value, or zeros if there is none."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def range_texts(low: float, high: float, digits: int = 3) -> tuple[str, str]:
    """Both ends of a range, with as many more digits as it takes to tell its width."""
    for precision in range(digits, 18):
        ends = [float(f"{end:.{precision}g}") for end in (low, high)]
        if max(abs(ends[0] - low), abs(ends[1] - high)) <= ((high - low) / 20 or abs(low) / 1e6):
            break
    texts = [f"{end:.0f}" if end.is_integer() and abs(end) < 1e9 else repr(end) for end in ends]
    return texts[0], texts[1]


def _unit(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low..high` to `0..1`. The halves keep the widest float64 range from overflowing."""
    if high == low:
        return np.where(np.isnan(values), np.nan, 0.5)
    return (values.astype(np.float64) / 2 - low / 2) / (high / 2 - low / 2)


def bars(vector: np.ndarray) -> Markup:
    """A bar per element. In a long vector, a bar spans the extremes of several elements."""
    values = np.nan_to_num(vector.astype(np.float64), nan=0.0, posinf=0.0, neginf=0.0)
    low, high = min(values.min(), 0.0), max(values.max(), 0.0)
    if low == high:
        high = 1.0
    starts = np.arange(0, len(values), -(-len(values) // MAX_BARS))
    tops = 21 - 20 * _unit(np.maximum(np.maximum.reduceat(values, starts), 0), low, high)
    feet = 21 - 20 * _unit(np.minimum(np.minimum.reduceat(values, starts), 0), low, high)
    zero = 21 - 20 * float(_unit(np.zeros(1), low, high)[0])
    pitch = max(2, min(8, 256 // len(starts)))
    rects = (
        tag("rect", x=i * pitch, y=f"{top:.1f}", width=pitch - 1, height=f"{foot - top:.1f}")
        for i, (top, foot) in enumerate(zip(tops, feet, strict=True))
    )
    bad = np.flatnonzero(np.logical_or.reduceat(~np.isfinite(vector), starts)).tolist()
    marks = (tag("rect", "epviz-alarm", x=i * pitch, width=pitch - 1, height=22) for i in bad)
    width = pitch * len(starts)
    axis = tag("line", x2=width, y1=f"{zero:.1f}", y2=f"{zero:.1f}")
    size = {"width": width, "height": 22}
    return tag("svg", "epviz-bars", axis, rects, marks, **size, role="img", aria_label="bar plot")


def grid(plane: np.ndarray, low: float, high: float) -> Markup:
    """A table of exact values, shaded by size: blue above zero, red below."""
    scale = max(abs(low), abs(high)) or 1.0

    def cell(value: np.generic) -> Markup:
        size = float(value.item()) / scale if np.isfinite(value) else 0.0
        colour = "31 111 208" if size > 0 else "220 60 50"
        shade = f"background:rgb({colour}/{abs(size) * 0.45:.2f})" if size else None
        text = str(int(value) if plane.dtype == bool else value)
        return tag("td", "" if np.isfinite(value) else "epviz-alarm", text, style=shade)

    return tag("table", "epviz-grid", (tag("tr", "", map(cell, row)) for row in plane))


def _png(pixels: np.ndarray) -> str:
    return str(image_array_to_data_uri(np.ascontiguousarray(pixels), backend="auto"))


def image(pixels: np.ndarray, low: float, high: float, side: int) -> Markup:
    """A grey (H, W) or colour (H, W, 3) picture, about `side` pixels across.

    Bytes are shown as they are, unless they are too dark to see (class labels, for example).
    Anything else is stretched from `low..high`. What is not finite is magenta.
    """
    stride = -(-max(pixels.shape[:2]) // MAX_IMAGE_SIDE)
    if pixels.dtype == np.uint8 and 0 < high < 32:
        pixels = pixels.astype(np.int16)
    exact = pixels.dtype == np.uint8 and stride == 1
    channels = exact and (3 if pixels.ndim == 3 else 1)
    bad = ~np.isfinite(pixels).reshape(*pixels.shape[:2], -1).all(axis=2)
    pixels = pixels[::stride, ::stride]
    if pixels.dtype != np.uint8:
        low, high = (low, high) if low < high else (min(low, 0.0), max(high, 0.0) or 1.0)
        pixels = (np.nan_to_num(_unit(pixels, low, high)).clip(0, 1) * 255).round().astype(np.uint8)
    if bad.any():
        pixels = np.dstack([pixels] * (3 if pixels.ndim == 2 else 1))
        pixels[tuple(np.argwhere(bad).T // stride)] = _ALARM
    zoom = max(1, side // max(pixels.shape[:2]))
    size = {"width": pixels.shape[1] * zoom, "height": pixels.shape[0] * zoom}
    return tag("img", alt="image", src=_png(pixels), data_channels=channels, **size)


def history(env_ts: Sequence[int], values: np.ndarray, now: int) -> Markup:
    """Plot `values[i]`, one flattened leaf per observation, against the env steps `env_ts`.

    A few elements get a line each, more get a row each of a shaded strip, and a large leaf gets
    its minimum, mean and maximum.
    """
    values = values.astype(np.float64)
    names = [f"[{i}]" for i in range(values.shape[1])] if values.shape[1] > 1 else [""]
    if values.shape[1] > MAX_STRIP_ROWS:
        values = np.stack([values.min(axis=1), values.mean(axis=1), values.max(axis=1)], axis=1)
        names = ["min", "mean", "max"]
    low, high = finite_range(values)
    least, most = range_texts(low, high)
    if values.shape[1] > MAX_LINES:
        xs = _LEFT + (_RIGHT - _LEFT) * (np.arange(len(env_ts)) + 0.5) / len(env_ts)
        body = _strip(values, low, high)
        top, bottom = names[0], names[-1]
    else:
        xs = _LEFT + (_RIGHT - _LEFT) * _unit(np.asarray(env_ts), env_ts[0], env_ts[-1])
        body = _lines(xs, values, names, low, high)
        top, bottom = most, least
    bad = xs[~np.isfinite(values).all(axis=1)]
    marks = (tag("rect", "epviz-alarm", x=f"{x - 1.5:.1f}", y=0, width=3, height=_TOP) for x in bad)
    margin = max(7 * max(len(top), len(bottom)) + 6 - _LEFT, 0)
    cursor = f"{np.interp(now, env_ts, xs):.1f}"
    return tag(
        "svg",
        "epviz-history",
        tag("rect", "epviz-frame", **_FRAME),
        body,
        marks,
        tag("line", "epviz-now", x1=cursor, x2=cursor, y1=2, y2=_BOTTOM + 4),
        _text(_LEFT - 6, _TOP + 8, top, "end"),
        _text(_LEFT - 6, _BOTTOM, bottom, "end"),
        _text(_LEFT, _HEIGHT - 6, f"{env_ts[0]:,}", "start"),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "env step", "middle"),
        _text(_RIGHT, _HEIGHT - 6, f"{env_ts[-1]:,}", "end"),
        viewBox=f"{-margin} 0 {_WIDTH + margin} {_HEIGHT}",
        role="img",
        aria_label="the leaf over time",
    )


def _text(x: float, y: float, text: str, anchor: str) -> Markup:
    return tag("text", "", text, x=round(x), y=round(y), text_anchor=anchor)


def _strip(values: np.ndarray, low: float, high: float) -> Markup:
    pixels = np.full((*values.T.shape, 4), (47, 127, 224, 0), np.uint8)
    pixels[..., 3] = np.nan_to_num(_unit(values.T, low, high)).clip(0, 1) * 235 + 20
    pixels[~np.isfinite(values.T)] = (*_ALARM, 255)
    least, most = range_texts(low, high)
    key = (
        tag("rect", x=_RIGHT + 4, y=y - 8, width=8, height=8, fill="#2f7fe0", opacity=ink)
        + _text(_RIGHT + 15, y, text, "start")
        for y, ink, text in ((_TOP + 8, 1, most), (_BOTTOM, 0.08, least))
    )
    return join(tag("image", **_FRAME, preserveAspectRatio="none", href=_png(pixels)), key)


def _lines(xs: np.ndarray, values: np.ndarray, names: list[str], low: float, high: float) -> Markup:
    ys = _BOTTOM - (_BOTTOM - _TOP) * _unit(values, low, high)
    ys[~np.isfinite(values)] = np.nan
    # Each line is named at its right end, with the names pushed apart.
    name_y = np.nan_to_num(ys[-1], nan=_BOTTOM) + 4
    order = np.argsort(name_y, kind="stable")
    floor = 0.0
    for rank, i in enumerate(order):
        floor = name_y[i] = min(
            max(name_y[i], floor + 12), _BOTTOM + 4 - 12 * (len(order) - 1 - rank)
        )
    series = []
    for i, name in enumerate(names):
        path, dots, pen = "", [], "M"
        for x, y in zip(xs, ys[:, i], strict=True):
            if np.isnan(y):
                pen = "M"
                continue
            path += f"{pen}{x:.1f} {y:.1f}"
            pen = "L"
            if len(xs) <= 40:
                dots.append(tag("circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r=2))
        label = _text(_RIGHT + 6, name_y[i], name, "start")
        series.append(tag("g", f"epviz-series-{i}", tag("path", d=path), dots, label))
    return join(series)
