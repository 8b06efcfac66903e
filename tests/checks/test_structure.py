"""How chunks meet and agents end: each fault, its healthy twin, and its fix at work."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import epviz
from epviz.checks.suite import known_codes
from tests.checks.support import SCENARIOS, edited, found, places, recorded, sampled
from tests.engine.support import scenario
from tests.io import test_offline as offline
from tests.rllib.games import RLlibEpisode, game, play
from tests.rllib.runners import ScriptedEnv


def test_every_code_is_documented():
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    manual = "".join(page.read_text() for page in pages)
    assert sorted(re.findall(r"^### `(.+)`$", manual, re.M)) == sorted(known_codes())


def test_a_gap_and_a_duplicate():
    first, second, third = scenario("turns").split([2, 3])
    assert places([first, third]) == [("chunk-gap", "error", None, 2)]
    assert places([first, second, second, third]) == [("duplicate-chunk", "warning", None, 2)]
    assert found([third, first, second]) == found([second, third]) == []


def test_chunks_that_disagree_where_they_meet():
    left, right = scenario("nap").split([2])
    left.agent_episodes["a"].set_observations(new_data=7, at_indices=-1)
    assert places([left, right]) == [("chunk-gap", "warning", "a", 2)]
    right.agent_episodes["a"].set_observations(new_data=7, at_indices=0)
    assert found([left, right]) == []


def test_data_after_the_end_and_both_its_fixes():
    game = SCENARIOS["paid_after_death"]
    assert places(recorded(game)) == [("after-done", "error", "b", 2)]
    assert found(recorded(edited(game, 2, rewards={"a": 1}))) == []
    assert found(recorded(edited(game, 1, terminateds={}))) == []


def test_a_truncation_while_waiting_and_its_fix():
    game = SCENARIOS["time_limit"]
    assert places(recorded(game)) == [("no-final-observation", "error", "o", 2)]
    fixed = edited(game, 2, observations={"x": 2, "o": 2}, rewards={"x": 0, "o": 0})
    assert found(recorded(fixed)) == found(sampled(fixed, 2)) == []


def test_both_flags_and_its_fix():
    both = edited("turns", 5, truncateds={"__all__": True})
    assert {place[:2] for place in places(recorded(both))} == {("terminated-and-truncated", "info")}
    assert found(recorded(edited(both, 5, truncateds={}))) == []


def test_a_time_map_that_is_too_long_and_its_fixes():
    game = SCENARIOS["no_final_observation"]
    (chunk,) = sampled(game, 3)
    assert places(chunk) == [("time-map", "info", "o", 3)]
    assert len(epviz.from_rllib(chunk).env_t_to_agent_t["o"]) == len(chunk) + 1
    assert found(sampled(edited(game, 3, observations={"x": 3, "o": 3}), 3)) == []


def test_a_time_map_of_an_agent_that_joins_after_a_cut_and_its_fix():
    game = SCENARIOS["leave_and_join"]
    assert places(sampled(game, 2)) == [("time-map", "info", "c", 4)]
    assert found(sampled(game, 2, batch_mode="complete_episodes")) == []


def test_a_time_map_after_rllibs_concat_and_its_fix():
    (whole,) = play(RLlibEpisode, SCENARIOS["turns"])
    ours, theirs = epviz.from_rllib(whole), whole[:4]
    theirs.concat_episode(whole[4:])
    assert places(theirs, "time-map") == [("time-map", "error", "o", 5)]
    assert found(epviz.concat([ours[:4], ours[4:]])) == []


def test_rllibs_slice_ends_agents_too_early_and_its_fix():
    first, second = play(RLlibEpisode, game("simultaneous", 0), (4,))
    findings = found([first, second[:1], second[1:]], "chunk-gap")
    assert [f.env_t for f in findings if "from_rllib" in f.fix] == [5] * 3
    assert found([first, *epviz.from_rllib(second).split([1])]) == []


def test_rllibs_slices_of_a_cut_chunk_and_their_fix():
    first, second = play(RLlibEpisode, SCENARIOS["turns"], (1,))
    assert found([first, second[:2], second[2:]], "lost-transition")
    ours = epviz.from_rllib(second).split([2])
    assert [f for f in found([first, *ours]) if f.severity != "info"] == []


def test_lists_beside_arrays_and_its_fixes():
    nap = SCENARIOS["nap"]
    (packed,), (listed,) = sampled(nap, 5), sampled(nap, 5, episodes_to_numpy=False)
    assert places(packed[:2]) == [("ragged-columns", "warning", "b", 2)]
    with pytest.raises(RuntimeError):
        _ = packed[:2].is_numpy
    assert found(listed[:2]) == found(epviz.from_rllib(packed)[:2]) == []


def test_agents_of_one_module_with_other_outputs_and_both_its_fixes():
    def game(outputs_of_o, mapping=None):
        policies = {"x": lambda _: (0, {"vf": 1.0}), "o": lambda _: (0, outputs_of_o)}
        env = ScriptedEnv({"script": SCENARIOS["turns"]})
        return epviz.record(env, policies, agent_to_module_mapping_fn=mapping)

    assert places(game({"logp": 0.0})) == [("ragged-columns", "error", "o", 1)]
    assert "pass agent_to_module_mapping_fn" in found(game({"logp": 0.0}))[0].fix
    assert found(game({"vf": 0.0})) == found(game({"logp": 0.0}, lambda agent, _: agent)) == []


def test_outputs_that_change_and_its_fix():
    def game(name):
        env = ScriptedEnv({"script": SCENARIOS["turns"]})
        return epviz.record(env, lambda seen: (0, {name if seen[0] == 4 else "vf": 1.0}))

    assert places(game("other")) == [("ragged-columns", "error", "x", 5)]
    assert found(game("vf")) == []


def test_another_break_of_the_protocol_and_its_fix():
    assert places(recorded(edited("nap", 2, rewards={}))) == [("protocol", "error", "a", 2)]
    assert found(recorded(edited("nap", 2, rewards={"a": 0}))) == []


def batch(observations, done=True):
    """An old-stack batch with these observations, of which the last is only a `new_obs`."""
    steps = len(observations) - 1
    return {
        "eps_id": [1] * steps,
        "obs": observations[:-1],
        "new_obs": observations[1:],
        "actions": [0] * steps,
        "rewards": [1.0] * steps,
        "terminateds": [False] * (steps - 1) + [done],
    }


def under(policy, part):
    return {"type": "MultiAgentBatch", "count": len(part["obs"]), "policy_batches": {policy: part}}


def without(column):
    return {key: value for key, value in batch([0, 1, 2]).items() if key != column}


@pytest.mark.parametrize(
    ("lines", "code", "says"),
    [
        ([batch([0, 1], False), batch([5, 6])], "chunk-gap", "all files"),
        ([under("p", batch([0, 1], False)), under("q", batch([1, 2]))], "module-changed", "policy"),
        ([batch([0, 1, 2])] * 2, "duplicate-chunk", "one copy"),
        ([without("new_obs")], "no-final-observation", "`new_obs`"),
        ([without("rewards")], "protocol", "`rewards`"),
    ],
)
def test_offline_data_and_its_fixes(tmp_path, lines, code, says):
    def written(name, lines):
        (tmp_path / name).write_text(
            "\n".join(json.dumps({"type": "SampleBatch", **line}) for line in lines)
        )
        return tmp_path / name

    (finding,) = found(written("bad.json", lines))
    assert finding.code == code
    assert says in finding.fix
    fixed = [under("p", batch([0, 1], False)), under("p", batch([1, 2]))]
    assert found(written("good.json", fixed)) == []


def test_a_finding_reads_as_one_line():
    episode = epviz.SingleAgentEpisode("E")
    episode.add_env_reset(0.0)
    for _ in range(300):
        episode.add_env_step(0.0, 0, np.nan)
    (finding,) = found(episode)
    assert str(finding).startswith("error non-finite in episode E, env step 1 (300 times): The ")
    assert len(finding.env_ts) == 200


def test_offline_steps_after_an_agents_end_and_their_fix(tmp_path):
    def findings(steps):
        (tmp_path / "steps.json").write_bytes(offline.lines(steps))
        return found(tmp_path / "steps.json")

    game = offline.agent_rows(0, [0, 2, 4]) + offline.agent_rows(1, [1, 3, 4])
    later = offline.agent_rows(0, [4, 6])
    (finding,) = findings(game + later)
    assert (finding.code, finding.agent_id, finding.env_t) == ("after-done", 0, 4)
    assert "an id of its own" in finding.fix
    assert findings(game + [{**step, "eps_id": 8} for step in later]) == []
