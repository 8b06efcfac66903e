"""Reading episodes before their turn gives what reading them in turn does."""

from dataclasses import replace
from functools import partial

import pytest

import epviz
from epviz.checks import read_ahead as module
from epviz.checks.read_ahead import read_ahead
from epviz.envs.examples import TicTacToe
from epviz.io.catalog import Entry
from epviz.io.surroundings import looks_around


@pytest.fixture
def entry(monkeypatch):
    monkeypatch.setattr(module, "SECONDS", 1e9)
    return Entry.of(next(iter(epviz.record(TicTacToe(), episodes=1, seed=0))))


def counted(entry, reads, steps):
    return [replace(entry, stop=steps, read=lambda: reads.append(steps) or entry.read())]


def test_only_a_few_steps_wait_and_each_is_read_once(entry):
    reads, sizes = [], [200, 201, 202, 5000, 203]
    seen = []
    for (early,), _ in read_ahead(counted(entry, reads, size) for size in sizes):
        seen.append((early.stop, len(reads)))
        early.read()
    assert seen == [(200, 2), (201, 2), (202, 3), (5000, 3), (203, 5)]
    assert reads == sizes


def test_slow_reading_stops_early(entry, monkeypatch):
    monkeypatch.setattr(module, "SECONDS", -1)
    reads = []
    next(read_ahead(counted(entry, reads, 1) for _ in range(9)))
    assert reads == [1]


def test_each_read_gives_a_new_copy(entry):
    (((early,), _),) = read_ahead([[entry]])
    first, second = early.read(), early.read()
    assert first is not second
    assert first.get_return() == second.get_return() == entry.read().get_return()


def test_a_failure_waits_for_its_turn(entry):
    def fail():
        raise epviz.LoadError("run.epv", "it is damaged.")

    (broken, _), (sound, _) = read_ahead([[entry, replace(entry, read=fail)], [entry]])
    assert broken[0].read().id_ == sound[0].read().id_ == entry.episode_id
    with pytest.raises(epviz.LoadError, match="damaged"):
        broken[1].read()


def test_a_look_up_stays_with_its_episode(entry):
    look = looks_around(lambda name: entry.read())
    episodes = [[replace(entry, read=partial(look, name))] for name in "ab"]
    assert [list(noted) for _, noted in read_ahead(episodes)] == [[(look, (n,))] for n in "ab"]
