"""Stepping, taking over and rewinding, against what `record` gives."""

import enum

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import epviz
from epviz.engine.view import ChunkView
from epviz.envs.examples import Rescue
from epviz.envs.policies import Choice
from epviz.live.game import Game
from epviz.live.replay_script import checksum
from epviz.live.takeover import action_in, instead_of
from tests.live.envs import KINDS, Configured, Walk, connect_four


@pytest.mark.parametrize("kind", KINDS)
def test_stepping_and_rewinding_to_any_step_give_what_record_gives(kind):
    (whole,) = epviz.record(KINDS[kind](), seed=3)
    game = Game(KINDS[kind](), seed=3)
    while game.can_step:
        game.turns(), game.turns()
        game.step()
    for env_t in range(len(whole) + 1):
        assert epviz.diff(game.episode, whole) == []
        game.rewind(env_t)
        (part,) = epviz.record(KINDS[kind](), seed=3, max_steps=env_t)
        assert epviz.diff(game.episode, part) == []
        assert game.run(len(whole) - env_t) == len(whole) - env_t
    assert len(game.old_lines) == len(whole)


def test_a_branch_keeps_the_old_line_and_the_users_earlier_moves():
    game = Game(connect_four(), lambda observation: 3, break_when="masked-action")
    game.step({"player_0": 0})
    game.run()
    assert game.halt[1:3] == ("player_1", 7) and not game.can_step
    game.rewind(7)
    (turn,) = game.turns().values()
    assert (turn.choice.action, turn.mask.tolist()) == (3, [1, 1, 1, 0, 1, 1, 1])
    game.step({"player_1": 4})
    assert game.taken_over == [("player_0", 0), ("player_1", 7)]
    assert epviz.diff(game.old_line, game.episode)[0] == (7, "player_1", "actions", 3, 4)


def test_running_stops_before_the_agents_next_turn_and_on_a_pause():
    (whole,) = epviz.record(Rescue(), seed=0)
    for agent, life in ChunkView(whole).agents.items():
        d = epviz.debug(Rescue(), seed=0)
        for env_t in life.observed_at()[life.observed_at() > 0]:
            d.run(until_turn_of=agent)
            assert d.env_t == env_t
    assert Game(Walk()).run(pause=lambda: True) == 1


class Echo:
    """Two agents act at once, and each observes the push that the env got from it."""

    possible_agents = (1, 2)

    def reset(self, seed=None):
        return {agent: np.zeros(1) for agent in (1, 2)}, {}

    def step(self, actions):
        pushes = {agent: action["push"].copy() for agent, action in actions.items()}
        return pushes, {1: 0, 2: 0}, {"__all__": False}, {}, {}


def test_a_policy_may_reuse_one_action_for_all_agents():
    action = {"push": np.zeros(1)}

    def policy(observation, agent_id):
        action["push"][:] = agent_id
        return action

    game = Game(Echo(), policy)
    assert [turn.choice.action["push"] for turn in game.turns().values()] == [1, 2]
    game.step(), game.rewind(1)
    for episode in (game.episode, *epviz.record(Echo(), policy, max_steps=1)):
        assert episode.get_observations(1) == {1: [1], 2: [2]}


@pytest.mark.parametrize("env", [Echo, Walk])
def test_a_turn_has_the_observation_from_before_the_policy_changed_it(env):
    def policy(observation):
        observation += 5
        return 0

    assert {float(turn.choice.inputs[0]) for turn in Game(env(), policy).turns().values()} == {0}


class Counting:
    """A recurrent model in Stable-Baselines3's manner, whose state only the recorder holds."""

    def predict(self, observation, state=None, episode_start=None):
        state = (np.zeros(1) if state is None else state[0]) + observation
        return np.array(int(state[0]) % 3), (state,)


class Summing:
    """A recurrent model in RLlib's manner, whose state is among its outputs."""

    def get_initial_state(self):
        return {"sum": np.zeros(1, np.float32)}

    def __call__(self, inputs):
        total = inputs["state_in"]["sum"] + inputs["obs"]
        return {"actions": total[0].astype(int) % 3, "state_out": {"sum": total}}


