"""`epviz.table` against the episodes' own getters."""

import random

import gymnasium
import numpy as np
import pandas as pd
import pytest

import epviz
from epviz.envs.examples import Rescue, TicTacToe
from epviz.tables import frames, tabling
from tests.checks.support import SCENARIOS, sampled
from tests.drawing.games import mission, solo

PER = "episode", "agent", "step"
FACTS = ["episode_id", "trial", "iteration", "length", "total_reward", "ending"]
FACTS += ["errors", "warnings"]
ALWAYS = {
    "episode": FACTS,
    "agent": [*FACTS, "agent_id", "module_id"],
    "step": [
        *("episode_id", "agent_id", "module_id", "env_t", "agent_t", "action", "reward", "logp"),
        *("entropy", "value", "advantage", "value_target", "trained"),
    ],
}


@pytest.mark.parametrize("per", PER)
def test_the_fixed_columns_are_there_even_with_no_row(per):
    empty, full = epviz.table([], per), epviz.table(mission(), per)
    assert len(empty) == 0
    assert set(ALWAYS[per]) <= set(empty) <= set(full)


def test_an_episode_has_each_sides_return_and_its_findings():
    (row,) = epviz.table(mission()).to_dict("records")
    assert (row["length"], row["total_reward"], row["ending"]) == (14, 9, "truncated")
    assert [row[f"return/{agent}"] for agent in ("scout", "carrier", "medic")] == [4, 5.5, -0.5]
    assert (row["errors"], row["warnings"], row["findings"]) == (0, 1, "orphan-reward")
    assert pd.isna(row["trial"]) and pd.isna(row["iteration"])


def test_an_agent_has_its_own_length_ending_and_infos():
    agents = epviz.table(mission(), "agent").set_index("agent_id")
    columns = ["module_id", "length", "ending", "warnings", "last_info/clock", "outputs/vf"]
    assert agents.loc["medic", columns].tolist() == ["slow", 4, "terminated", 1, 10, 5.5]
    assert agents.loc["scout", columns].tolist() == ["fast", 14, "truncated", 0, 14, 6.75]


def test_a_step_has_what_was_seen_done_and_then_paid():
    steps = epviz.table(mission(), "step", observations="pos")
    assert steps.env_t.is_monotonic_increasing
    carrier = steps[steps.agent_id == "carrier"]
    assert carrier.env_t.tolist() == carrier["observation/pos/0"].tolist() == [0, 2, 5, 9, 12]
    assert carrier.action.tolist() == [0, 2, 0, 4, 2]
    assert carrier.reward.tolist() == [1, 0, 2.5, 0, 2]
    assert carrier["info/clock"].tolist() == [pd.NA, 2, 5, 9, 12]
    assert carrier["outputs/vf"].tolist() == [0.25, 2.25, 5.25, 9.25, 12.25]
    assert carrier.truncated.tolist() == [False] * 4 + [True]
    assert steps[steps.terminated][["agent_id", "env_t"]].values.tolist() == [["medic", 8]]
    assert steps[["logp", "advantage", "trained"]].isna().all(axis=None)


@pytest.mark.parametrize("seed", range(6))
def test_tables_are_the_same_however_episodes_are_cut_stored_or_batched(
    seed, tmp_path, monkeypatch
):
    rng = random.Random(seed)
    games = epviz.record((Rescue, TicTacToe)[seed % 2](), episodes=4, seed=seed)
    whole = {per: epviz.table(games, per, observations=per == "step") for per in PER}
    for game in games:
        for agent, rewards in game.get_rewards(env_steps=False).items():
            rows = whole["step"].query("episode_id == @game.id_ and agent_id == @agent")
            assert rows.reward.tolist() == list(rewards)
            assert rows.action.tolist() == list(game.agent_episodes[agent].get_actions())
    chunks = [part for game in games for part in game.split(rng.randrange(1, len(game)))]
    epviz.save(chunks, tmp_path / "run.epv")
    on_torch = [chunk.to("cpu") for chunk in epviz.load(tmp_path / "run.epv")]
    monkeypatch.setattr(tabling, "BATCH_CELLS", 20)
    for source in (chunks, tmp_path / "run.epv", on_torch):
        for per in PER:
            found = epviz.table(source, per, observations=per == "step")
            pd.testing.assert_frame_equal(found, whole[per], check_like=True)


def test_a_step_that_two_slices_lose_or_both_hold_is_one_row():
    game, whole = mission(), epviz.table(mission(), "step")
    for parts in ([game[:7], game[7:]], [game[:9], game[5:]], [game, game]):
        pd.testing.assert_frame_equal(epviz.table(parts, "step"), whole)


def test_a_capture_gives_the_true_steps_with_their_log_probabilities(tmp_path):
    chunks = sampled(SCENARIOS["turns"], 100, tmp_path)
    steps = epviz.table(tmp_path, "step")
    for agent, life in chunks[0].agent_episodes.items():
        rows = steps[(steps.episode_id == chunks[0].id_) & (steps.agent_id == agent)]
        assert rows.logp.tolist() == life.get_extra_model_outputs("action_logp").tolist()


