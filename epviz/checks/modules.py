"""Which modules play, for which agents, and which are trained."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from epviz.checks.across import MAX_FOLLOWED, Basis, RunCheck, account_of
from epviz.checks.findings import Evidence, Finding
from epviz.engine.errors import AgentID
from epviz.io.trained import Trained
from epviz.sources import Episodes
from epviz.wording import count, named, sentence, shorten

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

MIN_CHANGED = 5
"""So many of an agent's episodes must have another module than its usual one."""
_MAX_AGENTS = 32
_MAP_TO_IT = (
    "Have `policy_mapping_fn` return this module for the agents that it is meant for, or remove "
    "it from `policies`. An opponent that is kept for later needs no change."
)
_TRAIN_IT = (
    "Add the module to config.multi_agent(policies_to_train=...), or leave that setting out to "
    "train all modules. A frozen opponent needs no change."
)
_MAP_BY_AGENT = (
    "Have `policy_mapping_fn` depend on the agent's id alone. Python's `hash` of a text differs "
    "from process to process, so do not use that. Self-play that swaps sides needs no change."
)


class Modules(RunCheck):
    """Evaluation may map agents in its own way, so it only counts as a use of a module."""

    codes = "module-unused", "module-changed", "module-not-trained"

    def __init__(self) -> None:
        self._idle: dict[str, Basis] = {}  # The episodes in which a module could have played.
        self._used: set[str] = set()
        self._roles: dict[AgentID, dict[str, Basis]] = {}
        self._dropped: dict[str, Basis] = {}  # The rows that reached a Learner, but not its loss.
        self._trained: set[str] = set()

    @staticmethod
    def note(episode: Evidence) -> Any:
        known = tuple(islice(episode.settings.stateful, MAX_FOLLOWED))
        playing = [lives[-1] for lives in episode.lives.values() if lives[-1].module_id is not None]
        used = tuple(dict.fromkeys(str(life.module_id) for life in playing))[:MAX_FOLLOWED]
        batches = _batches(episode.trained)
        if not used or len(known) == 1:
            return ((), (), (), batches) if batches else None
        roles = [
            (life.id, str(life.module_id), life) for life in playing[:_MAX_AGENTS] if life.held
        ]
        cast = tuple((agent, name, life.env_t(life.held.start)) for agent, name, life in roles)
        return tuple(name for name in known if name not in used), used, cast, batches

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        idle, used, cast, batches = note
        if len(self._used) < 16 * MAX_FOLLOWED:
            self._used.update(used)
            self._trained.update(name for name, dropped in batches if dropped is None)
        for name, dropped in batches:
            if dropped is not None:
                account_of(self._dropped, name, Basis).add(position, outcome, *dropped)
        if outcome.stamp.evaluation:
            return
        for name in idle:
            account_of(self._idle, name, Basis).add(position, outcome)
        for agent, name, env_t in cast:
            roles = account_of(self._roles, agent, dict)
            account_of(roles, name, Basis).add(position, outcome, agent, env_t)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        modules = len(self._used | self._idle.keys())
        for name, basis in self._idle.items():
            # If each episode drew one module, 1 run in 1,000 would leave some module out so long.
            if name not in self._used and basis.episodes >= modules * math.log(1000 * modules):
                message = (
                    f"The runners have the module {name!r}, but no agent was mapped to it in "
                    f"{count(basis.episodes, 'episode')}, so it gets no data. That is correct for "
                    "a module that is held in reserve."
                )
                yield basis.finding("module-unused", "warning", message, _MAP_TO_IT, "unused", name)
        frozen = {name: basis for name, basis in self._dropped.items() if name not in self._trained}
        for name, basis in frozen.items():
            message = (
                f"{count(basis.steps, 'step')} of the module {name!r} reached the Learner, and "
                "none was trained on. That is correct for a frozen opponent."
            )
            yield basis.finding("module-not-trained", "warning", message, _TRAIN_IT, "frozen", name)
        for agent, roles in self._roles.items():
            # One learner that takes turns with frozen opponents is plain self-play.
            sizes = [role.episodes for name, role in roles.items() if name not in frozen]
            if sum(sizes) - max(sizes, default=0) >= MIN_CHANGED:
                yield _changed(agent, roles)


def _batches(trained: Sequence[Trained]) -> tuple[tuple[str, Any], ...]:
    """Each module with None if it was trained, or else with its first row and how many it has."""
    by_module: dict[str, list[Trained]] = {}
    for rows in trained:
        by_module.setdefault(str(rows.module_id), []).append(rows)

    def dropped(own: list[Trained]) -> tuple[AgentID, int, int] | None:
        if any(rows.times.any() for rows in own):
            return None
        return own[0].agent_id, int(own[0].env_t[0]), sum(len(rows.times) for rows in own)

    return tuple((name, dropped(own)) for name, own in by_module.items())


def _changed(agent: AgentID, roles: dict[str, Basis]) -> Finding:
    """Its example is the first episode with the agent's second module."""
    _, second, *_ = roles.values()
    basis = Basis()
    for role in roles.values():
        basis.join(role)
    basis.first, basis.example, basis.since = second.first, second.example, second.since
    shares = [f"{shorten(name, 40)!r} in {role.episodes:,}" for name, role in roles.items()]
    message = (
        f"{sentence(named(agent))} changes its module between episodes: it has "
        f"{', '.join(shares[:4])}{', and others' * (len(shares) > 4)}. Each of them then learns "
        "its role from a part of the data. Self-play and leagues do so on purpose."
    )
    return basis.finding("module-changed", "warning", message, _MAP_BY_AGENT, "between episodes")
