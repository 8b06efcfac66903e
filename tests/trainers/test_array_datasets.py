"""npz and HDF5 files of steps, in the layouts of D4RL, d3rlpy, Stable-Baselines and imitation."""

import gzip
import io
import os
import pickle
import random
import zipfile

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

import epviz
from epviz import LoadError, load
from epviz.cli import app
from epviz.io.formats.datasets import hdf5_members, npz_members
from epviz.rollouts.places import place_of
from epviz.sources import episodes_of

ROWS = np.arange(9)
SPANS = [(0, 3), (3, 7), (7, 9)]
SEEN = np.stack([ROWS + 100 * (ROWS > 2) + 100 * (ROWS > 6), -ROWS], 1).astype("f4")
NEXT = SEEN + np.float32([1, -1])
STEPS = {"observations": SEEN, "actions": ROWS % 4, "rewards": ROWS / 2}
D4RL = STEPS | {"terminals": ROWS == 2, "timeouts": ROWS == 6}
ENDINGS = [(True, False), (False, True), (False, False)]


def npz(path, columns, compressed=False):
    with path.open("wb") as file:
        (np.savez_compressed if compressed else np.savez)(file, **columns)
    return path


def hdf5(path, columns, block=None, **options):
    with h5py.File(path, "w", userblock_size=block) as file:
        for name, column in columns.items():
            if isinstance(column, h5py.SoftLink | h5py.ExternalLink) or not np.ndim(column):
                file[name] = column
            else:
                file.create_dataset(name, data=column, **options)
    return path


def with_user_block(path, columns):
    with hdf5(path, columns, 4096).open("r+b") as file:
        file.write(b'{"made by": "a lab"}')
    return path


def gzipped(path, columns):
    path.write_bytes(gzip.compress(with_user_block(path, columns).read_bytes()))
    return path


def foreign(columns):
    return {k: np.asfortranarray(v.astype(v.dtype.newbyteorder(">"))) for k, v in columns.items()}


