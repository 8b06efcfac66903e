"""Checking in bulk finds what a look at each step finds, and lost rewards add up to the ledger."""

import os
import random
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import pairwise
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epviz
from epviz.checks import digest, fidelity, ledger, masked_actions, model_inputs, payloads, suite
from epviz.checks.ledger import NO_ACTION, Fate
from epviz.engine.columns import Rows
from epviz.engine.values import map_leaves
from epviz.engine.view import ChunkView
from epviz.io.formats.capture import note_settings
from epviz.sources import episodes_of
from tests.checks.support import edited, recorded, sampled, step
from tests.rllib import ledgers
from tests.rllib.games import RLlibEpisode
from tests.scripts import TEXT_IDS, play, play_chunks, scripts

SCALE = int(os.environ.get("EPVIZ_TEST_SCALE", "1"))
ROOMY, TIGHT = (gym.spaces.Box(-high, high, (2,), np.float32) for high in (1e4, 203))
SPACES = [None, ROOMY, TIGHT, gym.spaces.Discrete(2000), gym.spaces.Discrete(105, start=101)]
SPACES += [gym.spaces.Dict(pos=box, parts=gym.spaces.Space()) for box in (ROOMY, TIGHT)]
EDITS = [
    lambda leaf: leaf + 1,
    lambda leaf: leaf * 0,
    lambda leaf: leaf * np.nan,
    lambda leaf: leaf * (1 + 1e-7),
    lambda leaf: np.asarray(leaf, np.float64),
]


def step_by_step(truth, chunks):
    """The findings with every proof of innocence switched off."""
    with ExitStack() as stack:
        for owner, name in (
            (ledger, "balances"),
            (payloads._Scan, "is_sound"),
            (fidelity, "plainly_equal"),
            (model_inputs, "_all_agree"),
        ):
            stack.enter_context(mock.patch.object(owner, name, lambda *_: False))
        none = lambda masks, actions, rows, first: np.zeros(len(rows), bool)  # noqa: E731
        stack.enter_context(mock.patch.object(masked_actions, "_plainly_allowed_rows", none))
        return suite.check_episode(truth, chunks)


def assert_alike(truth, chunks=()):
    found, expected = suite.check_episode(truth, chunks), step_by_step(truth, chunks)
    assert found == expected
    np.testing.assert_equal([f._lost for f in found], [f._lost for f in expected])
    return found


def cut_up(script, draw):
    """By our runner, our slices or RLlib's runner."""
    last, lookback = max(len(script) - 1, 1), draw.randint(0, 2)
    cuts = sorted({draw.randint(1, last) for _ in range(draw.randint(0, 3) * (len(script) > 1))})
    how = draw.choice(["cut", "sliced", "rllib", "rllib"])
    if how == "rllib":
        with suppress(Exception):  # RLlib refuses some healthy scripts once they are cut.
            theirs = play_chunks(script, RLlibEpisode, cuts=cuts, lookback=lookback)
            for chunk in theirs:
                for agent in [a for a, part in chunk.agent_episodes.items() if not len(part)]:
                    del chunk.agent_episodes[agent]  # As its runners do.
            return episodes_of(theirs)[0]
    if how == "sliced":
        whole, edges = play(script), [0, *cuts, len(script)]
        return [whole[start:stop] for start, stop in pairwise(edges)]
    return play_chunks(script, cuts=cuts, lookback=lookback)


def tracks_in(chunks):
    return [track for chunk in chunks for track in chunk._window.tracks.values()]


def spoil(chunks, draw, names):
    """Edits one value, if there is one."""
    columns = [getattr(track, name) for track in tracks_in(chunks) for name in names]
    if columns := [column for column in columns if len(column) and column.item(0) is not None]:
        column = draw.choice(columns)
        row = draw.randrange(len(column))
        column.assign([row], [map_leaves(draw.choice(EDITS), column.item(row))])


def with_masks(whole, draw):
    for track in tracks_in([whole]):
        masks = (np.array([draw.random() < 0.9 for _ in range(3)], np.int8) for _ in track.infos)
        track.infos = Rows({"action_mask": mask} if draw.random() < 0.8 else {} for mask in masks)
        track.actions = Rows(draw.choice([1, 2, 3, 3, 4]) for _ in track.act_t)
        track.action_space = gym.spaces.Discrete(3, start=1)


