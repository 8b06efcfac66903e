"""Finding files, archives, problems and progress."""

import gc
import gzip
import io
import os
import pickle
import tempfile
import threading
import zipfile
from pathlib import Path

import pytest

import epviz
from epviz.io import limits, progress
from epviz.io.errors import LoadError
from epviz.io.formats.pickles import pickled_episodes as pickles
from epviz.io.loader import load
from tests.engine.support import scenario

DATA = Path(__file__).parents[1] / "data" / "rllib"


def pickled(name):
    state = {"id_": name, "observations": [0, 1], "actions": [2], "rewards": [3.0]}
    return pickle.dumps(state)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / name


def ids(loaded):
    return [chunk.id_ for chunk in loaded]


def saved(folder):
    epviz.save(load(DATA / "ma_lost_reward_chunks.pkl"), folder / "saved.epv")
    return folder / "saved.epv"


@pytest.mark.parametrize(
    "name",
    [None, "ma_tictactoe_states.pkl", "sa_cartpole_episodes.parquet", "old_sa_cartpole_lz4.json"],
)
def test_content_decides_in_any_wrapping(tmp_path, name):
    source = DATA / name if name else saved(tmp_path)
    want = [(c.id_, len(c), c.get_return()) for c in load(source)]
    assert want
    data = source.read_bytes()
    nested = zipped({"a/b.gz": gzip.compress(zipped({"c": data}))})
    for number, content in enumerate([data, gzip.compress(data), zipped({"x.txt": data}), nested]):
        loaded = load(write(tmp_path, {f"{number}.csv": content}))
        assert [(c.id_, len(c), c.get_return()) for c in loaded] == want


def test_order_and_skipping_in_folders_and_zips(tmp_path):
    wanted = ["run-2/9", "run-2/10", "run-10/1", "z"]
    skipped = [".hidden", ".git/x", "a.partial", "b.tmp", "__MACOSX/c", "run-2/_SUCCESS"]
    files = {name: pickled(name) for name in [*wanted[::-1], *skipped]}
    write(tmp_path / "folder", files)
    (tmp_path / "folder" / "loop").symlink_to(tmp_path / "folder")
    assert ids(load(tmp_path / "folder")) == wanted
    assert ids(load(write(tmp_path, {"all.zip": zipped(files)}))) == wanted
    assert ids(load(tmp_path / "folder" / ".hidden")) == [".hidden"]


def test_globs_and_lists(tmp_path):
    write(tmp_path, {name: pickled(name) for name in ["a[1].pkl", "d/b.pkl", "d/c.bin"]})
    assert ids(load(f"{tmp_path}/**/*.pkl")) == ["a[1].pkl", "d/b.pkl"]
    assert ids(load(f"{tmp_path}/**")) == ["a[1].pkl", "d/b.pkl", "d/c.bin"]
    paths = [tmp_path / "d/c.bin", tmp_path / "a[1].pkl", f"{tmp_path}/d"]
    assert ids(load(paths)) == ["d/c.bin", "a[1].pkl", "d/b.pkl", "d/c.bin"]


