"""Working with a live RLlib. Ray is imported only when a function needs it."""

from epviz.rllib.capturing import capture

__all__ = ["capture"]
