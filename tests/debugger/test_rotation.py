"""A capture that drops its oldest files while it is on show."""

import shutil

import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

import epviz
import epviz.rllib
from epviz.io.formats.epv import packed
from epviz.report import page
from epviz.sources import episodes_of
from notebooks.make_capture import Nim
from tests.debugger.runs import checked, listed, text
from tests.debugger.support import as_text, click
from tests.test_sharing import body

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")


def nim_runner(folder, **callbacks):
    config = PPOConfig().environment(Nim).rl_module(model_config={"fcnet_hiddens": [8]})
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config.debugging(seed=0).callbacks(**callbacks)
    return MultiAgentEnvRunner(epviz.rllib.capture(config, folder, when_full="rotate"))


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    runner = nim_runner(folder := tmp_path_factory.mktemp("capture"))
    for _ in range(14):
        runner.sample(num_timesteps=6)
    runner.stop()
    return folder


@pytest.fixture(params=["read", "cached"])
def run(capture, tmp_path, request, monkeypatch):
    """A file that is held open outlasts its name, but those of a long run are too many to hold."""
    for module in ("loader", "run_map"):
        monkeypatch.setattr(f"epviz.io.{module}.HELD_FILES", 0)
    folder = shutil.copytree(capture, tmp_path / "run")
    if request.param == "cached":
        episodes_of(folder)
    return folder


def rotate(run, files=6):
    for file in sorted(run.glob("*/*.epv"))[:files]:
        file.unlink()
    packed._PAGES.__init__()  # Nor do a long run's pages stay in memory.


def test_episodes_that_go_before_they_are_checked_are_no_problem(run):
    d = epviz.show(run)
    rotate(run)
    gone = d.table["length"].isna().sum()
    assert 0 < gone < len(d.table)
    assert f"What is wrong · {len(d.table) - gone} episodes checked" in text(d)
    assert f"Rotated away before the check: {gone} episodes." in text(d)
    assert listed(d)[0]["findings"] == "rotated away"
    report = as_text(body(d.export(run / "report.html")))
    for said in (text(d), report):
        assert "could not" not in said and "Cannot read" not in said and "unreadable" not in said
    with pytest.warns(UserWarning, match=r"\d+ episodes rotated away\.$"):
        assert not d.find("reward > 99")


def test_a_report_shows_the_worst_that_are_left(run):
    facts = checked(run)._session.whole.facts
    rotate(run)
    done = page.write_run(run / "report.html", facts, most=3)
    assert (done.problems, body(run / "report.html").count("<h2>")) == ([], 3)
    assert "The 3 with the most findings are shown" in done.sentence


def test_a_report_of_a_run_that_has_all_gone_says_so(run):
    episodes = episodes_of(run)
    rotate(run, 99)
    with pytest.raises(ValueError, match="All were rotated away"):
        page.export(episodes, run / "report.html", 10, None, False)


def test_a_finding_whose_example_has_gone_shows_another(run):
    d = checked(run)
    d.episode = -1
    click(d, "Run")
    rotate(run)
    click(d, "show")
    assert not d._session.on_run and "This is another episode with that finding" in text(d)
    assert d.cursor in [(f.agent_id, f.env_t) for f in d.findings]


def test_it_opens_though_the_first_episode_has_gone(run):
    episodes = episodes_of(run)
    rotate(run)
    d = checked(episodes)
    assert d.episode == d.table["length"].first_valid_index() > 0


def test_the_gains_and_penalties_that_one_finding_cost_do_not_cancel_out(tmp_path):
    def crash(**_):
        raise RuntimeError("Out of memory.")

    runner = nim_runner(tmp_path, on_episode_end=crash)
    with pytest.raises(RuntimeError, match="Out of memory"):
        runner.sample(num_timesteps=20)
    runner.stop()
    d = checked(tmp_path)
    assert d.table[["return/red", "return/blue"]].abs().to_numpy().tolist() == [[1, 1]]
    assert "discarded-steps 1 (100%) +1 and -1" in text(d)
