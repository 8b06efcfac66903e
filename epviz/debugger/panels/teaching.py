"""What one step taught: the Learner's numbers, beside those computed for other cuts."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from markupsafe import Markup

from epviz.checks.distributions import LOGP
from epviz.checks.fed_steps import VALUE_OUTPUTS
from epviz.checks.findings import is_without_rllib
from epviz.debugger.session import Session
from epviz.drawing.briefs import number, scalar
from epviz.drawing.lanes import Lane
from epviz.drawing.learnt import STORED_OUTPUTS, Asked, Learnt, Taught
from epviz.io.trained import Trained
from epviz.report import markup
from epviz.report.markup import aside, bad, heading, join, muted, paragraph, tag
from epviz.rollouts.places import place_of
from epviz.views.advantages import gae
from epviz.wording import count

_TITLE = "What this step taught"
_STORED_TITLE = "What the trainer stored"
_SEEN = "trained on", "recorded"
_AS_SHOWN = "in this chunk", "computed"
_UNCUT = "uncut", "computed"
_NOT_HELD = "No train batch was seen to hold this step."
_BOOTSTRAPPED = "At a time limit, the trainer adds the discounted last value to the reward."
_MAY_BE_BOOTSTRAPPED = (
    "If the episode ran out of time, this reward includes the discounted last value."
)
_LINES = "reward", "value", "value target", "advantage"

Columns = dict[tuple[str, str], list[float]]


def what_it_taught(session: Session, lane: Lane, agent_t: int) -> Markup:
    lanes, asked = session.state.lanes, session.extras.asked
    learning = lanes.learning_of(lane)
    if learning.has_stored_advantages or learning.is_paired:
        return heading(_STORED_TITLE) + _as_stored(learning, lane, agent_t)
    if not (learning.has_values or learning.fed):
        if learning.settings.evaluation:
            return heading(_TITLE) + aside("Nothing: an evaluation episode is never trained on.")
        if learning.settings.learner:
            return heading(_TITLE) + aside(_NOT_HELD)
        if is_without_rllib(lane.life.episode):
            return heading(_TITLE) + aside(
                "Not known: the policy left no value. An output called vf_preds or value lets the "
                "debugger compute advantages."
            )
        return heading(_TITLE) + aside(
            "Not known: no Learner was seen with this episode, and the model left no value. "
            "epviz.rllib.capture records the Learner. An extra model output called vf_preds or "
            "value lets the debugger compute advantages."
        )
    taught = learning[lane.agent]
    if (at := taught.at(lane.life.env_t(agent_t))) is None:
        return heading(_TITLE) + aside("Nothing yet: the transition is not complete.")
    rows = taught.batches[taught.batch[at]] if taught.batch[at] >= 0 else None
    row = 0 if rows is None else int(np.flatnonzero(rows.env_t == taught.env_t[at])[0])
    columns: Columns = {}
    if rows is not None and rows.value is not None and taught.times[at]:
        fields = rows.reward, rows.value, rows.value_target, rows.advantage
        columns[_SEEN] = [math.nan if field is None else field[row] for field in fields]
    own, life = taught.own(lane.life), lane.life
    is_cut = lanes.is_own(lane) and not (taught.is_as_trained(life) or taught.is_whole(life))
    if is_cut and own.start <= at < own.stop:
        cut = session.memo("cut", (lane, asked), lambda: taught.computed(own, asked))
        columns |= _computed(_AS_SHOWN, taught, at, cut[at - own.start])
    columns |= _computed(_UNCUT, taught, at, taught.uncut(asked)[at])
    ends = {_AS_SHOWN: taught.horizon(own)}
    is_other = rows is not None and _SEEN in columns and _is_other(rows, row, taught, asked)
    if rows is not None and not is_other:
        ends[_SEEN] = taught.between(0, int(rows.env_t[-1])).stop
    return join(
        heading(_TITLE),
        _fate(taught, at, rows, bool(learning.fed)),
        _table(columns) if columns else _value_alone(taught, at),
        (_cost(taught, at, columns, key, end) for key, end in ends.items() if key in columns),
        paragraph(
            f"The Learner's advantage is not that of GAE with {taught.discount(asked)}, even in "
            "its own chunk. So a difference between the columns is not just the cost of a cut."
        )
        * is_other,
        None if rows is None else _gaps(lane, agent_t, rows, row),
        aside(" ".join(_caveats(lane, taught, at, columns, asked)))
        if learning.has_values
        else None,
    )


def _as_stored(learning: Learnt, lane: Lane, agent_t: int) -> Markup:
    """A buffer does not show whether a step was trained on, or how often."""
    taught = learning[lane.agent]
    at, rewards = taught.at(lane.life.env_t(agent_t)), taught.stored()
    if at is None or math.isnan(rewards[at]):
        return aside("Nothing that was seen: this step is not in the buffer.")
    advantage, target = (taught.stored(key)[at] for key in STORED_OUTPUTS)
    numbers = [rewards[at], taught.stored(*VALUE_OUTPUTS)[at], target, advantage]
    notes = ["Whether the step was trained on was not seen."]
    if not math.isnan(advantage):
        notes.append("The advantage is as stored, before any standardising in the update.")
    is_last = at == len(rewards) - 1 and learning.truth[-1].is_done
    if learning.habits.adds_bootstrap and is_last and learning.is_paired:
        notes += [_BOOTSTRAPPED] * (not taught.is_terminated)
    elif learning.habits.adds_bootstrap and is_last:
        notes.append(_MAY_BE_BOOTSTRAPPED)
    logp = taught.stored(LOGP)[at]
    chance = f"The action's log-probability is {logp:.4g}, as sampled."
    return join(
        _table({("in the buffer", "recorded"): numbers}),
        None if math.isnan(logp) else paragraph(chance),
        aside(" ".join(notes)),
    )


def _is_other(rows: Trained, row: int, taught: Taught, asked: Asked) -> bool:
    """Whether the Learner had another estimator or discount than the computed columns."""
    if rows.value is None or rows.reward is None or rows.advantage is None:
        return False
    is_last = rows.terminated is not None and rows.terminated[-1]
    after = [] if is_last else [math.nan if rows.next_value is None else rows.next_value]
    values, (gamma, lambda_, _) = np.append(rows.value[row:], after), taught.discount(asked)
    with np.errstate(all="ignore"):
        advantages = gae(rows.reward[row:], values, gamma, lambda_)
        size = max(np.abs(advantages).max(), np.abs(values).max())
        return bool(abs(advantages[0] - rows.advantage[row]) > 1e-3 * size + 1e-5)


def _computed(key: tuple[str, str], taught: Taught, at: int, advantage: float) -> Columns:
    value = taught.value[at]
    numbers = [taught.reward[at], value, value + advantage, advantage]
    return {} if math.isnan(advantage) else {key: numbers}


def _value_alone(taught: Taught, at: int) -> Markup | None:
    """For a step with no advantage, such as the latest of a live episode."""
    numbers = [taught.reward[at], taught.value[at], math.nan, math.nan]
    return None if math.isnan(taught.value[at]) else _table({("this step", "recorded"): numbers})


def _fate(taught: Taught, at: int, rows: Trained | None, has_learner: bool) -> Markup | None:
    if taught.not_trained[at]:
        why = "The Learner got the chunks with these steps, but no row for it."
        if rows is not None:
            why = "The Learner had a row for it, but did not train its module."
        return paragraph(bad(markup.bold("Not trained on. "), why))
    if rows is None:
        return aside(_NOT_HELD) if has_learner else None
    times = int(taught.times[at])
    text = "One train batch held it" if times == 1 else f"{times:,} train batches held it"
    if rows.iteration is not None:
        text += f", {'one of them ' * (times > 1)}in iteration {rows.iteration:,}"
    return paragraph(text + ".")


def _table(columns: Columns) -> Markup:
    heads = ["", *(join(name, " ", muted(source)) for name, source in columns)]
    rows = []
    for line, numbers in zip(_LINES, zip(*columns.values(), strict=True), strict=True):
        cells = ["" if math.isnan(x) else _figure(x, line == "advantage") for x in numbers]
        if any(cells):
            rows.append(markup.row([line, *cells]))
    return tag("div", "epviz-taught", markup.table(heads, rows))


def _figure(x: float, is_advantage: bool) -> str:
    if is_advantage and x:
        return (markup.good if x > 0 else bad)(number(x, True))
    return f"{x + 0.0:.4g}"


def _cost(taught: Taught, at: int, columns: Columns, key: tuple[str, str], end: int) -> Markup:
    """`end` is the first transition after the step's own chunk."""
    if _UNCUT not in columns or end >= len(taught.env_t):
        return Markup()
    cut, uncut = columns[key][-1], columns[_UNCUT][-1]
    if math.isclose(cut, uncut, rel_tol=1e-3, abs_tol=1e-5):
        return Markup()
    who = "The Learner's advantage" if key == _SEEN else "In this chunk, the advantage"
    text = (
        f"{who} {'has the other sign' if cut * uncut < 0 else 'differs'}. It stops at env step "
        f"{taught.until[end - 1]:,}, where a value stands in for the "
        f"rest: {count(len(taught.env_t) - end, 'step')} that paid "
        f"{number(float(taught.reward[end:].sum()), True)}."
    )
    return paragraph(bad(text) if cut * uncut < 0 else text)


