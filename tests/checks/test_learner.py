"""Findings from the Learner's rows, on real PPO runs with a seeded bug and with its fix."""

import itertools

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.learner import general_advantage_estimation as estimation
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import epviz
from epviz.rllib import capture
from epviz.testing import assert_clean
from tests.checks.test_run_wide import Drift
from tests.rllib.test_capture_learner import CONFIGS, LSTM, turns
from tests.rllib.training import ppo, train
from tests.test_cli_check import check, words

pytestmark = pytest.mark.filterwarnings("error:epviz capture")


@pytest.fixture
def run(tmp_path):
    """Trains with a config, and gives the findings. `run.folder` has the latest capture."""
    numbers = itertools.count()

    def findings(config, steps=30, iterations=2, shards=1, **options):
        findings.folder = tmp_path / str(next(numbers))
        config.training(num_epochs=1, minibatch_size=steps)
        train(capture(config, findings.folder, **options), iterations, steps, shards)
        return [f for f in epviz.check(findings.folder) if f.severity != "info"]

    return findings


def kinds(findings):
    return {(f.code, f.severity) for f in findings}


def drift(env_config=None, **model):
    return ppo(Drift, {"length": 7, "death": 0.05, **(env_config or {})}, **model)


class Editing(ConnectorV2):
    """Calls `edit` with each agent's episode, and the batch."""

    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def __call__(self, *, rl_module, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            self.edit(self, episode, batch)
        return batch


def in_learner(edit, config=None):
    return (config or drift()).training(learner_connector=lambda *_, **__: Editing(edit))


def in_runner(edit, config=None):
    return (config or drift()).env_runners(env_to_module_connector=lambda *_, **__: Editing(edit))


def filtered():
    return drift().env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())


SOUND = {name: CONFIGS[name] for name in ("continuous", "recurrent", "turns", "recurrent turns")}


@pytest.mark.parametrize("config", [*SOUND.values(), filtered], ids=[*SOUND, "MeanStdFilter"])
def test_sound_runs(run, config):
    assert run(config().training(vf_clip_param=float("inf")), steps=27, iterations=3) == []


# Other rows than were sampled


def halve_rewards(piece, episode, batch):
    episode.set_rewards(new_data=episode.get_rewards() / 2)


def rotate_actions(piece, episode, batch):
    episode.set_actions(new_data=(episode.get_actions() + 1) % 3)


def scale_observations(piece, episode, batch):
    episode.set_observations(new_data=episode.get_observations() * 9)


def test_other_rewards(run):
    findings = run(in_learner(halve_rewards))
    assert kinds(findings) == {("changed-reward", "warning")}
    assert "earned +1, but the Learner got +0.5" in findings[0].message
    assert sum(finding.count for finding in findings) == 60
    assert run(in_learner(lambda *_: None)) == []


def test_other_actions(run):
    assert kinds(run(in_learner(rotate_actions))) == {
        ("changed-action", "warning"),
        ("logp-mismatch", "warning"),
    }


@pytest.mark.parametrize(
    ("flag", "kind"), [(True, ("lost-bootstrap", "error")), (False, ("changed-ending", "warning"))]
)
def test_other_flags(run, flag, kind):
    def set_flags(piece, episode, batch):
        ends = batch["terminateds"][episode.id_,]
        ends[-2:] = [flag, flag]  # RLlib has added a step.

    findings = run(in_learner(set_flags, drift({"death": 0.15})))
    assert kinds(findings) - {("advantage-leak", "error")} == {kind}  # No flag, no stop for GAE.


def test_slices_for_two_learners_move_a_termination(run):
    config = turns().training(vf_clip_param=float("inf"))
    assert {("lost-bootstrap", "error"), ("changed-ending", "warning")} <= kinds(
        run(config, 40, shards=2)
    )
    assert run(config, 40) == []


def test_a_filter_in_the_learner_alone(run):
    findings = run(in_learner(scale_observations))
    assert kinds(findings) == {("changed-observation", "warning"), ("logp-mismatch", "error")}
    assert "of 60 actions" in findings[-1].message
    assert "got different observations in" in findings[-1].message
    assert " of those rows. " in findings[-1].message
    done = check(run.folder)
    assert done.exit_code == 1 and "no errors" not in done.stdout
    assert words(done.stdout).endswith("The run as a whole has 1 error.")
    with pytest.raises(AssertionError, match=r"(?s)about the whole of its.*error logp-mismatch"):
        assert_clean(run.folder)
    assert_clean(run.folder, ignore=["logp-mismatch"])


