"""The live debugger, driven as the page drives it and from Python."""

import json
import signal
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import epviz
from epviz.course.sparring import Opponent
from epviz.debugger.session import live_session
from epviz.debugger.session.live_commands import LIVE_KEYS
from epviz.envs.examples import Rescue, TicTacToe
from tests.debugger.support import Page, as_text, buttons, do, elements, episodes


def first_free(observation):
    return int(observation["action_mask"].argmax())


def controls(d):
    return d._screen().controls


def click(d, name):
    do(d, *buttons(controls(d))[name])


def said(d):
    return as_text(controls(d) + d._screen().notice)


def actions(d):
    """The hover text of each action's button."""
    found = elements(controls(d), "button")
    return [one.get("title") for one in found if "epviz-action" in one.get("class")]


def played(d, agent):
    return list(epviz.concat(d.chunks).agent_episodes[agent].get_actions())


def keep_running(d):
    """What the page does while the controls ask for it. Gives the number of redraws."""
    bursts = 0
    while "data-repeat" in controls(d):
        do(d, "advance")
        bursts += 1
    return bursts


class Crowd:
    """All agents act at each step, and nothing ever ends."""

    def __init__(self, space, agents=1, mask=None, on_step=None):
        self.possible_agents = [f"a{n}" for n in range(agents)]
        self.action_spaces = dict.fromkeys(self.possible_agents, space)
        self.infos = dict.fromkeys(
            self.possible_agents, {} if mask is None else {"action_mask": mask}
        )
        self.got, self.on_step = [], on_step

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self.possible_agents, 0), self.infos

    def step(self, actions):
        self.t += 1
        self.got.append(actions)
        if self.on_step:
            self.on_step(self.t)
        return dict.fromkeys(actions, self.t), dict.fromkeys(actions, 0.0), {}, {}, self.infos


@pytest.fixture
def d():
    return epviz.debug(TicTacToe(), first_free, seed=3)


def test_it_opens_paused_and_every_panel_shows_the_reset(d):
    assert "episode 1 · seed 3 · env step 0 · x to act · Paused." in said(d)
    assert (d.env_t, d.cursor, d.stopped, d.next_actions) == (0, ("x", 0), None, {"x": 0})
    for panel in d._session.panels:
        assert "epviz-error" not in Page(d, panel.title).html + d._screen().notice, panel.title


def test_step_step_to_turn_and_run_to_the_end(d):
    click(d, "Step")
    assert (d.env_t, d.cursor) == (1, ("o", 1))
    click(d, "Step to turn")
    assert (d.env_t, d.cursor) == (3, ("o", 3))
    do(d, *LIVE_KEYS["p"])
    keep_running(d)
    assert d.env_t == 7 and "The episode is over." in said(d)
    assert "Step" not in buttons(controls(d))
    with pytest.raises(ValueError, match="is over"):
        d.step()


def test_a_click_plays_a_move_and_a_masked_one_is_marked_but_playable(d):
    click(d, "4")
    assert [actions(d)[0], actions(d)[4]] == ["Play 0: the policy's choice", "Play 4: masked"]
    stale = buttons(controls(d))["5"]
    click(d, "4")
    assert [finding.code for finding in d.findings] == ["masked-action"]
    do(d, *stale)
    assert "no longer the turn of agent 'o'" in said(d) and d.env_t == 2


def test_the_policy_answers_for_the_others_and_the_users_moves_are_marked():
    d = epviz.debug(TicTacToe(), first_free, play_as="o")
    assert d.next_actions == {"o": 1}
    click(d, "8")
    assert (played(d, "x")[:1], played(d, "o"), d.env_t) == ([0], [8], 3)
    assert [shape["x0"] for shape in d._screen().overlay if shape["name"] == "you"] == [1]
    for cell, is_mine in ((("o", 1), True), (("x", 2), False)):
        d.cursor = cell
        assert ("You chose this action" in Page(d, "Step").text) is is_mine
    click(d, "Next episode")
    assert d.env_t == 1
    click(d, "play as o")
    click(d, "8")
    assert d.env_t == 2
    with pytest.raises(ValueError, match="'x', 'o', got 'z'"):
        epviz.debug(TicTacToe(), play_as="z")


