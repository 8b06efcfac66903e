"""The figures' colours. plotly takes no CSS variables, so there is a set for each theme."""

from __future__ import annotations

from typing import NamedTuple

FONT = 'system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif'
CLEAR = "rgba(0,0,0,0)"


class Palette(NamedTuple):
    page: str
    text: str
    muted: str
    grid: str
    outline: str
    box: str
    box_line: str
    blue: str
    on_blue: str
    faded: str
    on_faded: str
    green: str
    red: str
    amber: str
    amber_fill: str
    amber_text: str
    violet: str
    hatch: str
    selection: str
    band: str
    strip: str
    series: tuple[str, ...]  # For the lines of a run's charts.
    kinds: tuple[str, ...]  # For the parts of their bars. They begin unlike the lines.


LIGHT = Palette(
    page="#ffffff",
    text="#1f2328",
    muted="#646b75",
    grid="#eceef1",
    outline="#b9bec6",
    box="rgba(31,111,208,0.05)",
    box_line="#c9d8ea",
    blue="#1f6fd0",
    on_blue="#ffffff",
    faded="#a9c8ec",
    on_faded="#174a87",
    green="#12805c",
    red="#c9302c",
    amber="#e07b00",
    amber_fill="#fff3dc",
    amber_text="#7a4300",
    violet="#6b4fc0",
    hatch="#d3c8f0",
    selection="rgba(31,111,208,0.13)",
    band="rgba(31,111,208,0.2)",
    strip="rgba(100,107,117,0.08)",
    series=("#1f6fd0", "#e07b00", "#12805c", "#b8399a", "#6b4fc0", "#0f9bb0", "#8a6d1a", "#646b75"),
    kinds=(
        *("#86c4a5", "#a99bdb", "#e6d47a", "#d99ac5", "#7fcbd6"),
        *("#e39a91", "#7fa6d6", "#f0b877", "#b5c77d", "#b4b9c1"),
    ),
)

DARK = Palette(
    page="#111111",
    text="#e6e8eb",
    muted="#a0a7b1",
    grid="#24272c",
    outline="#5a616b",
    box="rgba(90,162,245,0.08)",
    box_line="#33475f",
    blue="#5aa2f5",
    on_blue="#0b1a2d",
    faded="#34557c",
    on_faded="#d5e6fb",
    green="#4cc79a",
    red="#ff8078",
    amber="#f0a030",
    amber_fill="#3a2a0e",
    amber_text="#ffd699",
    violet="#b7a3f5",
    hatch="#473c6e",
    selection="rgba(90,162,245,0.18)",
    band="rgba(90,162,245,0.28)",
    strip="rgba(160,167,177,0.09)",
    series=("#5aa2f5", "#f0a030", "#4cc79a", "#ee85d2", "#b7a3f5", "#4fd0e3", "#d9c566", "#a0a7b1"),
    kinds=(
        *("#468f6e", "#7767b3", "#ab9a40", "#a85f92", "#3f96a3"),
        *("#b3625a", "#4a76ad", "#bd8139", "#7e9345", "#6f757e"),
    ),
)
