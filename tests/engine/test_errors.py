"""Bad steps and bad concats say who, when and what to do, and change nothing."""

import pickle

import numpy as np
import pytest

from epviz import EpisodeError, MultiAgentEpisode, SingleAgentEpisode, concat
from tests.engine.support import refused, rewards_by_agent, scenario, single, snapshot


def running():
    """At env step 1: "mover" is to act, "waiter" is waiting, and "gone" has finished."""
    episode = MultiAgentEpisode("game")
    episode.add_env_reset(observations={"mover": 0, "waiter": 0, "gone": 0})
    episode.add_env_step(
        {"mover": 1, "gone": 1},
        {"mover": 10, "waiter": 20, "gone": 30},
        {"mover": 1, "gone": 2},
        terminateds={"gone": True},
        extra_model_outputs={"mover": {"vf": 0.5}},
    )
    return episode


def step(**changes):
    """A good step 2 for `running`, with entries added, or removed where they are `...`."""
    good = {
        "observations": {"mover": 2},
        "actions": {"mover": 11},
        "rewards": {"mover": 4},
        "extra_model_outputs": {"mover": {"vf": 1.5}},
    }
    merged = {name: good.get(name, {}) | changes.get(name, {}) for name in good | changes}
    return {name: {a: v for a, v in part.items() if v is not ...} for name, part in merged.items()}


BAD_STEPS = [
    ("after-done", "gone", "Send nothing more", step(observations={"gone": 2})),
    ("after-done", "gone", "Send nothing more", step(actions={"gone": 2})),
    ("after-done", "gone", "Send nothing more", step(rewards={"gone": 64})),
    ("action-without-observation", "waiter", "Pass actions only", step(actions={"waiter": 2})),
    ("action-without-observation", "ghost", "Pass actions only", step(actions={"ghost": 2})),
    ("observation-without-action", "mover", "Pass an action", step(actions={"mover": ...})),
    ("missing-reward", "mover", "Pass a reward", step(rewards={"mover": ...})),
    ("missing-reward", "mover", "Pass a reward", step(rewards={"mover": None})),
    ("bad-reward", "waiter", "Pay numbers", step(rewards={"waiter": "much"})),
    ("no-final-observation", "waiter", "an observation", step(truncateds={"__all__": True})),
    ("no-final-observation", "waiter", "an observation", step(truncateds={"waiter": True})),
    ("extra-outputs-changed", "mover", "same keys", step(extra_model_outputs={"mover": ...})),
    ("extra-outputs-changed", "mover", "same keys", step(extra_model_outputs={"mover": {"q": 1}})),
]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("code", "agent", "remedy", "bad"), BAD_STEPS)
def test_a_bad_step_is_refused(code, agent, remedy, bad, packed):
    episode = running().to_numpy() if packed else running()
    with refused(episode, error=EpisodeError, says=[repr(agent), "env step 2", remedy]):
        episode.add_env_step(**bad)
    episode.add_env_step(**step())
    assert rewards_by_agent(episode) == {"mover": [1, 4], "gone": [2]}


@pytest.mark.parametrize(("code", "agent", "remedy", "bad"), BAD_STEPS)
def test_a_recorded_bad_step_leaves_a_violation_that_travels(code, agent, remedy, bad):
    episode = running()
    episode._record_step(**bad)
    (violation,) = episode.violations
    assert (violation.code, violation.agent_id, violation.env_t) == (code, agent, 2)
    assert remedy in violation.message
    episode.validate()
    assert (episode[:1].violations, episode[1:].violations) == ([], [violation])
    for t in range(3):
        assert sum(len(chunk.violations) for chunk in episode.split([t])) == 1
        assert snapshot(concat([episode[:t], episode[t:]])) == snapshot(episode)
    restored = pickle.loads(pickle.dumps(episode))
    assert snapshot(restored) == snapshot(episode)
    assert restored.violations[0].data == violation.data


def test_the_valid_part_of_a_recorded_step_is_applied_and_the_rest_earns_nothing():
    episode = running()
    episode._record_step(**step(rewards={"gone": 64}))
    assert episode.get_return(include_hanging_rewards=True) == 7
    assert episode.violations[0].data == {"reward": 64}
    assert episode.cut().violations == []


def test_all_faults_of_a_step_are_named():
    episode = running()
    with refused(episode, error=EpisodeError, says=["'gone'", "'ghost'"]):
        episode.add_env_step(**step(rewards={"gone": 1}, actions={"ghost": 1}))


@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "infos", "terminateds"])
@pytest.mark.parametrize("value", [[1], 3])
def test_step_data_must_be_keyed_by_agent(name, value):
    episode = running()
    with refused(episode, error=EpisodeError, says=[name, "dict"]):
        episode.add_env_step(**step() | {name: value})


def test_a_failing_module_mapping_changes_nothing():
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda a, _: {"a": "m"}[a])
    episode.add_env_reset(observations={"a": 0})
    with refused(episode, error=KeyError):
        episode.add_env_step({"a": 1, "b": 1}, {"a": 0}, {"a": 1})


