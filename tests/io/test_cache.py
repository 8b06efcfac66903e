"""The cache saves reading, and whatever happens to it or to the files, it changes no answer."""

import enum
import gzip
import os
import pickle
import random
import runpy
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import epviz
from epviz.checks import causes, outcome_cache, suite
from epviz.checks import scan as scanning
from epviz.checks.examiner import Examiner
from epviz.checks.scan import outcomes, scan
from epviz.envs.examples import TicTacToe
from epviz.io import cache, discovery, disk, surroundings, tracer
from epviz.sources import episodes_of
from tests.checks.test_scanning import broken, nap
from tests.io.test_loading import write, zipped
from tests.io.test_offline import lines, rows, without

pytestmark = pytest.mark.filterwarnings("ignore:.*files could not be read")
NIM = Path(__file__).parents[2] / "notebooks" / "nim-capture" / "runner-000"
FRAMES = {"frames": epviz.ViewRequirement("obs", shift="-3:0")}


def answer(source, views=None):
    """All that a user can learn of a run, as text."""
    episodes = episodes_of(source)
    found = [o._replace(error=None) for o in outcomes(episodes, Examiner(views, digests=True))]
    spans = [
        [(e.start, e.stop, e.source) for e in episodes.entries(at)] for at in range(len(found))
    ]
    return tuple(map(repr, (episodes.ids, episodes.problems, episodes.stops, *spans, *found)))


def uncached(ask, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPVIZ_CACHE_DIR", "off")
        return ask(*arguments)


def databases(folder):
    return sorted(folder.rglob("*.db"))


def stored(folder):
    with closing(sqlite3.connect(*databases(folder))) as db:
        return db.execute("SELECT count(*) FROM kept").fetchone()[0]


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for n in range(6):
        epviz.save([broken(f"bad-{n}"), broken(f"good-{n}", 1.0)], folder / f"{n}.epv")
    return folder


@pytest.fixture
def work(monkeypatch):
    """A function that gives the files listed and the episodes checked since its last call."""
    listed, checked, contents, check = [], [], discovery.contents, suite.check_episode
    monkeypatch.setattr(
        discovery, "contents", lambda f, s: listed.append(f.path.name) or contents(f, s)
    )
    monkeypatch.setattr(
        suite, "check_episode", lambda own, *rest: checked.append(own[0].id_) or check(own, *rest)
    )

    def done():
        found = sorted(set(listed)), sorted(checked)
        listed.clear(), checked.clear()
        return found

    return done


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    """The files of a capture made now, whose episodes span several each."""
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    from tests.rllib.runners import sample
    from tests.rllib.test_capture import game_config

    folder = tmp_path_factory.mktemp("capture")
    runner = MultiAgentEnvRunner(epviz.rllib.capture(game_config(), folder))
    sample(runner, 4, 6)
    runner.stop()
    return sorted(folder.rglob("*.epv"))


def pool(folder, captured):
    """Some contents for each name. Episodes span files, and formats."""

    def saved(chunks):
        epviz.save(chunks, folder / "saved")
        return (folder / "saved").read_bytes()

    a, b = nap("a"), nap("b")
    steps = [*rows("x", 5), *rows("y", 3), *rows("x", 2, done=False)]
    nameless = without([*rows("n", 3), *rows("n", 3, done=False)], "eps_id", "t")
    files = {f"nim/{n}": [path.read_bytes()] for n, path in enumerate(sorted(NIM.iterdir())[:5])}
    files |= {f"now/{n}": [path.read_bytes()] for n, path in enumerate(captured)}
    files |= {f"steps/{n}": [lines(steps[n : n + 4])] for n in range(0, len(steps), 4)}
    return files | {
        "nameless": [lines(nameless)],
        "a": [saved([a[0], b[2]]), saved([b[2], a[0], a[1]]), b"damaged"],
        "c": [saved(broken("c", 1.0)), saved(broken("c", 2.0)), saved(broken("c"))[:-30]],
        "p": [pickle.dumps([a[1], b[0]]), pickle.dumps([b[0], b[1]])],
        "z": [zipped({"1": files["nim/1"][0], "2": b"?"}), gzip.compress(saved(a[2]))],
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("EPVIZ_CACHE_SEEDS", "3"))))
def test_no_history_changes_the_answer(tmp_path, monkeypatch, cache_folder, captured, seed):
    monkeypatch.setattr(tracer, "PAGE_TRACES", 2 + seed % 3)
    monkeypatch.setattr(outcome_cache, "AT_ONCE", 3)
    monkeypatch.chdir(tmp_path)
    dice, files, run = random.Random(seed), pool(tmp_path, captured), tmp_path / "run"
    write(
        run, {name: files[name][0] for name in dice.sample(list(files), 12)} | {"k": files["c"][0]}
    )
    for _ in range(8):
        for name in dice.sample(list(files), dice.choice([0, 1, 2, 4])):
            if (path := run / name).exists() and dice.random() < 0.5:
                path.unlink()
                continue
            before = path.stat() if path.exists() else None
            write(run, {name: dice.choice(files[name])})
            if before:
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if dice.random() < 0.2 and databases(cache_folder):
            with closing(sqlite3.connect(dice.choice(databases(cache_folder)))) as db, db:
                db.execute("DELETE FROM kept WHERE rowid % 3 = 0")
        source = dice.choice(["run", run, f"../{tmp_path.name}/run", "run", [run / "**", run]])
        views = dice.choice([None, None, FRAMES])
        assert answer(source, views) == uncached(answer, source, views)


