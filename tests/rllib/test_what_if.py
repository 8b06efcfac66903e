"""`what_if` gives the chunks of RLlib's real env runners, and names what they lose."""

import functools
import re
import sys

import gymnasium as gym
import numpy as np
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as RLlibEpisode
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.error import MultiAgentEnvError

import epviz
from epviz.engine.chunks import as_multi_agent
from epviz.rllib import capture, what_if
from epviz.testing import assert_clean
from tests import scripts
from tests.engine.support import SCENARIOS, scenario, scenario_chunks
from tests.io.test_offline import agent_rows, lines, without
from tests.rllib.runners import ScriptedEnv, scripted_config
from tests.rllib.test_capture import walk_config

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

REFUSED = [name for name in SCENARIOS if "add_env_step_refuses_step" in SCENARIOS[name]]
PLAYABLE = [name for name in SCENARIOS if name not in REFUSED]


def facts(chunk):
    """All that a chunk holds, lookback and contradictions included, in plain values."""
    window = as_multi_agent(chunk)._window
    tracks = {
        agent: (
            (track.t0, track.first, track.pruned, track.end, track.module_id),
            [list(times) for times in (track.obs_t, track.act_t, track.reward_t)],
            [scripts.plain(c.rows()) for c in (track.observations, track.actions, track.rewards)],
            {key: scripts.plain(column.rows()) for key, column in track.extras.items()},
            list(track.infos),
        )
        for agent, track in window.tracks.items()
    }
    problems = {(v.code, v.agent_id, v.env_t) for v in window.violations}
    edges = window.start, window.stop, window.lookback, window.terminated, window.truncated
    return type(chunk), chunk.id_, edges, tracks, problems


def errors(replay):
    return [(f.code, f.agent_id, f.env_t) for f in replay.findings if f.severity == "error"]


def rewards(chunks, agent):
    views = (chunk.agent_episodes[agent] for chunk in chunks if agent in chunk.agent_episodes)
    return [reward for view in views for reward in view.get_rewards()]


def advised_lookback(finding):
    return int(re.search(r"episode_lookback_horizon=(\d+)", finding.fix)[1])


def first_episode(runner, fragment, chunks=None):
    chunks = [] if chunks is None else chunks
    while not (chunks and chunks[-1].is_done):
        chunks += runner.sample(num_timesteps=fragment, force_reset=not chunks)[:1]
    return chunks


def true_episode(folder, id_):
    (episode,) = (episode for episode in epviz.load(folder) if episode.id_ == id_)
    return episode


def compare_with_runner(runner, folder, fragments, lookbacks):
    """The capture gives the true episode, with the actions and outputs of the runner's model.

    Returns the settings at which the runner raised.
    """
    runs, crashes = {}, {}
    for runner.config.episode_lookback_horizon in lookbacks:
        for fragment in fragments:
            setting = fragment, runner.config.episode_lookback_horizon
            try:
                first_episode(runner, fragment, runs.setdefault(setting, []))
            except IndexError as error:
                crashes[setting] = error
    runner.stop()
    truths = {episode.id_: episode for episode in epviz.load(folder)}
    for (fragment, lookback), real in runs.items():
        truth = truths[real[0].id_]
        replay = what_if(truth, fragment_length=fragment, lookback=lookback)
        assert list(map(facts, replay.chunks)) == list(map(facts, epviz.from_rllib(real)))
        raised = [f.message for f in replay.findings if f.code == "rllib-exception"]
        if error := crashes.get((fragment, lookback)):
            assert re.fullmatch(f"RLlib raises IndexError .*: {error}", *raised)
            continue
        assert raised == []
        replay = what_if(truth, fragment_length=fragment, lookback=lookback, num_learners=2)
        try:
            shards = TrainingData(episodes=real).shard(2, len_lookback_buffer=lookback)
        except Exception as error:
            assert any(f"raises {type(error).__name__}" in f.message for f in replay.findings)
        else:
            pieces = epviz.from_rllib([piece for shard in shards for piece in shard.episodes])
            expected = sorted(map(facts, pieces), key=lambda chunk: chunk[2])
            assert list(map(facts, replay.chunks)) == expected
    return list(crashes)


def two_module_config(script):
    return scripted_config(script).multi_agent(policies={"default_policy", "unused"})