def with_inputs(whole, chunks, draw):
    for life in ChunkView(whole).agents.values():
        for agent_t in life.acted:
            edit = draw.choice(EDITS) if draw.random() < 0.1 else np.asarray
            seen = map_leaves(lambda x, f=edit: np.asarray(f(x))[None], life.observations[agent_t])
            life._track.inputs[life.env_t(agent_t)] = {"obs": seen}
    for chunk in chunks:
        note_settings(chunk, handed_on=True, model_inputs=True)


@settings(max_examples=120 * SCALE)
@given(scripts(ids=TEXT_IDS, max_steps=10), st.integers())
def test_bulk_checks_find_what_each_step_shows(script, seed):
    draw = random.Random(seed)
    whole, chunks = play(script), cut_up(script, draw)
    spaces = draw.choice(SPACES), draw.choice(SPACES)
    for track in tracks_in([whole, *chunks]):
        track.observation_space, track.action_space = spaces
    if draw.random() < 0.3:
        with_inputs(whole, chunks, draw)
    for side in ([whole], chunks):
        for _ in range(draw.choice([0, 0, 1, 2])):
            spoil(side, draw, ("observations", "actions", "rewards", "rewards"))
    if draw.random() < 0.2:
        with_masks(whole, draw)
    if draw.random() < 0.2:  # One is missing, or there twice.
        at = draw.randrange(len(chunks))
        chunks[at : at + 1] = [chunks[at]] * draw.choice([0, 2] if len(chunks) > 1 else [2])
    for chunk in (whole, *chunks):
        if draw.random() < 0.6:
            chunk.to_numpy()
    assert_alike([whole], chunks)
    assert_alike(chunks)


def test_a_healthy_capture_needs_no_account(tmp_path):
    game = ledgers.Ledger(lengths=(9,))
    runner = ledgers.capturing(ledgers.config_of(game), tmp_path, model_inputs=True)
    for _ in range(3):
        runner.sample()
    runner.stop()
    record = episodes_of(tmp_path).record(0)
    assert len(record.handed_on) == 3
    with (
        mock.patch.object(ledger, "transitions") as account,
        mock.patch.object(payloads._Scan, "column") as scan,
        mock.patch.object(model_inputs, "lives_of", wraps=model_inputs.lives_of) as inputs,
        mock.patch.object(type(ChunkView(record.truth[0]).agents["a"]), "inputs", None),
    ):
        suite.check_record(record)
    assert inputs.called
    assert not account.called
    assert not [call for call in scan.call_args_list if len(call.args[1])]


# The reward that findings cost


def lost_by_code(findings):
    lost = Counter()
    for finding in findings:
        lost[finding.code] += finding._lost
    return {code: amount for code, amount in lost.items() if amount}


def accounts(truth, chunks):
    agents = {agent for chunk in truth for agent in ChunkView(chunk).agents}
    return [ledger.account(agent, chunks, truth) for agent in agents]


