"""What one part of epviz returns, the others take."""

from pathlib import Path

import numpy as np
import pytest
import torch
import tree
from ray.rllib.utils.replay_buffers import MultiAgentEpisodeReplayBuffer

import epviz
from epviz.envs.examples import Rescue
from tests.debugger.test_files import captured
from tests.engine.support import scenario, single

SAMPLES = Path(__file__).parent / "data" / "rllib"


def test_a_loaded_capture_is_checked_like_its_folder(tmp_path):
    loaded = epviz.load(captured(tmp_path, steps=6))
    assert len(loaded) == 2
    assert [f.code for f in epviz.check(loaded)].count("lost-transition") == 2
    assert epviz.check(loaded) == epviz.check(tmp_path)
    assert {f.episode_id for f in epviz.check(loaded[1:])} == {loaded[1].id_}
    assert epviz.show(loaded).findings[0].code == "lost-transition"


def test_loaded_chunks_convert_to_rllib():
    loaded = epviz.load(SAMPLES / "ma_tictactoe_chunks.pkl")
    assert [len(chunk) for chunk in epviz.to_rllib(loaded)] == [len(chunk) for chunk in loaded]


def test_a_train_batch_comes_from_a_replay_buffer_and_maps_like_a_dict():
    buffer = MultiAgentEpisodeReplayBuffer(capacity=100)
    buffer.add(epviz.to_rllib([scenario("turns")]))
    shapes = tree.map_structure(len, epviz.train_batch(buffer))
    assert shapes["default_policy"]["rewards"] == 5
    with pytest.raises(TypeError, match=r"epviz\.load"):
        epviz.train_batch("run.epv")


def test_the_debuggers_cursor_names_a_lone_agent_for_input_dict():
    episode = single([5, 6])
    agent, env_t = epviz.show(episode).cursor
    assert epviz.input_dict(episode, None, agent_id=agent, env_t=env_t)["obs"] == [5]


@pytest.mark.parametrize("read", [lambda e: e.get_observations(), lambda e: e.observations.data])
def test_writing_to_tensors_from_a_getter_changes_no_episode(read):
    episode = single([{"x": torch.zeros(2)}] * 3).to("cpu")
    read(episode[:1])["x"].add_(100)
    assert not episode.get_observations()["x"].any()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_rewards_in_arrays_of_one_element_are_batched_and_other_mixes_are_named(device):
    episode = single([0, 1])
    episode.add_env_step(2, 0, np.array([0.5]))
    episode = episode.to(device) if device else episode
    assert epviz.train_batch(episode)["default_policy"]["rewards"].tolist() == [1, 0.5]
    episode.add_env_step(3, 0, np.array([0.5, 0.5]))
    with pytest.raises(ValueError, match=r"rewards of one size.*\[1, 2\]"):
        epviz.train_batch(episode)


def test_an_agent_id_that_cannot_be_stored_is_called_one(tmp_path):
    red = range(3)
    with pytest.raises(ValueError, match=r"the id of agent range\(0, 3\)"):
        epviz.save(epviz.MultiAgentEpisode(observations=[{red: 0}]), tmp_path / "run.epv")


def test_the_debugger_and_its_code_hand_a_single_agent_episode_back_as_one():
    source = single([0, 1, 2, 3])
    d = epviz.show(source)
    d.cursor = ("agent", 1)
    d.cut()
    namespace = {"source": source}
    exec(d.code, namespace)
    for chunks in (d.chunks, namespace["chunks"]):
        assert [chunk.get_observations() for chunk in chunks] == [[0, 1], [1, 2, 3]]
        whole = epviz.concat(chunks)
        assert (type(whole), whole.id_, whole.agent_id) == (type(source), "one", None)
        assert whole.get_state()["rewards"] == source.get_state()["rewards"]


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("frame", [lambda t: t, lambda t: np.full((2, 3), t / 2)])
def test_stacked_frames_are_the_same_in_the_batch_and_when_acting(steps, frame):
    episode = single([frame(t + 1) for t in range(steps + 1)])
    views = {"obs": epviz.ViewRequirement(shift="-2:0", fill=0)}
    acted = [epviz.input_dict(episode, views, env_t=t)["obs"] for t in range(steps)]
    batch = epviz.train_batch(episode, views)["default_policy"]["obs"]
    np.testing.assert_array_equal(batch, np.concatenate(acted), strict=True)
    assert not batch[0, :2].any()
    assert batch.flags.writeable


def test_rllibs_hanging_begins_are_drawn_alike_on_tensors():
    parts = epviz.record(Rescue(), seed=183)[0].split([7])
    chunks = epviz.from_rllib(epviz.to_rllib(parts, prune=False))
    for _ in range(2):
        notes = {note.text for note in epviz.timeline(chunks).layout.annotations}
        assert {"hanging begin: action 1, reward 0.5", "hanging begin: action 0"} <= notes
        chunks = [chunk.to("cpu") for chunk in chunks]
