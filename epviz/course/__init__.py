"""What the lessons use: a sandbox to write episodes in, and the checker of their exercises."""

from epviz.course.checker import answer
from epviz.course.playground import sandbox

__all__ = ["answer", "sandbox"]
