"""Recording Gymnasium, PettingZoo and RLlib-style envs."""
