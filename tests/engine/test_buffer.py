"""`InfiniteLookbackBuffer` against a plain list, and spaces as plain data."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from epviz import InfiniteLookbackBuffer
from epviz.engine.rllib_layout.space_dicts import discrete, space_from_dict, space_to_dict
from tests.scripts import plain

INDEX = st.integers(-9, 9)


def buffer_of(data, lookback, finalized, space=None):
    buffer = InfiniteLookbackBuffer(data, lookback, space)
    if finalized:
        buffer.finalize()
    return buffer


@given(st.integers(0, 3), st.integers(0, 4), st.booleans(), st.booleans(), INDEX, INDEX)
def test_indices_count_from_the_end_of_the_lookback(lookback, size, finalized, back, i, j):
    entries = {t: 100 + t for t in range(-lookback, size)}
    buffer = buffer_of(list(entries.values()), lookback, finalized)
    start, stop = (index if index >= 0 or back else size + index for index in (i, j))

    def get(indices, **options):
        return plain(buffer.get(indices, neg_index_as_lookback=back, **options))

    assert plain(list(buffer)) == get(None) == [entries[t] for t in range(size)]
    assert (len(buffer), buffer.len_incl_lookback()) == (size, lookback + size)
    assert get(slice(i, j)) == [entries[t] for t in range(start, stop) if t in entries]
    assert get(slice(i, j), fill=-1) == [entries.get(t, -1) for t in range(start, stop)]
    assert get([i, j], fill=-1) == [entries.get(start, -1), entries.get(stop, -1)]
    if start in entries:
        assert get(i) == entries[start]
        buffer.set(0.5, at_indices=i, neg_index_as_lookback=back)
        assert plain(buffer.data) == list((entries | {start: 0.5}).values())
    else:
        with pytest.raises(IndexError):
            get(i)
        with pytest.raises(IndexError):
            buffer.set(0, at_indices=i, neg_index_as_lookback=back)


@pytest.mark.parametrize("finalized", [False, True])
def test_growing_and_shrinking(finalized):
    buffer = buffer_of([0, 1], 1, finalized)
    buffer.append(2)
    buffer.extend([3, 4])
    buffer.extend(np.array([5]))
    buffer.concat(buffer_of([-1, 6], 1, not finalized))
    before = buffer.get()
    buffer.pop()
    buffer.pop(2)
    buffer.append(7)
    assert (plain(buffer.data), buffer.finalized) == ([0, 1, 3, 4, 5, 7], finalized)
    assert plain(before) == [1, 2, 3, 4, 5, 6]
    with pytest.raises(IndexError):
        buffer.pop(6)


@pytest.mark.parametrize("finalized", [False, True])
def test_states_and_pickles_restore_a_buffer(finalized):
    space = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))])
    buffer = buffer_of([(n, np.full(2, n, np.float32)) for n in range(3)], 1, finalized, space)
    assert InfiniteLookbackBuffer.from_state(buffer.get_state()) == buffer
    restored = pickle.loads(pickle.dumps(buffer))
    assert restored == buffer
    restored[0] = restored[1]
    assert restored != buffer


def test_adding_makes_a_new_buffer():
    buffer = InfiniteLookbackBuffer([0, 1], lookback=1)
    assert list(buffer + [2]) == list(buffer + InfiniteLookbackBuffer([9, 2], 1)) == [1, 2]  # noqa: RUF005
    assert buffer.data == [0, 1]


BOX = spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf]))


@pytest.mark.parametrize(
    "space",
    [
        BOX,
        spaces.Box(0, 255, (2, 2, 3), np.uint8),
        spaces.Box(0, 1, ()),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(3, start=-1),
        discrete(3, 0, np.int32),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 3]),
        spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, 0]]),
        spaces.Text(5, min_length=2, charset="abc"),
        spaces.Dict([("z", BOX), ("space", spaces.Tuple([spaces.Discrete(2), BOX]))]),
        spaces.Sequence(BOX, stack=True),
        spaces.Graph(BOX, None),
        spaces.OneOf([BOX, spaces.Discrete(2)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_spaces_survive_json(space):
    restored = space_from_dict(json.loads(json.dumps(space_to_dict(space))))
    assert (restored, restored.dtype, repr(restored)) == (space, space.dtype, repr(space))


def test_unknown_spaces_are_named():
    with pytest.raises(ValueError, match="Space"):
        space_to_dict(spaces.Space())
    with pytest.raises(ValueError, match="'moon'"):
        space_from_dict({"space": "moon"})
