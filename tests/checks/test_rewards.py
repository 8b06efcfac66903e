"""Lost, orphaned and changed rewards: each fault, its healthy twin, and its fix at work."""

import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils.minibatch_utils import ShardEpisodesIterator
from ray.rllib.utils.replay_buffers.multi_agent_episode_buffer import MultiAgentEpisodeReplayBuffer

import epviz
from epviz.checks import ledger
from epviz.checks.ledger import Fate
from epviz.checks.suite import check_episode
from epviz.rllib import capture
from epviz.sources import episodes_of
from tests.checks.support import (
    DATA,
    SCENARIOS,
    MultiAgentEnvRunner,
    edited,
    errors,
    found,
    places,
    recorded,
    runner_for,
    sampled,
    scripted_config,
    step,
)
from tests.engine.support import scenario
from tests.rllib.games import RLlibEpisode, play

LOST = "lost-transition"
SILENT = SCENARIOS["no_final_observation"]
WHOLE = {"batch_mode": "complete_episodes"}
SUDDEN = {  # "a" acts on the observation at the cut, and dies of it.
    "reset": {"a": 0},
    "steps": [step({"a": 1}, {"a": 1}), step({"a": 2}, {"a": 2}), step({}, {"a": -4}, {"a": True})],
}
SUDDEN["steps"][-1]["terminateds"]["__all__"] = True


def first_episode(folder, chunks, code=None):
    return [f for f in found(folder, code) if f.episode_id == chunks[0].id_]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenarios(name):
    episode, expected = scenario(name, add="_record_step"), SCENARIOS[name]["findings"]
    for source in (episode, *(episode.split([t]) for t in range(1, len(episode)))):
        got = [(f.code, f.agent_id, f.env_t) for f in found(source)]
        assert got == [(f["code"], f["agent_id"], f["env_t"]) for f in expected]


def test_the_losers_reward_is_named_with_its_cut(tmp_path):
    chunks = sampled(SILENT, 2, tmp_path)
    (finding,) = first_episode(tmp_path, chunks)
    assert (finding.code, finding.severity, finding.agent_id) == (LOST, "error", "o")
    assert finding.message == (
        "Agent 'o' is never trained on the reward of -1, paid at env step 3 for its action of env "
        "step 1: the agent was waiting at the cut at env step 2 and then ended with no final "
        "observation, so RLlib dropped the transition."
    )
    episodes = episodes_of(tmp_path)
    index = episodes.ids.index(chunks[0].id_)
    account = ledger.account("o", episodes.record(index).handed_on, episodes[index])
    assert (account.total(Fate.LOST), account.total(Fate.HANDED_ON)) == (-1, 0)


@pytest.mark.parametrize(
    ("game", "loser", "env_t", "final"),
    [(SILENT, "o", 1, {"x": 3, "o": 3}), (SUDDEN, "a", 2, {"a": 3})],
)
def test_a_silent_ending_and_both_its_fixes(tmp_path, game, loser, env_t, final):
    chunks = sampled(game, 2, tmp_path / "bad")
    for findings in (found(chunks, LOST), first_episode(tmp_path / "bad", chunks, LOST)):
        (finding,) = findings
        assert (finding.agent_id, finding.env_t) == (loser, env_t)
        assert "at the cut at env step 2 and then ended" in finding.message
        assert "final observation" in finding.fix
        assert "complete_episodes" in finding.fix
    sampled(edited(game, 3, observations=final), 2, tmp_path / "observing")
    sampled(game, 2, tmp_path / "whole", **WHOLE)
    assert errors(tmp_path / "observing") == errors(tmp_path / "whole") == []


def test_a_loss_shows_in_pickled_chunks_alone():
    (finding,) = found(DATA / "rllib" / "ma_lost_reward_chunks.pkl")
    assert (finding.code, finding.agent_id, finding.env_t) == (LOST, "a", 1)
    assert "cut at env step 4 and then ended with no final observation" in finding.message