WRITERS = {
    "npz": npz,
    "compressed npz": lambda path, columns: npz(path, columns, True),
    "foreign npz": lambda path, columns: npz(path, foreign(columns)),
    "hdf5": hdf5,
    "chunked": lambda path, c: hdf5(path, c, compression="gzip", shuffle=True, fletcher32=True),
    "foreign lzf": lambda path, columns: hdf5(path, foreign(columns), compression="lzf"),
    "user block": with_user_block,
    "gzipped": gzipped,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps"


@pytest.fixture(params=[npz, hdf5])
def opened(request, path):
    return lambda columns: load(request.param(path, columns))


def endings(loaded):
    return [(episode.is_terminated, episode.is_truncated) for episode in loaded]


def assert_steps(loaded, finals=None):
    assert len({episode.id_ for episode in loaded}) == 3
    for episode, (start, stop) in zip(loaded, SPANS, strict=True):
        final = SEEN[stop - 1] if finals is None else finals[stop - 1]
        seen = np.vstack([SEEN[start:stop], final])
        np.testing.assert_array_equal(episode.get_observations(), seen, strict=True)
        assert episode.get_actions().ravel().tolist() == STEPS["actions"][start:stop].tolist()
        assert episode.get_rewards().tolist() == STEPS["rewards"][start:stop].tolist()
        place = place_of(episode)
        assert (place.first_row, place.final_seen) == (start, finals is not None)
        assert episode.violations == []


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("is_large", [False, True])
def test_every_way_of_storing_gives_the_same(path, monkeypatch, writer, is_large):
    if is_large:
        monkeypatch.setattr(npz_members, "IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(hdf5_members, "BLOCK_BYTES", 32)
    loaded = load(WRITERS[writer](path, D4RL | {"next_observations": NEXT}))
    assert_steps(pickle.loads(pickle.dumps(loaded)), NEXT)
    assert endings(loaded) == ENDINGS
    assert [place_of(episode).start_seen for episode in loaded] == [False, True, True]


DONE = np.isin(ROWS, [2, 6])
STARTS = np.isin(np.arange(10), [0, 3, 7])


@pytest.mark.parametrize(
    ("flags", "is_known"),
    [
        ({"terminals": (ROWS == 2)[:, None] * 1.0, "timeouts": (ROWS == 6).astype("u1")}, True),
        ({"terminals": ROWS == 2, "episode_terminals": DONE, "discrete_action": True}, True),
        ({"dones": DONE, "timeouts": ROWS == 6}, True),
        ({"terminations": ROWS == 2, "episode_starts": STARTS[:9]}, True),
        ({"dones": DONE}, False),
        ({"episode_starts": STARTS[:9]}, False),
        ({"episode_starts": STARTS}, False),
    ],
)
def test_endings_are_read_from_whichever_flags_there_are(opened, flags, is_known):
    assert_steps(loaded := opened(STEPS | {"rewards": ROWS[:, None] / 2} | flags))
    assert endings(loaded) == (ENDINGS if is_known else [(True, False)] * 2 + [(False, False)])
    assert [place_of(episode).ending_known for episode in loaded[:2]] == [is_known] * 2


def test_stable_baselines_expert_data(opened):
    columns = {"obs": SEEN, "actions": ROWS[:, None] % 4, "rewards": ROWS / 2}
    loaded = opened(columns | {"episode_starts": STARTS[:9], "episode_returns": [1.5, 9, 7.5]})
    assert_steps(loaded)
    assert all(episode.is_done and place_of(episode).start_seen for episode in loaded)


@pytest.mark.parametrize(
    "columns",
    [
        {"episode_starts": np.isin(ROWS, [3, 7]), "episode_returns": [1.5, 9]},
        {"terminals": np.isin(ROWS, [2, 6]), "episode_returns": []},
    ],
)
def test_a_last_episode_that_has_no_return_stays_unfinished(opened, columns):
    assert [episode.is_done for episode in opened(STEPS | columns)] == [True, True, False]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_fields_keep_their_names_in_any_script(path):
    records = np.rec.fromarrays(SEEN.T, names=["位置", "v"])
    episode = load(npz(path, D4RL | {"observations": records}))[1]
    assert episode.get_observations(0) == {"位置": 103, "v": -3}


def test_rows_that_do_not_follow_on(opened):
    columns = STEPS | {"terminals": ROWS == 2, "next_observations": NEXT}
    with pytest.warns(UserWarning, match="After 1 of its rows, first row 6"):
        assert_steps(loaded := opened(columns), NEXT)
    assert endings(loaded) == [(True, False), (False, False), (False, False)]
    assert not place_of(loaded[2]).start_seen
    (gap,) = opened(columns | {"timeouts": ROWS < 0})[1].violations
    assert (gap.env_t, gap.data["next_observations"].tolist()) == (4, [NEXT[6].tolist()])


def test_a_shorter_float_or_a_nan_is_no_gap(opened):
    seen, following = SEEN.astype(float) / 3, NEXT.astype(float) / 3
    seen[1, 0] = following[0, 0] = np.nan
    loaded = opened(D4RL | {"observations": seen.astype("f4"), "next_observations": following})
    assert [episode.violations for episode in loaded] == [[], [], []]


def test_nests_infos_and_other_columns(opened):
    columns = {k: v for k, v in D4RL.items() if k != "observations"}
    columns |= {"observations/arm/angle": SEEN, "observations/task": ROWS.astype("S1")}
    columns |= {"infos/qpos": NEXT, "infos/short": [1], "log_probs": -ROWS, "states": ROWS}
    with pytest.warns(UserWarning, match="Left out 'infos/short' .*; 'metadata'") as caught:
        loaded = opened(columns | {"metadata/policy/bias": ROWS, "metadata/algorithm": "SAC"})
    assert (len(caught), caught[0].filename) == (1, __file__)
    seen = loaded[1].get_observations(1)
    assert (seen["arm"]["angle"].tolist(), seen["task"]) == ([104, -4], "4")
    assert loaded[1].get_infos(1)["qpos"].tolist() == NEXT[4].tolist()
    assert list(loaded[1].get_infos(-1)) == ["stand_in"]
    assert loaded[1].get_extra_model_outputs("log_probs").tolist() == [-3, -4, -5, -6]


def test_notes_outlast_the_cache(path):
    npz(path, D4RL | {"seed": 3})
    os.utime(path)
    for _ in range(3):
        with pytest.warns(UserWarning, match="Left out 'seed'"):
            assert len(episodes_of(path)) == 3


def d3rlpy_episodes():
    columns = {"columns": np.array(list(STEPS), "S"), "num_episodes": 3, "version": "2.1"}
    for number, (start, stop) in enumerate(SPANS):
        columns |= {
            f"{k}_{number}": v[start:stop].reshape(stop - start, -1) for k, v in STEPS.items()
        }
        columns[f"terminated_{number}"] = number == 0
    return columns


def test_d3rlpy_episodes(path):
    assert_steps(loaded := load(hdf5(path, columns := d3rlpy_episodes())))
    assert endings(loaded) == [(True, False), (False, True), (False, True)]
    columns |= {"observations_0_0": columns.pop("observations_0"), "observations_0_1": [5, 6, 7]}
    first, second = load(hdf5(path, columns))[0].get_observations(1)
    assert (first.tolist(), second) == ([1, -1], 6)
    del columns["actions_1"]
    with pytest.raises(LoadError, match="lacks 'actions_1'"):
        load(hdf5(path, columns))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def imitation():
    seen = np.vstack([np.vstack([SEEN[a:b], NEXT[b - 1]]) for a, b in SPANS])
    return {"obs": seen, "acts": ROWS % 4, "terminal": [True, True, False], "indices": [3, 7]}


def test_imitation(path, tmp_path):
    infos = np.array([{"row": row, "world": Trap(tmp_path / "ran")} for row in range(9)])
    assert_steps(loaded := load(npz(path, imitation() | {"rews": ROWS / 2, "infos": infos})), NEXT)
    assert [episode.is_done for episode in loaded] == [True, True, False]
    assert not place_of(loaded[0]).ending_known
    assert [info.get("row") for info in loaded[1].get_infos()] == [None, 3, 4, 5, 6]
    assert "mkdir(" in loaded[1].get_infos(1)["world"]
    assert not (tmp_path / "ran").exists()


def test_imitation_without_rewards_and_with_one_episode(path):
    with pytest.warns(UserWarning, match="no rewards"):
        loaded = load(npz(path, imitation() | {"infos": np.full(9, None)}))
    assert [(len(e), e.get_return()) for e in loaded] == [(3, 0), (4, 0), (2, 0)]
    lone = {"obs": SEEN, "acts": ROWS[:8], "rews": ROWS[:8], "terminal": [True], "indices": []}
    assert [len(episode) for episode in load(npz(path, lone))] == [8]
    for indices in [7, 3], [3, 12], [3], [3, 6.5]:
        with pytest.raises(LoadError, match="expected 'indices' to split 9 steps into 3"):
            load(npz(path, imitation() | {"indices": indices}))


def test_pickled_columns_are_data(path, tmp_path):
    rows = np.array([{"at": seen, "pair": (row, "a")} for row, seen in enumerate(SEEN)])
    extra = {"observations": rows, "infos": {"qpos": ROWS}, "model": Trap(tmp_path / "ran")}
    with pytest.warns(UserWarning, match=r"Left out 'model' \(it is pickled"):
        episode = load(npz(path, D4RL | extra))[1]
    assert episode.get_observations()["at"][:4].tolist() == SEEN[3:7].tolist()
    assert (episode.get_observations(0)["pair"], episode.get_infos(0)) == ((3, "a"), {"qpos": 3})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (STEPS, "where its episodes end"),
        (D4RL | {"obs": SEEN}, "both 'observations' and 'obs'"),
        (D4RL | {"observations": SEEN[:8]}, "expected 9 rows in 'observations'"),
        (D4RL | {"timeouts": ROWS[:2]}, "expected 9 rows in 'timeouts'"),
        (D4RL | {"next_obs": ROWS}, "not shaped like"),
        ({"weights": SEEN}, "no observations or actions"),
    ],
)
def test_an_unclear_layout_lists_its_keys(opened, columns, cause):
    with pytest.raises(LoadError, match=cause) as caught:
        opened(columns)
    assert all(f"{name!r} [" in caught.value.cause for name in columns)
    assert "\n  episodes = epviz.from_rollout(data[" in str(caught.value)


