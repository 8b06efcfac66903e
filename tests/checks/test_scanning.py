"""A scan sees the episodes that `epviz.check` sees, without holding them all."""

import gc
import gzip
import json
import pickle
import random
import shutil
import sys
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest

import epviz
from epviz.checks import suite, summary
from epviz.checks.scan import scan
from epviz.io.discovery import natural_order
from epviz.io.formats.epv import container, zip_layout
from epviz.sources import episodes_of
from tests.engine.support import scenario_chunks, snapshot
from tests.io.test_loading import write, zipped
from tests.io.test_mutations import mutated
from tests.io.test_offline import agent_rows, lines, rows, without

DATA = Path(__file__).parents[1] / "data"
SAMPLES = sorted(p for p in (DATA / "rllib").iterdir() if "expected" not in p.name)
LOST = DATA / "rllib" / "ma_lost_reward_chunks.pkl"


def nap(name):
    """A healthy episode in three chunks."""
    chunks = scenario_chunks("nap", cuts=(1, 2))
    for chunk in chunks:
        chunk.id_ = name
    return chunks


def broken(name, value=float("nan"), agent="a"):
    episode = epviz.MultiAgentEpisode(name)
    episode.add_env_reset(observations={agent: 0.0})
    for _ in range(2):
        episode.add_env_step({agent: 1.0}, {agent: 0}, {agent: value})
    return episode


def spread(folder, episodes):
    """Each episode's chunks in three formats, the last chunk first."""
    chunks = [nap(f"nap-{number}") for number in range(episodes)]
    write(folder, {"b/middle": pickle.dumps([own[1] for own in chunks])})
    epviz.save([own[2] for own in chunks], folder / "a.epv")
    epviz.save([own[0] for own in reversed(chunks)], folder / "c.epv")


@pytest.fixture
def same_as_loaded(monkeypatch):
    """Asserts that a scan checks the chunks that a load gives, and finds the same. Returns it."""
    seen, check_episode = {}, suite.check_episode

    def described(own, handed_on):
        chunks = [[(snapshot(c), repr(c.violations)) for c in side] for side in (own, handed_on)]
        return repr(chunks), check_episode(own, handed_on)

    def spy(own, handed_on, *rest):
        assert str(own[0].id_) not in seen
        seen[str(own[0].id_)] = described(own, handed_on)
        return check_episode(own, handed_on, *rest)

    def run(path):
        with monkeypatch.context() as patch:
            patch.setattr(suite, "check_episode", spy)
            report = scan([path]).to_dict()
        loaded = episodes_of(epviz.load(path))
        assert report["unreadable"] == []
        assert seen == {
            id_: described(loaded[at], loaded.record(at).handed_on)
            for at, id_ in enumerate(loaded.ids)
        }
        assert report["episodes"] == len(loaded) > 0
        found = sum(finding.count for finding in epviz.check(path))
        assert sum(group["occurrences"] for group in report["findings"]) == found
        return report

    return run


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_rllibs_files(same_as_loaded, path):
    same_as_loaded(path)


def test_chunks_meet_across_files_and_formats(same_as_loaded, tmp_path):
    spread(tmp_path, 5)
    report = same_as_loaded(tmp_path)
    assert (report["files"], report["episodes"], report["chunks"]) == (3, 5, 15)
    assert (report["exit_status"], report["env_steps"]) == (0, 5 * sum(map(len, nap(""))))


def test_steps_that_chunks_share_count_once(tmp_path):
    episode = epviz.concat(nap("a"))
    epviz.save([episode[:3], episode[1:]], tmp_path / "a.epv")
    assert scan([tmp_path]).env_steps == len(episode) == epviz.table(tmp_path)["length"].item()


def test_a_missing_middle_shows(tmp_path):
    spread(tmp_path, 2)
    (gap,) = (g for g in scan([tmp_path / "*.epv"]).to_dict()["findings"] if "gap" in g["code"])
    assert gap["episodes"] == 2


