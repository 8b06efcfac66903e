"""RLlib's own sample files, and steps that are written here in its JSON forms."""

import base64
import contextlib
import io
import json
import math
import pickle
import re
import tempfile
from itertools import pairwise
from pathlib import Path

import lz4.frame
import numpy as np
import pyarrow.parquet as pq
import pytest

from epviz import MultiAgentEpisode, SingleAgentEpisode, concat
from epviz.engine.view import ChunkView
from epviz.io.loader import index_of

SAMPLES = Path(__file__).parents[1] / "data" / "rllib"


def indexed(*files):
    """The index of some files' bytes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for number, data in enumerate(files):
            Path(folder, f"file-{number}").write_bytes(data)
        return index_of(["."])


def read(*files):
    """The chunks of some files' bytes."""
    index = indexed(*files)
    if index.problems:
        raise index.problems[0]
    entries = index.chunks("TRUE")
    chunks = [entry.read() for entry in entries]
    for entry, chunk in zip(entries, chunks, strict=True):
        chunk.validate()
        view = ChunkView(chunk)
        assert (entry.episode_id, entry.start, entry.stop) == (chunk.id_, view.start, view.stop)
    return chunks


def sample(name):
    expected = json.loads((SAMPLES / f"{name}.expected.json").read_text())
    return (SAMPLES / name).read_bytes(), expected


def pack(value, **options):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value), **options)).decode()


def unpack(cell):
    return pickle.loads(lz4.frame.decompress(base64.b64decode(cell)))


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def rows(id_, stop, start=0, done=True, timed=True, **more):
    """Steps whose observation is their env step, with the action 10 + t and the reward t + 1."""
    return [
        {"eps_id": id_, "obs": t, "new_obs": t + 1, "actions": 10 + t, "rewards": t + 1.0}
        | {"terminateds": done and t == stop - 1, **more}
        | ({"t": t} if timed else {})
        for t in range(start, stop)
    ]


def columns(steps):
    return {key: [step[key] for step in steps] for key in steps[0]}


def batch(steps, **more):
    return {"type": "SampleBatch", **columns(steps), **more}


def without(steps, *keys):
    return [{key: value for key, value in step.items() if key not in keys} for step in steps]


def spans(chunks):
    return [(c.id_, c._window.start, c._window.stop, c.is_done) for c in chunks]


def codes(chunk):
    return [(violation.code, violation.env_t) for violation in chunk.violations]


def agent_rows(index, times, done=True):
    """The old stack's steps for an agent that observes the env step at each of `times`."""
    return [
        {"eps_id": 7, "agent_index": index, "t": after - 1, "obs": before, "new_obs": after}
        | {"actions": index, "rewards": float(after), "terminateds": done and after == times[-1]}
        for before, after in pairwise(times)
    ]


def test_recorded_episodes_come_as_stored():
    data, expected = sample("sa_cartpole_episodes.parquet")
    assert expected["chunks"] == [
        {"id": c.id_, "t_started": c.t_started, "len": len(c), "ret": c.get_return()}
        | {"terminated": c.is_terminated, "truncated": c.is_truncated}
        | {"lookback": c.observations.lookback}
        for c in read(data)
    ]


def test_a_later_run_folder_repeats_an_episode():
    first, second = json.loads((SAMPLES / "recorder_episodes.expected.json").read_text())["chunks"]
    files = sorted((SAMPLES / "recorder_episodes").rglob("*.parquet"))
    chunks = read(*(file.read_bytes() for file in files))
    got = [{"id": c.id_, "len": len(c), "ret": c.get_return()} for c in chunks]
    assert got == [first, first, second]


def test_recorded_columns_hold_what_the_recorded_episodes_hold():
    data, expected = sample("sa_cartpole_columns_lz4.parquet")
    episodes = read(data)
    assert {e.id_: {"len": len(e), "ret": e.get_return()} for e in episodes} == expected["episodes"]
    assert episodes[0].get_observations(0).tolist() == expected["first_obs"]
    chunks = read(sample("sa_cartpole_episodes.parquet")[0])
    for episode in episodes:
        whole = concat(chunk for chunk in chunks if chunk.id_ == episode.id_)
        assert episode.get_observations(0).dtype == np.float32
        assert (episode.is_terminated, episode.violations) == (whole.is_terminated, [])
        np.testing.assert_array_equal(episode.get_observations(), whole.get_observations())
        np.testing.assert_array_equal(episode.get_actions(), whole.get_actions())
        assert set(episode.extra_model_outputs) == set(whole.extra_model_outputs)
        for key in whole.extra_model_outputs:
            got, want = (e.get_extra_model_outputs(key) for e in (episode, whole))
            np.testing.assert_array_equal(got, want)


