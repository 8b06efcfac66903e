"""`.epv` files: everything round-trips, lazily, and nothing half-written is left."""

import collections
import enum
import json
import pickle
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import epviz
from epviz.io.formats.epv import container, zip_layout
from epviz.io.formats.epv.codec import Decoder, Encoder
from tests import scripts
from tests.engine.support import scenario, single
from tests.io import stored

VERSION_1 = Path(__file__).parents[1] / "data" / "version-1.epv"


def exactly(value):
    """A form in which equal means the same types, dtypes, order and values."""
    if isinstance(value, spaces.Space):
        return value
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        items = value.tolist()
        return (
            type(value),
            value.dtype.str,
            value.shape,
            exactly(items) if value.ndim else repr(items),
        )
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(part)) for key, part in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, [exactly(part) for part in value]
    return type(value), repr(value)


def everything(episode, ids=True):
    state = episode._state()
    state.pop("agent_to_module_mapping_fn", None)
    if not ids:  # These differ each time that an episode is made.
        del state["_start_time"], state["_last_step_time"]
        for _, track in state["window"]["tracks"]:
            del track["id_"]
    return type(episode), exactly(state)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.epv"


def test_odd_values_round_trip(path):
    episodes = stored.version_1()
    epviz.save(episodes, path)
    assert list(map(everything, epviz.load(path))) == list(map(everything, episodes))


@pytest.mark.parametrize("backend", ["lists", "numpy", "tensors", "cpu"])
@settings(max_examples=15)
@given(script=scripts.scripts(), data=st.data())
def test_any_chunks_round_trip(tmp_path_factory, backend, script, data):
    whole = scripts.play(script, backend=backend)
    at = data.draw(st.integers(0, len(whole)))
    chunks = [*whole.split([at], data.draw(st.integers(0, 3))), whole[at:]]
    path = tmp_path_factory.mktemp("epv") / "chunks.epv"
    epviz.save(chunks, path)
    loaded = epviz.load(path)
    assert list(map(everything, loaded)) == list(map(everything, chunks))
    assert scripts.plain(epviz.concat(loaded[:2]).get_rewards()) == scripts.plain(
        whole.get_rewards()
    )


def test_the_version_1_file_opens_whole():
    loaded = epviz.load(VERSION_1)
    assert [everything(e, ids=False) for e in loaded] == [
        everything(e, ids=False) for e in stored.version_1()
    ]
    assert [chunk.hanging_end["b"].reward for chunk in loaded[:2]] == [3, 7]
    assert epviz.concat(loaded[:3]).get_rewards()["b"] == [31]
    assert loaded[5].violations[0].data == {"reward": 5}
    assert loaded[6].module_for(7) == "module 1"
    assert loaded[9].get_observations().dtype == torch.bfloat16


def test_the_version_1_pickle_opens_whole():
    """A user's own pickle of epviz episodes, which they trust."""
    loaded = pickle.loads(VERSION_1.with_suffix(".pkl").read_bytes())
    expected = stored.version_1()[:6]
    assert [everything(e, ids=False) for e in loaded] == [
        everything(e, ids=False) for e in expected
    ]


