"""The list constructors, `from_arrays`, and what episodes carry beside their steps."""

import copy
import pickle

import numpy as np
import pytest

from epviz import EpisodeError, MultiAgentEpisode, SingleAgentEpisode, concat
from tests.engine.support import SCENARIOS, hanging, rewards_by_agent, scenario, single, snapshot
from tests.scripts import plain


def from_lists(name, stop=None, **options):
    game = SCENARIOS[name]
    steps = game["steps"][:stop]
    return MultiAgentEpisode(
        name,
        observations=[game["reset"], *(step["observations"] for step in steps)],
        actions=[step["actions"] for step in steps],
        rewards=[step["rewards"] for step in steps],
        terminateds=steps[-1]["terminateds"],
        **options,
    )


@pytest.mark.parametrize("name", [n for n, game in SCENARIOS.items() if "total_paid" in game])
def test_lists_build_what_stepping_builds(name):
    for stop in range(1, len(SCENARIOS[name]["steps"]) + 1):
        built = from_lists(name, stop, len_lookback_buffer=0)
        assert snapshot(built) == snapshot(scenario(name, stop=stop))


def test_by_default_all_listed_data_is_lookback():
    episode = from_lists("turns", 3)
    assert (len(episode), episode.env_t, episode.get_return()) == (0, 0, 0)
    assert episode.get_observations(-3, neg_index_as_lookback=True) == {"x": 0}
    assert hanging(episode.hanging_end) == {"x": (102, 4, {})}
    episode.add_env_step(**SCENARIOS["turns"]["steps"][3])
    assert rewards_by_agent(episode) == {"x": [4]}


@pytest.mark.parametrize("lookback", [0, 1, 2, 3, 4, "auto"])
@pytest.mark.parametrize("name", ["turns", "nap", "leave_and_join"])
def test_a_listed_episode_with_lookback_slices_and_rejoins(name, lookback):
    episode = from_lists(name, len_lookback_buffer=lookback)
    assert snapshot(pickle.loads(pickle.dumps(episode))) == snapshot(episode)
    assert snapshot(episode[:]) == snapshot(episode)
    for t in range(len(episode) + 1):
        assert snapshot(concat([episode[:t], episode[t:]])) == snapshot(episode)
        assert snapshot(concat(episode.split([t]))) == snapshot(episode)


def test_lists_are_normalised():
    episode = MultiAgentEpisode(
        observations=[{"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 2}],
        actions=[{"a": 5, "b": 6}, {"a": 7}],
        rewards=[{"b": 2}, {"a": 3}],
        env_t_started=10,
        agent_t_started={"a": 4},
        len_lookback_buffer=0,
    )
    assert rewards_by_agent(episode) == {"a": [0, 3], "b": [2]}
    assert episode.get_terminateds() == {"a": False, "b": True, "__all__": False}
    assert (episode.env_t, episode.env_t_to_agent_t["a"].data) == (12, [4, 5, 6])


@pytest.mark.parametrize(
    ("lists", "says"),
    [
        ({"actions": [{"a": 0}]}, "no observations"),
        ({"observations": [1, 2]}, "dict for each env step"),
        ({"observations": [{"a": 0}, {"a": 1}]}, "'a'.*has no action"),
    ],
)
def test_bad_lists(lists, says):
    with pytest.raises(EpisodeError, match=says):
        MultiAgentEpisode(**lists)


def test_single_agent_lists():
    lists = {"observations": [0, 1, 2, 3], "actions": [10, 11, 12], "rewards": [1.0, 2.0, 3.0]}
    stepped = single([0, 1, 2, 3])
    assert snapshot(SingleAgentEpisode(**lists, len_lookback_buffer=0)) == snapshot(stepped)
    chunk = SingleAgentEpisode(**lists, len_lookback_buffer=2, t_started=2)
    assert snapshot(chunk) == snapshot(stepped.slice(slice(2, None), len_lookback_buffer=2))
    assert snapshot(SingleAgentEpisode(**lists, t_started=3)) == snapshot(stepped.cut(3))
    with pytest.raises(EpisodeError, match=r"expected 3 actions.*got 1"):
        SingleAgentEpisode(**lists | {"actions": [10]})


def arrays(**changes):
    return {
        "observations": {"a": np.arange(4), ("b", 1): {"x": np.ones((2, 3))}},
        "actions": {"a": np.array([10, 11, 12]), ("b", 1): np.array([20, 21])},
        "rewards": {"a": np.array([1.0, 2, 4]), ("b", 1): np.array([8.0, 16])},
        "env_t": {("b", 1): [0, 2]},
    } | changes


def test_from_arrays_copies_its_input_and_can_go_on():
    given = arrays()
    episode = MultiAgentEpisode.from_arrays(**given)
    given["observations"]["a"][:] = -1
    assert episode.is_numpy
    assert plain(episode.get_observations(agent_ids="a")) == {"a": [0, 1, 2, 3]}
    assert episode.env_t_to_agent_t["b", 1].data == [0, "S", 1, "S"]
    assert hanging(episode.hanging_end) == {("b", 1): (21, 16, {})}
    episode.add_env_step({}, {"a": 13}, {("b", 1): 32}, terminateds={"__all__": True})
    assert rewards_by_agent(episode) == {"a": [1, 2, 4, 0], ("b", 1): [8, 48]}


def test_from_arrays_is_done_once_every_agent_is():
    episode = MultiAgentEpisode.from_arrays(**arrays(terminateds={"a": True, ("b", 1): True}))
    assert episode.is_done


def test_from_arrays_ends_an_agent_that_has_no_action_left():
    episode = MultiAgentEpisode.from_arrays(**arrays(terminateds={"a": True}, env_steps=5))
    assert episode.get_terminateds() == {"a": True, ("b", 1): False, "__all__": False}
    assert (len(episode), episode[:2].get_terminateds()["a"]) == (5, False)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"actions": {"a": np.zeros(1)}}, "'a'.*expected 3 or 4 actions, got 1"),
        ({"rewards": {"a": np.zeros(1)}}, "'a'.*expected 3 rewards, got 1"),
        ({"env_t": {"a": [0, 2, 1, 3]}}, "'a'.*rising"),
        ({"env_t": {"z": [0]}}, "'z'.*no observations"),
        ({"env_steps": 2}, "at least 3"),
        ({"truncateds": True}, "bootstrap"),
    ],
)
def test_bad_arrays(changes, says):
    with pytest.raises(EpisodeError, match=says):
        MultiAgentEpisode.from_arrays(**arrays(**changes))


