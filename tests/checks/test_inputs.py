"""Lost history and mismatched inputs: each fault, its healthy twin, and its fix at work."""

import re

import numpy as np
import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.view_requirement import ViewRequirement as Theirs

import epviz
from epviz import ViewRequirement
from epviz.checks.model_inputs import losing_cut
from epviz.engine.view import ChunkView
from epviz.envs.examples import Rescue
from epviz.rllib import capture
from tests.checks.support import SCENARIOS, errors, found, places, runner_for
from tests.debugger.support import Page
from tests.engine.support import scenario
from tests.rllib.oracles import ACTIONS, collect, over_time, usual_views
from tests.rllib.test_capture import walk_config
from tests.scripts import plain
from tests.views.support import single


def advised(findings):
    return max(int(re.search(r"lookback of (\d+)", finding.fix)[1]) for finding in findings)


def test_a_view_that_reaches_beyond_the_lookback_and_its_fix():
    turns, views = scenario("turns"), {"stack": ViewRequirement("obs", shift="-1:0")}
    findings = found(turns.split([4], 1), views=views)
    assert {(f.code, f.severity, f.env_t) for f in findings} == {("short-lookback", "error", 4)}
    needed = advised(findings)
    assert found(turns.split([4], needed), views=views) == found(turns, views=views) == []
    assert found(turns.split([4], needed - 1), views=views)


def test_frames_that_a_cut_zeroes_and_its_fix(tmp_path):
    def run(lookback):
        config = walk_config(frames=4).env_runners(episode_lookback_horizon=lookback)
        folder = tmp_path / str(lookback)
        runner = SingleAgentEnvRunner(config=capture(config, folder, model_inputs=True))
        runner.sample(num_timesteps=3), runner.sample(num_timesteps=2)
        return found(folder), plain(epviz.load(folder)[0]._track.inputs[4]["obs"])

    (finding,), stack = run(1)
    assert (finding.code, finding.env_t, stack) == ("short-lookback", 3, [[0, 3, 4, 5]])
    assert run(advised([finding])) == ([], [[2, 3, 4, 5]])


def test_a_recurrent_state_in_turns_and_its_fix():
    def run(lookback):
        model = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
        runner = runner_for(SCENARIOS["turns"], model=model, episode_lookback_horizon=lookback)
        chunks = runner.sample(num_timesteps=3) + runner.sample(num_timesteps=2)
        spaces = runner.get_spaces()["__env_single__"]
        learner = runner.config.build_learner_connector(*spaces)
        return errors(chunks), lambda: learner(rl_module=runner.module, episodes=chunks)

    findings, train = run(1)
    assert {f.code for f in findings} == {"short-lookback"}
    with pytest.raises(IndexError):
        train()
    findings, train = run(advised(findings))
    assert findings == []
    assert "state_in" in train()["default_policy"]


def test_a_view_of_the_present_action_and_both_its_fixes():
    def seen(**options):
        return places(single(), views={"last": ViewRequirement("actions", **options)})

    assert seen(shift="-1:0") == [("input-mismatch", "error", "agent", 0)]
    assert seen(shift="-2:-1") == seen(shift="-1:0", used_for_compute_actions=False) == []


@pytest.mark.parametrize("shift", [-1, "-3:-1"])
def test_rllibs_stale_previous_action_and_its_fix(shift):
    def views(**options):
        return usual_views(
            stack=Theirs("obs", shift="-2:0"),
            prev_actions=Theirs("actions", shift=shift, space=ACTIONS, **options),
        )

    def agree(views, key):
        acting, training = collect(single(), views)
        return over_time(acting, key)[:-1] == plain(training["prev_actions"])

    (finding,) = [f for f in found(single(), views=views()) if "'prev_actions'" in f.message]
    assert finding.code == "input-mismatch"
    assert not agree(views(), "prev_actions")
    advice = re.search(r"ViewRequirement\(.*?\)", finding.fix)[0]
    fixed = views(used_for_compute_actions=False)
    fixed["last"] = eval(advice, {"ViewRequirement": Theirs})
    assert agree(fixed, "last")
    assert not [f for f in found(single(), views=fixed) if "actions" in f.message]
    assert found(single(), views=usual_views()) == []