def test_only_what_is_new_is_read_and_all_callers_share_it(run, work, monkeypatch):
    first = epviz.check(run)
    assert list(map(len, work())) == [6, 12]
    monkeypatch.chdir(run.parent)
    assert (epviz.check("run"), scan(["./run/"]).episodes) == (first, 12)
    assert epviz.table(run, "agent").equals(epviz.table("run", "agent"))
    assert work() == ([], [])
    epviz.save(broken("late"), run / "6.epv")
    (run / "0.epv").unlink()
    table = epviz.table(run)
    assert work() == (["6.epv"], ["late"])
    assert table.equals(uncached(epviz.table, run))


def test_a_growing_capture_is_read_only_at_its_end(tmp_path, work, monkeypatch):
    monkeypatch.setattr(causes, "MAX_EPISODES", 3)  # That sample is read again until it is full.
    *early, last = sorted(NIM.iterdir())
    write(tmp_path, {path.name: path.read_bytes() for path in early})
    epviz.check(tmp_path)
    before = episodes_of(tmp_path)
    shutil.copy(last, tmp_path)
    work()
    found, (listed, checked) = epviz.check(tmp_path), work()
    after = episodes_of(tmp_path)
    known = set(zip(before.ids, before.versions(), strict=True))
    changed = [p[0] for p in zip(after.ids, after.versions(), strict=True) if p not in known]
    touched = {chunk.id_ for chunk in epviz.load(last)}
    assert checked == sorted(changed) == sorted(touched)
    assert set(listed) <= {path.name for path in [*early[-2:], last]}
    assert found == uncached(epviz.check, tmp_path)


def test_workers_get_only_what_is_not_cached(run, work, monkeypatch):
    class Elsewhere:
        width, calls = 3, 0

        def start(self, call, files):
            self.calls += 1
            return pickle.loads(pickle.dumps(call))

    monkeypatch.setattr(scanning, "BATCH_CACHED", 2)
    scan([run], workers=Elsewhere())
    epviz.save(broken("between"), run / "3b.epv")
    work()
    report = scan([run], workers=(workers := Elsewhere())).to_dict()
    assert (workers.calls, work()) == (1, (["3b.epv"], ["between"]))
    assert report == uncached(scan, [run]).to_dict()


def test_loose_steps_are_parsed_again_but_not_checked_again(tmp_path, work):
    write(tmp_path, {"0": lines(rows("a", 3) + rows("b", 2, done=False))})
    epviz.check(tmp_path)
    write(tmp_path, {"1": lines(rows("b", 4, start=2))})
    work()
    assert epviz.table(tmp_path)["length"].sum() == sum(map(len, epviz.load(tmp_path)))
    assert work() == (["0", "1"], ["b"])


def test_views_have_their_own_outcomes_and_rules_have_none(tmp_path, work):
    epviz.save(epviz.record(TicTacToe(), seed=0)[0].split([4]), tmp_path / "a")
    shorter = {"frames": epviz.ViewRequirement("obs", shift="-1:0")}
    asked = [None, FRAMES, shorter, {"default_policy": shorter}]
    expected = [uncached(epviz.check, tmp_path, views) for views in asked]
    assert expected[0] != expected[1] != expected[2]
    for checks in (4, 0):
        work()
        assert [epviz.check(tmp_path, pickle.loads(pickle.dumps(v))) for v in asked] == expected
        assert len(work()[1]) == checks
    for limit in (-1, 99):
        found = epviz.check(tmp_path, rules={"mine": lambda step, t=limit: step.env_t > t})
        assert ("mine" in {finding.code for finding in found}) == (limit < 0)
    for _ in range(2):
        with pytest.raises(ValueError, match="absent"):
            epviz.check(tmp_path, {"view": epviz.ViewRequirement("absent", shift=-1)})


