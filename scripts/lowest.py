"""Prints pip's constraints for the lowest versions that pyproject.toml allows.

Packages that it gives no bound keep their version from constraints.txt.
"""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def pins() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    usual = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = [line.split("==") for line in usual if not line.startswith("#")]
    pairs += [need.split(">=") for group in groups for need in group if ">=" in need]
    versions = {name.partition("[")[0].lower(): version for name, version in pairs}
    return [f"{name}=={version}" for name, version in versions.items()]


if __name__ == "__main__":
    print(*pins(), sep="\n")
