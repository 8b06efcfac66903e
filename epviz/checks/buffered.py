"""A trainer's own buffer held against the true episode, which a wrapper captured."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from epviz.checks.comparing import contrast
from epviz.checks.fidelity import ending_in_words
from epviz.checks.findings import Evidence, Report, Severity, amount, finds
from epviz.checks.ledger import NO_CHUNK, Account, Fate, account
from epviz.engine.errors import AgentID
from epviz.engine.sums import amounts
from epviz.engine.view import AgentView, ChunkView, End, Values
from epviz.io.trained import Flags, Floats
from epviz.rollouts.places import place_of
from epviz.sources import EpisodeRecord
from epviz.trainers.habits import habits_of
from epviz.trainers.matches import Match, Pairing, Recoding
from epviz.trainers.pairing import with_lives
from epviz.trainers.recodings import numeric_leaves
from epviz.wording import count, named, sentence

_BUFFER = "the trainer's buffer"
# Scaling an action back, or undoing a normaliser, is right to about this share of a column's size.
_TOLERANCE = 1e-4
_BLOCK = 1024
_SKIP_RESETS = (
    "Leave out the row after an episode's end, or mask it in the loss. If the trainer does that "
    'already, pass autoreset="next-step" to from_rollout.'
)
_KEEP_FIRST = (
    'Keep the row after an episode\'s end, and pass autoreset="same-step" to from_rollout.'
)
_KEEP_FINAL = (
    'Store the final observation, which the env leaves in info["final_obs"] or '
    'info["terminal_observation"], and not the one that `step` returns.'
)
_KEEP_FLAGS = "Store a copy of the flags of each step in that step's own row, before any reset."
_TELL_APART = (
    "Store `terminated` and `truncated` apart, and bootstrap unless `terminated` is set. In "
    'Stable-Baselines3, leave handle_timeout_termination on, and pass on "TimeLimit.truncated" and '
    '"terminal_observation" in the info.'
)


class _Held(NamedTuple):
    """An agent in the true episode and in a piece of the buffer, over the steps of a match."""

    match: Match
    true: AgentView
    stored: AgentView

    @property
    def last(self) -> int:
        """The env step at which the last of the steps ends."""
        return self.true.env_t(self.match.steps.stop)

    @property
    def ends_truth(self) -> bool:
        return self.match.steps.stop == self.true.steps.stop

    @property
    def ends_piece(self) -> bool:
        return self.match.steps.stop + self.match.offset == self.stored.steps.stop

    @property
    def true_end(self) -> End | None:
        return self.true.end if self.ends_truth else None

    @property
    def stored_end(self) -> End | None:
        return self.stored.end if self.ends_piece else None

    @property
    def has_last_observation(self) -> bool:
        """Whether the piece says what the last of the steps led to."""
        if not self.ends_piece:
            return not self.ends_truth
        return not self.stored.is_stand_in(self.stored.steps.stop)


@finds(
    *("autoreset", "lost-transition", "lost-bootstrap", "changed-ending"),
    *("changed-observation", "changed-action", "changed-reward"),
)
def against_the_buffer(episode: Evidence, report: Report) -> None:
    if episode.pairing is None:
        return
    for held in map(_Held._make, with_lives(episode.pairing, [c.episode for c in episode.own])):
        match, true, stored = held
        _resets(report, held)
        _ending(report, held)
        stop = match.steps.stop + (held.has_last_observation and not _ends_on_reset(held))
        seen = range(match.steps.start, stop)
        if not report.has("reused-buffer", true.id):
            columns = true.observations, stored.observations
            _values(report, held, "observation", match.observations, seen, *columns)
        _values(report, held, "action", match.actions, match.steps, true.actions, stored.actions)
        if match.compares_rewards:
            _rewards(report, held)


def _ends_on_reset(held: _Held) -> bool:
    return held.match.ends_on_reset and held.has_last_observation and not held.match.reset_follows


def _resets(report: Report, held: _Held) -> None:
    match, true, _ = held
    who, first = named(true.id), match.steps.start - match.skipped

    def add(env_t: int, message: str, fix: str, topic: str) -> None:
        report.add("autoreset", "error", true.id, env_t, sentence(message), fix, topic, topic)

    if match.reset_follows:
        message = (
            f"{_BUFFER} has a transition of {who} after the episode's end at env step {held.last}. "
            "It is the env's reset, in which no action was played, stored as a step."
        )
        add(held.last, message, _SKIP_RESETS, "reset as transition")
    if _ends_on_reset(held):
        message = (
            f"the final observation of {who}, at env step {held.last}, is not in {_BUFFER}. It has "
            "the first observation of the next episode in its place."
        )
        add(held.last, message, _KEEP_FINAL, "reset as final")
    if match.skipped == 1 and first == 0:
        message = f"{_BUFFER} lacks the first step of {who}, as if that were the env's reset."
        add(true.env_t(first), message, _KEEP_FIRST, "step as reset")
    elif match.skipped:
        message = (
            f"{sentence(_BUFFER)} passes over {count(match.skipped, 'step')} of {who} from env "
            f"step {true.env_t(first)} on, and has those before and after."
        )
        times = true.observed_at(range(first, match.steps.start))
        report.add("lost-transition", "error", true.id, times, message, "Store every step.", "gap")


def _ending(report: Report, held: _Held) -> None:
    true_end, stored_end, agent = held.true_end, held.stored_end, held.true.id
    place, habits = place_of(held.match.piece), habits_of(held.match.piece)
    was = ending_in_words(true_end)
    opening = f"{sentence(named(agent))} is {was} at env step {held.last}, but {_BUFFER}"

    def add(code: str, severity: Severity, rest: str, fix: str, topic: str) -> None:
        report.add(code, severity, agent, held.last, f"{opening} {rest}", fix, topic, topic)

    if stored_end is None:
        if true_end is not None and not (held.ends_piece and habits.lacks_last_flag):
            rest = "has no done flag there, so its returns run on into the next episode."
            add("autoreset", "error", rest, _KEEP_FLAGS, "flags overwritten")
    elif true_end is None:
        if held.ends_truth:
            return  # The capture has no more of it. A wrapper around ours may have ended it.
        if held.match.steps.stop == 1:
            rest = "has a done flag there, as if that of the episode before had come a row late."
            add("autoreset", "error", rest, _KEEP_FLAGS, "flags overwritten")
        else:
            add(
                "changed-ending", "warning", "has a done flag there.", _unless_meant("flags"), "end"
            )
    elif place is not None and (place.ending_known or habits.never_bootstraps):
        if stored_end.terminated and not true_end.terminated:
            rest = "has it as terminated, so its last value is not bootstrapped."
            add("lost-bootstrap", "error", rest, _TELL_APART, "as terminated")
        elif true_end.terminated and not stored_end.terminated:
            rest = "has it as truncated, so its last value is bootstrapped."
            add("changed-ending", "warning", rest, _TELL_APART, "as truncated")


def _unless_meant(part: str) -> str:
    return (
        f"Look for what edits the {part} between epviz.capture and the buffer. If a wrapper does "
        "so on purpose, put the capture around it."
    )


def _differs(true: Any, stored: Any, size: Any) -> Flags:
    """For each row. `size` is how large the numbers get."""
    unequal = true != stored
    if unequal.any() and "f" in true.dtype.kind + stored.dtype.kind:
        with np.errstate(all="ignore"):
            unequal &= ~np.isclose(true, stored, _TOLERANCE, _TOLERANCE * size, equal_nan=True)
    return np.asarray(unequal.reshape(len(true), -1).any(axis=1))


def _values(
    report: Report, held: _Held, noun: str, form: Recoding, steps: range, true: Values, got: Values
) -> None:
    agent, offset = held.true.id, held.match.offset
    for start in steps[::_BLOCK] if form else ():
        stop = min(start + _BLOCK, steps.stop)
        ours, theirs = (
            numeric_leaves(true, start, stop),
            numeric_leaves(got, start + offset, stop + offset),
        )
        for path, (other, undo) in form.items():
            a, b = ours[path], undo(theirs[other])
            wrong = np.flatnonzero(_differs(a, b, 1.0))
            if path.endswith("action_mask") and held.true.end:
                # Nobody acts on the last observation, and TorchRL stores no real mask for it.
                wrong = wrong[start + wrong < held.true.steps.stop]
            if len(wrong):
                times = held.true.observed_at(range(start, stop))[wrong]
                leaf = f" in {path!r}" * bool(path)
                message = (
                    f"The true {noun} of {named(agent)} at env step {times[0]} is not the one in "
                    f"{_BUFFER}. They differ{leaf}: {contrast(a[wrong[0]], b[wrong[0]])}."
                )
                fix = _unless_meant(f"{noun}s")
                report.add(f"changed-{noun}", "warning", agent, times, message, fix, path, "edited")


def _changed_rewards(held: _Held) -> tuple[Floats, Floats, Flags]:
    """What each step earned, what the buffer has, and where no habit of the trainer's says why."""
    (match, true, stored), steps = held, held.match.steps
    earned, has = (
        amounts(life.rewards(steps.start + by, steps.stop + by), range(len(steps)))
        for life, by in ((true, 0), (stored, match.offset))
    )
    differs = _differs(earned, has, _TOLERANCE) & match.compares_rewards
    differs[-1] &= not _may_bootstrap(held)
    return earned, has, differs


