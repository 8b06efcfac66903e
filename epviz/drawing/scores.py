"""What another policy makes of recorded steps: `show(..., policy=)`.

The steps are added to a new episode one by one, with that policy's outputs in place of the recorded
ones. So it sees the recorded past with its own recurrent state, and is called as `record` calls it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tree

from epviz.checks.distributions import DIST_INPUTS, LOGP, Draw, Pick, drawn_in, read_parts
from epviz.engine import MultiAgentEpisode
from epviz.engine.leaves import to_host
from epviz.engine.values import freeze, map_leaves
from epviz.engine.view import AgentView, ChunkView
from epviz.envs.actions import Cast, Policies, mapping_of
from epviz.envs.policies import Situation
from epviz.envs.teams import Team, happening_at
from epviz.io.formats.capture import MODEL_ACTIONS
from epviz.io.trained import Floats
from epviz.rllib.connectors import has_been_through_runner
from epviz.wording import LONE_AGENT, named, shorten

UNASKED = 1000
"""An episode is scored for so many decisions before the user has to ask for more."""


class Scorer:
    """The user's policy. A bad one is refused at once."""

    def __init__(self, policy: Policies, views: Any = None) -> None:
        Cast(policy, views, None)
        self.policy, self.views = policy, views
        name = str(policy) if isinstance(policy, Team) else getattr(policy, "__name__", "")
        self.name = shorten(name, 40) if name and name != "<lambda>" else "the given policy"


class Scored:
    """One agent's decisions, in order.

    Attributes:
        actions: What the policy would play, and `played` what was recorded.
        module_id: The module that a multi-agent checkpoint has used.
        late_starts: The env steps at which its memory began although the agent had a past.
        skipped: The connectors that were left out, since RLlib had already run them.
        failure: The env step at which the policy raised, and what. It is not asked again.
    """

    def __init__(self, space: Any) -> None:
        self.space, self.module_id = space, None
        self.env_t: list[int] = []
        self.actions: list[Any] = []
        self.played: list[Any] = []
        self.outputs: list[dict[str, Any]] = []
        self.late_starts: list[int] = []
        self.skipped: Sequence[str] = ()
        self.failure: tuple[int, Exception] | None = None

    def row_at(self, env_t: int) -> int | None:
        row = bisect_left(self.env_t, env_t)
        return row if self.env_t[row : row + 1] == [env_t] else None

    def parts(self, rows: slice = slice(None)) -> list[Pick | Draw] | None:
        """Its distributions, with its own draws. None if they cannot be read for sure."""
        outputs = self.outputs[rows]
        if not outputs or any(DIST_INPUTS not in one for one in outputs):
            return None
        pairs = zip(outputs, self.actions[rows], strict=True)
        drawn = _stacked([drawn_in(one, action) for one, action in pairs])
        inputs, logp = (_stacked([one.get(key) for one in outputs]) for key in (DIST_INPUTS, LOGP))
        return read_parts(self.space, inputs, drawn, logp)

    def parts_as_played(self, rows: slice = slice(None)) -> list[Pick | Draw] | None:
        """The same with the recorded action as the chosen one, if all its parts are discrete."""
        parts = self.parts(rows)
        if parts is None or not all(isinstance(part, Pick) for part in parts):
            return None
        inputs = _stacked([one[DIST_INPUTS] for one in self.outputs[rows]])
        return read_parts(self.space, inputs, _stacked(self.played[rows]))

    def gaps(self, rows: slice, as_drawn: bool) -> Floats | None:
        """How far its actions are from those played. None if the two are not of one form.

        A discrete part that differs counts as 1, and a float32's rounding as nothing.
        """
        own = self.actions[rows]
        if as_drawn:
            own = list(map(drawn_in, self.outputs[rows], own))
        ours, theirs = (tree.flatten(_stacked(actions)) for actions in (own, self.played[rows]))
        squares = np.zeros(len(own))
        try:
            for a, b in zip(ours, theirs, strict=True):
                a, b = (np.reshape(leaf, (len(own), -1)) for leaf in (a, b))
                if "f" in a.dtype.kind + b.dtype.kind:
                    squares += np.where(np.isclose(a, b, 1e-6, 0), 0, (a - b) ** 2).sum(1)
                else:
                    squares += (a != b).sum(1)
        except (ValueError, TypeError):
            return None
        return np.sqrt(squares)


