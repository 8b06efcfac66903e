"""A rollout's arrays as episodes. Python runs for each agent of an episode, never for a step."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from epviz.engine import leaves
from epviz.engine.bulk_episodes import EpisodeFrame, Life, Role, episodes_from
from epviz.engine.chunks import Chunk, note_violations
from epviz.engine.errors import AgentID, Violation, violation
from epviz.engine.spaces import space_for
from epviz.rollouts.boundaries import Edges, Extents, by_cell, extents_of
from epviz.rollouts.layouts import AgentGroup, Axes, device_among, group_of
from epviz.rollouts.lifespans import Lifespans
from epviz.rollouts.places import PLACE, RolloutPlace
from epviz.wording import LONE_AGENT

NEXT_STEP, SAME_STEP = "next-step", "same-step"
_MODES = {NEXT_STEP: NEXT_STEP, SAME_STEP: SAME_STEP, "NextStep": NEXT_STEP, "SameStep": SAME_STEP}


class RolloutPiece(NamedTuple):
    """An episode, with the env and the rows of the rollout that are its steps."""

    chunk: Chunk
    env: int
    rows: range


def from_rollout(
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    truncated: Any,
    *,
    autoreset: str,
    next_observations: Any = None,
    agents: Iterable[AgentID] | int | None = None,
    active: Any = None,
    outputs: Mapping[str, Any] | None = None,
    done: Any = None,
    starts: Any = None,
    done_before: Any = None,
    observation_space: Any = None,
    action_space: Any = None,
    modules: Mapping[AgentID, Any] | None = None,
) -> list[Any]:
    """The episodes in a trainer's arrays, by env and then time. They hold copies.

    Arrays have the shape `[T, envs, ...]`, or `[T, envs, agents, ...]` with `agents`. Row `t` has
    the observation acted on, the action, and the reward and flags that followed. Tensors stay on
    their device, and anything else is read by numpy.

    Args:
        observations: T rows, or T + 1 with the one after the last step. It may be a nest of dicts
            and tuples, as may `actions` and each of `outputs`.
        rewards: For each agent, or `[T, envs]` for a reward that every living agent gets.
        terminated: Flags for each env or each agent. So is `truncated`, which may be None.
        autoreset: "next-step" if the row after an episode's end is its reset and no step, as in
            Gymnasium 1.x. "same-step" if that row is the next episode's first step.
        next_observations: What each step led to, before any reset. Where an episode's last
            observation is in neither argument, the one before it stands in, and its info says so.
            A row that the next one does not start from, with no flag between, is a violation.
        agents: The agents' ids, or their number. It makes the episodes multi-agent ones.
        active: Flags for who acted. An agent that does not is waiting, dead or yet to join.
        outputs: The policy's outputs by name, such as "action_logp", "vf_preds" or "advantages".
        done: `[T, envs]` flags for the end of an env's episode. By default it ends when every agent
            that has acted in it has finished.
        starts: Whether row 0 is an episode's first step: one flag, or one for each env.
        done_before: For each env, whether the step before row 0 ended an episode.
        observation_space: One env's space, or a dict of them by agent. So is `action_space`.
        modules: Module ids by agent.

    >>> steps = np.arange(5)[:, None]
    >>> episodes = from_rollout(steps, steps, steps, steps == 2, None, autoreset="next-step")
    >>> episodes[0].get_observations().tolist(), [len(episode) for episode in episodes]
    ([0, 1, 2, 3], [3, 1])
    """
    pieces = split(
        observations,
        actions,
        rewards,
        terminated,
        truncated,
        autoreset=autoreset,
        next_observations=next_observations,
        agents=agents,
        active=active,
        outputs=outputs,
        done=done,
        starts=starts,
        done_before=done_before,
        observation_space=observation_space,
        action_space=action_space,
        modules=modules,
    )
    return [piece.chunk for piece in pieces]


def split(
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    truncated: Any,
    *,
    autoreset: str,
    next_observations: Any = None,
    agents: Iterable[AgentID] | int | None = None,
    active: Any = None,
    outputs: Mapping[str, Any] | None = None,
    done: Any = None,
    starts: Any = None,
    done_before: Any = None,
    observation_space: Any = None,
    action_space: Any = None,
    modules: Mapping[AgentID, Any] | None = None,
    infos: Any = None,
    breaks: Any = None,
    id_prefix: str | None = None,
    endings_known: bool = True,
) -> list[RolloutPiece]:
    """`from_rollout` for the readers of other libraries' data.

    Args:
        starts: It may be `[T, envs]`. An episode with no flag before such a row stays unfinished.
        infos: A dict of arrays, or an array of dicts, with a row for each row of `observations`.
        breaks: `[T, envs]` flags for rows that neither follow the row before nor are known starts.
            Without it, a row that does not start from the next observation before is reported.
        id_prefix: The rollout's id, from which those of its episodes are made. By default random.
        endings_known: False if `terminated` only means "done".
    """
    if agents is None:
        roles = [Role(LONE_AGENT, None, observation_space, action_space)]
    else:
        roles = [
            Role(a, (modules or {}).get(a), _own(observation_space, a), _own(action_space, a))
            for a in _ids(agents)
        ]
    data = observations, actions, rewards, terminated, truncated
    group = group_of(
        roles,
        agents is not None,
        *data,
        next_observations=next_observations,
        active=active,
        outputs=outputs,
        infos=infos,
    )
    axes = Axes(len(group.rewards), group.rewards.shape[1], None)
    edges = Edges(
        None if done is None else axes.flags("done", done)[..., 0],
        axes.env_flags("starts", starts),
        axes.env_flags("breaks", breaks),
        axes.env_flags("done_before", done_before),
    )
    lone, chained = agents is None, breaks is None
    return split_groups([group], edges, autoreset, lone, id_prefix, endings_known, chained)


def split_groups(
    groups: Sequence[AgentGroup],
    edges: Edges,
    autoreset: str,
    lone: bool,
    id_prefix: str | None = None,
    endings_known: bool = True,
    chained: bool = False,
) -> list[RolloutPiece]:
    """The same for several groups of agents in the same envs.

    Args:
        lone: It is one agent with no id.
        chained: The caller takes each row to follow from the one before, and has not checked that.
    """
    mode, device = _mode(autoreset), device_among(groups)
    if not edges.starts.size:
        return []
    extents = extents_of(groups, edges, mode == NEXT_STEP, lone)
    if not (count := len(extents.first)):
        if any(g.paid is not None and by_cell(g.paid)[:, extents.resets].any() for g in groups):
            raise ValueError(
                'With autoreset="next-step" this rollout has no step, only resets, but one of them '
                'has a reward. If its rows are steps, pass autoreset="same-step".'
            )
        return []
    spans = [Lifespans(group, extents, lone) for group in groups]

    def any_life(marks: Iterable[Any]) -> Any:
        marked = [span.episode[mark] for span, mark in zip(spans, marks, strict=True)]
        return np.bincount(np.concatenate(marked), minlength=count) > 0

    # An episode ends as the agents do that are there in its last step.
    terminated = extents.ended & ~any_life(s.is_last & ~s.terminated for s in spans)
    truncated = extents.ended & any_life(s.is_last & s.truncated for s in spans)
    final_seen = ~any_life(span.stands_in for span in spans)
    lives: list[list[Life]] = [[] for _ in range(count)]
    for episode, _, life in sorted(chain(*(s.lives(device) for s in spans)), key=itemgetter(1)):
        lives[episode].append(life)

    rollout = id_prefix or os.urandom(4).hex()
    envs, rows = (part.tolist() for part in np.divmod(extents.first, len(edges.starts)))
    sizes = (extents.stop - extents.first).tolist()
    ids = [f"{rollout}-{env}-{row}" for env, row in zip(envs, rows, strict=True)]
    outlines = list(map(EpisodeFrame, ids, sizes, terminated.tolist(), truncated.tolist(), lives))
    single = lone and not spans[0].has_gaps  # Only a multi-agent episode has two clocks.
    roles = None if single else [role for group in groups for role in group.roles]
    chunks = list(episodes_from(outlines, roles, device))

    pieces, seen = [], zip(extents.start_seen.tolist(), final_seen.tolist(), strict=True)
    for chunk, env, row, size, facts in zip(chunks, envs, rows, sizes, seen, strict=True):
        place = rollout, env, row, mode, *facts, endings_known
        chunk.custom_data[PLACE] = dict(zip(RolloutPlace._fields, place, strict=True))
        pieces.append(RolloutPiece(chunk, env, range(row, row + size)))
    problems = [_busy_resets(groups, extents), *(span.after_done() for span in spans)]
    problems += (span.mismatches(lone) for span in spans if chained)
    for episode, problem in chain(*problems):
        note_violations(chunks[episode], [problem])
    return pieces


def _busy_resets(groups: Sequence[AgentGroup], extents: Extents) -> Iterator[tuple[int, Violation]]:
    """By episode, the rows that were declared to be resets but have a reward or a flag."""
    steps = len(groups[0].terminated)
    envs, rows = np.divmod(extents.resets, steps)
    for group in groups:
        flagged: Any = (group.terminated[rows, envs] | group.truncated[rows, envs]).any(1)
        paid: Any = np.zeros_like(flagged) if group.paid is None else group.paid[rows, envs].any(1)
        for at in np.flatnonzero(flagged | paid):
            row, env = int(rows[at]), int(envs[at])
            # Row 0 has only the episode after it.
            episode = int(extents.first.searchsorted(extents.resets[at])) - (row > 0)
            episode = min(max(episode, 0), len(extents.first) - 1)
            data = {"row": row, "env": env}
            for name in ("rewards", "terminated", "truncated"):
                if name != "rewards" or group.paid is not None:
                    values = leaves.to_host(getattr(group, name)[row, env])
                    data[name.removesuffix("s")] = values[0] if len(values) == 1 else values
            problem = (
                f'row {row} of env {env} follows the end of an episode, so autoreset="next-step" '
                f"makes it a reset. But it has {'a reward' if paid[at] else 'a done flag'}, which "
                'a reset has not. It is set aside. If it is a step, pass autoreset="same-step".'
            )
            env_t = int(extents.stop[episode] - extents.first[episode]) if row else 0
            yield episode, violation("autoreset", None, env_t, problem, data)


def _mode(autoreset: Any) -> str:
    """Gymnasium's `AutoresetMode` is understood too."""
    name = getattr(autoreset, "value", autoreset)
    if not isinstance(name, str) or name not in _MODES:
        raise ValueError(
            f'Expected `autoreset` to be "next-step" or "same-step", got {autoreset!r}. It is '
            '"same-step" if every row is a step, as when the loop resets the envs itself.'
        )
    return _MODES[name]


def _ids(agents: Any) -> list[AgentID]:
    if isinstance(agents, Integral):
        agents = range(agents)
    if isinstance(agents, str | bytes | set | frozenset) or not isinstance(agents, Iterable):
        raise TypeError(f"Expected `agents` to be a list of ids or a number, got {agents!r}.")
    ids = list(agents.tolist() if leaves.is_array(agents) else agents)  # type: ignore[attr-defined]
    if not ids or len(set(ids)) < len(ids) or "__all__" in ids:
        odd = [id_ for id_, times in Counter(ids).items() if times > 1 or id_ == "__all__"]
        raise ValueError(
            f"Expected `agents` to give each agent an id of its own, got {odd or 'none'}."
        )
    return ids


def _own(space: Any, agent: AgentID) -> Any:
    """A Dict space that does not name the agent is that of every agent."""
    found = space_for(space, agent)
    return space if found is None and not isinstance(space, dict) else found
