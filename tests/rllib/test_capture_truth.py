"""A capture of real env runners, held against a ledger that the env keeps."""

import contextlib
import copy
import os
import random
import signal
import sys
import traceback

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from typer.testing import CliRunner

import epviz
from epviz import cli
from epviz.io.formats.capture import settings_of, writer
from tests.debugger.support import Page
from tests.rllib.ledgers import (
    ALL,
    SPACE,
    Ledger,
    OwnVector,
    Solo,
    Team,
    assert_true_to,
    capturing,
    config_of,
    runner_findings,
    steps_of,
)

pytestmark = pytest.mark.filterwarnings("error:epviz capture", "ignore:.*Overriding environment")

SEEDS = range(int(os.environ.get("EPVIZ_CAPTURE_SEEDS", "16")))  # Raise it for a longer search.


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(writer, "INTERVAL", 600)


def codes(folder):
    return {finding.code for finding in epviz.check(folder)}


@pytest.mark.parametrize("seed", SEEDS)
def test_every_step_is_recorded_once_and_accounted_for(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    pattern = ("solo", "simultaneous", "solo", "turns", "sparse")[seed % 5]
    ledger = Ledger(seed, pattern, draw.choice(["all", "each", "late", "never"]))
    envs, vector, mode = draw.choice([1, 2, 3]), None, "NextStep"
    if pattern == "solo":
        vector = draw.choice([None, SyncVectorEnv, OwnVector])
        mode = draw.choice(["NextStep", "SameStep", "Disabled"][: 2 + (vector is OwnVector)])
        ledger.flags = "never" if mode == "Disabled" else "all"
    for _ in range(draw.choice([0, 0, 1, 2])):
        ledger.fail_at[draw.randint(1, 40)] = draw.choice([KeyError("broken"), KeyboardInterrupt()])
    config = config_of(ledger, envs, vector, mode)
    config.env_runners(batch_mode=draw.choice(["truncate_episodes", "complete_episodes"]))
    config.fault_tolerance(restart_failed_sub_environments=draw.random() < 0.5)
    monkeypatch.setattr(writer, "INTERVAL", draw.choice([600, 600, 1e-9]))
    runner = capturing(config, tmp_path, model_inputs=draw.random() < 0.3)
    calls = [{"num_timesteps": 5, "random_actions": True}] * draw.randint(0, 1)
    choices = [{}, {}, {"num_timesteps": 1}, {"num_timesteps": 7}, {"num_episodes": 2}]
    calls += draw.choices([*choices, {"num_timesteps": 3, "force_reset": True}], k=5)
    handed_on = []
    for call in calls:
        try:
            handed_on += runner.sample(**call)
        except (Exception, KeyboardInterrupt) as error:
            rllibs = "rllib/env" in traceback.extract_tb(error.__traceback__)[-1].filename
            assert rllibs or error in ledger.fail_at.values()
            runner._needs_initial_reset = True  # RLlib cannot go on in any other way.
    runner.stop()
    unseen = (envs - 1) * len(ledger.fail_at) if vector is OwnVector else 0
    assert_true_to(ledger, tmp_path, runner, handed_on, unseen)


@contextlib.contextmanager
def ctrl_c_at(line):
    """Presses Ctrl-C at the n-th line that epviz runs, and gives a list that counts them."""
    lines, package = [0], epviz.__path__[0]

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(package):
            return None
        lines[0] += event == "line"
        if lines[0] == line and event == "line":
            signal.raise_signal(signal.SIGINT)
        return trace

    tracer, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("pattern", ["solo", "turns"])
def test_ctrl_c_costs_no_step_that_the_env_returned(tmp_path, pattern):
    def run(line):
        ledger, folder = Ledger(1, pattern, lengths=(3,)), tmp_path / str(line)
        runner = capturing(config_of(ledger, 2), folder)
        handed_on, ended = runner.sample(num_timesteps=2), []
        runner.config.callbacks_on_sample_end.append(lambda samples, **_: ended.extend(samples))
        with ctrl_c_at(line) as lines, contextlib.suppress(KeyboardInterrupt):
            runner.sample(num_timesteps=6)
            assert line is None
        runner.stop()
        if not ended:  # The chunks may have been written just before the interrupt.
            ended = [epviz.to_rllib(chunk) for chunk in epviz.load(folder, rllib_chunks=True)]
        assert_true_to(ledger, folder, runner, handed_on + ended)
        return lines[0]

    total = run(None)
    for line in random.Random(0).sample(range(1, total - 20), 10):
        run(line)


def test_the_users_handler_is_back_after_a_sample(tmp_path):
    before = signal.getsignal(signal.SIGINT)
    capturing(config_of(Ledger()), tmp_path).sample()
    assert signal.getsignal(signal.SIGINT) is before


def test_the_steps_of_the_other_envs_are_kept_when_a_flag_is_missing(tmp_path):
    class Forgetful(Team):
        def step(self, actions):
            observations, rewards, *_ = super().step(actions)
            return observations, rewards, {ALL: False} if self.t < 3 else {}, {}, {}

    ledger = Ledger(lengths=(9,))
    runner = capturing(config_of(ledger, 2).environment(Forgetful), tmp_path)
    with pytest.raises(RuntimeError):
        runner.sample(num_timesteps=20)
    assert [len(episode) for episode in epviz.load(tmp_path)] == [3, 3]
    assert [(f.code, f.env_ts) for f in runner_findings(tmp_path)] == [
        ("discarded-steps", (0, 1, 2))
    ] * 2


# Resets that RLlib misses


class Pair(Team):
    """Both agents end at every fourth step. `ledger.flags` says whether "__all__" is set."""

    def reset(self, *, seed=None, options=None):
        self.begin(["a", "b"])
        return {agent: self.observe() for agent in "ab"}, {}

    def step(self, actions):
        self.advance()
        ends = self.t % 4 == 3
        flags = {"a": ends, "b": ends, ALL: ends and self.ledger.flags == "each"}
        return {a: self.observe() for a in "ab"}, dict.fromkeys("ab", 1.0), flags, {}, {}


def test_an_env_that_is_never_reset_has_one_true_episode(tmp_path):
    runner = capturing(config_of(Ledger(flags="never")).environment(Pair), tmp_path)
    handed_on = runner.sample(num_timesteps=16)
    (true,) = epviz.load(tmp_path)
    assert (len(true), true.get_return(include_hanging_rewards=True)) == (21, 42)
    assert (true.id_, true.violations) == (handed_on[0].id_, [])
    assert [t for _, t in true.agent_episodes["a #2"].get_observations()] == [4, 5, 6, 7]
    assert true.module_for("a #2") == "p"
    (first,) = runner_findings(tmp_path)
    assert (first.code, first.severity, first.env_ts) == (
        "missed-reset",
        "error",
        (3, 7, 11, 15, 19),
    )
    assert len(epviz.load(tmp_path, rllib_chunks=True)) == len(handed_on) > 1
    assert "other episodes of its own" in " ".join(epviz.check(tmp_path).limits)
    assert "Checked 1 episode" in CliRunner().invoke(cli.app, ["check", str(tmp_path)]).stdout
    rewards = Page(epviz.show(tmp_path), "Rewards")
    assert "+ in other episodes" in rewards.text and rewards.row("a #2")[2] == "0"


class Waves(Pair):
    """ "a" ends at step 2. "b" comes in the step after, or if `ledger.flags` says so, before."""

    def reset(self, *, seed=None, options=None):
        self.begin(["a"])
        return {"a": self.observe()}, {}

    def step(self, actions):
        self.advance()
        comes = 1 if self.ledger.flags == "early" else 3
        seen = ["a"] * (self.t <= 2) + ["b"] * (self.t >= comes)
        flags = {"a": self.t == 2, ALL: self.t == 5}
        return {a: self.observe() for a in seen}, dict.fromkeys(actions, 1.0), flags, {}, {}


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(("env", "fixed"), [(Pair, "each"), (Waves, "early")])
def test_the_fixes_for_a_missed_reset(tmp_path, envs, env, fixed):
    for flags in ("never", fixed):
        config = config_of(Ledger(flags=flags), envs).environment(env)
        capturing(config, tmp_path / flags).sample(num_timesteps=12 * envs)
    assert "missed-reset" in codes(tmp_path / "never")
    assert "protocol" not in codes(tmp_path / "never")
    assert codes(tmp_path / fixed) == set()


# Vector envs with another autoreset mode


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    ("mode", "code"), [("SameStep", "autoreset"), ("Disabled", "missed-reset")]
)
def test_the_fix_for_an_autoreset_mode(tmp_path, envs, mode, code):
    for each in (mode, "NextStep"):
        config = config_of(Ledger(pattern="solo", lengths=(4,)), envs, OwnVector, each)
        capturing(config, tmp_path / each).sample(num_timesteps=12 * envs)
    assert code in codes(tmp_path / mode)
    assert all("NEXT_STEP" in finding.fix for finding in runner_findings(tmp_path / mode))
    assert codes(tmp_path / "NextStep") == set()


