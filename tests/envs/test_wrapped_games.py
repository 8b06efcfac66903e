"""PettingZoo's wrappers that change what a step or an episode is, against the bare game."""

import pettingzoo
import pytest
from pettingzoo.utils import BaseParallelWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from pettingzoo.utils.wrappers import MultiEpisodeEnv, MultiEpisodeParallelEnv

import epviz
from epviz.testing import assert_episodes_equal, assert_keeps_protocol
from tests.envs.fakes import ScriptedAec, payments, violations
from tests.envs.test_broken_envs import MOVES


def tic_tac_toe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


@pytest.mark.parametrize("episodes", [1, 3, 4])
def test_each_game_of_an_env_that_restarts_itself_is_an_episode(episodes):
    env, seeds = MultiEpisodeEnv(tic_tac_toe(), 3), []
    reset = env.reset
    env.reset = lambda seed: seeds.append(seed) or reset(seed)
    games = epviz.record(env, episodes=episodes, seed=5)
    assert_episodes_equal(games, epviz.record(tic_tac_toe(), episodes=episodes, seed=5))
    assert epviz.check(games) == []
    assert seeds == ([5, 8] if episodes == 4 else [5])


def test_a_game_that_is_cut_short_is_followed_by_a_reset():
    games = epviz.record(MultiEpisodeEnv(tic_tac_toe(), 3), episodes=2, max_steps=2, seed=0)
    assert_episodes_equal(games, epviz.record(tic_tac_toe(), episodes=2, max_steps=2, seed=0))


def test_parallel_games_in_a_row_are_the_one_episode_that_the_wrapper_shows():
    env = MultiEpisodeParallelEnv(pettingzoo.make("parallel", "classic/rps-v2", max_cycles=2), 3)
    (episode,) = epviz.record(env, seed=0)
    assert (len(episode), episode.is_truncated, epviz.check(episode)) == (6, True, [])


@pytest.mark.parametrize("outer", [lambda env: env, BaseParallelWrapper])
@pytest.mark.parametrize("policy", [None, lambda observation: 0])
def test_a_turn_based_parallel_game_has_one_agent_step_for_each_move(outer, policy):
    env = outer(turn_based_aec_to_parallel(tic_tac_toe()))
    games = epviz.record(env, policy, episodes=3, seed=0)
    bare_games = epviz.record(tic_tac_toe(), policy, episodes=3, seed=0)
    for game, bare in zip(games, bare_games, strict=True):
        assert game.agent_steps() == len(game) == len(bare)
        assert (payments(game), violations(game)) == (payments(bare), [])
        # The wrapper takes the final observations before it retires anyone, so their masks differ.
        differences = [d for d in epviz.diff(game, bare) if "info" not in str(d)]
        assert {(d.env_t, d.leaf) for d in differences} <= {(len(game), "obs/action_mask")}
    assert_keeps_protocol(env, policy)


def test_a_turn_based_parallel_game_that_restarts_itself():
    games = epviz.record(
        turn_based_aec_to_parallel(MultiEpisodeEnv(tic_tac_toe(), 3)), episodes=4, seed=0
    )
    bare = epviz.record(turn_based_aec_to_parallel(tic_tac_toe()), episodes=4, seed=0)
    assert list(map(payments, games)) == list(map(payments, bare))
    assert epviz.check(games) == []


def test_a_turn_based_parallel_game_whose_agents_end_one_by_one():
    game = ScriptedAec(*MOVES)
    game.metadata, game.render_mode = {}, None
    (bare,) = epviz.record(game, seed=0)
    (episode,) = epviz.record(turn_based_aec_to_parallel(game), seed=0)
    assert (payments(episode), violations(episode)) == (payments(bare), [])
    assert [d for d in epviz.diff(episode, bare) if "info" not in str(d)] == []
