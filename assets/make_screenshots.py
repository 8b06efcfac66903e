"""Remakes the pictures in this folder, in a real JupyterLab.

Run it from the repository's root, with the development dependencies installed:

    python -m assets.make_screenshots
"""

import tempfile
from pathlib import Path

from playwright.sync_api import expect
from ray.rllib.algorithms.ppo import PPOConfig

import epviz.rllib
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import View, lay_out
from epviz.drawing.theme import DARK, LIGHT
from epviz.report.svg import svg_of
from epviz.rllib.capturing.positions import Position
from notebooks.make_capture import Nim
from tests.browser.lab import DebuggerView, Lab, jupyterlab
from tests.engine.support import scenario
from tests.rllib.training import built, sync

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
d.views = None
d.chunks = captured("run")
d.cursor = ("o", 1)"""
VIEWS = """\
d.views = {
    "obs/hp": epviz.ViewRequirement(),
    "pos_stack": epviz.ViewRequirement("obs/pos", shift="-3:0"),
    "prev_rewards": epviz.ViewRequirement("rewards", shift=-1),
}"""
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
d = epviz.debug(env(render_mode="rgb_array"), Opponent(), seed=0, action_names=names)
d.play_as, d.breakpoints = "player_0", ["reward", "masked-action"]
d"""


def shoot(view: DebuggerView, name: str) -> None:
    view.page.wait_for_timeout(500)
    box = view.root.bounding_box()
    clip = {
        "x": box["x"] - 6,
        "y": box["y"] - 2,
        "width": box["width"] + 12,
        "height": box["height"] + 4,
    }
    view.page.screenshot(path=Path(__file__).parent / f"{name}.png", clip=clip)


def draw_concepts() -> None:
    nap = scenario("nap")
    for name, chunks in (("clocks", [nap]), ("slice", [nap[1:3]]), ("cut", nap.split([2]))):
        lanes = Lanes(chunks)
        figure = figure_of(lanes, lay_out(lanes, View(lanes.start, lanes.stop, width=900)))
        (Path(__file__).parent / f"concept-{name}.svg").write_text(svg_of(figure), "utf-8")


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


def shoot_run(lab: Lab) -> None:
    cell = 'import epviz\n\nd = epviz.show("runs/capture")\nd'
    notebook = lab.open(cell, width=1400, height=1800, scale=1.5)
    view = notebook.run_screen()
    view.button("worst").click()
    expect(view.root).to_contain_text("the lowest return")
    view.page.mouse.move(0, 0)
    view.page.evaluate("document.activeElement.blur()")
    for theme, ink in (("dark", DARK.muted), ("light", LIGHT.muted)):
        notebook.set_theme(theme)
        rgb = f"rgb{tuple(bytes.fromhex(ink[1:]))}"
        expect(view.root.locator(".xtick text").last).to_have_css("fill", rgb)
        shoot(view, f"run-{theme}")
    notebook.close()


def shoot_policy(lab: Lab) -> None:
    notebook = lab.open(POLICY, width=1400, height=1400, scale=1.5)
    view = notebook.debugger()
    view.tab("Policy")
    expect(view.panel).to_contain_text("What this step taught")
    view.page.mouse.move(0, 0)
    shoot(view, "policy")
    notebook.close()


def shoot_live(lab: Lab) -> None:
    notebook = lab.open(LIVE, width=1400, height=1500, scale=1.5)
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
    view.page.mouse.move(0, 0)
    view.page.evaluate("document.activeElement.blur()")
    shoot(view, "live")
    notebook.close()


def main() -> None:
    draw_concepts()
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as lab:
        train(lab.folder / "runs" / "capture")
        shoot_run(lab)
        shoot_policy(lab)
        shoot_live(lab)
        notebook = lab.open(CELL, width=1400, height=1300, scale=1.5)
        view = notebook.debugger()
        notebook.run(CUT)
        expect(view.plot).to_contain_text("chunk 2")
        view.click("carrier", OBSERVES_AT, chunk=1)
        expect(view.panel).to_contain_text(f"carrier at env step {OBSERVES_AT}")
        view.page.mouse.move(0, 0)
        view.page.evaluate("document.activeElement.blur()")
        title = view.plot.locator(".annotation-text", has_text="chunk 1")
        for theme, ink in (("dark", "rgb(230, 232, 235)"), ("light", "rgb(31, 35, 40)")):
            notebook.set_theme(theme)
            expect(title).to_have_css("fill", ink)
            view.settle()
            shoot(view, f"debugger-{theme}")
        notebook.run(VIEWS)
        view.tab("Model input")
        expect(view.panel).to_contain_text("no longer holds")
        shoot(view, "model-input")
        notebook.run(CAPTURE)
        view.button("1 finding").click()
        expect(view.panel).to_contain_text("lost-transition", timeout=90_000)
        view.page.mouse.move(0, 0)
        shoot(view, "findings")
        notebook.close()


if __name__ == "__main__":
    main()