@pytest.mark.parametrize("name", PLAYABLE)
def test_chunks_are_those_of_a_multi_agent_runner(name, tmp_path):
    runner = MultiAgentEnvRunner(capture(two_module_config(SCENARIOS[name]), tmp_path))
    crashes = compare_with_runner(runner, tmp_path, fragments=(1, 2, 3, 5), lookbacks=(0, 1, 3))
    assert {lookback for _, lookback in crashes} == ({0} if name == "turns" else set())
    assert not ray.is_initialized()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_chunks_are_those_of_a_single_agent_runner(env, tmp_path):
    config = PPOConfig().environment(env, env_config={"max_episode_steps": 11}).debugging(seed=0)
    config.rl_module(model_config={"fcnet_hiddens": [4]})
    runner = SingleAgentEnvRunner(config=capture(config, tmp_path))
    assert compare_with_runner(runner, tmp_path, fragments=(1, 4, 11), lookbacks=(0, 1, 6)) == []


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_episode_set_aside_raises_as_in_a_runner(name):
    with pytest.raises(MultiAgentEnvError) as caught:
        first_episode(MultiAgentEnvRunner(two_module_config(SCENARIOS[name])), 1)
    (episode,) = epviz.record(ScriptedEnv({"script": SCENARIOS[name]}))
    replay = what_if(episode, fragment_length=1)
    (finding,) = (f for f in replay.findings if f.code == "rllib-exception")
    assert finding.message.startswith("RLlib raises MultiAgentEnvError at env step 2")
    assert str(caught.value)[:50] in finding.message
    assert (finding.env_t, finding.severity) == (2, "error")
    assert finding.fix.startswith("Change the env.")
    assert [(chunk.env_t_started, chunk.env_t) for chunk in replay.chunks] == [(0, 1)]


def fed_directly(script, fragment, lookback):
    """RLlib's chunks from the script's own dicts, and whether it raised."""
    episode, chunks = scripts.start(script, RLlibEpisode), []
    try:
        for env_t in range(1, len(script) + 1):
            scripts.advance(episode, script, env_t)
            if done := episode.is_done:
                MultiAgentEnvRunner._prune_zero_len_sa_episodes(episode)
            episode.get_agents_that_stepped()
            if done or env_t % fragment == 0 or env_t == len(script):
                successor = None if done else episode.cut(lookback)
                if not done:
                    episode.validate()
                MultiAgentEnvRunner._prune_zero_len_sa_episodes(episode)
                chunks.append(episode.to_numpy())
                episode = successor
            if done:
                break
    except Exception:
        return chunks, True
    return chunks, False


