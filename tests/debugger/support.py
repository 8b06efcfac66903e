"""Driving a debugger's session as the page does, by commands in JSON, and reading its screen."""

import html
import json
import re
from xml.etree import ElementTree

from epviz.debugger.screen import screen_of
from epviz.debugger.session.commands import KEYS


def do(d, *command):
    d._receive({"id": 0, "command": json.loads(json.dumps(command))})


def press(d, *keys, shift=False):
    """A capital letter is typed with Shift."""
    for key in keys:
        name = key.lower()
        do(d, *KEYS[f"shift+{name}" if shift or key.isupper() else name])


def screen(d):
    return screen_of(d._session)


def as_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", str(markup))).split())


def elements(markup, name):
    closed = re.sub(r"(<(?:br|img|input)\b[^>]*)>", r"\1/>", str(markup))
    return list(ElementTree.fromstring(f"<page>{closed}</page>").iter(name))


def buttons(*parts):
    """The command of each button that is enabled, by its name."""
    return {
        button.get("aria-label") or button.text: json.loads(button.get("data-do"))
        for button in elements("".join(parts), "button")
        if button.get("data-do") and not button.get("aria-disabled")
    }


def click(d, name):
    shown = screen(d)
    do(d, *buttons(shown.toolbar, shown.navigation, shown.sections, shown.tabs, shown.panel)[name])


def episodes(d):
    """The episode list: each one's label by its index, and the label that is chosen."""
    options = elements(screen(d).toolbar, "option")
    (chosen,) = (option.text for option in options if "selected" in option.attrib)
    return {int(option.get("value")): option.text for option in options}, chosen


class Page:
    """One panel, which it opens."""

    def __init__(self, debugger, title):
        self.debugger = debugger
        do(debugger, "tab", title)

    @property
    def html(self):
        return str(screen(self.debugger).panel)

    @property
    def text(self):
        return as_text(self.html)

    def rows(self):
        rows = re.findall(r"<tr.*?</tr>", self.html)
        return [[as_text(cell) for cell in re.findall(r"<t[dh].*?</t[dh]>", row)] for row in rows]

    def row(self, first):
        return next(row for row in self.rows() if row[0] == first)

    def column(self, name):
        head, _, *rows = self.rows()
        return [row[head.index(name)] for row in rows]

    def act(self, *command):
        do(self.debugger, *command)

    def click(self, name, times=1):
        """All of the clicks come before the first redraw."""
        command = buttons(self.html)[name]
        for _ in range(times):
            self.act(*command)

    def save(self, **fields):
        self.act("save", {"acting": "on", "training": "on", **fields})
