"""RLlib's chunks against the true episode: each change is named, and a healthy run has none."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)

import epviz
from epviz.checks import ledger
from epviz.checks.suite import check_episode
from epviz.engine.view import ChunkView
from epviz.rllib import capture, what_if
from epviz.sources import episodes_of
from tests import scripts
from tests.checks.support import (
    SCENARIOS,
    edited,
    found,
    recorded,
    runner_for,
    sampled,
    scripted_config,
    step,
)
from tests.checks.test_healthy import gymnasium_config
from tests.rllib.test_capture import runner_of
from tests.scripts import Script, Step

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

SURVIVOR = {  # "a" dies, and a time limit later truncates "b" by its own flag.
    "reset": {"a": 0, "b": 0},
    "steps": [
        step({"a": 1, "b": 1}, {"a": 1, "b": 1}),
        step({"a": 2, "b": 2}, {"a": 1, "b": 1}, {"a": True}),
        step({"b": 3}, {"b": 1}),
        step({"b": 4}, {"b": 1}, truncateds={"b": True, "__all__": True}),
    ],
}


def editing(edit):
    """A callback that edits each agent's part of each chunk."""

    class Editing(RLlibCallback):
        def on_sample_end(self, *, samples, **kwargs):
            for chunk in samples:
                for part in getattr(chunk, "agent_episodes", {None: chunk}).values():
                    edit(part)

    return Editing


def places(findings):
    return [(f.code, f.severity, f.agent_id, f.env_t) for f in findings]


def both_sides(folder):
    episodes = episodes_of(folder)
    return episodes[0], episodes.record(0).handed_on


def test_a_survivor_that_rllib_terminates(tmp_path):
    (chunk,) = sampled(SURVIVOR, 4, tmp_path / "run")
    assert chunk.agent_episodes["b"].is_terminated
    (finding,) = found(tmp_path / "run")
    assert places([finding]) == [("lost-bootstrap", "error", "b", 4)]
    assert "is truncated at env step 4, but RLlib's chunk has it as terminated" in finding.message
    assert places(found(chunk)) == [("lost-bootstrap", "warning", "b", 4)]
    assert found(chunk)[0].fix == finding.fix

    true = recorded(SURVIVOR)
    epviz.save(true, tmp_path / "true.epv")
    copies = pickle.loads(pickle.dumps(true)), tmp_path / "true.epv", true.split([1, 3])
    assert found(true) == []
    for source in (true, both_sides(tmp_path / "run")[0], *copies):
        replay = what_if(source, fragment_length=9)
        assert places(replay.findings) == places([finding])
        assert epviz.diff(source, replay.chunks)[0] == (
            (4, "b", "end", "truncated", "terminated and truncated")
        )


@pytest.mark.parametrize("fragment", [3, 4])
@pytest.mark.parametrize("dies", ["terminateds", "truncateds"])
@pytest.mark.parametrize("flags", [("b",), ("__all__",), ("b", "__all__")])
def test_a_replay_ends_the_survivor_as_a_runner_does(fragment, dies, flags):
    game = edited(SURVIVOR, 2, **{"terminateds": {}, dies: {"a": True}})
    game = edited(game, 4, truncateds=dict.fromkeys(flags, True))
    runner = runner_for(game)
    real = [runner.sample(num_timesteps=min(fragment, 4 - t))[0] for t in range(0, 4, fragment)]
    lost = real[-1].agent_episodes["b"].is_terminated
    replay = what_if(recorded(game), fragment_length=fragment)
    assert replay.chunks[-1].agent_episodes["b"].is_terminated == lost
    assert any(f.code == "lost-bootstrap" for f in replay.findings) == lost
    assert not lost or (dies == "terminateds" and "b" in flags)


def test_a_changed_value_is_named_with_its_leaf_and_step(tmp_path):
    def edit(part):
        if part.agent_id == "b" and part.t_started == 2:
            part.observations.data[-2] = 9

    config = scripted_config(edited(SURVIVOR, 4, truncateds={"__all__": True}))
    config.multi_agent(policies={"default_policy", "unused"}).callbacks(editing(edit))
    runner = runner_of(capture(config, tmp_path))
    runner.sample(num_timesteps=2), runner.sample(num_timesteps=2)
    (finding,) = found(tmp_path)
    assert places([finding]) == [("changed-observation", "warning", "b", 3)]
    assert finding.message.endswith("They differ in 'obs': [3.0] != [9.0].")


