"""`from_rollout` against real vector envs, `record`, and episodes that were stepped one by one."""

import pickle
import re
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import epviz
from epviz.engine.values import map_leaves, same
from epviz.engine.view import STAND_IN, ChunkView
from epviz.rollouts.places import place_of
from epviz.rollouts.splitting import split

MODES = {"next-step": AutoresetMode.NEXT_STEP, "same-step": AutoresetMode.SAME_STEP}


def play(mode, steps, envs=3, seed=0, name="CartPole-v1"):
    """The arrays of a real vector env, with T + 1 observations, and the next observations."""
    venv = gym.vector.SyncVectorEnv(
        [lambda: gym.make(name, max_episode_steps=14)] * envs, autoreset_mode=MODES[mode]
    )
    venv.action_space.seed(seed)
    seen, rows = [venv.reset(seed=seed)[0]], []
    for _ in range(steps):
        action = venv.action_space.sample()
        observation, *outcome, info = venv.step(action)
        following = observation.copy()
        for env in np.flatnonzero(info.get("_final_obs", [])):
            following[env] = info["final_obs"][env]
        seen.append(observation)
        rows.append((action, *outcome, following))
    return np.array(seen), *map(np.array, zip(*rows, strict=True))


def replayed(pieces, env, seed):
    """What `record` makes of the same actions in one env."""
    actions = iter([a for p in pieces if p.env == env for a in p.chunk.get_actions()] + [0] * 14)
    single = Unseeded(gym.make("CartPole-v1", max_episode_steps=14), seed + env)
    count = sum(piece.env == env for piece in pieces)
    episodes = epviz.record(single, lambda *_: int(next(actions)), episodes=count)
    return [episode.to_numpy() for episode in episodes]


class Unseeded(gym.Wrapper):
    """Seeds its first reset alone, as a vector env does."""

    def __init__(self, env, seed):
        super().__init__(env)
        self.seeds = iter([seed])

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=next(self.seeds, None))


@pytest.mark.parametrize(("mode", "given"), list(product(MODES, ["T", "T + 1", "next"])))
def test_a_vector_env_gives_what_record_gives(mode, given):
    for seed, steps in enumerate([1, 14, 15, 29, 47]):
        seen, actions, rewards, terminated, truncated, following = play(mode, steps, seed=seed)
        pieces = split(
            seen if given == "T + 1" else seen[:-1],
            *(actions, rewards, terminated, truncated),
            autoreset=mode,
            next_observations=following if given == "next" else None,
        )
        resets = (terminated | truncated)[:-1].sum() * (mode == "next-step")
        assert sum(len(piece.chunk) for piece in pieces) == rewards.size - resets
        assert sum(piece.chunk.get_return() for piece in pieces) == rewards.sum()
        truths = [truth for env in range(3) for truth in replayed(pieces, env, seed)]
        for (ours, env, rows), truth in zip(pieces, truths, strict=True):
            truth, place = truth[: len(ours)], place_of(ours)
            hidden = (mode == "same-step" and ours.is_done) or (given, rows.stop) == ("T", steps)
            assert place.final_seen == (given == "next" or not hidden)
            assert (place.env, place.first_row, place.start_seen) == (env, rows[0], rows[0] > 0)
            expected = truth.get_observations().copy()
            if not place.final_seen:
                expected[-1] = expected[-2]
            assert same(ours.get_observations(), expected)
            assert (ours.get_infos(-1) == STAND_IN) != place.final_seen
            assert same(ours.get_actions(), actions[rows, env])
            assert same(ours.get_rewards(), truth.get_rewards())
            assert (ours.is_terminated, ours.is_truncated) == (
                truth.is_terminated,
                truth.is_truncated,
            )


@pytest.mark.parametrize(("mode", "name"), list(product(MODES, ["CartPole-v1", "Pendulum-v1"])))
def test_a_healthy_run_has_no_finding_without_its_final_observations(mode, name):
    seen, *rest, _ = play(mode, 100, name=name)
    findings = epviz.check(epviz.from_rollout(seen[:-1], *rest, autoreset=MODES[mode]))
    assert {finding.code for finding in findings} <= {"terminated-and-truncated"}


