"""`check`, and the list that it returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from epviz.checks.examiner import Examiner
from epviz.checks.findings import Finding
from epviz.checks.rules import rules_of, warn_of_absent
from epviz.checks.scan import outcomes
from epviz.checks.suite import check_stops, codes_in
from epviz.checks.summary import RunSummary
from epviz.sources import episodes_of


class Findings(list[Finding]):
    """A list of findings.

    Attributes:
        not_seen: The stages that were not recorded, so that nothing is known about them.
        limits: Sentences on what else could not be checked.
    """

    not_seen: list[str]
    limits: list[str]


def check(
    source: Any,
    views: Any = None,
    *,
    rules: Mapping[str, Any] | None = None,
    ignore: Iterable[str] = (),
) -> Findings:
    """What is wrong or suspect in some episodes: by episode, and in each the worst first.

    What only the episodes together show comes last.

    An episode that is still running, a record that starts midway and ordinary turn-based play are
    no faults. Repeats of a finding for one agent in one episode are grouped. The list's
    `not_seen` names what the source does not show.

    Args:
        source: Anything that `epviz.show` takes. Chunks with one id are checked together.
        views: The policies' views, as for `epviz.input_dict`, to check the lookback against.
        rules: Checks of your own, by code. Each is a function of one agent's step, or text such as
            "reward < -10". A step for which it is true is an error.
        ignore: Codes of findings to leave out.

    Raises:
        LoadError: No file can be read. If only some cannot, a warning names them.
        ValueError: The views name a column or modules that an episode does not have, or a
            rule cannot be read or raises.
    """
    examiner = Examiner(views, rules=rules_of(rules))
    ignored, episodes = codes_in(ignore, examiner.rules), episodes_of(source)
    findings, summary = check_stops(episodes.stops), RunSummary()
    for outcome in outcomes(episodes, examiner):
        if outcome.error is not None:
            raise outcome.error
        findings += outcome.findings
        summary.add(outcome)
    findings += summary.conclude(episodes)
    warn_of_absent(summary.coverage)
    result = Findings(finding for finding in findings if finding.code not in ignored)
    result.not_seen, result.limits = summary.coverage.not_seen, summary.coverage.limits
    return result
