"""The What if panel: replay the episode through the installed RLlib, with other settings."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field

from markupsafe import Markup

from epviz.debugger.panels.findings_panel import finding_list, go, stale_note
from epviz.debugger.session import Panel, Session
from epviz.debugger.session.commands import whole_number
from epviz.debugger.session.operations import Rerun
from epviz.io.formats.capture import settings_of
from epviz.report import markup

# Each field's name in `what_if`, with its label and its least value.
_FIELDS = {
    "fragment_length": ("fragment length", 1),
    "lookback": ("lookback", 0),
    "num_learners": ("Learners", 1),
}


@dataclass(frozen=True)
class _Settings:
    typed: Mapping[str, str] = field(default_factory=dict)
    error: str = ""
    place: object = None  # The episode and the replay for which they were typed.


def _place(session: Session) -> object:
    return session.state.episode, session.state.rerun


def _usual(session: Session) -> dict[str, str]:
    """Those of the replay on show, or else the capture's with a fragment that cuts the episode."""
    if (rerun := session.state.rerun) is not None:
        return {name: str(getattr(rerun, name)) for name in _FIELDS}
    chunks = session.state.chunks
    run, longest = settings_of(chunks[0]), max(sum(map(len, chunks)) - 1, 1)
    lookback = run.episode_lookback_horizon
    return {
        "fragment_length": str(min(run.rollout_fragment_length or longest, longest)),
        "lookback": str(1 if lookback is None else lookback),
        "num_learners": str(run.num_learners or 1),
    }


def _draft(session: Session, typed: dict[str, str]) -> None:
    session.choose(_Settings, typed=typed, error="", place=_place(session))


def _replay(session: Session, typed: dict[str, str]) -> None:
    state, error = session.state, ""
    try:
        settings = {name: whole_number(typed[name], *rest) for name, rest in _FIELDS.items()}
        views = copy.deepcopy(session.models.named_views(state.chunks))
        state.replay(Rerun(**settings, views=views, version=session.models.version))
    except (ValueError, ImportError) as refusal:
        error = str(refusal)
    session.choose(_Settings, typed=typed, error=error, place=_place(session))


def render(session: Session) -> Markup:
    if importlib.util.find_spec("ray") is None:
        return markup.paragraph(
            "This panel replays the episode through RLlib, which is not installed. Run ",
            markup.code('pip install "ray[rllib]" torch'),
            " and restart the kernel.",
        )
    chosen, findings = session.choices(_Settings), session.state.lanes.beneath.findings
    chosen = chosen if chosen.place == _place(session) else _Settings()
    texts = {**_usual(session), **chosen.typed}
    parts = [markup.field(text, name=n, size=5, value=texts[n]) for n, (text, _) in _FIELDS.items()]
    parts.append(markup.submit("Replay through RLlib"))
    parts += [] if findings is None else [markup.button("Back to the episode", "leave_replay")]
    html = markup.form(parts, "replay") + (chosen.error and markup.error_line(chosen.error))
    if findings is None:
        return html + markup.aside(
            "Cuts the episode as the installed RLlib's runners and Learners would, and draws its "
            "chunks beneath the right ones. No cluster is started."
        )
    if stale := stale_note(session):
        return html + stale + finding_list(session)
    if not findings:
        return html + markup.paragraph(markup.good("✓ This replay shows nothing wrong."))
    return html + finding_list(session)


PANEL = Panel("What if", render, {"draft": _draft, "replay": _replay, "go": go})
