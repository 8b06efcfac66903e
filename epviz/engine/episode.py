"""What single-agent and multi-agent episodes have in common: a window, and what is done to it."""

from __future__ import annotations

import builtins
import copy
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Self

from epviz.engine import leaves, lookups
from epviz.engine.errors import AgentID, EpisodeError, Violation
from epviz.engine.joins import join
from epviz.engine.lookups import Indices
from epviz.engine.track import Track
from epviz.engine.track_buffers import EXTRAS
from epviz.engine.transitions import ByAgent, add_step
from epviz.engine.values import copied
from epviz.engine.window import Provenance, Window


class Episode(ABC):
    """A chunk of an episode. Changing one never changes another, although they share payloads."""

    id_: str
    _window: Window
    _start_time: float | None = None
    _last_step_time: float | None = None
    _ATTRIBUTES: ClassVar = frozenset({"_window", "_start_time", "_last_step_time"})
    _draw: ClassVar[Callable[[Any], str | None]] = lambda _: None  # `epviz` sets the timeline's.

    @property
    @abstractmethod
    def custom_data(self) -> dict[Any, Any]:
        """A dict for the user's own notes. Cuts and slices get copies; concat merges them."""

    @abstractmethod
    def _like(self, window: Window) -> Self:
        """An episode with this one's ids and spaces and a copy of its custom data."""

    @abstractmethod
    def _introduce(self, agent: AgentID, track: Track) -> None:
        """Gives the track of a new agent its ids and spaces."""

    @abstractmethod
    def _set(self, what: str, key: Any, new_data: Any, at: Indices, as_lookback: bool) -> None:
        """Overwrites one kind of data. `key` names an extra output."""

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """What `from_state` needs to rebuild this episode exactly."""

    @staticmethod
    @abstractmethod
    def from_state(state: Any) -> Episode: ...

    def _readable(self) -> Window:
        """The window in which this episode's steps count."""
        return self._window

    def _writable(self, operation: str) -> Window:
        """The window, for an operation that adds steps or changes their storage."""
        return self._window

    @property
    def violations(self) -> list[Violation]:
        """What `epviz.record` could not apply, and what an import found contradictory."""
        return list(self._window.violations)

    @property
    def is_numpy(self) -> bool:
        """Whether the getters return numpy batches, rather than lists or tensors."""
        return self._window.packed and self._window.device is None

    @property
    def device(self) -> Any:
        """The torch device of the tensors among the payloads, or None if there are none."""
        return self._window.device

    def to_numpy(self) -> Self:
        """Stacks every column but the infos into numpy arrays, in place. It can still grow."""
        if not self.is_numpy:
            self._writable("convert").pack(None)
        return self

    def to(self, device: Any) -> Self:
        """Stacks every column but the infos into torch tensors on `device`, in place."""
        self._writable("convert").pack(leaves.resolve_device(device))
        return self

    def set_observations(
        self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrites observations with copies. The indices count agent steps.

        A multi-agent episode takes `new_data` as `{agent: values}`.
        """
        self._set("observations", None, new_data, at_indices, neg_index_as_lookback)

    def set_actions(
        self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrites the actions of complete transitions; see `set_observations`."""
        self._set("actions", None, new_data, at_indices, neg_index_as_lookback)

    def set_rewards(
        self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Each new reward replaces all the parts in which the old one was paid."""
        self._set("rewards", None, new_data, at_indices, neg_index_as_lookback)

    def set_extra_model_outputs(
        self,
        *,
        key: str,
        new_data: Any,
        at_indices: Indices = None,
        neg_index_as_lookback: bool = False,
    ) -> None:
        """Overwrites an extra output. With no indices, a single-agent episode adds a new one."""
        self._set(EXTRAS, key, new_data, at_indices, neg_index_as_lookback)

    def get_frame(self, env_t: int = -1) -> Any:
        """What the env drew at an env step: an array of bytes, or text. None if it was not kept.

        `env_t` counts from the episode's reset, as the timeline does, also in a later chunk. A
        negative one counts back from the chunk's end.
        """
        window = self._readable()
        first, at = window.start - window.lookback, operator.index(env_t)
        at += window.stop + 1 if at < 0 else 0
        if not first <= at <= window.stop:
            raise IndexError(f"Expected an env step from {first} to {window.stop}, got {env_t}.")
        frame = window.film.at(at) if window.film else None
        return None if frame is None else frame.value()

    def validate(self) -> None:
        """Raises EpisodeError if the columns do not fit each other."""
        self._window.validate()

    def cut(self, len_lookback_buffer: int = 0) -> Self:
        """The empty chunk that continues this one, which stays as it is.

        The lookback, in env steps, grows to reach the last observation of every waiting agent,
        whose open transition completes in the successor.
        """
        return self._like(self._readable().cut(len_lookback_buffer))

    def split(self, at: Any, len_lookback_buffer: int = 1) -> list[Self]:
        """The chunks that a runner would have made by cutting `at` these steps from the start.

        Each transition is in exactly one of them. They share this episode's payloads.
        """
        window = self._readable()
        if len_lookback_buffer < 0:
            raise ValueError(f"Expected a lookback of 0 or more, got {len_lookback_buffer}.")
        edges = [window.start + edge for edge in lookups.split_bounds(at, len(window))]
        parts = [window.slice(window.start, edges[1], window.lookback, False)]
        parts[0].asked_lookback = window.asked_lookback
        for start, stop in pairwise(edges[1:]):
            parts.append(window.slice(start, stop, len_lookback_buffer, True))
            parts[-1].violations = [v for v in parts[-1].violations if v.env_t > start]
        for part in parts:
            part.provenance = Provenance.CUT
        return [self._like(part) for part in parts]

    def _slice(self, slice_: builtins.slice, lookback: int | None, keep_crossing: bool) -> Self:
        window = self._readable()
        start, stop = lookups.slice_bounds(slice_, window.stop - window.start)
        lookback = window.lookback if lookback is None else lookback
        return self._like(
            window.slice(window.start + start, window.start + stop, lookback, keep_crossing)
        )

    def concat_episode(self, other: Self) -> None:
        """Appends the chunk that follows this one, in place. `other` stays as it is.

        Raises:
            EpisodeError: The ids differ, the edges do not meet, or the chunks disagree there.
        """
        if not isinstance(other, type(self)) and not isinstance(self, type(other)):
            raise TypeError(
                f"Expected an epviz {type(self).__name__}, got {type(other).__module__}."
                f"{type(other).__name__}. Convert RLlib's episodes with `epviz.from_rllib`."
            )
        if other.id_ != self.id_:
            raise EpisodeError(
                f"Cannot concat: expected a chunk of episode {self.id_!r}, got one of "
                f"{other.id_!r}. Group the chunks by `id_` first."
            )
        join(self._writable("concat"), other._readable())
        self.custom_data.update(copied(other.custom_data))
        if other._window.origin is None:
            self._window.origin = None
        self._take_tables([other])

    def _take_tables(self, later: Sequence[Self]) -> None:  # noqa: B027
        """Adds the modules and spaces of the agents that join in later chunks."""

    def env_steps(self) -> int:
        """The number of env steps, without the lookback."""
        return len(self)

    def get_duration_s(self) -> float:
        """The seconds from the reset, or from this chunk's first step, to its last step."""
        if self._last_step_time is None or self._start_time is None:
            return 0.0
        return self._last_step_time - self._start_time

    def _history(self) -> dict[str, Any]:
        """The entries of a state that say how and when the chunk came to be."""
        return {
            "provenance": self._window.provenance.value,
            "_start_time": self._start_time,
            "_last_step_time": self._last_step_time,
        }

    def _restore_history(self, state: Mapping[str, Any]) -> None:
        window = self._window
        self._start_time = state.get("_start_time")
        self._last_step_time = state.get("_last_step_time")
        if state.get("provenance") is not None:
            window.provenance = Provenance(state["provenance"])
        else:
            by_rllib = window.inferred or "window" not in state
            window.presume_provenance(by_rllib, timed=self._start_time is not None)

    def _record_step(
        self,
        observations: ByAgent,
        actions: ByAgent,
        rewards: ByAgent,
        infos: ByAgent | None = None,
        terminateds: ByAgent | None = None,
        truncateds: ByAgent | None = None,
        extra_model_outputs: ByAgent | None = None,
    ) -> None:
        """`add_env_step`, but what is bad about the step goes to `violations`.

        The data is always by agent. A lone agent's id is None, and its flags are under "__all__".
        """
        data = observations, actions, rewards, infos, terminateds, truncateds, extra_model_outputs
        add_step(self._writable("step"), *data, self._introduce, False)
        self._clock_step()

    def _clock_step(self) -> None:
        self._last_step_time = time.perf_counter()
        if self._start_time is None:
            self._start_time = self._last_step_time

    def add_temporary_timestep_data(self, *args: Any, **kwargs: Any) -> None:
        """Withdrawn, as in RLlib."""
        raise ValueError("Temporary timestep data is withdrawn. Use `custom_data`.")

    get_temporary_timestep_data = add_temporary_timestep_data

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, item: builtins.slice) -> Self:
        return self._slice(item, None, False)

    def _repr_html_(self) -> str | None:
        return Episode._draw(self)

    def __copy__(self) -> Self:
        """An independent episode that shares the payloads."""
        twin = self._like(self._readable().copy())
        twin._start_time, twin._last_step_time = self._start_time, self._last_step_time
        vars(twin).update(self._added())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """It goes the way of a pickle, but keeps the tie to its run, and shares the frames."""
        bare, window = self, self._readable()
        if window.film:
            bare = self.__copy__()
            bare._window.film = None
        build, arguments, added = bare.__reduce__()
        twin: Self = build(*copy.deepcopy(arguments, memo))
        memo[id(self)], twin._window.origin, twin._window.film = twin, window.origin, window.film
        vars(twin).update(copy.deepcopy(added or {}, memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        kind, state = type(self), self._state()
        if kind.__module__.startswith("epviz."):
            return kind.from_state, (state,), self._added() or None
        return _as_subclass, (kind, state), self._added() or None

    def _added(self) -> dict[str, Any]:
        """The attributes that a subclass or the user has set."""
        return {name: value for name, value in vars(self).items() if name not in self._ATTRIBUTES}


def _as_subclass(kind: type[Episode], state: dict[str, Any]) -> Episode:
    """Pickles name this. It calls no constructor of the subclass, whose arguments are unknown."""
    episode = kind.from_state(state)
    episode.__class__ = kind
    return episode


def concat(chunks: Any) -> Any:
    """A new episode made of consecutive chunks of one episode. The chunks stay as they are."""
    parts = list(chunks) if not isinstance(chunks, Episode) else [chunks]
    if not parts:
        raise ValueError("Expected at least one chunk to concat, got none.")
    if not isinstance(parts[0], Episode):
        raise TypeError(
            f"Expected epviz episodes, got {type(parts[0]).__module__}.{type(parts[0]).__name__}. "
            "Convert RLlib's episodes with `epviz.from_rllib`."
        )
    whole = copy.copy(parts[0])
    # At once, since a table of spaces is copied whenever it grows.
    whole._take_tables([part for part in parts[1:] if isinstance(part, type(whole))])
    for part in parts[1:]:
        whole.concat_episode(part)
    return whole


def return_text(episode: Any) -> str:
    """A return for `repr`, which must not wait for a device."""
    device = episode.device
    return str(episode.get_return()) if device is None or device.type == "cpu" else f"<{device}>"
