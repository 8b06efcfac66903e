"""Recording Gymnasium, PettingZoo and RLlib-style envs."""

from epviz.envs import examples as examples
from epviz.envs.recording import record

__all__ = ["record"]
