"""Datasets that Minari has written, with Minari's own reading of them as the oracle."""

import io
import json
import pickle
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from PIL import Image

import epviz
from epviz import LoadError, load
from epviz.io import limits
from epviz.sources import episodes_of

STORAGES = ["hdf5", "arrow", "parquet"]


class Varied(gym.Env):
    def __init__(self):
        self.observation_space = spaces.Dict(
            colour=spaces.Box(0, 255, (32, 40, 3), np.uint8),
            grey=spaces.Box(0, 255, (32, 32), np.uint8),
            parts=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary([2, 3])]),
            grid=spaces.Box(-np.inf, np.inf, (2, 1, 3)),
            word=spaces.Text(5, charset="abé"),
        )
        self.action_space = spaces.Tuple(
            [spaces.MultiDiscrete([3, 4]), spaces.Dict(push=spaces.Box(-1, 1, (1,)))]
        )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t, self.seed = 0, seed
        return self.observation_space.sample(), self.info()

    def info(self):
        return {"t": self.t, "deep": {"square": np.full((2, 2), self.t / 2)}, "name": f"n{self.t}"}

    def step(self, action):
        self.t += 1
        over, odd = self.t == 2 + self.seed, self.seed % 2 == 1
        seen = self.observation_space.sample()
        return seen, self.t + self.seed / 4, over and odd, over and not odd, self.info()


def stacked(rows):
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(stacked, zip(*rows, strict=True))) if type(rows[0]) is tuple else list(rows)


def collected(id_, env, episodes, **options):
    env.action_space.seed(0)
    buffers = []
    for seed in range(episodes):
        (seen, info), actions, steps = env.reset(seed=seed), [], []
        while not steps or not any(steps[-1][2:4]):
            actions.append(env.action_space.sample())
            steps.append(env.step(actions[-1]))
        later, *results, infos = map(list, zip(*steps, strict=True))
        columns = stacked([seen, *later]), stacked(actions), *results, stacked([info, *infos])
        buffers.append(EpisodeBuffer(seed, seed, None, *columns))
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    return minari.create_dataset_from_buffers(id_, buffers, **both, **options)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))
        made = {s: collected(f"varied/{s}-v0", Varied(), 3, data_format=s) for s in STORAGES}
        made["raw"] = collected("raw-v0", Varied(), 2, jpeg_encoding=False)
        made["cartpole"] = collected("cartpole-v0", gym.make("CartPole-v1"), 11)
        return made


def folder_of(dataset):
    return Path(dataset.storage.data_path)


@pytest.fixture
def copy_of(datasets, tmp_path):
    return lambda name: shutil.copytree(folder_of(datasets[name]), tmp_path / "data")


def edit_metadata(data, **changes):
    stored = json.loads((data / "metadata.json").read_text()) | changes
    (data / "metadata.json").write_text(json.dumps({k: v for k, v in stored.items() if v}))


def assert_nests(got, expected):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_nests(got[key], expected[key])
    elif isinstance(expected, tuple):
        assert type(got) is tuple
        for pair in zip(got, expected, strict=True):
            assert_nests(*pair)
    elif isinstance(expected, list):
        assert got.tolist() == expected
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def assert_same(loaded, dataset):
    assert len(loaded) == len(dataset) > 0
    for ours, theirs in zip(loaded, dataset.iterate_episodes(), strict=True):
        assert ours.id_.endswith(f"/episode_{theirs.id}")
        assert_nests(ours.get_observations(), theirs.observations)
        assert_nests(ours.get_actions(), theirs.actions)
        assert_nests(ours.get_rewards(), theirs.rewards)
        assert ours.is_terminated == theirs.terminations[-1]
        assert ours.is_truncated == theirs.truncations[-1]
        assert (ours.custom_data["seed"], ours.violations) == (theirs.id, [])


@pytest.mark.parametrize("name", [*STORAGES, "raw", "cartpole"])
def test_folders_and_objects_read_as_minari_reads_them(datasets, name):
    dataset, data = datasets[name], folder_of(datasets[name])
    ways = [dataset, data, data.parent, *data.glob("*.hdf5")]
    for loaded in map(load, ways):
        assert_same(pickle.loads(pickle.dumps(loaded)), dataset)
        assert loaded.problems == []
        assert loaded[0].observation_space == dataset.observation_space
        assert loaded[0].action_space == dataset.action_space
    assert len({load(way)[0].id_ for way in ways}) == 1