@pytest.mark.parametrize("model", [Counting, Summing])
def test_a_rewind_brings_back_the_recurrent_state(model):
    game = Game(Walk(), model(), seed=0)
    game.step(2), game.step({"agent": 0}), game.run()
    game.rewind(5)
    game.run()
    assert len(set(map(int, game.episode.get_actions()[5:]))) > 1
    assert {d.leaf for d in epviz.diff(game.episode, game.old_line)} == {"infos/resets"}


def test_an_env_that_ignores_its_seed_is_refused_from_where_it_differs():
    game = Game(Walk(unseeded_from=4), seed=7)
    game.run(9)
    line = game.episode
    with pytest.raises(ValueError, match=r"seed 7 .* first differs at env step 4 \(obs of the"):
        game.rewind(8)
    assert game.episode is line and len(line) == 9 and not game.old_lines
    with pytest.raises(ValueError, match="cannot go on"):
        game.step()
    game.rewind(3)
    assert game.run(2) == 2 and game.old_line is line


def test_an_error_of_the_env_stops_there_and_can_be_rewound():
    game = Game(Walk(breaks_on=2, render_mode="ansi"), lambda observation: 1)
    game.run(3), game.step(2)
    assert game.halt.words == "Taking env step 4 raised RuntimeError: fell off"
    assert game.halt.error.__traceback__ and (game.env_t, game.can_step) == (3, False)
    game.rewind(3)
    assert game.run() == 9
    assert all(ChunkView(game.episode).frame_at(env_t) for env_t in range(13))


def test_the_user_can_play_on_for_a_policy_that_raises():
    calls = []

    def policy(observation):
        calls.append(None)
        return 1, {"value": 1 / (len(calls) - 3)}

    game = Game(Walk(), policy)
    game.run()
    assert game.turns()["agent"].choice is None and len(calls) == 3
    assert game.halt.words.startswith("Choosing the action of the agent at env step 2 raised Zero")
    game.step(0)
    assert game.run() == 9 and game.episode.violations == []


@pytest.mark.parametrize(
    ("actions", "message"),
    [({"player_1": 0}, "not the turn"), ({"player_0": 7}, "Discrete"), (3, "agent_id: action")],
)
def test_a_bad_action_changes_nothing(actions, message):
    game = Game(connect_four())
    with pytest.raises((TypeError, ValueError), match=message):
        game.step(actions)
    assert game.can_step and game.env_t == 0


def test_typed_actions_get_the_spaces_types():
    space = spaces.Dict(go=spaces.Box(-1, 1, (1,)), keys=spaces.Tuple([spaces.MultiBinary(2)]))
    assert space.contains(action_in(space, {"go": 0.5, "keys": [[1, 0]]}, "a"))
    for bad in ({"go": 2, "keys": [[1, 0]]}, {"go": 0, "keys": [[0.5, 0]]}, {"go": 0}, "go", None):
        with pytest.raises(ValueError, match="Expected an action in Dict"):
            action_in(space, bad, "a")


def test_the_log_probability_is_that_of_the_action_that_was_played():
    logits = np.log(np.array([0.2, 0.3, 0.5], np.float32))
    own = Choice(2, {"action_dist_inputs": logits, "action_logp": logits[2], "value": 4})
    outputs = instead_of(own, 0, spaces.Discrete(3)).outputs
    assert (outputs["action_logp"], outputs["value"]) == (pytest.approx(np.log(0.2)), 4)
    assert instead_of(Choice(2, {"action_logp": -1.0}), 0, None).outputs == {"action_logp": None}

    normal = {"action_dist_inputs": np.zeros(2), "action_logp": -np.log(2 * np.pi) / 2}
    own = Choice(np.array([5.0]), {**normal, "raw_actions": np.zeros(1)})
    outputs = instead_of(own, np.array([10.0]), spaces.Box(0, 10, (1,))).outputs
    assert outputs["raw_actions"] == 1
    assert outputs["action_logp"] == pytest.approx(normal["action_logp"] - 0.5)


