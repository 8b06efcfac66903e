"""Torch payloads stay on their device. Meta tensors have no values, so reading one raises."""

import copy
import pickle

import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from epviz import EpisodeError, MultiAgentEpisode, SingleAgentEpisode, concat
from tests.engine.support import refused, scenario, single, snapshot
from tests.scripts import Ledger, needs_cuda, plain, play, play_chunks, scripts

both = pytest.mark.parametrize("packed", [False, True], ids=["lists", "packed"])
SPACE = spaces.Dict(cell=spaces.Discrete(4), x=spaces.Box(0, 9, (2,)))


def exercise(device, packed):
    """Records a turn-based game, runs every operation on it, and returns what the getters gave."""

    def number(value, dtype=torch.float32):
        return torch.full((), value, dtype=dtype, device=device)

    def observation(t):
        return {"cell": number(t % 4, torch.int64), "x": number(t, torch.bfloat16).expand(2)}

    chunks = [MultiAgentEpisode(observation_space=dict.fromkeys("xo", SPACE))]
    chunks[0].add_env_reset(observations={"x": observation(0)})
    if packed:
        chunks[0].to(device)
    for t, (mover, other) in enumerate(["xo", "ox"] * 3, 1):
        chunks[-1].add_env_step(
            {other: observation(t)},
            {mover: number(t, torch.int64)},
            {"x": number(t), "o": number(-t)},
            extra_model_outputs={mover: {"h": number(t).expand(3)}},
            terminateds={"__all__": t == 6},
        )
        if t == 3:
            chunks.append(chunks[-1].cut(1))
    episode = concat(chunks)
    episode = concat(concat([episode[:1], episode[1:4], episode[4:]]).split([2, 5]))
    episode.set_observations(new_data={"x": observation(9)}, at_indices=1)
    episode.set_rewards(new_data={"x": number(9)}, at_indices=0)
    episode.set_actions(new_data={"x": number(9, torch.int64).expand(3)})
    chunk = copy.deepcopy(episode.slice(slice(2, 5), len_lookback_buffer=1))
    assert "MultiAgentEpisode" in repr(chunk)
    found = [list(chunk.hanging_begin.values()), list(chunk.hanging_end.values())]
    for indices in (0, -1, 50, [0, 50], slice(-9, 2), None):
        for env_steps in (True, False):
            options = {"indices": indices, "env_steps": env_steps, "fill": 0}
            found += [
                chunk.get_observations(**options),
                chunk.get_observations(**options, one_hot_discrete=True),
                chunk.get_actions(**options),
                chunk.get_rewards(**options),
                chunk.get_extra_model_outputs("h", **options),
            ]
    found.append(chunk.agent_episodes["x"][:1].get_rewards())
    found.append(chunk.get_sample_batch()["x"]["obs"])
    return found


def devices_of(values):
    return {
        leaf.device.type if torch.is_tensor(leaf) else type(leaf) for leaf in tree.flatten(values)
    }


@both
def test_no_operation_reads_a_payload_on_the_host(packed):
    on_meta, on_cpu = exercise("meta", packed), exercise("cpu", packed)
    assert devices_of(on_meta) == {"meta"}
    layouts = [[(x.shape, x.dtype) for x in tree.flatten(found)] for found in (on_meta, on_cpu)]
    assert layouts[0] == layouts[1]


@needs_cuda
@both
def test_no_operation_waits_for_cuda(packed):
    exercise("cuda", packed)  # Starting CUDA may wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = exercise("cuda", packed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert devices_of(found) == {"cuda"}
    assert plain(found) == plain(exercise("cpu", packed))


@settings(max_examples=30)
@given(scripts(min_steps=2), st.integers(0, 8), st.integers(0, 8))
def test_any_script_records_cuts_and_rejoins_on_the_meta_device(script, cut, pack_at):
    ledger = Ledger(script)
    chunks = play_chunks(script, backend="meta", cuts=[cut % len(script)], pack_at=pack_at)
    episode = concat(chunks)
    episode = concat(episode[t : t + 1] for t in range(len(script)))
    assert episode.agent_steps() == sum(len(ledger.transitions(a)) for a in script.agents)
    for getter in (episode.get_observations, episode.get_actions, episode.get_rewards):
        assert devices_of(list(getter(slice(-20, None), fill=0).values())) == {"meta"}
    assert set(episode.hanging_end) >= set(play(script).hanging_end)


@both
def test_tensors_are_detached_copies(packed):
    weight = torch.ones(2, requires_grad=True)
    episode, reused = single([weight * 1]), torch.zeros(2)
    if packed:
        episode.to("cpu")
    episode.add_env_step(reused, weight * 2, weight.sum(), extra_model_outputs={"h": weight})
    reused += 1
    found = [episode.get_observations(0), episode.get_actions(0), episode.get_rewards(0)]
    assert not any(x.requires_grad for x in [*found, episode.get_extra_model_outputs("h", 0)])
    assert plain(episode.get_observations()) == [[1, 1], [0, 0]]


@both
def test_editing_a_tensor_from_a_getter_changes_no_other_episode(packed):
    episode = single([torch.zeros(2), torch.ones(2)])
    sibling = (episode.to("cpu") if packed else episode)[:]
    episode.get_observations(0).add_(9)
    assert plain(sibling.get_observations()) == [[0, 0], [1, 1]]


def test_bfloat16_is_kept_and_becomes_float32_in_numpy():
    episode = single([torch.tensor([t + 0.5], dtype=torch.bfloat16) for t in range(3)]).to("cpu")
    for twin in (episode, pickle.loads(pickle.dumps(episode)), concat(episode.split([1]))):
        assert twin.get_observations(slice(-5, None), fill=0).dtype == torch.bfloat16
    assert episode.to_numpy().get_observations().dtype == np.float32
    assert plain(episode.get_observations()) == [[0.5], [1.5], [2.5]]


