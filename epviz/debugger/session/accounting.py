"""The line that accounts for transitions and reward. Each side is counted on its own chunks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from epviz.checks import Finding, ledger
from epviz.checks.buffered import against_the_buffer
from epviz.checks.coverage import is_of_other_trainer
from epviz.checks.fed_steps import FedSteps
from epviz.checks.ledger import Fate
from epviz.debugger.session.operations import Chunks, Concat, Operation, Rerun, Slice
from epviz.drawing.briefs import number
from epviz.engine.sums import net
from epviz.engine.view import AgentView, ChunkView, Payments, agents_in
from epviz.sources import EpisodeRecord
from epviz.wording import count

_UNSETTLING = "discarded-steps", "missed-reset", "autoreset", "changed-reward", "rllib-exception"
_WORDS = {
    Fate.TRAINED: "trained on",
    Fate.DROPPED: "of a module that was not trained",
    Fate.HANDED_ON: "handed on",
    Fate.HANGING: "not handed on",
    Fate.ELSEWHERE: "in other episodes",
    Fate.LOST: "lost",
}
_ByAgent = defaultdict[Hashable, float]


class Balance(NamedTuple):
    """`balanced` is None when there is nothing that could be checked."""

    text: str
    balanced: bool | None


class _Count(NamedTuple):
    steps: list[int]
    crossing: int  # Transitions that complete in a slice but are none of its steps.
    rewards: _ByAgent

    @property
    def reward(self) -> float:
        return net(sum(self.rewards.values()), lambda: [*self.rewards.values()])

    @property
    def cancels(self) -> str:
        """For a zero-sum game, whose total says nothing: the winners' and losers' shares."""
        won = sum(reward for reward in self.rewards.values() if reward > 0)
        return f"(+{number(won)} − {number(won)} = 0)" if won and not self.reward else ""

    @property
    def transitions(self) -> int:
        return sum(self.steps) + self.crossing

    def terms(self, word: str = "") -> str:
        if len(self.steps) > 5 and not word:
            word = f" in {len(self.steps):,} chunks"
        terms = [f"{sum(self.steps):,}{word}"] if word else [f"{n:,}" for n in self.steps]
        return " + ".join(terms + ([f"{self.crossing:,} crossing"] if self.crossing else []))


def describe(chunks: Chunks) -> Balance:
    tally = _tally(chunks)
    whole, terms = f"{tally.transitions:,}", tally.terms()
    total = whole if whole == terms else f"{whole} = {terms}"
    return Balance(f"transitions {total} · reward {number(tally.reward)}", None)


def account(old: Chunks, new: Chunks, operation: Operation) -> Balance:
    """Rewards must agree for each agent, so that a lost +1 cannot hide a lost -1."""
    if isinstance(operation, Rerun):  # What counts there is what RLlib makes of it.
        return describe(new)
    before, after = _tally(old), _tally(new)
    left, right = f"{before.transitions:,}", after.terms()
    dropped = 0
    outside: _ByAgent = defaultdict(float)
    reward = f"all {number(before.reward)} reward accounted for"
    if before.cancels:
        reward = f"all reward accounted for {before.cancels}"
    if isinstance(operation, Concat):
        left = before.terms()
    elif isinstance(operation, Slice):
        dropped, outside = _outside(old, operation.start, operation.stop)
        if any(ChunkView(chunk).inferred for chunk in old):  # It has no real times to check by.
            outside.update({a: paid - after.rewards[a] for a, paid in before.rewards.items()})
        right, rest = f"{after.terms(' kept')} + {dropped:,} outside", sum(outside.values())
        reward = (
            f"reward {number(before.reward)} = {number(after.reward)} kept "
            f"{'−' if rest < 0 else '+'} {number(abs(rest))} outside"
        )
    balanced = before.transitions == after.transitions + dropped
    transitions = f"transitions {left} {'=' if balanced else '≠'} {right}"
    for agent in {**before.rewards, **after.rewards}:
        was, now = before.rewards[agent], after.rewards[agent] + outside[agent]
        if not np.isclose(was, now, rtol=1e-6, equal_nan=True):
            reward = f"reward of {agent}: {number(was)} before, {number(now)} after"
            return Balance(f"{transitions} · {reward}", False)
    if not np.isfinite(before.reward):
        return Balance(
            f"{transitions} · a reward is not finite, so rewards do not add up", balanced and None
        )
    return Balance(f"{transitions} · {reward}", balanced)


def with_losses(
    balance: Balance, record: EpisodeRecord, findings: Sequence[Finding] | None
) -> Balance:
    """An operation may be right while RLlib's chunks, real or replayed, have lost something."""
    label = "replay · " * record.is_replay
    edit = "" if balance.balanced is None else f" · your edit: {balance.text}"
    if not (record.handed_on or record.is_captured):
        return Balance(label + balance.text, balance.balanced)
    if is_of_other_trainer(record):
        return _in_the_buffer(balance, record, findings, edit)
    if findings is None:
        return Balance(
            f"{label}RLlib's chunks are not checked yet{edit}", balance.balanced and None
        )
    codes = dict.fromkeys(finding.code for finding in findings if finding.code in _UNSETTLING)
    if not record.handed_on and "missed-reset" not in codes:
        return Balance(f"RLlib has handed on nothing{edit}", balance.balanced and None)
    losses = [finding for finding in findings if finding.code == "lost-transition"]
    if codes and not losses:
        text = f"RLlib's chunks are not what the env did ({', '.join(codes)})"
        return Balance(label + text + edit, False)
    if fed := FedSteps(record):
        return _at_the_learner(balance, record, fed, edit)
    if not losses:
        return Balance(label + balance.text, balance.balanced)
    lost = _lost_rewards(record, dict.fromkeys(finding.agent_id for finding in losses), None)
    rewards = f" and reward {lost}" if lost else ""
    actions = count(sum(finding.count for finding in losses), "transition")
    return Balance(f"{label}RLlib lost {actions}{rewards}{edit}", False)


