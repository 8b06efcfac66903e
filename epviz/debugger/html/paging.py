"""Whatever is too long to show at once comes a page at a time, so that all of it can be reached."""

from __future__ import annotations

from markupsafe import Markup

from epviz.report import markup


class Pages(dict[str, int]):
    """The page that the user has turned each long thing to, by its key. The first is 0."""

    def turn(self, key: str, by: int, last: int) -> None:
        """It counts from where it is, so that every quick click counts."""
        self[key] = max(min(min(self.get(key, 0), last) + by, last), 0)

    def turn_to(self, key: str, text: str) -> None:
        if not text.strip().isdecimal():
            raise ValueError(f"Expected the number of a page, got {text!r}.")
        self[key] = max(int(text) - 1, 0)

    def window(self, key: str, total: int, size: int, unit: str) -> tuple[range, Markup]:
        """The items on show, and the controls that lead to the others."""
        last = max(total - 1, 0) // size
        page = min(self.get(key, 0), last)
        shown = range(page * size, min((page + 1) * size, total))
        if not last:
            return shown, Markup()
        return shown, markup.tag(
            "div",
            "epviz-row epviz-pages",
            markup.link("‹ previous", "turn", key, -1, last, enabled=page > 0),
            markup.link("next ›", "turn", key, 1, last, enabled=page < last),
            markup.field("page", size=len(str(last + 1)), value=page + 1, change=("turn_to", key)),
            markup.muted(
                f"of {last + 1:,} · {unit} {shown.start + 1:,} to {shown.stop:,} of {total:,}"
            ),
        )
