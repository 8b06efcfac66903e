"""Arrays of `[T, envs, ...]`, as any trainer has them, split into episodes."""
