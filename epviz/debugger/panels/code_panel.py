"""The Code panel: Python that rebuilds the chunks on show."""

from markupsafe import Markup

from epviz.debugger.session import Panel, Session
from epviz.report.markup import tag


def render(session: Session) -> Markup:
    copy = tag("button", "epviz-button epviz-copy", "Copy", data_copy=True)
    return copy + tag("pre", "", session.state.code())


PANEL = Panel("Code", render)
