"""Recording Gymnasium, PettingZoo and RLlib-style envs."""

from epviz.envs import examples as examples
from epviz.envs.playthrough import record

__all__ = ["record"]
