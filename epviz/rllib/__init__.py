"""Working with a live RLlib. Ray is imported only when a function needs it."""

from epviz.rllib.capturing import capture
from epviz.rllib.checkpoints import policy
from epviz.rllib.replaying import what_if

__all__ = ["capture", "policy", "what_if"]
