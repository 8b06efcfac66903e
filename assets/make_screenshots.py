"""Remakes the pictures in this folder, in a real JupyterLab.

Run it from the repository's root, with the development dependencies installed:

    python -m assets.make_screenshots [SCENE ...]

A guide's picture is made by running the guide's own example.
"""

import io
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect
from ray.rllib.algorithms.ppo import PPOConfig

import epviz.rllib
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import View, lay_out
from epviz.report.svg import svg_of
from epviz.rllib.capturing.positions import Position
from notebooks.make_capture import Nim
from tests.browser.lab import DebuggerView, Lab, Notebook, jupyterlab
from tests.engine.support import scenario
from tests.rllib.training import built, sync
from tests.test_docs import examples_in

ASSETS = Path(__file__).parent

CELL = """\
import epviz
from epviz.envs.examples import Rescue

modules = Rescue.module_for
missions = epviz.record(Rescue(), episodes=8, seed=181, agent_to_module_mapping_fn=modules)
d = epviz.show(missions)
d"""

# In this mission, two agents wait at step 7, and one of them has been paid meanwhile.
CUT = "d.episode = 2; d.cursor = ('scout', 7); d.cut()"
OBSERVES_AT = 9
CAPTURE = """\
from tests.debugger.test_files import captured
d.chunks = captured("run")
d.cursor = ("o", 1)"""
POLICY = """\
import epviz

d = epviz.show("runs/capture", action_names=["take 1", "take 2"])
d.where = "errors > 0 and length >= 6"
d.episode = int(d.table.index[0])
d.cursor = (d.findings[0].agent_id, 1)
d"""

LIVE = """\
import epviz
from epviz.course.sparring import Opponent
from pettingzoo.classic.connect_four.connect_four import env

names = [f"col {column}" for column in range(7)]
game = env(render_mode="rgb_array")
d = epviz.debug(game, Opponent(), seed=0, play_as="player_0", action_names=names)
d.breakpoints = ["reward", "masked-action"]
d"""

CHECK = '!epviz check run.epv --no-progress; echo "Exit status: $?"'


def save(png: bytes, name: str) -> None:
    """With a palette, a screenshot takes a third of the space."""
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    small = picture.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE)
    small.save(ASSETS / f"{name}.png", optimize=True)


def shoot(view: DebuggerView, name: str) -> None:
    view.page.mouse.move(0, 0)
    view.page.evaluate("document.activeElement.blur()")
    view.page.wait_for_timeout(1000)
    box = view.root.bounding_box()
    clip = {
        "x": box["x"] - 6,
        "y": box["y"],
        "width": box["width"] + 12,
        "height": box["height"] + 2,
    }
    save(view.page.screenshot(clip=clip), name)


def example_of(guide: str) -> str:
    """The code that a guide has before its picture."""
    text = (ASSETS.parent / "docs" / "guides" / f"{guide}.md").read_text("utf-8")
    return "\n".join(examples_in(text[: text.index("\n![")]))


@contextmanager
def opened(lab: Lab, cell: str) -> Iterator[Notebook]:
    notebook = lab.open(cell, width=1400, height=2800, scale=1.5)
    notebook.page.locator(".epviz").first.wait_for(timeout=180_000)
    yield notebook
    notebook.close()


def draw_concepts() -> None:
    nap = scenario("nap")
    for name, chunks in (("clocks", [nap]), ("slice", [nap[1:3]]), ("cut", nap.split([2]))):
        lanes = Lanes(chunks)
        figure = figure_of(lanes, lay_out(lanes, View(lanes.start, lanes.stop, width=900)))
        (ASSETS / f"concept-{name}.svg").write_text(svg_of(figure), "utf-8")


