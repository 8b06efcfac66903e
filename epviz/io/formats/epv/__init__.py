"""The `.epv` format: its container, its encoding of values, and the episodes in it."""
