"""`show(..., policy=)` with the policies that `record` takes."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import epviz
from epviz.debugger.panels.policy_panel import choice_html
from epviz.drawing import scores
from epviz.drawing.signals import signal_of
from epviz.engine.view import ChunkView
from epviz.envs.examples import Rescue, TicTacToe
from epviz.envs.policies import Actor, Situation
from tests.debugger.support import Page, as_text, do, screen


def leaning(right):
    """It goes right with this probability, and takes the cart's place for the value."""
    logits = np.log([1 - right, right])

    def policy(observation):
        outputs = {"action_dist_inputs": logits, "action_logp": logits[1]}
        return 1, {**outputs, "value": right + observation[0]}

    return policy


class Counter:
    """Its state is the sum of its earlier actions, plus one for each step."""

    def __init__(self):
        self.calls, self.view_requirements = 0, {"obs": epviz.ViewRequirement()}
        self.view_requirements["last"] = epviz.ViewRequirement("actions", shift=-1)

    def get_initial_state(self):
        return {"n": np.zeros(1)}

    def __call__(self, inputs):
        self.calls += 1
        state = inputs["state_in"]["n"] + inputs["last"] + 1
        return {"actions": np.array([0]), "state_out": {"n": state}, "value": state[:, 0]}


def pole(policy, steps=6):
    return epviz.record(gymnasium.make("CartPole-v1"), policy, seed=0, max_steps=steps)[0]


def row(d, name, agent="agent", chunk=0):
    lanes = d._session.state.lanes
    return signal_of(lanes, lanes.by_chunk[chunk][agent], name, d._session.extras)


def test_it_stands_beside_the_recorded_policy_in_the_panel_and_the_rows():
    episode = pole(leaning(0.75))
    d = epviz.show(episode, policy=leaning(0.1), action_names=["left", "right"])
    d.cursor = "agent", 2
    page, places = Page(d, "Policy"), np.array(episode.get_observations())[:-1, 0]
    recorded, computed = page.text.split("Computed now by policy")
    assert "right 0.750 played" in recorded and f"Value {0.75 + places[2]:.4g}" in recorded
    assert "right 0.100 played" in computed and f"Value {0.1 + places[2]:.4g}" in computed
    assert row(d, "policy/value").curve.y == pytest.approx(0.1 + places)
    assert row(d, "policy/value").beside.y == pytest.approx(0.75 + places)
    assert row(d, "policy/prob").curve.y == pytest.approx([0.1] * 6)
    assert row(d, "policy/prob").beside.y == pytest.approx([0.75] * 6)
    assert row(d, "policy/entropy").curve.y == pytest.approx([0.325083] * 6)
    assert row(d, "policy/gap") is None and "computed now" in screen(d).figure
    do(d, "toggle", "signals")
    assert "policy/entropy" in screen(d).navigation + screen(d).toolbar
    assert "not in this episode" not in screen(d).navigation + screen(d).toolbar
    assert "policy/" not in screen(epviz.show(episode)).figure


def test_a_state_is_its_own_and_follows_the_recorded_actions_across_cuts():
    episode = epviz.record(Rescue(), seed=1)[0]
    for source in episode, [episode[:5], episode[5:]]:
        d = epviz.show(source, policy=Counter())
        found = d._session.state.lanes.learnings[0].scored_by(d._session.extras.scorer)
        for agent, life in ChunkView(episode).agents.items():
            expected = np.cumsum([1, *(action + 1 for action in life.actions)])[:-1]
            assert [one["value"] for one in found.agents[agent].outputs] == expected.tolist()
        assert "were not recorded" not in Page(d, "Policy").text
    d = epviz.show(episode, policy=(counter := Counter()))
    before, calls = row(d, "policy/value", "scout").curve.y, counter.calls
    d.cursor = "scout", 6
    d.cut()
    assert row(d, "policy/value", "scout", 1).curve.y[-1] == before[-1] and counter.calls == calls


