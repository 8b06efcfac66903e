"""Real TorchRL batches, against what their envs did."""

from functools import cache

import numpy as np
import pytest
import torch
from pettingzoo.classic.tictactoe import tictactoe
from tensordict import TensorDict, lazy_stack
from tensordict.nn import InteractionType, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv, MarlGroupMapType, SerialEnv, StepCounter, TransformedEnv
from torchrl.envs.libs.pettingzoo import PettingZooWrapper
from torchrl.envs.libs.vmas import VmasEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives.value import GAE

import epviz
from epviz.engine.values import same
from epviz.engine.view import ChunkView
from epviz.rollouts.places import place_of
from epviz.sources import episodes_of

pytestmark = pytest.mark.filterwarnings("ignore")


def read(source):
    return [chunk for (chunk,) in episodes_of(source)]


def stories(source):
    """Each episode's observations, actions and ending."""
    lives = (life for chunk in read(source) for life in ChunkView(chunk).agents.values())
    return sorted(
        ([o.tolist() for o in a.observations], [x.tolist() for x in a.actions], a.end or ())
        for a in lives
    )


def cartpoles():
    torch.manual_seed(0)
    env = SerialEnv(2, lambda: TransformedEnv(GymEnv("CartPole-v1"), StepCounter(13)))
    env.set_seed(0)
    return env


def actor():
    torch.manual_seed(0)
    return ProbabilisticActor(
        TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=OneHotCategorical,
        default_interaction_type=InteractionType.RANDOM,
        return_log_prob=True,
    )


@cache
def batches(**options):
    collector = Collector(cartpoles(), actor(), frames_per_batch=40, total_frames=120, **options)
    return [batch.clone() for batch in collector]


@cache
def whole():
    return torch.cat(batches(), 1)


def test_collector_batches_join_into_the_collectors_trajectories():
    data, episodes = whole(), read(batches())
    ids = data["collector", "traj_ids"]
    for episode, id_ in zip(episodes, ids.flatten().unique_consecutive(), strict=True):
        own, life = data[ids == id_], episode.agent_episodes["agent"]
        seen = torch.cat([own["observation"], own["next", "observation"][-1:]])
        assert same(life.get_observations(), seen)
        assert same(life.get_actions(), own["action"].argmax(1))
        assert life.is_terminated == own["next", "terminated"][-1].item()
        assert life.is_truncated == own["next", "truncated"][-1].item()
        assert place_of(episode).start_seen
    assert len(episodes) > 8
    assert [one.id_ for one in read(batches())] == [one.id_ for one in episodes]
    assert [place_of(one).start_seen for one in read(batches()[1])][:2] == [False, True]
    assert {finding.code for finding in epviz.check(batches())} <= {"terminated-and-truncated"}


LAYOUTS = {
    "split_trajs": lambda: batches(split_trajs=True),
    "flat": lambda: whole().reshape(-1),
    "flat batches": lambda: [batch.reshape(-1) for batch in batches()],
    "more batch axes": lambda: whole().unsqueeze(0),
    "time first": lambda: whole().refine_names(None, "time").permute(1, 0),
    "lazy": lambda: lazy_stack(whole().unbind(0)),
    "no ids": lambda: whole().exclude("collector", "step_count").reshape(-1),
    "taking turns": lambda: [batch[env] for batch in batches() for env in range(2)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_episodes(layout):
    assert stories(LAYOUTS[layout]()) == stories(whole())


def test_batches_with_one_missing_between_them_are_not_joined():
    first, _, third = batches()
    assert stories([first, third]) == sorted(stories(first) + stories(third))


def test_envs_that_wait_for_the_others_to_finish_add_no_steps():
    env = SerialEnv(
        2, [lambda n=n: TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(n)) for n in (2, 5)]
    )
    data = env.rollout(9, break_when_any_done=False, break_when_all_done=True)
    assert list(map(len, read(data))) == [2, 5]


def test_a_replay_buffer_and_its_samples():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(120))
    assert read(buffer) == []
    buffer.extend(whole().reshape(-1))
    assert stories(buffer) == stories(whole())
    sample = buffer.sample(200)
    assert list(map(len, read(sample))) == [1] * 200
    assert epviz.check(sample, ignore=["terminated-and-truncated", "repeated-episodes"]) == []
    buffer.set_sampler(SliceSampler(slice_len=4, traj_key=("collector", "traj_ids")))
    assert list(map(len, read(buffer.sample(12)))) == [4] * 3


def test_outputs_reach_the_table():
    data = whole().clone()
    critic = ValueOperator(torch.nn.Linear(4, 1), in_keys=["observation"])
    GAE(gamma=0.9, lmbda=0.8, value_network=critic)(data)
    before, steps = data.clone(), epviz.table(data, per="step")
    names = {"logp": "action_log_prob", "value": "state_value"}
    for column in ("logp", "value", "advantage", "value_target"):
        expected = data[names.get(column, column)].detach().flatten()
        np.testing.assert_allclose(steps[column].to_numpy(float), expected, rtol=1e-6)
    entropy = torch.distributions.Categorical(logits=data["logits"]).entropy().flatten()
    np.testing.assert_allclose(steps["entropy"].to_numpy(float), entropy, rtol=1e-4)
    assert {finding.code for finding in epviz.check(data)} <= {"terminated-and-truncated"}
    assert len(epviz.show(data).table) == steps["episode_id"].nunique()
    assert (data == before).all()