class Unlabelled(OwnVector):
    """It does not say what its autoreset mode is."""

    def reset(self, **kwargs):
        self.metadata, self.mode, self.autoreset_mode = {}, self.autoreset_mode, None
        return super().reset(**kwargs)

    def step(self, actions):
        self.autoreset_mode = self.mode
        return super().step(actions)


@pytest.mark.parametrize("vector", [SyncVectorEnv, OwnVector, Unlabelled])
def test_an_env_that_is_reset_at_once_keeps_its_last_observation(tmp_path, vector):
    config = config_of(Ledger(pattern="solo", lengths=(4,)), 1, vector, "SameStep")
    handed_on = capturing(config, tmp_path).sample(num_timesteps=7)
    seen = [chunk.get_observations()[:, 1].tolist() for chunk in handed_on]
    assert seen == [[0, 1, 2, 3, 0], [1, 2, 3, 0]]
    true = list(epviz.load(tmp_path))
    assert [episode.id_ for episode in true] == [chunk.id_ for chunk in handed_on]
    for episode in true:
        assert [t for _, t in episode.get_observations()] == [0, 1, 2, 3, 4]
        assert episode.get_infos() == [{"t": t} for t in range(5)]
    assert [(c.t_started, c.t) for c in epviz.load(tmp_path, rllib_chunks=True)] == [(0, 4), (1, 4)]
    assert [(f.code, f.env_t) for f in runner_findings(tmp_path)] == [
        ("autoreset", 4),
        ("autoreset", 0),
        ("autoreset", 4),
    ]
    assert "changed-reward" not in codes(tmp_path)


