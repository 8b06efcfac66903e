"""Ending a command with an error."""

from typing import NoReturn

import typer

from epviz.wording import printable


def fail(message: str, status: int = 1) -> NoReturn:
    lines = "\n".join(map(printable, message.split("\n")))
    typer.echo(f"Error: {lines}", err=True)
    raise typer.Exit(status)
