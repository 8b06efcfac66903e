"""Envs that write down all that they do, for a capture to be held against."""

import random
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import epviz

ALL = "__all__"
AGENTS = ("a", "b", "c")
SPACE = gym.spaces.Box(0, 1e6, (2,))
CODES = {"discarded-steps", "missed-reset", "autoreset"}


@dataclass
class Ledger:
    """An observation is the number of its game and of its env step.

    Attributes:
        games: For each reset, the observers, actions and rewards of it and of each step after it.
        in_rllib: The game and step that RLlib stored as each step of each of its episodes.
        fail_at: What to raise, by the number of calls of `step` on all envs.
    """

    seed: int = 0
    pattern: str = "simultaneous"
    flags: str = "all"
    lengths: tuple = (1, 2, 3, 5, 8)
    fail_at: dict = field(default_factory=dict)
    games: list = field(default_factory=list)
    in_rllib: dict = field(default_factory=dict)
    calls: int = 0

    def __deepcopy__(self, memo):
        return self

    def on_episode_step(self, *, episode, env_runner, env_index, **kwargs):
        place = env_runner.env.unwrapped.envs[env_index].unwrapped.last_step
        env_t = episode.env_t if hasattr(episode, "env_t") else episode.t
        self.in_rllib[episode.id_, env_t] = place


class Keeper:
    last_step = None

    def begin(self, observers):
        self.game, self.t = len(self.ledger.games), 0
        self.ledger.games.append([(observers, {}, {})])
        self.random = random.Random(f"{self.ledger.seed} {self.game}")
        self.length = self.random.choice(self.ledger.lengths)

    def advance(self):
        self.ledger.calls += 1
        if self.ledger.calls in self.ledger.fail_at:
            raise self.ledger.fail_at[self.ledger.calls]
        self.t += 1

    def write(self, observers, actions, rewards):
        self.last_step = self.game, self.t
        self.ledger.games[self.game].append((observers, actions, rewards))

    def observe(self):
        return np.float32([self.game, self.t])


class Solo(Keeper, gym.Env):
    observation_space, action_space = SPACE, gym.spaces.Discrete(3)

    def __init__(self, config):
        self.ledger = config["ledger"]

    def reset(self, *, seed=None, options=None):
        self.begin(["agent"])
        return self.observe(), {"t": 0}

    def step(self, action):
        self.advance()
        self.write(["agent"], {"agent": int(action)}, {"agent": self.t / 4})
        over, won = self.t % self.length == 0, self.random.random() < 0.5
        return self.observe(), self.t / 4, over and won, over and not won, {"t": self.t}


class OwnVector(SyncVectorEnv):
    """Of a vector env of another class, a capture sees only the results."""

    def step(self, actions):
        if self.autoreset_mode.value == "Disabled":
            self._autoreset_envs[:] = False  # Gymnasium would refuse to go on.
        return super().step(actions)