def test_tensors_open_as_numpy_without_torch():
    code = (
        "import sys; sys.modules['torch'] = None; import epviz;"
        f"seen = epviz.load({str(VERSION_1)!r})[9].get_observations(); print(seen.dtype, seen[0])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("float32 [0.5 1.5]\n", "")


def test_it_is_json_and_safetensors_only():
    with zipfile.ZipFile(VERSION_1) as archive:
        index = json.loads(archive.read("epviz.json"))
        assert (index["version"], len(index["records"])) == (1, 10)
        pages = [f"pages/{number}.safetensors" for number in range(10)]
        assert archive.namelist() == ["epviz-format", *pages, "epviz.json"]
        assert all("json" in safetensors.numpy.load(archive.read(page)) for page in pages)


def test_listing_and_reading_one_touch_no_other_page(path, monkeypatch):
    epviz.save((single([t, t]) for t in range(300)), path)
    opened, read = [], zip_layout.read
    monkeypatch.setattr(
        zip_layout, "read", lambda *where: opened.append(read(*where)) or opened[-1]
    )
    loaded = epviz.load(path)
    assert len(loaded) == 300
    assert loaded[200].get_observations() == [200, 200]
    with zipfile.ZipFile(path) as archive:
        assert opened == [archive.read("pages/200.safetensors")]


def test_each_read_is_independent_and_a_file_can_be_saved_over_itself(path):
    epviz.save([single([0, 1]), single([2, 3])], path)
    loaded = epviz.load(path)
    loaded[0].set_observations(new_data=9, at_indices=0)
    epviz.save([loaded[1], loaded[0]], path)
    assert [episode.get_observations() for episode in epviz.load(path)] == [[2, 3], [0, 1]]


def test_rllibs_episodes_are_saved_as_imports(path):
    epviz.save(epviz.to_rllib(scenario("turns")), path)
    (loaded,) = epviz.load(path)
    assert loaded._window.inferred
    assert loaded.get_rewards() == {"x": [1, 4, 16], "o": [2, -24]}


class Team(enum.Enum):
    RED = 1


class Colour:
    def __repr__(self):
        return "red"


def test_enum_ids_come_back_as_members_if_their_class_is_there_and_else_as_text(path):
    unreachable = enum.Enum("Side", "BLUE").BLUE
    epviz.save(epviz.MultiAgentEpisode(observations=[{Team.RED: 0, unreachable: 1}]), path)
    assert epviz.load(path)[0].get_observations(0) == {Team.RED: 0, "Side.BLUE": 1}


def inside_itself():
    episode = single([0])
    episode.custom_data["loop"] = loop = []
    loop.append(loop)
    return episode


def with_info(info):
    episode = epviz.MultiAgentEpisode("E")
    episode.add_env_reset(observations={"a": 0})
    episode.add_env_step({"a": 1}, {"a": 0}, {"a": 0}, {"a": info})
    return episode


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (
            lambda: with_info({"env": {"lock": threading.Lock()}}),
            r"'E': at env step 1, agent 'a''s infos\['env'\]\['lock'\] is a _thread.lock",
        ),
        (lambda: single([Colour()]), r"observations is a tests.io.test_epv.Colour"),
        (lambda: single([0], observation_space=spaces.Space()), "observation_space is a gymnasium"),
        (lambda: single([torch.zeros(1)]).to("meta"), "meta tensors have no values"),
        (inside_itself, r"custom_data\['loop'\].*inside itself"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name_and_the_old_file_stays(path, make, says):
    epviz.save(single([5]), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=says):
        epviz.save([single([0]), make()], path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_lenient_encoder_stores_the_repr_and_says_so():
    told = []
    encoder = Encoder(told.append)
    data = encoder.encode({"colour": Colour()})
    assert repr(Decoder(*encoder.take()).decode(data)) == "{'colour': <not stored: red>}"
    assert told == ["a tests.io.test_epv.Colour"]


def test_named_tuples_keep_their_fields(path):
    point = collections.namedtuple("Point", "x y")
    epviz.save(single([point(1, 2), point(3, 4)]).to_numpy(), path)
    seen = pickle.loads(pickle.dumps(epviz.load(path)[0])).get_observations(1)
    assert (seen, seen.y, type(seen).__name__) == ((3, 4), 4, "Point")


def test_bad_targets_are_named(tmp_path):
    with pytest.raises(IsADirectoryError, match="got the folder"):
        epviz.save(single([0]), tmp_path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        epviz.save(single([0]), tmp_path / "absent" / "run.epv")
    with pytest.raises(TypeError, match="got str"):
        epviz.save("run.epv", tmp_path / "run.epv")


def test_a_newer_file_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 3)
        epviz.save(single([0]), path)
    with pytest.raises(epviz.LoadError, match=r"run\.epv.*version 3.*Upgrade"):
        epviz.load(path)


def test_damage_is_noticed_and_spares_the_other_episodes(path):
    marker = np.float64([1234.5678])
    epviz.save([single([marker]), single([0, 1])], path)
    data = path.read_bytes()
    path.write_bytes(data.replace(marker.tobytes(), (marker + 1).tobytes()))
    loaded = epviz.load(path)
    assert loaded[1].get_observations() == [0, 1]
    with pytest.raises(epviz.LoadError, match=r"run\.epv.*damaged.*CRC"):
        loaded[0]
    path.write_bytes(data[:-30])
    with pytest.raises(epviz.LoadError, match=r"run\.epv.*cut short"):
        epviz.load(path)
