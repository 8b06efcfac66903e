"""Two small games with RLlib's multi-agent env API, which need neither Ray nor PettingZoo.

In that API, an agent acts in a step if, and only if, the step before gave it an observation.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

__all__ = ["Rescue", "TicTacToe"]

_ByAgent = dict[str, Any]
_StepResult = tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]

_CELLS = np.arange(9).reshape(3, 3)
_LINES = np.array([*_CELLS, *_CELLS.T, _CELLS.diagonal(), np.fliplr(_CELLS).diagonal()])


class TicTacToe:
    """Players "x" and "o" take turns. The winning move pays its player 1 and the other -1.

    An observation holds the `board` (1: mine, -1: theirs, 0: free) and an `action_mask`. An action
    is a cell, counted row by row. Playing a taken cell loses the game.
    """

    def __init__(self) -> None:
        self.possible_agents = ["x", "o"]
        observation_space = spaces.Dict(
            board=spaces.Box(-1, 1, (3, 3), np.int8), action_mask=spaces.MultiBinary(9)
        )
        self.observation_spaces = dict.fromkeys(self.possible_agents, observation_space)
        self.action_spaces: _ByAgent = dict.fromkeys(self.possible_agents, spaces.Discrete(9))
        self.reset()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[_ByAgent, _ByAgent]:
        """Clear the board. The game has no chance in it, so `seed` changes nothing."""
        self._board = np.zeros(9, np.int8)
        self._mover, self._other = self.possible_agents
        return {self._mover: self._observe(self._mover)}, {}

    def step(self, actions: _ByAgent) -> _StepResult:
        """Play the move of the player whose turn it is."""
        mover, other = self._mover, self._other
        cell = int(actions[mover])
        if self._board[cell]:
            return self._finish({mover: -1.0, other: 1.0}, f"{mover} played a taken cell")
        self._board[cell] = self._mark(mover)
        if (self._board[_LINES] == self._mark(mover)).all(axis=1).any():
            return self._finish({mover: 1.0, other: -1.0}, f"{mover} won")
        if self._board.all():
            return self._finish({mover: 0.0, other: 0.0}, "draw")
        self._mover, self._other = other, mover
        return {other: self._observe(other)}, {other: 0.0}, {}, {}, {}

    def _finish(self, rewards: _ByAgent, result: str) -> _StepResult:
        observations = {player: self._observe(player) for player in self.possible_agents}
        infos = {player: {"result": result} for player in self.possible_agents}
        return observations, rewards, {"__all__": True}, {}, infos

    def _observe(self, player: str) -> dict[str, np.ndarray]:
        return {
            "board": self._board.reshape(3, 3) * self._mark(player),
            "action_mask": (self._board == 0).astype(np.int8),
        }

    @staticmethod
    def _mark(player: str) -> int:
        return 1 if player == "x" else -1


_SIZE = 8
_MOVES = np.array([(0, 0), (-1, 0), (0, 1), (1, 0), (0, -1)])
_GROUND, _CASUALTY, _FIRE = range(3)
_TERRAIN_COLOURS = np.array([(226, 232, 220), (20, 140, 90), (215, 70, 40)], np.uint8)
_OWN_COLOUR = (30, 110, 210)
_MEDIC_CALLED, _MEDIC_ARRIVES = 2, 3


@dataclass
class _Rescuer:
    cell: tuple[int, int]
    hp: int
    pace: tuple[int, int]  # the fewest and the most env steps that a move takes
    ready_at: int = 0  # the env step of its next observation


class Rescue:
    """A scout, a carrier and a medic, each on its own clock, search a burning map for casualties.

    - A move (stay, up, right, down, left) takes the scout 1 env step, the medic 1 or 2, and the
      carrier 2 to 4. An agent observes only when its move is over.
    - Reaching a casualty pays the scout or the medic 1, and the carrier 3. The carrier also gets
      0.5 for each one that the others reach, even while it is under way.
    - Each step in a fire costs a hit point and a reward of 1. Losing the last hit point costs 2
      instead, and terminates the agent.
    - The medic is paid 0.5 at step 2, when it is called out, and first observes at step 3.
    - After `time_limit` steps, the survivors are paid 2 each and truncated.

    An observation holds the position `pos`, the hit points `hp`, and `view`, an RGB map.
    """

    def __init__(self, time_limit: int = 14) -> None:
        self.time_limit = time_limit
        self.possible_agents = ["scout", "carrier", "medic"]
        observation_space = spaces.Dict(
            pos=spaces.Box(0, _SIZE - 1, (2,), np.float32),
            hp=spaces.Box(0, 9, (), np.int8),
            view=spaces.Box(0, 255, (_SIZE, _SIZE, 3), np.uint8),
        )
        self.observation_spaces = dict.fromkeys(self.possible_agents, observation_space)
        self.action_spaces: _ByAgent = dict.fromkeys(
            self.possible_agents, spaces.Discrete(len(_MOVES))
        )
        self._rng = np.random.default_rng()
        self.reset()

    @staticmethod
    def module_for(agent_id: Any, episode: Any = None) -> str:
        """An `agent_to_module_mapping_fn`: the scout is "fast", and the others share "slow"."""
        return "fast" if agent_id == "scout" else "slow"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[_ByAgent, _ByAgent]:
        """Draw a new map, and put the scout and the carrier on it."""
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._t = 0
        self._map = self._rng.choice(3, (_SIZE, _SIZE), p=[0.62, 0.24, 0.14])
        self._team = {
            "scout": _Rescuer((1, 1), hp=9, pace=(1, 1)),
            "carrier": _Rescuer((4, 3), hp=9, pace=(2, 4)),
        }
        for rescuer in self._team.values():
            self._map[rescuer.cell] = _GROUND
        return self._observe(list(self._team))

    def step(self, actions: _ByAgent) -> _StepResult:
        """Start the moves of the agents that just observed, and let one env step pass."""
        for name, action in actions.items():
            rescuer = self._team[name]
            row, column = np.clip(_MOVES[int(action)] + rescuer.cell, 0, _SIZE - 1)
            rescuer.cell = (int(row), int(column))
            rescuer.ready_at = self._t + int(self._rng.integers(*rescuer.pace, endpoint=True))
        self._t += 1

        rewards = self._pay()
        if self._t == _MEDIC_CALLED and self._t < self.time_limit:
            rewards["medic"] = 0.5
        if self._t == _MEDIC_ARRIVES and self._t < self.time_limit:
            self._team["medic"] = _Rescuer((6, 6), hp=1, pace=(1, 2), ready_at=self._t)

        fallen = [name for name, rescuer in self._team.items() if rescuer.hp == 0]
        time_is_up = self._t >= self.time_limit
        observers = [
            name
            for name, rescuer in self._team.items()
            if rescuer.ready_at == self._t or name in fallen or time_is_up
        ]
        observations, infos = self._observe(observers)
        for name in fallen:
            del self._team[name]
        if time_is_up:
            for name in self._team:
                rewards[name] += 2.0
        rewards = {name: paid for name, paid in rewards.items() if paid or name in observers}
        terminateds = {**dict.fromkeys(fallen, True), "__all__": not self._team}
        truncateds = {"__all__": time_is_up and bool(self._team)}
        if fallen and time_is_up:  # "__all__" would truncate the fallen too.
            truncateds = dict.fromkeys(self._team, True)
            del terminateds["__all__"]
        return observations, rewards, terminateds, truncateds, infos

    def _pay(self) -> dict[str, float]:
        rewards = dict.fromkeys(self._team, 0.0)
        for name, rescuer in self._team.items():
            terrain = self._map[rescuer.cell]
            if terrain == _FIRE:
                rescuer.hp -= 1
                rewards[name] -= 1.0 if rescuer.hp else 2.0
            elif terrain == _CASUALTY and rescuer.ready_at == self._t:
                self._map[rescuer.cell] = _GROUND
                rewards[name] += 3.0 if name == "carrier" else 1.0
                if name != "carrier" and "carrier" in rewards:
                    rewards["carrier"] += 0.5
        return rewards

    def _observe(self, names: list[str]) -> tuple[_ByAgent, _ByAgent]:
        observations, infos = {}, {}
        for name in names:
            rescuer = self._team[name]
            view = _TERRAIN_COLOURS[self._map]
            view[rescuer.cell] = _OWN_COLOUR
            observations[name] = {
                "pos": np.array(rescuer.cell, np.float32),
                "hp": np.array(rescuer.hp, np.int8),
                "view": view,
            }
            infos[name] = {"casualties_left": int((self._map == _CASUALTY).sum())}
        return observations, infos