def test_steps_need_a_running_episode():
    fresh, done, live = MultiAgentEpisode(), scenario("turns"), running()
    with refused(fresh, error=EpisodeError, says=["add_env_reset"]):
        fresh.add_env_step({"a": 0}, {}, {})
    with refused(done, error=EpisodeError, says=["'x'", "env step 6", "new episode"]):
        done.add_env_step({"x": 0}, {}, {})
    with refused(done, error=EpisodeError, says=["env step 5", "split"]):
        done.cut()
    for episode in (live, live.cut()):
        with refused(episode, error=EpisodeError, says=["new episode"]):
            episode.add_env_reset(observations={"a": 0})


def test_bad_single_agent_steps():
    episode = single([0, 1])
    with refused(episode, error=EpisodeError, says=["env step 2", "reward"]):
        episode.add_env_step(2, 0, None)
    with refused(episode, error=EpisodeError, says=["env step 2", "'vf'"]):
        episode.add_env_step(2, 0, 0.0, extra_model_outputs={"vf": 1})
    episode.add_env_step(2, 0, 0.0, truncated=True)
    with refused(episode, error=EpisodeError, says=["env step 3", "new episode"]):
        episode.add_env_step(3, 0, 0.0)


def test_a_reward_of_another_shape_can_be_summed():
    episode = running()
    episode.add_env_step(**step(rewards={"waiter": np.array([2.0])}))
    episode.add_env_step({"waiter": 3}, {}, {"waiter": 8.0})
    assert episode.get_return() == 17
    assert episode.to_numpy().get_return() == 17


def nap_with(**changes):
    """`nap`'s first three steps, with another action, reward or extra output for the sleeper."""
    made = {"observation": 0, "action": 100, "reward": 1, "vf": 0.5} | changes
    episode = MultiAgentEpisode("nap")
    episode.add_env_reset(observations={"a": 0, "b": made["observation"]})
    episode.add_env_step(
        {"a": 1},
        {"a": 100, "b": made["action"]},
        {"a": 0, "b": made["reward"]},
        extra_model_outputs={"b": {"vf": made["vf"]}},
    )
    episode.add_env_step({"a": 2}, {"a": 101}, {"a": 0, "b": 2})
    episode.add_env_step({"a": 3, "b": 3}, {"a": 102}, {"a": 0, "b": 4})
    return episode


@pytest.mark.parametrize(
    ("right", "says"),
    [
        (lambda: scenario("turns")[2:], ["'nap'", "'turns'", "id_"]),
        (lambda: nap_with()[3:], ["gap", "env step 2", "3", "Add the chunk"]),
        (lambda: nap_with()[1:], ["overlap", "env step 2", "1", "slice"]),
        (lambda: nap_with(action=7)[2:], ["'b'", "env step 2", "hanging", "neighbouring"]),
        (lambda: nap_with(reward=7)[2:], ["'b'", "env step 2", "reward 3", "reward 9"]),
        (lambda: nap_with(vf=7.0)[2:], ["'b'", "env step 2", "hanging"]),
        (lambda: nap_with(observation=7)[2:], ["'b'", "env step 2", "observations"]),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_bad_concat_is_refused(right, says, packed):
    left, right = nap_with()[:2], right()
    if packed:
        left.to_numpy()
    with refused(left, right, error=EpisodeError, says=says):
        left.concat_episode(right)
    with refused(left, right, error=EpisodeError, says=says):
        concat([left, right])


def test_only_an_empty_chunk_can_follow_the_end():
    done = single([0])
    done.add_env_step(1, 10, 1.0, terminated=True)
    with refused(done, error=EpisodeError, says=["ended at env step 1"]):
        done.concat_episode(single([0, 1, 2])[1:])
    assert snapshot(concat([done, done[1:]])) == snapshot(done)


def test_concat_needs_episodes_of_one_kind():
    episode = running()
    with refused(episode, error=TypeError, says=["MultiAgentEpisode", "SingleAgentEpisode"]):
        episode.concat_episode(SingleAgentEpisode("game"))
    with pytest.raises(ValueError, match="at least one"):
        concat([])
    with pytest.raises(TypeError, match="from_rllib"):
        concat([{}])


@pytest.mark.parametrize(
    ("operation", "error"),
    [
        (lambda e: e[0], NotImplementedError),
        (lambda e: e[::2], NotImplementedError),
        (lambda e: e.slice(slice(1), len_lookback_buffer=-1), ValueError),
        (lambda e: e.cut(-1), ValueError),
        (lambda e: e.split([1, 0]), ValueError),
        (lambda e: e.split([9]), ValueError),
        (lambda e: e.get_observations(9), IndexError),
        (lambda e: e.get_actions("0"), TypeError),
        (lambda e: e.get_actions(env_steps=False, return_list=True), ValueError),
        (lambda e: e.get_actions(one_hot_discrete=True), ValueError),
        (lambda e: e.get_extra_model_outputs("nothing"), KeyError),
    ],
)
def test_bad_arguments(operation, error):
    episode = running()
    with refused(episode, error=error):
        operation(episode)


@pytest.mark.parametrize(("before", "after"), [({}, {"vf": 1}), ({"vf": 1}, {})])
@pytest.mark.parametrize("lookback", [0, 1])
def test_a_cut_does_not_let_the_extra_outputs_change(before, after, lookback):
    episode = single([0])
    episode.add_env_step(1, 0, 0.0, extra_model_outputs=before)
    successor = episode.cut(lookback)
    with refused(successor, error=EpisodeError, says=["env step 2", "'vf'"]):
        successor.add_env_step(2, 0, 0.0, extra_model_outputs=after)
