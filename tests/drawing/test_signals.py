"""Signal rows and their menu, and the actions on the lanes."""

import base64
import enum
import json
import re

import numpy as np
import pytest

import epviz
from epviz.debugger.screen import still_of
from epviz.drawing.signals import Curve
from epviz.envs.examples import TicTacToe
from tests.debugger.support import buttons, click, do, screen

HOSTILE = "<b>%{x}$"


def walk(steps=4, action=lambda t: t % 2):
    episode = epviz.MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0})
    for t in range(steps):
        outputs = {"action_dist_inputs": np.zeros(2), "odd": np.nan if t == 1 else np.float32([t])}
        info = {"stats": {"lives": 9 - t}, HOSTILE: True, "name": "x"} if t != 2 else {}
        episode.add_env_step(
            {"a": t},
            {"a": action(t)},
            {"a": t / 2},
            {"a": info},
            extra_model_outputs={"a": outputs},
        )
    return episode


def traces(d):
    return {trace["name"]: trace for trace in json.loads(screen(d).figure)["data"]}


def points(trace):
    return {x: float(text) for x, text in zip(trace["x"], trace["customdata"], strict=True) if text}


def test_the_menu_offers_each_scalar_and_draws_it_at_its_env_steps():
    d = epviz.show(walk())
    assert d.signals == []
    click(d, "signals ▾")
    offered = [
        call[1] for call in buttons(screen(d).toolbar).values() if call[0] == "toggle_signal"
    ]
    assert offered == ["entropy", "reward", f"info/{HOSTILE}", "info/stats/lives", "outputs/odd"]
    for name in offered:
        click(d, name)
    drawn = traces(d)
    assert points(drawn["entropy"]) == dict.fromkeys(range(4), 0.6931)
    assert points(drawn["reward"]) == {1: 0, 2: 0.5, 3: 1, 4: 1.5}
    assert points(drawn["stats/lives"]) == {1: 9, 2: 8, 4: 6}
    assert (points(drawn["odd"]), drawn["not finite"]["customdata"]) == ({0: 0, 2: 2, 3: 3}, [[1]])
    assert HOSTILE not in screen(d).figure
    click(d, "reward")
    assert "reward" not in d.signals
    picture = re.search(r"base64,([^\"]*)", still_of(d._session)["text/html"])[1]
    assert "stats/lives" in base64.b64decode(picture).decode()


def test_bad_choices_are_refused_and_change_nothing():
    d = epviz.show(walk())
    d.signals = ["reward", "info/absent", "outputs/action_dist_inputs"]
    assert {"absent", "action_dist_inputs"}.isdisjoint(traces(d))
    with pytest.raises(ValueError, match=r"one of the signals value, .* got 'lives'"):
        d.signals = ["lives"]
    with pytest.raises(ValueError, match="room for 6 signals"):
        d.signals = [f"info/{i}" for i in range(7)]
    assert len(d.signals) == 3
    with pytest.raises(TypeError, match="Expected action_names such as"):
        epviz.show(walk(), action_names="left")


@pytest.mark.parametrize("size", [300, 5000, 90_000])
def test_bins_lose_no_step_and_no_spike(size):
    rng = np.random.default_rng(size)
    env_t, numbers = np.cumsum(rng.integers(1, 4, size)), rng.normal(size=size)
    curve = Curve(env_t, numbers)
    for first, last in (0, size - 1), (37, size - 101):
        found, window = curve.within(env_t[first], env_t[last], 20), numbers[first : last + 1]
        assert found.is_binned
        assert len(found.x) <= 21
        assert (found.low.min(), found.high.max()) == (window.min(), window.max())
        rising = Curve(env_t, env_t * 1.0).within(env_t[first], env_t[last], 20)
        bins = zip(rising.low, rising.high, strict=True)
        assert found.y == pytest.approx(
            [numbers[(env_t >= a) & (env_t <= b)].mean() for a, b in bins]
        )


def test_a_long_episode_sends_little():
    d = epviz.show(walk(3000))
    d.signals = ["entropy", "reward", "outputs/odd", "info/stats/lives"]
    assert "mean and range in each bin" in screen(d).figure
    assert len(screen(d).figure) < 60_000
    do(d, "look", 100, 104)
    assert points(traces(d)["odd"]) == {t: t for t in range(100, 105)}


Turn = enum.Enum("Turn", {"left": 0, "right": 1})


@pytest.mark.parametrize(
    ("names", "action", "written"),
    [
        (None, 1, "1"),
        (["left", "right"], np.int64(1), "right"),
        (Turn, 1, "right"),
        ({0: "left"}, 1, "1"),
        ({"a": ["x", "y"], "b": ["v", "w"]}, 1, "y"),
        ({"default_policy": {1: "y"}}, 1, "y"),
        ([["a", "b"], ["c", "d"]], np.array([1, 0]), "b, c"),
        ({"go": ["n", "s"]}, {"go": 1, "push": np.float32([0.256])}, "s, 0.26"),
        (["", "<&>"], 1, "&lt;&amp;&gt;"),
        (["", "a name that is far too long to fit"], 1, None),
    ],
)
def test_actions_are_written_where_they_fit(names, action, written):
    figure = epviz.timeline(walk(2, lambda _: action), action_names=names)
    found = [(trace.x, trace.text) for trace in figure.data if trace.name == "action"]
    assert found == ([((0.5, 1.5), (written, written))] if written else [])


def test_a_hanging_action_has_its_value():
    def policy(observation):
        free = observation["action_mask"]
        return int(free.argmax()), {"vf_preds": float(free.sum())}

    d = epviz.show(epviz.record(TicTacToe(), policy, max_steps=5))
    assert "x" in d.chunks[0].hanging_end
    assert points(traces(d)["value"]) == {0: 9, 1: 8, 2: 7, 3: 6, 4: 5}
