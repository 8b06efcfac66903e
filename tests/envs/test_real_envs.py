"""Recordings of real envs, against what the envs themselves say when the game is replayed."""

import importlib
import json
from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.envs import record
from epviz.envs.examples import Rescue, TicTacToe
from tests.envs.fakes import ScriptedRllib, actions, payments, violations

SCENARIOS = json.loads((Path(__file__).parents[1] / "data" / "scenarios.json").read_text())


def example(name):
    return importlib.import_module(f"pettingzoo.test.example_envs.generated_agents_{name}_v0")


AEC_GAMES = {
    "tictactoe": lambda: pettingzoo.make("aec", "classic/tictactoe-v3"),
    "connect four": lambda: pettingzoo.make("aec", "classic/connect_four-v3"),
    "rps": lambda: pettingzoo.make("aec", "classic/rps-v2"),
    "come and go": lambda: example("env").raw_env(max_cycles=25),
    "mask in info": lambda: example("env_action_mask_info").raw_env(max_cycles=10),
    "mask in observation": lambda: example("env_action_mask_obs").raw_env(max_cycles=10),
    "tuple ids": lambda: example("env_cust_agentid").raw_env(max_cycles=10),
    "from parallel": lambda: example("parallel").raw_env(),
}
PARALLEL_GAMES = {
    "rps": lambda: pettingzoo.make("parallel", "classic/rps-v2"),
    "come and go": lambda: example("parallel").parallel_env(),
    "tuple ids": lambda: example("parallel_cust_agentid").parallel_env(),
}


def without_empty(by_agent):
    return {agent: values for agent, values in by_agent.items() if values}


@pytest.mark.filterwarnings("error:The `.*_spaces` dictionary is deprecated")
@pytest.mark.parametrize("name", AEC_GAMES)
@pytest.mark.parametrize("seed", range(2))
def test_aec_game_matches_the_standard_loop(name, seed):
    (episode,) = record(AEC_GAMES[name](), seed=seed, max_steps=400)  # one game never ends

    env, to_play = AEC_GAMES[name](), actions(episode)
    reported, paid, endings, moves = defaultdict(list), defaultdict(list), {}, 0
    env.reset(seed=seed)
    no_legal_move = set()
    for agent in env.agent_iter():
        _, reward, terminated, truncated, _ = env.last()
        reported[agent].append(reward)
        if terminated or truncated:
            endings[agent] = (terminated, truncated)
            env.step(None)
            continue
        if moves == 400:
            break
        action = to_play[agent].pop(0)
        own, turn = episode.agent_episodes[agent], len(reported[agent]) - 1
        observation, info = own.get_observations(turn), own.get_infos(turn)
        mask = (observation if isinstance(observation, dict) else info).get("action_mask")
        if mask is not None and not mask[action]:
            assert not mask.any()
            no_legal_move.add(("bad-action-mask", agent))
        env.step(action)
        moves += 1
        for payee, amount in env.rewards.items():
            if amount:
                paid[payee].append((moves, amount))

    assert {violation[:2] for violation in violations(episode)} == no_legal_move
    assert episode.is_done == (not env.agents)
    assert len(episode) == moves
    assert without_empty(payments(episode)) == paid
    if episode.is_done:
        assert episode.get_return(include_hanging_rewards=True) == sum(map(sum, reported.values()))
    for agent, own in episode.agent_episodes.items():
        assert list(own.get_rewards()) == reported[agent][1:]
        assert (own.is_terminated, own.is_truncated) == endings.get(agent, (False, False))
        assert own.action_space == env.action_space(agent)
        assert own.observation_space == env.observation_space(agent)
    assert episode.agent_episodes.keys() == reported.keys()


@pytest.mark.parametrize("name", PARALLEL_GAMES)
def test_parallel_game_matches_the_standard_loop(name):
    (episode,) = record(PARALLEL_GAMES[name](), seed=1, max_steps=60)  # two games never end

    env, to_play = PARALLEL_GAMES[name](), actions(episode)
    paid, seen, steps = defaultdict(list), defaultdict(int), 0
    for agent in env.reset(seed=1)[0]:
        seen[agent] += 1
    while env.agents and steps < 60:
        observations, rewards, *_ = env.step({a: to_play[a].pop(0) for a in env.agents})
        steps += 1
        for agent in observations:
            seen[agent] += 1
            if rewards[agent]:
                paid[agent].append((steps, rewards[agent]))

    assert violations(episode) == []
    assert episode.is_done == (not env.agents)
    assert len(episode) == steps
    assert without_empty(payments(episode)) == paid
    assert {a: len(own) + 1 for a, own in episode.agent_episodes.items()} == seen
    assert all(hanging.reward for hanging in episode.hanging_begin.values())


def test_the_loser_is_paid_on_the_winning_move():
    (episode,) = record(AEC_GAMES["tictactoe"](), lambda obs: obs["action_mask"].argmax())
    assert actions(episode) == {"player_1": [0, 2, 4, 6], "player_2": [1, 3, 5]}
    assert payments(episode) == {"player_1": [(7, 1)], "player_2": [(7, -1)]}
    assert episode.is_terminated