def _gaps(lane: Lane, agent_t: int, rows: Trained, row: int) -> Iterator[Markup]:
    """Between what was sampled and what the Learner had."""
    for what, same in ("observation", rows.same_observation), ("action", rows.same_action):
        if same is not None and not same[row]:
            yield paragraph(bad(f"The Learner's row has another {what} than was sampled."))
    if rows.logp is not None:
        outputs = lane.life.outputs_at(agent_t)
        sampled, version = (scalar(outputs.get(key)) for key in (LOGP, "weights_seq_no"))
        if sampled is None or math.isclose(sampled, rows.logp[row], rel_tol=1e-4, abs_tol=1e-4):
            return
        is_later = None not in (version, rows.weights_version) and version != rows.weights_version
        yield paragraph(
            f"The action's log-probability was {sampled:.4g} in sampling, and "
            f"{rows.logp[row]:.4g} in the Learner before its update.",
            " The two had different weights." * is_later,
        )


def _caveats(lane: Lane, taught: Taught, at: int, columns: Columns, asked: Asked) -> Iterator[str]:
    everything = len(taught.env_t)
    if _UNCUT not in columns:
        yield "The uncut advantage is not known, since a value from here on is missing."
    if columns.keys() - {_SEEN}:
        whose = "Learner's values" if taught.has_learners_values else "values from sampling"
        yield f"Computed by GAE from the {whose}, with {taught.discount(asked)}."
        if taught.has_other_rewards:
            yield "It takes the Learner's rewards, which differ from the env's."
    if _UNCUT in columns:
        if (versions := taught.versions(slice(at, everything))) > 1:
            yield (
                f"The values from here on come from {versions:,} versions of the weights, so "
                "training may account for some of any difference."
            )
        if not taught.is_terminated:
            last = taught.until[taught.horizon(slice(0, everything)) - 1]
            yield f"The uncut episode stops with the value at env step {last:,}."
        elif (place := place_of(lane.episode)) and not place.ending_known:
            yield "The source only says that the episode ended, which is taken for a termination."
    if columns:
        yield "Advantages are before standardising, which can change their sign."