def _in_the_buffer(
    balance: Balance, record: EpisodeRecord, findings: Sequence[Finding] | None, edit: str
) -> Balance:
    """Of a wrapper's capture. A step that is in no buffer that was given is no loss."""
    if not record.handed_on:
        return balance
    if findings is None:
        return Balance(f"the stored steps are not checked yet{edit}", balance.balanced and None)
    if codes := dict.fromkeys(f.code for f in findings if f.code in against_the_buffer.codes):
        text = f"the stored steps are not what the env did ({', '.join(codes)})"
        return Balance(text + edit, False)
    return balance


def _at_the_learner(balance: Balance, record: EpisodeRecord, fed: FedSteps, edit: str) -> Balance:
    """A step that no Learner was seen to get is no loss, and earns no tick."""
    truth, handed_on = (list(map(ChunkView, side)) for side in (record.truth, record.handed_on))
    fates = ledger.fates(handed_on, truth, fed)
    parts = [f"{fates[fate]:,} {words}" for fate, words in _WORDS.items() if fates[fate]]
    text = count(fates.total(), "transition") + f": {', '.join(parts)}" * bool(parts)
    if fates[Fate.LOST]:
        lost = _lost_rewards(record, agents_in(truth), fed)
        return Balance(text + f" with reward {lost}" * bool(lost) + edit, False)
    is_settled = fates.total() == fates[Fate.TRAINED] + fates[Fate.DROPPED]
    return Balance(text + edit, balance.balanced is not False and (is_settled or None))


def _lost_rewards(record: EpisodeRecord, agents: Iterable[Hashable], fed: FedSteps | None) -> str:
    sides = record.handed_on, record.truth
    lost = ((agent, ledger.account(agent, *sides, fed).total(Fate.LOST)) for agent in agents)
    parts = list(islice((f"{number(paid, signed=True)} of {a}" for a, paid in lost if paid), 4))
    return ", ".join(parts[:3]) + ", …" * bool(parts[3:])


def _tally(chunks: Chunks) -> _Count:
    steps = [chunk.agent_steps() for chunk in chunks]
    completed = 0
    rewards: _ByAgent = defaultdict(float)
    for agent, paid in _payments(chunks):
        completed += _completed(agent, agent.chunk.start, agent.chunk.stop)
        rewards[agent.id] += paid.total()
    return _Count(steps, completed - sum(steps), rewards)


def _completed(agent: AgentView, after: int, until: int) -> int:
    """The number of transitions whose next observation comes after `after`, by `until`."""
    seen = agent.steps_within(after + 1, until)
    return max(seen.stop - max(seen.start, agent.held.start + 1), 0)


def _payments(chunks: Chunks) -> Iterator[tuple[AgentView, Payments]]:
    """Each reward once: what hangs at an edge counts in the chunk that takes it over."""
    views = list(map(ChunkView, chunks))
    for chunk, following in zip(views, [*views[1:], None], strict=True):
        heirs = following.agents if following is not None and following.start == chunk.stop else {}
        for agent in chunk.agents.values():
            heir = heirs.get(agent.id)
            if (
                heir is None
                or heir.ended_by(chunk.stop)
                or (agent.held and heir.last_step_by(chunk.stop) is None)
            ):
                yield agent, agent.counted
            elif agent.held:
                yield agent, agent.counted.between(None, agent.env_t(agent.held[-1]))


def _outside(chunks: Chunks, start: int, stop: int) -> tuple[int, _ByAgent]:
    """The transitions and rewards that a slice from `start` to `stop` should leave out."""
    transitions = 0
    rewards: _ByAgent = defaultdict(float)
    for agent, paid in _payments(chunks):
        chunk = agent.chunk
        transitions += _completed(agent, chunk.start, min(start, chunk.stop))
        transitions += _completed(agent, max(stop, chunk.start), chunk.stop)
        if chunk.stop <= start or agent.ended_by(start):
            rewards[agent.id] += paid.total()
            continue
        if (crossing := agent.last_step_by(start)) is not None:
            rewards[agent.id] += paid.between(None, agent.env_t(crossing)).total()
        rewards[agent.id] += paid.between(stop, None).total()
    return transitions, rewards
