"""The Model input and Train batch panels, driven as the page drives them but with no browser."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import epviz
from epviz import ViewRequirement
from epviz.debugger.panels import input_panel
from epviz.envs.examples import Rescue
from tests.debugger.support import (
    Page,
    buttons,
    screen,
)
from tests.rllib.games import SCENARIOS
from tests.rllib.runners import sample, scripted_config

VIEWS = {
    "obs/hp": ViewRequirement(),
    "pos_stack": ViewRequirement("obs/pos", shift="-3:0"),
    "prev_rewards": ViewRequirement("rewards", shift=-1),
}


def rescue():
    return epviz.record(Rescue(), seed=183, agent_to_module_mapping_fn=Rescue.module_for)[0]


def counting(steps=6, agent="a", **extra):
    """Observes 10, 11, ..., acts 1, 2, ... and earns 100, 200, ..."""
    return epviz.MultiAgentEpisode.from_arrays(
        {agent: np.arange(10, 11 + steps, dtype=np.float32)},
        {agent: np.arange(1, 1 + steps)},
        {agent: 100.0 * np.arange(1, 1 + steps)},
        extra_model_outputs={agent: extra},
        action_space={agent: gym.spaces.Discrete(steps + 1)},
    )


@pytest.fixture
def inputs():
    debugger = epviz.show(rescue().split([7]), VIEWS)
    debugger.cursor = ("carrier", 9)
    return Page(debugger, "Model input")


def test_values_origins_and_the_lookback_that_would_do(inputs):
    positions = rescue().agent_episodes["carrier"].get_observations([2, 3])
    recorded = " ".join(str(observation["pos"].tolist()) for observation in positions)
    assert inputs.row("pos_stack")[:6] == [
        *("pos_stack", "obs/pos", "-3:0", "policy", "(1, 4, 2) float32"),
        f"missing missing {recorded}",
    ]
    assert (
        "pos_stack needs carrier's steps 0 and 1, which this chunk no longer holds. "
        "A lookback of 7 would keep them."
    ) in inputs.text


def test_source_cells_are_lit_and_lost_ones_in_the_chunk_before(inputs):
    lit = {
        (cell.lane.chunk, cell.env_t, cell.missing)
        for cell in input_panel.render(inputs.debugger._session).lit
    }
    seen = [
        t for t, step in enumerate(rescue().get_observations(return_list=True)) if "carrier" in step
    ]
    assert lit == {(0, seen[0], True), (0, seen[1], True), (1, seen[2], False), (1, 9, False)}
    assert sum(shape["name"] == "source" for shape in screen(inputs.debugger).overlay) == 4
    Page(inputs.debugger, "Step")
    assert all(shape["name"] != "source" for shape in screen(inputs.debugger).overlay)


def test_acting_never_shows_the_future_and_training_does():
    views = {
        "actions": ViewRequirement(shift="-1:0"),
        "next": ViewRequirement("obs", shift=1, used_for_compute_actions=False),
    }
    page = Page(epviz.show(counting(), views), "Model input")
    assert page.row("actions")[5] == "pad 0 ? 0"
    assert "not used when acting: next" in page.text
    page.act("choose", "training", 1)
    assert (page.row("actions")[5], page.row("next")[5]) == ("pad 0 1", "11.0")
    page.debugger.cursor = ("a", 6)
    assert "No complete transition starts here" in page.text


def test_a_waiting_agent_shows_its_last_input(inputs):
    inputs.debugger.cursor = ("carrier", 10)
    assert "carrier at env step 9, agent step 3" in inputs.text
    assert "waiting at env step 10, so its model is not called there" in inputs.text


def test_who_asked_for_each_key():
    class Model:
        view_requirements = {  # noqa: RUF012
            "obs": ViewRequirement(shift="-1:0"),
            "prev_actions": ViewRequirement("actions", shift=-2),
        }

    class Policy:
        model = Model()
        view_requirements = {  # noqa: RUF012
            "obs": ViewRequirement(),
            "prev_rewards": ViewRequirement("rewards", shift=-1),
            "prev_actions": ViewRequirement("actions", shift=-1),
        }

    page = Page(epviz.show(counting(), Policy()), "Model input")
    assert [row[3] for row in page.rows()[1:]] == [
        "model in place of the policy's obs at 0",
        "policy",
        "model in place of the policy's actions at -1",
    ]
    page.act("edit", "prev_rewards")
    page.save(key="prev_rewards", source="rewards", shift="-2")
    assert page.row("prev_rewards")[3] == "you in place of the policy's rewards at -1"


def test_views_are_added_edited_and_removed_on_copies(inputs):
    before = copy.deepcopy(VIEWS)
    inputs.click("+ add view")
    inputs.save(key="<b>hp</b>", source="obs/hp", shift="-1, 0")
    assert inputs.row("<b>hp</b>")[1:5] == ["obs/hp", "[-1, 0]", "you", "(1, 2) int8"]
    assert "<b>hp" not in inputs.html
    inputs.act("edit", "pos_stack")
    assert 'value="-3:0"' in inputs.html
    inputs.save(key="two", source="obs/pos", shift="-1:0", fill="0")
    assert list(inputs.debugger.views) == ["obs/hp", "two", "prev_rewards", "<b>hp</b>"]
    assert inputs.debugger.views["two"] == ViewRequirement("obs/pos", shift="-1:0", fill=0)
    assert "no longer holds" not in inputs.text
    inputs.act("edit", "obs/hp")
    inputs.act("remove")
    assert "obs/hp" not in inputs.debugger.views
    assert before == VIEWS


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"source": "obs", "shift": "-3;0"}, "Expected a shift"),
        ({"source": "obs/speed"}, "has no 'speed'"),
        ({"source": "obs", "shift": "1"}, "future"),
        ({"source": "obs", "fill": "zero"}, "Expected a number"),
        ({"key": "pos_stack", "source": "obs"}, "already"),
        ({}, "Give the view a key"),
    ],
)
def test_a_bad_view_is_explained_in_place_and_what_was_typed_stays(inputs, fields, problem):
    inputs.click("+ add view")
    inputs.save(**fields)
    assert problem in inputs.text
    assert all(f'value="{value}"' in inputs.html for value in fields.values())
    assert inputs.debugger.views == VIEWS


def test_one_bad_view_leaves_the_others():
    page = Page(
        epviz.show(counting(), {"x": ViewRequirement(), "obs": ViewRequirement()}), "Model input"
    )
    assert "does not have" in page.row("x")[5]
    assert page.row("obs")[5] == "10.0"


def test_rllibs_stale_prev_actions_are_marked():
    views = {"obs": ViewRequirement(), "prev_actions": ViewRequirement("actions", shift=-1)}
    page = Page(epviz.show(counting(), views), "Model input")
    page.act("choose", "beside", 1)
    page.debugger.cursor = ("a", 3)
    assert page.row("prev_actions")[5:7] == ["3", "✓ same"]
    page.debugger.views = {**views, "obs": ViewRequirement(shift="-2:0")}
    assert page.row("obs")[5:7] == ["11.0 12.0 13.0", "✓ same"]
    assert page.row("prev_actions")[5:7] == ["3", "≠ 2"]
    page.act("choose", "training", 1)
    assert page.row("prev_actions")[5:7] == ["3", "✓ same"]


def test_the_collector_reads_leaves_states_and_earlier_chunks(inputs):
    inputs.act("choose", "beside", 1)
    assert inputs.row("obs/hp")[6] == "✓ same"
    assert inputs.row("pos_stack")[6].count("≠") == 2
    states = np.arange(12, dtype=np.float32).reshape(6, 2)
    views = {"state_in": ViewRequirement("state_out", np.float32([-1, -1]), -1)}
    page = Page(epviz.show(counting(state_out=states), views), "Model input")
    page.act("choose", "beside", 1)
    assert page.row("state_in")[5:7] == ["pad [-1.0, -1.0]", "✓ same"]
    page.debugger.cursor = ("a", 2)
    assert page.row("state_in")[5:7] == ["[2.0, 3.0]", "✓ same"]


def test_the_batch_after_each_stage():
    episode = counting(5, state_out=np.arange(1.0, 6.0))
    page = Page(epviz.show(episode, {}, max_seq_len=2), "Train batch")
    assert page.column("obs") == ["10.0", "11.0", "12.0", "13.0", "14.0", "0.0"]
    assert page.column("loss_mask") == ["True"] * 5 + ["False"]
    assert page.column("state_in") == ["0.0", "", "2.0", "", "4.0", ""]
    assert page.column("agent")[-1] == "padding"
    assert "6 steps, of which 1 is padding" in page.text
    page.act("choose", "stage", 0)
    assert page.rows()[:2] == [
        ["row", "agent", "chunk", "env step", "obs"],
        [""] * 4 + ["(5,) float32 new"],
    ]
    page.act("choose", "stage", 4)
    assert "(3, 2) float32 changed" in page.text
    page.act("length", "")
    assert "loss_mask" not in page.text
    page.act("length", "x")
    assert "Expected a max_seq_len" in screen(page.debugger).notice


def test_a_click_on_a_row_moves_the_cursor_and_the_page_follows_it():
    debugger = epviz.show(rescue().split([7]))
    page = Page(debugger, "Train batch")
    page.act("choose", "module", 1)
    agents, steps = page.column("agent"), page.column("env step")
    assert set(agents) == {"carrier", "medic"}
    page.act("go", 5)
    assert debugger.cursor == (agents[5], int(steps[5]))
    debugger.cursor = ("scout", 13)
    assert page.column("env step") == ["12", "13"]
    assert page.html.count("epviz-here") == 1


def test_a_stage_that_fails_names_both_agents_and_keeps_the_earlier_ones():
    episode = epviz.MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0, "b": 0})
    both = {"a": 1, "b": 1}
    episode.add_env_step(both, both, both, extra_model_outputs={"a": {"logp": -1.0}})
    page = Page(epviz.show(episode), "Train batch")
    assert "only 'a' has ['logp']" in page.text
    assert page.column("logp") == ["-1.0", "none"]


def test_a_long_episode_is_batched_around_the_cursor():
    debugger = epviz.show(counting(50_000), {"obs": ViewRequirement(shift="-1:0")})
    debugger.cursor = ("a", 20_000)
    page = Page(debugger, "Train batch")
    assert "built for env steps 20,000 to 24,000 only" in page.text
    assert page.column("obs")[0] == "[20009.0, 20010.0]"
    assert "no longer holds" not in page.text


class Doubling(ConnectorV2):
    """Edits the episodes in place and counts its calls, as real pieces do."""

    calls = 0

    def __call__(self, *, batch, episodes, **kwargs):
        self.calls += 1
        for episode in self.single_agent_episode_iterator(episodes):
            episode.set_observations(new_data=2 * episode.get_observations(-1), at_indices=-1)
        return batch


class Failing(ConnectorV2):
    def __call__(self, **kwargs):
        raise RuntimeError("<my piece> broke")


@pytest.mark.parametrize("recurrent", [False, True])
def test_real_pipelines_run_piece_by_piece_on_copies(recurrent):
    config = scripted_config(SCENARIOS["turns"]).multi_agent(policies={"default_policy", "other"})
    config.env_runners(episode_lookback_horizon=4)
    config.rl_module(model_config={"use_lstm": recurrent, "lstm_cell_size": 2, "max_seq_len": 2})
    runner, piece = MultiAgentEnvRunner(config), Doubling()
    acting = config.build_env_to_module_connector(runner.env)
    acting.prepend(piece)
    learner = config.build_learner_connector(runner.env.single_observation_space, None)
    debugger = epviz.show(
        sample(runner, 5, 5),
        connectors=[acting, learner],
        rl_module=runner.module if recurrent else None,
    )
    debugger.cursor = ("o", 3)
    page = Page(debugger, "Model input")
    page.act("choose", "beside", 2)
    assert "Doubling › AddObservationsFromEpisodesToBatch" in page.text
    assert (page.column("agent"), page.column("obs")) == (
        ["o"],
        ["[[6.0]]" if recurrent else "[6.0]"],
    )
    assert ("state_in/actor/h" in page.text) == recurrent
    assert piece.calls == 0
    assert debugger.chunks[0].get_observations(3)["o"] == [3]

    page = Page(debugger, "Train batch")
    page.act("choose", "rllib", 1)
    assert "torch.float32" in page.text
    rewards = [1, 2, 4, 16, -24, *[0] * recurrent]
    assert sorted(map(float, page.column("rewards"))) == sorted(rewards)
    assert page.column("agent").count("padding") == recurrent
    page.act("choose", "stage", 0)
    assert page.rows()[0] == ["row", "agent", "obs"]
    assert sorted(page.column("agent")) == ["o", "o", "x", "x", "x"]


def test_each_pipeline_gets_the_data_that_it_gets_in_training(tmp_path):
    config = PPOConfig().environment("FrozenLake-v1").debugging(seed=0)
    config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    runner = SingleAgentEnvRunner(config=epviz.rllib.capture(config, tmp_path))
    (sampled,) = runner.sample(num_episodes=1)
    runner.stop()
    pipelines = [runner._env_to_module, config.build_learner_connector(None, None)]

    def panels(source, chunk=0):
        d = epviz.show(source, connectors=pipelines, rl_module=runner.module)
        d._run(lambda state: state.point(state.lanes.by_chunk[chunk]["agent"], 1))
        Page(d, "Model input").act("choose", "beside", 2)
        acting = Page(d, "Model input").text
        Page(d, "Train batch").act("choose", "rllib", 1)
        return acting, Page(d, "Train batch").text

    one_hot = f"({len(sampled)}, 16) torch.float32"
    for chunk in (0, 1):
        acting, training = panels(tmp_path, chunk)
        assert "(1, 16) torch.float32" in acting
        assert one_hot in training
        assert "rewrite" not in acting + training
    acting, training = panels(sampled)
    assert "a second time" in acting
    assert (one_hot in training, "rewrite" in training) == (True, False)
    acting, training = panels(epviz.record(gym.make("FrozenLake-v1"), seed=0))
    assert ("(1, 16) torch.float32" in acting, "rewrite" in acting) == (True, False)
    assert "may rewrite them first" in training


def test_single_agent_pipelines_and_a_piece_that_raises():
    env = gym.make("CartPole-v1")
    (episode,) = epviz.record(env, seed=0)
    config = PPOConfig().environment("CartPole-v1")
    learner = config.build_learner_connector(env.observation_space, env.action_space)
    learner.append(Failing())
    acting = config.build_env_to_module_connector(env)
    debugger = epviz.show(episode, connectors=[learner, acting])
    page = Page(debugger, "Train batch")
    page.act("choose", "rllib", 1)
    assert "Failing raised: RuntimeError: <my piece> broke" in page.text
    assert f"({len(episode)}, 4) torch.float32" in page.text
    page = Page(debugger, "Model input")
    page.act("choose", "beside", 2)
    assert page.rows()[0] == ["row", "obs"]
    assert "(1, 4) torch.float32" in page.text


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="ConnectorPipelineV2"):
        epviz.show(counting(), connectors=len)
    with pytest.raises(TypeError, match="expected a ViewRequirement"):
        epviz.show(counting(), {"obs": 3})


def test_the_batch_is_paged_and_follows_the_cursor_again():
    d = epviz.show(counting(30))
    page = Page(d, "Train batch")
    assert page.column("env step") == [str(t) for t in range(12)]
    page.click("later ›", times=3)
    assert page.column("env step") == [str(t) for t in range(24, 30)]
    assert "25 to 30 of 30 · 30 steps" in page.text
    assert "later ›" not in buttons(page.html)
    d.cursor = ("a", 13)
    assert page.column("env step") == [str(t) for t in range(12, 24)]


def test_an_edit_to_one_modules_views_leaves_the_others_checked():
    d = epviz.show(rescue().split([7]), {"stack": epviz.ViewRequirement("obs", shift="-3:0")})
    before = d.findings
    assert {f.agent_id for f in before if f.code == "short-lookback"} >= {"scout", "carrier"}
    page = Page(d, "Model input")
    page.click("+ add view")
    page.save(key="hp", source="obs/hp")
    assert "hp" in d.views
    assert d.findings == before