def test_a_changed_action_shows_through_rescaling(tmp_path):
    def edit(part):
        part.actions.data[1] += 1

    config = gymnasium_config("Pendulum-v1").callbacks(editing(edit))
    runner_of(capture(config, tmp_path)).sample(num_timesteps=4)
    assert places(found(tmp_path)) == [("changed-action", "warning", "agent", 1)]
    assert [d[:3] for d in epviz.diff(*both_sides(tmp_path))] == [(1, "agent", "actions")]


def test_what_rllibs_slices_change_is_put_down_to_them():
    waits = Step(("a",)), Step((), ("a",), {"a": 1}), Step(("a",)), Step()
    vectors = Script(("a",), ("a",), (*waits, Step((), ("a",), {"a": 1})), vector_actions=True)
    moves = (Step(("a",), ("a",), {"a": 1}),) * 5
    dies = Script(("a",), ("a",), (*moves, Step(("a",), ("a",), {"a": 1}, {"__all__": True})))
    for script, fragment, code in ((vectors, 4, "changed-action"), (dies, 2, "changed-ending")):
        game = scripts.play(script)
        findings = what_if(game, fragment_length=fragment, lookback=3, num_learners=2).findings
        assert [f.code for f in findings] == [code]
        assert all("num_learners=1" in f.fix for f in findings)
        assert what_if(game, fragment_length=fragment, lookback=3).findings == []


def test_a_newcomer_that_comes_as_the_last_agent_ends_and_its_fix():
    def game(*joins):
        steps = (
            Step(("a",), ("a", *joins), {"a": 1}),
            Step(("a", *joins), ("a", "b"), {"a": 1, "b": 0}, {"a": True}),
            Step(("b",), ("b",), {"b": 1}),
        )
        return what_if(scripts.play(Script(("a", "b"), ("a",), steps)), fragment_length=9)

    (finding,) = game().findings
    assert places([finding]) == [("lost-transition", "error", None, 2)]
    assert "a step before the last agent ends" in finding.fix
    assert game("b").findings == []


def test_a_reward_before_a_late_action_and_its_fix():
    def replayed(*steps):
        return what_if(scripts.play(Script(("a",), ("a",), steps)), fragment_length=9).findings

    late = replayed(Step((), (), {"a": 1}), Step(("a",), ("a",), {"a": 2}))
    (finding,) = (f for f in late if f.code == "changed-reward")
    assert "act in the step right after its observation" in finding.fix
    assert replayed(Step(("a",), (), {"a": 1}), Step((), ("a",), {"a": 2})) == []


def test_what_a_late_action_leaves_hanging_is_not_put_down_to_a_concat():
    waits = Step(("a",), ("a",), {"a": 0, "b": 1})
    late = Step(("a", "b"), ("a", "b"), {"a": 0, "b": 2})
    played = scripts.play(Script(("a", "b"), ("a", "b"), (waits, waits, late, late)))
    (stale,) = (f for f in what_if(played, fragment_length=3).findings if f.code == "stale-hanging")
    assert "act in the step right after its observation" in stale.fix


class Anything(gym.Env):
    """Observes random values of any space, for six steps."""

    def __init__(self, config):
        self.observation_space, self.action_space = config["spaces"]
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, False, self.t == 6, {}


