"""What several commands share: arguments, and ending with an error."""

import json
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from epviz.io.errors import DAMAGE
from epviz.views.view_sets import is_by_module, views_for
from epviz.wording import printable

OnePath = Annotated[str, typer.Argument(help="A file, a folder or a quoted glob.", metavar="PATH")]
ViewsFile = Annotated[
    Path | None,
    typer.Option(
        help="A JSON file of the models' views, to check the lookback against.",
        metavar="FILE",
        readable=False,
        show_default=False,
    ),
]


def read_views(path: Path | None) -> Any:
    """`{key: view}` or `{module id: {key: view}}`, where a view is a `to_dict()`."""
    if path is None:
        return None
    try:
        data = json.loads(path.expanduser().read_bytes())
        if not isinstance(data, dict):
            raise ValueError(f"Expected an object of views by key, got a {type(data).__name__}.")
        if is_by_module(data):
            return {module: views_for(data, module) for module in data}
        return views_for(data, None)
    except (OSError, *DAMAGE) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, json.JSONDecodeError | UnicodeError):
            cause = f"it is not JSON ({error})"
        raise ValueError(f"Cannot read the views in {path}: {str(cause).rstrip('.')}.") from error


def fail(message: str, status: int = 1) -> NoReturn:
    lines = "\n".join(map(printable, message.split("\n")))
    typer.echo(f"Error: {lines}", err=True)
    raise typer.Exit(status)
