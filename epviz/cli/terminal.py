"""What the commands tell people: errors, and a check's report from the one for programs."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import typer

from epviz.checks.summary import lost_in_words, run_wide_in_words
from epviz.io.catalog import FileNote, NotesWarning
from epviz.io.errors import UnreadableWarning
from epviz.wording import count, printable, shorten

_WIDTH = 100  # It does not follow the screen.
_COLOURS = {"error": "red", "warning": "yellow", "info": "blue"}


def fail(message: str, status: int = 1) -> NoReturn:
    lines = "\n".join(map(printable, message.split("\n")))
    typer.echo(f"Error: {lines}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def plain_warnings() -> Iterator[list[FileNote]]:
    """Prints warnings as lines on stderr, each once. Gives the notes of the files when listed."""
    notes: list[FileNote] = []
    printed: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        listed = message.notes if isinstance(message, NotesWarning) else ()
        notes.extend(listed)
        for line in map(str, listed) if listed else [printable(str(message))]:
            if line not in printed:
                printed.add(line)
                typer.echo(f"Note: {line}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", UnreadableWarning)
        warnings.showwarning = show
        yield notes


def text_of(report: dict[str, Any]) -> str:
    """The worst findings first, then the unreadable files, what was seen, and a closing line."""
    blocks = [_finding(group, report["episodes"]) for group in report["findings"]]
    if files := report["unreadable"]:
        title = f"{typer.style('unreadable', fg='red', bold=True)}: {count(len(files), 'file')}"
        blocks.append([title])
        for file in files:
            cause, *advice = file["cause"].split("\n")
            blocks[-1].append(_item(f"{file['path']}: {cause}"))
            if len(files) == 1 and not report["episodes"]:  # It has code, so it is not wrapped.
                blocks[-1] += (f"  {printable(line)}" for line in advice)
    if report["episodes"]:
        ignored = [f"Ignored: {', '.join(report['ignored'])}."] * bool(report["ignored"])
        blocks.append([*report["evidence"], *ignored])
    return "\n\n".join([*map("\n".join, blocks), _closing(report)])


def _finding(group: dict[str, Any], total: int) -> list[str]:
    severity, examples = group["severity"], group["examples"]
    name = typer.style(f"{severity} {printable(group['code'])}", fg=_COLOURS[severity], bold=True)
    often = count(group["occurrences"], "time")
    if not group["episodes"]:  # It is about the run as a whole.
        messages = (_item(example["message"]) for example in examples)
        return [f"{name}: {often}", *messages, _item(f"Fix: {group['fix']}")]
    lost = lost_in_words(*group["lost_reward"].values())
    often = "across" if group["run_wide"] else f"{often} in"
    lines = [
        f"{name}: {often} {group['episodes']:,} of {count(total, 'episode')}{_since(group)}",
        _item(group["message"]),
        *[_item(f"Reward lost in all: {lost}.")] * bool(lost and group["occurrences"] > 1),
        _item(f"Fix: {group['fix']}"),
    ]
    if len(group["agents"]) > 1:
        others = " and others" * group["more_agents"]
        lines.append(_item(f"Agents: {', '.join(map(_agent, group['agents']))}{others}"))
    for example in examples:
        agent = "" if example["agent_id"] is None else f", agent {_agent(example['agent_id'])}"
        where = f"episode {example['episode_id']}{agent}, env step {example['env_t']}"
        lines.append(f"  - {'for example, ' * group['run_wide']}{printable(where)}")
    if not group["run_wide"] and (rest := group["episodes"] - len(examples)):
        lines.append(f"  - and {rest:,} more")
    return lines


def _since(group: dict[str, Any]) -> str:
    iteration = group["first_iteration"]
    return "" if iteration is None else f", since iteration {iteration:,}"


def _agent(agent_id: Any) -> str:
    return shorten(repr(agent_id), 60)


def _item(text: str) -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent="  ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _closing(report: dict[str, Any]) -> str:
    line = "No episode was checked."
    if report["episodes"]:
        errors, warnings = (report["episodes_with"][name] for name in ("error", "warning"))
        run_wide = [group["severity"] for group in report["findings"] if group["run_wide"]]
        verdict = f"{errors:,} with errors" if errors or "error" in run_wide else "no errors"
        verdict += f", {warnings:,} with warnings" if warnings else ""
        sizes = f"{count(report['chunks'], 'chunk')}, {count(report['env_steps'], 'env step')}"
        line = (
            f"Checked {count(report['episodes'], 'episode')} ({sizes}) in "
            f"{count(report['files'], 'file')}: {verdict}.{run_wide_in_words(run_wide)}"
        )
    if any(group["code"] == "capture-stopped" for group in report["findings"]):
        line += " The capture does not hold the whole run."
    if files := len(report["unreadable"]):
        line += f" {count(files, 'file')} could not be read"
        if skipped := report["episodes_skipped"]:
            line += f", which left {count(skipped, 'episode')} unchecked"
        line += "."
    return line
