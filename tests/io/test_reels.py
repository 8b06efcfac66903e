"""Frames in files: they are all there, and none is read before it is looked at."""

import pickle
import shutil
import zipfile
from pathlib import Path

import pytest

import epviz
from epviz.engine.chunks import without_frames
from epviz.io import disk
from epviz.io.errors import LoadError
from epviz.io.formats.epv.reels import Reel
from tests.films import filmed, steps_drawn

DATA = Path(__file__).parents[1] / "data"
ALL = list(range(7))


@pytest.fixture
def path(tmp_path):
    episodes = [filmed(), without_frames(filmed(id_="bare")), filmed(multi_agent=False, id_="one")]
    epviz.save([*episodes, filmed(draw="step {}".format, id_="text")], tmp_path / "a.epv")
    return tmp_path / "a.epv"


def assert_whole(loaded):
    assert [steps_drawn(chunk) for chunk in loaded[:3]] == [ALL, [], ALL]
    assert loaded[3].get_frame(4) == "step 4"


def repack(path, keep=lambda name: True):
    with zipfile.ZipFile(path) as old:
        first, *rest = [(name, old.read(name)) for name in old.namelist() if keep(name)]
    with zipfile.ZipFile(path, "w") as new:
        for name, data in [first, *reversed(rest)]:
            new.writestr(name, data)


def test_frames_survive_every_way_to_store_them(path, tmp_path):
    assert_whole(epviz.load(path))
    assert_whole(pickle.loads(pickle.dumps(epviz.load(path))))
    for protocol in (2, 5):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(list(epviz.load(path)), protocol))
        assert_whole(epviz.load(tmp_path / "a.pkl"))
    archive = shutil.make_archive(tmp_path / "run", "zip", tmp_path, "a.epv")
    assert_whole(list(epviz.load(archive)))
    repack(path)
    assert_whole(epviz.load(path))


def test_the_samples_of_the_formats_open():
    assert_whole(epviz.load(DATA / "version-1-frames.epv"))
    assert_whole(epviz.load(DATA / "version-1-frames.pkl"))
    captured = epviz.load(DATA / "version-2-frames")
    assert [steps_drawn(episode) for episode in captured] == [[0, 1, 2, 3], []]


def test_only_the_frame_that_is_asked_for_is_read(path, monkeypatch):
    reads, read = [], Reel.read
    monkeypatch.setattr(Reel, "read", lambda *given: reads.append(given) or read(*given))
    for source in (path, DATA / "version-2-frames"):
        epviz.check(source)
        epviz.table(source, per="step")
    episode = epviz.concat(epviz.load(path)[0].split([3])).to_numpy()
    assert not reads
    assert episode.get_frame(5)[0, 0, 0] == 5
    assert len(reads) == 1


def test_a_file_can_be_saved_over_again_and_again(path):
    episodes = list(epviz.load(path))
    for _ in range(2):
        epviz.save([episode[1:] for episode in episodes], path)
    assert steps_drawn(epviz.load(path)[0]) == ALL[1:]
    path.unlink()
    assert_whole(episodes)


def test_frames_whose_file_is_gone_say_so(path, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "MAX_HELD", 0)
    episode = epviz.load(path)[0]
    epviz.save(filmed(draw=str), path)
    with pytest.raises(LoadError, match=r"a\.epv: it has changed since it was loaded"):
        episode.get_frame(3)
    with pytest.raises(LoadError, match="save under a new name"):
        epviz.save(episode, path)
    assert epviz.load(path)[0].get_frame(3) == "3"
    path.unlink()
    with pytest.raises(LoadError, match=r"a\.epv: it has been moved or deleted"):
        episode.get_frame()
    with pytest.warns(UserWarning, match="Left out 7 frames.*moved or deleted"):
        epviz.save(episode, tmp_path / "b.epv")
    assert epviz.load(tmp_path / "b.epv")[0].get_return() == 5


def test_damage_to_a_frame_costs_only_that_frame(path):
    path.write_bytes(path.read_bytes().replace(b"IHDR", b"ihdr", 1))
    episode = epviz.load(path)[0]
    with pytest.raises(LoadError, match="frame of env step 0 is damaged"):
        episode.get_frame(0)
    for copy_of in (
        lambda: pickle.loads(pickle.dumps(episode)),
        lambda: type(episode).from_state(episode.get_state()),
        lambda: epviz.save(episode, path.with_stem("b")) or epviz.load(path.with_stem("b"))[0],
    ):
        with pytest.warns(UserWarning, match="Left out 1 frame"):
            assert steps_drawn(copy_of()) == ALL[1:]
    repack(path := shutil.copy(DATA / "version-1-frames.epv", path), lambda n: ".frames" not in n)
    with pytest.raises(LoadError, match="frame of env step 0 is missing"):
        epviz.load(path)[0].get_frame(0)


def test_an_episode_with_no_frames_stores_nothing_of_them(tmp_path):
    epviz.save(without_frames(filmed()), tmp_path / "a.epv")
    assert b"frames" not in (tmp_path / "a.epv").read_bytes()
