"""The density of one number of a continuous action, as a small picture."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from epviz.report.markup import tag

_WIDTH, _HEIGHT, _EDGE, _TOP, _FOOT = 300, 84, 24, 16, 68
_HALF_LETTER = 3.5  # In pixels, to keep a centred label within the picture.
_SIGMAS = 3.5
_SURE = 1 - 1e-9


class Bell(NamedTuple):
    """The action is `shift + scale * x`, where x is Gaussian, or the tanh of that if squashed."""

    mean: float
    std: float
    drawn: float
    is_squashed: bool
    shift: float
    scale: float
    low: float
    high: float

    def action(self, x: Any) -> Any:
        return self.shift + self.scale * (np.tanh(x) if self.is_squashed else x)

    def at(self, action: float) -> Bell:
        """The same bell, with the draw that gives an action."""
        x = (action - self.shift) / self.scale
        return self._replace(drawn=np.arctanh(np.clip(x, -_SURE, _SURE)) if self.is_squashed else x)

    def density(self, x: Any) -> Any:
        """Of the action that `x` gives."""
        bell = np.exp(-(((x - self.mean) / self.std) ** 2) / 2) / math.sqrt(2 * math.pi)
        return bell / (self.std * self.scale) * (np.cosh(x) ** 2 if self.is_squashed else 1)

    @property
    def outside(self) -> float:
        """The probability of an action beyond the bounds."""
        if self.is_squashed:
            return 0.0
        normal = NormalDist(self.action(self.mean), self.std * self.scale)
        return normal.cdf(self.low) + 1 - normal.cdf(self.high)


def density(bell: Bell, verb: str) -> Markup:
    """Blue within the bounds and amber beyond them, with a line at what was drawn."""
    x = bell.mean + bell.std * np.linspace(-_SIGMAS, _SIGMAS, 71)
    with np.errstate(all="ignore"):
        actions, heights = bell.action(x), bell.density(x)
    drawn = float(bell.action(bell.drawn))
    bounds = [bound for bound in (bell.low, bell.high) if abs(bound) < 1e30]
    left, right = min(actions[0], drawn, *bounds), max(actions[-1], drawn, *bounds)
    # Squashing piles the density up at the bounds, which must not flatten all the rest.
    top = min(heights.max(), 6 * np.median(heights)) if bell.is_squashed else heights.max()

    def px(action: Any) -> Any:
        return np.round(_EDGE + (action - left) / ((right - left) or 1) * (_WIDTH - 2 * _EDGE), 1)

    def area(kind: str, low: float, high: float) -> Markup:
        along = np.clip(actions, low, high)
        ys = _FOOT - (_FOOT - _TOP) * np.minimum(np.interp(along, actions, heights) / top, 1)
        corners = "L".join(f"{a} {y:.1f}" for a, y in zip(px(along), ys, strict=True))
        return tag("path", kind, d=f"M{px(along[0])} {_FOOT}L{corners}V{_FOOT}z")

    def rule(kind: str, action: float, text: str, y: int) -> Markup:
        at, half = float(px(action)), _HALF_LETTER * len(text)
        line = tag("line", kind, x1=at, x2=at, y1=_TOP - 2, y2=_FOOT + 2)
        return line + tag("text", kind, text, x=min(max(at, half), _WIDTH - half), y=y)

    parts = [
        area("epviz-beyond", -math.inf, bell.low) if actions[0] < bell.low else None,
        area("epviz-beyond", bell.high, math.inf) if actions[-1] > bell.high else None,
        area("epviz-within", bell.low, bell.high),
        tag("line", x1=_EDGE, x2=_WIDTH - _EDGE, y1=_FOOT, y2=_FOOT),
        (rule("epviz-bound", bound, f"{bound:.3g}", _HEIGHT - 2) for bound in bounds),
        rule("epviz-played", drawn, f"{verb} {drawn:.3g}", 10),
    ]
    size = {"width": _WIDTH, "height": _HEIGHT}
    return tag("svg", "epviz-density", parts, **size, role="img", aria_label="density")
