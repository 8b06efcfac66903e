"""Checks of a record's form: its chunks' edges and its columns."""

from __future__ import annotations

from itertools import pairwise

from epviz.checks.findings import (
    ONE_COPY,
    Evidence,
    Report,
    finds,
    is_rllibs,
)
from epviz.engine.view import agents_in
from epviz.wording import named

_DISAGREEMENTS = {
    "edited": "Edit an episode before it is cut, or edit both chunks alike.",
    "sliced by RLlib": "RLlib's own slices cause this, as when it shares a batch among Learners: "
    "use config.learners(num_learners=1), and slice its chunks only after epviz.from_rllib.",
}


@finds("chunk-gap", "duplicate-chunk")
def edges(episode: Evidence, report: Report) -> None:
    chunks = [chunk for chunk in episode.chunks if len(chunk)]
    reached = chunks[0].stop if chunks else 0
    for left, right in pairwise(chunks):
        if right.start > reached:
            message = f"No chunk holds the env steps from {reached} to {right.start}."
            fix = "Pass all chunks of the episode, with the file that holds these steps."
            report.add("chunk-gap", "error", None, reached, message, fix)
        elif right.start < reached:
            until = min(reached, right.stop)
            message = f"The env steps from {right.start} to {until} are there more than once."
            report.add("duplicate-chunk", "warning", None, right.start, message, ONE_COPY)
        elif left.stop == right.start:
            for agent in agents_in((left, right)):
                why = left.mismatch(right, agent)
                if why and not report.has("lost-transition", agent):
                    message = f"The chunks disagree about {named(agent)} where they meet: {why}."
                    cause = "sliced by RLlib" if is_rllibs(left) or is_rllibs(right) else "edited"
                    fix = _DISAGREEMENTS[cause]
                    report.add("chunk-gap", "warning", agent, left.stop, message, fix, cause=cause)
        reached = max(reached, right.stop)


@finds("ragged-columns")
def columns(episode: Evidence, report: Report) -> None:
    first_of: dict[object, tuple[object, set[str]]] = {}
    for life in (life for chunk in episode.chunks for life in chunk.agents.values() if life.steps):
        own = set(life.outputs)
        other, keys = first_of.setdefault(life.module_id, (life.id, own))
        if keys != own:
            message = (
                f"Agents {other!r} and {life.id!r} share the module {life.module_id!r}, but only "
                f"one of them has {sorted(map(str, keys ^ own))}. "
                "RLlib would build columns of unequal length."
            )
            fix = "Record the same extra outputs for both, or give them modules of their own."
            env_t = life.env_t(life.steps.start)
            report.add("ragged-columns", "error", life.id, env_t, message, fix, "agents")
