import pytest

from tests.browser.lab import jupyterlab


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    """One JupyterLab and one Chromium. A page is slow to open, so share it between checks."""
    with jupyterlab(tmp_path_factory.mktemp("lab")) as running:
        yield running
