"""`epviz check`: what it prints, and its exit status."""

import json
import os
import pty
import shutil
import sqlite3
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import epviz
from epviz import cli
from tests.checks.test_scanning import LOST, broken, nap, spread


def check(*arguments, **options):
    arguments = ["check", *map(str, arguments)]
    return CliRunner().invoke(cli.app, arguments, catch_exceptions=False, **options)


def words(text):
    return " ".join(text.split())


def test_a_healthy_run_exits_with_0(tmp_path):
    spread(tmp_path, 2)
    result = check(tmp_path)
    steps = 2 * sum(map(len, nap("")))
    closing = f"Checked 2 episodes (6 chunks, {steps} env steps) in 3 files: no errors."
    assert (result.exit_code, result.stdout.splitlines()[-1], result.stderr) == (0, closing, "")


def test_warnings_alone_exit_with_0(tmp_path):
    epviz.save([*nap("twice"), *nap("twice")], tmp_path / "run.epv")
    result = check(tmp_path)
    assert result.exit_code == 0
    assert result.stdout.endswith("no errors, 1 with warnings.\n")


def test_an_error_comes_first_with_its_sentence_and_fix():
    result, lost = check(LOST), epviz.check(LOST)[0]
    assert result.exit_code == 1
    assert words(result.stdout).startswith(
        f"error lost-transition: 1 time in 1 of 1 episode {lost.message} Fix: {lost.fix} "
        f"- episode {lost.episode_id}, agent 'a', env step {lost.env_t}"
    )


def test_json_is_alone_on_stdout():
    result, lost = check(LOST, "--json", "--progress"), epviz.check(LOST)[0]
    report = json.loads(result.stdout)
    assert "Checking 1 episode..." in result.stderr
    assert (report["version"], report["exit_status"], result.exit_code) == (1, 1, 1)
    assert report["findings"][0]["examples"] == [
        {"episode_id": lost.episode_id, "agent_id": "a", "env_t": lost.env_t, "count": 1}
        | {"message": lost.message, "fix": lost.fix}
    ]