@settings(max_examples=120 * SCALE)
@given(scripts(ids=TEXT_IDS, max_steps=10), st.integers())
def test_findings_cost_what_the_ledger_lacks(script, seed):
    draw = random.Random(seed)
    whole, chunks = play(script), cut_up(script, draw)
    for track in tracks_in(chunks):
        if len(track.rewards) and draw.random() < 0.2:
            track.rewards.assign([draw.randrange(len(track.rewards))], [0.0])
    lost = lost_by_code(suite.check_episode([whole], chunks))
    changed, books = lost.pop("changed-reward", 0), accounts([whole], chunks)
    assert sum(lost.values()) == sum(account.total(Fate.LOST) for account in books)
    at_stake = [paid for a in books for paid in a.amount[a.fate == Fate.CHANGED]]
    assert sum(min(paid, 0) for paid in at_stake) <= changed <= sum(max(p, 0) for p in at_stake)


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_a_captures_findings_cost_what_the_ledger_lacks(tmp_path, seed):
    draw = random.Random(seed)
    pattern, flags = ("solo", "simultaneous", "turns")[seed % 3], ("all", "late")[seed % 4 == 1]
    game = ledgers.Ledger(seed, pattern, flags, fail_at={draw.randint(5, 20): KeyError("broken")})
    config = ledgers.config_of(game, 3).fault_tolerance(restart_failed_sub_environments=True)
    runner = ledgers.capturing(config, tmp_path)
    for call in ({}, {"num_episodes": 2}, {"num_timesteps": 7}, {"num_episodes": 1}):
        with suppress(Exception):  # The env's error, or RLlib's at an env that plays on.
            runner.sample(**call)
    runner.stop()
    episodes, codes = episodes_of(tmp_path), set()
    for record in map(episodes.record, range(len(episodes))):
        found = assert_alike(record.truth, record.handed_on)
        codes |= lost_by_code(found).keys()
        if record.is_captured and not {"missed-reset", "autoreset"} & {f.code for f in found}:
            books = accounts(record.truth, record.handed_on)
            assert sum(f._lost for f in found) == sum(a.total(Fate.LOST) for a in books)
        elif record.is_captured:  # What no action carries is not reported then.
            books = accounts(record.truth, record.handed_on)
            lost = [a.amount[a.fate == Fate.LOST] for a in books]
            carried = [a.amount[(a.fate == Fate.LOST) & (a.action_t != NO_ACTION)] for a in books]
            assert sum(map(sum, carried)) <= sum(f._lost for f in found) <= sum(map(sum, lost))
    assert "discarded-steps" in codes or seed >= 6


@pytest.mark.parametrize(("held", "lost"), [(0, 5), (1, 4), (-1, 5), (9, 0), (np.nan, 5)])
def test_a_changed_reward_costs_the_part_that_is_missing(held, lost):
    whole = epviz.MultiAgentEpisode()
    whole.add_env_reset(observations={"a": 0})
    whole.add_env_step({"a": 1}, {"a": 0}, {"a": 5.0})
    chunk = whole[:]
    chunk._window.tracks["a"].rewards.assign([0], [held])
    (finding,) = suite.check_episode([whole], [chunk])
    assert (finding.code, finding._lost) == ("changed-reward", lost)


def game_of(*steps):
    return edited("nap", 1) | {"reset": {"a": 0, "b": 0}, "steps": list(steps)}


def test_rewards_that_the_env_misplaces_have_their_cost():
    game = game_of(
        step({"a": 1, "b": 1}, {"c": 2.0}, {"a": True}),
        step({"b": 2, "c": 2}, {"a": 4.0}),
        step({"b": 3}, {"c": 8.0}, truncateds={"__all__": True}),
    )
    expected = {"orphan-reward": 2, "after-done": 4, "no-final-observation": 8}
    assert lost_by_code(epviz.check(recorded(game))) == expected


def test_a_reward_that_rllib_and_a_slice_both_lose_counts_once(tmp_path):
    game = game_of(
        step({"a": 1}, {"a": 0.0, "b": 1.0}),
        step({"a": 2, "b": 2}, {"a": 0.0, "b": 0.0}),
        step({"a": 3}, {"a": 0.0, "b": 2.0}),
        step({"a": 4}, {"a": 0.0}),
        step({"a": 5}, {"a": 0.0}, {"__all__": True}),
    )
    sampled(game, 3, tmp_path)
    whole = next(iter(epviz.load(tmp_path)))
    assert lost_by_code(epviz.check(whole)) == {"lost-transition": 2}
    assert lost_by_code(epviz.check([whole[:1], whole[1:3], whole[3:]])) == {"lost-transition": 3}


# Digests

INFOS = st.recursive(
    st.one_of(
        st.integers(-9, 9),
        st.sampled_from([0.5, True, "won", None, np.float32(2), np.int8(3), np.ones(1), [1]]),
    ),
    lambda parts: st.dictionaries(st.sampled_from("xyz"), parts),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.lists(INFOS, min_size=1, max_size=4), st.integers(1, 2))
def test_infos_in_columns_are_those_of_each_step(rows, repeats):
    expected = {}
    for row in rows * repeats:
        for path, value in digest.scalars_in("info", row):
            expected.setdefault(path, []).append(value)
    found = dict(digest._scalar_columns("info", rows * repeats))
    assert repr(sorted(found.items())) == repr(sorted(expected.items()))
