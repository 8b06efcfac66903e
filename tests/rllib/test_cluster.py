"""`epviz check --ray`, on a cluster that these tests start and that stays on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

import epviz
from epviz.rllib.cluster import ClusterError, _endpoint, _run
from tests.checks.test_across import trials
from tests.checks.test_scanning import LOST, SAMPLES, broken, spread
from tests.io.test_cache import uncached
from tests.io.test_loading import write, zipped
from tests.io.test_offline import lines, rows
from tests.test_cli_check import check

# A driver that can neither check nor parse, so its report must be the work of the cluster.
HELPLESS = """
from epviz.checks import scan as scanning
from epviz.io.formats import OfflineFormat, PickleFormat
scanning.check_episode = OfflineFormat.entries = PickleFormat.entries = None
"""


@pytest.fixture
def closed():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def driver(*arguments, before="", cwd=None):
    script = f"{before}\nfrom epviz.checks import scan as scanning\nscanning.BATCH_EPISODES = 3\n"
    command = [sys.executable, "-c", f"{script}import epviz.cli; epviz.cli.main()", "check"]
    return subprocess.run([*command, *arguments], capture_output=True, cwd=cwd, timeout=120)


def test_the_cluster_gives_the_same_report(cluster, tmp_path, monkeypatch):
    run = tmp_path / "run"
    spread(run, 40)
    for sample in [*SAMPLES, SAMPLES[0].parents[1] / "version-2-learner"]:
        (shutil.copytree if sample.is_dir() else shutil.copy)(sample, run / sample.name)
    write(run, {f"steps/{t}.json": lines(rows("x", 12)[t : t + 1]) for t in range(12)})
    write(run, {"cut.pkl": LOST.read_bytes()[:500]})
    epviz.save([broken(f"bad-{n}") for n in range(20)], run / "bad.epv")
    epviz.save(trials(), run / "trials.epv")
    data = bytearray((run / "bad.epv").read_bytes())
    data[data.index(b"pages/1.safetensors") + 200] ^= 1
    write(run, {"bad.epv": data, "views": b""})
    write(tmp_path, {"views.json": b'{"frames": {"data_col": "obs", "shift": "-3:0"}}'})
    monkeypatch.chdir(tmp_path)
    arguments = "run", "--views", "views.json", "--json"
    there = driver(*arguments, "--ray", cluster, before=HELPLESS)
    here = uncached(check, *arguments)
    assert (there.returncode, there.stdout) == (2, here.stdout_bytes), there.stderr.decode()
    report = json.loads(there.stdout)
    assert (len(report["unreadable"]), report["episodes_skipped"]) == (3, 1)
    codes = {group["code"] for group in report["findings"]}
    assert codes >= {"lost-transition", "non-finite", "short-lookback", "time-limit-as-terminated"}
    assert any("the Learner's batches, for 2 of" in limit for limit in report["limits"])
    assert check(*arguments).stdout_bytes == here.stdout_bytes  # From what the cluster found.


def test_archives_too(cluster, tmp_path):
    spread(tmp_path, 8)
    members = {"a.epv": (tmp_path / "a.epv").read_bytes(), "lost": LOST.read_bytes()}
    write(tmp_path, {"a.epv": zipped(members)})
    there = driver(tmp_path, "--ray", cluster)
    assert (there.returncode, there.stdout) == (1, uncached(check, tmp_path).stdout_bytes)


def test_a_node_with_other_code_is_refused():
    with pytest.raises(RuntimeError, match="runs other code"):
        _run(list, [], "another hash")


def test_files_that_a_node_cannot_see_are_no_finding(cluster, tmp_path):
    shutil.copy(LOST, tmp_path / "mine.pkl")
    there = driver("/proc/self/cwd/mine.pkl", "--ray", cluster, cwd=tmp_path)
    assert (there.returncode, there.stdout) == (2, b"")
    assert b"on a shared file system" in there.stderr


def test_a_cluster_that_cannot_be_reached(ray_home, closed):
    there = driver(LOST, "--ray", closed)
    assert (there.returncode, there.stdout) == (2, b"")
    assert f"Cannot reach a Ray cluster at {closed}: Connection refused" in there.stderr.decode()


def test_without_ray_and_with_usage_statistics_off_before_it_loads(closed, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    result = check(LOST, "--ray", closed)
    assert (result.exit_code, result.stdout) == (2, "")
    assert 'pip install "ray[rllib]"' in result.stderr
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert check(LOST).exit_code == 1


@pytest.mark.parametrize("text", ["", "local", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000"])
def test_only_a_running_clusters_address_is_parsed(text):
    with pytest.raises(ClusterError, match="HOST:PORT"):
        _endpoint(text)