def test_a_file_for_each_row():
    data, _ = sample("sa_cartpole_columns_lz4.parquet")
    table, files = pq.read_table(io.BytesIO(data)), []
    for row in range(len(table)):
        pq.write_table(table.slice(row, 1), file := io.BytesIO())
        files.append(file.getvalue())
    assert spans(read(*files)) == spans(read(data))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("old_sa_cartpole_lz4.json", SingleAgentEpisode),
        ("old_ma_tictactoe_lz4.json", MultiAgentEpisode),
    ],
)
def test_old_stack_samples(name, kind):
    data, expected = sample(name)
    episodes = {episode.id_: episode for episode in read(data)}
    assert {type(episode) for episode in episodes.values()} == {kind}
    used = {}
    for line, report in zip(data.splitlines(), expected["lines"], strict=True):
        for part in report["trajectories"]:
            episode, index = episodes[str(part["eps_id"])], part["agent_index"]
            own = episode if kind is SingleAgentEpisode else episode.agent_episodes[index]
            start = used.get((episode.id_, index), 0)
            used[episode.id_, index] = stop = start + part["len"]
            assert (own.module_id, episode.violations) == (part["policy"], [])
            assert sum(own.get_rewards()[start:stop]) == part["ret"]
            assert list(own._track.obs_t[start + 1 : stop + 1]) == [t + 1 for t in part["t"]]
            stored = json.loads(line)["policy_batches"][part["policy"]]
            mine = np.array(stored["eps_id"]) == part["eps_id"]
            for got, want in [
                (own.get_observations(), unpack(stored["obs"])),
                (own.get_observations()[1:], unpack(stored["new_obs"])),
                (own.get_actions(), stored["actions"]),
                (own.get_extra_model_outputs("action_dist_inputs"), stored["action_dist_inputs"]),
            ]:
                np.testing.assert_array_equal(got[start:stop], np.array(want)[mine])
    assert sum(episode.agent_steps() for episode in episodes.values()) == sum(used.values())


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n\n" + text.replace("\n", "\n \r\n")).encode("utf-8-sig"),
        lambda text: text.strip().encode("utf-16"),
        lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
        lambda text: json.dumps([json.loads(x) for x in text.splitlines()], indent=2).encode(),
    ],
)
def test_the_way_that_text_is_saved_changes_nothing(rewrite):
    (episode,) = read(rewrite(lines(rows("é", 3)).decode()))
    assert (episode.id_, episode.get_observations(), episode.get_return()) == ("é", [0, 1, 2, 3], 6)


@pytest.mark.parametrize("timed", [True, False])
def test_interleaved_episodes_span_files_and_keep_their_order(timed):
    a, b, c = rows("a", 4, timed=timed), rows("b", 2, timed=timed), rows("c", 1, 0, False, timed)
    done = read(lines([a[0], b[0], a[1], b[1]]), lines([c[0], batch(a[2:])]))
    assert spans(done) == [("a", 0, 4, True), ("b", 0, 2, True), ("c", 0, 1, False)]
    assert done[0].get_actions() == [10, 11, 12, 13]


@pytest.mark.parametrize("timed", [True, False])
def test_repeats_stay_visible_even_of_unfinished_episodes(timed):
    a, b = rows("a", 2, timed=timed), rows("b", 5, timed=timed)
    assert spans(read(lines(a + b[:3]), lines(a + b))) == [
        ("a", 0, 2, True),
        ("b", 0, 3, False),
        ("a", 0, 2, True),
        ("b", 0, 5, True),
    ]
    assert spans(read(lines(b[:3]), lines(b))) == [("b", 0, 3, False), ("b", 0, 5, True)]


def test_an_env_that_returns_to_its_first_step_is_no_repeat():
    stuck = [{"eps_id": "s", "obs": 0, "new_obs": 0, "actions": 1, "rewards": 0.0}] * 3
    assert spans(read(lines(stuck), lines(stuck))) == [("s", 0, 6, False)]
    ended = rows("a", 1, timed=False)
    assert [len(c) for c in read(lines(ended + stuck), lines(ended + stuck))] == [1, 3, 1, 3]


