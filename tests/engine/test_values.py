"""Values come back as they were given, and setters change one episode only."""

import copy
import gc
import pickle
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
from gymnasium import spaces

from epviz import EpisodeError, MultiAgentEpisode, SingleAgentEpisode, concat
from tests.engine.support import refused, rewards_by_agent, scenario, single, snapshot
from tests.scripts import plain, rows

Point = namedtuple("Point", "x y")
both = pytest.mark.parametrize("packed", [False, True], ids=["lists", "numpy"])


def stored(episode, packed):
    return episode.to_numpy() if packed else episode


def samples(space):
    space.seed(0)
    return [space.sample() for _ in range(4)]


BOX = spaces.Box(0, 1, (2,))
VALUES = {
    "int then float": [1, 2, 2.5, 3],
    "float32 then float64": [np.float32(1), np.float32(2), np.float64(0.1), np.float32(3)],
    "uint8 then negative": [np.uint8([1]), np.uint8([2]), np.int64([-300]), np.uint8([3])],
    "bool then int": [True, False, 7, True],
    "ints just past int64": [1, 2**63, 2, 2**63 + 1],
    "huge ints": [1, 2, 2**70, 3],
    "float then a large int": [0.5, 1.5, 2**60 + 1, 2.5],
    "a large int then float": [2**60 + 1, 2, 0.5, 3],
    "text": ["a", "", "a longer one", "b\0"],
    "number then text": [1, 2, "three", 4],
    "none": [None, 1, None, 2],
    "ragged": [np.zeros(2), np.ones(2), np.ones(3), np.ones((1, 1))],
    "ragged leaf": [{"id": n, "seen": np.arange(n // 2)} for n in range(4)],
    "changing keys": [{"a": 1}, {"a": 2}, {"b": 3}, {}],
    "reordered keys": [{"b": 1, "a": 2}, {"b": 3, "a": 4}, {"a": 5, "b": 6}, {"a": 7, "b": 8}],
    "mixed keys": [{0: n, "a": -n} for n in range(4)],
    "empty parts": [{"a": {}, "b": (), "c": n} for n in range(4)],
    "lists": [[1, 2], [3, 4], [5], []],
    "nested lists": [{"a": [1, 2]}, {"a": [3, 4]}, {"a": [5]}, {"a": []}],
    "text in a list": [[1, "a"], [2, "b"], [3, "c"], [4, "d"]],
    "named tuples": [Point(n, np.full(2, n)) for n in range(4)],
    "Text": samples(spaces.Text(6)),
    "Sequence": samples(spaces.Sequence(BOX)),
    "stacked Sequence": samples(spaces.Sequence(spaces.Dict(a=BOX), stack=True)),
    "Graph": samples(spaces.Graph(BOX, spaces.Discrete(3))),
    "OneOf": samples(spaces.OneOf([BOX, spaces.Discrete(3)])),
}


def each_observation(episode):
    return [plain(episode.get_observations(t)) for t in range(len(episode) + 1)]


@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_whenever_the_episode_is_packed(name):
    values = VALUES[name]
    for pack_at in range(5):
        episode = single(values[: pack_at + 1])
        episode = stored(episode, pack_at < 4)
        for value in values[pack_at + 1 :]:
            episode.add_env_step(value, 0, 0.0)
        restored = pickle.loads(pickle.dumps(episode))
        from_state = SingleAgentEpisode.from_state(episode.get_state())
        for twin in (episode, restored, from_state, concat(episode.split([1, 2]))):
            assert each_observation(twin) == plain(values)
        assert plain(episode.cut(1).get_observations(-2)) == plain(values[-2])


@pytest.mark.parametrize("name", VALUES)
def test_chunks_that_were_packed_apart_rejoin(name):
    episode = single(VALUES[name])
    for t in range(4):
        whole = concat([episode[:t].to_numpy(), episode[t:].to_numpy()])
        assert each_observation(whole) == plain(VALUES[name])


@pytest.mark.parametrize("name", VALUES)
def test_any_value_can_be_set_over_another(name):
    values = VALUES[name]
    episode = single([values[0]] * 4).to_numpy()
    for t, value in enumerate(values):
        episode.set_observations(new_data=value, at_indices=t)
    assert each_observation(episode) == plain(values)


def test_packing_keeps_structure_and_dtypes():
    episode = single([{"z": np.uint8([1, 2]), "a": Point(np.float32(1), True)}] * 2)
    early = episode[:0].to_numpy()
    early.add_env_step(episode.get_observations(1), np.int16(3), np.float32(1))
    for batch in (episode.to_numpy().get_observations(), early.get_observations()):
        assert list(batch) == ["z", "a"]
        assert (batch["z"].dtype, batch["a"].x.dtype, batch["a"].y.dtype) == ("uint8", "f4", bool)
    assert (early.get_actions().dtype, early.get_rewards().dtype) == (np.int16, np.float32)


@both
@pytest.mark.parametrize(
    ("parts", "total"),
    [([1, 0.5], 1.5), ([np.int8(100)] * 2, 200), ([True, True], 2), ([np.True_] * 2, 2)],
)
def test_reward_parts_add_up_without_loss(parts, total, packed):
    episode = MultiAgentEpisode(observations=[{"a": 0}])
    stored(episode, packed).add_env_step({}, {"a": 0}, {"a": parts[0]})
    episode.add_env_step({}, {}, {"a": parts[1]})
    assert episode.hanging_end["a"].reward == total
    episode.add_env_step({"a": 1}, {}, {})
    assert (rewards_by_agent(episode), episode.get_return()) == ({"a": [total]}, total)


@both
def test_vector_rewards_with_an_unpaid_transition(packed):
    episode = MultiAgentEpisode(observations=[{"a": 0}])
    episode.add_env_step({"a": 1}, {"a": 0}, {"a": np.array([1.0, 2.0])})
    episode.add_env_step({}, {"a": 0}, {})
    episode.add_env_step({"a": 3}, {}, {})
    assert plain(stored(episode, packed).get_return()) == [1, 2]
    assert plain(episode.get_sample_batch()["a"]["rewards"]) == [[1, 2], [0, 0]]


@both
def test_recording_copies_what_the_env_reuses(packed):
    array, info = np.zeros(2), {"path": [0]}
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": {"x": array}}, infos={"a": info})
    stored(episode, packed)
    for observations in ({"a": {"x": array}}, {}):
        array += 1
        info["path"].append(1)
        outputs = {"a": {"h": array}}
        episode.add_env_step(
            observations, {"a": array}, {"a": 0}, {"a": info}, extra_model_outputs=outputs
        )
    array += 1
    assert rows(episode.get_observations()["a"]) == [{"x": [0, 0]}, {"x": [1, 1]}]
    assert plain(episode.get_actions()) == {"a": [[1, 1], [2, 2]]}
    assert plain(episode.get_extra_model_outputs("h")) == {"a": [[1, 1], [2, 2]]}
    assert episode.get_infos() == {"a": [{"path": [0]}, {"path": [0, 1]}]}


@both
@pytest.mark.parametrize("indices", [0, [0, 1], slice(0, 2), None])
def test_editing_what_a_getter_returned_leaves_the_episode_alone(indices, packed):
    episode = SingleAgentEpisode()
    episode.add_env_reset({"x": np.zeros(2)}, {"log": [1]})
    episode.add_env_step({"x": np.ones(2)}, 0, 0.0)
    before = snapshot(stored(episode, packed))
    value, infos = episode.get_observations(indices), episode.get_infos(indices)
    value = value[0] if isinstance(value, list) else value
    if value["x"].flags.writeable:
        value["x"][...] = 9
    value.clear()
    (infos if indices == 0 else infos[0])["log"].append(2)
    episode.get_infos(1)["new"] = 1
    assert snapshot(episode) == before


def step(episode, value, observers="ab"):
    actions, outputs = dict.fromkeys("ab", value), {agent: {"k": value} for agent in "ab"}
    seen = dict.fromkeys(observers, value)
    episode.add_env_step(seen, actions, dict.fromkeys("ab", 0.0), extra_model_outputs=outputs)


def by_concat(episode, value):
    later = episode.cut()
    step(later, value)
    episode.concat_episode(later)


def by_setters(episode, value):
    new = {"new_data": {"a": value}, "at_indices": -1}
    episode.set_observations(**new)
    episode.set_actions(**new)
    episode.set_extra_model_outputs(key="k", **new)


ARRIVALS = {
    "lockstep": step,
    "a wait": lambda episode, value: step(episode, value, "a"),
    "concat": by_concat,
    "setters": by_setters,
}
LATER = {
    "itself": lambda episode: episode,
    "slice": lambda episode: episode[:],
    "cut": lambda episode: episode.cut(2),
    "pickle": lambda episode: pickle.loads(pickle.dumps(episode)),
}


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("arrival", ARRIVALS)
def test_a_container_among_numbers_is_handed_out_as_a_copy(arrival, later):
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0, "b": 0})
    step(episode, 1)
    step(episode, 2)
    ARRIVALS[arrival](episode, {"x": 3})
    view = LATER[later](episode).agent_episodes["a"]
    for column in (view.observations, view.actions, view.extra_model_outputs["k"]):
        column.get(-1).clear()
        column.data[-1].clear()
        assert column.get(-1) == {"x": 3}


def test_shared_storage_is_read_only_and_never_changes():
    episode = single([0, 1, 2]).to_numpy()
    batch = episode.get_observations()
    with pytest.raises(ValueError, match="read-only"):
        batch[0] = 9
    episode.set_observations(new_data=9, at_indices=0)
    assert (batch.tolist(), episode.get_observations().tolist()) == ([0, 1, 2], [9, 1, 2])


@both
def test_two_futures_of_one_past_stay_apart(packed):
    episode = stored(single([0, 1]), packed)
    episode.add_env_step(2, 0, 0.0)  # Now the arrays have room to spare.
    twin = copy.copy(episode)
    episode.add_env_step(3, 0, 0.0)
    twin.add_env_step(-3, 0, 0.0)
    assert (each_observation(episode), each_observation(twin)) == ([0, 1, 2, 3], [0, 1, 2, -3])


@both
def test_fill_and_one_hot_follow_the_space(packed):
    space = spaces.Dict(d=spaces.Discrete(3, start=1), m=spaces.MultiDiscrete([2, 2]), x=BOX)
    value = {"d": 2, "m": np.array([1, 0]), "x": np.float32([0.5, 1])}
    episode = stored(single([value], observation_space=space), packed)
    found = episode.get_observations([-2, 0], fill=0, one_hot_discrete=True)
    assert rows(found) == [
        {"d": [0, 0, 0], "m": [0, 0, 0, 0], "x": [0, 0]},
        {"d": [0, 1, 0], "m": [0, 1, 1, 0], "x": [0.5, 1]},
    ]
    assert plain(episode.get_observations(5, fill=1)) == {"d": 1, "m": [1, 1], "x": [1, 1]}


@both
def test_setters_write_through_views_into_one_episode(packed):
    episode = stored(scenario("turns"), packed)
    sibling = episode[:]
    view = episode.agent_episodes["o"]
    view.set_observations(new_data=[-1, -3], at_indices=slice(0, 2))
    view.actions[-1] = 0.5
    assert plain(episode.get_observations(agent_ids="o")) == {"o": [-1, -3, 5]}
    assert episode.get_actions(3) == {"o": 0.5}
    assert snapshot(sibling) == snapshot(scenario("turns"))


@both
def test_a_setter_may_change_the_structure(packed):
    episode = stored(single([0, 1, 2]), packed)
    for t in range(3):
        episode.set_observations(new_data={"hot": np.eye(3)[t]}, at_indices=t)
    if packed:
        assert episode.get_observations()["hot"].shape == (3, 3)
    assert rows(episode.get_observations()) == [{"hot": row} for row in np.eye(3).tolist()]
    episode.set_observations(new_data=np.arange(3.0))
    assert rows(episode.get_observations()) == [0, 1, 2]


@both
def test_a_new_reward_replaces_all_its_parts(packed):
    nap = stored(scenario("nap"), packed)
    nap.set_rewards(new_data={"b": 0.5}, at_indices=0)
    assert (rewards_by_agent(nap)["b"], nap.get_return(True)) == ([0.5], 0.5)
    assert {nap[:t].get_return(True) for t in range(6)} == {0, 0.5}
    assert snapshot(concat(nap.split([2]))) == snapshot(nap)


@both
def test_setters_reach_the_lookback_and_add_extra_outputs(packed):
    chunk = stored(single([0, 1, 2, 3]), packed).slice(slice(2, 3), len_lookback_buffer=2)
    chunk.set_rewards(new_data=9.0, at_indices=-1, neg_index_as_lookback=True)
    assert rows(chunk.get_rewards(slice(-3, None))) == [1, 9, 3]
    chunk.set_extra_model_outputs(key="advantage", new_data=[0.5])
    chunk.add_env_step(4, 0, 0.0, extra_model_outputs={"advantage": 1.5})
    whole = concat([chunk[:1], chunk[1:]])
    assert rows(whole.get_extra_model_outputs("advantage")) == [0.5, 1.5]


@both
@pytest.mark.parametrize(
    ("new_data", "error", "says"),
    [
        ({"x": [0, 0, 0], "o": [0]}, IndexError, "'o'"),
        ({"x": [0, 0, 0], "z": [0]}, KeyError, "'z'"),
        ({"x": [0, 0, 0], "o": [0, "much"]}, ValueError, "much"),
    ],
)
def test_a_bad_setter_changes_no_agent(new_data, error, says, packed):
    episode = stored(scenario("turns"), packed)
    with refused(episode, error=error, says=[says]):
        episode.set_rewards(new_data=new_data)


@pytest.mark.parametrize(
    "append",
    [
        lambda view: view.add_env_step(0, 0, 0.0),
        lambda view: view.add_env_reset(0),
        lambda view: view.concat_episode(view.cut()),
        lambda view: view.observations.append(0),
        lambda view: view.rewards.extend([0]),
        lambda view: view.actions.pop(),
    ],
)
def test_a_view_refuses_to_grow(append):
    episode = scenario("nap", stop=2)
    with refused(episode, error=EpisodeError, says=["to_rllib"]):
        append(episode.agent_episodes["a"])


def test_a_view_follows_its_episode():
    episode = scenario("nap", stop=1)
    view = episode.agent_episodes["a"]
    episode.add_env_step({"a": 2}, {"a": 101}, {"a": 0, "b": 2})
    episode.to_numpy().concat_episode(scenario("nap")[2:])
    assert (view.get_observations().tolist(), view.is_terminated) == ([0, 1, 2, 3, 4, 5], True)


@pytest.mark.parametrize("storage", ["lists", "numpy", "lists joined with numpy"])
def test_a_cut_does_not_keep_the_earlier_steps_alive(storage):
    size = 100_000
    tracemalloc.start()
    try:
        episode = MultiAgentEpisode(observations=[{"a": np.zeros(size, np.uint8), "waiter": 0}])
        for t in range(50):
            actions = {"a": 0} if t else {"a": 0, "waiter": 0}
            ends = {"waiter": t == 1}
            episode.add_env_step(
                {"a": np.zeros(size, np.uint8)}, actions, {"a": 0}, terminateds=ends
            )
        if storage == "lists joined with numpy":
            episode = concat([episode[:1], episode[1:].to_numpy()])
        successor = stored(episode, storage == "numpy").cut(1)
        del episode
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 5 * size < 50 * size < peak
    assert successor.get_observations(-2)["a"].shape == (size,)


def test_a_set_in_an_info_is_not_shared():
    episode = SingleAgentEpisode()
    episode.add_env_reset(0, {"visited": {1}})
    sibling = episode[:]
    episode.get_infos(0)["visited"].add(2)
    assert sibling.get_infos(0) == {"visited": {1}}
