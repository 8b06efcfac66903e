"""The frame beside the timeline."""

from __future__ import annotations

import contextlib

from markupsafe import Markup

from epviz.debugger.session import Session
from epviz.engine.film import Film
from epviz.io.formats.capture import settings_of
from epviz.report.frame_html import films_of, frame_html, frame_in, text_lines
from epviz.report.markup import guarded, tag
from epviz.wording import shorten

SIDE = 720
"""The most pixels that are sent, which is the width of the enlarged frame."""
SAMPLES = 8
_PICTURE = "epviz-of-picture"


def frame_pane(session: Session) -> Markup:
    return guarded("The frame", lambda: _pane(session))


def _pane(session: Session) -> Markup:
    lanes, cursor = session.state.lanes, session.state.cursor
    is_compared = lanes.beneath.is_another
    own, others = session.memo(
        "films", None, lambda: (films_of(lanes), films_of(lanes, True) if is_compared else [])
    )
    if not (own or others):
        why = session.no_frames or _why_not_captured(session)
        return tag("div", "epviz-no-frames", why) if why else Markup()
    env_t = lanes.start if cursor is None else cursor.env_t
    is_other = session.state.is_on_other
    caption = f"env step {env_t:,}"
    if is_compared:
        caption = f"{lanes.sides[is_other]}, {caption}"
    drawn = tag("div", "epviz-blank", session.no_frames or "No frame was kept for this step.")
    if frame := frame_in(others if is_other else own, env_t):
        try:
            drawn = session.memo("frame", frame, lambda: frame_html(frame, SIDE))
            caption += ", as the env drew it"
        except ValueError as error:
            drawn = tag("div", "epviz-blank epviz-bad", str(error))
    kind, shape = session.memo("frame shape", None, lambda: _shape((own or others)[0]))
    screen = tag("div", f"epviz-screen {kind}", drawn, style=shape)
    is_large = session.is_frame_large and kind == _PICTURE
    if kind == _PICTURE:
        hint = f"Make the frame {'smaller' if is_large else 'larger'}"
        resize = {"type": "button", "do": ("resize_frame",), "title": hint, "aria_label": hint}
        screen = tag("button", f"epviz-screen {kind}", drawn, style=shape, **resize)
    words = tag("figcaption", "epviz-two-lines" * is_compared, caption)
    return tag("figure", "epviz-film" + " epviz-large" * is_large, screen, words)


def _shape(film: Film) -> tuple[str, str]:
    """The class and style of a box that suits all frames, so that nothing moves between them."""
    frames = film.sample(SAMPLES)
    if not frames[0].is_text:
        ratio = min(max(frames[0].width / max(frames[0].height, 1), 0.75), 3)
        return _PICTURE, f"--ep-ratio: {ratio:.4f}"
    rows = columns = 1
    for frame in frames:
        with contextlib.suppress(ValueError):  # It is reported when the cursor gets there.
            lines = text_lines(frame) if frame.is_text else []
            rows, columns = max(rows, len(lines)), max([columns, *(ln.cell_len for ln in lines)])
    return "epviz-of-text", f"--ep-rows: {rows}; --ep-columns: {columns}"


def _why_not_captured(session: Session) -> str | None:
    settings = settings_of(session.state.unedited[0])
    if settings.handed_on or not isinstance(every := settings.render_every, int):
        return None
    if settings.no_frames:
        return shorten(str(settings.no_frames), 400)
    others = f" The capture filmed 1 in {every:,}. The Run screen lists those where frames > 0."
    return "This episode has no frames." + others * (every > 1)
