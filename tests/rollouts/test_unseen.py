"""What a rollout does not show is never taken as seen, and what it contradicts is reported."""

import numpy as np
import pytest
import torch
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import epviz
from epviz.engine.assembly import AgentColumns, single_agent_from
from epviz.testing import assert_clean
from tests.checks.loops import AS_TRANSITION, NEXT, SAME, autoresets, played, rollout

STEPS = np.arange(6.0)[:, None]
ONES = np.ones_like(STEPS)


def lone(seen=STEPS, terminated=False, truncated=None, **more):
    return epviz.from_rollout(seen, ONES, ONES, terminated, truncated, autoreset=SAME, **more)


@pytest.mark.parametrize(("starts", "codes"), [(False, []), (True, ["orphan-reward"])])
def test_a_waiting_agent_may_have_acted_before_the_rollout(starts, codes):
    active = np.array([[1, 0], [0, 1], [1, 0]])[:, None]
    rewards = np.array([[0, 5], [0, 0], [0, 0]])[:, None]
    seen = np.arange(8).reshape(4, 1, 2)
    game = epviz.from_rollout(
        seen, seen[:3], rewards, False, None, autoreset=SAME, agents=2, active=active, starts=starts
    )
    assert [finding.code for finding in epviz.check(game)] == codes


@pytest.mark.parametrize(
    "kind", [np.array, torch.tensor, lambda a: a.astype(str), lambda a: {"x": (a, a * np.nan)}]
)
def test_a_lost_flag_is_proved_by_the_next_observations(kind):
    seen, following = kind(STEPS % 3), kind(STEPS % 3 + 1)
    found = epviz.check(lone(seen, next_observations=following))
    (finding,) = (one for one in found if one.code != "non-finite")
    assert (finding.code, finding.severity, finding.env_t) == ("chunk-gap", "error", 3)
    assert "row 2 of env 0" in finding.message and "done flag was lost" in finding.fix
    flagged = lone(seen, STEPS % 3 == 2, next_observations=following)
    assert [episode.violations for episode in flagged] == [[], []]


@pytest.mark.parametrize("shorten", [np.float32, lambda a: torch.tensor(a).bfloat16()])
def test_a_shorter_float_is_no_gap(shorten):
    (episode,) = lone(shorten(STEPS / 7), next_observations=(STEPS + 1) / 7)
    assert episode.violations == []


def test_the_rows_of_a_dead_or_waiting_agent_are_no_gap():
    seen = np.tile(STEPS[..., None], 3)
    following, active, dead = seen + 1, np.ones_like(seen), np.zeros_like(seen)
    seen[3:, 0, 0], dead[2, 0, 0], active[3:, 0, 0] = -1, 1, 0
    seen[2, 0, 1], active[2, 0, 1] = -1, 0
    seen[4, 0, 2] = -1
    (episode,) = epviz.from_rollout(
        seen, seen, ONES, dead, None, autoreset=SAME, agents=3, active=active,
        next_observations=following,
    )  # fmt: skip
    (gap,) = episode.violations
    assert (gap.agent_id, gap.env_t, gap.data["next_observations"].tolist()) == (2, 4, [4])


def test_advantages_say_when_they_bootstrap_from_a_stand_in(recwarn):
    def advantages(episode):
        return epviz.advantages(episode, lambda seen: seen, gamma=1, lambda_=1)

    advantages(*lone(terminated=STEPS == 5))
    advantages(*lone(truncated=STEPS == 5, next_observations=STEPS + 1))
    assert not recwarn.list
    for truncated in (STEPS == 5, None):
        with pytest.warns(UserWarning, match="bootstrapped from the observation before"):
            advantages(*lone(truncated=truncated))


def test_a_stored_reset_after_a_final_observation_of_zeros():
    def blanked(mode):
        episodes = rollout(played("CartPole", mode, 2, 200), SAME, "real")
        for episode in episodes:
            if episode.is_done:
                episode.set_observations(new_data=np.zeros(4, np.float32), at_indices=-1)
        return episodes

    (finding,) = autoresets(blanked(NEXT))
    assert AS_TRANSITION in finding.message and "all zeros" in finding.message
    assert autoresets(blanked(SAME)) == []


def test_a_reset_that_no_step_shows_names_both_bugs():
    cards = np.random.default_rng(0).integers(30, size=(301, 1, 3))
    over = np.arange(300)[:, None] % 3 == 2
    episodes = epviz.from_rollout(
        cards[:-1], over, over * 1.0, over, None, autoreset=SAME, next_observations=cards[1:]
    )
    (finding,) = autoresets(episodes)
    assert "may instead be that step which is the reset" in finding.message


def test_rllibs_episodes_get_no_error_and_its_runners_are_not_judged():
    def as_rllibs(episode, outputs):
        return SingleAgentEpisode(
            observations=list(episode.get_observations()),
            actions=list(episode.get_actions()),
            rewards=list(episode.get_rewards()),
            extra_model_outputs={key: [0] * len(episode) for key in outputs},
            truncated=episode.is_truncated,
            len_lookback_buffer=0,
        )

    episodes = rollout(played("Pendulum", SAME, 4, 260), SAME, "returned")
    by_hand = [as_rllibs(episode, ()) for episode in episodes]
    assert [finding.severity for finding in autoresets(by_hand)] == ["warning"]
    assert_clean(by_hand, severity="warning")
    assert autoresets([as_rllibs(episode, ["weights_seq_no"]) for episode in episodes]) == []


def test_a_batch_of_dicts_has_an_info_for_each_step():
    infos = [{"t": t} for t in range(3)]
    own = AgentColumns("e", None, [0, 1, 2], {"x": np.arange(3)}, infos, [0, 0], [1, 1], {}, 0, 0)
    assert list(single_agent_from(own, None, []).get_infos()) == infos
