"""`where`: which rows of a table meet a condition that was typed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_bool_dtype, is_numeric_dtype, is_string_dtype

from epviz.expressions import Expression, ExpressionError, Reference, require_known, widened
from epviz.wording import shorten


def _flags(value: Any) -> Any:
    """A null stays unknown, so that neither a condition on it nor its opposite holds."""
    if not isinstance(value, pd.Series):
        return pd.NA if pd.isna(value) else np.bool_(value)
    if is_bool_dtype(value):
        return value.astype("boolean")
    return (value != (0 if is_numeric_dtype(value) else "")).astype("boolean")


def _contains(item: Any, items: Any) -> Any:
    if isinstance(items, list) and isinstance(item, pd.Series):
        return item.isin(items).astype("boolean").mask(item.isna())
    if isinstance(item, str) and isinstance(items, pd.Series) and is_string_dtype(items):
        return items.str.contains(item, regex=False)
    raise TypeError("`in` takes a column and a list, or text and a column of text")


def _compare(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    for column, other in ((left, right), (right, left)):
        if isinstance(column, pd.Series) and column.notna().any():
            if isinstance(other, str) and is_numeric_dtype(column):
                raise TypeError(f"{other!r} is text, and it is compared with numbers or flags")
            if isinstance(other, int | float) and isinstance(column.dtype, pd.StringDtype):
                raise TypeError(f"{other!r} is compared with text. Put it in quotes")
    if not any(isinstance(side, pd.Series) and side.dtype == object for side in (left, right)):
        return compare(left, right)
    sides = pd.DataFrame({"left": left, "right": right})
    found = map(partial(_compare_cells, compare), sides["left"], sides["right"])
    return pd.Series(list(found), sides.index, "boolean")


def _compare_cells(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Of a column that mixes text and numbers, which have no order between them."""
    is_mixed = isinstance(left, str) != isinstance(right, str)
    if pd.isna(left) or pd.isna(right) or (is_mixed and compare not in (operator.eq, operator.ne)):
        return None
    return compare(left, right)


def _statistic(name: str, first: Any, *others: Any) -> Any:
    """Of one column over all rows, or of several values in each row."""
    values = first, *others
    if not any(isinstance(value, pd.Series) for value in values):
        raise TypeError(f"{name}() takes a column")
    if not others:
        return getattr(first, name)()
    return getattr(pd.DataFrame(dict(enumerate(values))).astype("Float64"), name)(axis=1)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "and": lambda values: reduce(operator.and_, map(_flags, values)),
    "or": lambda values: reduce(operator.or_, map(_flags, values)),
    "not": lambda value: ~_flags(value),
    "in": _contains,
    "not in": lambda item, items: ~_contains(item, items),
    "compare": _compare,
    "isnull": pd.isna,
    "isnan": pd.isna,
    "abs": lambda value: abs(widened(value)),
    **{name: partial(_statistic, name) for name in ("min", "max", "mean", "median", "std")},
}


def matching(frame: pd.DataFrame, text: str) -> NDArray[np.bool_]:
    """Whether each row meets the condition. All meet an empty one.

    Raises:
        ExpressionError: It cannot be read, or does not fit the columns.
    """

    def column(reference: Reference) -> Any:
        name = "/".join(map(str, reference))
        name = "total_reward" if name == "return" else name
        require_known(name, list(frame.columns), "column")
        return frame[name].astype("Float64") if frame[name].dtype == float else frame[name]

    def path_length(words: list[str]) -> int:
        """The longest column. If what follows is neither a column nor a number, all is one name."""
        for length in range(len(words), 0, -1):
            name, rest = "/".join(words[:length]), words[length:]
            is_known = name in (*frame.columns, "return") or name[0].isdigit()
            if is_known and (not rest or rest[0][0].isdigit() or rest[0] in heads):
                return length
        return len(words)

    heads = {"return", *(name.partition("/")[0] for name in frame.columns)}
    if not text.strip():
        return np.ones(len(frame), bool)
    condition = Expression(text, _OPERATIONS, path_length, column)
    try:
        with np.errstate(all="ignore"):
            found = _flags(condition(column))
    except ExpressionError:
        raise
    except Exception as error:  # pandas has many ways to say that types do not fit.
        cause = shorten(str(error), 200).rstrip(".")
        raise ExpressionError(f"Cannot apply {shorten(text, 80)!r}: {cause}.") from None
    if isinstance(found, pd.Series):
        return np.asarray(found.fillna(False), bool)
    return np.full(len(frame), found is not pd.NA and found)
