"""The pytest plugin of `make test-lowest`, whose environment has no torch, Ray or browser.

A test or a test file that turns out to need one of those is left to the full run.
"""

from contextlib import contextmanager

import pytest

LEFT_OUT = ("torch", "ray", "playwright", "numpy._core")  # Python's pickle may ask for numpy 2.


@contextmanager
def skipping_what_is_left_out():
    try:
        yield
    except Exception as error:
        cause = error
        while cause is not None:
            if isinstance(cause, ModuleNotFoundError) and str(cause.name).startswith(LEFT_OUT):
                pytest.skip(f"needs {cause.name}", allow_module_level=True)
            cause = cause.__cause__
        raise


class TestFile(pytest.Module):
    def collect(self):
        with skipping_what_is_left_out():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return TestFile.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with skipping_what_is_left_out():
        return (yield)


pytest_runtest_call = pytest_runtest_setup
