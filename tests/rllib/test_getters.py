"""The getters and setters against the installed RLlib's, across their options."""

import inspect
import itertools

import numpy as np
import pytest
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as RLlibSingle
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer as RLlibBuffer

import epviz
from tests.rllib import games
from tests.rllib.games import KINDS, PATTERNS, both, game, outcome, plain, time_maps

INTS = [0, 2, -1, -2, -4, 30, -30]
LISTS = [[0, 1], [-1, 0, -2], [1, 30]]
SLICES = [slice(*s) for s in [(None,), (1, 4), (-3, None), (-1,), (-2, 2), (2, 16), (-14, -1)]]
INDICES = [None, *INTS, *LISTS, *SLICES]
FIELDS = ["observations", "infos", "actions", "rewards", "extra_model_outputs"]


def queries(field):
    one_hot = [False, True] if field in ("observations", "actions") else [False]
    for indices, back, fill, hot in itertools.product(INDICES, [False, True], [None, 0], one_hot):
        yield {
            "indices": indices,
            "neg_index_as_lookback": back,
            "fill": fill,
            **({"one_hot_discrete": True} if hot else {}),
            **({"key": "logp"} if field == "extra_model_outputs" else {}),
        }


def reaches_before(query, lookback):
    indices = query["indices"]
    ints = indices if isinstance(indices, list) else [indices] if isinstance(indices, int) else []
    return query["neg_index_as_lookback"] and any(index < -lookback for index in ints)


def assert_same(ours, theirs, field, query):
    name = f"get_{field}" if field else "get"
    got, want = (outcome(lambda e=e: getattr(e, name)(**query)) for e in (ours, theirs))
    if query.get("one_hot_discrete") and isinstance(want, tuple) and "[]" in str(want[0]):
        got, want = got[0], want[0]  # RLlib does not one-hot an empty batch, so only shapes differ.
    assert got == want, (field, query)


def packed(pair, as_numpy):
    return [episode.to_numpy() if as_numpy else episode for episode in pair]


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_getters_by_env_steps(pattern, done, as_numpy):
    ours, theirs = packed(both(game(pattern, 1, nested=done, done=done)), as_numpy)
    for field, return_list in itertools.product(FIELDS, [False, True]):
        for query in queries(field):
            filled = query["fill"] is not None
            if return_list and isinstance(query["indices"], int):
                continue  # See test_getter_options_that_rllib_fails_on.
            if field == "extra_model_outputs" and filled and not return_list:
                continue  # Likewise.
            if field == "infos" and filled and as_numpy and not return_list:
                continue  # Likewise.
            assert_same(ours, theirs, field, {**query, "return_list": return_list})


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("cut_at", [(), (4,)])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_getters_by_agent_steps(pattern, cut_at, as_numpy):
    script = game(pattern, 1, nested=bool(cut_at))
    ours, theirs = packed(both(script, cut_at=cut_at, lookback=2), as_numpy)
    lookbacks = {a: view.observations.lookback for a, view in theirs.agent_episodes.items()}
    for field in FIELDS:
        for query in queries(field):
            for agent, lookback in lookbacks.items():
                if not reaches_before(query, lookback):  # See test_index_before_the_lookback.
                    assert_same(
                        ours.agent_episodes[agent], theirs.agent_episodes[agent], field, query
                    )
            if field != "extra_model_outputs" and not reaches_before(
                query, min(lookbacks.values())
            ):
                assert_same(ours, theirs, field, {**query, "env_steps": False})


@pytest.mark.parametrize("pattern", PATTERNS)
def test_hanging_values_are_reached_by_agent_steps(pattern):
    ours, theirs = both(game(pattern, 2, done=False))
    for field, indices in itertools.product(["actions", "rewards"], [None, -1, 0, [0, -1], 30]):
        assert_same(ours, theirs, field, {"indices": indices, "env_steps": False})


@pytest.mark.parametrize("lookback", [1, 2, 4])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_cut_chunk_reads_the_same(pattern, lookback):
    ours, theirs = both(game(pattern, 1, done=False), cut_at=(4,), lookback=lookback)
    assert time_maps(ours) == time_maps(theirs)
    assert ours.agent_t_started == theirs.agent_t_started
    assert ours._hanging_actions_end == theirs._hanging_actions_end
    assert ours._hanging_extra_model_outputs_end == theirs._hanging_extra_model_outputs_end
    for field in ("observations", "infos"):
        for query in queries(field):
            assert_same(ours, theirs, field, query)


@pytest.mark.parametrize("agent_ids", ["a", ["a", "c"], ("b",), {"c"}, [], "nobody"])
def test_agent_ids(agent_ids):
    ours, theirs = both(game("sparse", 3))
    for field in FIELDS[:4]:
        assert_same(ours, theirs, field, {"agent_ids": agent_ids})


