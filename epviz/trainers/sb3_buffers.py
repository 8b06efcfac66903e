"""Stable-Baselines3's rollout and replay buffers, and the models that have one, as episodes."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.engine.values import leaves_of, zip_leaves
from epviz.envs.vec_envs import unbounded
from epviz.extras import is_a
from epviz.io.catalog import Entry
from epviz.rollouts.continuity import unequal
from epviz.rollouts.splitting import SAME_STEP, split
from epviz.trainers.adapter import Adapter
from epviz.trainers.habits import HABITS, Habits

_SB3 = "stable_baselines3"
_OUTPUTS = {"values": "vf_preds", "log_probs": "action_logp"}
_TARGETS = {"advantages": "advantages", "returns": "value_targets"}


def _knows(source: Any) -> bool:
    return is_a(source, _SB3, "RolloutBuffer", "ReplayBuffer", "BaseAlgorithm")


def _entries(source: Any) -> Iterator[Entry]:
    model, buffer = None, source
    if is_a(source, _SB3, "BaseAlgorithm"):
        held = (getattr(source, name, None) for name in ("rollout_buffer", "replay_buffer"))
        model, buffer = source, next((one for one in held if one is not None), None)
    if buffer is None or not (buffer.full or buffer.pos):
        raise ValueError(
            f"Expected a buffer with steps, but this {type(source).__name__} holds none. Call "
            "`learn` first. A saved model has no buffer: see `load_replay_buffer`."
        )
    read = _rollout if is_a(buffer, _SB3, "RolloutBuffer") else _replay
    arrays, habits = read(buffer, model)
    # The ids are the same at each reading, and others once the buffer has changed.
    content = arrays["actions"], arrays["rewards"], leaves_of(arrays["observations"])[0][:1]
    prefix = f"buffer-{zlib.crc32(b''.join(part.tobytes() for part in content)):08x}"
    normaliser = model and model.get_vec_normalize_env()
    habits = habits._replace(normalises=bool(normaliser and normaliser.norm_reward))
    # `VecNormalize` leaves the env's bounds as they are, and `VecFrameStack` reorders them.
    space = unbounded(buffer.observation_space)
    for chunk, _, rows in split(
        **arrays, autoreset=SAME_STEP, observation_space=space, id_prefix=prefix
    ):
        lacks = habits.lacks_last_flag and rows.stop == len(arrays["rewards"])
        chunk.custom_data[HABITS] = habits._replace(lacks_last_flag=lacks)._asdict()
        yield Entry.of(chunk)


def _rollout(buffer: Any, model: Any) -> tuple[dict[str, Any], Habits]:
    """It stores where episodes start. Only the model knows what followed the last row."""
    rows = slice(buffer.buffer_size if buffer.full else buffer.pos)

    def read(name: str, space: Any = None) -> Any:
        return _rows(buffer, getattr(buffer, name), rows, space)

    observations, starts = read("observations", buffer.observation_space), read("episode_starts")
    ends = np.concatenate([starts[1:], np.zeros_like(starts[:1])]) > 0
    # Once `learn` has been called anew, the model is no longer where its buffer ends.
    goes_on = getattr(model, "_last_obs", None) is not None
    if goes_on := goes_on and model.num_timesteps > model._num_timesteps_at_start:
        ends[-1] = model._last_episode_starts
        observations = _with_last(observations, model._last_obs)
    outputs = {key: read(name) for name, key in _OUTPUTS.items()}
    if buffer.full and (buffer.returns.any() or buffer.advantages.any()):
        outputs |= {key: read(name) for name, key in _TARGETS.items()}
    arrays = {
        "observations": observations,
        "actions": read("actions", buffer.action_space),
        "rewards": read("rewards"),
        "terminated": ends,
        "truncated": None,
        "outputs": outputs,
        "starts": starts[0] > 0,
        "action_space": unbounded(buffer.action_space),  # The env got them clipped.
        "endings_known": False,
    }
    discount = float(buffer.gamma), float(buffer.gae_lambda)
    return arrays, Habits(*discount, adds_bootstrap=True, lacks_last_flag=not goes_on)


def _replay(buffer: Any, model: Any) -> tuple[dict[str, Any], Habits]:
    """The oldest row comes first. To save memory, a next observation may be the next row's."""
    size, is_lean = buffer.buffer_size, buffer.optimize_memory_usage
    rows: Any = slice(buffer.pos)
    if buffer.full:
        rows = np.arange(buffer.pos + is_lean, buffer.pos + size) % size

    def read(name: str, space: Any = None, rows: Any = rows) -> Any:
        return _rows(buffer, getattr(buffer, name), rows, space)

    done, space = read("dones") > 0, buffer.action_space
    timeouts = done & (read("timeouts") > 0)
    if model is not None and isinstance(space, spaces.Box):
        space = spaces.Box(-1, 1, space.shape, buffer.actions.dtype)
    arrays = {
        "actions": read("actions", space),
        "rewards": read("rewards"),
        "terminated": done & ~timeouts,
        "truncated": timeouts,
        # With no model, whoever filled the buffer may or may not have scaled a Box action.
        "action_space": None if model is None and isinstance(space, spaces.Box) else space,
        "starts": model is not None and model.num_timesteps == done.size,
        "endings_known": bool(buffer.handle_timeout_termination),
    }
    if is_lean:
        rows = np.append(np.arange(size)[rows], buffer.pos)
    arrays["observations"] = seen = read("observations", buffer.observation_space, rows)
    if not is_lean:
        arrays["next_observations"] = led_to = read("next_observations", buffer.observation_space)
        # A new call of `learn` resets the envs, and leaves no flag.
        arrays["breaks"] = breaks = np.zeros_like(done)
        for before, after in zip(leaves_of(led_to), leaves_of(seen), strict=True):
            differs = unequal(before[:-1], after[1:])
            breaks[1:] |= differs.any(tuple(range(2, differs.ndim))) & ~done[:-1]
    gamma = None if model is None else float(model.gamma)
    return arrays, Habits(gamma, never_bootstraps=not buffer.handle_timeout_termination)


def _rows(buffer: Any, stored: Any, rows: Any, space: Any) -> Any:
    """Some rows as `[T, envs, ...]`, with the space's shapes and whole numbers."""
    if isinstance(stored, dict):
        return {key: _rows(buffer, leaf, rows, space[key]) for key, leaf in stored.items()}
    size, envs = buffer.buffer_size, buffer.n_envs
    if len(stored) != size:  # Training has flattened it, env after env.
        stored = stored.reshape(envs, size, -1).swapaxes(0, 1)
    found = stored.reshape(size, envs, *(() if space is None else space.shape))[rows]
    return found if space is None or isinstance(space, spaces.Box) else found.astype(space.dtype)


def _with_last(observations: Any, last: Any) -> Any:
    if isinstance(observations, dict):
        last = {key: last[key] for key in observations}

    def joined(pair: list[Any]) -> Any:
        return np.concatenate(
            [pair[0], np.reshape(pair[1], pair[0][:1].shape)], dtype=pair[0].dtype, casting="unsafe"
        )

    return zip_leaves(joined, [observations, last])


SB3 = Adapter("a Stable-Baselines3 model or buffer", _knows, _entries)
