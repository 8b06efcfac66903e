"""What it takes to add a format, and what reading a run costs whoever asks."""

import json
import pickle
from collections import Counter
from functools import partial

import pytest

import epviz
from epviz.io.catalog import Entry
from epviz.io.formats import FORMATS
from epviz.io.formats.contract import Format
from epviz.io.formats.pickles import pickled_episodes
from epviz.report import page
from epviz.sources import episodes_of
from tests.checks.test_scanning import nap
from tests.io.test_loading import ids, pickled, write, zipped
from tests.test_cli_check import check
from tests.test_sharing import body, export


def paying(name, rewards):
    episode = epviz.SingleAgentEpisode(name)
    episode.add_env_reset(0)
    for reward in rewards:
        episode.add_env_step(0, 0, reward)
    return episode


class ToyFile(Format):
    """A heading, then a line for each episode with its id and rewards."""

    name = "toy"
    parsed_whole = True

    def knows_file(self, head):
        return head.startswith(b"TOY\n")

    def entries(self, given):
        for line in given.path.read_text().splitlines()[1:]:
            name, *rewards = line.split()
            yield Entry.of(paying(name, list(map(float, rewards))))


class ToyFolder(Format):
    """A list of lengths, and a file of rewards for each episode, which is read on demand."""

    name = "toy folder"

    def knows_folder(self, folder):
        return (folder / "lengths").is_file()

    def entries(self, given):
        for name, steps in json.loads((given.path / "lengths").read_text()).items():
            yield Entry(name, 0, steps, None, partial(read_rewards, given.path / name))


def read_rewards(path):
    return paying(path.name, list(map(float, path.read_text().split())))


TOYS = {
    ToyFile: {"toy": b"TOY\ngood 1 2\nbad 1 nan 3\n"},
    ToyFolder: {"toy/lengths": b'{"good": 2, "bad": 3}', "toy/good": b"1 2", "toy/bad": b"1 nan 3"},
}


@pytest.fixture(params=TOYS)
def run(request, tmp_path):
    """A folder with a toy and a pickle, once the toy's format is in the list."""
    write(tmp_path / "run", {**TOYS[request.param], "z.pkl": pickled("z")})
    with pytest.raises(epviz.LoadError):
        epviz.load(tmp_path / "run" / "toy")
    FORMATS.append(request.param())
    yield tmp_path / "run"
    FORMATS.pop()


@pytest.mark.parametrize("pattern", ["", "*", "**"])
def test_a_new_format_loads(run, pattern):
    loaded = epviz.load(run / pattern)
    assert (ids(loaded), loaded.problems) == (["good", "bad", "z"], [])
    assert loaded[0].get_rewards() == [1, 2]


def test_a_new_format_is_checked_exported_and_shown(run, tmp_path):
    assert [(f.code, f.episode_id, f.env_t) for f in epviz.check(run)] == [("non-finite", "bad", 2)]
    report = json.loads(check(run, "--json").stdout)
    assert (report["files"], report["episodes"], report["exit_status"]) == (2, 3, 1)
    result = export(run, "-o", tmp_path / "report.html")
    assert "3 episodes checked, 1 with errors" in result.output
    assert "non-finite" in body(tmp_path / "report.html")
    assert epviz.show(run / "toy").chunks[0].get_rewards() == [1, 2]


def test_a_new_formats_bad_data_is_named_with_its_cause(run):
    for path in run.rglob("*"):
        if path.name in ("toy", "bad") and path.is_file():
            path.write_bytes(path.read_bytes().replace(b"nan", b"lots"))
    (problem,) = json.loads(check(run, "--json").stdout)["unreadable"]
    assert (problem["path"], "'lots'" in problem["cause"]) == (str(run / "toy"), True)


@pytest.mark.parametrize("in_zip", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda run, report: epviz.check(run),
        lambda run, report: epviz.check(epviz.load(run)),
        lambda run, report: page.export(episodes_of(run), report, 3, None, False),
        lambda run, report: check(run),
        lambda run, report: export(run, "-o", report),
    ],
    ids=["check", "load", "export", "epviz check", "epviz export"],
)
def test_pickles_with_a_chunk_of_every_episode_are_parsed_once(tmp_path, monkeypatch, read, in_zip):
    chunks = zip(*(nap(f"nap-{number}") for number in range(6)), strict=True)
    files = {f"run/{number}.pkl": pickle.dumps(own) for number, own in enumerate(chunks)}
    write(tmp_path, {"run": zipped(files)} if in_zip else files)
    parsed, parse = Counter(), pickled_episodes.chunks_in

    def counting(data, *arguments):
        parsed[data] += 1
        return parse(data, *arguments)

    monkeypatch.setattr(pickled_episodes, "chunks_in", counting)
    read(tmp_path / "run", tmp_path / "report.html")
    assert parsed == dict.fromkeys(files.values(), 1)
