"""The message and the fix of each autoreset bug. A guess says what a correct run does alike."""

from __future__ import annotations

from epviz.checks.across import Basis
from epviz.checks.findings import Finding, Severity
from epviz.checks.resets.merges import Merging
from epviz.checks.resets.seams import ResetBug, Spot, Suspicion
from epviz.wording import count, sentence

_OWN_ROW = (
    "Store in each row the `terminated` and `truncated` that the step on that row's observation "
    "returned. "
)
_FIXES = {
    ResetBug.AS_TRANSITION: (
        "The env resets in the step after an episode ends, as Gymnasium's vector envs do by "
        "default. Do not store or train on the row after a done flag, or make the env with "
        "autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP. If your trainer masks those rows "
        'already, read the arrays with autoreset="next-step".'
    ),
    ResetBug.AS_FINAL: (
        "The env resets in the step that ends an episode. Store that step's next observation from "
        'its info: `info["final_obs"]` in Gymnasium, `info["terminal_observation"]` in '
        "Stable-Baselines3."
    ),
    ResetBug.LATE: _OWN_ROW
    + (
        "If `dones[t]` means that `obs[t]` follows an ending, as in CleanRL, and your trainer "
        "reads it so, only move the flags up by one row for epviz."
    ),
    ResetBug.EARLY: _OWN_ROW + "Look for flags that are shifted twice, or written to row t - 1.",
    ResetBug.DECLARED: (
        'Pass autoreset="same-step", with the real final observations in `next_observations` if '
        "you have them. If the env does reset in the next step, the flags are a row late. "
    )
    + _OWN_ROW.strip(),
}
_MEANINGS = {
    ResetBug.AS_TRANSITION: (
        "A reset {is_} stored as a transition",
        "That step's action did nothing, and it leads from one episode into the next.",
        "A continuing task whose first step pays 0 and moves the agent is correct to look so.",
    ),
    ResetBug.AS_FINAL: (
        "The next episode's reset observation {is_} stored as the final one",
        "",
        "A continuing task that is cut without a reset, or that teleports the agent as an episode "
        "ends, is correct to look so.",
    ),
    ResetBug.LATE: (
        "The done flags {are} stored one row late",
        "So each episode ends with a step that is not its own, and returns run across the reset.",
        "An env whose last step teleports the agent or pays 0 is correct to look so.",
    ),
    ResetBug.EARLY: (
        "The done flags {are} stored one row early",
        "So each episode's last step and reward go to the next episode.",
        "A continuing task that teleports the agent in each first step is correct to look so.",
    ),
    ResetBug.DECLARED: (
        'The rollout is declared with autoreset="next-step", but its env seems to reset in the '
        "same step",
        "So each final observation is a reset observation, and a real first step is left out.",
        "An env whose last step teleports the agent back to the start is correct to look so.",
    ),
}
_COSTS = {
    "truncated": "These episodes are truncated, so their last value is bootstrapped from it.",
    "terminated": "These episodes are terminated, so no value is bootstrapped from it, but a "
    "model of the env would learn from it.",
    "done": "An episode that was only truncated would have its last value bootstrapped from it.",
}
_STEPS = {Spot.SECOND_LAST: "last step but one", Spot.LAST: "last step", Spot.FIRST: "first step"}
_OR_TRANSITION = "Each first step pays 0, so it may instead be that step which is the reset."
_BLANK = "Each final observation is all zeros, which looks like a placeholder."
_ONE_BY_ONE = "In TorchRL, use a SerialEnv or ParallelEnv of single GymEnvs in place of num_envs."
_KEEP_FLAGS = (
    "Store both `terminated` and `truncated` at every step, and store copies of them, since an env "
    "may write into the same arrays again."
)


def of_seams(suspicion: Suspicion, basis: Basis, ending: str | None) -> Finding:
    bug, is_proved = suspicion.bug, suspicion.is_proved
    claim, cost, excuse = _MEANINGS[bug]
    verbs = ("is", "are") if is_proved else ("seems to be", "seem to be")
    if bug is ResetBug.AS_FINAL:
        cost = _COSTS[ending or "done"]
        if suspicion.is_fixed:
            excuse = "An env with a fixed start that is also its goal is correct to look so."
    parts = claim.format(is_=verbs[0], are=verbs[1]) + ".", _signs(suspicion), cost
    message, fix = " ".join(parts if is_proved else (*parts, excuse)), _FIXES[bug]
    if suspicion.may_be_transition:
        message += f" {_OR_TRANSITION}"
        fix += f" Or else: {_FIXES[ResetBug.AS_TRANSITION]}"
    if suspicion.is_blank:
        message, fix = f"{message} {_BLANK}", f"{fix} {_ONE_BY_ONE}"
    severity: Severity = "error" if is_proved else "warning"
    topic = ending if bug is ResetBug.AS_FINAL else None
    return basis.finding("autoreset", severity, message, fix, bug.value, topic or "")


def _signs(suspicion: Suspicion) -> str:
    is_start = suspicion.is_at_start
    step, signs = "first step" if is_start else "last step", []
    if suspicion.is_chained:
        own, other = (
            ("first", "last of the episode before") if is_start else ("last", "first of the next")
        )
        signs.append(f"the {own} observation is exactly the {other}")
    if suspicion.spot is not None:
        signs.append(f"the observations jump in the {_STEPS[suspicion.spot]}")
        signs[-1] += " and not between the episodes" * (not suspicion.is_chained)
    if suspicion.is_unpaid:
        signs.append(f"the {step} pays 0")
    listed = ", and ".join(filter(None, (", ".join(signs[:-1]), signs[-1])))
    return f"{sentence(listed)}."


def of_merging(merging: Merging, basis: Basis) -> Finding:
    how = "into one small region, as at a reset"
    if merging.period:
        how = f"mostly {merging.period:,} env steps after a start or a jump, as at a time limit"
    message = (
        "Done flags seem to be lost, so that episodes run together. The observations jump at least "
        f"{count(merging.leaps, 'time')} in the middle of an episode, {how}. Returns and values "
        "then run across the resets. An env that teleports or respawns the agent is correct to "
        "look so."
    )
    return basis.finding("autoreset", "warning", message, _KEEP_FLAGS, "flags lost")


def of_reused_flags(basis: Basis, unflagged: int) -> Finding:
    how = "although its observations run on from each row to the next"
    if unflagged:
        how = f"and {count(unflagged, 'env')} in none"
    message = (
        "The done flags seem to be overwritten by those of the last step. An env has a flag in "
        f"every row, {how}. An env that plays nothing but one-step episodes is correct to look so."
    )
    fix = "Store a copy of the flags at each step, since the env writes into the same array again."
    return basis.finding("autoreset", "warning", message, fix, "flags reused")
