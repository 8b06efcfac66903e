"""Each fix that names a setting or a change of the env, applied to RLlib's real env runners."""

import re

import pytest
from ray.rllib.core.learner.training_data import TrainingData

import epviz
from epviz import ViewRequirement
from epviz.checks.findings import KEEP_WHOLE
from epviz.checks.suite import check_episode
from epviz.rllib import capture
from epviz.sources import episodes_of
from tests.checks.support import SCENARIOS, edited, scripted_config, step
from tests.checks.test_fidelity import SURVIVOR, editing
from tests.checks.test_healthy import gymnasium_config
from tests.checks.test_inputs import Halve
from tests.rllib.runners import ScriptedEnv
from tests.rllib.test_capture import runner_of, walk_config
from tests.rllib.test_what_if import long_turns

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Overriding environment"),
    pytest.mark.parametrize("envs", [1, 3]),
]
SETTING = re.compile(r"config\.\w+\([^)]*\)")
SILENT = SCENARIOS["no_final_observation"]
LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4, "fcnet_hiddens": [4]}
# These describe RLlib's bookkeeping at any cut or ending, and say that no transition is harmed.
HARMLESS = {("stale-hanging", "info"), ("time-map", "info"), ("time-map", "warning")}


class Staggered(ScriptedEnv):
    """Every other env of a runner plays its first step twice, so that they end at other times."""

    def __init__(self, config):
        script = config["script"]
        if config.vector_index % 2:
            again = step(script["reset"], dict.fromkeys(script["reset"], 0))
            script = {**script, "steps": [again, again, *script["steps"]]}
        super().__init__({"script": script})


def playing(game, **settings):
    config = scripted_config(game).environment(Staggered)
    config.multi_agent(policies={"default_policy", "unused"})
    return config.env_runners(**{"rollout_fragment_length": 2, **settings})


@pytest.fixture
def run(tmp_path_factory, envs):
    """Samples as an algorithm does, and gives the findings of what its Learners would get."""

    def run(config, setting="", views=None, warm_up=None):
        config = config.copy(copy_frozen=False).env_runners(num_envs_per_env_runner=envs)
        exec(setting, {"config": config})
        folder = tmp_path_factory.mktemp("capture")
        runner = runner_of(capture(config, folder, model_inputs=True))
        batches = [] if warm_up is None else [runner.sample(random_actions=True)]
        batches += [runner.sample(**warm_up or {})]
        batches += [runner.sample() for _ in range(2 if warm_up is None else 0)]
        runner.stop()
        played = sum(map(len, epviz.load(folder)))
        assert played == sum(len(chunk) for batch in batches for chunk in batch)
        if config.num_learners < 2:
            return epviz.check(folder, views)
        shards = (TrainingData(episodes=batch).shard(config.num_learners) for batch in batches)
        pieces = episodes_of([part.episodes for parts in shards for part in parts])
        truths = {chunks[0].id_: chunks for chunks in episodes_of(folder)}
        return [f for chunks in pieces for f in check_episode(truths[chunks[0].id_], chunks)]

    return run


def kinds(findings):
    return {(f.code, f.severity) for f in findings}


def assert_cures(code, before, after):
    assert code in {f.code for f in before}
    assert code not in {f.code for f in after}
    assert kinds(after) <= kinds(before) | HARMLESS


def advice(findings, code):
    """The one setting that these findings advise. Of several lookbacks, the longest."""
    chosen = max((f for f in findings if f.code == code), key=lambda f: f._size)
    (setting,) = SETTING.findall(chosen.fix)
    return setting


STACK = {"stack": ViewRequirement("obs", shift="-2:0")}
BY_SETTING = {
    "silent ending": ("lost-transition", lambda: playing(SILENT), None),
    "no lookback": (
        "lost-transition",
        lambda: playing(SCENARIOS["nap"], episode_lookback_horizon=0),
        None,
    ),
    "no lookback for a view": (
        "lost-transition",
        lambda: playing(SCENARIOS["nap"], episode_lookback_horizon=0),
        STACK,
    ),
    "counted twice": ("stale-hanging", lambda: playing(SCENARIOS["nap"]), None),
    "view": ("short-lookback", lambda: playing(long_turns(), rollout_fragment_length=3), STACK),
    "state": (
        "short-lookback",
        lambda: playing(long_turns(), rollout_fragment_length=3).rl_module(model_config=LSTM),
        None,
    ),
    "frames": (
        "short-lookback",
        lambda: walk_config(frames=4).env_runners(rollout_fragment_length=3),
        None,
    ),
}


