"""The debugger: its state as a plain object, and the widgets that show it."""

from epviz.debugger.debugger import Debugger, show

__all__ = ["Debugger", "show"]
