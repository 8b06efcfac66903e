"""Capture on env runners that are built directly, with no cluster."""

import errno
import pickle
import random
import shutil
import subprocess
import sys
import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe

import epviz
from epviz.engine.values import same
from epviz.io.errors import LoadError
from epviz.io.formats.capture import NOTES, writer
from epviz.io.formats.epv import packed
from epviz.io.formats.epv.codec import Encoder
from epviz.io.formats.epv.container import Writer
from epviz.io.loader import index_of
from epviz.rllib import capture
from tests.rllib.runners import ScriptedEnv, sample, scripted_config

pytestmark = pytest.mark.filterwarnings("error:epviz capture", "ignore:.*Overriding environment")


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """Files end where samples do, however slow the machine."""
    monkeypatch.setattr(writer, "INTERVAL", 600)


def step(observations, rewards, ends=False):
    flags = {"terminateds": {"__all__": ends}, "truncateds": {}}
    return {"observations": observations, "rewards": rewards, **flags}


# "a" waits from step 1 to step 4 and is paid meanwhile. It loses with no final observation.
GAME = {
    "reset": {"a": 1},
    "steps": [
        step({"b": 2}, {"a": 0.5}),
        step({"b": 3}, {"a": 0.25, "b": 1.0}),
        step({"b": 4}, {"b": 2.0}),
        step({"a": 5}, {"a": 4.0, "b": 8.0}),
        step({"b": 6}, {"a": 0.0}),
        step({"b": 7}, {"a": -1.0, "b": 16.0}, ends=True),
    ],
}


