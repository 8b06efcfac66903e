"""Pickles: as data, and as RLlib's episodes."""

import collections
import enum
import json
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc
import uuid
from pathlib import Path

import gymnasium
import lz4.frame
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray import cloudpickle
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as TheirMulti
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as TheirSingle
from ray.rllib.utils import replay_buffers
from ray.rllib.utils.spaces.repeated import Repeated
from ray.rllib.utils.spaces.simplex import Simplex

import epviz
from epviz.io import limits
from epviz.io.errors import LoadError
from epviz.io.formats.pickles import unpickler
from epviz.io.loader import load
from tests.scripts import plain

DATA = Path(__file__).parents[1] / "data" / "rllib"
PICKLES = sorted(DATA.glob("*.pkl"))


@pytest.fixture
def through_file(tmp_path):
    def written_and_loaded(*values, protocol=5):
        path = tmp_path / "episodes"
        path.write_bytes(b"".join(cloudpickle.dumps(value, protocol) for value in values))
        return list(load(path))

    return written_and_loaded


def single(name="e", steps=3, space=None, info=None):
    space = spaces.Box(-1, 1, (2,)) if space is None else space
    space.seed(0)
    episode = TheirSingle(name, observation_space=space, action_space=spaces.Discrete(9, start=-1))
    episode.add_env_reset(space.sample())
    for t in range(steps):
        outputs = {"logp": np.float32(-t)}
        episode.add_env_step(space.sample(), t, t + 0.5, info, extra_model_outputs=outputs)
    return episode


def multi(name="m"):
    episode = TheirMulti(name, agent_to_module_mapping_fn=lambda agent, episode: f"p{agent}")
    episode.add_env_reset(observations={0: 0, 1: 10})
    episode.add_env_step({0: 1, 1: 11}, {0: 5, 1: 6}, {0: 1.0, 1: 2.0})
    episode.add_env_step({0: 2}, {0: 7, 1: 8}, {0: 3.0, 1: 4.0})
    return episode


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)
def test_samples_have_what_rllib_reports(path):
    expected = json.loads(path.with_name(f"{path.name}.expected.json").read_text())["chunks"]
    for chunk, want in zip(load(path), expected, strict=True):
        got = chunk.id_, chunk.env_t_started, len(chunk), chunk.is_terminated, chunk.is_truncated
        assert got == tuple(
            want[key] for key in ("id", "env_t_started", "len", "terminated", "truncated")
        )
        assert chunk.get_return() == pytest.approx(want["ret"])
        for agent, facts in want["agents"].items():
            own = chunk.agent_episodes[agent]
            assert (own.id_, own.t_started, len(own)) == (
                facts["id"],
                facts["t_started"],
                facts["len"],
            )
            assert own.get_return() == pytest.approx(facts["ret"])


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)
def test_samples_have_the_values_and_spaces_that_pickle_gives(path):
    theirs = pickle.loads(path.read_bytes())
    theirs = theirs["episodes"] if isinstance(theirs, dict) else theirs
    for ours, their in zip(load(path), theirs, strict=True):
        their = TheirMulti.from_state(their) if isinstance(their, dict) else their
        assert ours.observation_space == their.observation_space
        for agent, want in their.agent_episodes.items():
            got = ours.agent_episodes[agent]
            for getter in ("get_observations", "get_actions", "get_rewards"):
                assert plain(getattr(got, getter)()) == plain(getattr(want, getter)())
            assert (got.module_id, got.action_space) == (want.module_id, want.action_space)


def test_an_env_runners_chunks(through_file):
    runner = SingleAgentEnvRunner(config=PPOConfig().environment("Pendulum-v1").debugging(seed=0))
    theirs = [chunk for _ in range(2) for chunk in runner.sample(num_timesteps=5)]
    runner.stop()
    states = [chunk.get_state() for chunk in theirs]
    for got, want in zip(through_file(theirs, states), theirs * 2, strict=True):
        assert (got.t_started, got.action_space) == (want.t_started, want.action_space)
        assert np.array_equal(got.observations.data, want.observations.data)
        assert np.array_equal(got.get_actions(), want.get_actions())
        logp = [chunk.get_extra_model_outputs("action_logp") for chunk in (got, want)]
        assert np.array_equal(*logp)