def game(rng, agents, waits):
    """An episode stepped by the engine, and its rows: who acted, was paid and finished."""
    steps = int(rng.integers(1, 8))
    joins = rng.integers(0, steps, agents) * (rng.random(agents) < 0.4)
    leaves = np.where(rng.random(agents) < 0.5, rng.integers(joins, steps), steps - 1)
    anchor = rng.integers(agents)
    joins[anchor], leaves[anchor] = 0, steps - 1
    rows = np.arange(steps)[:, None]
    alive = (joins <= rows) & (rows <= leaves)
    acts = (rows == joins) | (alive & (rng.random(alive.shape) >= waits))
    seen, actions = rng.random((steps + 1, agents)), rng.integers(0, 9, alive.shape)
    rewards, ends = rng.integers(0, 3, alive.shape) * alive * 1.0, rows == leaves
    cut = (rows == steps - 1) & ends & (rng.random() < 0.5)

    def of(values, mask):
        return {int(agent): values[agent] for agent in np.flatnonzero(mask)}

    episode = epviz.MultiAgentEpisode()
    episode.add_env_reset(observations=of(seen[0], acts[0]))
    for t in range(steps):
        last = t == steps - 1
        episode.add_env_step(
            of(seen[t + 1], ends[t] if last else ends[t] | acts[t + 1]),
            of(actions[t], acts[t]),
            of(rewards[t], alive[t]),
            terminateds={**of(ends[t], ends[t] & ~cut[t]), "__all__": last and not cut.any()},
            truncateds={"__all__": last and cut.any()},
        )
    return episode, (seen[:-1], actions, rewards, ends & ~cut, cut, acts, seen[1:])


def facts(episode):
    found = {}
    for agent, life in ChunkView(episode).agents.items():
        paid = life.payments
        found[agent] = (
            life.observed_at().tolist(),
            [float(value) for value in life.observations],
            [int(value) for value in life.actions],
            [(t, r) for t, r in zip(paid.env_t, paid.amounts, strict=True) if r],
            life.end and life.end[:3],
        )
    return len(episode), episode.is_terminated, episode.is_truncated, found


def laid_out(rng, mode, sticky, waits, steps=24, agents=3):
    """Two envs of such games, and the episodes that they must give."""
    columns, truths = [], []
    for _ in range(2):
        parts, size = [], 0
        while size <= steps:
            episode, rows = game(rng, agents, waits)
            if size < steps:
                truths.append(episode[: steps - size])
            if sticky:
                rows = (*rows[:3], *map(np.logical_or.accumulate, rows[3:5]), *rows[5:])
            parts.append(rows)
            if mode == "next-step":
                parts.append((rows[6][-1:], *(np.zeros_like(part[:1]) for part in rows[1:])))
            size += len(episode) + (mode == "next-step")
        columns.append([np.concatenate(part)[: steps + 1] for part in zip(*parts, strict=True)])
    return [np.stack(part, 1) for part in zip(*columns, strict=True)], truths


@pytest.mark.parametrize(("mode", "sticky", "waits"), list(product(MODES, [False, True], [0, 0.5])))
def test_dead_late_and_waiting_agents_give_what_stepping_gives(mode, sticky, waits):
    rng, compared = np.random.default_rng(0), 0
    for turn in range(20):
        (*arrays, active, following), truths = laid_out(rng, mode, sticky, waits)
        arrays, following = [part[:-1] for part in arrays], following[:-1]
        if turn % 2:
            arrays, following = list(map(torch.tensor, arrays)), torch.tensor(following)
        episodes = epviz.from_rollout(
            *arrays, autoreset=mode, agents=3, active=active, next_observations=following
        )
        assert sum(ChunkView(one).paid() for one in episodes) == arrays[2].sum()
        for ours, truth in zip(episodes, truths, strict=True):
            ours.validate()
            expected = facts(truth)
            # One that has not acted yet when the rollout ends is not in it.
            expected = *expected[:3], {a: life for a, life in expected[3].items() if life[2]}
            assert (facts(ours), ours.violations) == (expected, [])
            compared += 1
    assert compared > 150


