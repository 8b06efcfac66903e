"""What the user adds to an episode: notes in `custom_data`, attributes, and subclasses."""

import copy
import pickle
import threading

import pytest

import epviz
from epviz.sources import chunks_of
from tests.engine.support import scenario
from tests.views.support import single

COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda episode: pickle.loads(pickle.dumps(episode)),
}
DERIVED = COPIES | {
    "slice": lambda episode: episode[1:],
    "split": lambda episode: episode.split([1])[1],
    "cut": lambda episode: episode.cut(),
    "concat": lambda episode: epviz.concat([episode]),
    "state": lambda episode: type(episode).from_state(episode.get_state()),
    "source": lambda episode: chunks_of(episode)[0],
    "rllib": epviz.to_rllib,
}


def running(multi):
    return scenario("nap")[:2] if multi else single()[:2]


@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.parametrize("how", DERIVED)
def test_notes_are_never_shared(how, multi):
    episode = running(multi)
    episode.custom_data["log"] = [1]
    derived = DERIVED[how](episode)
    derived.custom_data["log"].append(2)
    assert (episode.custom_data, derived.custom_data) == ({"log": [1]}, {"log": [1, 2]})


@pytest.mark.parametrize("multi", [False, True])
def test_concat_and_imports_copy_the_notes_that_they_take(multi):
    left, right = running(multi).split([1])
    right.custom_data["log"] = [1]
    left.concat_episode(right)
    left.custom_data["log"].append(2)
    theirs = epviz.to_rllib(right)
    epviz.from_rllib(theirs).custom_data["log"].append(3)
    assert right.custom_data == theirs.custom_data == {"log": [1]}


def test_a_note_that_cannot_be_copied_is_passed_on():
    episode = running(multi=True)
    episode.custom_data["lock"] = lock = threading.Lock()
    assert episode.cut().custom_data["lock"] is episode[1:].custom_data["lock"] is lock


class MyMulti(epviz.MultiAgentEpisode):
    def __init__(self, level):
        super().__init__()
        self.level = level
        self.add_env_reset(observations={"a": 5})


class MySingle(epviz.SingleAgentEpisode):
    def __init__(self, level):
        super().__init__()
        self.level = level
        self.add_env_reset(5)


@pytest.mark.parametrize("kind", [MyMulti, MySingle])
@pytest.mark.parametrize("how", COPIES)
def test_a_subclass_and_its_attributes_survive(how, kind, tmp_path):
    episode = kind("hard")
    twin = COPIES[how](episode)
    assert (type(twin), twin._added(), twin.id_) == (kind, {"level": "hard"}, episode.id_)
    (tmp_path / "mine.pkl").write_bytes(pickle.dumps(twin))
    assert epviz.diff(episode, tmp_path / "mine.pkl") == []


def test_the_engines_own_attributes_are_not_taken_for_the_users():
    episode = scenario("nap")
    ours = [episode, episode[1:], episode.agent_episodes["a"], single(), *chunks_of(single())]
    assert [one._added() for one in ours] == [{}] * 5
