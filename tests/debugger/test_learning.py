"""Advantage rows, what a step taught and the recorded rows, beside PPO's real Learner."""

import copy
import json

import numpy as np
import pytest
import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets
from ray.rllib.utils.torch_utils import explained_variance

import epviz
from epviz.io.trained import Trained, folded
from epviz.rllib.capturing.positions import Position
from notebooks.make_capture import Nim
from tests.debugger.support import Page, click, do, screen
from tests.rllib.training import built, ppo, sync

GAE = {"gamma": 0.9, "lambda_": 0.8}


def rows_of(learner, chunks):
    """Each module's values, value targets and advantages, straight from the Learner's pipeline."""
    batch = learner._learner_connector(
        rl_module=learner.module, episodes=copy.deepcopy(chunks), batch={}, shared_data={}
    )
    found = {}
    for name, rows in batch.items():
        values, targets = learner.module[name].compute_values(rows).detach(), rows["value_targets"]
        found[name] = torch.stack([values, targets, targets - values])[:, rows["loss_mask"]].numpy()
    return found


def play(config, folder, fragments):
    """One episode in these fragments, which one update trains on. Also what it should give."""
    runner, learner = built(epviz.rllib.capture(config.training(**GAE), folder))
    chunks = [chunk.to_numpy() for n in fragments for chunk in runner.sample(num_timesteps=n)]
    own = [copy.deepcopy(chunk) for chunk in chunks if chunk.id_ == chunks[0].id_]
    before = copy.deepcopy(learner.module)
    cut = rows_of(learner, own)
    learner.update(episodes=chunks, timesteps={"num_env_steps_sampled_lifetime": 0})
    runner.stop()
    return own, cut, before


@pytest.fixture(scope="module")
def pole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pole")
    own, cut, module = play(ppo(env_config={"max_episode_steps": 7}), folder, [3, 4])
    assert [len(chunk) for chunk in own] == [3, 4]
    (episode,) = (one for one in epviz.load(folder) if one.id_ == own[0].id_)
    return folder, episode, cut["default_policy"], module["default_policy"]


def advantages_of(module, episode, start, stop):
    """RLlib's own, for some steps as one chunk."""
    observations = np.array(episode.get_observations())[start : stop + 1]
    values = module.compute_values({"obs": torch.tensor(observations)}).detach().numpy()
    ends = np.arange(len(values)) == len(values) - 2
    rewards = np.r_[episode.get_rewards()[start:stop], 0]
    return (compute_value_targets(values, rewards, 0 * ends, 1 * ends, **GAE) - values)[:-1]


def shown(folder, episode_id, **options):
    d = epviz.show(folder, **options)
    d.episode = episode_id
    return d


def curves(d):
    """The numbers that each signal's hover gives, by its name."""
    data = json.loads(screen(d).figure)["data"]
    named = ((t["meta"], t["customdata"]) for t in data if "meta" in t)
    return {name: [float(text) for text in texts if text] for name, texts in named}


def near(numbers):
    return pytest.approx(list(numbers), rel=1e-3, abs=1e-5)


def numbers(page, line):
    return [float(text) for text in page.row(line)[1:]]


def test_the_learners_advantage_stands_beside_the_uncut_one(pole):
    folder, episode, (values, targets, advantages), module = pole
    d, uncut = shown(folder, episode.id_), advantages_of(module, episode, 0, 7)
    assert d.signals == ["value", "advantage"]
    assert curves(d) == {
        "value": near(values),
        "advantage": near(advantages),
        "advantage, uncut": near(uncut),
    }
    assert abs(uncut[2] - advantages[2]) > 1
    assert "the Learner's, before standardising" in screen(d).figure
    d.cursor = "agent", 1
    page = Page(d, "Policy")
    assert page.rows()[-5] == ["", "trained on recorded", "uncut computed"]
    assert numbers(page, "value target") == near([targets[1], values[1] + uncut[1]])
    assert numbers(page, "advantage") == near([advantages[1], uncut[1]])
    assert (
        "stops at env step 3, where a value stands in for the rest: 4 steps that paid +4"
        in page.text
    )
    assert "gamma 0.9, lambda 0.8." in page.text


def test_a_cut_redraws_it_and_undo_brings_back_the_learners(pole):
    folder, episode, (_, _, advantages), module = pole
    d = shown(folder, episode.id_)
    d.cursor = "agent", 5
    d.cut()
    halves = [*advantages_of(module, episode, 0, 5), *advantages_of(module, episode, 5, 7)]
    assert curves(d)["advantage"] == near(halves)
    assert "computed for the chunks as shown" in screen(d).figure
    assert "before standardising" not in screen(d).figure
    d.cursor = "agent", 2
    uncut = advantages_of(module, episode, 0, 7)
    assert numbers(Page(d, "Policy"), "advantage") == near([advantages[2], halves[2], uncut[2]])
    d.undo()
    assert curves(d)["advantage"] == near(advantages)


