"""`diff` finds every difference in the data, and none in how it is stored."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import epviz
from epviz.checks.comparing import ABSENT
from tests.engine.support import scenario, scenario_chunks
from tests.scripts import Ledger, Script, Step, plain, play, play_chunks, scripts

STORAGES = st.sampled_from(["lists", "numpy", "tensors", "cpu"])


def walk(observations, **columns):
    steps = len(observations) - 1
    columns = {"actions": [0] * steps, "rewards": [1.0] * steps, **columns}
    return epviz.SingleAgentEpisode(observations=observations, len_lookback_buffer=0, **columns)


def found(a, b, **options):
    return [(d.env_t, d.leaf, plain(d.a), plain(d.b)) for d in epviz.diff(a, b, **options)]


def places(a, b):
    return [difference[:3] for difference in epviz.diff(a, b)]


def cuts_of(script):
    return st.lists(st.integers(0, max(len(script) - 1, 0)), max_size=3 if len(script) else 0)


@settings(max_examples=60)
@given(scripts(), STORAGES, STORAGES, st.integers(0, 3), st.data())
def test_storage_and_cuts_make_no_difference(script, left, right, lookback, data):
    chunks = play_chunks(script, backend=right, cuts=data.draw(cuts_of(script)), lookback=lookback)
    assert epviz.diff(play(script, backend=left), chunks) == []


@settings(max_examples=60)
@given(scripts(), STORAGES)
def test_a_round_trip_through_rllib_makes_no_difference(script, backend):
    whole = play(script, backend=backend)
    assert epviz.diff(whole, epviz.to_rllib(whole, prune=False)) == []


@settings(max_examples=60)
@given(scripts(late_actions=False), STORAGES, st.data())
def test_nor_does_one_of_chunks(script, backend, data):
    whole = play(script)
    chunks = play_chunks(script, backend=backend, cuts=data.draw(cuts_of(script)))
    assert epviz.diff(epviz.to_rllib(chunks, prune=False), whole) == []


@dataclass(frozen=True)
class Planted(Script):
    """A script in which the value at one `(env_t, agent, leaf)` is 1 too high."""

    at: tuple = ()

    def bump(self, value, agent, env_t, path):
        if isinstance(value, dict):
            return {k: self.bump(part, agent, env_t, f"{path}/{k}") for k, part in value.items()}
        if isinstance(value, tuple):
            return tuple(self.bump(dict(enumerate(value)), agent, env_t, path).values())
        return value + 1 if (env_t, agent, path.lstrip("/")) == self.at else value

    def observation(self, agent, env_t):
        return self.bump(super().observation(agent, env_t), agent, env_t, "obs")

    def info(self, agent, env_t):
        return self.bump(super().info(agent, env_t), agent, env_t, "infos")

    def action(self, agent, env_t):
        return self.bump(super().action(agent, env_t), agent, env_t, "actions")

    def extras(self, agent, env_t):
        return self.bump(super().extras(agent, env_t), agent, env_t, "")

    def step_arguments(self, env_t, convert):
        arguments = super().step_arguments(env_t, convert)
        paid = arguments["rewards"].items()
        return {**arguments, "rewards": {a: self.bump(r, a, env_t, "rewards") for a, r in paid}}


def leaves_of(script):
    ledger = Ledger(script)
    for agent in script.agents:
        for env_t, (_, info) in ledger.seen[agent].items():
            seen = ["obs/pos", "obs/parts/0", "obs/parts/1"] if script.nested else ["obs"]
            yield from ((env_t, agent, leaf) for leaf in seen + ["infos/code"] * bool(info))
        for env_t, (_, extras) in ledger.acted[agent].items():
            outputs = [{"vf": "vf", "state": "state/h"}[key] for key in extras]
            yield from ((env_t, agent, leaf) for leaf in ["actions", *outputs])
        yield from ((env_t, agent, "rewards") for env_t in ledger.paid[agent])


@settings(max_examples=120)
@given(scripts(min_steps=1, late_actions=False, silent_endings=False), STORAGES, st.data())
def test_one_planted_change_is_the_one_difference(script, backend, data):
    at = data.draw(st.sampled_from(list(leaves_of(script))))
    planted = Planted(**vars(script), at=at)
    chunks = play_chunks(planted, backend=backend, cuts=data.draw(cuts_of(script)))
    (difference,) = epviz.diff(play(script), chunks)
    assert difference[:3] == at
    assert np.all(np.asarray(difference.b) - difference.a == 1)


@settings(max_examples=60)
@given(scripts(), scripts(), st.integers(1, 5))
def test_differences_are_in_order_and_mirror_each_other(one, other, limit):
    a, b = play(one), play(other)
    differences = epviz.diff(a, b, rtol=0)
    assume(differences)
    assert [d.env_t for d in differences] == sorted(d.env_t for d in differences)
    assert {d[:3] for d in differences} == {d[:3] for d in epviz.diff(b, a, rtol=0)}
    assert list(map(str, epviz.diff(a, b, rtol=0, limit=limit))) == [*map(str, differences[:limit])]


def test_within_a_step_the_order_is_that_of_events():
    def episode(k):
        outputs = {"vf": [0, k], "rewards": [0, k]}
        infos = [{}, {"hp": k}, {}]
        return walk(
            [0, k, 0], actions=[0, k], rewards=[k, 0], infos=infos, extra_model_outputs=outputs
        )

    leaves = ["rewards", "obs", "infos/hp", "actions", "vf", "extra_model_outputs/rewards"]
    assert found(episode(1), episode(2)) == [(1, leaf, 1, 2) for leaf in leaves]


@pytest.mark.parametrize(
    ("a", "b", "options", "equal"),
    [
        (1.0, 1.0 + 1e-7, {}, True),
        (1.0, 1.0 + 1e-5, {}, False),
        (1.0, 1.0 + 1e-7, {"rtol": 0}, False),
        (100.0, 101.0, {"rtol": 0.01}, True),
        (0.0, 0.5, {"atol": 0.5}, True),
        (10**9, 10**9 + 1, {"atol": 5}, False),
        (2**62, 2**62 + 1, {}, False),
        (np.float32(0.1), 0.1, {}, True),
        (np.float16(60000), np.float16(-60000), {}, False),
        (1, 1.0, {}, True),
        (np.nan, np.nan, {}, True),
        (np.nan, 0.0, {"atol": 9}, False),
        (np.inf, np.inf, {}, True),
        (np.inf, -np.inf, {}, False),
        (np.ones(1), 1.0, {}, False),
        (np.ones((2, 1)), np.ones((1, 2)), {}, False),
        ([1.0, 2.0], np.array([1.0, 2.0 + 1e-9]), {}, True),
        (torch.ones(2), np.ones(2), {}, True),
        ("1", 1, {}, False),
        (None, np.nan, {}, False),
        (None, None, {}, True),
        ({}, {}, {}, True),
        ({}, (), {}, False),
    ],
)
@pytest.mark.filterwarnings("error")
def test_values(a, b, options, equal):
    assert (epviz.diff(walk([a, a]), walk([b, b]), **options) == []) is equal
    left, right = (walk([0, 0], infos=[{}, {"value": value}]) for value in (a, b))
    assert (epviz.diff(left, right, **options) == []) is equal


def test_text_and_ragged_leaves():
    def episode(word, last):
        rows = [("go", np.ones(1)), (word, np.ones(3)), ("", last)]
        return walk([{"say": text, "seen": seen} for text, seen in rows])

    a = episode("left", np.ones(2))
    assert epviz.diff(a, episode("left", np.ones(2) + 1e-9).to_numpy()) == []
    assert found(a, episode("right", np.ones(1))) == [
        (1, "obs/say", "left", "right"),
        (2, "obs/seen", [1, 1], [1]),
    ]


class Thing:
    def __init__(self, size):
        self.size = size


def test_objects_with_no_equality_are_compared_by_their_state():
    a, b, c = (walk([0, 0], infos=[{}, {"thing": Thing(size)}]) for size in (1, 1, 2))
    assert (places(a, b), places(a, c)) == ([], [(1, "agent", "infos/thing")])


def test_missing_leaves_and_columns():
    a = walk([{"x": 0, "y": 1}] * 2, extra_model_outputs={"vf": [0.5]})
    assert found(a, walk([{"x": 0}, {"x": 0, "z": None}])) == [
        (0, "obs/y", 1, ABSENT),
        (0, "vf", 0.5, ABSENT),
        (1, "obs/y", 1, ABSENT),
        (1, "obs/z", ABSENT, None),
    ]


def test_a_missing_agent():
    both = Script(("a", 7), ("a", 7), (Step(("a", 7), ("a", 7), {"a": 1, 7: 2}),))
    alone = replace(both, reset=("a",), steps=(Step(("a",), ("a",), {"a": 1}),))
    assert epviz.diff(play(both), play(alone)) == [
        (0, 7, "obs", 200, ABSENT),
        (0, 7, "actions", 1200, ABSENT),
        (1, 7, "rewards", 2, ABSENT),
        (1, 7, "obs", 201, ABSENT),
    ]


def test_lengths_starts_and_endings():
    long = walk([0, 1, 2], terminated=True)
    assert found(long[:1], long) == [
        (1, "episode/stop", 1, 2),
        (1, "actions", ABSENT, 0),
        (2, "rewards", ABSENT, 1.0),
        (2, "obs", ABSENT, 2),
        (2, "end", ABSENT, "terminated"),
    ]
    assert found(long, long[1:])[0] == (0, "episode/start", 0, 1)
    assert found(long, walk([0, 1, 2], truncated=True)) == [
        (2, "end", "terminated", "truncated"),
        (2, "episode/end", "terminated", "truncated"),
    ]


def test_timing_counts_unless_rllib_has_summed_it_away():
    def game(*steps):
        return play(Script(("a",), ("a",), steps))

    early = game(Step(("a",), (), {"a": 1}), Step((), ("a",), {"a": 0}))
    late = game(Step(("a",), ()), Step((), ("a",), {"a": 1}))
    assert found(early, late) == [(1, "rewards", 1, ABSENT), (2, "rewards", 0, 1)]
    assert found(epviz.to_rllib(early), late) == []
    more = game(Step(("a",), ()), Step((), ("a",), {"a": 3}))
    assert found(epviz.to_rllib(early), more) == [(0, "rewards", 1, 3)]
    slow = game(Step(), Step(("a",), ("a",), {"a": 1}))
    assert found(late, slow) == [(0, "actions", 1100, 1101), (0, "acted_at", 0, 1)]


def test_chunks_with_a_gap_or_a_repeat():
    whole = walk(list(range(7)))
    first, _, last = chunks = whole.split([2, 4])
    assert epviz.diff(whole, [*chunks, chunks[1]]) == []
    assert epviz.diff(whole, [whole, chunks[1]]) == []
    assert [d[:2] for d in found(whole, [first, last])] == [
        (2, "actions"),
        (3, "rewards"),
        (3, "obs"),
        (3, "actions"),
        (4, "rewards"),
    ]


def test_a_change_is_found_in_any_block_of_a_long_episode():
    def episode(*changed):
        observations = np.zeros((3000, 2), np.float32)
        observations[list(changed), 1] = 1
        return walk(observations, infos=[{"hit": t in changed} for t in range(3000)])

    steps = (0, 1023, 1024, 2999)
    expected = [(t, "agent", leaf) for t in steps for leaf in ("obs", "infos/hit")]
    assert places(episode(), episode(*steps)) == expected


def test_text_of_a_difference():
    image = np.zeros((50, 50), np.uint8)
    changed = image.copy()
    changed[20, 30], changed[0, 0] = 9, 1
    a, b = walk([image, image, image]), walk([changed, image[:9], image], truncated=True)
    assert list(map(str, epviz.diff(a, b))) == [
        "env step 0, agent 'agent', obs: 0 != 9 at [20, 30] (2 of 2,500 differ)",
        "env step 1, agent 'agent', obs: shape (50, 50) != shape (9, 50)",
        "env step 2, agent 'agent', end: nothing != 'truncated'",
        "env step 2, episode/end: nothing != 'truncated'",
    ]


def test_files_are_read_and_episodes_stay_as_they_are(tmp_path):
    epviz.save(scenario_chunks("nap", cuts=[2]), tmp_path / "nap.epv")
    nap = scenario("nap")
    assert epviz.diff(tmp_path / "nap.epv", nap) == []
    assert not nap.is_numpy


@pytest.mark.parametrize(
    ("b", "options", "says"),
    [
        ([], {}, "one episode as `b`, got 0"),
        ([scenario("nap"), scenario("turns")], {}, "one episode as `b`, got 2"),
        (scenario("nap"), {"rtol": -1}, "rtol=-1"),
        (scenario("nap"), {"atol": np.nan}, "atol=nan"),
        (scenario("nap"), {"limit": 0}, "limit of 1 or more"),
    ],
)
def test_bad_arguments(b, options, says):
    with pytest.raises(ValueError, match=says):
        epviz.diff(scenario("nap"), b, **options)
