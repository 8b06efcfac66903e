"""Small pieces of HTML that panels share. Arguments are plain text, unless named `html`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Sequence
from html import escape

from epviz.wording import shorten


def muted(text: str) -> str:
    return f'<span class="epviz-muted">{escape(text)}</span>'


def good(text: str) -> str:
    return f'<span class="epviz-good">{escape(text)}</span>'


def bad(text: str) -> str:
    return f'<span class="epviz-bad">{escape(text)}</span>'


def paragraph(html: str) -> str:
    return f"<p>{html}</p>"


def aside(text: str) -> str:
    """A muted paragraph."""
    return paragraph(muted(text))


def note(text: str) -> str:
    return f'<p class="epviz-note">{escape(text)}</p>'


def heading(title: str, detail: str = "") -> str:
    return f"<h4>{escape(title)} {muted(detail) if detail else ''}</h4>"


def fold(key: str, summary_html: str, html: str, *, opened: bool = False) -> str:
    """The page remembers by its `key` whether the user has opened it."""
    attributes = f'data-fold="{escape(key)}"{" open" if opened else ""}'
    return f"<details {attributes}><summary>{summary_html}</summary>{html}</details>"


def error_line(text: str) -> str:
    return f'<div class="epviz-error" role="alert">{escape(text)}</div>'


def failure(what: str, error: Exception) -> str:
    """An error as HTML, with its traceback folded away."""
    trace = escape("".join(traceback.format_exception(error)))
    text = escape(f"{what}: {type(error).__name__}: {error}")
    return (
        f'<div class="epviz-error">{text}{fold("trace", "traceback", f"<pre>{trace}</pre>")}</div>'
    )


def guarded(what: str, render: Callable[[], str]) -> str:
    """The HTML, or the error that odd data caused, so that everything around it goes on."""
    try:
        return render()
    except Exception as error:
        return failure(f"{what} could not be shown", error)


def button(
    text: str,
    action: str,
    kind: str = "epviz-button",
    *,
    label: str = "",
    active: bool = False,
    enabled: bool = True,
) -> str:
    """It reports `action`. A `label` names a button whose text says too little."""
    attributes = f' aria-label="{escape(label)}" title="{escape(label)}"' if label else ""
    attributes += ' aria-pressed="true"' * active + " disabled" * (not enabled)
    return (
        f'<button type="button" class="{kind}" data-action="{escape(action)}"{attributes}>'
        f"{escape(text)}</button>"
    )


def link(text: str, action: str) -> str:
    return button(text, action, "epviz-link")


def select(action: str, label: str, options: Sequence[str], chosen: int) -> str:
    """A drop-down that reports `action=index`."""
    items = "".join(
        f'<option value="{i}"{" selected" if i == chosen else ""}>{escape(option)}</option>'
        for i, option in enumerate(options)
    )
    return f'<select data-change="{action}" aria-label="{escape(label)}">{items}</select>'


def bar(*html: str) -> str:
    return f'<div class="epviz-row">{"".join(html)}</div>'


def table(heads: Iterable[str], rows_html: Iterable[str]) -> str:
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    body = "".join(rows_html)
    return (
        f'<div class="epviz-scroll"><table class="epviz-table"><tr>{head}</tr>{body}</table></div>'
    )


def row(cells_html: Iterable[str], *, action: str = "", kind: str = "") -> str:
    attributes = f' data-action="{escape(action)}"' if action else ""
    attributes += f' class="{kind}"' if kind else ""
    return f"<tr{attributes}>{''.join(f'<td>{cell}</td>' for cell in cells_html)}</tr>"


def code(text: str) -> str:
    return f"<code>{escape(shorten(text, 60))}</code>"


def chip(text: str, kind: str = "recorded", hover: str = "") -> str:
    """One value in a box."""
    title = f' title="{escape(hover)}"' if hover else ""
    return f'<code class="epviz-value epviz-{kind}"{title}>{escape(text)}</code>'
