"""The list of all checks, and running it on an episode."""

from __future__ import annotations

from typing import Any

from epviz.checks import model_inputs, payloads, rewards, runners, structure, violations
from epviz.checks.findings import Check, Evidence, Finding, Report
from epviz.engine.chunks import Chunks
from epviz.engine.view import ChunkView
from epviz.io.formats.capture import settings_of
from epviz.views.inputs import modules_in
from epviz.views.view_sets import ViewSet, require_known_modules, views_if_given

# Causes come before their symptoms, since a check may keep quiet about what is reported already.
CHECKS: list[Check] = [
    runners.mishaps,
    violations.set_aside,
    violations.endings,
    rewards.accounts,
    rewards.counted_twice,
    structure.edges,
    structure.columns,
    payloads.values,
    model_inputs.lookback,
    model_inputs.acting_and_training,
]


def known_codes() -> set[str]:
    """Those of the checks, and the one that only running RLlib in `what_if` can give."""
    return {code for check in CHECKS for code in check.codes} | {"rllib-exception"}


def check_episode(own: Chunks, handed_on: Chunks = (), views: Any = None) -> list[Finding]:
    """The findings of one episode, from its chunks in order.

    With `handed_on`, the chunks that RLlib made of it, `own` is the truth to hold them against.
    """
    chunks, truth = (handed_on, own) if handed_on else (own, ())
    seen, true = tuple(map(ChunkView, chunks)), tuple(map(ChunkView, truth))
    by_module = _views_by_module(views, own, chunks)
    episode = Evidence(seen, true, by_module, views, settings_of(chunks[0]))
    report = Report(own[0].id_)
    for check in CHECKS:
        check.run(episode, report)
    return report.findings()


def _views_by_module(views: Any, own: Chunks, chunks: Chunks) -> dict[Any, ViewSet]:
    """The merged views of each module in `chunks` that has any."""
    if views is None:
        return {}
    require_known_modules(views, modules_in(own))
    found = {module_id: views_if_given(views, module_id) for module_id in modules_in(chunks)}
    return {module_id: merged for module_id, merged in found.items() if merged}
