"""What saving and loading do to the disk, to memory and to messages."""

import gc
import os
import stat
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import epviz
from epviz.engine.rllib_layout import space_dicts
from epviz.io import disk
from tests.engine.support import single


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.epv"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_over_a_file_keeps_its_mode(path, mode):
    epviz.save(single([0]), path)
    path.chmod(mode)
    epviz.save(single([1]), path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert epviz.load(path)[0].get_observations() == [1]


@pytest.fixture
def open_files(path):
    """Without the collector, so that a cycle would show."""
    gc.disable()
    yield lambda: [file for file, pid in disk._HELD if file.path == path and pid == os.getpid()]
    gc.enable()


def test_a_dropped_result_closes_its_file(path, open_files):
    epviz.save(single([0, 1]), path)
    loaded = epviz.load(path)
    episode = loaded[:1][0]
    assert open_files()
    del loaded
    epviz.check(path)
    assert not open_files() and len(episode) == 1


def test_an_error_keeps_no_file_open(path, open_files):
    epviz.save(single([0, 1]), path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(epviz.LoadError) as kept:
        epviz.load(path)
    assert kept.value.__traceback__ and not open_files()


def test_a_text_space_keeps_the_order_of_its_characters(path):
    space = spaces.Text(4, charset="zyx01")
    epviz.save(single(["z0"], observation_space=space), path)
    loaded = epviz.load(path)[0].observation_space
    assert loaded.character_list == tuple("zyx01")
    assert spaces.flatten(loaded, "z0").tolist() == spaces.flatten(space, "z0").tolist()


def test_an_error_spells_out_the_escapes_in_a_name(tmp_path):
    path = tmp_path / "a\x1b[2J\n.epv"
    path.write_text("nothing")
    for source in path, tmp_path:
        with pytest.raises(epviz.LoadError) as raised:
            epviz.load(source)
        assert r"a\x1b[2J\n.epv" in str(raised.value) and "\x1b" not in str(raised.value)
    assert epviz.LoadError(path, "why").path == str(path)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("nest", [lambda image: image, lambda image: {"image": image, "n": 1}])
def test_images_are_streamed(path, packed, nest):
    images = np.random.default_rng(0).integers(256, size=(100, 200, 200, 3), dtype=np.uint8)
    episode = single(list(map(nest, images)))
    if packed:
        episode.to_numpy()
    tracemalloc.start()
    try:
        epviz.save(episode, path)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 10
    finally:
        tracemalloc.stop()
    np.testing.assert_equal(epviz.load(path)[0].get_observations(), episode.get_observations())


@pytest.mark.parametrize("dtype", ["?", ">i4", "f2", "c16", "M8[s]", "U3"])
def test_large_arrays_of_any_type_and_layout(path, dtype):
    array = np.arange(6000).reshape(2, -1).astype(dtype)
    episode = single([0])
    episode.custom_data["all"] = [b"x", array, array.T, array[:, ::-2], list(array), np.ones(3)]
    epviz.save(episode, path)
    np.testing.assert_equal(epviz.load(path)[0].custom_data, episode.custom_data)


class Key(dict):
    def __hash__(self):
        return 0


def test_what_load_would_refuse_is_not_saved(path, monkeypatch):
    monkeypatch.setattr(space_dicts, "MAX_BOUND_BYTES", 1000)
    torn, keyed = single([0, 1]), single([0])
    torn._window.tracks[None].actions.append(3)
    keyed.custom_data["seen"] = {(1, Key())}
    wide = single([0], observation_space=spaces.Box(0, 1, (1000,)))
    for episode, says in (torn, "damaged"), (keyed, "Key as a key"), (wide, "observation_space"):
        with pytest.raises(ValueError, match=f"Cannot save episode 'one'.*{says}"):
            epviz.save(episode, path)
    assert not list(path.parent.iterdir())


def test_a_name_that_leads_nowhere_is_spelt_out_too(tmp_path):
    episode, name = epviz.SingleAgentEpisode(observations=[0]), tmp_path / "a\x1b[2J"
    with pytest.raises(FileNotFoundError, match=r"matches .*a\\x1b\[2J"):
        epviz.load(name)
    with pytest.raises(FileNotFoundError) as raised:
        epviz.save(episode, name / "game.epv")
    assert str(raised.value).count(r"a\x1b[2J") == 2