def test_frames_are_kept_if_the_env_has_them():
    (episode,) = epviz.record(Walk(render_mode="ansi"), render=True, max_steps=2)
    assert [ChunkView(episode).frame_at(t) is None for t in range(4)] == [False] * 3 + [True]
    with pytest.raises(ValueError, match="render_mode"):
        epviz.record(Walk(), render=True)
    assert "render_mode" in Game(Walk()).no_frames


def tests_in(script, **names):
    exec(script, names)
    return [test for name, test in names.items() if name.startswith("test_")]


tests_in.__test__ = False


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"turn-based"}))
def test_the_script_replays_the_line_and_notices_another_result(kind):
    game = Game(KINDS[kind]())
    game.run(4), game.rewind(2), game.run()
    script = game.test_script()
    plays, is_clean = tests_in(script)
    plays(), is_clean()
    assert epviz.diff(plays.__globals__["replay"](), game.episode) == []
    with pytest.raises(AssertionError):
        tests_in(script.replace("pytest.approx(", "pytest.approx(1 + "))[0]()


@pytest.mark.parametrize(
    "change",
    [
        lambda t, seen, reward: (seen + np.float32(1e-3 * (t == 2)), reward),
        lambda t, seen, reward: (seen, reward + {2: 1, 3: -1}.get(t, 0)),
    ],
    ids=["one observation", "a reward that comes early"],
)
def test_the_script_notices_a_change_that_leaves_the_return_alone(change):
    class Changed(Walk):
        def step(self, action):
            seen, reward, *rest = super().step(action)
            return *change(self.t, seen, reward), *rest

    game = Game(gymnasium.Wrapper(Walk()))
    game.run()
    plays, _ = tests_in(game.test_script("env"), env=Changed())
    names = plays.__globals__
    got = names["checksums"](names["replay"]())
    assert np.flatnonzero(np.not_equal(got, names["CHECKSUMS"]))[0] == 2
    with pytest.raises(AssertionError):
        plays()


def test_a_checksum_tells_contents_apart_and_not_the_order_of_keys():
    boards = [np.eye(2), np.eye(2)[::-1], (1, 2), (2, 1), "ab", "ba", {"a": 1}, {"b": 1}, {"a": 2}]
    assert len(set(map(checksum, boards))) == len(boards)
    assert checksum({1: -0.0, "b": object()}) == checksum({"b": object(), 1: np.float32(1e-8)})


def test_the_script_names_the_arguments_that_it_could_not_find():
    assert "what it got for: config.\n" in Game(Configured({"length": 3})).test_script()
    assert "what it got for" not in Game(Walk(length=3)).test_script()


def test_the_script_of_a_crash_fails_until_the_env_is_mended():
    game = Game(gymnasium.Wrapper(Walk(breaks_on=2)))
    game.step(0), game.step(2)
    with pytest.raises(NotImplementedError, match="Build your Wrapper"):
        tests_in(game.test_script())[0]()
    with pytest.raises(RuntimeError, match="fell off"):
        tests_in(game.test_script("env"), env=Walk(breaks_on=2))[0]()
    tests_in(game.test_script("env"), env=Walk())[0]()


@pytest.mark.parametrize("agent", ['"""\n{x}\\', enum.Enum("Side", "LEFT").LEFT, (1, "a")])
def test_any_agent_id_stays_data_in_the_script(agent):
    class One:
        possible_agents = (agent,)

        def reset(self, seed=None):
            return {agent: 0}, {}

        def step(self, actions):
            return {agent: 1}, {agent: actions[agent]}, {"__all__": True}, {}, {}

    game = Game(One(), lambda observation: 5)
    game.run()
    for test in tests_in(game.test_script("env"), env=One()):
        test()
