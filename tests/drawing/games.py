"""Episodes whose every mark is known."""

import json
from pathlib import Path

import numpy as np

import epviz

SEEN = {
    "scout": list(range(15)),
    "carrier": [0, 2, 5, 9, 12, 14],
    "medic": [3, 4, 6, 8, 10],
}
PAID = {
    "scout": {4: 1.0, 11: 1.0, 14: 2.0},
    "carrier": {2: 1.0, 6: 0.5, 7: -1.0, 9: 3.0, 14: 2.0},
    "medic": {2: 0.5, 6: 1.0, 10: -2.0},
}


def mission(ids=tuple(SEEN)):
    """23 transitions and a reward of 9, of which the medic gets 0.5 before it first observes.

    The medic is terminated at step 10 and the others are truncated at 14. At env step t, an agent
    observes the position `[t, -t]`, and takes action `t % 5`.
    """
    seen, paid = (dict(zip(ids, table.values(), strict=True)) for table in (SEEN, PAID))

    def observations(t):
        return {a: {"pos": np.array([t, -t], np.float32)} for a in ids if t in seen[a]}

    episode = epviz.MultiAgentEpisode(
        "mission", agent_module_ids=dict(zip(ids, ["fast", "slow", "slow"], strict=True))
    )
    episode.add_env_reset(observations=observations(0))
    for t in range(1, 15):
        actors = [a for a in ids if t - 1 in seen[a][:-1]]
        episode.add_env_step(
            observations(t),
            dict.fromkeys(actors, (t - 1) % 5),
            {a: paid[a].get(t, 0.0) for a in ids if t in paid[a] or t in seen[a][1:]},
            {a: {"clock": t} for a in observations(t)},
            terminateds={ids[2]: t == 10} if t == 10 else {},
            truncateds={"__all__": t == 14},
            extra_model_outputs={a: {"vf": t - 0.75} for a in actors},
        )
    return episode


def turns(agents, steps, rewards=None):
    """Agents that take turns. Each action earns 1, unless `rewards` says otherwise."""
    env_t = {f"p{i}": np.arange(i, steps + 1, agents) for i in range(agents)}
    acts = {a: len(t) - (t[-1] == steps) for a, t in env_t.items()}
    return epviz.MultiAgentEpisode.from_arrays(
        {a: t.astype(np.float32) for a, t in env_t.items()},
        {a: np.zeros(n, np.int64) for a, n in acts.items()},
        {a: (rewards or np.ones)(n) for a, n in acts.items()},
        env_t=env_t,
        env_steps=steps,
    )


def solo(*observations, action=0, reward=1.0, info=None):
    """One agent, "agent", that sees these observations."""
    episode = epviz.SingleAgentEpisode()
    episode.add_env_reset(observations[0], info)
    for observation in observations[1:]:
        episode.add_env_step(observation, action, reward, info)
    return episode


def scenario(name):
    """A scenario of tests/data, recorded with its protocol violations."""
    spec = json.loads((Path(__file__).parents[1] / "data" / "scenarios.json").read_text())[name]
    steps = iter(spec["steps"])

    class Replay:
        possible_agents = sorted({a for s in spec["steps"] for a in s["actions"]})

        def reset(self, *, seed=None, options=None):
            return spec["reset"], {}

        def step(self, actions):
            step = next(steps)
            flags = step["terminateds"], step["truncateds"]
            return step["observations"], step["rewards"], *flags, {}

    return epviz.record(Replay(), lambda observation: 100, max_steps=len(spec["steps"]))[0]
