"""Steps whose values have names, in TorchRL's convention: what a step led to is under "next"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from epviz.engine import leaves
from epviz.engine.bulk_episodes import Role
from epviz.engine.leaves import Array
from epviz.engine.values import leaves_of, map_leaves, path_text
from epviz.envs.masks import MASK
from epviz.rollouts.layouts import AgentGroup, Axes, Mask, anywhere, gathered, group_of
from epviz.wording import LONE_AGENT, shorten

Path = tuple[Any, ...]

_FLAGS = "done", "terminated", "truncated"
_COUNTERS = "step_count", "is_init", "episode_reward", "collector", "traj_ids", "index"
_NO_PAYLOAD = {*_FLAGS, *_COUNTERS, "next", "action", "reward", "mask", "info"}
_OUTPUTS = {
    "action_log_prob": "action_logp",
    "sample_log_prob": "action_logp",
    "state_value": "vf_preds",
    "advantage": "advantages",
    "value_target": "value_targets",
}
"""These are one number a step, and get the names that tables and panels know."""


class Keyed(NamedTuple):
    """Tensors of the shape `[T, envs, ...]` by path. A number in a path is one agent of a group."""

    arrays: dict[Path, Array]
    sizes: dict[Path, int]  # Of the parts that are known to have an agents' axis.
    is_sample: bool  # Its rows may have been drawn from anywhere.
    is_rearranged: bool = False  # Neighbouring trajectories may be of different envs.

    @property
    def shape(self) -> tuple[int, int]:
        steps, envs = next((part.shape[:2] for part in self.arrays.values()), (1, 1))
        return steps, envs

    def layout(self) -> Any:
        """Equal for those that can be joined."""
        return self.is_sample, {k: (v.shape[2:], v.dtype, v.device) for k, v in self.arrays.items()}

    def joined(self, later: Sequence[Keyed]) -> Keyed:
        if not later:
            return self
        parts = {key: [one.arrays[key] for one in (self, *later)] for key in self.arrays}
        return self._replace(arrays={key: leaves.concatenate(part) for key, part in parts.items()})

    def taken(self, rows: Any, envs: Any) -> Keyed:
        """Some cells, as the rows of one env."""
        arrays = {key: gathered(part, (rows, envs))[:, None] for key, part in self.arrays.items()}
        return self._replace(arrays=arrays, is_rearranged=True)

    def under(self, *path: Any) -> dict[Any, Any]:
        """What lies under a path, as nested dicts."""
        nest: dict[Any, Any] = {}
        for key, part in self.arrays.items():
            if key[: len(path)] == path and len(key) > len(path):
                node = nest
                for name in key[len(path) : -1]:
                    node = node.setdefault(name, {})
                node[key[-1]] = part
        return nest


def groups_in(data: Keyed) -> tuple[list[AgentGroup], Mask, bool, bool]:
    """The groups, where episodes end, whether it is a lone agent, and whether endings are known."""
    acting = (key[: key.index("action")] for key in data.arrays if "action" in key)
    paths = [path for path in dict.fromkeys(acting) if path[:1] != ("next",)]
    paths = [path for path in paths if not path or data.under("next", *path)]
    root = data.under("next")
    if not (paths and root):
        raise _lack(data, 'an "action", and what it led to under "next"')
    paths = [()] if () in paths else paths
    groups = [_group(data, path, len(paths) == 1) for path in paths]
    known = all({"terminated", "truncated"} & {*root, *data.under("next", *path)} for path in paths)
    if not any(name in root for name in _FLAGS):
        finished = [(group.terminated | group.truncated).all(2) for group in groups]
        return groups, np.all(finished, axis=0), paths == [()], known
    terminated, truncated = (flags[..., 0] for flags in _ends(root, Axes(*data.shape, None), ()))
    # With `done_on_any`, the env's flags are those of one agent, and the others are cut off.
    unnamed = ~np.any([(group.terminated | group.truncated).any(2) for group in groups], axis=0)
    groups = [
        group._replace(terminated=group.terminated | (terminated & unnamed)[..., None])
        for group in groups
    ]
    return groups, terminated | truncated, paths == [()], known


def _lack(data: Keyed, what: str) -> ValueError:
    found = shorten(", ".join(sorted(path_text(*key) for key in data.arrays)), 600) or "none"
    return ValueError(
        f"Expected the steps of a TorchRL rollout, with {what}. The keys are: {found}. For other "
        "names, pass the tensors to `epviz.from_rollout`."
    )


def _ends(after: dict[Any, Any], axes: Axes, path: Path) -> tuple[Mask, Mask]:
    done, terminated, truncated = (
        axes.flags(path_text("next", *path, name), after.get(name)) for name in _FLAGS
    )
    if "terminated" not in after:
        terminated = done & ~truncated
    return terminated, truncated | (done & ~terminated)


def _group(data: Keyed, path: Path, is_only: bool) -> AgentGroup:
    own, after, root = data.under(*path), data.under("next", *path), data.under("next")
    if (rewards := after.get("reward", root.get("reward"))) is None:
        raise _lack(data, f'a "{path_text("next", *path, "reward")}"')
    size = data.sizes.get(path)
    if path and size is None and rewards.ndim > 3:  # A group that was given no axis of its own.
        size = rewards.shape[2]
    if size is None:
        own, after = map_leaves(lambda part: part[:, :, None], (own, after))
        rewards = rewards[:, :, None]
    axes = Axes(*data.shape, size or 1)

    payload = [key for key in own if key not in _NO_PAYLOAD and not str(key).startswith("_")]
    seen = [k for k in payload if k in after and k not in _OUTPUTS and "recurrent_state" not in k]
    if not seen:
        raise _lack(data, f'an observation that is also under "{path_text("next", *path)}"')
    given = {key: own[key] for key in payload if key not in seen}
    for key in _OUTPUTS if path else ():  # The losses' default keys are at the root.
        part = data.arrays.get((key,))
        if part is not None and part.shape[2:].numel() in (1, is_only and axes.agents):
            given.setdefault(key, part.reshape(*data.shape, -1).expand(-1, -1, axes.agents))
    outputs = {_OUTPUTS.get(k, k): _scalar(v) if k in _OUTPUTS else v for k, v in given.items()}

    active = axes.flags(path_text(*path, "mask"), own["mask"]) if path and "mask" in own else None
    actions, space = _actions(own, active)
    if space is not None and "logits" in outputs:
        outputs["action_dist_inputs"] = outputs.pop("logits")
    name = "/".join(key for key in path if isinstance(key, str))
    ids = _ids(name, path, axes.agents or 1)
    has_flags = any(flag in after for flag in _FLAGS)
    group = group_of(
        [Role(id_, name or None, None, space) for id_ in ids],
        True,
        _observation(own, seen),
        actions,
        rewards,
        *(_ends(after, axes, path) if has_flags else _ends(root, axes, ())),
        next_observations=_observation(after, seen),
        active=active,
        outputs=outputs,
        infos=_infos(own),
    )
    return group._replace(
        next_infos=_infos(after) if group.infos is not None else None,
        next_active=None if active is None else axes.flags("mask", after.get("mask", active)),
        shares_rewards=group.shares_rewards or "reward" not in after,
    )


def _ids(name: str, path: Path, size: int) -> list[str]:
    if not path:
        return [LONE_AGENT]
    if isinstance(path[-1], int):
        return [f"{name}_{path[-1]}"]
    return [name] if size == 1 and name[-1:].isdigit() else [f"{name}_{at}" for at in range(size)]


def _observation(part: dict[Any, Any], keys: list[str]) -> Any:
    """A lone "observation" is unwrapped, and a mask joins a dict as it does in PettingZoo."""
    found = {key: part[key] for key in keys}
    if isinstance(found.get("observation"), dict) and found.keys() == {"observation", MASK}:
        return {**found["observation"], MASK: found[MASK]}
    return found["observation"] if keys == ["observation"] else found


def _infos(part: dict[Any, Any]) -> Any:
    infos = part.get("info")
    if not isinstance(infos, dict) or any(leaf.is_meta for leaf in leaves_of(infos)):
        return None
    return map_leaves(_scalar, infos)


def _scalar(part: Any) -> Any:
    return part[..., 0] if leaves.is_tensor(part) and part.shape[3:] == (1,) else part


def _actions(own: dict[Any, Any], active: Mask | None) -> tuple[Any, Any]:
    """One-hot actions as their indices, and the action space if the data shows a discrete one."""
    actions = own["action"]
    if not leaves.is_tensor(actions):
        return actions, None
    scores = (own[key] for key in (MASK, "logits", "action_value") if key in own)
    width = next((s.shape[3] for s in scores if leaves.is_tensor(s) and s.ndim == 4), None)
    if not actions.is_floating_point() and _scalar(actions).ndim == 3:
        return _scalar(actions), spaces.Discrete(width) if width and width > 1 else None
    if actions.ndim == 4 and (actions.shape[3] == width or not actions.is_floating_point()):
        odd = anywhere(((actions != 0) & (actions != 1)).any(3) | (actions.sum(3) != 1))
        if odd is not None and not (odd if active is None else odd & active).any():
            return actions.byte().argmax(3), spaces.Discrete(actions.shape[3])
    return actions, None