@pytest.mark.parametrize("name", STORAGES)
def test_infos_go_with_their_observations(datasets, name):
    infos = load(datasets[name])[1].get_infos()
    assert [(info["t"], info["name"]) for info in infos] == [(t, f"n{t}") for t in range(4)]
    assert infos[3]["deep"]["square"].tolist() == [[1.5, 1.5], [1.5, 1.5]]


def test_filtered_and_split_datasets_and_their_episodes_are_sources(datasets):
    whole = datasets["cartpole"]
    parts = [whole.filter_episodes(lambda e: len(e) > 20), *minari.split_dataset(whole, [4, 7], 1)]
    for part in parts:
        assert_same(load(part), part)
        rows = epviz.table(part)
        assert rows["length"].tolist() == [len(e) for e in part.iterate_episodes()]
    assert len(load(whole.filter_episodes(lambda e: False))) == 0
    assert [f for f in epviz.check(whole) if f.severity == "error"] == []
    sampled = [datasets["hdf5"][0], datasets["cartpole"][0]]
    assert epviz.table(sampled)["total_reward"].tolist() == [e.rewards.sum() for e in sampled]


def test_a_root_and_its_zip_hold_every_dataset(datasets, tmp_path):
    root = folder_of(datasets["raw"]).parents[1]
    for source in root, shutil.make_archive(tmp_path / "all", "zip", root):
        loaded = load(source)
        assert (len({chunk.id_ for chunk in loaded}), loaded.problems) == (22, [])
        assert_same(loaded[13:16], datasets["arrow"])
    alone = shutil.make_archive(tmp_path / "one", "zip", folder_of(datasets["parquet"]))
    assert_same(load(alone), datasets["parquet"])


def test_two_copies_of_a_dataset_stay_apart(datasets, copy_of):
    assert len(episodes_of([copy_of("raw"), folder_of(datasets["raw"])])) == 4


def test_the_bare_file_needs_no_metadata(datasets, copy_of):
    (data := copy_of("hdf5")).joinpath("metadata.json").unlink()
    assert_same(loaded := load(data / "main_data.hdf5"), datasets["hdf5"])
    assert loaded[0].observation_space is None


def test_older_datasets_have_attributes_raw_images_and_columns_of_width_one(datasets, copy_of):
    data = copy_of("raw")
    edit_metadata(data, jpeg_encoding=None, data_format=None)
    assert_same(load(data), datasets["raw"])
    with h5py.File(data / "main_data.hdf5", "a") as file:
        stored = json.loads((data / "metadata.json").read_text())
        file.attrs.update({k: stored[k] for k in ("dataset_id", "observation_space")})
        for group in file.values():
            for name in ("rewards", "terminations"):
                group[name] = group.pop(name)[:][:, None]
        file["episode_0/infos/late"] = [7, 8]
    (data / "metadata.json").unlink()
    assert_same(loaded := load(data.parent), datasets["raw"])
    assert loaded[0].observation_space == datasets["raw"].observation_space
    assert [info.get("late") for info in loaded[0].get_infos()] == [None, 7, 8]


