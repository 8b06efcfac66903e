"""A damaged file of any format gives episodes that validate, or a LoadError."""

import gzip
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epviz
from epviz.io.errors import LoadError
from epviz.io.loader import load
from tests.io.test_loading import zipped

DATA = Path(__file__).parents[1] / "data" / "rllib"
FILES = {
    "pickle": "ma_lost_reward_chunks.pkl",
    "nested pickle": "ma_pz_tictactoe_dictobs.pkl",
    "states": "ma_replay_buffer_state.pkl",
    "episode parquet": "sa_cartpole_episodes.parquet",
    "column parquet": "sa_cartpole_columns_lz4.parquet",
    "json": "old_sa_cartpole_lz4.json",
    "multi-agent json": "old_ma_tictactoe_lz4.json",
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    files = {kind: (DATA / name).read_bytes() for kind, name in FILES.items()}
    path = tmp_path_factory.mktemp("originals") / "saved.epv"
    epviz.save(load(DATA / FILES["pickle"]), path)
    files["epv"] = path.read_bytes()
    files["gzip"] = gzip.compress(files["pickle"], mtime=0)
    files["zip"] = zipped({kind: files[kind] for kind in ("pickle", "epv", "json")})
    return files


def mutated(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        at, size = random.randrange(len(data)), random.choice([1, 1, 4, 40])
        match random.choice(["flip"] * 4 + ["noise", "ones", "drop", "repeat", "cut"]):
            case "flip":
                data[at] ^= 1 << random.randrange(8)
            case "noise":
                data[at : at + size] = random.randbytes(size)
            case "ones":
                data[at : at + size] = b"\xff" * size
            case "drop":
                del data[at + 1 : at + 1 + size]
            case "repeat":
                data[at:at] = data[at : at + size]
            case "cut":
                del data[at + 1 :]
    return data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*FILES, "epv", "gzip", "zip"])
@settings(max_examples=50)
@given(random=st.randoms(use_true_random=True))
def test_episodes_or_a_load_error(originals, tmp_path_factory, kind, random):
    path = tmp_path_factory.mktemp("mutated") / "file"
    path.write_bytes(mutated(originals[kind], random))
    try:
        for chunk in load(path):
            chunk.validate()
            chunk.get_return()
    except LoadError as error:
        assert error.path.startswith(str(path)) and error.cause
