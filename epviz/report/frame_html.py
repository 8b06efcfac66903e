"""Frames as HTML. Each is decoded and drawn anew, so none of a file's bytes reach the page."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Sequence

from markupsafe import Markup
from rich.ansi import AnsiDecoder
from rich.style import Style
from rich.terminal_theme import SVG_EXPORT_THEME
from rich.text import Span, Text

from epviz.drawing.lanes import Lanes
from epviz.engine.film import Film, Frame
from epviz.engine.view import ChunkView
from epviz.report.markup import aside, join, tag

MAX_LINES, MAX_COLUMNS, MAX_CHARACTERS, MAX_STYLES = 120, 240, 100_000, 4000
REPORT_BYTES = 4 << 20
"""What all frames of a report may take together."""
REPORT_SIDE = 360
STRIPS = 6
"""How many findings of one episode get frames."""

# Every escape sequence but those that set colours, and every control character but line ends.
_UNSEEN = re.compile(
    r"\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b\[(?![0-9;]{0,60}m)[0-?]*[ -/]*[@-~]?"
    r"|\x1b(?!\[)[ -/]*[0-~]?|[\x00-\x08\x0b-\x1a\x1c-\x1f\x7f-\x9f]"
)


def films_of(lanes: Lanes, other: bool = False) -> list[Film]:
    """Those of the episode on show, or of the `other` that it is compared with.

    RLlib's chunks have none, but they are on the clock of the true episode, which may.
    """
    own = len(lanes.own)
    views = (
        lanes.views[own:] if other else [*lanes.views[:own], *map(ChunkView, lanes.beneath.truth)]
    )
    return [view.film for view in views if view.film]


def frame_in(films: Iterable[Film], env_t: int) -> Frame | None:
    return next(filter(None, (film.at(env_t) for film in films)), None)


def frame_html(frame: Frame, side: int) -> Markup:
    """A picture is shrunk to at most `side` pixels. Raises ValueError if it cannot be read."""
    if frame.is_text:
        # HTML drops a line end that opens a <pre>, so a first line that is empty stays.
        return tag("pre", "epviz-drawn-text", (("\n", _line(line)) for line in text_lines(frame)))
    image, packed, kind = frame.image(), io.BytesIO(), "png"
    image.thumbnail((side, side))
    image.info.clear()
    image.save(packed, kind, compress_level=3)
    if packed.tell() > side * side // 2:  # As for a photograph or noise.
        packed, kind = io.BytesIO(), "webp"
        image.save(packed, kind, quality=80, method=0)
    source = f"data:image/{kind};base64,{base64.b64encode(packed.getvalue()).decode()}"
    sharp = " epviz-pixelated" * (max(image.size) < 200)
    return tag("img", f"epviz-drawn-picture{sharp}", src=source, alt="frame", decoding="sync")


def text_lines(frame: Frame) -> list[Text]:
    """A text frame as a terminal would colour it. Where it is too large, an ellipsis says so."""
    whole = frame.text()
    text = _UNSEEN.sub("", whole[:MAX_CHARACTERS]).rstrip("\n")
    lines: list[Text] = []
    decoder, styles = AnsiDecoder(), 0
    for source in text.split("\n"):
        if len(lines) == MAX_LINES or styles > MAX_STYLES:
            return [*lines, Text("…")]
        line = decoder.decode_line(source)
        line.expand_tabs(8)
        line.truncate(MAX_COLUMNS, overflow="ellipsis")
        styles += len(line.spans)
        lines.append(line)
    return lines + [Text("…")] * (len(whole) > MAX_CHARACTERS)


def _line(line: Text) -> Markup:
    parts: list[str] = []
    done = 0
    for start, stop, style in [*line.spans, Span(len(line), len(line), "")]:
        css = style.get_html_style(SVG_EXPORT_THEME) if isinstance(style, Style) else ""
        styled = line.plain[start:stop]
        parts += line.plain[done:start], tag("span", "", styled, style=css) if css else styled
        done = stop
    return join(parts)


class Strips:
    """The frames around a report's findings, until they have taken `REPORT_BYTES`."""

    def __init__(self) -> None:
        self._left = REPORT_BYTES

    def of(self, lanes: Lanes, env_ts: Sequence[int]) -> list[Markup]:
        """What goes under each finding of an episode, given their env steps."""
        films, shown, strips = films_of(lanes), set[int](), []
        for env_t in env_ts:
            steps = range(env_t - 1, env_t + 2)
            shots = [(t, frame) for t in steps if (frame := frame_in(films, t))]
            if not shots:
                strip = Markup()
            elif env_t in shown:
                strip = aside("The frames around this step are above.")
            elif len(shown) < STRIPS and (strip := self._strip(shots, env_t)):
                shown.add(env_t)
            else:
                strip = aside("Its frames are left out, to keep the report small.")
            strips.append(strip)
        return strips

    def _strip(self, shots: list[tuple[int, Frame]], marked: int) -> Markup:
        if self._left <= 0:
            return Markup()
        figures = []
        for env_t, frame in shots:
            try:
                drawn = frame_html(frame, REPORT_SIDE)
            except ValueError as error:
                drawn = aside(str(error))
            caption = tag("figcaption", "", f"env step {env_t:,}")
            figures.append(tag("figure", "epviz-marked" * (env_t == marked), drawn, caption))
        strip = tag("div", "epviz-frames", figures)
        self._left -= len(strip.encode())
        return strip if self._left >= 0 else Markup()
