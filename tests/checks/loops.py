"""Real Gymnasium vector envs, played at random, and the ways in which loops store their steps."""

from __future__ import annotations

import functools
import json

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import epviz

NEXT, SAME = "next-step", "same-step"


class Drifting(gym.Env):
    """A point that is pushed about in a square. It is put anywhere at a reset, unless it stays."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(4)

    def __init__(self, stays=False, first_pays=True, limit=30):
        self.stays, self.first_pays, self.limit, self.at = stays, first_pays, limit, None

    def observe(self):
        return self.at.astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.at is None or not self.stays:
            self.at = self.np_random.uniform(-1, 1, 2)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        push = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])[action]
        self.at = np.clip(self.at + 0.08 * push + self.np_random.normal(0, 0.02, 2), -1, 1)
        self.t += 1
        reward = -float(np.hypot(*self.at)) * (self.first_pays or self.t > 1)
        return self.observe(), reward, False, self.t == self.limit, {}


class Pictured(Drifting):
    """The point as a blob in an image."""

    observation_space = spaces.Box(0, 255, (12, 12, 2), np.uint8)

    def observe(self):
        x, y = np.meshgrid(*(np.linspace(-1, 1, 12) - at for at in self.at))
        return (np.exp(-8 * (x * x + y * y))[..., None] * [255, 64]).astype(np.uint8)


class Swarm(gym.Env):
    """Three such points. Its observations have an axis for the agents."""

    observation_space, action_space = spaces.Box(-1, 1, (3, 2)), spaces.MultiDiscrete([4] * 3)

    def __init__(self):
        self.points = [Drifting() for _ in range(3)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        seeds = self.np_random.integers(1 << 30, size=3).tolist()
        return np.stack([p.reset(seed=s)[0] for p, s in zip(self.points, seeds, strict=True)]), {}

    def step(self, action):
        seen, paid, _, over, _ = zip(*map(Drifting.step, self.points, action), strict=True)
        return np.stack(seen), sum(paid), False, over[0], {}


class Bandit(gym.Env):
    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = self.np_random.random(2, np.float32)
        return self.context, {}

    def step(self, action):
        return self.context, float(self.context[action]), True, False, {}


def _made(name, **options):
    return functools.partial(gym.make, name, disable_env_checker=True, **options)


ENVS = {
    "CartPole": _made("CartPole-v1"),
    "Pendulum": _made("Pendulum-v1", max_episode_steps=50),
    "Acrobot": _made("Acrobot-v1", max_episode_steps=100),
    "MountainCar": _made("MountainCar-v0", max_episode_steps=100),
    "FrozenLake": _made("FrozenLake-v1"),
    "Taxi": _made(
        next(name for name in gym.registry if name.startswith("Taxi-")), max_episode_steps=50
    ),
    "Images": Pictured,
    "Three agents": Swarm,
}
LOOK_ALIKES = {
    "A continuing task": functools.partial(Drifting, stays=True),
    "A first step that pays 0": functools.partial(Drifting, first_pays=False),
    "Both of those": functools.partial(Drifting, stays=True, first_pays=False),
    "One-step episodes": Bandit,
    "Teleports (CliffWalking)": _made("CliffWalking-v1", max_episode_steps=100),
    "Short games (Blackjack)": lambda: gym.wrappers.FlattenObservation(gym.make("Blackjack-v1")),
}


@functools.lru_cache(8)
def played(name, mode, envs=4, steps=300, seed=0):
    """Columns of [steps, envs]. `returned` is what `step` gave, and `real` what it led to."""
    modes = {NEXT: "NextStep", SAME: "SameStep"}
    env = gym.vector.SyncVectorEnv([(ENVS | LOOK_ALIKES)[name]] * envs, autoreset_mode=modes[mode])
    env.action_space.seed(seed)
    seen, _ = env.reset(seed=1000 * seed)
    rows = []
    for _ in range(steps):
        action = env.action_space.sample()
        returned, reward, terminated, truncated, info = env.step(action)
        real = returned.copy()
        for at in np.flatnonzero(info.get("_final_obs", ())):
            real[at] = info["final_obs"][at]
        rows.append((seen, action, reward, terminated, truncated, returned, real))
        seen = returned
    names = "seen", "actions", "rewards", "terminated", "truncated", "returned", "real"
    return dict(zip(names, map(np.stack, zip(*rows, strict=True)), strict=True))


def shifted(by):
    def change(flags):
        padded = np.pad(flags, ((1, 1), (0, 0)))
        return padded[1 - by : len(padded) - 1 - by]

    return change


def rollout(columns, declared, following=None, flags=None, skip=0):
    """`following` names the column of next observations, and `flags` changes both done flags."""
    ends = [(flags or np.copy)(columns[name])[skip:] for name in ("terminated", "truncated")]
    return epviz.from_rollout(
        *(columns[name][skip:] for name in ("seen", "actions", "rewards")),
        *ends,
        autoreset=declared,
        next_observations=following and columns[following][skip:],
        agents=3 if columns["actions"].shape[2:] == (3,) else None,
    )


def offline_file(path, columns, following):
    """RLlib's rows, with the envs' steps interleaved."""
    episodes, lines = [0] * columns["rewards"].shape[1], []
    names = {"obs": "seen", "new_obs": following, "actions": "actions", "rewards": "rewards"}
    names |= {"terminateds": "terminated", "truncateds": "truncated"}
    for at in np.ndindex(columns["rewards"].shape):
        row = {key: columns[name][at].tolist() for key, name in names.items()}
        lines.append(json.dumps(row | {"eps_id": f"{at[1]}-{episodes[at[1]]}"}))
        episodes[at[1]] += row["terminateds"] or row["truncateds"]
    path.write_text("\n".join(lines))
    return path


AS_TRANSITION, AS_FINAL = "stored as a transition", "stored as the final one"
LATE, EARLY, LOST = "one row late", "one row early", "episodes run together"
DECLARED = 'autoreset="next-step"'

# The env's mode, the arguments of `rollout`, and what the message must say. Text in place of the
# arguments stands for an offline file, with that column as its `new_obs`.
HEALTHY = {
    "next-step": (NEXT, (NEXT,)),
    "next-step, from midway": (NEXT, (NEXT, "returned", None, 7)),
    "same-step": (SAME, (SAME, "real")),
    "same-step, no final observations": (SAME, (SAME, None, None, 7)),
    "offline file": (SAME, "real"),
}
BUGGY = {
    "Reset as a transition": (NEXT, (SAME, "returned"), AS_TRANSITION),
    "The same, no next observations": (NEXT, (SAME,), AS_TRANSITION),
    "The same, offline file": (NEXT, "returned", AS_TRANSITION),
    "Reset observation as final": (SAME, (SAME, "returned"), AS_FINAL),
    "The same in an offline file": (SAME, "returned", AS_FINAL),
    "Wrongly declared next-step": (SAME, (NEXT,), DECLARED),
    "Flags a row late": (SAME, (SAME, None, shifted(1)), LATE),
    "Flags a row early": (SAME, (SAME, None, shifted(-1)), EARLY),
    "Flags lost": (SAME, (SAME, None, np.zeros_like), LOST),
}


def stored(columns, how, folder):
    if isinstance(how, str):
        return offline_file(folder / "steps.json", columns, how)
    return rollout(columns, *how)


def autoresets(source):
    return [finding for finding in epviz.check(source) if finding.code == "autoreset"]
