"""Verdicts on what no RLlib is behind: they say what was seen, and never speak of RLlib."""

import json

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import epviz
from epviz import cli
from epviz.debugger.panels import PANELS
from epviz.envs.examples import TicTacToe
from epviz.rollouts.splitting import split
from tests.checks.loops import NEXT, SAME, played, rollout
from tests.test_cli_check import check

COLUMNS = "seen", "actions", "rewards", "terminated", "truncated"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapped")
    env = epviz.capture(gym.make_vec("CartPole-v1", 2, "sync"), folder)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(80):
        env.step(env.action_space.sample())
    env.close()
    return folder


def test_a_wrappers_capture(folder):
    found = epviz.check(folder)
    assert (found, found.limits) == ([], [])
    assert found.not_seen == ["stored steps", "model inputs", "train batches"]
    report = json.loads(check(folder, "--json").stdout)
    assert "RLlib" not in check(folder).stdout
    assert report["seen"] == ["env steps"] and report["chunks"] == report["episodes"] > 2


def test_a_rollout_names_the_starts_and_finals_that_it_lacks():
    episodes = rollout(played("Pendulum", SAME, 2, 120), SAME)
    found = epviz.check(episodes)
    assert found.not_seen == ["env steps", "model inputs", "train batches"]
    assert found.limits == [
        "The start of 2 of 6 episodes was not seen, so some steps may be missing.",
        "The final observation of these 6 episodes is not stored, so the one before it stands in.",
    ]
    columns = [played("Pendulum", NEXT, 2, 102)[name] for name in COLUMNS]
    assert epviz.check(epviz.from_rollout(*columns, autoreset=NEXT, starts=True)).limits == []


def test_a_mixed_run_keeps_the_stages_of_both():
    episodes = [
        *epviz.record(TicTacToe(), seed=0),
        *rollout(played("Pendulum", SAME, 2, 120), SAME),
    ]
    assert epviz.check(episodes).not_seen == [
        *("env steps", "RLlib's chunks", "model inputs", "the Learner's batches", "train batches")
    ]


def test_an_ending_that_is_only_done_is_no_termination():
    seen, actions, rewards, _, done = (played("Pendulum", SAME, 4, 260)[name] for name in COLUMNS)
    for known, endings, codes in (
        (True, {"terminated", "unfinished"}, ["time-limit-as-terminated"]),
        (False, {"done", "unfinished"}, []),
    ):
        pieces = split(seen, actions, rewards, done, None, autoreset=SAME, endings_known=known)
        episodes = [piece.chunk for piece in pieces]
        found = epviz.check(episodes)
        assert [finding.code for finding in found] == codes
        assert ("terminated or ran out of time" in found.limits[-1]) != known
        for per in ("episode", "agent"):
            assert set(epviz.table(episodes, per=per)["ending"]) == endings


def test_envs_that_share_a_seed():
    one = played("CartPole", SAME, 1, 500)
    (finding,) = epviz.check(rollout({name: one[name].repeat(3, 1) for name in COLUMNS}, SAME))
    assert finding.code == "repeated-episodes" and "The run has 3 envs" in finding.message
    assert "`seed + index`" in finding.fix and "a fixed seed" in finding.fix


def test_a_buffer_may_hold_the_policys_draws_before_clipping():
    seen, actions, *rest = (played("Pendulum", SAME, 2, 120)[name] for name in COLUMNS)
    given = {"autoreset": SAME, "action_space": gym.spaces.Box(-1, 1, (1,))}
    assert epviz.check(epviz.from_rollout(seen, actions, *rest, **given))[0].code == "out-of-space"
    outputs = {"action_logp": np.zeros(actions.shape[:2])}
    assert epviz.check(epviz.from_rollout(seen, actions, *rest, **given, outputs=outputs)) == []


@pytest.mark.parametrize("kind", ["capture", "rollout"])
def test_no_screen_or_report_speaks_of_rllib(kind, folder, tmp_path):
    source = folder if kind == "capture" else rollout(played("Pendulum", SAME, 2, 120), SAME)
    session = epviz.show(source)._session
    texts = [session.state.balance.text]
    texts += [
        p.render(session) for p in PANELS if p.title in ("Findings", "Rewards", "Policy", "Step")
    ]
    if kind == "rollout":
        epviz.save(source, source := tmp_path / "rollout.epv")
    CliRunner().invoke(cli.app, ["export", str(source), "-o", str(tmp_path / "report.html")])
    page = (tmp_path / "report.html").read_text()
    assert len(texts) == 5 and "Not seen: " in page
    assert ("start not seen" in page and "4 partial episodes left out" in page) == (
        kind == "rollout"
    )
    for text in (*texts, page):
        assert "RLlib" not in text and "Learner" not in text and "handed on" not in text


def test_an_episode_of_a_rollout_gets_no_tick_for_what_only_the_run_shows():
    debugger = epviz.show(rollout(played("Pendulum", NEXT, 2, 120), SAME, "returned"))
    debugger.episode = 1
    (panel,) = (panel for panel in PANELS if panel.title == "Findings")
    text = panel.render(debugger._session)
    assert "taken alone" in text and "✓" not in text


def test_a_dataset_with_a_lost_flag(tmp_path):
    columns = {name: column[:, 0] for name, column in played("Taxi", SAME, 1, 270).items()}
    names = {"observations": "seen", "next_observations": "real", "terminals": "terminated"}
    names |= {"actions": "actions", "rewards": "rewards", "timeouts": "truncated"}
    columns["truncated"] = columns["truncated"] & (np.arange(270) != 149)
    np.savez(tmp_path / "steps.npz", **{key: columns[name] for key, name in names.items()})
    found = epviz.check(tmp_path / "steps.npz")
    assert found.not_seen[:3] == ["env steps", "model inputs", "train batches"]
    assert "its done flag was lost" in found[0].fix
    assert [(one.code, one.env_t) for one in found] == [("chunk-gap", 50), ("autoreset", 50)]
