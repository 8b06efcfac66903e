"""Opening a table's cell that is too small for its value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from epviz.debugger.html import trees
from epviz.debugger.session import Command, Session
from epviz.report import markup


@dataclass(frozen=True)
class _Opened:
    cell: str | None = None


def _inspect(session: Session, cell: str | None) -> None:
    session.choose(_Opened, cell=cell)


COMMANDS: dict[str, Command] = {"inspect": _inspect}


class Opener:
    """Draws the cells of one table. The one that is open ends up in `opened`, to go beneath it.

    Only that one is sent whole, so a table of images costs no more than one of numbers.
    """

    def __init__(self, session: Session) -> None:
        self.pages, self._key = session.pages, session.choices(_Opened).cell
        self.opened = Markup()

    def value(self, value: Any, title: str, limit: int = trees.MAX_CHIP) -> Markup:
        """A value in one line. If that is not all of it, a click opens it."""
        text, whole = trees.value_text(value, limit)
        if whole:
            return markup.tag("code", "", text)
        return self.link(text, title, lambda: self.tree(value))

    def tree(self, value: Any, name: str = "opened") -> Markup:
        return trees.tree(value, name, pages=self.pages, unfolded=True)

    def link(self, text: str, title: str, draw: Callable[[], Markup]) -> Markup:
        """`title` says which cell it is, and so differs from that of any other."""
        is_open = title == self._key
        if is_open:
            head = markup.bar(markup.bold(title), markup.link("close", "inspect", None))
            self.opened = markup.tag("div", "epviz-opened", head, markup.guarded(title, draw))
        kind = "epviz-link epviz-cut"
        return markup.button(text, "inspect", title, kind=kind, active=is_open, title="Open")
