"""`when_full="rotate"`: which files go, and what a reader makes of the rest."""

import pickle
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import epviz
from epviz import cli
from epviz.checks.scan import scan
from epviz.io.formats.capture import settings_of, writer
from epviz.io.formats.epv import packed
from epviz.rllib import capture
from epviz.rllib.capturing import positions
from epviz.sources import episodes_of
from epviz.testing import assert_clean
from tests.rllib.runners import sample
from tests.rllib.test_capture import (
    files,
    game_config,
    runner_of,
    tic_tac_toe_config,
    unhurried,  # noqa: F401
    walk_config,
)

pytestmark = pytest.mark.filterwarnings("error:epviz capture", "ignore:.*Overriding environment")

LIMIT = 40_000
CONFIGS = {"single": walk_config, "waiting": game_config, "turns": tic_tac_toe_config}


def rotating(folder, config=None, run=None, max_bytes=LIMIT):
    config = capture(config or walk_config(), folder, max_bytes=max_bytes, when_full="rotate")
    runner = runner_of(config)
    if run:
        positions._hear(positions.Position(run=run), runner)
    return runner


def size(folder):
    return sum(file.stat().st_size for file in files(folder))


def says_rotated(limits):
    return any("The start of the run was rotated away" in limit for limit in limits)


def found_in(folder):
    return {(finding.code, finding.episode_id) for finding in epviz.check(folder)}


def test_the_runners_of_a_run_keep_its_end(tmp_path):
    runners, handed = [rotating(tmp_path, run="0123abcd") for _ in range(3)], []
    runners[0].sample(num_timesteps=5)
    assert not says_rotated(epviz.check(tmp_path).limits)
    (oldest,) = files(tmp_path)
    for runner in runners[1:] * 12:  # The first has died, and the others drop its file too.
        handed += runner.sample(num_timesteps=10)
        assert size(tmp_path) <= LIMIT
    assert size(tmp_path) > LIMIT * 0.8 and not oldest.exists()
    kept = {episode.id_ for episode in epviz.load(tmp_path)}
    assert 4 < len(kept) < len(handed)
    for own in (handed[0::4], handed[1::4], handed[2::4], handed[3::4]):
        there = [chunk.id_ in kept for chunk in own]
        assert there == sorted(there) and there[-1]
    for folder in (tmp_path, *{file.parent for file in files(tmp_path)}):
        findings = epviz.check(folder)
        assert findings == [] and says_rotated(findings.limits)


def test_no_other_file_is_dropped(tmp_path):
    sample(runner_of(capture(walk_config(), tmp_path)), 5, 10)
    sample(rotating(tmp_path), 5, 10)
    runner = rotating(tmp_path)
    runner.sample(num_timesteps=5)
    own = runner._epviz_recorder._sink.folder
    shutil.copytree(own, own.with_name(f"{own.name} copy"))
    (own / "notes.txt").write_text("mine")
    others = {f: f.read_bytes() for f in tmp_path.glob("*/*") if f != own / "00000000.epv"}
    sample(runner, 5, 100)
    assert {file: file.read_bytes() for file in others} == others
    assert size(tmp_path) <= LIMIT and not (own / "00000000.epv").exists()


def test_a_folder_that_other_runs_fill_is_reported_until_there_is_room(tmp_path):
    sample(rotating(tmp_path, max_bytes=None), 5, 100)
    others, runner = files(tmp_path), rotating(tmp_path)
    with pytest.warns(RuntimeWarning, match="only this run's own files"):
        sample(runner, 5, 10)
    assert all(file.exists() for file in others)
    assert [finding.code for finding in epviz.check(tmp_path)] == ["capture-stopped"]
    shutil.rmtree(others[0].parent)
    (last,) = runner.sample(num_timesteps=5)
    assert [episode.id_ for episode in epviz.load(tmp_path)] == [last.id_]