def test_a_file_too_young_for_its_clock_is_not_trusted(tmp_path, monkeypatch):
    """On a file system that counts whole seconds, a rewrite can leave the same status."""
    epviz.save(broken("a", 1.0), path := tmp_path / "a")
    epviz.save(broken("a", 2.0), other := tmp_path / "b")
    status, second = path.stat(), int(time.time()) * 10**9
    coarse = os.stat_result(status[:10], {"st_mtime_ns": second, "st_ctime_ns": second})
    for module in (discovery, tracer):
        monkeypatch.setattr(module, "stamp_at", lambda path, _=None: disk.stamp_at(path, coarse))
    assert epviz.table(path)["total_reward"][0] == 2
    path.write_bytes(other.read_bytes())
    assert epviz.table(path)["total_reward"][0] == 4


def test_damage_in_place_is_seen(tmp_path):
    epviz.save(broken("a", 1.0), path := tmp_path / "a")
    assert scan([path]).exit_status == 0
    data, before = bytearray(path.read_bytes()), path.stat()
    data[data.index(b"pages/0.safetensors") + 200] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scan([path]).exit_status == 2


def test_a_file_that_is_replaced_while_it_is_listed_is_not_kept(run, tmp_path, monkeypatch):
    epviz.save(broken("stranger"), tmp_path / "x")
    expected, contents = uncached(answer, link := run / "0.epv"), discovery.contents
    link.rename(own := tmp_path / "own")

    def point(target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    point(own)
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "contents", lambda *a: point(tmp_path / "x") or contents(*a))
        assert "stranger" in answer(link)[0]
    point(own)
    assert answer(link) == expected


def test_files_that_go_after_a_cached_opening(run):
    for n in range(6, 10):
        epviz.save(broken(f"bad-{n}"), run / f"{n}.epv")
    episodes_of(run)
    episodes = episodes_of(run)
    assert episodes[0][0].id_ == "bad-0"
    epviz.save(broken("bad-1", 5.0), run / "1.epv")
    epviz.save(broken("bad-8", 5.0), run / "8.epv")
    (run / "9.epv").unlink()
    assert episodes[3][0].get_return() == 2  # The first files are held, as without a cache.
    problems = {o.episode_id: o.problem for o in outcomes(episodes, Examiner()) if o.problem}
    assert {id_: (p.path, p.cause[:14]) for id_, p in problems.items()} == {
        "bad-8": (str(run / "8.epv"), "it has changed"),
        "bad-9": (str(run / "9.epv"), "No such file o"),
    }
    assert answer(run) == uncached(answer, run)


def test_a_damaged_cache_is_passed_over_and_mends_itself(run, cache_folder, work):
    expected, dice = epviz.check(run), random.Random(0)
    (path,) = databases(cache_folder)
    sound = path.read_bytes()
    used = [at for at, byte in enumerate(sound) if byte]
    for number in range(24):
        data = bytearray(sound if number % 4 else sound[: dice.randrange(len(sound))])
        for at in dice.sample(used if number % 3 else range(100), 6):
            data[at : at + 1] = [byte ^ 1 << dice.randrange(8) for byte in data[at : at + 1]]
        path.write_bytes(data)
        assert epviz.check(run) == expected
    for file in path.parent.parent.rglob("*"):
        if file.is_file():
            file.write_bytes(b"junk" * 99)
    assert epviz.check(run) == expected
    path = max(databases(cache_folder), key=lambda path: path.stat().st_mtime_ns)
    path.write_bytes(b"junk" * 99)
    assert epviz.check(run) == expected
    work()
    assert (epviz.check(run), work()) == (expected, ([], []))


def test_values_without_the_signature_are_never_unpickled(run, cache_folder, monkeypatch):
    expected = epviz.check(run)
    (secret,) = cache_folder.rglob("secret")
    (theirs,) = databases(cache_folder)
    secret.unlink()
    epviz.check(run)
    (mine,) = set(databases(cache_folder)) - {theirs}
    shutil.copy(theirs, mine)
    loads = []
    monkeypatch.setattr(cache, "_Unpacking", loads.append)
    assert (epviz.check(run), loads) == (expected, [])


def test_the_cache_is_private_and_holds_no_payloads(tmp_path, monkeypatch, work):
    episode = epviz.SingleAgentEpisode("a")
    episode.add_env_reset("a private observation")
    episode.add_env_step("a private observation", 0, 1.0)
    write(tmp_path, {"a.pkl": pickle.dumps(episode)})
    monkeypatch.setenv("EPVIZ_CACHE_DIR", str(folder := tmp_path / "inside"))
    for _ in range(2):  # The cache lies in the run, and is no part of it.
        assert (scan([tmp_path]).files, scan([tmp_path]).to_dict()["unreadable"]) == (1, [])
    assert b"private" not in databases(folder)[0].read_bytes()
    (home,) = folder.iterdir()
    assert home.stat().st_mode & 0o777 == folder.stat().st_mode & 0o777 == 0o700
    home.chmod(0o777)
    work()
    epviz.check(tmp_path)
    assert work() == (["a.pkl"], ["a"])


