"""Runs of small games with known results, and the Run screen as a reader sees it."""

import json

import numpy as np

import epviz
from epviz.io.formats.capture import note_settings
from tests.debugger.support import as_text, elements, screen


def duel(id_, red=1.0, steps=3, blue=None, truncated=False, modules=None, **stamps):
    """Red plays 0 and then 1s, and blue always 2."""
    last = {"red": red, "blue": -red if blue is None else blue}
    episode = epviz.MultiAgentEpisode(str(id_), agent_module_ids=modules or {a: a for a in last})
    episode.add_env_reset(observations=dict.fromkeys(last, 0))
    for t in range(1, steps + 1):
        ends = {"__all__": t == steps}
        episode.add_env_step(
            dict.fromkeys(last, t),
            {"red": int(t > 1), "blue": 2},
            {agent: paid if t == steps else 0.0 for agent, paid in last.items()},
            {"red": {"fuel": 10 - t, "mood": "calm" if steps < 4 else "tired"}},
            **{"truncateds" if truncated else "terminateds": ends},
        )
    if stamps:
        note_settings(episode, **stamps)
    return episode


def season(size=30, first=0, **stamps):
    """Five games an iteration. Red loses every third, and game 17 pays it NaN."""
    return [
        duel(
            f"{stamps.get('trial', 'game')}-{n:02}",
            np.nan if n == 17 else -1.0 if n % 3 == 0 else 1.0,
            2 + n % 4,
            blue=0.0 if n == 17 else None,
            iteration=n // 5,
            **stamps,
        )
        for n in range(first, first + size)
    ]


def checked(source, **options):
    d = epviz.show(source, **options)
    assert len(d.table)
    return d


def text(d):
    with d._lock:
        shown = screen(d)
    return as_text(shown.toolbar + shown.notice + shown.sections)


def listed(d):
    """The page of the list, as a dict of cells for each row."""
    tables = elements(screen(d).sections, "table")
    head, *rows = next(table for table in tables if "epviz-episodes" in table.get("class"))
    names = ["".join(cell.itertext()).strip(" ▴▾") for cell in head]
    return [dict(zip(names, ("".join(c.itertext()).strip() for c in r), strict=True)) for r in rows]


def ids(d):
    return [row["episode"].split()[1] for row in listed(d)]


def curves(d, key):
    """Each named trace of a chart, as its heights by their places on the axis."""
    traces = (trace for trace in json.loads(screen(d).charts[key])["data"] if "name" in trace)
    return {
        trace["name"]: {
            trace["x0"] + at * trace["dx"]: y for at, y in enumerate(trace["y"]) if y is not None
        }
        for trace in traces
    }
