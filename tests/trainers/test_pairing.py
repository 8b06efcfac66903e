"""A wrapper's capture held against the trainer's own buffer."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torchrl.envs import GymWrapper, PettingZooWrapper

import epviz
from epviz.checks.coverage import Coverage, coverage_of
from epviz.sources import chunks_of, episodes_of
from tests.debugger.support import Page
from tests.trainers.sb3_runs import ENVS, model_of, vec_env


def trained(folder, kind, name, outside=None, steps=192, every=1, **options):
    env = epviz.capture(vec_env(name), folder, every=every)
    model = model_of(kind, outside(env) if outside else env, **options).learn(steps)
    env.close()
    return model


def records(*sources):
    episodes = episodes_of(list(sources))
    return [episodes.record(at) for at in range(len(episodes))]


def matched(found):
    """How many steps were matched, and how many were not."""
    pairings = [record.pairing for record in found]
    steps = sum(len(match.steps) for one in pairings for match in one.matches)
    return steps, sum(one.unmatched for one in pairings)


def told(*sources):
    findings = epviz.check(list(sources))
    assert not any("RLlib" in str(finding) for finding in findings)
    return {(finding.code, finding.severity) for finding in findings}


def stacked(env):
    return VecFrameStack(env, 3)


@pytest.mark.parametrize(
    ("kind", "name", "outside", "not_compared"),
    [
        (PPO, "cart", None, ()),
        (PPO, "cart", VecNormalize, ("observations", "rewards")),
        (PPO, "cart", stacked, ()),
        (PPO, "lake", None, ()),
        (PPO, "dict", None, ()),
        (A2C, "narrow", None, ()),
        (A2C, "pendulum", VecNormalize, ("observations", "rewards")),
        (PPO, "image", None, ()),
        (DQN, "image", stacked, ()),
        (DQN, "cart", None, ()),
        (SAC, "narrow", None, ()),
        (SAC, "pendulum", VecNormalize, ()),
    ],
)
def test_a_healthy_run_matches_whole_with_no_finding(tmp_path, kind, name, outside, not_compared):
    model = trained(tmp_path, kind, name, outside)
    buffer = model.rollout_buffer if kind in (PPO, A2C) else model.replay_buffer
    for source in model, buffer:
        found = records(tmp_path, source)
        assert matched(found) == (96, 0)
        assert {record.pairing.not_compared for record in found if record.handed_on} == {
            not_compared
        }
        # The buffer has the last 48 of each env's 96 steps.
        for record in found:
            began = record.truth[0].custom_data["epviz_capture"]["first_step"]
            held = [t for c in record.handed_on for t in range(c.env_t_started, c.env_t)]
            assert held == [t for t in range(record.truth[0].env_t) if began + t >= 48]
        both = epviz.check([tmp_path, source])
        assert both == epviz.check(source) == []
        said = [limit for limit in both.limits if "not compared" in limit]
        assert len(said) == bool(not_compared)
        assert all(" and ".join(not_compared) in limit for limit in said)


def test_actions_that_cannot_be_compared_are_said_to_be_so(tmp_path):
    pendulum, forces = gym.make("Pendulum-v1", max_episode_steps=20), np.eye(2, dtype="f4")
    motors = gym.wrappers.TransformAction(pendulum, np.diff, spaces.Box(0, 1, (2,)))
    env = epviz.capture(motors, tmp_path)
    pushes = gym.wrappers.TransformAction(env, forces.__getitem__, spaces.Discrete(2))
    model = PPO("MlpPolicy", pushes, n_steps=64, n_epochs=1, seed=0).learn(64)
    env.close()
    found = epviz.check([tmp_path, model])
    assert found == []
    assert "the buffer's actions have another form than the env's" in found.limits[-1]


def test_a_report_names_the_capture_and_sets_a_fixs_code_as_code(tmp_path):
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": False}, "buffer_size": 400}
    model = trained(tmp_path / "run", SAC, "pendulum", **options)
    d = epviz.show([tmp_path / "run", model])
    d.episode = 0
    report = d.export(tmp_path / "report.html").read_text()
    assert f"Source: {tmp_path / 'run'} and episodes in memory." in report
    for page in report, Page(d, "Findings").html:
        assert "Store <code>terminated</code> and <code>truncated</code> apart" in page


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("ppo")), trained(folder, PPO, "cart")


@pytest.fixture(scope="module")
def dqn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dqn")
    return folder, trained(folder, DQN, "cart", buffer_size=400).replay_buffer


def overwrite_flags(buffer):
    buffer.dones[:] = 0


def keep_resets(buffer):
    buffer.next_observations[:95] = buffer.observations[1:96]


def forget_timeouts(buffer):
    buffer.timeouts[:] = 0


def end_early(buffer):
    buffer.dones[3, 0] = 1


def add_bonus(buffer):
    buffer.rewards[30, 1] += 1


def halve_rewards(buffer):
    buffer.rewards /= 2


def change_observation(buffer):
    buffer.observations[3, 0, 2] += 1


def shift_actions(buffer):
    buffer.actions[1:96] = buffer.actions[:95].copy()


@pytest.mark.parametrize(
    ("bug", "code", "severity"),
    [
        (overwrite_flags, "autoreset", "error"),
        (keep_resets, "autoreset", "error"),
        (forget_timeouts, "lost-bootstrap", "error"),
        (end_early, "changed-ending", "warning"),
        (add_bonus, "changed-reward", "warning"),
        (halve_rewards, "changed-reward", "warning"),
        (change_observation, "changed-observation", "warning"),
        (shift_actions, "changed-action", "warning"),
    ],
)
def test_a_buffer_with_a_bug_still_matches_and_the_bug_is_named(dqn, bug, code, severity):
    folder, buffer = dqn[0], copy.deepcopy(dqn[1])
    bug(buffer)
    assert matched(records(folder, buffer)) == (192, 0)
    assert told(folder, buffer) == {(code, severity)}


def test_a_finding_is_at_the_true_step(dqn):
    folder, buffer = dqn[0], copy.deepcopy(dqn[1])
    buffer.rewards[3, 1] = 5
    (finding,) = epviz.check([folder, buffer])
    (true,) = chunks_of(folder, finding.episode_id)
    np.testing.assert_array_equal(true.get_observations(finding.env_t), buffer.observations[3, 1])
    assert "earned +1, but the trainer's buffer has +5." in finding.message


def test_a_time_limit_with_no_value_added_is_a_lost_bootstrap(ppo):
    buffer = copy.deepcopy(ppo[1].rollout_buffer)
    buffer.rewards[:] = 1
    assert told(ppo[0], buffer) == {("lost-bootstrap", "warning")}


def test_a_buffer_of_another_run_is_not_paired(ppo, dqn):
    found = records(ppo[0], dqn[1])
    assert matched(found) == (0, 192)
    findings = epviz.check([ppo[0], dqn[1]])
    assert findings == []
    assert any("not found in the capture" in limit for limit in findings.limits)


def test_a_capture_that_leaves_episodes_out_matches_the_others(tmp_path):
    model = trained(tmp_path, DQN, "cart", every=3, buffer_size=400)
    kept = sum(map(len, epviz.load(tmp_path)))
    assert matched(records(tmp_path, model)) == (kept, 192 - kept)
    assert told(tmp_path, model) == set()


def test_a_stage_that_some_episodes_have_is_not_called_unseen(ppo):
    coverage = Coverage()
    for record in records(*ppo):
        coverage.add(coverage_of(record))
    stored = sum(bool(record.handed_on) for record in records(*ppo))
    assert coverage.sentences()[:3] == [
        "Seen: env steps.",
        "Not seen: model inputs, train batches.",
        f"Seen in part: stored steps, for {stored} of {coverage.episodes} episodes.",
    ]
    assert "stored steps" in epviz.check(list(ppo)).not_seen


def test_the_table_has_the_true_steps_with_the_buffers_numbers(ppo):
    rows = epviz.table(list(ppo), per="step")
    assert len(rows) == 192
    assert set(rows["reward"]) == {1}
    assert rows["trained"].isna().all()
    advantages = ppo[1].rollout_buffer.advantages.ravel()
    assert sorted(rows["advantage"].dropna()) == sorted(advantages)


def test_the_debugger_draws_the_buffer_beneath_and_shows_its_numbers(ppo, tmp_path):
    folder, buffer = ppo[0], copy.deepcopy(ppo[1].rollout_buffer)
    buffer.rewards[20, 0] = 3
    d = epviz.show([folder, buffer])
    (finding,) = epviz.check([folder, buffer])
    d.episode = finding.episode_id
    d.cursor = "agent", finding.env_t
    page = Page(d, "Policy")
    assert page.row("reward") == ["reward", "3"]
    assert page.row("value target")[1] == f"{buffer.returns[20, 0]:.4g}"
    assert f"log-probability is {buffer.log_probs[20, 0]:.4g}" in page.text
    assert d.signals == ["value", "advantage"]
    # The episode ran out of time, and the value that was added to its last reward is no change.
    assert Page(d, "Rewards").rows()[1] == ["agent", "16", "15", "0", "1", "0"]
    d.cut()
    assert d.findings == [finding]
    assert "buffer, chunk 1" in d.export(tmp_path / "report.html").read_text()


class Walk(gym.Env):
    """Every episode is the same."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 1.0, False, self.t == 3, {}


