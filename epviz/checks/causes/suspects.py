"""The patterns in a map that look like a bug: a strong effect in place of the agent's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from epviz.checks.causes.effects import DELAYS, CauseMap, Effect, Mover
from epviz.checks.findings import Finding
from epviz.engine.errors import AgentID
from epviz.wording import count, named, sentence

STRONG_SCORE, STRONG_SHARE = 8.0, 0.05
SWAPPED_SCORE = 10.0
"""Higher, since in a social dilemma the small cost to the agent itself needs time to show."""
HINTED_SCORE = 3.0
"""An effect of the agent's own with this score clears it, though it would not be on the map."""
DWARFED = 0.1
"""Beside another agent's observation, the own one needs this share of the effect to count."""
FADED = 0.4
"""An effect that works through the env's state keeps more than this of its size a turn later."""

FIXES = {
    "swapped-reward": (
        "In the env's step() and its wrappers, put each reward under the id of the agent that "
        "earned it, and apply each action to the agent that chose it. Look for a list that is "
        "zipped with the ids in another order."
    ),
    "late-reward": (
        "Return each reward from the step() that gets its action: apply the action first, and then "
        "work the reward out. Look for a wrapper that returns a stored reward. If the delay is "
        "meant, ignore this code."
    ),
    "swapped-observation": (
        "In the env's reset(), step() and wrappers, put each observation under the id of the agent "
        "that it describes. Look for a list that is zipped with the ids in another order."
    ),
}


class Suspect(NamedTuple):
    """`other` is the agent whose reward `agent` moves, or whose observation its actions fit."""

    code: str
    agent: AgentID
    other: AgentID
    delay: int
    effect: Effect


def suspects_in(causes: CauseMap) -> list[Suspect]:
    found = (rule(causes, a) for a in causes.actors for rule in (_reward, _late, _observation))
    strongest = (max(some, key=lambda one: one.effect.score, default=None) for some in found)
    return list(filter(None, strongest))


def _is_strong(effect: Effect) -> bool:
    return effect.score >= STRONG_SCORE and effect.share >= STRONG_SHARE


def _none_of(effects: Iterable[Effect]) -> bool:
    return all(effect.score < HINTED_SCORE for effect in effects)


def _reward(causes: CauseMap, agent: AgentID) -> Iterator[Suspect]:
    """It is ordinary to help or harm several agents, or one that earns its own reward too."""
    moves = causes.actors[agent].moves
    moved = [other for other, effects in moves.items() if any(e.stands_out for e in effects)]
    if len(moved) == 1 and _none_of(moves[agent]):
        (other,) = moved
        if other not in causes.actors or _none_of(causes.actors[other].moves[other]):
            for delay, effect in enumerate(moves[other]):
                if _is_strong(effect) and effect.score >= SWAPPED_SCORE:
                    yield Suspect("swapped-reward", agent, other, delay, effect)


def _late(causes: CauseMap, agent: AgentID) -> Iterator[Suspect]:
    """A reward that anybody moves at once is on time.

    An action that pushes the env's state along has an effect that lingers, or that is small beside
    all that the state does to the reward.
    """
    own, variance = causes.actors[agent].moves[agent], causes.actors[agent].variance
    if not any(actor.moves[agent][0].stands_out for actor in causes.actors.values()):
        for delay in DELAYS[1:-1]:
            fades = all(later.size < FADED * own[delay].size for later in own[delay + 1 :])
            is_large = own[delay].size ** 2 >= STRONG_SHARE * variance
            if _is_strong(own[delay]) and is_large and fades and _none_of(own[:delay]):
                yield Suspect("late-reward", agent, agent, delay, own[delay])


def _observation(causes: CauseMap, agent: AgentID) -> Iterator[Suspect]:
    """One agent may well know what another needs, so the other must be in the same plight."""
    for other in _fitted_instead(causes.actors[agent], agent):
        if other in causes.actors and _fitted_instead(causes.actors[other], other):
            yield Suspect("swapped-observation", agent, other, 0, causes.actors[agent].fits[other])


def _fitted_instead(actor: Mover, agent: AgentID) -> list[AgentID]:
    """A policy that learns makes a little depend on what it sees, which shows in a long run."""
    own = actor.fits[agent]
    return [
        other
        for other, effect in actor.fits.items()
        if _is_strong(effect) and (_none_of([own]) or own.share < DWARFED * effect.share)
    ]


def finding_of(suspect: Suspect, actor: Mover, position: int, since: int | None) -> Finding:
    code, agent, other, delay, effect = suspect
    whose, later = f"the actions of {named(agent)}", f"{count(delay, 'turn')} later"
    share = f"{effect.share:.0%} of the unforeseen variance"
    if code == "swapped-reward":
        saw = (
            f"{whose} move the reward of {named(other)}{f' {later}' * bool(delay)} ({share}), and "
        )
        saw += "no effect on its own reward shows"
        doubt = "A correct game looks the same if an action matters far more to another agent."
    elif code == "late-reward":
        saw = f"{whose} move its reward {later} ({share}), and no earlier effect shows"
        doubt = "A delayed reward can be correct, but it is harder to learn from."
    else:
        saw = (
            f"which action pays {named(agent)} depends on what {named(other)} observes ({share}), "
        )
        saw += "and little or not at all on what it observes itself"
        doubt = "A correct game looks the same if each agent sees what another needs to know."
    message = (
        f"{sentence(saw)}. In {count(actor.steps, 'sampled action')}, that is {effect.score:.0f} "
        f"standard deviations from chance. {doubt}"
    )
    finding = Finding(
        code, "warning", actor.example[0], agent, actor.example[1], message, FIXES[code]
    )
    return replace(finding, _episodes=actor.episodes, _since=since, _position=position)
