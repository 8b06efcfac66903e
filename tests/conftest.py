"""Settings that must be in place before any test imports Ray, pygame or Hypothesis."""

import atexit
import gc
import inspect
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

CACHES = tempfile.mkdtemp(prefix="epviz-caches-")
atexit.register(shutil.rmtree, CACHES, ignore_errors=True)

os.environ.update(
    # epviz: never the user's own cache, in the servers and kernels that outlast a test either.
    EPVIZ_CACHE_DIR=CACHES,
    # Ray: never start a cluster unasked, report no usage, and keep to the loopback address.
    RAY_ENABLE_AUTO_CONNECT="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    # torch and numpy: each core has a worker already, so further threads would only spin.
    OMP_NUM_THREADS="1",
    # pygame, which PettingZoo's games import: no window, no sound, no greeting.
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
    PYGAME_HIDE_SUPPORT_PROMPT="1",
)

settings.register_profile(
    "epviz",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("epviz")

gc.set_threshold(10_000)  # As the command does.


def bare_stack():
    """The frames of `inspect.stack`, without looking up the source of each."""
    return [SimpleNamespace(frame=frame) for frame, _ in traceback.walk_stack(sys._getframe(1))]


def sweep():
    """What stays, such as the million objects of the imports, is spared later collections."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    sweep()
    # Each of RLlib's connectors reads its caller's arguments from `inspect.stack()`. Under pytest
    # that searches all modules several times, which is most of the time that a runner takes.
    if connectors := sys.modules.get("ray.rllib.connectors.connector_v2"):
        connectors.inspect = SimpleNamespace(**vars(inspect) | {"stack": bare_stack})


@pytest.fixture(autouse=True)
def cache_folder():
    """Each test starts with an empty cache. The folder is made when epviz first needs it."""
    with tempfile.TemporaryDirectory(dir=CACHES, ignore_cleanup_errors=True) as parent:
        os.environ["EPVIZ_CACHE_DIR"] = str(folder := Path(parent, "cache"))
        yield folder
        os.environ["EPVIZ_CACHE_DIR"] = CACHES


@pytest.fixture(autouse=True, scope="module")
def nothing_left_behind():
    """A debugger that is never closed keeps its files, and a process holds only so many."""
    from epviz.io import disk

    yield
    for held in list(disk._HELD.values()):
        held.stream.close()
    disk._HELD.clear()
    sweep()


@pytest.fixture(scope="module")
def ray_home(tmp_path_factory):
    """A home folder for tests that start Ray. Ask for it before calling `ray.init`.

    Ray asks the cloud metadata services who they are unless it finds this file in the home folder.
    It is not set for the whole run, because Playwright keeps its browsers in the real one.
    All modules share the folder: Ray writes its token there once in the life of a process.
    """
    home = tmp_path_factory.getbasetemp() / "ray-home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        yield home
