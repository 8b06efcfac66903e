"""epviz: a visual debugger for multi-agent RL episodes, and the episode engine beneath it."""

import importlib
from typing import TYPE_CHECKING, Any

from epviz import testing as testing
from epviz.checks import Finding, check, diff
from epviz.engine import (
    EpisodeError,
    InfiniteLookbackBuffer,
    MultiAgentEpisode,
    SingleAgentEpisode,
    concat,
)
from epviz.engine.episode import Episode as _Episode
from epviz.envs import record
from epviz.io.epv import save
from epviz.io.errors import LoadError
from epviz.io.loading import load
from epviz.rllib.convert import from_rllib, to_rllib
from epviz.timeline import timeline
from epviz.timeline.stills import episode_html as _episode_html
from epviz.views import ViewRequirement, input_dict, merge_view_requirements, train_batch

if TYPE_CHECKING:
    from epviz.widgets import show

__all__ = [
    "EpisodeError",
    "Finding",
    "InfiniteLookbackBuffer",
    "LoadError",
    "MultiAgentEpisode",
    "SingleAgentEpisode",
    "ViewRequirement",
    "check",
    "concat",
    "diff",
    "from_rllib",
    "input_dict",
    "load",
    "merge_view_requirements",
    "record",
    "save",
    "show",
    "timeline",
    "to_rllib",
    "train_batch",
]

_Episode._draw = _episode_html


def __getattr__(name: str) -> Any:
    if name == "show":  # The widgets take a second to import, so they wait until they are used.
        from epviz.widgets import show

        return show
    if name == "course":
        return importlib.import_module("epviz.course")
    raise AttributeError(f"module 'epviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Completion offers what is public, and none of the packages behind it."""
    return sorted([*__all__, "course", "envs", "rllib", "sources", "testing"])
