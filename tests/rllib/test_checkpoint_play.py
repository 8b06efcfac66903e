"""A restored checkpoint beside the runner of the algorithm that saved it."""

import pickle
import shutil
import sys
import types
from functools import cache

import msgpack
import numpy as np
import pytest
import ray
import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune import Checkpoint

import epviz
from epviz.engine.view import ChunkView
from epviz.envs.examples import Rescue, TicTacToe
from epviz.live.game import Game as Live
from epviz.rllib import capture, policy
from tests.debugger.support import Page
from tests.rllib.checkpoints import LSTM, Drift, Game, flattened_and_filtered, saved, small

NESTED = spaces.Dict(at=spaces.Box(0, 50, (2,)), mode=spaces.Discrete(3))
MASKED = spaces.Dict(observations=spaces.Box(-1, 1, (2,)), action_mask=spaces.Box(0, 1, (3,)))
THRUST = spaces.Box(2, 6, (2,))
IMAGE = spaces.Box(-1, 1, (4, 4, 1))


class LastThrust(SingleAgentObservationPreprocessor):
    """RLlib's own piece for previous actions takes no Box."""

    def recompute_output_observation_space(self, observations, actions):
        return spaces.Box(-99, 99, (5,))

    def preprocess(self, observation, episode):
        last = episode.get_actions(-1) if len(episode) else np.zeros(2)
        return np.float32([*observation / 99, *last])


def game(name, mapping, model=None):
    config = small(env=Game, connectors=flattened_and_filtered(True), model=model, game=name)
    agents = Game({"game": name}).possible_agents
    return config.multi_agent(
        policies={mapping(agent, None) for agent in agents}, policy_mapping_fn=mapping
    )


CONFIGS = {
    "flattened and filtered": lambda: small(
        connectors=flattened_and_filtered(False), observations=NESTED
    ),
    "frame stack": lambda: small(
        connectors=lambda *_: FrameStackingEnvToModule(num_frames=3),
        model={"conv_filters": [[2, 2, 2]]},
        observations=IMAGE,
    ),
    "LSTM": lambda: small(
        connectors=lambda *_: [
            PrevActionsPrevRewards(n_prev_actions=1, n_prev_rewards=2),
            FlattenObservations(),
        ],
        model=LSTM,
        observations=spaces.Box(-1, 1, (2,)),
    ),
    "unsquashed": lambda: small(connectors=lambda *_: LastThrust(), actions=THRUST),
    "clipped": lambda: small(APPOConfig, actions=THRUST).environment(
        normalize_actions=False, clip_actions=True
    ),
    "masked": lambda: small(observations=MASKED).rl_module(
        rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule)
    ),
    "SAC": lambda: small(SACConfig, observations=spaces.Box(-1, 1, (2,)), actions=THRUST),
    "turns": lambda: game("turns", lambda agent, *_, **__: f"plays-{agent}", LSTM),
    "clocks": lambda: game("clocks", Rescue.module_for),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The checkpoint, its capture, an env, and the runner's episodes with and without exploring."""

    @cache
    def make(name):
        config, folder = CONFIGS[name](), tmp_path_factory.mktemp("trial lr=0.1,50%")
        capture(config, folder / "capture", learner=False)
        episodes = saved(config, folder / "checkpoint_000010")
        return types.SimpleNamespace(
            path=folder / "checkpoint_000010",
            capture=folder / "capture",
            env=config.env(config.env_config),
            greedy=episodes[0],
            exploring=episodes[1],
        )

    return make


def lives(episode):
    return getattr(episode, "agent_episodes", {"agent": episode})


def column(life, key="action_dist_inputs"):
    return np.array(life.get_extra_model_outputs(key))


def scores(d):
    found = d._session.state.lanes.learnings[0].scored_by(d._session.extras.scorer)
    found.advance()
    assert [scored.failure for scored in found.agents.values() if scored.failure] == []
    return {
        agent: np.array([outputs["action_dist_inputs"] for outputs in scored.outputs])
        for agent, scored in found.agents.items()
    }


