"""The run as a whole: what is known of it so far, and what the user has chosen to see of it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.debugger.html.paging import Pages
from epviz.debugger.session.models import Models
from epviz.debugger.session.survey import Listener, Survey
from epviz.drawing.run_charts import CHARTS
from epviz.drawing.run_series import Binning, binning_of
from epviz.expressions import ExpressionError
from epviz.sources import Episodes, is_path
from epviz.tables.episode_list import Filter, Sort, kept_by, ranked
from epviz.tables.tally import Positions, RunFacts, Tally

FEW_EPISODES = 20


def opens_on_run(source: Any, episodes: Episodes) -> bool:
    """One episode that was picked out of a capture is no run."""
    if not len(episodes) or len(episodes) > FEW_EPISODES:
        return True
    is_captured = any(
        entry.is_truth for at in range(len(episodes)) for entry in episodes.entries(at)
    )
    return is_captured and (is_path(source) or len(episodes) > 1)


class Order(Sequence[int]):
    """The positions of the listed episodes. A long list is as quick to search as a short one."""

    def __init__(self, positions: Positions) -> None:
        self.positions = positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, at: Any) -> Any:
        return self.positions[at].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Order) and np.array_equal(self.positions, other.positions)

    def __contains__(self, episode: object) -> bool:
        return episode in self.positions

    def index(self, episode: Any, *_: Any) -> int:
        return int(np.flatnonzero(self.positions == episode)[0])


class Listed(NamedTuple):
    kept: NDArray[np.bool_]
    order: Order
    error: ExpressionError | None  # `where` fitted once, but the run has changed since.


class RunState:
    """Nothing is checked until `start`, and results arrive only in `catch_up`.

    Attributes:
        typed: What stands in the `where` box, and `refusal` why that is not in force.
        by: "module" or "agent". None lets the run decide.
        side: The column that worst and best go by. None lets the run decide.
    """

    def __init__(self, source: Any, episodes: Episodes, models: Models) -> None:
        self.source, self.episodes, self._models = source, episodes, models
        self.listener = Listener(threading.RLock(), lambda: None)
        self.following = False
        self.filter, self.sort, self.pages = Filter(), Sort(), Pages()
        self.typed, self.refusal = "", ""
        self.by: str | None = None
        self.side: str | None = None
        self.charts = list(CHARTS)
        self.survey: Survey | None = None
        self.known: RunFacts | None = None
        self._stopped: Survey | None = None
        self._tally, self._views = Tally(), models.version
        self._listed: tuple[Any, Listed] | None = None

    @property
    def facts(self) -> RunFacts:
        if self.known is None:
            self.known = Tally().facts(self.episodes)
        return self.known

    @property
    def binning(self) -> Binning:
        return binning_of(self.facts, self.by, self.filter.trial)

    # Checking

    def start(self, may_follow: bool = True) -> Survey:
        if self.survey is None:
            followed = self.source if self.following and may_follow else None
            work = self.episodes, self._tally, self._models.examiner(), self.listener
            self.survey, self._stopped = Survey(*work, followed, self._stopped), None
        return self.survey

    def stop(self) -> None:
        if self.survey is not None:
            self.survey.stop()
            self._stopped, self.survey = self.survey, None

    def follow(self, wanted: bool) -> None:
        if wanted and not is_path(self.source):
            raise ValueError("Only files can be followed, and these episodes are in memory.")
        self.stop()
        self.following = wanted

    def read_anew(self, episodes: Episodes) -> None:
        """What is known of the earlier reading stays on show until this one is summed up."""
        self.stop()
        self.episodes = episodes

    def catch_up(self) -> None:
        if self._views != self._models.version:  # The findings depend on them.
            self.stop()
            self._tally, self._views, self.known = Tally(), self._models.version, None
        if self.survey is not None and (facts := self.survey.facts) is not None:
            self.known, self.episodes = facts, facts.episodes

    @property
    def is_complete(self) -> bool:
        known = self.known
        return known is not None and known.episodes is self.episodes and known.is_complete

    # The list

    def choose(self, **changes: Any) -> None:
        """Changes the filter. It raises ExpressionError if that does not fit the run."""
        chosen = self.filter._replace(**changes)
        if error := self._list(chosen).error:
            raise error
        self.filter = chosen
        self.pages.pop("episodes", None)
        if "where" in changes:
            self.typed, self.refusal = chosen.where, ""

    def sort_by(self, sort: Sort) -> None:
        self.sort = sort
        self.pages.pop("episodes", None)

    @property
    def listed(self) -> Listed:
        return self._list(self.filter)

    def _list(self, chosen: Filter) -> Listed:
        facts, before = self.facts, self._listed
        if before is not None and before[0] == (facts, chosen, self.sort):
            return before[1]
        if before is not None and before[0][:2] == (facts, chosen):  # Only the sort is new.
            kept, _, error = before[1]
        else:
            try:
                kept, error = kept_by(facts, chosen), None
            except ExpressionError as refusal:
                kept, error = np.zeros(len(facts.episodes), bool), refusal
        order = ranked(facts, self.sort)
        listed = Listed(kept, Order(order if kept.all() else order[kept[order]]), error)
        self._listed = (facts, chosen, self.sort), listed
        return listed

    @property
    def is_arranged(self) -> bool:
        """Whether the list is filtered or sorted, and so depends on what checking finds."""
        return (self.filter, self.sort) != (Filter(), Sort())

    @property
    def order(self) -> Sequence[int]:
        """The list, as positions in `episodes`."""
        if not self.is_arranged:
            return range(len(self.episodes))
        order, earlier = self.listed.order, self.facts.episodes
        if earlier is self.episodes:
            return order
        positions = {id_: at for at, id_ in enumerate(self.episodes.ids)}
        moved = np.array([positions.get(id_, -1) for id_ in earlier.ids], np.intp)[order.positions]
        return Order(moved[moved >= 0])
