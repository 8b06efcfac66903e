"""Each lesson's exercise. The engine gives the right answers, and the typical wrong ones too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from epviz.course.cases import missing_reward, seeded_bug
from epviz.course.lessons import Question
from epviz.course.script import parse, play
from epviz.engine import MultiAgentEpisode
from epviz.envs.examples import Rescue
from epviz.live.recording import record
from epviz.views import ViewRequirement, input_dict, merge_view_requirements, train_batch
from epviz.views.advantages import advantages

# The lessons print these rows in their questions.
PUZZLES = {
    1: {"fast": "o o o o o o o", "slow": ". o . . o o ."},
    2: {"fast": "o o o o o o o", "slow": "o o+1 +2 +4 +8 +16 o+32"},
    3: {"fast": "o o o o o o o o o o o", "slow": "o . o . . . . o . o o"},
    5: {"a": "o o o o o o o o", "b": "o o . o o o . o", "c": "o . . . . . . o"},
    7: {"fast": "o o o o o oT", "slow": "o o+1 +2 +4 o+8 o+16T"},
}


def _puzzle(lesson: int) -> MultiAgentEpisode:
    return play(parse(PUZZLES[lesson]))[0]


def _two_clocks() -> dict[str, Question]:
    episode = _puzzle(1)
    entries = list(episode.env_t_to_agent_t["slow"].data)
    seen = [t for t, entry in enumerate(entries) if entry != "S"]
    steps = len(episode.agent_episodes["slow"])
    time_map = Question(
        entries,
        "There is an entry for each env step, and the agent's clock ticks only when it observes.",
        f"Write {len(entries)} entries, one for each env step from the reset on: the agent's own "
        'step where it observes, and "S" where it does not.',
        [
            (
                [t if t in seen else "S" for t in range(len(entries))],
                "Those numbers are env steps. The position in the list already says that: an "
                "entry counts the agent's own observations.",
            ),
            (
                [entry if entry == "S" else entry + 1 for entry in entries],
                "An agent's first observation is its step 0, even if it joins late.",
            ),
            (
                list(itertools.accumulate(entries, lambda last, e: last if e == "S" else e)),
                'While an agent waits, the map does not repeat its last step. It holds "S".',
            ),
            (
                [entries[t] for t in seen],
                'That is the agent\'s clock alone. The env steps that it sits out get an "S".',
            ),
            (
                entries[seen[0] :],
                'The map starts at the reset for everyone, with "S" until the agent joins.',
            ),
            (entries[:-1], "The map goes on to the last env step, even if the agent is waiting."),
        ],
    )
    transitions = Question(
        steps,
        f"Its {len(seen)} observations enclose {steps} transitions. The last action still hangs.",
        "Count the pairs of one observation and the agent's next.",
        [
            (
                len(seen),
                "That counts observations, or actions. The last action has no next observation "
                "yet, so it hangs and is no transition.",
            ),
            (len(episode), "That is the env's clock. A gap does not add a transition."),
            (seen[-1] - seen[0], "A transition is one step of the agent, however long it waits."),
        ],
    )
    return {"time_map": time_map, "transitions": transitions}


def _hanging() -> dict[str, Question]:
    episode, left, right = _puzzle(2), 2, 4
    middle = episode.split([left, right])[1]
    earlier, whole = episode.get_rewards(env_steps=False)["slow"]

    def until(env_t: int) -> float:
        return float(episode[:env_t].hanging_end["slow"].reward)

    begin, end = middle.hanging_begin["slow"].reward, middle.hanging_end["slow"].reward
    future = (whole, "That is the finished transition. A cache never holds a reward from later on.")
    closed = f"The {earlier:g} came with an observation, so it closed the transition before."
    return {
        "begin": Question(
            begin,
            "It is the first chunk's hanging end, which is how concat knows that the two fit.",
            f"Add what slow was paid after its last observation, up to env step {left}.",
            [
                (0, f"The reward of env step {left} was paid before the cut, so it is handed on."),
                (begin + earlier, closed),
                (end, "The hanging begin stays as it was at the left edge. Only the end grows."),
                future,
            ],
        ),
        "end": Question(
            end,
            f"The {begin:g} that came in, and {end - begin:g} more. The action is still open.",
            f"Add what slow was paid after its last observation, up to env step {right}.",
            [
                (
                    end - begin,
                    "That is only what this chunk paid. The hanging end has all rewards since "
                    "the action, so it includes the hanging begin.",
                ),
                (end + earlier, closed),
                (until(right - 1), f"The chunk includes env step {right}, and so its reward."),
                (until(right + 1), f"Env step {right + 1} is paid after the cut."),
                (0, "Slow has not observed again, so its action and rewards are still open."),
                future,
            ],
        ),
    }


def _chunks() -> dict[str, Question]:
    episode, at, asked = _puzzle(3), 6, 1
    second = episode.split([at], asked)[1]
    sliced, split, total = (len(e.agent_episodes["slow"]) for e in (episode[at:], second, episode))
    lookback = second.env_t_to_agent_t["slow"].lookback
    before = (total, "Count only slow's own steps, and none that was complete before the edge.")
    return {
        "in_slice": Question(
            sliced,
            "The crossing transition is kept as the hanging begin, but is no step of the slice.",
            "Count from slow's first observation inside the slice.",
            [(split, "A slice leaves out the transition that crosses its left edge."), before],
        ),
        "in_split": Question(
            split,
            "The crossing transition completes in the later chunk, so each is trained on once.",
            "Count the transitions whose next observation comes after the cut.",
            [
                (sliced, "That would lose the crossing transition. A cut hands it on."),
                before,
            ],
        ),
        "lookback": Question(
            lookback,
            f"It grew to reach env step {at - lookback}, on whose observation slow is acting.",
            "How far back from the cut is slow's last observation?",
            [
                (asked, "That was asked for, but it grows to reach a waiting agent's observation."),
                (lookback + 1, f"Env step {at} is the chunk's own first step, not lookback."),
                (at, "It grows only to the waiting agent's last observation, not to the reset."),
            ],
        ),
    }


def _views() -> dict[str, Question]:
    (mission,) = record(Rescue(), seed=183)
    now, cut = 12, 11
    of_policy = {"trail": ViewRequirement("obs/pos", shift="-1:0")}
    views = merge_view_requirements(of_policy, {"trail": ViewRequirement("obs/pos", shift="-2:0")})
    ours, policys = (
        input_dict(mission, v, agent_id="carrier", env_t=now) for v in (views, of_policy)
    )
    shape = list(ours["trail"].shape)
    times = [element.env_t or 0 for element in ours.elements["trail"]]
    late = input_dict(mission.split([cut])[1], views, agent_id="carrier", env_t=now)
    earlier = input_dict(mission, views, agent_id="carrier", env_t=times[-2]).elements["trail"]
    wins = "The model's view replaces the policy's, and a range includes both of its ends."
    return {
        "shape": Question(
            shape,
            f"A batch of 1, then {len(times)} offsets, then the position itself.",
            "Give three numbers: the batch, the offsets, and the size of a position.",
            [
                (list(policys["trail"].shape), wins),
                (shape[1:], "Every leaf of an input dict has a batch axis of 1 in front."),
                ([1, math.prod(shape)], "Nothing is flattened: the offsets get their own axis."),
            ],
        ),
        "env_steps": Question(
            times,
            "A shift counts the agent's own observations, however far apart they are.",
            f"List the env steps of the carrier's last observations up to {now}, oldest first.",
            [
                (
                    list(range(now + 1 - len(times), now + 1)),
                    "A shift counts agent steps. The carrier saw nothing in the steps between.",
                ),
                ([e.env_t for e in policys.elements["trail"]], wins),
                ([e.env_t for e in earlier], "Offset 0 is the observation being acted on."),
                ([e.agent_t for e in ours.elements["trail"]], "Those are agent steps."),
                (times[::-1], "The oldest comes first, as in the shift."),
            ],
        ),
        "lookback": Question(
            late.missing[0].lookback,
            f"It reaches from the cut at {cut} back to env step {times[0]}.",
            "Count the env steps from the oldest observation that is needed to the cut.",
            [
                (len(times) - 1, "The view counts agent steps, but lookback counts env steps."),
                (len(times), "That is the number of frames. Lookback counts env steps."),
                (now - times[0], f"Lookback counts back from the cut, not from env step {now}."),
            ],
        ),
    }


def _batches() -> dict[str, Question]:
    episode, length = _puzzle(5), 4
    (flat,) = train_batch(episode).values()
    (timed,) = train_batch(episode, max_seq_len=length).values()
    rows, sequences = len(flat["actions"]), len(timed["seq_lens"])
    steps = [len(agent) for agent in episode.agent_episodes.values()]
    apart = "A sequence never mixes agents: each agent's rows are cut up and padded on their own."
    return {
        "rows": Question(
            rows,
            f"A row for each transition: {' + '.join(map(str, steps))}.",
            "Count each agent's transitions, and add them up.",
            [
                (rows + len(steps), "An agent's last observation is only a `new_obs`, not a row."),
                (len(episode), "That counts env steps. Each agent brings rows of its own."),
                (len(episode) * len(steps), "A step that an agent sits out gives it no row."),
            ],
        ),
        "sequences": Question(
            sequences,
            f"Their lengths are {timed['seq_lens'].tolist()}.",
            f"Cut each agent's rows into pieces of at most {length}, and count the pieces.",
            [
                (math.ceil(rows / length), apart),
                (sum(n // length for n in steps), "A short remainder is padded, not dropped."),
                (len(steps), f"An agent with more than {length} rows needs several sequences."),
            ],
        ),
        "padding": Question(
            int((~timed["loss_mask"].astype(bool)).sum()),
            f"{sequences} sequences of {length} have room for {sequences * length} rows, and "
            f"{rows} are real. `loss_mask` keeps the others out of the loss.",
            "Take the real rows from the room that the sequences have.",
            [(-rows % length, apart), (0, f"Every sequence is filled up to {length} rows.")],
        ),
    }


def _advantages() -> dict[str, Question]:
    episode, at = _puzzle(7), 3
    timed_out = play(parse({a: row.replace("T", "X") for a, row in PUZZLES[7].items()}))[0]
    before = episode.split([at])[0]

    def critic(env_t: Any) -> Any:  # An observation is its env step.
        return 20 + 5 * env_t

    def first(chunk: MultiAgentEpisode, lambda_: float = 1) -> float:
        return float(advantages(chunk, critic, gamma=1, lambda_=lambda_)["slow"][0])

    whole, cut, truncated = map(first, (episode, before, timed_out))
    start, end, paid = critic(0), critic(len(episode)), episode.agent_episodes["slow"].get_return()
    seen, hanging = before.agent_episodes["slow"].get_observations(-1), before.hanging_end["slow"]
    baseline = "That is the value target. Take away the value of the observation that was acted on."
    return {
        "whole": Question(
            whole,
            f"The rewards add up to {paid:g}, nothing follows, and the critic expected {start}.",
            "Add up all that slow is paid, and take away the value of its first observation.",
            [
                (whole + start, baseline),
                (truncated, "After a termination nothing follows, so the last value is not added."),
                (first(episode, 0), "That is lambda 0. With lambda 1, all later rewards count."),
            ],
        ),
        "cut": Question(
            cut,
            f"The value at env step {seen}, {critic(seen)}, stands in for all that comes later.",
            "Take slow's complete transitions before the cut, and the observation that ends them.",
            [
                (whole, "The first chunk cannot know the rewards that come after the cut."),
                (cut - critic(seen), "A cut is no termination. A value stands in for the rest."),
                (cut + hanging.reward, "Hanging rewards belong to a transition of the next chunk."),
                (
                    cut - critic(seen) + critic(at),
                    f"Slow sees nothing at env step {at}. The value is of its last observation.",
                ),
                (cut + start, baseline),
            ],
        ),
        "truncated": Question(
            truncated,
            f"The episode could have gone on, so its last value, {end}, is added to the rewards.",
            "Start from `whole`, and ask what stands in for the steps that were never played.",
            [
                (whole, "That takes the time limit for a termination, after which nothing comes."),
                (truncated + start, baseline),
                (
                    whole + critic(len(episode) - 1),
                    "The value is of the final observation, not of the last that was acted on.",
                ),
            ],
        ),
    }


EXERCISES: dict[int, Callable[[], dict[str, Question]]] = {
    1: _two_clocks,
    2: _hanging,
    3: _chunks,
    4: _views,
    5: _batches,
    6: missing_reward,
    7: _advantages,
    8: seeded_bug,
}