def test_a_capture_is_held_against_its_truth(same_as_loaded, tmp_path):
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    from tests.rllib.runners import sample
    from tests.rllib.test_capture import game_config

    runner = MultiAgentEnvRunner(epviz.rllib.capture(game_config(), tmp_path))
    sample(runner, 1, 18)
    runner.stop()
    report = same_as_loaded(tmp_path)
    worst = report["findings"][0]
    assert report["files"] > report["episodes"]
    assert (worst["code"], worst["agents"], worst["episodes"]) == ("lost-transition", ["a"], 3)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    "steps",
    [
        [*rows("a", 2, done=False), *rows("b", 3), *rows("a", 5, start=2), *rows("b", 3)],
        [*agent_rows(0, [0, 2, 4, 6]), *agent_rows(1, [1, 3]), *agent_rows(1, [1, 3])],
        [*rows("a", 3, done=False, timed=False), *rows("b", 2, timed=False)] * 2,
        without([*rows("a", 3), *rows("a", 4, done=False)], "eps_id", "t"),
        without(rows("a", 5), "new_obs", "rewards"),
    ],
    ids=["interleaved", "agents", "repeats", "nameless", "columns missing"],
)
def test_loose_steps_span_files(same_as_loaded, tmp_path, steps, size):
    starts = range(0, len(steps), size)
    write(tmp_path, {f"{5 * at}.json": lines(steps[at : at + size]) for at in starts})
    same_as_loaded(tmp_path)


def test_archives_are_read_and_cleaned_away(same_as_loaded, tmp_path, monkeypatch):
    spread(tmp_path / "plain", 3)
    files = {p.name: p.read_bytes() for p in (tmp_path / "plain").rglob("*") if p.is_file()}
    files |= {"c.epv": gzip.compress(files["c.epv"]), "steps": lines(rows("x", 3))}
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    assert same_as_loaded(write(tmp_path, {"all.zip": zipped(files)}))["files"] == 4
    gc.collect()
    assert list((tmp_path / "temp").iterdir()) == []


