"""Each intended difference of the engine from RLlib, run on both. docs/rllib.md lists them."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as RLlibSingle
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer as RLlibBuffer

import epviz
from epviz import EpisodeError
from tests.rllib.games import KINDS, SCENARIOS, both, game, plain, play, rewards, time_maps

BUFFERS = (epviz.InfiniteLookbackBuffer, RLlibBuffer)
SINGLES = (epviz.SingleAgentEpisode, RLlibSingle)


def scripted(reset, *steps):
    names = ("actions", "observations", "rewards", "terminateds", "truncateds")
    return {"reset": reset, "steps": [dict(zip(names, step, strict=False)) for step in steps]}


def test_every_difference_is_documented():
    here = Path(__file__).parent
    tests = "".join(path.read_text() for path in here.glob("test_*differences.py"))
    tested = set(re.findall(r"^def test_(\w+)", tests, re.M)) - {"every_difference_is_documented"}
    manual = (here.parents[1] / "docs" / "rllib.md").read_text()
    assert set(re.findall(r"\| `(\w+)` \|$", manual, re.M)) == tested


def test_cut_before_a_silent_ending():
    ours, theirs = both("no_final_observation", cut_at=(2,))
    assert rewards(ours) == {"x": [1], "o": [-1]}
    assert rewards(theirs) == {"x": [1], "o": []}


def test_cut_without_lookback():
    ours, theirs = both("nap", cut_at=(2,), lookback=0)
    assert rewards(ours)["b"] == [31]
    assert "b" not in rewards(theirs)


def test_cut_as_an_agent_ends():
    script = scripted(
        {"a": 0, "b": 0},
        ({"a": 1, "b": 1}, {"a": 1}, {"a": 1}, {"a": True}),
        ({}, {}, {"b": 1}),
        ({}, {"b": 3}, {"b": 1}),
    )
    assert rewards(play(KINDS[0], script, (1,), 0)[-1])["b"] == [2]
    with pytest.raises(Exception, match="already done"):
        play(KINDS[1], script, (1,), 0)


def test_a_hanging_reward_counts_once():
    ours, theirs = (play(kind, game("turns", 1, done=False))[0].cut(1) for kind in KINDS)
    hanging = sum(ours._hanging_rewards_end.values())
    assert hanging > 0
    assert (ours.get_return(True), theirs.get_return(True)) == (hanging, 2 * hanging)


def test_hanging_begin_keeps_the_action():
    ours, theirs = both("nap", cut_at=(2,))
    assert ours.hanging_begin == {"b": (100, 3, {})}
    assert not hasattr(theirs, "_hanging_actions_begin")
    assert "b" not in theirs._hanging_rewards_begin


def test_lookback_stops_at_the_reset():
    ours, theirs = both("nap", cut_at=(1,), lookback=3)
    assert time_maps(ours)["a"] == (1, [0, 1, 2, 3, 4, 5])
    assert time_maps(theirs)["a"] == (3, ["S", "S", 0, 1, 2, 3, 4, 5])


def test_concat_completes_hanging_values():
    ours, theirs = (play(kind, SCENARIOS["turns"], (3,)) for kind in KINDS)
    for left, right in (ours, theirs):
        left.concat_episode(right)
    assert (ours[0]._hanging_actions_end, ours[0].get_return(True)) == ({}, -1)
    assert (theirs[0]._hanging_actions_end, theirs[0].get_return(True)) == ({"x": 102}, 3)


def test_slice_keeps_infos():
    ours, theirs = (episode[2:4] for episode in both(game("simultaneous", 0)))
    assert (ours.get_infos(0)["a"], theirs.get_infos(0)["a"]) == ({"t": 2}, {})


def test_slice_keeps_the_done_flag():
    assert [episode[2:].is_done for episode in both("leave_and_join")] == [True, False]


def test_slice_hangs_no_future_reward():
    assert [episode[:2]._hanging_rewards_end["b"] for episode in both("nap")] == [3, 31]


def test_slices_rejoin():
    ours, theirs = both("nap")
    assert rewards(epviz.concat([ours[:2], ours[2:]]))["b"] == [31]
    left = theirs[:2]
    left.concat_episode(theirs[2:])
    assert rewards(left)["b"] == []


def test_slice_of_a_cut_chunk():
    ours, theirs = both("nap", cut_at=(2,))
    assert ours[1:2].get_observations() == {"a": [3, 4]}
    with pytest.raises(ValueError, match="lookback"):
        theirs[1:2]


def test_numpy_slices_are_all_numpy():
    ours, theirs = (episode.to_numpy()[:2].agent_episodes for episode in both("nap"))
    assert [view.is_numpy for view in ours.values()] == [True, True]
    assert {agent: view.is_numpy for agent, view in theirs.items()} == {"a": True, "b": False}


def test_single_agent_slices_are_clipped():
    lists = {"observations": [0, 1, 2], "actions": [0, 1], "rewards": [0, 1]}
    ours, theirs = (kind(**lists, terminated=True, len_lookback_buffer=0) for kind in SINGLES)
    assert (ours[1:9].is_done, theirs[1:9].is_done) == (True, False)
    assert theirs[::2].get_observations() == [0, 2]
    with pytest.raises(NotImplementedError, match="step of 1"):
        ours[::2]


def test_time_maps_span_the_chunk():
    ours, theirs = both("no_final_observation")
    assert time_maps(ours)["o"] == (0, ["S", 0, "S", 1])
    assert time_maps(theirs)["o"] == (0, ["S", 0, "S", "S", 1])
    ours, theirs = both("leave_and_join", cut_at=(2,))
    assert time_maps(ours)["c"] == (1, ["S", "S", 0, 1])
    assert time_maps(theirs)["c"] == (1, ["S", "S", "S", 0, 1])


def test_rewards_before_the_first_observation():
    assert [episode.get_return(True) for episode in both("paid_early")] == [4, 1]
    script = scripted({"x": 0}, ({"x": 1}, {"x": 1}, {"x": 0, "o": 3}))
    assert [episode.cut().get_return(True) for episode in both(script)] == [3, 0]


def test_zero_is_not_a_hanging_reward():
    script = scripted({"x": 0}, ({"x": 1}, {"o": 1}, {"x": 0, "o": 0}))
    assert [dict(episode._hanging_rewards_begin) for episode in both(script)] == [{}, {"o": 0}]


def test_rewards_before_a_late_action():
    script = scripted(
        {"a": 0, "b": 0},
        ({"a": 1}, {"a": 1}, {"a": 0, "b": 1}),
        ({"a": 1, "b": 1}, {"a": 2, "b": 2}, {"a": 0, "b": 2}),
    )
    assert [rewards(episode)["b"] for episode in both(script)] == [[3], [2]]


def test_all_agents_end_with_the_episode():
    script = scripted({"a": 0, "b": 0}, ({"a": 1}, {"a": 1}, {"a": 0}, {"__all__": True}))
    assert [episode.get_terminateds()["b"] for episode in both(script)] == [True, False]
    lists = {"observations": [{"a": 0}, {"a": 1}], "actions": [{"a": 0}], "rewards": [{"a": 0}]}
    built = [kind(**lists, terminateds={"__all__": True}) for kind in KINDS]
    assert [episode.get_terminateds()["a"] for episode in built] == [True, False]


def test_a_truncation_stays_a_truncation():
    script = scripted(
        {"a": 0, "b": 0},
        ({"a": 1, "b": 1}, {"a": 1, "b": 1}, {"a": 0, "b": 0}, {"a": True}),
        ({"b": 1}, {"b": 2}, {"b": 0}, {}, {"b": True, "__all__": True}),
    )
    ours, theirs = both(script)
    assert ours.get_terminateds() == {"a": True, "b": False, "__all__": False}
    assert theirs.get_terminateds() == {"a": True, "b": True, "__all__": True}


def test_a_newcomer_keeps_the_episode_running():
    script = scripted({"a": 0}, ({"a": 1}, {"a": 1, "b": 1}, {"a": 0}, {"a": True}))
    assert [episode.get_agents_to_act() for episode in both(script)] == [{"b"}, set()]


def test_a_bad_step_changes_nothing():
    ours, theirs = both(scripted({"a": 0}))
    with pytest.raises(EpisodeError, match="'a', env step 1"):
        ours.add_env_step({"a": 1}, {"a": 0}, {})
    with pytest.raises(Exception, match="did NOT receive any reward"):
        theirs.add_env_step({"a": 1}, {"a": 0}, {})
    assert (ours.env_t, theirs.env_t) == (0, 1)


def test_stray_data_is_refused():
    ours, theirs = both(scripted({"a": 0, "b": 0}))
    stray = [
        ({"a": 1}, {"a": 0, "ghost": 0}, {"a": 0}, {}, "no observation to act on"),
        ({"a": 2, "b": 2}, {"a": 0}, {"a": 0}, {"b": True}, "without having acted"),
    ]
    for observations, actions, paid, ends, problem in stray:
        theirs.add_env_step(observations, actions, paid, terminateds=ends)
        with pytest.raises(EpisodeError, match=problem):
            ours.add_env_step(observations, actions, paid, terminateds=ends)
    assert theirs.get_observations() == {"a": [0, 1, 2], "b": [0]}


def test_recorded_arrays_are_copies():
    reused = np.zeros(1)
    ours, theirs = both(scripted({"a": reused}))
    reused += 1
    assert [plain(e.get_observations(0)) for e in (ours, theirs)] == [{"a": [0]}, {"a": [1]}]
    assert [e.get_observations(0)["a"].flags.writeable for e in (ours, theirs)] == [False, True]


def test_values_are_promoted():
    ours, theirs = (kind([np.int8([1]), np.float32([0.5])]) for kind in BUFFERS)
    for buffer in (ours, theirs):
        buffer.finalize()
    assert (plain(ours[1]), plain(theirs[1])) == ([0.5], [0])


def test_columns_stay_in_step():
    ours, theirs = (episode.agent_episodes["a"] for episode in both("nap"))
    theirs.rewards.append(0)
    assert len(theirs.rewards) == len(theirs.actions) + 1
    with pytest.raises(EpisodeError, match="to_rllib"):
        ours.rewards.append(0)


def test_actions_by_env_steps_in_a_later_chunk():
    ours, theirs = both(game("simultaneous", 1, done=False), cut_at=(4,), lookback=2)
    assert [len(episode.get_actions()["a"]) for episode in (ours, theirs)] == [5, 4]


def test_index_before_the_lookback():
    ours, theirs = (kind(np.arange(4), lookback=1) for kind in BUFFERS)
    assert theirs.get(-2, neg_index_as_lookback=True) == 3
    with pytest.raises(IndexError):
        ours.get(-2, neg_index_as_lookback=True)


def test_fill_gives_an_entry_for_each_index():
    ours, theirs = (kind([1, 2]) for kind in BUFFERS)
    assert [b.get(slice(-3, 3), fill=0) for b in (ours, theirs)] == [[0, 1, 2, 0], [0, 1, 2]]
    assert [b.get(slice(0, 4, 2), fill=0) for b in (ours, theirs)] == [[1, 0], [1, 0, 0]]


def test_a_slice_that_starts_past_the_end_is_empty():
    ours, theirs = (kind([1, 2]).get(slice(4, None), fill=0) for kind in BUFFERS)
    assert (ours, theirs) == ([], [0, 0])
    waiting = both(game("turns", 1, done=False))
    ours, theirs = (e.get_rewards(slice(5, None), "b", env_steps=False) for e in waiting)
    assert (ours, plain(theirs)) == ({}, {"b": []})


def test_results_keep_their_type():
    ours, theirs = (kind(np.float32([1])).get(slice(0, 2), fill=0.0) for kind in BUFFERS)
    assert (ours.dtype, theirs.dtype) == (np.float32, np.float64)
    waiting = both(game("turns", 1, done=False))
    ours, theirs = (e.get_rewards(slice(None), "b", env_steps=False)["b"] for e in waiting)
    assert (type(ours), type(theirs)) == (list, np.ndarray)


def test_one_hot_respects_the_start():
    space = gym.spaces.Discrete(3, start=1)
    hot = [plain(kind([1], space=space).get(0, one_hot_discrete=True)) for kind in BUFFERS]
    assert hot == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda e: e.get_observations(1, return_list=True), [{"b": 11}]),
        (
            lambda e: e.get_extra_model_outputs(None, [0], "a"),
            {"a": {"logp": [-1 / 8], "v": [1.5]}},
        ),
        (lambda e: e.get_extra_model_outputs("v", 0, "a", env_steps=False), {"a": 1.5}),
        (lambda e: e.get_extra_model_outputs("v", [0, 1], "b", fill=0), {"b": [0, 2.5]}),
        (lambda e: e.to_numpy().get_infos([1, 0], "b", fill=0), {"b": [{"t": 1}, 0]}),
    ],
)
def test_getter_options_that_rllib_fails_on(read, expected):
    ours, theirs = both(game("turns", 1, done=False))
    assert read(ours) == expected
    with pytest.raises((TypeError, AttributeError, AssertionError, KeyError, ValueError)):
        read(theirs)


def test_a_tuple_can_be_an_agent_id():
    pair = both(scripted({("red", 1): 0}))
    assert [e.get_observations(0, ("red", 1)) for e in pair] == [{("red", 1): 0}, {}]


def test_sample_batches_are_dicts():
    ours, theirs = (episode.get_sample_batch() for episode in both("turns"))
    assert (type(ours), type(ours["x"])) == (dict, dict)
    assert plain(ours["x"]["rewards"]) == plain(theirs.policy_batches["x"]["rewards"]) == [1, 4, 16]