def train(folder: Path) -> None:
    """PPO on the course's faulty game. The runner and the Learner are built with no cluster."""
    config = (
        PPOConfig()
        .environment(Nim)
        .training(lr=0.003)
        .multi_agent(policies={"red", "blue"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        .rl_module(model_config={"fcnet_hiddens": [32, 32]})
        .debugging(seed=0)
    )
    runner, learner = built(epviz.rllib.capture(config, folder))
    for iteration in range(1, 41):
        # An algorithm tells its runners this.
        runner._epviz_position = Position(iteration=iteration)
        chunks = [chunk for _ in range(10) for chunk in runner.sample(num_timesteps=20)]
        clock = {"num_env_steps_sampled_lifetime": 200 * iteration}
        learner.update(episodes=chunks, timesteps=clock, num_epochs=3, minibatch_size=64)
        sync(runner, learner)
    runner.stop()


def trained(lab: Lab) -> Lab:
    """The lab, with `train`'s capture in its folder."""
    if not (folder := lab.folder / "runs" / "capture").exists():
        train(folder)
    return lab


def shoot_run(lab: Lab) -> None:
    with opened(trained(lab), 'import epviz\n\nepviz.show("runs/capture")') as notebook:
        view = notebook.run_screen()
        view.button("worst").click()
        expect(view.root).to_contain_text("the lowest return")
        shoot(view, "run-light")


def shoot_policy(lab: Lab) -> None:
    with opened(trained(lab), POLICY) as notebook:
        view = notebook.debugger()
        view.tab("Policy")
        expect(view.panel).to_contain_text("What this step taught")
        shoot(view, "policy")


def shoot_live(lab: Lab) -> None:
    with opened(lab, LIVE) as notebook:
        view = notebook.debugger()

        def play(column: int, env_t: int) -> None:
            view.button(f"col {column}").click()
            expect(view.root).to_contain_text(f"env step {env_t} ·")

        for turn, column in enumerate((0, 6, 0, 6), 1):
            play(column, 2 * turn)
        view.click("player_0", 4)
        notebook.wait_for("d.cursor", ("player_0", 4))
        view.button("Rewind to cursor").click()
        expect(view.plot).to_contain_text("old line")
        play(3, 6)
        view.tab("Policy")
        expect(view.panel).to_contain_text("about to act")
        shoot(view, "live")


def shoot_debugger(lab: Lab) -> None:
    with opened(lab, CELL) as notebook:
        view = notebook.debugger()
        notebook.run(CUT)
        expect(view.plot).to_contain_text("chunk 2")
        view.click("carrier", OBSERVES_AT, chunk=1)
        expect(view.panel).to_contain_text(f"carrier at env step {OBSERVES_AT}")
        shoot(view, "debugger-light")
        notebook.run(CAPTURE)
        view.button("1 finding").click()
        expect(view.panel).to_contain_text("lost-transition", timeout=90_000)
        shoot(view, "findings")


def shoot_flat_run(lab: Lab) -> None:
    with opened(lab, example_of("run-does-not-learn")) as notebook:
        view = notebook.run_screen()
        expect(view.root).to_contain_text("constant-observation")
        shoot(view, "guide-run")
        view.button("show").click()
        view.tab("Step")
        expect(view.panel).to_contain_text("[0.0, 0.0, 0.0, 0.0]")


def shoot_lost_reward(lab: Lab) -> None:
    with opened(lab, example_of("lost-reward")) as notebook:
        view = notebook.run_screen()
        view.button("show").first.click()
        expect(view.plot).to_contain_text("chunk 2")
        view.tab("Findings")
        expect(view.panel).to_contain_text("was waiting at the cut at env step 3")
        view.tab("Rewards")
        expect(view.panel).to_contain_text("handed on")
        shoot(view, "guide-reward")


def shoot_model_input(lab: Lab) -> None:
    with opened(lab, example_of("what-the-model-saw")) as notebook:
        view = notebook.debugger()
        view.tab("Model input")
        expect(view.panel).to_contain_text("no longer holds")
        shoot(view, "model-input")


def shoot_game(lab: Lab) -> None:
    with opened(lab, example_of("step-through-a-game")) as notebook:
        view = notebook.debugger()
        shoot(view, "guide-game")
        view.button("Rewind to cursor").click()
        view.button("col 2").click()
        expect(view.plot).to_contain_text("old line")
        notebook.wait_for("d.next_actions == {'player_1': 3}", True)


def shoot_data(lab: Lab) -> None:
    with opened(lab, example_of("bring-your-data")) as notebook:
        shoot(notebook.run_screen(), "guide-data")


def shoot_ci(lab: Lab) -> None:
    notebook = lab.open(example_of("check-in-ci"), CHECK, width=1100, scale=1.5)
    cell = notebook.page.locator(".jp-CodeCell").nth(1)
    expect(cell).to_contain_text("Exit status: 1", timeout=180_000)
    notebook.page.evaluate("window.jupyterapp.shell.currentWidget.content.activeCellIndex = 0")
    save(cell.screenshot(), "guide-ci")
    notebook.close()


SCENES = {
    "ci": shoot_ci,
    "flat-run": shoot_flat_run,
    "lost-reward": shoot_lost_reward,
    "model-input": shoot_model_input,
    "game": shoot_game,
    "data": shoot_data,
    "debugger": shoot_debugger,
    "live": shoot_live,
    "run": shoot_run,
    "policy": shoot_policy,
}


def main() -> None:
    # A cell calls the `epviz` command, also where the virtual environment is not activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    draw_concepts()
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as lab:
        for name in sys.argv[1:] or SCENES:
            SCENES[name](lab)


if __name__ == "__main__":
    main()