def test_a_folder_is_read_without_minari_and_its_env_is_never_made(copy_of, tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    spec = json.dumps({"id": "Trap-v0", "entry_point": "trap:Env"})
    edit_metadata(data := copy_of("cartpole"), env_spec=spec, observation_space=None)
    code = "import sys, epviz; print(len(list(epviz.load(sys.argv[1]))), 'minari' in sys.modules)"
    code = f"import sys; sys.path.append({str(tmp_path)!r}); {code}"
    assert subprocess.check_output([sys.executable, "-c", code, data], text=True) == "11 False\n"


@pytest.mark.parametrize(
    ("name", "linked"),
    [
        ("hdf5", "main_data.hdf5"),
        ("hdf5", "metadata.json"),
        ("arrow", "1"),
        ("arrow", "1/part-0.arrow"),
    ],
)
def test_no_symlink_is_followed(copy_of, tmp_path, name, linked):
    path = (data := copy_of(name)) / linked
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    with pytest.raises(LoadError, match="is a link"):
        load(data)


def test_no_link_in_the_file_is_followed(datasets, copy_of):
    data, other = copy_of("cartpole"), str(folder_of(datasets["cartpole"]) / "main_data.hdf5")
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file["episode_0/infos/x"] = h5py.ExternalLink(other, "episode_0/rewards")
        del file["episode_1/actions"]
        file["episode_1/actions"] = h5py.ExternalLink(other, "episode_1/actions")
    loaded = load(data)
    with pytest.warns(UserWarning, match="Left out 'infos/x' .it is a link"):
        assert loaded[0].get_infos(1) == {}
    with pytest.raises(LoadError, match="episode 1: 'actions' is a link"):
        loaded[1]
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file["episode_11"] = h5py.ExternalLink(other, "episode_0")
    with pytest.raises(LoadError, match="episode_11: it is a link"):
        load(data)


@pytest.mark.parametrize("name", ["arrow", "parquet"])
def test_damage_costs_one_episode_and_a_lost_one_is_noted(copy_of, name):
    part = (data := copy_of(name)) / f"1/part-0.{name}"
    part.write_bytes(part.read_bytes()[:-100])
    shutil.rmtree(data / "2")
    with pytest.warns(UserWarning, match="counts 3 episodes, but it holds 2"):
        loaded = load(data)
    assert len(loaded[0]) == 2
    with pytest.raises(LoadError, match=r"episode 1: .*cut short"):
        loaded[1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"dataset', "metadata.json is damaged"),
        ("[]", "expected an object"),
        (
            '{"action_space": {"type": "Box"}}',
            "action_space in its metadata is damaged: it lacks 'shape'",
        ),
        ('{"action_space": {"type": "Box", "shape": [1e10], "dtype": "f4"}}', "beyond the limits"),
    ],
)
def test_damaged_metadata_is_named(copy_of, text, cause):
    (data := copy_of("hdf5")).joinpath("metadata.json").write_text(text)
    with pytest.raises(LoadError, match=cause):
        load(data)


def test_a_flag_before_the_last_step_is_reported(copy_of):
    with h5py.File((data := copy_of("cartpole")) / "main_data.hdf5", "a") as file:
        file["episode_0/terminations"][3] = True
    assert ("after-done", 4) in [(f.code, f.env_t) for f in epviz.check(load(data)[0])]


def test_an_image_is_measured_before_it_is_unpacked(copy_of):
    Image.new("L", (8, 8)).save(stream := io.BytesIO(), "JPEG")
    size = stream.getvalue().index(b"\xff\xc0") + 5
    jpeg = bytearray(stream.getvalue())
    jpeg[size : size + 4] = (9000).to_bytes(2) * 2
    with h5py.File((data := copy_of("hdf5")) / "main_data.hdf5", "a") as file:
        del file["episode_0/observations/grey"]
        file["episode_0/observations/grey"] = np.array([list(jpeg)] * 30, np.uint8)
    with pytest.raises(LoadError, match=r"shape \(32, 32\) of image 0, got \(9000, 9000\)"):
        load(data)[0]
    edit_metadata(data, observation_space=None)
    with pytest.raises(LoadError, match="more than the limit"):
        load(data)[0]


def rewritten(part, change=lambda table: table, **options):
    table = change(pa.ipc.open_file(pa.py_buffer(part.read_bytes())).read_all())
    with pa.ipc.new_file(part, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, max_chunksize=2)


def test_compressed_arrow_is_read_within_the_limit(datasets, copy_of, monkeypatch):
    part = (data := copy_of("arrow")) / "0/part-0.arrow"
    rewritten(part, compression="zstd")
    assert_same(load(data), datasets["arrow"])
    rewritten(part, lambda t: t.append_column("x", [[b"0" * 10**6] * 3]), compression="zstd")
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10**6)
    with pytest.raises(LoadError, match="more than the limit"):
        load(data)[0]


def test_no_arrow_extension_is_woken(copy_of):
    woken = []

    class Watched(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, data):
            woken.append(data)
            return kind

    kind = Watched(pa.int64(), "epviz.watched")
    column = pa.ExtensionArray.from_storage(kind, pa.array([1, 2, 3]))
    rewritten((data := copy_of("arrow")) / "0/part-0.arrow", lambda t: t.append_column("x", column))
    pa.register_extension_type(kind)
    woken.clear()
    try:
        with pytest.raises(LoadError, match="extension"):
            load(data)[0]
    finally:
        pa.unregister_extension_type("epviz.watched")
    assert woken == []


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("hdf5", "h5py", "hdf5"), ("arrow", "pyarrow", "offline")]
)
def test_a_missing_library_names_its_extra(datasets, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(LoadError, match=f"needs {module}.*'{extra}' extra"):
        load(folder_of(datasets[name]))[0]
