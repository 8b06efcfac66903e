"""`record(until=...)`, which stops as the live debugger does."""

import numpy as np
import pytest

import epviz
from epviz.checks.rules import RuleError
from epviz.engine.view import ChunkView
from epviz.envs.examples import Rescue
from epviz.live.game import Game
from tests.live.envs import KINDS, Walk, connect_four


@pytest.mark.parametrize("kind", KINDS)
def test_a_live_rule_sees_the_steps_that_check_sees_each_once(kind):
    def noting(into):
        names = "agent_id", "module_id", "env_t", "agent_t", "reward", "terminated", "truncated"
        return lambda step: into.append(tuple(getattr(step, name) for name in names))

    live, later = [], []
    with pytest.warns(UserWarning, match="No breakpoint was hit in 3 episodes"):
        episodes = epviz.record(KINDS[kind](), seed=1, episodes=3, until=noting(live))
    epviz.check(episodes, rules={"mine": noting(later)})
    assert live and sorted(live) == sorted(later)


def test_it_goes_on_through_episodes_and_stops_at_the_first_hit():
    def rule(step):
        return step.observation[0] > 21

    *before, last = epviz.record(Walk(), seed=0, until=rule)
    assert before and all(e.is_done and max(e.get_observations()[:-1]) <= 21 for e in before)
    assert last.get_observations(-2) > 21 >= last.get_observations(-3)
    game = Game(Walk(), seed=0, break_when="obs[0] > 21")
    game.run()
    assert (game.number, len(game.earlier), game.seed) == (len(before),) * 3
    assert game.halt[1:] == ("agent", len(last) - 1, None)


def test_a_rule_waits_for_the_agents_next_turn():
    game = Game(connect_four(), seed=0, break_when="env_t == 2")
    assert game.run() == 4
    assert game.halt[1:3] == ("player_0", 2)


def test_env_steps_rewards_and_ends_stop_where_they_happen():
    for seed in range(5):
        (whole,) = epviz.record(Rescue(), seed=seed)
        lives = ChunkView(whole).agents.values()
        paid = {t for life in lives for t in life.payments.env_t[life.payments.amounts != 0]}
        ended = {life.end.env_t for life in lives if life.end}
        for when, expected in (("reward", paid), ("end", ended), ([3, "5"], {3, 5})):
            game, stops = Game(Rescue(), seed=seed, break_when=when), []
            while game.can_step:
                game.step()
                stops += [game.halt.env_t] if game.halt else []
            assert stops == sorted(expected)
    assert [len(episode) for episode in epviz.record(Walk(), until=0)] == [0]


@pytest.mark.parametrize("when", ["finding", "masked-action"])
def test_it_plays_until_an_illegal_move(when):
    (episode,) = epviz.record(connect_four(), lambda observation: 3, until=when)
    assert len(episode) == 7
    assert [finding.code for finding in epviz.check(episode)] == ["masked-action"]


def test_a_finding_stops_at_each_occurrence_and_not_for_earlier_ones():
    class Flaky(Walk):
        def step(self, action):
            place, *rest = super().step(action)
            return place * np.float32("nan" if self.t in (3, 37, 38, 71) else 1), *rest

    game = Game(Flaky(length=90), seed=0)
    game.run(5)
    game.breakpoints += Game(Walk(), break_when="finding").breakpoints
    for env_t in (37, 38, 71):
        game.run()
        assert (game.number, game.env_t, game.halt.env_t) == (0, env_t, env_t)


def test_a_search_gives_up_and_names_what_no_step_had(monkeypatch):
    monkeypatch.setattr("epviz.live.game.MAX_EPISODES", 4)
    game = Game(Walk(), break_when="info.reset > 9")
    assert game.run() == 4 * 12
    assert "No breakpoint was hit in 4 episodes" in game.halt.words
    assert "info/reset" in game.halt.words.split(").")[1]
    assert game.run() == 4 * 12


@pytest.mark.parametrize(
    ("when", "message"),
    [(-1, "0 or more"), (1.5, "got float"), (True, "got bool"), ("policy-collapsed", "whole run")],
)
def test_a_bad_breakpoint_is_refused_before_the_env_is_touched(when, message):
    env = Walk()
    with pytest.raises((TypeError, ValueError), match=message):
        epviz.record(env, until=when)
    assert env.resets == 0


def test_a_rule_that_raises_loses_nothing():
    def rule(step):
        return 1 / (3 - step.env_t) < 0

    with pytest.raises(RuleError, match="env step 3") as caught:
        epviz.record(Walk(), until=rule)
    assert len(caught.value.epviz_episodes[0]) == 4
    game = Game(Walk(), break_when=rule)
    game.run()
    assert isinstance(game.halt.error, RuleError) and game.env_t == 4 and game.can_step


@pytest.mark.parametrize("typed", ["masked_action", "masked-actoin", "Masked-Action"])
def test_a_misspelt_code_is_not_taken_for_a_rule(typed):
    with pytest.raises(ValueError, match="Did you mean 'masked-action'"):
        Game(Walk(), break_when=typed)
