"""Pickles, read as data: opcodes -> inert values -> episodes. Nothing in a file is ever run."""