class Halve(ConnectorV2):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            if self.where == "episode":
                episode.set_observations(new_data=episode.get_observations(-1) / 2, at_indices=-1)
            elif self.where == "batch":
                self.add_batch_item(batch, "obs", episode.get_observations(-1) / 2, episode)
            else:
                halves = np.asarray(episode.get_observations(slice(0, len(episode)))) / 2
                self.add_n_batch_items(batch, "obs", halves, len(episode), episode)
        return batch


def test_a_piece_that_only_the_actor_has_and_both_its_fixes(tmp_path):
    def run(name, where, learner=None):
        config = PPOConfig().environment("CartPole-v1").learners(learner_connector=learner)
        config.env_runners(env_to_module_connector=lambda *_: Halve(where))
        config.rl_module(model_config={"fcnet_hiddens": [4]})
        runner = SingleAgentEnvRunner(config=capture(config, tmp_path / name, model_inputs=True))
        runner.sample(num_timesteps=3), runner.sample(num_timesteps=3)
        return [(f.code, f.severity, f.count) for f in found(tmp_path / name)]

    assert run("bad", "batch") == [("input-mismatch", "error", 6)]
    assert run("written", "episode") == []
    true = epviz.load(tmp_path / "written")[0]
    assert found(true) == epviz.rllib.what_if(true, fragment_length=3).findings == []
    assert run("both", "batch", lambda *_: Halve("learner")) == [("input-mismatch", "info", 6)]


def test_views_under_a_misspelt_module_id_are_refused():
    (mission,) = epviz.record(Rescue(), seed=183, agent_to_module_mapping_fn=Rescue.module_for)
    chunks, stack = mission.split([7]), {"stack": ViewRequirement("obs", shift="-3:0")}

    def short(views):
        return {finding.agent_id for finding in found(chunks, "short-lookback", views=views)}

    assert short({"fast": stack}) == {"scout"}
    assert short({"fast": stack, "slow": None, "not here": stack}) == {"scout"}
    for views in ({"fast": stack, "sloww": stack}, {"carrier": stack}):
        with pytest.raises(ValueError, match=r"views for \['(sloww|carrier)'\].*'slow'\]"):
            short(views)
    with pytest.warns(UserWarning, match=r"max_seq_len names \['sloww'\].*'slow'"):
        epviz.train_batch(mission, max_seq_len={"sloww": 3})


def test_one_lookback_for_all_agents_and_the_cut_that_dropped_the_step():
    (mission,) = epviz.record(Rescue(), seed=183, agent_to_module_mapping_fn=Rescue.module_for)
    views = {"trail": ViewRequirement("obs/pos", shift="-3:0")}
    findings = found(mission.split([5, 8]), "short-lookback", views=views)
    assert [advised([finding]) for finding in findings] == [8, 8, 8]
    assert "at every cut" in findings[0].fix
    assert found(mission.split([5, 8], 8), "short-lookback", views=views) == []

    first, rest = mission.split([4], 1)
    ahead = {"slow": {"old": ViewRequirement("obs/pos", shift=-2)}}
    short = rest.split([1], 5)
    chunks = [ChunkView(chunk) for chunk in (first, *short)]
    (missing,) = epviz.input_dict(short[1], ahead, agent_id="carrier", env_t=6).missing
    assert (missing.env_t_started, losing_cut(chunks, 2, missing)) == (5, 4)


@pytest.mark.parametrize("frames", [1, 3])
def test_a_replay_advises_one_lookback_that_is_enough_for_any_cut(frames):
    def remembering(observation):
        return 0, {"state_out": np.zeros(2)}

    (mission,) = epviz.record(Rescue(), remembering, seed=183)

    def advice(fragment, lookback):
        settings = {"fragment_length": fragment, "lookback": lookback, "num_frames": frames}
        fixes = (f.fix for f in epviz.rllib.what_if(mission, **settings).findings)
        return {int(n) for fix in fixes for n in re.findall(r"horizon=(\d+)", fix)}

    (enough,) = set().union(*(advice(n, lookback) for n in (5, 7) for lookback in (0, 1)))
    assert not any(advice(n, enough) for n in (1, 2, 3, 5, 8))


def test_the_input_panel_names_an_earlier_cut_that_lost_the_frame():
    (mission,) = epviz.record(Rescue(), seed=183)
    debugger = epviz.show(
        mission.split([5, 8]), {"trail": ViewRequirement("obs/pos", shift="-3:0")}
    )
    debugger.cursor = ("carrier", 9)
    assert "The loss began at the cut at env step 5" in Page(debugger, "Model input").text