@pytest.mark.parametrize("axes", [(2,), (2, 3)])
def test_the_call_that_the_error_shows_runs(opened, axes):
    def spread(column):
        return np.moveaxis(np.broadcast_to(column, (*axes, *column.shape)), len(axes), 0)

    with pytest.raises(LoadError, match="several envs or agents") as caught:
        opened({name: spread(column) for name, column in D4RL.items()})
    names = {"numpy": np, "h5py": h5py, "epviz": epviz}
    exec("\n".join(line.strip() for line in str(caught.value).splitlines()[-2:]), names)
    names["data"].close()
    assert [len(episode) for episode in names["episodes"]] == [3, 4, 2] * 2


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (D4RL | {"terminals": ROWS / 2}, "0 or 1 in 'terminals', got 0.5 in row 1"),
        (D4RL | {"rewards": ROWS.astype("S1")}, "numbers in 'rewards'"),
        ({name: column[:0] for name, column in D4RL.items()}, "holds no steps"),
    ],
)
def test_bad_values_are_named(opened, columns, cause):
    with pytest.raises(LoadError, match=cause):
        opened(columns)


def elsewhere(file, name, kind, other):
    if kind == "external link":
        file[name] = h5py.ExternalLink(other, "rewards")
    elif kind == "soft link":
        file[name] = h5py.SoftLink("/rewards")
    elif kind == "virtual":
        layout = h5py.VirtualLayout((9,), float)
        layout[:] = h5py.VirtualSource(other, "rewards", (9,))
        file.create_virtual_dataset(name, layout)
    elif kind == "external storage":
        file.create_dataset(name, (9,), "u1", external=[(other, 0, 9)])
    else:
        file.create_dataset(name, (9,), "u1", compression=32123, allow_unknown_filter=True)