def test_a_last_observation_that_the_vector_env_hides_is_not_made_up(tmp_path):
    class Hiding(OwnVector):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    config = config_of(Ledger(pattern="solo", lengths=(2,)), 1, Hiding, "SameStep")
    capturing(config, tmp_path).sample(num_timesteps=6)
    for episode in epviz.load(tmp_path):
        assert len({game for game, _ in episode.get_observations()}) == 1
    assert "autoreset" in codes(tmp_path)


# Steps that reach no chunk


def whole_episodes(folder, pattern, envs, **changes):
    ledger = Ledger(3, pattern)
    config = config_of(ledger, envs).env_runners(batch_mode="complete_episodes")
    runner = capturing(config.update_from_dict(changes), folder)
    return ledger, [chunk for _ in range(4) for chunk in runner.sample()]


@pytest.mark.parametrize("pattern", ["solo", "simultaneous"])
def test_whole_episodes_from_several_envs_cost_steps(tmp_path, pattern):
    ledger, handed_on = whole_episodes(tmp_path, pattern, 4)
    findings = epviz.check(tmp_path)
    assert {(f.code, f.severity) for f in findings} == {("discarded-steps", "warning")}
    assert "num_envs_per_env_runner=1" in findings[0].fix
    true = list(epviz.load(tmp_path))
    told = {chunk.id_ for chunk in handed_on} | {finding.episode_id for finding in findings}
    assert not any(len(episode) for episode in true if episode.id_ not in told)
    steps = sum(len(game) - 1 for game in ledger.games)
    assert sum(f.count for f in findings) == steps - sum(map(len, handed_on))
    assert settings_of(true[0]).num_envs == 4
    dropped = next(episode for episode in true if episode.id_ == findings[0].episode_id)
    assert [f.code for f in epviz.check(dropped)] == ["discarded-steps"]
    assert epviz.rllib.what_if(dropped, fragment_length=9).findings == []


