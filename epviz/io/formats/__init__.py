"""The kinds of file that hold episodes."""