def looped(folder, make, mode, steps=62):
    """Each row's observation, action, reward, flags and next observation, as `step` gave them."""
    env = epviz.capture(gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode), folder)
    (observation, _), rows = env.reset(seed=0), []
    env.action_space.seed(0)
    for _ in range(steps):
        after, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        rows.append((observation, action, reward, terminated, truncated, after))
        observation = after
    env.close()
    return list(map(np.stack, zip(*rows, strict=True)))


def topics(*sources):
    return {(finding.code, finding._topic) for finding in epviz.check(list(sources))}


@pytest.mark.parametrize("make", [ENVS["cart"], ENVS["pendulum"], ENVS["lake"], Walk])
def test_the_autoreset_bugs_of_a_loop_are_named(tmp_path, make):
    def found(folder, arrays, autoreset, spare=0, **more):
        episodes = epviz.from_rollout(*arrays, autoreset=autoreset, **more)
        assert matched(records(folder, episodes))[1] <= spare
        return topics(folder, episodes) - topics(folder)

    *arrays, _ = looped(folder := tmp_path / "next", make, "NextStep")
    assert found(folder, arrays, "next-step") == set()
    assert found(folder, arrays, "same-step") == {("autoreset", "reset as transition")}
    *arrays, after = looped(folder := tmp_path / "same", make, "SameStep")
    assert found(folder, arrays, "same-step") == set()
    bug = found(folder, arrays, "same-step", next_observations=after)
    assert bug == {("autoreset", "reset as final")}
    assert ("autoreset", "step as reset") in found(folder, arrays, "next-step", spare=1)