def test_an_index_is_read_in_blocks_or_else_whole(same_as_loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(zip_layout, "_BLOCK", 37)
    epviz.save([chunk for n in range(4) for chunk in nap(f'"],\n{n}')], path := tmp_path / "a.epv")
    with zipfile.ZipFile(path) as archive:
        listed = json.loads(archive.read("epviz.json"))["records"]
    assert [(r.about, bool(r.place)) for r in container.read_records(path)] == [
        (about, True) for about in listed
    ]
    with zipfile.ZipFile(path) as archive:
        first, *rest = archive.namelist()
        members = {name: archive.read(name) for name in [first, *reversed(rest)]}
    path.write_bytes(zipped(members, zipfile.ZIP_STORED))
    assert [record.about for record in container.read_records(path)] == listed
    assert same_as_loaded(path)["chunks"] == 12


def test_a_file_named_twice_is_read_once(tmp_path):
    report = scan([LOST, LOST.parent / "ma_lost*.pkl"]).to_dict()
    assert report == scan([LOST]).to_dict()


def test_names_sort_as_people_count():
    names = ["a", "a/2", "a/10", "a01", "a1", "a1b", "a2", "a10", "a b", "ab", "\udcff"]
    assert sorted(random.Random(0).sample(names, len(names)), key=natural_order) == names


def test_a_damaged_chunk_costs_only_its_episode(tmp_path):
    epviz.save([*nap("first"), *nap("second")], path := tmp_path / "run.epv")
    data = bytearray(path.read_bytes())
    data[data.index(b"pages/1.safetensors") + 200] ^= 1
    write(tmp_path, {"run.epv": data, "run.zip": zipped({"inner.epv": data[:-9]})})
    shutil.copy(LOST, tmp_path)
    report = scan([tmp_path]).to_dict()
    assert [f["path"] for f in report["unreadable"]] == [str(path), f"{tmp_path}/run.zip/inner.epv"]
    assert (report["episodes"], report["episodes_skipped"], report["exit_status"]) == (2, 1, 2)
    assert {g["code"] for g in report["findings"]} == {f.code for f in epviz.check(LOST)}


def test_a_check_that_fails_is_listed(tmp_path, monkeypatch):
    epviz.save([*nap("odd"), *nap("fine")], tmp_path / "run.epv")
    monkeypatch.setattr(suite, "check_episode", lambda own, *_: {"fine": []}[own[0].id_])
    report = scan([tmp_path]).to_dict()
    assert (report["episodes"], report["exit_status"]) == (1, 2)
    assert "'odd' cannot be checked (KeyError" in report["unreadable"][0]["cause"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", [DATA / "version-1.epv", LOST], ids=["epv", "pickle"])
def test_any_damage_is_reported_and_never_raised(tmp_path, path):
    dice, refused = random.Random(0), 0
    for number in range(30):
        file = write(tmp_path, {str(number): mutated(path.read_bytes(), dice)})
        report = scan([file]).to_dict()
        assert all(problem["path"].startswith(str(file)) for problem in report["unreadable"])
        refused += report["exit_status"] == 2
    assert refused


def test_repeats_are_grouped_worst_first(tmp_path):
    episodes = [broken(f"bad-{n}", agent=("team", n)) for n in range(12)]
    epviz.save([*nap("twice"), *nap("twice"), *episodes], tmp_path / "run.epv")
    report = scan([tmp_path]).to_dict()
    bad, twice = report["findings"][0], report["findings"][-1]
    assert (bad["code"], bad["episodes"], bad["occurrences"]) == ("non-finite", 12, 24)
    assert [example["episode_id"] for example in bad["examples"]] == ["bad-0", "bad-1", "bad-2"]
    assert (bad["agents"], bad["more_agents"]) == ([f"('team', {n})" for n in range(8)], True)
    assert (twice["code"], twice["episodes"]) == ("duplicate-chunk", 1)
    assert json.loads(json.dumps(report)) == report


def test_groups_are_few_and_the_longest_lookback_is_shown():
    total = summary.RunSummary()
    for n, needed in enumerate([2, 9, 12, 3] * 10):
        fix = f"Keep {needed} steps."
        short = epviz.Finding("short-lookback", "error", n, "a", 0, "", fix, _size=needed)
        leaf = epviz.Finding("non-finite", "error", n, "a", 0, "", "", _topic=f"obs/{n}")
        total.add(summary.Outcome(str(n), (short, leaf)))
    first, *leaves = total.to_dict()["findings"]
    assert (first["fix"], first["examples"][0]["episode_id"]) == ("Keep 12 steps.", "2")
    assert [group["episodes"] for group in leaves] == [30] + [1] * summary.MAX_GROUPS


def one_file(folder, episodes):
    epviz.save((broken(f"{n}", 1.0) for n in range(episodes)), folder / "run.epv")


def many_files(folder, episodes):
    for n in range(episodes):
        (folder / f"{n}.pkl").write_bytes(pickle.dumps(broken(f"{n}")))


def unfinished_steps(folder, episodes):
    for n in range(0, episodes, 10):
        steps = [row for k in range(10) for row in rows(n + k, 2, done=False)]
        (folder / f"{n}.json").write_bytes(lines(steps))


@pytest.mark.parametrize("fill", [one_file, many_files, unfinished_steps])
def test_memory_does_not_follow_the_number_of_episodes(tmp_path, monkeypatch, fill):
    found = epviz.check(broken("any"))
    kept = {}

    def weighed(own, *_):
        """What is alive when the last episode is checked. A real check is slow when traced."""
        if own[0].id_ == str(episodes - 1):
            sys._clear_type_cache()
            gc.collect()
            kept[episodes] = tracemalloc.get_traced_memory()[0]
        return found

    monkeypatch.setattr(suite, "check_episode", weighed)
    for episodes in (10, 30, 280):
        (folder := tmp_path / str(episodes)).mkdir()
        fill(folder, episodes)
        tracemalloc.start()
        try:
            assert scan([folder]).episodes == episodes
        finally:
            tracemalloc.stop()
    assert kept[280] - kept[30] < 250 * 100  # Less than a path or an entry for each episode.