@pytest.mark.parametrize("name", CONFIGS)
def test_it_plays_and_scores_with_the_runners_distributions(made, name):
    run = made(name)
    files = sorted(run.capture.rglob("*"))
    restored = policy(run.path, explore=False)
    # A second episode would differ if the first had updated a filter.
    for episode in epviz.record(run.env, restored, episodes=2):
        assert lives(episode).keys() == lives(run.greedy).keys()
        for agent, theirs in lives(run.greedy).items():
            assert column(lives(episode)[agent]) == pytest.approx(column(theirs), abs=1e-4)
            assert np.isfinite(column(lives(episode)[agent], "vf_preds")).all()
    page = Page(epviz.show(episode), "Policy")
    assert "entropy" in page.text and "cannot be read" not in page.text

    # The capture has the env's observations, and RLlib's episode those that connectors left.
    (true,) = (one for one in epviz.load(run.capture) if one.id_ == run.exploring.id_)
    for source in true, run.exploring:
        found = scores(epviz.show(source, policy=restored))
        for agent, theirs in lives(run.exploring).items():
            assert np.ptp(column(theirs), axis=0).max() > 1e-2
            assert found[agent][: len(theirs)] == pytest.approx(column(theirs), abs=1e-4)
    assert sorted(run.capture.rglob("*")) == files and not ray.is_initialized()


def test_the_panel_says_which_connectors_had_already_run(made):
    run = made("flattened and filtered")
    page = Page(epviz.show(run.exploring, policy=policy(run.path)), "Policy")
    assert "FlattenObservations and MeanStdFilter did not run again" in page.text
    # Converting an episode does not make its observations those of a runner.
    played = epviz.record(run.env, policy(run.path), seed=0)[0]
    found = scores(epviz.show(epviz.to_rllib(played), policy=policy(run.path)))
    assert found["agent"] == pytest.approx(column(played), abs=1e-5)


def test_box_actions_are_fitted_as_the_config_says(made):
    for name, fit in ("unsquashed", lambda x: 4 + 2 * x), ("clipped", lambda x: x):
        episode = epviz.record(made(name).env, policy(made(name).path), seed=0)[0]
        expected = np.clip(fit(column(episode, "model_actions")), 2, 6)
        assert np.array(episode.get_actions()) == pytest.approx(expected, abs=1e-5)


def test_a_played_action_that_is_not_the_policys_is_what_it_then_sees(made):
    run = made("unsquashed")
    episode = epviz.record(run.env, lambda _: np.float32([5, 2]), max_steps=2)[0]
    player, life = policy(run.path).begin(), ChunkView(episode).agents[None]
    choice = player.choose(types.SimpleNamespace(history=life), THRUST, np.random.default_rng(0))
    assert choice.inputs["obs"][0, 3:].tolist() == [0.5, -1]


def test_the_value_is_that_of_the_learners_module(made):
    run = made("masked")
    episode = epviz.record(run.env, restored := policy(run.path), seed=0)[0]
    seen = torch.tensor(np.array([one["observations"] for one in episode.get_observations()[:-1]]))
    module = restored.restored.module["default_policy"]
    expected = module.vf(module.encoder.critic_encoder({"obs": seen})["encoder_out"])[:, 0]
    assert column(episode, "vf_preds") == pytest.approx(expected.tolist(), abs=1e-5)
    assert all(action != t % 3 for t, action in enumerate(episode.get_actions()))


def test_dqn_explores_as_far_as_training_had_come(tmp_path):
    config = small(DQNConfig, n=60).training(epsilon=[[0, 1.0], [1000, 0.2]])
    greedy, _ = saved(config, tmp_path)
    metrics = MetricsLogger(root=True)
    metrics.log_value(("env_runners", "num_env_steps_sampled_lifetime"), 500, reduce="lifetime_sum")
    (tmp_path / "algorithm_state.pkl").write_bytes(
        pickle.dumps({"metrics_logger": metrics.get_state()})
    )
    env = Drift({"n": 60})
    episode = epviz.record(env, policy(tmp_path, explore=False))[0]
    assert episode.get_actions() == list(greedy.get_actions())
    episode = epviz.record(env, policy(tmp_path), seed=0)[0]
    q_values, probs = column(episode, "qf_preds"), np.exp(column(episode))
    assert probs == pytest.approx(0.2 + 0.4 * np.eye(3)[q_values.argmax(1)])
    assert column(episode, "vf_preds") == pytest.approx(q_values.max(1))
    assert 0.2 < np.mean(episode.get_actions() != q_values.argmax(1)) < 0.6


def test_a_seed_repeats_the_draws_and_leaves_torch_alone(made):
    run, state = made("clocks"), torch.get_rng_state()
    restored = policy(run.path)
    a, b, c = (epviz.record(run.env, restored, seed=seed)[0] for seed in (1, 1, 2))
    assert a.get_actions() == b.get_actions() != c.get_actions()
    assert torch.equal(state, torch.get_rng_state())