@pytest.mark.parametrize(
    "kind", ["external link", "soft link", "virtual", "external storage", "plugin"]
)
def test_nothing_is_read_from_elsewhere(path, tmp_path, kind):
    other, why = str(hdf5(tmp_path / "other", D4RL)), "(is a link|has its data in|needs the plugin)"
    with h5py.File(hdf5(path, D4RL), "a") as file:
        elsewhere(file, "infos/x", kind, other)
        file["infos/loop"] = file["infos"]
    with pytest.warns(UserWarning, match=f"'infos/x' .it {why}"):
        assert load(path)[0].get_infos(0) == {}
    with h5py.File(path, "a") as file:
        del file["timeouts"]
        elsewhere(file, "timeouts", kind, other)
    with pytest.raises(LoadError, match=f"'timeouts' {why}"):
        load(path)


def test_declared_sizes_are_refused_before_anything_is_read(path):
    with h5py.File(hdf5(path, D4RL), "a") as file:
        del file["observations"]
        file.create_dataset("observations", (9, 10**10), "f4", chunks=(1, 1000))
    with pytest.raises(LoadError, match="more than the limit"):
        load(path)
    with h5py.File(path, "w") as file:
        for name in D4RL:
            file.create_dataset(name, (3 * 10**6,), "u1", chunks=True, fillvalue=1)
    with pytest.raises(LoadError, match="more than the limit"):
        load(path)
    header = io.BytesIO()
    about = {"descr": "<f8", "fortran_order": False, "shape": (10**9,)}
    np.lib.format.write_array_header_1_0(header, about)
    for size, cause in (None, "declares the shape"), (8 * 10**9 + header.tell(), "the limit"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("rewards.npy", header.getvalue())
            archive.filelist[0].file_size = size or header.tell()
        with pytest.raises(LoadError, match=cause):
            load(path)


@pytest.mark.parametrize("writer", ["npz", "compressed npz", "chunked"])
def test_a_damaged_file_gives_a_load_error_or_its_steps(path, writer):
    data, rng = WRITERS[writer](path, D4RL).read_bytes(), random.Random(0)
    path.write_bytes(data[:-40])
    with pytest.raises(LoadError, match="cut short"):
        load(path)
    for number in range(40 * (writer != "chunked")):
        broken = bytearray(data)
        broken[rng.randrange(len(data))] ^= 0x10
        (copy := path.with_name(str(number))).write_bytes(broken)
        try:
            episodes = list(load(copy))
        except LoadError:
            continue
        assert_steps(episodes)


def test_each_member_is_unpacked_once(path, monkeypatch):
    columns = {name: np.concatenate([column] * 20) for name, column in D4RL.items()}
    calls = []
    for owner, name in (zipfile.ZipFile, "open"), (h5py.Dataset, "__getitem__"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=real, **k: calls.append(1) or f(*a, **k))
    for writer, expected in ("compressed npz", 10), ("chunked", 5):  # An npz has headers too.
        WRITERS[writer](path, columns)
        calls.clear()
        assert (len(list(load(path))), len(calls)) == (41, expected)


def test_a_file_can_be_written_again_and_is_then_loaded_again(opened):
    loaded = opened(D4RL)
    assert len(loaded[0]) == 3
    assert len(opened(D4RL | {"terminals": ROWS == 4, "more": np.zeros((9, 99))})[0]) == 5
    with pytest.raises(LoadError, match="changed since it was loaded"):
        loaded[0]


def test_files_of_one_name_stay_apart_and_weights_do_not_stop_a_run(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        npz(tmp_path / name / "steps.npz", D4RL)
    state = {"id_": "own", "observations": [0, 1], "actions": [1], "rewards": [0.5]}
    (tmp_path / "a/run.pkl").write_bytes(pickle.dumps(state))
    (tmp_path / "a/metadata.json").write_text("")
    npz(tmp_path / "a/weights.npz", {"w": SEEN})
    hdf5(tmp_path / "a/model.h5", {"layer/w": SEEN})
    with pytest.warns(UserWarning, match="3 of 6 files could not be read"):
        episodes = episodes_of(tmp_path)
    assert (len(episodes), episodes.ids[0]) == (7, "own")


def test_tables_the_command_line_and_saving(path, tmp_path):
    hdf5(path, D4RL | {"next_observations": NEXT})
    assert epviz.table(path)["total_reward"].tolist() == [1.5, 9, 7.5]
    result = CliRunner().invoke(app, ["check", str(path)])
    assert (result.exit_code, "3 episodes" in result.output) == (0, True)
    epviz.save(load(path), tmp_path / "again.epv")
    assert_steps(load(tmp_path / "again.epv"), NEXT)


def test_a_damaged_heap_of_text_is_an_error_and_no_endless_loop(path):
    words = np.array(list("abcdefghi"), h5py.string_dtype())
    data = bytearray(hdf5(path, D4RL | {"observations": words}).read_bytes())
    assert load(path)[1].get_observations(0) == "d"
    entry = data.index(b"GCOL") + 16
    data[entry : entry + 16] = bytes(16)
    (broken := path.with_name("broken")).write_bytes(data)
    with pytest.raises(LoadError, match="damaged"):
        load(broken)[0]


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_many_heaps_of_text_are_read(path, version):
    words = ["x" * (row * 37 % 5003) for row in range(300)]
    with h5py.File(path, "w", libver=version) as file:
        file.update(obs=words, acts=np.zeros(300), rews=np.zeros(300), dones=np.zeros(300))
    assert load(path)[0].get_observations()[:-1].tolist() == words
