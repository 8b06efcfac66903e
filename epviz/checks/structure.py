"""Checks of a record's form: its chunks' edges and its columns."""

from __future__ import annotations

from itertools import pairwise

from epviz.checks.findings import (
    AFTER_WARM_UP,
    ONE_COPY,
    Evidence,
    Report,
    finds,
    is_out_of_step,
    is_without_rllib,
)
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, ChunkView, agents_in, lives_of
from epviz.wording import named, sentence

# What makes an agent's chunks disagree, and has a finding of its own.
_CAUSES = ("lost-transition", "lost-bootstrap", "changed-observation", "changed-action")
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
            if not report.has_at("discarded-steps", reached):
                report.add("chunk-gap", "error", None, reached, message, fix)
        elif right.start < reached:
            until = min(reached, right.stop)
            message = f"The env steps from {right.start} to {until} are there more than once."
            report.add("duplicate-chunk", "warning", None, right.start, message, ONE_COPY)
        elif left.stop == right.start:
            for agent in agents_in((left, right)):
                why = left.mismatch(right, agent)
                if why and not _is_explained(report, agent, left, right):
                    message = f"The chunks disagree about {named(agent)} where they meet: {why}."
                    sliced = left.provenance.sliced_by_rllib or right.provenance.sliced_by_rllib
                    cause = "sliced by RLlib" if sliced else "edited"
                    fix = _DISAGREEMENTS[cause]
                    report.add("chunk-gap", "warning", agent, left.stop, message, fix, cause=cause)
        reached = max(reached, right.stop)


def _is_explained(report: Report, agent: AgentID, left: ChunkView, right: ChunkView) -> bool:
    if is_out_of_step(report) or any(report.has(code, agent) for code in _CAUSES):
        return True
    # Each sample of a runner has its own outputs: none if it acts at random, fewer if greedily.
    outputs = {frozenset(life.output_names) for life in lives_of(agent, (left, right))}
    return right.provenance.cut_by_rllib and len(outputs) > 1


@finds("ragged-columns")
def columns(episode: Evidence, report: Report) -> None:
    first_of: dict[object, AgentView] = {}
    for chunk in episode.chunks:
        if chunk.provenance.cut_by_rllib:
            first_of = {}  # Another sample, which may act in another way and go into another batch.
        for life in chunk.agents.values():
            other = first_of.setdefault(life.module_id, life) if life.steps else life
            if other.id != life.id and life.output_names != other.output_names:
                _other_outputs(report, other, life)


def _other_outputs(report: Report, other: AgentView, life: AgentView) -> None:
    bare = next((one for one in (life, other) if not one.outputs), None)
    who = "A trainer" if is_without_rllib(life.episode) else "RLlib"
    keys = sorted(map(str, life.outputs.keys() ^ other.outputs.keys()))
    message = (
        f"Agents {other.id!r} and {life.id!r} share the module {life.module_id!r}, but only one of "
        f"them has {keys}. {who} would build columns of unequal length."
    )
    fix, cause = "Record the same extra outputs for both, or give them modules of their own.", ""
    if not life.chunk.provenance.by_rllib and not is_without_rllib(life.episode):
        fix += " To do so in epviz.record, pass agent_to_module_mapping_fn."
    if bare and bare.chunk.provenance.cut_by_rllib and bare.crossing is not None:
        life, fix, cause = bare, AFTER_WARM_UP, "random actions"
        message = (
            f"{sentence(named(life.id))} lacks {keys} for an action that it took before the cut at "
            f"env step {life.chunk.start}, as a random action does. The other agents of the module "
            f"{life.module_id!r} have them, so RLlib would build columns of unequal length."
        )
    env_t = life.env_t(life.steps.start)
    report.add("ragged-columns", "error", life.id, env_t, message, fix, "agents", cause)
