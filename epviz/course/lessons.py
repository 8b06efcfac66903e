"""Where the course's notebooks and its capture are."""

from pathlib import Path

TOUR = "demo.ipynb"
CAPTURE = "nim-capture"


def course_folder() -> Path:
    """A wheel has the notebooks inside the package, and a checkout has them beside it."""
    package = Path(__file__).parents[1]
    shipped = package / "notebooks"
    return shipped if (shipped / TOUR).exists() else package.parent / "notebooks"


def course_files() -> dict[str, bytes]:
    """The content of each file that a learner needs, by its path within the course."""
    folder = course_folder()
    paths = sorted([*folder.glob("*.ipynb"), *(folder / CAPTURE).rglob("*.epv")])
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
