"""The Findings panel: a list in which a click moves the cursor."""

from __future__ import annotations

from markupsafe import Markup

from epviz.debugger.session import Panel, Session
from epviz.drawing.briefs import steps_of
from epviz.report import markup
from epviz.report.markup import bold, join, paragraph, tag
from epviz.wording import count, shorten

MAX_FINDINGS = 50
MAX_PLACES = 8
_SEVERITY = {"error": "differs", "warning": "warning", "info": "padding"}


def finding_list(session: Session) -> Markup:
    """Each finding with its fix. It sends the command "go"."""
    findings, pages = session.diagnosis.findings or [], session.pages
    shown, controls = pages.window("findings", len(findings), MAX_FINDINGS, "findings")
    items = [controls]
    for index in shown:
        finding = findings[index]
        name = session.state.lanes.names.get(finding.agent_id)
        places = finding.env_ts or (finding.env_t,)
        links = [markup.link(f"{t:,}", "go", index, t) for t in places]
        if finding.count > max(len(places), MAX_PLACES):
            links.append(markup.muted(f"{finding.count:,} times in all"))
        rest = Markup()
        if len(places) > MAX_PLACES:
            more = markup.muted(f"{count(len(places) - MAX_PLACES, 'more step')}")
            rest = markup.fold(f"places {index}", more, markup.bar(links[MAX_PLACES:]))
            links = links[:MAX_PLACES]
        head = markup.bar(
            markup.chip(finding.severity, _SEVERITY[finding.severity]),
            bold(finding.code),
            markup.muted(f"{'' if name is None else shorten(name, 40)} at env step"),
            links,
        )
        text = paragraph(finding.message), paragraph(bold("Fix:"), " ", markup.prose(finding.fix))
        items.append(tag("div", "epviz-finding", head, rest, text, do=("go", index, finding.env_t)))
    return join(items)


def stale_note(session: Session) -> Markup:
    """A replay's findings are those of the views that it was run with."""
    rerun = session.state.rerun
    is_stale = rerun is not None and rerun.version != session.models.version
    return markup.note("The views have changed since this replay. Run it again.") * is_stale


def go(session: Session, index: int, env_t: int) -> None:
    session.state.jump((session.diagnosis.findings or [])[index].agent_id, env_t)


def _check(session: Session) -> None:
    session.diagnosis.update(session.state, asked=True)


def _label(session: Session) -> str:
    findings = session.diagnosis.findings
    return f"Findings ({len(findings):,})" if findings else "Findings"


def render(session: Session) -> Markup:
    diagnosis = session.diagnosis
    if diagnosis.error is not None:
        return markup.failure("The episode could not be checked", diagnosis.error)
    if diagnosis.findings is None:
        note = markup.muted("This episode is long, so it has not been checked yet.")
        return markup.bar(markup.button("Check now", "check"), note)
    coverage, rerun, lanes = diagnosis.coverage, session.state.rerun, session.state.lanes
    verdict = finding_list(session)
    steps = steps_of(session.state.record().truth)
    is_one_of_several = len(session.state.episodes) > 1
    if not diagnosis.findings and (coverage.limits or session.state.episodes.stops):
        verdict = paragraph(f"There is no finding in {steps}, as far as they were seen.")
    elif not diagnosis.findings and is_one_of_several and coverage.is_second_hand:
        verdict = paragraph(f"There is no finding in {steps}, taken alone.")
    elif not diagnosis.findings:
        verdict = paragraph(markup.good(f"✓ Nothing is wrong in what was seen of {steps}."))
    others = "The Run screen has the findings of all episodes." * is_one_of_several
    return join(
        markup.note(f"These are the findings of a replay with {rerun}.") * (rerun is not None),
        stale_note(session),
        markup.note(f"These are the findings of {lanes.sides[0]}.") * lanes.beneath.is_another,
        verdict,
        markup.aside(" ".join([*coverage.sentences(), others])),
    )


PANEL = Panel("Findings", render, {"go": go, "check": _check}, _label)