def test_of_many_agents_some_are_picked_and_the_rest_left_to_the_policy():
    env = Crowd(spaces.Discrete(3, start=-1), agents=50)
    d = epviz.debug(env, lambda _: 0, action_names={-1: "<left>", 0: "stay", 1: "right"})
    assert len(actions(d)) == 12 and "<left>" not in controls(d)
    assert "Pick actions, then press Step. The policy chooses for the rest." in said(d)
    assert said(d).count("policy's choice") == 1 and "masked" not in said(d)
    click(d, "next ›")
    click(d, "<left>")
    assert d.env_t == 0 and "1 action picked. Press Step to play." in said(d)
    click(d, "Step")
    assert {agent: a for agent, a in env.got[0].items() if a} == {"a7": -1}
    do(d, "toggle_played", "'a30'")
    do(d, "toggle_played", "'a31'")
    do(d, "pick", "'a30'", 1)
    assert d.env_t == 1 and "Choosing an action for a31 plays the step." in said(d)
    do(d, "pick", "'a31'", 1)
    assert [agent for agent, a in env.got[1].items() if a] == ["a30", "a31"]


def test_of_thousands_of_actions_the_legal_come_first_and_any_can_be_typed():
    mask = np.isin(np.arange(4672), [77, 900, 4000]).astype(np.int8)
    env = Crowd(spaces.Discrete(4672), mask=mask)
    d = epviz.debug(env, lambda _: 900, action_names={4671: "resign"})
    assert actions(d)[:4] == [
        "Play 900: the policy's choice",
        "Play 77",
        "Play 4000",
        "Play 0: masked",
    ]
    assert len(controls(d)) < 10_000
    do(d, "pick_typed", "'a0'", {"0": "resign"})
    assert env.got == [{"a0": 4671}]


NESTED = spaces.Dict(
    aim=spaces.Box(-1, 1, (2, 2)),
    keys=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([3, 4]), spaces.Discrete(2)]),
)
USUAL = {
    "aim": np.full((2, 2), 1 / 3, np.float32),
    "keys": (np.array([0, 1], np.int8), np.array([2, 3]), 1),
}


def test_fields_start_with_the_policys_choice_and_keep_what_is_left_alone():
    env = Crowd(NESTED)
    d = epviz.debug(env, lambda _: USUAL)
    fields = {one.get("name"): one.get("value") for one in elements(controls(d), "input")}
    del fields["breakpoint"]
    assert list(fields.values()) == [", ".join(["0.3333"] * 4), "0, 1", "2, 3", "1"]
    do(d, "pick_typed", "'a0'", fields | {"2": "[0 1]"})
    do(d, "type_action", "'a0'", fields | {"0": "-0.5"})
    click(d, "Step")
    first, second = (got["a0"] for got in env.got)
    np.testing.assert_equal(first, {"aim": USUAL["aim"], "keys": ([0, 1], [0, 1], 1)})
    np.testing.assert_equal(second, USUAL | {"aim": np.full((2, 2), -0.5)})


@pytest.mark.parametrize(
    ("field", "text", "expected"),
    [
        ("0", "1, 2, 0, 0", "4 numbers from -1 to 1 for aim"),
        ("0", "0, 0, 0", "4 numbers from -1 to 1 for aim"),
        ("0", "nan", "4 numbers from -1 to 1 for aim"),
        ("0", "1e99", "4 numbers from -1 to 1 for aim"),
        ("0", ",", "4 numbers from -1 to 1 for aim"),
        ("1", "0, 257", "2 whole numbers from 0 to 1 for keys/0"),
        ("2", "0.5, 1", "2 whole numbers from 0 to [2, 3] for keys/1"),
        ("3", "left", "a whole number from 0 to 1 for keys/2"),
    ],
)
def test_a_bad_field_is_named_stays_and_plays_nothing(field, text, expected):
    d = epviz.debug(Crowd(NESTED), lambda _: USUAL)
    do(d, "pick_typed", "'a0'", {field: text})
    click(d, "Step")
    assert f"Expected {expected}, got {text!r}." in said(d)
    assert d.env_t == 0 and f'value="{text}"' in controls(d)


def test_breakpoints_are_added_hit_and_removed(d):
    do(d, "add_typed_breakpoint", {"breakpoint": "reward <"})
    assert "aria-invalid" in controls(d) and d.breakpoints == []
    do(d, "add_typed_breakpoint", {"breakpoint": "2"})
    d.breakpoints += ["reward < 0"]
    click(d, "▶▶ Run")
    assert d.env_t == 2 and d.stopped.words in said(d)
    click(d, "Remove env step 2")
    d.run()
    assert (d.env_t, d.cursor) == (7, ("o", 5))
    assert d.stopped.words in said(d) and "The episode is over. Rewind" in said(d)
    assert [one.label for one in d.breakpoints] == ["reward < 0"]


def test_one_of_two_lambdas_is_removed_alone(d):
    d.breakpoints = [lambda step: step.env_t == 2, lambda step: step.env_t == 0]
    click(d, "Remove your rule (2)")
    d.run()
    assert d.stopped.env_t == 2


