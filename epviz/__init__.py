"""epviz: a visual debugger for multi-agent RL episodes, and the episode engine beneath it."""

import importlib
from typing import TYPE_CHECKING, Any

from epviz import envs as envs
from epviz import testing as testing
from epviz.checks import Finding, check, diff
from epviz.drawing import timeline
from epviz.engine import (
    EpisodeError,
    InfiniteLookbackBuffer,
    MultiAgentEpisode,
    SingleAgentEpisode,
    concat,
)
from epviz.engine.episode import Episode as _Episode
from epviz.io import former_names as _former_names  # noqa: F401
from epviz.io.errors import LoadError
from epviz.io.formats.epv.epv_files import save
from epviz.io.loader import load
from epviz.live.recording import record
from epviz.report.stills import episode_html as _episode_html
from epviz.rllib.exchange import from_rllib, to_rllib
from epviz.rollouts.splitting import from_rollout
from epviz.tables.tabling import table
from epviz.views import ViewRequirement, input_dict, merge_view_requirements, train_batch
from epviz.views.advantages import advantages
from epviz.wrappers.capturing import capture

if TYPE_CHECKING:
    from epviz.debugger.live_widget import debug
    from epviz.debugger.widget import show

__all__ = [
    "EpisodeError",
    "Finding",
    "InfiniteLookbackBuffer",
    "LoadError",
    "MultiAgentEpisode",
    "SingleAgentEpisode",
    "ViewRequirement",
    "advantages",
    "capture",
    "check",
    "concat",
    "debug",
    "diff",
    "from_rllib",
    "from_rollout",
    "input_dict",
    "load",
    "merge_view_requirements",
    "record",
    "save",
    "show",
    "table",
    "timeline",
    "to_rllib",
    "train_batch",
]

_Episode._draw = _episode_html
vars(envs)["record"] = record  # It is offered there too, but builds on later layers.


def __getattr__(name: str) -> Any:
    if name == "show":  # The widgets take a second to import, so they wait until they are used.
        from epviz.debugger.widget import show

        return show
    if name == "debug":
        from epviz.debugger.live_widget import debug

        return debug
    if name == "course":
        return importlib.import_module("epviz.course")
    raise AttributeError(f"module 'epviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Completion offers what is public, and none of the packages behind it."""
    return sorted([*__all__, "course", "envs", "rllib", "sources", "testing"])
