"""Counting the env steps at which something happened."""

from itertools import combinations

from epviz.engine import stamps


def test_counting_is_right_with_and_without_gaps():
    for size in range(6):
        for times in combinations(range(5), size):
            for env_t in range(-2, 7):
                expected = sum(t <= env_t for t in times)
                assert stamps.count_by(stamps.from_array(times), env_t) == expected