def test_train_batch_shows_the_recorded_rows_and_says_so(pole):
    folder, episode, (values, targets, advantages), _ = pole
    page = Page(d := shown(folder, episode.id_), "Train batch")
    assert "Recorded: the rows that the Learner got" in page.text
    head, *rows = page.rows()
    for name, expected in ("value", values), ("target", targets), ("advantage", advantages):
        assert [float(row[head.index(name)]) for row in rows] == near(expected)
    assert [row[head.index("truncated")] for row in rows].count("yes") == 2
    page.act("go_to_row", 1, 4)
    assert d.cursor == ("agent", 4)
    click(d, "rebuilt")
    assert "Recorded" not in page.text
    assert "module_mapping" in page.text


def test_reports_and_figures_have_the_rows(pole, tmp_path):
    folder, episode, *_ = pole
    for path in (
        epviz.show(folder).export(tmp_path / "run.html"),
        shown(folder, episode.id_).export(tmp_path / "one.html"),
    ):
        assert "computed for the uncut episode" in path.read_text()
    assert "advantage, uncut" in [trace.name for trace in epviz.timeline(episode).data]


def test_a_step_that_a_cut_lost_is_not_trained(tmp_path):
    """The loser's last move hangs at the cut, and RLlib's next chunk has no row for it."""
    modules = {"policies": {"red", "blue"}, "policy_mapping_fn": lambda agent, *_, **__: agent}
    own, _, module = play(ppo(Nim).multi_agent(**modules), tmp_path, [1] * 8)
    d = shown(tmp_path, own[0].id_)
    (lost,) = (finding for finding in d.findings if finding.code == "lost-transition")
    (episode,) = d.chunks
    data = json.loads(screen(d).figure)["data"]
    marks = next(trace for trace in data if trace["name"] == "not trained")
    assert marks["customdata"] == [[len(episode) - 2]]
    d.cursor = lost.agent_id, len(episode) - 2
    page = Page(d, "Policy")
    assert "Not trained on." in page.text
    seen = torch.tensor(episode.get_observations(-2, lost.agent_id, env_steps=False)[lost.agent_id])
    value = module[lost.agent_id].compute_values({"obs": seen[None]}).item()
    assert numbers(page, "advantage") == near([-1 - value])


def test_steps_that_no_learner_was_seen_to_get_are_not_called_untrained(tmp_path):
    runner, learner = built(epviz.rllib.capture(ppo(), tmp_path))
    first = runner.sample(num_timesteps=3)
    episode_id = first[0].id_
    learner.update(episodes=first, timesteps={"num_env_steps_sampled_lifetime": 0})
    runner.sample(num_timesteps=3)
    runner.stop()
    d = shown(tmp_path, episode_id)
    assert "not trained" not in screen(d).figure
    assert {name: len(found) for name, found in curves(d).items()} == {"value": 4, "advantage": 3}
    d.cursor = "agent", 4
    assert "No train batch was seen to hold this step" in Page(d, "Policy").text