def test_steps_that_fit_in_several_places_are_not_paired(tmp_path):
    *arrays, _ = looped(tmp_path, Walk, "SameStep")
    episodes = epviz.from_rollout(*(rows[:9] for rows in arrays), autoreset="same-step")
    assert matched(records(tmp_path, episodes)) == (0, 18)
    assert any("several places" in limit for limit in epviz.check([tmp_path, episodes]).limits)


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize("name", ["lake", "pendulum", "turns"])
def test_a_torchrl_rollout_matches_with_its_one_hots_and_masks(tmp_path, name):
    if name == "turns":
        env = epviz.capture(tictactoe_v3.env(), tmp_path)
        wrapped = PettingZooWrapper(env, use_mask=True, categorical_actions=True, seed=0)
    else:
        wrapped = GymWrapper(env := epviz.capture(ENVS[name](), tmp_path))
        wrapped.set_seed(0)
    torch.manual_seed(0)
    batch = wrapped.rollout(40, break_when_any_done=False)
    env.flush()
    steps, unmatched = matched(records(tmp_path, batch))
    assert (steps >= 39, unmatched) == (True, 0)  # A player may still wait for its next turn.
    assert told(tmp_path, batch) == set()
    batch["next", *["player_1"] * (name == "turns"), "reward"][2] += 3
    assert told(tmp_path, batch) == {("changed-reward", "warning")}


def test_an_episode_in_several_chunks_matches_whole(tmp_path):
    *arrays, _ = looped(tmp_path, ENVS["pendulum"], "SameStep")
    first, *rest = epviz.from_rollout(*arrays, autoreset="same-step")
    sliced = [first[:3], first[3:], *rest]
    assert matched(records(tmp_path, sliced)) == (arrays[2].size, 0)
    assert epviz.check([tmp_path, sliced]).limits == epviz.check([tmp_path, first, rest]).limits


def test_a_step_that_is_left_out_is_lost(tmp_path):
    *arrays, _ = looped(tmp_path, ENVS["pendulum"], "SameStep")
    episodes = epviz.from_rollout(*(np.delete(a, 16, 0) for a in arrays), autoreset="same-step")
    lost = [f for f in epviz.check([tmp_path, episodes]) if f.code == "lost-transition"]
    assert [finding.env_ts for finding in lost] == [(5,), (5,)]