@pytest.mark.parametrize("midway", [False, True], ids=["at samples", "at steps"])
@pytest.mark.parametrize("name", CONFIGS)
def test_no_cut_reads_as_a_fault(tmp_path, monkeypatch, name, midway):
    if midway:  # As in a long sample, a chunk's steps are in earlier files than the chunk.
        monkeypatch.setattr(writer, "INTERVAL", 1e-9)
    config = CONFIGS[name]().env_runners(num_envs_per_env_runner=2)
    sample(rotating(tmp_path, config, max_bytes=None), 4, 24)
    before, steps = found_in(tmp_path), [sum(map(len, epviz.load(tmp_path)))]
    for file in files(tmp_path)[:-1]:
        file.unlink()
        assert found_in(tmp_path) <= before
        sides = (epviz.load(tmp_path, rllib_chunks=side) for side in (False, True))
        true, handed = (sum(map(len, side)) for side in sides)
        assert true == handed <= steps[-1]
        steps.append(true)
    assert len(set(steps)) >= 5


@pytest.mark.parametrize("name", ["single", "waiting"])
def test_rotation_may_overtake_the_listing(tmp_path, monkeypatch, name):
    sample(rotating(tmp_path / "whole", CONFIGS[name](), max_bytes=None), 1, 8)
    before, index_at = found_in(tmp_path / "whole"), packed.PackedFile.at
    for listed in range(5):
        for dropped in range(listed + 1, 7):
            folder = shutil.copytree(tmp_path / "whole", tmp_path / f"{listed}-{dropped}")
            stored = files(folder)

            def overtaken(path, name, at=stored[listed], doomed=stored[:dropped]):
                for file in doomed if path == at else ():
                    file.unlink()
                return index_at(path, name)

            monkeypatch.setattr(packed.PackedFile, "at", overtaken)
            assert found_in(folder) <= before and not stored[0].exists()


def test_files_that_go_after_they_were_listed(tmp_path):
    sample(rotating(tmp_path, max_bytes=None), 5, 60)
    episodes, loaded = episodes_of(tmp_path), epviz.load(tmp_path)
    for file in files(tmp_path)[:10]:  # The first eight are held open.
        file.unlink()
    findings = epviz.check(episodes)
    assert findings == [] and says_rotated(findings.limits)
    assert_clean(episodes)
    with pytest.warns(UserWarning, match="2 episodes.*rotated it away"):
        assert len(epviz.table(episodes, per="step")) == 50
    with pytest.raises(epviz.LoadError, match="rotated it away"):
        loaded[9]
    shutil.rmtree(files(tmp_path)[0].parent)
    with pytest.raises(epviz.LoadError, match="No such file"):
        loaded[9]


def test_the_command_does_not_fail_for_files_that_go(tmp_path, monkeypatch):
    sample(rotating(tmp_path, max_bytes=None), 5, 60)
    doomed, read = files(tmp_path)[:10], packed.read

    def overtaken(spot):
        for file in doomed:
            file.unlink(missing_ok=True)
        return read(spot)

    monkeypatch.setattr(packed, "read", overtaken)
    summary = scan([tmp_path])
    assert (summary.exit_status, summary.episodes, summary.skipped) == (0, 10, 2)  # 8 were held.
    assert says_rotated(summary.coverage.limits)


def test_files_that_go_after_they_were_listed_from_the_cache(tmp_path, monkeypatch):
    sample(rotating(run := tmp_path / "run", max_bytes=None), 5, 60)
    epviz.check(run)
    episodes = episodes_of(run)
    for file in files(run)[:10]:
        file.unlink()
    assert says_rotated(epviz.check(episodes, rules={"rich": "reward > 1e9"}).limits)
    monkeypatch.setattr(cli, "episodes_of", lambda paths: episodes)
    command = ["table", str(run), "--per", "step", "-o", str(tmp_path / "t.csv")]
    result = CliRunner().invoke(cli.app, command)
    assert result.exit_code == 0 and "rotated it away" in result.stderr
    assert "10 rows" in result.stdout and "from 2 episodes" in result.stdout


def test_the_hook_in_a_checkpoint_of_the_first_release_captures(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "data" / "version-1-objects.pkl"
    hook, on_sample_end = pickle.loads(stored.read_bytes())["capture"]
    monkeypatch.chdir(tmp_path)
    config = walk_config().callbacks(on_environment_created=[hook], on_sample_end=[on_sample_end])
    (handed,) = runner_of(config).sample(num_timesteps=5)
    (episode,), (chunk,) = (epviz.load(hook.folder, rllib_chunks=side) for side in (False, True))
    assert episode.id_ == chunk.id_ == handed.id_ and hook.when_full == "stop"
    assert (settings_of(episode).iteration, settings_of(episode).weights_version) == (None, 0)
