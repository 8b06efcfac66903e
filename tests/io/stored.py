"""The episodes in the committed format samples. Each later release must open those as these."""

import collections
import uuid

import numpy as np
import torch
from gymnasium import spaces

import epviz
from tests.engine.support import scenario, scenario_chunks

SPACE = spaces.Dict(
    pos=spaces.Box(-1, 1, (2,), np.float32),
    said=spaces.Text(8),
    seen=spaces.Sequence(spaces.Discrete(5, start=1)),
    flags=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
)
AGENTS = ["<b>x</b>", 7, ("red", 1), b"raw", None, 2.5, frozenset({1}), uuid.UUID(int=5), 2**70]
INFO = {
    "text": "naïve \N{ROCKET}\n\0",
    "numbers": [1, 2.5, float("inf"), 1 + 2j, 2**80, np.float16(0.5), np.bool_(True)],
    "containers": ({1, 2}, collections.deque([1]), collections.OrderedDict(b=1, a=2), [], {}),
    "arrays": [np.array(["a", "bc"]), np.zeros((0, 3)), np.array(3), np.arange(3, dtype=">i4")],
    "graph": spaces.GraphInstance(np.ones((2, 1)), None, None),
    ("a", 1): None,
}


def observation(t):
    return {
        "pos": np.float32([t, -t]) / 8,
        "said": "ab" * t,
        "seen": tuple(range(1, t + 1)),
        "flags": (np.int8([0, 1]), np.array([t % 2, 2])),
    }


def odd_values():
    episode = epviz.MultiAgentEpisode(
        "odd",
        observation_space=dict.fromkeys(AGENTS, SPACE),
        agent_to_module_mapping_fn=lambda agent, _: f"module {AGENTS.index(agent) % 2}",
    )
    episode.add_env_reset(observations=dict.fromkeys(AGENTS, observation(0)))
    for t in (1, 2, 3):
        episode.add_env_step(
            dict.fromkeys(AGENTS, observation(t)),
            dict.fromkeys(AGENTS, np.float32([t, 0.5])),
            dict.fromkeys(AGENTS, t),
            {7: INFO},
            extra_model_outputs={7: {"state_out": {"h": np.full(2, t, np.float64)}}},
            truncateds={"__all__": t == 3},
        )
    episode.custom_data["note"] = ["kept", 1]
    return episode


def tensors():
    episode = epviz.SingleAgentEpisode("tensors", agent_id="solo", module_id="net")
    episode.add_env_reset(torch.tensor([0.5, 1.5], dtype=torch.bfloat16))
    for t in (1, 2):
        seen = torch.tensor([t, 0.25], dtype=torch.bfloat16)
        outputs = {"logp": torch.tensor(-t / 4, dtype=torch.half)}
        episode.add_env_step(seen, torch.tensor(t), 1.0, extra_model_outputs=outputs)
    return episode


def version_1():
    packed = odd_values().to_numpy()[1:]
    return [
        *scenario_chunks("nap", cuts=(2, 3)),
        scenario("no_final_observation").to_numpy(),
        scenario("paid_early")[1:],
        scenario("paid_after_death", add="_record_step"),
        odd_values(),
        packed,
        tensors(),
        tensors().to("cpu"),
    ]
