"""The key under a timeline. It lists a rare mark only if the picture has one."""

from __future__ import annotations

from epviz.drawing.labels import text_width
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import Layout
from epviz.drawing.marks import Marks
from epviz.drawing.theme import Palette


def legend_of(lanes: Lanes, layout: Layout, marks: Marks, colours: Palette) -> list[str]:
    """The legend's lines, as many as the width needs."""
    inferred = [chunk._window.inferred for chunk in lanes.chunks]
    rewards = [("▲", colours.green), ("▼", colours.red)]
    if layout.bin_steps:
        bins = f"share of steps observed, in bins of {layout.bin_steps:,}"
        items = [
            ([("■", colours.faded), ("■", colours.blue)], bins),
            (rewards, "reward in the bin"),
        ]
    else:
        items = [
            ([("●", colours.blue)], "observation (agent step)"),
            ([("━", colours.blue)], "transition"),
            ([("S", colours.muted)], "skipped (SKIP_ENV_TS_TAG)"),
            (rewards, "reward" if all(inferred) else "reward, when paid"),
        ]
    items += [
        ([("╍╍", colours.amber)], "hanging"),
        ([("▨", colours.violet)], "lookback"),
        ([("▮", colours.text)], "terminated"),
        ([("▯", colours.text)], "truncated"),
    ]
    for kind, glyph, colour, meaning in (
        ("ended", "|", colours.text, "ended, cause unknown"),
        ("odd", "✕", colours.red, "reward not finite"),
        ("violation", "◆", colours.red, "! protocol violation"),
        ("error", "●", colours.red, "! error"),
        ("warning", "■", colours.amber, "? warning"),
        ("info", "●", colours.muted, "i note"),
        ("difference", "⬢", colours.violet, "≠ differs"),
    ):
        if marks.points[kind]:
            items.append(([(glyph, colour)], meaning))
    if any(inferred):
        where = "" if inferred[0] else " in RLlib's chunks"
        meaning = f"reward timing is inferred{where}: RLlib keeps only sums"
        items.append(([("≈", colours.amber)], meaning))
    lines, used = [""], 0.0
    for glyphs, meaning in items:
        width = text_width(meaning, 12) + 11 * len(glyphs) + 20
        if used and used + width > layout.view.width:
            lines.append("")
            used = 0
        key = "".join(f'<span style="color:{colour}">{glyph}</span>' for glyph, colour in glyphs)
        lines[-1] += f"{key} {meaning}" + "\u00a0" * 4
        used += width
    return lines