def test_every_sample_opens_without_ray_or_torch():
    files = [str(path) for path in DATA.iterdir() if "expected" not in path.name]
    code = (
        "import sys; sys.modules.update(ray=None, torch=None, cloudpickle=None)\n"
        "from epviz.io.loader import load\n"
        "loaded = load(sys.argv[1:]); print(len(list(loaded)), len(loaded.problems))"
    )
    run = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True)
    assert run.stdout.split() == [str(len(load(files))), "0"], run.stderr


SPACES = [
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Discrete(4, start=2),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
    spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]),
    spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.Box(0, 1)] * 2))]),
    spaces.Dict(),
    spaces.Text(5, min_length=2, charset="abc"),
    spaces.Sequence(spaces.Discrete(3)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_spaces_and_their_samples(through_file, space, protocol):
    theirs = single(space=space)
    [ours] = through_file(theirs, protocol=protocol)
    assert (ours.observation_space, ours.action_space) == (space, theirs.action_space)
    for got, want in zip(ours.get_observations(), theirs.get_observations(), strict=True):
        assert repr(got) == repr(want)


def test_rllibs_own_spaces_become_the_nearest(through_file):
    class Strange(gymnasium.Space):
        def sample(self):
            return 1

    kinds = [Simplex((3,)), Repeated(spaces.Discrete(2), 3), Strange()]
    assert [e.observation_space for e in through_file([single(space=s) for s in kinds])] == [
        spaces.Box(0, 1, (3,)),
        spaces.Sequence(spaces.Discrete(2)),
        None,
    ]


@pytest.mark.parametrize("protocol", range(6))
def test_nestings_states_and_several_pickles(through_file, protocol):
    a, b, c, d = (single(name) for name in "abcd")
    nested = {"train": [(a,)], "eval": collections.deque([b.to_numpy().get_state()]), "n": 3}
    if protocol < 2:  # Those protocols cannot pickle slots.
        nested["train"], c = [a.get_state()], c.get_state()
    loaded = through_file(nested, c, [multi().get_state(), d.get_state()], protocol=protocol)
    assert [(e.id_, e.get_return()) for e in loaded] == [
        *((name, 4.5) for name in "abc"),
        ("m", 6.0),
        ("d", 4.5),
    ]
    assert loaded[3].hanging_end[1][:2] == (8, 4.0)
    assert loaded[3].module_for(1) == "p1"


@pytest.mark.parametrize("agents", ["", "MultiAgent"])
@pytest.mark.parametrize("order", ["", "Prioritized"])
def test_replay_buffers_and_their_states(through_file, agents, order):
    buffer = getattr(replay_buffers, f"{agents}{order}EpisodeReplayBuffer")(capacity=32)
    buffer.add([(multi if agents else single)(name) for name in "ab"])
    want = [(e.id_, len(e), e.get_return()) for e in buffer.episodes]
    assert len(want) == 2
    for value in (buffer, buffer.get_state(), {"local_replay_buffer": buffer.get_state()}):
        assert [(e.id_, len(e), e.get_return()) for e in through_file(value)] == want


def test_older_layouts(through_file):
    state = {"id_": "old", "observations": [0, 1, 2], "actions": [3, 4], "rewards": [1.0, 2.0]}
    pairs = [*state.items(), ("is_terminated", True), ("action_space", spaces.Discrete(5))]
    old = {k.replace("_hanging_", "_agent_buffered_"): v for k, v in multi().get_state().items()}
    old = {k.removesuffix("_end"): v for k, v in old.items()}
    first, second = through_file([pairs, list(old.items())])
    assert (first.get_actions(), first.is_terminated) == ([3, 4], True)
    assert first.action_space == spaces.Discrete(5)
    assert second.hanging_end[1][:2] == (8, 4.0)


def test_our_own_episodes(through_file):
    ours = [epviz.from_rllib(multi()), epviz.from_rllib(single())]
    for value in (ours, [episode.get_state() for episode in ours]):
        first, second = through_file(value)
        assert first.hanging_end == ours[0].hanging_end
        assert second.observation_space == ours[1].observation_space
        assert second.get_rewards() == [0.5, 1.5, 2.5]


class Mood(enum.Enum):
    CALM = 1


class World:
    def __init__(self, depth=0):
        self.size, self.itself = 7, self
        self.inner = World(depth - 1) if depth else None


def test_unknown_objects_in_infos_are_text(through_file, tmp_path):
    info = {"mood": Mood.CALM, "world": World(), "deep": World(60), "hook": lambda: 1, "n": 2}
    [episode] = through_file(single(info=info))
    got = episode.get_infos(-1)
    assert got["mood"] == f"{__name__}.Mood(1)"
    assert got["world"].startswith(f"{__name__}.World(size=7, itself=a reference")
    assert got["deep"].startswith(f"{__name__}.World(size=7") and len(got["deep"]) < 1000
    assert (got["hook"], got["n"]) == ("function", 2)
    epviz.save(episode, tmp_path / "again.epv")
    assert load(tmp_path / "again.epv")[0].get_infos(-1) == got


def test_tensors_become_arrays(through_file, tmp_path):
    grid = torch.arange(12.0).reshape(3, 4)
    info = {
        "view": grid.T[1:],
        "flags": grid[0] > 1,
        "half": grid[1].bfloat16(),
        "one": torch.tensor(3),
        "weight": torch.nn.Parameter(grid[2]),
    }
    torch.save([single(info=info)], tmp_path / "saved.pt")
    for [episode] in (through_file(single(info=info)), load(tmp_path / "saved.pt")):
        got = episode.get_infos(-1)
        assert {k: v.tolist() for k, v in got.items()} == {k: v.tolist() for k, v in info.items()}
        assert [v.dtype.name[:3] for v in got.values()] == ["flo", "boo", "flo", "int", "flo"]


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 5])
def test_no_code_runs(through_file, tmp_path, protocol):
    marker = tmp_path / "marker"
    calls = [
        Call(open, (str(marker), "w")),
        Call(os.mkdir, (str(marker),)),
        Call(exec, (f"open({str(marker)!r}, 'w').close()",)),
        Call(pickle.loads, (pickle.dumps(Call(os.mkdir, (str(marker),))),)),
        Call(np.save, (str(marker), 1)),
    ]
    with pytest.raises(LoadError, match="no RLlib episode"):
        through_file(calls, protocol=protocol)
    [episode] = through_file(single(info={"calls": calls}), protocol=protocol)
    assert ".mkdir(" in episode.get_infos(-1)["calls"][1]
    assert [path.name for path in tmp_path.iterdir()] == ["episodes"]
    pickle.loads(pickle.dumps(calls[1]))
    assert marker.exists()