def noise(seed):
    """Arguments whose flags follow no protocol, and their total reward."""
    rng = np.random.default_rng(seed)
    steps, envs, agents = rng.integers(1, [9, 3, 4])
    axes = (steps, envs) if seed % 4 == 0 else (steps, envs, agents)

    def flags(chance, shape=axes):
        return rng.random(shape) < chance

    rewards = flags(0.6) * rng.integers(1, 9, axes)
    seen = rng.random((steps + seed % 2, *axes[1:], 2))
    optional = {
        "active": flags(rng.random()),
        "done": flags(0.2, axes[:2]),
        "starts": flags(0.5, envs),
        "next_observations": rng.random((*axes, 2)),
    }
    return epviz.from_rollout(
        *(seen, rewards, rewards, flags(0.2), flags(0.1)),
        autoreset=rng.choice(list(MODES)),
        agents=agents if axes[2:] else None,
        **{name: value for name, value in optional.items() if rng.random() < 0.5},
    ), rewards.sum()


def test_no_flags_can_lose_a_reward():
    with pytest.raises(ValueError, match="only resets, but one of them has a reward"):
        lone([1], [0], "next-step", done_before=True)
    for seed in range(150):
        episodes, total = noise(seed)
        aside = sum(np.sum(v.data.get("reward", 0)) for one in episodes for v in one.violations)
        assert sum(ChunkView(one).paid() for one in episodes) + aside == total, seed
        for episode in episodes:
            episode.validate()


def column(*values):
    return np.array(values)[:, None]


def lone(rewards, done, mode="same-step", **more):
    rows = column(*range(len(rewards)))
    return epviz.from_rollout(
        rows, rows, column(*rewards), column(*done), None, autoreset=mode, **more
    )


def pair(rewards, terminated, **more):
    rows = np.arange(len(rewards) * 2).reshape(-1, 1, 2)
    more = {"autoreset": "same-step", "agents": ["a", "b"]} | more
    more |= {key: column(*more[key]) for key in ("active", "done") if key in more}
    return epviz.from_rollout(rows, rows, column(*rewards), column(*terminated), None, **more)


def returns(episode):
    return {agent: life.payments.total() for agent, life in ChunkView(episode).agents.items()}


def test_a_team_reward_goes_to_each_living_agent():
    (episode,) = pair([1, 2, 4], [(1, 0), (0, 0), (0, 1)])
    assert (returns(episode), episode.is_terminated) == ({"a": 1, "b": 7}, True)
    assert episode.violations == []


def test_a_reward_after_death_is_set_aside_and_reported():
    (episode,) = pair([(1, 1), (5, 1), (6, 1)], [(1, 0), (1, 0), (1, 1)])
    assert returns(episode) == {"a": 1, "b": 3}
    (found,) = episode.violations
    assert (found.code, found.agent_id, found.env_t) == ("after-done", "a", 2)
    assert found.data["reward"].tolist() == [5, 6]
    assert [finding.code for finding in epviz.check(episode)] == ["after-done"]


def test_done_cuts_off_the_agents_that_have_no_flag():
    first, second = pair([1, 1, 1], [(0, 0), (1, 0), (0, 0)], done=[0, 1, 0])
    ends = {agent: life.end[:3] for agent, life in ChunkView(first).agents.items()}
    assert (ends, len(second)) == ({"a": (2, True, False), "b": (2, False, True)}, 1)


def test_a_flag_that_stays_up_joins_an_agent_to_its_successor():
    flags, active = [(1, 0), (1, 0), (1, 1)], [(1, 0), (0, 1), (0, 1)]
    assert list(map(len, pair([0, 0, 1], flags, active=active))) == [3]


def test_actions_hang_at_the_end_only_if_their_agents_take_turns():
    (turns,) = pair([(0, 0), (1, 2), (4, 8)], [0] * 3, active=[(1, 0), (0, 1), (1, 0)])
    assert {agent: held[:2] for agent, held in turns.hanging_end.items()} == {
        "a": (4, 4),
        "b": (3, 10),
    }
    assert turns.env_t_to_agent_t["b"].data == ["S", 0, "S", "S"]
    (together,) = pair([1, 1, 1], [0] * 3, active=[(1, 1)] * 3)
    assert (together.agent_steps(), dict(together.hanging_end)) == (6, {})


