"""The panels' numbers beside `input_dict`, `train_batch`, RLlib's connectors and captures."""

import json
import random

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import epviz
from epviz import ViewRequirement, course
from epviz.debugger.panels import batch_panel
from epviz.engine.view import ChunkView
from epviz.envs.examples import Rescue
from tests.debugger.support import Page
from tests.debugger.test_model_panels import counting, rescue
from tests.rllib.runners import sample, scripted_config

STATE = {"state_in": ViewRequirement("state_out", np.float32(-1), -1)}
VIEWS = {
    "stack": ViewRequirement("obs", shift="-1:0"),
    "prev_rewards": ViewRequirement("rewards", shift=-1),
    "next": ViewRequirement("actions", shift=1, used_for_compute_actions=False),
}


def uneven(rng, steps):
    """Three agents on their own clocks, of which two share a module. All values differ."""
    episode = epviz.MultiAgentEpisode(agent_module_ids={"a": "m", "b": "m", "c": "n"})
    seen = {agent: 1000.0 * i for i, agent in enumerate("abc", 1)}
    episode.add_env_reset(observations=seen)
    for t in range(1, steps + 1):
        acting = seen
        seen = {
            agent: 1000.0 * i + t
            for i, agent in enumerate("abc", 1)
            if t == steps or rng.random() < 1 / i
        }
        episode.add_env_step(
            seen,
            {agent: int(value) for agent, value in acting.items()},
            dict.fromkeys("abc", float(t)),
            terminateds={"__all__": t == steps},
            extra_model_outputs={agent: {"state_out": -value} for agent, value in acting.items()},
        )
    return episode


def number(text):
    return json.loads(text.lower())


def any_step(rng, chunks):
    lives = [life for chunk in chunks for life in ChunkView(chunk).agents.values() if life.steps]
    life = rng.choice(lives)
    return life, life.env_t(rng.choice(life.steps))


def point(d, chunk, agent, env_t):
    d._run(lambda state: state.point(state.lanes.by_chunk[chunk][agent], env_t))


@pytest.mark.parametrize("training", [0, 1])
def test_model_input_is_the_input_dict(training):
    rng, views = random.Random(training), {**VIEWS, **STATE}
    chunks = uneven(rng, 40).split([11, 25], len_lookback_buffer=20)
    page = Page(epviz.show(chunks, views), "Model input")
    page.act("choose", "training", training)
    for _ in range(15):
        life, env_t = any_step(rng, chunks)
        point(page.debugger, chunks.index(life.episode), life.id, env_t)
        inputs = epviz.input_dict(
            life.episode, views, agent_id=life.id, env_t=env_t, training=training
        )
        shown = {row[0]: row[5].split("=")[0].split("in")[0].split() for row in page.rows()[1:]}
        assert {
            key: [float(word) for word in words if word not in ("↩", "pad", "?")]
            for key, words in shown.items()
        } == {key: value.ravel().tolist() for key, value in inputs.items()}


@pytest.mark.parametrize("limit", [4000, 20], ids=["whole", "around the cursor"])
@pytest.mark.parametrize("length", [None, 4, 7])
def test_train_batch_is_the_real_batch_at_every_stage(monkeypatch, limit, length):
    monkeypatch.setattr(batch_panel, "MAX_STEPS", limit)
    rng, every = random.Random(length or 0), length or 3
    chunks = uneven(rng, 60).split([17, 38], len_lookback_buffer=2)
    views = {**VIEWS, **STATE, "rare": ViewRequirement("obs", batch_repeat_value=every)}
    batch = epviz.train_batch(chunks, views, max_seq_len=length)
    page = Page(epviz.show(chunks, views, max_seq_len=length), "Train batch")
    flat = epviz.train_batch(chunks)
    for _ in range(6):
        life, env_t = any_step(rng, chunks)
        point(page.debugger, chunks.index(life.episode), life.id, env_t)
        module, columns, by_cell = life.module_id, batch[life.module_id], {}
        page.act("choose", "stage", 7)
        head, shapes, *rows = page.rows()
        assert set(head[4:]) == columns.keys()
        assert page.html.count("epviz-here") == 1
        for name, shape in zip(head[4:], shapes[4:], strict=True):
            assert shape.startswith(str(columns[name].shape))
        for row in rows:
            at = tuple(int(part.removeprefix(" t=")) for part in row[0].split(","))
            cell, shown = batch.cell(module, *at), dict(zip(head[4:], row[4:], strict=True))
            by_cell[tuple(row[1:4])] = shown
            where = cell and [cell.agent_id, str(cell.episode_index + 1), str(cell.env_t)]
            assert row[1:4] == (where or ["padding", "", ""])
            for name, text in shown.items():
                if length and name in ("state_in", "next_state_in", "seq_lens", "rare"):
                    assert text == ("" if at[1] else str(columns[name][at[0]]))
                elif name == "rare":
                    assert text in ("", shown["obs"])
                else:
                    assert number(text) == columns[name][at].tolist()
        for stage in (3, 4):  # Before the blocks are joined, and before they have a time axis.
            page.act("choose", "stage", stage)
            head, _, *rows = page.rows()
            for row in rows:
                if stage == 3:
                    assert str(flat.cell(module, int(row[0])).env_t) == row[3]
                if row[1] != "padding" and (final := by_cell.get(tuple(row[1:4]))):
                    assert row[4:] == [final[name] for name in head[4:]]


