"""What a panel, a still or a report says is what the rest of the debugger knows, and no more."""

import json

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import epviz
from epviz.debugger.screen import still_of
from epviz.envs.examples import TicTacToe
from epviz.rollouts.places import PLACE
from tests.debugger.runs import checked, duel, season, text
from tests.debugger.support import Page, as_text, screen
from tests.test_sharing import body, figures, picture


def played(*actions, values=None):
    """One rollout that ends with its last step."""
    steps = len(actions)
    ends = np.arange(steps)[:, None] == steps - 1
    (episode,) = epviz.from_rollout(
        np.zeros((steps, 1, 1)),
        np.array(actions)[:, None],
        np.ones((steps, 1)),
        ends,
        ends & False,
        autoreset="same-step",
        outputs=values and {"vf_preds": np.array(values)[:, None]},
    )
    return episode


@pytest.mark.parametrize(
    ("recorded", "own", "said"),
    [
        (np.zeros(8), np.ones(8), "not the"),
        (np.array([1000.1]), np.array([1000.4]), "not the"),
        (np.full(8, 0.1, np.float32), np.full(8, 0.1), "the"),
    ],
)
def test_another_policys_action_is_compared_by_its_numbers(recorded, own, said):
    d = epviz.show(played(recorded, recorded), policy=lambda _: own)
    assert f"That is {said} action that was played." in Page(d, "Policy").text


def test_after_a_rewind_the_lines_keep_their_names_and_only_shared_steps_are_equal(tmp_path):
    d = epviz.debug(TicTacToe(), lambda seen: int(seen["action_mask"].argmax()))
    d.run(3)
    d.rewind(1)
    d.run(4)
    assert "These are the findings of this line." in Page(d, "Findings").text
    assert "Totals of this line" in Page(d, "Rewards").text
    assert "equal in env steps 0 to 3." in Page(d, "Diff").text
    report = as_text(body(d.export(tmp_path / "report.html")))
    assert "no difference between this line and old line in env steps 0 to 3." in report


def test_an_ending_of_unknown_kind_is_said_to_be_taken_for_a_termination():
    episode, doubt = played(0, 1, values=[0.5, 0.5]), "is taken for a termination"
    assert doubt not in Page(epviz.show(episode), "Policy").text
    episode.custom_data[PLACE]["ending_known"] = False
    assert doubt in Page(epviz.show(episode), "Policy").text


def test_an_advantage_of_zero_is_neither_good_nor_bad():
    page = Page(epviz.show(played(0, values=[1.0])), "Policy")
    assert page.row("advantage") == ["advantage", "0"] and "epviz-bad" not in page.html


def test_the_still_picture_keeps_a_charts_caveat():
    d, caveat = checked([*season(), duel("running", iteration=5)[:1]]), "1 partial episode left out"
    assert caveat in as_text(screen(d).sections)
    assert caveat in " ".join(picture(still_of(d._session)["text/html"]))


def test_a_runs_report_and_still_have_the_names_of_actions(tmp_path):
    d = checked(season(), action_names=["wait", "push", "pull"])
    charts = [one for one in figures(d.export(tmp_path / "r.html")) if "barmode" in one["layout"]]
    assert '"pull"' in json.dumps(charts)
    assert "pull" in " ".join(picture(still_of(d._session)["text/html"]))


def test_the_last_plot_that_is_drawn_keeps_its_own_caveat():
    d = checked([played(np.zeros(6)), played(np.full(6, np.nan))])
    d._session.on_run = True
    caveats = "2 more like it not drawn · 1 agent left out: no finite value"
    assert caveats in as_text(screen(d).sections)


def paying(**rewards):
    episode = epviz.MultiAgentEpisode("paying")
    episode.add_env_reset(observations=dict.fromkeys(rewards, 0))
    for paid in zip(*rewards.values(), strict=True):
        nothing = dict.fromkeys(rewards, 0)
        episode.add_env_step(nothing, nothing, dict(zip(rewards, paid, strict=True)))
    return episode


@pytest.mark.parametrize(
    "rewards",
    [
        {"a": [0.1, 0.2, -0.3]},
        {"a": [0.1, 0.2, -0.3], "b": [1, 0, 0]},
        {"a": [0.1], "b": [0.2], "c": [-0.3]},
    ],
)
def test_rewards_that_cancel_leave_no_rounding_on_the_screen(rewards):
    d = epviz.show([paying(**rewards), duel("other")])
    assert "e-17" not in Page(d, "Rewards").text + text(d)
    assert d.table["total_reward"][0] == round(sum(map(sum, rewards.values())))
    assert "e-17" not in text(d)
    d._session.on_run = True
    assert "e-17" not in text(d)


def test_tiny_rewards_are_not_taken_for_rounding():
    d = epviz.show(paying(a=[3e-17, -1e-17]))
    assert Page(d, "Rewards").row("a")[1] == "2e-17"


def test_a_side_with_other_actions_is_named_and_not_counted_as_faulty():
    episode = epviz.MultiAgentEpisode(agent_module_ids={"gear": "gear", "wheel": "wheel"})
    seen = {"gear": 0, "wheel": 0}
    episode.add_env_reset(observations=seen)
    episode.add_env_step(seen, {"gear": 1, "wheel": np.float32([0.5])}, seen)
    d = checked([episode])
    d._session.on_run = True
    assert "nothing to draw for gear" in text(d) and "no finite value" not in text(d)


def test_the_latest_step_of_a_live_episode_shows_its_value():
    d = epviz.debug(gym.make("CartPole-v1"), lambda seen: (0, {"vf_preds": 0.625}), seed=0)
    d.run(2)
    d.cursor = d.cursor[0], 1
    page = Page(d, "Policy")
    assert page.row("value") == ["value", "0.625"]
    assert "The uncut advantage is not known" in page.text


@pytest.mark.parametrize(("wrap", "ticks"), [(VecNormalize, 0), (lambda env: env, 5)])
def test_only_a_reward_that_is_stored_as_paid_has_a_tick(tmp_path, wrap, ticks):
    """The last of the six has the value of the final observation added."""
    poles = make_vec_env("CartPole-v1", seed=0, env_kwargs={"max_episode_steps": 6})
    env = epviz.capture(poles, tmp_path)
    model = PPO("MlpPolicy", wrap(env), n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(32)
    env.close()
    d = epviz.show([tmp_path, model])
    d.episode = 0
    page = Page(d, "Rewards")
    others = [f"stored as {reward:+.4g}" for reward in model.rollout_buffer.rewards[ticks:6, 0]]
    assert [row[-1] for row in page.rows()[-6:]] == ["✓ stored"] * ticks + others
    assert "= paid for stored steps" in page.text


def test_a_reports_charts_name_the_actions(tmp_path):
    names = [f"cell {n}" for n in range(9)]
    d = epviz.show(epviz.record(TicTacToe(), episodes=3, seed=0), action_names=names)
    d._session.on_run = True
    page = d.export(tmp_path / "report.html").read_text("utf-8")
    assert "■ cell 0" in as_text(page[: page.index("<h2")])
