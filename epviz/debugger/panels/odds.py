"""The distribution from which one action was drawn, as bars and densities."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from markupsafe import Markup

from epviz.checks.distributions import DIST_INPUTS, LOGP, Draw, Pick, drawn_in, read_parts
from epviz.debugger.html.densities import Bell, density
from epviz.debugger.session import Session
from epviz.drawing.briefs import number
from epviz.drawing.learnt import value_in
from epviz.engine.leaves import to_host
from epviz.engine.values import Keys, map_leaves, path_text
from epviz.envs.masks import fit_mask
from epviz.io.trained import Flags, Floats
from epviz.report import markup
from epviz.report.markup import bad, bold, heading, join, muted, tag
from epviz.wording import shorten

MAX_OPTIONS = 12
MAX_PARTS = 6
NEIGHBOURS = 8
"""So many steps on each side help to tell how one step's outputs are to be read."""
_MODELS_BOUNDS = -1.0, 1.0
Parts = list[Pick | Draw]


class Move(NamedTuple):
    """An agent's action, and what is known of how it was chosen.

    Attributes:
        mark: What is written beside the action among its options.
        rescales: Whether -1 to 1 was mapped onto a Box's bounds. None if only the action can tell.
        by_rllib: Whether RLlib sampled it.
        played: An action to mark in place of this one: the recorded one, when this is another
            policy's. It is in the env's units, unless `is_played_as_drawn`.
        nearby: The same policy's actions and outputs at other steps. One action at a bound does
            not tell clipping from rescaling.
    """

    id: Any
    module_id: Any
    space: Any
    action: Any
    outputs: Mapping[str, Any]
    mask: Any
    mark: str = "played"
    rescales: bool | None = None
    by_rllib: bool = False
    played: Any = None
    is_played_as_drawn: bool = False
    nearby: Sequence[tuple[Any, Mapping[str, Any]]] = ()


def value_line(move: Move) -> Markup | None:
    value = value_in(move.outputs)
    return None if value is None else markup.paragraph("Value ", bold(number(value)))


def parts_of(move: Move) -> Parts | None:
    """The distribution from this one step's outputs, in one row. None if it cannot be read."""
    if DIST_INPUTS not in move.outputs:
        return None
    given = move.outputs[DIST_INPUTS], drawn_in(move.outputs, move.action)
    inputs, actions = (map_leaves(lambda leaf: np.asarray(to_host(leaf))[None], x) for x in given)
    return read_parts(move.space, inputs, actions, to_host(move.outputs.get(LOGP)))


def _number_at(action: Any, path: Keys, at: int = 0) -> Any:
    """The last key of a MultiDiscrete's path counts through all its axes."""
    for key in path:
        action = action.reshape(-1)[key] if isinstance(action, np.ndarray) else action[key]
    return np.ravel(to_host(action))[at]


def odds(session: Session, move: Move, parts: Parts | None, row: int = 0) -> Iterator[Markup]:
    """With no `parts`, it shows the action alone and says why."""
    if parts is None:
        yield heading("Action")
        yield markup.paragraph(
            markup.chip(session.extras.action_names.text(move, move.action, 200))
        )
        yield markup.aside(_why_unread(move.outputs))
        return
    move, pages = move._replace(mask=_fitted(move)), session.pages
    picks = [part for part in parts if isinstance(part, Pick)]
    entropy = f"entropy {sum(part.entropy()[row] for part in parts):.3g}"
    if len(picks) == len(parts):
        entropy += _most_entropy(move, picks, row)
    elif any(isinstance(part, Draw) and part.is_squashed for part in parts):
        entropy += ", before squashing"
    else:
        entropy += ", in the model's units"
    yield heading("Action probabilities" if picks else "Action density", entropy)
    # A Box comes number by number.
    singles = [
        (part, at)
        for part in parts
        for at in range(part.mean.shape[1] if isinstance(part, Draw) else 1)
    ]
    shown, controls = pages.window("parts", len(singles), MAX_PARTS, "parts")
    drawn, notes = [], dict[str, None]()
    for part, at in singles[shown.start : shown.stop]:
        if isinstance(part, Pick):
            drawn.append(_options(session, move, part, row))
        else:
            bell, note = _bell(move, part, row, at)
            name = session.extras.action_names.option(move, part.path, at)
            path = (*part.path, at) if part.mean.shape[1] > 1 else part.path
            if move.played is not None:
                played = float(_number_at(move.played, part.path, at))
                units = bell._replace(shift=0.0, scale=1.0) if move.is_played_as_drawn else bell
                bell = bell._replace(drawn=units.at(played).drawn)
            verb = (
                move.mark if move.played is not None or _is_action(move, bell, part, at) else "drew"
            )
            drawn.append(_number(name or path_text(*path), bell, verb))
            notes[note] = None
    yield tag("div", "epviz-parts", (tag("div", "", part) for part in drawn)) + controls
    yield from map(markup.aside, notes)
    if LOGP not in move.outputs:
        yield markup.aside(
            f"No {LOGP} confirms this reading. Without exploration, as in an evaluation, the "
            "action is not drawn from these."
        )


def _why_unread(outputs: Mapping[str, Any]) -> str:
    if outputs.get(DIST_INPUTS) is None:
        return f"The model left no {DIST_INPUTS}, so its probabilities are not known."
    why = (
        f"this action has no {LOGP} to confirm a reading"
        if LOGP in outputs and outputs[LOGP] is None
        else f"as RLlib's own distributions, they do not fit the action space or its {LOGP}"
    )
    return f"Its {DIST_INPUTS} cannot be read: {why}. The Step panel has the numbers."


