"""The named games at every cut point, and the cases in which RLlib's episodes lose data."""

import numpy as np
import pytest

from epviz import EpisodeError, MultiAgentEpisode, concat
from tests.engine.support import (
    SCENARIOS,
    hanging,
    refused,
    rewards_by_agent,
    scenario,
    scenario_chunks,
    snapshot,
)

VALID = [name for name, game in SCENARIOS.items() if "rewards_per_transition" in game]
BROKEN = [name for name in SCENARIOS if name not in VALID]


@pytest.mark.parametrize("name", VALID)
def test_every_cut_point_and_lookback_keeps_every_reward(name):
    game, episode = SCENARIOS[name], scenario(name)
    whole, expected = snapshot(episode), game["rewards_per_transition"]
    assert rewards_by_agent(episode) == expected
    assert episode.get_return(include_hanging_rewards=True) == game["total_paid"]
    for t in range(len(episode) + 1):
        for lookback in range(len(episode) + 2):
            ways = [
                episode.split([t], lookback),
                scenario_chunks(name, {t} - {len(episode)}, lookback),
            ]
            for chunks in ways:
                assert rewards_by_agent(*chunks) == expected
            ways.append([episode[:t], episode.slice(slice(t, None), len_lookback_buffer=lookback)])
            for chunks in ways:
                assert snapshot(concat(chunks)) == whole


@pytest.mark.parametrize("name", VALID)
def test_cutting_at_every_step_keeps_every_reward(name):
    chunks = scenario_chunks(name, range(len(SCENARIOS[name]["steps"])), lookback=0)
    assert rewards_by_agent(*chunks) == SCENARIOS[name]["rewards_per_transition"]
    assert snapshot(concat(chunks)) == snapshot(scenario(name))


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_game_is_refused_or_recorded_with_its_finding(name):
    game = SCENARIOS[name]
    bad, (finding,) = game["add_env_step_refuses_step"], game["findings"]
    episode = scenario(name, stop=bad - 1)
    with refused(episode, error=EpisodeError, says=[repr(finding["agent_id"]), f"env step {bad}"]):
        episode.add_env_step(**game["steps"][bad - 1])
    recorded = scenario(name, add="_record_step")
    found = [{key: getattr(v, key) for key in finding} for v in recorded.violations]
    assert found == [finding]
    for t in range(bad):
        live = scenario_chunks(name, [t], add="_record_step")
        for chunks in (live, recorded.split([t]), [recorded[:t], recorded[t:]]):
            assert [len(chunk.violations) for chunk in chunks] == [0, 1]
            assert snapshot(concat(chunks)) == snapshot(recorded)


def test_hanging_rewards_hold_nothing_from_beyond_their_edge():
    nap = scenario("nap")
    assert hanging(nap[0:2].hanging_end) == {"b": (100, 3, {})}
    middle = nap[1:3]
    assert (middle.hanging_begin["b"].reward, middle.hanging_end["b"].reward) == (1, 7)
    assert "b" not in middle.agent_episodes


def test_all_three_caches_exist_at_both_ends_and_are_read_only():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0})
    episode.add_env_step({}, {"a": 5}, {"a": 1}, extra_model_outputs={"a": {"vf": 0.5}})
    episode.add_env_step({}, {}, {"a": 2})
    chunk = episode[1:]
    for edge, reward in (("begin", 1), ("end", 3)):
        caches = {"actions": 5, "rewards": reward, "extra_model_outputs": {"vf": 0.5}}
        for name, value in caches.items():
            assert getattr(chunk, f"_hanging_{name}_{edge}") == {"a": value}
            with pytest.raises(AttributeError):
                setattr(chunk, f"_hanging_{name}_{edge}", {})
            with pytest.raises(TypeError):
                getattr(chunk, f"_hanging_{name}_{edge}")["a"] = 0


@pytest.mark.parametrize("lookback", [0, 1, 5])
def test_an_agent_terminated_after_a_cut_keeps_its_last_transition(lookback):
    loser = scenario_chunks("no_final_observation", [2], lookback)[1].agent_episodes["o"]
    assert (loser.get_observations(), loser.get_actions()) == ([1, 1], [101])
    assert (loser.get_rewards(), loser.is_terminated) == ([-1], True)


def test_a_cut_with_no_lookback_keeps_an_agent_waiting_on_its_reset_observation():
    sleeper = scenario_chunks("nap", [3], lookback=0)[1].agent_episodes["b"]
    assert (sleeper.get_observations(), sleeper.get_rewards()) == ([0, 5], [31])