def test_a_run_goes_through_episodes_and_the_earlier_ones_stay(monkeypatch):
    monkeypatch.setattr("epviz.live.game.MAX_KEPT", 2)
    d = epviz.debug(TicTacToe(), first_free, seed=0, break_when="reward > 5")
    d.run(max_steps=30)
    assert [label.split(" ·")[0] for label in episodes(d)[0].values()] == [
        f"episode {n} of 5" for n in (3, 4, 5)
    ]
    assert list(d.table["length"]) == [7, 7, 2]
    d.episode = 0
    d.cursor = ("x", 0)
    assert "Rewind to cursor" not in buttons(controls(d))
    click(d, "cursor to now")
    assert (d.episode, d.cursor) == (2, ("x", 2))
    d.episode = 1
    d.step()
    assert (d.episode, d.cursor) == (2, ("o", 3))
    do(d, "show_run")
    assert "3 episodes" in as_text(d._screen().toolbar)


def test_the_page_runs_in_bursts_and_can_pause(monkeypatch):
    monkeypatch.setattr(live_session, "BURST_SECONDS", 0.02)
    d = epviz.debug(Crowd(spaces.Discrete(2)), break_when=2500)
    click(d, "▶▶ Run")
    click(d, "❚❚ Pause")
    paused_at = d.env_t
    do(d, "advance")  # One that was already on its way.
    assert 0 < paused_at == d.env_t < 2500 and "data-repeat" not in controls(d)
    click(d, "▶▶ Run")
    assert 0 < keep_running(d) < 1000
    assert (d.env_t, d.cursor, d._screen().window) == (2500, ("a0", 2500), [2486, 2500])
    assert d._session.diagnosis.findings is not None


def test_an_interrupt_pauses_after_the_step_and_a_second_breaks_into_it():
    def interrupt(env_t):
        for _ in range({5: 1, 9: 2}.get(env_t, 0)):
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    d = epviz.debug(Crowd(spaces.Discrete(2), on_step=interrupt))
    d.run()
    assert (d.env_t, d.cursor) == (5, ("a0", 5))
    with pytest.raises(KeyboardInterrupt):
        d.run()
    assert len(d.chunks[0]) == 8 and "Running" not in said(d)
    assert signal.getsignal(signal.SIGINT) is handler


def test_max_steps_holds_across_bursts(monkeypatch):
    monkeypatch.setattr(live_session, "BURST_SECONDS", 0.001)
    d = epviz.debug(Crowd(spaces.Discrete(2), on_step=lambda _: time.sleep(0.001)))
    for steps in (0, 7):
        d.run(steps)
        assert d.env_t == steps


def test_python_waits_for_slow_opponents_and_the_page_asks_for_them(monkeypatch):
    monkeypatch.setattr(live_session, "BURST_SECONDS", 0)
    d = epviz.debug(Rescue(), seed=183, play_as="medic")
    assert d.env_t == 3 and "medic" in d.next_actions
    click(d, "Next episode")
    assert keep_running(d) == 2 and "medic" in d.next_actions


def test_the_coming_step_is_shown_without_asking_the_policy_again():
    asked = []

    def policy(inputs):
        asked.append(inputs)
        return 2, {"action_dist_inputs": np.log([0.1, 0.2, 0.7]), "vf_preds": 0.25}

    views = {"last": epviz.ViewRequirement("obs", shift="-1:0")}
    d = epviz.debug(Crowd(spaces.Discrete(3)), policy, views=views)
    d.run(5)
    assert Page(d, "Policy").row("2")[2:] == ["0.700", "would play"]
    handed = Page(d, "Model input").text.split("Rebuilt")[0]
    assert "exactly what the policy is given" in handed and "last (1, 2) int64 [4, 5]" in handed
    d.cursor = ("a0", 4)
    assert Page(d, "Policy").row("2")[3] == "played"
    assert len(asked) == 6


def test_a_cut_episode_grows_in_its_last_chunk_and_hanging_ends_fill():
    d = epviz.debug(Rescue(), seed=183)
    d.run(4)
    d.cut()
    assert [len(chunk) for chunk in d.chunks] == [4, 0]
    assert d._session.balance.balanced and not d._screen().notice
    d.selection = (1, 3)
    d.slice()
    d.run(3)
    (whole,) = epviz.record(Rescue(), seed=183, max_steps=7)
    assert [len(chunk) for chunk in d.chunks] == [4, 3]
    assert epviz.diff(d.chunks, whole) == []
    assert d.chunks[1].hanging_end == whole.hanging_end != {}
    assert "hanging end" in json.dumps(json.loads(d._screen().figure)["layout"]["annotations"])
    d.undo()
    d.step()
    assert [len(chunk) for chunk in d.chunks] == [8]


