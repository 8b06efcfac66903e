"""Reading `action_dist_inputs`, against RLlib's own distributions."""

import numpy as np
import pytest
import torch
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.core.models.catalog import Catalog

from epviz import MultiAgentEpisode
from epviz.checks.distributions import Choices, choices_of, read_parts
from epviz.engine.view import ChunkView

BOX = Box(-1, 1, (3,))
NESTED = Dict([("z", Discrete(3)), ("a", Tuple([BOX, MultiDiscrete([2, 4])]))])


def sampled(kind, width, rows=200, spread=1.0):
    torch.manual_seed(0)
    inputs = torch.randn(rows, width) * spread
    distribution = kind.from_logits(inputs)
    actions = distribution.sample()
    logp = distribution.logp(actions).numpy()
    return distribution, inputs.numpy(), tree.map_structure(torch.Tensor.numpy, actions), logp


@pytest.mark.parametrize(
    ("space", "width"), [(Discrete(5), 5), (MultiDiscrete([2, 4]), 6), (BOX, 6), (NESTED, 15)]
)
def test_it_gives_rllibs_log_probabilities_and_entropies(space, width):
    kind = Catalog._get_dist_cls_from_action_space(space, framework="torch")
    theirs, inputs, actions, logp = sampled(kind, width)
    ours = Choices(range(200), read_parts(space, inputs, actions, logp))
    assert ours.logp() == pytest.approx(logp, abs=1e-4)
    assert ours.entropy() == pytest.approx(theirs.entropy().numpy(), abs=1e-4)
    assert np.abs(ours.noise().mean(0)).max() < 0.25


def test_a_squashed_gaussian_is_told_by_its_log_probability():
    _, inputs, actions, logp = sampled(TorchSquashedGaussian, 6, spread=0.3)
    (part,) = read_parts(BOX, inputs, actions, logp)
    assert part.is_squashed
    assert part.logp() == pytest.approx(logp, abs=1e-2)


def test_what_does_not_fit_is_not_guessed_at():
    kind = Catalog._get_dist_cls_from_action_space(Discrete(5), framework="torch")
    _, inputs, actions, logp = sampled(kind, 5)
    assert read_parts(Discrete(5), inputs * 2, actions, logp) is None
    assert read_parts(Discrete(4), inputs, actions % 4) is None
    assert read_parts(Discrete(6), inputs, actions) is None
    assert read_parts(Discrete(5), inputs, actions - 1) is None
    assert read_parts(NESTED, inputs, actions) is None


def test_an_agents_steps_with_a_masked_action():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0})
    for t in range(3):
        outputs = {"a": {"action_dist_inputs": np.array([0, 0, -np.inf])}}
        episode.add_env_step({"a": t}, {"a": t % 2}, {"a": 0.0}, extra_model_outputs=outputs)
    found = choices_of(ChunkView(episode).agents["a"], range(1, 9))
    assert found.steps == range(1, 3)
    assert found.entropy() == pytest.approx([np.log(2)] * 2)
    assert found.noise().tolist() == [[-0.5, 0.5, 0], [0.5, -0.5, 0]]
