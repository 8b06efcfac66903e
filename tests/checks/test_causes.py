"""Cause and effect: seeded bugs are named, correct games are not, and the map says what it saw."""

import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import epviz
from epviz.checks import causes
from epviz.checks.causes import Causes, sample
from epviz.checks.causes.effects import Effect, Gap
from epviz.checks.causes.suspects import suspects_in
from epviz.checks.examiner import Examiner
from epviz.checks.scan import outcomes, scan
from epviz.checks.summary import RunSummary
from epviz.envs.examples import TicTacToe
from epviz.io.formats.capture import note_settings
from epviz.sources import episodes_of
from tests.checks import games
from tests.checks.games import play
from tests.debugger.runs import checked, text
from tests.debugger.support import elements, screen

BUGS = Causes.codes


def summed(episodes):
    summary = RunSummary()
    for outcome in outcomes(episodes, Examiner()):
        summary.add(outcome)
    return summary


def look(source):
    """The map of a run with one trial, and what is named in it."""
    summary = summed(episodes := episodes_of(source))
    found = [(f.code, f.agent_id) for f in summary.conclude(episodes) if f.code in BUGS]
    (check,) = summary.run_checks(Causes).values()
    return check.map, found


def arrows(map_):
    return {
        (agent, paid, delay)
        for agent, actor in map_.actors.items()
        for paid, effects in actor.moves.items()
        for delay, effect in enumerate(effects)
        if effect.stands_out
    }


def stamped(episodes, **settings):
    for episode in episodes:
        note_settings(episode, **settings)
    return episodes


@pytest.mark.parametrize("bug", [None, *BUGS])
@pytest.mark.parametrize(
    "game",
    [{}, {"actions": "continuous", "sight": "index"}, {"actions": "nested", "sight": "image"}],
    ids=["discrete", "continuous", "nested"],
)
def test_each_bug_is_named_for_both_agents_and_nothing_else(bug, game):
    assert look(play(600, bug, **game))[1] == [(bug, "p0"), (bug, "p1")] * bool(bug)


@pytest.mark.parametrize(
    ("bug", "expected"),
    [
        (None, {("p0", "p0", 0), ("p1", "p1", 0)}),
        ("swapped-reward", {("p0", "p1", 0), ("p1", "p0", 0)}),
        ("late-reward", {("p0", "p0", 1), ("p1", "p1", 1)}),
    ],
)
def test_delays_count_the_actors_turns(bug, expected):
    map_, found = look(play(300, bug, turns=True))
    assert (arrows(map_), found) == (expected, [(bug, "p0"), (bug, "p1")] * bool(bug))


@pytest.mark.parametrize("actions", ["discrete", "continuous"])
def test_actions_that_are_applied_to_the_other_agent(actions):
    map_, found = look(play(600, "swapped-action", actions=actions))
    assert arrows(map_) == {("p0", "p1", 0), ("p1", "p0", 0)}
    assert found == [("swapped-reward", "p0"), ("swapped-reward", "p1")]


@pytest.mark.parametrize(("share", "named"), [(0.01, ["p0", "p1"]), (0.2, [])])
def test_a_slight_use_of_the_own_observation_hides_no_swap(share, named):
    map_, _ = look(play(300, "swapped-observation"))
    map_.actors["p0"].fits["p0"] = Effect(score=5.0, share=share)
    assert [suspect.agent for suspect in suspects_in(map_)] == named


def test_a_finding_says_what_it_saw_on_how_much_and_that_it_may_be_meant():
    run = stamped(play(300, "late-reward", agents=1, delay=2), iteration=4)
    (finding,) = (f for f in epviz.check(run) if f.code in BUGS)
    assert (finding.severity, finding.episode_id, finding.env_t) == ("warning", "0-0", 0)
    assert (finding._episodes, finding._since) == (12, 4)
    for part in ("2 turns later", "300 sampled actions", "12 of 12 episodes", "can be correct"):
        assert part in finding.message


