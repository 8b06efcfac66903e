"""Small episodes whose every row differs."""

import numpy as np

from epviz import MultiAgentEpisode, SingleAgentEpisode


def single(observations=(10, 11, 12, 13), infos=None, reward=float, outputs=None, done=False):
    """Step t has the action t, and the reward and the outputs that functions make of t."""
    infos = infos or [{}] * len(observations)
    episode = SingleAgentEpisode()
    episode.add_env_reset(observations[0], infos[0])
    for t in range(1, len(observations)):
        episode.add_env_step(
            observations[t],
            t,
            reward(t),
            infos[t],
            terminated=done and t == len(observations) - 1,
            extra_model_outputs=outputs and outputs(t),
        )
    return episode


def team(modules, outputs=None, steps=3, sizes=None):
    """Agents that all act at every step. `outputs` names the extra outputs of each."""

    def observe(t):
        return {a: np.full((sizes or {}).get(a, 1), 10.0 * k + t) for k, a in enumerate(modules)}

    episode = MultiAgentEpisode("team", agent_module_ids=dict(modules))
    episode.add_env_reset(observations=observe(0))
    for t in range(1, steps + 1):
        extras = {a: dict.fromkeys((outputs or {}).get(a, ()), -t) for a in modules}
        each = dict.fromkeys(modules, t)
        episode.add_env_step(observe(t), each, each, extra_model_outputs=extras)
    return episode
