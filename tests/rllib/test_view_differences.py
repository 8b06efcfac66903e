"""Each intended difference in views and batches, run on both. docs/rllib.md lists them."""

from types import SimpleNamespace

import numpy as np
import pytest
from ray.rllib.policy.view_requirement import ViewRequirement as Theirs

import epviz
from epviz import ViewRequirement as Ours
from tests.rllib.oracles import NeverMerges, Pipelines, collect, ours, over_time, usual_views
from tests.scripts import plain
from tests.views.support import single, team


def trained(views, key, episode=None):
    episode = episode or single()
    return [plain(run(episode, views)[1][key]) for run in (ours, collect)]


def acted(views, key, episode=None):
    episode = episode or single()
    return [over_time(run(episode, views)[0], key) for run in (ours, collect)]


def counting(id_, steps):
    """One agent with the actions 1, 2 and so on, and a state."""
    episode = epviz.MultiAgentEpisode(id_, agent_module_ids={0: "p"})
    episode.add_env_reset(observations={0: 0.0})
    for t in range(1, steps + 1):
        outputs = {0: {"state_out": {"h": np.float32([t, t])}}}
        episode.add_env_step({0: float(t)}, {0: t}, {0: 0.0}, extra_model_outputs=outputs)
    return episode


def test_shifts_that_rllib_leaves_unresolved():
    for shift, offsets in [("0:2", [0, 1, 2]), ((-1, 0), [-1, 0]), (np.int64(-1), [-1])]:
        assert Ours(shift=shift).shift_arr.tolist() == offsets
        assert not hasattr(Theirs(shift=shift), "shift_arr")


def test_descending_and_empty_ranges():
    assert [plain(kind(shift="-1:-3:-1").shift_arr) for kind in (Ours, Theirs)] == [
        [-1, -2, -3],
        [-1],
    ]
    assert plain(Theirs(shift="-1:-3").shift_arr) == []
    with pytest.raises(ValueError, match="no offsets"):
        Ours(shift="-1:-3")


def test_comparing_views():
    assert Ours(shift="-2:0") == Ours(shift="-2:0")
    with pytest.raises(ValueError, match="ambiguous"):
        assert Theirs(shift="-2:0") == Theirs(shift="-2:0")


def test_view_dicts_are_reusable():
    data = Theirs().to_dict()
    assert Ours.from_dict(data) == Ours.from_dict(data)
    Theirs.from_dict(data)
    with pytest.raises(TypeError):
        Theirs.from_dict(data)
    assert plain(Ours.from_dict(Ours(space=np.ones(2)).to_dict()).space) == [1, 1]
    with pytest.raises(ValueError, match="space"):
        Theirs(space=np.ones(2)).to_dict()


def test_a_policy_that_never_merged():
    policy = NeverMerges(SimpleNamespace(view_requirements={"m": Theirs("obs", shift=-2)}))
    assert over_time(ours(single(), policy)[0], "m") == [10, 10, 10, 11]
    assert "m" not in collect(single(), policy.view_requirements)[0][0]


def test_padding_does_not_depend_on_names():
    views = {"obs": Theirs(), "actions": Theirs(), "last": Theirs("actions", shift=-1)}
    assert trained(views, "last") == [[0, 1, 2], [1, 1, 2]]


def test_time_before_the_start():
    views = usual_views(last=Theirs("t", shift=-1))
    assert trained(views, "last") == [[0, 0, 1], [-1, 0, 1]]


def test_a_sparse_view_does_not_shorten_the_batch():
    views = {"sparse": Theirs("obs", batch_repeat_value=2), "obs": Theirs()}
    mine, theirs = (run(single(range(6)), views)[1] for run in (ours, collect))
    assert (len(mine["rewards"]), theirs.count) == (5, 3)


def test_a_lone_view_of_the_next_observation():
    views = {"obs": Theirs(shift=1, used_for_compute_actions=False)}
    assert trained(views, "obs") == [[11, 12, 13], [10, 11, 12, 13]]


def test_previous_actions_are_never_stale():
    views = usual_views(stack=Theirs("obs", shift="-2:0"))
    assert acted(views, "prev_actions") == [[0, 1, 2, 3], [0, 0, 1, 2]]
    assert trained(views, "prev_actions") == [[0, 1, 2]] * 2


def test_the_current_reward_is_not_known_when_acting():
    assert acted(usual_views(), "rewards") == [[0, 0, 0, 0], [0, 1, 2, 3]]


def test_time_when_acting():
    assert acted(usual_views(), "t") == [[0, 1, 2, 3], [-1, 0, 1, 2]]


def test_one_source_for_acting_and_training():
    assert over_time(ours(single(), usual_views())[0], "prev_actions") == [0, 1, 2, 3]
    theirs, _ = collect(single(), usual_views(), shared=True)
    assert over_time(theirs, "prev_actions") == [0, 0, 1, 2]


