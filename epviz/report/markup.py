"""Elements, and the small pieces that panels share. Whatever is not `Markup` is shown as text."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from markupsafe import Markup, escape

Content: TypeAlias = "str | Iterable[Content] | None"

_VOID = ("br", "img", "input")
_EVENTS = ("do", "change", "type_in", "submit", "draft")
_as_json = json.JSONEncoder(separators=(",", ":")).encode


def join(*content: Content) -> Markup:
    return Markup(_html(content))


def _html(content: Content) -> str:
    if isinstance(content, str):
        return content if type(content) is Markup else escape(content)
    return "".join(map(_html, content)) if content else ""


@lru_cache(maxsize=1024, typed=True)  # Most of a screen is as it was the last time.
def _attribute(key: str, value: str | float) -> str:
    return f' {key.replace("_", "-")}="{escape("" if value is True else value)}"'


def tag(name: str, kind: str = "", /, *content: Content, **attributes: Any) -> Markup:
    """An element of the CSS class `kind`. Attributes that are None or False are left out.

    A command's name and arguments under `do` are sent on a click. Under `change` or `type_in` the
    field's value is one more argument, and under `submit` or `draft` the form's fields are.
    """
    opening = name + _attribute("class", kind) if kind else name
    for key, value in attributes.items():
        if value is not None and value is not False:
            if key in _EVENTS:
                key, value = f"data-{key}", _as_json(value)
            opening += _attribute(key, value)
    return Markup(f"<{opening}>" if name in _VOID else f"<{opening}>{_html(content)}</{name}>")


muted = partial(tag, "span", "epviz-muted")
good = partial(tag, "span", "epviz-good")
bad = partial(tag, "span", "epviz-bad")
code = partial(tag, "code", "")
bold = partial(tag, "b", "")
paragraph = partial(tag, "p", "")
note = partial(tag, "p", "epviz-note")
error_line = partial(tag, "div", "epviz-error", role="alert")
submit = partial(tag, "button", "epviz-button")
bar = partial(tag, "div", "epviz-row")
group = partial(tag, "div", "epviz-group")
right_group = partial(tag, "div", "epviz-group epviz-right")


def aside(text: str) -> Markup:
    return paragraph(muted(text))


def prose(text: str) -> Markup:
    """A message, with what it has between backticks set as code."""
    parts = re.split(r"`([^`\n]+)`", text)
    return join(code(part) if at % 2 else part for at, part in enumerate(parts))


def heading(title: str, detail: str = "") -> Markup:
    return tag("h4", "", title, " ", detail and muted(detail))


def columns(*parts: Markup, wide: int) -> Markup:
    cells = (tag("div", "epviz-wide" * (i == wide), part) for i, part in enumerate(parts) if part)
    return tag("div", "epviz-columns", cells)


def fold(key: str, summary: Content, content: Content, *, opened: bool = False) -> Markup:
    """The page remembers by its `key` whether the user has opened it."""
    return tag("details", "", tag("summary", "", summary), content, data_key=key, open=opened)


def failure(what: str, error: BaseException) -> Markup:
    """An error, with its traceback folded away."""
    trace = fold("trace", "traceback", tag("pre", "", traceback.format_exception(error)))
    return tag("div", "epviz-error", f"{what}: {type(error).__name__}: {error}", trace)


def guarded(what: str, render: Callable[[], Markup]) -> Markup:
    """The HTML, or the error that odd data caused, so that everything around it goes on."""
    try:
        return render()
    except Exception as error:
        return failure(f"{what} could not be shown", error)


def button(
    text: str,
    *do: Any,
    kind: str = "epviz-button",
    active: bool = False,
    enabled: bool = True,
    **attributes: Any,
) -> Markup:
    """One that is not `enabled` still holds the focus, or the next key would go to the notebook."""
    states = {"aria_pressed": active and "true", "aria_disabled": not enabled and "true"}
    return tag("button", kind, text, type="button", do=do, **states, **attributes)


link = partial(button, kind="epviz-link")


def select(
    label: str,
    options: Iterable[tuple[int, str, bool]],
    *change: Any,
    first: Content = None,
    **more: Any,
) -> Markup:
    """A list of (number, text, is chosen). The command gets the number that the user picks."""
    items = (tag("option", "", text, value=n, selected=chosen) for n, text, chosen in options)
    return tag("select", "", first, items, change=change, aria_label=label, **more)


def choice(label: str, texts: Sequence[str], chosen: int, *change: Any) -> Markup:
    return select(label, ((i, text, i == chosen) for i, text in enumerate(texts)), *change)


def checkbox(content: Content, checked: bool, *do: Any, kind: str = "", **more: Any) -> Markup:
    state = {"role": "checkbox", "aria_checked": str(checked).lower()}
    return tag("button", f"epviz-option {kind}".strip(), content, do=do, **state, **more)


def field(label: str, **attributes: Any) -> Markup:
    return tag("label", "", muted(label), " ", tag("input", **attributes))


def form(content: Content, *submit: Any, **attributes: Any) -> Markup:
    """What is typed goes to the panel's command "draft", and so outlasts any redraw."""
    return tag("form", "", bar(content), draft=("draft",), submit=submit, **attributes)


def table(heads: Iterable[str], rows: Iterable[Markup]) -> Markup:
    head = tag("tr", "", (tag("th", "", text) for text in heads))
    return tag("div", "epviz-scroll", tag("table", "epviz-table", head, rows))


def row(cells: Iterable[Content], *do: Any, kind: str = "") -> Markup:
    return tag("tr", kind, (tag("td", "", cell) for cell in cells), do=do or None)


def chip(text: str, kind: str = "recorded", hover: str | None = None) -> Markup:
    """One value in a box."""
    return tag("code", f"epviz-value epviz-{kind}", text, title=hover)