def test_a_lone_agent_that_waits_gets_two_clocks_and_padding_is_left_out():
    (waits,) = lone([1, 2, 4], [0, 0, 1], active=column(1, 0, 1))
    assert waits.get_rewards(env_steps=False)["agent"].tolist() == [3, 4]
    (padded,) = lone([0, 1, 2, 0], [0] * 4, active=column(0, 1, 1, 0))
    assert padded.get_observations().tolist() == [1, 2, 2]


def test_a_reset_row_with_a_reward_or_a_flag_is_kept_as_a_violation():
    first, second = lone([1, 7, 1, 0], [1, 1, 1, 0], "next-step")
    (found,) = first.violations
    assert (found.code, found.data["reward"], found.data["terminated"]) == ("autoreset", 7, True)
    assert (len(second), second.is_done, second.violations) == (1, True, [])


def test_what_came_before_the_rollout_can_be_told():
    (episode,) = lone([0, 1, 1], [0] * 3, "next-step", done_before=[True])
    assert (len(episode), place_of(episode).start_seen) == (2, True)
    assert place_of(lone([1], [0], starts=True)[0]).start_seen
    early, late = lone([1] * 4, [0] * 4, starts=column(0, 0, 1, 0))
    assert (early.get_observations().tolist(), early.is_done) == ([0, 1, 1], False)
    assert [place_of(one).start_seen for one in (early, late)] == [False, True]


