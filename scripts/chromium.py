"""Print the path of a Chromium for the browser tests, installing one if there is none.

The order: $EPVIZ_CHROMIUM, the PATH, the system's package (as root, with apt), Playwright's build.
"""

import os
import shutil
import subprocess
import sys

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


def run(*command: str) -> bool:
    """Run a command with its output on stderr, because stdout is for the path alone."""
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    try:
        return subprocess.run(command, stdout=sys.stderr, env=environment).returncode == 0
    except OSError:
        return False


def first_working(*names: str) -> str | None:
    """Being there is not enough: Ubuntu's package is a stub that fails without snap."""
    paths = filter(None, map(shutil.which, names))
    return next((path for path in paths if run(path, "--version")), None)


def from_apt() -> str | None:
    if not (shutil.which("apt-get") and os.geteuid() == 0):
        return None
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-qq", "--no-install-recommends", "chromium", "fonts-dejavu-core")
    return first_working(*NAMES)


def from_playwright() -> str | None:
    from playwright.sync_api import sync_playwright

    run(sys.executable, "-m", "playwright", "install", "--no-shell", "chromium")
    with sync_playwright() as playwright:
        return first_working(playwright.chromium.executable_path)


def main() -> None:
    if chosen := os.environ.get("EPVIZ_CHROMIUM"):
        path = first_working(chosen)
        problem = f"EPVIZ_CHROMIUM is {chosen!r}, which does not run. Correct it or unset it."
    else:
        path = first_working(*NAMES) or from_apt() or from_playwright()
        problem = "Found no Chromium and could not install one. Set EPVIZ_CHROMIUM to its path."
    if path is None:
        sys.exit(problem)
    print(path)


if __name__ == "__main__":
    main()