def test_missing_steps_show_as_a_gap_or_as_a_violation():
    timed, untimed = rows("a", 5), rows("a", 5, timed=False)
    assert spans(read(lines(timed[:2] + timed[3:]))) == [("a", 0, 2, False), ("a", 3, 5, True)]
    (episode,) = read(lines(untimed[:2] + untimed[3:]))
    assert (episode.get_observations(), episode.get_return()) == ([0, 1, 3, 4, 5], 12)
    assert codes(episode) == [("observation-mismatch", 2)]
    assert episode.violations[0].data == {"new_obs": 2}


def test_missing_columns():
    (episode,) = read(lines(without(rows("a", 2), "new_obs", "rewards")))
    assert (episode.get_observations(), episode.get_rewards()) == ([0, 1, 1], [0, 0])
    assert codes(episode) == [("missing-new-obs", 2), ("missing-rewards", 1)]
    nameless = without(rows("a", 2) + rows("b", 3), "eps_id", "t")
    assert spans(read(lines(nameless))) == [("file-0#1", 0, 2, True), ("file-0#3", 0, 3, True)]
    (episode,) = read(lines(rows("a", 1, done=False) + rows("a", 2, 1, value=0.5)))
    assert episode.get_extra_model_outputs("value") == [None, 0.5]
    assert codes(episode) == [("extra-outputs-changed", 0)]


def test_older_files_say_dones_and_keep_the_info_of_the_next_observation():
    steps = [step | {"infos": {"at": [step["t"]]}} for step in rows("a", 2)]
    (new,) = read(lines([batch(steps)]))
    assert new.get_infos() == [{"at": [0]}, {"at": [1]}, {}]
    older = [s | {"dones": s["t"] == 1, "t": s["t"] - 1} for s in without(steps, "terminateds")]
    (old,) = read(lines([batch(older)]))
    assert (old.get_infos(), old.is_terminated) == ([{}, {"at": [0]}, {"at": [1]}], True)
    assert (old.t_started, old.t) == (0, 2)


@pytest.mark.parametrize("compress", [lambda column: column, pack])
def test_nested_columns_even_where_a_tuple_is_as_long_as_its_batch(compress):
    def part(start, stop):
        def obs(shift):
            t = np.arange(start, stop) + shift
            return {"image": t[:, None, None] * np.ones((2, 3)), "pair": (t, 100 + t)}

        nested = {"obs": compress(obs(0)), "new_obs": compress(obs(1))}
        record = batch(rows("a", stop, start, done=False), **nested)
        return json.loads(json.dumps(record, default=np.ndarray.tolist))

    (episode,) = read(lines([part(0, 2), part(2, 5)]))
    seen = episode.to_numpy().get_observations()
    assert [half.tolist() for half in seen["pair"]] == [[*range(6)], [*range(100, 106)]]
    assert (seen["image"].shape, seen["image"][4, 1, 2], episode.violations) == ((6, 2, 3), 4, [])


def test_nan_text_and_large_ids():
    big = 2**63 + 1
    steps = rows(big, 2, note="plain text") + rows(1, 1, note="")
    steps[0] |= {"rewards": None, "new_obs": [math.nan, 1], "obs": [0, 0]}
    steps[1] |= {"obs": [None, 1], "new_obs": [2, 2]}
    for data in (lines(steps), lines([batch(steps)])):
        episode, _ = read(data)
        np.testing.assert_array_equal(episode.get_observations(), [[0, 0], [np.nan, 1], [2, 2]])
        np.testing.assert_array_equal(episode.get_rewards(), [np.nan, 2])
        assert (episode.id_, episode.violations) == (str(big), [])
        assert episode.get_extra_model_outputs("note", 0) == "plain text"


def test_an_id_that_is_written_with_a_point_is_not_rounded():
    data = lines([batch(rows(298510685491244852, 2))]).replace(b"852", b"852.0")
    assert spans(read(data)) == [("298510685491244852", 0, 2, True)]


def test_columns_without_a_value_for_each_step_are_kept():
    more = {"seq_lens": [2, 1], "state_in_0": [[0.5], [1.5]], "odd": [4]}
    (episode,) = read(lines([batch(rows("a", 3), **more)]))
    assert episode.get_extra_model_outputs("state_in_0") == [[0.5], None, [1.5]]
    assert (codes(episode), episode.violations[0].data) == ([("column-length", 0)], {"odd": [4]})


