"""The exercises of the lessons that debug a run. Their answers are read from that run."""

from __future__ import annotations

import runpy
from functools import cache
from statistics import fmean
from typing import Any

from epviz.checks import check
from epviz.course.lessons import CAPTURE, COURIERS, Question, course_folder
from epviz.engine import MultiAgentEpisode
from epviz.io.loader import load
from epviz.views import train_batch


def missing_reward() -> dict[str, Question]:
    path = course_folder() / CAPTURE
    games: list[Any] = list(load(path))
    chunks: list[Any] = list(load(path, rllib_chunks=True))
    lost = {f.episode_id: f.agent_id for f in check(path) if f.code == "lost-transition"}
    cut = {chunk.id_ for chunk in chunks if chunk.env_t_started}
    hit = [i for i, game in enumerate(games) if game.id_ in lost]
    paid, trained = (train_batch(source)["blue"]["rewards"] for source in (games, chunks))
    return {
        "games": Question(
            hit,
            "In each, the loser had no new observation after the last cut.",
            'Use `epviz.check`, and keep the findings whose code is "lost-transition".',
            [
                (
                    [i for i, game in enumerate(games) if game.id_ in cut],
                    "Those are all the games that were cut. If the loser observes again after "
                    "the cut, its -1 is kept.",
                ),
                (
                    [i for i, game in enumerate(games) if game.is_done],
                    "No loser gets a final observation, which is worth a `time-map` note. "
                    "But the -1 is lost only if a cut falls just before the end.",
                ),
                ([i + 1 for i in hit], "The picker counts from 1, but `games` counts from 0."),
                (
                    [i for i, game in enumerate(games) if lost.get(game.id_) == "blue"],
                    "Those are the games in which blue's -1 went missing. It happens to red too.",
                ),
            ],
            ordered=False,
        ),
        "blue_trained": Question(
            float(trained.sum()),
            f"The env paid blue {paid.sum():g}. Only defeats go missing, so blue seems to play "
            "better than it does.",
            "Build a train batch from `chunks`, and sum the rewards of the module `blue`.",
            [
                (float(paid.sum()), "That is what the env paid. RLlib trains on its own chunks."),
                (float(paid.sum() - trained.sum()), "That is what went missing, not what is left."),
                (float(paid[paid > 0].sum()), "Not every -1 is lost: only those just after a cut."),
                (float(paid.sum() + len(hit)), "Not all the lost rewards were blue's."),
            ],
        ),
    }


def _crash_costs(run: list[MultiAgentEpisode]) -> list[Any]:
    """Whether the run has errors, and what a crash is seen to pay. None if nobody crashes."""
    agents = (agent for shift in run for agent in shift.agent_episodes.values())
    paid = [agent.get_rewards(-1) for agent in agents if agent.is_terminated]
    return [any(f.severity == "error" for f in check(run)), fmean(paid) if paid else None]


@cache
def seeded_bug() -> dict[str, Question]:
    shipped = runpy.run_path(str(course_folder() / COURIERS))  # Not the copy that is being fixed.
    run = shipped["train"](shipped["Couriers"]())
    late = [(n, v) for n, shift in enumerate(run, 1) for v in shift.violations]
    number, first = late[0]
    crash, bill = first.env_t - 1, first.data["reward"]
    crashes = sum(agent.is_terminated for shift in run for agent in shift.agent_episodes.values())
    _, fare = _crash_costs(run)
    return {
        "episode": Question(
            number,
            f"There the error concerns the {first.agent_id}.",
            "Look in the error's row on the Run screen, under `first seen`.",
            [
                (number - 1, "The Run screen numbers episodes from 1."),
                (len({n for n, _ in late}), "That is how many episodes have it. Which is first?"),
            ],
        ),
        "env_step": Question(
            crash,
            f"The crash there paid the fare of {fare:g}. Its {bill:g} came one step later.",
            "In that episode, find the solid bar at which the courier is terminated.",
            [
                (first.env_t, "That is where the error shows. The rules were broken before that."),
                (crash - 1, "The courier only chose to go fast there. When did it crash?"),
            ],
        ),
        "unreported": Question(
            crashes - len(late),
            f"Of {crashes} crashes, {len(late)} were billed late. The others ended the episode, so "
            "no step was left for the bill, and no check could see it.",
            "Count the terminated couriers in `before`, and take away the `violations`.",
            [
                (crashes, "That is all crashes, and most of them did lead to an error."),
                (len(late), "Those are the crashes that did lead to an error."),
                (0, "Open an episode whose ending is `terminated`. Has each crash an error?"),
            ],
        ),
        "fixed": Question(
            [False, bill],
            "`step` billed the couriers that had crashed in the step before, when no transition "
            f"was left to take it. Now each crash pays {bill:g} in its own transition.",
            f"Each crash should end a courier's shift and pay it {bill:g}, with no error left.",
            [
                (
                    [True, fare],
                    "The bug is still there. Read `step` from the top, and ask of each line which "
                    "step its data is from. Then save the file, and train again.",
                ),
                ([False, fare], "The finding has gone, but so has the bill. A crash must cost."),
                ([True, bill], "A crash now costs, but an error is left. Is the bill sent twice?"),
                ([False, None], "Nobody crashes any more. Keep the rules, and move the bill."),
            ],
            measure=_crash_costs,
        ),
    }
