"""Healthy runs give no errors, and the ledger agrees with the env and with RLlib."""

from collections import Counter

import gymnasium as gym
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pettingzoo.classic import connect_four_v3, rps_v2, tictactoe_v3
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

import epviz
from epviz.checks import ledger
from epviz.checks.ledger import Fate
from epviz.checks.suite import check_episode
from epviz.envs.examples import TicTacToe
from epviz.rllib import capture
from epviz.sources import episodes_of
from tests.checks.support import DATA, errors, found
from tests.rllib.games import RLlibEpisode
from tests.rllib.test_capture import runner_of, tic_tac_toe_config
from tests.scripts import TEXT_IDS, Ledger, plain, play, play_chunks, scripts

FILES = sorted(
    path
    for path in (DATA / "rllib").iterdir()
    if not path.name.endswith("expected.json") and "lost_reward" not in path.name
)


def own_modules(script):
    return {"agent_module_ids": {agent: str(agent) for agent in script.agents}}


@settings(max_examples=100)
@given(scripts(), st.data())
def test_healthy_scripts_give_no_errors_and_the_totals_add_up(script, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, max(len(script) - 1, 0)), max_size=3)))
    lookback, paid = data.draw(st.integers(0, 3)), Ledger(script).paid
    whole = play(script, **own_modules(script))
    live = play_chunks(script, cuts=cuts, lookback=lookback, **own_modules(script))
    for chunks in ([whole], live, whole.split(cuts, lookback)):
        start = data.draw(st.integers(0, len(chunks) - 1))
        stop = data.draw(st.integers(start + 1, len(chunks)))
        assert errors(chunks) == errors(chunks[start:stop]) == []
        assert [
            f for f in check_episode([whole], chunks[start:stop]) if f not in found(whole)
        ] == []
        for agent in script.agents:
            for account in (ledger.account(agent, chunks), ledger.account(agent, chunks, [whole])):
                events = dict(zip(account.env_t.tolist(), account.amount.tolist(), strict=True))
                assert events == {t: reward for t, reward in paid[agent].items() if reward}
                assert sum(map(account.total, Fate)) == sum(paid[agent].values())
                trained = sum(t.reward for t in Ledger(script).transitions(agent))
                assert account.total(Fate.HANDED_ON) == trained
    assert errors(whole[cuts[0] if cuts else 0 :]) == []


@settings(max_examples=200)
@given(
    scripts(ids=TEXT_IDS, max_agents=3, min_steps=3, late_actions=False, early_rewards=False),
    st.data(),
)
def test_what_is_lost_is_what_rllibs_chunks_lack(script, data):
    assume(len(script) > 1)
    cuts = data.draw(st.sets(st.integers(1, len(script) - 1), min_size=1, max_size=3))
    lookback = data.draw(st.integers(0, 2))
    try:
        theirs = play_chunks(script, RLlibEpisode, cuts=cuts, lookback=lookback)
    except Exception:  # RLlib refuses some healthy scripts once they are cut.
        assume(False)
    held = {agent: [] for agent in script.agents}
    for chunk in theirs:
        for agent, part in list(chunk.agent_episodes.items()):
            held[agent] += plain(part.get_actions())
            if not len(part):
                del chunk.agent_episodes[agent]  # As its runners do.
    chunks, truth = episodes_of(theirs)[0], [play(script)]
    for agent in script.agents:
        complete = Ledger(script).transitions(agent)
        lacking = {t.env_t: t.reward for t in complete if t.action not in held[agent]}
        lost, account = Counter(), ledger.account(agent, chunks, truth)
        for action_t, amount, fate in zip(
            account.action_t, account.amount, account.fate, strict=True
        ):
            lost[action_t] += amount * (fate == Fate.LOST)
        assert [lost[t.env_t] for t in complete] == [lacking.get(t.env_t, 0) for t in complete]
        for findings in (check_episode(truth, chunks), check_episode(chunks)):
            own = [f for f in findings if (f.code, f.agent_id) == ("lost-transition", agent)]
            named = {env_t for finding in own for env_t in finding.env_ts}
            assert named & {t.env_t for t in complete} == set(lacking)
            assert not lookback or named == set(lacking)
            assert all(("horizon" if "lookback" in f.message else "final") in f.fix for f in own)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_rllibs_files(path):
    assert errors(path) == found(path, "out-of-space") == []


@pytest.mark.parametrize(
    "make",
    [
        tictactoe_v3.env,
        connect_four_v3.env,
        rps_v2.env,
        rps_v2.parallel_env,
        TicTacToe,
        lambda: gym.make("CartPole-v1"),
        lambda: gym.make("Pendulum-v1"),
        lambda: gym.make("Blackjack-v1"),
    ],
)
def test_recorded_envs(make):
    assert found(epviz.record(make(), episodes=3, max_steps=30, seed=0)) == []


def gymnasium_config(name, **model):
    config = PPOConfig().environment(name).debugging(seed=0)
    return config.rl_module(model_config={"fcnet_hiddens": [4], "lstm_cell_size": 4, **model})


CONFIGS = {
    "CartPole": lambda: gymnasium_config("CartPole-v1"),
    "rescaled actions": lambda: gymnasium_config("Pendulum-v1"),
    "LSTM": lambda: gymnasium_config("CartPole-v1", use_lstm=True),
    "flattened": lambda: gymnasium_config("FrozenLake-v1").env_runners(
        env_to_module_connector=lambda *_: FlattenObservations()
    ),
    "TicTacToe": lambda: tic_tac_toe_config().env_runners(batch_mode="complete_episodes"),
    "TicTacToe flattened": lambda: CONFIGS["TicTacToe"]().env_runners(
        env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True)
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_captured_runs(tmp_path, name):
    config = CONFIGS[name]().env_runners(rollout_fragment_length=7)
    if config.batch_mode == "truncate_episodes":  # Whole episodes from several envs cost steps.
        config.env_runners(num_envs_per_env_runner=2)
    runner = runner_of(capture(config, tmp_path, model_inputs=True))
    chunks = [chunk for _ in range(5) for chunk in runner.sample()]
    for source in (tmp_path, chunks):
        assert [f for f in found(source) if f.code != "time-map" or f.severity == "error"] == []