def _stacked(rows: Sequence[Any]) -> Any:
    """An array for each leaf, or None if a row is missing or they differ in form."""
    if any(row is None for row in rows):
        return None
    try:
        return tree.map_structure(lambda *leaves: np.stack(leaves), *rows)
    except (ValueError, TypeError):
        return None


class Scores:
    """Of one episode, as far as they have been asked for.

    Attributes:
        until: The last env step that has been scored.
        by_runner: Whether the episode is RLlib's own, and so not as the env gave it.
    """

    def __init__(self, scorer: Scorer, truth: Sequence[ChunkView]) -> None:
        self.scorer, self._truth, self._wanted = scorer, truth, -1
        self.by_runner = has_been_through_runner(truth[0].episode)  # type: ignore[arg-type]
        self._restart()

    def _restart(self) -> None:
        self.agents: dict[Hashable, Scored] = {}
        self.until, self._decisions = -1, 0
        self._steps = self._scoring()

    def advance(
        self, env_t: float = np.inf, progress: Callable[[int], object] = lambda until: None
    ) -> None:
        """Up to an env step, or as far towards it as it may go unasked."""
        try:
            while self.until < env_t and (self._decisions < UNASKED or self.until < self._wanted):
                if (until := next(self._steps, None)) is None:
                    break
                self.until = until
                progress(until)
        except BaseException:  # An interrupt, halfway through a step.
            self._wanted = self.until
            self._restart()
            raise

    def allow(self, env_t: int) -> None:
        self._wanted = max(self._wanted, env_t)

    def _scoring(self) -> Iterator[int]:
        """Yields each env step once it is scored. After a missing chunk, memory starts anew."""
        rerun, reached = None, -1
        for chunk in self._truth:
            lives = [life for life in chunk.agents.values() if life.held and not life.pruned]
            if rerun is None or chunk.start > reached:
                rerun = _Rerun(self, chunk)
                firsts = (life.env_t(life.held[0]) for life in lives)
                reached = max(min(firsts, default=chunk.start) - 1, reached)
            else:  # The action on the last observation of a chunk is in the next.
                self._decisions += rerun.decide(lives, reached)
                yield reached
            for env_t in range(reached + 1, chunk.stop + 1):
                rerun.add(lives, env_t)
                self._decisions += rerun.decide(lives, env_t)
                if env_t < chunk.stop:
                    yield env_t
            reached = max(reached, chunk.stop)
        yield reached


class _Due(NamedTuple):
    """The outputs that go with an agent's latest observation."""

    agent_t: int
    outputs: Mapping[str, Any] | None