def test_a_long_episode_has_no_padding_where_the_panel_stops_building():
    d = epviz.show(counting(9000), max_seq_len=7)
    d.cursor = ("a", 3999)
    page = Page(d, "Train batch")
    assert "padding" not in page.text and "(1286, 7) float32" in page.text
    assert page.row("571, t=2")[3] == "3,999"


def test_a_module_without_views_has_only_the_real_columns():
    chunks = rescue().split([7], len_lookback_buffer=0)
    page = Page(epviz.show(chunks), "Train batch")
    shown = {name.split("/")[0] for name in page.rows()[0][4:]}
    assert shown == epviz.train_batch(chunks)["fast"].keys()
    page.debugger.cursor = ("scout", 7)
    assert "no longer holds" not in page.text
    text = Page(page.debugger, "Model input").text
    assert "only examples" in text and "no longer holds" not in text


@pytest.mark.filterwarnings("ignore")
def test_a_real_policys_views_of_later_columns_are_left_out_by_name():
    env = gym.make("CartPole-v1")
    config = PPOConfig().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    config.training(model={"fcnet_hiddens": [2]})
    policy = PPOTorchPolicy(env.observation_space, env.action_space, config.to_dict())
    page = Page(epviz.show(epviz.record(env, seed=0), policy), "Train batch")
    assert "advantages" in page.text.partition("Left out:")[2].partition(".")[0]
    assert "raised" not in page.text and "› device" in page.text
    assert page.column("t")[:3] == ["0", "1", "2"]
    assert Page(page.debugger, "Model input").row("obs")[3] == "model"


@pytest.mark.parametrize(("given", "kept"), [({"m": 2, "n": 3}, 3), (2, 2)])
def test_a_length_is_edited_for_one_module_alone(given, kept):
    episodes = [epviz.MultiAgentEpisode(agent_module_ids={"a": module}) for module in "mn"]
    for episode in episodes:
        episode.add_env_reset(observations={"a": 0})
        episode.add_env_step({"a": 1}, {"a": 0}, {"a": 0})
    page = Page(epviz.show(episodes, max_seq_len=given), "Train batch")
    page.act("length", "5")
    assert len(page.column("obs")) == 5
    page.debugger.episode = 1
    assert len(page.column("obs")) == kept