def test_no_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_file.py").write_text("def thing(): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert repr(unpickler.loads(b"cnamed_by_file\nthing\n(tR.")) == "named_by_file.thing()"
    assert "named_by_file" not in sys.modules


VALUES = [
    np.arange(6.0).reshape(2, 3).T,
    np.arange(24, dtype=np.int8).reshape(2, 3, 4).transpose(1, 0, 2),
    np.array([{"a": 1}, None, [1, 2]], object),
    np.array(["ab", "ü"]),
    np.array([(1, 2.5)], [("a", "i4"), ("b", "f4")]),
    np.zeros((0, 3), np.float16),
    np.array(True),
    (np.float32(2), np.bool_(True), np.str_(""), np.datetime64("2020-01-01"), np.complex64(1j)),
    [{1}, frozenset([2]), b"", b"\xff", bytearray(b"a"), 1j, 10**30, uuid.UUID(int=5), ()],
    collections.OrderedDict(b=collections.deque([1]), a={(1, "x"): None}),
]


@pytest.mark.parametrize("protocol", range(6))
def test_values(protocol):
    for value in VALUES:
        data = pickle.dumps(value, protocol)
        assert repr(unpickler.loads(data)) == repr(value)
        if protocol < 4:  # Names are lines there, so numpy 1's can be put in.
            older = data.replace(b"numpy._core", b"numpy.core")
            assert repr(unpickler.loads(older)) == repr(value)
    assert unpickler.loads(pickle.dumps(np.array([1, 2], ">i4"), protocol)).tolist() == [1, 2]


