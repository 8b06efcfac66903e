"""How much each agent's actions move each reward. docs/cause-and-effect.md has the method.

The noise in a sampled action owes nothing to the past, so what goes with it was caused by it. Each
stretch of steps is predicted from those before it. With no effect, the predictions' score is a sum
of fair bets, which has a thin tail however the rewards are distributed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from epviz.checks.causes.sample import MAX_NUMBERS, Moves, Pay, Sample, Sights
from epviz.engine.errors import AgentID
from epviz.engine.view import Ints
from epviz.io.trained import Floats

DELAYS = range(4)
"""In turns of the agent that acts."""
MIN_STEPS = 50
MAX_FEATURES = 48
MAX_LEVELS = 32
"""A number of an observation with so few values may be a name, such as that of a cell."""
STANDS_OUT = 4.5
"""The score from which an effect is not put down to chance."""


class Effect(NamedTuple):
    """What the noise in an agent's actions explains of a reward.

    Attributes:
        score: In standard deviations of what chance gives.
        share: Of the reward's variance, less what could be told before the action.
        size: The standard deviation of the explained part, in units of reward.
    """

    score: float = 0.0
    share: float = 0.0
    size: float = 0.0

    @property
    def stands_out(self) -> bool:
        return self.score >= STANDS_OUT


class Gap(Enum):
    """Why an agent's effects were not measured."""

    NOT_RECORDED = "the policy's probabilities were not recorded"
    UNREADABLE = (
        "the recorded action_dist_inputs do not fit the action space or action_logp, as with "
        "greedy actions or a custom distribution"
    )
    NOT_SAMPLED = (
        "the actions were not sampled from the recorded probabilities, as in greedy, "
        "epsilon-greedy or random play"
    )
    TOO_FEW = f"there is not enough data: it takes {MIN_STEPS} sampled actions of an agent"
    EVALUATION = "only evaluation episodes have the policy's probabilities, and they are left out"
    GONE = "the episodes that it needs could not be read again"


class Mover(NamedTuple):
    """What one agent's actions do.

    Attributes:
        example: An episode's id and an env step at which it acted.
        variance: Of its own reward.
        moves: The effect on each agent's reward, at each of `DELAYS`.
        fits: The part of the effect on its own reward, at once, that depends on an observation.
            It is by the agent that made the observation.
    """

    steps: int
    episodes: int
    example: tuple[Any, int]
    variance: float
    moves: dict[AgentID, tuple[Effect, ...]]
    fits: dict[AgentID, Effect]


class CauseMap(NamedTuple):
    """Who moves whose reward. `gap` says why there are no `actors`, and `gaps` why one is not."""

    gap: Gap | None = None
    actors: Mapping[AgentID, Mover] = {}
    gaps: Mapping[AgentID, Gap] = {}
    env_steps: int = 0
    episodes: int = 0
    repeats: int = 0  # Episodes that were left out as copies of others.
    has_more_agents: bool = False
    rewards_vary: bool = True


def map_of(sample: Sample) -> CauseMap:
    players, moves, gaps = sample.players, {}, {}
    views = {a: _whitened(seen) for a, p in players.items() if (seen := p.all_sights()) is not None}
    for agent, player in players.items():
        if (own := player.all_moves()) is None:
            gaps[agent] = Gap.UNREADABLE if player.has_outputs else Gap.NOT_RECORDED
        elif len(own.start) < MIN_STEPS:
            gaps[agent] = Gap.TOO_FEW
        elif not _was_sampled(own, _latest(views[agent], own.start)):
            gaps[agent] = Gap.NOT_SAMPLED
        else:
            moves[agent] = own
    pay, actors, rewards_vary = {a: p.all_pay() for a, p in players.items()}, {}, False
    for agent, own in moves.items():
        rewards = {paid: _earned(pay[paid], own) for paid in players}
        rewards_vary |= any(np.nan_to_num(earned).any() for earned in rewards.values())
        effects = _effects_of(agent, moves, views, rewards)
        player, variance = players[agent], float(np.nan_to_num(rewards[agent]).var())
        actors[agent] = Mover(len(own.start), player.episodes, player.example, variance, *effects)
    gap = None if actors else max(gaps.values(), key=list(Gap).index, default=Gap.TOO_FEW)
    counts = sample.env_steps, sample.episodes, sample.repeats
    return CauseMap(gap, actors, gaps, *counts, sample.has_more_agents, rewards_vary)