def test_the_manual_has_every_key(request):
    manual = (request.config.rootpath / "docs" / "headless.md").read_text()
    report = json.loads(check(LOST, "--json").stdout)
    keys = [*report, *report["findings"][0], *report["findings"][0]["examples"][0]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_good_files_are_checked_and_bad_ones_listed(tmp_path):
    shutil.copy(LOST, tmp_path)
    (tmp_path / "a.pkl").write_bytes(LOST.read_bytes()[:500])
    (tmp_path / "z").touch()
    result = check(tmp_path)
    assert result.exit_code == 2
    assert result.stdout.startswith("error lost-transition")
    assert f"unreadable: 2 files {tmp_path}/a.pkl: " in words(result.stdout)
    assert f"{tmp_path}/z: it is empty." in words(result.stdout)
    assert result.stdout.endswith(" 2 files could not be read.\n")


@pytest.mark.parametrize(
    ("path", "says"),
    [("missing", "no file or folder"), ("*.pkl", "No file matches"), (".", "no episode in")],
)
def test_nothing_to_check_exits_with_2(tmp_path, monkeypatch, path, says):
    monkeypatch.chdir(tmp_path)
    result = check(path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert says in result.stderr
    report = json.loads(check(path, "--json").stdout)
    assert report["exit_status"] == 2
    assert says in report["failure"]


def test_a_full_disk_exits_with_2(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def cramped(name, **options):
        database = connect(name, **options)
        database.execute("PRAGMA max_page_count = 16")
        return database

    spread(tmp_path, 100)
    monkeypatch.setattr(sqlite3, "connect", cramped)
    result = check(tmp_path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "disk is full. Set TMPDIR" in result.stderr


def test_users_text_stays_text(tmp_path):
    text = "[red]x[/]\x1b[2J\nChecked\r\u202e"
    epviz.save(broken(text + "\ud800", agent=text), tmp_path / "run.epv")
    (tmp_path / "\x1b]0;title\a\n").write_text(text)
    printed = check(tmp_path, color=False).stdout
    assert printed.replace("\n", "").isprintable()
    assert r"- episode [red]x[/]\x1b[2J\nChecked\r\u202e\ud800, agent" in printed
    assert r"/\x1b]0;title\x07\n: " in printed
    example = json.loads(check(tmp_path, "--json").stdout)["findings"][0]["examples"][0]
    assert (example["episode_id"], example["agent_id"]) == (text + "\ud800", text)


@pytest.mark.parametrize("by_module", [False, True])
def test_views_come_from_json(tmp_path, by_module):
    episode = epviz.MultiAgentEpisode("walk")
    episode.add_env_reset(observations={"a": 0.0})
    for t in range(8):
        episode.add_env_step({"a": t + 1.0}, {"a": 0}, {"a": 0.0})
    epviz.save(episode.split([5]), run := tmp_path / "run.epv")
    views = {"frames": epviz.ViewRequirement("obs", shift="-3:0").to_dict()}
    file = tmp_path / "views.json"
    file.write_text(json.dumps({"default_policy": views, "other": None} if by_module else views))
    assert check(run).exit_code == 0
    result = check(run, "--views", file)
    assert result.exit_code == 1
    assert result.stdout.startswith("error short-lookback")
    assert "len_lookback_buffer=3" in result.stdout


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (None, "No such file"),
        ("{", "it is not JSON"),
        ("[]", "got a list"),
        ('{"frames": {"shift": "0:-3"}}', "View 'frames': The shift '0:-3' has no offsets"),
        ('{"frames": {"shfit": -1}}', "shfit"),
        ('{"frames": 3}', "View 'frames'"),
    ],
)
def test_bad_views_exit_with_2(tmp_path, content, says):
    if content is not None:
        (tmp_path / "views.json").write_text(content)
    result = check(LOST, "--views", tmp_path / "views.json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "Cannot read the views in" in result.stderr
    assert says in result.stderr


def test_a_terminal_gets_a_bar_while_a_pipe_gets_the_report(tmp_path):
    epviz.save(broken("naïve"), tmp_path / "run.epv")
    screen, terminal = pty.openpty()
    done = subprocess.run(
        [sys.executable, "-m", "epviz", "check", tmp_path],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "latin-1"},
        timeout=60,
    )
    shown = os.read(screen, 1 << 16).decode("latin-1")
    os.close(terminal)
    os.close(screen)
    assert "Checking 1 episode" in shown
    assert "100%" in shown
    assert (done.returncode, done.stdout.decode("latin-1")) == (1, check(tmp_path).stdout)


def test_views_that_do_not_fit_are_blamed_and_cost_no_finding(tmp_path):
    def game(id_, outputs, reward):
        episode = epviz.MultiAgentEpisode(id_)
        episode.add_env_reset(observations={"a": 0})
        for t in range(4):
            episode.add_env_step({"a": t}, {"a": 0}, {"a": reward}, extra_model_outputs=outputs)
        return episode.split([2], len_lookback_buffer=0)

    run, views = tmp_path / "run.epv", tmp_path / "views.json"
    epviz.save([game("odd", {}, float("nan")), game("good", {"a": {"vf": 1.0}}, 1.0)], run)
    views.write_text('{"last": {"data_col": "vf", "shift": -1}}')
    result = check(run, "--views", views, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["exit_status"], report["unreadable"]) == (2, 2, [])
    assert "The views do not fit episode odd" in report["failure"]
    found = [(group["code"], group["examples"][0]["episode_id"]) for group in report["findings"]]
    assert found == [("non-finite", "odd"), ("short-lookback", "good")]
    result = check(run, "--views", views)
    assert "the column 'vf'" in result.stderr
    assert "Checked 2 episodes" in result.stdout