def _most_entropy(move: Move, picks: list[Pick], row: int) -> str:
    """A policy that keeps to its mask can spread over the allowed actions only."""
    most, is_masked = 0.0, False
    for pick in picks:
        probs = pick.probs[row]
        masked = _masked(probs, _mask_at(move, pick.path))
        barred = int(masked.sum()) if probs[masked].sum() < 1e-6 else 0
        most, is_masked = most + math.log(len(probs) - barred), is_masked or bool(barred)
    return f" of at most {most:.3g}" + " with this mask" * is_masked


def _masked(probs: Floats, mask: Any) -> Flags:
    return np.zeros(len(probs), bool) if np.shape(mask) != probs.shape else np.equal(mask, 0)


def _fitted(move: Move) -> Any:
    """A mask that does not fit the space marks nothing."""
    if move.mask is None:
        return None
    try:
        space = spaces.Discrete(max(len(move.mask), 1)) if move.space is None else move.space
        return fit_mask(space, move.mask)
    except (ValueError, TypeError):
        return None


def _mask_at(move: Move, path: Keys) -> Any:
    space, mask = move.space, move.mask
    for key in path:
        if mask is None:
            break
        is_multi = isinstance(space, spaces.MultiDiscrete)
        for index in np.unravel_index(key, space.shape) if is_multi else [key]:
            mask = mask[index]
        space = None if is_multi else space[key]
    return mask


def _options(session: Session, move: Move, pick: Pick, row: int) -> Markup:
    """If there are more than a page holds, the one that was played and the likeliest come first."""
    probs, chosen, title = pick.probs[row], int(pick.chosen[row]), path_text(*pick.path)
    if move.played is not None:
        chosen = int(_number_at(move.played, pick.path))
    masked, order = _masked(probs, _mask_at(move, pick.path)), list(range(len(probs)))
    if len(order) > MAX_OPTIONS:
        order.sort(key=lambda option: (option != chosen, -probs[option]))
    pages = session.pages
    shown, controls = pages.window(f"options {title}", len(order), MAX_OPTIONS, "options")
    lines = []
    for option in order[shown.start : shown.stop]:
        name = session.extras.action_names.option(move, pick.path, option) or str(option)
        kind = "epviz-played " * (option == chosen) + "epviz-masked" * bool(masked[option])
        bar = tag("div", "epviz-share", tag("div", style=f"width:{probs[option]:.1%}"))
        marks = [move.mark] * (option == chosen) + ["masked"] * bool(masked[option])
        cells = shorten(name, 24), bar, _probability(probs[option]), " but ".join(marks)
        lines.append(markup.row(cells, kind=kind.strip()))
    wasted = float(probs[masked].sum())
    warning = bad(f"{wasted:.1%} of the probability is on masked actions.")
    return join(
        title and markup.paragraph(bold(title), muted(f" entropy {pick.entropy()[row]:.3g}")),
        tag("table", "epviz-chances", lines),
        controls,
        markup.paragraph(warning) * (wasted >= 0.001),
    )


def _probability(p: float) -> str:
    return "0" if p == 0 else f"{p:.0e}" if p < 0.0005 else f"{p:.3f}"


def _bell(move: Move, draw: Draw, row: int, at: int) -> tuple[Bell, str]:
    """One number of a Box, and a sentence about its units."""
    low, high = (float(np.ravel(bound)[at]) for bound in (draw.space.low, draw.space.high))
    mean, std, drawn = draw.mean[row, at], np.exp(draw.log_std[row, at]), draw.drawn[row, at]
    plain = Bell(mean, std, drawn, draw.is_squashed, 0.0, 1.0, low, high)
    if not draw.space.is_bounded() or (low, high) == _MODELS_BOUNDS or low == high:
        return plain, "In the env's units."
    scaled = plain._replace(shift=low / 2 + high / 2, scale=high / 2 - low / 2)
    rescales = move.rescales
    if rescales is None and drawn_in(move.outputs) is not None:
        pairs = [
            (_number_at(action, draw.path, at), _number_at(own, draw.path, at))
            for action, outputs in [(move.action, move.outputs), *move.nearby]
            if (own := drawn_in(outputs)) is not None
        ]
        got, own = np.array(pairs, float).T
        expected = np.clip(scaled.shift + scaled.scale * own, low, high)
        rescales = bool(np.allclose(got, expected, 1e-4, 1e-5 * scaled.scale, equal_nan=True))
    if rescales:
        return scaled, "In the env's units: RLlib maps −1 to 1 onto the bounds, and clips the rest."
    if rescales is None and move.by_rllib:
        return plain._replace(low=-1.0, high=1.0), (
            "In the model's units. By default RLlib maps −1 to 1 onto the env's bounds. Whether it "
            "did here is known only from a capture."
        )
    return plain, "In the env's units, which are also the model's."


def _is_action(move: Move, bell: Bell, draw: Draw, at: int) -> bool:
    """Whether the bell's mark is at what the env gets. Of that, nobody says who chose it."""
    if drawn_in(move.outputs) is None:
        return not move.by_rllib
    got = _number_at(move.action, draw.path, at)
    return math.isclose(got, bell.action(bell.drawn), rel_tol=1e-4, abs_tol=1e-4 * bell.scale)


def _number(name: str, bell: Bell, verb: str) -> Markup:
    if not (np.isfinite(bell[:3]).all() and bell.std > 0):
        return markup.paragraph(bold(name), bad(f" mean {bell.mean}, deviation {bell.std}"))
    facts = f"mean {bell.action(bell.mean):.3g}, deviation {bell.std * bell.scale:.3g}"
    if bell.is_squashed:
        facts = f"median {bell.action(bell.mean):.3g}, squashed by tanh"
    if bell.outside >= 0.005:
        facts += f", {bell.outside:.0%} outside"
    return markup.paragraph(name and bold(shorten(name, 30), " "), muted(facts)) + density(
        bell, verb
    )
