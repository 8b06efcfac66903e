"""The Policy panel: what the agent could have done at the cursor, and what the step taught."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from markupsafe import Markup

from epviz.checks.distributions import DIST_INPUTS, LOGP, Draw, Pick, choices_of
from epviz.debugger.html.densities import Bell, density
from epviz.debugger.panels import opening
from epviz.debugger.panels.teaching import what_it_taught
from epviz.debugger.session import Panel, Session
from epviz.drawing.lanes import Lane
from epviz.engine.values import Keys, path_text
from epviz.engine.view import AgentView
from epviz.envs.masks import fit_mask, mask_in
from epviz.io.formats.capture import MODEL_ACTIONS, settings_of
from epviz.io.trained import Flags, Floats
from epviz.report import markup
from epviz.report.markup import bad, bold, guarded, heading, join, muted, tag
from epviz.wording import shorten

MAX_OPTIONS = 12
MAX_PARTS = 6
_NEIGHBOURS = 8  # Steps on each side that help to tell how the outputs are to be read.
_MODELS_BOUNDS = -1.0, 1.0


def render(session: Session) -> Markup:
    if session.state.cursor is None:
        return markup.aside("No agent has a step here.")
    lane, env_t = session.state.cursor
    life, agent_t = lane.life, lane.life.last_step_by(env_t)
    if agent_t is None or agent_t not in life.acted:
        why = "has not observed yet" if agent_t is None else "takes no action on this observation"
        return markup.paragraph(bold(lane.name), f" at env step {env_t:,} {why}.")
    since = life.env_t(agent_t)
    head = markup.paragraph(
        bold(lane.name),
        f" at env step {since:,}",
        ", its last choice before the cursor" * (since != env_t),
        lane.module and muted(f" · module {lane.module}"),
    )
    policy = guarded("The policy", lambda: join(_policy(session, lane, agent_t)))
    taught = guarded("What it taught", lambda: what_it_taught(session, lane, agent_t))
    has_parts = isinstance(life.action_space, spaces.Dict | spaces.Tuple | spaces.MultiDiscrete)
    return head + markup.columns(policy, taught, wide=0 if has_parts else 1)


def _policy(session: Session, lane: Lane, agent_t: int) -> Iterator[Markup]:
    life = lane.life
    near = range(agent_t - _NEIGHBOURS, agent_t + _NEIGHBOURS + 1)
    choices, outputs = choices_of(life, near), life.outputs_at(agent_t)
    if choices is None or agent_t not in choices.steps:
        yield heading("Action")
        played = session.extras.action_names.text(life, life.actions[agent_t], 200)
        yield markup.paragraph(markup.chip(played))
        yield markup.aside(
            f"Its {DIST_INPUTS} cannot be read: as RLlib's own distributions, they do not fit the "
            f"action space or the recorded {LOGP}. The Step panel has the numbers."
            if DIST_INPUTS in outputs
            else f"The model left no {DIST_INPUTS}, so its probabilities are not known."
        )
        return
    row, pages = agent_t - choices.steps.start, opening.pages_of(session)
    picks = [part for part in choices.parts if isinstance(part, Pick)]
    entropy, mask = f"entropy {choices.entropy()[row]:.3g}", _mask(life, agent_t)
    if len(picks) == len(choices.parts):
        entropy += _most_entropy(life, picks, row, mask)
    elif any(isinstance(part, Draw) and part.is_squashed for part in choices.parts):
        entropy += ", before squashing"
    else:
        entropy += ", in the model's units"
    yield heading("Action probabilities" if picks else "Action density", entropy)
    # A Box comes number by number.
    parts = [
        (part, at)
        for part in choices.parts
        for at in range(part.mean.shape[1] if isinstance(part, Draw) else 1)
    ]
    shown, controls = pages.window("parts", len(parts), MAX_PARTS, "parts")
    drawn, notes = [], dict[str, None]()
    for part, at in parts[shown.start : shown.stop]:
        if isinstance(part, Pick):
            drawn.append(_options(session, life, part, row, _mask_at(life, mask, part.path)))
        else:
            bell, note = _bell(life, part, row, at, agent_t)
            name = session.extras.action_names.option(life, part.path, at)
            path = (*part.path, at) if part.mean.shape[1] > 1 else part.path
            drawn.append(_number(name or path_text(*path), bell))
            notes[note] = None
    yield tag("div", "epviz-parts", (tag("div", "", part) for part in drawn)) + controls
    yield from map(markup.aside, notes)
    if LOGP not in outputs:
        yield markup.aside(
            f"No {LOGP} confirms this reading. Without exploration, as in an evaluation, the "
            "action is not drawn from these."
        )


def _most_entropy(life: AgentView, picks: list[Pick], row: int, mask: Any) -> str:
    """A policy that keeps to its mask can spread over the allowed actions only."""
    most, is_masked = 0.0, False
    for pick in picks:
        probs = pick.probs[row]
        masked = _masked(probs, _mask_at(life, mask, pick.path))
        barred = int(masked.sum()) if probs[masked].sum() < 1e-6 else 0
        most, is_masked = most + math.log(len(probs) - barred), is_masked or bool(barred)
    return f" of at most {most:.3g}" + " with this mask" * is_masked


def _masked(probs: Floats, mask: Any) -> Flags:
    return np.zeros(len(probs), bool) if np.shape(mask) != probs.shape else np.equal(mask, 0)


def _mask(life: AgentView, agent_t: int) -> Any:
    """One that does not fit the space marks nothing."""
    mask = None if life.pruned else mask_in(life.observations[agent_t], life.infos[agent_t])
    try:
        return None if mask is None else fit_mask(_space(life, mask), mask)
    except (ValueError, TypeError):
        return None


def _space(life: AgentView, mask: Any) -> Any:
    return spaces.Discrete(max(len(mask), 1)) if life.action_space is None else life.action_space


def _mask_at(life: AgentView, mask: Any, path: Keys) -> Any:
    space = life.action_space
    for key in path:
        if mask is None:
            break
        is_multi = isinstance(space, spaces.MultiDiscrete)
        for index in np.unravel_index(key, space.shape) if is_multi else [key]:
            mask = mask[index]
        space = None if is_multi else space[key]
    return mask


def _options(session: Session, life: AgentView, pick: Pick, row: int, mask: Any) -> Markup:
    """If there are more than a page holds, the one that was played and the likeliest come first."""
    probs, chosen, title = pick.probs[row], int(pick.chosen[row]), path_text(*pick.path)
    masked, order = _masked(probs, mask), list(range(len(probs)))
    if len(order) > MAX_OPTIONS:
        order.sort(key=lambda option: (option != chosen, -probs[option]))
    pages = opening.pages_of(session)
    shown, controls = pages.window(f"options {title}", len(order), MAX_OPTIONS, "options")
    lines = []
    for option in order[shown.start : shown.stop]:
        name = session.extras.action_names.option(life, pick.path, option) or str(option)
        kind = "epviz-played " * (option == chosen) + "epviz-masked" * bool(masked[option])
        bar = tag("div", "epviz-share", tag("div", style=f"width:{probs[option]:.1%}"))
        marks = ["played"] * (option == chosen) + ["masked"] * bool(masked[option])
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


def _bell(life: AgentView, draw: Draw, row: int, at: int, agent_t: int) -> tuple[Bell, str]:
    """One number of a Box, and a sentence about its units."""
    low, high = (float(np.ravel(bound)[at]) for bound in (draw.space.low, draw.space.high))
    mean, std, drawn = draw.mean[row, at], np.exp(draw.log_std[row, at]), draw.drawn[row, at]
    plain = Bell(mean, std, drawn, draw.is_squashed, 0.0, 1.0, low, high)
    if not draw.space.is_bounded() or (low, high) == _MODELS_BOUNDS or low == high:
        return plain, "In the env's units."
    scaled = plain._replace(shift=low / 2 + high / 2, scale=high / 2 - low / 2)
    rescales = settings_of(life.episode).config.get("normalize_actions")
    if rescales is None and MODEL_ACTIONS in life.output_names:
        got = life.actions[agent_t]
        for key in draw.path:
            got = got[key]
        expected = np.clip(scaled.action(scaled.drawn), low, high)
        rescales = math.isclose(got.reshape(-1)[at], expected, rel_tol=1e-4, abs_tol=1e-5)
    if rescales:
        return scaled, "In the env's units: RLlib maps −1 to 1 onto the bounds, and clips the rest."
    if rescales is None and (
        life.chunk.provenance.by_rllib or "weights_seq_no" in life.output_names
    ):
        return plain._replace(low=-1.0, high=1.0), (
            "In the model's units. By default RLlib maps −1 to 1 onto the env's bounds. Whether it "
            "did here is known only from a capture."
        )
    return plain, "In the env's units, which are also the model's."


def _number(name: str, bell: Bell) -> Markup:
    if not (np.isfinite(bell[:3]).all() and bell.std > 0):
        return markup.paragraph(bold(name), bad(f" mean {bell.mean}, deviation {bell.std}"))
    facts = f"mean {bell.action(bell.mean):.3g}, deviation {bell.std * bell.scale:.3g}"
    if bell.is_squashed:
        facts = f"median {bell.action(bell.mean):.3g}, squashed by tanh"
    if bell.outside >= 0.005:
        facts += f", {bell.outside:.0%} outside"
    return markup.paragraph(name and bold(shorten(name, 30), " "), muted(facts)) + density(bell)


PANEL = Panel("Policy", render, opening.COMMANDS)
