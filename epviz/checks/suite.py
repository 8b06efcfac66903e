"""`check`: all checks, an episode at a time."""

from __future__ import annotations

from typing import Any

from epviz.checks import history, model_inputs, payloads, rewards, structure
from epviz.checks.findings import Finding, Report
from epviz.engine.chunks import Chunks
from epviz.sources import episodes_of
from epviz.views.inputs import modules_in
from epviz.views.view_sets import ViewSet, require_known_modules, views_if_given


def check(source: Any, views: Any = None) -> list[Finding]:
    """What is wrong or suspect in some episodes: by episode, and in each the worst first.

    An episode that is still running, a record that starts midway and ordinary turn-based play are
    no faults. Repeats of a finding for one agent in one episode are grouped.

    Args:
        source: Anything that `epviz.show` takes. Chunks with one id are checked together.
        views: The policies' views, as for `epviz.input_dict`, to check the lookback against.

    Raises:
        LoadError: No file can be read. If only some cannot, a warning names them.
        ValueError: The views name a column or modules that an episode does not have.
    """
    episodes = episodes_of(source)
    return [
        finding
        for index, chunks in enumerate(episodes)
        for finding in check_episode(chunks, episodes.handed_on(index), views)
    ]


def check_episode(own: Chunks, handed_on: Chunks = (), views: Any = None) -> list[Finding]:
    """The findings of one episode, from its chunks in order.

    With `handed_on`, the chunks that RLlib made of it, `own` is the truth to hold them against.
    """
    chunks, truth = (handed_on, own) if handed_on else (own, ())
    by_module = _views_by_module(views, own, chunks)
    report = Report(own[0].id_)
    structure.violations(report, [*own, *handed_on])
    structure.endings(report, own)
    rewards.check(report, chunks, truth)
    structure.edges(report, chunks)
    structure.columns(report, chunks)
    payloads.check(report, own)
    history.check(report, chunks, truth, by_module)
    model_inputs.check(report, chunks, truth, by_module, views)
    return report.findings()


def _views_by_module(views: Any, own: Chunks, chunks: Chunks) -> dict[Any, ViewSet]:
    """The merged views of each module in `chunks` that has any."""
    if views is None:
        return {}
    require_known_modules(views, modules_in(own))
    found = {module_id: views_if_given(views, module_id) for module_id in modules_in(chunks)}
    return {module_id: merged for module_id, merged in found.items() if merged}
