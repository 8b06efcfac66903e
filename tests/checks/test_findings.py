"""What a finding records beside its words."""

import pickle

from epviz import Finding, ViewRequirement
from tests.checks.support import found
from tests.engine.support import scenario


def test_a_short_lookback_records_the_lookback_that_is_enough():
    chunks = scenario("turns").split([4], 0)
    findings = found(chunks, views={"stack": ViewRequirement("obs", shift="-1:0")})
    assert [(f.agent_id, f._topic, f._cause, f._size) for f in findings] == [
        ("x", "stack", "cut", 2),
        ("o", "stack", "cut", 3),
    ]


def test_a_finding_that_was_pickled_without_its_facts_has_neutral_ones():
    finding = Finding("protocol", "error", "e", "a", 3, "Wrong.", "Right it.")
    del vars(finding)["_cause"], vars(finding)["_size"]
    loaded = pickle.loads(pickle.dumps(finding))
    assert (loaded._cause, loaded._size, loaded) == ("", 0, finding)
