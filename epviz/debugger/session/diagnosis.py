"""The findings and differences of what the debugger shows, computed once for each set of chunks."""

from __future__ import annotations

from epviz.checks.coverage import Coverage, coverage_of
from epviz.checks.differences import Difference, diff_chunks
from epviz.checks.findings import Finding
from epviz.checks.suite import check_record
from epviz.debugger.session.models import Models
from epviz.debugger.session.state import State
from epviz.drawing.lanes import Flag, Lanes, flags_of

MAX_UNASKED = 200_000
"""Beyond so many transitions an episode is checked only on request, so that it opens at once."""
MAX_DIFFERENCES = 5000


class Diagnosis:
    """`findings` is None while they have not been computed, and `error` says if that failed."""

    def __init__(self, models: Models, rtol: float = 1e-6, atol: float = 1e-9) -> None:
        self._models, self._tolerance = models, (rtol, atol)
        self._key: tuple[Lanes, int, int] | None = None
        self.max_unasked = MAX_UNASKED
        self.findings: list[Finding] | None = None
        self.coverage = Coverage()
        self.differences: list[Difference] = []
        self.flags: tuple[Flag, ...] = ()
        self.error: Exception | None = None

    def update(self, state: State, asked: bool = False) -> None:
        lanes = state.lanes
        key = lanes, self._models.version, self.max_unasked
        if key == self._key and (self.findings is not None or not asked):
            return
        is_new = self._key is None or self._key[0] is not lanes or self.error is not None
        self.findings, self.error = None, None
        beneath = lanes.beneath
        try:
            record = state.record()
            self.coverage = coverage_of(record)
            if is_new:
                self.differences = []
                if beneath.is_another:
                    found = diff_chunks(
                        lanes.own, beneath.chunks, *self._tolerance, limit=MAX_DIFFERENCES
                    )
                    self.differences = list(filter(state.counts, found))
            if beneath.findings is not None:
                self.findings = list(beneath.findings)
            elif asked or sum(chunk.agent_steps() for chunk in record.truth) <= self.max_unasked:
                self.findings = check_record(record, self._models.named_views(record.truth))
        except Exception as error:  # Odd data must not take the timeline down.
            self.error = error
        differ = (
            Flag(d.agent_id, d.env_t, "difference", d.leaf, "differs") for d in self.differences
        )
        self._key, self.flags = key, (*flags_of(self.findings or ()), *differ)

    def require(self, state: State) -> None:
        """Checks the chunks however long they are, and raises if that fails."""
        self.update(state, asked=True)
        if self.error is not None:
            raise self.error