@pytest.mark.parametrize("pattern", PATTERNS)
def test_counters_after_every_step(pattern):
    script = game(pattern, 4)
    pair = [games.start(kind, script) for kind in KINDS]
    methods = ["get_agents_to_act", "get_agents_that_stepped", "get_terminateds", "get_truncateds"]
    methods += ["agent_steps", "env_steps", "get_return", "__len__"]
    for step in script["steps"]:
        for episode in pair:
            episode.add_env_step(**step)
        got, want = (
            [getattr(e, name)() for name in methods]
            + [e.agent_ids, e.env_t, e.is_done, e.is_reset, time_maps(e), e.module_for("a")]
            + [e.get_return(True), e.get_extra_model_outputs(indices=-1), e.get_observations(-1)]
            for e in pair
        )
        assert got == want


@pytest.mark.parametrize("lookback", [0, 2, "auto"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_list_constructor(pattern, lookback):
    script = game(pattern, 5, done=False)
    names = ("actions", "rewards", "extra_model_outputs")
    lists = {name: [step[name] for step in script["steps"]] for name in names}
    lists["observations"] = [script["reset"]] + [step["observations"] for step in script["steps"]]
    ours, theirs = (kind(**lists, len_lookback_buffer=lookback) for kind in KINDS)
    assert (len(ours), ours.get_return()) == (len(theirs), theirs.get_return())
    assert time_maps(ours) == time_maps(theirs)
    assert ours._hanging_actions_end == theirs._hanging_actions_end
    everything = {"indices": slice(-9, None), "neg_index_as_lookback": True}
    for agent, view in theirs.agent_episodes.items():
        for field in FIELDS[:4]:
            assert_same(ours.agent_episodes[agent], view, field, {})
            assert_same(ours.agent_episodes[agent], view, field, everything)


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("at", [0, -1, [0, 2], slice(1, 3), None, 30, slice(0, 1)])
def test_setters(at, as_numpy):
    pair = packed(both(game("simultaneous", 6), cut_at=(4,), lookback=2), as_numpy)
    for field in ("observations", "actions", "rewards", "extra_model_outputs"):
        size = 2 if at is not None else 5 + (field == "observations")
        new = 3 if isinstance(at, int) else np.arange(size) if as_numpy else list(range(size))
        key = {"key": "v"} if field == "extra_model_outputs" else {}

        def set_and_read(episode, field=field, key=key, new=new):
            getattr(episode, f"set_{field}")(new_data={"b": new}, at_indices=at, **key)
            return getattr(episode.agent_episodes["b"], f"get_{field}")(**key)

        got, want = (outcome(lambda e=e: set_and_read(e)) for e in pair)
        assert got == want


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("lookback", [None, 0, 1, 5])
def test_single_agent_slices_cuts_and_batches(lookback, as_numpy):
    pair = [
        kind(
            "E",
            observations=[games.observation(t, not as_numpy) for t in range(9)],
            infos=[{"t": t} for t in range(9)],
            actions=list(range(8)),
            rewards=[t / 2 for t in range(8)],
            extra_model_outputs={"v": [-t for t in range(8)]},
            len_lookback_buffer=2,
            t_started=4,
        )
        for kind in (epviz.SingleAgentEpisode, RLlibSingle)
    ]
    pair = packed(pair, as_numpy)

    def summary(episode):
        data = [plain(getattr(episode, name).data) for name in FIELDS[:4]]
        counters = episode.t_started, episode.t, episode.observations.lookback, episode.get_return()
        return data, counters, len(episode) and plain(episode.get_data_dict())

    for span in (slice(None), slice(1, 4), slice(-2, None), slice(3, -1)):
        got, want = (summary(e.slice(span, len_lookback_buffer=lookback)) for e in pair)
        assert got == want
    if not as_numpy:
        got, want = (summary(episode.cut(lookback or 0)) for episode in pair)
        assert got == want


@pytest.mark.parametrize("finalized", [False, True])
@pytest.mark.parametrize("space", [None, games.FLAT, games.NESTED])
def test_the_lookback_buffer(space, finalized):
    rows = [games.observation(t, space is games.NESTED) for t in range(9)]
    pair = [kind(rows[:6], 2, space) for kind in (epviz.InfiniteLookbackBuffer, RLlibBuffer)]
    for buffer in pair:
        buffer.extend(rows[6:8])
        if finalized:
            buffer.finalize()
        buffer.append(rows[8])
        buffer.pop(3)
        buffer[1] = rows[0]
    for query in queries("observations"):
        if reaches_before(query, 2) or (query.get("one_hot_discrete") and space is None):
            continue
        assert_same(*pair, None, query)
    assert [len(b) for b in pair] == [6, 6]
    restored = [type(b).from_state(other.get_state()) for b, other in (pair, pair[::-1])]
    assert restored[0] == pair[0]
    assert plain(restored[1].data) == plain(pair[1].data)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [KINDS, (epviz.SingleAgentEpisode, RLlibSingle), (epviz.InfiniteLookbackBuffer, RLlibBuffer)],
)
def test_every_public_member_and_argument_is_there(ours, theirs):
    instance = ours()
    for name in ["__init__", *(name for name in dir(theirs()) if not name.startswith("_"))]:
        assert hasattr(instance, name), name
        member = getattr(theirs, name, None)
        if inspect.isfunction(member) and "temporary" not in name:
            got, want = (
                [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
                for f in (getattr(ours, name), member)
            )
            assert got[: len(want)] == want, name
