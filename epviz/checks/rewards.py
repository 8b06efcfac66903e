"""Checks for actions and rewards that go missing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from epviz.checks import ledger
from epviz.checks.findings import KEEP_WHOLE, WHOLE_EPISODES, Report, amount
from epviz.checks.ledger import NO_ACTION, Fate
from epviz.engine import MultiAgentEpisode
from epviz.engine.chunks import Chunks, agents_in, tracks_of
from epviz.engine.errors import AgentID
from epviz.engine.track import Track
from epviz.io.formats.capture import NOTES
from epviz.wording import named, sentence


class _Cause(NamedTuple):
    remedy: str  # Names the fix, which several causes may share.
    text: str  # Follows "is never trained on: ".
    fix: str


_SILENT_ENDING = _Cause(
    "silent ending",
    "the agent was waiting at the cut at env step {cut} and then ended with no final observation, "
    "so RLlib dropped the transition",
    "Have the env give every agent a final observation in the step that ends it, or keep "
    f"episodes whole with {WHOLE_EPISODES}.",
)
_SILENT_AFTER_CUT = _Cause(
    "silent ending",
    "the agent ended with no final observation in the step after the cut at env step {cut}, so "
    "RLlib dropped the transition",
    _SILENT_ENDING.fix,
)
_NO_LOOKBACK = _Cause(
    "no lookback",
    "the agent was waiting at the cut at env step {cut}, which kept no lookback, so RLlib dropped "
    "the transition",
    "Keep some history at each cut, with config.env_runners(episode_lookback_horizon=1).",
)
_SLICED_BY_RLLIB = _Cause(
    "sliced by RLlib",
    "the agent was waiting when RLlib sliced the episode at env step {cut}, and neither slice has "
    "the transition",
    "RLlib slices episodes to share a batch among Learners, so use one Learner: "
    "config.learners(num_learners=1). In your own code, use epviz.from_rllib(episode).split(...).",
)
_SLICE_LACKS = _Cause(
    "sliced by RLlib",
    "RLlib's slice from env step {cut} lacks the transition",
    _SLICED_BY_RLLIB.fix,
)
_SLICED = _Cause(
    "sliced",
    "the agent was waiting when the episode was sliced at env step {cut}, and neither slice has "
    "the transition among its steps",
    "Use split(), or slice with keep_crossing=True.",
)
_NEVER_COMPLETED = _Cause(
    "never completed",
    "the agent was still waiting for its next observation when it ended at env step {cut}",
    "Have the env give every waiting agent a final observation in the step that ends it.",
)
_DROPPED = _Cause(
    "dropped", "the chunk that starts at env step {cut} lacks the transition", KEEP_WHOLE
)


def check(report: Report, chunks: Chunks, truth: Chunks) -> None:
    for agent in agents_in([*truth, *chunks]):
        actions = ledger.transitions(agent, chunks, truth)
        account = ledger.settle(agent, truth or chunks, actions)
        _lost_transitions(report, agent, chunks, truth, actions, account)
        _orphans(report, agent, truth or chunks, account)
        if truth:
            _changed_rewards(report, agent, chunks, actions, account)
    for chunk in chunks:
        _counted_twice(report, chunk)


def _lost_transitions(
    report: Report,
    agent: AgentID,
    chunks: Chunks,
    truth: Chunks,
    actions: ledger.Transitions,
    account: ledger.Account,
) -> None:
    lost = (actions.fate == Fate.LOST.value).nonzero()[0].tolist()
    if not lost:
        return
    starting_at = {window.start: chunks[at] for at, window in ledger.distinct(chunks)}
    ending_at = {chunk.env_t: chunk for chunk in chunks if len(chunk)}
    endings = [track for track in tracks_of(agent, truth) if track.end is not None]
    rows_by_cause: dict[_Cause, list[int]] = {}
    for row in lost:
        env_t, cut = int(actions.env_t[row]), int(actions.cut[row])
        unfinished = any(track.waiting and track.obs_t[-1] == env_t for track in endings)
        if unfinished or actions.chunk[row] != ledger.NO_CHUNK:
            if report.has("no-final-observation", agent):
                continue
            cause = _NEVER_COMPLETED
        else:
            silent = any(_ends_silently(track, env_t) for track in endings)
            sides = ending_at.get(cut), starting_at[cut]
            cause = _cause(agent, env_t, *sides, silent if truth else None)
        rows_by_cause.setdefault(cause, []).append(row)
    timed = not (truth or chunks)[0]._window.inferred
    for cause, rows in rows_by_cause.items():
        times, why = actions.env_t[rows], cause.text.format(cut=actions.cut[rows[0]])
        message = _loss_in_words(agent, times, why, account, timed)
        report.add(
            "lost-transition", "error", agent, times, message, cause.fix, cause, cause.remedy
        )


def _loss_in_words(
    agent: AgentID, times: ledger.Ints, why: str, account: ledger.Account, timed: bool
) -> str:
    """Without `timed`, only RLlib's sums are known, and only up to the cut."""
    parts = account.action_t == times[0]
    reward, paid = amount(account.amount[parts].sum()), account.env_t[parts]
    action = f"action of env step {times[0]}"
    if not timed:
        known = f"The chunks show a reward of {reward} for it, and any later one"
        message = (
            f"{named(agent)} is never trained on its {action}: {why}. "
            f"{known if len(paid) else 'Any reward for it'}, such as that for a win or a loss, is "
            "lost with it."
        )
    elif len(paid):
        when = f"at env step {paid[0]}"
        if len(paid) > 1:
            when = f"over env steps {paid[0]} to {paid[-1]}"
        message = (
            f"{named(agent)} is never trained on the reward of {reward}, paid {when} for its "
            f"{action}: {why}."
        )
    else:
        message = f"{named(agent)} is never trained on its {action}, which earned 0: {why}."
    if len(times) > 1:
        message += f" It loses {len(times)} actions in this way"
        total = account.amount[np.isin(account.action_t, times)].sum()
        message += f", with rewards of {amount(total)} in all." if timed else "."
    return sentence(message)


