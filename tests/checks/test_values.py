"""Bad values and reused buffers: each fault, its healthy twin, and its fix at work."""

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as RLlibSingle

import epviz
from epviz.checks import payloads
from epviz.envs.examples import Rescue
from tests.checks.support import SCENARIOS, found, places, sampled
from tests.rllib.runners import ScriptedEnv
from tests.scripts import pack

BOX = gym.spaces.Box(-1, 1, (2,))


def episode_of(rows, space=None, **options):
    episode = epviz.SingleAgentEpisode(observation_space=space)
    episode.add_env_reset(rows[0])
    for row in rows[1:]:
        episode.add_env_step(row, 0, 0.0, **options)
    return episode


def nested(*numbers):
    return [{"arm": (0, np.float32([0, number]))} for number in numbers]


@pytest.mark.parametrize("backend", ["lists", "numpy", "cpu"])
def test_non_finite_and_its_fix(backend, monkeypatch):
    monkeypatch.setattr(payloads, "BLOCK_ELEMENTS", 6)
    numbers = [0, 0, 0, np.nan, np.inf]
    (finding,) = found(pack(episode_of(nested(*numbers)), backend))
    assert (finding.code, finding.severity, finding.env_ts) == ("non-finite", "error", (3, 4))
    assert "'obs/arm/1' of the agent is nan at env step 3" in finding.message
    assert found(pack(episode_of(nested(*np.nan_to_num(np.float32(numbers)))), backend)) == []


def test_masked_logits_may_be_infinite():
    assert found(episode_of([0, 1], extra_model_outputs={"logits": np.float32([-np.inf])})) == []
    assert found(episode_of([0, 1], extra_model_outputs={"logits": np.float32([np.nan])}))


def test_out_of_space_and_both_its_fixes():
    def space(box):
        return gym.spaces.Dict(arm=gym.spaces.Tuple([gym.spaces.Discrete(1), box]))

    (finding,) = found(episode_of(nested(0, 3), space(BOX)))
    assert (finding.code, finding.severity, finding.env_t) == ("out-of-space", "warning", 1)
    assert "'obs/arm/1' of the agent has the value 3.0" in finding.message
    assert found(episode_of(nested(0, 1), space(BOX))) == []
    assert found(episode_of(nested(0, 3), space(gym.spaces.Box(-3, 3, (2,))))) == []


@pytest.mark.parametrize(
    ("space", "inside", "outside"),
    [
        (gym.spaces.Discrete(2, start=1), 2, 0),
        (gym.spaces.MultiDiscrete([2, 3]), np.array([1, 2]), np.array([2, 2])),
        (gym.spaces.MultiBinary(2), np.array([1, 0]), np.array([2, 0])),
        (gym.spaces.Text(2), "ab", "abc"),
        (BOX, np.zeros(2, np.float32), np.zeros(3, np.float32)),
    ],
)
def test_each_kind_of_space(space, inside, outside):
    assert found(episode_of([inside] * 2, space)) == []
    assert [f.code for f in found(episode_of([outside] * 2, space))] == ["out-of-space"]


def test_shape_drift_and_both_its_fixes():
    rows = [np.zeros(size, np.float32) for size in (2, 2, 1)]
    assert places(episode_of(rows, BOX)) == [("shape-drift", "error", "agent", 2)]
    assert found(episode_of([np.pad(row, (0, 2 - len(row))) for row in rows], BOX)) == []
    ragged = gym.spaces.Sequence(gym.spaces.Box(-1, 1, ()), stack=True)
    assert found(episode_of(rows, ragged)) == []


class Reusing(ScriptedEnv):
    def __init__(self, copies):
        super().__init__({"script": SCENARIOS["turns"]})
        self.copies, self.buffer = copies, np.zeros(1, np.float32)

    def observe(self, values):
        self.buffer[:] = max(values.values())
        return dict.fromkeys(values, self.buffer.copy() if self.copies else self.buffer)


def test_record_notes_a_reused_buffer_and_its_fix():
    (episode,) = epviz.record(Reusing(copies=False))
    assert places(episode) == [
        ("reused-buffer", "warning", "x", 2),
        ("reused-buffer", "warning", "o", 3),
    ]
    assert np.ravel(episode.agent_episodes["o"].get_observations()).tolist()[:2] == [1, 3]
    assert found(epviz.record(Reusing(copies=True))) == []


def test_rllibs_history_is_one_array_and_its_fix():
    def history(observe):
        episode, buffer = RLlibSingle(), np.zeros(1)
        episode.add_env_reset(observe(buffer))
        for _ in range(3):
            buffer += 1
            episode.add_env_step(observe(buffer), 0, 0.0)
        return episode

    assert places(history(lambda buffer: buffer)) == [("reused-buffer", "error", "agent", 3)]
    (partly,) = found(history(lambda buffer: {"own": buffer.copy(), "map": buffer}))
    assert (partly.severity, "observations/map" in partly.message) == ("warning", True)
    assert found(history(np.copy)) == []


def test_rllibs_repeat_of_a_last_observation_is_no_reused_buffer():
    chunks = sampled(SCENARIOS["no_final_observation"], 3, episodes_to_numpy=False)
    assert found(chunks, "reused-buffer") == []


def test_rescue_never_raises_both_flags():
    episodes = epviz.record(Rescue(time_limit=5), episodes=40, seed=0)
    ends = [track.end for episode in episodes for track in episode._window.tracks.values()]
    assert any(end.terminated and end.env_t == 5 for end in ends)
    assert all(episode.is_done for episode in episodes)
    assert {f.code for f in found(episodes)} == {"orphan-reward"}


def test_a_wider_dtype_is_placed_at_the_steps_that_have_it():
    space = gym.spaces.Dict(arm=BOX)
    rows = [{"arm": np.zeros(2, dtype)} for dtype in (np.float32, np.float64, np.float16, int)]
    (finding,) = found(episode_of(rows, space))
    assert (finding.code, finding.severity, finding.env_ts) == ("out-of-space", "info", (1, 3))
    assert "'obs/arm' of the agent has the dtype float64 at env step 1" in finding.message
    assert found(episode_of([0.5, 0.25], gym.spaces.Box(0, 1, ()))) == []


def test_rllibs_raw_actions_are_not_held_to_the_bounds_even_in_our_slices():
    def sampled_by(kind, **outputs):
        episode = kind(action_space=BOX)
        episode.add_env_reset(0)
        for _ in range(2):
            given = {"action_dist_inputs": np.zeros(4), **outputs}
            episode.add_env_step(0, np.float32([0, 6]), 0.0, extra_model_outputs=given)
        return episode

    assert [f.code for f in found(sampled_by(epviz.SingleAgentEpisode))] == ["out-of-space"]
    assert found(sampled_by(RLlibSingle)) == []
    assert found(epviz.from_rllib(sampled_by(RLlibSingle, weights_seq_no=0))[1:]) == []


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("lengths", [(2, 2, 2), (0, 3, 1)])
def test_the_items_of_a_sequence_are_held_to_their_space(stack, lengths):
    space = gym.spaces.Sequence(gym.spaces.Dict(at=gym.spaces.Box(0, 1, (2,))), stack=stack)

    def findings(*values):
        arrays = [np.full((n, 2), v, np.float32) for n, v in zip(lengths, values, strict=True)]
        rows = [{"at": a} if stack else tuple({"at": item} for item in a) for a in arrays]
        return {(f.code, f.env_t) for f in epviz.check(episode_of(rows, space))}

    assert findings(0, 1, 0) == set()
    assert findings(0, 5, 0) == {("out-of-space", 1)}