def test_it_is_one_of_several_policies_in_an_env_that_rllib_never_saw(made, tmp_path):
    restored = policy(made("turns").path)
    for policies in {"x": None, "o": restored}, {"default_policy": None, "plays-o": restored}:
        episode = epviz.record(TicTacToe(), policies, seed=0)[0]
        assert [episode.module_for(agent) for agent in "xo"] == ["default_policy", "plays-o"]
        x, o = (episode.agent_episodes[agent] for agent in "xo")
        assert not x.extra_model_outputs
        found = scores(epviz.show(episode, policy=restored))
        assert found["o"] == pytest.approx(column(o), abs=1e-5) and len(found["x"]) == len(x)
        assert "module plays-x" in Page(epviz.show(episode, policy=restored), "Policy").text
        (path := tmp_path / "episode.pkl").write_bytes(pickle.dumps(episode))
        for again in pickle.loads(path.read_bytes()), *epviz.load(path):
            assert [again.module_for(agent) for agent in "oz"] == ["plays-o", "default_policy"]


def test_agents_get_its_modules_and_keep_them_and_their_state_through_a_rewind(made):
    restored = policy(made("turns").path)
    assert epviz.record(TicTacToe(), restored)[0].module_for("o") == "plays-o"
    draws = iter(["plays-o", "plays-o", "plays-x", "plays-x"])
    live = Live(TicTacToe(), restored, seed=0, agent_to_module_mapping_fn=lambda *_: next(draws))
    live.run(2)
    before = live.turns()["x"].choice
    live.rewind(2)
    after = live.turns()["x"].choice
    assert [live.episode.module_for(agent) for agent in "xo"] == ["plays-o"] * 2
    assert (after.action, after.outputs["vf_preds"]) == (before.action, before.outputs["vf_preds"])


def test_each_step_is_run_once(made):
    restored, calls = policy(made("turns").path), []
    for _, module in restored.restored.module.items():
        module.pi.register_forward_hook(lambda *_: calls.append(1))
    assert len(epviz.record(TicTacToe(), restored, seed=0)[0]) == len(calls) > 1


def test_a_single_agent_checkpoint_plays_each_side_on_its_own(tmp_path):
    space = TicTacToe().observation_spaces["x"]
    env = {"observations": space, "actions": spaces.Discrete(9)}
    saved(small(connectors=lambda *_: FlattenObservations(), model=LSTM, **env), tmp_path)
    episode = epviz.record(TicTacToe(), restored := policy(tmp_path), seed=3)[0]
    for life in episode.agent_episodes.values():
        alone = scores(epviz.show(life, policy=restored))
        assert next(iter(alone.values())) == pytest.approx(column(life), abs=1e-5)


def test_an_env_that_it_was_not_trained_on_is_named(made):
    single, multi = (policy(made(name).path) for name in ("LSTM", "turns"))
    with pytest.raises(ValueError, match=r"observation space Box\(-1.0, 1.0, \(2,\).*has Box\(-99"):
        epviz.record(Drift(), single)
    with pytest.raises(ValueError, match=r"action space Box\(2.0, 6.0.*has Box\(0.0, 6.0"):
        epviz.record(Drift({"actions": spaces.Box(0, 6, (2,))}), policy(made("clipped").path))
    with pytest.raises(ValueError, match=r"agents \['o', 'x'\], but not for 'scout'"):
        epviz.record(Rescue(), multi)
    with pytest.raises(ValueError, match="the env has a single agent"):
        epviz.record(Drift(), multi)


def test_tunes_folders_stand_for_their_latest_checkpoint(made, tmp_path):
    path = made("masked").path
    for name in "a/checkpoint_000009", "a/checkpoint_000010":
        shutil.copytree(path, tmp_path / name)
    result = types.SimpleNamespace(checkpoint=Checkpoint(str(tmp_path / "a/checkpoint_000010")))
    assert {str(policy(one)) for one in (tmp_path, tmp_path / "a", result)} == {"checkpoint_000010"}
    shutil.copytree(path, tmp_path / "b/checkpoint_000001")
    with pytest.raises(ValueError, match=r"2 runs.*a.checkpoint_000010, b.checkpoint_000001"):
        policy(tmp_path)


