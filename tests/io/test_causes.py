"""A sound file opens, or its error gives the true cause. It is never called damaged."""

import base64
import pickle

import lz4.frame
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces

from epviz import LoadError
from epviz.engine.rllib_layout import space_dicts
from tests.io.test_offline import columns, lines, read, rows
from tests.io.test_offline_parquet import parquet

SEEN = np.float32([[0, 1], [2, 3]])


def batch_with(cell):
    steps = {"type": "SampleBatch", "actions": [0, 1], "rewards": [1, 2], "dones": [False, True]}
    return lines([steps | {"obs": base64.b64encode(lz4.frame.compress(cell)).decode()}])


def made_by(module, function):
    """A pickle that calls a function as numpy calls its own `_frombuffer`."""
    arguments = pickle.dumps((SEEN.tobytes(), SEEN.dtype, SEEN.shape, "C"), 3)[2:-1]
    return f"c{module}\n{function}\n".encode() + arguments + b"R."


def state(info=None, protocol=5, **more):
    fields = {"id_": "e", "observations": [0, 1], "actions": [0], "rewards": [1.0]}
    return pickle.dumps(fields | {"infos": [{}, {"value": info}]} | more, protocol)


def test_cells_as_ray_pickled_them_in_2020():
    (episode,) = read(batch_with(made_by("ray.cloudpickle.cloudpickle_fast", "_numpy_frombuffer")))
    np.testing.assert_array_equal(episode.get_observations(slice(0, 2)), SEEN, strict=True)


@pytest.mark.parametrize("protocol", [2, 5])
def test_record_arrays(protocol):
    records = np.rec.array([(1, 2.5), (3, 4.5)], names="id,x")
    (episode,) = read(state([records, records[1]], protocol))
    whole, one = episode.get_infos(1)["value"]
    assert (whole["x"].tolist(), one["id"]) == ([2.5, 4.5], 3)


def test_text_inside_structs_and_lists_over_several_row_groups():
    infos = pa.array([{"phase": f"p{t}", "tags": ["a", f"t{t}"]} for t in range(5)])
    (episode,) = read(parquet(columns(rows("a", 5)) | {"infos": infos}, row_group_size=2))
    assert episode.get_infos(slice(0, 5)) == infos.to_pylist()


def nested(depth):
    return [nested(depth - 1)] if depth else []


ARROW = bytes(16) + pa.schema([("list", pa.int32())]).serialize().to_pybytes()
WIDE = space_dicts.space_to_dict(spaces.Box(0, 1, (1000,)))
CAUSES = {
    "pyarrow.serialize": batch_with(ARROW),
    "column 'obs' is made by 'my.codec.unpack'": batch_with(made_by("my.codec", "unpack")),
    "a column is made by 'numpy.ma": state(observations=np.ma.array([0, 1])),
    "deeper than the limit of 100": state(nested(150)),
    "bounds exceed the limit": state(_observation_space=WIDE),
    "out of band": pickle.dumps(np.ones(2), 5, buffer_callback=[].append),
    "protocol 6": b"\x80\x06N.",
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_true_cause_is_given(monkeypatch, cause):
    monkeypatch.setattr(space_dicts, "MAX_BOUND_BYTES", 1000)
    with pytest.raises(LoadError) as raised:
        read(CAUSES[cause])
    assert cause in raised.value.cause and "damaged" not in raised.value.cause
