"""What a finding records beside its words, and what it takes to add one."""

import pickle

import pytest

from epviz import Finding, ViewRequirement
from epviz.checks import suite
from epviz.checks.findings import finds
from epviz.testing import assert_clean
from tests.checks.support import SCENARIOS, found, sampled
from tests.engine.support import scenario


def test_a_short_lookback_records_the_lookback_that_is_enough():
    chunks = scenario("turns").split([4], 0)
    findings = found(chunks, views={"stack": ViewRequirement("obs", shift="-1:0")})
    assert [(f.agent_id, f._topic, f._cause, f._size) for f in findings] == [
        ("x", "stack", "cut", 3),
        ("o", "stack", "cut", 3),
    ]


def test_a_finding_that_was_pickled_without_its_facts_has_neutral_ones():
    finding = Finding("protocol", "error", "e", "a", 3, "Wrong.", "Right it.")
    del vars(finding)["_cause"], vars(finding)["_size"]
    loaded = pickle.loads(pickle.dumps(finding))
    assert (loaded._cause, loaded._size, loaded) == ("", 0, finding)


def test_losses_with_one_fix_have_one_cause():
    silent = found(sampled(SCENARIOS["no_final_observation"], 2), "lost-transition")
    turns = scenario("turns")
    sliced = found([turns[:2], turns[2:4], turns[4:]], "lost-transition")
    assert [{f._cause for f in findings} for findings in (silent, sliced)] == [
        {"silent ending"},
        {"sliced"},
    ]


@finds("short-chunk")
def short_chunks(episode, report):
    for chunk in episode.chunks:
        if len(chunk) < 2:
            report.add("short-chunk", "error", None, chunk.start, "It is short.", "Cut less.")


def test_a_new_finding_is_one_function_and_one_line(monkeypatch):
    chunks = scenario("turns").split([1, 3, 4])
    with pytest.raises(ValueError, match="short-chunk"):
        assert_clean(chunks, ignore=["short-chunk"])
    monkeypatch.setattr(suite, "CHECKS", [*suite.CHECKS, short_chunks])
    assert [(f.code, f.env_ts) for f in found(chunks)] == [("short-chunk", (0, 3, 4))]
    with pytest.raises(AssertionError, match="Cut less"):
        assert_clean(chunks)
    assert_clean(chunks, ignore=["short-chunk"])
