"""The assertions for users' suites pass on what is right, and never pass on nothing."""

import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import epviz
from epviz.checks.causes import suspects
from epviz.checks.suite import known_codes
from epviz.envs.examples import TicTacToe
from epviz.testing import assert_clean, assert_episodes_equal, assert_keeps_protocol
from tests.engine.support import scenario, scenario_chunks


class Counter(gym.Env):
    """Three steps. `faults` replaces parts of the second step's result, by position."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, faults=(), only_seed=None):
        self.faults, self.only_seed = dict(faults), only_seed

    def reset(self, *, seed=None, options=None):
        self.t, self.faulty = 0, self.only_seed in (None, seed)
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        result = [np.float32([self.t]), 1.0, self.t == 3, False, {}]
        for position, value in self.faults.items() if self.faulty and self.t == 2 else ():
            if isinstance(value, Exception):
                raise value
            result[position] = value
        return tuple(result)


def failure(assertion, *arguments, **options):
    with pytest.raises(AssertionError) as caught:
        assertion(*arguments, **options)
    return str(caught.value)


def walk(observations, id_="walk"):
    steps = len(observations) - 1
    return epviz.SingleAgentEpisode(
        id_,
        observations=list(observations),
        actions=[0] * steps,
        rewards=[1.0] * steps,
        len_lookback_buffer=0,
    )


@pytest.mark.parametrize("make", [Counter, TicTacToe, lambda: gym.make("CartPole-v1")])
def test_sound_envs_keep_the_protocol(make):
    assert assert_keeps_protocol(make()) is None


@pytest.mark.parametrize(
    ("faults", "says"),
    [
        ({0: np.float32([10])}, "warning out-of-space"),
        ({1: np.nan}, "error non-finite"),
        ({1: "a lot"}, "error protocol"),
    ],
)
def test_a_broken_env_is_named_with_its_seed(faults, says):
    text = failure(assert_keeps_protocol, Counter(faults, only_seed=12), seed=10)
    assert text.startswith("The env breaks the protocol: findings in 1 of 5 episodes.")
    assert f"{says} in 1 episode, as at env step 2 of episode 2 (seed 12)" in text
    assert "Fix: " in text


def test_ignore_and_severity_accept_a_finding():
    env = Counter({0: np.float32([10])})
    assert_keeps_protocol(env, ignore=["out-of-space"])
    assert_keeps_protocol(env, ignore="out-of-space")
    assert_keeps_protocol(env, severity="error")
    assert "out-of-space" in failure(assert_keeps_protocol, env, ignore=["non-finite"])


def test_an_env_that_raises_fails_with_its_error_as_the_cause():
    error = KeyError("wall")
    with pytest.raises(AssertionError, match=r"(?s)KeyError: 'wall'.*env step 2") as caught:
        assert_keeps_protocol(Counter({0: error}))
    assert caught.value.__cause__ is error


def test_the_policy_is_the_one_that_plays():
    seen = []
    assert_keeps_protocol(Counter(), lambda obs: seen.append(obs[0]) or 0, episodes=2, max_steps=2)
    assert seen == [0, 1, 0, 1]


def test_wrong_arguments_are_errors_of_their_own():
    with pytest.raises(TypeError, match="got its class"):
        assert_keeps_protocol(Counter)
    with pytest.raises(ValueError, match="episodes must be at least 1"):
        assert_keeps_protocol(Counter(), episodes=0)
    with pytest.raises(ValueError, match=r"got \['lost_transition'\].*lost-transition"):
        assert_clean(scenario("turns"), ignore=["lost_transition"])
    with pytest.raises(ValueError, match="got 'fatal'"):
        assert_clean(scenario("turns"), severity="fatal")


def test_every_code_is_listed_and_documented():
    package = Path(epviz.__file__).parent
    files = [*package.glob("checks/*.py"), *package.glob("rllib/*.py")]
    before_severity = re.compile(r'"([a-z-]+)",\s+(?:"error"|"warning"|"info"|severity)')
    used = {code for file in files for code in before_severity.findall(file.read_text())}
    used |= set(suspects.FIXES)  # These share one call.
    assert used - {"error", "warning", "info"} == known_codes()
    manual = "".join(page.read_text() for page in (package.parent / "docs").glob("*.md"))
    assert set(re.findall(r"### `(.+)`", manual)) == known_codes()


def test_clean_runs_pass(tmp_path):
    assert_clean(scenario_chunks("nap", cuts=[2]))
    epviz.save([scenario("turns"), scenario("nap")], tmp_path / "run.epv")
    assert_clean(tmp_path)
    assert_clean(scenario("paid_early"))
    assert "orphan-reward" in failure(assert_clean, scenario("paid_early"), severity="warning")


def test_a_run_with_an_error_fails():
    broken = scenario("paid_after_death", add="_record_step")
    text = failure(assert_clean, [scenario("turns"), broken])
    assert text.splitlines()[:2] == [
        "The run is not clean: findings in 1 of 2 episodes.",
        "  error after-done in 1 episode, as at env step 2 of episode paid_after_death",
    ]
    assert_clean(broken, ignore=["after-done"])


def test_views_are_checked():
    chunks = walk(range(8)).split([4])
    assert_clean(chunks)
    views = {"frames": epviz.ViewRequirement("obs", shift="-3:0")}
    assert "short-lookback" in failure(assert_clean, chunks, views)


def test_nothing_passes_for_lack_of_data(tmp_path):
    assert "Nothing was checked" in failure(assert_keeps_protocol, Counter(), max_steps=0)
    for nothing in ([], epviz.MultiAgentEpisode()):
        assert "Nothing was checked" in failure(assert_clean, nothing)
        assert "Nothing was compared" in failure(assert_episodes_equal, nothing, nothing)
    assert "no files" in failure(assert_clean, tmp_path)
    assert "missing" in failure(assert_clean, tmp_path / "missing")


@pytest.mark.filterwarnings("error")
def test_one_unreadable_file_fails_a_folder(tmp_path):
    epviz.save(scenario("turns"), tmp_path / "good.epv")
    (tmp_path / "torn.epv").write_bytes((tmp_path / "good.epv").read_bytes()[:40])
    assert "torn.epv" in failure(assert_clean, tmp_path)
    assert "torn.epv" in failure(assert_episodes_equal, tmp_path, tmp_path)


def test_reports_are_bounded_and_safe_to_print():
    keys = [f"\x1b[2J{index}" + "k" * 2000 for index in range(30)]
    run = [walk([dict.fromkeys(keys, np.nan)] * 3, f"e{index}") for index in range(20)]
    text = failure(assert_clean, run)
    assert "findings in 20 of 20 episodes" in text
    assert "\x1b" not in text
    assert len(text.splitlines()) <= 32
    assert max(map(len, text.splitlines())) < 700


def test_equal_episodes():
    assert_episodes_equal(scenario("nap"), scenario_chunks("nap", cuts=[1, 3]))
    assert_episodes_equal(walk([0.0, 1.0]), walk([0.0, 1.01]), atol=0.1)
    assert_episodes_equal(walk([0.0, 1.0]), walk([0.0, 1.01]), rtol=0.1)
    assert failure(assert_episodes_equal, walk([0.0, 1.0]), walk([0.0, 1.01])).splitlines() == [
        "The episodes differ (a != b, with rtol=1e-06 and atol=1e-09):",
        "  env step 1, agent 'agent', obs: 1.0 != 1.01",
    ]
    lines = failure(assert_episodes_equal, walk(range(500)), walk(range(1, 501))).splitlines()
    assert (len(lines), lines[-1]) == (12, "  ... and more, which epviz.diff lists.")


def test_several_episodes_are_paired_in_order():
    def games(seed, episodes=3):
        return epviz.record(TicTacToe(), episodes=episodes, seed=seed)

    assert_episodes_equal(games(0), games(0))
    assert "at index 2 differ" in failure(
        assert_episodes_equal, games(0), games(0, 2) + games(9, 1)
    )
    assert failure(assert_episodes_equal, games(0), games(0, 2)) == "a has 3 episodes, but b has 2."


def test_it_comes_with_epviz_and_needs_no_pytest():
    code = (
        "import sys, epviz; epviz.testing.assert_clean; print({'pytest', 'ray'} & {*sys.modules})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"