class OtherActions(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        return {**batch, "actions_for_env": 1 - np.asarray(batch["actions"])}


def sending_other_actions():
    config = gymnasium_config("CartPole-v1")
    build = config.build_module_to_env_connector

    class Config(type(config)):
        def build_module_to_env_connector(self, *args, **kwargs):
            pipeline = build(*args, **kwargs)
            pipeline.append(OtherActions())
            return pipeline

    config.__class__ = Config
    return config


def with_piece(config, piece):
    return config.env_runners(env_to_module_connector=lambda *_: piece())


BOX = spaces.Box(2, 3, (2,), np.float64)
NESTED = spaces.Dict(box=BOX, parts=spaces.Tuple([spaces.Discrete(3), BOX]))
HEALTHY = {
    "rescaled": lambda: gymnasium_config("Pendulum-v1"),
    "clipped": lambda: gymnasium_config("Pendulum-v1").environment(
        normalize_actions=False, clip_actions=True
    ),
    "remapped": sending_other_actions,
    "lists": lambda: gymnasium_config("Pendulum-v1").env_runners(episodes_to_numpy=False),
    "nested actions": lambda: gymnasium_config(Anything).environment(
        env_config={"spaces": (BOX, NESTED)}
    ),
    "flattened": lambda: with_piece(
        gymnasium_config(Anything).environment(env_config={"spaces": (NESTED, BOX)}),
        FlattenObservations,
    ),
    "normalised": lambda: with_piece(gymnasium_config("CartPole-v1"), MeanStdFilter),
    "previous actions": lambda: with_piece(
        gymnasium_config("CartPole-v1"),
        lambda: [PrevActionsPrevRewards(n_prev_actions=1), FlattenObservations()],
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_findings(tmp_path, name):
    runner = runner_of(capture(HEALTHY[name]().env_runners(num_envs_per_env_runner=2), tmp_path))
    for _ in range(4):
        runner.sample(num_timesteps=8)
    assert found(tmp_path) == []
    true, chunks = both_sides(tmp_path)
    rewritten = name in ("flattened", "normalised", "previous actions")
    assert {d.leaf for d in epviz.diff(true, chunks)} == ({"obs"} if rewritten else set())
    replay = what_if(true, fragment_length=4)
    assert replay.findings == epviz.diff(replay.chunks, true) == []


@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize("multi_agent", [False, True])
def test_a_random_warm_up_is_no_fault(tmp_path, multi_agent, envs):
    config = gymnasium_config("Pendulum-v1")
    if multi_agent:
        config = scripted_config(edited(SURVIVOR, 4, truncateds={"__all__": True}))
        config.multi_agent(policies={"default_policy", "unused"})
    runner = runner_of(capture(config.env_runners(num_envs_per_env_runner=envs), tmp_path))
    chunks = runner.sample(num_timesteps=envs, random_actions=True)
    chunks += runner.sample(num_timesteps=3 * envs)
    assert found(tmp_path) == found(chunks) == []


def test_a_random_action_that_waits_for_its_observation(tmp_path):
    runner = runner_for(SCENARIOS["nap"], tmp_path)
    runner.sample(num_timesteps=4, random_actions=True), runner.sample(num_timesteps=1)
    (finding,) = found(tmp_path, "ragged-columns")
    assert finding.agent_id == "b"
    assert "before the cut at env step 4, as a random action does" in finding.message


@settings(max_examples=60)
@given(
    scripts.scripts(ids=scripts.TEXT_IDS, min_steps=2, late_actions=False),
    st.integers(1, 4),
    st.integers(0, 3),
)
def test_a_cut_changes_no_value_and_every_lost_bootstrap_is_named(script, fragment, lookback):
    game = scripts.play(script, agent_module_ids={agent: agent for agent in script.agents})
    replay = what_if(game, fragment_length=fragment, lookback=lookback)
    assert not [f for f in replay.findings if f.code.startswith("changed-")]
    parts = [(a, p) for chunk in replay.chunks for a, p in chunk.agent_episodes.items() if len(p)]
    lost = {a for a, p in parts if p.is_terminated and not game.agent_episodes[a].is_terminated}
    named = {f.agent_id for f in replay.findings if f.code == "lost-bootstrap"}
    ended_early = any(f.agent_id is None for f in replay.findings)
    assert named <= lost if ended_early else named == lost


def crowd(steps):
    """Three agents at a time. In each step the oldest dies and a new one comes."""
    episode = epviz.MultiAgentEpisode()
    episode.add_env_reset(observations=dict.fromkeys(range(3), 0))
    for t in range(steps):
        acting = dict.fromkeys(range(t, t + 3), 1)
        seen = dict.fromkeys(range(t, t + 4), t + 1)
        episode.add_env_step(seen, acting, acting, terminateds={t: True})
    return episode


def test_the_work_on_an_agent_does_not_grow_with_the_episode(monkeypatch):
    def visits(steps):
        """How often a chunk is asked for its agents."""
        game, asked = crowd(steps), []
        chunks = what_if(game, fragment_length=5).chunks
        with monkeypatch.context() as patch:
            agents = ChunkView.agents.fget
            patch.setattr(ChunkView, "agents", property(lambda c: asked.append(1) or agents(c)))
            assert {f.code for f in check_episode([game], chunks)} <= {"time-map"}
            epviz.diff(game, chunks[:3] + chunks[4:])
        assert ledger.account(steps - 4, chunks, [game]).total(ledger.Fate.HANDED_ON) == 3
        return len(asked)

    assert visits(200) < 4.5 * visits(50)
