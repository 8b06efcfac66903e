"""Episodes whose every frame tells which env step it is of."""

import numpy as np

import epviz
from epviz.engine.chunks import add_frame
from epviz.engine.view import ChunkView
from epviz.envs.rendering import frame_of


def picture(env_t, shade=0):
    pixels = np.full((6, 8, 3), shade, np.uint8)
    pixels[0, 0] = env_t, 1, 2
    return pixels


def filmed(steps=6, draw=picture, multi_agent=True, id_="game", rewards=None):
    """Two agents take turns, or one plays alone."""
    episode = (epviz.MultiAgentEpisode if multi_agent else epviz.SingleAgentEpisode)(id_)
    if multi_agent:
        episode.add_env_reset(observations={"a": 0.0})
    else:
        episode.add_env_reset(0.0)
    add_frame(episode, 0, frame_of(draw(0)))
    for env_t in range(1, steps + 1):
        play(episode, (rewards or {}).get(env_t, 1.0))
        add_frame(episode, env_t, frame_of(draw(env_t)))
    return episode


def play(episode, reward=1.0):
    env_t = ChunkView(episode).stop + 1
    if isinstance(episode, epviz.SingleAgentEpisode):
        episode.add_env_step(float(env_t), 0, reward)
    else:
        mover, other = "ba"[env_t % 2], "ab"[env_t % 2]
        episode.add_env_step({other: float(env_t)}, {mover: 0}, {mover: reward})


def steps_drawn(chunk):
    """The env steps that have a frame, once each frame is seen to be the right one."""
    steps = [env_t for env_t, _ in ChunkView(chunk).film]
    assert [chunk.get_frame(env_t)[0, 0].tolist() for env_t in steps] == [[t, 1, 2] for t in steps]
    return steps