@pytest.mark.parametrize("trouble", ["off", "a file", "full", "locked"])
def test_a_cache_that_cannot_be_written(run, cache_folder, monkeypatch, trouble):
    monkeypatch.setattr(cache, "WAIT_SECONDS", 0.01)
    monkeypatch.chdir(run)
    other = sqlite3.connect(":memory:")
    if trouble == "off":
        monkeypatch.setenv("EPVIZ_CACHE_DIR", "off")
    elif trouble == "a file":
        cache_folder.touch()
    elif trouble == "full":
        monkeypatch.setattr(cache, "MAX_BYTES", 6 * 4096)
    else:
        episodes_of(run)
        other = sqlite3.connect(*databases(cache_folder))
        other.execute("BEGIN EXCLUSIVE")
    with closing(other):
        assert answer(run) == answer(run) == uncached(answer, run)
    assert len(list(run.iterdir())) == 6
    assert cache_folder.exists() == (trouble != "off")


def test_processes_and_threads_at_once(run):
    expected = uncached(answer, run)
    command = [sys.executable, "-m", "epviz", "check", run, "--json"]
    others = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(answer, [run] * 6)) == {expected}
        assert set(threads.map(answer, [episodes_of(run)] * 3)) == {expected}
    (report,) = {other.communicate(timeout=100)[0] for other in others}
    assert b'"episodes": 12' in report


def test_an_interrupted_check_keeps_what_it_has_done(run, work, monkeypatch):
    check = suite.check_episode

    def interrupted(own, *rest):
        if own[0].id_ == "bad-5":
            raise KeyboardInterrupt
        return check(own, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(suite, "check_episode", interrupted)
        epviz.check(run)
    work()
    assert (len(epviz.check(run)), work()) == (6, (["5.epv"], ["bad-5", "good-5"]))


def test_other_code_has_another_cache(run, work, monkeypatch, tmp_path):
    epviz.check(run)
    monkeypatch.setattr(surroundings, "_PROGRAM", "another")
    monkeypatch.setattr(surroundings, "_SOURCES", [source := write(tmp_path, {"a.py": b"1"})])
    monkeypatch.setattr(surroundings, "_AT_IMPORT", surroundings._stamps())
    for edit, checks in [(False, 12), (False, 0), (True, 12), (False, 12)]:
        if edit:
            source.write_text("22")
        work()
        epviz.check(run)
        assert len(work()[1]) == checks


@pytest.mark.parametrize("library", ["numpy", "pyarrow", "h5py", "PIL"])
def test_another_version_of_a_reading_library_has_another_cache(library, monkeypatch, tmp_path):
    (source := tmp_path / f"{library}.py").write_text("1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, library, raising=False)
    before = runpy.run_path(surroundings.__file__)["_PROGRAM"]
    assert runpy.run_path(surroundings.__file__)["_PROGRAM"] == before
    source.write_text("22")
    assert runpy.run_path(surroundings.__file__)["_PROGRAM"] != before


class Side(enum.Enum):
    LEFT = 1


def test_an_enum_reads_as_it_does_in_this_process(tmp_path, monkeypatch, work):
    epviz.save(broken("a", agent=Side.LEFT), tmp_path / "a")
    side = Side
    for is_defined, checks in [(True, 1), (True, 0), (False, 1), (False, 0), (True, 1)]:
        monkeypatch.setitem(globals(), "Side", side if is_defined else None)
        (finding,) = epviz.check(tmp_path)
        assert finding.agent_id == (side.LEFT if is_defined else "Side.LEFT")
        assert len(work()[1]) == checks


def test_what_a_run_has_lost_is_dropped(run, cache_folder):
    epviz.check(run)
    assert stored(cache_folder) == 18
    for n in range(4):
        (run / f"{n}.epv").unlink()
    epviz.check(run)
    assert stored(cache_folder) == 6


@pytest.mark.parametrize("why", ["vanished", "idle", "MAX_RUNS", "MAX_BYTES", None])
def test_old_runs_make_room(run, cache_folder, monkeypatch, why):
    epviz.check(run / "0.epv")
    (old,) = databases(cache_folder)
    os.utime(old.parent, (time.time() - 86400 * (31 if why == "idle" else 1),) * 2)
    if why == "vanished":
        (run / "0.epv").unlink()
    elif why in ("MAX_RUNS", "MAX_BYTES"):
        monkeypatch.setattr(cache, why, 1 if why == "MAX_RUNS" else 2 * old.stat().st_size)
    epviz.check(run / "1*")
    assert (old.exists(), len(databases(cache_folder))) == ((False, 1) if why else (True, 2))
