"""The findings and differences of what the debugger shows, computed once for each set of chunks."""

from __future__ import annotations

from collections.abc import Iterator

from epviz.checks.differences import Difference, diff_chunks
from epviz.checks.findings import Finding
from epviz.checks.suite import check_episode
from epviz.debugger.session.models import Models
from epviz.drawing.lanes import Flag, Lanes
from epviz.engine.chunks import Chunks
from epviz.report.page import flags_of
from epviz.sources import Episodes

MAX_UNASKED = 200_000
"""Beyond so many transitions an episode is checked only on request, so that it opens at once."""
MAX_DIFFERENCES = 5000


class Diagnosis:
    """`findings` is None while they have not been computed, and `error` says if that failed."""

    def __init__(self, models: Models, rtol: float = 1e-6, atol: float = 1e-9) -> None:
        self._models, self._tolerance = models, (rtol, atol)
        self._key: tuple[Lanes, int] | None = None
        self.findings: list[Finding] | None = None
        self.differences: list[Difference] = []
        self.flags: tuple[Flag, ...] = ()
        self.error: Exception | None = None

    def update(self, lanes: Lanes, asked: bool = False) -> None:
        key = lanes, self._models.version
        if key == self._key and (self.findings is not None or not asked):
            return
        self.findings, self.error = None, None
        beneath = lanes.beneath
        try:
            if self._key is None or self._key[0] is not lanes:
                self.differences = []
                if beneath.is_another:
                    self.differences = diff_chunks(
                        lanes.own, beneath.chunks, *self._tolerance, limit=MAX_DIFFERENCES
                    )
            if beneath.findings is not None:
                self.findings = list(beneath.findings)
            elif asked or sum(chunk.agent_steps() for chunk in lanes.own) <= MAX_UNASKED:
                handed_on = () if beneath.is_another else beneath.chunks
                self.findings = self._check(lanes.own, handed_on)
        except Exception as error:  # Odd data must not take the timeline down.
            self.error = error
        self._key, self.flags = key, self._flags()

    def require(self, lanes: Lanes) -> None:
        """Checks the chunks however long they are, and raises if that fails."""
        self.update(lanes, asked=True)
        if self.error is not None:
            raise self.error

    def _check(self, own: Chunks, handed_on: Chunks) -> list[Finding]:
        return check_episode(own, handed_on, self._models.named_views(own))

    def _flags(self) -> tuple[Flag, ...]:
        flags = flags_of(self.findings or ())
        flags += (
            Flag(d.agent_id, d.env_t, "difference", d.leaf, "differs") for d in self.differences
        )
        return tuple(flags)

    def counts(self, episodes: Episodes) -> Iterator[tuple[int, int]]:
        """The errors and other findings of each episode. Being unreadable is an error."""
        for index in range(len(episodes)):
            try:
                found = self._check(episodes[index], episodes.handed_on(index))
                errors = sum(finding.severity == "error" for finding in found)
                yield errors, len(found) - errors
            except ValueError:
                yield 1, 0
