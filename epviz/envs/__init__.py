"""Stepping Gymnasium, PettingZoo and RLlib-style envs."""

from epviz.envs import examples as examples
