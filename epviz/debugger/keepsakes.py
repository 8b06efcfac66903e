"""What outlasts the kernel: the debugger's still picture in the notebook, and its reports."""

from __future__ import annotations

import itertools
import os
from dataclasses import replace
from pathlib import Path

from IPython.display import DisplayHandle, display

from epviz.debugger.diagnosis import Diagnosis
from epviz.debugger.state import State
from epviz.report import page
from epviz.report.stills import still

STILL_LANES = 12


def title_of(state: State) -> str:
    return f"Episode {state.episode + 1:,} of {len(state.episodes):,}: {state.chunks[0].id_}"


def still_of(state: State, diagnosis: Diagnosis) -> dict[str, str]:
    """A notebook output. It must be one of its own: beside a widget, JupyterLab ignores it."""
    view = replace(state.view, page=0, page_size=STILL_LANES)
    caption = f"{title_of(state)}. Run the cell for the live debugger."
    html = still(state.lanes, view, caption, diagnosis.flags)
    return {"text/html": f'<div class="epviz-still">{html}</div>', "text/plain": title_of(state)}


class Still:
    """Keeps the picture up to date with the chunks, but not with each move of the cursor."""

    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None
        self._drawn: object = None

    def show(self, state: State, diagnosis: Diagnosis) -> None:
        self._drawn = state.lanes
        display_id = True if self._handle is None else self._handle.display_id
        self._handle = display(still_of(state, diagnosis), raw=True, display_id=display_id)

    def renew(self, state: State, diagnosis: Diagnosis) -> None:
        if self._handle is not None and self._drawn is not state.lanes:
            self._drawn = state.lanes
            self._handle.update(still_of(state, diagnosis), raw=True)


def export(state: State, diagnosis: Diagnosis, path: str | os.PathLike[str] | None) -> Path:
    if path is None:
        names = (f"epviz-report{f'-{n}' * (n > 1)}.html" for n in itertools.count(1))
        path = next(name for name in names if not os.path.lexists(name))
    target = Path(path).expanduser().absolute()
    page.require_report_path(target)
    diagnosis.update(state.lanes, asked=True)
    notes = [state.account.text]
    notes += [] if diagnosis.error is None else [f"It could not be checked: {diagnosis.error}"]
    findings = diagnosis.findings or ()
    section = page.Section(title_of(state), state.lanes, findings, diagnosis.flags, state.view)
    page.write(target, [section], notes)
    return target
