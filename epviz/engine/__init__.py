"""The episode engine: tracks, windows and RLlib's episode classes on top of them."""

from epviz.engine.buffer import InfiniteLookbackBuffer
from epviz.engine.episode import concat
from epviz.engine.errors import EpisodeError, Violation
from epviz.engine.multi_agent import MultiAgentEpisode
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.track import Hanging

__all__ = [
    "EpisodeError",
    "Hanging",
    "InfiniteLookbackBuffer",
    "MultiAgentEpisode",
    "SingleAgentEpisode",
    "Violation",
    "concat",
]