def test_a_gymnasium_env_that_pays_late_and_its_fix():

    class Guess(gym.Env):
        observation_space = action_space = spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.target = self.np_random.integers(3)
            return self.target, {}

        def step(self, action):
            paid, self.target = float(action == self.target), self.np_random.integers(3)
            return self.target, paid, False, False, {}

    class Late(gym.RewardWrapper):
        stored = 0.0

        def reward(self, reward):
            reward, self.stored = self.stored, reward
            return reward

    rng = np.random.default_rng(7)

    def policy(_):
        return rng.integers(3), {"action_dist_inputs": np.zeros(3)}

    late, fixed = (epviz.record(e, policy, max_steps=300, seed=0) for e in (Late(Guess()), Guess()))
    assert (look(late)[1], look(fixed)[1]) == ([("late-reward", "agent")], [])


@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize(
    "pay", ["team", "zero-sum", "one-earns", "dilemma", "physics", "afterglow"]
)
def test_correct_games_have_effects_and_no_finding(pay, turns):
    map_, found = look(play(600, pay=pay, turns=turns))
    assert arrows(map_)
    assert found == []


@pytest.mark.parametrize("noise", ["cauchy", "lognormal", "rare"])
def test_wild_rewards_and_rare_actions_make_no_effect(noise):
    for seed in range(3):
        assert not arrows(look(play(300, pay="blind", noise=noise, skill=5, seed=seed))[0])


def test_runners_that_repeat_their_luck_make_no_effect():
    for length in (2, 50):
        copies = [play(100, pay="blind", noise="gaussian", length=length) for _ in range(6)]
        run = [episode for copy in copies for episode in copy]
        for number, episode in enumerate(run):
            episode.id_ = str(number)
        map_, _ = look(run)
        assert (arrows(map_), len(map_.actors)) == (set(), 2)
        assert map_.repeats > 0.7 * len(run)


def test_chunks_give_the_map_of_whole_episodes():
    whole = play(300, "late-reward", turns=True)
    assert look([chunk for one in whole for chunk in one.split([7, 20])]) == look(whole)


def test_the_sample_is_bounded(monkeypatch):
    monkeypatch.setattr(sample, "MAX_STEPS", 250)
    map_, found = look(play(400, "swapped-reward", agents=8, length=400))
    assert (map_.env_steps, len(map_.actors), map_.has_more_agents) == (250, 6, True)
    assert {code for code, _ in found} == {"swapped-reward"}


def test_many_options_ragged_observations_and_a_nan():
    rng, episode = np.random.default_rng(0), epviz.SingleAgentEpisode()
    episode.add_env_reset(np.zeros(1))
    earned = 0.0
    for t in range(400):
        action, outputs = rng.integers(100), {"action_dist_inputs": np.zeros(100)}
        paid = np.nan if t == 9 else earned
        episode.add_env_step(np.zeros(1 + t % 3), action, paid, extra_model_outputs=outputs)
        earned = float(action % 2)
    assert look(episode)[1] == [("late-reward", "agent")]


@pytest.mark.parametrize(
    ("game", "gap"),
    [
        ({"policy": "greedy"}, Gap.NOT_SAMPLED),
        ({"policy": "greedy", "actions": "continuous"}, Gap.NOT_SAMPLED),
        ({"policy": "epsilon-greedy"}, Gap.NOT_SAMPLED),
        ({"policy": "random", "skill": 1}, Gap.NOT_SAMPLED),
    ],
)
def test_actions_that_were_not_sampled_give_no_map(game, gap):
    map_, found = look(play(400, "swapped-reward", **game))
    assert (map_.gap, found) == (gap, [])


def test_evaluation_is_left_out():
    greedy = stamped(play(300, policy="greedy", seed=1), evaluation=True)
    assert look(greedy)[0].gap is Gap.EVALUATION
    assert len(look(greedy + play(300, "late-reward"))[1]) == 2