class Walk(gym.Env):
    """Five steps. It observes the step's number, and tells in its info which action it got."""

    observation_space = gym.spaces.Box(0, 9, (1, 1, 1))
    action_space = gym.spaces.Box(10, 20, (1,))

    def __init__(self, config):
        self.config = config
        self.buffer = np.zeros((1, 1, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        if self.t == self.config.get("fail_at") and self.config["failures"]:
            raise self.config["failures"].pop()
        return self.observe(), self.t / 2, False, self.t == 5, {"got": float(action[0])}

    def observe(self):
        self.buffer[...] = self.t + 1
        return self.buffer if self.config.get("reuse") else self.buffer.copy()


class Flatten(ConnectorV2):
    def recompute_output_observation_space(self, space, _):
        return gym.spaces.Box(0, 9, (space.shape[-1],))

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            if "obs" not in batch or (episode.id_,) not in batch["obs"]:
                self.add_batch_item(batch, "obs", episode.get_observations(-1), episode)
            batch["obs"][episode.id_,] = [batch["obs"][episode.id_,][0].ravel()]
        return batch


def walk_config(frames=1, **env_config):
    def pieces(*args):
        return [FrameStackingEnvToModule(num_frames=frames), Flatten()]

    return (
        PPOConfig()
        .environment(Walk, env_config=env_config)
        .env_runners(env_to_module_connector=pieces)
        .rl_module(model_config={"fcnet_hiddens": [4]})
        .debugging(seed=0)
    )


def game_config(env=ScriptedEnv):
    return scripted_config(GAME).environment(env).multi_agent(policies={"default_policy", "other"})


def tic_tac_toe_config():
    def either(agent, episode):
        return random.choice(["x", "o"])

    config = PPOConfig().environment(TicTacToe).debugging(seed=0)
    config.multi_agent(policies={"x", "o"}, policy_mapping_fn=either)
    return config.rl_module(model_config={"fcnet_hiddens": [4]})


def runner_of(config):
    kind = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    return kind(config=config)


def files(folder):
    return sorted(folder.rglob("*.epv"))


def entries(folder):
    return index_of(files(folder)).chunks("TRUE")


def true_episodes(folder):
    return [entry.read() for entry in entries(folder) if not entry.handed_on]


def chunks(folder):
    return [entry.read() for entry in entries(folder) if entry.handed_on and not entry.is_fed]


def content(episode):
    """All that an episode holds but its ids and spaces."""
    window = episode._state()["window"]
    dropped = ("id_", "observation_space", "action_space", "custom_data")
    tracks = {a: {k: v for k, v in t.items() if k not in dropped} for a, t in window["tracks"]}
    return {**window, "tracks": tracks, "violations": sorted(v[:4] for v in window["violations"])}


def events(episode, agent):
    track = episode._window.tracks[agent]
    return list(zip(track.reward_t, track.rewards, strict=True))


@pytest.mark.parametrize("fragment", [1, 5, 6])
def test_the_true_episode_keeps_what_rllib_loses(tmp_path, fragment):
    config = game_config()
    assert capture(config, tmp_path) is config
    handed = sample(runner_of(config), fragment, 6)
    true = true_episodes(tmp_path)[0]
    assert (true.id_, len(true), true.is_terminated) == (handed[0].id_, 6, True)
    assert true.violations == []
    assert events(true, "a") == [(1, 0.5), (2, 0.25), (4, 4.0), (5, 0.0), (6, -1.0)]
    assert true.agent_episodes["a"].get_rewards() == [4.75, -1.0]
    assert np.ravel(true.agent_episodes["b"].get_observations()).tolist() == [2, 3, 4, 6, 7]
    assert true.module_for("b") == "default_policy"
    assert true.agent_episodes["b"].action_space == gym.spaces.Discrete(3)
    assert entries(tmp_path)[0].paid == 30.75
    trained = sum(chunk.get_return() for chunk in chunks(tmp_path) if chunk.id_ == true.id_)
    assert (trained == 30.75) == (fragment == 6)


@pytest.mark.parametrize("fragment", [1, 2, 3])
def test_steps_in_which_nothing_happens_are_kept(tmp_path, fragment):
    idle = [step({}, {})] * 5
    steps = [*idle, step({"a": 2}, {"a": 1.0}), *idle, step({"a": 3}, {"a": 2.0}, ends=True)]
    config = scripted_config({"reset": {"a": 1}, "steps": steps})
    config.multi_agent(policies={"default_policy", "unused"})
    sample(runner_of(capture(config, tmp_path)), fragment, 12)
    true = true_episodes(tmp_path)[0]
    assert (len(true), events(true, "a")) == (12, [(6, 1.0), (12, 2.0)])
    assert [f.code for f in epviz.check(tmp_path) if f.severity != "info"] == []


CONFIGS = {
    "turns": tic_tac_toe_config,
    "turns in lists": lambda: tic_tac_toe_config().env_runners(episodes_to_numpy=False),
    "one agent": walk_config,
    "recurrent": lambda: walk_config().rl_module(
        model_config={"use_lstm": True, "lstm_cell_size": 4, "fcnet_hiddens": [4]}
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_samples_are_unchanged_and_stored_exactly(tmp_path, name):
    runs = []
    for on in (False, True):
        config = CONFIGS[name]().env_runners(num_envs_per_env_runner=3)
        runner = runner_of(capture(config, tmp_path, model_inputs=True) if on else config)
        runs.append(epviz.from_rllib(sample(runner, 12, 60)))
    stored = chunks(tmp_path)
    assert [chunk.id_ for chunk in stored] == [chunk.id_ for chunk in runs[1]]
    for plain, captured, loaded in zip(*runs, stored, strict=True):
        assert same(content(plain), content(captured))
        assert same(content(captured), content(loaded))
    true = true_episodes(tmp_path)
    assert sum(map(len, true)) == sum(map(len, stored)) >= 60
    assert {episode.id_ for episode in true} == {chunk.id_ for chunk in stored}
    assert [episode.violations for episode in true] == [[]] * len(true)
    assert any(true[0].custom_data[NOTES]["stateful"].values()) == (name == "recurrent")


def test_true_episodes_equal_uncut_chunks_and_inputs_go_to_their_agents(tmp_path):
    config = tic_tac_toe_config().env_runners(num_envs_per_env_runner=4)
    handed = runner_of(capture(config, tmp_path, model_inputs=True)).sample(num_episodes=6)
    true = {episode.id_: episode for episode in true_episodes(tmp_path)}
    for chunk in handed:
        for agent, theirs in chunk.agent_episodes.items():
            ours = true[chunk.id_].agent_episodes[agent]
            assert (ours.id_, ours.module_id) == (theirs.id_, theirs.module_id)
            for getter in ("get_observations", "get_actions", "get_rewards"):
                assert same(getattr(ours, getter)(), getattr(theirs, getter)())
            assert set(ours.extra_model_outputs) == set(theirs.extra_model_outputs)
            for key in theirs.extra_model_outputs:
                assert same(ours.get_extra_model_outputs(key), theirs.get_extra_model_outputs(key))
            track = true[chunk.id_]._window.tracks[agent]
            assert list(track.inputs) == list(track.act_t)
            seen = np.concatenate([inputs["obs"] for inputs in track.inputs.values()])
            assert same(seen, theirs.get_observations()[:-1])


def test_recorded_inputs_show_the_frames_that_a_cut_zeroed(tmp_path):
    config = walk_config(frames=4).env_runners(rollout_fragment_length=3)
    runner = runner_of(capture(config, tmp_path, model_inputs=True))
    runner.sample(), runner.sample()
    episode = true_episodes(tmp_path)[0]
    got = {t: inputs["obs"].tolist() for t, inputs in episode._track.inputs.items()}
    assert (got[0], got[3], got[4]) == ([[0, 0, 0, 1]], [[1, 2, 3, 4]], [[0, 3, 4, 5]])
    expected = {"episode_lookback_horizon": 1, "rollout_fragment_length": 3, "num_frames": 4}
    expected |= {"stateful": {"default_policy": False}, "num_learners": 0}
    for chunk in (episode, *chunks(tmp_path)):
        assert expected.items() <= chunk.custom_data[NOTES].items()
    assert "forward_exploration" not in vars(runner.module)


@pytest.mark.parametrize("mode", ["SYNC", "ASYNC"])
def test_actions_are_those_that_the_env_got(tmp_path, mode):
    config = walk_config().env_runners(gym_env_vectorize_mode=gym.VectorizeMode[mode])
    runner = runner_of(capture(config, tmp_path))
    (chunk,) = runner.sample(num_timesteps=5)
    runner.stop()
    (true,) = true_episodes(tmp_path)
    assert np.ravel(true.get_actions()).tolist() == [i["got"] for i in true.get_infos()[1:]]
    assert same(true.get_extra_model_outputs("model_actions"), chunk.get_actions())
    assert not same(true.get_actions(), chunk.get_actions())
    assert (true.is_truncated, true.get_return(), true._track.inputs) == (True, 7.5, {})


class Nested(gym.Env):
    observation_space = gym.spaces.Dict(at=gym.spaces.Discrete(3), pos=gym.spaces.Box(0, 9, (1,)))
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Discrete(3)])

    def __init__(self, config):
        self.pos = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.pos[:] = 0
        return {"at": 0, "pos": self.pos[:]}, {}

    def step(self, action):
        self.pos += 1
        return {"at": action[1], "pos": self.pos[:]}, 1, self.pos[0] == 3, False, {}


def test_nested_values_are_raw_although_a_connector_overwrites_them(tmp_path):
    config = walk_config().environment(Nested)
    config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    runner_of(capture(config, tmp_path)).sample(num_timesteps=3)
    (true,), (chunk,) = true_episodes(tmp_path), chunks(tmp_path)
    steps = enumerate(true.get_actions(), 1)
    assert same(true.get_observations()[1:], [{"at": a[1], "pos": [t]} for t, a in steps])
    assert chunk.get_observations().shape == (4, 4)
    assert [(v.code, v.env_t, v.data) for v in true.violations] == [
        ("reused-buffer", 1, {"leaf": "observations/pos"})
    ]


def test_the_users_callbacks_stay_and_their_changes_are_stored(tmp_path):
    calls = []

    class Mine(RLlibCallback):
        def on_episode_end(self, **kwargs):
            calls.append("class")

    def shape(*, samples, **kwargs):
        samples[0].rewards.data[0] = 99

    config = walk_config().callbacks(Mine, on_environment_created=lambda **_: calls.append("env"))
    capture(capture(config, tmp_path / "replaced"), tmp_path).callbacks(on_sample_end=shape)
    runner = runner_of(config)
    (handed,) = runner.sample(num_timesteps=5)
    handed.id_ = "renamed"
    assert calls == ["env", "class"]
    assert (chunks(tmp_path)[0].get_rewards(0), true_episodes(tmp_path)[0].get_rewards(0)) == (
        99,
        0.5,
    )
    assert not (tmp_path / "replaced").exists()
    assert pickle.loads(pickle.dumps(runner.config.callbacks_on_environment_created[1])).every == 1


def test_every_nth_episode(tmp_path):
    handed = sample(runner_of(capture(walk_config(), tmp_path, every=3)), 7, 35)
    ids = list(dict.fromkeys(chunk.id_ for chunk in handed))[::3]
    assert [(e.id_, len(e)) for e in true_episodes(tmp_path)] == [(name, 5) for name in ids]
    assert [c.id_ for c in chunks(tmp_path)] == [c.id_ for c in handed if c.id_ in ids]


def test_runners_share_the_disk_limit(tmp_path):
    config = capture(walk_config(), tmp_path, max_bytes=60_000)
    runners = runner_of(config), runner_of(config)
    with pytest.warns(RuntimeWarning, match="limit of 60,000 bytes") as caught:
        steps = sum(len(c) for _ in range(12) for r in runners for c in r.sample(num_timesteps=20))
    assert (steps, len([w for w in caught if "epviz" in str(w.message)])) == (480, 2)
    assert 45_000 < sum(file.stat().st_size for file in files(tmp_path)) <= 60_000
    assert len({file.parent for file in files(tmp_path)}) == 2
    assert 0 < sum(map(len, true_episodes(tmp_path))) == sum(map(len, chunks(tmp_path))) < 480


def test_an_unwritable_folder_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    config = capture(walk_config(), tmp_path / "file" / "run")
    with pytest.warns(RuntimeWarning, match="cannot write to .*run") as caught:
        assert sum(map(len, sample(runner_of(config), 5, 15))) == 15
    assert len([w for w in caught if "epviz" in str(w.message)]) == 1
    assert sum(map(len, sample(runner_of(config), 5, 15))) == 15  # Here the warning is an error.
    assert caplog.text.count("cannot write") == 1


@pytest.mark.parametrize("lost", range(5))
def test_after_a_full_disk_the_rest_of_an_episode_is_right(tmp_path, monkeypatch, lost):
    def full(path, durable):
        raise OSError(errno.ENOSPC, "No space left on device")

    sample(runner_of(capture(game_config(), tmp_path / "whole")), 1, 6)
    runner = runner_of(capture(game_config(), tmp_path / "holed"))
    sample(runner, 1, lost)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space left"):
        patch.setattr(writer, "atomic", full)
        sample(runner, 1, 1)
    sample(runner, 1, 5 - lost)
    (whole,), parts = true_episodes(tmp_path / "whole"), true_episodes(tmp_path / "holed")
    assert [(p.env_t_started, p.env_t) for p in parts] == [(0, lost), (lost + 1, 6)][not lost :]
    expected = whole.split([lost + 1], len_lookback_buffer=0)[1]
    assert (parts[-1].violations, parts[-1].agent_t_started) == ([], expected.agent_t_started)
    assert same(parts[-1].hanging_begin, expected.hanging_begin)
    assert same(
        parts[-1].get_sample_batch()["a"]["rewards"], expected.get_sample_batch()["a"]["rewards"]
    )
    for getter in ("get_observations", "get_actions", "get_rewards"):
        assert same(*(getattr(e, getter)(env_steps=False) for e in (parts[-1], expected)))


def test_a_single_agent_episode_whose_first_file_is_gone(tmp_path):
    sample(runner_of(capture(walk_config(), tmp_path)), 2, 6)
    files(tmp_path)[0].unlink()
    rest = true_episodes(tmp_path)[0]
    assert (rest.t_started, rest.get_rewards(), rest.is_done) == (2, [1.5, 2.0, 2.5], True)
    assert np.ravel(rest.get_observations()).tolist() == [3, 4, 5, 6]


def test_copied_files_repeat_chunks_but_not_true_steps(tmp_path):
    sample(runner_of(capture(game_config(), tmp_path / "run")), 2, 6)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert ([len(e) for e in true_episodes(tmp_path)], len(chunks(tmp_path))) == ([6], 6)


def test_listing_reads_only_the_index(tmp_path, monkeypatch):
    sample(runner_of(capture(game_config(), tmp_path)), 3, 6)
    monkeypatch.setattr(packed._Page, "at", lambda *_: pytest.fail("A page was read."))
    listed = [(e.start, e.stop, e.handed_on) for e in entries(tmp_path)]
    assert listed == [(0, 6, False), (0, 3, True), (3, 6, True)]
    with files(tmp_path)[0].open("wb") as file:
        damaged = Writer(file, Encoder())
        damaged.add({"kind": "capture-steps", "id": "no stop", "start": 0}, None)
        damaged.close()
    with pytest.raises(LoadError, match=r"00000000\.epv: its index is damaged"):
        epviz.load(files(tmp_path)[0])


def test_the_steps_before_a_crash_are_written(tmp_path):
    config = walk_config(fail_at=4, failures=[KeyError("broken")])
    with pytest.raises(RuntimeError):
        runner_of(capture(config, tmp_path)).sample(num_timesteps=5)
    assert ([len(e) for e in true_episodes(tmp_path)], chunks(tmp_path)) == ([3], [])


def test_episodes_that_rllib_drops_are_marked(tmp_path):
    config = walk_config(fail_at=4, failures=[KeyError("broken")])
    runner = runner_of(
        capture(config.fault_tolerance(restart_failed_sub_environments=True), tmp_path)
    )
    runner.sample(num_timesteps=7)[-1].is_truncated = True  # As a local Learner does.
    runner.sample(num_timesteps=1, force_reset=True)
    found = [(len(e), e.custom_data[NOTES]["abandoned"]) for e in true_episodes(tmp_path)]
    assert found == [(3, True), (5, False), (2, True), (1, False)]


def test_random_actions_may_come_before_the_models(tmp_path):
    runner = runner_of(capture(walk_config(), tmp_path, model_inputs=True))
    runner.sample(num_timesteps=2, random_actions=True)
    runner.sample(num_timesteps=3)
    (true,) = true_episodes(tmp_path)
    assert (len(true), true.violations, list(true._track.inputs)) == (5, [], [2, 3, 4])


def test_steps_are_written_during_a_long_sample(tmp_path, monkeypatch):
    def look(**kwargs):
        written.append(sum(map(len, true_episodes(tmp_path))))

    written = []
    monkeypatch.setattr(writer, "INTERVAL", 1e-9)
    runner_of(capture(game_config().callbacks(on_episode_step=look), tmp_path)).sample(
        num_timesteps=6
    )
    assert written == [0, 1, 2, 3, 4, 5]
    assert true_episodes(tmp_path)[0].agent_episodes["a"].get_rewards() == [4.75, -1.0]


@pytest.mark.parametrize("ending", ["stop", "timer"])
def test_tiny_samples_share_a_file(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(writer, "BURST", 2)
    runner = runner_of(capture(walk_config(), tmp_path))
    try:
        sample(runner, 1, 10)
        assert len(files(tmp_path)) == 2
        timer = runner._epviz_recorder._sink._timer
        runner.stop() if ending == "stop" else timer.function()
        timer.join(10)
        assert (len(files(tmp_path)), len(chunks(tmp_path)), timer.is_alive()) == (3, 10, False)
    finally:
        runner.stop()


class Reusing(ScriptedEnv):
    """One array for all observations, and one dict for all infos."""

    buffer, info = np.zeros(1, np.float32), {}

    def observe(self, values):
        (self.buffer[0],) = values.values()
        return dict.fromkeys(values, self.buffer)

    def step(self, actions):
        observations, *rest, _ = super().step(actions)
        self.info["t"] = self.t
        return observations, *rest, {"b": self.info} if "b" in observations else {}


class Constant(ScriptedEnv):
    buffer = np.zeros(1, np.float32)

    def observe(self, values):
        return dict.fromkeys(values, self.buffer)


def test_a_reused_buffer_is_noted_once_for_each_agent_and_leaf(tmp_path):
    sample(runner_of(capture(game_config(Reusing), tmp_path)), 3, 6)
    (true,) = true_episodes(tmp_path)
    assert [(v.code, v.agent_id, v.env_t, v.data["leaf"]) for v in true.violations] == [
        ("reused-buffer", "b", 2, "observations"),
        ("reused-buffer", "b", 2, "infos"),
        ("reused-buffer", "a", 4, "observations"),
    ]
    assert np.ravel(true.agent_episodes["b"].get_observations()).tolist() == [2, 3, 4, 6, 7]
    assert [info["t"] for info in true.agent_episodes["b"].get_infos()] == [1, 2, 3, 5, 6]
    sample(runner_of(capture(game_config(Constant), tmp_path / "constant")), 6, 6)
    assert true_episodes(tmp_path / "constant")[0].violations == []


@pytest.mark.parametrize("reuse", [False, True])
def test_a_single_agents_reused_buffer(tmp_path, reuse):
    sample(runner_of(capture(walk_config(reuse=reuse), tmp_path)), 5, 5)
    assert [v.code for v in true_episodes(tmp_path)[0].violations] == ["reused-buffer"] * reuse


def with_info(make):
    class Telling(ScriptedEnv):
        def step(self, actions):
            observations, *rest, _ = super().step(actions)
            return observations, *rest, {agent: {"it": make()} for agent in observations}

    return game_config(Telling)


def test_an_unstorable_value_is_stored_as_its_repr(tmp_path):
    with pytest.warns(RuntimeWarning, match="cannot store a _thread.lock") as caught:
        sample(runner_of(capture(with_info(threading.Lock), tmp_path)), 6, 12)
    assert len([w for w in caught if "epviz" in str(w.message)]) == 1
    for episode in (*true_episodes(tmp_path), *chunks(tmp_path)):
        assert "not stored: <unlocked" in repr(episode.agent_episodes["b"].get_infos(0))


def test_a_fault_in_capture_costs_one_episode(tmp_path):
    endless = []
    endless.append(endless)
    infos = iter([1, 2, endless])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = capture(with_info(lambda: next(infos, torch.ones(1))), tmp_path)
        assert sum(map(len, sample(runner_of(config), 6, 12))) == 12
    assert ["left out part" in str(w.message) for w in caught if "epviz" in str(w.message)] == [
        True
    ]
    assert [len(episode) for episode in true_episodes(tmp_path)] == [2, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "`every` to be a whole number"),
        ({"every": 1.5}, "`every` to be a whole number"),
        ({"max_bytes": "1GB"}, "`max_bytes` to be a whole number"),
        ({"when_full": "drop"}, '`when_full` to be "stop" or "rotate", got'),
        ({"folder": "s3://bucket/run"}, "local or mounted folder"),
        (
            {"config": PPOConfig().api_stack(enable_env_runner_and_connector_v2=False)},
            "old API stack",
        ),
        ({"config": {"env": "CartPole-v1"}}, "AlgorithmConfig, got dict"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        capture(**{"config": PPOConfig(), "folder": "run", **arguments})


def test_capture_is_reached_without_importing_ray():
    code = "import sys, epviz; print(epviz.rllib.capture.__name__, 'ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "capture False\n"


def test_load_reads_one_runners_folder_and_save_keeps_the_inputs(tmp_path):
    config = capture(game_config(), tmp_path / "run", model_inputs=True)
    for _ in range(2):
        sample(runner_of(config), 3, 6)
    assert [len(episode) for episode in epviz.load(tmp_path / "run")] == [6, 6]
    folder = files(tmp_path)[0].parent
    assert [len(chunk) for chunk in epviz.load(folder, rllib_chunks=True)] == [3, 3]
    (true,) = epviz.load(folder)
    epviz.save(true, tmp_path / "kept.epv")
    (kept,) = epviz.load(tmp_path / "kept.epv")
    assert same(content(kept), content(true))
    assert same(kept._window.tracks["a"].inputs, {0: {"obs": [[1]]}, 4: {"obs": [[5]]}})
