"""Episodes from what the records of a capture hold, in any version of the format."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from epviz.engine.assembly import LoggedStep, Open, Roster, from_log
from epviz.engine.chunks import Chunk, set_provenance
from epviz.engine.errors import AgentID, Violation
from epviz.engine.rllib_layout.conversion import from_rllib_state
from epviz.engine.time_maps import SKIP
from epviz.engine.transitions import ALL
from epviz.engine.values import freeze, same
from epviz.engine.view import Provenance
from epviz.io.formats.capture.settings import (
    MAX_SKIPS,
    MODEL_ACTIONS,
    NOTES,
    PLACE,
    STAMP,
    Mishap,
    Scalars,
)

Facts = list[dict[str, Any]]
"""What each piece of a true episode says beside its steps. Empty values may be left out."""


def _notes(settings: dict[str, Any], **own: Any) -> dict[str, Any]:
    """A copy of a file's settings, whose lists and dicts hold plain values."""
    notes = {**settings, **own}
    for name, value in settings.items():
        if type(value) in (dict, list):
            notes[name] = Scalars(value) if name == "config" else value.copy()
    return notes


def handed_on_chunk(settings: dict[str, Any], state: dict[str, Any]) -> Chunk:
    """One of RLlib's chunks, from its stored state, which is used up."""
    notes = {"mishaps": mishaps} if (mishaps := state.pop("mishaps", None)) else {}
    notes.update(zip(STAMP, state.pop("stamp", ()), strict=False))
    for time_map in state.get("env_t_to_agent_t", {}).values():
        if skips := time_map.pop("skips", 0):
            if skips > MAX_SKIPS:
                raise ValueError(f"a time map starts with {skips} skips")
            time_map["data"] = [SKIP] * skips + time_map["data"]
    chunk = from_rllib_state(state)
    set_provenance(chunk, Provenance.RLLIB_CUT)  # A runner hands on what it has cut.
    chunk.custom_data[NOTES] = _notes(settings, handed_on=True, **notes)
    return chunk


def true_episode(episode: Chunk, facts: Facts, settings: dict[str, Any]) -> Chunk:
    """Gives an episode its settings."""
    abandoned = any(piece.get("abandoned") for piece in facts)
    notes = _notes(settings, handed_on=False, abandoned=abandoned)
    notes.update(zip(STAMP, facts[0].get("stamp", ()), strict=False))
    notes.update(zip(PLACE, facts[0].get("place", ()), strict=False))
    mishaps = (mishap for piece in facts for mishap in piece.get("mishaps", ()))
    if distinct := {(str(why), int(start), int(stop)): None for why, start, stop in mishaps}:
        notes["mishaps"] = list(distinct)
    if raised := [piece["raised"] for piece in facts if "raised" in piece]:
        notes["raised"] = str(raised[-1])
    episode.custom_data[NOTES] = notes
    return episode


def roster_of(facts: Facts) -> Roster:
    roster = Roster({}, {}, {}, {})
    names = "agent_episode_ids", "modules", "observation_spaces", "action_spaces"
    for piece in facts:
        for known, name in zip(roster, names, strict=True):
            known.update(piece.get(name, ()))
    return roster


def violations_in(facts: Facts) -> list[Violation]:
    return [
        Violation(code, agent, env_t, text, freeze(data))
        for piece in facts
        for code, agent, env_t, text, data in piece.get("violations", ())
    ]


def missed_resets(facts: Facts) -> list[int]:
    """The env steps that RLlib took for resets."""
    mishaps = (mishap for piece in facts for mishap in piece.get("mishaps", ()))
    return [stop for why, _, stop in mishaps if why == Mishap.NOT_RESET]


def replayed(start: int, facts: Facts, steps: list[LoggedStep]) -> Chunk:
    """The true episode from env step `start` on, built step by step. It takes any steps."""
    roster, first = roster_of(facts), facts[0]
    if unreset := missed_resets(facts):
        _drop_false_endings(dict(enumerate(steps, start + 1 if start else 0)), unreset)
    opened = {agent: Open(*parts) for agent, parts in first.get("open", {}).items()}
    _settle_outputs(steps, opened, roster, "place" in first)
    multi_agent = bool(first.get("multi_agent"))
    return from_log(first["id"], roster, start, opened, steps, violations_in(facts), multi_agent)


def _drop_false_endings(steps: dict[int, LoggedStep], unreset: list[int]) -> None:
    """Around the env steps that RLlib took for resets, drops the flags that the env played past."""
    last_seen = {agent: env_t for env_t, step in steps.items() for agent in step.observations}
    for env_t in unreset:
        for flags in (steps[env_t].terminateds, steps[env_t].truncateds):
            for agent in [agent for agent in flags if last_seen.get(agent, env_t) > env_t]:
                del flags[agent]
    for step in list(steps.values())[:-1]:
        step.terminateds.pop(ALL, None)
        step.truncateds.pop(ALL, None)


def _settle_outputs(
    steps: list[LoggedStep], opened: dict[AgentID, Open], roster: Roster, by_agent: bool
) -> None:
    """Keeps the outputs that all of a module's actions have: random ones have none.

    A random action reaches the env unchanged, so it is its own model action. A wrapper does not
    know which agents share a model, so its outputs are settled `by_agent`.
    """
    taken = [(agent, *last.acted) for agent, last in opened.items() if last.acted]
    for step in steps:
        taken += ((a, action, step.outputs.setdefault(a, {})) for a, action in step.actions.items())
    by_module: dict[Any, list[tuple[Any, ...]]] = {}
    for act in taken:
        by_module.setdefault(act[0] if by_agent else roster.module_ids.get(act[0]), []).append(act)
    for acts in by_module.values():
        kept = set.intersection(*(set(outputs) for *_, outputs in acts)) - {MODEL_ACTIONS}
        if any(
            is_continuous(roster.action_spaces.get(agent))
            or not same(action, outputs[MODEL_ACTIONS])
            for agent, action, outputs in acts
            if MODEL_ACTIONS in outputs
        ):
            kept.add(MODEL_ACTIONS)
        for _, action, outputs in acts:
            outputs.setdefault(MODEL_ACTIONS, action)
            for key in outputs.keys() - kept:
                del outputs[key]


def is_continuous(space: Any) -> bool:
    """Whether RLlib may rescale or clip the actions of a space on their way to the env."""
    if isinstance(space, spaces.Dict):
        return any(map(is_continuous, space.values()))
    if isinstance(space, spaces.Tuple):
        return any(map(is_continuous, space))
    return isinstance(space, spaces.Box)