def test_an_illegal_move_ends_the_game_as_pettingzoo_says():
    (episode,) = record(AEC_GAMES["tictactoe"](), lambda observation: 4)
    assert payments(episode) == {"player_1": [], "player_2": [(2, -1)]}
    assert episode.is_done
    assert violations(episode) == []


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_gymnasium_env_matches_the_standard_loop(name):
    (episode,) = record(gymnasium.make(name), seed=3)

    env = gymnasium.make(name)
    first, _ = env.reset(seed=3)
    observations, rewards, terminateds, truncateds, infos = zip(
        *map(env.step, episode.get_actions()), strict=True
    )
    assert isinstance(episode, SingleAgentEpisode)
    np.testing.assert_array_equal(episode.get_observations(), [first, *observations])
    assert list(episode.get_rewards()) == list(rewards)
    assert list(episode.get_infos())[1:] == list(infos)
    assert episode.is_done
    assert (episode.is_terminated, episode.is_truncated) == (terminateds[-1], truncateds[-1])
    assert episode.observation_space == env.observation_space
    assert episode.action_space == env.action_space
    assert violations(episode) == []


@pytest.mark.parametrize(
    ("module", "name", "config"),
    [
        ("", "MultiAgentCartPole", {"num_agents": 3}),
        ("", "MultiAgentNestedSpaceRepeatAfterMeEnv", {"num_agents": 2}),
        (".rock_paper_scissors", "RockPaperScissors", {}),
        (".tic_tac_toe", "TicTacToe", {}),
        (".two_step_game", "TwoStepGame", {}),
        (".guess_the_number_game", "GuessTheNumberGame", {}),
    ],
)
def test_rllib_example_env_keeps_all_that_was_paid(module, name, config):
    classes = importlib.import_module(f"ray.rllib.examples.envs.classes.multi_agent{module}")
    env, results = getattr(classes, name)(config), []
    real_step = env.step

    def step(actions):
        results.append(real_step(actions))
        return results[-1]

    env.step = step
    (episode,) = record(env, seed=0, max_steps=500)

    paid = defaultdict(list)
    for env_t, (_, rewards, *_) in enumerate(results, 1):
        for agent, reward in without_empty(rewards).items():
            paid[agent].append((env_t, reward))
    assert isinstance(episode, MultiAgentEpisode)
    assert len(episode) == len(results)
    assert episode.is_done
    assert without_empty(payments(episode)) == paid
    assert violations(episode) == []
    for agent, own in episode.agent_episodes.items():
        assert own.action_space == env.get_action_space(agent)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    scenario = SCENARIOS[name]
    steps = scenario["steps"]
    parts = ("observations", "rewards", "terminateds", "truncateds")
    env = ScriptedRllib((scenario["reset"], {}), *[(*map(s.get, parts), {}) for s in steps])
    (episode,) = record(env, lambda observation: 100 + observation)

    assert env.received == [step["actions"] for step in steps]
    assert len(episode) == len(steps)
    assert episode.is_done
    if "add_env_step_refuses_step" in scenario:
        findings = scenario["findings"]
        assert violations(episode) == [(f["code"], f["agent_id"], f["env_t"]) for f in findings]
    else:
        rewards = {a: list(own.get_rewards()) for a, own in episode.agent_episodes.items()}
        assert rewards == scenario["rewards_per_transition"]
        assert episode.get_return(include_hanging_rewards=True) == scenario["total_paid"]
        assert violations(episode) == []


@pytest.mark.parametrize("game", [TicTacToe(), Rescue(), Rescue(time_limit=2), Rescue(80)])
def test_built_in_games_keep_the_protocol_and_their_spaces(game):
    for episode in record(game, episodes=20, seed=0):
        assert episode.is_done
        assert violations(episode) == []
        for agent, own in episode.agent_episodes.items():
            assert all(map(game.observation_spaces[agent].contains, own.get_observations()))


def test_built_in_tictactoe_agrees_with_pettingzoo():
    def play(moves):
        remaining = iter(moves)
        return lambda observation: next(remaining)

    for ours in record(TicTacToe(), episodes=30, seed=0):
        by_player = actions(ours)
        moves = [by_player["xo"[t % 2]][t // 2] for t in range(len(ours))]
        (theirs,) = record(AEC_GAMES["tictactoe"](), play(moves))
        assert len(theirs) == len(ours)
        assert list(payments(theirs).values()) == list(payments(ours).values())


def test_the_medic_is_paid_before_it_joins():
    (episode,) = record(Rescue(), seed=0, agent_to_module_mapping_fn=Rescue.module_for)
    assert payments(episode)["medic"][0] == (2, 0.5)
    assert episode.hanging_begin["medic"].reward == 0.5
    assert [episode.module_for(agent) for agent in ("scout", "medic")] == ["fast", "slow"]