def test_a_batch_on_another_device_stays_there():
    data = batches()[0].clone()
    for key in ("observation", ("next", "observation"), ("next", "reward")):
        data.clear_device_()[key] = data[key].to("meta")
    episodes = read(data)
    assert list(map(len, episodes)) == list(map(len, read(batches()[0])))
    assert episodes[0].device.type == "meta"


@pytest.mark.parametrize("grouping", [None, MarlGroupMapType.ALL_IN_ONE_GROUP])
def test_vmas_groups_are_modules(grouping):
    env = VmasEnv("simple_tag", num_envs=2, max_steps=3, seed=0, group_map=grouping)
    steps, step = [], env._env.step
    env._env.step = lambda actions: steps.append((actions, step(actions))) or steps[-1][1]
    data = env.rollout(5, break_when_any_done=False)
    episodes = read(data)
    assert [(len(one), one.is_done) for one in episodes] == [(3, True), (2, False)] * 2
    lives = list(ChunkView(episodes[2]).agents.values())
    if grouping is None:
        assert [life.id for life in lives] == [agent.name for agent in env._env.agents]
    assert [life.module_id for life in lives] == [
        g for g, own in env.group_map.items() for _ in own
    ]
    for at, life in enumerate(lives):
        for t, (actions, (seen, rewards, *_)) in enumerate(steps[:3]):
            assert same(life.actions[t], actions[at][1])
            assert same(life.observations[t + 1], seen[at][1])
            assert life.reward(t) == rewards[at][1]
    assert epviz.check(data) == []


def test_vmas_infos_and_a_value_at_the_root():
    data = VmasEnv("balance", num_envs=1, seed=0).rollout(3)
    data["advantage"] = torch.arange(9.0).reshape(1, 3, 3, 1)
    life = read(data)[0].agent_episodes["agents_1"]
    assert life.get_extra_model_outputs("advantages").tolist() == [1, 4, 7]
    assert life.get_infos(-1)["pos_rew"] == data["next", "agents", "info", "pos_rew"][0, -1, 1]


@pytest.mark.parametrize(
    ("categorical", "groups"), [(False, None), (True, {"players": ["player_1", "player_2"]})]
)
def test_pettingzoo_in_turns_gives_what_record_gives(categorical, groups):
    torch.manual_seed(0)
    env = PettingZooWrapper(
        tictactoe.env(), use_mask=True, categorical_actions=categorical, group_map=groups
    )

    def legal(step):  # TorchRL's random policy has one mask for a whole group.
        chosen = torch.multinomial(step["players", "action_mask"] * 1.0, 1)
        return step.set(("players", "action"), chosen[:, 0])

    data = env.rollout(30, groups and legal, break_when_any_done=False, trust_policy=True)
    episodes = read(data)
    assert sum(map(len, episodes)) == 30
    for episode in episodes:
        lives = list(ChunkView(episode).agents.values())
        moves = sorted(pair for a in lives for pair in zip(a.acted_at(), a.actions, strict=True))
        moves = iter([int(move) for _, move in moves])
        (truth,) = epviz.record(
            tictactoe.env(), lambda *_, m=moves: next(m), max_steps=len(episode)
        )
        assert episode.is_terminated == truth.is_terminated
        for ours, true in zip(lives, ChunkView(truth).agents.values(), strict=False):
            assert same(ours.observed_at(), true.observed_at())
            assert [ours.reward(t) for t in ours.acted] == [true.reward(t) for t in true.acted]
            for t in ours.held:
                assert same(
                    ours.observations[t]["observation"], true.observations[t]["observation"]
                )
            assert all(same(ours.observations[t], true.observations[t]) for t in ours.acted)
    assert epviz.check(data) == []
    group = next(iter(env.group_map))
    first = next(iter(episodes[0].agent_episodes.values()))
    data[group, "action_mask"][2, 0, first.get_actions(1)] = False
    data["next", group, "action_mask"][1] = data[group, "action_mask"][2]
    assert [finding.code for finding in epviz.check(data)] == ["masked-action"]


def test_an_agent_that_dies_and_a_reward_for_the_team():
    seen = torch.arange(8.0).reshape(4, 2, 1)
    dead = torch.tensor([[True, False], [True, False], [True, True]])
    agents = {
        "observation": seen[:3],
        "action": seen[:3],
        "mask": ~dead | (seen[:3, :, 0] % 5 == 0),
    }
    after = {"observation": seen[1:], "done": dead[..., None]}
    data = TensorDict(
        {
            "team": TensorDict(agents, [3, 2]),
            "next": {"team": TensorDict(after, [3, 2]), "reward": torch.ones(3, 1)},
        },
        [3],
    )
    (episode,) = read(data)
    assert {a: one.get_return() for a, one in episode.agent_episodes.items()} == {
        "team_0": 1,
        "team_1": 3,
    }
    assert (episode.is_done, place_of(episode).ending_known) == (True, False)


def test_what_is_no_rollout_is_refused():
    with pytest.raises(ValueError, match=r"The keys are: x\. For other names"):
        epviz.check(TensorDict({"x": torch.zeros(3)}, [3]))
    with pytest.raises(ValueError, match='with a "next/reward"'):
        epviz.check(whole().exclude(("next", "reward")))
    with pytest.raises(TypeError, match="got the collector"):
        epviz.check(Collector(GymEnv("CartPole-v1"), frames_per_batch=2))
