"""Actions against their masks, in every kind of space, storage and source."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import epviz
from epviz.testing import assert_keeps_protocol
from tests.checks.support import found, places
from tests.scripts import pack

PAIR = spaces.MultiDiscrete([2, 3])
NESTED = spaces.Dict(pick=spaces.Tuple([spaces.Discrete(2)]), force=spaces.Box(0, 1, ()))


def played(space, masks, actions, in_info=False):
    episode = epviz.SingleAgentEpisode(action_space=space)
    shown = [(0, {"action_mask": m}) if in_info else ({"action_mask": m}, {}) for m in masks]
    episode.add_env_reset(*shown[0])
    for (observation, info), action in zip(shown[1:], actions, strict=True):
        episode.add_env_step(observation, action, 0.0, info)
    return episode


def test_an_illegal_move_in_pettingzoo_is_the_policys_fault():
    env = pettingzoo.make("aec", "classic/tictactoe-v3")
    (finding,) = found(epviz.record(env, lambda observation: 0))
    assert (finding.code, finding.agent_id, finding.env_t) == ("masked-action", "player_2", 1)
    assert "took the action 0" in finding.message
    assert "ended in that step" in finding.message
    assert found(epviz.record(env, lambda observation: observation["action_mask"].argmax())) == []
    assert_keeps_protocol(env, lambda observation: 0)


@pytest.mark.parametrize("backend", ["lists", "numpy", "cpu"])
@pytest.mark.parametrize("in_info", [False, True])
@pytest.mark.parametrize(
    ("space", "mask", "allowed", "forbidden"),
    [
        (spaces.Discrete(3, start=1), np.int8([0, 1, 0]), 2, 1),
        (None, [True, False], 0, 1),
        (PAIR, np.float32([1, 1, 1, 0, 1]), np.array([1, 2]), np.array([0, 1])),
        (PAIR, (np.int8([0, 1]), np.int8([1, 1, 1])), np.array([1, 0]), np.array([0, 1])),
        (spaces.MultiBinary(2), np.int8([0, 1]), np.int8([0, 0]), np.int8([1, 1])),
        (NESTED, {"pick": ([1, 0],)}, {"pick": (0,), "force": 1.0}, {"pick": (1,), "force": 0.0}),
    ],
)
def test_each_kind_of_mask(space, mask, allowed, forbidden, in_info, backend):
    episode = played(space, [mask] * 5, [allowed, forbidden, allowed, forbidden], in_info)
    (finding,) = found(pack(episode, backend))
    assert (finding.code, finding.env_ts) == ("masked-action", (1, 3))


def test_an_action_is_held_to_the_mask_before_it_in_chunks_and_files(tmp_path):
    masks = [np.int8([t % 2, 1 - t % 2]) for t in range(5)]
    episode = played(spaces.Discrete(2), masks, [1, 0, 0, 0])
    epviz.save(episode, tmp_path / "game.epv")
    for source in (episode.split([1, 3]), tmp_path / "game.epv", epviz.to_rllib(episode)):
        assert places(source) == [("masked-action", "warning", "agent", 2)]
    assert found(episode[3:]) == []


@pytest.mark.parametrize("mask", [[0, 0], [0, 1, 1], [0, -np.inf], "01", {"x": 0}, 0, []])
@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(0, 1, ())])
def test_a_mask_that_cannot_be_read_forbids_nothing(space, mask):
    assert found(played(space, [mask] * 2, [0], in_info=True)) == []