class Tenth(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            episode.set_observations(new_data=episode.get_observations(-1) / 10, at_indices=-1)
        return batch


class Stack(ConnectorV2):
    """The first number of each of the last three observations."""

    def recompute_output_observation_space(self, observation_space, action_space):
        box = gym.spaces.Box(-99, 99, (3,))
        if isinstance(observation_space, gym.spaces.Dict):
            return gym.spaces.Dict(dict.fromkeys(observation_space, box))
        return box

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            frames = [frame[0] for frame in episode.observations.data[-3:]]
            self.add_batch_item(batch, "obs", np.float32([0, 0, *frames][-3:]), episode)
        return batch


def through(source, pipeline, **more):
    page = Page(epviz.show(source, connectors=pipeline, **more), "Model input")
    page.act("choose", "beside", 2)
    return page


def pipeline_row(page):
    """That of the cursor's agent, by column."""
    rows = page.rows()
    head, _, *rows = rows[next(i for i, row in enumerate(rows) if row[0] == "row") :]
    (row,) = (row for row in rows if "agent" not in head or row[1] == page.debugger.cursor[0])
    return dict(zip(head, row, strict=True))


def opened_numbers(page, name):
    """All numbers of a vector in the pipeline's row."""
    text = pipeline_row(page)[name]
    if not text.startswith("[") or "…" in text:
        page.act("inspect", f"{name} in row {pipeline_row(page)['row']}")
        text = page.text.partition(" close ")[2]
    return np.float32(json.loads(text[text.index("[") : text.index("]") + 1])).tolist()


def test_a_pipeline_reads_the_history_that_it_has_rewritten():
    episode = epviz.MultiAgentEpisode.from_arrays(
        {"a": np.float32([[10], [20], [30], [40], [50]])}, {"a": [0] * 4}, {"a": [0.0] * 4}
    )
    pipeline = (
        PPOConfig()
        .environment("CartPole-v1")
        .build_env_to_module_connector(gym.make("CartPole-v1"))
    )
    pipeline.prepend(Stack())
    pipeline.prepend(Tenth())
    for source, expected in [
        (episode, "[2.0, 3.0, 4.0]"),
        (episode.split([2], 1), "[2.0, 3.0, 4.0]"),
        (episode.split([2], 0), "[0.0, 3.0, 4.0]"),
        (episode.split([2], 1)[1], "[2.0, 3.0, 4.0]"),
    ]:
        page = through(source, pipeline)
        page.debugger.cursor = ("a", 3)
        assert pipeline_row(page)["obs"] == expected


def test_a_step_that_rllib_refuses_is_named_and_the_pipeline_still_runs():
    episode = course.sandbox({"a": "o o o o o", "b": "o oT o"}).episode
    config = scripted_config(turns(random.Random(0), 2)).multi_agent(
        policies={"default_policy", "b"}
    )
    pipeline = config.build_env_to_module_connector(MultiAgentEnvRunner(config).env)
    pipeline.prepend(Tenth())
    page = through(episode, pipeline)
    page.debugger.cursor = ("a", 3)
    assert "refused env step 2" in page.text and "on this step alone" in page.text
    assert pipeline_row(page)["obs"] == "0.3"


def turns(rng, steps):
    def seen(t):
        return {a: t + i / 2 for i, a in enumerate("ab") if a == "a" or rng.random() < 0.6}

    observations = [*(seen(t) for t in range(1, steps)), {"a": 50, "b": 60}]
    return {
        "reset": {"a": 0.25, "b": 0.75},
        "steps": [
            {
                "observations": now,
                "rewards": dict.fromkeys(now, 1.0),
                "terminateds": {"__all__": t == steps},
                "truncateds": {},
            }
            for t, now in enumerate(observations, 1)
        ],
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("horizon", [1, 4])
@pytest.mark.parametrize("multi", [False, True])
def test_the_pipeline_gives_what_a_capture_recorded(tmp_path, multi, horizon):
    rng = random.Random(horizon)

    def pieces(*_):
        return [MeanStdFilter(multi_agent=multi), Tenth(), Stack()]

    config = PPOConfig().environment("CartPole-v1")
    if multi:
        config = scripted_config(turns(rng, 14)).multi_agent(policies={"default_policy", "unused"})
    config.env_runners(env_to_module_connector=pieces, episode_lookback_horizon=horizon)
    config = epviz.rllib.capture(config.debugging(seed=0), tmp_path, model_inputs=True)
    runner = (MultiAgentEnvRunner if multi else SingleAgentEnvRunner)(config=config)
    fresh = config.build_env_to_module_connector(runner.env)
    sample(runner, 4, 12)
    runner.stop()
    page = through(tmp_path, fresh)
    lanes = page.debugger._session.state.lanes
    cells = [(lane, t) for lane in lanes.every if lanes.is_own(lane) for t in lane.life.inputs]
    assert len(lanes.handed_on) > 1
    for lane, env_t in rng.sample(cells, 8):
        page.debugger.cursor = (lane.agent, env_t)
        assert opened_numbers(page, "obs") == lane.life.inputs[env_t]["obs"][0].tolist()
        assert "as the model really got it" in page.text
    page = through(counting(agent=lane.agent), fresh, compare=tmp_path)  # It hides RLlib's chunks.
    for lane, env_t in cells:
        point(page.debugger, -1, lane.agent, env_t)
        assert opened_numbers(page, "obs") == lane.life.inputs[env_t]["obs"][0].tolist()
    page = Page(epviz.show(tmp_path, compare=counting(agent=lane.agent)), "Model input")
    point(page.debugger, -1, lane.agent, 0)
    assert "Rebuilt" in page.text and "as the model really got it" not in page.text


@pytest.mark.filterwarnings("ignore")
def test_no_model_is_called_at_a_final_observation():
    env, episode = Rescue(), rescue()
    config = scripted_config({}).env_runners(
        env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True)
    )
    spaces = [gym.spaces.Dict(of) for of in (env.observation_spaces, env.action_spaces)]
    pipeline = config.build_env_to_module_connector(spaces={"__env_single__": spaces})
    page = through(episode, pipeline)
    for agent in ("scout", "carrier"):  # The carrier shares its module with the medic, who ends.
        page.debugger.cursor = (agent, 9)
        assert pipeline_row(page)["obs"] == "array(195,)"
        seen = episode.get_observations(9)[agent]
        assert opened_numbers(page, "obs")[:3] == [seen["hp"], *seen["pos"]]
    for beside in (2, 1, 0):
        page.act("choose", "beside", beside)
        for cursor in (("medic", 9), ("scout", 14)):
            page.debugger.cursor = cursor
            assert "final observation, so no model is called" in page.text
            assert page.rows() == []


def test_the_input_at_a_cut_is_built_before_the_cut():
    episode = epviz.MultiAgentEpisode.from_arrays(
        {"a": np.float32([[1], [2], [3], [4], [5]])},
        {"a": [0] * 4},
        {"a": [0.0] * 4},
        extra_model_outputs={"a": {"weights_seq_no": [0] * 4}},  # As an env runner's samples have.
    )
    page = through(episode.split([2], 0), Stack())
    for env_t, expected in [(2, "[1.0, 2.0, 3.0]"), (3, "[0.0, 3.0, 4.0]")]:
        point(page.debugger, 1, "a", env_t)
        assert pipeline_row(page)["obs"] == expected


@pytest.mark.filterwarnings("ignore")
def test_a_recurrent_learner_pipeline_gives_the_learners_own_batch(tmp_path):
    model = {"fcnet_hiddens": [2], "use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 4}
    config = PPOConfig().environment("CartPole-v1").rl_module(model_config=model).debugging(seed=0)
    runner = SingleAgentEnvRunner(config=epviz.rllib.capture(config, tmp_path))
    chunks = sample(runner, 2, 4)
    runner.stop()
    learner = config.build_learner(env=gym.make("CartPole-v1"))
    pipeline, module = learner._learner_connector, learner.module
    (real,) = pipeline(rl_module=module, batch={}, episodes=chunks, shared_data={}).values()
    for compare in (None, tmp_path):
        d = epviz.show(tmp_path, compare=compare, connectors=pipeline, rl_module=module)
        page = Page(d, "Train batch")
        page.act("choose", "rllib", 1)
        shown = np.float32(list(map(number, page.column("advantages"))))
        assert shown.tolist() == real["advantages"].ravel().tolist()
        # Each chunk has two steps, and one to bootstrap from that is masked but is no padding.
        assert page.column("loss_mask") == ["True", "True", "False", "False"] * 2
        assert page.column("agent") == ["", "", "", "padding"] * 2
        assert "stateless module" not in page.text
    page = Page(epviz.show(tmp_path, connectors=pipeline), "Train batch")
    page.act("choose", "rllib", 1)
    assert "a stateless module stands in" in page.text


def test_the_learner_pipeline_gets_whole_chunks(monkeypatch):
    monkeypatch.setattr(batch_panel, "MAX_STEPS", 5)
    chunks = counting(30).split([12, 24])
    learner = PPOConfig().build_learner_connector(gym.spaces.Box(0, 99, ()), None)
    page = Page(epviz.show(chunks, connectors=learner), "Train batch")
    page.act("choose", "rllib", 1)
    page.debugger.cursor = ("a", 16)
    assert "built for env steps 12 to 24 only" in page.text
    (batch,) = epviz.train_batch(chunks[1]).values()
    for name in ("obs", "actions", "rewards", "terminateds"):
        assert list(map(number, page.column(name))) == batch[name].tolist()
    monkeypatch.setattr(batch_panel, "MAX_RLLIB_STEPS", 5)
    page.debugger.cursor = ("a", 2)
    assert "your pipeline got a slice" in page.text
