"""Parquet's column types, and what files must not be able to do."""

import io
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from epviz.engine.rllib_layout.space_dicts import space_to_dict
from epviz.io import limits
from epviz.io.errors import LoadError
from tests.io.test_offline import SAMPLES, batch, columns, lines, pack, read, rows

IMAGES = np.arange(18, dtype=np.uint8).reshape(3, 2, 3)


class Marker:
    """Unpickling it the usual way creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def parquet(data, **options):
    pq.write_table(pa.table(data), file := io.BytesIO(), **options)
    return file.getvalue()


def extension(name, storage, metadata):
    """An extension array as another program writes it, with no type registered here."""

    class Stored(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return metadata

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return cls(storage_type, name)

    return pa.ExtensionArray.from_storage(Stored(storage.type, name), storage)


def with_observations(three):
    return parquet(columns(rows("a", 2)) | {"obs": three[:2], "new_obs": three[1:]})


def flat(kind=pa.large_list):
    return pa.array(IMAGES.reshape(3, 6).tolist(), kind(pa.uint8()))


def recorded(observations, **more):
    def buffer(data):
        return {"data": data, "lookback": 0, "finalized": False, "space": None}

    state = {"id_": "a", "t_started": 0, "is_terminated": True, "is_truncated": False}
    state |= {"observations": buffer(observations), "infos": buffer([{}, {}])}
    state |= {"actions": buffer([1]), "rewards": buffer([0.5]), **more}
    return parquet({"item": [msgpack.packb(state)]})


@pytest.mark.parametrize(
    "column",
    [
        lambda: extension("ray.data.arrow_tensor", flat(pa.list_), b"[2, 3]"),
        lambda: extension("ray.data.arrow_tensor_v2", flat(), pickle.dumps((2, 3))),
        lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES),
        lambda: extension(
            "ray.data.arrow_variable_shaped_tensor",
            pa.StructArray.from_arrays([flat(), pa.array([[2, 3]] * 3)], ["data", "shape"]),
            b"2",
        ),
        lambda: extension(
            "ray.data.arrow_pickled_object", pa.array(map(pickle.dumps, IMAGES), pa.binary()), b""
        ),
        lambda: pa.array(IMAGES.tolist(), pa.list_(pa.list_(pa.uint8()))),
        lambda: pa.array(map(pack, IMAGES)),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_images_in_every_kind_of_column(column, nested):
    array = column()
    if nested:
        array = pa.StructArray.from_arrays([pa.array(["x", "y", "x"]), array], ["word", "image"])
    (episode,) = read(with_observations(array))
    seen = episode.to_numpy().get_observations()
    if nested:
        assert seen["word"].tolist() == ["x", "y", "x"]
    np.testing.assert_array_equal(seen["image"] if nested else seen, IMAGES, strict=True)
    assert episode.violations == []


@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 2},
        {"compression": "zstd", "use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"eps_id": "DELTA_BYTE_ARRAY"}},
        {"store_schema": False},
    ],
)
def test_writer_options_change_nothing(options):
    infos = pa.array([[("lives", t)] for t in range(5)], pa.map_(pa.string(), pa.int8()))
    (episode,) = read(parquet(columns(rows("a", 5)) | {"infos": infos}, **options))
    assert (episode.id_, episode.get_actions()) == ("a", [10, 11, 12, 13, 14])
    assert episode.get_infos(3) == {"lives": 3}


def test_a_batch_in_each_row():
    steps = rows(5, 4)
    (episode,) = read(parquet(columns([batch(steps[:3]), batch(steps[3:])])))
    assert (episode.id_, episode.get_observations()) == ("5", [0, 1, 2, 3, 4])


def test_recorded_episodes_get_their_tuples_back():
    space = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(9)] * 2))
    seen = [{"pair": (1, 2)}, {"pair": (3, 4)}]
    (episode,) = read(recorded(seen, _observation_space=space_to_dict(space)))
    assert (episode.get_observations(), episode.observation_space) == (seen, space)


def test_no_pickle_in_a_file_runs(tmp_path):
    marker = Marker(tmp_path / "marker")
    code = pickle.dumps(marker)
    for data in [
        lines(rows("a", 1, obs=pack(marker))),
        recorded([{b"nd": True, b"kind": b"O", b"data": code}] * 2),
        with_observations(extension("ray.data.arrow_pickled_object", pa.array([code] * 3), b"")),
    ]:
        assert len(read(data)) == 1
    with pytest.raises(LoadError, match="column 'obs'"):
        read(with_observations(extension("ray.data.arrow_tensor", flat(), code)))
    assert not marker.path.exists()
    pickle.loads(code)
    assert marker.path.exists()


def test_what_msgpack_numpy_patches_is_never_called(monkeypatch):
    data = (SAMPLES / "sa_cartpole_episodes.parquet").read_bytes()
    lengths = list(map(len, read(data)))
    for name in ("Unpacker", "unpackb", "unpack", "loads", "load"):
        monkeypatch.setattr(msgpack, name, lambda *_, **__: pytest.fail("It would unpickle."))
    assert lengths and list(map(len, read(data))) == lengths


def test_a_registered_extension_type_is_never_called():
    calls = []

    class Spy(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            calls.append(serialized)
            return cls(storage_type, "tests.spy")

    data = with_observations(extension("tests.spy", flat(), b"payload"))
    pa.register_extension_type(Spy(flat().type, "tests.spy"))
    try:
        (episode,) = read(data)
        assert (calls, episode.get_observations(0).tolist()) == ([], [0, 1, 2, 3, 4, 5])
        pq.ParquetFile(io.BytesIO(data))
        assert b"payload" in calls
    finally:
        pa.unregister_extension_type("tests.spy")


def test_reading_imports_no_ray():
    script = "import sys, epviz; print(len(epviz.load(sys.argv[1])[0]), 'ray' in sys.modules)"
    command = [sys.executable, "-c", script, SAMPLES / "sa_cartpole_columns_lz4.parquet"]
    assert subprocess.check_output(command, text=True).split() == ["11", "False"]


@pytest.mark.parametrize(
    "large",
    [
        lambda: lines(rows("a", 1, obs=pack(bytes(20 << 20)))),
        lambda: lines(rows("a", 1, obs=pack(bytes(20 << 20), store_size=False))),
        lambda: lines(rows("a", 100, obs=pack(bytes(200 << 10)))),
        lambda: parquet({"obs": np.zeros(3 << 20), "actions": np.zeros(3 << 20)}),
        lambda: parquet({"item": [bytes(20 << 20)]}, compression="zstd"),
        lambda: parquet({"item": [msgpack.packb([[]] * 400_000)]}),
    ],
)
def test_data_past_the_limits_is_refused_before_it_is_unpacked(large, monkeypatch):
    data = large()
    monkeypatch.setattr(limits, "MAX_CELL_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(LoadError, match="more than the limit"):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: parquet(columns(rows("a", 2)))[:-9], "cut short"),
        (lambda: parquet({"price": [1]}), "row 1: expected RLlib's column 'obs'"),
        (lambda: parquet({"item": [b"\xdd\x7f\xff\xff\xff"]}), "row 1: .*cut short"),
        (lambda: parquet({"item": [b"\x91" * 500 + b"\x00"]}), "row 1: .*nested deeper"),
        (lambda: parquet({"item": [msgpack.packb({"id_": "a"})]}), "row 1: it lacks"),
        (lambda: recorded([{b"nd": True, b"type": "O", b"data": bytes(8)}] * 2), "row 1"),
        (
            lambda: with_observations(extension("ray.data.arrow_tensor", flat(), b"[4]")),
            r"column 'obs': a tensor of shape \(4,\) has 6 values",
        ),
    ],
)
def test_bad_parquet_names_the_cause(data, cause):
    with pytest.raises(LoadError, match=cause):
        read(data())


def uncompressed(name):
    return parquet(pq.read_table(SAMPLES / name).slice(0, 12), compression="none")


@pytest.mark.parametrize(
    "original",
    [
        lambda: uncompressed("sa_cartpole_episodes.parquet"),
        lambda: uncompressed("sa_cartpole_columns_lz4.parquet"),
        lambda: (SAMPLES / "old_ma_tictactoe_lz4.json").read_bytes(),
        lambda: lines(rows("a", 4, agent_index=0) + rows("a", 3, agent_index=1)),
    ],
)
def test_mutated_files_give_valid_episodes_or_a_load_error(original):
    data, rng, refused = original(), random.Random(0), 0
    for _ in range(100):
        mutated, place = bytearray(data), rng.randrange(4, len(data))
        new = rng.choice([b"", rng.randbytes(1), json.dumps(rng.randrange(10)).encode()])
        mutated[place : place + 1] = new
        try:
            read(bytes(mutated))
        except LoadError as error:
            assert error.path == "file-0"
            refused += 1
    assert 0 < refused < 100
