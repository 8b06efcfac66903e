"""The Findings and Diff panels: lists in which a click moves the cursor."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from html import escape
from typing import Any

from epviz.checks.comparing import ABSENT
from epviz.checks.findings import Finding
from epviz.debugger import markup, values
from epviz.debugger.diagnosis import MAX_DIFFERENCES, Diagnosis
from epviz.debugger.markup import failure
from epviz.debugger.pager import Pager, footer
from epviz.debugger.panels import Panel
from epviz.debugger.state import State
from epviz.wording import count, shorten

MAX_FINDINGS = 50
MAX_PLACES = 8
_SEVERITY = {"error": "differs", "warning": "warning", "info": "padding"}


def finding_list(state: State, findings: Sequence[Finding]) -> str:
    """Each finding with its fix. A click reports `go=index:env_t`."""
    items = []
    for index, finding in enumerate(findings[:MAX_FINDINGS]):
        name = state.lanes.names.get(finding.agent_id)
        places = finding.env_ts or (finding.env_t,)
        links = [markup.link(f"{t:,}", f"go={index}:{t}") for t in places[:MAX_PLACES]]
        if finding.count > MAX_PLACES:
            links.append(markup.muted(f"and {finding.count - MAX_PLACES:,} more"))
        head = markup.bar(
            markup.chip(finding.severity, _SEVERITY[finding.severity]),
            f"<b>{escape(finding.code)}</b>",
            markup.muted(f"{'' if name is None else shorten(name, 40)} at env step"),
            *links,
        )
        items.append(
            f'<div class="epviz-finding" data-action="go={index}:{finding.env_t}">{head}'
            f"<p>{escape(finding.message)}</p><p><b>Fix:</b> {escape(finding.fix)}</p></div>"
        )
    if len(findings) > MAX_FINDINGS:
        items.append(markup.muted(f"… and {len(findings) - MAX_FINDINGS:,} more in d.findings"))
    return "".join(items)


def go_to_finding(state: State, findings: Sequence[Finding], where: str) -> None:
    index, env_t = map(int, where.split(":"))
    state.jump(findings[index].agent_id, env_t)


class FindingsPanel(Panel):
    title = "Findings"

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis

    def label(self, state: State) -> str:
        findings = self._diagnosis.findings
        return f"Findings ({len(findings):,})" if findings else "Findings"

    def react(self, name: str, value: str, state: State) -> None:
        if name == "check":
            self._diagnosis.update(state.lanes, asked=True)
        else:
            go_to_finding(state, self._diagnosis.findings or (), value)

    def render(self, state: State) -> str:
        diagnosis = self._diagnosis
        if diagnosis.error is not None:
            return failure("The episode could not be checked", diagnosis.error)
        if diagnosis.findings is None:
            note = markup.muted("This episode is long, so it has not been checked yet.")
            return markup.bar(markup.button("Check now", "check"), note)
        if diagnosis.findings:
            return finding_list(state, diagnosis.findings)
        others = "Sort by findings checks the others too." if len(state.episodes) > 1 else ""
        return markup.bar(markup.good("✓ Nothing is wrong in this episode."), markup.muted(others))


class DiffPanel(Panel):
    title = "Diff"

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._pager = Pager()

    def label(self, state: State) -> str:
        found = len(self._diagnosis.differences)
        return f"Diff ({found:,})" if state.lanes.beneath.is_another else "Diff"

    def react(self, name: str, value: str, state: State) -> None:
        if name == "page":
            self._pager.turn(int(value), state.cursor)
        else:
            difference = self._diagnosis.differences[int(value)]
            state.jump(difference.agent_id, difference.env_t)

    def render(self, state: State) -> str:
        differences = self._diagnosis.differences
        if self._diagnosis.error is not None:
            return failure("The episodes could not be compared", self._diagnosis.error)
        if not state.lanes.beneath.is_another:
            return markup.aside("There is no other episode to compare this one with.")
        if not differences:
            return markup.paragraph(markup.good("✓ The two episodes are equal."))
        here = (state.cursor.lane.agent, state.cursor.env_t) if state.cursor else (None, 0)
        nearest = bisect_left(differences, here[1], key=lambda difference: difference.env_t)
        shown = self._pager.lines(len(differences), nearest, state.cursor)
        rows = []
        for index in shown:
            env_t, agent, leaf, *sides = differences[index]
            name = "" if leaf.startswith("episode/") else state.lanes.names.get(agent, str(agent))
            cells = [f"{env_t:,}", escape(name), markup.code(leaf), *map(_side, sides)]
            kind = "epviz-here" if (agent, env_t) == here else ""
            rows.append(markup.row(cells, action=f"go={index}", kind=kind))
        text = count(len(differences), "difference")
        text += " or more" if len(differences) == MAX_DIFFERENCES else ""
        text += f", the first at env step {differences[0].env_t:,}"
        table = markup.table(["env step", "agent", "leaf", "a", "b"], rows)
        return table + footer(shown, len(differences), text)


def _side(value: Any) -> str:
    return markup.muted("nothing") if value is ABSENT else markup.code(values.value_text(value)[0])
