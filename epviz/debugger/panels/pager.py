"""Pages of a long table. It shows the cursor's page, unless the user has turned it since."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from markupsafe import Markup

from epviz.debugger.session import Session
from epviz.debugger.session.commands import whole_number
from epviz.report import markup

LINES = 12


@dataclass(frozen=True)
class _Turned:
    pages: int = 0  # From the cursor's.
    place: Any = None  # The panel and the cursor for which that holds.


def _turned(session: Session) -> int:
    turned = session.choices(_Turned)
    return turned.pages if turned.place == (session.panel, session.state.cursor) else 0


def turn(session: Session, by: int, least: int, most: int, typed: str | None = None) -> None:
    """The command "page". It counts from where it is, so that every quick click counts."""
    pages = max(least, min(_turned(session) + by, most))
    if typed is not None:
        pages = least + whole_number(typed, "the page", 1, most - least + 1) - 1
    session.choose(_Turned, pages=pages, place=(session.panel, session.state.cursor))


def follow(session: Session) -> None:
    session.choose(_Turned, pages=0)


class Page(NamedTuple):
    lines: range
    total: int
    home: int  # The number of the cursor's page.

    @staticmethod
    def of(session: Session, total: int, at_cursor: int) -> Page:
        last = max(total - 1, 0) // LINES
        home = min(at_cursor // LINES, last)
        start = max(min(home + _turned(session), last), 0) * LINES
        return Page(range(start, min(start + LINES, total)), total, home)

    def footer(self, summary: str = "") -> Markup:
        lines, total, home = self
        if total <= LINES:
            return markup.bar(summary and markup.muted(summary))
        reach = -home, (total - 1) // LINES - home
        text = f"{lines.start + 1:,} to {lines.stop:,} of {total:,}"
        return markup.bar(
            markup.button("‹ earlier", "page", -1, *reach, enabled=lines.start > 0),
            markup.button("later ›", "page", 1, *reach, enabled=lines.stop < total),
            markup.field(
                "page", size=4, value=lines.start // LINES + 1, change=("page", 0, *reach)
            ),
            markup.muted(f"{text} · {summary}" if summary else text),
        )
