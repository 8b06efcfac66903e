"""A rollout's arguments, checked and brought into one layout: `[T, envs, agents, ...]`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.engine.bulk_episodes import Role
from epviz.engine.leaves import Array, Device
from epviz.engine.values import freeze, leaves_of, path_text, rebuild, zip_leaves

Mask = NDArray[np.bool_]


class AgentGroup(NamedTuple):
    """Agents whose values have the same shapes. Masks are on the host, with an axis of agents."""

    roles: Sequence[Role]
    observations: Any  # T or T + 1 rows.
    next_observations: Any
    actions: Any
    outputs: dict[str, Any]
    infos: Any  # They come with `observations`.
    rewards: Array  # A team's has an agents' axis of 1.
    paid: Mask | None  # Where a reward is not 0. None if it has no values, as on the meta device.
    terminated: Mask
    truncated: Mask
    active: Mask | None  # T or T + 1 rows.
    shares_rewards: bool  # Each goes to all agents that are there.
    next_infos: Any = None
    next_active: Mask | None = None  # Who is to act after each row.

    @property
    def acted(self) -> Mask:
        shape = self.terminated.shape
        return np.broadcast_to(True, shape) if self.active is None else self.active[: shape[0]]


class Axes(NamedTuple):
    """The leading axes that every argument must have. `agents` is None if there is no such axis."""

    steps: int
    envs: int
    agents: int | None

    def text(self, extra_row: bool = False) -> str:
        names, sizes = "T, envs", f"{self.steps}{f' or {self.steps + 1}' * extra_row}, {self.envs}"
        if self.agents is not None:
            names, sizes = f"{names}, agents", f"{sizes}, {self.agents}"
        return f"[{names}] = [{sizes}]"

    def refusal(self, name: str, expected: str, shape: Sequence[int]) -> ValueError:
        hint = "T and envs are those of `rewards`."
        if tuple(shape[:2]) == (self.envs, self.steps) != (self.steps, self.envs):
            hint = "Time comes first in every argument: swap the first two axes."
        elif self.agents is None and "flags" in expected and len(shape) > 2:
            hint = "If the third axis is the agents', name them with `agents=`."
        return ValueError(f"Expected `{name}` {expected}, got the shape {list(shape)}. {hint}")

    def nest(self, name: str, given: Any, extra_row: bool = False) -> Any:
        """Arrays, possibly nested, with an agents' axis. They may still be the caller's."""
        rest = (self.envs,) if self.agents is None else (self.envs, self.agents)
        lengths = [self.steps, self.steps + 1] if extra_row else [self.steps]

        def fit(path: str, leaf: Array) -> Array:
            if tuple(leaf.shape[1 : 1 + len(rest)]) != rest or len(leaf) not in lengths:
                expected = self._replace(steps=lengths[0]).text(len(lengths) > 1)
                raise self.refusal(path, f"to start with the axes {expected}", leaf.shape)
            lengths[:] = [len(leaf)]
            return leaf[:, :, None] if self.agents is None else leaf

        return _map_arrays(fit, name, given)

    def flags(self, name: str, given: Any, extra_row: bool = False) -> Mask:
        """Flags for each env or each agent, as one for each agent."""
        width = self.agents or 1
        flags = host_flags(name, False if given is None else given)
        if not flags.ndim:
            return np.broadcast_to(flags, (self.steps, self.envs, width))
        shape = _squeezed(flags.shape)
        fits = shape[1:] in ((self.envs,), (self.envs, width))
        if not fits or not self.steps <= shape[0] <= self.steps + extra_row:
            expected = self._replace(agents=None).text(extra_row)
            expected += f" or {self.text(extra_row)}" * (self.agents is not None)
            raise self.refusal(name, f"to be flags of the shape {expected}", flags.shape)
        flags = flags.reshape(shape if shape[2:] else (*shape, 1))
        return np.broadcast_to(flags, (*shape[:2], width))

    def env_flags(self, name: str, given: Any) -> Mask:
        """Flags for `[T, envs]`. One flag, or one for each env, is about row 0."""
        flags = host_flags(name, False if given is None else given)
        if flags.shape not in ((), (self.envs,)):
            return self._replace(agents=None).flags(name, flags)[..., 0]
        whole = np.zeros((self.steps, self.envs), bool)
        whole[:1] = flags
        return whole


def group_of(
    roles: Sequence[Role],
    has_agents: bool,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    truncated: Any,
    *,
    next_observations: Any = None,
    active: Any = None,
    outputs: Any = None,
    infos: Any = None,
) -> AgentGroup:
    """Checks the arguments of `from_rollout`. Without `has_agents` they lack the agents' axis."""
    rewards = _rewards(array_of("rewards", rewards), len(roles) if has_agents else None)
    axes = Axes(rewards.shape[0], rewards.shape[1], len(roles) if has_agents else None)
    observations = axes.nest("observations", observations, extra_row=True)
    if next_observations is not None:
        next_observations = axes.nest("next_observations", next_observations)
        _require_alike(observations, next_observations, 3 if has_agents else 2)
    if outputs is not None and not isinstance(outputs, Mapping):
        raise TypeError(
            "Expected `outputs` to be a dict of arrays by name, such as {'vf_preds': values}, got "
            f"{type(outputs).__name__}."
        )
    named = () if outputs is None else outputs.items()
    return AgentGroup(
        roles,
        observations,
        next_observations,
        axes.nest("actions", actions),
        {key: axes.nest(path_text("outputs", key), part) for key, part in named},
        None if infos is None else axes.nest("infos", infos, extra_row=True),
        rewards,
        anywhere(rewards != 0),
        axes.flags("terminated", terminated),
        axes.flags("truncated", truncated),
        None if active is None else axes.flags("active", active, extra_row=True),
        rewards.shape[2] < len(roles),
    )


