"""Walking through nested values."""

from collections import namedtuple
from types import MappingProxyType

import pytest

from epviz.engine.values import descend, leaves_with_paths, named_parts, path_text

Point = namedtuple("Point", "x y")
VALUE = {"at": Point(1, 2), "seen": [3, 4], "a/b": [5, "six"], "none": {}}


def walked(value, *args, **limits):
    return {path_text(*keys): leaf for keys, leaf in leaves_with_paths(value, *args, **limits)}


def test_leaves_come_with_their_keys_and_positions():
    expected = {"at/0": 1, "at/1": 2, "seen/0": 3, "seen/1": 4, "a/b/0": 5, "a/b/1": "six"}
    assert walked(VALUE) == expected
    assert list(leaves_with_paths(7)) == [((), 7)]


def test_for_showing_fields_have_names_and_a_vector_is_one_leaf():
    expected = {"at/x": 1, "at/y": 2, "seen": [3, 4], "a/b/0": 5, "a/b/1": "six"}
    assert walked(MappingProxyType(VALUE), named_parts) == expected


def test_a_walk_can_be_limited():
    assert walked(VALUE, depth=1, width=2) == {"at": (1, 2), "seen": [3, 4]}
    assert walked(VALUE, width=1) == {"at/0": 1}


@pytest.mark.parametrize(
    ("path", "reached"),
    [("at/y", (2, [])), ("at/0", (1, [])), ("a/b/1", ("six", [])), ("seen/2", ([3, 4], ["2"]))],
)
def test_a_path_is_followed_as_far_as_it_goes(path, reached):
    assert descend(VALUE, path.split("/")) == reached
