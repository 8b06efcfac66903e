"""An input dict as rows of a table: each value in a chip that says where it came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from epviz.checks.model_inputs import losing_cut
from epviz.debugger.html import markup, trees
from epviz.drawing.briefs import brief
from epviz.drawing.lanes import Lane, Lanes
from epviz.engine.values import same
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


def recorded(inputs: Mapping[str, Any]) -> Markup:
    """The table of what a capture saw the model get."""
    rows = []
    for name, leaf in trees.flat_leaves(inputs).items():
        chip = _folded(leaf[0] if np.ndim(leaf) else leaf, "", "recorded", None, f"recorded {name}")
        rows.append(markup.row([markup.code(name), markup.code(trees.shape_text(leaf)), chip]))
    return markup.table(["key", "shape", "value"], rows)


def asked(name: str, key: str, view: ViewRequirement) -> list[str]:
    source = (view.data_col or key) + name[len(key) :]
    return [markup.code(name), markup.code(source), str(view.shift), view._asked_by]


def rows_of(
    lane: Lane,
    key: str,
    view: ViewRequirement,
    inputs: InputDict,
    theirs: dict[str, Any] | None,
    edit: str,
) -> list[Markup]:
    """A table row for each leaf of a view."""
    elements = inputs.elements[key]
    others = trees.flat_leaves({key: theirs[key]}) if theirs and key in theirs else {}
    rows = []
    for name, leaf in trees.flat_leaves({key: inputs[key]}).items():
        ours = _entries(leaf, len(elements))
        shown = _shown(len(elements))
        chips = [_chip(ours[i], elements[i], f"{name} {i}") if i >= 0 else "…" for i in shown]
        if (view.data_col or key) == "rewards" and len(elements) == 1:
            chips.append(markup.muted(_reward_parts(lane, elements[0])))
        cells = [*asked(name, key, view), markup.code(trees.shape_text(leaf)), markup.bar(*chips)]
        if theirs is not None:
            cells.append(_beside(ours, others.get(name), shown))
        rows.append(markup.row([*cells, edit]))
        edit = ""
    return rows


def _entries(leaf: Any, count: int) -> list[Any]:
    return [leaf[0]] if count == 1 else list(leaf[0])


def _shown(count: int) -> list[int]:
    """The offsets that get a chip, with -1 for those in between."""
    every = list(range(count))
    return every if count <= MAX_OFFSETS else [*every[:3], -1, *every[4 - MAX_OFFSETS :]]


def _chip(value: Any, element: Element, fold: str) -> Markup:
    origin = element.origin
    hover = f"offset {element.offset}: agent step {element.agent_t}, {origin.value}"
    if origin is Origin.MISSING:
        hover += f", so the model gets {trees.value_text(value)[0]}"
        return markup.chip("missing", "missing", hover)
    return _folded(value, _MARKS.get(origin, ""), _CLASSES[origin], hover, fold)


def _folded(value: Any, mark: str, kind: str, hover: str | None, fold: str) -> Markup:
    """A chip, which unfolds to the whole value if it cannot hold it."""
    text, whole = trees.value_text(value)
    chip = markup.chip(mark + text, kind, hover)
    if whole:
        return chip
    return markup.fold(fold, chip, trees.tree(value, fold))


def _beside(ours: list[Any], leaf: Any, shown: list[int]) -> Markup:
    if leaf is None:
        return markup.chip("≠ left out", "differs")
    theirs = [leaf[0]] if len(ours) == 1 or not leaf[0].shape else list(leaf[0])
    if len(theirs) != len(ours):
        return markup.chip(f"≠ {trees.shape_text(leaf)}", "differs")
    equal = list(map(same, ours, theirs))
    if all(equal):
        return markup.good("✓ same")

    def chip(at: int) -> Markup:
        text = trees.value_text(theirs[at])[0]
        return markup.chip(text, "padding") if equal[at] else markup.chip(f"≠ {text}", "differs")

    return markup.bar(*(chip(at) if at >= 0 else "…" for at in shown))


def _reward_parts(lane: Lane, element: Element) -> str:
    if element.origin not in (Origin.RECORDED, Origin.LOOKBACK):
        return ""
    paid = lane.life.payments_for(element.agent_t)
    parts = [
        f"{'+' if amount > 0 else ''}{brief(amount)} at {env_t:,}"
        for env_t, amount in zip(paid.env_t, paid.amounts, strict=True)
        if amount
    ]
    return "= " + ", ".join(parts[:6]) + (", …" if parts[6:] else "") if parts[1:] else ""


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