def test_ids_need_no_recording():
    assert over_time(ours(single(), usual_views())[0], "agent_index") == [0] * 4
    with pytest.raises(IndexError):
        collect(single(), usual_views(), ids=False)


def test_a_view_of_an_unknown_column():
    views = usual_views(v=Theirs("nope", used_for_compute_actions=False))
    assert "v" not in collect(single(), views)[1]
    with pytest.raises(ValueError, match="'nope'"):
        ours(single(), views)


def test_a_view_of_one_leaf():
    episode = single([{"z": t, "a": -t} for t in range(3)])
    views = usual_views(z=Theirs("obs/z", used_for_compute_actions=False))
    assert "z" not in collect(episode, views)[1]
    assert plain(ours(episode, views)[1]["z"]) == [0, 1]


def test_agents_keep_their_order():
    episode = team({2: "p", 1: "p"}, steps=1)
    assert plain(epviz.train_batch(episode)["p"]["obs"]) == [[0], [10]]
    assert plain(Pipelines({"p": None}).train([episode])["p"]["obs"]) == [[10], [0]]


def test_chunks_of_one_episode_stay_apart():
    first, last = counting("E", 4).split([3])
    chunks = [first, counting("F", 2), last]
    assert plain(epviz.train_batch(chunks)["p"]["actions"]) == [1, 2, 3, 1, 2, 4]
    assert plain(Pipelines({"p": None}).train(chunks)["p"]["actions"]) == [1, 2, 3, 4, 1, 2]
    recurrent = Pipelines({"p": 2})
    batches = epviz.train_batch([first, last], recurrent.module), recurrent.train([first, last])
    assert [(len(b["p"]["obs"]), len(b["p"]["seq_lens"])) for b in batches] == [(3, 3), (2, 3)]


def test_agents_of_one_module_with_other_outputs():
    episode = team({0: "p", 1: "p"}, {0: ["logp"]})
    theirs = Pipelines({"p": None}).train([episode])["p"]
    assert (len(theirs["obs"]), len(theirs["logp"])) == (6, 3)
    with pytest.raises(ValueError, match=r"only 0 has \['logp'\]"):
        epviz.train_batch(episode)


def test_lists_and_arrays_in_one_batch():
    episodes = [counting("E", 2), counting("F", 3).to_numpy()]
    assert plain(epviz.train_batch(episodes)["p"]["actions"]) == [1, 2, 1, 2, 3]
    with pytest.raises(ValueError, match="shape"):
        Pipelines({"p": None}).train(episodes)


def test_an_agent_without_steps():
    episode = epviz.MultiAgentEpisode(agent_module_ids={0: "p", 1: "q"})
    episode.add_env_reset(observations={0: 0.0})
    episode.add_env_step({0: 1.0, 1: 1.0}, {0: 1}, {0: 0.0})
    assert list(epviz.train_batch(episode.to_numpy())) == ["p"]
    assert list(Pipelines({"p": None, "q": None}).train([episode], prune=False)["q"]) == ["obs"]
    with pytest.raises(IndexError):
        Pipelines({"p": None, "q": 2}).train([episode], prune=False)


def test_next_observations_are_there_by_default():
    episodes = [counting("E", 2)]
    mine, theirs = epviz.train_batch(episodes), Pipelines({"p": None}).train(episodes)
    assert mine["p"].keys() - theirs["p"].keys() == {"new_obs"}


def test_input_dicts_have_no_time_axis():
    recurrent, episode = Pipelines({"p": 2}), counting("E", 2)
    inputs = epviz.input_dict(episode, recurrent.module)
    assert (plain(inputs["obs"]), plain(inputs["seq_lens"])) == ([2], [1])
    assert plain(recurrent.act(episode)[0]["p"]["obs"]) == [[2]]


def test_rewards_are_always_floats():
    episodes = [team({0: "p"})]
    mine, theirs = epviz.train_batch(episodes), Pipelines({"p": None}).train(episodes)
    assert (mine["p"]["rewards"].dtype, theirs["p"]["rewards"].numpy().dtype) == (np.float32, int)
    mixed = [counting("E", 1), counting("F", 1)]
    for episode, reward in zip(mixed, (1, 0.5), strict=True):
        episode.set_rewards(new_data={0: [reward]})
    recurrent = Pipelines({"p": 2})
    batches = epviz.train_batch(mixed, recurrent.module), recurrent.train(mixed)
    assert [plain(batch["p"]["rewards"]) for batch in batches] == [
        [[1, 0], [0.5, 0]],
        [[1, 0], [0, 0]],
    ]


def test_outputs_need_no_view():
    episode = single(outputs=lambda t: {"vf": t})
    assert ["vf" in run(episode, usual_views())[1] for run in (ours, collect)] == [True, False]
