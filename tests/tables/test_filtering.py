"""`where`, and the language that it shares with rules."""

import pytest

from epviz.expressions import ExpressionError
from epviz.tables.filtering import matching
from epviz.tables.frames import cells_of, frame_of

ROWS = [
    {"iteration": 1, "total_reward": -1.0, "ending": "terminated", "return/red one": 1.0},
    {"iteration": 40, "total_reward": 2.0, "ending": "truncated", "info/won": True, "mix": "x"},
    {"iteration": None, "total_reward": 0.5, "ending": "return", "info/won": False, "mix": 2},
]


def kept(text):
    return matching(frame_of(cells_of(ROWS), {}), text).nonzero()[0].tolist()


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("", [0, 1, 2]),
        ("iteration >= 40", [1]),
        ("not iteration >= 40", [0]),
        ("iteration != 40", [0]),
        ("iteration is None or iteration < 2", [0, 2]),
        ("0 < return <= 2 and ending != 'return'", [1]),
        ("abs(total_reward) * 2 == 2", [0]),
        ("total_reward > mean(total_reward)", [1]),
        ("`return/red one` > 0", [0]),
        ("return['red one'] > 0", [0]),
        ("info.won", [1]),
        ("not info.won", [2]),
        ("info/won", [1]),
        ("return/iteration < 0", [0]),
        ("iteration/2 == 2e1", [1]),
        ("ending in ['terminated', 'truncated']", [0, 1]),
        ("'trunc' in ending", [1]),
        ("iteration not in (1, 2)", [1]),
        ("info/won/2 + info/won == 1.5", [1]),
        ("info/won + info/won == 2", [1]),
        ("max(return, iteration) == 1", [0]),
        ("mix != 'x'", [2]),
        ("mix > 1", [2]),
        ("not std(`return/red one`) > 0", []),
    ],
)
def test_a_condition_keeps_its_rows_and_a_null_meets_none(text, rows):
    assert kept(text) == rows


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("iteraton > 1", "Did you mean 'iteration'"),
        ("iteration = 1", "write == and not ="),
        ("(iteration > 1) & info.won", "Write `and`"),
        ("ending > 1", "Cannot apply"),
        ("ending == 1", "Put it in quotes"),
        ("iteration == '1'", "'1' is text"),
        ("return/red > 0", "no column 'return/red'. Did you mean 'return/red one'"),
        ("iteration > 1,000", "a list in place of a condition"),
        ("iteration > 1 AND info/won", "in lower case"),
        ("iteration => 1", "write >= and <="),
        ("abs(iteration, 1)", "takes one value"),
        ("return.max()", "Cannot use 'return.max"),
        ("iteration >", "Cannot read"),
        ("ending.__class__", "There is no column"),
        ("open('f')", "There is no function 'open'"),
        ("[x for x in ending]", "Cannot use"),
        ("(lambda: 1)()", "Cannot use"),
        ("ending * 999999999", "Cannot apply"),
        ("1" * 1001, "at most 1,000 characters"),
        ("(" * 400 + "1" + ")" * 400, "Cannot read"),
        ("-" * 900 + "1 and nope", "nested too deep|no column"),
    ],
)
def test_a_bad_condition_explains_itself(text, says):
    with pytest.raises(ExpressionError, match=says):
        kept(text)
