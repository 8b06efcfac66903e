"""Adding and editing a view, in the Model input panel. The form keeps to the module it began on."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from epviz.debugger.session import Command, Session
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.report import markup
from epviz.report.markup import tag
from epviz.views.inputs import build
from epviz.views.requirement import ViewRequirement
from epviz.views.view_sets import ViewSet

_TEXTS = (
    ("key", 12, "pos_stack"),
    ("source", 12, "obs/pos"),
    ("shift", 8, "-3:0"),
    ("fill", 5, ""),
)
_INT = r"\s*[-+]?[0-9]+\s*"


@dataclass(frozen=True)
class _Form:
    fields: Mapping[str, Any] | None = None  # None while the form is closed.
    module_id: Any = None
    old_key: str | None = None  # None for a new view.
    error: str = ""


def _edit(session: Session, key: str | None) -> None:
    module_id, fields = session.state.module_id, {"acting": True, "training": True}
    if key is not None:
        fields = _fields_of(key, session.models.views_of(module_id)[key])
    session.choose(_Form, fields=fields, module_id=module_id, old_key=key, error="")


def _draft(session: Session, fields: dict[str, Any]) -> None:
    if session.choices(_Form).fields is not None:
        session.choose(_Form, fields=fields)


def _cancel(session: Session) -> None:
    session.choose(_Form, fields=None)


def _remove(session: Session) -> None:
    form = session.choices(_Form)
    if form.old_key is not None and form.old_key in session.models.views_of(form.module_id):
        session.models.remove(form.module_id, form.old_key)
    _cancel(session)


def _save(session: Session, fields: dict[str, Any]) -> None:
    form = session.choices(_Form)
    if form.fields is None:  # A second click on Save.
        return
    try:
        key, view = _parse(fields, session.models.views_of(form.module_id), form.old_key)
        _try_out(session, form.module_id, ViewSet({key: view}))
    except ValueError as error:
        session.choose(_Form, fields=fields, error=str(error))
    else:
        session.models.put(form.module_id, form.old_key, key, view)
        _cancel(session)


COMMANDS: dict[str, Command] = {
    "edit": _edit,
    "draft": _draft,
    "save": _save,
    "cancel": _cancel,
    "remove": _remove,
}


def _try_out(session: Session, module_id: Any, views: ViewSet) -> None:
    """Raises if the views cannot be built for an agent of the module, the cursor's if it is one."""
    state = session.state
    lives = (lane.life for lane in (*(state.cursor or ())[:1], *state.lanes.every))
    life = next((one for one in lives if one.module_id == module_id), None)
    if life is not None and life.shown and not life.pruned:
        for training in (False, True):
            build(life, views, life.held[-1], training)


def _parse(
    fields: Mapping[str, Any], views: ViewSet, old_key: str | None
) -> tuple[str, ViewRequirement]:
    key, source, shift, fill = (fields.get(name, "").strip() for name, _, _ in _TEXTS)
    if not (key := key or source):
        raise ValueError("Give the view a key, or a source such as obs or rewards.")
    if key in views and key != old_key:
        raise ValueError(f"There is a view {key!r} already. Edit that, or choose another key.")
    old = views.get(old_key or "", ViewRequirement())
    try:
        padding = json.loads(fill) if fill else None
    except ValueError:
        raise ValueError(f"Expected a number as the fill, got {fill!r}.") from None
    keeps_column = (source or key) == (old.data_col or old_key)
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


def render(session: Session) -> Markup:
    form = session.choices(_Form)
    if (fields := form.fields) is None:
        return Markup()
    parts = [
        markup.field(name, name=name, size=size, placeholder=hint, value=fields.get(name, ""))
        for name, size, hint in _TEXTS
    ]
    parts += [
        tag("label", "", tag("input", type="checkbox", name=n, checked=bool(fields.get(n))), " ", n)
        for n in ("acting", "training")
    ]
    parts += [markup.submit("Save"), markup.button("Cancel", "cancel")]
    parts += [] if form.old_key is None else [markup.button("Remove", "remove")]
    title = "A new view" if form.old_key is None else f"The view {form.old_key}"
    default = form.module_id in (None, DEFAULT_MODULE_ID)
    title += " of the default module" if default else f" of module {form.module_id}"
    error = form.error and markup.error_line(form.error)
    content = markup.paragraph(markup.bold(title)), markup.form(parts, "save"), error
    return tag("div", "epviz-form", content, data_key=title)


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