class Foreign:
    """An array that only numpy's protocol can read, as JAX's are."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def nested(kind=lambda array: array):
    rng = np.random.default_rng(1)
    seen = {"b": rng.random((7, 2, 2, 3)), "a": (rng.integers(0, 5, (7, 2, 2)),)}
    flags = np.zeros((6, 2, 1), np.float32)
    flags[2, 0] = flags[4, 1] = 1
    data = seen, rng.integers(0, 3, (6, 2, 2)), rng.random((6, 2, 2, 1))
    outputs = {"vf_preds": rng.random((6, 2, 2))}
    episodes = epviz.from_rollout(
        *map_leaves(kind, data),
        flags,
        np.zeros((6, 2), int),
        autoreset="same-step",
        agents=["x", "y"],
        outputs=map_leaves(kind, outputs),
        modules={"x": "left"},
        action_space=gym.spaces.Discrete(3),
    )
    return episodes, (*data, outputs)


def payloads(episode):
    episode = episode[:].to_numpy()
    outputs = episode.get_extra_model_outputs("vf_preds")
    return episode.get_observations(), episode.get_actions(), episode.get_rewards(), outputs


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, Foreign, list])
def test_any_array_gives_the_same_episodes_and_is_not_kept(kind):
    episodes, given = nested(kind)
    assert same(episodes[1].get_observations(0)["y"]["b"], given[0]["b"][3, 0, 1])
    map_leaves(lambda array: array.fill(0), given)
    assert same(list(map(payloads, episodes)), list(map(payloads, nested()[0])))
    assert episodes[0].device == (torch.device("cpu") if kind is torch.from_numpy else None)


def test_tensors_stay_on_their_device_and_are_not_read():
    episodes, _ = nested(lambda array: torch.tensor(array, device="meta"))
    assert list(map(len, episodes)) == [3, 3, 5, 1]
    assert episodes[2].get_observations()["x"]["b"].is_meta
    assert epviz.train_batch(episodes)["left"]["rewards"].shape == (12,)


def test_a_pickle_holds_only_its_own_episode():
    seen = torch.zeros(1000, 1, 50)
    done = torch.arange(1000)[:, None] % 10 == 9
    episodes = epviz.from_rollout(seen, seen, seen[..., 0], done, None, autoreset="same-step")
    assert len(pickle.dumps(episodes[0])) < seen.nbytes / 10


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_rest_of_epviz_takes_them(kind, tmp_path):
    episodes, (_, _, rewards, outputs) = nested(kind)
    assert epviz.check(episodes) == []
    steps = epviz.table(episodes, per="step")
    assert steps["reward"].sum() == pytest.approx(rewards.sum())
    assert steps["value"].sum() == pytest.approx(outputs["vf_preds"].sum())
    assert len(epviz.train_batch(episodes)["left"]["actions"]) == 12
    found = epviz.advantages(episodes[0], lambda seen: 0 * seen["b"][:, 0], gamma=1, lambda_=1)
    assert float(found["y"][0]) == pytest.approx(rewards[:3, 0, 1].sum())
    epviz.save(episodes, tmp_path / "rollout.epv")
    for ours, stored in zip(episodes, epviz.load(tmp_path / "rollout.epv"), strict=True):
        assert same(payloads(ours), payloads(stored))
        assert place_of(stored) == place_of(ours[1:]) == place_of(ours) is not None
    assert same(payloads(epviz.concat(episodes[2].split([2]))), payloads(episodes[2]))
    assert episodes[1].cut().env_t_started == 3
    assert len(epviz.show(episodes).table) == 4


def test_changing_one_episode_changes_no_other():
    first, second = lone([1, 1, 1], [0, 0, 0], starts=column(1, 1, 0))
    first.set_rewards(new_data=np.array([9]))
    first.add_env_step(observation=50, action=50, reward=50)
    assert (second.get_observations().tolist(), second.get_return()) == ([1, 2, 2], 2)


def test_text_and_an_empty_rollout():
    words, zeros = column("go", "stop"), np.zeros((2, 1))
    (episode,) = epviz.from_rollout(words, words, zeros, zeros, zeros, autoreset="same-step")
    assert list(episode.get_actions()) == ["go", "stop"]
    assert epviz.from_rollout(*[np.zeros((0, 4))] * 5, autoreset="next-step") == []


def test_infos_and_ids_for_other_readers():
    rows, zeros = column(0, 1, 2), np.zeros((2, 1))
    more = {"autoreset": "same-step", "infos": {"fuel": rows * 2}, "id_prefix": "run"}
    ((chunk, _, _),) = split(rows, *[zeros] * 4, **more, endings_known=False)
    assert chunk.get_infos() == [{"fuel": 0}, {"fuel": 2}, {"fuel": 4}]
    assert (chunk.id_, place_of(chunk).ending_known) == ("run-0-0", False)


Z = np.zeros


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": {"pos": Z((9, 2))}}, "`observations/pos` to start with the axes [T, e"),
        ({"observations": (Z((5, 2)), Z((6, 2)))}, "= [5, 2], got the shape [6, 2]"),
        ({"observations": {}}, "`observations` to hold an array"),
        ({"actions": Z((2, 5))}, "swap the first two axes"),
        ({"actions": None}, "`actions` to be an array, got NoneType"),
        ({"actions": [Z(2), Z(3)]}, "`actions` to be an array, but numpy says"),
        ({"rewards": Z(5)}, "For one env, add an axis"),
        ({"rewards": Z((5, 2, 3))}, "a name in `agents=`"),
        ({"rewards": np.full((5, 2), "1")}, "`rewards` to be an array of numbers"),
        ({"terminated": Z((5, 2, 3))}, "name them with `agents=`"),
        ({"truncated": Z((5, 2)) + 0.99}, "`truncated` to hold only 0 and 1, got 0.99"),
        ({"terminated": torch.zeros(5, 2, device="meta")}, "`terminated` to have values"),
        ({"next_observations": Z((5, 2, 4))}, "shaped like `observations`"),
        ({"outputs": Z((5, 2))}, "`outputs` to be a dict"),
        ({"outputs": {"value": Z((6, 2))}}, "`outputs/value`"),
        ({"agents": ["a", "b"]}, "[T, envs, agents] = [5 or 6, 2, 2], got the shape [5, 2]"),
        ({"agents": ["a", "a"]}, "an id of its own, got ['a']"),
        ({"agents": "ab"}, "a list of ids"),
        ({"autoreset": AutoresetMode.DISABLED}, "as when the loop resets the envs itself"),
    ],
)
def test_an_error_names_the_argument(change, message):
    names = "observations", "actions", "rewards", "terminated", "truncated"
    given = dict.fromkeys(names, Z((5, 2))) | {"autoreset": "same-step"} | change
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        epviz.from_rollout(**given)
