"""Checks for actions and rewards that go missing."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from epviz.checks import ledger
from epviz.checks.fidelity import blame
from epviz.checks.findings import (
    KEEP_WHOLE,
    WHOLE_EPISODES,
    Evidence,
    Report,
    amount,
    finds,
    is_out_of_step,
)
from epviz.checks.ledger import NO_ACTION, Account, Fate, Transitions, last_seen
from epviz.checks.model_inputs import enough_lookback
from epviz.checks.runners import code_of
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, ChunkView, Ints, lives_of
from epviz.rollouts.places import place_of
from epviz.wording import named, sentence

# The fix for each cause of a lost transition.
_FIXES = {
    "silent ending": "Have the env give every agent a final observation in the step that ends it, "
    f"or keep episodes whole with {WHOLE_EPISODES}.",
    "no lookback": "Keep some history at each cut, with "
    "config.env_runners(episode_lookback_horizon={lookback}).",
    "sliced by RLlib": "RLlib slices episodes to share a batch among Learners, so use one Learner: "
    "config.learners(num_learners=1). In your own code, use epviz.from_rllib(episode).split(...).",
    "sliced": "Use split(), or slice with keep_crossing=True.",
    "never completed": "Have the env give every waiting agent a final observation in the step that "
    "ends it.",
    "dropped": KEEP_WHOLE,
}
_NEVER_COMPLETED = "the agent was still waiting for its next observation when it ended at {cut}"
_DROPPED = "the chunk that starts at {cut} lacks the transition"


@finds("lost-transition", "orphan-reward", "changed-reward")
def accounts(episode: Evidence, report: Report) -> None:
    """It also charges each reward that reaches no transition to the finding that tells why."""
    refused = ledger.refused_rewards(episode.own) if report.has_any("after-done") else {}
    has_mishaps = any(settings.mishaps for settings in episode.own_settings)
    balanced = set() if has_mishaps else _balanced(episode) - refused.keys()
    if not refused and len(balanced) == len(episode.own_lives.keys() | episode.lives.keys()):
        return
    true, handed_on = sides = ledger.Stretches(episode.truth), ledger.Stretches(episode.chunks)
    needed = cache(lambda: enough_lookback(episode.own, episode.views, episode.settings))
    for agent in true.spans | handed_on.spans:
        if agent in balanced:
            continue
        spans = [side.spans[agent] for side in sides if agent in side.spans]
        near = episode.only(handed_on.around(spans), true.around(spans))
        actions = ledger.transitions(agent, near.chunks, near.truth)
        account = ledger.settle(agent, near.own, actions, refused)
        _lost_transitions(near, report, agent, actions, account, needed)
        if not is_out_of_step(report):
            _orphans(near, report, agent, account)
            if near.truth:
                _changed_rewards(near, report, agent, actions, account)
        if has_mishaps:
            _charge_mishaps(near, report, agent, actions, account)
    for agent, parts in refused.items():
        lost = {int(env_t[0]): float(paid[0]) for env_t, paid, _ in parts}
        report.charge("after-done", agent, "after-done", agent, lost)


def _balanced(episode: Evidence) -> set[AgentID]:
    """The agents that need no account, since nothing of theirs can be lost or changed."""
    if not ledger.is_unbroken(episode.chunks, episode.truth):
        return set()
    lives = episode.lives
    if not episode.truth:
        return {agent for agent in lives if ledger.balances(lives[agent], None)}
    true = episode.truth[0].agents
    return {agent for agent in true if ledger.balances(lives.get(agent, ()), true[agent])}


def _charge_mishaps(
    episode: Evidence, report: Report, agent: AgentID, actions: Transitions, account: Account
) -> None:
    if not episode.truth:
        if episode.settings.handed_on:
            return
        actions = ledger.transitions(agent, (), episode.own)  # RLlib has handed on nothing.
    for why, times in ledger.apply_mishaps(lives_of(agent, episode.own), actions):
        report.charge(code_of(why), None, why, agent, _earned_by(times, account))


def _earned_by(times: Ints, account: Account) -> dict[int, float]:
    return account.payments(np.isin(account.action_t, times))


def _lost_transitions(
    episode: Evidence,
    report: Report,
    agent: AgentID,
    actions: Transitions,
    account: Account,
    needed_lookback: Callable[[], int],
) -> None:
    lost = (actions.fate == Fate.LOST.value).nonzero()[0].tolist()
    if not lost:
        return
    starting_at = {chunk.start: chunk for _, chunk in ledger.distinct(episode.chunks)}
    ending_at = {chunk.stop: chunk for chunk in episode.chunks if len(chunk)}
    endings = [life for life in lives_of(agent, episode.truth) if life.end is not None]
    losses: dict[tuple[str, str], list[int]] = {}
    for at in lost:
        env_t, cut = int(actions.env_t[at]), int(actions.cut[at])
        unfinished = any(life.waiting and last_seen(life) == env_t for life in endings)
        if not unfinished and actions.chunk[at] == ledger.NO_CHUNK:
            loss = _loss(episode, agent, env_t, ending_at.get(cut), starting_at[cut], endings)
            losses.setdefault(loss, []).append(at)
        elif not report.has("no-final-observation", agent):
            losses.setdefault(("never completed", _NEVER_COMPLETED), []).append(at)
        else:
            earned = _earned_by(actions.env_t[at : at + 1], account)
            for topic in ("no-final-observation", "missing-new-obs"):
                report.charge("no-final-observation", agent, topic, agent, earned)
    for loss, chosen in losses.items():
        cause, text = loss
        times, why = actions.env_t[chosen], text.format(cut=f"env step {actions.cut[chosen[0]]}")
        message = _loss_in_words(agent, times, why, account, timed=not episode.own[0].inferred)
        size = max(needed_lookback(), 1) if cause == "no lookback" else 0
        fix = _FIXES[cause].format(lookback=size)
        report.add("lost-transition", "error", agent, times, message, fix, loss, cause, size)
        report.charge("lost-transition", agent, loss, agent, _earned_by(times, account))


def _loss(
    episode: Evidence,
    agent: AgentID,
    env_t: int,
    before: ChunkView | None,
    after: ChunkView,
    endings: list[AgentView],
) -> tuple[str, str]:
    """Why an action was lost between two chunks: the cause, and how a message tells it."""
    waited, life = env_t < after.start, after.agents.get(agent)
    waiting, dropped = "the agent was waiting", "so RLlib dropped the transition"
    neither = "and neither slice has the transition"
    if not (after.inferred or after.provenance.replayed):  # RLlib did not make this edge.
        text = f"{waiting} when the episode was sliced at {{cut}}, {neither} among its steps"
        return ("sliced", text) if waited else ("dropped", _DROPPED)
    agent_t = None if life is None else life.step_at(env_t)
    # A cut hands the observation on as the agent's first. A slice leaves it in the lookback.
    handed_on = life and agent_t is not None and agent_t >= life.steps.start and not life.waiting
    repeated = [true for true in endings if true.end is not None and true.end.repeated]
    silent = not episode.truth or any(true.env_t(true.held[-2]) == env_t for true in repeated)
    if handed_on and silent and env_t <= after.start:
        text = "the agent acted at the cut at {cut} and then ended with no final observation"
        if waited:
            text = f"{waiting} at the cut at {{cut}} and then ended with no final observation"
        return "silent ending", f"{text}, {dropped}"
    sliced = not after.provenance.cut_by_rllib
    if sliced and waited and (before is None or not before.provenance.cut_by_rllib):
        return "sliced by RLlib", f"{waiting} when RLlib sliced the episode at {{cut}}, {neither}"
    if agent_t is None and waited and not episode.settings.episode_lookback_horizon:
        return "no lookback", f"{waiting} at the cut at {{cut}}, which kept no lookback, {dropped}"
    if sliced or (before is not None and before.provenance.sliced_by_rllib):
        return "sliced by RLlib", "RLlib's slices on either side of {cut} lack the transition"
    return "dropped", _DROPPED


def _loss_in_words(agent: AgentID, times: Ints, why: str, account: Account, timed: bool) -> str:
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


def _orphans(episode: Evidence, report: Report, agent: AgentID, account: Account) -> None:
    orphaned = (account.action_t == NO_ACTION) & (account.fate == Fate.LOST.value)
    if not (orphaned.any() and (lives := lives_of(agent, episode.own))):
        return
    if (end := lives[-1].end) is not None:
        orphaned &= account.env_t <= end.env_t  # Later ones are "after-done".
    early = account.env_t <= next((t.env_t(t.held.start) for t in lives if t.held), np.inf)
    # A record that starts midway cannot tell a newcomer from an agent that was already waiting.
    from_the_start = episode.own[0].start <= 0 or not lives[0].held.start
    if place := place_of(episode.own[0].episode):
        from_the_start &= place.start_seen
    unseen = orphaned & early & from_the_start
    had_no_turn = end is not None and bool((account.env_t[unseen] == end.env_t).all())
    for chosen, when, fix in (
        (
            unseen & had_no_turn,
            "before its first observation, in the step that ended it",
            "A correct game does this if it can end before an agent's first turn, as poker can. "
            "Then ignore this finding. Otherwise let the agent act before the game ends.",
        ),
        (
            unseen & (not had_no_turn),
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
            report.charge("orphan-reward", agent, when, agent, account.payments(chosen))


def _changed_rewards(
    episode: Evidence, report: Report, agent: AgentID, actions: Transitions, true: Account
) -> None:
    """Transitions that are handed on with another reward than the env paid."""
    wrong, earned, has = ledger.changed_rewards(agent, episode.chunks, actions, true)
    if len(wrong):
        times, paid, got = actions.env_t, amount(earned[0]), amount(has[0])
        message = (
            f"The action of {named(agent)} at env step {times[wrong[0]]} earned {paid}, but "
            f"RLlib's chunk has {got}."
        )
        cause, fix = blame(episode.chunks[actions.chunk[wrong[0]]], "rewards")
        report.add("changed-reward", "warning", agent, times[wrong], message, fix, cause=cause)
        # What is lost is the part of the env's reward that is missing. A bonus costs nothing.
        with np.errstate(invalid="ignore"):
            kept = np.clip(np.nan_to_num(has), np.minimum(earned, 0), np.maximum(earned, 0))
            missing = zip(times[wrong].tolist(), (earned - kept).tolist(), strict=True)
        paid_at = dict(zip(true.action_t.tolist(), true.env_t.tolist(), strict=True))
        lost = {paid_at[env_t]: part for env_t, part in missing if part}
        report.charge("changed-reward", agent, None, agent, lost)


@finds("stale-hanging")
def counted_twice(episode: Evidence, report: Report) -> None:
    cut = (chunk for chunk in episode.chunks if chunk.provenance.cut_by_rllib)
    for life in (life for chunk in cut for life in chunk.agents.values()):
        owned = (agent_t := life.crossing) is not None and agent_t >= life.steps.start
        if owned and (begin := life.hanging_begin) is not None and np.any(begin.reward):
            agent, chunk = life.id, life.chunk
            message = (
                f"RLlib keeps the reward of {amount(np.sum(begin.reward))} that {named(agent)} "
                f"had pending at the cut at env step {chunk.start} both in its transition and in "
                "the hanging begin, so get_return(include_hanging_rewards=True) counts it twice. "
                "The transition's own reward is right."
            )
            fix = (
                "Leave include_hanging_rewards off, or call get_return on epviz.from_rllib(chunk). "
                f"Or avoid cuts with {WHOLE_EPISODES}."
            )
            report.add("stale-hanging", "info", agent, chunk.start, message, fix, "twice")