def valued(**ending):
    """Its values are 1, 2, 4 and 8, from two versions of the weights. The last step pays 16."""
    episode = epviz.SingleAgentEpisode()
    episode.add_env_reset(0)
    for t in range(4):
        outputs = {"vf_preds": 2.0**t, "weights_seq_no": t // 2}
        flags = ending if t == 3 else {}
        episode.add_env_step(t + 1, 0, 16.0 * (t == 3), extra_model_outputs=outputs, **flags)
    return episode


def test_recorded_values_do_too_and_say_what_is_assumed():
    d = epviz.show(valued(terminated=True))
    assert d.signals == ["value"]
    d.cursor = "agent", 2
    d.cut()
    assert "gamma 0.99 (assumed), lambda 1 (assumed)" in screen(d).figure
    do(d, "set_discount", False, "0.5")
    assert "gamma 0.5, lambda 1 (assumed)" in screen(d).figure
    assert curves(d)["advantage"] == [0, 0, 4, 8]
    assert curves(d)["advantage, uncut"] == [1, 2, 4, 8]
    d.cursor = "agent", 0
    assert "2 versions of the weights" in Page(d, "Policy").text
    do(d, "set_discount", True, "7")
    assert "Expected a lambda_ from 0 to 1, got 7.0" in screen(d).notice


def test_without_a_last_value_the_last_step_has_no_advantage():
    d = epviz.show(valued(truncated=True), gamma=1, lambda_=1)
    assert curves(d)["advantage"] == [7, 6, 4]
    assert "stops with the value at env step 3" in Page(d, "Policy").text


def test_a_missing_chunk_is_not_bridged():
    first, _, last = valued(terminated=True).split([1, 2])
    d = epviz.show([first, last], gamma=1, lambda_=1)
    assert curves(d)["advantage, uncut"] == [12, 8]


def test_the_run_screen_charts_what_rllib_computes(tmp_path):
    runner, learner = built(epviz.rllib.capture(ppo().training(**GAE), tmp_path))
    expected = {"entropy": [], "explained_variance": [], "trained": [1, 1]}
    for iteration in 1, 2:
        runner._epviz_position = Position(iteration=iteration)
        chunks = runner.sample(num_episodes=3)
        values, targets, _ = torch.tensor(rows_of(learner, chunks)["default_policy"])
        expected["explained_variance"].append(explained_variance(targets, values).item())
        inputs = (torch.tensor(c.get_extra_model_outputs("action_dist_inputs")) for c in chunks)
        entropies = [TorchCategorical.from_logits(logits).entropy().mean() for logits in inputs]
        expected["entropy"].append(np.mean(entropies))
        learner.update(episodes=chunks, timesteps={"num_env_steps_sampled_lifetime": 0})
        sync(runner, learner)
    runner.stop()
    d = epviz.show(tmp_path)
    assert len(d.table) == 6
    for name, points in expected.items():
        assert json.loads(screen(d).charts[f"0 {name}"])["data"][-1]["y"] == near(points)


def test_rewards_that_a_connector_changed_are_no_cost_of_a_cut(tmp_path):
    class Halving(ConnectorV2):
        def __call__(self, *, batch, episodes, **_):
            for episode in episodes:
                episode.set_rewards(new_data=np.array(episode.get_rewards()) / 2)
            return batch

    config = ppo(env_config={"max_episode_steps": 7})
    own, *_ = play(config.learners(learner_connector=lambda *_: Halving()), tmp_path, [7])
    d = shown(tmp_path, own[0].id_)
    assert curves(d)["advantage, uncut"] == near(curves(d)["advantage"])
    assert numbers(page := Page(d, "Policy"), "reward") == [0.5, 0.5]
    assert "the Learner's rewards, which differ from the env's" in page.text
    assert (page := Page(d, "Rewards")).text.count("trained on as +0.5") == 7
    assert "✓" not in page.text


def test_another_discount_is_not_blamed_on_the_cut(pole):
    folder, episode, *_ = pole
    for options, is_other in ({}, False), ({"gamma": 0.5}, True):
        d = shown(folder, episode.id_, **options)
        for step in 1, 5:
            d.cursor = "agent", step
            text = Page(d, "Policy").text
            assert ("not that of GAE with gamma" in text) == is_other
            assert ("a value stands in" in text) == (step == 1 and not is_other)


def test_steps_that_no_batch_held_count_in_the_share_trained_on(tmp_path):
    """A replay buffer never draws some episodes, and APPO drops some batches."""
    runner, learner = built(epviz.rllib.capture(ppo(env_config={"max_episode_steps": 4}), tmp_path))
    for iteration, used in (1, 4), (2, 1), (3, 0):
        runner._epviz_position = Position(iteration=iteration)
        chunks = runner.sample(num_episodes=4)
        skipped = chunks[-1].id_
        if used:
            learner.update(episodes=chunks[:used], timesteps={"num_env_steps_sampled_lifetime": 0})
    runner.stop()
    d = epviz.show(tmp_path)
    assert len(d.table) == 12
    assert json.loads(screen(d).charts["0 trained"])["data"][-1]["y"] == [1, 0.25, 0]
    assert "no Learner was seen to get 28 steps" in screen(d).sections
    d.episode = skipped
    text = Page(d, "Policy").text
    assert "No train batch was seen to hold this step" in text and "rllib.capture" not in text


def test_rows_that_were_trained_on_again_stand_once_with_their_count():
    def block(env_t, times, iteration=None, **columns):
        return Trained("agent", "p", np.array(env_t), np.array(times), iteration, **columns)

    def lines(*blocks):
        return [(b.env_t.tolist(), b.times.tolist(), b.iteration) for b in folded(blocks)]

    first = block([0, 1], [1, 1], 1, reward=np.ones(2), same_action=np.array([True, False]))
    again = block([0, 1, 5], [1, 3, 1])
    assert lines(first, again) == [([0, 1], [2, 4], 1), ([5], [1], None)]
    assert lines(first, block([1], [1])) == [([0, 1], [1, 2], 1)]
    assert folded([first, again])[0].same_action.tolist() == [True, False]
    assert lines(again) == [([0, 1, 5], [1, 3, 1], None)]
