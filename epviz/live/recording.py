"""`record`: run an env, and keep what happened as episodes."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from epviz.engine.errors import require_int
from epviz.engine.view import ChunkView
from epviz.envs.actions import Policies
from epviz.envs.playthrough import Arena, ModuleMapping, Playthrough
from epviz.envs.rendering import DREW_NOTHING, why_no_frames
from epviz.live.breakpoints import MAX_EPISODES, Breakpoint, Lookout, breakpoints_of, none_hit


def record(
    env: Any,
    policy: Policies = None,
    *,
    episodes: int | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    agent_to_module_mapping_fn: ModuleMapping | None = None,
    views: Any = None,
    device: Any = None,
    render: bool = False,
    until: Any = None,
) -> list[Any]:
    """Play episodes in a Gymnasium, PettingZoo (AEC or parallel) or RLlib-style multi-agent env.

    An env that breaks its protocol is still recorded: see `episode.violations`. If the env or the
    policy raises, the exception carries what was recorded until then as `epviz_episodes`.

    Args:
        env: The env. It is reset for each episode, unless it has just begun another game by
            itself, and it is not closed. A vector env (Gymnasium's, Stable-Baselines3's or VMAS)
            plays an episode on each of its envs, and is then reset for the next round.
        policy: A function from an observation to an action. It also gets the agent's id and info
            if it has parameters named `agent_id` (or `agent`) and `info`. A dict gives each agent
            id or module id its own policy. None plays at random, within the `"action_mask"` of the
            observation or the info. To store extra model outputs, return `(action, outputs)`, or a
            dict of outputs with the action under `"actions"`. A Stable-Baselines3 model, or its
            `predict` method, is a policy too.
        episodes: How many episodes to play: by default one. With `until` it is the most, and by
            default 1,000.
        max_steps: The most env steps of each episode. One that reaches it is left unfinished: it
            is neither terminated nor truncated.
        seed: Episode `i` seeds the env's reset and the random actions with `seed + i`.
        agent_to_module_mapping_fn: `(agent_id, episode) -> module_id`, as in RLlib.
        views: View requirements, or a dict of them by module id. The policy then gets an input
            dict in place of the observation, and its results may have a batch axis of 1. A policy
            with `view_requirements` or `get_initial_state` always gets one.
        device: Gives the policy tensors there. By default a torch module gets them on its own.
        render: Whether to keep what `env.render()` gives, picture or text, at each env step.
        until: Stops at the first step at which this holds, which is then the last step of the
            last episode. It is a rule, an env step, "reward", "end", "finding", a finding's code,
            or a list of those. A warning says if none ever held.

    Returns:
        A `MultiAgentEpisode` for each episode, or a `SingleAgentEpisode` for a single-agent env.

    Example:
        >>> from epviz.envs.examples import TicTacToe
        >>> first_free = lambda observation: observation["action_mask"].argmax()
        >>> record(TicTacToe(), first_free)[0].get_actions(agent_ids="o", env_steps=False)
        {'o': [np.int64(1), np.int64(3), np.int64(5)]}
    """
    arena = Arena(env, policy, seed, agent_to_module_mapping_fn, views, device)
    breakpoints = breakpoints_of(until)
    if episodes is None:
        episodes = MAX_EPISODES if breakpoints else 1
    require_int("episodes", episodes, least=1)
    if max_steps is not None:
        require_int("max_steps", max_steps, least=0)
    if render and (problem := why_no_frames(arena.env)):
        raise ValueError(problem)

    match = _Match(arena, max_steps, render, breakpoints)
    plays, is_hit = match.plays, False
    try:
        while len(plays) < episodes and not is_hit:
            is_hit = match.play_round(min(arena.size, episodes - len(plays)))
    except (Exception, KeyboardInterrupt) as error:
        if plays:  # Otherwise an argument is wrong, and the env has not been touched.
            doing = f"{plays[match.busy_with].doing} in episode {match.busy_with}"
            _explain(error, doing, [play.salvage() for play in plays if play.started])
        raise
    if render and not any(ChunkView(play.episode).film for play in plays):
        warnings.warn(DREW_NOTHING, stacklevel=2)
    if breakpoints and not is_hit:
        warnings.warn(none_hit(breakpoints, episodes), stacklevel=2)
    return [play.episode for play in plays]


@dataclass
class _Match:
    """Plays round after round. A round is one episode, or one on each env of a vector env.

    Attributes:
        busy_with: The number of the episode that was last worked on.
    """

    arena: Arena
    max_steps: int | None
    render: bool
    breakpoints: Sequence[Breakpoint]
    plays: list[Playthrough] = field(default_factory=list)
    busy_with: int = 0

    def play_round(self, size: int) -> bool:
        """Returns whether a breakpoint was hit. The first episode that hits one is the last."""
        first, is_hit = len(self.plays), False
        resumes = bool(first) and self.plays[-1].driver.restarted
        going = {index: self.arena.playthrough(first + index, index=index) for index in range(size)}
        self.plays += going.values()
        lookouts = {index: Lookout(play) for index, play in going.items()}
        for index, play in self._each(first, going):
            lookouts[index].watch(self.breakpoints)
            play.reset(resumes)
        while True:
            for index, play in self._each(first, going):
                if self.render:
                    play.keep_frame()
                is_last = not play.running or play.driver.env_t == self.max_steps
                if self.breakpoints and lookouts[index].look(is_last) is not None:
                    is_hit, going = True, {i: one for i, one in going.items() if i < index}
                    del self.plays[first + index + 1 :]
                    break
                if is_last:
                    del going[index]
            if not going:
                return is_hit
            self._step(first, going)

    def _step(self, first: int, going: dict[int, Playthrough]) -> None:
        for _, play in self._each(first, going):
            play.choose_all(len(going) == 1)
        self.busy_with = first + min(going)  # A vector env does not tell which of its envs raised.
        self.arena.step_together(going)
        for _, play in self._each(first, going):
            play.step_as_chosen()
            if self.max_steps is None:
                play.stop_if_stalled()

    def _each(self, first: int, going: dict[int, Playthrough]) -> Iterator[tuple[int, Playthrough]]:
        for index, play in list(going.items()):
            self.busy_with = first + index
            yield index, play


def _explain(error: BaseException, doing: str, episodes: list[Any]) -> None:
    """Say where the recording was, and hand over what it had."""
    error.add_note(f"epviz.record was {doing}.")
    vars(error)["epviz_episodes"] = episodes
    if episodes:
        error.add_note("To see what led up to this: epviz.show(sys.last_value.epviz_episodes)")
