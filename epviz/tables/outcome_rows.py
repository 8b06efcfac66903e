"""The rows of the tables of episodes and of agents, from an episode's outcome."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from epviz.checks.digest import AgentDigest, Digest, Learning
from epviz.checks.findings import Finding
from epviz.checks.summary import Outcome
from epviz.tables.frames import FLAG, FRAMES, REAL, TEXT, TIME, WHOLE

MAX_SIDES = 8
"""An episode's row has the return of each agent up to so many, and else that of each module."""

_FACTS = {
    "trial": TEXT,
    "iteration": WHOLE,
    "length": WHOLE,
    "total_reward": REAL,
    "ending": TEXT,
    "errors": WHOLE,
    "warnings": WHOLE,
    "findings": TEXT,
    "lost_reward": REAL,
    "weights_version": WHOLE,
    "time": TIME,
    "runner": WHOLE,
    "evaluation": FLAG,
    **dict.fromkeys(Learning._fields, REAL),
}
EPISODE_COLUMNS = {"episode_id": TEXT, **_FACTS, FRAMES: WHOLE}
AGENT_COLUMNS = {"episode_id": TEXT, "agent_id": TEXT, "module_id": TEXT, **_FACTS}

Record = dict[str, Any]


def plain_id(id_: Any) -> int | str | None:
    """An agent's or a module's id as a table holds it."""
    if isinstance(id_, int | np.integer) and not isinstance(id_, bool):
        return int(id_)
    return None if id_ is None else str(id_)


def episode_row(outcome: Outcome) -> Record:
    """An episode that could not be read has its id, and nulls."""
    if (digest := outcome.digest) is None:
        return {"episode_id": outcome.episode_id}
    row = _row(outcome, digest, outcome.findings) | {FRAMES: digest.frames}
    if len(digest.agents) > 1:
        for agent in digest.agents:
            side = f"return/{agent.module_id if digest.agents[MAX_SIDES:] else agent.agent_id}"
            row[side] = row.get(side, 0.0) + agent.total_reward
    by_name = defaultdict(list)
    for agent in digest.agents:
        for name, value in agent.scalars.items():
            by_name[name].append(value)
    return row | {name: _pooled(values) for name, values in by_name.items()}


def _pooled(values: list[Any]) -> Any:
    """What the agents agree on, or else the mean of their numbers."""
    if values.count(values[0]) == len(values):
        return values[0]
    numbers = [value for value in values if not isinstance(value, str)]
    return sum(numbers) / len(numbers) if numbers else None


def agent_rows(outcome: Outcome) -> list[Record]:
    """A finding that concerns no single agent counts for each."""
    by_agent = defaultdict(list)
    for finding in outcome.findings:
        by_agent[finding.agent_id].append(finding)
    agents, rows = outcome.digest.agents if outcome.digest else (), []
    for agent in agents:
        shared = by_agent[None] if agent.agent_id is not None else []
        row = _row(outcome, agent, by_agent[agent.agent_id] + shared)
        row["lost_reward"] = _lost(by_agent[agent.agent_id])
        ids = {"agent_id": plain_id(agent.agent_id), "module_id": plain_id(agent.module_id)}
        rows.append(row | ids | agent.scalars)
    return rows


def _row(outcome: Outcome, digest: Digest | AgentDigest, findings: Sequence[Finding]) -> Record:
    severities = [finding.severity for finding in findings]
    return outcome.stamp._asdict() | {
        "episode_id": outcome.episode_id,
        "length": digest.length,
        "total_reward": digest.total_reward,
        "ending": digest.ending,
        "errors": severities.count("error"),
        "warnings": severities.count("warning"),
        "findings": " ".join(dict.fromkeys(finding.code for finding in findings)),
        "lost_reward": _lost(findings),
        **digest.learning._asdict(),
    }


def _lost(findings: Sequence[Finding]) -> float:
    return sum((finding._lost for finding in findings), 0.0)