BAD = {
    "empty": (b"", "it is empty"),
    "notes": (b"hello", "format is unknown"),
    "short": (pickled("x")[:-9], "cut short"),
    "weights": (pickle.dumps({"w": 1}), "keys \\['w'\\], with no RLlib episode"),
    "half a state": (pickle.dumps({"id_": "x", "observations": [1]}), "number 1 is damaged"),
    "short gzip": (gzip.compress(pickled("x"))[:-9], "cut short"),
    "short zip": (zipped({"x": pickled("x")})[:-30], "cut short"),
    "empty zip": (zipped({}), "no files"),
    "bzip2": (b"BZh91AY", "Unpack it"),
    "pointer": (b"version https://git-lfs.example/spec/v1", "Git LFS"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name):
    path = write(tmp_path, {name: BAD[name][0]})
    with pytest.raises(LoadError, match=BAD[name][1]) as caught:
        load(path)
    assert caught.value.path == str(path)


@pytest.mark.parametrize("in_zip", [False, True])
def test_good_files_open_beside_bad_ones(tmp_path, in_zip):
    files = {"a": pickled("a"), **{name: data for name, (data, _) in BAD.items()}}
    files |= {"short epv": saved(tmp_path).read_bytes()[:-50], "z": pickled("z")}
    write(tmp_path, {"run": zipped(files)} if in_zip else {f"run/{n}": files[n] for n in files})
    with pytest.warns(UserWarning, match="11 of 13 files") as caught:
        loaded = load(tmp_path / "run")
    assert (ids(loaded), len(caught), caught[0].filename) == (["a", "z"], 1, __file__)
    names = sorted([*BAD, "short epv"])
    assert sorted(p.path for p in loaded.problems) == [f"{tmp_path}/run/{n}" for n in names]


def test_nothing_to_read(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        load(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        load(tmp_path / "*.pkl")
    with pytest.raises(LoadError, match="holds no files"):
        load(tmp_path)
    with pytest.raises(TypeError, match="got int"):
        load(3)
    with pytest.raises(ValueError, match="local path"):
        load("s3://bucket/run")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LoadError, match=r"none of its files can be read.\s+\S+pipe: it is a pipe"):
        load(tmp_path)


def test_archive_limits(tmp_path, monkeypatch):
    data = pickled("x")
    for _ in range(limits.MAX_ARCHIVE_DEPTH):
        data = gzip.compress(data)
    assert ids(load(write(tmp_path, {"deep": data}))) == ["x"]
    with pytest.raises(LoadError, match="nested deeper than the limit of 4"):
        load(write(tmp_path, {"deeper": gzip.compress(data)}))
    with pytest.raises(LoadError, match="other than deflate"):
        load(write(tmp_path, {"bz": zipped({"a": pickled("a")}, zipfile.ZIP_BZIP2)}))
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 5000)
    many = pickled("x") * 40
    assert len(load(write(tmp_path, {"fits": gzip.compress(many)}))) == 40
    for content in (gzip.compress(many * 2), zipped({"a": many, "b": many})):
        with pytest.raises(LoadError, match="limit of 5,000 bytes"):
            load(write(tmp_path, {"large": content}))


def test_unpacked_files_last_as_long_as_their_entries(tmp_path, monkeypatch):
    path = write(tmp_path, {"run.gz": gzip.compress(saved(tmp_path).read_bytes())})
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    part = load(path)[1:]
    gc.collect()
    assert part[0].env_t_started == 2 and list(scratch.iterdir())
    del part
    gc.collect()
    assert not list(scratch.iterdir())


def test_pickles_are_never_opened_again(tmp_path):
    write(tmp_path, {name: pickled(name) for name in "abc"})
    loaded = load(tmp_path)
    loaded[0].set_rewards(new_data=9.0, at_indices=0)
    assert loaded[0].get_return() == 3.0
    write(tmp_path, {"b": pickled("another")})
    assert ids(loaded) == ["a", "b", "c"]


def test_the_first_releases_pickle_of_loaded_steps_opens():
    old = pickle.loads((DATA.parent / "version-1-loaded.pkl").read_bytes())
    epviz.testing.assert_episodes_equal(old, load(DATA / "old_sa_cartpole_lz4.json"))


def test_progress_shows_only_for_long_loads(tmp_path, monkeypatch, capsys):
    path = write(tmp_path, {"a": pickled("a")})
    monkeypatch.setattr(progress, "DELAY_SECONDS", 600)
    load(path)
    assert capsys.readouterr() == ("", "")

    shown, show, read = threading.Event(), progress.Progress._show, pickles.chunks_in
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress.Progress, "_show", lambda self: (show(self), shown.set()))
    load(path, progress=False)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(pickles, "chunks_in", lambda *args: shown.wait(30) and read(*args))
    load(path)
    assert capsys.readouterr().err.startswith("Loading 1 file")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("JPY_PARENT_PID", "1")  # A command that a notebook's cell has started.
    load(path, progress=True)
    assert "%" not in capsys.readouterr().err
    monkeypatch.delenv("JPY_PARENT_PID")
    load(path, progress=True)
    assert "100%" in capsys.readouterr().err


def test_damaged_parquet_statistics_do_not_abort_the_process():
    damaged = Path(__file__).parents[1] / "data" / "damaged-statistics.parquet"
    try:
        assert len(load(damaged)) == 4  # Older versions of pyarrow never read the statistics.
    except LoadError as error:
        assert error.path == str(damaged) and "damaged" in error.cause


def test_a_loaded_chunk_is_found_again_by_its_id_and_steps(tmp_path):
    whole = scenario("turns")
    first, second = whole.split([2])
    epviz.save([first, second, second], tmp_path / "run.epv")
    run = epviz.load(tmp_path)
    assert (run.index(run[1]), run.index(second, 2), run.count(second)) == (1, 2, 2)
    assert first in run and whole not in run and 5 not in run
    with pytest.raises(ValueError, match="not among these chunks"):
        run.index(first, 1)
