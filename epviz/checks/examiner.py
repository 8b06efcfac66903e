"""What is done with one episode of a run: reading it, checking it, and summing it up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from epviz.checks.coverage import coverage_of, rotated_away
from epviz.checks.digest import digest_of, stamp_of
from epviz.checks.fed_steps import FedSteps, env_steps_in
from epviz.checks.findings import worst_first
from epviz.checks.rules import RuleError, Rules, broken_rules, names_sought
from epviz.checks.suite import check_record, notes_on
from epviz.checks.summary import Outcome
from epviz.engine.chunks import Chunks
from epviz.io.catalog import Entry
from epviz.io.errors import LoadError, bare
from epviz.io.formats.capture.folders import is_rotation
from epviz.sources import capture_in, record_of


@dataclass(frozen=True)
class Examiner:
    """Gives the outcome of an episode's entries. Only the failure of a rule is raised.

    An episode that cannot be read whole is left out, since the rest would seem to have a gap. So is
    one that makes a check fail. One that the views do not fit is checked without them.

    Attributes:
        views_of: Gives the views for an episode's chunks, in place of `views`.
        digests: Whether an outcome has the episode's `digest` too.
    """

    views: Any = None
    views_of: Callable[[Chunks], Any] | None = None
    rules: Rules = field(default_factory=dict)
    digests: bool = False

    def __call__(self, entries: list[Entry]) -> Outcome:
        try:
            return self._outcome(entries)
        except RuleError:
            raise
        except LoadError as error:
            if is_rotation(error):  # That limits what was seen, and is no failure.
                return Outcome(entries[0].episode_id, coverage=rotated_away(), problem=bare(error))
            return Outcome(entries[0].episode_id, problem=bare(error), error=error)
        except Exception as error:  # One odd episode must not cost the report on all the others.
            id_ = entries[0].episode_id
            cause = f"episode {id_!r} cannot be checked ({type(error).__name__}: {error!s:.300})."
            return Outcome(id_, problem=LoadError(entries[0].source or id_, cause), error=error)

    def _outcome(self, entries: list[Entry]) -> Outcome:
        record, misfit = record_of(entries), None
        own = record.own
        try:
            findings = check_record(record, self.views_of(own) if self.views_of else self.views)
        except ValueError as error:  # The second try raises too, unless the views are to blame.
            findings, misfit = check_record(record, None), error
        coverage = coverage_of(record)
        if self.rules:
            findings = worst_first([*findings, *broken_rules(own, self.rules)])
            coverage.add(names_sought(self.rules.values()))
        has_rllibs = record.is_captured and not coverage.is_of_other_trainer
        return Outcome(
            entries[0].episode_id,
            findings,
            chunks=len(record.handed_on if has_rllibs else own),
            env_steps=env_steps_in((chunk.env_t_started, chunk.env_t) for chunk in own),
            coverage=coverage,
            misfit=None if misfit is None else str(misfit),
            error=misfit,
            stamp=stamp_of(own),
            digest=digest_of(own, FedSteps(record)) if self.digests else None,
            notes=notes_on(record),
            capture=capture_in(entries),
        )
