"""The debugger and the report say what a rollout or a dataset did not give."""

import numpy as np
import pytest
from typer.testing import CliRunner

import epviz
from epviz.checks.findings import is_without_rllib
from epviz.cli import app
from epviz.debugger.panels import step_panel
from tests.debugger.support import as_text, screen
from tests.trainers.test_array_datasets import npz
from tests.trainers.test_dataset_quirks import one_step

pytestmark = pytest.mark.filterwarnings("ignore:.*Left out")
STEPS = np.arange(6.0)[:, None]


def step_at(source, env_t):
    debugger = epviz.show(source)
    debugger.cursor = debugger.cursor[0], env_t
    return as_text(step_panel.render(debugger._session))


@pytest.mark.parametrize("truncated", [STEPS == 5, None])
def test_a_stand_in_is_not_shown_as_an_observation(truncated):
    episodes = epviz.from_rollout(STEPS + 70, STEPS, STEPS, False, truncated, autoreset="same-step")
    last, before = step_at(episodes, 6), step_at(episodes, 5)
    assert "Not seen" in last and "75" not in last and "waiting" not in last
    assert "Not seen" not in before and "75" in before and "6 observations" in before


def test_the_notes_on_a_file(tmp_path):
    columns = dict.fromkeys(("observations", "actions", "rewards"), STEPS[:, 0])
    path = npz(tmp_path / "steps.npz", columns | {"terminals": STEPS[:, 0] == 5, "<b>": [1]})
    note = "Left out '<b>'"
    for source in (path, epviz.load(path)[:1]):
        debugger = epviz.show(source)
        assert note in as_text(screen(debugger))
        assert note in as_text(debugger.export(tmp_path / "episode.html").read_text())
    CliRunner().invoke(app, ["export", str(path), "-o", str(tmp_path / "run.html")])
    assert note in as_text((tmp_path / "run.html").read_text())


def test_a_minari_episode_keeps_its_origin_and_what_it_lost(tmp_path):
    (episode,) = epviz.load(one_step(tmp_path / "main_data.hdf5", odd=np.zeros(7)))
    namesake = epviz.SingleAgentEpisode(episode.id_, observations=[0, 1], actions=[0], rewards=[0])
    assert not is_without_rllib(namesake[:])
    episode.id_ = "renamed"
    epviz.save(episode, tmp_path / "saved.epv")
    (again,) = epviz.load(tmp_path / "saved.epv")
    assert is_without_rllib(again) and "Left out 'odd'" in step_at(again, 0)