def test_what_is_no_whole_checkpoint_is_refused(made, tmp_path):
    whole = made("flattened and filtered").path
    for path, kind, words in (
        (tmp_path / "nowhere", FileNotFoundError, "no folder"),
        (tmp_path, ValueError, "not an RLlib Algorithm checkpoint"),
        (whole / "learner_group", ValueError, "only a part"),
        (whole / "algorithm_state.pkl", ValueError, "only a part"),
        ("s3://bucket/run", ValueError, "local folder"),
        (3, TypeError, "got int"),
    ):
        with pytest.raises(kind, match=words):
            policy(path)
    (tmp_path / "old/policies").mkdir(parents=True)
    (tmp_path / "old/algorithm_state.pkl").touch()
    with pytest.raises(ValueError, match="old API stack"):
        policy(tmp_path / "old")
    weights = "learner_group/learner/rl_module/default_policy/module_state.pkl"
    for at, (file, content, words) in enumerate(
        [
            (weights, b"\x80\x04", "cut short"),
            (weights, pickle.dumps({}), "no weights for encoder"),
            ("env_runner/env_to_module_connector/MeanStdFilter/state.pkl", None, "is missing"),
        ]
    ):
        path = shutil.copytree(whole, tmp_path / str(at)) / file
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            policy(tmp_path / str(at))


def test_nothing_restores_a_checkpoint_unasked(made):
    run = made("masked")
    for call in (
        lambda: epviz.record(run.env, run.path),
        lambda: epviz.record(run.env, {"agent": str(run.path)}),
        lambda: epviz.show(run.capture, policy=run.path),
    ):
        with pytest.raises(TypeError, match=r"epviz.rllib.policy\(path\). That runs"):
            call()
    for read in epviz.load, epviz.show, epviz.check:
        with pytest.raises(ValueError, match=r"is an RLlib checkpoint.*epviz.rllib.policy"):
            read(run.path)


def test_only_the_code_that_acts_must_be_here(tmp_path, monkeypatch):
    """The function that makes the connectors needs the env too, so the saved pieces serve."""
    for name, kind in ("their_env", Drift), ("their_piece", MeanStdFilter):
        module = types.ModuleType(name)
        module.Own = type("Own", (kind,), {"__module__": name})
        monkeypatch.setitem(sys.modules, name, module)
    piece = sys.modules["their_piece"].Own
    config = small(
        env=sys.modules["their_env"].Own, connectors=lambda env, *_: env.num_envs * [piece()]
    )
    greedy, _ = saved(config, tmp_path)
    # As a run with GPUs and only remote runners leaves it.
    path = tmp_path / "class_and_ctor_args.pkl"
    stored = pickle.loads(path.read_bytes())
    stored["ctor_args_and_kwargs"][0][0].update(num_gpus_per_learner=1, num_gpus_per_env_runner=1)
    path.write_bytes(ray.cloudpickle.dumps(stored))
    for pipeline in (tmp_path / "env_runner").glob("*_connector"):
        pipeline.rename(tmp_path / pipeline.name)
    shutil.rmtree(tmp_path / "env_runner")
    del sys.modules["their_env"]
    episode = epviz.record(Drift(), policy(tmp_path, explore=False))[0]
    assert column(episode) == pytest.approx(column(greedy), abs=1e-5)
    del sys.modules["their_piece"]
    with pytest.raises(ImportError, match=r"cannot be imported here: their_piece\.Own"):
        policy(tmp_path)


def test_a_msgpack_checkpoint_plays_the_same_and_leaves_msgpack_alone(made, tmp_path, monkeypatch):
    """RLlib has msgpack-numpy patch msgpack. The stand-in, as that does, makes it unpickle."""
    run, packb, unpackb = made("flattened and filtered"), msgpack.packb, msgpack.unpackb
    shutil.copytree(run.path, tmp_path, dirs_exist_ok=True)
    for path in list(tmp_path.rglob("*state.pkl")):
        path.with_suffix(".msgpack").write_bytes(packb(path.read_bytes()))
        path.unlink()

    def patch():
        msgpack.unpackb = lambda data, **_: pickle.loads(unpackb(data))
        msgpack.load = lambda file, **_: pickle.loads(unpackb(file.read()))

    monkeypatch.setitem(sys.modules, "msgpack_numpy", None)
    with pytest.raises(ImportError, match="pip install msgpack msgpack_numpy"):
        policy(tmp_path)
    monkeypatch.setitem(sys.modules, "msgpack_numpy", types.SimpleNamespace(patch=patch))
    episode = epviz.record(run.env, policy(tmp_path, explore=False))[0]
    assert column(episode) == pytest.approx(column(run.greedy), abs=1e-4)
    assert msgpack.unpackb is unpackb
