"""Pages of a long table in a panel."""

from __future__ import annotations

from typing import Any

from epviz.debugger import markup

LINES = 12


class Pager:
    """Shows the page of the cursor, until the user turns to another. A cursor that moves wins."""

    def __init__(self) -> None:
        self._turned: tuple[Any, int] | None = None

    def turn(self, page: int, cursor: Any) -> None:
        self._turned = cursor, page

    def follow(self) -> None:
        self._turned = None

    def lines(self, total: int, at_cursor: int, cursor: Any) -> range:
        page = at_cursor // LINES
        if self._turned is not None and self._turned[0] == cursor:
            page = self._turned[1]
        start = max(min(page, (total - 1) // LINES), 0) * LINES
        return range(start, min(start + LINES, total))


def footer(shown: range, total: int, summary: str = "") -> str:
    """The bar under a table. With several pages it has buttons that report `page=number`."""
    if total <= LINES:
        return markup.bar(summary and markup.muted(summary))
    page = shown.start // LINES
    lines = f"{shown.start + 1:,} to {shown.stop:,} of {total:,}"
    return markup.bar(
        markup.button("‹ earlier", f"page={page - 1}", enabled=page > 0),
        markup.button("later ›", f"page={page + 1}", enabled=shown.stop < total),
        markup.muted(f"{lines} · {summary}" if summary else lines),
    )
