"""One way through an episode: the moves that were made, and making them again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from epviz.checks.comparing import contrast
from epviz.checks.differences import Difference, diff
from epviz.engine.chunks import add_frame
from epviz.engine.values import copied, freeze, same
from epviz.engine.view import ChunkView
from epviz.envs.masks import MASK
from epviz.envs.playthrough import Playthrough
from epviz.envs.policies import Choice
from epviz.live.breakpoints import Lookout, shown_id
from epviz.live.takeover import instead_of
from epviz.wording import named, shorten

Move = dict[Hashable, Choice]
"""What is kept of each acting agent's choice at one env step."""

_SEED_ADVICE = (
    "So the env does not follow from its seed and the actions alone. Have reset(seed=...) seed all "
    "that it draws from, and clear all that an earlier episode left behind."
)


class LineOfPlay:
    """A playthrough that keeps its moves.

    Attributes:
        moves: One for each env step, and a last one if the env raised on it.
    """

    def __init__(self, play: Playthrough) -> None:
        self.play, self.lookout = play, Lookout(play)
        self.moves: list[Move] = []
        self.taken_over: list[tuple[Hashable, int]] = []
        self._chosen: dict[Hashable, tuple[Choice, Choice] | Exception] = {}

    def choice(self, agent: Hashable) -> Choice:
        """The policy's, for the next step. It is asked once, since asking may change its state."""
        return self._ask(agent)[0]

    def last_observation(self, agent: Hashable) -> Any:
        """As it was recorded."""
        episode = self.play.episode
        own = episode.agent_episodes[agent] if self.play.driver.multi_agent else episode
        return own.get_observations(-1)

    def step(self, instead: Mapping[Hashable, Any]) -> None:
        """Plays the policy's choices, but for the agents that have an action in `instead`."""
        actions, move, env_t = {}, {}, len(self.play.episode)
        for agent in self.play.latest.actors:
            if agent in instead:
                actions[agent], move[agent] = instead[agent], self._replaced(agent, instead[agent])
            else:
                choice, move[agent] = self._ask(agent)
                actions[agent] = choice.action
        self._make(actions, move)
        self.taken_over += ((shown_id(agent), env_t) for agent in instead)

    def abandon(self) -> None:
        """The env is no longer where this line has left it."""
        self.play.driver.running = False

    def replay(self, old: LineOfPlay, env_t: int) -> None:
        """Plays the first steps of `old`. Raises ValueError if the env does not give the same."""
        play, failure = self.play, None
        try:
            play.reset()
            for move in old.moves[:env_t]:
                if not play.running or set(play.latest.actors) != move.keys():
                    break
                for agent in play.latest.actors:
                    with suppress(Exception):  # It is asked only to bring its state up to date.
                        self._ask(agent)
                self._make(copied({agent: kept.action for agent, kept in move.items()}), move)
        except Exception as error:
            failure = error
        self._require_same(old, env_t, failure)
        self.taken_over = [place for place in old.taken_over if place[1] < env_t]
        before = ChunkView(old.play.episode)
        for at in range(env_t + 1):
            if (frame := before.frame_at(at)) is not None:
                add_frame(play.episode, at, frame)
        if before.film:
            play.expect_frames()

    def _ask(self, agent: Hashable) -> tuple[Choice, Choice]:
        if agent not in self._chosen:
            try:
                self._chosen[agent] = self.play.choose(agent)
            except Exception as error:
                self._chosen[agent] = error
        if isinstance(chosen := self._chosen[agent], Exception):
            self.play.note_choosing(agent)
            raise chosen
        return chosen

    def _replaced(self, agent: Hashable, action: Any) -> Choice:
        try:
            kept = self._ask(agent)[1]
        except Exception:  # The user may play on for a policy that has failed.
            life = self.play.life(agent)
            return Choice(freeze(action), dict.fromkeys(() if life is None else life.output_names))
        if same(kept.action, action):
            return kept
        result: Choice = freeze(instead_of(kept, action, self.play.driver.space("action", agent)))
        return result

    def _make(self, actions: dict[Hashable, Any], move: Move) -> None:
        self._chosen = {}
        self.moves.append(move)
        try:
            self.play.step(actions, move)
            self.play.stop_if_stalled()
        except BaseException:
            self.abandon()
            self.play.salvage()
            raise

    def _require_same(self, old: LineOfPlay, env_t: int, failure: Exception | None) -> None:
        play = self.play
        reached = len(play.episode) if play.started else -1
        found = diff(old.play.episode[:reached], play.episode[:]) if play.started else []
        if first := next(filter(_is_the_envs, found), None):
            whose = "" if first.leaf.startswith("episode/") else f" of {named(first.agent_id)}"
            at = first.env_t
            what = f"{first.leaf}{whose}, first time and replay: {contrast(first.a, first.b)}"
        elif failure is not None:
            at, what = reached + 1, f"it raised {shorten(repr(failure), 300)}"
        elif reached < env_t:
            at, what = reached, "other agents were to act next"
        else:
            return
        seeded = "no seed" if play.seed is None else f"seed {play.seed}"
        way_out = f"rewind to env step {at - 1} or earlier, or " if at else ""
        raise ValueError(
            f"Cannot rewind to env step {env_t}. Played again with {seeded} and the same actions, "
            f"the env first differs at env step {at} ({what}). {_SEED_ADVICE} The recording stays, "
            f"but cannot go on, since the env was reset: {way_out}begin the next episode."
        ) from failure


def _is_the_envs(difference: Difference) -> bool:
    """Infos may differ, since they often hold times and counts of earlier episodes."""
    kind, *path = difference.leaf.split("/")
    return kind in ("obs", "rewards", "end", "episode") or (kind == "infos" and path[:1] == [MASK])
