"""What a check is, the evidence that it gets, and the findings that it gives."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from epviz.engine.chunks import Chunk
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, ChunkView
from epviz.io.formats.capture import settings_of
from epviz.io.trained import Trained
from epviz.rollouts.places import DATASET, place_of
from epviz.trainers.matches import Pairing
from epviz.views.view_sets import ViewSet

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
MAX_PLACES = 200
# In that mode a runner resets all its envs at each sample, with the config's seed if it has one.
# So the unfinished episodes of further envs are discarded, and a seeded run repeats its start.
WHOLE_EPISODES = (
    'config.env_runners(batch_mode="complete_episodes", num_envs_per_env_runner=1) and no seed in '
    "the config, since RLlib would reuse it at every reset"
)
KEEP_WHOLE = f"Keep episodes whole with {WHOLE_EPISODES}."
ONE_LEARNER = "Use config.learners(num_learners=1), or 0, so that no chunk is sliced."
AFTER_WARM_UP = "After sample(random_actions=True), start anew with sample(force_reset=True)."
JOIN_EARLIER = "Give the newcomer its first observation a step before the last agent ends."
ONE_COPY = "Keep one copy of these steps, since training on all of them counts them again."


@dataclass(frozen=True)
class Finding:
    """Something wrong or suspect in an episode. An `error` means that data was lost or is wrong.

    Attributes:
        code: Stable; docs/findings.md lists them.
        agent_id: None if no single agent is concerned.
        env_t: The absolute env step of the first occurrence, which `message` describes.
        count: How often it occurs for this agent in this episode.
        env_ts: The env steps of the first 200 occurrences.
    """

    code: str
    severity: Severity
    episode_id: Any
    agent_id: AgentID
    env_t: int
    message: str
    fix: str
    count: int = 1
    env_ts: tuple[int, ...] = field(default=(), repr=False)
    # A run's findings form one group if their code, severity, topic and cause are equal. In a
    # group, the fix of the finding with the greatest size is enough for all.
    _topic: str = field(default="", repr=False, compare=False)  # Such as a leaf's path.
    _cause: str = field(default="", repr=False, compare=False)  # Where a topic has several fixes.
    _size: int = field(default=0, repr=False, compare=False)
    _lost: float = field(default=0.0, repr=False, compare=False)  # The reward that it cost.
    _lost_apart: tuple[float, float] = field(default=(0.0, 0.0), repr=False, compare=False)
    """The gains and the penalties in that. In a zero-sum game they cancel out."""
    # A finding about a run rests on so many episodes, the first of them from this iteration.
    _episodes: int = field(default=0, repr=False, compare=False)
    _since: int | None = field(default=None, repr=False, compare=False)
    _position: int | None = field(default=None, repr=False, compare=False)  # Of its example.
    _trial: str | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        times = f" ({self.count:,} times)" if self.count > 1 else ""
        return (
            f"{self.severity} {self.code} in episode {self.episode_id}, env step {self.env_t}"
            f"{times}: {self.message} Fix: {self.fix}"
        )


class Report:
    """Collects one episode's findings. `charged` has the payments that a finding has cost."""

    def __init__(self, episode_id: Any, charged: set[tuple[AgentID, int]] | None = None) -> None:
        self.episode_id = episode_id
        self._firsts: dict[Any, tuple[str, str, str, int]] = {}
        self._places: dict[Any, dict[int, None]] = {}
        self._lost: dict[Any, list[float]] = {}
        self._charged = set() if charged is None else charged
        self._topics: dict[tuple[str, AgentID], dict[Any, Any]] = {}  # The first key of each.
        self._codes: set[str] = set()

    def add(
        self,
        code: str,
        severity: Severity,
        agent: AgentID,
        env_ts: int | Iterable[int],
        message: str,
        fix: str,
        topic: Any = None,
        cause: str = "",
        size: int = 0,
    ) -> None:
        """Adds one occurrence or several. Those that differ only in their env steps are grouped."""
        places = [int(t) for t in env_ts] if isinstance(env_ts, Iterable) else [int(env_ts)]
        key = code, severity, agent, topic
        if places:
            self._firsts.setdefault(key, (message, fix, cause, size))
            self._places.setdefault(key, {}).update(dict.fromkeys(places))
            self._topics.setdefault((code, agent), {}).setdefault(topic, key)
            self._codes.add(code)

    def charge(
        self, code: str, agent: AgentID, topic: Any, payee: AgentID, lost: Mapping[int, float]
    ) -> None:
        """Books rewards as the cost of a finding, if there is one. None is ever booked twice.

        `lost` has the amounts by the env step at which `payee` was paid them.
        """
        if (key := self._topics.get((code, agent), {}).get(topic)) is not None:
            new = {(payee, t): paid for t, paid in lost.items() if (payee, t) not in self._charged}
            self._charged.update(new)
            self._lost.setdefault(key, []).extend(new.values())

    def has(self, code: str, agent: AgentID) -> bool:
        return (code, agent) in self._topics

    def has_any(self, *codes: str) -> bool:
        """Whether one of these codes is reported, for whichever agent."""
        return not self._codes.isdisjoint(codes)

    def has_at(self, code: str, env_t: int) -> bool:
        return any(key[0] == code and env_t in places for key, places in self._places.items())

    def findings(self) -> list[Finding]:
        found = []
        for key, (message, fix, cause, size) in self._firsts.items():
            code, severity, agent, topic = key
            places = tuple(self._places[key])
            # Findings get pickled, so a topic that is one of our own objects stays behind.
            topic = topic if isinstance(topic, str) else ""
            shown = self.episode_id, agent, places[0], message, fix, len(places)
            lost = self._lost.get(key, ())
            apart = sum((x for x in lost if x > 0), 0.0), sum((x for x in lost if x < 0), 0.0)
            hidden = topic, cause, size, sum(lost, 0.0), apart
            found.append(Finding(code, severity, *shown, places[:MAX_PLACES], *hidden))
        return found and worst_first(found)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """By severity, and then by env step."""
    return sorted(findings, key=lambda f: (SEVERITIES.index(f.severity), f.env_t))


