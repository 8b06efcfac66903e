"""Each finding across a run: it names the bug, its fix clears it, and its look-alikes pass."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

import epviz
from epviz.io.formats.capture import note_settings
from epviz.rllib import capture
from tests.checks.support import found
from tests.rllib.test_capture import runner_of, tic_tac_toe_config


class Drift(gym.Env):
    """Shows noise, and is truncated after `length` steps. `config` seeds its bugs."""

    observation_space, action_space = spaces.Box(-99, 99, (3,)), spaces.Discrete(3)

    def __init__(self, config=None, **more):
        self.config = {"length": 5, **(config or {}), **more}
        self.own = np.random.default_rng(0) if self.config.get("own_seed") else None

    def observe(self):
        seen = (self.own or self.np_random).random(3, np.float32)
        return np.float32(self.config.get("sight", lambda seen, t: seen)(seen, self.t))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=self.config.get("reset_seed", seed))
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        is_late = self.t == self.config["length"]
        dies = self.np_random.random() < self.config.get("death", 0)
        as_end = self.config.get("terminates", False)
        ended = dies or (is_late and as_end)
        return self.observe(), 1.0, bool(ended), bool(is_late and not ended), {}


def played(policy=None, episodes=20, **bugs):
    return epviz.record(Drift(**bugs), policy, episodes=episodes, seed=0)


def codes(source):
    return [finding.code for finding in epviz.check(source)]


def stamped(episodes, **stamps):
    for episode in episodes:
        note_settings(episode, **stamps)
    return episodes


def ppo(**bugs):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment(Drift, env_config=bugs)
    return config.rl_module(model_config={"fcnet_hiddens": [4]})


def sampled(config, folder, samples=1, steps=60):
    runner = runner_of(capture(config, folder))
    for _ in range(samples):
        runner.sample(num_timesteps=None if config.batch_mode == "complete_episodes" else steps)
    runner.stop()
    return folder


# Constant observations


def blind(seen, t):
    return seen.astype(int)


def test_constant_observations():
    episodes = played(sight=blind)
    (finding,) = epviz.check(episodes)
    assert (finding.code, finding.severity) == ("constant-observation", "warning")
    assert finding.episode_id == episodes[0].id_
    assert "all 100 steps" in finding.message
    assert finding.message.endswith("This rests on 20 of 20 episodes.")
    assert codes(played()) == codes(episodes[:9]) == []


def test_observations_that_change_only_at_a_reset():
    def stale(count, steps=5):
        return [by_hand([at] * (steps + 1), itertools.cycle([0, 1])) for at in range(count)]

    (finding,) = epviz.check(stale(10))
    assert (finding.code, finding.severity) == ("constant-observation", "warning")
    assert "only when an episode began" in finding.message and "all 50 steps" in finding.message
    assert codes(stale(9, steps=9)) == codes(stale(60, steps=2)) == []
    assert codes([*stale(10), by_hand([0, 1, 1], [0, 1])]) == []


def test_a_speaker_who_only_sees_the_goal_is_no_stale_observation():
    def game(goal, pace):
        episode = epviz.MultiAgentEpisode()
        episode.add_env_reset(observations={"speaker": goal, "listener": goal})
        for t in range(1, 6):
            seen = {"speaker": goal, "listener": goal + pace * t}
            episode.add_env_step(seen, dict.fromkeys(seen, t % 2), dict.fromkeys(seen, 0.0))
        return episode

    assert codes([game(goal, 1) for goal in range(10)]) == []
    assert codes([game(goal, 0) for goal in range(10)]) == ["constant-observation"] * 2


def test_one_other_sight_anywhere_is_enough():
    assert codes(played(length=30, sight=lambda seen, t: [0, 0, t == 17])) == []
    assert codes([*played(sight=blind), *played(episodes=1, sight=lambda _, t: [t] * 3)]) == []


def by_hand(observations, actions):
    episode = epviz.SingleAgentEpisode()
    episode.add_env_reset(observations[0])
    for observation, action in zip(observations[1:], actions, strict=False):
        episode.add_env_step(observation, action, 0.0)
    return episode


@pytest.mark.parametrize(
    ("sight", "expected"),
    [
        (lambda t: "dark", ["constant-observation"]),
        (lambda t: "dark" * (t % 3), []),
        (lambda t: {"a": 1, "b": (np.zeros((2, 2)), None)}, ["constant-observation"]),
        (lambda t: {"a": 1, "b": (np.full((2, 2), t == 30), None)}, []),
        (lambda t: {"obs": 0, "action_mask": np.array([1, 1, t % 2])}, ["constant-observation"]),
        (lambda t: {"action_mask": np.array([1, 1, t % 2])}, []),
        (lambda t: np.zeros(t % 4), []),
        (lambda t: object(), []),
        (lambda t: {}, []),
    ],
)
def test_observations_of_any_form(sight, expected):
    episodes = [by_hand([sight(t) for t in range(41)], itertools.cycle([0, 1])) for _ in "ab"]
    assert [code for code in codes(episodes) if code != "shape-drift"] == expected


# One action


def test_a_policy_that_gives_one_action():
    (finding,) = epviz.check(played(lambda _: 2, 40))
    assert (finding.code, finding.severity) == ("policy-collapsed", "warning")
    assert "the action 2 at 200 of its last 200 steps" in finding.message
    assert (
        codes(played(lambda _: 2, 39)) == codes(played(lambda seen: int(seen[0] > 0.9), 60)) == []
    )


def test_only_a_collapse_that_lasts_to_the_end_counts():
    sound, stuck = played(length=50, episodes=4), played(lambda _: 1, 6, length=50)
    for iteration, episode in enumerate(sound + stuck):
        note_settings(episode, iteration=iteration)
    (finding,) = found(sound + stuck, "policy-collapsed")
    assert (finding.episode_id, finding._episodes, finding._since) == (stuck[0].id_, 6, 4)
    assert found(stuck + sound, "policy-collapsed") == []


def test_a_rare_other_action_is_still_a_collapse():
    turns = itertools.count()
    (finding,) = epviz.check(played(lambda _: int(next(turns) % 200 == 99), 10, length=50))
    assert "the action 0 at 497 of its last 500 steps" in finding.message


def test_an_action_that_is_stuck_at_its_bound():
    episodes = epviz.record(gym.make("Pendulum-v1"), lambda _: np.float32([2]), seed=0)
    assert "the action 2.0 at 200" in epviz.check(episodes)[0].message


def test_forced_moves_and_a_blind_agent_are_no_collapse():
    forced = [{"obs": t, "action_mask": np.array([1, 0])} for t in range(301)]
    assert codes(by_hand(forced, [0] * 300)) == []
    assert codes(played(lambda _: 0, 50, sight=blind)) == ["constant-observation"]


def test_sampling_actions_clears_a_collapse(tmp_path):
    def unlit(explore):
        config = ppo(length=50, sight=lambda seen, t: 1 + seen / 1e4).debugging(seed=0)
        return sampled(config.env_runners(explore=explore), tmp_path / str(explore), steps=250)

    assert (codes(unlit(False)), codes(unlit(True))) == (["policy-collapsed"], [])


# Time limits


@pytest.mark.parametrize("death", [0, 0.02])
def test_a_time_limit_that_terminates(death):
    episodes = played(length=12, terminates=True, death=death, episodes=30)
    (finding,) = epviz.check(episodes)
    at_limit = [episode for episode in episodes if len(episode) == 12]
    assert (finding.code, finding.severity) == ("time-limit-as-terminated", "warning")
    assert (finding.episode_id, finding.env_t) == (at_limit[0].id_, 12)
    assert f"{len(at_limit)} of 30 episodes" in finding.message
    assert codes(played(length=12, death=death, episodes=30)) == []


@pytest.mark.parametrize(
    "clock",
    [
        lambda seen, t: [*seen[:2], 1 - t / 5],
        lambda seen, t: [*seen[:2], t >= 4],
        lambda seen, t: [np.sin(2 * t), 0, 0],
        lambda seen, t: [*np.resize(seen, 300), t / 5],
    ],
)
def test_an_end_that_is_seen_coming_is_no_time_limit(clock):
    assert found(played(terminates=True, sight=clock), "time-limit-as-terminated") == []


def test_a_longer_episode_or_a_full_board_is_no_time_limit():
    longer = epviz.record(Drift(length=99), max_steps=6, seed=50)
    assert codes(played(terminates=True) + longer) == []
    games = epviz.record(tictactoe_v3.env(), episodes=60, seed=0)
    longest = [game for game in games if len(game) == max(map(len, games))]
    assert len(longest) > 10 and found(longest, "time-limit-as-terminated") == []


# Repeated episodes


def test_one_seed_at_every_reset():
    (finding,) = epviz.check(played(reset_seed=42))
    assert (finding.code, finding.severity) == ("repeated-episodes", "warning")
    assert finding.message.startswith("20 episodes have only 1 first observation")
    one_number = played(reset_seed=42, sight=lambda seen, t: [seen[0], 0, 0])
    assert "1 opening sequence" in epviz.check(one_number)[0].message


def test_a_fixed_start_and_a_count_are_no_repeats():
    assert codes(played(sight=lambda seen, t: seen if t else [0.1, 2 / 7, 0.625])) == []
    assert codes(played(sight=lambda seen, t: [t, t / 10, t / 3])) == []


def test_a_seed_with_whole_episodes(tmp_path):
    config = ppo().env_runners(batch_mode="complete_episodes", rollout_fragment_length=5)
    assert codes(sampled(config.copy().debugging(seed=1), tmp_path / "a", 8)) == [
        "repeated-episodes"
    ]
    assert codes(sampled(config, tmp_path / "b", 8)) == []


def test_envs_that_share_a_seed(tmp_path):
    def run(**bugs):
        config = ppo(**bugs).env_runners(num_envs_per_env_runner=3)
        return epviz.check(sampled(config, tmp_path / str(len(bugs)), steps=240))

    (finding,) = run(own_seed=True)
    assert "exactly 3 times. The run has 1 runner of 3 envs" in finding.message
    assert run() == []


def test_runners_that_play_the_same_games():
    def games(seed, runner):
        return stamped(
            epviz.record(tictactoe_v3.env(), episodes=15, seed=seed), worker_index=runner
        )

    (finding,) = found(games(0, 1) + games(0, 2), "repeated-episodes")
    assert "15 were played exactly 2 times" in finding.message
    assert found(games(0, 1) + games(100, 2), "repeated-episodes") == []


# Modules


def mapped(folder, mapping, steps=360):
    config = tic_tac_toe_config()
    config.multi_agent(policies={"p", "q"}, policy_mapping_fn=mapping).debugging(seed=None)
    sampled(config, folder, steps=steps)
    return [f for f in epviz.check(folder) if f.code.startswith("module-")]


def test_a_module_that_never_plays(tmp_path):
    (finding,) = mapped(tmp_path / "a", lambda *_, **__: "p")
    assert (finding.code, finding.severity) == ("module-unused", "warning")
    assert "the module 'q'" in finding.message
    assert found(epviz.load(tmp_path / "a")[:5], "module-unused") == []
    assert mapped(tmp_path / "b", lambda agent, *_, **__: "pq"[agent == "player1"]) == []


def test_an_agent_that_changes_its_module(tmp_path):
    turns = itertools.count()
    findings = mapped(
        tmp_path, lambda agent, *_, **__: "pq"[agent == "player1" and next(turns) % 2], 240
    )
    assert [(f.code, f.severity, f.agent_id) for f in findings] == [
        ("module-changed", "warning", "player1")
    ]
    episodes = epviz.load(tmp_path)
    example = next(at for at, e in enumerate(episodes) if e.id_ == findings[0].episode_id)
    assert episodes[example].module_for("player1") != episodes[example - 1].module_for("player1")


# States


class Memory:
    def __init__(self, initial):
        self.initial, self.state = initial, np.zeros(2, np.float32)

    def __call__(self, observation):
        before = self.initial(self.state) if observation[2] == 0 else self.state
        self.state = np.tanh(before + observation[:2])
        return 0, {"state_in": {"h": before}, "state_out": {"h": self.state}}


def remembering(initial):
    return played(Memory(initial), 4, sight=lambda seen, t: [*seen[:2], t])


def test_a_state_that_is_carried_on():
    episodes = remembering(lambda state: state)
    (finding,) = epviz.check(episodes)
    assert (finding.code, finding.episode_id, finding.env_t) == (
        "state-not-reset",
        episodes[1].id_,
        0,
    )
    assert "3 of 4 episodes" in finding.message
    rng = np.random.default_rng(0)
    assert codes(remembering(np.zeros_like)) == []
    assert codes(remembering(lambda _: rng.random(2, np.float32))) == []


def test_a_state_that_never_changes():
    assert codes(played(lambda _: (0, {"state_in": 0.0, "state_out": 0.0}), 4)) == []


# Advantages


def rollout(ending, stops=True, bootstraps=None, names=("vf_preds", "advantages"), lambda_=0.9):
    """Four episodes of six steps, with GAE over all of their rows as a trainer would run it."""
    rng = np.random.default_rng(0)
    values, finals, rewards = rng.normal(size=(4, 6)), rng.normal(size=4), rng.normal(size=(4, 6))
    bootstraps = ending == "truncated" if bootstraps is None else bootstraps
    advantages, later, following = np.zeros((4, 6)), 0.0, 0.0
    for at, t in reversed(list(np.ndindex(4, 6))):
        if t == 5 and (stops or at == 3):
            later, following = 0.0, finals[at] * bootstraps
        later = rewards[at, t] + 0.99 * following - values[at, t] + 0.99 * lambda_ * later
        advantages[at, t], following = later, values[at, t]
    columns = {"vf_preds": values, "advantages": advantages, "value_targets": advantages + values}
    episodes = [epviz.SingleAgentEpisode() for _ in range(4)]
    for at, episode in enumerate(episodes):
        episode.add_env_reset(0)
        for t in range(6):
            outputs = {name: np.float32(columns[name][at, t]) for name in names}
            ends = {ending: t == 5}
            episode.add_env_step(t + 1, 0, rewards[at, t], extra_model_outputs=outputs, **ends)
    return episodes


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize("names", [("vf_preds", "advantages"), ("vf_preds", "value_targets")])
@pytest.mark.parametrize("lambda_", [0.9, 1.0])
def test_advantages_that_run_into_the_next_episode(ending, names, lambda_):
    episodes = rollout(ending, stops=False, names=names, lambda_=lambda_)
    (finding,) = epviz.check(episodes)
    assert (finding.code, finding.episode_id, finding.env_t) == (
        "advantage-leak",
        episodes[0].id_,
        5,
    )
    assert "3 of the 3" in finding.message and "next episode" in finding.message
    assert codes(rollout(ending, names=names, lambda_=lambda_)) == []


def test_a_termination_that_is_bootstrapped():
    (finding,) = epviz.check(rollout("terminated", bootstraps=True))
    assert "4 of the 4 terminations" in finding.message


def test_advantages_that_are_not_gae_are_left_alone():
    assert codes(rollout("terminated", stops=False, names=["advantages"])) == []


@pytest.mark.parametrize(
    "episodes",
    [
        lambda: played(sight=blind),
        lambda: played(lambda _: 2, 40),
        lambda: played(terminates=True),
        lambda: played(reset_seed=42),
    ],
)
def test_evaluation_neither_causes_a_finding_nor_hides_one(episodes):
    assert codes(stamped(episodes(), evaluation=True)) == []
    others = stamped(played(length=9), evaluation=True)
    assert codes(episodes() + others) == codes(episodes()) != []


@pytest.mark.parametrize(
    "value",
    [
        lambda t: torch.zeros(2, device="meta"),
        lambda t: {"a": torch.zeros(2, device="meta")},
        lambda t: torch.full((2,), t, dtype=torch.bfloat16),
        lambda t: np.array([np.inf, -np.inf, np.nan, 1e308, 1e308]),
        lambda t: {"a": 1} if t % 2 else [1.5, None],
        lambda t: 10**400 + t,
        lambda t: 1j * t,
        lambda t: np.zeros((0, 3)),
        lambda t: None,
    ],
)
@pytest.mark.filterwarnings("error")
def test_odd_values_cost_no_episode_its_check(value):
    episode = epviz.SingleAgentEpisode()
    episode.add_env_reset(value(0))
    for t in range(1, 9):
        outputs = dict.fromkeys(("state_in", "state_out", "vf_preds", "advantages"), value(t))
        episode.add_env_step(
            value(t), value(t), 1.0, terminated=t == 8, extra_model_outputs=outputs
        )
    assert not any(finding._episodes for finding in epviz.check(episode))