def _ends_silently(track: Track, env_t: int) -> bool:
    return track.end is not None and track.end.repeated and track.obs_t[-2] == env_t


def _cause(
    agent: AgentID,
    env_t: int,
    before: MultiAgentEpisode | None,
    after: MultiAgentEpisode,
    silent: bool | None,
) -> _Cause:
    """How an action was lost between two chunks. `silent` is None if no true episode says."""
    window = after._window
    if not window.inferred:
        return _SLICED if env_t < window.start else _DROPPED
    track = window.tracks.get(agent)
    row = -1 if track is None else track.row_at(env_t)
    # A cut hands the observation on as the agent's first. A slice leaves it in the lookback.
    handed_on = track is not None and row >= track.first and not track.waiting
    if handed_on and silent is not False and env_t <= window.start:
        return _SILENT_ENDING if env_t < window.start else _SILENT_AFTER_CUT
    if after._start_time is None:  # RLlib's slices do not keep it.
        if env_t >= window.start:
            return _SLICE_LACKS
        if before is None or before._start_time is None:
            return _SLICED_BY_RLLIB
    lookback = (after.custom_data.get(NOTES) or {}).get("episode_lookback_horizon")
    return _NO_LOOKBACK if row < 0 and env_t < window.start and not lookback else _DROPPED


def _orphans(report: Report, agent: AgentID, chunks: Chunks, account: ledger.Account) -> None:
    tracks = tracks_of(agent, chunks)
    orphaned = (account.action_t == NO_ACTION) & (account.fate == Fate.LOST.value)
    if not (tracks and orphaned.any()):
        return
    if (end := tracks[-1].end) is not None:
        orphaned &= account.env_t <= end.env_t  # Later ones are "after-done".
    first_seen = next((track.obs_t[0] for track in tracks if track.obs_t), None)
    early = account.env_t <= (np.inf if first_seen is None else first_seen)
    # A record that starts midway cannot tell a newcomer from an agent that was already waiting.
    from_the_start = chunks[0].env_t_started <= 0 or not tracks[0].t0
    for chosen, when, fix in (
        (
            orphaned & early & from_the_start,
            "before its first observation",
            "Have the env hold the reward back until the agent has acted, or give the agent an "
            "observation earlier.",
        ),
        (
            orphaned & ~early,
            "after an observation on which it never acted",
            "Let the agent act on each observation, or pay it when it observes.",
        ),
    ):
        if chosen.any():
            message = (
                f"{sentence(named(agent))} was paid {amount(account.amount[chosen].sum())} {when}, "
                "so no action carries it and it is never trained on."
            )
            report.add("orphan-reward", "warning", agent, account.env_t[chosen], message, fix, when)


def _changed_rewards(
    report: Report,
    agent: AgentID,
    chunks: Chunks,
    actions: ledger.Transitions,
    true: ledger.Account,
) -> None:
    """Transitions that are trained on with another reward than the env paid."""
    held = ledger.settle(agent, chunks, actions)
    times = actions.env_t[actions.fate == Fate.TRAINED]
    sums = []
    for account in (true, held):
        trained = (account.fate == Fate.TRAINED) & np.isin(account.action_t, times)
        rows = np.searchsorted(times, account.action_t[trained])
        sums.append(np.bincount(rows, account.amount[trained], len(times)))
    known = np.isin(times, true.action_t) | (times < true.env_t.max(initial=-1))
    wrong = np.flatnonzero(
        known & ~np.isclose(sums[0], sums[1], rtol=1e-5, atol=1e-8, equal_nan=True)
    )
    if len(wrong):
        paid, got = (amount(side[wrong[0]]) for side in sums)
        message = (
            f"The action of {named(agent)} at env step {times[wrong[0]]} earned {paid}, but "
            f"RLlib's chunk has {got}."
        )
        fix = (
            "Nothing, if a connector or callback of yours changes rewards on purpose. Otherwise "
            f"keep episodes whole with {WHOLE_EPISODES}."
        )
        report.add("changed-reward", "warning", agent, times[wrong], message, fix)


def _counted_twice(report: Report, chunk: MultiAgentEpisode) -> None:
    window = chunk._window
    was_cut = window.inferred and chunk._start_time is not None  # Slices and splits have none.
    for agent, track in window.tracks.items() if was_cut else ():
        begin = window.begin_of(track) if track.crossing_row(window.start) >= track.first else None
        if begin is not None and np.any(begin.reward):
            message = (
                f"RLlib keeps the reward of {amount(np.sum(begin.reward))} that {named(agent)} "
                f"had pending at the cut at env step {window.start} both in its transition and in "
                "the hanging begin, so get_return(include_hanging_rewards=True) counts it twice. "
                "Training is not affected."
            )
            fix = (
                "Leave include_hanging_rewards off, or call get_return on epviz.from_rllib(chunk). "
                f"With {WHOLE_EPISODES} there is no cut."
            )
            report.add("stale-hanging", "info", agent, window.start, message, fix, "twice")
