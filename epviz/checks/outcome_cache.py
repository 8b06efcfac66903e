"""Which outcomes are kept between calls, and for whom they hold."""

from __future__ import annotations

import hashlib
import io
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from epviz.checks import suite
from epviz.checks.examiner import Examiner
from epviz.checks.model_inputs import is_old_stack
from epviz.checks.summary import Outcome
from epviz.io.cache import Label
from epviz.io.catalog import Entry
from epviz.io.surroundings import LookUps, still_hold, with_look_ups
from epviz.sources import Episodes
from epviz.views.view_sets import is_by_module, modules_of, views_for

AT_ONCE = 256
"""So many outcomes are fetched or stored together."""
UNSTORED_SECONDS = 5.0
"""The most work that is lost if the process is killed."""

Examined = tuple[Outcome, LookUps]


class OutcomeCache:
    """The outcomes of some episodes for one examiner. Leaving its block stores what is waiting.

    Trouble is never kept: it may pass, and its message names the files as they were named then.

    Attributes:
        examine: Checks an episode's entries, for `keep`. It is picklable.
    """

    def __init__(self, episodes: Episodes, examiner: Examiner) -> None:
        self._episodes, self._wants_digests = episodes, examiner.digests
        self._shelf = _shelf_of(examiner) if episodes.cache else None
        kept = examiner if self._shelf is None else replace(examiner, digests=True)
        self.examine: Callable[[list[Entry]], Examined] = partial(_examine, kept, examiner)
        self._waiting: list[tuple[Label, Examined]] = []
        self._stored_at = time.monotonic()

    def __enter__(self) -> OutcomeCache:
        return self

    def __exit__(self, *_: object) -> None:
        self._store()

    def each(self) -> Iterator[tuple[Label, Outcome | None]]:
        """Each episode's label, and its outcome if that is known."""
        episodes, shelf = self._episodes, self._shelf
        if shelf is None:
            yield from (((b"", 0), None) for _ in range(len(episodes)))
            return
        episodes.forget_lost(shelf)
        for start in range(0, len(episodes), AT_ONCE):
            labels = episodes.labels(range(start, start + AT_ONCE))
            for label, found in zip(labels, episodes.cache.get(shelf, labels), strict=True):
                holds = found is not None and (not found[1] or still_hold(found[1]))
                yield label, self._as_asked(found[0]) if holds else None

    def keep(self, label: Label, examined: Examined) -> Outcome:
        outcome = examined[0]
        if self._shelf is not None and outcome.digest is not None and outcome.misfit is None:
            self._waiting.append((label, examined))
        if len(self._waiting) >= AT_ONCE or time.monotonic() > self._stored_at + UNSTORED_SECONDS:
            self._store()
        return self._as_asked(outcome)

    def _as_asked(self, outcome: Outcome) -> Outcome:
        return outcome if self._wants_digests else outcome._replace(digest=None)

    def _store(self) -> None:
        waiting, self._waiting, self._stored_at = self._waiting, [], time.monotonic()
        if self._shelf is not None:
            self._episodes.cache.put(self._shelf, waiting)


def _examine(kept: Examiner, asked: Examiner, entries: list[Entry]) -> Examined:
    """A digest that nobody has asked for must not be what an episode fails on."""
    outcome, noted = with_look_ups(kept, entries)
    if outcome.problem is not None and kept.digests != asked.digests:
        outcome = asked(entries)
    return outcome, noted


def _shelf_of(examiner: Examiner) -> str | None:
    """A name for all that goes into an outcome beside the episode. Users' functions have none."""
    if examiner.rules or examiner.views_of is not None:
        return None
    checks = [(check.codes, check.run.__qualname__) for check in suite.CHECKS]
    checks += [(kind.codes, kind.__qualname__) for kind in suite.RUN_CHECKS]
    settings = vars(examiner) | {"digests": True}
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # Equal values then give equal bytes, whichever objects they share.
    try:
        pickler.dump((checks, settings | {"views": _merged(examiner.views)}))
    except Exception:  # Checking says what is wrong with the views.
        return None
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:16]


def _merged(views: Any) -> Any:
    """What checks see of the views. Of the policy or model that has them, that is its kind."""
    given = modules_of(views) or views if is_by_module(views) else {None: views}
    return is_by_module(views), [
        (module, owner is None, is_old_stack(owner), views_for(views, module))
        for module, owner in given.items()
    ]
