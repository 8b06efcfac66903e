"""What users' programs and stored objects may rely on.

`data/api.txt` lists the public surface. A line there may gain optional arguments, but it never
goes. After adding to the surface, rewrite the list with `python -m tests.test_api`.
"""

import dis
import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import typer.main

import epviz
from epviz import cli, course
from epviz.checks.agent_step import AgentStep
from epviz.checks.checking import Findings
from epviz.checks.differences import Difference
from epviz.debugger.live_widget import LiveDebugger
from epviz.debugger.widget import Debugger
from epviz.engine import Hanging, Violation
from epviz.engine.episode import _as_subclass
from epviz.envs.examples import Rescue
from epviz.io.catalog import Loaded
from epviz.live.breakpoints import Halt
from epviz.rllib.capturing import Capture, _on_sample_end
from epviz.rllib.replaying import Replay
from epviz.testing import assert_episodes_equal
from epviz.views.draft import Block, Cell, Draft, TrainBatch
from epviz.views.inputs import Element, InputDict, MissingHistory
from epviz.wrappers.scribes import Capturing
from tests.engine.support import scenario

DATA = Path(__file__).parent / "data"
MODULES = [epviz, epviz.rllib, epviz.testing, epviz.sources, epviz.envs.examples, course]
# Users get these from public functions, and use their attributes. They never import or build them.
RESULTS = [
    *(Hanging, Violation, Loaded, InputDict, Element, MissingHistory, TrainBatch, Cell),
    *(Draft, Block, Difference, Replay, Debugger, course.playground.Sandbox, LiveDebugger, Halt),
    *(Findings, AgentStep, Capturing),
]


def call(name, function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    parameters = [p for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(parameters)}"


def members(prefix, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("epviz")]
    is_widget = hasattr(kind, "add_class")
    ours = ours[:1] if is_widget else ours
    names = {n for base in ours for n in (*vars(base), *inspect.get_annotations(base))}
    if inspect.isfunction(kind.__init__) and not is_widget:
        steps = dis.get_instructions(kind.__init__)
        names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        line = call(f"{prefix}.{name}", member) if callable(member) else f"{prefix}.{name}"
        yield line, member


def surface():
    """Each public name as a line, with the thing itself."""
    for module in MODULES:
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = isinstance(thing, type) and issubclass(thing, Exception)
            is_result = thing is epviz.Finding
            yield path if is_error or is_result else call(path, thing), thing
            if isinstance(thing, type):
                yield from members(path, thing)
    for kind in RESULTS:
        yield from members(kind.__name__, kind)
    for name, command in typer.main.get_command(cli.app).commands.items():
        flags = [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
        yield " ".join(["epviz", name, *flags]), command.callback


def test_the_surface_is_the_one_that_is_listed():
    assert [line for line, _ in surface()] == (DATA / "api.txt").read_text().splitlines()


def test_all_of_it_has_help():
    explained = (thing for thing in surface() if callable(thing[1]) or type(thing[1]) is property)
    assert [line for line, thing in explained if not inspect.getdoc(thing)] == []


def test_the_manual_names_all_of_it():
    manual = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", manual))))
    assert {name for module in MODULES for name in module.__all__} - words == set()


def test_completion_offers_only_what_is_public():
    offered = {name for name in dir(epviz) if not name.startswith("_")}
    assert offered == {*epviz.__all__, "course", "envs", "rllib", "sources", "testing"}


def objects():
    """What ends up in users' own pickles: in their models, results and RLlib checkpoints."""
    policy = {"stack": epviz.ViewRequirement("obs", shift="-2:0", fill=0)}
    lost = scenario("turns")
    return {
        "views": epviz.merge_view_requirements(policy),
        "findings": epviz.check([lost[:2], lost[2:]]),
        "differences": epviz.diff(lost[:2], lost[:3]),
        "hanging": dict(scenario("nap")[:2].hanging_end),
        "violations": scenario("paid_after_death", add="_record_step").violations,
        "buffer": epviz.InfiniteLookbackBuffer([1, 2, 3], lookback=1),
        "capture": [Capture("runs/capture", 1, False, None), _on_sample_end],
        "subclass": _as_subclass,
    }


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((DATA / "version-1-objects.pkl").read_bytes())


@pytest.mark.parametrize(
    "name", ["views", "differences", "hanging", "buffer", "capture", "subclass"]
)
def test_pickled_objects_of_the_first_release_open(stored, name):
    assert stored[name] == objects()[name]
    assert stored[name]


def test_pickled_findings_violations_and_views_still_work(stored):
    assert "lost-transition in episode turns, env step 1" in str(stored["findings"][0])
    assert [(v.code, v.env_t) for v in stored["violations"]] == [("after-done", 2)]
    inputs = epviz.input_dict(scenario("turns"), stored["views"], agent_id="x", env_t=2)
    np.testing.assert_array_equal(inputs["stack"], [[0, 0, 2]])


def results():
    """What users keep of a debugging session. The sample was written by commit c237436."""
    mission = epviz.record(Rescue(), seed=183, agent_to_module_mapping_fn=Rescue.module_for)[0]
    alone = epviz.SingleAgentEpisode("alone")
    alone.add_env_reset(0)
    for t in (1, 2, 3):
        alone.add_env_step(t, 10 * t, t / 2, extra_model_outputs={"vf": -t}, terminated=t == 3)
    stack = {"stack": epviz.ViewRequirement("obs/pos", shift="-3:0")}
    return {
        "episode": alone,
        "outputs": alone.extra_model_outputs,
        "inputs": epviz.input_dict(mission.split([8])[1], stack, agent_id="carrier", env_t=9),
        "error": epviz.LoadError("runs/a.epv", "it is empty."),
        "replay": epviz.rllib.what_if(scenario("turns"), fragment_length=2),
    }


def test_pickled_results_of_the_first_release_open():
    old, new = pickle.loads((DATA / "version-1-results.pkl").read_bytes()), results()
    assert_episodes_equal(old["episode"], new["episode"])
    assert (old["episode"].get_return(), old["episode"][1:].get_actions()) == (3, [20, 30])
    assert old["outputs"]["vf"].get() == [-1, -2, -3]
    np.testing.assert_array_equal(old["inputs"]["stack"], new["inputs"]["stack"])
    assert old["inputs"].elements == new["inputs"].elements
    assert old["inputs"].origins["stack"] == ["missing", "missing", "recorded", "recorded"]
    assert [missing.lookback for missing in old["inputs"].missing] == [8]
    assert str(old["error"]) == "Cannot read runs/a.epv: it is empty."
    assert_episodes_equal(old["replay"].chunks, new["replay"].chunks)
    assert [finding.code for finding in old["replay"].findings] == ["stale-hanging"]


if __name__ == "__main__":
    (DATA / "api.txt").write_text("".join(f"{line}\n" for line, _ in surface()))
