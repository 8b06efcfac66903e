"""Checks for actions and rewards that go missing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from epviz.checks import ledger
from epviz.checks.findings import Report, amount
from epviz.checks.ledger import NO_ACTION, Fate
from epviz.engine import MultiAgentEpisode
from epviz.engine.errors import AgentID
from epviz.engine.track import Track

Chunks = Sequence[MultiAgentEpisode]

WHOLE_EPISODES = 'config.env_runners(batch_mode="complete_episodes")'
_SILENT_ENDING = (
    "Have the env give every waiting agent a final observation in the step that ends it, or keep "
    f"episodes whole with {WHOLE_EPISODES}."
)
_NO_LOOKBACK = "Keep some history at each cut: config.env_runners(episode_lookback_horizon=1)."
_SLICED = (
    "Slice with keep_crossing=True, or use split(). RLlib slices when it shares a batch among "
    "Learners: use config.learners(num_learners=1), or 0."
)


def check(report: Report, chunks: Chunks, truth: Chunks) -> None:
    for agent in ledger.agents_in([*truth, *chunks]):
        account = ledger.account(agent, chunks, truth)
        _lost_transitions(report, agent, chunks, truth, account)
        _orphans(report, agent, truth or chunks, account)
        if truth:
            _changed_rewards(report, agent, chunks, account)
    for chunk in chunks:
        _counted_twice(report, chunk)


def _lost_transitions(
    report: Report, agent: AgentID, chunks: Chunks, truth: Chunks, account: ledger.Account
) -> None:
    actions = ledger.transitions(agent, chunks, truth)
    for row in np.flatnonzero(actions.fate == Fate.LOST).tolist():
        env_t, cut = int(actions.env_t[row]), int(actions.cut[row])
        hangs_to_the_end = actions.chunk[row] != ledger.NO_CHUNK
        if hangs_to_the_end and report.has("no-final-observation", agent):
            continue
        parts = account.action_t == env_t
        reward = f"its reward of {amount(account.amount[parts].sum())}"
        if parts.any() and not (truth or chunks)[0]._window.inferred:
            reward += f" (paid at env step {account.env_t[parts][-1]})"
        elif not truth and chunks[0]._window.inferred:
            reward = f"its reward ({amount(account.amount[parts].sum())} until then, and any later)"
        where = f"the cut at env step {cut} dropped it"
        if hangs_to_the_end:
            where = f"it still hung when the episode ended at env step {cut}"
        elif cut <= env_t:
            where = f"the chunk from env step {cut} lacks it"
        message = (
            f"The action of agent {agent!r} at env step {env_t} and {reward} are never trained on: "
            f"{where}."
        )
        fix = _cause(agent, env_t, cut, chunks, truth)
        report.add("lost-transition", "error", agent, env_t, message, fix, topic=fix)


def _cause(agent: AgentID, env_t: int, cut: int, chunks: Chunks, truth: Chunks) -> str:
    """The fix for the way in which the transition was lost."""
    after = next((c._window for c in chunks if c.env_t_started == cut > env_t), None)
    true = _track_with(agent, env_t, truth)
    if true is not None and true.end is not None and true.end.repeated and true.obs_t[-2] == env_t:
        return _SILENT_ENDING
    if after is None:
        return _SILENT_ENDING
    track = after.tracks.get(agent)
    if not after.inferred or (track is not None and 0 <= track.row_at(env_t) < track.first):
        return _SLICED
    if track is not None and track.pruned and track.obs_t[-1] == env_t:
        return _SILENT_ENDING
    if track is not None and track.row_at(env_t) >= 0:
        return _SILENT_ENDING
    return _NO_LOOKBACK if env_t == 0 and not after.lookback else _SLICED


def _track_with(agent: AgentID, env_t: int, chunks: Chunks) -> Track | None:
    tracks = (chunk._window.tracks.get(agent) for chunk in reversed(chunks))
    return next((t for t in tracks if t is not None and t.row_at(env_t) >= 0), None)


def _orphans(report: Report, agent: AgentID, chunks: Chunks, account: ledger.Account) -> None:
    tracks = [t for chunk in chunks if (t := chunk._window.tracks.get(agent)) is not None]
    if not tracks:
        return
    orphaned = (account.action_t == NO_ACTION) & (account.fate == Fate.LOST)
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
                f"Agent {agent!r} was paid {amount(account.amount[chosen].sum())} {when}, so no "
                "action carries it and it is never trained on."
            )
            report.add("orphan-reward", "warning", agent, account.env_t[chosen], message, fix, when)


def _changed_rewards(report: Report, agent: AgentID, chunks: Chunks, true: ledger.Account) -> None:
    """Transitions that are trained on with another reward than the env paid."""
    held, actions = ledger.account(agent, chunks), ledger.transitions(agent, chunks)
    times = actions.env_t[actions.fate == Fate.TRAINED]
    sums = []
    for account in (true, held):
        trained = (account.fate == Fate.TRAINED) & np.isin(account.action_t, times)
        rows = np.searchsorted(times, account.action_t[trained])
        sums.append(np.bincount(rows, account.amount[trained], len(times)))
    known = np.isin(times, true.action_t) | (times < true.env_t.max(initial=-1))
    wrong = np.flatnonzero(known & ~np.isclose(*sums, rtol=1e-5, atol=1e-8, equal_nan=True))
    if len(wrong):
        paid, got = (amount(side[wrong[0]]) for side in sums)
        message = (
            f"The action of agent {agent!r} at env step {times[wrong[0]]} earned {paid}, but "
            f"RLlib's chunk has {got}."
        )
        fix = (
            "Nothing, if a connector or callback of yours changes rewards on purpose. Otherwise "
            f"keep episodes whole with {WHOLE_EPISODES}."
        )
        report.add("changed-reward", "warning", agent, times[wrong], message, fix)


def _counted_twice(report: Report, chunk: MultiAgentEpisode) -> None:
    window = chunk._window
    for agent, track in window.tracks.items() if window.inferred else ():
        begin = window.begin_of(track) if track.crossing_row(window.start) >= track.first else None
        if begin is not None and np.any(begin.reward):
            message = (
                f"RLlib keeps the reward of {amount(np.sum(begin.reward))} that agent {agent!r} "
                f"had pending at the cut at env step {window.start} both in its transition and in "
                "the hanging begin, so get_return(include_hanging_rewards=True) counts it twice. "
                "Training is not affected."
            )
            fix = "Sum returns without include_hanging_rewards, or on epviz.from_rllib(chunk)."
            report.add("stale-hanging", "warning", agent, window.start, message, fix, "twice")
