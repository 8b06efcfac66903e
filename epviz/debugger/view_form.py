"""Adding and editing a view, in a row of the Model input panel's table."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from html import escape
from typing import Any

from epviz.debugger import markup
from epviz.debugger.models import Models
from epviz.views.requirement import ViewRequirement
from epviz.views.view_sets import ViewSet

_TEXTS = (
    ("key", 12, "pos_stack"),
    ("source", 12, "obs/pos"),
    ("shift", 8, "-3:0"),
    ("fill", 5, ""),
)
_INT = r"\s*[-+]?[0-9]+\s*"


class ViewForm:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._old_key: str | None = None
        self._fields: dict[str, Any] | None = None  # None while the form is closed.
        self._error = ""

    @property
    def is_adding(self) -> bool:
        return self._fields is not None and self._old_key is None

    def is_editing(self, key: str) -> bool:
        return self._fields is not None and self._old_key == key

    def react(
        self, action: str, value: str, module_id: Any, try_out: Callable[[ViewSet], None]
    ) -> None:
        views = self._models.views_of(module_id)
        self._error = ""
        if action == "add":
            self._old_key, self._fields = None, {"acting": True, "training": True}
        elif action == "edit":
            self._old_key = list(views)[int(value)]
            self._fields = _fields_of(self._old_key, views[self._old_key])
        elif action == "save":
            self._fields = fields = json.loads(value)
            try:
                key, view = self._parse(fields, views)
                try_out(ViewSet({key: view}))
            except ValueError as error:
                self._error = str(error)
                return
            self._models.put(module_id, self._old_key, key, view)
            self._fields = None
        else:
            if action == "remove" and self._old_key is not None and self._old_key in views:
                self._models.remove(module_id, self._old_key)
            self._fields = None

    def _parse(self, fields: dict[str, Any], views: ViewSet) -> tuple[str, ViewRequirement]:
        key, source, shift, fill = (fields.get(name, "").strip() for name, _, _ in _TEXTS)
        if not (key := key or source):
            raise ValueError("Give the view a key, or a source such as obs or rewards.")
        if key in views and key != self._old_key:
            raise ValueError(f"There is a view {key!r} already. Edit that, or choose another key.")
        old = views.get(self._old_key or "", ViewRequirement())
        try:
            padding = json.loads(fill) if fill else None
        except ValueError:
            raise ValueError(f"Expected a number as the fill, got {fill!r}.") from None
        keeps_column = (source or key) == (old.data_col or self._old_key)
        return key, ViewRequirement(
            source or None,
            old.space if keeps_column else None,
            _shift(shift),
            old.index,
            old.batch_repeat_value,
            bool(fields.get("acting")),
            bool(fields.get("training")),
            fill=padding,
        )

    def render(self) -> str:
        fields = self._fields or {}
        parts = [
            f'<label>{markup.muted(name)} <input name="{name}" size="{size}" placeholder="{hint}" '
            f'value="{escape(fields.get(name, ""))}"></label>'
            for name, size, hint in _TEXTS
        ]
        parts += [
            f'<label><input type="checkbox" name="{name}"{" checked" if fields.get(name) else ""}> '
            f"{name}</label>"
            for name in ("acting", "training")
        ]
        parts += ['<button class="epviz-button">Save</button>', markup.button("Cancel", "cancel")]
        if self._old_key is not None:
            parts.append(markup.button("Remove", "remove"))
        error = markup.error_line(self._error) if self._error else ""
        form = f'<form data-submit="save">{markup.bar(*parts)}</form>'
        return f'<tr><td colspan="8">{form}{error}</td></tr>'


def _fields_of(key: str, view: ViewRequirement) -> dict[str, Any]:
    data = view.to_dict()
    return {
        "key": key,
        "source": view.data_col or key,
        "shift": str(data["shift"]),
        "fill": json.dumps(data["fill"]) if "fill" in data else "",
        "acting": view.used_for_compute_actions,
        "training": view.used_for_training,
    }


def _shift(text: str) -> Any:
    """An int, a list of ints with or without brackets, or else the text of a range."""
    if re.fullmatch(_INT, text or "0"):
        return int(text or "0")
    inner = text.removeprefix("[").removesuffix("]")
    if re.fullmatch(f"{_INT}(,{_INT})*", inner):
        return [int(part) for part in inner.split(",")]
    return text