def _may_bootstrap(held: _Held) -> bool:
    is_terminated = held.true_end is not None and held.true_end.terminated
    return habits_of(held.match.piece).adds_bootstrap and held.ends_truth and not is_terminated


def _rewards(report: Report, held: _Held) -> None:
    true, (earned, has, differs) = held.true, _changed_rewards(held)
    is_bare = held.true_end and held.stored_end and np.float32(earned[-1]) == has[-1]
    if is_bare and _may_bootstrap(held) and _has_value(held):
        message = (
            f"{sentence(named(true.id))} is truncated at env step {held.last}, but {_BUFFER} has "
            "the env's bare reward there. The value of the final observation should have been "
            "added to it, unless that value was exactly 0."
        )
        where = true.id, held.last
        report.add("lost-bootstrap", "warning", *where, message, _TELL_APART, cause="bare")
    if len(wrong := np.flatnonzero(differs)):
        times = true.observed_at(held.match.steps)[wrong]
        message = (
            f"The action of {named(true.id)} at env step {times[0]} earned "
            f"{amount(earned[wrong[0]])}, but {_BUFFER} has {amount(has[wrong[0]])}."
        )
        fix = _unless_meant("rewards")
        report.add("changed-reward", "warning", true.id, times, message, fix, cause="edited")


