"""The list of all checks, and running it on an episode."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from epviz.checks import (
    buffered,
    carry_over,
    causes,
    fidelity,
    learning,
    masked_actions,
    model_inputs,
    modules,
    monotony,
    payloads,
    repeats,
    resets,
    rewards,
    runners,
    structure,
    time_limits,
    trained_steps,
    violations,
)
from epviz.checks.across import RunCheck
from epviz.checks.findings import Check, Evidence, Finding, Report, worst_first
from epviz.engine.chunks import Chunks
from epviz.engine.errors import AgentID
from epviz.engine.view import ChunkView
from epviz.io.catalog import Stop
from epviz.io.trained import Trained
from epviz.sources import EpisodeRecord
from epviz.trainers.matches import Pairing
from epviz.views.inputs import modules_in
from epviz.views.view_sets import ViewSet, require_known_modules, views_if_given

# Causes come before their symptoms, since a check may keep quiet about what is reported already.
CHECKS: list[Check] = [
    runners.mishaps,
    violations.set_aside,
    masked_actions.forbidden,
    violations.progress,
    rewards.accounts,
    fidelity.against_the_truth,
    violations.endings,
    rewards.counted_twice,
    structure.edges,
    structure.columns,
    payloads.values,
    buffered.against_the_buffer,
    model_inputs.lookback,
    model_inputs.acting_and_training,
    trained_steps.as_sampled,
]
RUN_CHECKS: list[type[RunCheck]] = [
    resets.Resets,
    monotony.Monotony,
    repeats.Repeats,
    time_limits.TimeLimits,
    modules.Modules,
    carry_over.CarriedStates,
    carry_over.CarriedAdvantages,
    learning.LogProbabilities,
    learning.ClippedValues,
    causes.Causes,
]


def known_codes() -> set[str]:
    """Those of the checks, that of a whole capture, and that of running RLlib in `what_if`."""
    codes = [check.codes for check in CHECKS] + [kind.codes for kind in RUN_CHECKS]
    return {"capture-stopped", "rllib-exception"}.union(*codes)


def codes_in(ignore: Iterable[str], own: Iterable[str] = ()) -> frozenset[str]:
    """What a user has asked to ignore: one code or several, ours or of their `own` rules."""
    codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
    if unknown := codes.difference(known_codes(), own):
        raise ValueError(
            f"Expected codes of findings in `ignore`, got {sorted(unknown, key=repr)}. The "
            f"codes are {', '.join(sorted(known_codes()))}."
        )
    return codes


def check_stops(stops: Iterable[Stop]) -> list[Finding]:
    """The findings about a capture as a whole. Each names the last episode before the hole."""
    found = []
    for stop in stops:
        fix = "Capture into a folder that can be written, on a disk with room."
        if stop.is_full:
            fix = "Pass `capture` a new folder, a higher max_bytes, or a higher `every`."
        where = stop.last_episode, None, 0
        found.append(Finding("capture-stopped", "error", *where, str(stop), fix, _cause=fix))
    return found


def notes_on(record: EpisodeRecord) -> tuple[Any, ...]:
    """What each of `RUN_CHECKS` needs of an episode. Their `chunks` are the best record of it."""
    if record.pairing and not record.is_captured:  # The capture may have these very steps too.
        return (None,) * len(RUN_CHECKS)
    episode = Evidence(tuple(map(ChunkView, record.truth)), (), {}, None, record.trained)
    return tuple(kind.note(episode) for kind in RUN_CHECKS)


def check_record(record: EpisodeRecord, views: Any = None) -> list[Finding]:
    """What happened to an episode, and then what else cutting or slicing it has caused."""
    # A buffer's chunks are as a trainer stores them, so the checks of RLlib's do not apply.
    rllibs, seen = () if record.pairing else record.handed_on, (record.trained, record.pairing)
    if record.own is record.truth:
        return check_episode(record.truth, rllibs, views, None, *seen)
    charged: set[tuple[AgentID, int]] = set()
    found = check_episode(record.truth, rllibs, views, charged, *seen)
    known = {(f.code, f.agent_id, env_t) for f in found for env_t in f.env_ts}
    caused = check_episode(record.own, (), views, charged)
    found += (f for f in caused if (f.code, f.agent_id, f.env_t) not in known)
    return worst_first(found)


def check_episode(
    own: Chunks,
    handed_on: Chunks = (),
    views: Any = None,
    charged: set[tuple[AgentID, int]] | None = None,
    trained: Sequence[Trained] = (),
    pairing: Pairing | None = None,
) -> list[Finding]:
    """The findings of one episode, from its chunks in order.

    With `handed_on`, the chunks that RLlib made of it, `own` is the truth to hold them against.
    """
    chunks, truth = (handed_on, own) if handed_on else (own, ())
    seen, true = tuple(map(ChunkView, chunks)), tuple(map(ChunkView, truth))
    by_module = views_by_module(views, own, chunks)
    episode = Evidence(seen, true, by_module, views, trained, pairing)
    report = Report(own[0].id_, charged)
    for check in CHECKS:
        check.run(episode, report)
    return report.findings()


def views_by_module(views: Any, own: Chunks, chunks: Chunks) -> dict[Any, ViewSet]:
    """The merged views of each module in `chunks` that has any."""
    if views is None:
        return {}
    require_known_modules(views, modules_in(own))
    found = {module_id: views_if_given(views, module_id) for module_id in modules_in(chunks)}
    return {module_id: merged for module_id, merged in found.items() if merged}
