"""`where`: which rows of a table meet a condition that was typed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_bool_dtype, is_numeric_dtype, is_string_dtype

from epviz.expressions import Expression, ExpressionError, Reference, require_known
from epviz.wording import shorten


def _flags(value: Any) -> Any:
    """A null stays unknown, so that neither a condition on it nor its opposite holds."""
    if not isinstance(value, pd.Series):
        return np.bool_(value)
    if is_bool_dtype(value):
        return value.astype("boolean")
    return (value != (0 if is_numeric_dtype(value) else "")).astype("boolean")


def _contains(item: Any, items: Any) -> Any:
    if isinstance(items, list) and isinstance(item, pd.Series):
        return item.isin(items).astype("boolean").mask(item.isna())
    if isinstance(item, str) and isinstance(items, pd.Series) and is_string_dtype(items):
        return items.str.contains(item, regex=False)
    raise TypeError("`in` takes a column and a list, or text and a column of text")


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "and": lambda values: reduce(operator.and_, map(_flags, values)),
    "or": lambda values: reduce(operator.or_, map(_flags, values)),
    "not": lambda value: ~_flags(value),
    "in": _contains,
    "isnull": pd.isna,
    "isnan": pd.isna,
    "abs": abs,
    **{name: operator.methodcaller(name) for name in ("min", "max", "mean", "median", "std")},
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

    def is_path(name: str) -> bool:
        head = name.partition("/")[0]
        return name in frame.columns or head not in (*frame.columns, "return")

    if not text.strip():
        return np.ones(len(frame), bool)
    condition = Expression(text, _OPERATIONS, is_path)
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
    return np.full(len(frame), found)
