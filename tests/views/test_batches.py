"""Train batches: modules, custom stages, states and errors."""

from itertools import permutations

import numpy as np
import pytest
import torch

from epviz import ViewRequirement as View
from epviz import train_batch
from epviz.views.batch import new_draft, run_stages
from tests.scripts import plain
from tests.views.model import places
from tests.views.support import single, team


def only(episodes, views=None, **options):
    (columns,) = train_batch(episodes, views, **options).values()
    return plain(columns)


def write(key, make):
    def stage(draft):
        for block in draft.blocks:
            block.columns[key] = make(block)

    return stage


@pytest.mark.parametrize("order", list(permutations(["learner", "random", "critic"])))
def test_each_module_keeps_its_own_outputs(order):
    outputs = {"learner": ["action_dist_inputs"], "critic": ["vf"]}
    together = team({name: name for name in order}, outputs)
    for episodes in (together, [team({name: name}, outputs) for name in order]):
        batch = train_batch(episodes)
        assert plain(batch["learner"]["action_dist_inputs"]) == [-1, -2, -3]
        assert batch["learner"].keys() - batch["random"].keys() == {"action_dist_inputs"}
        assert batch["critic"].keys() - batch["random"].keys() == {"vf"}


@pytest.mark.parametrize("odd", "ab")
def test_agents_of_one_module_must_agree(odd):
    modules = {"a": "p", "b": "p"}
    with pytest.raises(ValueError, match=rf"'a'.*'b'.*module 'p'.*only '{odd}' has \['vf'\]"):
        train_batch(team(modules, {odd: ["vf"]}))
    with pytest.raises(ValueError, match=r"'a'.*'b'.*'obs' has the shapes"):
        train_batch(team(modules, sizes={odd: 2}))


def test_outputs_that_only_sound_like_states_are_ordinary():
    episode = single(outputs=lambda t: {"state_info": t, "state_outcome": -t})
    batch = only(episode, max_seq_len=2)
    assert (batch["state_info"], batch["state_outcome"]) == ([[1, 2], [3, 0]], [[-1, -2], [-3, 0]])


def test_states_start_each_sequence_and_cross_a_cut():
    episode = single(range(6), outputs=lambda t: {"state_out": t})
    views = {"state_in": View("state_out", np.array(-1), -1)}
    batch = only(episode.split([3]), views, max_seq_len=2)
    assert (batch["state_in"], batch["next_state_in"]) == ([-1, 2, 3], [1, 3, 4])
    assert batch["seq_lens"] == [2, 1, 2]
    (missing,) = train_batch(episode.split([3], 0), views, max_seq_len=2).missing
    assert (missing.key, missing.agent_t, missing.lookback) == ("state_in", 2, 1)


def test_views_decide_about_their_columns():
    views = {
        "obs": View(shift="-1:0"),
        "sparse": View("actions", batch_repeat_value=2),
        "rewards": View(used_for_training=False),
    }
    batch = only(single(), views)
    assert (batch["obs"], batch["sparse"]) == ([[10, 10], [10, 11], [11, 12]], [1, 3])
    assert "rewards" not in batch


def test_stages_run_in_order():
    def mine(draft):
        pass

    draft = new_draft(single(), None, None, None)
    names = run_stages(draft, {"observations": mine}, {"views": [mine, mine]}, ["time_axis"])
    assert " ".join(names) == (
        "mine observations columns next_observations views mine mine module_mapping batching device"
    )


@pytest.mark.parametrize("key", ["obs", "actions", "terminateds", "new_obs", "vf", "stack"])
def test_what_a_stage_wrote_stays(key):
    episode = single(outputs=lambda t: {"vf": t})
    before = {"observations": write(key, lambda block: [7, 8, 9])}
    assert only(episode, {"stack": View("obs", shift="-1:0")}, before=before)[key] == [7, 8, 9]


def test_a_stage_reads_the_columns_that_a_policy_has_plain_views_of():
    views = {"rewards": View(), "gain": View(), "last_gain": View("gain", shift=-1)}
    after = {"columns": write("gain", lambda block: 2 * block.columns["rewards"])}
    batch = only(single(), views, after=after)
    assert (batch["gain"], batch["last_gain"]) == ([2, 4, 6], [0, 2, 4])
    (missing,) = train_batch(single().split([1])[1], views, after=after).missing
    assert "A custom column has no lookback" in str(missing)