def anywhere(marks: Array) -> Mask | None:
    """For `[T, envs, agents]` on the host, whether any value is marked. None if there are none."""
    if leaves.is_tensor(marks) and marks.is_meta:
        return None
    if marks.ndim > 3:
        marks = marks.reshape(*marks.shape[:3], int(np.prod(marks.shape[3:]))).any(-1)
    return np.asarray(leaves.to_host(marks), bool)


def array_of(name: str, given: Any) -> Array:
    """A tensor as it is, and anything else as numpy reads it. A list is stacked."""
    if leaves.is_tensor(given):
        return given.detach()
    if isinstance(given, list) and given and all(map(leaves.is_tensor, given)):
        if len({part.shape for part in given}) == 1:
            return leaves.stack(given, given[0].device).detach()
        given = list(map(leaves.to_host, given))
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"Expected `{name}` to be an array, but numpy says: {error}") from error
    if array.dtype.kind == "V" and array.dtype.name.startswith(("bfloat", "float")):
        return array.astype(np.float32)  # JAX's short floats, on which numpy cannot compute.
    return array


def host_flags(name: str, given: Any) -> Mask:
    flags = array_of(name, given)
    if leaves.is_tensor(flags) and flags.is_meta:
        raise ValueError(f"Expected `{name}` to have values, got a tensor on the meta device.")
    flags = leaves.to_host(flags)
    if flags.dtype.kind not in "biuf":
        raise TypeError(f"Expected `{name}` to be an array of flags, got {_kind(given, flags)}.")
    if flags.dtype.kind != "b" and (odd := flags[(flags != 0) & (flags != 1)]).size:
        raise ValueError(f"Expected `{name}` to hold only 0 and 1, got {odd[0]}.")
    return np.asarray(flags, bool)


def device_among(groups: Iterable[AgentGroup]) -> Device:
    """That of the tensors, or None. Whatever is on the host joins those on an accelerator."""
    parts = [(g.observations, g.next_observations, g.actions, g.outputs, g.rewards) for g in groups]
    devices = {leaf.device for leaf in leaves_of(parts) if leaves.is_tensor(leaf)}
    if len(others := {device for device in devices if device.type != "cpu"}) > 1:
        raise ValueError(
            f"Expected a rollout on one device, got {' and '.join(sorted(map(str, others)))}."
        )
    return next(iter(others or devices), None)


def gathered(leaf: Array, index: Sequence[NDArray[Any]]) -> Array:
    """A private copy of the values at some rows, envs and agents."""
    if leaves.is_tensor(leaf):
        return leaf[tuple(leaves.index_for(leaf, axis) for axis in index)]
    taken = leaf[tuple(index)]
    if taken.dtype.kind in leaves.NUMERIC_KINDS:
        return taken
    return leaves.objects([freeze(row) for row in taken.tolist()])


def _map_arrays(function: Callable[[str, Array], Array], path: str, given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], dict | tuple):
        try:  # A nest for each step.
            given = zip_leaves(lambda steps: steps, given)
        except ValueError as error:
            raise ValueError(f"Expected the same nest at each step of `{path}`. {error}") from None
    if isinstance(given, Mapping):
        parts = {k: _map_arrays(function, path_text(path, k), v) for k, v in given.items()}
    elif isinstance(given, tuple):
        found = (_map_arrays(function, path_text(path, at), v) for at, v in enumerate(given))
        parts = rebuild(given, found)
    else:
        array = array_of(path, given)
        if not array.ndim:
            raise TypeError(f"Expected `{path}` to be an array, got {type(given).__name__}.")
        return function(path, array)
    if not parts:
        raise ValueError(
            f"Expected `{path}` to hold an array, got an empty {type(given).__name__}."
        )
    return parts


def _rewards(rewards: Array, agents: int | None) -> Array:
    if not leaves.is_tensor(rewards) and rewards.dtype.kind not in "biuf":
        raise TypeError(f"Expected `rewards` to be an array of numbers, got {rewards.dtype}.")
    shape = _squeezed(rewards.shape)
    if len(shape) == 2:
        return rewards.reshape(*shape, 1)
    if agents is not None and len(shape) > 2 and shape[2] in (1, agents):
        return rewards.reshape(shape)
    expected, hint = "[T, envs]", "For one env, add an axis with `rewards[:, None]`."
    if agents is not None:
        expected += f" or [T, envs, agents] with {agents} agents"
    if len(shape) > 2:
        hint = "Give each agent of the third axis a name in `agents=`."
    raise ValueError(
        f"Expected `rewards` of the shape {expected}, got the shape {list(rewards.shape)}. {hint}"
    )


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """Without the trailing axes of size 1 that follow the envs'."""
    return _squeezed(shape[:-1]) if len(shape) > 2 and shape[-1] == 1 else tuple(shape)


def _require_alike(observations: Any, following: Any, axes: int) -> None:
    def shapes(nest: Any) -> Any:
        if isinstance(nest, dict):
            return {key: shapes(part) for key, part in nest.items()}
        return tuple(map(shapes, nest)) if isinstance(nest, tuple) else list(nest.shape[3:])

    if (expected := shapes(observations)) != (got := shapes(following)):
        raise ValueError(
            f"Expected `next_observations` to be shaped like `observations`, which after the first "
            f"{axes} axes is {expected}, got {got}."
        )


def _kind(given: Any, array: NDArray[Any]) -> str:
    return f"an array of {array.dtype}" if array.ndim else type(given).__name__
