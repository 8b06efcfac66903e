"""What envs return from `render`, and what is said to those that return nothing."""

import io
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4
from pettingzoo.classic import connect_four_v3, rps_v2
from PIL import Image

import epviz
from epviz.envs.rendering import Camera, frame_of, take_frame, why_no_frames
from epviz.live.game import Game

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
RGBA, GREY = np.dstack([RGB, RGB[..., 0]]), RGB[..., 0]


@pytest.mark.parametrize(
    ("drawn", "kept"),
    [
        (RGB, RGB),
        (RGBA, RGBA),
        (GREY, GREY),
        (GREY[..., None], GREY),
        (RGB.transpose(1, 0, 2), RGB.transpose(1, 0, 2)),
        (RGB / 255, RGB),
        (RGB.astype(np.float32), RGB),
        (RGB.astype(np.int64), RGB),
        (RGB.tolist(), RGB),
        (RGB[None], RGB),
        (GREY > 99, (GREY > 99) * 255),
        (np.array([[np.nan, np.inf, -1.0, 0.2]]), [[0, 255, 0, 51]]),
        (torch.tensor(RGB / 255, requires_grad=True).permute(2, 0, 1), RGB),
        (Image.fromarray(RGB), RGB),
        ([RGB * 0, RGB], RGB),
        ("\x1b[31m♞\n", "\x1b[31m♞\n"),
        (["#.", ".#\n"], "#.\n.#"),
        (np.array([["#", "."], [".", "#"]]), "#.\n.#"),
        (GREY.astype(np.uint16) * 257, GREY),
        (GREY.astype(np.uint16), GREY),
        (Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        (Image.fromarray(GREY / np.float32(255)), GREY),
        (io.StringIO("board"), "board"),
    ],
)
def test_what_an_env_draws_comes_back(drawn, kept):
    np.testing.assert_array_equal(frame_of(drawn).value(), kept)


def test_nothing_is_no_frame_and_nonsense_is_refused():
    assert frame_of(None) is frame_of([]) is None
    for drawn, got in ((True, "type bool"), ({"a": RGB}, "dict of 1"), (np.zeros(3), r"\(3,\)")):
        with pytest.raises(ValueError, match=f"Expected render.*{got}"):
            frame_of(drawn)


@pytest.mark.parametrize("mode", ["ansi", "ansi_list"])
def test_a_real_env_is_shown_as_it_is_now(mode):
    env, plain = (gym.make("FrozenLake-v1", render_mode=one) for one in (mode, "ansi"))
    for each in (env, plain):
        each.reset(seed=0)
        each.step(2)
    assert why_no_frames(env) is None
    assert take_frame(env).value() == plain.render()


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: gym.make("CartPole-v1"), 'gymnasium.make("CartPole-v1", render_mode="rgb_array")'),
        (lambda: gym.make("CartPole-v1", render_mode="human"), "'human', which draws on a screen"),
        (connect_four_v3.env, 'render_mode="rgb_array" to pettingzoo.make()'),
        (simple_spread_v4.parallel_env, "parallel_env()"),
        (SimpleNamespace, "Give it a render()"),
    ],
)
def test_an_env_with_no_render_mode_is_told_how_to_set_one(make, advice):
    assert advice in why_no_frames(make())


class OneOfMany:
    """Stable-Baselines3's `DummyVecEnv` of one env, whose own `render` drops text."""

    num_envs = 1

    def __init__(self, env):
        self.envs, self.unwrapped, self.reset_infos = [env], self, [{}]
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.render_mode, self.render, self.step = env.render_mode, lambda: None, lambda _: None

    def reset(self):
        return np.array([self.envs[0].reset(seed=0)[0]])

    def env_method(self, name):
        return [getattr(env, name)() for env in self.envs]


def test_a_vec_env_gives_the_text_of_its_env_and_its_advice():
    env = gym.make("FrozenLake-v1", render_mode="ansi")
    (episode,) = epviz.record(OneOfMany(env), render=True, max_steps=0)
    assert episode.get_frame(0) == env.render()
    with pytest.raises(ValueError, match=r'gymnasium.make\("FrozenLake-v1", render_mode'):
        epviz.record(OneOfMany(gym.make("FrozenLake-v1")), render=True)


def test_the_last_frame_is_drawn_before_the_agents_are_removed():
    env = rps_v2.env(render_mode="rgb_array", max_cycles=1, screen_height=60)
    env.reset()
    env.step(1)
    env.step(1)
    last = env.render()
    env.step(None)
    env.step(None)
    assert (env.render() != last).any()
    (episode,) = epviz.record(env, lambda _: 1, render=True)
    game = Game(env, lambda _: 1)
    game.run()
    game.rewind(1)
    game.step()
    for played in (episode, game.episode):
        np.testing.assert_array_equal(played.get_frame(2), last)


def test_an_env_that_returns_no_frame_at_all_gets_a_warning():
    env = gym.make("FrozenLake-v1", render_mode="ansi").unwrapped
    env.render = lambda: None
    with pytest.warns(UserWarning, match="returned nothing"):
        epviz.record(env, render=True, until=1)


def test_a_camera_films_every_nth_episode_and_never_raises():
    said = []
    camera = Camera(3, said.append)
    env = SimpleNamespace(render_mode="ansi", render=lambda: "board")
    assert [camera.films_next(env) for _ in range(4)] == [True, False, False, True]
    assert camera.shoot(lambda: take_frame(env)).value() == "board"
    assert camera.shoot(lambda: 1 / 0) is camera.shoot(lambda: None) is None
    assert "ZeroDivisionError" in said[0]
    assert "returned nothing" in said[1]
