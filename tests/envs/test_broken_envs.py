"""An env that breaks its protocol is recorded all the same, and the break is kept."""

import numpy as np
import pytest

from epviz.envs import record
from tests.envs.fakes import (
    ScriptedAec,
    ScriptedGym,
    ScriptedParallel,
    ScriptedRllib,
    payments,
    violations,
)

END = {"__all__": True}
BOTH = {"a": 0, "b": 0}
# "c" is paid before its first turn, and "b" is terminated while it waits.
MOVES = [
    ({"a": 1, "c": 2}, "", "b"),
    ({"a": 4}, "", "c"),
    ({"b": -8}, "b", "a"),
    ({"c": 16}, "", "c"),
    ({"a": 32, "c": 64}, "ac", "a"),
]
PAID = {"a": [(1, 1), (2, 4), (5, 32)], "b": [(3, -8)], "c": [(1, 2), (4, 16), (5, 64)]}


def test_a_correct_aec_env_has_no_violation():
    (episode,) = record(ScriptedAec(*MOVES))
    seen = {a: np.array(e.get_observations()).tolist() for a, e in episode.agent_episodes.items()}
    assert seen == {
        "a": [[0, 0], [3, 0], [5, 0]],
        "b": [[1, 1], [3, 1]],
        "c": [[2, 2], [4, 2], [5, 2]],
    }
    assert payments(episode) == PAID
    assert violations(episode) == []
    assert episode.is_terminated


def test_aec_totals_follow_last_when_the_env_never_zeroes_them():
    class NeverZeroes(ScriptedAec):
        def start_turn(self):
            pass

    (episode,) = record(NeverZeroes(*MOVES))
    assert list(episode.agent_episodes["a"].get_rewards()) == [5, 37]
    assert list(episode.agent_episodes["c"].get_rewards()) == [18, 82]
    assert violations(episode) == [
        ("reward-mismatch", "c", 4),
        ("reward-mismatch", "a", 5),
        ("reward-mismatch", "c", 5),
    ]
    assert episode.violations[1].data == {"env.rewards": 32, "env.last()": 37}


def test_aec_rounding_is_no_mismatch():
    tenth = np.float32(0.1)
    moves = [({"c": tenth}, "", "ab"[t % 2]) for t in range(50)] + [({}, "abc", "a")]
    assert violations(record(ScriptedAec(*moves))[0]) == []


def test_aec_reward_at_reset_is_reported_and_left_out():
    class OwesFromTheStart(ScriptedAec):
        def reset(self, seed=None, options=None):
            super().reset()
            self._cumulative_rewards["a"] = 9

    (episode,) = record(OwesFromTheStart(*MOVES))
    assert violations(episode) == [("reward-mismatch", "a", 0)]
    assert payments(episode) == PAID


@pytest.mark.parametrize("dead_step", [lambda action: None, lambda action: 1 / 0])
def test_aec_env_that_cannot_retire_agents_keeps_its_last_move(dead_step):
    env = ScriptedAec(({}, "", "b"), ({"a": -1, "b": 1}, "abc", "a"))
    env._was_dead_step = dead_step
    (episode,) = record(env)
    assert violations(episode) == [("bad-dead-step", "a", 2)]
    assert payments(episode) == {"a": [(2, -1)], "b": [(2, 1)], "c": []}
    assert episode.is_terminated


def test_aec_agent_that_vanishes():
    class DropsA(ScriptedAec):
        def start_turn(self):
            if self.t == 1:
                self.agents.remove("a")

    (episode,) = record(DropsA(({}, "", "b"), ({}, "", "c"), ({}, "bc", "b")))
    assert violations(episode) == [("left-without-end", "a", 2)]
    assert len(episode) == 3
    assert list(episode.hanging_end) == ["a"]


def test_aec_agent_with_no_final_observation_repeats_its_last():
    class Blind(ScriptedAec):
        def observe(self, agent):
            return None if self.terminations[agent] else super().observe(agent)

    (episode,) = record(Blind(*MOVES))
    assert np.array(episode.agent_episodes["b"].get_observations()).tolist() == [[1, 1], [1, 1]]
    assert payments(episode) == PAID
    assert violations(episode) == []


def test_old_gym_env_is_read_and_reported_once():
    class Old(ScriptedGym):
        def reset(self):
            return super().reset()

    env = Old((7, 8), ((1, 1), 0.5, False, {}), ((2, 2), 2, True, {"TimeLimit.truncated": True}))
    (episode,) = record(env, seed=0)
    assert list(episode.get_observations()) == [(7, 8), (1, 1), (2, 2)]
    assert list(episode.get_rewards()) == [0.5, 2]
    assert (episode.is_terminated, episode.is_truncated) == (False, True)
    assert violations(episode) == [
        ("no-seed", None, 0),
        ("bad-return", None, 0),
        ("bad-return", None, 1),
    ]


