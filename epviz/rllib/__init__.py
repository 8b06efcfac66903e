"""Working with a live RLlib. Ray is imported only when a function needs it."""
