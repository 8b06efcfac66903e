"""Every verdict says what it rests on, and no edit, filter or replay changes what happened."""

import copy
import html
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import epviz
from epviz import cli
from epviz.debugger.session import scripts
from epviz.sources import chunks_of
from epviz.testing import assert_clean
from tests.checks.support import SCENARIOS, runner_for
from tests.debugger.support import Page, as_text, click, do, elements, episodes, press, screen
from tests.debugger.test_diagnosis_panels import replay
from tests.debugger.test_files import captured
from tests.debugger.test_scale import crowd
from tests.engine.support import scenario, single
from tests.rllib.runners import MultiAgentEnvRunner, scripted_config

NIM = Path(__file__).parents[2] / "notebooks" / "nim-capture"
SAMPLES = Path(__file__).parents[1] / "data" / "rllib"
ENV, CHUNKS, INPUTS, LEARNER = (
    "env steps",
    "RLlib's chunks",
    "model inputs",
    "the Learner's batches",
)


def command(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)))


def account_line(d):
    (line,) = (e for e in elements(screen(d).toolbar, "div") if "account" in e.get("class", ""))
    return line.text


def report_of(d, tmp_path):
    page = d.export(tmp_path / "report.html").read_text().partition("<script>")[0]
    figures = [json.loads(html.unescape(f)) for f in re.findall(r'data-figure="([^"]*)"', page)]
    return as_text(page.partition("<body>")[2]), [figure["layout"] for figure in figures]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A capture that reached its limit, and a second run that found the folder full."""
    folder = tmp_path_factory.mktemp("stopped")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="has stopped"):
            captured(folder, "turns", fragment=5, steps=200, max_bytes=30_000)
    return folder


def test_each_kind_of_source_names_what_it_does_not_show(tmp_path):
    replayed = epviz.rllib.what_if(scenario("turns"), fragment_length=2).chunks
    for source, missing in [
        (scenario("turns"), [CHUNKS, INPUTS, LEARNER]),
        (scenario("turns")[:2], [CHUNKS, INPUTS, LEARNER, "episode endings"]),
        (NIM, [INPUTS, LEARNER]),
        (captured(tmp_path, model_inputs=True), [LEARNER]),
        (epviz.load(NIM, rllib_chunks=True), [ENV, INPUTS, LEARNER]),
        (SAMPLES / "ma_tictactoe_chunks.pkl", [ENV, INPUTS, LEARNER]),
        (SAMPLES / "old_sa_cartpole_lz4.json", [ENV, INPUTS, LEARNER]),
        ([NIM, scenario("turns")], [CHUNKS, INPUTS, LEARNER]),
        (replayed, [ENV, CHUNKS, INPUTS, LEARNER]),
    ]:
        assert epviz.check(source).not_seen == missing


def test_the_command_its_json_the_report_and_the_panels_agree(tmp_path):
    sentence = f"Not seen: {INPUTS} (capture with model_inputs=True), {LEARNER}."
    assert sentence in command("check", NIM).stdout
    report = json.loads(command("check", NIM, "--json").stdout)
    assert (report["seen"], report["not_seen"]) == ([ENV, CHUNKS], [INPUTS, LEARNER])
    command("export", NIM, "-o", tmp_path / "r.html")
    text = html.unescape((tmp_path / "r.html").read_text())
    assert sentence in text and f"Source: {NIM}." in text
    d = epviz.show(NIM)
    assert sentence in Page(d, "Findings").text
    assert sentence in Page(d, "Rewards").text
    assert "trained on" not in Page(d, "Rewards").text


def test_learner_pieces_and_left_out_episodes_are_named(tmp_path):
    config = scripted_config(SCENARIOS["turns"]).multi_agent(policies={"default_policy", "b"})
    config.training(learner_connector=lambda *spaces: [])
    runner = MultiAgentEnvRunner(epviz.rllib.capture(config, tmp_path, every=2))
    runner.sample(num_episodes=3)
    text = command("check", tmp_path).stdout
    assert "learner pieces of its own" in text and "left episodes out" in text


def test_an_episode_of_which_rllib_handed_on_nothing_gets_no_tick(tmp_path, monkeypatch):
    runner = runner_for(SCENARIOS["turns"], tmp_path)
    step, calls = runner.env.step, iter(range(3))
    monkeypatch.setattr(runner.env, "step", lambda actions: (next(calls), step(actions))[1])
    with pytest.raises(RuntimeError):
        runner.sample(num_timesteps=5)
    d = epviz.show(tmp_path)
    for title in ("Findings", "Rewards"):
        assert "RLlib has handed on nothing of this episode" in Page(d, title).text
        assert "✓" not in Page(d, title).text
    assert CHUNKS in epviz.check(tmp_path).not_seen


def pay_99(*, samples, **_):
    for chunk in samples[:1]:
        chunk.agent_episodes["x"].set_rewards(new_data=99.0, at_indices=0)


def drop_the_middle(*, samples, **_):
    samples[:] = [chunk for chunk in samples if chunk.env_t_started != 2]


@pytest.mark.parametrize(
    ("callback", "code", "totals"),
    [
        (pay_99, "changed-reward", "+ changed + lost x 21 0 0 21 0 "),
        (drop_the_middle, "discarded-steps", "+ hanging + lost x 21 17 0 4 ✗"),
    ],
)
def test_rewards_that_rllib_dropped_or_changed_are_booked_so(tmp_path, callback, code, totals):
    config = scripted_config(SCENARIOS["turns"]).multi_agent(policies={"default_policy", "b"})
    runner = MultiAgentEnvRunner(
        epviz.rllib.capture(config.callbacks(on_sample_end=callback), tmp_path)
    )
    for steps in (2, 2, 1):
        runner.sample(num_timesteps=steps)
    d = epviz.show(tmp_path)
    d.cursor = ("x", 2)
    d.cut()
    assert account_line(d).startswith(f"✗ RLlib's chunks are not what the env did ({code})")
    assert totals in Page(d, "Rewards").text
    assert "chunk-gap" not in {finding.code for finding in d.findings}


def test_a_runs_findings_follow_its_episodes():
    expected, loaded = epviz.check(NIM), epviz.load(NIM)
    third = [f for f in expected if f.episode_id == loaded[2].id_]
    assert "lost-transition" in {f.code for f in third}
    assert epviz.check([e for e in loaded if len(e)]) == expected
    assert epviz.check(copy.copy(loaded[2])) == epviz.check(loaded[2].split([1])) == third
    (loss,) = (f for f in third if f.code == "lost-transition")
    assert loss in epviz.check(loaded[2][: loss.env_t + 1])
    for d in (epviz.show(NIM, compare=NIM), epviz.show(list(loaded))):
        d.episode = 2
        assert d.findings == third
        assert "-1 ✗" in Page(d, "Rewards").text


def test_copies_keep_the_tie_and_a_changed_value_ends_it():
    episode, d = epviz.load(NIM)[2], epviz.show(NIM)
    d.episode, expected = 2, epviz.check(episode)
    for same in (copy.deepcopy(episode), d.chunks, chunks_of(NIM, 2), episode[:1]):
        assert epviz.check(same) == expected != []
    first, second = episode.split([3])
    for chunk in (episode, second):
        chunk.set_rewards(new_data={"red": 7.0}, at_indices=-1)
    for changed in (episode, [first, second], epviz.concat([first, second])):
        assert (found := epviz.check(changed)) == []
        assert CHUNKS in found.not_seen


def test_what_a_slice_causes_is_not_hidden_by_the_same_finding_elsewhere(tmp_path):
    (episode,) = epviz.load(captured(tmp_path, "turns", fragment=3, steps=6))[:1]
    views = {"stack": epviz.ViewRequirement("obs", shift="-3:0")}
    found = epviz.check(episode.slice(slice(4, 5), len_lookback_buffer=0), views)
    assert {f.env_t for f in found if (f.code, f.agent_id) == ("short-lookback", "x")} == {3, 4}


def test_a_verdict_on_a_slice_names_its_steps(tmp_path):
    a = scenario("turns")
    d = epviz.show(a, compare=a[:2])
    d.selection = (0, 2)
    d.slice()
    assert "equal in env steps 0 to 2" in Page(d, "Diff").text
    assert "what was seen of env steps 0 to 2" in Page(d, "Findings").text
    d.undo()
    d.selection = (3, 5)
    d.slice()
    assert "nothing is compared" in Page(d, "Diff").text
    assert "The first steps of this episode are not there" in Page(d, "Findings").text
    assert "equal" not in report_of(d, tmp_path)[0]


def test_a_capture_that_stopped_at_once_says_why_it_is_empty(tmp_path):
    with pytest.warns(RuntimeWarning, match="has stopped"):
        captured(tmp_path, max_bytes=1)
    with pytest.raises(ValueError, match=r"got none\. The capture of .* max_bytes=1"):
        epviz.show(tmp_path)
    assert "max_bytes=1" in command("export", tmp_path, "-o", tmp_path / "r.html").output
    assert command("check", tmp_path).exit_code == 1


def test_editing_the_view_does_not_change_what_happened():
    for source in (NIM, epviz.load(NIM, rllib_chunks=True)):
        d = epviz.show(source)
        d.episode = 2
        before, totals = d.findings, Page(d, "Rewards").row("all")
        d.selection = (0, 2)
        d.slice()
        assert (d.findings, Page(d, "Rewards").row("all")) == (before, totals)


def test_a_replay_shows_its_loss_and_is_labelled_everywhere(tmp_path):
    d = epviz.show(scenario("no_final_observation"))
    replay(Page(d, "What if"), 2)
    assert account_line(d) == "✗ replay · RLlib lost 1 transition and reward -1 of o"
    settings = "fragment length 2, lookback 1, 1 Learner"
    assert f"a replay with {settings}" in Page(d, "Findings").text
    assert "handed on in the replay" in Page(d, "Rewards").text
    text, _ = report_of(d, tmp_path)
    assert f"replayed with {settings}" in text and "RLlib lost 1 transition" in text


def test_the_form_and_the_titles_are_those_of_what_is_shown():
    def length():
        return elements(Page(d, "What if").html, "input")[0].get("value")

    d = epviz.show(NIM)
    replay(Page(d, "What if"), 3)
    replayed = [len(chunk) for chunk in d._state.lanes.beneath.chunks]
    d.episode = 1
    replay(Page(d, "What if"), 2)
    d.episode = 0
    assert length() == "3"
    do(d, "step", 1)
    d.cut()
    for _ in range(2):
        assert [len(chunk) for chunk in d._state.lanes.beneath.chunks] == replayed
        assert "replay: RLlib's chunk 1" in screen(d).figure
        d.episode = 0
    Page(d, "What if").click("Back to the episode")
    assert "replay" not in screen(d).figure and "true episode" in screen(d).figure


def test_a_capture_that_stopped_does_not_pass(stopped, tmp_path):
    first, second = sorted(epviz.check(stopped)[:2], key=lambda f: f.episode_id is None)
    assert (first.code, first.episode_id) == ("capture-stopped", epviz.load(stopped)[-1].id_)
    assert re.search(r"at 20\d\d-.* UTC, after episode .* max_bytes=30,000", first.message)
    assert "before it had written any step" in second.message
    assert first in epviz.check(list(epviz.load(stopped))[:1])
    done = command("check", stopped)
    assert (done.exit_code, "error capture-stopped: 2 times" in done.stdout) == (1, True)
    with pytest.raises(AssertionError, match="capture-stopped in the run"):
        assert_clean(stopped)
    assert "capture-stopped" in screen(d := epviz.show(stopped)).toolbar
    assert first.message in report_of(d, tmp_path)[0]

    assert_clean(stopped, ignore=["capture-stopped"])
    assert command("check", stopped, "--ignore", "capture-stopped,time-map").exit_code == 0
    roomy = captured(tmp_path / "roomy", "turns", fragment=5, steps=200, max_bytes=None)
    assert epviz.check(stopped, ignore="capture-stopped") == []
    assert [f.code for f in epviz.check(roomy)] == ["module-unused"]  # It has enough episodes.


def test_steps_that_could_not_be_written_are_named_once_writing_works_again(tmp_path):
    (tmp_path / "run").write_text("A file is in the folder's way.")
    runner = runner_for(SCENARIOS["turns"], tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="cannot write"):
        runner.sample(num_episodes=1)
    (tmp_path / "run").unlink()
    runner.sample(num_episodes=1)
    (hole,) = (f for f in epviz.check(tmp_path / "run") if f.severity == "error")
    assert re.search("could not write .* What it sampled until .* was not seen", hole.message)


def test_an_unknown_code_cannot_be_ignored():
    with pytest.raises(ValueError, match=r"got \['time_map'\]"):
        epviz.check(NIM, ignore=["time_map"])
    assert command("check", NIM, "--ignore", "time_map").exit_code == 2


def test_a_reward_that_is_not_finite_gets_no_tick():
    episode = single([0, 1, 2, 3])
    episode.set_rewards(new_data=np.nan, at_indices=0)
    d = epviz.show(episode)
    do(d, "step", 1)
    d.cut()
    assert account_line(d).endswith("a reward is not finite, so rewards do not add up")
    assert "✓" not in account_line(d) + Page(d, "Rewards").row("1")[-1]


def test_a_report_holds_its_point(tmp_path):
    a = scenario("turns")
    (b := copy.copy(a)).set_observations(new_data={"o": 99}, at_indices=1)
    text, _ = report_of(epviz.show(a, compare=b), tmp_path)
    assert "1 difference between a and b env step 3, agent 'o', obs: 3 != 99" in text

    episode = crowd(60, 60)
    last = list(episode.agent_episodes)[-1]
    episode.set_rewards(new_data={last: np.nan}, at_indices=-2)
    d = epviz.show(episode.split([30]))
    (finding,) = (f for f in d.findings if f.code == "non-finite")
    do(d, "look", 0, 8)
    text, (zoomed, close_up) = report_of(d, tmp_path)
    assert f"Around env step {finding.env_t}" in text
    assert [name for name, _ in zoomed["meta"]["lanes"]].count(str(last)) == 2
    assert {name for name, _ in close_up["meta"]["lanes"]} == {str(last)}


def test_a_report_in_the_runs_folder_is_passed_over_and_a_second_says_so(tmp_path):
    run = shutil.copytree(NIM, tmp_path / "run")
    before = command("check", run).stdout
    said = [command("export", run, "-o", run / "report.html").stdout for _ in range(2)]
    assert [text.split()[0] for text in said] == ["Wrote", "Replaced"]
    assert command("check", run).stdout == before


def test_the_other_episode_has_its_own_ledger_and_is_sliced_too():
    b = scenario("turns")
    d = epviz.show(b[:3], compare=b)
    page = Page(d, "Diff")
    late = next(at for at, one in enumerate(d._session.diagnosis.differences) if one.env_t == 5)
    page.act("go", late)
    assert (d.cursor[1], d._state.cursor.lane.chunk) == (5, 1)
    assert Page(d, "Rewards").row("all")[1] == f"{b.get_return():g}"
    d.selection = (1, 3)
    d.slice()
    assert [(c.env_t_started, c.env_t) for c in d._state.lanes.chunks] == [(1, 3), (1, 3)]


def test_refresh_keeps_the_sort_the_numbers_the_selection_and_the_lane(tmp_path):
    run = shutil.copytree(NIM, tmp_path / "run")
    d = epviz.show(run)
    assert len(d.table)
    click(d, "findings")
    click(d, "Episode")
    lane = d._state.lanes.every[-1]
    d._run(lambda state: state.point(lane, lane.last))
    d.selection = (1, 3)
    before = d.episode, d.cursor, d._state.cursor.lane.chunk, d.selection, episodes(d)[0]
    epviz.save(scenario("turns"), run / "a-first.epv")
    d.refresh()
    assert len(d.table) == len(before[4]) + 1
    *place, labels = d.episode, d.cursor, d._state.cursor.lane.chunk, d.selection, episodes(d)[0]
    assert (place, list(labels)) == (list(before[:4]), [*before[4], len(before[4])])


def test_a_replay_and_a_slice_hold_when_the_episode_has_grown(tmp_path):
    whole = scenario("turns")
    epviz.save(whole.split([3])[0], tmp_path / "1.epv")
    replayed, sliced = epviz.show(tmp_path), epviz.show(tmp_path)
    replay(Page(replayed, "What if"), 2)
    sliced.selection = (1, 3)
    sliced.slice()
    epviz.save(whole, tmp_path / "1.epv")
    for d, lengths in ((replayed, [2, 2, 1]), (sliced, [2])):
        d.refresh()
        assert list(map(len, d.chunks)) == lengths


def test_the_script_runs_and_picks_the_episode_by_its_id(monkeypatch):
    games = epviz.record(epviz.envs.examples.TicTacToe(), episodes=4, seed=0)
    names = {"mixed": [games[3], 5], "games": games}
    monkeypatch.setattr(scripts, "get_ipython", lambda: SimpleNamespace(user_ns=names))
    whole, one = epviz.show(games), epviz.show(games[3])
    names["_7"] = part = epviz.show(game[:3] for game in games)
    whole.episode = 2
    codes = [(d, d.code) for d in (whole, one, part)]
    games.reverse()
    for d, code in codes:
        exec(code, names)
        assert [(c.id_, len(c)) for c in names.pop("chunks")] == [(c.id_, len(c)) for c in d.chunks]


def test_w_visits_both_rewards_of_a_step_and_says_when_lanes_are_hidden():
    d = epviz.show(scenario("no_final_observation"))
    cells = []
    for _ in range(2):
        press(d, "w")
        cells.append(d.cursor)
    assert cells == [("x", 3), ("o", 3)]
    d.agents = ["o"]
    press(d, "W")
    assert "Those of 1 agent are hidden" in screen(d).notice


def test_the_ledger_adds_up_by_hand_and_lists_only_its_own_agents():
    a, b = (
        epviz.MultiAgentEpisode.from_arrays({n: [0, 1, 2]}, {n: [0, 0]}, {n: [1000.4, -1000.0]})
        for n in "xy"
    )
    page = Page(epviz.show(a, compare=b), "Rewards")
    assert (page.row("x")[1], page.row("1")[1], page.row("2")[1]) == ("0.4", "+1,000.4", "-1,000")
    assert "y" not in [row[0] for row in page.rows() if row]
