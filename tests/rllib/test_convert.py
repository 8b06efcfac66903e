"""`from_rllib` on real runners' chunks, and `to_rllib` in RLlib's connectors and buffers."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.learner import AddOneTsToEpisodesAndTruncate
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as RLlibSingle
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, MultiAgentEpisodeReplayBuffer

import epviz
from epviz.sources import episodes_of
from tests.rllib import games
from tests.rllib.games import KINDS, PATTERNS, SCENARIOS, game, plain, play, rewards, time_maps
from tests.rllib.runners import sample, scripted_runner

VALID = [name for name, script in SCENARIOS.items() if "total_paid" in script]


def held(episode):
    """All that RLlib holds for each agent."""
    return {
        agent: (
            (view.id_, view.module_id, view.t_started, view.t, view.is_terminated),
            [plain(b.data) for b in (view.observations, view.infos, view.actions, view.rewards)],
            {key: plain(buffer.data) for key, buffer in view.extra_model_outputs.items() if buffer},
            view.observations.lookback,
        )
        for agent, view in episode.agent_episodes.items()
    }


def observed_at(episode):
    return [set(step) for step in episode.get_observations(return_list=True)]


@pytest.mark.parametrize("fragment", [1, 2, 3])
@pytest.mark.parametrize("name", VALID)
def test_a_runners_chunks_are_kept_as_they_are(name, fragment):
    truth = observed_at(play(KINDS[0], SCENARIOS[name])[0])
    for theirs in sample(scripted_runner(SCENARIOS[name]), fragment, 8):
        ours = epviz.from_rllib(theirs)
        ours.validate()
        assert held(ours) == held(theirs)
        assert (ours.env_t_started, ours.env_t) == (theirs.env_t_started, theirs.env_t)
        assert ours.is_done == theirs.is_done
        assert ours._hanging_actions_end == theirs._hanging_actions_end
        true_times = truth[ours.env_t_started : ours.env_t + 1]
        if ours.agent_ids:
            assert observed_at(ours) == [agents & ours.agent_ids for agents in true_times]
        assert all(v.data == {"understood": True} for v in ours.violations)


@pytest.mark.parametrize("fragment", [1, 2, 3])
@pytest.mark.parametrize("name", ["turns", "nap", "leave_and_join"])
def test_a_runners_chunks_rejoin_although_it_prunes_agents(name, fragment):
    chunks = episodes_of(sample(scripted_runner(SCENARIOS[name]), fragment, 6))[0]
    whole = epviz.concat(chunks)
    assert rewards(whole) == SCENARIOS[name]["rewards_per_transition"]
    assert time_maps(whole) == time_maps(play(KINDS[0], SCENARIOS[name])[0])
    assert whole.is_done
    assert not whole.hanging_end


def test_concat_names_the_transition_that_a_runner_lost():
    chunks = episodes_of(sample(scripted_runner(SCENARIOS["no_final_observation"]), 2, 4))[0]
    with pytest.raises(epviz.EpisodeError, match=r"Agent 'o', env step 2.*lost that transition"):
        epviz.concat(chunks)


def test_the_hanging_begin_is_rllibs():
    left, right = map(epviz.from_rllib, play(KINDS[1], game("turns", 1, done=False), (4,)))
    assert left.hanging_end
    assert right.hanging_begin == left.hanging_end


def test_contradictions_are_listed_and_not_refused():
    left, right = play(KINDS[1], SCENARIOS["turns"], (3,))
    left.concat_episode(right)
    left.env_t_to_agent_t["o"].data.pop()
    left.agent_episodes["x"].rewards.append(7)
    ours = epviz.from_rllib(left)
    ours.validate()
    assert {(v.code, v.agent_id) for v in ours.violations} == {
        ("stale-hanging", "x"),
        ("column-length", "x"),
        ("time-map", "o"),
    }
    assert rewards(ours) == SCENARIOS["turns"]["rewards_per_transition"]


def test_an_import_is_a_copy_with_inferred_timing():
    theirs = play(KINDS[1], game("turns", 1, nested=True))[0].to_numpy()
    ours = epviz.from_rllib(theirs)
    before = held(ours)
    theirs.agent_episodes["a"].observations.data["pos"][:] = 0
    assert held(ours) == before
    nap = epviz.from_rllib(play(KINDS[1], SCENARIOS["nap"])[0])
    assert nap._window.inferred
    assert nap[:1].hanging_end["b"].reward == 31


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_round_trip(pattern, as_numpy):
    for ours in play(KINDS[0], game(pattern, 2, nested=True), (3, 5), lookback=3):
        theirs = epviz.to_rllib(ours.to_numpy() if as_numpy else ours, prune=False)
        assert isinstance(theirs, KINDS[1])
        theirs.validate()
        for other in (theirs, epviz.from_rllib(theirs), KINDS[0].from_state(theirs.get_state())):
            assert held(other) == held(ours)
            assert time_maps(other) == time_maps(ours)
            assert other._hanging_actions_end == ours._hanging_actions_end
        assert held(KINDS[1].from_state(ours.get_state())) == held(ours)


def test_rllib_can_go_on_with_a_converted_episode():
    script = SCENARIOS["no_final_observation"]
    theirs = epviz.to_rllib(play(KINDS[0], {**script, "steps": script["steps"][:2]})[0].cut(1))
    theirs.add_env_step(**script["steps"][2])
    assert rewards(theirs) == {"x": [1], "o": [-1]}


@pytest.mark.parametrize("storage", ["lists", "numpy", "torch"])
def test_rllibs_learner_pipeline_takes_converted_chunks(storage):
    runner = scripted_runner(SCENARIOS["turns"])
    pipeline = runner.config.build_learner_connector(runner.env.single_observation_space, None)
    pipeline.prepend(AddOneTsToEpisodesAndTruncate())
    chunks = play(KINDS[0], SCENARIOS["turns"], (1, 3))
    for chunk in chunks if storage != "lists" else []:
        chunk.to_numpy() if storage == "numpy" else chunk.to("cpu")
    before = [held(chunk) for chunk in chunks]
    converted = epviz.to_rllib(chunks, prune=True if storage == "lists" else None)
    batch = pipeline(rl_module=runner.module, episodes=converted)["default_policy"]
    assert sorted(batch["rewards"][batch["loss_mask"]].tolist()) == [-24, 1, 2, 4, 16]
    assert isinstance(batch["obs"], torch.Tensor)
    assert [held(chunk) for chunk in chunks] == before


def test_rllibs_replay_buffers_take_converted_episodes():
    buffer = MultiAgentEpisodeReplayBuffer(capacity=100)
    buffer.add(epviz.to_rllib(play(KINDS[0], game("simultaneous", 0), (4,))))
    whole = play(KINDS[0], game("simultaneous", 0))[0]
    for drawn in buffer.sample(5):
        view = whole.agent_episodes[drawn.agent_id]
        assert drawn.get_rewards(0) == view.get_rewards(drawn.t_started)
    assert rewards(episodes_of(buffer)[0][0]) == rewards(whole)

    single = EpisodeReplayBuffer(capacity=100)
    single.add(epviz.to_rllib(copy.copy(whole.agent_episodes["a"])))
    for drawn in single.sample(batch_size_B=5, sample_episodes=True, n_step=1):
        assert drawn.get_actions(0) == whole.agent_episodes["a"].get_actions(drawn.t_started)


def test_single_agent_runner():
    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    runner = SingleAgentEnvRunner(config=config)
    for theirs in sample(runner, 7, 28):
        ours = epviz.from_rllib(theirs)
        assert not ours.violations
        assert ours.is_numpy
        assert isinstance(ours.observation_space, gym.spaces.Box)
        copies = epviz.to_rllib(ours), RLlibSingle.from_state(ours.get_state())
        for other in (ours, *copies, epviz.SingleAgentEpisode.from_state(theirs.get_state())):
            np.testing.assert_equal(other.get_data_dict(), theirs.get_data_dict())
            assert other.observations.lookback == theirs.observations.lookback


@pytest.mark.parametrize("convert", [epviz.from_rllib, epviz.to_rllib, episodes_of])
def test_other_things_are_refused_by_name(convert):
    with pytest.raises(TypeError, match="got Discrete"):
        convert(games.FLAT)


def test_a_constant_array_beside_a_growing_list_is_only_a_warning():
    constant, theirs = np.zeros(2), RLlibSingle()
    theirs.add_env_reset({"map": constant, "walls": [constant], "items": []})
    for t in (1, 2, 3):
        theirs.add_env_step({"map": constant, "walls": [constant], "items": [0] * t}, 0, 1.0)
    assert [v.data for v in epviz.from_rllib(theirs).violations] == [
        {"leaf": "observations/map", "whole": False}
    ]


def test_stacked_empty_dicts_get_a_row_for_each_step():
    theirs = RLlibSingle()
    theirs.add_env_reset({})
    for t in (1, 2):
        theirs.add_env_step({}, t, 1.0, extra_model_outputs={"state_out": {}})
    ours = epviz.from_rllib(theirs.to_numpy())
    assert (ours.violations, list(ours.get_actions())) == ([], [1, 2])
    assert list(ours.get_observations()) == [{}] * 3
    assert list(ours.get_extra_model_outputs("state_out")) == [{}] * 2
