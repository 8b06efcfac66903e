"""The finding `autoreset`, on real vector envs whose steps were stored in right and wrong ways."""

import json
import pickle
from itertools import pairwise

import msgpack
import numpy as np
import pytest

import epviz
from epviz.checks import resets
from epviz.testing import assert_clean
from tests.checks import loops
from tests.checks.loops import BUGGY, ENVS, HEALTHY, NEXT, SAME, autoresets, played, rollout, stored
from tests.io.test_offline_parquet import parquet

# The observations of these envs do not show these resets. docs/autoreset.md says so.
HIDDEN = {
    ("FrozenLake", "The same, no next observations"),
    ("FrozenLake", "Flags a row early"),
    ("Acrobot", "Flags a row early"),
    ("Acrobot", "Flags lost"),
    ("Taxi", "Flags lost"),
}
SIZE = 3, 320


@pytest.mark.parametrize("name", ENVS)
def test_each_bug_is_named_and_healthy_data_gets_nothing(name, tmp_path):
    def is_tried(how):  # Files are slow to read.
        return not isinstance(how, str) or name in ("CartPole", "FrozenLake", "Taxi")

    for loop, (mode, how) in HEALTHY.items():
        if is_tried(how):
            assert epviz.check(stored(played(name, mode, *SIZE), how, tmp_path)) == [], loop
    for at, (loop, (mode, how, words)) in enumerate(BUGGY.items()):
        if (name, loop) not in HIDDEN and is_tried(how):
            (folder := tmp_path / str(at)).mkdir()
            found = autoresets(stored(played(name, mode, *SIZE), how, folder))
            assert found and all(words in one.message for one in found), loop
            assert all("correct to look so" in f.message for f in found if f.severity != "error")
            assert not any("RLlib" in one.message + one.fix for one in found)


@pytest.mark.parametrize("name", loops.LOOK_ALIKES)
def test_correct_envs_that_look_like_a_bug(name, tmp_path):
    for loop, (mode, how) in HEALTHY.items():
        assert autoresets(stored(played(name, mode, 2, 110), how, tmp_path)) == [], loop


def test_what_is_proved_is_an_error_and_names_the_step():
    episodes = rollout(played("Pendulum", NEXT, 4, 260), SAME, "returned")
    (finding,) = epviz.check(episodes)
    assert (finding.severity, finding.episode_id, finding.env_t) == ("error", episodes[1].id_, 0)
    assert finding.message.startswith("A reset is stored as a transition.")
    episodes = rollout(played("Pendulum", SAME, 4, 260), SAME, "returned")
    (finding,) = epviz.check(episodes)
    assert (finding.severity, finding.episode_id, finding.env_t) == ("error", episodes[0].id_, 50)
    assert "bootstrapped from it" in finding.message and "final_obs" in finding.fix
    with pytest.raises(AssertionError, match="autoreset"):
        assert_clean(episodes)


def test_a_false_final_observation_of_a_terminated_episode_is_a_warning():
    episodes = rollout(played("CartPole", SAME, *SIZE), SAME, "returned")
    (finding,) = epviz.check(episodes)
    assert finding.severity == "warning" and "no value is bootstrapped" in finding.message
    assert_clean(episodes)


def test_a_goal_that_is_the_fixed_start_is_no_error():
    seen = np.tile([0.0, 1, 2, 3, 4], 60)[:, None]
    ones = np.ones_like(seen)
    flags = np.zeros_like(seen, bool), seen == 4
    episodes = epviz.from_rollout(
        seen, seen, ones, *flags, autoreset=SAME, next_observations=(seen + 1) % 5
    )
    (finding,) = epviz.check(episodes)
    assert finding.severity == "warning" and "fixed start that is also its goal" in finding.message


