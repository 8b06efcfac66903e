"""What older writers and goal envs store, and what users are told about a dataset."""

import json
import pickle
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from epviz import LoadError, load
from epviz.cli import app
from epviz.io.disk import FileVersion
from epviz.rollouts.places import place_of
from tests.trainers.test_array_datasets import D4RL, ROWS, SEEN, STEPS, endings, hdf5, npz

ENDED = (ROWS == 2) | (ROWS == 6)


def one_step(path, action=(1,), **more):
    """A Minari file with one episode."""
    columns = {"observations": [0, 1], "actions": action, "rewards": [0.5], **more}
    columns |= {"terminations": [True], "truncations": [False]}
    return hdf5(path, {f"episode_0/{name}": column for name, column in columns.items()})


@pytest.mark.parametrize("action", [2, [0.5], [0.5, 0.25], [[0.5, 0.25]]])
def test_minari_0_5_0_stores_an_only_action_without_a_step_axis(tmp_path, action):
    path = one_step(tmp_path / "main_data.hdf5", action)
    box = {"type": "Box", "dtype": "float64", "shape": np.shape(action), "low": 0, "high": 2}
    (tmp_path / "metadata.json").write_text(json.dumps({"action_space": json.dumps(box)}))
    assert load(path)[0].get_actions().tolist() == [action]


@pytest.mark.parametrize("shape", [(2, 3), (50,), (44, 1), (1,)])
@pytest.mark.parametrize("encode", [bytes, lambda shape: ",".join(map(str, shape))])
def test_both_ways_of_stating_an_infos_shape(tmp_path, shape, encode):
    values = np.arange(2 * np.prod(shape)).reshape(2, *shape)
    rows = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
    field = pa.field("grid", rows.type, metadata={"shape": encode(shape)})
    names = "observations", "actions", "rewards", "terminations", "truncations"
    infos = pa.StructArray.from_arrays([rows], fields=[field])
    table = pa.table({name: [1, 0] for name in names} | {"infos": infos})
    (tmp_path / "0").mkdir()
    (tmp_path / "metadata.json").write_text("{}")
    with pa.ipc.new_file(str(tmp_path / "0/part-0.arrow"), table.schema) as file:
        file.write(table)
    np.testing.assert_array_equal(load(tmp_path)[0].get_infos(1)["grid"], values[1], strict=True)


def test_a_goal_that_resets_nothing_is_noted_and_starts_no_known_episode(tmp_path):
    flags = {"terminals": np.isin(ROWS, [3, 4]), "timeouts": ROWS % 3 == 2}
    with pytest.warns(UserWarning, match="every 3 rows .* without a reset"):
        loaded = load(npz(tmp_path / "maze", STEPS | flags))
    starts = {place.first_row: place.start_seen for place in map(place_of, loaded)}
    assert starts == {0: False, 3: True, 4: False, 5: False, 6: True}
    flags["timeouts"] = np.isin(ROWS, [0, 2, 6, 8])
    short = load(npz(tmp_path / "cards", STEPS | flags))
    assert all(place_of(episode).start_seen for episode in short[1:])


@pytest.mark.parametrize("write", [npz, hdf5])
@pytest.mark.parametrize(
    "flags",
    [
        {"timeouts": ENDED},
        {"dones": ENDED},
        {"dones": ENDED, "timeouts": ROWS == 6},
        {"episode_terminals": ENDED, "terminals": ROWS == 2},
        {"episode_starts": np.isin(ROWS, [0, 3, 7])},
    ],
)
def test_the_call_in_the_error_gives_what_each_env_alone_gives(tmp_path, write, flags):
    columns = {"obs/arm/angle": SEEN, "obs/task": ROWS, "acts": ROWS, "rews": ROWS / 2} | flags
    alone = load(write(tmp_path / "one", columns))
    with pytest.raises(LoadError) as caught:
        load(write(tmp_path / "two", {k: np.stack([v, v], 1) for k, v in columns.items()}))
    names = {}
    exec(textwrap.dedent(str(caught.value).split("which:\n")[1]), names)
    names["data"].close()
    assert endings(names["episodes"]) == endings(alone) * 2
    assert names["episodes"][1].get_observations(1)["arm"]["angle"].tolist() == SEEN[4].tolist()


@pytest.mark.parametrize("command", ["check --json", "table -o out.csv", "export -o out.html"])
def test_commands_print_notes_and_problems_as_plain_lines(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    npz(Path("run/steps.npz"), D4RL | {"seed": 3})
    npz(Path("run/weights.npz"), {"w": SEEN})
    one_step(Path("run/walk.hdf5"), short=np.zeros(7))
    result = CliRunner().invoke(app, [*command.split(), "run"])
    text = "Left out {!r} (it does not have a row for each step)."
    assert [line for line in result.stderr.splitlines() if not line.startswith("Cannot read")] == [
        f"Note: run/steps.npz: {text.format('seed')}",
        f"Note: run/walk.hdf5: {text.format('short')}",
    ]
    assert "\\n" not in result.stderr
    if "--json" in command:
        notes = json.loads(result.stdout)["notes"]
        assert notes == [{"path": "run/steps.npz", "text": text.format("seed")}]


def test_check_shows_the_call_for_a_file_alone_and_not_beside_a_run(tmp_path):
    unclear = npz(tmp_path / "unclear.npz", STEPS)
    npz(tmp_path / "steps.npz", D4RL)
    alone, beside = (CliRunner().invoke(app, ["check", str(p)]).stdout for p in (unclear, tmp_path))
    assert 'None, autoreset="same-step")' in alone.split("\n    episodes = ")[1].split("\n")[0]
    assert ("unclear.npz" in beside, "from_rollout" in beside) == (True, False)


def test_a_stored_pickle_of_loaded_datasets_opens(tmp_path, monkeypatch):
    stored = (Path(__file__).parents[1] / "data/version-2-loaded-datasets.pkl").read_bytes()
    monkeypatch.chdir(tmp_path)
    npz(Path("steps.npz"), D4RL)
    one_step(Path("walk.hdf5"))
    monkeypatch.setattr(FileVersion, "require_unchanged", lambda self: None)  # They are new copies.
    rewards = [episode.get_rewards().tolist() for episode in pickle.loads(stored)]
    assert rewards == [[0, 0.5, 1], [1.5, 2, 2.5, 3], [3.5, 4], [0.5]]
