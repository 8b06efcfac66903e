"""Every layer gives the same answer for payloads on a device as for numpy."""

import numpy as np
import pytest
import tree
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import epviz
from epviz.debugger.panels import PANELS
from epviz.envs.examples import TicTacToe
from tests.debugger.support import Page, screen
from tests.scripts import needs_cuda, plain, tensors

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


class Faulty(TicTacToe):
    """Its third move shows a board outside its space and pays NaN."""

    def __init__(self, convert):
        self.convert = convert
        super().__init__()

    def reset(self, **options):
        self.t = 0
        observations, infos = super().reset(**options)
        return self.convert(observations), infos

    def step(self, actions):
        self.t += 1
        observations, rewards, *rest = super().step(actions)
        if self.t == 3:
            observations["o"]["board"][0, 0], rewards["o"] = 5, np.nan
        return self.convert(observations), self.convert(rewards), *rest


def on(device):
    return lambda values: {agent: tensors(value, device) for agent, value in values.items()}


def both(device, policy=None):
    return [epviz.record(Faulty(convert), policy, seed=1)[0] for convert in (on(device), dict)]


def findings(source):
    return [(found.code, found.agent_id, found.env_t) for found in epviz.check(source)]


@pytest.mark.parametrize("policy", [None, lambda observation: 4], ids=["masked", "illegal"])
def test_the_same_game_is_played_and_the_same_faults_are_found(device, policy):
    there, here = both(device, policy)
    assert there.get_observations(0)["x"]["board"].device.type == device
    assert plain(there.get_actions()) == plain(here.get_actions())
    assert findings(there) == findings(here) != []
    assert findings(there.split([1])) == findings(here.split([1]))
    assert not epviz.diff(there, here)


def test_diff_finds_a_changed_value(device):
    there, here = both(device)
    there.to(device).set_actions(new_data={"x": 9}, at_indices=0)
    assert len(epviz.diff(there, here)) == 1


def test_it_is_saved_and_converted(device, tmp_path):
    there, here = both(device)
    epviz.save(there, tmp_path / "game.epv")
    assert not epviz.diff(epviz.load(tmp_path / "game.epv")[0], here)
    assert plain(epviz.to_rllib(there).get_observations()) == plain(here.get_observations())


@pytest.mark.parametrize("packed", [False, True])
def test_the_debugger_shows_it(device, packed, tmp_path):
    there, here = both(device)
    shown = [epviz.show(there.to(device) if packed else there), epviz.show(here)]
    for d in shown:
        d.cursor = "x", 2
        d.cut()
    assert screen(shown[0]).navigation == screen(shown[1]).navigation
    assert Page(shown[0], "Rewards").rows() == Page(shown[1], "Rewards").rows() != []
    for panel in PANELS:
        if panel.title != "Diff":
            assert "Error" not in Page(shown[0], panel.title).text
    assert "out-of-space" in shown[0].export(tmp_path / "report.html").read_text()


def test_a_runner_whose_module_is_there_is_captured(device, tmp_path):
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_gpus_per_env_runner=int(device == "cuda"))
        .rl_module(model_config={"fcnet_hiddens": [4], "use_lstm": True, "lstm_cell_size": 4})
        .debugging(seed=0)
    )
    runner = SingleAgentEnvRunner(config=epviz.rllib.capture(config, tmp_path, model_inputs=True))
    assert next(runner.module.parameters()).device.type == device
    (sampled,) = runner.sample(num_episodes=1)
    runner.stop()
    (episode,) = epviz.load(tmp_path)
    for key in "action_logp", "state_out":
        outputs = (e.get_extra_model_outputs(key) for e in (episode.to_numpy(), sampled))
        tree.map_structure(np.testing.assert_array_equal, *outputs)
    assert findings(tmp_path) == []
