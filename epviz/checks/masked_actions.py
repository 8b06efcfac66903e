"""Checks that each action is one that its mask allowed."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.checks.findings import Evidence, Report, finds
from epviz.engine import leaves
from epviz.engine.columns import Column
from epviz.engine.values import NUMBERS, map_leaves
from epviz.engine.view import AgentView, ChunkView
from epviz.envs.masks import MASK, forbids
from epviz.wording import named, sentence, shorten

BY_POLICY = "policy"
"""The cause of a finding that says nothing against the env."""

_FIX = (
    "Have the policy choose only among the actions that the mask allows, by giving the others a "
    "logit of -inf for instance. RLlib's default modules and random actions do not read masks."
)


@finds("masked-action")
def forbidden(episode: Evidence, report: Report) -> None:
    for chunk in episode.own:
        for agent, life in chunk.agents.items():
            if _is_rllibs(chunk) and report.has("reused-buffer", agent):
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
                report.add("masked-action", "warning", agent, taken, message, _FIX, cause=BY_POLICY)


def forbidden_actions(life: AgentView) -> dict[int, Any]:
    """The chunk's own actions that have a 0 in the mask that came before them, by env step."""
    start, stop, space = life.t_started, life.acted.stop, life.action_space
    if life.pruned or start >= stop or (life.device is not None and life.device.type == "meta"):
        return {}
    masks = _masks(life.infos.column(start, stop)) | _masks(life.observations.column(start, stop))
    if not masks:
        return {}
    actions, times = life.actions.column(start, stop).rows(), life.acted_at(range(start, stop))
    first = int(space.start) if isinstance(space, spaces.Discrete) else 0
    suspects = [row for row in masks if not _plainly_allowed(masks[row], actions[row], first)]
    guilty = (row for row in sorted(suspects) if forbids(space, masks[row], actions[row]))
    return {int(times[row]): actions[row] for row in guilty}


def _masks(column: Column) -> dict[int, Any]:
    """The masks in a column of observations or infos, by position."""
    if column.packed:
        batch = column.read(0, len(column))
        if isinstance(batch, dict) and leaves.is_array(batch.get(MASK)):
            return dict(enumerate(leaves.to_host(batch[MASK])))
        if not (MASK in batch if isinstance(batch, dict) else leaves.is_object(batch)):
            return {}
    rows = column.rows()
    if not any(issubclass(kind, dict) for kind in set(map(type, rows))):
        return {}
    held = ((at, row.get(MASK)) for at, row in enumerate(rows) if isinstance(row, dict) and row)
    return {at: mask for at, mask in held if mask is not None}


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