def _effects_of(
    agent: AgentID,
    moves: Mapping[AgentID, Moves],
    views: Mapping[AgentID, Sights],
    rewards: Mapping[AgentID, Floats],
) -> tuple[dict[AgentID, tuple[Effect, ...]], dict[AgentID, Effect]]:
    own = moves[agent]
    seen, ones = _latest(views[agent], own.start), np.ones((len(own.start), 1))
    # Taking out what the others did at the same time lets a small effect show beside a large one.
    others = [_at(them, own.start) for other, them in moves.items() if other != agent]
    most = math.isqrt(len(ones))  # More would let one step's reward leak into its neighbours'.
    known = np.hstack([ones, seen[:, :most], np.hstack([ones[:, :0], *others])[:, :most]])
    left = np.hstack([_unforeseen(earned, known, own) for earned in rewards.values()])
    plain, depending = _measure(own, ones, left), _measure(own, seen, left)
    starts = dict(zip(rewards, range(0, len(plain), len(DELAYS)), strict=True))
    fits = {agent: depending[starts[agent]]}
    for other, sights in views.items():
        if other != agent:
            # An action that is applied to another agent pays by what that agent observed.
            at_once = left[:, [starts[agent], at := starts[other]]]
            fits[other], theirs = _measure(own, _latest(sights, own.start), at_once)
            depending[at] = max(depending[at], theirs, key=lambda effect: effect.score)
    both = list(map(_together, plain, depending))
    return {paid: tuple(both[at : at + len(DELAYS)]) for paid, at in starts.items()}, fits


def _together(one: Effect, other: Effect) -> Effect:
    share = min(one.share + other.share, 1.0)
    return Effect(max(one.score, other.score), share, math.hypot(one.size, other.size))


def _was_sampled(moves: Moves, seen: Floats) -> bool:
    """Whether the actions are as likely as sampled ones, and nothing foretells their noise."""
    surprise, variance = moves.surprise.T
    if abs(surprise.sum()) > STANDS_OUT * math.sqrt(_spread((surprise**2).sum(), variance.sum())):
        return False
    ones = np.ones((len(seen), 1))
    return not any(_measure(moves, given, ones)[0].stands_out for given in (ones, seen))


def _spread(squares: Any, variances: Any) -> Any:
    """A variance for a sum of fair bets that holds even if some are long shots.

    What happened guards against one that came off, and what was expected against many that did not.
    The floor keeps rounding from counting where nothing was left to chance.
    """
    return (squares + 2 * variances) / 3 + 1e-6


