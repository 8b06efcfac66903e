"""Checks that the Learner's rows of an episode are the steps that were sampled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from epviz.checks.carry_over import STOP_AT_ENDS, TOLERANCE, gae_weights
from epviz.checks.findings import (
    ONE_LEARNER,
    Evidence,
    Report,
    amount,
    finds,
    is_out_of_step,
)
from epviz.checks.sightings import rewards_of, scalars_of
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView
from epviz.io.formats.capture import CaptureSettings
from epviz.io.trained import Flags, Floats, Trained
from epviz.wording import count, named, sentence

SAME_INPUTS = (
    "Give both sides the same inputs. Put a filter into the env-to-module pipeline alone, and have "
    "it write into the episode with `set_observations`, as MeanStdFilter does. Then the Learner "
    "needs none."
)
MIN_FITTED = 6
"""It takes so many rows to bear out a gamma and a lambda that are not the config's."""


class PairedRows(NamedTuple):
    """Consecutive rows, beside the true steps that they stand for."""

    rows: Trained
    life: AgentView
    steps: range
    used: Flags  # Whether the loss had each.

    def sampled(self, output: str) -> Floats | None:
        values = self.life.outputs.get(output)
        return None if values is None else scalars_of(values, self.steps)

    def share(self, which: Flags) -> str:
        return f"{which.sum():,} of {count(int(self.used.sum()), 'row')} of one chunk"


def blocks_of(episode: Evidence) -> Iterator[PairedRows]:
    """Those that were trained on, and of which the capture has more than that."""
    for rows in episode.trained:
        used = rows.times > 0 if rows.loss_mask is None else (rows.times > 0) & rows.loss_mask
        if rows.reward is None or not used.any():
            continue
        for life in episode.own_lives.get(rows.agent_id, ()):
            first = life.step_at(int(rows.env_t[0]))
            if first is not None and first + len(used) in life.held:
                yield PairedRows(rows, life, range(first, first + len(used)), used)
                break


@finds(
    *("changed-reward", "changed-ending", "changed-action", "changed-observation"),
    *("lost-bootstrap", "advantage-leak"),
)
def as_sampled(episode: Evidence, report: Report) -> None:
    """What RLlib's chunks had wrong already is reported already."""
    if not episode.trained or is_out_of_step(report):
        return
    blocks = list(blocks_of(episode))
    agents = {block.life.id for block in blocks}
    codes = {code for causes, _ in _COMPARISONS for code in causes}
    known = {(code, agent) for code in codes for agent in agents if report.has(code, agent)}
    with np.errstate(all="ignore"):
        for block in blocks:
            for causes, compare in _COMPARISONS:
                if not any((code, block.life.id) in known for code in causes):
                    compare(block, episode.settings, report)


def _blame(settings: CaptureSettings, part: str) -> tuple[str, str, str]:
    """The fix, the topic and the cause."""
    if (settings.num_learners or 0) > 1 and not settings.learner_connector:
        return f"RLlib's slicing may have changed them. {ONE_LEARNER}", "learner", "sliced"
    fix = (
        f"Remove the learner piece, or the code of your Learner or algorithm, that edits {part}, "
        "unless that is its purpose."
    )
    return fix, "learner", "edited"


def _rewards(block: PairedRows, settings: CaptureSettings, report: Report) -> None:
    rows, life, steps, used = block
    paid = rewards_of(life, steps)
    if paid is None or rows.reward is None:
        return
    is_same = np.abs(rows.reward - paid) <= 1e-5 * (np.abs(paid) + 1e-3)
    if (wrong := used & ~is_same & np.isfinite(paid)).any():
        at = wrong.argmax()
        message = (
            f"The action of {named(life.id)} at env step {rows.env_t[at]} earned "
            f"{amount(paid[at])}, but the Learner got {amount(rows.reward[at])}. The reward "
            f"differs in {block.share(wrong)}."
        )
        told = life.id, rows.env_t[wrong], message, *_blame(settings, "rewards")
        report.add("changed-reward", "warning", *told)


def _flags(block: PairedRows, settings: CaptureSettings, report: Report) -> None:
    """RLlib marks each cut as truncated, so only terminations can be compared."""
    rows, life, steps, used = block
    if rows.terminated is None:
        return
    ends = np.zeros(len(steps), bool)
    ends[-1] = life.end is not None and life.end.terminated and steps.stop == life.held[-1]
    if (wrong := used & rows.terminated & ~ends).any():
        message = (
            f"The Learner has {named(life.id)} as terminated after env step "
            f"{rows.env_t[wrong][0]}, although the env did not terminate it there. So its value "
            f"is not bootstrapped, in {block.share(wrong)}."
        )
        told = life.id, rows.env_t[wrong], message, *_blame(settings, "the flags")
        report.add("lost-bootstrap", "error", *told)
    # An agent that ends while it waits may do so after the chunk that has its last step.
    if ends[-1] and used[-1] and not rows.terminated[-1] and life.end and not life.end.repeated:
        message = (
            f"{sentence(named(life.id))} is terminated after its action at env step "
            f"{rows.env_t[-1]}, but the Learner's row does not say so. Its last value is "
            "bootstrapped."
        )
        told = life.id, rows.env_t[-1:], message, *_blame(settings, "the flags")
        report.add("changed-ending", "warning", *told)


