"""The debugger on files: captures, refreshing, repeats and files that cannot be read."""

import zipfile
from pathlib import Path

import pytest
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

import epviz
from epviz.io.formats.epv import zip_layout
from tests.debugger.support import Page, click, episodes, screen
from tests.engine.support import SCENARIOS, scenario, single
from tests.rllib.runners import sample, scripted_config

SAMPLES = Path(__file__).parents[1] / "data" / "rllib"


def captured(folder, name="no_final_observation", fragment=2, steps=4, **options):
    config = scripted_config(SCENARIOS[name]).multi_agent(policies={"default_policy", "other"})
    runner = MultiAgentEnvRunner(epviz.rllib.capture(config, folder, **options))
    sample(runner, fragment, steps)
    runner.stop()
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return captured(tmp_path_factory.mktemp("run"), model_inputs=True)


def test_a_capture_shows_rllibs_chunks_beneath_the_true_episode(run):
    d = epviz.show(run)
    click(d, "Episode")
    for title in ("true episode · steps 0–3", "RLlib's chunk 1 · steps 0–2", "RLlib's chunk 2"):
        assert title in screen(d).figure
    assert "timing is inferred in RLlib's chunks" in screen(d).figure
    (true,) = d.chunks
    assert true.get_rewards()["o"] == [-1]


def test_operations_work_on_the_true_episode_and_the_code_names_the_folder(run):
    d = epviz.show(run)
    d._run(lambda state: state.point(state.lanes.by_chunk[2]["x"], 2))
    d.cut()
    assert "true episode, chunk 2" in screen(d).figure
    assert "RLlib's chunk 2" in screen(d).figure
    namespace = {}
    exec(d.code, namespace)
    assert [chunk.get_rewards() for chunk in namespace["chunks"]] == [
        c.get_rewards() for c in d.chunks
    ]


def test_model_inputs_are_labelled_recorded_or_rebuilt(run):
    d = epviz.show(run)
    d.cursor = ("x", 2)
    page = Page(d, "Model input")
    assert (
        "Recorded as the model really got it key shape value obs (1, 1) float32 [2.0]" in page.text
    )
    assert "Rebuilt from the episode" in page.text
    d.cursor = ("x", 3)
    assert "Recorded as" not in page.text


def test_the_train_batch_is_that_of_the_chunks_under_the_cursor(run):
    d = epviz.show(run)
    page = Page(d, "Train batch")
    assert page.column("rewards") == ["0.0", "1.0", "-1.0"]
    d._run(lambda state: state.point(state.lanes.by_chunk[1]["x"], 0))
    assert page.column("rewards") == ["0.0", "1.0"]
    page.act("go", 1)
    assert (d.cursor, d._state.cursor.lane.chunk) == (("x", 2), 2)


def test_refresh_picks_up_new_files_and_keeps_the_place(tmp_path):
    epviz.save(scenario("nap"), tmp_path / "2.epv")
    d = epviz.show(tmp_path)
    d.cursor = ("b", 3)
    d.cut()
    epviz.save(scenario("turns"), tmp_path / "1.epv")
    (tmp_path / "<b>3.epv").write_bytes(b"\x00 not an episode")
    with pytest.warns(UserWarning):
        click(d, "↻ Refresh")
    assert repr(d) == "<epviz Debugger: episode 1 of 2, 2 chunks>"
    assert d.cursor == ("b", 3)
    assert "1 file could not be read" in screen(d).toolbar
    assert "&lt;b&gt;3.epv" in screen(d).toolbar


def test_only_the_open_episode_is_read(tmp_path, monkeypatch):
    many = [epviz.MultiAgentEpisode(observations=[{"a": t}]) for t in range(200)]
    epviz.save(many, tmp_path / "many.epv")
    with zipfile.ZipFile(tmp_path / "many.epv") as archive:
        names = {member.CRC: member.filename for member in archive.infolist()}
    opened, read = [], zip_layout.read
    monkeypatch.setattr(
        zip_layout, "read", lambda file, at: opened.append(names[at.crc]) or read(file, at)
    )
    epviz.show(tmp_path / "many.epv").episode = 150
    assert opened == ["pages/0.safetensors", "pages/150.safetensors"]


def test_repeats_stay_visible():
    d = epviz.show([single([0, 1, 2]), single([0, 1, 2])])
    assert "chunk 2 · steps 0–2 · a repeat" in screen(d).figure
    assert episodes(d)[1].endswith("return 3 · 2 steps · 1 repeat")


def test_inferred_timing_is_said():
    assert "timing is inferred" in screen(epviz.show(SAMPLES / "old_ma_tictactoe_lz4.json")).figure