def _measure(moves: Moves, given: Floats, rewards: Floats) -> list[Effect]:
    """For each column of `rewards`, the effect that is linear in `given`. NaN is no reward."""
    (steps, width), columns = moves.noise.shape, rewards.shape[1]
    is_there, rewards = ~np.isnan(rewards), np.nan_to_num(rewards)
    units = np.sqrt((rewards**2).sum(0) / np.maximum(is_there.sum(0), 1))
    if not (given.size and units.any()):
        return [Effect()] * columns
    rewards = rewards / np.where(units, units, 1)
    weights, probs = np.nan_to_num(moves.probs, nan=1), np.nan_to_num(moves.probs)
    of_part = np.equal.outer(moves.parts, np.unique(moves.parts)).astype(float)
    learnt = np.zeros((given.shape[1], columns, width))
    guesses, variances = np.zeros_like(rewards), np.zeros_like(rewards)
    start = 0
    while start < steps:
        rows = slice(start, start := start + min(max(8, start // 4), 256))
        noise, flat = moves.noise[rows], learnt.reshape(len(learnt), -1)
        slopes = (given[rows] @ flat).reshape(-1, columns, width)
        slopes /= np.sqrt((learnt**2).sum((0, 2)))[:, None] + 1e-12
        guesses[rows] = np.einsum("tcw,tw->tc", slopes, noise)
        means = (slopes * probs[rows, None]).reshape(-1, width) @ of_part
        variances[rows] = np.einsum("tcw,tcw,tw->tc", slopes, slopes, weights[rows])
        variances[rows] -= (means**2).sum(1).reshape(-1, columns)
        flat += given[rows].T @ (rewards[rows, :, None] * noise[:, None]).reshape(len(noise), -1)
    bets = rewards * guesses
    won = bets.sum(0)
    scores = won / np.sqrt(_spread((bets**2).sum(0), (rewards**2 * variances.clip(0)).sum(0)))
    fits = won.clip(0) / np.sqrt((rewards**2).sum(0) * (guesses**2 * is_there).sum(0) + 1e-12)
    return list(map(Effect, scores.tolist(), (fits**2).tolist(), (fits * units).tolist()))


def _earned(pay: Pay, moves: Moves) -> Floats:
    """What was paid during each move, less the median. Outliers are pulled in."""
    rows = np.searchsorted(moves.stop, pay.time).clip(0, len(moves.stop) - 1)
    inside = (moves.start[rows] < pay.time) & (pay.time <= moves.stop[rows])
    earned = np.bincount(rows[inside], pay.amount[inside], len(moves.stop)).astype(float)
    earned[~(np.abs(earned) < 1e100)] = np.nan
    if not np.isnan(earned).all():
        earned -= np.nanmedian(earned)
    if len(unusual := np.abs(earned[np.abs(earned) > 0])):
        limit = np.quantile(unusual, 0.95)
        earned = earned.clip(-limit, limit)
    return earned


def _unforeseen(earned: Floats, known: Floats, moves: Moves) -> Floats:
    """For each delay, the reward less its fit on `known` and the last two. NaN past the end."""
    goes_on = moves.stop[:-1] == moves.start[1:]
    last, has_past = np.nan_to_num(earned), np.ones(len(earned), bool)
    for _ in range(2):
        last, has_past = (
            np.append(0, last[:-1] * goes_on),
            np.append(False, has_past[:-1] & goes_on),
        )
        known = np.column_stack([known, last / (np.abs(last).max() or 1), has_past])
    left = np.full((len(earned), len(DELAYS)), np.nan)
    for delay in DELAYS:
        is_there = ~np.isnan(earned)
        x, y = known[is_there], earned[is_there]
        rest = y - x @ np.linalg.solve(x.T @ x + 1e-6 * np.eye(x.shape[1]), x.T @ y)
        is_rounding = (rest**2).sum() <= 1e-10 * (y**2).sum()
        left[is_there, delay] = 0 if is_rounding else rest
        earned = np.append(np.where(goes_on, earned[1:], np.nan), np.nan)
    return left


def _whitened(sights: Sights) -> Sights:
    """With uncorrelated features for its numbers, those that the most of them share first."""
    numbers = np.where(np.abs(sights.numbers) < 1e100, sights.numbers, 0)
    columns, room = [numbers], MAX_NUMBERS - numbers.shape[1]
    for column in numbers.T:
        if 2 < len(levels := np.unique(column)) <= min(MAX_LEVELS, room):
            columns.append(np.equal.outer(column, levels).astype(float))
            room -= len(levels)
    numbers = np.hstack(columns)
    numbers = numbers[:, np.ptp(numbers, axis=0) > 0]
    numbers = ((numbers - numbers.mean(0)) / (numbers.std(0) + 1e-100)).clip(-6, 6)
    numbers -= numbers.mean(0)
    variances, axes = np.linalg.eigh(numbers.T @ numbers / len(numbers))
    kept = np.flatnonzero(variances > 1e-4)[::-1][:MAX_FEATURES]
    features = numbers @ (axes[:, kept] / np.sqrt(variances[kept]))
    # What many numbers share, such as an object in an image, should outweigh each pixel's noise.
    return sights._replace(numbers=features.clip(-6, 6) * variances[kept].clip(1) ** 0.25)


def _latest(sights: Sights, times: Ints) -> Floats:
    """The agent's latest observation at each time, or zeros where it has none."""
    rows = (np.searchsorted(sights.start, times, "right") - 1).clip(0)
    holds = (sights.start[rows] <= times) & (times < sights.stop[rows])
    return np.asarray(sights.numbers[rows] * holds[:, None])


def _at(moves: Moves, times: Ints) -> Floats:
    """The noise of the agent's first move at or after each time, if no other time comes between."""
    rows = np.searchsorted(moves.start, times).clip(0, len(moves.start) - 1)
    begins = moves.start[rows]
    holds = (times <= begins) & (begins < np.append(times[1:], times[-1] + 1))
    return np.asarray(moves.noise[rows] * holds[:, None])
