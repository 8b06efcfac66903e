"""The What if panel: replay the episode through the installed RLlib, with other settings."""

from __future__ import annotations

import copy
import importlib.util
import json
from html import escape

from epviz.debugger import markup
from epviz.debugger.finding_panels import finding_list, go_to_finding
from epviz.debugger.models import Models
from epviz.debugger.operations import Replay
from epviz.debugger.panels import Panel
from epviz.debugger.state import State
from epviz.io.formats.capture import NOTES

# Each field's name in `what_if`, its label, its least value, and the capture's setting for it.
_FIELDS = (
    ("fragment_length", "fragment length", 1, "rollout_fragment_length"),
    ("lookback", "lookback", 0, "episode_lookback_horizon"),
    ("num_learners", "Learners", 1, "num_learners"),
)


class WhatIfPanel(Panel):
    title = "What if"

    def __init__(self, models: Models) -> None:
        self._models = models
        self._typed: dict[str, str] = {}
        self._error = ""

    def react(self, name: str, value: str, state: State) -> None:
        if name == "go":
            go_to_finding(state, state.lanes.beneath.findings or (), value)
        elif name == "close":
            state.undo()
        else:
            self._typed, self._error = json.loads(value), ""
            try:
                self._run(state)
            except (ValueError, ImportError) as error:
                self._error = str(error)

    def _run(self, state: State) -> None:
        settings = {}
        for name, label, least, _ in _FIELDS:
            text = self._typed.get(name, "").strip()
            if not text.isdecimal() or int(text) < least:
                raise ValueError(
                    f"Expected a whole number from {least} on for {label}, got {text!r}."
                )
            settings[name] = int(text)
        views = copy.deepcopy(self._models.named_views(state.chunks))
        state.replay(Replay(sum(map(len, state.chunks)), **settings, views=views))

    def render(self, state: State) -> str:
        if importlib.util.find_spec("ray") is None:
            return (
                "<p>This panel replays the episode through RLlib, which is not installed. Run "
                f"""{markup.code('pip install "ray[rllib]" torch')} and restart the kernel.</p>"""
            )
        captured = state.chunks[0].custom_data.get(NOTES) or {}
        inputs = []
        for name, label, least, setting in _FIELDS:
            usual = max(captured.get(setting, 1), least)
            if name == "fragment_length":
                usual = min(captured.get(setting, 10**9), max(sum(map(len, state.chunks)) - 1, 1))
            value = escape(self._typed.get(name, str(usual)))
            field = f'<input name="{name}" size="5" value="{value}">'
            inputs.append(f"<label>{markup.muted(label)} {field}</label>")
        findings = state.lanes.beneath.findings
        inputs.append('<button class="epviz-button">Replay through RLlib</button>')
        inputs.append("" if findings is None else markup.button("Back to the episode", "close"))
        html = f'<form data-submit="run">{markup.bar(*inputs)}</form>'
        html += markup.error_line(self._error) if self._error else ""
        if findings is None:
            about = (
                "Cuts the episode as the installed RLlib's runners and Learners would, and draws "
                "its chunks beneath the right ones. No cluster is started."
            )
            return html + markup.aside(about)
        if not findings:
            return html + markup.paragraph(
                markup.good("✓ RLlib loses nothing with these settings.")
            )
        return html + finding_list(state, findings)