def test_the_module_mapping_is_asked_once_an_agent():
    asked = []
    episode = MultiAgentEpisode(
        agent_module_ids={"a": "given"},
        agent_to_module_mapping_fn=lambda agent, _: asked.append(agent) or f"module {len(asked)}",
    )
    episode.add_env_reset(observations={"a": 0, "b": 0})
    for chunk in (episode, episode.cut(), episode[:], copy.deepcopy(episode)):
        assert [chunk.module_for(agent) for agent in "ab"] == ["given", "module 1"]
        assert chunk.agent_episodes["b"].module_id == "module 1"
    assert asked == ["b"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, MultiAgentEpisode.cut])
def test_an_id_given_for_an_agent_that_joins_later_is_kept(duplicate):
    episode = MultiAgentEpisode(agent_episode_ids={"late": "its id"})
    episode.add_env_reset(observations={"a": 0})
    episode = duplicate(episode)
    episode.add_env_step({"late": 1}, {"a": 0}, {})
    assert episode.agent_episode_ids["late"] == "its id"


@pytest.mark.parametrize("make", [lambda: scenario("nap", stop=2), lambda: single([0, 1, 2])])
def test_custom_data_is_copied_and_merged(make):
    episode = make()
    episode.custom_data["log"] = [1]
    successor = episode.cut()
    successor.custom_data["log"].append(2)
    successor.custom_data["more"] = True
    episode[:1].custom_data["lost"] = True
    copy.deepcopy(episode).custom_data["log"].append(3)
    assert episode.custom_data == pickle.loads(pickle.dumps(episode)).custom_data == {"log": [1]}
    assert concat([episode, successor]).custom_data == {"log": [1, 2], "more": True}


def test_a_cut_copies_the_custom_data_of_each_agent():
    episode = scenario("nap", stop=2)
    episode.agent_episodes["a"].custom_data["log"] = [1]
    episode.cut().agent_episodes["a"].custom_data["log"].append(2)
    assert episode.agent_episodes["a"].custom_data == {"log": [1]}


def test_print_shows_the_time_maps(capsys):
    scenario("turns").slice(slice(2, 4), len_lookback_buffer=1).print()
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["env", "step", "1", "|", "2", "3", "4"],
        ["x", "S", "|", "1", "S", "2"],
        ["o", "0", "|", "S", "1", "S"],
    ]


def test_print_escapes_control_characters(capsys):
    MultiAgentEpisode(observations=[{"\x1b[2J": 0}]).print()
    assert "\\x1b[2J" in capsys.readouterr().out


def test_sample_batches_are_plain_dicts_of_complete_transitions():
    episode = scenario("turns")
    batch = plain(episode.get_sample_batch()["o"])
    assert (batch["obs"], batch["actions"], batch["rewards"]) == ([1, 3], [101, 103], [2, -24])
    assert (batch["terminateds"], batch["t"]) == ([False, True], [0, 1])
    assert not episode.is_numpy
    assert set(scenario("nap", stop=2).get_sample_batch()) == {"a"}


@pytest.mark.parametrize("flags", ["terminateds", "truncateds"])
def test_from_arrays_refuses_to_end_an_agent_that_it_lacks(flags):
    data = {"b": np.arange(2)}, {"b": np.zeros(1)}, {"b": np.ones(1)}
    with pytest.raises(ValueError, match="Agent 'B' has data but no observations"):
        MultiAgentEpisode.from_arrays(*data, **{flags: {"B": True}})
    assert MultiAgentEpisode.from_arrays(*data, **{flags: {"B": False, "__all__": True}}).is_done