def test_an_error_of_the_env_shows_its_traceback_and_keeps_the_steps():
    d = epviz.debug(Crowd(spaces.Discrete(2), on_step=lambda env_t: 1 / (env_t - 4)))
    d.run()
    assert isinstance(d.stopped.error, ZeroDivisionError) and len(d.chunks[0]) == 3
    assert "Traceback" in said(d) and "1 / (env_t - 4)" in said(d)
    assert "playthrough.py" not in said(d)
    click(d, "Rewind to cursor")
    assert d.stopped is None and d.next_actions.keys() == {"a0"}


def test_the_user_can_play_on_for_a_policy_that_raises():
    d = epviz.debug(TicTacToe(), {"x": first_free, "o": lambda _: {}["<lost>"]})
    d.run()
    assert d.next_actions == {"o": None} and "KeyError: '<lost>'" in said(d)
    assert "has raised" in Page(d, "Policy").text
    click(d, "8")
    assert (d.env_t, d.stopped) == (2, None)


def test_after_a_rewind_the_old_line_is_beneath_and_diff_has_where_they_part(d):
    d.run()
    d.cursor = ("x", 2)
    click(d, "Rewind to cursor")
    diff = Page(d, "Diff")
    assert "equal in env steps 0 to 2" in diff.text and "old line" in d._screen().figure
    click(d, "8")
    assert diff.rows()[:2] == [
        ["env step", "agent", "leaf", "this line", "old line"],
        ["2", "x", "actions", "8", "2"],
    ]
    d.rewind(1)
    for number, stop in ((2, 3), (1, 7), (0, 1)):
        do(d, "compare_line", number)
        assert d._state.lanes.stop == stop


def test_diff_names_the_actions():
    d = epviz.debug(TicTacToe(), first_free, action_names={0: "<corner>"})
    d.step()
    d.rewind(0)
    d.step({"x": 4})
    assert Page(d, "Diff").rows()[1] == ["0", "x", "actions", "4", "0 (<corner>)"]


def test_a_refused_rewind_says_where_the_env_differs():
    class Forgetful(Crowd):
        def reset(self, *, seed=None, options=None):
            self.t = len(self.got)
            return {"a0": 0}, {}

    d = epviz.debug(Forgetful(spaces.Discrete(2)), break_when=3)
    d.run()
    with pytest.raises(ValueError, match="first differs at env step 1"):
        d.rewind(2)
    assert "first differs at env step 1" in said(d) and len(d.chunks[0]) == 3
    assert actions(d) == [] and "is over" not in said(d) and "The env cannot go on" in said(d)


def test_the_page_is_told_what_a_slow_step_or_rewind_is_doing(monkeypatch):
    monkeypatch.setattr(live_session, "PATIENCE_SECONDS", 0.005)
    sent = []

    def wait_until_told(env_t):
        deadline = time.monotonic() + 5
        while not any(f"taking env step {env_t}" in text.lower() for text in sent):
            assert time.monotonic() < deadline
            time.sleep(0.001)

    d = epviz.debug(Crowd(spaces.Discrete(2), on_step=wait_until_told))
    d.send = lambda message, *_: "status" in message and sent.append(message["status"])
    for act, words in (
        (lambda: click(d, "Step"), "Taking env step 1…"),
        (lambda: d.run(1), "Taking env step 2…"),
        (lambda: d.rewind(2), "Rewinding to env step 2: taking env step 1…"),
    ):
        sent.clear()
        act()
        assert words in sent and sent[-1] == ""


def test_the_code_is_a_test_that_replays_the_users_moves():
    d = epviz.debug(gymnasium.make("CartPole-v1"), lambda _: 0, seed=1)
    d.step(1)
    d.step({"agent": 1})
    d.run()
    assert as_text(d.code.replace("<", " ")) in Page(d, "Code").text
    exec(d.code, script := {})
    script["test_the_episode_plays_as_it_did"]()
    assert script["ACTIONS"][:3] == [1, 1, 0]


def test_the_tours_opponent_beats_random_play_and_its_outputs_are_sound():
    from pettingzoo.classic.connect_four.connect_four import env

    games = epviz.record(env(), {"player_0": None, "player_1": Opponent()}, episodes=8, seed=0)
    assert sum(game.agent_episodes["player_1"].get_return() == 1 for game in games) >= 7
    assert epviz.check(epviz.record(env(), Opponent(), seed=0)) == []
