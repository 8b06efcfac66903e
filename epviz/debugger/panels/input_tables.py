"""An input dict as rows of a table: each value in a chip that says where it came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from epviz.checks.model_inputs import losing_cut
from epviz.debugger.html import trees
from epviz.debugger.html.paging import Pages
from epviz.drawing.lanes import Lane, Lanes
from epviz.engine.values import same
from epviz.report import markup
from epviz.views.inputs import Element, InputDict, MissingHistory
from epviz.views.requirement import ViewRequirement
from epviz.views.series import Origin

HEADS = ("key", "source", "shift", "from", "shape", "values, oldest first")
MAX_OFFSETS = 12
_CLASSES = {
    Origin.RECORDED: "recorded",
    Origin.LOOKBACK: "lookback",
    Origin.PADDING: "padding",
    Origin.NOT_KNOWN_YET: "unknown",
    Origin.MISSING: "missing",
}
# A mark in the text too, so that no meaning rests on colour.
_MARKS = {Origin.LOOKBACK: "↩ ", Origin.PADDING: "pad ", Origin.NOT_KNOWN_YET: "? "}
_KEYS = {Origin.LOOKBACK: "↩ lookback", Origin.NOT_KNOWN_YET: "? not known yet"}


def legend() -> Markup:
    chips = (
        markup.chip(_KEYS.get(origin, origin.value), kind) for origin, kind in _CLASSES.items()
    )
    return markup.tag("span", "epviz-right", Markup(" ").join(chips))


def recorded(inputs: Mapping[str, Any], pages: Pages) -> Markup:
    """The table of what a capture saw the model get."""
    rows = []
    for name, leaf in trees.flat_leaves(inputs).items():
        value = leaf[0] if np.ndim(leaf) and len(leaf) == 1 else leaf
        chip = _folded(value, "", "recorded", None, f"recorded {name}", pages)
        rows.append(markup.row([trees.label(name), trees.label(trees.shape_text(leaf)), chip]))
    return markup.table(["key", "shape", "value"], rows)


def asked(name: str, key: str, view: ViewRequirement) -> list[str]:
    source = (view.data_col or key) + name[len(key) :]
    over = view._overrides and markup.tag("br") + markup.muted(f"in place of {view._overrides}")
    return [
        trees.label(name),
        trees.label(source),
        str(view.shift),
        markup.join(view._asked_by, over),
    ]


def rows_of(
    lane: Lane,
    key: str,
    view: ViewRequirement,
    inputs: InputDict,
    theirs: dict[str, Any] | None,
    edit: str,
    pages: Pages,
) -> list[Markup]:
    """A table row for each leaf of a view."""
    elements = inputs.elements[key]
    others = trees.flat_leaves({key: theirs[key]}) if theirs and key in theirs else {}
    rows = []
    for name, leaf in trees.flat_leaves({key: inputs[key]}).items():
        ours = _entries(leaf, len(elements))
        unit = "from the newest, offsets"
        back, controls = pages.window(f"{name} offsets", len(ours), MAX_OFFSETS, unit)
        shown = range(len(ours) - back.stop, len(ours) - back.start)
        chips = [_chip(ours[i], elements[i], f"{name} {i}", pages) for i in shown]
        if (view.data_col or key) == "rewards" and len(elements) == 1:
            chips.append(markup.muted(_reward_parts(lane, elements[0])))
        shape = trees.label(trees.shape_text(leaf))
        cells = [*asked(name, key, view), shape, markup.bar(*chips) + controls]
        if theirs is not None:
            cells.append(_beside(ours, others.get(name), shown, f"RLlib's {name}", pages))
        rows.append(markup.row([*cells, edit]))
        edit = ""
    return rows


def _entries(leaf: Any, count: int) -> list[Any]:
    return [leaf[0]] if count == 1 else list(leaf[0])


def _chip(value: Any, element: Element, fold: str, pages: Pages) -> Markup:
    origin = element.origin
    hover = f"offset {element.offset}: agent step {element.agent_t}, {origin.value}"
    if origin is Origin.MISSING:
        return markup.chip("missing", "missing", f"{hover}, so the model gets zeros")
    return _folded(value, _MARKS.get(origin, ""), _CLASSES[origin], hover, fold, pages)


def _folded(value: Any, mark: str, kind: str, hover: str | None, fold: str, pages: Pages) -> Markup:
    """A chip, which unfolds to the whole value if it cannot hold it."""
    text, whole = trees.value_text(value)
    chip = markup.chip(mark + text, kind, hover)
    if whole:
        return chip
    return markup.fold(fold, chip, trees.tree(value, fold, pages=pages))


def _beside(ours: list[Any], leaf: Any, shown: range, fold: str, pages: Pages) -> Markup:
    if leaf is None:
        return markup.chip("≠ left out", "differs")
    theirs = [leaf[0]] if len(ours) == 1 or not leaf[0].shape else list(leaf[0])
    if len(theirs) != len(ours):
        shape = markup.chip(f"≠ {trees.shape_text(leaf)}", "differs")
        return markup.fold(fold, shape, trees.tree(leaf, fold, pages=pages))
    equal = list(map(same, ours, theirs))
    if all(equal):
        return markup.good("✓ same")

    def chip(at: int) -> Markup:
        mark, kind = ("", "padding") if equal[at] else ("≠ ", "differs")
        return _folded(theirs[at], mark, kind, None, f"{fold} {at}", pages)

    elsewhere = equal.count(False) - equal[shown.start : shown.stop].count(False)
    more = markup.bad(f"≠ at {elsewhere:,} offsets on other pages") if elsewhere else None
    return markup.bar(map(chip, shown), more)


def _reward_parts(lane: Lane, element: Element) -> str:
    if element.origin not in (Origin.RECORDED, Origin.LOOKBACK):
        return ""
    paid = lane.life.payments_for(element.agent_t)
    parts = [
        f"{amount:+g} at {t:,}"
        for t, amount in zip(paid.env_t, paid.amounts, strict=True)
        if amount
    ]
    if len(parts) > 6:
        return f"in {len(parts):,} parts, which the Step panel lists"
    return "= " + ", ".join(parts) if parts[1:] else ""


def lost_history(lanes: Lanes, lane: Lane, missing: MissingHistory, inputs: InputDict) -> Markup:
    lost = (e.agent_t for e in inputs.elements[missing.key] if e.origin is Origin.MISSING)
    first, *rest = sorted({max(agent_t, missing.agent_t) for agent_t in lost})
    steps = f"step {first:,}"
    if rest:
        steps = f"steps {first:,} {'and' if len(rest) == 1 else 'to'} {rest[-1]:,}"
    text = (
        f"{missing.key} needs {lane.name}'s {steps}, which this chunk no longer holds. A lookback "
        f"of {missing.lookback:,} would keep {'them' if rest else 'it'}."
    )
    if (cut := losing_cut(lanes.views, lane.chunk, missing)) < lane.view.start:
        text += f" The loss began at the cut at env step {cut:,}, so set it for that cut too."
    return markup.paragraph(markup.bad(text))
