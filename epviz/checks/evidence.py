"""What every check gets, and what makes a function a check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from epviz.checks.findings import Report
from epviz.engine.view import ChunkView
from epviz.io.formats.capture import CaptureSettings
from epviz.views.view_sets import ViewSet


class Evidence(NamedTuple):
    """All that is known of one episode. Chunks are in order of their starts."""

    chunks: Sequence[ChunkView]  # As training gets them.
    truth: Sequence[ChunkView]  # What the env did, if RLlib made `chunks` of it. Else empty.
    views: Mapping[Any, ViewSet]  # The merged views of each module that has any.
    given_views: Any  # As the user passed them.
    settings: CaptureSettings

    @property
    def own(self) -> Sequence[ChunkView]:
        """The best record of what the env did."""
        return self.truth or self.chunks


class Check(NamedTuple):
    codes: tuple[str, ...]
    run: Callable[[Evidence, Report], None]


def finds(*codes: str) -> Callable[[Callable[[Evidence, Report], None]], Check]:
    """Makes a check of a function that adds findings with these codes to a report."""
    return partial(Check, codes)


def is_rllibs(chunk: ChunkView) -> bool:
    """Whether a loss at the chunk's edge is put down to RLlib."""
    return chunk.inferred or chunk.provenance.replayed
