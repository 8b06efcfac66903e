"""Small games, and ways to run them through epviz and through RLlib."""

import copy
import json
from pathlib import Path

import epviz
from epviz.rllib import capture
from tests.rllib.runners import MultiAgentEnvRunner, ScriptedEnv, scripted_config

DATA = Path(__file__).parents[1] / "data"
SCENARIOS = json.loads((DATA / "scenarios.json").read_text())


def step(observations, rewards, terminateds=None, truncateds=None):
    ends = {"terminateds": terminateds or {}, "truncateds": truncateds or {}}
    return {"observations": observations, "rewards": rewards, **ends}


def edited(game, env_t, **parts):
    """The game with other parts in the step that leads to `env_t`."""
    game = copy.deepcopy(SCENARIOS[game] if isinstance(game, str) else game)
    game["steps"][env_t - 1].update(parts)
    return game


def recorded(game):
    return epviz.record(ScriptedEnv({"script": game}), seed=0)[0]


def runner_for(game, folder=None, *, model=None, **settings):
    config = scripted_config(game).multi_agent(policies={"default_policy", "unused"})
    config.env_runners(**settings).rl_module(model_config={"fcnet_hiddens": [4], **(model or {})})
    return MultiAgentEnvRunner(capture(config, folder) if folder else config)


def sampled(game, fragment, folder=None, **settings):
    """The chunks that one of RLlib's runners makes of its first episode."""
    runner = runner_for(game, folder, rollout_fragment_length=fragment, **settings)
    chunks = runner.sample()
    while not any(chunk.is_done for chunk in chunks):
        chunks += runner.sample()
    return [chunk for chunk in chunks if chunk.id_ == chunks[0].id_]


def found(source, code=None, **options):
    return [f for f in epviz.check(source, **options) if code in (None, f.code)]


def places(source, code=None, **options):
    return [(f.code, f.severity, f.agent_id, f.env_t) for f in found(source, code, **options)]


def errors(source, **options):
    return [f for f in epviz.check(source, **options) if f.severity == "error"]