def test_no_lookback_and_its_fix(tmp_path):
    chunks = sampled(SCENARIOS["nap"], 2, tmp_path / "bad", episode_lookback_horizon=0)
    (true,), (alone,) = first_episode(tmp_path / "bad", chunks, LOST), found(chunks, LOST)
    assert "reward of +31, paid over env steps 1 to 5" in true.message
    assert "episode_lookback_horizon=1" in true.fix == alone.fix
    sampled(SCENARIOS["nap"], 2, tmp_path / "good", episode_lookback_horizon=1)
    assert errors(tmp_path / "good") == []


def test_no_lookback_as_another_agent_ends():
    ending = {**step({"a": 1}, {"a": 1, "b": 2}, {"a": True}), "actions": {"a": 1, "b": 1}}
    (chunk,) = play(RLlibEpisode, {"reset": {"a": 0, "b": 0}, "steps": [ending]})
    assert places([chunk, chunk.cut(0)], LOST) == [(LOST, "error", "b", 0)]
    assert errors([chunk, chunk.cut(1)]) == []


def test_sharing_a_batch_among_learners_and_its_fixes():
    def shards(learners):
        whole = sampled(SCENARIOS["turns"], 5, **WHOLE)
        return [chunk for shard in ShardEpisodesIterator(whole, learners, 1) for chunk in shard]

    (finding,) = found(shards(2), LOST)
    assert "RLlib sliced the episode at env step 2" in finding.message
    assert "num_learners=1" in finding.fix
    (whole,) = shards(1)
    assert found(whole) == found(epviz.from_rllib(whole).split([2])) == []


def test_our_own_slices_and_their_fixes():
    nap = scenario("nap")
    (finding,) = found([nap[:2], nap[2:]])
    assert (finding.code, finding.agent_id, finding.env_t) == (LOST, "b", 0)
    assert "keep_crossing=True" in finding.fix
    assert found([nap[:2], nap.slice(slice(2, None), keep_crossing=True)]) == []
    assert found(nap.split([2])) == found(nap[:2]) == found(nap[2:]) == []


def test_repeats_are_one_finding_with_their_total():
    turns = scenario("turns")
    x = next(f for f in found([turns[t : t + 1] for t in range(5)], LOST) if f.agent_id == "x")
    assert (x.count, x.env_ts) == (2, (0, 2))
    assert x.message.endswith("It loses 2 actions in this way, with rewards of +5 in all.")


def test_the_tail_of_a_running_or_abandoned_episode_is_not_lost(tmp_path):
    runner = runner_for(SCENARIOS["nap"], tmp_path)
    runner.sample(num_timesteps=2)
    assert found(tmp_path) == []
    runner.sample(num_timesteps=3, force_reset=True)
    runner.sample(num_episodes=1)
    assert any(e.custom_data["epviz_capture"].get("abandoned") for e in epviz.load(tmp_path))
    assert errors(tmp_path) == []
    nap = scenario("nap")
    assert check_episode([nap], nap.split([2])[:1]) == []
    assert ledger.account("b", nap.split([2])[:1], [nap]).total(Fate.HANGING) == 31


def test_an_orphan_and_both_its_fixes(tmp_path):
    game = SCENARIOS["paid_early"]
    chunks = sampled(game, 2, tmp_path)
    assert [f.agent_id for f in first_episode(tmp_path, chunks, "orphan-reward")] == ["n"]
    assert "was paid +3 before its first observation" in found(chunks, "orphan-reward")[0].message
    held_back = edited(edited(game, 1, rewards={"a": 0}), 3, rewards={"a": 0, "n": 4})
    earlier = {**game, "reset": {"a": 0, "n": 0}}
    earlier = edited(earlier, 2, rewards={"a": 0, "n": 0})
    for fixed in (held_back, earlier):
        assert found(recorded(fixed)) == []
        assert sum(chunk.get_return() for chunk in sampled(fixed, 3)) == 4


@pytest.mark.parametrize(("blind", "says"), [(0, "A correct game"), (1, "hold the reward back")])
def test_a_game_may_end_before_an_agents_first_turn(blind, says):
    hand = epviz.MultiAgentEpisode()
    hand.add_env_reset(observations={"a": 0})
    hand.add_env_step({"a": 1}, {"a": 0}, {"a": 0, "b": blind})
    hand.add_env_step({"a": 2, "b": 0}, {"a": 0}, {"a": -2, "b": 2}, terminateds={"__all__": True})
    (finding,) = found(hand)
    assert (finding.code, finding.severity, finding.agent_id) == ("orphan-reward", "warning", "b")
    assert f"paid +{2 + blind} before its first" in finding.message and says in finding.fix