@pytest.mark.parametrize("name", BY_SETTING)
def test_a_setting(run, name):
    code, make, views = BY_SETTING[name]
    before = run(make(), views=views)
    after = run(make(), advice(before, code), views)
    assert_cures(code, before, after)
    assert kinds(after) <= HARMLESS


def test_whole_episodes_start_alike_only_with_a_seed(envs):
    def starts(seed):
        config = gymnasium_config("CartPole-v1").env_runners(num_envs_per_env_runner=envs)
        exec(SETTING.search(KEEP_WHOLE)[0], {"config": config.debugging(seed=seed)})
        runner = runner_of(config)
        return {e.get_observations(0).tobytes() for _ in range(2) for e in runner.sample()}

    assert "no seed" in KEEP_WHOLE
    assert (len(starts(0)), len(starts(None))) == (1, 2)


EARLY_LIMIT = {  # "a" is truncated a step before the episode terminates.
    "reset": {"a": 0, "b": 0},
    "steps": [
        *(step({"a": t, "b": t}, {"a": 1, "b": 1}, truncateds={"a": t == 5}) for t in range(1, 6)),
        step({"b": 6}, {"b": 1}, {"__all__": True}),
    ],
}


@pytest.mark.parametrize(
    ("code", "game"), [("lost-transition", SCENARIOS["turns"]), ("lost-bootstrap", EARLY_LIMIT)]
)
def test_one_learner(run, code, game):
    config = playing(game, rollout_fragment_length=len(game["steps"])).learners(num_learners=2)
    before = run(config)
    assert_cures(code, before, run(config, advice(before, code)))


BY_ENV = {
    "final observation": (
        "lost-transition",
        SILENT,
        edited(SILENT, 3, observations={"x": 3, "o": 3}),
    ),
    'only truncateds={"__all__": True}': (
        "lost-bootstrap",
        SURVIVOR,
        edited(SURVIVOR, 4, truncateds={"__all__": True}),
    ),
    "hold the reward back": (
        "orphan-reward",
        SCENARIOS["paid_early"],
        edited(edited("paid_early", 1, rewards={"a": 0}), 3, rewards={"a": 0, "n": 4}),
    ),
    "an observation earlier": (
        "orphan-reward",
        SCENARIOS["paid_early"],
        edited({**SCENARIOS["paid_early"], "reset": {"a": 0, "n": 0}}, 2, rewards={"a": 0, "n": 0}),
    ),
}


@pytest.mark.parametrize("says", BY_ENV)
def test_a_change_of_the_env(run, says):
    code, bad, good = BY_ENV[says]
    fragment = {"rollout_fragment_length": 2 if bad is SILENT else 4}
    before = run(playing(bad, **fragment))
    assert all(says in f.fix for f in before if f.code == code)
    assert_cures(code, before, run(playing(good, **fragment)))


def test_removing_a_callback(run):
    def edit(part):
        part.observations.data += 1
        part.actions.data = 2 - part.actions.data
        part.rewards.data += 1
        part.is_terminated = not part.is_terminated

    config = playing(edited(SURVIVOR, 4, truncateds={"__all__": True}))
    before = run(config.copy(copy_frozen=False).callbacks(editing(edit)))
    assert {f.code for f in before} == {
        *("changed-observation", "changed-action", "changed-reward", "changed-ending"),
        "lost-bootstrap",
    }
    assert all(f.fix.startswith("Remove the callback") for f in before)
    assert run(config) == []


def test_starting_anew_after_a_warm_up(run, envs):
    config = playing(SCENARIOS["nap"], rollout_fragment_length=4)
    before = run(config, warm_up={"num_timesteps": envs})
    assert all("force_reset=True" in f.fix for f in before if f.code == "ragged-columns")
    assert_cures("ragged-columns", before, run(config, warm_up={"force_reset": True}))


def test_a_piece_that_writes_into_the_episode(run):
    def halving(where):
        config = walk_config().environment("CartPole-v1").env_runners(rollout_fragment_length=3)
        return config.env_runners(env_to_module_connector=lambda *_: Halve(where))

    assert_cures("input-mismatch", run(halving("batch")), run(halving("episode")))