def stored_account(agent: AgentID, record: EpisodeRecord) -> Account:
    """The ledger of a true episode beside a buffer. What that does not hold is left hanging."""
    paid = account(agent, record.truth)
    paid.fate[paid.fate == Fate.HANDED_ON] = Fate.HANGING
    paid.chunk[:] = NO_CHUNK
    for at, chunk in enumerate(map(ChunkView, record.handed_on)):
        if life := chunk.agents.get(agent):
            is_stored = np.isin(paid.action_t, life.observed_at(life.steps))
            paid.fate[is_stored], paid.chunk[is_stored] = Fate.HANDED_ON, at
    for held in map(_Held._make, with_lives(record.pairing or Pairing(), record.truth)):
        if held.true.id == agent:
            steps = held.match.steps
            changed = held.true.observed_at(steps)[_changed_rewards(held)[2]]
            paid.fate[np.isin(paid.action_t, changed)] = Fate.CHANGED
            skipped = held.true.observed_at(range(steps.start - held.match.skipped, steps.start))
            paid.fate[np.isin(paid.action_t, skipped)] = Fate.LOST
    return paid


def _has_value(held: _Held) -> bool:
    """Whether a bootstrap would have shown. A new network gives 0 for an observation of zeros."""
    stop = held.match.steps.stop
    final = numeric_leaves(held.true.observations, stop, stop + 1)
    value = held.stored.outputs_at(held.stored.steps[-1]).get("vf_preds", 0)
    return bool(habits_of(held.match.piece).gamma and value and any(map(np.any, final.values())))
