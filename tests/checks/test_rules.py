"""Users' own rules, in `check`, `assert_clean` and the command line."""

import json

import numpy as np
import pytest

import epviz
from epviz.testing import assert_clean
from tests.drawing.games import mission, solo
from tests.test_cli_check import check


def matches(source, rule):
    found = epviz.check(source, rules={"mine": rule})
    return sorted((f.agent_id, t) for f in found if f.code == "mine" for t in f.env_ts)


def test_a_function_gets_each_step_whole():
    steps = []
    epviz.check(mission(), rules={"mine": steps.append})
    assert len(steps) == 23
    (step,) = (s for s in steps if (s.agent_id, s.env_t) == ("carrier", 5))
    assert (step.agent_t, step.module_id, step.action, step.reward) == (2, "slow", 0, 2.5)
    assert (step.info, step.next_info, step.outputs) == ({"clock": 5}, {"clock": 9}, {"vf": 5.25})
    assert [o["pos"][0] for o in (step.observation, step.next_observation)] == [5, 9]
    assert [(s.agent_id, s.env_t) for s in steps if s.terminated] == [("medic", 8)]
    assert [(s.agent_id, s.env_t) for s in steps if s.truncated] == [("scout", 13), ("carrier", 12)]


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("reward < 0 and terminated", lambda s: s.reward < 0 and s.terminated),
        ("obs.pos[-1] <= -12", lambda s: s.observation["pos"][-1] <= -12),
        ("obs/pos/0 == 4", lambda s: s.observation["pos"][0] == 4),
        ("any(abs(obs.pos) > 12)", lambda s: (abs(s.observation["pos"]) > 12).any()),
        ("info.clock != 3", lambda s: s.info.get("clock", 3) != 3),
        ("not info.clock", lambda s: not s.info.get("clock")),
        ("'clock' not in info", lambda s: "clock" not in s.info),
        ("next_info['clock'] - env_t > 2", lambda s: s.next_info["clock"] - s.env_t > 2),
        ("outputs.vf > 12 or module_id == 'x'", lambda s: s.outputs["vf"] > 12),
        ("action < 2 and obs.pos[action] < 0", lambda s: s.action == 1),
        ("reward / 2 == 1", lambda s: s.reward == 2),
    ],
)
def test_text_means_what_the_function_does_however_the_episode_is_held(text, function):
    wanted = matches(mission(), function)
    assert 0 < len(wanted) < 23
    for source in (mission(), mission().to_numpy(), mission().to("cpu"), mission().split(7)):
        assert matches(source, text) == wanted


def test_isnan_looks_into_every_leaf():
    game = solo({"a": (0, np.zeros(2))}, {"a": (0, np.array([0, np.nan]))}, {"a": (0, np.ones(2))})
    assert matches(game, "isnan(obs)") == [("agent", 1)]


def test_a_match_fails_assert_clean_unless_it_is_ignored():
    rules = {"big-loss": "reward < -1"}
    with pytest.raises(AssertionError, match=r"error big-loss in 1 episode, as at env step 8"):
        assert_clean(mission(), rules=rules)
    assert_clean(mission(), rules=rules, ignore=["big-loss"])


def test_a_name_that_no_step_has_is_no_all_clear():
    games, rules = [solo(0, 1), solo(0, 1, info={"hit": False})], {"a": "info.hit", "b": "info.hti"}
    with pytest.warns(UserWarning, match=r"mistyped\? No step has 'info/hti'\.$"):
        assert epviz.check(games, rules=rules).limits[-1].endswith("No step has 'info/hti'.")
    with pytest.warns(UserWarning, match="info/hti"):
        assert_clean(games, rules=rules)


@pytest.mark.parametrize(
    ("rules", "error", "says"),
    [
        (["reward < 0"], TypeError, "Expected rules as"),
        ({"mine": 3}, TypeError, "Expected a function of a step"),
        ({"orphan-reward": "reward"}, ValueError, "one of epviz's findings"),
        ({"mine": "rewards < 0"}, ValueError, "'mine' cannot be used.*Did you mean 'reward'"),
        ({"mine": lambda s: s.info["x"]}, ValueError, "mission, .*'scout', env step 0: KeyError"),
        ({"mine": lambda s: s.observation["pos"] > 0}, ValueError, "gives 2 values"),
    ],
)
def test_a_bad_rule_is_an_error(rules, error, says):
    with pytest.raises(error, match=says):
        epviz.check(mission(), rules=rules)


def test_the_command_line_takes_rules(tmp_path):
    epviz.save(mission(), tmp_path / "run.epv")
    result = check(tmp_path, "--json", "--rule", "loss: reward < -1", "--rule", "x: info.nope")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["findings"][0]["code"]) == (1, "loss")
    assert report["limits"][-1].endswith("No step has 'info/nope'.")
    for bad in ("reward < 0", "x: reward <"):
        assert check(tmp_path, "--rule", bad).exit_code == 2
