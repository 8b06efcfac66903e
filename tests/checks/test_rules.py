"""Users' own rules, in `check`, `assert_clean` and the command line."""

import enum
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


Mood = enum.Enum("Mood", {"CALM": 1, "WILD": 2})


def odd_game():
    """Two steps. Only the last info, which no step has as `info`, has "score"."""
    game, grid = epviz.SingleAgentEpisode(), np.arange(6, dtype=np.uint8).reshape(2, 3)
    views = [
        {"hp": np.uint8(hp), "grid": grid * hp, "name": "x", "pos": np.float32([hp, 0.1])}
        for hp in (3, 9, 1)
    ]
    first = {"goal": None, "hits": [], "on": True, "class": 1, "mood": Mood.CALM, "cell": (1, 2)}
    second = {"goal": 2, "hits": [1, 5], "on": False, "loss/total": 4, "µ": 1, "mood": Mood.WILD}
    game.add_env_reset(views[0], first)
    game.add_env_step(views[1], {"x": 0}, -1.0, second)
    game.add_env_step(views[2], {"x": 2}, 1.0, {"score": 7})
    return game


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("obs.hp - 5 < 0", [0]),
        ("max(obs.grid * 10) == 450", [1]),
        ("info.on + info.on == 2", [0]),
        ("sum(obs.grid[:, 1]) == 15", [0]),
        ("obs.grid[1, action.x - 1] == 36", [1]),
        ("sum(obs.grid[:, action.x]) == 63", [1]),
        ("action/x == 2", [1]),
        ("info.goal < 5", [1]),
        ("abs(info.goal) + 1 > 0", [1]),
        ("None == info.goal", [0]),
        ("info.goal in [None, 7]", [0]),
        ("info.class not in [5]", [0]),
        ("1 in [info.class]", [0]),
        ("max(info.hits) > 0", [1]),
        ("not any(info.hits > 4)", [0]),
        ("max(abs(obs)) == 45 and not isnan(obs)", [1]),
        ("all(obs.pos == [3, 0.1])", [0]),
        ("obs.pos in [[9, 0.1]]", [1]),
        ("info.cell == (1, 2)", [0]),
        ("info.mood == 'CALM'", [0]),
        ("info.mood in [2]", [1]),
        ("info/loss/total == 4", [1]),
        ("info.µ == 1", [1]),
        ("\ufeffreward <\xa00", [0]),
        ("reward < 0 and info.µ == 1", []),  # A step has it, though `and` never gets there.
    ],
)
def test_text_means_what_it_reads_as_for_odd_values(text, steps):
    assert [t for _, t in matches(odd_game(), text)] == steps


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("reward > 9 and info.nope", r"No step has 'info/nope'\.$"),
        ("info.score > 0", "No step has 'info/score'. Some have 'next_info/score'"),
    ],
)
def test_a_name_is_sought_in_every_step(text, says):
    with pytest.warns(UserWarning, match=says):
        assert matches(odd_game(), text) == []


def test_an_agent_that_ends_while_it_waits_has_not_ended_after_the_step_before():
    class Env:
        possible_agents = ("a", "b")

        def reset(self, *, seed=None, options=None):
            self.views = [{"a": 2}, {"a": 1, "b": 1}]
            return {"a": 0, "b": 0}, {}

        def step(self, actions):
            views = self.views.pop()
            return views, {"a": 0, "b": 0}, {"__all__": False}, {"__all__": not self.views}, {}

    game = epviz.record(Env(), lambda observation: 0)
    assert matches(game, "truncated") == [("a", 1)]
    steps = epviz.table(game, "step")
    assert steps[steps.truncated].agent_id.tolist() == ["a"]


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
        ({"mine": "reward < 0,5"}, ValueError, "Write numbers as 0.5"),
        ({"mine": "agent_id == scout"}, ValueError, "write 'scout' with the quotes"),
        ({"mine": "reward == nan"}, ValueError, "Write isnan"),
        ({"mine": lambda s: s.info["x"]}, ValueError, "mission, .*'scout', env step 0: KeyError"),
        ({"mine": lambda s: s.observation["pos"] > 0}, ValueError, "gives 2 values"),
    ],
)
def test_a_bad_rule_is_an_error(rules, error, says):
    with pytest.raises(error, match=says):
        epviz.check(mission(), rules=rules)


def test_the_command_line_takes_rules(tmp_path):
    epviz.save(mission(), tmp_path / "run.epv")
    result = check(tmp_path, "--json", "--rule", "loss: reward < -1", "--rule", "x.y: info.nope")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["findings"][0]["code"]) == (1, "loss")
    assert report["limits"][-1].endswith("No step has 'info/nope'.")
    for bad in ("reward < 0", "x: reward <"):
        assert check(tmp_path, "--rule", bad).exit_code == 2
