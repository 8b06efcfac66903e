"""The wrapper among the other parts of a training script."""

import signal
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import epviz

pytestmark = pytest.mark.filterwarnings("error:Training and eval env")


def cars():
    return make_vec_env("MountainCarContinuous-v0", 2, 0, env_kwargs={"max_episode_steps": 4})


@pytest.mark.parametrize("inside", [False, True])
def test_evaluation_with_normalising_trains_as_without_the_wrapper(tmp_path, inside):
    def train(wrap):
        env = VecNormalize(wrap(cars())) if inside else wrap(VecNormalize(cars()))
        judge = VecNormalize(cars(), training=False)
        model = A2C("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]})
        model.learn(20, EvalCallback(judge, eval_freq=10, n_eval_episodes=1, verbose=0))
        assert judge.obs_rms.count == env.obs_rms.count > 20
        return model, torch.nn.utils.parameters_to_vector(model.policy.parameters())

    model, weights = train(lambda env: epviz.capture(env, tmp_path))
    assert torch.equal(weights, train(lambda env: env)[1])
    model.env.flush()
    assert len(epviz.table(tmp_path, "step")) == 20
    assert epviz.check([tmp_path, model]) == []


def test_what_is_set_on_the_wrapper_reaches_the_vec_env(tmp_path):
    inner = VecNormalize(cars())
    epviz.capture(inner, tmp_path).training = False
    assert inner.training is False


@pytest.mark.parametrize(
    ("make", "is_bounded"),
    [
        (lambda: VecFrameStack(cars(), 2), False),
        (lambda: VecNormalize(cars(), norm_obs=False), True),
        (lambda: gym.wrappers.vector.NormalizeObservation(gym.make_vec("MountainCar-v0")), False),
    ],
)
def test_bounds_are_kept_unless_a_vector_wrapper_breaks_them(tmp_path, make, is_bounded):
    env = epviz.capture(make(), tmp_path)
    recorded = epviz.record(env, seed=0, max_steps=3)
    env.close()
    for episodes in recorded, epviz.load(tmp_path):
        assert episodes[0].observation_space.is_bounded() == is_bounded
        assert epviz.check(episodes) == []


class Unreset(gym.vector.VectorEnv):
    """Its second env ends at its third step, and goes on if it is not reset."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}  # noqa: RUF012
    num_envs = 2
    single_observation_space = single_action_space = gym.spaces.Discrete(9)

    def reset(self, **kwargs):
        self.t = 0
        return np.zeros(2, int), {}

    def step(self, actions):
        self.t += 1
        ended = np.array([False, self.t == 3])
        return np.full(2, self.t), np.ones(2), ended, np.zeros(2, bool), {}


@pytest.mark.parametrize("writes_between", [False, True])
@pytest.mark.parametrize("vector", [False, True])
def test_stepping_on_after_the_end_is_a_finding(tmp_path, vector, writes_between):
    inner = Unreset() if vector else gym.make("Acrobot-v1", max_episode_steps=3)
    env = epviz.capture(inner, tmp_path)
    env.reset(seed=0)
    with pytest.warns(RuntimeWarning, match="did not reset"):
        for _ in range(6):
            env.step(np.zeros(2, int) if vector else 0)
            if writes_between:
                env.flush()
    env.close()
    (finding,) = epviz.check(tmp_path)
    assert (finding.code, finding.severity) == ("missed-reset", "warning")
    assert finding.message.startswith("The episode ended at env step 3, and the loop")
    episodes = sorted((len(episode), episode.is_done) for episode in epviz.load(tmp_path))
    assert episodes == [(3, True), (6, False)][: 1 + vector]


def test_a_worker_keeps_its_way_of_being_terminated(tmp_path, monkeypatch):
    monkeypatch.setattr("multiprocessing.current_process", lambda: SimpleNamespace(daemon=True))
    before = signal.getsignal(signal.SIGTERM)
    env = epviz.capture(gym.make("Acrobot-v1"), tmp_path)
    env.reset()
    env.step(0)
    env.close()
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("name", ["vf_preds", "value", "values"])
def test_each_name_of_the_value_fills_its_column(tmp_path, name):
    env = epviz.capture(gym.make("Acrobot-v1"), tmp_path)
    env.reset()
    for value in torch.tensor([2.0, 3.0], requires_grad=True):
        env.note({name: value})
        env.step(0)
    env.close()
    assert epviz.table(tmp_path, "step")["value"].tolist() == [2, 3]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_autoreset_bugs_are_told_apart_where_observations_cannot_be_compared(tmp_path, mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}}
    env = epviz.capture(gym.make_vec("Blackjack-v1", 3, "sync", **options), tmp_path)
    seen, rows = [np.stack(env.reset(seed=0)[0], 1)], []
    for actions in np.random.default_rng(0).integers(2, size=(60, 3)):
        observations, *results, _ = env.step(actions)
        seen.append(np.stack(observations, 1))
        rows.append((actions, *results))
    env.close()
    seen, columns = np.array(seen), map(np.array, zip(*rows, strict=True))
    stored = epviz.from_rollout(
        seen[:-1], *columns, autoreset="same-step", next_observations=seen[1:]
    )
    messages = [f.message for f in epviz.check([tmp_path, stored]) if f.code == "autoreset"]
    assert {"in its place" in message for message in messages} == {mode == "SameStep"}