@pytest.mark.parametrize("pattern", ["solo", "simultaneous"])
@pytest.mark.parametrize(
    ("envs", "mode"), [(1, "complete_episodes"), (1, "truncate_episodes"), (4, "truncate_episodes")]
)
def test_the_fixes_for_whole_episodes(tmp_path, pattern, envs, mode):
    whole_episodes(tmp_path, pattern, envs, batch_mode=mode)
    assert codes(tmp_path) == set()


@pytest.mark.parametrize("envs", [1, 4])
def test_what_an_evaluation_drops_is_an_info(tmp_path, envs):
    config = config_of(Ledger(3, "solo"), envs)
    fixed = config.copy().evaluation(evaluation_config={"num_envs_per_env_runner": 1})
    for name, each in (("given", config), ("fixed", fixed)):
        runner = capturing(each.get_evaluation_config_object(), tmp_path / name)
        runner.sample(num_episodes=4), runner.sample(num_episodes=4)
    assert {f.severity for f in epviz.check(tmp_path / "given")} == (
        {"info"} if envs > 1 else set()
    )
    assert codes(tmp_path / "fixed") == set()


def drop_the_first(*, samples, **kwargs):
    del samples[0]


def fail(**kwargs):
    raise RuntimeError


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("restart", "it restarted them all"),
        ("crash", "The error was KeyError: 'broken', in advance (ledgers.py:"),
        (fail, "The error was RuntimeError, in fail"),
        (drop_the_first, "on_sample_end"),
        (None, None),
    ],
)
def test_other_causes_of_discarded_steps_and_their_absence(tmp_path, envs, fault, words):
    ledger = Ledger(lengths=(5,), pattern="solo")
    config = config_of(ledger, envs).fault_tolerance(
        restart_failed_sub_environments=fault == "restart"
    )
    if callable(fault):
        config.callbacks(on_sample_end=fault)
    elif fault:
        ledger.fail_at[3 * envs] = KeyError("broken")
    runner = capturing(config, tmp_path)
    with contextlib.suppress(RuntimeError):
        runner.sample()
    findings = epviz.check(tmp_path)
    assert {(f.code, words in f.message) for f in findings} == (
        {("discarded-steps", True)} if fault else set()
    )


@pytest.mark.parametrize("envs", [1, 3])
def test_rllibs_own_error_for_want_of_lookback_is_named_and_its_fix_works(tmp_path, envs):
    def run(seed, lookback):
        config = config_of(Ledger(seed, "sparse", "each", lengths=(8,)), envs)
        folder = tmp_path / f"{seed}-{lookback}"
        runner = capturing(config.env_runners(episode_lookback_horizon=lookback), folder)
        with contextlib.suppress(IndexError, AssertionError):
            for _ in range(12):
                runner.sample(num_timesteps=3 * envs)
        return [f.fix for f in epviz.check(folder) if f.code == "discarded-steps"]

    seed, fixes = next((seed, fixes) for seed in range(9) if (fixes := run(seed, 0)))
    assert all("episode_lookback_horizon=1" in fix for fix in fixes)
    assert run(seed, 1) == []


def test_a_random_warm_up_hides_no_changed_action_and_invents_none(tmp_path):
    class Walk(Team):
        def __init__(self, config):
            super().__init__(config)
            self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 9, (1,)))

        def step(self, actions):
            return super().step({agent: action.item() for agent, action in actions.items()})

    def tamper(*, samples, **_):
        for chunk in samples:
            chunk.agent_episodes["a"].actions.data[-1] = np.float32([0.125])

    for name, callback in (("plain", None), ("changed", tamper)):
        config = config_of(Ledger(lengths=(3,))).environment(Walk)
        config.env_runners(episodes_to_numpy=False).callbacks(on_sample_end=callback)
        runner = capturing(config, tmp_path / name)
        runner.sample(num_timesteps=1, random_actions=True)
        runner.sample(num_timesteps=2, explore=False)
    assert "changed-action" in codes(tmp_path / "changed") - codes(tmp_path / "plain")