class _Rerun:
    """An unbroken stretch of the episode, played again."""

    def __init__(self, scores: Scores, chunk: ChunkView) -> None:
        self._scores, self._rng = scores, np.random.default_rng(0)
        self._first = chunk
        self._cast: Cast | None = None
        self._modules: dict[Hashable, Any] = {}
        self._episode: MultiAgentEpisode | None = None
        self._lives: dict[Hashable, AgentView] = {}
        self._own_modules: dict[Hashable, Any] = {}
        self._observed: dict[Hashable, int] = {}  # The recorded agent step of the latest.
        self._due: dict[Hashable, _Due] = {}

    def add(self, lives: list[AgentView], env_t: int) -> None:
        if self._episode is None or self._episode.is_done:
            self._episode, self._cast, self._lives, self._observed = None, None, {}, {}
        names = "observations", "actions", "rewards", "infos", "terminateds", "truncateds"
        step: dict[str, Any] = {name: {} for name in (*names, "extra_model_outputs")}
        joining = []
        for life in lives:
            agent, (acted, reward, observed, end) = life.id, happening_at(life, env_t)
            if agent not in self._observed:
                if observed is None or end is not None:
                    continue
                joining.append(life)
            elif life.ended_by(env_t - 1):
                continue
            elif reward is not None or observed is not None:
                step["rewards"][agent] = reward or 0.0
            if acted is not None and acted == self._observed.get(agent):
                step["actions"][agent] = life.actions[acted]
                if outputs := self._outputs(life, acted):
                    step["extra_model_outputs"][agent] = outputs
            if observed is not None:
                self._observed[agent] = observed
                step["observations"][agent] = life.observations[observed]
                step["infos"][agent] = life.infos[observed]
            if end is not None:
                step["truncateds" if end.truncated else "terminateds"][agent] = True
        is_reset = self._episode is None
        for life in joining:
            self._meet(life, env_t)
        if self._episode is None:
            return
        if is_reset:
            self._episode.add_env_reset(observations=step["observations"], infos=step["infos"])
        else:
            self._episode._record_step(**step)

    def _outputs(self, life: AgentView, agent_t: int) -> dict[str, Any]:
        """The policy's own, but for the draw that the action came from."""
        due = self._due.get(life.id)
        outputs = dict(due.outputs or {}) if due is not None and due.agent_t == agent_t else {}
        if MODEL_ACTIONS in outputs:
            outputs[MODEL_ACTIONS] = life.outputs_at(agent_t).get(
                MODEL_ACTIONS, outputs[MODEL_ACTIONS]
            )
        return outputs

    def _meet(self, life: AgentView, env_t: int) -> None:
        if self._episode is None:
            modules = self._modules
            self._episode = MultiAgentEpisode(
                life.episode.id_,
                observation_space={},
                action_space={},
                agent_to_module_mapping_fn=lambda agent, _: modules[agent],
            )
        self._modules[life.id] = life.module_id
        for kind in "observation_space", "action_space":
            getattr(self._episode, kind)[life.id] = getattr(life, kind)
        scored = self._scores.agents.setdefault(life.id, Scored(life.action_space))
        if self._observed[life.id] > 0:
            scored.late_starts.append(env_t)

    def decide(self, lives: list[AgentView], env_t: int) -> int:
        """Asks the policy wherever an agent acted on an observation of that env step."""
        asked = 0
        for life in lives:
            agent_t, due = life.step_at(env_t), self._due.get(life.id)
            is_new = agent_t == self._observed.get(life.id) and not (due and due.agent_t == agent_t)
            if agent_t is None or agent_t not in life.acted or not is_new:
                continue
            if (scored := self._scores.agents[life.id]).failure is None:
                try:
                    asked += self._ask(life, agent_t, scored)
                except Exception as error:  # The user's policy may raise anything.
                    scored.failure = env_t, error
        return asked

    def _ask(self, life: AgentView, agent_t: int, scored: Scored) -> bool:
        """False if the policy leaves this agent out."""
        cast = self._cast = self._cast or self._new_cast()
        agent, module_id = life.id, life.module_id
        if not cast.has(agent, module_id):
            module_id = self._mapped(life)
        if not cast.has(agent, module_id) or (player := cast.player(agent, module_id)) is None:
            return False
        if agent not in self._lives and self._episode is not None:
            self._lives[agent] = ChunkView(self._episode).agents[agent]
            scored.skipped = getattr(cast.policy_of(agent, module_id), "left_out", ())
        history = self._lives[agent]
        if history.env_t(history.held[-1]) != len(history.episode):
            raise ValueError(f"The recording lacks the action of {named(agent)} before this step.")
        observation, info = _writable((life.observations[agent_t], life.infos[agent_t]))
        whom = None if agent == LONE_AGENT else agent
        situation = Situation(whom, module_id, history, observation, info, None, self._episode)
        action, outputs, _ = player.choose(situation, life.action_space, self._rng)
        scored.module_id = getattr(player, "module_ids", {}).get(agent)
        self._due[agent] = due = _Due(agent_t, freeze(outputs))
        shown = {
            key: map_leaves(to_host, value)
            for key, value in (due.outputs or {}).items()
            if not key.startswith("state_out")
        }
        scored.actions.append(map_leaves(to_host, freeze(action)))
        scored.played.append(map_leaves(to_host, life.actions[agent_t]))
        scored.outputs.append(shown)
        scored.env_t.append(life.env_t(agent_t))
        return True

    def _mapped(self, life: AgentView) -> Any:
        """A dict of checkpoints may know the agent under another module than was recorded."""
        if life.id not in self._own_modules:
            mapping = mapping_of(self._scores.scorer.policy)
            self._own_modules[life.id] = mapping and mapping(life.id, life.episode)
        return self._own_modules[life.id]

    def _new_cast(self) -> Cast:
        def fitted(policy: Any) -> Any:
            if isinstance(policy, Mapping):
                return {key: fitted(one) for key, one in policy.items()}
            is_other = isinstance(policy, Team) and self._scores.by_runner
            return policy.after_runner(self._first) if is_other else policy

        scorer = self._scores.scorer
        return Cast(fitted(scorer.policy), scorer.views, None)


def _writable(value: Any) -> Any:
    """As an env gives it."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value)