def test_a_filter_in_the_runner_alone_and_its_fix(run):
    def into_batch(piece, episode, batch):
        piece.add_batch_item(batch, "obs", episode.get_observations(-1) * 9, episode)

    def into_episode(piece, episode, batch):
        episode.set_observations(new_data=episode.get_observations(-1) * 9, at_indices=-1)

    (finding,) = run(in_runner(into_batch))
    assert (finding.code, finding.severity) == ("logp-mismatch", "warning")
    assert "model_inputs=True" in finding.message and "set_observations" in finding.fix
    assert ("logp-mismatch", "error") in kinds(run(in_runner(into_batch), model_inputs=True))
    assert run(in_runner(into_episode)) == []


class Exploring(DefaultPPOTorchRLModule):
    def _forward_exploration(self, batch, **kwargs):
        inputs = super()._forward_exploration(batch, **kwargs)["action_dist_inputs"]
        return {"action_dist_inputs": inputs + torch.arange(inputs.shape[-1])}


def test_a_harmless_piece_does_not_make_another_way_to_explore_an_error(run):
    spec = RLModuleSpec(Exploring, model_config={"fcnet_hiddens": [8]})
    config = in_runner(lambda *_: None, drift().rl_module(rl_module_spec=spec))
    assert kinds(run(config)) == {("logp-mismatch", "warning")}
    assert_clean(run.folder)


def test_a_run_of_which_all_was_seen_has_no_empty_list_of_what_was_not(run):
    run(drift(), model_inputs=True)
    assert epviz.check(run.folder).not_seen == []
    said = check(run.folder).stdout
    assert "Seen: " in said and "Not seen" not in said