@both
def test_bfloat16_rewards_add_up_without_stalling(packed):
    episode, one = MultiAgentEpisode(observations=[{"a": 0}]), torch.ones((), dtype=torch.bfloat16)
    episode.add_env_step({}, {"a": 0}, {"a": 256 * one})
    for t in range(8):
        episode.add_env_step({"a": 1} if t == 7 else {}, {}, {"a": one})
    if packed:
        episode.to("cpu")
    assert episode.get_rewards(0)["a"].item() == episode.get_return() == 264


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.tensor(1), torch.tensor(0.5)),
        (torch.tensor(1.0), torch.tensor(0.1, dtype=torch.float64)),
        (torch.tensor(1.0, dtype=torch.bfloat16), torch.tensor(257)),
        (torch.tensor(1.0), 2**24 + 1),
        (torch.tensor(1.0), torch.ones(2)),
        (torch.tensor(1.0), "text"),
    ],
)
def test_tensors_promote(first, second):
    growing = single([first]).to("cpu")
    growing.add_env_step(second, 0, 0.0)
    for episode in (growing, single([first, second]).to("cpu")):
        assert plain(episode.get_observations()) == plain([first, second])


def test_to_converts_in_place_and_back():
    episode = scenario("turns")
    before = snapshot(episode)
    assert episode.to("cpu") is episode
    assert (devices_of(episode.get_rewards()), episode.is_numpy) == ({"cpu"}, False)
    sibling = episode[:].to_numpy()
    episode.set_observations(new_data={"x": 9}, at_indices=0)
    assert (snapshot(sibling), devices_of(sibling.get_rewards())) == (before, {np.ndarray})


@pytest.mark.parametrize(
    "value",
    [
        lambda n: {"seen": torch.ones(n)},
        lambda n: [torch.ones(2)] * 2,
        lambda n: [torch.ones(2)] * n,
    ],
    ids=["ragged", "list", "ragged list"],
)
def test_to_moves_the_tensors_inside_odd_values(value):
    episode = single([value(1), value(2)]).to("meta")
    assert devices_of(episode.get_observations(1)) == {"meta"}


@both
def test_mixed_devices_are_refused(packed):
    episode, elsewhere = single([torch.zeros(2), torch.ones(2)]), torch.ones(2, device="meta")
    if packed:
        episode.to("cpu")
    says = ["cpu", "meta", "episode.to(device)"]
    with refused(episode, error=EpisodeError, says=[*says, "env step 2"]):
        episode.add_env_step(elsewhere, 0, 0.0)
    with refused(episode, error=EpisodeError, says=says):
        episode.set_observations(new_data=elsewhere, at_indices=0)
    with refused(episode, error=EpisodeError, says=says):
        episode.concat_episode(episode.cut().to("meta"))
    with pytest.raises(EpisodeError, match="cpu and meta"):
        SingleAgentEpisode().add_env_reset((torch.zeros(2), elsewhere))


@pytest.mark.parametrize(
    ("device", "says"), [(f"cuda:{torch.cuda.device_count()}", "CUDA devices"), ("moon", "'moon'")]
)
def test_a_missing_device_is_refused(device, says):
    episode = scenario("turns")
    with refused(episode, error=ValueError, says=[says]):
        episode.to(device)
    assert episode.device is None


def test_a_failed_conversion_leaves_the_episode_on_its_device():
    episode = scenario("turns").to("meta")
    with pytest.raises(ValueError, match="meta"):
        episode.to_numpy()
    assert devices_of(episode.get_observations()) == {"meta"}


@pytest.mark.parametrize("value", [np.int64([3]), np.longdouble([3])], ids=["int64", "longdouble"])
def test_a_step_that_torch_cannot_store_as_it_is_leaves_a_whole_episode(value):
    episode = single([np.uint16([1])]).to("cpu")
    try:
        episode.add_env_step(value, 0, 0.0)
    except EpisodeError:
        expected = [[1]]
    else:
        expected = [[1], [3]]
    episode.validate()
    assert plain(episode.get_observations()) == expected


def test_uint16_images_can_be_set_and_filled():
    episode = single([np.uint16([1]), np.uint16([60000])]).to("cpu")
    episode.set_observations(new_data=np.uint16([3]), at_indices=0)
    assert plain(episode.get_observations([0, 1, 2], fill=0)) == [[3], [60000], [0]]


def test_a_fill_is_on_the_device_before_the_first_action():
    episode = single([torch.zeros(2)], action_space=spaces.Discrete(2)).to("meta")
    found = [episode.get_actions(-1, fill=0), episode.get_rewards(-1, fill=0.0)]
    assert devices_of(found) == {"meta"}


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_zero_that_no_action_carries_joins_as_no_reward_does(device):
    def played(rewards):
        episode = MultiAgentEpisode("e")
        episode.add_env_reset(observations={"a": 0, "b": 0})
        episode.add_env_step({"b": 1}, {"a": 0, "b": 0}, {"b": 1.0})
        episode.add_env_step({"a": 2, "b": 2}, {"b": 0}, {"a": 1.0, "b": 1.0})
        episode.add_env_step({"b": 3}, {"b": 0}, {"b": 1.0, **rewards})
        episode.add_env_step({"b": 4}, {"b": 0}, {"b": 1.0})
        return episode.to(device)

    assert len(concat([played({"a": 0.0})[:3], played({})[3:]])) == 4