def _actions(block: PairedRows, settings: CaptureSettings, report: Report) -> None:
    if told := _differing(block, block.rows.same_action, "action", "chose"):
        report.add("changed-action", "warning", *told, *_blame(settings, "actions"))


def _observations(block: PairedRows, settings: CaptureSettings, report: Report) -> None:
    note = " That is correct only if you augment the data on purpose."
    if told := _differing(block, block.rows.same_observation, "observation", "acted on", note):
        report.add("changed-observation", "warning", *told, SAME_INPUTS, "learner", "one side")


def _differing(
    block: PairedRows, is_same: Flags | None, part: str, verb: str, note: str = ""
) -> tuple[AgentID, Iterable[int], str] | None:
    """The agent, the env steps and the message, if the capture saw rows differ in that part."""
    rows, life, _, used = block
    if is_same is None or not (wrong := used & ~is_same).any():
        return None
    message = (
        f"The Learner got another {part} than {named(life.id)} {verb} at env step "
        f"{rows.env_t[wrong][0]}. It differs in {block.share(wrong)}.{note}"
    )
    return life.id, rows.env_t[wrong], message


def _advantages(block: PairedRows, settings: CaptureSettings, report: Report) -> None:
    """Only where the other rows are GAE's, since a Learner may have an estimator of its own."""
    rows, _, steps, used = block
    values, gamma, lambda_, after = rows.value, rows.gamma, rows.lambda_, rows.next_value
    if values is None or gamma is None or lambda_ is None or after is None or len(steps) < 2:
        return
    if rows.reward is None or rows.terminated is None or not used[-1]:
        return
    goes_on = gamma * ~rows.terminated
    errors = rows.reward + goes_on * np.append(values[1:], after) - values
    targets = None if rows.value_target is None else rows.value_target - values
    for given in (column for column in (rows.advantage, targets) if column is not None):
        tolerance = TOLERANCE * max(np.abs(given).max(), np.abs(values).max(), abs(after))
        if not abs(given[-1] - errors[-1]) > 10 * tolerance:
            continue
        excess = given[:-1] - errors[:-1] - lambda_ * goes_on[:-1] * given[1:]
        if np.abs(excess).max() <= tolerance / 10 or _is_own_gae(rows, given, tolerance):
            _report_last(block, report, float(given[-1]), float(errors[-1]), tolerance)
            return


def _is_own_gae(rows: Trained, advantages: Floats, tolerance: float) -> bool:
    """Whether all rows but the last are GAE's by other weights, which give the same last one.

    Lambda plays no part in a last row, and after a termination neither does gamma.
    """
    if rows.value is None or rows.reward is None or rows.terminated is None or rows.gamma is None:
        return False
    surplus = advantages + rows.value - rows.reward
    if len(surplus) < MIN_FITTED or not np.isfinite(surplus).all():
        return False
    weights = gae_weights(np.stack([rows.value, advantages], 1)[1:], surplus[:-1], tolerance)
    # With no weight on the next advantage there is no recursion that could run on.
    if weights is None or weights[1] < 0.01:
        return False
    return bool(rows.terminated[-1]) or abs(weights[0] - rows.gamma) < 1e-4


def _report_last(
    block: PairedRows, report: Report, given: float, right: float, tolerance: float
) -> None:
    rows, life, steps, _ = block
    is_last = life.end is not None and steps.stop == life.held[-1]
    edge = "the end of its episode" if is_last else "a cut"
    message = (
        f"The Learner gave {named(life.id)} an advantage of {amount(given)} at env step "
        f"{rows.env_t[-1]}, its last before {edge}. GAE gives {amount(right)} there, and fits the "
        f"chunk's other {count(len(steps) - 1, 'row')}."
    )
    where = life.id, rows.env_t[-1:]
    if abs(right - given - (rows.gamma or 0) * (rows.next_value or 0)) <= tolerance:
        message += " So the value that follows was taken for 0."
        report.add("lost-bootstrap", "error", *where, message, STOP_AT_ENDS, "learner", "GAE")
    else:
        message += " So the advantages run on into rows that do not follow this one."
        report.add("advantage-leak", "error", *where, message, STOP_AT_ENDS, "learner", "GAE")


# Each comes with the findings that would explain what it sees.
_COMPARISONS = (
    (("changed-reward", "lost-transition"), _rewards),
    (("lost-bootstrap", "changed-ending", "lost-transition"), _flags),
    (("changed-action", "lost-transition"), _actions),
    (("changed-observation", "lost-transition", "reused-buffer", "input-mismatch"), _observations),
    ((), _advantages),
)