def test_a_reward_for_an_agent_that_never_acts_and_its_fix():
    def game(**acts):
        episode = epviz.MultiAgentEpisode()
        episode.add_env_reset(observations={"a": 0, "b": 0})
        ends = {"terminateds": {"__all__": True}}
        episode.add_env_step({"a": 1}, {"a": 0, **acts}, {"a": 0, "b": 2}, **ends)
        return episode

    assert places(game()) == [("orphan-reward", "warning", "b", 1)]
    assert found(game(b=0)) == []


def test_a_changed_reward_and_its_fix(tmp_path):
    class Doubling(RLlibCallback):
        def on_sample_end(self, *, samples, **kwargs):
            samples[0].agent_episodes["x"].rewards.data *= 2

    for name, callbacks in (("changed", Doubling), ("plain", RLlibCallback)):
        config = scripted_config(SCENARIOS["turns"]).callbacks(callbacks)
        config.multi_agent(policies={"default_policy", "unused"})
        MultiAgentEnvRunner(capture(config, tmp_path / name)).sample(num_timesteps=5)
    (finding,) = found(tmp_path / "changed")
    assert (finding.code, finding.agent_id, finding.count) == ("changed-reward", "x", 3)
    assert "earned +1, but RLlib's chunk has +2" in finding.message
    assert found(tmp_path / "plain") == []


def test_a_reward_that_counts_twice_and_its_fixes():
    chunks = sampled(SCENARIOS["nap"], 2)
    assert places(chunks) == [("stale-hanging", "info", "b", 2)]
    waiting = chunks[1]  # "b" was paid 3 before it, and 12 in it.
    assert waiting.get_return(include_hanging_rewards=True) == 3 + 15
    assert (waiting.get_return(), epviz.from_rllib(waiting).get_return(True)) == (0, 15)
    assert found(sampled(SCENARIOS["nap"], 2, **WHOLE)) == []


def test_rllibs_concat_and_its_fixes():
    def stored(chunks):
        buffer = MultiAgentEpisodeReplayBuffer(capacity=100)
        for chunk in chunks:
            buffer.add([chunk])
        return buffer

    chunks = sampled(SCENARIOS["turns"], 3, episodes_to_numpy=False)
    assert found(epviz.concat(epviz.from_rllib(chunks))) == []
    assert places(stored(chunks), "stale-hanging") == [("stale-hanging", "error", "x", 5)]
    assert found(stored(sampled(SCENARIOS["turns"], 3, **WHOLE))) == []


def test_overlapping_chunks_count_each_reward_once():
    nap = scenario("nap")
    for chunks in ([nap, nap], [nap[:3], nap], [nap, nap[1:3]], [nap[:4], nap.split([2])[1]]):
        assert ledger.account("b", chunks).total(Fate.HANDED_ON) == 31
        assert {f.code for f in found(chunks)} == {"duplicate-chunk"}


def test_vector_rewards_count_as_their_sum():
    episode = epviz.SingleAgentEpisode()
    episode.add_env_reset(0)
    episode.add_env_step(1, 0, np.array([1.0, 2.0]))
    assert ledger.account("agent", episodes_of(episode)[0]).total(Fate.HANDED_ON) == 3


def test_a_reward_that_rllib_carried_over_a_cut_is_not_drawn_as_zero():
    steps = [
        step({"a": 1}, {"a": 0, "b": 2}),
        step({"a": 2}, {"a": 0}),
        step({"a": 3, "b": 3}, {"a": 0, "b": 0}, {"__all__": True}),
    ]
    chunks = sampled({"reset": {"a": 0, "b": 0}, "steps": steps}, 2)
    pills = [note.text for note in epviz.timeline(chunks).layout.annotations]
    (end,), (begin,) = ([p for p in pills if f"hanging {edge}" in p] for edge in ("end", "begin"))
    assert end.endswith("reward 2") and "action" in begin and "reward" not in begin
