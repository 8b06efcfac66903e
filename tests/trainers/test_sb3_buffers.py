"""Stable-Baselines3's buffers after real trainings, against a log of what the envs did."""

import numpy as np
import pytest
import tree
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

import epviz
from epviz.rollouts.places import place_of
from epviz.sources import chunks_of, episodes_of
from tests.debugger.support import Page
from tests.trainers.sb3_runs import model_of, vec_env

LEAN = {
    "optimize_memory_usage": True,
    "replay_buffer_kwargs": {"handle_timeout_termination": False},
}


def pieces(source):
    return [chunks_of(source, at)[0] for at in range(len(episodes_of(source)))]


def logged_steps(model, env):
    """Each step of one env: its observation, action, reward, next observation and ending."""
    return [
        (log["obs"][t], log["act"][t], log["rew"][t], log["obs"][t + 1], log["end"] * is_last)
        for log in model.env.unwrapped.envs[env].played
        for t in range(len(log["act"]))
        for is_last in [t == len(log["act"]) - 1 and any(log["end"])]
    ]


def assert_equal(ours, true):
    for a, b in zip(tree.flatten(ours), tree.flatten(true), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "name", "envs"),
    [(PPO, "cart", 3), (A2C, "cart", 1), (PPO, "lake", 2), (PPO, "dict", 2), (A2C, "narrow", 2)],
)
def test_a_rollout_buffer_has_the_last_steps_that_were_played(kind, name, envs):
    model = model_of(kind, vec_env(name, envs)).learn(2 * 48 * envs)
    space = model.action_space
    assert model.rollout_buffer.generator_ready
    for source in model, model.rollout_buffer:
        found = pieces(source)
        assert sum(map(len, found)) == 48 * envs
        for piece in found:
            place = place_of(piece)
            true = logged_steps(model, place.env)[48 + place.first_row :][: len(piece)]
            for t, (observation, action, reward, _, end) in enumerate(true):
                assert_equal(piece.get_observations(t), observation)
                stored = piece.get_actions(t)
                is_box = isinstance(space, spaces.Box)
                assert_equal(stored.clip(space.low, space.high) if is_box else stored, action)
                assert np.asarray(stored).dtype == space.dtype
                if end != (False, True):  # There it includes the last value.
                    assert piece.get_rewards(t) == pytest.approx(reward)
            is_open = place.first_row + len(piece) == 48 and source is not model
            assert piece.is_done == (bool(true[-1][-1]) and not is_open)
            assert place.final_seen == (not piece.is_done and not is_open)
            assert not place.ending_known
            if place.final_seen:
                assert_equal(piece.get_observations(-1), true[-1][3])
        assert epviz.check(source) == []


@pytest.mark.parametrize(
    ("kind", "name", "steps", "options"),
    [
        (DQN, "cart", 64, {}),
        (DQN, "cart", 160, {}),
        (DQN, "lake", 160, {"n_steps": 3}),
        (DQN, "cart", 160, LEAN),
        (DQN, "cart", 64, LEAN),
        (DQN, "goals", 160, {"replay_buffer_class": HerReplayBuffer}),
        (SAC, "pendulum", 160, {}),
    ],
)
def test_a_replay_buffer_has_the_last_steps_that_were_played(kind, name, steps, options):
    model = model_of(kind, vec_env(name), **options).learn(steps)
    rows = min(steps // 2, 48 - (options is LEAN))
    found = pieces(model.replay_buffer)
    assert sum(map(len, found)) == 2 * rows
    for piece in found:
        place = place_of(piece)
        true = logged_steps(model, place.env)[place.first_row - rows :][: len(piece)]
        for t, (observation, action, reward, _, _) in enumerate(true):
            assert_equal(piece.get_observations(t), observation)
            assert_equal(piece.get_actions(t), action / 2 if kind is SAC else action)
            assert piece.get_rewards(t) == pytest.approx(reward)
        *_, final, end = true[-1]
        assert piece.is_done == bool(end)
        assert place.ending_known == (options is not LEAN)
        assert place.final_seen == (options is not LEAN or not end)
        if place.final_seen:
            assert_equal(piece.get_observations(-1), final)
        if end and place.ending_known:
            assert piece.is_terminated == end[0]
    assert epviz.check(model) == epviz.check(model.replay_buffer) == []


def test_the_table_has_the_buffers_numbers_and_claims_no_training():
    model = model_of(PPO, vec_env("cart")).learn(96)
    buffer, rows = model.rollout_buffer, epviz.table(model, per="step")
    names = {"value": "values", "logp": "log_probs", "advantage": "advantages"}
    for column, name in {**names, "value_target": "returns"}.items():
        np.testing.assert_array_equal(rows[column].to_numpy(float), getattr(buffer, name).ravel())
    assert rows["trained"].isna().all()


def test_an_ending_that_is_not_known_is_never_called_a_termination():
    model = model_of(PPO, vec_env("cart")).learn(96)
    rows = epviz.table(model, per="step")
    assert rows["terminated"].isna().sum() == sum(piece.is_done for piece in pieces(model)) > 0
    assert not rows["terminated"].any()
    d = epviz.show(model)
    d.episode = 0
    d.cursor = "agent", len(d.chunks[0])
    assert "is done here" in Page(d, "Step").text
    marks = {trace.name for trace in epviz.timeline(d.chunks).data if len(trace.x)}
    assert marks & {"terminated", "truncated", "ended"} == {"ended"}


def test_a_buffer_is_read_while_it_fills_and_before_the_update():
    seen = {}

    class Look(BaseCallback):
        def _on_step(self):
            if self.n_calls == 21:
                seen["partly"] = epviz.table(self.model, per="step")
            return True

        def _on_rollout_end(self):
            seen["full"] = epviz.table(self.model, per="step")

    model = model_of(PPO, vec_env("cart")).learn(96, Look())
    assert len(seen["partly"]) == 2 * 20
    assert seen["partly"]["value"].notna().all()
    assert seen["partly"]["advantage"].isna().all()
    assert seen["full"].equals(epviz.table(model, per="step"))


def test_a_second_learn_starts_new_episodes_in_a_replay_buffer():
    model = model_of(DQN, vec_env("cart", 1)).learn(8).learn(8)
    assert [(len(piece), piece.is_done) for piece in pieces(model)] == [(8, False)] * 2


@pytest.mark.parametrize(("led_to", "seen"), [(np.nan, np.nan), (np.nan, 0), (0, np.nan)])
def test_in_a_replay_buffer_nan_follows_only_from_nan(led_to, seen):
    model = model_of(DQN, vec_env("cart", 1)).learn(8)
    buffer = model.replay_buffer
    buffer.next_observations[2, 0, 0], buffer.observations[3, 0, 0] = led_to, seen
    lengths = [8] if np.isnan([led_to, seen]).all() else [3, 5]
    assert list(map(len, pieces(model))) == lengths


def test_an_empty_buffer_says_so():
    with pytest.raises(ValueError, match="this PPO holds none"):
        epviz.check(model_of(PPO, vec_env("cart")))