@pytest.mark.parametrize(
    ("seen", "words"),
    [([0, 1, 2, 3] * 3, loops.AS_TRANSITION), ([0, 1, 2] * 4, loops.AS_FINAL)],
)
def test_a_file_of_three_short_episodes(tmp_path, seen, words):
    rows = [
        {"obs": [now], "actions": 0, "rewards": float(now < 3), "new_obs": [then]}
        | {"terminateds": False, "truncateds": now == 2}
        for now, then in pairwise(seen)
    ]
    (path := tmp_path / "steps.json").write_text("\n".join(map(json.dumps, rows)))
    (finding,) = epviz.check(path)
    assert finding.severity == "warning" and words in finding.message
    assert epviz.check(path) == [finding]  # From the cache.


def test_a_file_of_whole_episodes(tmp_path):
    def item(episode):
        columns = {
            "observations": episode.get_observations().tolist(),
            "infos": [{}] * (len(episode) + 1),
            "actions": [0] * len(episode),
            "rewards": episode.get_rewards().tolist(),
        }
        held = {"lookback": 0, "finalized": False, "space": None}
        state = {"id_": episode.id_, "t_started": 0, "is_terminated": False}
        state |= {name: {"data": data, **held} for name, data in columns.items()}
        return msgpack.packb(state | {"is_truncated": episode.is_truncated})

    for following, bugs in (("real", 0), ("returned", 1)):
        episodes = rollout(played("Pendulum", SAME, *SIZE), SAME, following)
        (path := tmp_path / following).write_bytes(parquet({"item": list(map(item, episodes))}))
        assert [loops.AS_FINAL in one.message for one in autoresets(path)] == [True] * bugs


def test_flags_as_cleanrl_keeps_them_and_the_fix():
    columns = played("Pendulum", NEXT, *SIZE)
    for declared in (NEXT, SAME):
        found = autoresets(rollout(columns, declared, None, loops.shifted(1)))
        assert loops.LATE in found[-1].message and "CleanRL" in found[-1].fix
        assert any(one.severity == "error" for one in found) == (declared == NEXT)
    back = rollout(columns, NEXT, None, lambda flags: loops.shifted(-1)(loops.shifted(1)(flags)))
    assert epviz.check(back) == []


@pytest.mark.parametrize("last", [[True, False], [True, True]])
def test_a_flag_array_that_the_env_reuses(last):
    columns = played("Pendulum", SAME, 2, 40) | {"truncated": np.tile(last, (40, 1))}
    (finding,) = autoresets(rollout(columns, SAME))
    assert "overwritten by those of the last step" in finding.message


def test_one_lost_flag():
    columns = dict(played("Pendulum", SAME, *SIZE))
    columns["truncated"] = columns["truncated"].copy()
    columns["truncated"][99, 1] = False
    (finding,) = epviz.check(rollout(columns, SAME))
    assert loops.LOST in finding.message
    assert finding.episode_id.endswith("-1-50") and finding.env_t == 50


def test_lost_flags_in_a_file_that_has_the_real_final_observations(tmp_path):
    columns = dict(played("Taxi", SAME, *SIZE))
    columns["truncated"] = np.zeros_like(columns["truncated"])
    (finding,) = autoresets(loops.offline_file(tmp_path / "steps.json", columns, "real"))
    assert loops.LOST in finding.message and "50 env steps" in finding.message


def test_memory_does_not_grow_with_the_run(monkeypatch):
    sizes, findings = [], resets.Resets.findings

    def measured(self, run):
        sizes.append(len(pickle.dumps(self)))
        return findings(self, run)

    monkeypatch.setattr(resets, "MAX_KEPT", 16)
    monkeypatch.setattr(resets.Resets, "findings", measured)
    episodes = rollout(played("CartPole", NEXT, 4, 2000), SAME, "returned")
    for part in (episodes[:64], episodes):
        assert loops.AS_TRANSITION in autoresets(part)[0].message
    assert len(episodes) > 320 and sizes[1] < 2 * sizes[0]