def amount(reward: Any) -> str:
    """A reward in a sentence."""
    return f"{float(reward):+.6g}" if reward else "0"


class Evidence:
    """All that is known of one episode, and what several checks derive from it.

    Attributes:
        chunks: As they were handed on, in order of their starts.
        truth: What the env did, if RLlib made `chunks` of it. Else empty.
        own: The best record of what the env did.
        views: The merged views of each module that has any.
        given_views: As the user passed them.
        trained: The rows that a Learner was seen to get.
        pairing: What a trainer's own buffer has of `own`, if one was given with a capture.
        lives: Each agent in each of `chunks` that knows it. `own_lives` is the same for `own`.
        own_settings: Those of each of `own`.
    """

    def __init__(
        self,
        chunks: Sequence[ChunkView],
        truth: Sequence[ChunkView],
        views: Mapping[Any, ViewSet],
        given_views: Any,
        trained: Sequence[Trained] = (),
        pairing: Pairing | None = None,
    ) -> None:
        self.trained, self.pairing = trained, pairing
        self.chunks, self.truth, self.own = chunks, truth, truth or chunks
        self.views, self.given_views = views, given_views
        self.lives = lives_by_agent(chunks)
        self.own_lives = lives_by_agent(truth) if truth else self.lives
        self.own_settings = [settings_of(chunk.episode) for chunk in self.own]
        self.settings = settings_of(chunks[0].episode) if truth else self.own_settings[0]

    def only(self, chunks: Sequence[ChunkView], truth: Sequence[ChunkView]) -> Evidence:
        """With fewer `chunks`, `truth` and `own`. The rest still tells of the whole episode."""
        near = copy.copy(self)
        near.chunks, near.truth, near.own = chunks, truth, truth or chunks
        return near


class Check(NamedTuple):
    codes: tuple[str, ...]
    run: Callable[[Evidence, Report], None]


def finds(*codes: str) -> Callable[[Callable[[Evidence, Report], None]], Check]:
    """Makes a check of a function that adds findings with these codes to a report."""
    return partial(Check, codes)


def lives_by_agent(chunks: Iterable[ChunkView]) -> dict[AgentID, list[AgentView]]:
    """Each agent in each chunk that knows it, found in one pass however many come and go."""
    lives: dict[AgentID, list[AgentView]] = {}
    for chunk in chunks:
        for agent, life in chunk.agents.items():
            lives.setdefault(agent, []).append(life)
    return lives


def is_out_of_step(report: Report) -> bool:
    """Whether RLlib and the env disagree on when episodes begin, so that any value may differ."""
    return report.has_any("autoreset", "missed-reset")


def is_without_rllib(chunk: Chunk) -> bool:
    """Whether it is known to come from another trainer, so that RLlib's settings are no fix."""
    is_others = place_of(chunk) is not None or DATASET in chunk.custom_data
    if is_others or settings_of(chunk).trainer_unknown:
        return not ChunkView(chunk).provenance.replayed
    return False
