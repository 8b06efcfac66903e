"""What the lessons are made of: their files, and the questions of their exercises."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from epviz.engine import MultiAgentEpisode

TOUR = "demo.ipynb"
CAPTURE = "nim-capture"
COURIERS = "couriers.py"


class Question(NamedTuple):
    """`why` explains the right answer, and `hint` a wrong one that is not among `mistakes`.

    With `measure`, the learner hands in episodes, and what it makes of them is the answer.
    """

    right: Any
    why: str
    hint: str
    mistakes: list[tuple[Any, str]]
    ordered: bool = True
    measure: Callable[[list[MultiAgentEpisode]], Any] | None = None


def course_folder() -> Path:
    """A wheel has the notebooks inside the package, and a checkout has them beside it."""
    package = Path(__file__).parents[1]
    shipped = package / "notebooks"
    return shipped if (shipped / TOUR).exists() else package.parent / "notebooks"


def course_files() -> dict[str, bytes]:
    """The content of each file that a learner needs, by its path within the course."""
    folder = course_folder()
    paths = sorted([*folder.glob("*.ipynb"), folder / COURIERS, *(folder / CAPTURE).rglob("*.epv")])
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
