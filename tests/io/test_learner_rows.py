"""The stored rows of a Learner: two games of 9 turns, each divided after its fourth step."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import epviz
from epviz.io.formats.capture.learner_rows import AgentRows, fingerprints, row_type, write_rows
from epviz.io.formats.capture.writer import Sink
from epviz.sources import episodes_of

SAMPLE = Path(__file__).parents[1] / "data" / "version-2-learner"


def test_the_sample_opens_whole():
    episodes = episodes_of(SAMPLE)
    assert len(episodes) == 2
    record = episodes.record(0)
    assert record.reached == [(0, 4), (4, 9)]
    rows = [(own.agent_id, own.env_t.tolist(), own.reward.tolist()) for own in record.trained]
    assert rows == [
        ("a", [0, 2], [1, 3]),
        ("b", [1], [2]),
        ("a", [4, 6, 8], [5, 7, 9]),
        ("b", [5, 7], [6, 8]),
    ]
    last = record.trained[2]
    assert last.terminated.tolist() == [False, False, True] and last.value_target[-1] == 9
    assert last.same_observation.all() and last.same_action.all()
    assert (last.weights_version, last.gamma, last.lambda_) == (1, 0.99, 1)


def test_a_fingerprint_is_the_crc_of_the_leaves_as_float32():
    batch = {"b": np.array([[1, 2], [3, 4]], np.uint8), "a": np.array([0.1, -1])}
    rows = np.array([[0.1, 1, 2], [-1, 3, 4]], "<f4")
    assert fingerprints(batch, 2).tolist() == [zlib.crc32(row.tobytes()) for row in rows]
    assert fingerprints(np.array(["left", "right"]), 2) is fingerprints(batch, 3) is None


def with_rows(folder, span, rows):
    shutil.copytree(next(SAMPLE.glob("*-runner-*")), folder / "runner")
    about = {"kind": "capture-rows", "id": epviz.load(folder)[0].id_}
    sink, agents = Sink(folder / "learner", None, dict), [AgentRows("a", "a", rows, {"later": 1})]
    sink.add([(about | {"start": span[0], "stop": span[1]}, lambda to: write_rows(agents, to))] * 2)
    sink.flush()
    return folder


def test_replayed_counts_add_up_and_steps_beyond_the_episode_are_left_out(tmp_path):
    rows = np.array([(3, 1), (1, 4), (7, 5), (1, 2**32 - 1)], row_type(("times", "agent_t")))
    steps = epviz.table(with_rows(tmp_path, (0, 0), rows), "step")
    assert steps["trained"].fillna(-1).tolist() == [0, 0, 6, 0, 0, 0, 0, 0, 2] + [-1] * 9


def test_rows_that_do_not_fit_their_record_are_a_load_error(tmp_path):
    with_rows(tmp_path, (0, 0), np.ones(2, row_type(("times", "reward"))))
    with pytest.raises(epviz.LoadError, match="a Learner's rows have the columns"):
        epviz.check(tmp_path)
