"""Checks that each action is one that its mask allowed."""

from __future__ import annotations

from itertools import repeat
from operator import contains
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.checks.findings import Evidence, Report, finds, is_without_rllib
from epviz.engine import leaves
from epviz.engine.values import NUMBERS, map_leaves
from epviz.engine.view import AgentView, ChunkView, Ints, Values
from epviz.envs.masks import MASK, forbids
from epviz.wording import named, sentence, shorten

BY_POLICY = "policy"
"""The cause of a finding that says nothing against the env."""

_FIX = (
    "Have the policy choose only among the actions that the mask allows, by giving the others a "
    "logit of -inf for instance."
)
_IN_RLLIB = " RLlib's default modules and random actions do not read masks."


@finds("masked-action")
def forbidden(episode: Evidence, report: Report) -> None:
    for chunk in episode.own:
        for agent, life in chunk.agents.items():
            if report.has("reused-buffer", agent) and _is_rllibs(chunk):
                continue  # Its masks may have been overwritten by later ones.
            if taken := forbidden_actions(life):
                env_t, action = next(iter(taken.items()))
                shown = shorten(str(map_leaves(_plain, action)), 80)
                message = (
                    f"{sentence(named(agent))} took the action {shown} at env step {env_t}, "
                    "which its action mask marks as illegal."
                )
                if life.end is not None and life.end.env_t == env_t + 1:
                    message += " Its episode ended in that step."
                fix = _FIX + _IN_RLLIB * (not is_without_rllib(chunk.episode))
                report.add("masked-action", "warning", agent, taken, message, fix, cause=BY_POLICY)


def forbidden_actions(life: AgentView) -> dict[int, Any]:
    """The chunk's own actions that have a 0 in the mask that came before them, by env step."""
    start, stop, space = life.t_started, life.acted.stop, life.action_space
    if life.pruned or start >= stop or (life.device is not None and life.device.type == "meta"):
        return {}
    observed = _masks(life.observations, start, stop)
    if type(observed) is dict:  # Masks in observations take the place of those in infos.
        told = _masks(life.infos, start, stop)
        if not (observed or told):
            return {}
        masks = told | observed
        rows = np.array(sorted(masks))
        stacked = leaves.stack(list(map(masks.__getitem__, rows.tolist())), None)
    else:
        masks, rows, stacked = observed, np.arange(len(observed)), observed
    first = int(space.start) if isinstance(space, spaces.Discrete) else 0
    rows = rows[~_plainly_allowed_rows(stacked, life.actions.on_host(start, stop), rows, first)]
    if not len(rows):
        return {}
    actions, times = life.actions.column(start, stop).rows(), life.acted_at(range(start, stop))
    suspects = (r for r in rows.tolist() if not _plainly_allowed(masks[r], actions[r], first))
    guilty = (row for row in suspects if forbids(space, masks[row], actions[row]))
    return {int(times[row]): actions[row] for row in guilty}


def _masks(values: Values, start: int, stop: int) -> Any:
    """The masks in some observations or infos: an array if each has one, else a dict by row."""
    if values.packed:
        batch = values.batch(start, stop, None)
        if not isinstance(batch, dict):
            if not leaves.is_object(batch):
                return {}
        elif MASK not in batch:
            return {}
        elif leaves.is_array(batch[MASK]):
            return leaves.to_host(batch[MASK])
    rows = values.column(start, stop).rows()
    kinds = set(map(type, rows))
    if kinds == {dict}:
        if not any(map(contains, filter(None, rows), repeat(MASK))):
            return {}
    elif not any(issubclass(kind, dict) for kind in kinds):
        return {}
    held = ((at, row.get(MASK)) for at, row in enumerate(rows) if isinstance(row, dict) and row)
    return {at: mask for at, mask in held if mask is not None}


def _plainly_allowed_rows(masks: Any, actions: Any, rows: Ints, first: int) -> NDArray[np.bool_]:
    """`_plainly_allowed` for the actions in some rows at once. `masks` has one for each of them."""
    is_discrete = type(actions) is np.ndarray and actions.ndim == 1 and actions.dtype.kind in "iu"
    if not (is_discrete and masks.ndim == 2 and masks.size and masks.dtype.kind in "biuf"):
        return np.zeros(len(rows), bool)
    places = actions[rows].astype(np.int64) - first
    inside = (places >= 0) & (places < masks.shape[1])
    return np.asarray(inside & (masks[np.arange(len(rows)), places * inside] != 0))


def _plainly_allowed(mask: Any, action: Any, first: int) -> bool:
    """A shortcut for the commonest step: a number, and a mask that has no 0 in its place."""
    try:
        return type(action) in NUMBERS and bool(mask[action - first])
    except (LookupError, TypeError, ValueError, RuntimeError):
        return False


def _is_rllibs(chunk: ChunkView) -> bool:
    return chunk.inferred or chunk.provenance.by_rllib


def _plain(leaf: Any) -> Any:
    return np.asarray(leaves.to_host(leaf)).tolist()