def test_a_stage_may_drop_blocks_or_write_to_modules():
    def drop(draft):
        del draft.blocks[0]

    def count(draft):
        draft.modules["p"]["count"] = np.array([3])

    after = {"module_mapping": drop, "batching": count}
    batch = train_batch(team({"a": "p", "b": "p"}), after=after, device="cpu")
    assert plain(batch["p"]["obs"]) == [[10], [11], [12]]
    assert torch.equal(batch["p"]["count"], torch.tensor([3]))
    assert batch.cell("p", -1) == (0, "team", "b", 2, 2)
    with pytest.raises(IndexError, match="has 3 rows"):
        batch.cell("p", 3)
    with pytest.raises(KeyError, match="No agent has the module 'q'"):
        batch.cell("q", 0)


def test_a_batch_goes_to_the_device_asked_for():
    (columns,) = train_batch(single(), {"infos": View()}, max_seq_len=2, device="meta").values()
    assert places(columns) == {"meta"}
    assert plain(columns["infos"]) == [[{}, {}], [{}, {}]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": {"v": View("nope")}}, "'v' reads the column 'nope'"),
        ({"views": {"a": View("obs"), "b": View("a")}}, "'b' reads the column 'a'"),
        ({"views": {"v": View("obs", batch_repeat_value=3)}, "max_seq_len": 2}, "fits no sequ"),
        ({"max_seq_len": 0}, "max_seq_len of 1 or more"),
        ({"max_seq_len": True}, "max_seq_len of 1 or more"),
        ({"skip": ["nope"]}, "no stage 'nope'"),
        ({"skip": ["batching"]}, "no batch without"),
        ({"after": {"views": write("x", lambda block: [1])}}, "'x'.*expected 3 rows"),
        ({"after": {"batching": write("x", lambda block: [1])}}, "the blocks are joined"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"device": "gpu"}, "Expected a torch device"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        train_batch(single(), **options)


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="one device, got cpu and meta"):
        train_batch([single().to("cpu"), single().to("meta")])


def test_ints_beside_floats_become_float32():
    batch = train_batch([single([1, 2]), single([1.5, 2.5])])["default_policy"]
    assert (plain(batch["obs"]), batch["obs"].dtype) == ([1, 1.5], np.float32)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_observations_that_are_ragged_in_only_one_episode(device):
    episodes = [single([np.ones(1)] * 2), single([np.ones(1), np.ones(2), np.ones(1)])]
    episodes = [episode.to(device) if device else episode for episode in episodes]
    batch = only(episodes, {"v": View("obs", shift="-1:0")}, max_seq_len=2)
    assert batch["obs"] == [[[1], [0]], [[1], [1, 1]]]
    assert batch["v"][1] == [[[1], [1]], [[1], [1, 1]]]


def test_a_view_need_not_find_its_key_in_an_info_that_it_does_not_read():
    episode = single([0, 1, 2], [{}, {"m": 1}, {"m": 2}])
    assert only(episode, {"v": View("infos/m", shift=[1, 3])})["v"] == [[1, 0], [2, 0]]


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_stacked_frames_cross_a_cut_and_share_no_memory(dtype, device):
    frames = (np.arange(12).reshape(6, 2) % 5).astype(dtype)
    episode = single(list(frames))
    episode = episode.to(device) if device else episode.to_numpy()
    padded = np.concatenate([np.zeros((2, 2), dtype), frames])
    views = {"stack": View("obs", shift="-2:0", fill=0)}
    for chunks in (episode, episode.split([1, 3], 2)):
        (batch,) = train_batch(chunks, views).values()
        columns = {key: np.asarray(column) for key, column in batch.items()}
        assert columns["stack"].dtype == dtype
        assert columns["stack"].tolist() == [padded[t : t + 3].tolist() for t in range(5)]
        assert not any(np.shares_memory(*pair) for pair in permutations(columns.values(), 2))
        columns["stack"][2, 2] = 7
        assert columns["stack"][3, 1].tolist() == frames[2].tolist()
        for column in columns.values():
            column[...] = 0
        assert plain(episode.get_observations()) == frames.tolist()