@settings(max_examples=100)
@given(
    scripts.scripts(min_steps=1),
    st.integers(1, 4),
    st.integers(0, 3),
    st.sampled_from(["lists", "numpy", "cpu"]),
    st.booleans(),
)
def test_the_env_steps_are_restored_from_any_storage(script, fragment, lookback, backend, is_cut):
    source = scripts.play_chunks(script, backend=backend, cuts=[len(script) // 2] * is_cut)
    replay = what_if(source, fragment_length=fragment, lookback=lookback)
    expected, raised = fed_directly(script, fragment, lookback)
    assert list(map(facts, replay.chunks)) == list(map(facts, epviz.from_rllib(expected)))
    assert any("learner" not in f.message for f in replay.findings if "rllib" in f.code) == raised


def test_the_losers_reward_vanishes_and_is_named():
    game = scenario("no_final_observation")
    cut = what_if(game, fragment_length=2)
    assert (rewards(cut.chunks, "x"), rewards(cut.chunks, "o")) == ([0, 1], [])
    assert errors(cut) == [("lost-transition", "o", 1)]
    assert re.search("reward of -1.*paid at env step 3", cut.findings[0].message)
    assert repr(cut) == "<Replay: 2 chunks; findings: lost-transition>"
    with pytest.raises(AssertionError, match="lost-transition"):
        assert_clean(cut)
    whole = what_if(game, fragment_length=3)
    assert (rewards(whole.chunks, "o"), errors(whole)) == ([-1], [])
    assert_clean(whole)
    assert epviz.diff(game, scenario("no_final_observation")) == []


def test_sharing_among_learners_loses_a_transition():
    game = scenario("turns")
    for learners in (0, 1):
        assert errors(what_if(game, fragment_length=5, num_learners=learners)) == []
    shared = what_if(game, fragment_length=5, num_learners=2)
    assert [(chunk.env_t_started, chunk.env_t) for chunk in shared.chunks] == [(0, 2), (2, 5)]
    assert (rewards(shared.chunks, "o"), errors(shared)) == ([-24], [("lost-transition", "o", 1)])
    assert "num_learners" in shared.findings[0].fix


def test_an_exception_while_sharing_keeps_the_unshared_chunks():
    step = scripts.Step
    waits = step(("a",)), step(), step(), step((), ("a",), {"a": 1})
    game = scripts.play(scripts.Script(("a",), ("a",), waits))
    replay = what_if(game, fragment_length=3, num_learners=3)
    (finding,) = replay.findings
    assert re.match(r"RLlib raises TypeError at env step 0, .* among 3 Learners", finding.message)
    assert "num_learners=1" in finding.fix
    assert [(chunk.env_t_started, chunk.env_t) for chunk in replay.chunks] == [(0, 3), (3, 4)]


def test_an_episode_that_rllib_ends_too_soon():
    step = scripts.Step
    steps = (
        step(("a", "b"), ("a",), {"a": 1}, {"a": True}),
        step(),
        step(),
        step((), ("b",), {"b": 2}),
    )
    game = scripts.play(scripts.Script(("a", "b"), ("a", "b"), steps))
    replay = what_if(game, fragment_length=1, lookback=0)
    assert any("takes the episode for done" in f.message for f in replay.findings)
    assert replay.chunks[-1].is_done
    assert errors(what_if(game, fragment_length=4, lookback=0)) == []


def test_sources(tmp_path):
    game = scenario("turns")
    epviz.save(game, tmp_path / "turns.epv")
    chunks = scenario_chunks("turns", cuts=[1, 4])
    theirs = what_if(game, fragment_length=1).chunks
    expected = list(map(facts, what_if(game, fragment_length=3).chunks))
    for source in (tmp_path / "turns.epv", chunks[::-1], [*chunks, chunks[1]]):
        assert list(map(facts, what_if(source, fragment_length=3).chunks)) == expected
    for source in (epviz.to_rllib(game), epviz.to_rllib(chunks, prune=False), theirs):
        replay = what_if(source, fragment_length=3)
        assert (epviz.diff(replay.chunks, game), errors(replay)) == ([], [])


def test_an_observation_that_rllib_pruned_is_named():
    first = what_if(scenario("nap"), fragment_length=2).chunks[0]
    replay = what_if(first, fragment_length=1)
    assert [(f.agent_id, f.env_t) for f in replay.findings if "zeros stand in" in f.message] == [
        ("b", 0)
    ]


@pytest.mark.parametrize("name", ["turns", "nap", "no_final_observation", "team_reward"])
@pytest.mark.parametrize("lookback", [1, 2])
def test_an_episode_that_starts_midway(name, lookback):
    tail = scenario_chunks(name, cuts=[2], lookback=lookback)[1]
    replay = what_if(tail, fragment_length=2, lookback=lookback)
    whole = what_if(scenario(name), fragment_length=2, lookback=lookback)
    assert list(map(facts, replay.chunks)) == list(map(facts, whole.chunks[1:]))
    assert errors(replay) == errors(whole)


@pytest.mark.parametrize("held", [0, 2])
def test_a_single_agent_episode_that_starts_midway(held):
    (episode,) = epviz.record(gym.make("CartPole-v1"), seed=0)
    tail = episode.slice(slice(5, 14), len_lookback_buffer=held)
    replay = what_if(tail, fragment_length=4, lookback=3, num_frames=4)
    assert [(chunk.t_started, chunk.t) for chunk in replay.chunks] == [(5, 9), (9, 13), (13, 14)]
    assert (epviz.diff(replay.chunks, tail), replay.findings) == ([], [])


def test_an_episode_whose_steps_are_all_lookback_or_to_come():
    episode = epviz.MultiAgentEpisode(
        observations=[{"a": 0}, {"a": 1}], actions=[{"a": 5}], rewards=[{"a": 1.0}]
    )
    assert (what_if(episode, fragment_length=2).chunks, len(episode)) == ([], 0)
    episode.add_env_step({"a": 2}, {"a": 6}, {"a": 2.0})
    replay = what_if(episode, fragment_length=2)
    assert (epviz.diff(replay.chunks, episode), replay.findings) == ([], [])
    assert list(replay.chunks[0].agent_episodes["a"].observations.data) == [0, 1, 2]


@functools.cache
def long_turns():
    steps = [
        {"observations": {"xo"[t % 2]: t}, "rewards": {"ox"[t % 2]: 1}, "terminateds": {}}
        for t in range(1, 13)
    ]
    steps[-1].update(observations={"x": 12, "o": 12}, terminateds={"__all__": True})
    return {"reset": {"x": 0}, "steps": [{**step, "truncateds": {}} for step in steps]}


def test_zeroed_frames_are_counted_by_rllib_and_the_fix_works():
    (game,) = epviz.record(ScriptedEnv({"script": long_turns()}))
    replay = what_if(game, fragment_length=6, num_frames=3)
    assert sorted(errors(replay)) == [("short-lookback", "o", 6), ("short-lookback", "x", 6)]
    for finding in replay.findings[:2]:
        assert "FrameStackingLearner put zeros in place of 3 real frames" in finding.message
    enough = max(map(advised_lookback, replay.findings[:2]))
    assert enough == 5
    assert errors(what_if(game, fragment_length=6, num_frames=3, lookback=5)) == []
    assert errors(what_if(game, fragment_length=6, num_frames=3, lookback=4)) == [
        ("short-lookback", "o", 6)
    ]
    views = {"frames": epviz.ViewRequirement("obs", shift="-2:0")}
    assert errors(what_if(game, fragment_length=6, views=views)) == errors(replay)
    assert errors(what_if(game, fragment_length=6)) == []


def test_a_captures_own_frame_stack_is_checked(tmp_path):
    config = walk_config(frames=3)
    SingleAgentEnvRunner(config=capture(config, tmp_path)).sample(num_timesteps=5)
    episode = epviz.load(tmp_path)[0]
    (finding,) = what_if(episode, fragment_length=3).findings
    assert (finding.code, finding.env_t, advised_lookback(finding)) == ("short-lookback", 3, 2)
    assert "in place of 1 real frame " in finding.message
    assert what_if(episode, fragment_length=3, lookback=2).findings == []
    assert what_if(episode, fragment_length=3, num_frames=1).findings == []


def test_a_recurrent_turn_based_run_raises_as_rllibs_learner_pipeline_does(tmp_path):
    config = two_module_config(long_turns())
    model = {"use_lstm": True, "lstm_cell_size": 4, "fcnet_hiddens": [4], "max_seq_len": 4}
    config.rl_module(model_config=model)
    runner = MultiAgentEnvRunner(capture(config, tmp_path))

    def learn(chunks):
        pipeline = config.build_learner_connector(None, None)
        return pipeline(rl_module=runner.module, batch={}, episodes=chunks, shared_data={})

    real = first_episode(runner, 6)
    game = true_episode(tmp_path, real[0].id_)
    with pytest.raises(IndexError):
        learn(real)
    raised = [f for f in what_if(game, fragment_length=6).findings if f.code == "rllib-exception"]
    assert sorted((f.agent_id, f.env_t) for f in raised) == [("o", 6), ("x", 6)]
    assert all(f.message.startswith("RLlib raises IndexError") for f in raised)
    runner.config.episode_lookback_horizon = enough = max(map(advised_lookback, raised))
    assert errors(what_if(game, fragment_length=6, lookback=enough)) == []
    assert np.sum(learn(first_episode(runner, 6))["default_policy"]["rewards"].tolist()) == 12


@pytest.mark.parametrize(
    ("source", "options", "error", "says"),
    [
        (scenario("nap"), {"fragment_length": 0}, ValueError, "fragment_length must be at least 1"),
        (scenario("nap"), {"fragment_length": "auto"}, TypeError, "fragment_length must be an int"),
        (scenario("nap"), {"lookback": -1}, ValueError, "lookback must be at least 0"),
        (scenario("nap"), {"num_learners": 1.5}, TypeError, "num_learners must be an int"),
        (scenario("nap"), {"num_frames": 0}, ValueError, "num_frames must be at least 1"),
        ([scenario("nap"), scenario("turns")], {}, ValueError, "one episode to replay, got 2"),
        (scenario_chunks("nap", cuts=[1, 3])[::2], {}, ValueError, "env steps from 1 to 3"),
        (epviz.MultiAgentEpisode(), {}, ValueError, "nothing to replay"),
    ],
)
def test_bad_arguments(source, options, error, says):
    with pytest.raises(error, match=says):
        what_if(source, **{"fragment_length": 2, **options})


def test_without_rllib_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.rllib.env.multi_agent_episode", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "ray\[rllib\]"'):
        what_if(scenario("nap"), fragment_length=2)


def test_a_file_without_rewards_is_replayed_with_zeros(tmp_path):
    steps = agent_rows(0, [0, 1, 2, 3]) + agent_rows(1, [0, 1, 2, 3])
    (tmp_path / "steps.json").write_bytes(lines(without(steps, "rewards")))
    replay = what_if(tmp_path / "steps.json", fragment_length=2)
    assert [(len(chunk), chunk.get_return()) for chunk in replay.chunks] == [(2, 0), (1, 0)]
    assert {finding.code for finding in replay.findings} == {"protocol"}