def test_it_says_when_the_start_was_not_recorded():
    episode = pole(lambda _: 1, 8)
    for source, start in (
        (episode.slice(slice(4, 8), len_lookback_buffer=1), 3),
        (
            [episode[:2], episode.slice(slice(5, 8), len_lookback_buffer=0)],
            5,
        ),
    ):
        d = epviz.show(source, policy=Counter())
        d.cursor = "agent", 6
        text = Page(d, "Policy").text
        assert f"before env step {start} were not recorded" in text
        assert f"Value {1 + 2 * (6 - start)} " in text


def test_a_policy_with_no_probabilities_is_compared_by_its_action():
    episode = epviz.record(TicTacToe(), lambda seen: seen["action_mask"].argmax())[0]
    d = epviz.show(episode, policy={"x": lambda agent_id: {"x": 2}[agent_id]})
    assert row(d, "policy/gap", "x").curve.y.tolist() == [1, 0, 1, 1]
    d.cursor = "x", 2
    assert "That is the action that was played" in Page(d, "Policy").text
    d.cursor = "o", 1
    assert "none for this agent" in Page(d, "Policy").text


def test_a_box_shows_the_played_action_under_the_other_density():
    def normal(_):
        return np.float32([0.5]), {"action_dist_inputs": np.float32([0.5, 0])}

    env = gymnasium.make("Pendulum-v1")
    episode = epviz.record(env, lambda _: np.float32([-1.25]), max_steps=2)[0]
    d = epviz.show(episode, policy=normal)
    assert "mean 0.5, deviation 1" in (text := Page(d, "Policy").text) and "played -1.25" in text
    assert row(d, "policy/gap").curve.y.tolist() == [1.75, 1.75]


def test_a_failure_is_shown_where_it_happened():
    left = iter([0, 0, 0])

    def tiring(_):
        if (action := next(left, None)) is None:
            raise RuntimeError("<b>tired</b>")
        return action

    d = epviz.show(pole(lambda _: 1), policy=tiring)
    assert "failed" not in Page(d, "Policy").text and row(d, "policy/gap").marked.tolist() == [3]
    d.cursor = "agent", 4
    page = Page(d, "Policy")
    assert "The policy failed at env step 3: RuntimeError: <b>tired</b>" in page.text
    assert "<b>tired" not in page.html


def test_a_long_episode_is_scored_as_far_as_the_user_asks(monkeypatch):
    monkeypatch.setattr(scores, "UNASKED", 10)
    episode = epviz.record(gymnasium.make("MountainCar-v0"), lambda _: 0, max_steps=50)[0]
    d = epviz.show(episode, policy=(counter := Counter()))
    d.cursor = "agent", 30
    page = Page(d, "Policy")
    assert "scored up to env step 9" in page.text and counter.calls == 10
    assert row(d, "policy/value").marked.tolist() == [10]
    page.click("Score 21 more env steps")
    assert "Value 31 " in page.text and len(row(d, "policy/value").curve) == counter.calls > 31


def test_a_move_that_is_yet_to_be_made_has_its_inputs_and_its_odds():
    episode = pole(None, 0)
    life, seen = ChunkView(episode).agents[None], episode.get_observations(0)
    situation = Situation(None, None, life, seen, {}, None, episode)
    choice = Actor(Counter(), None, None).choose(situation, life.action_space, None)
    assert choice.inputs["obs"].tolist() == [seen.tolist()] and choice.inputs["last"] == [0]
    choice = Actor(leaning(0.75), None, None).choose(situation, life.action_space, None)
    assert choice.inputs is seen
    session, space = epviz.show(episode)._session, spaces.Discrete(2)
    text = as_text(choice_html(session, "agent", space, choice.outputs, 1, np.array([0, 1])))
    assert "0 0.250 masked 1 0.750 would play" in text and f"Value {0.75 + seen[0]:.4g}" in text
