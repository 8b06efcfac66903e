"""View requirements, merging and input dicts: particular values, and every error."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from epviz import MultiAgentEpisode, input_dict, merge_view_requirements, train_batch
from epviz import ViewRequirement as View
from tests.scripts import needs_cuda, pack, plain
from tests.views.model import places
from tests.views.support import single, team

stores = pytest.mark.parametrize("backend", ["lists", "numpy", "cpu"])


def seen(episode, view, **where):
    return input_dict(episode, {"v": view}, **where)["v"]


@pytest.mark.parametrize(
    ("shift", "offsets"),
    [
        (np.int64(-2), [-2]),
        ([-1, -3], [-1, -3]),
        ("-2:0", [-2, -1, 0]),
        ("0:2", [0, 1, 2]),
        ("-5:0:2", [-5, -3, -1]),
        ("-1:-3:-1", [-1, -2, -3]),
    ],
)
def test_shifts(shift, offsets):
    assert View(shift=shift).shift_arr.tolist() == offsets


@pytest.mark.parametrize(
    "shift",
    ["-3", "a:b", ":0", "0:2:0", "-1:-3", "0:1:1:1", "0:99999999", [], [1, [2]], [0.5], 1.0, True],
)
def test_malformed_shifts(shift):
    with pytest.raises(ValueError, match=r"shift|offsets"):
        View(shift=shift)


@pytest.mark.parametrize(
    "view",
    [
        View("obs/pos", spaces.Box(0, 1, (2,)), "-3:0", 1, 2, False, False),
        View(space=spaces.Dict(a=spaces.Discrete(3)), shift=(-1, -3), fill=[1, 2]),
        View("state_out", {"h": torch.ones(2), "c": (np.zeros(1),)}, -1, fill=torch.tensor(0.5)),
    ],
)
def test_views_survive_json(view):
    back = View.from_dict(json.loads(json.dumps(view.to_dict())))
    assert back == view != View()
    assert back.shift_arr.tolist() == view.shift_arr.tolist()


def test_the_model_wins_and_the_policy_keeps_its_own():
    model = SimpleNamespace(
        view_requirements={"obs": View(shift="-1:0"), "m": View("obs", shift=-2)}
    )
    own = {"obs": View(), "prev": View("rewards", shift=-1)}
    policy = SimpleNamespace(view_requirements=own, model=model)
    expected = {"obs": [[12, 13]], "prev": [3], "m": [11]}
    assert plain(input_dict(single(), policy)) == expected
    assert plain(input_dict(single(), merge_view_requirements(own, model))) == expected
    assert own == {"obs": View(), "prev": View("rewards", shift=-1)}
    assert merge_view_requirements(SimpleNamespace(view_requirements=own, model=None)) == own


def test_a_model_without_views_gets_its_observation_and_any_part_of_its_state():
    model = SimpleNamespace(get_initial_state=lambda: {"h": np.full(1, -1.0)})
    views = merge_view_requirements({"h": View("state_out/h", shift="-2:-1")}, model)
    expected = {"h": [[[-1], [-1]]], "obs": [10], "state_in": {"h": [[-1]]}, "seq_lens": [1]}
    assert plain(input_dict(single([10]), views)) == expected


@pytest.mark.parametrize(
    ("views", "where", "message"),
    [
        ({"v": View("nope")}, {}, "'v' reads the column 'nope'.*'obs'"),
        ({"v": View("nope")}, {"training": True, "env_t": 0}, "'nope'.*stage of your own"),
        ({"v": View("obs/pos")}, {}, "no 'pos' there: it has no parts"),
        ({"v": View("infos/x")}, {}, "no 'x' there.*`fill`"),
        ({"v": View("obs", shift="-1:1")}, {}, "'v' looks into the future"),
        ({"new_obs": View()}, {}, "'new_obs' looks into the future"),
        ({"v": {"shift": "x"}}, {}, "View 'v': Expected a shift"),
        ({"v": View("obs", shift=-9, fill=[1, 2, 3])}, {}, r"'v': expected a fill.*\[3\]"),
        ({"v": View("actions", np.zeros(2), -9)}, {}, "initial state has the shape"),
        ({"other": {"obs": View()}}, {}, "no views for the module 'default_policy'"),
        (None, {"env_t": 9}, "covers the env steps 0 to 3"),
        (None, {"training": True}, "no complete transition"),
        (None, {"agent_id": "z"}, "'z' has no observation"),
    ],
)
def test_errors(views, where, message):
    with pytest.raises(ValueError, match=message):
        input_dict(single(), views, **where)


def test_arguments_of_the_wrong_kind():
    with pytest.raises(ValueError, match=r"Pass one of \['a', 'b'\]"):
        input_dict(team({"a": "p", "b": "p"}), None)
    with pytest.raises(TypeError, match="'v': expected a ViewRequirement, got int"):
        input_dict(single(), {"v": -1})
    with pytest.raises(TypeError, match="Expected an episode"):
        input_dict([single()], None)
    with pytest.raises(ValueError, match="batch_repeat_value"):
        View(batch_repeat_value=0)
    with pytest.raises(ValueError, match="as fill"):
        View(fill="zero")


@stores
def test_a_fill_gives_one_type_at_every_step(backend):
    episode = pack(single([np.uint8([t, t]) for t in range(3)]), backend)
    found = [seen(episode, View("obs", shift=-1, fill=[0.5, -1]), env_t=t) for t in (0, 2)]
    assert plain(found) == [[[0.5, -1]], [[1, 1]]]
    assert {str(value.dtype).removeprefix("torch.") for value in found} == {"float32"}


@stores
def test_infos_that_lack_a_key_get_the_fill_in_its_shape(backend):
    episode = pack(single([0, 1, 2], [{}, {"m": np.int8([1, 0])}, {}]), backend)
    assert plain(seen(episode, View("infos/m", shift="-2:0", fill=1))) == [[[1, 1], [1, 0], [1, 1]]]
    assert plain(seen(episode, View("infos/m", fill=1))) == [[1, 1]]


@stores
def test_vector_rewards_are_padded_in_their_shape(backend):
    episode = pack(single(reward=lambda t: np.array([t, -t])), backend)
    assert plain(seen(episode, View("rewards", shift=[-9, -1, 0]))) == [[[0, 0], [3, -3], [0, 0]]]


@pytest.mark.parametrize("backend", ["lists", "numpy"])
@pytest.mark.parametrize("shift", ["-2:0", [-2, -2, 0]])
def test_ragged_observations_stack_as_objects(backend, shift):
    episode = pack(single([np.ones(1), np.ones(2)]), backend)
    assert plain(seen(episode, View("obs", shift=shift))) == [[[1], [1], [1, 1]]]


def test_a_cut_without_lookback_keeps_the_shape_of_lost_outputs():
    chunk = single(outputs=lambda t: {"h": np.full(2, t)}).to_numpy().cut(0)
    inputs = input_dict(chunk, {"v": View("h", shift=-1)})
    assert (plain(inputs), inputs.origins) == ({"v": [[0, 0]]}, {"v": ["missing"]})
    assert "A lookback of 1 would keep it" in str(inputs.missing[0])


def test_advice_beyond_what_a_chunk_remembers_reaches_the_reset():
    (missing,) = input_dict(single(range(200)).cut(0), {"v": View("obs", shift=-150)}).missing
    assert (missing.lookback, missing.least) == (199, False)


def test_an_ending_after_the_last_observation_is_not_seen_at_it():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0, "b": 0})
    episode.add_env_step({"a": 1, "b": 1}, {"a": 0, "b": 0}, {"a": 0, "b": 0})
    episode.add_env_step({"b": 2}, {"b": 0}, {"b": 0}, terminateds={"a": True})
    assert plain(seen(episode, View("terminateds", shift=-1), agent_id="a")) == [False]


@stores
def test_inputs_are_copies(backend):
    episode = pack(single([np.zeros(2, np.float32)] * 2), backend)
    seen(episode, View("obs"))[:] = 9
    train_batch(episode)["default_policy"]["obs"][:] = 9
    assert plain(episode.get_observations()) == [[0, 0], [0, 0]]


def bfloat16_inputs(device):
    def number(t):
        return torch.full((), t, dtype=torch.bfloat16, device=device)

    frames = [number(t).expand(2) for t in range(4)]
    episode = single(frames, reward=number, outputs=lambda t: {"state_out": frames[t]})
    views = {
        "stack": View("obs", shift="-2:0"),
        "filled": View("obs", shift=[-3, -1], fill=-0.5),
        "prev": View("rewards", shift=-1),
        "state_in": View("state_out", np.full(2, -1.0), -1),
    }
    found = [input_dict(episode, views, env_t=1), input_dict(episode.to(device), views, env_t=1)]
    return [*found, train_batch(episode, views, max_seq_len=2)["default_policy"]]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
def test_bfloat16_stays_bfloat16_on_its_device(device):
    for inputs in bfloat16_inputs(device):
        assert places(inputs) == {device}
        assert {inputs[key].dtype for key in ("stack", "filled", "state_in")} == {torch.bfloat16}


def test_bfloat16_values():
    lists, packed, batch = bfloat16_inputs("cpu")
    assert plain(lists) == plain(packed)
    assert plain(packed["filled"]) == [[[-0.5, -0.5], [0, 0]]]
    assert plain(batch["state_in"]) == [[-1, -1], [2, 2]]


@needs_cuda
def test_nothing_waits_for_cuda():
    bfloat16_inputs("cuda")  # Starting CUDA may wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = bfloat16_inputs("cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert plain(found) == plain(bfloat16_inputs("cpu"))


@stores
def test_a_key_may_hold_a_slash(backend):
    episode = pack(single([{"arm/pos": (1, 2)}], [{"reward/speed": 3}]), backend)
    views = {"a": View("obs/arm/pos/1"), "b": View("infos/reward/speed")}
    assert plain(input_dict(episode, views)) == {"a": [2], "b": [3]}
