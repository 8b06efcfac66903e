"""How a chunk came to be: recorded when it is made, and worked out for states that lack it."""

import copy
import pickle
from pathlib import Path

import pytest
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as TheirMultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as TheirSingleAgentEpisode

import epviz
from epviz.engine.chunks import as_given, as_multi_agent
from epviz.engine.view import ChunkView, Provenance
from tests.engine.support import SCENARIOS, scenario, scenario_chunks, single

DATA = Path(__file__).parents[1] / "data"


def made(chunk):
    return ChunkView(chunk).provenance.value


def theirs():
    """RLlib's first chunk of the scenario "turns", and its successor."""
    chunks = [TheirMultiAgentEpisode("turns")]
    chunks[0].add_env_reset(observations=SCENARIOS["turns"]["reset"])
    for env_t, step in enumerate(copy.deepcopy(SCENARIOS["turns"]["steps"][:4]), 1):
        chunks[-1].add_env_step(**step)
        if env_t == 2:
            chunks.append(chunks[-1].cut(1))
    return chunks


def samples():
    """The files `version-1-chunks.*` hold these, as the first release wrote them."""
    first, second = theirs()
    return [
        scenario("turns"),
        scenario_chunks("turns", cuts=[2])[1],
        scenario("turns").split([2])[1],
        scenario("turns")[2:4],
        single([0, 1, 2]),
        single([0, 1, 2])[1:],
        *epviz.from_rllib([first, second, first[1:2]]),
    ]


EXPECTED = [
    *("recorded", "cut", "cut", "sliced", "recorded", "sliced"),
    *("rllib-cut", "rllib-cut", "rllib-slice"),
]


def through_a_file(chunk, folder):
    epviz.save(chunk, folder / "chunk.epv")
    return epviz.load(folder / "chunk.epv")[0]


COPIES = {
    "itself": lambda chunk, _: chunk,
    "copy": lambda chunk, _: copy.copy(chunk),
    "deepcopy": lambda chunk, _: copy.deepcopy(chunk),
    "pickle": lambda chunk, _: pickle.loads(pickle.dumps(chunk)),
    "state": lambda chunk, _: type(chunk).from_state(chunk.get_state()),
    "arrays": lambda chunk, _: chunk.to_numpy(),
    "multi-agent and back": lambda chunk, _: as_given(as_multi_agent(chunk)),
    "file": through_a_file,
}


@pytest.mark.parametrize("how", COPIES)
def test_it_is_recorded_and_survives(how, tmp_path):
    assert [made(COPIES[how](chunk, tmp_path)) for chunk in samples()] == EXPECTED


def test_chunks_of_the_first_release_get_it():
    pickled = DATA / "version-1-chunks.pkl"
    assert b"provenance" not in pickled.read_bytes()
    assert list(map(made, pickle.loads(pickled.read_bytes()))) == EXPECTED
    assert list(map(made, epviz.load(pickled))) == EXPECTED
    assert list(map(made, epviz.load(DATA / "version-1-chunks.epv"))) == EXPECTED


def test_a_window_that_the_first_release_pickled_gets_it():
    outputs = pickle.loads((DATA / "version-1-results.pkl").read_bytes())["outputs"]
    assert outputs._window.provenance is Provenance.RECORDED
    cut = single([0, 1]).cut().extra_model_outputs
    assert pickle.loads(pickle.dumps(cut))._window.provenance is Provenance.CUT


def test_rllibs_single_agent_chunks_are_known_as_its():
    episode = TheirSingleAgentEpisode()
    episode.add_env_reset(0)
    for t in (1, 2):
        episode.add_env_step(t, 0, 1.0)
    chunks = epviz.from_rllib([episode, episode[1:]])
    assert list(map(made, chunks)) == ["rllib-cut", "rllib-slice"]
    assert not ChunkView(chunks[0]).inferred


def test_our_slice_of_rllibs_chunk_is_ours_although_its_rewards_are_sums():
    chunk = epviz.from_rllib(theirs()[0])
    views = [ChunkView(part) for part in (chunk[1:], chunk.cut(), chunk.split([1])[1])]
    assert [view.provenance.value for view in views] == ["sliced", "cut", "cut"]
    assert [view.inferred for view in views] == [True, True, True]


def test_a_concat_and_an_agents_episode_keep_that_of_the_left_edge():
    whole = scenario("turns")
    assert made(epviz.concat([whole[:2], whole.split([2])[1]])) == "sliced"
    assert made(epviz.concat(scenario_chunks("turns", cuts=[2]))) == "recorded"
    assert made(whole[2:].agent_episodes["x"]) == "sliced"


@pytest.mark.parametrize("alone", [False, True])
def test_a_replay_says_which_chunks_were_sliced(alone):
    episode = single(list(range(7)))
    if not alone:
        episode = as_multi_agent(episode)
        episode = type(episode).from_state(episode.get_state())  # No longer a wrapper.
    replay = epviz.rllib.what_if(episode, fragment_length=2, num_learners=2)
    assert [(len(chunk), made(chunk)) for chunk in replay.chunks] == [
        (2, "replayed-cut"),
        (2, "replayed-cut"),
        (1, "replayed-slice"),
        (1, "replayed-slice"),
    ]


def test_the_questions_that_checks_ask():
    def those(question):
        return [kind.value for kind in Provenance if getattr(kind, question)]

    assert those("cut_by_rllib") == ["rllib-cut", "replayed-cut"]
    assert those("sliced_by_rllib") == ["rllib-slice", "replayed-slice"]
    assert those("by_rllib") == ["rllib-cut", "rllib-slice", "replayed-cut", "replayed-slice"]
