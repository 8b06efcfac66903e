"""Frames stay with their env steps, whatever is done to an episode."""

import copy
import pickle
import zlib

import numpy as np
import pytest

import epviz
from epviz.engine import film
from epviz.engine.chunks import add_frame, as_given, as_multi_agent, without_frames
from epviz.engine.film import Frame, FrameError
from epviz.engine.view import ChunkView
from tests.films import filmed, picture, play, steps_drawn

ALL = list(range(7))


@pytest.fixture(params=[True, False], ids=["multi", "single"])
def episode(request):
    return filmed(multi_agent=request.param)


@pytest.mark.parametrize(
    "change",
    [
        copy.copy,
        copy.deepcopy,
        lambda e: pickle.loads(pickle.dumps(e)),
        lambda e: type(e).from_state(e.get_state()),
        lambda e: e.to_numpy(),
        lambda e: e.to("cpu"),
        lambda e: as_given(as_multi_agent(e)),
        lambda e: epviz.concat(e.split([2, 5])),
        lambda e: epviz.concat([e[:3], e[3:]]),
        lambda e: epviz.concat([e, e.cut()]),
    ],
)
def test_every_frame_survives(episode, change):
    assert steps_drawn(change(episode)) == ALL


def test_a_part_has_the_frames_of_its_steps_and_lookback(episode):
    assert steps_drawn(episode[2:4]) == [2, 3, 4]
    assert steps_drawn(episode.slice(slice(2, 4), len_lookback_buffer=1)) == [1, 2, 3, 4]
    assert steps_drawn(episode.cut(2)) == [4, 5, 6]
    assert steps_drawn(epviz.concat([without_frames(episode[:3]), episode[3:]])) == [3, 4, 5, 6]
    assert steps_drawn(epviz.concat([episode[:3], without_frames(episode[3:])])) == [0, 1, 2, 3]


def test_copies_of_a_running_episode_go_their_own_ways(episode):
    twin, part = copy.copy(episode), episode[:3]
    for chunk, shade in ((episode, 10), (twin, 20), (part, 30)):
        play(chunk)
        env_t = ChunkView(chunk).stop
        assert chunk.get_frame() is None
        add_frame(chunk, env_t, Frame.of_pixels(picture(env_t, shade)))
    assert [chunk.get_frame()[1, 1, 0] for chunk in (episode, twin, part)] == [10, 20, 30]
    assert episode.get_frame(4)[1, 1, 0] == 0
    assert steps_drawn(episode) == steps_drawn(twin) == [*ALL, 7]


def test_adding_a_frame_copies_none_of_the_earlier_ones(episode):
    before = ChunkView(copy.copy(episode)).film
    play(episode)
    add_frame(episode, 7, Frame.of_pixels(picture(7)))
    assert ChunkView(episode).film._shots is before._shots
    assert len(before) == 7


def test_get_frame_counts_from_the_reset(episode):
    part = episode[2:5]
    assert part.get_frame(2)[0, 0, 0] == 2
    assert (part.get_frame()[0, 0, 0], part.get_frame(-2)[0, 0, 0]) == (5, 4)
    for env_t in (1, 6, -5):
        with pytest.raises(IndexError, match=f"from 2 to 5, got {env_t}"):
            part.get_frame(env_t)


def test_an_agent_has_the_frames_of_its_own_steps():
    view = filmed().agent_episodes["b"]
    for agent in (view, copy.copy(view), copy.deepcopy(view)):
        assert [agent.get_frame(t)[0, 0, 0] for t in range(3)] == [1, 3, 5]


def test_frames_enter_no_batch_table_or_diff(episode):
    bare = without_frames(episode)
    assert bare.get_frame() is None
    assert "frames" not in bare.get_state().get("window", ())
    assert epviz.diff(episode, bare) == []
    assert epviz.table(episode, per="step").equals(epviz.table(bare, per="step"))
    assert repr(episode.get_sample_batch()) == repr(bare.get_sample_batch())
    assert repr(epviz.train_batch([episode])) == repr(epviz.train_batch([bare]))


GOOD = Frame.of_pixels(picture(0)).packed()


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (Frame(8, 6, b"<svg onload='alert(1)'/>"), "picture is damaged"),
        (Frame(8, 6, GOOD[:45]), "picture is damaged"),
        (Frame(2, 2, GOOD), "not the 2 x 2"),
        (Frame(50_000, 50_000, GOOD), "more than 16,777,216"),
        (Frame(0, 0, b"plain"), "text is damaged"),
        (Frame(0, 0, zlib.compress(b"board")[:-2]), "cut short"),
        (Frame(0, 0, zlib.compress(bytes(film.MAX_TEXT_BYTES + 1))), "longer than"),
    ],
)
def test_a_bad_frame_names_its_fault(frame, cause):
    with pytest.raises(FrameError, match=cause):
        frame.value()


def test_what_could_not_be_read_back_is_refused():
    with pytest.raises(ValueError, match="got 5000 x 5000"):
        Frame.of_pixels(np.broadcast_to(np.uint8(0), (5000, 5000)))
    with pytest.raises(ValueError, match="at most 1,048,576 bytes"):
        Frame.of_text("é" * film.MAX_TEXT_BYTES)
