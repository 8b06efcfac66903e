"""Whatever a panel cuts short can be opened, and its pictures tell the truth."""

import base64
import re
import zlib

import numpy as np
import pytest

import epviz
from epviz import course
from epviz.debugger.html import plots, trees
from tests.debugger.support import Page, as_text, buttons, screen
from tests.debugger.test_model_panels import counting
from tests.drawing.games import solo

VECTOR = np.arange(45, dtype=np.float32) + 0.5


def all_pages(page):
    texts = [page.text]
    while "next ›" in buttons(page.html):
        page.click("next ›")
        texts.append(page.text)
    return " ".join(texts)


def nested(value, depth):
    return {"k": nested(value, depth - 1)} if depth else value


@pytest.mark.parametrize(
    ("value", "last"),
    [
        (np.arange(2500), "2498, 2499"),
        (np.arange(30 * 4).reshape(30, 2, 2), "116 117 118 119 [29]"),
        ({f"key{i}": i for i in range(250)}, "key249 249"),
        ("x" * 9000 + "end", "xend'"),
    ],
    ids=["values", "planes", "parts", "text"],
)
def test_the_end_of_a_long_value_can_be_reached(value, last):
    page = Page(epviz.show(solo(0, 1, action=value)), "Step")
    assert last not in page.text
    assert last in all_pages(page)


def test_pages_are_turned_by_number_and_by_quick_clicks():
    page = Page(epviz.show(solo(0, 1, action=np.arange(7056).reshape(84, 84))), "Step")
    key = buttons(page.html)["next ›"][1]
    page.click("next ›", times=2)
    assert "[4, 48] 384, 385," in page.text
    page.act("turn_to", key, "999")
    assert "7054, 7055" in page.text
    page.click("‹ previous")
    assert "values 6,721 to 6,912 of 7,056" in page.text
    page.act("turn_to", key, "x")
    assert "Expected the number of a page" in screen(page.debugger).notice


def test_a_deep_value_opens_further():
    page = Page(epviz.show(solo(0, 1, action=nested(12345, 15))), "Step")
    assert "12345" not in page.text
    page.click("open")
    assert "12345" in page.text


def test_every_part_of_a_reward_is_listed():
    rows = {"a": "o" + " o" * 20, "b": "o " + " ".join(f"+{t}" for t in range(1, 20)) + " o"}
    d = epviz.show(course.sandbox(rows).episode)
    d.cursor = ("b", 0)
    assert all(f"+{t}.0 at {t}" in Page(d, "Step").text for t in range(1, 20))


def test_every_offset_of_a_view_can_be_reached():
    d = epviz.show(counting(40), {"obs": epviz.ViewRequirement(shift="-29:0")})
    d.cursor = ("a", 35)
    text = all_pages(Page(d, "Model input"))
    assert all(f" {value}.0 " in text for value in range(16, 46))


def test_a_batchs_cells_open_and_all_its_leaves_can_be_reached():
    observation = {f"k{i}": VECTOR + i for i in range(110)}
    page = Page(epviz.show(solo(observation, observation)), "Train batch")
    assert "44.5" not in page.text
    page.act("inspect", "obs/k1 in row 0")
    assert all(str(value) in page.text for value in VECTOR + 1)
    page.click("close")
    assert "44.5" not in page.text
    assert {"obs/k109", "new_obs/k109", "rewards"} <= set(all_pages(page).split())


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32([1, 2]) / 3, "[0.33333334, 0.6666667]"),
        (np.float32([1, 2, 4]) / 3, "≈ [0.333, 0.667, 1.33]"),
        (np.r_[VECTOR, np.nan], "⚠ array(46,)"),
        ({"a": np.array([1 / 3])}, "{a: [0.3333]}"),
        ("a  b", "'a  b'"),
    ],
)
def test_a_line_counts_as_whole_only_if_it_is(value, text):
    assert trees.value_text(value, 26) == (text, text[0] in "['")


