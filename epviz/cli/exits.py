"""Ending a command with an error."""

from typing import NoReturn

import typer

from epviz.timeline.text import printable


def fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"Error: {printable(message)}", err=True)
    raise typer.Exit(status)