class Team(Keeper, MultiAgentEnv):
    """`ledger.flags` says how a game ends.

    "all": by "__all__" alone. "each": by each agent's flag too. "late": the agents end, and play
    on under their ids until "__all__" comes some steps later. "never": it never comes.
    """

    def __init__(self, config):
        super().__init__()
        self.ledger = config["ledger"]
        self.agents = self.possible_agents = list(AGENTS)
        self.observation_spaces = dict.fromkeys(AGENTS, SPACE)
        self.action_spaces = dict.fromkeys(AGENTS, gym.spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        observers = list(AGENTS if self.ledger.pattern == "simultaneous" else AGENTS[:1])
        self.begin(observers)
        self.alive, self.seen, self.last_step = list(AGENTS), set(observers), None
        self.delay = {"late": self.random.randint(1, 4), "never": 10**9}.get(self.ledger.flags, 0)
        return {agent: self.observe() for agent in observers}, {}

    def step(self, actions):
        self.advance()
        draw, pattern = self.random.random, self.ledger.pattern
        observers = [a for a in self.alive if pattern == "simultaneous" or draw() < 0.5]
        if pattern == "turns":
            observers = [self.alive[self.t % len(self.alive)]]
        over, ended = self.t == self.length + self.delay, []
        if over or self.t % self.length == 0:
            observers = [a for a in self.alive if a in self.seen]
            ended = observers * (self.ledger.flags != "all")
        elif len(self.seen & set(self.alive)) > 1 and draw() < 0.2:
            ended = [a for a in observers if a in self.seen][:1]
            self.alive = [a for a in self.alive if a not in ended]
        self.seen.update(observers)
        rewards = dict.fromkeys(observers, self.t / 4)
        self.write(observers, {a: int(action) for a, action in actions.items()}, rewards)
        flags = {**dict.fromkeys(ended, np.True_), ALL: over}
        flags = (flags, {}) if draw() < 0.5 else ({ALL: False}, flags)
        return {agent: self.observe() for agent in observers}, rewards, *flags, {}


def config_of(ledger, envs=1, vector=None, mode="NextStep"):
    """Single-agent if the ledger's pattern is "solo". `vector` is a class to use for RLlib's."""
    config = PPOConfig().debugging(seed=0).rl_module(model_config={"fcnet_hiddens": [2]})
    config.env_runners(num_envs_per_env_runner=envs, rollout_fragment_length=4)
    config.callbacks(on_episode_step=ledger.on_episode_step)
    env = Solo if ledger.pattern == "solo" else Team
    if env is Team:
        config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
    elif vector is not None:
        config.env_runners(gym_env_vectorize_mode="vector_entry_point")

        def env(given):
            return vector([lambda: Solo(given)] * given["num_envs"], autoreset_mode=mode)

    return config.environment(env, env_config={"ledger": ledger}, disable_env_checking=True)


def capturing(config, folder, **options):
    kind = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    return kind(config=epviz.rllib.capture(config, folder, **options))


def runner_findings(folder):
    return [finding for finding in epviz.check(folder) if finding.code in CODES]


def steps_of(episode):
    """The game of a true episode, and its steps in the ledger's form."""
    games, steps = set(), [([], {}, {}) for _ in range(len(episode) + 1)]
    for name, track in episode._window.tracks.items():
        agent = (name or "agent").split(" #")[0]
        for env_t, (game, t) in zip(track.obs_t, track.observations, strict=True):
            assert t == env_t
            games.add(int(game))
            steps[env_t][0].append(agent)
        for env_t, action in zip(track.act_t, track.actions, strict=True):
            steps[env_t + 1][1][agent] = action
        for env_t, reward in zip(track.reward_t, track.rewards, strict=True):
            steps[env_t][2][agent] = reward
    for violation in episode.violations:  # What it had to set aside.
        agent, data = violation.agent_id.split(" #")[0], violation.data or {}
        observers, actions, rewards = steps[violation.env_t]
        observers += [agent] * ("observation" in data)
        for name, values in (("action", actions), ("reward", rewards)):
            values.update({agent: data[name]} if name in data else {})
    (game,) = games
    return game, [(sorted(observers), *rest) for observers, *rest in steps]


def assert_true_to(ledger, folder, runner, handed_on, unseen=0):
    """Each step is in the record once, and is in a chunk, named by a finding, or still running.

    Up to `unseen` steps may be missing at the ends of games, and nowhere else.
    """
    true = list(epviz.load(folder)) if any(folder.rglob("*.epv")) else []
    records = {episode.id_: steps_of(episode) for episode in true}
    recorded = dict(records.values())
    assert len(recorded) == len(true)
    for game, steps in recorded.items():
        assert steps == ledger.games[game][: len(steps)]
    assert sum(len(steps) - 1 for steps in ledger.games) - sum(map(len, true)) <= unseen
    spans = ((c, c.env_t if hasattr(c, "env_t") else c.t) for c in handed_on)
    stored = [(c.id_, t) for c, stop in spans for t in range(stop, stop - c.env_steps(), -1)]
    in_chunks = {ledger.in_rllib[step] for step in stored}
    named = {code: set() for code in CODES}
    for finding in runner_findings(folder) if true else ():
        if finding.episode_id in records:
            game = records[finding.episode_id][0]
            named[finding.code].update((game, env_t + 1) for env_t in finding.env_ts)
    assert not named["discarded-steps"] & in_chunks
    assert not named["missed-reset"] or ledger.flags in ("late", "never")
    accounted = in_chunks.union(*named.values())
    running = {getattr(env.unwrapped, "game", None) for env in runner.env.unwrapped.envs}
    for game, steps in recorded.items():
        left = [t for t in range(1, len(steps)) if (game, t) not in accounted]
        assert not left or (game in running and left == list(range(left[0], len(steps))))
