"""Both versions of a capture's format, with no Ray.

The samples hold the same three runners of tests/rllib/test_capture.py: `GAME`, `Walk` with model
inputs, and TicTacToe, for two samples of three steps each. Commit c237436 wrote version 1.
"""

import io
import json
import shutil
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import epviz
from epviz.engine.values import same
from epviz.io.formats.capture import settings_of
from epviz.io.formats.epv import packed
from epviz.io.formats.epv.codec import Decoder, Encoder
from epviz.io.formats.epv.column_codec import ColumnReader, ColumnWriter
from tests.io.test_mutations import mutated

SAMPLES = {v: Path(__file__).parents[1] / "data" / f"version-{v}-capture" for v in (1, 2)}
LAST = max(SAMPLES[2].glob("*/00000000.epv"))


@pytest.mark.parametrize("version", SAMPLES)
def test_the_samples_open_whole(version):
    folder = SAMPLES[version]
    for file in folder.glob("*/*"):
        assert json.loads(zipfile.ZipFile(file).read("epviz.json"))["version"] == version
    game, walk, _, noughts, _ = episodes = list(epviz.load(folder))
    assert [len(episode) for episode in episodes] == [6, 5, 1, 5, 1]
    assert game.get_rewards(env_steps=False) == {"a": [4.75, -1], "b": [1, 2, 8, 16]}
    assert np.ravel(walk.get_observations()).tolist() == [1, 2, 3, 4, 5, 6]
    got = [info["got"] for info in walk.get_infos()[1:]]
    assert got == np.ravel(walk.get_actions()).tolist() and got[1] == pytest.approx(17.319885)
    assert walk.get_extra_model_outputs("model_actions", 0) == pytest.approx(1.965179)
    assert np.ravel(walk._window.tracks[None].inputs[3]["obs"]).tolist() == [4]
    assert noughts.get_actions(env_steps=False) == {"player2": [2, 5, 8], "player1": [4, 2]}
    chunks = list(epviz.load(folder, rllib_chunks=True))
    assert [chunk.get_return() for chunk in chunks] == [3, 27.75, 3, 4.5, 0.5, 0, -0.5, 0]
    for side in (noughts, chunks[6]):
        assert side.get_observations(-1)["player2"].tolist() == [0, 0, 1, 0, -1, 1, 0, 0, 1]
    assert [(f.code, f.episode_id) for f in epviz.check(folder)] == [("time-map", game.id_)]
    stamps = {(s.trial, s.iteration, s.config.get("gamma")) for s in map(settings_of, chunks)}
    assert stamps == {(None, None, None) if version == 1 else ("5f3a1_00002", 7, 0.99)}


def test_both_versions_share_a_folder(tmp_path):
    for folder in SAMPLES.values():
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert sorted(epviz.table(tmp_path)["iteration"].fillna(0)) == [0] * 5 + [7] * 5


def test_records_of_other_kinds_are_passed_over(tmp_path):
    frames = [np.full((16, 16, 3), shade, np.uint8) for shade in range(4)]
    path = shutil.copytree(SAMPLES[2], tmp_path / "run") / "other.epv"
    with path.open("wb") as file:
        writer = packed.PackedWriter(file, Encoder())
        writer.add({"kind": "capture-other", "id": "x"}, lambda columns: columns.column(frames))
        writer.finish({})
        writer.close({})
    loaded = epviz.load(path.parent)
    assert (len(loaded), list(loaded.problems)) == (5, [])
    file = packed.PackedFile.at(path)
    line, columns = packed.read(file.spot(file.records[0]))
    assert same(columns.column(line), frames)


def exactly(a, b):
    if type(a) is dict:
        return type(b) is dict and exactly(list(a.items()), list(b.items()))
    if type(a) in (list, tuple):
        return isinstance(b, type(a)) and len(a) == len(b) and all(map(exactly, a, b))
    if isinstance(a, np.ndarray | np.generic):
        return type(a) is type(b) and a.dtype == b.dtype and same(a, b)
    return type(a) is type(b) and repr(a) == repr(b)


ARRAYS = st.builds(
    np.full,
    st.sampled_from([(), (0,), (2,), (2, 3)]),
    st.integers(0, 3),
    st.sampled_from(["f4", "u1", "?", ">i4"]),
)
LEAVES = [st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=2), ARRAYS]
LEAVES.append(st.builds(np.float32, st.integers(0, 3)))


def nested(parts):
    keys = st.sampled_from(["a", "b", 1])
    return st.one_of(st.dictionaries(keys, parts), st.tuples(parts, parts), st.lists(parts))


VALUES = st.recursive(st.one_of(LEAVES), nested, max_leaves=4)
COLUMNS = st.one_of(st.lists(values, max_size=5) for values in (VALUES, *LEAVES))


@settings(max_examples=200)
@given(first=COLUMNS, before=COLUMNS, after=COLUMNS, repeats=st.integers(1, 2))
def test_a_column_comes_back_exactly_whatever_it_shares(first, before, after, repeats):
    encoder, written = Encoder(), {}
    columns = first * repeats, before + first * repeats + after
    writers = ColumnWriter(encoder), ColumnWriter(encoder)
    writers[0].remember_in(written, 0)
    writers[1].refer_to(written, len(before))
    lines = json.loads(json.dumps([w.column(c) for w, c in zip(writers, columns, strict=True)]))
    pools, spaces = encoder.take_pools()
    tensors = {name: np.frombuffer(b"".join(pool.blocks()), name) for name, pool in pools.items()}
    stored = [tuple(map(b"".join, writer.blocks)) for writer in writers]
    for data, line, column in zip(stored, lines, columns, strict=True):
        reader = ColumnReader(data, Decoder(tensors, spaces))
        reader.earlier = {0: stored[0]}
        assert exactly(column, reader.column(line))


def test_a_column_stores_only_the_rows_that_it_does_not_repeat():
    rows, written = list(np.arange(80, dtype=np.float32).reshape(10, 8)), {}
    first, second = ColumnWriter(Encoder()), ColumnWriter(Encoder())
    first.remember_in(written, 0)
    first.column(rows[2:])
    second.refer_to(written, 2)
    second.column(np.array(rows))
    assert (first.sizes, second.sizes) == ([0, 8 * 32], [0, 2 * 32])


def with_damaged_json(random):
    """The checksums are right, so the damage reaches the reader."""
    with zipfile.ZipFile(LAST) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        members = {name: source.read(name) for name in source.namelist()}
        pools = safetensors.numpy.load(members["packed/0.safetensors"])
        name = random.choice(["json.z", "columns.z", "records.json.z", "common.json.z"])
        damaged = zlib.compress(mutated(zlib.decompress((members | pools)[name]), random))
        if name in pools:
            pools[name] = np.frombuffer(damaged, np.uint8)
            name, damaged = "packed/0.safetensors", safetensors.numpy.save(pools)
        for member, data in (members | {name: damaged}).items():
            target.writestr(member, data)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(random=st.randoms(use_true_random=True), inside=st.booleans())
def test_a_damaged_file_gives_episodes_or_a_load_error(tmp_path_factory, random, inside):
    path = tmp_path_factory.mktemp("damaged") / "file.epv"
    path.write_bytes(with_damaged_json(random) if inside else mutated(LAST.read_bytes(), random))
    for side in (False, True):
        try:
            for chunk in epviz.load(path, rllib_chunks=side):
                chunk.validate()
                chunk.get_return()
        except epviz.LoadError as error:
            assert error.path.startswith(str(path)) and error.cause