class Dropping(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.dropout = torch.nn.Dropout(self.model_config["drops"])
        self.pi.register_forward_pre_hook(lambda _, inputs: self.dropout(inputs[0]))


def test_dropout_is_only_a_warning(run):
    def config(drops):
        spec = RLModuleSpec(Dropping, model_config={"fcnet_hiddens": [8], "drops": drops})
        return drift().rl_module(rl_module_spec=spec)

    (finding,) = run(config(0.5))
    assert (finding.code, finding.severity) == ("logp-mismatch", "warning")
    assert "dropout" in finding.fix
    assert run(config(0.0)) == []


def test_rows_from_older_weights_are_not_compared(run):
    assert run(drift().training(lr=0.1), shards=2) == []


# Recurrent states


class Carrying(DefaultPPOTorchRLModule):
    """On a runner, it begins each episode with its latest state."""

    latest = None

    def _forward(self, batch, **kwargs):
        if not self.model_config["resets"]:  # The runner also calls it on a last observation.
            self.latest = tree.map_structure(lambda state: state[0], batch["state_in"])
        return super()._forward(batch, **kwargs)

    def get_initial_state(self):
        return self.latest or super().get_initial_state()


def carrying(resets):
    spec = RLModuleSpec(Carrying, model_config={"fcnet_hiddens": [8], "resets": resets, **LSTM})
    return drift(**LSTM).rl_module(rl_module_spec=spec)


def test_a_state_that_the_runner_does_not_reset(run):
    (finding,) = run(carrying(resets=False))
    assert (finding.code, finding.severity, finding.env_t) == ("state-not-reset", "warning", 0)
    assert run(carrying(resets=True)) == []


def test_recorded_inputs_show_that_state_too(run):
    findings = run(carrying(resets=False), model_inputs=True)
    assert {f._cause for f in findings if f.code == "state-not-reset"} == {
        "learner",
        "stored states",
    }


def test_a_filter_on_a_recurrent_module_is_not_taken_for_a_state(run):
    assert ("logp-mismatch", "error") in kinds(run(in_learner(scale_observations, drift(**LSTM))))


# Advantages


def test_advantages_that_run_across_ends(run, monkeypatch):
    def leaky(values, rewards, terminateds, truncateds, **discounts):
        return right(values, rewards, terminateds, np.zeros_like(truncateds), **discounts)

    def unbootstrapped(values, rewards, terminateds, truncateds, **discounts):
        return right(values, rewards, truncateds * 1.0, truncateds, **discounts)

    right = estimation.compute_value_targets
    monkeypatch.setattr(estimation, "compute_value_targets", leaky)
    findings = run(drift({"death": 0}))
    assert kinds(findings[:4]) == {("advantage-leak", "error")}
    assert "at env step 6, its last before the end of its episode" in findings[0].message
    monkeypatch.setattr(estimation, "compute_value_targets", unbootstrapped)
    assert kinds(run(drift({"death": 0}))) == {("lost-bootstrap", "error")}
    monkeypatch.setattr(estimation, "compute_value_targets", lambda rewards, **_: rewards * 2)
    assert run(drift({"death": 0})) == []  # Another estimator is the user's own affair.


@pytest.mark.parametrize(
    ("own", "terminates"), [({"lambda_": 0.9}, False), ({"lambda_": 0.9, "gamma": 0.9}, True)]
)
def test_a_gae_with_weights_of_its_own(run, monkeypatch, own, terminates):
    def sound(**columns):
        return right(**columns | own)

    def leaky(terminateds, truncateds, **columns):
        return sound(terminateds=terminateds & False, truncateds=truncateds & False, **columns)

    right, env = estimation.compute_value_targets, {"death": 0, "terminates": terminates}
    monkeypatch.setattr(estimation, "compute_value_targets", leaky)
    assert kinds(run(drift(env), iterations=1)) == {("advantage-leak", "error")}
    monkeypatch.setattr(estimation, "compute_value_targets", sound)
    assert run(drift(env), iterations=1) == []


class Paying(Drift):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward * self.config["pay"], *rest


def test_clipped_values_and_both_fixes(run):
    (finding,) = run(ppo(Paying, {"pay": 100}), steps=50)
    assert (finding.code, finding.severity) == ("value-clipped", "warning")
    assert "In 100 of the 100 rows" in finding.message and "vf_clip_param=10," in finding.message
    assert run(ppo(Paying, {"pay": 100}).training(vf_clip_param=float("inf")), steps=50) == []
    assert run(ppo(Paying, {"pay": 0.5}), steps=50) == []


def test_a_module_is_judged_by_its_own_clip(run):
    def config(of_all, own):
        overrides = {"default_policy": {"vf_clip_param": own}}
        config = ppo(Paying, {"pay": 100}).training(vf_clip_param=of_all)
        return config.rl_module(algorithm_config_overrides_per_module=overrides)

    assert run(config(10, float("inf")), steps=50) == []
    (finding,) = run(config(float("inf"), 2), steps=50)
    assert "vf_clip_param=2," in finding.message and "overrides_per_module" in finding.fix


# Modules


def test_a_module_that_is_not_trained(run):
    (finding,) = run(turns().multi_agent(policies_to_train=["a"]), steps=18)
    assert (finding.code, finding.severity, finding.agent_id) == (
        "module-not-trained",
        "warning",
        "b",
    )
    assert "16 steps of the module 'b'" in finding.message
    assert run(turns().multi_agent(policies_to_train=["a", "b"]), steps=18) == []


def test_swapping_sides_with_a_frozen_opponent_is_no_change_of_module(run):
    games = {}

    def either(agent, episode, **_):
        return "ab"[(games.setdefault(episode.id_, len(games)) + (agent == "a")) % 2]

    config = turns().multi_agent(policy_mapping_fn=either, policies_to_train=["a"])
    config.training(vf_clip_param=float("inf"))
    assert kinds(run(config, steps=54)) == {("module-not-trained", "warning")}


def test_history_that_a_cut_drops_is_not_blamed_on_a_filter(run):
    def summing(piece, episode, batch):
        """Both sides give the model the sum of its last three observations."""
        is_learner = episode.is_numpy
        for t in range(len(episode)) if is_learner else [len(episode)]:
            frames = episode.get_observations(
                slice(t - 2, t + 1), neg_index_as_lookback=True, fill=0.0
            )
            piece.add_batch_item(batch, "obs", 9 * np.sum(frames, 0), episode)

    def config(lookback):
        config = in_learner(summing, in_runner(summing, drift({"length": 99, "death": 0})))
        return config.env_runners(episode_lookback_horizon=lookback)

    (finding,) = run(config(1), steps=5, iterations=8)
    assert (finding.code, finding.severity) == ("logp-mismatch", "error")
    assert "right after a cut" in finding.message and "episode_lookback_horizon" in finding.fix
    assert run(config(2), steps=5, iterations=8) == []