def array(shape, dtype, data):
    maker, args, _ = np.zeros(1).__reduce__()
    return pickle.dumps(Call(maker, args, (1, shape, np.dtype(dtype), False, data)))


LAUGHS = b"\x80\x04K\x01" + b"2\x86" * 60
STRETCHED = torch.zeros(1).expand(10**6, 10**6)
REFUSED = {
    "huge array": (array((10**12,), "f8", b"x"), "lacks its data"),
    "huge objects": (array((10**12,), "O", []), "lacks its data"),
    "objects from bytes": (array((1,), "O", b"12345678"), "lacks its data"),
    "endless empty rows": (array((10**12, 0), "f8", b""), "limit"),
    "bad text": (array((1,), "U1", b"\xff" * 4), "text"),
    "bare array": (pickle.dumps(Call(np.ndarray, ((10**12,),))), "lacks its data"),
    "stretched tensor": (pickle.dumps(STRETCHED), "limit"),
    "huge bytes": (b"\x80\x05\x96" + struct.pack("<Q", 1 << 40) + b".", "cut short"),
    "laughs": (LAUGHS + b".", "limit"),
    "laughs as a key": (b"}" + LAUGHS + b"Ns.", "limit"),
    "deep key": (b"\x80\x04})" + b"\x85" * 20_000 + b"Ns.", "nested deeper"),
    "deep through sharing": (b"\x80\x04()" + (b"2" + b"\x85" * 30) * 9 + b"l.", "nested deeper"),
    "newer": (b"\x80\x06N.", "protocol 6"),
    "out of band": (pickle.dumps(np.ones(2), 5, buffer_callback=[].append), "out of band"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_before_memory_is_spent(name):
    data, cause = REFUSED[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            unpickler.loads(data)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_sizes_that_a_file_names_are_not_allocated():
    assert unpickler.loads(b"\x80\x02K\x07r\xff\xff\xff\x7f.") == 7
    assert repr(unpickler.loads(pickle.dumps(Call(bytearray, (10**12,))))).startswith("builtins.")


def test_a_shared_space_is_counted_once(through_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SHARED_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_GROWTH", 5)
    space = spaces.Box(0, 1, (100_000,))
    episodes = [TheirSingle(observation_space=space) for _ in range(20)]
    assert [e.observation_space.shape for e in through_file(episodes)] == [(100_000,)] * 20


def test_a_chunk_cannot_claim_steps_that_it_lacks(through_file):
    with pytest.raises(LoadError, match="claims 1,000,000,000 env steps"):
        through_file({**multi().get_state(), "env_t": 10**9})


@pytest.mark.parametrize("sized", [True, False])
def test_lz4_within_its_limit(monkeypatch, sized):
    monkeypatch.setattr(limits, "MAX_CELL_BYTES", 100)
    packed = lz4.frame.compress(b"a" * 100, store_size=sized)
    assert limits.unpack_lz4(packed) == b"a" * 100
    with pytest.raises(ValueError, match="cut short"):
        limits.unpack_lz4(packed[:-5])
    with pytest.raises(ValueError, match="limit of 100 bytes"):
        limits.unpack_lz4(lz4.frame.compress(b"a" * 101, store_size=sized))


Sight = collections.namedtuple("Sight", "hp pos")


@pytest.mark.parametrize("protocol", [1, 5])
@pytest.mark.parametrize("stacked", [False, True])
def test_named_tuples_become_plain_ones(tmp_path, stacked, protocol):
    episode = TheirSingle()
    episode.add_env_reset(Sight(9, np.zeros(2)))
    episode.add_env_step(Sight(8, np.ones(2)), 0, 1.0)
    episode = episode.to_numpy() if stacked else episode
    (tmp_path / "e.pkl").write_bytes(pickle.dumps([episode.get_state()], protocol))
    hp, pos = load(tmp_path / "e.pkl")[0].get_observations(1)
    assert (hp, pos.tolist()) == (8, [1, 1])
