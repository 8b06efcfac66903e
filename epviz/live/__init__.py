"""Playing an env until a breakpoint, one step at a time, and again from an earlier step."""