def test_diff_gives_the_index_and_both_values():
    other = VECTOR.copy()
    other[[30, 40]] += [0.25, 2]
    page = Page(epviz.show(solo(VECTOR, VECTOR), compare=solo(VECTOR, other)), "Diff")
    assert page.rows()[1][2:] == ["obs[40] 2 of 45 unequal", "40.5", "42.5"]
    page.click("2 of 45 unequal")
    assert page.row("[30]") == ["[30]", "30.5", "30.75"]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.float32(0.1), 0.1, "0.10000000149011612 0.1"),
        (np.float32([[9, 1]]), np.float32([[0, np.nan]]), "obs[0, 1] 2 of 2 unequal 1.0 nan"),
        (VECTOR, VECTOR[1:], "shapes (45,) and (44,)"),
        ("x" * 70 + "a" * 70, "x" * 70 + "b" + "a" * 69, "alike for 70 characters"),
    ],
)
def test_the_two_sides_of_a_difference_never_read_the_same(a, b, expected):
    page = Page(epviz.show(solo(a, a), compare=solo(b, b), rtol=0, atol=0), "Diff")
    assert expected in page.text


@pytest.mark.parametrize(
    ("shape", "first", "planes"),
    [
        ((12, 8, 8), "[0]", 12),
        ((8, 8, 12), "[:, :, 0]", 12),
        ((12, 6, 7), "[0]", 12),
        ((6, 7, 2), "[:, :, 0]", 2),
        ((2, 5, 3, 3), "[0, 0]", 10),
    ],
)
def test_boards_are_split_along_the_axis_that_counts_them(shape, first, planes):
    names = re.findall("<figcaption>(.*?)<", trees.tree(np.zeros(shape), "v"))
    assert (names[0], len(names)) == (first, planes)


def test_the_other_axis_is_a_click_away():
    page = Page(epviz.show(solo(0, 1, action=np.zeros((12, 8, 8)))), "Step")
    page.click("planes last")
    assert page.html.count("<figcaption>[:, :, ") == 8
    page.click("planes first")
    assert page.html.count("<figcaption>") == 12


def test_what_is_not_finite_is_marked_wherever_it_is():
    summaries = re.findall("<summary>.*?</summary>", trees.tree(nested([1.0, np.nan], 5), "v"))
    assert all("1 not finite" in summary for summary in summaries)
    assert "at k/k/k/k[1]" in summaries[0]
    assert "not finite, at 150" in as_text(trees.tree(["a"] * 150 + [np.inf], "v"))
    values = np.float32([[1, 2], [np.nan, 4], [5, 6]])
    for picture in (
        plots.bars(values[1]),
        plots.grid(values, 1, 6),
        plots.history([0, 1, 2], values, 0),
    ):
        assert picture.count("epviz-alarm") == 1


@pytest.mark.parametrize("shape", [(20, 20), (600, 600), (20, 20, 3)])
def test_a_nan_in_an_image_has_a_colour_of_its_own(shape):
    image = np.zeros(shape)
    image[0, 1] = np.nan  # Of the large image, only every third pixel is drawn.
    png = base64.b64decode(re.search('base64,([^"]+)', trees.tree(image, "v"))[1])
    first_row = zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :])
    assert bytes([255, 0, 200]) in first_row[1:7]


@pytest.mark.parametrize(
    ("low", "high", "texts"),
    [
        (1000.0, 1000.6, ("1000", "1000.6")),
        (-0.123456, 7.654321, ("-0.123", "7.65")),
        (1e6 + 0.01, 1e6 + 0.02, ("1000000.01", "1000000.02")),
        (1234.5, 1234.5, ("1234.5", "1234.5")),
        (-1e308, 1e308, ("-1e+308", "1e+308")),
    ],
)
@pytest.mark.parametrize("elements", [1, 9])
def test_the_ticks_of_a_plot_tell_its_range(low, high, texts, elements):
    plot = plots.history([0, 1], np.repeat([[low], [high]], elements, axis=1), 0)
    assert set(texts) <= set(as_text(plot).split())