def test_steps_that_are_handed_on_after_an_error_are_not_discarded(tmp_path):
    ledger = Ledger(lengths=(9,), pattern="solo", fail_at={3: KeyError("broken")})
    runner = capturing(config_of(ledger), tmp_path)
    with pytest.raises(RuntimeError):
        runner.sample(random_actions=True)
    assert codes(tmp_path) == {"discarded-steps"}
    assert_true_to(ledger, tmp_path, runner, runner.sample(random_actions=True))
    assert codes(tmp_path) == set()


@pytest.mark.parametrize("envs", [1, 3])
def test_a_reset_that_shows_nobody_anything(tmp_path, envs):
    class Slow(Pair):
        def reset(self, *, seed=None, options=None):
            super().reset()
            return {}, {}

    for env in (Slow, Pair):
        config = config_of(Ledger(flags="each"), envs).environment(env)
        capturing(config, tmp_path / env.__name__).sample(num_timesteps=2 * envs)
    findings = runner_findings(tmp_path / "Slow")
    assert {(f.code, f.severity, f.env_ts) for f in findings} == {("discarded-steps", "info", (0,))}
    assert next(steps_of(episode)[1][1][0] for episode in epviz.load(tmp_path / "Slow")) == [
        "a",
        "b",
    ]
    assert codes(tmp_path / "Slow") <= {"discarded-steps", "orphan-reward"}
    assert codes(tmp_path / "Pair") == set()


# Size


class World:
    copies = 0

    def __init__(self):
        self.t = 0

    def __deepcopy__(self, memo):
        World.copies += 1
        return copy.copy(self)

    def __repr__(self):
        return f"World(t={self.t})"


@pytest.mark.parametrize("kind", [Solo, Team])
def test_an_object_that_cannot_be_stored_is_never_copied(tmp_path, kind):
    world = World()

    class Telling(kind):
        def step(self, actions):
            world.t += 1
            observations, *rest, _ = super().step(actions)
            info = {"world": world, "within": [{world}], "seen": {world.t}}
            return observations, *rest, info if kind is Solo else dict.fromkeys(observations, info)

    ledger = Ledger(pattern="solo" if kind is Solo else "simultaneous", lengths=(3,))
    with pytest.warns(RuntimeWarning, match="cannot store a .*World"):
        capturing(config_of(ledger).environment(Telling), tmp_path).sample(num_timesteps=3)
    (true,) = epviz.load(tmp_path)
    infos = (true if kind is Solo else true.agent_episodes["c"]).get_infos()[1:]
    assert [(i["world"], i["within"], i["seen"]) for i in infos] == [
        (f"World(t={t})", [{f"World(t={t})"}], {t}) for t in (1, 2, 3)
    ]
    assert World.copies == 0


class Parade(MultiAgentEnv):
    """At each step one agent ends, and one with a new id comes."""

    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = list(range(config["steps"] + 5))
        self.observation_spaces = dict.fromkeys(self.agents, SPACE)
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(range(3), np.zeros(2, np.float32)), {}

    def step(self, actions):
        self.t += 1
        observations = dict.fromkeys(range(self.t - 1, self.t + 3), np.zeros(2, np.float32))
        return observations, dict.fromkeys(actions, 1.0), {self.t - 1: True, ALL: False}, {}, {}


def test_size_grows_in_step_with_ever_new_agents(tmp_path):
    sizes = []
    for steps in (40, 400):
        config = config_of(Ledger()).environment(Parade, env_config={"steps": steps})
        config.callbacks_on_episode_step = None
        runner = capturing(config, folder := tmp_path / str(steps))
        for _ in range(steps // 10):
            (last,) = runner.sample(num_timesteps=10, random_actions=True)
        sizes.append(sum(file.stat().st_size for file in folder.rglob("*.epv")) / steps)
    assert sizes[1] < 1.15 * sizes[0]
    assert epviz.diff(epviz.load(folder, rllib_chunks=True)[-1], epviz.from_rllib(last)) == []
    (true,) = epviz.load(folder)
    assert {(part.module_id, part.action_space.n) for part in true.agent_episodes.values()} == {
        ("p", 3)
    }
