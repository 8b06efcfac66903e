"""Minari's spaces and the columns of one of its episodes, as Gymnasium's and epviz's."""

from __future__ import annotations

import io
import json
import math
from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from PIL import Image

from epviz.engine import SingleAgentEpisode
from epviz.engine.chunks import note_violations, set_provenance
from epviz.engine.errors import violation
from epviz.engine.view import Provenance
from epviz.io import limits
from epviz.io.formats.datasets.members import (
    Nest,
    by_row,
    flags,
    left_out_text,
    named_leaves,
    numbers,
    with_rows,
)
from epviz.rollouts.places import DATASET

COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
_JPEG = b"\xff\xd8\xff"
_MAX_BOUNDS = 32 << 20


def space_from(stored: Any) -> Any:
    """A space from Minari's JSON. It is None if it is missing, or of an unknown kind."""
    if stored is None:
        return None
    about = json.loads(stored) if isinstance(stored, str | bytes) else stored
    match about["type"]:
        case "Dict":
            parts = OrderedDict((key, space_from(part)) for key, part in about["subspaces"].items())
            return None if None in parts.values() else spaces.Dict(parts)
        case "Tuple":
            items = list(map(space_from, about["subspaces"]))
            return None if None in items else spaces.Tuple(items)
        case "Box":
            shape, dtype = tuple(map(int, about["shape"])), np.dtype(about["dtype"])
            if math.prod(shape) > _MAX_BOUNDS or dtype.kind not in "biuf":
                raise ValueError(f"a Box of {dtype} with the shape {shape} is beyond the limits")
            low, high = (np.full(shape, about[key], dtype) for key in ("low", "high"))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            space: Any = spaces.Discrete(about["n"], start=about.get("start", 0))
            space.dtype = np.dtype(about.get("dtype", "int64"))  # Not an argument before 1.2.2.
            return space
        case "MultiDiscrete":
            dtype = np.dtype(about.get("dtype", "int64"))
            return spaces.MultiDiscrete(about["nvec"], dtype.type, start=about.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(about["n"])
        case "Text":
            shortest, charset = about["min_length"], about["charset"]
            return spaces.Text(about["max_length"], min_length=shortest, charset=charset)
    return None


def decoded(stored: Nest, space: Any, allowance: limits.Allowance) -> Nest:
    """A column as the env had it. Both storages turn tuples into groups, and Arrow flattens."""
    if isinstance(stored, dict):
        for prefix in ("_index_", "") if isinstance(space, spaces.Tuple) else ("_index_",):
            keys = [f"{prefix}{at}" for at in range(len(stored))]
            if stored and set(keys) == set(stored) and not isinstance(space, spaces.Dict):
                parts = dict(enumerate(space)) if isinstance(space, spaces.Tuple) else {}
                return tuple(
                    decoded(stored[key], parts.get(at), allowance) for at, key in enumerate(keys)
                )
        known = space.spaces if isinstance(space, spaces.Dict) else {}
        keys = [key for key in {**known, **stored} if key in stored]
        return {key: decoded(stored[key], known.get(key), allowance) for key in keys}
    shape = getattr(space, "shape", None)
    if (space is None or len(shape or ()) > 1) and _is_jpeg(stored, shape):
        return _images(stored, shape, allowance)
    if stored.shape == (shape or ()):  # Minari 0.5.0 gives an episode's only action no step axis.
        return stored[None]
    if shape is not None and stored.ndim == 2 and stored.shape[1] == math.prod(shape):
        return stored.reshape(len(stored), *shape)
    return stored


def _is_jpeg(column: NDArray[Any], shape: tuple[int, ...] | None) -> bool:
    """By content, since datasets from before Minari encoded images do not say that they are raw."""
    if not column.ndim or not len(column):
        return False
    row = column[0]
    if isinstance(row, np.ndarray) and row.ndim == 1 and row.dtype == np.uint8:
        is_flat = shape is not None and not column.dtype.hasobject and len(row) == math.prod(shape)
        return not is_flat and row[:3].tobytes() == _JPEG
    return isinstance(row, bytes) and row.startswith(_JPEG)


def _images(
    column: NDArray[Any], shape: tuple[int, ...] | None, allowance: limits.Allowance
) -> NDArray[np.uint8]:
    """Each image's size is tested before its pixels are unpacked."""
    images = np.empty(0, np.uint8)
    for at, row in enumerate(column):
        try:
            with Image.open(io.BytesIO(bytes(row)), formats=["JPEG"]) as image:
                bands = len(image.getbands())
                found = (image.height, image.width, bands)[: 2 + (bands > 1)]
                if found != (shape := shape or found):
                    raise ValueError(f"expected the shape {shape} of image {at}, got {found}")
                if not at:
                    allowance.spend(len(column) * math.prod(shape))
                    images = np.empty((len(column), *shape), np.uint8)
                images[at] = np.asarray(image)
        except Image.DecompressionBombError as error:
            raise ValueError(f"image {at} is beyond the limit ({error})") from error
        except OSError as error:
            raise ValueError(f"image {at} is cut short, damaged or no JPEG") from error
    return images


def episode_from(
    id_: str, columns: dict[str, Nest], own_spaces: tuple[Any, Any], left_out: dict[str, str]
) -> SingleAgentEpisode:
    """From decoded columns. Those beyond Minari's own join the infos, or go to `left_out`."""
    rewards = numbers(columns["rewards"], "rewards")
    steps = len(rewards)
    ends = {name: flags(columns[name], name) for name in ("terminations", "truncations")}
    for name in COLUMNS:
        expected = steps + (name == "observations")
        for path, leaf in named_leaves(columns[name], name):
            if len(leaf) != expected:
                raise ValueError(
                    f"it has {steps:,} rewards, so expected {expected:,} rows in {path!r}, got "
                    f"{len(leaf):,}"
                )
    others = {name: column for name, column in columns.items() if name not in COLUMNS}
    kept = with_rows(others, (steps, steps + 1), left_out) or {}
    if isinstance(kept.get("infos"), dict):
        kept = {**kept.pop("infos"), **kept}
    episode = SingleAgentEpisode(
        id_,
        observations=columns["observations"],
        observation_space=own_spaces[0],
        infos=by_row(kept, steps + 1),
        actions=columns["actions"],
        action_space=own_spaces[1],
        rewards=rewards,
        terminated=bool(ends["terminations"][-1:].any()),
        truncated=bool(ends["truncations"][-1:].any()),
        len_lookback_buffer=0,
    )
    set_provenance(episode, Provenance.IMPORTED)
    lacks = left_out_text(left_out) if left_out else ""
    episode.custom_data[DATASET] = {"format": "Minari", "left_out": lacks}
    for name, column in ends.items():
        if len(rows := np.flatnonzero(column[:-1])):
            problem = f"the dataset's {name!r} says that the episode ended here, but it goes on."
            early = violation("steps-after-end", None, int(rows[0]) + 1, problem, {name: rows})
            note_violations(episode, [early])
    return episode.to_numpy()
