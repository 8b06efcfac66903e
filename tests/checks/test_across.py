"""How a finding across a run reaches each report."""

import json
import pickle

import numpy as np
import pytest

import epviz
from epviz.checks import across, carry_over, repeats
from epviz.checks.examiner import Examiner
from epviz.checks.scan import outcomes, scan
from epviz.checks.suite import RUN_CHECKS
from epviz.sources import episodes_of
from epviz.testing import assert_clean, assert_keeps_protocol
from tests.checks.test_run_wide import Drift, blind, played, stamped
from tests.debugger.runs import checked, text
from tests.debugger.support import click, do
from tests.io.test_cache import uncached
from tests.test_cli_check import check, words


def trials():
    """The first and the last end their episodes wrongly, and the second plays longer."""
    return [
        *stamped(played(terminates=True, episodes=12), trial="a", iteration=3),
        *stamped(played(length=9, episodes=5), trial="b", iteration=1),
        *stamped(played(terminates=True, episodes=10), trial="c", iteration=2),
    ]


@pytest.fixture
def run(tmp_path):
    epviz.save(trials(), tmp_path / "run.epv")
    return tmp_path / "run.epv"


def test_trials_are_apart_and_their_episodes_add_up(run):
    first, last = epviz.check(run)
    assert first.message.startswith("In trial a: 12 ") and "12 of 12 episodes" in first.message
    assert last.message.startswith("In trial c: 10 ") and "10 of 10 episodes" in last.message
    (group,) = scan([run]).to_dict()["findings"]
    facts = "run_wide", "episodes", "first_episode", "first_iteration"
    assert [group[key] for key in facts] == [True, 22, 0, 2]
    assert [one["episode_id"] for one in group["examples"]] == [first.episode_id, last.episode_id]
    assert epviz.check(run, ignore=[first.code]) == []
    assert scan([run], ignore=[first.code]).groups() == []


def test_the_terminal_says_that_it_is_about_the_run(run):
    done = check(run)
    said = words(done.stdout)
    assert done.exit_code == 0
    assert "warning time-limit-as-terminated: across 22 of 27 episodes, since iteration 2" in said
    assert "- for example, episode" in said and "more" not in said
    assert said.endswith("no errors. The run as a whole has 1 warning.")


def test_the_cache_gives_the_same_report_and_follows_new_files(tmp_path, monkeypatch):
    episodes = played(terminates=True)
    epviz.save(episodes[:9], tmp_path / "0.epv")
    assert json.loads(check(tmp_path, "--json").stdout)["findings"] == []
    epviz.save(episodes[9:], tmp_path / "1.epv")
    fresh = uncached(check, tmp_path, "--json").stdout
    assert check(tmp_path, "--json").stdout == fresh and "20 of 20 episodes" in fresh
    monkeypatch.setattr(Examiner, "_outcome", None)  # Nothing can be checked again.
    assert check(tmp_path, "--json").stdout == fresh


def test_the_run_screen_opens_the_example(run):
    d, (first, last) = checked(run), epviz.check(run)
    assert "22 (81%) iteration 2 show Across the run: In trial a" in text(d)
    do(d, "choose_trial", 3)
    assert "10 (100%) iteration 2 show Across the run: 10 episodes" in text(d)
    click(d, "show")
    assert (d.chunks[0].id_, d.cursor[1]) == (last.episode_id, 5)
    assert "This is an example of time-limit-as-terminated. 10 episodes" in text(d)
    d.episode = first.episode_id
    assert d.episode == 0


@pytest.mark.parametrize("severity", ["error", "warning", "info"])
def test_a_guess_fails_no_assertion(run, severity):
    assert_clean(run, severity=severity)
    assert_keeps_protocol(Drift(terminates=True, sight=blind), episodes=20, severity=severity)


def test_memory_stays_flat(monkeypatch):
    for module, name in (
        (across, "MAX_FOLLOWED"),
        (repeats, "MAX_KINDS"),
        (carry_over, "MAX_STATES"),
    ):
        monkeypatch.setattr(module, name, 8)
    rng, episodes = np.random.default_rng(0), []
    for n in range(160):  # Each has an agent, a length, states and observations of its own.
        agent, steps = f"agent {n:03}", 3 + n // 10
        episode = epviz.MultiAgentEpisode(f"{n:03}", agent_module_ids={agent: "p"})
        episode.add_env_reset(observations={agent: rng.random(3)})
        for t in range(1, steps + 1):
            outputs = dict(zip(("state_in", "state_out", "advantages"), rng.random(3), strict=True))
            step = {agent: rng.random(3)}, {agent: 0}, {agent: 1.0}
            ends = {"__all__": t == steps}
            episode.add_env_step(*step, terminateds=ends, extra_model_outputs={agent: outputs})
        episodes.append(episode)
    added, sizes = across.Trials(RUN_CHECKS), []
    for position, outcome in enumerate(outcomes(episodes_of(episodes), Examiner())):
        assert len(pickle.dumps(outcome.notes)) < 600
        added.add(position, outcome)
        sizes.append(len(pickle.dumps(added)))
    assert sizes[-1] < 1.05 * sizes[40]
