"""A trainer's `[T, envs, ...]` arrays as episodes."""