def test_a_nested_action_is_whole_and_also_has_a_column_for_each_number():
    action = {"move": np.array([0.5, -1], np.float32), "fire": np.int64(1)}
    (row,) = epviz.table(solo(0, 1, action=action), "step").to_dict("records")
    assert row["action"]["fire"] == row["action/fire"] == 1
    assert row["action"]["move"].tolist() == [row["action/move/0"], row["action/move/1"]]


def test_odd_values_keep_their_rows():
    ragged = solo(np.zeros(2), np.ones(3), np.ones(1), info={"note": "\ud800", "big": 10**30})
    mixed = solo("a", None, 3, info={"note": 2, "big": object(), 7: np.float32(0.5)})
    steps = epviz.table([ragged, mixed], "step", observations=True)
    assert [np.shape(value) for value in steps.observation[:2]] == [(2,), (3,)]
    assert steps.observation[2:].tolist() == ["a", None]
    assert steps["info/note"].tolist() == ["\ud800", "\ud800", 2, 2]
    assert steps["info/big"].tolist() == [10**30, 10**30, None, None]
    assert steps["info/7"].tolist()[2:] == [0.5, 0.5]
    assert epviz.table([ragged, mixed]).length.tolist() == [2, 2]


def test_columns_beyond_the_limit_are_named(monkeypatch):
    monkeypatch.setattr(frames, "MAX_EXTRA", 1)
    with pytest.warns(UserWarning, match="left out, such as 'info/b'"):
        steps = epviz.table(solo(0, 1, info={"a": 1, "b": 2}), "step")
    assert "info/a" in steps and "info/b" not in steps


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"per": "steps"}, "Expected 'episode', 'agent' or 'step'"),
        ({"observations": True}, "Only a table of steps"),
        ({"per": "step", "observations": ["po"]}, "No observation has the leaf 'po'.*'pos'"),
    ],
)
def test_bad_arguments(arguments, says):
    with pytest.raises(ValueError, match=says):
        epviz.table(mission(), **arguments)


@pytest.mark.parametrize("per", PER)
def test_no_key_of_a_wide_info_is_dropped_without_a_warning(per):
    def wide(keys):
        return solo(0, 1, info={f"k{at}": at for at in range(keys)})

    assert epviz.table(wide(100), per)["info/k99"].tolist() == [99]
    with pytest.warns(UserWarning, match="were left out"):
        epviz.table(wide(1000), per)


def test_any_leaf_of_a_wide_observation_can_be_asked_for():
    game = solo(*[{at: at for at in range(300)}] * 2)
    assert epviz.table(game, "step", observations=299)["observation/299"].tolist() == [299]


@pytest.mark.parametrize("per", ["episode", "agent", "step"])
def test_an_integer_that_no_float_holds_is_text_with_all_its_digits(per):
    episode, infos = epviz.MultiAgentEpisode(), {"a": {"hash": 10**400}}
    episode.add_env_reset(observations={"a": 0}, infos=infos)
    episode.add_env_step({"a": 1}, {"a": 0}, {"a": 1.0}, infos=infos)
    (cell,) = epviz.table(episode, per).filter(like="info/hash").iloc[0]
    assert int(cell, 16) == 10**400


@pytest.mark.filterwarnings("ignore:epviz capture has stopped")
def test_a_table_counts_the_stops_of_a_capture_that_it_does_not_spell_out(tmp_path):
    for _ in range(5):
        env = epviz.capture(gymnasium.make("CartPole-v1"), tmp_path, max_bytes=12_000)
        epviz.record(env, episodes=1, seed=0)
        env.flush()
        epviz.record(env, episodes=20, seed=1)
        env.close()
    with pytest.warns(UserWarning, match="stopped") as caught:
        epviz.table(tmp_path)
    stops = [f for f in epviz.check(tmp_path) if f.code == "capture-stopped"]
    assert len(stops) == 5
    assert str(caught[-1].message) == "The capture stopped 2 more times. `check` lists all."


@pytest.mark.parametrize("opened", [str, epviz.load])
def test_captures_in_several_folders_are_trials_of_their_own(tmp_path, opened):
    """Pooled with the healthy run, the blind one's observations would not be constant."""

    def capture(name, change):
        env = gymnasium.make("CartPole-v1")
        env = gymnasium.wrappers.TransformObservation(env, change, env.observation_space)
        env = epviz.capture(env, tmp_path / name)
        epviz.record(env, episodes=30, seed=0)
        env.close()

    capture("blind", np.zeros_like)
    assert epviz.table(opened(tmp_path))["trial"].isna().all()
    capture("healthy", np.copy)
    (finding,) = epviz.check(opened(tmp_path))
    assert finding.code == "constant-observation"
    assert finding.message.startswith("In trial blind: ")
    for per in PER:
        assert set(epviz.table(opened(tmp_path), per)["trial"]) == {"blind", "healthy"}
