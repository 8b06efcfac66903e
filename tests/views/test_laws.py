"""Input dicts and train batches against the naive model, for any script, chunking and backend."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import pytest
import tree
from hypothesis import given, settings
from hypothesis import strategies as st

from epviz import SingleAgentEpisode, input_dict, train_batch
from tests.scripts import BACKENDS, Ledger, play, play_chunks, scripts, single_agent_scripts
from tests.views.model import Chunk, at_offsets, built, like, places, row_of, view_sets

backends = pytest.mark.parametrize("backend", BACKENDS)
PLACES = {"lists": "numpy", "tensors": "cpu"}


class Case(NamedTuple):
    script: Any
    views: dict
    cuts: list
    lookback: int

    def chunks(self, backend, live=True):
        options = {"agent_to_module_mapping_fn": module_for}
        if live:
            options.update(cuts=self.cuts, lookback=self.lookback)
            return play_chunks(self.script, backend=backend, **options)
        return play(self.script, backend=backend, **options).split(self.cuts, self.lookback)

    def models(self):
        """`(index of the chunk, model)` for each agent of each chunk."""
        ledger = Ledger(self.script)
        for index, edges in enumerate(pairwise([0, *self.cuts, len(self.script)])):
            for agent in self.script.agents:
                yield index, Chunk(ledger, agent, *edges, self.lookback)


def module_for(agent, episode=None):
    return "text" if isinstance(agent, str) else "other"


@st.composite
def cases(draw, source=scripts(min_steps=4, max_steps=9, max_agents=3)):  # noqa: B008
    script = draw(source)
    keys = draw(st.sampled_from([("vf", "state"), ()]))
    script = replace(script, extra_keys=dict.fromkeys(script.agents, keys))
    cuts = [t for t in range(1, len(script)) if draw(st.integers(0, 2)) == 1]
    return Case(script, draw(view_sets(script)), cuts, draw(st.integers(0, 3)))


def check(inputs, model, views, agent_t, acting):
    views = {key: view for key, view in views.items() if view.acts or not acting}
    assert list(inputs) == list(views)
    lost = {}
    for key, view in views.items():
        values, origins, lost[key] = model.row(view, agent_t, acting)
        assert (at_offsets(inputs[key], view, 0), inputs.origins[key]) == (values, origins), view
        for element in inputs.elements[key]:
            if element.origin in ("recorded", "lookback", "missing"):
                assert element.agent_t == agent_t + element.offset + (view.column == "new_obs")
                assert element.env_t == model.times[max(element.agent_t, 0)]
    assert {m.key: (m.agent_t, m.lookback, m.least) for m in inputs.missing} == {
        key: (k, model.start - model.times[k], True) for key, k in lost.items() if k is not None
    }


@backends
@settings(max_examples=50)
@given(cases(), st.booleans())
def test_input_dicts_match_the_model(backend, case, live):
    chunks, views = case.chunks(backend, live), built(case.views, case.script)
    for index, model in case.models():
        for k in model.held:
            where = {"agent_id": model.agent, "env_t": model.times[k]}
            inputs = input_dict(chunks[index], views, **where)
            check(inputs, model, case.views, k, acting=True)
            assert places(inputs) <= {PLACES.get(backend, backend)}
        for step in model.own:
            where = {"agent_id": model.agent, "env_t": step.env_t}
            inputs = input_dict(chunks[index], views, training=True, **where)
            check(inputs, model, case.views, step.agent_t, acting=False)


@settings(max_examples=25)
@given(cases(single_agent_scripts(min_steps=3)))
def test_single_agent_episodes_match_the_model(case):
    chunks = play_chunks(case.script, SingleAgentEpisode, cuts=case.cuts, lookback=case.lookback)
    for index, model in case.models():
        for k in model.held:
            inputs = input_dict(chunks[index], built(case.views, case.script), env_t=model.times[k])
            check(inputs, model, case.views, k, acting=True)


@settings(max_examples=60)
@given(cases())
def test_acting_sees_no_future_and_agrees_with_training(case):
    views, whole = built(case.views, case.script), play(case.script)
    for env_t in range(len(case.script) + 1):
        then = play(case.script, stop=env_t)
        for agent, seen in Ledger(case.script).seen.items():
            if env_t not in seen:
                continue
            where = {"agent_id": agent, "env_t": env_t}
            acting = input_dict(whole, views, **where)
            assert row_of(acting, 0) == row_of(input_dict(then, views, agent_id=agent), 0)
            if env_t < max(seen):
                training = input_dict(whole, views, training=True, **where)
                for key, origins in acting.origins.items():
                    if "not known yet" not in origins:
                        assert row_of(acting[key], 0) == row_of(training[key], 0)


@settings(max_examples=60)
@given(cases())
def test_the_advised_lookback_is_enough_and_the_least(case):
    views, whole = built(case.views, case.script), play(case.script)
    for cut in case.cuts:

        def lost(lookback, cut=cut):
            chunk = whole.split([cut], lookback)[1]
            return {(m.key, m.agent_id): m.lookback for m in train_batch(chunk, views).missing}

        for view, lookback in lost(0).items():
            assert view not in lost(lookback)
            assert view in lost(lookback - 1)


@backends
@settings(max_examples=40)
@given(cases(), st.sampled_from([None, 2, 3, 1]))
def test_train_batches_match_the_model(backend, case, length):
    batch = train_batch(case.chunks(backend), built(case.views, case.script), max_seq_len=length)
    expected = {(i, m.agent, s.agent_t): (m, s) for i, m in case.models() for s in m.own}
    lost = set()
    for module, columns in batch.items():
        assert places(columns) == {PLACES.get(backend, backend)}
        cells, count = [], len(columns["rewards"])
        assert {len(leaf) for leaf in tree.flatten(columns)} == {count}
        for row in range(count):
            for t in range(length or 1):
                index, cell = (row, t) if length else (row,), batch.cell(module, row, t)
                got = row_of({k: v for k, v in columns.items() if k != "seq_lens"}, *index)
                if length:
                    assert got["loss_mask"] == (cell is not None) == (t < columns["seq_lens"][row])
                if cell is None:
                    assert got == like(got, 0)
                    continue
                cells.append((cell.episode_index, cell.agent_id, cell.agent_t))
                model, step = expected.pop(cells[-1])
                assert (cell.env_t, module_for(cell.agent_id)) == (step.env_t, module)
                assert (got["obs"], got["new_obs"]) == (step.observation, step.next_observation)
                assert (got["actions"], got["rewards"]) == (step.action, step.reward)
                assert {key: got[key] for key in step.extras} == step.extras
                for flag in ("terminateds", "truncateds"):
                    assert got[flag] == model._recorded(flag, step.agent_t, model.stop)
                for key, view in case.views.items():
                    values, _, oldest = model.row(view, step.agent_t, acting=False)
                    assert at_offsets(columns[key], view, *index) == values
                    lost |= set() if oldest is None else {(key, model.agent, model.start)}
        blocks = list(dict.fromkeys(cell[:2] for cell in cells))
        assert cells == sorted(cells, key=lambda c: (c[0], blocks.index(c[:2]), c[2]))
    assert not expected
    assert {(m.key, m.agent_id, m.env_t_started) for m in batch.missing} == lost


@settings(max_examples=30)
@given(cases(), st.sampled_from([None, 2]))
def test_nothing_is_read_on_the_host(case, length):
    """Meta tensors have no values, so that reading one raises."""
    views = built(case.views, case.script)

    def layout(backend):
        chunks = case.chunks(backend)
        found = list(train_batch(chunks, views, max_seq_len=length).values())
        for index, model in case.models():
            if model.held:
                found.append(dict(input_dict(chunks[index], views, agent_id=model.agent)))
        assert set().union(*map(places, found)) <= {backend}
        return tree.map_structure(lambda leaf: (leaf.shape, leaf.dtype), found)

    assert layout("meta") == layout("cpu")
