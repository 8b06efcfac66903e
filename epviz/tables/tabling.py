"""`table`, and the stream of rows behind it."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from epviz.checks.examiner import Examiner
from epviz.checks.scan import outcomes
from epviz.io.errors import LoadError
from epviz.io.formats.capture.folders import is_rotation
from epviz.io.progress import Progress
from epviz.sources import Episodes, capture_in, episodes_of
from epviz.tables.frames import MAX_EXTRA, Cells, Schema, cells_of, joined, size_of
from epviz.tables.outcome_rows import (
    AGENT_COLUMNS,
    EPISODE_COLUMNS,
    Record,
    agent_rows,
    episode_row,
)
from epviz.tables.step_rows import STEP_COLUMNS, StepRows
from epviz.wording import count, shorten

if TYPE_CHECKING:
    import pandas as pd

BATCH_CELLS = 500_000
ROWS_AT_ONCE = 64
_COLUMNS = {"episode": EPISODE_COLUMNS, "agent": AGENT_COLUMNS, "step": STEP_COLUMNS}


def table(
    source: Any,
    per: Literal["episode", "agent", "step"] = "episode",
    *,
    observations: bool | str | Iterable[str] = False,
) -> pd.DataFrame:
    """A run as a pandas DataFrame. What the source does not say is null.

    Scalar infos and model outputs are columns, such as "info/fuel" and "outputs/vf_preds".

    Args:
        source: Anything that `epviz.show` takes.
        per: What a row is: an episode, an agent in an episode, or one complete step of an agent.
        observations: For a table of steps. True adds columns for all leaves of the observations,
            and paths such as "pos" or ["pos", "radar/left"] for those alone.

    Raises:
        LoadError: No file can be read. If only some cannot, a warning names them.
    """
    rows = TableRows(per, observations)
    batches = list(rows.batches(episodes_of(source)))
    for sentence in rows.remarks():
        warnings.warn(sentence, stacklevel=2)
    return rows.schema.frame(batches)


class TableRows:
    """The rows of one table, in batches of bounded size.

    Attributes:
        schema: It fits all the batches that have been given so far.
        problems: Why some episodes have no rows, or no more than their id.
    """

    def __init__(self, per: str, observations: bool | str | Iterable[str] = False) -> None:
        if per not in _COLUMNS:
            raise ValueError(f"Expected 'episode', 'agent' or 'step' as `per`, got {per!r}.")
        if observations and per != "step":
            raise ValueError("Only a table of steps has observations. Ask for one per step.")
        self._per, self._steps = per, StepRows(_paths(observations))
        self.schema = Schema(_COLUMNS[per])
        self.problems: list[LoadError] = []
        self.size = 0
        self._stops: list[str] = []

    def batches(self, episodes: Episodes, progress: bool | None = False) -> Iterator[Cells]:
        self._stops = list(map(str, episodes.stops))
        parts: list[Cells] = []
        weight = 0
        for cells in self._by_episode(episodes, progress):
            parts.append(cells)
            self.size += size_of(cells)
            weight += sum(len(v) * getattr(v[0], "size", 1) for v in cells.values() if v)
            if weight >= BATCH_CELLS:
                yield self.schema.admit(joined(parts))
                parts, weight = [], 0
        if parts:
            yield self.schema.admit(joined(parts))
        if self.size and (missing := self._steps.missing):
            there = shorten(", ".join(map(repr, self._steps.leaves)), 300)
            hint = f"There are: {there}." if any(self._steps.leaves) else "They are not nested."
            raise ValueError(f"No observation has the leaf {missing[0]!r}. {hint}")

    @property
    def has_failed(self) -> bool:
        """Whether something could not be read. That a capture rotates meanwhile is no failure."""
        return not all(map(is_rotation, self.problems))

    def remarks(self) -> list[str]:
        """What the table lacks, in sentences."""
        said = self._stops[:3]
        if rest := self._stops[3:]:
            said.append(f"The capture stopped {count(len(rest), 'more time')}. `check` lists all.")
        if self.problems:
            episodes = count(len(self.problems), "episode")
            worst = min(self.problems, key=is_rotation)
            said.append(f"The table lacks what happened in {episodes}. {worst}")
        if left_out := self.schema.left_out:
            some = shorten(", ".join(map(repr, left_out)), 200)
            said.append(f"Columns beyond {MAX_EXTRA} extra ones were left out, such as {some}.")
        return said

    def _by_episode(self, episodes: Episodes, progress: bool | None) -> Iterator[Cells]:
        if self._per == "step":
            yield from self._of_steps(episodes, progress)
            return
        rows: list[Record] = []
        for outcome in outcomes(episodes, Examiner(digests=True), progress=progress):
            self.problems += [outcome.problem] if outcome.problem else []
            rows += agent_rows(outcome) if self._per == "agent" else [episode_row(outcome)]
            if len(rows) >= ROWS_AT_ONCE:
                yield cells_of(rows)
                rows = []
        if rows:
            yield cells_of(rows)

    def _of_steps(self, episodes: Episodes, progress: bool | None) -> Iterator[Cells]:
        total = len(episodes)
        with Progress(0, total, progress, f"Reading {count(total, 'episode')}") as bar:
            for at in range(total):
                try:
                    trial = episodes.trial_names.get(capture_in(episodes.entries(at)))
                    yield self._steps(episodes.record(at, rllib_chunks=False), trial)
                except LoadError as error:
                    self.problems.append(error)
                bar.reach(at + 1)


def _paths(observations: bool | str | Iterable[str]) -> bool | Collection[str]:
    if observations is None or isinstance(observations, bool):
        return bool(observations)
    given = [observations] if isinstance(observations, str | int) else observations
    return [str(path).removeprefix("observation/") for path in given]