def saved(folder, episodes):
    for episode in episodes:
        epviz.save(episode, folder / f"{int(episode.id_[2:]):05}.epv")
    return folder


def test_workers_and_the_cache_give_the_same_report_and_growth_reads_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(causes, "MAX_EPISODES", 12)
    run = play(400, "swapped-reward")
    workers = SimpleNamespace(width=2, start=lambda call, _: pickle.loads(pickle.dumps(call)))
    with monkeypatch.context() as patch:
        patch.setenv("EPVIZ_CACHE_DIR", "off")
        report = scan([saved(tmp_path, run[:14])], workers=workers).to_dict()
    assert [(f["code"], f["episodes"]) for f in report["findings"]] == [("swapped-reward", 12)]
    assert scan([tmp_path]).to_dict() == report
    with monkeypatch.context() as patch:
        patch.delattr(causes, "_read_map")
        assert scan([tmp_path]).to_dict() == report
        (grown,) = scan([saved(tmp_path, run[14:])]).to_dict()["findings"]
        assert grown["message"] == report["findings"][0]["message"].replace("of 14", "of 16")
    assert scan([saved(tmp_path, play(400)[1:])]).to_dict()["findings"] == []


def test_episodes_that_have_gone_since_are_left_out(tmp_path):
    saved(tmp_path, play(400, "late-reward"))
    summed(episodes_of(tmp_path))
    files = sorted(tmp_path.iterdir())
    for gone, gap, episodes_left in ((files[:2], None, 14), (files[2:], Gap.GONE, 0)):
        summary = summed(episodes := episodes_of(tmp_path))
        for file in gone:
            file.unlink()
        summary.conclude(episodes)
        map_ = summary.run_checks(Causes)[None].map
        assert (map_.gap, map_.episodes) == (gap, episodes_left)


def test_the_run_screen_and_the_report_show_the_map(tmp_path):
    d = checked(play(600, "swapped-reward"))
    (table,) = (t for t in elements(screen(d).sections, "table") if not t.get("class"))
    cells = [["".join(cell.itertext()) for cell in row] for row in table][2:]
    marked = [[at for at, cell in enumerate(row) if cell != "·"] for row in cells]
    assert marked == [[0, 5], [0, 1]]
    assert cells[0][5].startswith("? 8")
    d.export(tmp_path / "run.html")
    assert cells[0][5] in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(
    ("game", "says"),
    [
        ({"steps": 44, "length": 2}, "there is not enough data: it takes 50 sampled actions"),
        ({"pay": "blind"}, "Not enough data: no effect stands out from chance in the first 220"),
        ({"pay": "constant"}, "No reward varies"),
        ({"policy": "greedy"}, "There is no map, since the actions were not sampled"),
    ],
)
def test_the_run_screen_says_why_there_is_no_map(game, says):
    assert says in text(checked(play(**{"steps": 220, "length": 10} | game)))


def test_each_trial_has_its_own_map():
    bad = stamped(play(300, "late-reward"), trial="<bad>")
    bare = epviz.record(TicTacToe(), episodes=10, seed=0)
    shown = text(checked(bad + stamped(bare, trial="bare")))
    assert "Who moves whose reward in trial <bad> in the first 300" in shown
    assert "in trial bare There is no map, since the policy's probabilities were not rec" in shown


def test_an_agent_fits_its_own_observation_though_another_sees_a_little_better(monkeypatch):
    record, rng = games._record, np.random.default_rng(0)

    def show_all(episode, ids, seen, *rest):
        blurred = [[np.append(a[:3], b[:3]), b + rng.normal(size=6) / 5] for a, b in seen]
        record(episode, ids, blurred, *rest)

    def last_column(episodes):
        table = elements(screen(checked(episodes)).sections, "table")[-1]
        return ["".join(row[-1].itertext()) for row in table[2:]]

    assert last_column(play(600, "swapped-observation")) == ["? p1", "? p0"]
    monkeypatch.setattr(games, "_record", show_all)
    assert last_column(play(600)) == ["p0", "p1"]