@pytest.mark.parametrize(
    ("times", "inferred"),
    [
        ([[0, 1, 2, 3], [0, 1, 2]], False),
        ([[4, 5, 6], [4, 5, 6]], False),
        ([[0, 2, 4, 5], [1, 3, 5]], True),
        ([[0, 3, 4], [1, 4], [2, 4]], True),
        ([[0, 1, 2, 3, 4, 5, 6], [0, 2, 4, 6], [3, 4, 5]], True),
        ([[0, 5], [0, 1, 2, 3, 4, 5]], True),
        ([[10, 12, 14, 15], [9, 11, 13, 15]], True),
    ],
)
def test_the_times_of_several_agents(times, inferred):
    policies = {f"policy{i}": columns(agent_rows(i, own)) for i, own in enumerate(times)}
    (episode,) = read(lines([{"type": "MultiAgentBatch", "policy_batches": policies}]))
    assert (episode._window.inferred, episode.is_terminated) == (inferred, True)
    for index, own in enumerate(times):
        agent = episode.agent_episodes[index]
        assert list(agent._track.obs_t) == agent.get_observations() == own
        assert (agent.get_rewards(), episode.module_for(index)) == (own[1:], f"policy{index}")
    assert concat(episode.split([1])).get_return() == sum(sum(own[1:]) for own in times)


def test_agents_that_share_a_policy_repeat_and_contradict_themselves():
    steps = agent_rows(0, [0, 2, 4]) + agent_rows(1, [1, 3, 4])
    first, again = read(lines([batch(steps)] * 2))
    assert spans([first, again]) == [("7", 0, 4, True)] * 2
    assert first.get_return() == again.get_return() == 13
    (episode,) = read(lines(steps + agent_rows(0, [4, 6])))
    assert (episode.get_return(), codes(episode)) == (13, [("steps-after-end", 4)])
    assert episode.violations[0].data[0]["reward"] == 6


def test_steps_of_an_agent_that_left_come_again_while_the_others_go_on():
    stays, left = agent_rows(0, range(9)), agent_rows(1, [2, 3, 4])
    late = agent_rows(2, [6, 7, 8])
    whole, again = read(lines([batch(stays[:5] + left), batch(left + stays[5:] + late)]))
    assert spans([whole, again]) == [("7", 0, 8, True), ("7", 2, 4, False)]
    assert {agent: len(own) for agent, own in whole.agent_episodes.items()} == {0: 8, 1: 2, 2: 2}
    assert (codes(whole), codes(again), again.get_return()) == ([], [("repeated-steps", 2)], 7)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (lines(rows("a", 1))[:30], "line 3: its JSON is cut short"),
        (b'[\n {"t": 1},\n {"t": ?}\n]', r"line 3: .*Expecting value at line 5, column 8"),
        ('{"eps_id": "é"}'.encode("cp1252"), "line 3.*'utf-8' codec can't decode byte 0xe9"),
        (b"12", "line 3: expected a step or a batch"),
        (b'{"name": 1}', "line 3: expected RLlib's column 'obs', but the columns are 'name'"),
        (
            lines([batch(rows("b", 2), actions=[1])]),
            "line 3: expected 2 values in column 'actions'",
        ),
        (lines(rows("b", 1, rewards="1,5")), "line 3: expected a number in column 'rewards'"),
        (lines(rows("b", 1, terminateds="no")), "line 3: expected true or false"),
        (lines(rows("b", 1, obs=pack(np.ones(9))[:-8])), "line 3: column 'obs': a compressed cell"),
        (b'{"obs": ' + b"[" * 150 + b"]" * 150 + b"}", "line 3: .*nested deeper"),
        (b"[" * 100_000, "line 3: .*nested deeper"),
    ],
    ids=range(11),
)
def test_a_bad_file_names_its_line_and_adds_nothing(bad, cause):
    steps = rows("a", 3)
    index = indexed(lines(steps[:1]), lines(steps[1:]) + bad)
    (problem,) = index.problems
    assert re.match(f"Cannot read file-1: {cause}", str(problem))
    assert spans(entry.read() for entry in index.chunks("TRUE")) == [("a", 0, 1, False)]
