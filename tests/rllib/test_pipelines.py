"""Input dicts and train batches beside RLlib's env-to-module and learner pipelines."""

from dataclasses import replace
from functools import cache

import pytest
import tree
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.connectors.learner import AddNextObservationsFromEpisodesToTrainBatch

import epviz
from epviz.rllib.connectors import _empty_like
from tests.rllib.oracles import Pipelines
from tests.scripts import Script, play, play_chunks, scripts
from tests.views.model import row_of

recurrence = pytest.mark.parametrize("length", [None, 2], ids=["stateless", "recurrent"])
# Small ints, because RLlib orders agents as a set does.
games = scripts(ids=(0, 1, 2), max_agents=3, min_steps=3, late_actions=False, early_rewards=False)


class WithStates(Script):
    """Even agents have a state, and odd ones another output. All are paid in floats."""

    def step_arguments(self, env_t, convert):
        arguments = super().step_arguments(env_t, convert)
        return {**arguments, "rewards": {a: float(r) for a, r in arguments["rewards"].items()}}

    def extras(self, agent, env_t):
        outputs = Script.extras(replace(self, extra_keys={agent: ("vf", "state")}), agent, env_t)
        return {"vf": outputs["vf"]} if agent % 2 else {"state_out": outputs["state"]}


def module_for(agent, episode=None):
    return "odd" if agent % 2 else "even"


@cache
def pipelines(length):
    return Pipelines({"even": length, "odd": None}, AddNextObservationsFromEpisodesToTrainBatch())


def exactly(batch):
    return tree.map_structure(lambda leaf: (leaf.dtype, leaf.tolist()), batch)


@recurrence
@settings(max_examples=40)
@given(games, st.integers(0, 6))
def test_train_batches_match_the_learner_pipeline(length, script, cut):
    chunks = play_chunks(
        WithStates(**vars(script)),
        cuts=[cut] if 0 < cut < len(script) else [],
        lookback=9,
        agent_to_module_mapping_fn=module_for,
    )
    for chunk in chunks:
        theirs = pipelines(length).train([chunk], prune=True)
        batch = epviz.train_batch(chunk, pipelines(length).module, device="cpu")
        assert batch.keys() == theirs.keys()
        for module, columns in batch.items():
            rows = sorted(range(len(columns["rewards"])), key=lambda r: batch.cell(module, r)[2])
            by_agent = tree.map_structure(lambda leaf, rows=rows: leaf[rows], columns)
            assert exactly(by_agent) == exactly(theirs[module])


@recurrence
@settings(max_examples=20)
@given(games)
def test_input_dicts_match_the_env_to_module_pipeline(length, script):
    script = WithStates(**vars(script))
    for env_t in range(len(script)):
        episode = play(script, stop=env_t, agent_to_module_mapping_fn=module_for)
        theirs, agents = pipelines(length).act(episode)
        assert {a for module in theirs for a in agents[module]} == episode.get_agents_to_act()
        for module, columns in theirs.items():
            for row, agent in enumerate(agents[module]):
                inputs = epviz.input_dict(episode, pipelines(length).module, agent_id=agent)
                assert inputs.keys() - {"seq_lens"} == columns.keys()
                if "state_in" in columns:
                    assert row_of(inputs["state_in"], 0) == row_of(columns["state_in"], row)
                index = (row, 0) if "state_in" in columns else (row,)
                assert row_of(inputs["obs"], 0) == row_of(columns["obs"], *index)


def test_an_agent_that_joins_after_a_cut_keeps_its_module():
    episode = epviz.MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "p")
    episode.add_env_reset(observations={"a": 0})
    episode.add_env_step({"a": 1}, {"a": 0}, {"a": 0})
    episode.add_env_step({"a": 2, "b": 2}, {"a": 0}, {"a": 0})
    live = _empty_like(episode, multi=True)
    live.add_env_reset(observations={"a": 0})
    assert live.cut().module_for("b") == "p"
