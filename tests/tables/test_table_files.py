"""`epviz table`: the files that it writes."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import epviz
from epviz import cli
from epviz.envs.examples import Rescue
from epviz.tables import frames, table_files, tabling
from tests.drawing.games import solo


def table(*arguments):
    return CliRunner().invoke(cli.app, ["table", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def run(tmp_path):
    """Only its last episode has the info "late", and pays fractions where the others pay none."""
    episodes = [solo(0, 1, info={"x": 1}), *epviz.record(Rescue(), episodes=3, seed=0)]
    epviz.save([*episodes, solo(0, 1, info={"x": 0.5, "late": "yes"})], tmp_path / "run.epv")
    return tmp_path / "run.epv"


@pytest.mark.parametrize("per", ["episode", "agent", "step"])
def test_a_file_written_in_batches_has_the_whole_table(per, run, tmp_path, monkeypatch):
    wanted = epviz.table(run, per)
    monkeypatch.setattr(tabling, "BATCH_CELLS", 1)
    for name in ("t.parquet", "t.csv"):
        result = table(run, "-o", tmp_path / name, "--per", per)
        assert result.exit_code == 0
        assert f"{len(wanted)} rows and {wanted.shape[1]} columns, from 5" in result.stdout
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "t.parquet"), wanted)
    read, numbers = pd.read_csv(tmp_path / "t.csv"), wanted.select_dtypes("number").columns
    assert list(read) == list(wanted)
    np.testing.assert_allclose(read[numbers], wanted[numbers].astype(float))
    assert read["info/late" if per == "step" else "last_info/late"].iloc[-1] == "yes"


def test_text_stays_text_in_a_spreadsheet_and_is_unchanged_in_parquet(tmp_path):
    texts = ["=1+1", "+cmd", "-x", "@SUM(A1)", "\t=1", 'a,"b"\n=c', "größe"]
    games = [solo(0, 1, reward=-1.0, info={"say": text, "mixed": text}) for text in texts]
    epviz.save([*games, solo(0, 1, info={"mixed": -3})], tmp_path / "run.epv")
    for name in ("t.csv", "t.parquet"):
        table(tmp_path / "run.epv", "-o", tmp_path / name, "--per", "step")
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    escaped = [f"'{text}" for text in texts[:5]] + texts[5:]
    assert [row["info/say"] for row in rows] == [*escaped, ""]
    assert [row["info/mixed"] for row in rows] == [*escaped, "-3"]
    assert rows[0]["reward"] == "-1.0"
    assert pd.read_parquet(tmp_path / "t.parquet")["info/say"].tolist()[:-1] == texts


def test_no_formula_begins_where_a_spreadsheet_splits_at_semicolons_or_trims(tmp_path):
    game = solo(0, 1, action=("a;=1", "b"), info={"k;=2": "a;=1+1", "b": " =1", "c": "a;b"})
    epviz.save(game, tmp_path / "run.epv")
    table(tmp_path / "run.epv", "-o", tmp_path / "t.csv", "--per", "step")
    assert ";=" not in (tmp_path / "t.csv").read_text()
    (row,) = pd.read_csv(tmp_path / "t.csv").to_dict("records")
    assert (row["info/k;'=2"], row["info/b"], row["info/c"]) == ("a;'=1+1", "' =1", "a;b")
    assert json.loads(row["action"]) == ["a;=1", "b"]


def test_times_with_and_without_a_fraction_are_read_back_as_times(tmp_path):
    schema = frames.Schema({"time": frames.TIME})
    table_files.write_table(tmp_path / "t.csv", schema, [{"time": [1e9, 1e9 + 0.5, None]}])
    times = pd.read_csv(tmp_path / "t.csv", parse_dates=["time"]).time.dropna()
    assert [time.timestamp() for time in times] == [1e9, 1e9 + 0.5]


@pytest.mark.parametrize("per", ["episode", "agent", "step"])
def test_tables_that_lie_in_the_runs_folder_are_not_taken_for_its_files(per, run, tmp_path):
    for name in ("t.csv", "t.parquet", "t.csv", "t.parquet"):
        result = table(tmp_path, "-o", tmp_path / name, "--per", per)
        assert (result.exit_code, result.stderr.count("Cannot")) == (0, 0)
        assert "from 5 episodes" in result.stdout


def test_a_folder_is_refused_as_the_output(run, tmp_path):
    (tmp_path / "t.csv").mkdir()
    assert "it is a folder" in table(run, "-o", tmp_path / "t.csv").stderr


def test_nested_values_are_json(tmp_path):
    game = solo({"view": np.eye(9), "hp": 1}, {"view": np.eye(9), "hp": 2}, action=(1, np.ones(2)))
    epviz.save(game, tmp_path / "run.epv")
    table(tmp_path / "run.epv", "-o", tmp_path / "t.csv", "--per", "step", "--leaf", "view")
    (row,) = pd.read_csv(tmp_path / "t.csv").to_dict("records")
    assert json.loads(row["action"]) == [1, [1, 1]]
    assert json.loads(row["observation/view"]) == np.eye(9).tolist()
    assert "observation/hp" not in row


def test_an_unreadable_file_is_named_and_the_rest_is_written(run, tmp_path):
    (tmp_path / "bad.epv").write_bytes(run.read_bytes()[:99])
    result = table(tmp_path / "*.epv", "-o", tmp_path / "t.csv")
    assert result.exit_code == 2 and "bad.epv" in result.stderr
    assert len(pd.read_csv(tmp_path / "t.csv")) == 5


@pytest.mark.parametrize(
    ("name", "more", "says"),
    [
        ("run.epv", [], "ends in .parquet or .csv"),
        ("no/t.csv", [], "there is no folder"),
        ("old.csv", ["--per", "run"], "Expected 'episode', 'agent' or 'step'"),
        ("old.csv", ["--per", "step", "--leaf", "nope"], "No observation has the leaf"),
        ("link.parquet", [], "the run is read from it"),
    ],
)
def test_a_refusal_changes_no_file(name, more, says, run, tmp_path):
    (tmp_path / "old.csv").write_text("kept")
    (tmp_path / "link.parquet").symlink_to(run)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = table(run, "-o", tmp_path / name, *more)
    assert result.exit_code == 2 and says in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
