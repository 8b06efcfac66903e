"""`record` with models: they get input dicts, and their outputs are stored."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from epviz import ViewRequirement as View
from epviz import input_dict, record, train_batch
from epviz.envs.examples import Rescue
from tests.envs.fakes import ScriptedGym
from tests.scripts import needs_cuda, plain
from tests.views.model import row_of

RESCUE = {"seed": 1, "max_steps": 12, "agent_to_module_mapping_fn": Rescue.module_for}


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head = torch.nn.GRUCell(2, 3), torch.nn.Linear(3, 2)

    def get_initial_state(self):
        return torch.full((3,), 0.5)

    def forward(self, inputs):
        state = self.cell(inputs["obs"]["pos"].to(inputs["state_in"].dtype), inputs["state_in"])
        logits = self.head(state)
        return {"actions": logits.argmax(-1), "logits": logits, "state_out": state}


def ppo_module(env, lstm=False):
    config = DefaultModelConfig(fcnet_hiddens=[4], use_lstm=lstm, lstm_cell_size=3, max_seq_len=4)
    spaces = env.observation_space, env.action_space
    return RLModuleSpec(DefaultPPOTorchRLModule, *spaces, model_config=config).build()


def test_a_function_gets_what_the_episode_shows_afterwards():
    views = {
        "stack": View("obs/pos", shift="-2:0"),
        "actions": View(shift="-2:0"),
        "paid": View("rewards", shift=-1),
        "count": View("calls", gym.spaces.Discrete(99), -1),
        "t": View(),
    }
    got = {}

    def policy(inputs, agent_id):
        got.setdefault(agent_id, []).append(row_of(inputs, 0))
        return np.array([len(got[agent_id]) % 3]), {"calls": inputs["count"] + 1}

    (episode,) = record(Rescue(), policy, views=views, **RESCUE)
    assert len(got) > 1
    for agent, calls in got.items():
        assert [call["count"] for call in calls] == [call["t"] for call in calls]
        for env_t, call in zip(episode._window.tracks[agent].obs_t, calls, strict=False):
            assert row_of(input_dict(episode, views, agent_id=agent, env_t=env_t), 0) == call


def test_each_module_has_its_own_policy_and_views():
    views = {"fast": {"a": View("t")}, "slow": {"b": View("t")}}
    policies = {
        "fast": lambda inputs: (0, {"fast_t": inputs["a"]}),
        "slow": lambda inputs: {"actions": 1, "slow_t": inputs["b"]},
    }
    batch = train_batch(record(Rescue(), policies, views=views, **RESCUE), policies)
    for module, other, action in [("fast", "slow", 0), ("slow", "fast", 1)]:
        steps = [batch.cell(module, row).agent_t for row in range(len(batch[module]["actions"]))]
        assert plain(batch[module][f"{module}_t"]) == steps
        assert set(plain(batch[module]["actions"])) == {action}
        assert f"{other}_t" not in batch[module]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_recurrent_torch_module_replays_from_the_batch(device):
    model = Memory().to(device)
    policies = {"slow": model, "fast": None}
    (episode,) = record(Rescue(), policies, **RESCUE)
    batch = train_batch(episode.split([5], 5), policies, max_seq_len={"slow": 2})
    assert not batch.missing
    assert "logits" not in batch["fast"]
    slow = batch["slow"]
    assert (slow["logits"].device.type, slow["logits"].requires_grad) == (device, False)
    assert plain(slow["state_in"][0]) == [0.5] * 3
    state = slow["state_in"]
    for t in range(2):
        outputs = model({"obs": {"pos": slow["obs"]["pos"][:, t]}, "state_in": state})
        state, real = outputs["state_out"], slow["loss_mask"][:, t]
        assert real.any()
        torch.testing.assert_close(outputs["logits"][real], slow["logits"][real, t])


def test_a_torch_module_without_views_gets_the_observation_in_float32():
    env = ScriptedGym((np.ones(2), {}), (np.ones(2), 0.0, True, False, {}))
    layer = torch.nn.Linear(2, 1)
    record(env, layer)
    assert plain(env.received) == [plain(layer(torch.ones(2)))]


@pytest.mark.parametrize("lstm", [False, True], ids=["stateless", "recurrent"])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_an_rl_module_reproduces_its_outputs_from_the_batch(name, lstm):
    env = gym.make(name)
    module = ppo_module(env, lstm)
    episode, again = (record(env, module, seed=3, max_steps=7)[0] for _ in range(2))
    assert plain(episode.get_actions()) == plain(again.get_actions())
    assert all(action in env.action_space for action in episode.get_actions())
    batch = train_batch(episode.split([2]), module)["default_policy"]
    assert ("state_in" in batch) == lstm
    real = batch["loss_mask"] if lstm else slice(None)
    logits = module.forward_train(dict(batch))["action_dist_inputs"][real]
    torch.testing.assert_close(logits, batch["action_dist_inputs"][real])
    sampled = batch.get("raw_actions", batch["actions"])[real]
    logp = module.get_train_action_dist_cls().from_logits(logits).logp(sampled)
    torch.testing.assert_close(logp, batch["action_logp"][real])
    if name == "Pendulum-v1":
        torch.testing.assert_close(batch["actions"][real], (2 * sampled).clamp(-2, 2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_sampling_from_an_rl_module_leaves_torchs_generators_alone(device, monkeypatch):
    env = gym.make("CartPole-v1")
    module, reseeded = ppo_module(env).to(device), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", reseeded.append)
    state_of = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    before = state_of()
    first, again = (record(env, module, seed=3, max_steps=9)[0] for _ in range(2))
    assert plain(first.get_actions()) == plain(again.get_actions())
    assert torch.equal(state_of(), before)
    assert reseeded == []


def test_a_multi_rl_module_acts_by_module_id():
    env, modules = gym.make("CartPole-v1"), MultiRLModule()
    modules.add_module("other", ppo_module(env))
    with pytest.raises(ValueError, match=r"no module 'default_policy'.*\['other'\]"):
        record(env, modules)
    modules.add_module("default_policy", ppo_module(env, lstm=True))
    episodes = record(env, modules, seed=0, max_steps=5)
    assert train_batch(episodes, modules)["default_policy"]["obs"].shape == (2, 4, 4)


@pytest.mark.parametrize(
    ("view", "result", "message"),
    [
        (View("typo"), 0, "the column 'typo'"),
        (View("obs", shift=1), 0, "looks into the future"),
        (View("obs"), {"logits": 0}, "under 'actions'"),
    ],
)
def test_errors(view, result, message):
    with pytest.raises(ValueError, match=message):
        record(gym.make("CartPole-v1"), lambda inputs: result, views={"v": view}, seed=0)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CartPole-v1"])
def test_a_plain_function_may_return_a_tensor(name):
    (episode,) = record(gym.make(name), lambda _: torch.tensor(1), seed=0, max_steps=1)
    assert (episode.get_actions(), episode.device) == ([1], None)
