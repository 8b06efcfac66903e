"""The frame beside the timeline."""

from markupsafe import Markup

from epviz.debugger.session import Session
from epviz.report.markup import tag


def frame_pane(session: Session) -> Markup:
    return tag("div", "epviz-note", session.no_frames) if session.no_frames else Markup()
