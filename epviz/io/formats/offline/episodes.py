"""Episodes from runs of stored steps. Each contradiction among the steps becomes a violation."""

from __future__ import annotations

from itertools import count, islice, pairwise
from typing import Any

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode, Violation
from epviz.engine.assembly import AgentColumns, multi_agent_from, single_agent_from
from epviz.engine.chunks import Chunk
from epviz.engine.errors import violation
from epviz.io.errors import located, reporting
from epviz.io.formats.offline.steps import ABSENT, StepRun, StoredStep, follows

Times = dict[Any, list[int]]
"""The env steps at which each agent observed."""


def observation_times(run: StepRun) -> Times:
    """A step's `t` gives the time of its next observation, so only the first needs a guess."""
    agents = {agent: _until_done(steps) for agent, steps in run.agents.items()}
    if not run.timed:
        return {agent: list(range(len(steps) + 1)) for agent, steps in agents.items()}
    stored = {agent: [step.t or 0 for step in steps] for agent, steps in agents.items()}
    # Some releases counted from -1.
    shift = 1 - min(0, *(times[0] for times in stored.values()))
    later = {agent: [t + shift for t in times] for agent, times in stored.items()}
    if not run.multi_agent:
        return {agent: [times[0] - 1, *times] for agent, times in later.items()}
    first = _first_observations(agents, later)
    return {agent: [first[agent], *times] for agent, times in later.items()}


def _first_observations(agents: dict[Any, list[StoredStep]], later: Times) -> dict[Any, int]:
    """An agent is taken to have waited as long for its second observation as for its third.

    One that has no third (or only the episode's end) takes a step at which nobody else observed.
    """
    numbered = all(isinstance(agent, int) for agent in agents)
    order = sorted(agents) if numbered else list(agents)  # RLlib numbers agents as they appear.
    first = {
        agent: max(2 * times[0] - times[1], 0)
        for agent, times in later.items()
        if len(times) > 1 and not agents[agent][1].done
    }
    earliest = min(times[0] for times in later.values())
    start = min([earliest - 1, *first.values()])
    if earliest <= len(agents):
        start = 0
    if start == 0 and 0 in agents:
        first[0] = 0
    taken = {*first.values(), *(t for times in later.values() for t in times)}
    free = list(islice((t for t in count(start) if t not in taken), len(agents)))[::-1]
    for agent in order:
        if agent not in first:
            first[agent] = free.pop() if free[-1] < later[agent][0] else later[agent][0] - 1
    if start == 0 and numbered:
        for after, before in pairwise(reversed(order)):
            first[before] = min(first[before], first[after])
    return first


def span(times: Times) -> tuple[int, int]:
    return min(own[0] for own in times.values()), max(own[-1] for own in times.values())


def episode_of(run: StepRun) -> Chunk:
    with reporting(run.source), located(f"episode {run.episode_id}"):
        build = _multi_agent if run.multi_agent else _single_agent
        return build(run, observation_times(run))


def _single_agent(run: StepRun, times: Times) -> SingleAgentEpisode:
    ((agent, steps),) = run.agents.items()
    violations: list[Violation] = []
    own = _columns(run.episode_id, None, steps, times[agent], violations)
    return single_agent_from(own, None if agent == 0 else agent, violations)


def _multi_agent(run: StepRun, times: Times) -> MultiAgentEpisode:
    start, stop = span(times)
    agents: dict[Any, AgentColumns] = {}
    violations: list[Violation] = []
    for agent in sorted(times, key=lambda agent: (times[agent][0], _rank(agent))):
        own, stored = times[agent], run.agents[agent]
        steps = stored[: len(own) - 1]
        agents[agent] = _columns(f"{run.episode_id}/{agent}", agent, steps, own, violations)
        if surplus := stored[len(steps) :]:
            text = f"the file has {len(surplus)} more steps after its end."
            data = [_set_aside(step) for step in surplus]
            violations.append(violation("steps-after-end", agent, own[-1], text, data))
    terminated = truncated = False
    all_ended = all(own.terminated or own.truncated for own in agents.values())
    if all_ended and run.original and stop < span(observation_times(run.original))[1]:
        for agent, own in times.items():
            text = "the file holds its steps again, after it had finished."
            violations.append(violation("repeated-steps", agent, own[0], text))
    elif all_ended:
        last = [own for own in agents.values() if own.observed_at[-1] == stop]
        truncated = any(own.truncated for own in last)
        terminated = all(own.terminated for own in last) or not truncated
    in_step = all(own == list(range(start, start + len(own))) for own in times.values())
    return multi_agent_from(
        run.episode_id,
        agents,
        violations,
        first_agent_t=start if in_step else 0,
        inferred=not (run.timed and in_step),
        terminated=terminated,
        truncated=truncated,
    )


def _rank(agent: Any) -> int:
    return agent if isinstance(agent, int) else 0


def _until_done(steps: list[StoredStep]) -> list[StoredStep]:
    return steps[: next((row + 1 for row, step in enumerate(steps) if step.done), len(steps))]


def _set_aside(step: StoredStep) -> dict[str, Any]:
    stored = {"obs": step.obs, "action": step.action, "reward": step.reward, "t": step.t}
    stored |= {"new_obs": step.new_obs, **step.extras}
    return {key: value for key, value in stored.items() if value is not ABSENT}


def _columns(
    id_: str, agent: Any, steps: list[StoredStep], times: list[int], violations: list[Violation]
) -> AgentColumns:
    """What is wrong with the steps is added to `violations`."""

    def report(code: str, row: int, problem: str, data: Any = None) -> None:
        violations.append(violation(code, agent, times[row], problem, data))

    last = steps[-1]
    for row, (before, step) in enumerate(pairwise(steps), 1):
        if not follows(before, step):
            problem = (
                "its `obs` is not the `new_obs` of the step before, so the file lacks steps here, "
                "or has them out of order."
            )
            report("observation-mismatch", row, problem, {"new_obs": before.new_obs})
        if step.module != before.module:
            problem = f"its policy changes from {before.module!r} to {step.module!r}."
            report("module-changed", row, problem, {"module_id": step.module})
    if last.new_obs is ABSENT:
        problem = "the file has no `new_obs`, so the observation before stands in for the last."
        report("missing-new-obs", len(steps), problem)
    if unpaid := [row for row, step in enumerate(steps) if step.reward is ABSENT]:
        problem = f"the file has no reward for {len(unpaid)} of its steps. They count as 0."
        report("missing-rewards", unpaid[0] + 1, problem)

    infos: list[Any] = [None] * len(times)
    for row, step in enumerate(steps):
        if step.info is not None:
            infos[row + step.info_is_next] = step.info
        if step.misfits:
            problem = f"its batch has no value for each step in the columns {list(step.misfits)}."
            report("column-length", row, problem, step.misfits)
    keys = dict.fromkeys(key for step in steps for key in step.extras)
    for key in keys:
        if lacking := [row for row, step in enumerate(steps) if key not in step.extras]:
            problem = f"{len(lacking)} of its steps lack the column {key!r}, and have None for it."
            report("extra-outputs-changed", lacking[0], problem)
    return AgentColumns(
        id_,
        steps[0].module,
        times,
        [*(step.obs for step in steps), last.obs if last.new_obs is ABSENT else last.new_obs],
        infos,
        [step.action for step in steps],
        [0.0 if step.reward is ABSENT else step.reward for step in steps],
        {key: [step.extras.get(key) for step in steps] for key in keys},
        last.terminated,
        last.truncated,
    )
