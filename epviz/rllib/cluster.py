"""A Ray cluster as the workers of a check."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from epviz.extras import require
from epviz.io import surroundings
from epviz.io.workers import Workers

T = TypeVar("T")

CONNECT_SECONDS = 10.0
_ADDRESS = re.compile(r"(?:ray://)?(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})")


class ClusterError(Exception):
    """The cluster cannot do the work. It says nothing about the files."""


@contextlib.contextmanager
def connect(address: str) -> Iterator[Workers]:
    """Joins a running cluster, with Ray's usage statistics off. It never starts one.

    Raises:
        ModuleNotFoundError: Ray is not installed.
        ClusterError: The cluster cannot be reached, or later, it fails.
    """
    endpoint = _endpoint(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray = require("ray", "rllib")
    if ray.is_initialized():
        raise ClusterError("This process is already connected to a Ray cluster.")
    try:
        if endpoint is not None:  # Ray itself would keep trying for minutes.
            socket.create_connection(endpoint, CONNECT_SECONDS).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many kinds here, such as for another Python version.
        ray.shutdown()
        raise ClusterError(
            f"Cannot reach a Ray cluster at {address}: {_last_line(error)}. Check the address with "
            "`ray status`, or leave out --ray to check on this machine."
        ) from error
    try:
        yield _Cluster(ray)
    finally:
        ray.shutdown()


def _endpoint(address: str) -> tuple[str, int] | None:
    """The host and port, or None for the cluster that runs on this machine."""
    if address == "auto":
        return None
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match[3]) < 1 << 16:
        raise ClusterError(
            "Expected the address of a running Ray cluster, as HOST:PORT, ray://HOST:PORT or auto, "
            f"got {address!r}."
        )
    return match[1] or match[2], int(match[3])


class _Unseen(NamedTuple):
    file: str
    node: str


def _run(call: Callable[[], Any], files: Collection[str], code: str) -> Any:
    """On a worker. A file that only this node lacks must not be reported as unreadable."""
    if code != surroundings.CODE:  # Its answers would be cached as those of the command's code.
        raise RuntimeError(f"The node {socket.gethostname()} runs other code")
    for file in sorted(files):
        if not os.access(file, os.R_OK):
            return _Unseen(file, socket.gethostname())
    return call()


class _Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray, self._task = ray, ray.remote(_run)
        # Two calls for each CPU keep it busy, and a few more wake a cluster that scales from zero.
        self.width = 2 * int(ray.cluster_resources().get("CPU", 0)) + 4

    def start(self, call: Callable[[], T], files: Collection[str]) -> Callable[[], T]:
        with _reporting():
            return partial(self._wait, self._task.remote(call, files, surroundings.CODE), call)

    def _wait(self, reference: Any, call: Callable[[], Any]) -> Any:
        with _reporting():
            result = self._ray.get(reference)
        if not isinstance(result, _Unseen):
            return result
        if os.access(result.file, os.R_OK):
            raise ClusterError(
                f"The Ray node {result.node} cannot read {result.file}. Every node needs the files "
                "under the same path, on a shared file system."
            )
        return call()  # It is gone from here too, and this reports that as usual.


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ClusterError(
            f"The Ray cluster failed: {_last_line(error)}. Every node needs this version of epviz."
        ) from error


def _last_line(error: Exception) -> str:
    """Ray's messages start with a worker's traceback."""
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[-1].strip().rstrip(".") if lines else type(error).__name__
