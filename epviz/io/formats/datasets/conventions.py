"""Which episodes a file of arrays holds, going by the names and shapes of its members."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from epviz.io import limits
from epviz.io.formats.datasets import members
from epviz.io.formats.datasets.members import FileArray, Nest, Unread, named_leaves
from epviz.io.formats.datasets.step_tables import EpisodeRows, StepTable, jumps

NAMES = {
    "observations": ("observations", "observation", "obs"),
    "actions": ("actions", "action", "acts", "acs"),
    "rewards": ("rewards", "reward", "rews"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "new_obs"),
    "terminated": ("terminals", "terminal", "terminated", "terminateds", "terminations"),
    "truncated": ("timeouts", "timeout", "truncated", "truncateds", "truncations"),
    "done": ("dones", "done", "episode_terminals"),
    "starts": ("episode_starts", "episode_start"),
    "infos": ("infos", "info"),
}
_STATES = {"observations": ("states", "state"), "next_observations": ("next_states", "next_state")}
"""They stand for observations only in a file that has no others."""
_FLAGS = ("terminated", "truncated", "done", "starts")
_BOOKKEEPING = ("version", "discrete_action", "create_mask", "mask_size", "episode_returns")
_NUMBERED = re.compile(r"(observations|actions|rewards|terminated)_(\d{1,18})(?:_(\d{1,9}))?")
_ROW_BYTES, _EPISODE_BYTES = 32, 1024  # What listing them takes, in memory and in the index.
_SCAN_BYTES = 8 << 20


def is_column(name: str) -> bool:
    """Whether a member of this name may be a part of an episode that cannot be done without."""
    top = name.partition("/")[0]
    return any(top in names for names in (*NAMES.values(), *_STATES.values(), ("indices",)))


@dataclass
class FileLayout:
    """What a file was found to hold."""

    episodes: list[tuple[StepTable, EpisodeRows]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Interpreter:
    """Reads the rewards and flags of a file, and as little else as it can.

    Args:
        opener: The Python expression that opens such a file, for the error to show.
    """

    def __init__(self, stored: dict[str, Nest], allowance: limits.Allowance, opener: str) -> None:
        self._stored, self._allowance, self._opener = stored, allowance, opener
        self._layout = FileLayout()
        self._found = {role: [n for n in names if n in stored] for role, names in NAMES.items()}
        if not self._found["observations"]:
            self._found |= {role: [n for n in ns if n in stored] for role, ns in _STATES.items()}
        self._names = {role: names[0] for role, names in self._found.items() if names}

    def layout(self) -> FileLayout:
        """Raises ValueError if the layout is unknown or ambiguous, or the file is damaged."""
        if {"columns", "num_episodes"} <= self._stored.keys():
            self._numbered()
            return self._layout
        if missing := [role for role in ("observations", "actions") if role not in self._names]:
            self._unclear(f"it has no {' or '.join(missing)} under a usual name")
        for role, names in self._found.items():
            if names[1:]:
                self._unclear(f"both {names[0]!r} and {names[1]!r} could be its {role} column")
            if names and role != "infos":
                members.require_readable(self._stored[names[0]], names[0])
        if {"obs", "acts", "indices", "terminal"} <= self._stored.keys():
            self._trajectories()
        else:
            self._flat()
        return self._layout

    def _flat(self) -> None:
        """D4RL, d3rlpy 1 and Stable-Baselines: the episodes follow each other in each column."""
        if "rewards" not in self._names:
            self._unclear("it has no rewards under a usual name")
        if not any(role in self._names for role in _FLAGS):
            self._unclear("no column of a usual name says where its episodes end")
        rewards = self._rewards()
        size = len(rewards)
        table = self._table(rewards, size)
        given = {role: self._flags(role, size) for role in _FLAGS if role in self._names}
        never = np.zeros(size + 1, bool)
        terminated, truncated, done, starts = (given.get(role, never).copy() for role in _FLAGS)
        returns = self._stored.get("episode_returns") if "starts" in given else None
        if isinstance(returns, FileArray) and returns.shape[:1] == (1 + starts[1:size].sum(),):
            starts[size] = True  # It has a return for the last episode too, which is thus whole.
        done[:size] |= starts[1:]
        # Of "terminated", "truncated" and "done", any two give the third.
        if "terminated" not in given:
            terminated = done & ~truncated
        elif "truncated" not in given:
            truncated = done & ~terminated
        is_known = terminated | truncated | ~done
        is_known &= "terminated" in given or "truncated" in given
        terminated |= done & ~truncated
        ended = terminated | truncated
        last = ended.copy()
        if given.keys() == {"terminated"} and table.next_observations is not None:
            last[: max(size - 1, 0)] |= self._unflagged(table, ended)
        last[size - 1] = True
        stops = np.flatnonzero(last[:size]) + 1
        resets = truncated if self._outlasts_goals(terminated, truncated) else ended
        is_start = np.concatenate([starts[:1], resets])
        self._allowance.spend(_EPISODE_BYTES * len(stops))
        for start, stop in zip([0, *stops.tolist()], stops.tolist(), strict=False):
            facts = terminated[stop - 1], truncated[stop - 1], is_start[start], is_known[stop - 1]
            self._layout.episodes.append((table, EpisodeRows(start, stop, *map(bool, facts))))

    def _outlasts_goals(self, terminated: NDArray[np.bool_], truncated: NDArray[np.bool_]) -> bool:
        """Whether the env seems to go on after "terminated", as D4RL's AntMaze does at its goal."""
        repeats = np.count_nonzero(terminated[1:] & terminated[:-1])
        periods = np.diff(np.flatnonzero(truncated))
        if len(periods) < 2 or np.ptp(periods) or not repeats:
            return False
        if not terminated[np.argmax(truncated) : np.flatnonzero(truncated)[-1]].any():
            return False
        self._layout.notes.append(
            f"Its timeouts come every {periods[0]:,} rows whatever terminates between them, and "
            f"{repeats:,} terminal flags follow straight on another. The env may have gone on "
            "without a reset. Each flag still ends an episode."
        )
        return True

    def _unflagged(self, table: StepTable, ended: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Where a time limit may have struck in a file that has no column to say so."""
        size = len(table.rewards) - 1
        width = sum(leaf.row_bytes for _, leaf in named_leaves(table.observations))
        step, found = max(_SCAN_BYTES // width, 1), np.zeros(max(size, 0), bool)

        def read(nest: Nest, rows: slice) -> Nest:
            return members.mapped(members.batched, members.mapped(lambda m: m.read(rows), nest))

        for start in range(0, size, step):
            stop = min(start + step, size)
            following = read(table.next_observations, slice(start, stop))
            found[start:stop] = jumps(
                following, read(table.observations, slice(start + 1, stop + 1))
            )
        if len(rows := np.flatnonzero(found & ~ended[: len(found)])):
            self._layout.notes.append(
                f"It has no timeouts. After {len(rows):,} of its rows, first row {rows[0]:,}, the "
                "next row does not follow on, so the episode is left unfinished there."
            )
        return found

    def _trajectories(self) -> None:
        """imitation: `indices` splits the actions, and each episode has one more observation."""
        members.require_readable(self._stored["indices"], "indices")
        cuts = members.numbers(self._whole("indices"), "indices")
        ended = members.flags(self._whole("terminal"), "terminal").tolist()
        if "rewards" in self._names:
            rewards = self._rewards()
        else:
            size = max((sum(m.shape[:1]) for _, m in named_leaves(self._stored["acts"])), default=0)
            self._allowance.spend(_ROW_BYTES * size)
            rewards = np.zeros(size)
            self._layout.notes.append("It has no rewards, so every reward reads as 0.")
        edges = [0, *map(int, cuts.tolist()), len(rewards)]
        if len(ended) != len(cuts) + 1 or (cuts % 1).any() or (np.diff(edges) <= 0).any():
            raise ValueError(
                f"expected 'indices' to split {len(rewards):,} steps into {len(ended):,} episodes, "
                f"one for each 'terminal', got {reprlib.repr(cuts.tolist())}"
            )
        self._allowance.spend(_EPISODE_BYTES * len(ended))
        table = self._table(rewards, len(rewards) + len(ended), "indices")
        table.has_finals = True
        for at, is_done in enumerate(ended):
            run = EpisodeRows(edges[at], edges[at + 1], is_done, False, True, False, at)
            self._layout.episodes.append((table, run))

    def _numbered(self) -> None:
        """d3rlpy 2: `actions_7` is episode 7's, and `observations_7_1` a part of its tuples."""
        found: dict[int, dict[str, dict[int, Nest]]] = {}
        for name, member in self._stored.items():
            if match := _NUMBERED.fullmatch(name):
                members.require_readable(member, name)
                parts = found.setdefault(int(match[2]), {}).setdefault(match[1], {})
                parts[int(match[3] or -1)] = member
            elif name not in ("columns", "num_episodes", *_BOOKKEEPING):
                self._layout.left_out[name] = "is none of d3rlpy's columns"
        members.require_readable(self._stored["num_episodes"], "num_episodes")
        stated = members.numbers(self._whole("num_episodes"), "num_episodes").tolist()
        if stated != [len(found)]:
            raise ValueError(f"its 'num_episodes' is {stated[0]}, but it holds {len(found):,}")
        before = 0
        for number, own in sorted(found.items()):
            if missing := {"observations", "actions", "rewards", "terminated"} - own.keys():
                raise ValueError(f"it lacks '{min(missing)}_{number}'")
            nests = {
                role: parts[-1] if -1 in parts else tuple(parts[at] for at in sorted(parts))
                for role, parts in own.items()
            }
            paid, flag = (
                members.read_rows(nests[role], None, self._allowance)
                for role in ("rewards", "terminated")
            )
            rewards = members.numbers(paid, f"rewards_{number}")
            ended = bool(members.flags(flag, f"terminated_{number}").any())
            for role in ("observations", "actions"):
                self._require_rows(nests[role], f"{role}_{number}", len(rewards))
            table = StepTable(nests["observations"], nests["actions"], rewards, first_row=before)
            if len(rewards):
                run = EpisodeRows(0, len(rewards), ended, not ended, True, True)
                self._layout.episodes.append((table, run))
            before += len(rewards)

    def _whole(self, name: str) -> Nest:
        return members.read_rows(self._stored[name], None, self._allowance)

    def _rewards(self) -> NDArray[Any]:
        name = self._names["rewards"]
        member = self._stored[name]
        if (
            not isinstance(member, FileArray)
            or not member.shape
            or math.prod(member.shape[1:]) != 1
        ):
            self._unclear(
                f"{name!r} is not one number a step, so it may hold several envs or agents"
            )
        self._allowance.spend(_ROW_BYTES * member.shape[0])
        return members.numbers(self._whole(name), name)

    def _flags(self, role: str, size: int) -> NDArray[np.bool_]:
        """With one more row than the steps. Only starts may have that one in the file."""
        name, padded = self._names[role], np.zeros(size + 1, bool)
        if role != "starts" or getattr(self._stored[name], "shape", ())[:1] != (size + 1,):
            self._require_rows(self._stored[name], name, size)
        column = members.flags(self._whole(name), name)
        padded[: len(column)] = column
        return padded

    def _require_rows(self, nest: Nest, name: str, size: int) -> None:
        if not (found := list(named_leaves(nest, name))):
            self._unclear(f"{name!r} is an empty group")
        for path, member in found:
            if member.shape[:1] != (size,):
                self._unclear(f"expected {size:,} rows in {path!r}, got the shape {member.shape}")

    def _table(self, rewards: NDArray[Any], observations: int, *used: str) -> StepTable:
        nests = {role: self._stored[name] for role, name in self._names.items()}
        size, left_out = len(rewards), self._layout.left_out
        self._require_rows(nests["observations"], self._names["observations"], observations)
        self._require_rows(nests["actions"], self._names["actions"], size)
        if (following := nests.get("next_observations")) is not None:
            self._require_rows(following, name := self._names["next_observations"], size)
            if _shapes(following) != _shapes(nests["observations"]):
                self._unclear(f"{name!r} is not shaped like {self._names['observations']!r}")
        infos = nests.get("infos")
        if isinstance(infos, FileArray) and not _holds_dicts(infos):
            infos = {self._names["infos"]: infos}
        if infos is not None:
            infos = members.with_rows(infos, (size,), left_out, self._names["infos"])
        known = {*self._names.values(), *_BOOKKEEPING, *used}
        others = {name: nest for name, nest in self._stored.items() if name not in known}
        if isinstance(others.get("metadata"), dict):
            others["metadata"] = Unread("describes the file, and no step")
        outputs = members.with_rows(others, (size,), left_out) or {}
        return StepTable(
            nests["observations"], nests["actions"], rewards, following, False, infos, outputs
        )

    def _unclear(self, why: str) -> NoReturn:
        keys = members.listing(_described(self._stored), 30) or "nothing"
        modules = sorted({"numpy", self._opener.partition(".")[0]})
        raise UnclearLayout(
            f"its layout is unknown or ambiguous: {why}. It holds {keys}.\n"
            "If these are steps, arrange them as [T, envs, ...] and say which is which:\n"
            f"  import epviz, {', '.join(modules)}\n  data = {self._opener}\n  {self._call()}"
        )

    def _call(self) -> str:
        """With the keys that are known, and capitals where the user has to choose."""
        rewards = self._stored.get(self._names.get("rewards", ""))
        shape = rewards.shape if isinstance(rewards, FileArray) else ()
        index = "[:]" if math.prod(shape[1:]) > 1 else "[:][:, None]"
        code = {role: _code(self._stored[name], name, index) for role, name in self._names.items()}
        terminated, truncated, done, starts = map(code.get, _FLAGS)
        if starts and not done:
            done = f"numpy.concatenate([{starts}[1:], 0 * {starts}[:1]])"
        if terminated:
            truncated = truncated or (done and f"{done} > {terminated}")
        elif truncated:
            code["terminated"] = f"{done} > {truncated}" if done else f"0 * {truncated}"
        elif done:
            code["terminated"] = done
        roles = "observations", "actions", "rewards", "terminated"
        arguments = [code.get(role) or _code(None, role.upper(), index) for role in roles]
        arguments += [str(truncated), 'autoreset="same-step"']
        if "next_observations" in code:
            arguments += [f"next_observations={code['next_observations']}"]
        if math.prod(shape[2:]) > 1:
            arguments += [f"agents={shape[2]}"]
        return f"episodes = epviz.from_rollout({', '.join(arguments)})"


def _code(nest: Nest, path: str, index: str) -> str:
    """The expression for a column of `data`. A group is spelt out as a dict."""
    if not isinstance(nest, dict):
        return f"data[{path!r}]{index}"
    parts = (f"{key!r}: {_code(part, f'{path}/{key}', index)}" for key, part in nest.items())
    return f"{{{', '.join(parts)}}}"


class UnclearLayout(ValueError):
    """Its text has several lines, and ends in code."""


def _described(stored: dict[str, Nest]) -> Iterator[str]:
    for path, member in named_leaves(stored):
        is_read = isinstance(member, FileArray)
        yield f"{path!r} {list(member.shape)} {member.dtype}" if is_read else f"{path!r} (not read)"


def _shapes(nest: Nest) -> dict[str, tuple[int, ...]]:
    return {path: member.shape[1:] for path, member in named_leaves(nest)}


def _holds_dicts(member: FileArray) -> bool:
    if not member.dtype.hasobject or len(member.shape) != 1:
        return False
    return all(row is None or isinstance(row, dict) for row in member.read())
