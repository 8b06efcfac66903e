import base64
import re
import zlib

import numpy as np
import pytest
import torch

from epviz import show
from epviz.debugger.html import trees
from tests.debugger.support import (
    Page,
    as_text,
    click,
    screen,
)
from tests.drawing.games import mission, scenario, solo


def panel(source, *cursor):
    d = show(source)
    d.cursor = cursor
    return as_text(screen(d).panel)


def pictures(value):
    """The PNGs in the rendering of `value`."""
    found = re.findall(r'src="data:image/png;base64,([^"]+)"', trees.tree(value, "v"))
    return [base64.b64decode(picture) for picture in found]


@pytest.mark.parametrize(
    ("action", "names", "step", "rewards"),
    [
        (1, ["slow", "<b>fast"], "Action <b>fast 1 int", "1 (<b>fast) at env step 0"),
        (2, ["slow", "fast"], "Action 2 int", "2 at env step 0"),
        (np.array([1, 0]), [["off", "on"], ["a", "b"]], "Action on, a ", "0] (on, a) at env"),
        (np.array([0.5, 2]), ["thrust", "turn"], "Action [0.5, 2.0]", "2.0] at env step 0"),
    ],
)
def test_an_action_has_its_name_beside_its_value(action, names, step, rewards):
    d = show(solo(0, 1, action=action), action_names=names)
    for title, text in {"Step": step, "Rewards": rewards}.items():
        page = Page(d, title)
        assert text in page.text and "<b>fast" not in page.html


def test_an_observed_cell():
    shown = panel(mission(), "carrier", 5)
    assert "carrier at env step 5, agent step 2, chunk 1 · module slow" in shown
    assert "pos [5.0, -5.0] (2,) float32" in shown
    assert "Action 0 int" in shown
    assert "Reward for this action 2.5 = +0.5 at 6, -1.0 at 7, +3.0 at 9" in shown
    assert "Extra model outputs vf 5.25" in shown
    assert "Infos clock 5" in shown
    assert "obs/pos over time 6 observations" in shown


@pytest.mark.parametrize(
    ("steps", "agent", "env_t", "expected"),
    [
        (slice(0, 14), "carrier", 7, "env step 5 (agent step 2) and is waiting for the next one, "),
        (slice(0, 14), "carrier", 7, "which comes at env step 9"),
        (slice(0, 7), "carrier", 7, "which is not in this chunk"),
        (slice(0, 7), "carrier", 7, "Reward so far -0.5 = +0.5 at 6, -1.0 at 7"),
        (slice(0, 7), "scout", 7, "None yet: the chunk stops here"),
        (slice(7, 14), "carrier", 8, "(hanging begin), and is no step of this slice"),
        (slice(0, 14), "medic", 2, "waiting for its first observation, which comes at env step 3"),
        (slice(0, 14), "medic", 2, "Reward before its first observation 0.5 paid at 2"),
        (slice(0, 14), "medic", 3, "Reward before its first observation 0.5 paid at 2"),
        (slice(0, 14), "medic", 10, "medic is terminated here"),
        (slice(0, 14), "medic", 10, "Previous reward for the action of env step 8 -2.0 paid at 10"),
        (slice(0, 14), "scout", 14, "scout is truncated here"),
    ],
)
def test_what_a_cell_says(steps, agent, env_t, expected):
    assert expected in panel(mission()[steps], agent, env_t)


def test_a_repeated_final_observation_and_violations():
    assert "last observation is repeated" in panel(scenario("no_final_observation"), "o", 3)
    assert "no-final-observation" in panel(scenario("time_limit"), "o", 2)
    assert "after-done" in panel(scenario("paid_after_death"), "b", 1)


def test_another_leaf_can_be_followed_over_time():
    d = show(solo(*({"a": t, "b": {"c": np.full(9, t)}} for t in range(4)), {"a": 4}))
    assert "obs/a over time 5 observations" in as_text(screen(d).panel)
    click(d, "over time")  # The last of them.
    assert "obs/b/c over time 4 observations; 1 more lack" in as_text(screen(d).panel)


def test_odd_data_breaks_only_its_own_part():
    class Odd:
        def __repr__(self):
            raise RuntimeError("<no repr>")

    d = show(solo(3, 4, action=2, info={"odd": Odd()}))
    assert "&lt;no repr&gt;" in screen(d).panel
    assert "The infos could not be shown: RuntimeError" in as_text(screen(d).panel)
    assert "Observation 3 int" in as_text(screen(d).panel)
    click(d, "Code")
    assert "chunks_of(source, episode=" in screen(d).panel


def test_users_text_stays_text():
    tag = '"><img src=x>'
    d = show(mission((tag, "b", "c")))
    assert "<img" not in screen(d).panel
    d = show(solo({tag: {tag: np.arange(200)}, "s": tag}, {tag: 1}, action=tag, info={tag: [tag]}))
    assert "<img" not in screen(d).panel
    assert tag in as_text(screen(d).panel)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.1), "0.1 float32"),
        (np.array([0.1 + 0.2, 1e-300]), "[0.30000000000000004, 1e-300]"),
        (np.array([2**63 - 1, 0]), "[9223372036854775807, 0]"),
        (2**80, str(2**80)),
        (np.array([1.5, 2], ">f2"), "[1.5, 2.0]"),
        (np.array([np.nan, -np.inf, 1]), "2 not finite"),
        (np.full((20, 20), np.nan), "400 not finite"),
        (np.zeros((0, 3)), "(0, 3) float64"),
        (np.eye(2, dtype=bool), "(2, 2) bool 1 0 0 1"),
        (np.arange(8).reshape(2, 2, 2), "0 2 4 6 [:, :, 0] 1 3 5 7 [:, :, 1]"),
        (np.arange(300), "298, 299]"),
        (torch.tensor([1.5, 2], dtype=torch.bfloat16), "[1.5, 2.0] (2,) torch.bfloat16"),
        ((None, "a", [1, 2]), "tuple of 3 0 None NoneType 1 'a' str 2 [1, 2] list of 2"),
        ({1: {}, "1": ()}, "1 {} dict 1 () tuple"),
        (list(map(str, range(150))), "parts 1 to 100 of 150"),
    ],
    ids=lambda value: "",
)
def test_values_are_exact(value, expected):
    with np.printoptions(precision=2, threshold=3):
        assert expected in as_text(trees.tree(value, "v"))


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((20, 30), [(30, 20)]),
        ((20, 30, 3), [(30, 20)]),
        ((3, 20, 30), [(30, 20)]),
        ((8, 8, 3), [(8, 8)]),
        ((84, 84, 4), [(84, 84)] * 4),
        ((4, 84, 84), [(84, 84)] * 4),
        ((2, 20, 30, 3), [(30, 20)] * 2),
        ((1000, 600, 3), [(150, 250)]),
    ],
)
def test_images_are_images(shape, sizes):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert [tuple(np.frombuffer(png[16:24], ">u4")) for png in pictures(image)] == sizes


def test_an_images_pixels_arrive_unchanged():
    (png,) = pictures(np.full((13, 13, 3), (200, 100, 50), np.uint8))
    first_row = zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :])
    assert list(first_row[1:4]) == [200, 100, 50]