def test_old_multi_agent_env_is_read():
    (episode,) = record(ScriptedRllib(BOTH, (BOTH, {"a": 1, "b": 2}, END, {})))
    assert episode.is_terminated
    assert episode.get_return() == 3
    assert violations(episode) == [("bad-return", None, 0), ("bad-return", None, 1)]


@pytest.mark.parametrize("result", [None, (BOTH, BOTH), ([0, 0], BOTH, {}, {}, {})])
def test_an_unreadable_step_keeps_the_steps_before_it(result):
    (episode,) = record(ScriptedRllib((BOTH, {}), (BOTH, {"a": 1, "b": 0}, {}, {}, {}), result))
    assert (len(episode), episode.is_done, episode.get_return()) == (1, False, 1)
    assert violations(episode) == [("bad-return", None, 1)]


def test_an_unreadable_reset_gives_an_empty_episode():
    (episode,) = record(ScriptedRllib(([0, 0], {})))
    assert len(episode) == 0
    assert violations(episode) == [("bad-return", None, 0)]


def test_parts_that_are_not_dicts():
    (episode,) = record(ScriptedRllib(({"a": 0}, {}), ({"a": 1}, 5.0, True, False, None)))
    assert episode.is_terminated
    assert violations(episode) == [("bad-return", None, 1)] * 4 + [("missing-reward", "a", 1)]
    assert episode.violations[0].data == {"rewards": 5.0}


def test_a_multi_agent_env_taken_for_a_single_agent_one_gets_a_hint():
    (episode,) = record(ScriptedGym((BOTH, {}), (BOTH, BOTH, END, {}, {})))
    assert "possible_agents" in episode.violations[0].message


@pytest.mark.parametrize(("reward", "code"), [(None, "missing-reward"), ("1", "bad-reward")])
def test_a_gymnasium_reward_that_is_no_number(reward, code):
    env = ScriptedGym((0, {}), (1, reward, False, False, {}), (2, 3, True, False, {}))
    (episode,) = record(env)
    assert violations(episode) == [(code, None, 1)]
    assert list(episode.get_rewards()) == [0, 3]


def test_a_finished_agent_that_observes_again_does_not_act():
    env = ScriptedRllib(
        (BOTH, {}),
        (BOTH, BOTH, {"b": True}, {}, {}),
        (BOTH, {"a": 0}, {}, {}, {}),
        ({"a": 0}, {"a": 0}, END, {}, {}),
    )
    (episode,) = record(env)
    assert [list(actions) for actions in env.received] == [["a", "b"], ["a"], ["a"]]
    assert violations(episode) == [("after-done", "b", 2)]


@pytest.mark.parametrize(
    ("terminateds", "expected"),
    [({"a": True}, []), ({"a": True, "__all__": False}, [("ended-early", None, 1)])],
)
def test_the_end_of_the_last_agent_ends_the_episode(terminateds, expected):
    (episode,) = record(ScriptedRllib(({"a": 0}, {}), ({"a": 1}, {"a": 0}, terminateds, {}, {})))
    assert episode.is_terminated
    assert violations(episode) == expected


def test_parallel_env_that_empties_its_agents_without_an_ending():
    (episode,) = record(ScriptedParallel((BOTH, {}), (BOTH, BOTH, {"a": True}, {}, {}, [])))
    assert not episode.is_done
    assert violations(episode) == [("left-without-end", "b", 1)]


def test_parallel_env_that_lists_an_agent_without_an_observation():
    env = ScriptedParallel(
        (BOTH, {}),
        ({"a": 1}, BOTH, {}, {}, {}, ["a", "b"]),
        (BOTH, BOTH, {"a": True, "b": True}, {}, {}, []),
    )
    (episode,) = record(env)
    assert list(env.received[1]) == ["a", "b"]
    assert violations(episode) == [("action-without-observation", "b", 2)]


@pytest.mark.parametrize("error", [RuntimeError("boom"), KeyboardInterrupt()])
def test_a_crash_says_where_and_hands_over_what_was_recorded(error):
    env = ScriptedGym((0, {}), (1, 4.0, False, False, {}), error)
    with pytest.raises(type(error)) as caught:
        record(env)
    assert caught.value is error
    assert "taking env step 2 in episode 0" in error.__notes__[0]
    assert [episode.get_return() for episode in error.epviz_episodes] == [4]


def test_an_aec_env_that_reuses_its_buffer_is_recorded_whole_and_noted():
    class Reuses(ScriptedAec):
        def observe(self, agent):
            super().observe(agent)
            return self.buffer

    env = Reuses(({}, [], "b"), ({}, [], "a"), ({}, [], "b"))
    (episode,) = record(env, max_steps=3)
    assert [seen.tolist() for seen in episode.get_observations()["a"]] == [[0, 0], [2, 0]]
    assert {violation.code for violation in episode.violations} == {"reused-buffer"}
