"""Checks of what a capture saw an env runner do: dropping steps, and missing resets."""

from __future__ import annotations

import re
from typing import NamedTuple

from epviz.checks.findings import Evidence, Report, Severity, finds
from epviz.io.formats.capture import CaptureSettings, Mishap


class _Told(NamedTuple):
    """A message can use the env steps `start` and `stop`, and `steps` for those between them."""

    code: str
    severity: Severity
    message: str
    fix: str


_SET_ALL = (
    'Have the env set terminateds["__all__"] or truncateds["__all__"] in the step that ends its '
    "last agent. If the game is to go on, let the next agent observe in an earlier step than that. "
    "With a single agent, make the vector env with the autoreset mode NEXT_STEP."
)
_NEXT_STEP = (
    "Make the vector env with autoreset_mode=gymnasium.vector.AutoresetMode.NEXT_STEP, which is "
    "the mode that RLlib expects."
)
_ONE_ENV = (
    "Give each runner one env, with config.env_runners(num_envs_per_env_runner=1), and use more "
    "runners instead."
)
_BY_STEPS = (
    ' Or sample by steps: config.env_runners(batch_mode="truncate_episodes"), and no `num_episodes`'
    " in your own calls of sample()."
)
_KEEP_LOOKBACK = (
    "RLlib's episode raised it, as it does when a cut keeps no history for an agent that is "
    "waiting. Set config.env_runners(episode_lookback_horizon=1), or higher."
)
_EVALUATE_ON_ONE_ENV = (
    "Evaluate on one env a runner, with "
    'config.evaluation(evaluation_config={"num_envs_per_env_runner": 1}).'
)

_TOLD: dict[str, _Told] = {
    Mishap.ENOUGH_EPISODES: _Told(
        "discarded-steps",
        "warning",
        "RLlib dropped {steps}. It had enough whole episodes from the runner's other envs, and it "
        "resets all envs before it samples again. Long episodes are dropped most often, so those "
        "that remain are too short on average.",
        _ONE_ENV + _BY_STEPS,
    ),
    Mishap.ENV_FAILED: _Told(
        "discarded-steps",
        "warning",
        "RLlib dropped {steps}, because one of the runner's envs raised and it restarted them all.",
        "Fix the env's error. RLlib logs it, or raises it with "
        "config.fault_tolerance(restart_failed_sub_environments=False).",
    ),
    Mishap.RAISED: _Told(
        "discarded-steps",
        "warning",
        "sample() raised or was interrupted before it had handed on {steps}.{raised}",
        "Fix the error that sample() raised. If you stopped the run yourself, nothing is wrong.",
    ),
    Mishap.LEFT_OUT: _Told(
        "discarded-steps",
        "warning",
        "After the on_sample_end callbacks, no chunk of the sample held {steps}.",
        "Leave all chunks in `samples` in your on_sample_end, unless you drop them on purpose.",
    ),
    Mishap.NO_OBSERVATION: _Told(
        "discarded-steps",
        "info",
        "RLlib took {steps} for the reset, because no agent had observed before it.",
        "Have the env's reset give some agent an observation.",
    ),
    Mishap.NOT_RESET: _Told(
        "missed-reset",
        "error",
        "RLlib ended its episode at env step {start}, but the env was not reset. RLlib took the "
        "next step for a reset, dropped its rewards, and began a new episode in the middle of "
        "this one.",
        _SET_ALL,
    ),
    Mishap.UNSEEN_RESET: _Told(
        "missed-reset",
        "error",
        "RLlib took the reset of this episode for an ordinary step, and joined the episode to the "
        "one before. It had lost track when it ended that one before the env did.",
        _SET_ALL,
    ),
    Mishap.NO_RESET_BEFORE: _Told(
        "missed-reset",
        "error",
        "RLlib began this episode without a reset of the env, in the middle of another episode.",
        _SET_ALL,
    ),
    Mishap.STEPPED_ON: _Told(
        "missed-reset",
        "warning",
        "The episode ended at env step {stop}, and the loop called step again with no reset. The "
        "steps from there to the next reset were not captured.",
        "Call reset once an episode is terminated or truncated. If the env resets itself, put the "
        "capture inside the wrapper that does so.",
    ),
    Mishap.LAST_OBSERVATION: _Told(
        "autoreset",
        "error",
        "The vector env was reset in env step {stop}, which ended the episode. So RLlib's last "
        "observation is the first of the next episode, and a truncated episode is bootstrapped "
        "from it.",
        _NEXT_STEP,
    ),
    Mishap.FIRST_STEP: _Told(
        "autoreset",
        "error",
        "The vector env had been reset in the last step of the episode before. RLlib took the "
        "first step of this episode for the reset, and dropped its action and reward.",
        _NEXT_STEP,
    ),
}


@finds("discarded-steps", "missed-reset", "autoreset")
def mishaps(episode: Evidence, report: Report) -> None:
    if any(chunk.provenance.replayed for chunk in episode.chunks):
        return  # The mishaps are those of the run, and a replay has no runner.
    handed_on = episode.chunks if episode.truth else ()
    for settings in episode.own_settings:
        for why, start, stop in settings.mishaps:
            if why == Mishap.RAISED:  # The runner may have been asked again, and gone on.
                start = max([start, *(c.stop for c in handed_on if c.start <= start)])
                if start >= stop:
                    continue
            if why in _TOLD:
                code, severity, message, fix = _TOLD[why]
                if why == Mishap.ENOUGH_EPISODES and settings.evaluation:  # They train nothing.
                    severity, fix = "info", _EVALUATE_ON_ONE_ENV
                cause, raised = str(why), ""
                if why == Mishap.RAISED and settings.raised:
                    raised = f" The error was {settings.raised}."
                    if _lacks_lookback(settings):
                        cause, fix = "no lookback", _KEEP_LOOKBACK
                steps = f"the env steps from {start} to {stop}"
                if stop == start + 1:
                    steps = f"the env step from {start} to {stop}"
                message = message.format(start=start, stop=stop, steps=steps, raised=raised)
                env_ts = range(start, max(stop, start + 1))
                report.add(code, severity, None, env_ts, message, fix, str(why), cause)


def code_of(why: str) -> str:
    """The code of a mishap's finding, whose topic is the mishap. It is empty for an unknown one."""
    return _TOLD[why].code if why in _TOLD else ""


def _lacks_lookback(settings: CaptureSettings) -> bool:
    """Whether RLlib's episode failed to find something, in a run that keeps no history."""
    error = r"(Index|Assertion)Error.*\((infinite_lookback_buffer|\w+_agent_episode)\.py:\d+\)"
    return settings.episode_lookback_horizon == 0 and bool(
        re.fullmatch(error, str(settings.raised))
    )
