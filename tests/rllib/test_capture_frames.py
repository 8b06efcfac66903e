"""`capture(render_every=n)`, on env runners that are built directly."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from mpe2 import simple_spread_v4
from pettingzoo.classic import connect_four_v3
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

import epviz
from epviz.debugger.html.frame_pane import frame_pane
from epviz.debugger.screen import open_session
from epviz.engine.view import ChunkView
from epviz.io.errors import LoadError
from epviz.rllib import capture
from epviz.rllib.capturing import Capture
from tests.films import filmed, picture, steps_drawn

pytestmark = pytest.mark.filterwarnings("error:epviz capture", "ignore:.*Overriding environment")


class Painter(gym.Env):
    """It draws the number of its step, on a ground whose shade it observes."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 255, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        self.config, self.render_mode = config, config.get("render_mode", "rgb_array")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.config.get("length") or self.np_random.integers(2, 6)
        return self.observe(), {}

    def observe(self):
        self.shade = self.np_random.integers(256)
        return np.float32([self.shade])

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, bool(self.t == self.length), False, {}

    def render(self):
        if self.t == self.config.get("fails_at"):
            raise RuntimeError("no display")
        if self.config.get("noisy"):
            pixels = np.random.default_rng(self.t).integers(0, 256, (40, 40, 3), np.uint8)
            pixels[0, 0] = self.t, 1, 2
            return pixels
        return picture(self.t, self.shade)


def vector_of(kind, mode):
    def make(config):
        envs = [lambda: Painter({})] * config["num_envs"]
        return kind(envs, autoreset_mode=gym.vector.AutoresetMode(mode))

    return make


def run(folder, env=Painter, env_config=None, envs=1, steps=(12, 12), multi=False, **options):
    config = PPOConfig().environment(env, env_config=env_config or {}, disable_env_checking=True)
    config.rl_module(model_config={"fcnet_hiddens": [4]}).debugging(seed=0)
    config.env_runners(num_envs_per_env_runner=envs, **options.pop("runners", {}))
    if multi:
        config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *a, **k: "p")
    capture(config, folder, **{"render_every": 1, "learner": False, **options})
    runner = (MultiAgentEnvRunner if multi else SingleAgentEnvRunner)(config=config)
    try:
        for count in steps:
            runner.sample(num_timesteps=count)
    finally:
        runner.stop()
    return epviz.load(folder)


def assert_filmed(episode, but=()):
    assert steps_drawn(episode) == [t for t in range(len(episode) + 1) if t not in but]
    own = episode.agent_episodes[0] if hasattr(episode, "agent_episodes") else episode
    for env_t in steps_drawn(episode):
        assert episode.get_frame(env_t)[1, 1, 0] == own.get_observations(env_t)[0]


@pytest.mark.parametrize("multi", [False, True])
def test_each_step_of_each_env_has_its_own_frame(tmp_path, multi):
    episodes = run(tmp_path, make_multi_agent(Painter) if multi else Painter, envs=3, multi=multi)
    assert sum(episode.is_done for episode in episodes) > 3
    for episode in episodes:
        assert_filmed(episode)
    assert not any(ChunkView(chunk).film for chunk in epviz.load(tmp_path, rllib_chunks=True))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        (gym.vector.SyncVectorEnv, "SameStep"),
        (gym.vector.AsyncVectorEnv, "NextStep"),
        (gym.vector.AsyncVectorEnv, "SameStep"),
    ],
)
def test_no_frame_is_of_the_episode_after(tmp_path, kind, mode):
    runners = {"gym_env_vectorize_mode": "vector_entry_point"}
    episodes = run(tmp_path, vector_of(kind, mode), envs=2, runners=runners)
    assert sum(episode.is_done for episode in episodes) > 3
    unseen = kind is gym.vector.AsyncVectorEnv and mode == "SameStep"
    for episode in episodes:
        assert_filmed(episode, but=[len(episode)] * (unseen and episode.is_done))


def test_it_films_every_nth_of_the_episodes_that_it_keeps(tmp_path):
    episodes = run(tmp_path, env_config={"length": 2}, steps=[28], every=2, render_every=3)
    assert [len(steps_drawn(episode)) for episode in episodes] == [3, 0, 0, 3, 0, 0, 3]
    assert "filmed 1 in 3" in frame_pane(open_session(episodes[1]))


def test_pettingzoo_is_filmed_through_rllibs_wrappers(tmp_path):
    def board(config):
        return PettingZooEnv(connect_four_v3.env(render_mode="rgb_array", screen_scaling=1))

    def spread(config):
        env = simple_spread_v4.parallel_env(max_cycles=2, render_mode="rgb_array")
        return ParallelPettingZooEnv(env)

    flat = {"env_to_module_connector": lambda *a, **k: FlattenObservations(multi_agent=True)}
    game = run(tmp_path / "board", board, steps=[3], multi=True, runners=flat)[0]
    walk = run(tmp_path / "spread", spread, steps=[3], multi=True)[0]
    assert len({game.get_frame(t).tobytes() for t in range(4)}) == 4
    assert walk.is_done
    assert [walk.get_frame(t).shape for t in range(3)] == [(700, 700, 3)] * 3


def test_trouble_with_rendering_costs_only_frames(tmp_path):
    with pytest.warns(RuntimeWarning, match="Rendering raised.*no display") as warned:
        episodes = run(tmp_path / "fails", env_config={"fails_at": 1})
    assert sum("epviz" in str(warning.message) for warning in warned) == 1
    assert sum(map(len, episodes)) == 24
    for episode in episodes:
        assert_filmed(episode, but=[1])
    with pytest.warns(RuntimeWarning, match='no render mode.*render_mode="rgb_array".*env_config'):
        episodes = run(tmp_path / "none", env_config={"render_mode": None})
    assert sum(map(len, episodes)) == 24
    assert "no render mode" in frame_pane(open_session(episodes[0]))


def test_frames_count_towards_the_limit_and_rotate_away(tmp_path):
    def size(name):
        return sum(file.stat().st_size for file in (tmp_path / name).rglob("*.epv"))

    long = {"env_config": {"noisy": True, "length": 20}, "steps": [80], "max_bytes": 200_000}
    with pytest.warns(RuntimeWarning, match="has reached the limit"):
        first = run(tmp_path / "stop", **long)[0]
    assert steps_drawn(first) == list(range(21))
    last = run(tmp_path / "rotate", when_full="rotate", **long)[-1]
    assert steps_drawn(last) == list(range(21))
    assert 150_000 < size("stop") <= 200_000
    assert 150_000 < size("rotate") <= 200_000
    for file in (tmp_path / "rotate").rglob("*.epv"):
        file.unlink()
    with pytest.raises(LoadError, match="rotated it away"):
        last.get_frame()


def test_an_older_hook_films_nothing_and_bad_counts_are_refused(tmp_path):
    hook = Capture(str(tmp_path), 1, False, None)
    del vars(hook)["render_every"]
    assert pickle.loads(pickle.dumps(hook)).render_every is None
    for bad in (0, True, 1.5):
        with pytest.raises(ValueError, match="`render_every` to be a whole number"):
            capture(PPOConfig(), tmp_path, render_every=bad)


def test_rllib_gets_no_frames():
    for episode in (filmed(), filmed(multi_agent=False)):
        assert b"PNG" not in pickle.dumps(epviz.to_rllib(episode).get_state())