def test_a_cut_as_one_agent_ends_and_another_waits_can_go_on():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0, "b": 0})
    episode.add_env_step({"a": 1}, {"a": 1, "b": 2}, {"a": 1}, terminateds={"a": True})
    successor = episode.cut(0)
    assert not successor.is_done
    successor.add_env_step({"b": 2}, {}, {"b": 4})
    assert rewards_by_agent(successor) == {"b": [4]}
    with refused(successor, error=EpisodeError, says=["'a'", "finished"]):
        successor.add_env_step({"a": 3}, {}, {})


def test_a_pending_reward_counts_once_after_a_cut():
    left, right = scenario_chunks("nap", [2])
    assert (left.get_return(True), left.cut().get_return(True), right.get_return(True)) == (
        3,
        3,
        31,
    )
    assert right.hanging_begin["b"].reward == 3


def test_concat_leaves_nothing_hanging_and_whole_time_maps():
    whole = concat(scenario_chunks("turns", [1, 3]))
    assert whole.hanging_end == whole.hanging_begin == {}
    assert whole.env_t_to_agent_t["x"].data == [0, "S", 1, "S", 2, 3]
    assert whole.env_t_to_agent_t["o"].data == ["S", 0, "S", 1, "S", 2]


def test_concat_takes_an_agent_whose_first_transition_is_on_the_right():
    left, right = scenario_chunks("leave_and_join", [1])
    left.concat_episode(right)
    assert rewards_by_agent(left)["c"] == [1]


def test_a_slice_keeps_infos():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0}, infos={"a": {"t": 0}})
    for t in (1, 2, 3):
        episode.add_env_step({"a": t}, {"a": t}, {"a": 0}, {"a": {"t": t}})
    assert episode[1:2].get_infos() == {"a": [{"t": 1}, {"t": 2}]}


def test_a_slice_is_done_although_an_agent_ended_earlier():
    episode = scenario("leave_and_join")
    assert (episode[3:].is_done, episode[:3].is_done) == (True, False)


def test_a_slice_of_a_cut_chunk_reads_the_right_observations():
    chunk = scenario_chunks("turns", [2], lookback=2)[1]
    assert chunk[1:2].get_observations() == {"x": [4], "o": [3]}
    assert chunk[1:2].get_observations(-1, neg_index_as_lookback=True) == {"x": 2}


def test_every_agent_of_a_numpy_slice_is_numpy():
    episode = scenario("leave_and_join").to_numpy()
    for t in range(len(episode) + 1):
        for chunk in (episode[:t], episode[t:]):
            assert chunk.is_numpy
            for view in chunk.agent_episodes.values():
                assert isinstance(view.get_observations(), np.ndarray)
                assert isinstance(view.get_rewards(), np.ndarray)


def test_an_ending_with_no_observation_adds_one_entry_to_the_time_map():
    maps = scenario("team_reward").env_t_to_agent_t
    assert (maps["x"].data, maps["o"].data) == ([0, "S", 1, 2], ["S", 0, "S", 1])


def test_a_cut_keeps_the_last_extra_output_of_a_waiting_agent():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"x": 0})
    for t, (mover, other) in enumerate(["xo", "ox", "xo"]):
        episode.add_env_step({other: t}, {mover: t}, {}, extra_model_outputs={mover: {"h": t}})
    successor = episode.cut(1)
    assert successor.hanging_begin["x"].extra_model_outputs == {"h": 2}
    assert episode.cut(3).get_extra_model_outputs("h", slice(-3, None)) == {"x": [0, 2], "o": [1]}


def test_history_beyond_the_lookback_raises_unless_a_fill_is_asked_for():
    view = scenario_chunks("nap", [3], lookback=3)[1].agent_episodes["a"]
    assert view.get_observations(slice(-3, 1), neg_index_as_lookback=True) == [0, 1, 2, 3]
    short = view.slice(slice(None), len_lookback_buffer=1)
    with pytest.raises(IndexError):
        short.get_observations(-2, neg_index_as_lookback=True)
    assert short.get_observations([-2, -1], neg_index_as_lookback=True, fill=-1) == [-1, 2]


def test_rewards_before_the_first_observation_reach_the_return():
    episode = scenario("paid_early")
    assert (episode.get_return(), episode.get_return(include_hanging_rewards=True)) == (1, 4)
    assert (
        hanging(episode.hanging_begin) == hanging(episode[1:].hanging_begin) == {"n": (None, 3, {})}
    )
    assert episode[2:].hanging_begin == {}


def test_an_agent_with_no_finished_transition_stays_in_its_chunk():
    chunk = scenario_chunks("nap", [1, 3])[1]
    assert set(chunk.agent_episodes) == set(chunk.env_t_to_agent_t) == {"a", "b"}
    assert len(chunk.agent_episodes["b"]) == 0


def test_rewards_by_env_step_are_filed_under_their_action():
    assert scenario("turns").get_rewards(3) == {"o": -24}
