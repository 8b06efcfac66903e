"""What the Learner's rows of a whole run say of a module: its inputs, and its value loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from epviz.checks.across import Basis, RunCheck, account_of
from epviz.checks.carry_over import RESET_THE_STATE
from epviz.checks.fidelity import rewriting_pieces
from epviz.checks.findings import Evidence, Finding
from epviz.checks.trained_steps import SAME_INPUTS, PairedRows, blocks_of
from epviz.engine.errors import AgentID
from epviz.io.formats.capture import CaptureSettings
from epviz.sources import Episodes
from epviz.wording import count

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

GAP = 0.005
"""Log-probabilities differ if they are further apart than this times one plus their size."""
FIRST_GAP, EXACT = 3e-4, 1e-5
MIN_OFF, MIN_OFF_SHARE = 3, 0.01
MIN_CLIPPED_ROWS, NEARLY_ALL, FAR = 100, 0.95, 10

_NO_NOISE = "Take dropout and batch norm out of the policy. Layer norm is safe."
_MORE_LOOKBACK = (
    "Keep as much lookback as your pieces read, with "
    "config.env_runners(episode_lookback_horizon=...). A stack of n frames needs n - 1 steps."
)
_SAME_MODEL = (
    "Check that `_forward_train` computes what `_forward_exploration` does, that no learner piece "
    "edits actions or states, and that the runners get the Learner's weights."
)


class _Tally(NamedTuple):
    """One module in one episode. The place is that of the first row at fault, if there is one."""

    place: tuple[AgentID, int] | None
    counts: dict[str, int]
    worst: float


@dataclass
class _Account:
    counts: Counter[str] = field(default_factory=Counter)
    worst: float = 0.0
    basis: Basis = field(default_factory=Basis)


class _ByModule(RunCheck):
    """Adds up counts of rows, which `tally` gives for each block, under keys of its choice."""

    def __init__(self) -> None:
        self._accounts: dict[Any, _Account] = {}

    @staticmethod
    def noted(tallies: Iterator[tuple[Any, _Tally]]) -> Any:
        found: dict[Any, _Tally] = {}
        with np.errstate(all="ignore"):
            for key, own in tallies:
                if (old := found.get(key)) is not None:
                    counts = {name: n + old.counts[name] for name, n in own.counts.items()}
                    own = _Tally(old.place or own.place, counts, max(old.worst, own.worst))
                found[key] = own
        plain = (
            (key, place, {k: n for k, n in c.items() if n}, w)
            for key, (place, c, w) in found.items()
        )
        return tuple(plain) or None

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        for key, place, counts, worst in note:
            account = account_of(self._accounts, key, _Account)
            account.counts.update(counts)
            account.worst = max(account.worst, worst)
            if place is not None:
                account.basis.add(position, outcome, *place)


class LogProbabilities(_ByModule):
    """With equal weights and equal inputs, the Learner gives an action the sampled probability."""

    codes = "logp-mismatch", "state-not-reset"

    @staticmethod
    def note(episode: Evidence) -> Any:
        if not episode.trained:
            return None
        gaps = ((b.rows.module_id, _gaps(b, episode.settings)) for b in blocks_of(episode))
        return _ByModule.noted((module, own) for module, own in gaps if own is not None)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        for module, account in self._accounts.items():
            n, basis = account.counts, account.basis
            is_sound_otherwise = not n["noisy"] and (n["agreeing"] or not n["suspect"])
            if is_sound_otherwise and n["starts off"] >= max(n["starts"] / 2, MIN_OFF):
                message = (
                    f"The recurrent module {module!r} gave another log-probability in sampling "
                    f"than in the Learner, with equal weights, at {n['starts off']:,} of "
                    f"{count(n['starts'], 'first step')}. The Learner begins an episode with the "
                    "initial state, so sampling seems to begin with another. A model that gets "
                    "other inputs of its own at a first step would look the same."
                )
                told = message, RESET_THE_STATE, "learner", str(module)
                yield basis.finding("state-not-reset", "warning", *told)
            elif n["off"] >= max(MIN_OFF_SHARE * n["rows"], MIN_OFF):
                yield _mismatch(module, account)


def _mismatch(module: Any, account: _Account) -> Finding:
    n, basis, topic = account.counts, account.basis, str(module)
    message = (
        f"With equal weights, the Learner's module {module!r} gives {n['off']:,} of "
        f"{count(n['rows'], 'action')} another log-probability than they were sampled with, by "
        f"up to {account.worst:.2g}. So the probability ratio is not 1 when an update begins."
    )
    if n["noisy"] and not n["changed"]:
        message += (
            " The model draws noise or keeps statistics, which may be all that there is to it."
        )
        return basis.finding("logp-mismatch", "warning", message, _NO_NOISE, "noise", topic)
    is_at_cuts = n["off"] == n["off after cut"] and n["rows"] - n["after cut"] >= MIN_OFF
    if is_at_cuts and (n["changed"] or n["one side"]):
        message += (
            " Each comes right after a cut, so the Learner's chunk seems to lack history that the "
            "model had in sampling."
        )
        return basis.finding("logp-mismatch", "error", message, _MORE_LOOKBACK, "cuts", topic)
    if n["changed"]:
        message += f" The two sides got different observations in {n['changed']:,} of those rows."
        return basis.finding("logp-mismatch", "error", message, SAME_INPUTS, "inputs", topic)
    if n["one side"]:
        message += (
            " The run has connector pieces of its own, so look for one that only one side has. A "
            "capture with model_inputs=True would tell. It is correct if you explore by another "
            "distribution."
        )
        return basis.finding("logp-mismatch", "warning", message, SAME_INPUTS, "inputs", topic)
    message += (
        " No changed observation was seen. It is correct if you explore by another distribution."
    )
    return basis.finding("logp-mismatch", "warning", message, _SAME_MODEL, "model", topic)


def _gaps(block: PairedRows, settings: CaptureSettings) -> _Tally | None:
    rows, life, steps, fresh = block
    if rows.logp is None or (sampled := block.sampled("action_logp")) is None:
        return None
    versions = block.sampled("weights_seq_no")  # Without it, only the episode's first is known.
    fresh = fresh & (
        (settings.weights_version if versions is None else versions) == rows.weights_version
    )
    is_recurrent = settings.stateful.get(str(rows.module_id), False)
    if is_recurrent and not fresh.all():  # A state from older weights reaches the later rows.
        return None
    if not (fresh := fresh & np.isfinite(sampled) & ~np.isnan(rows.logp)).any():
        return None
    gaps = np.where(fresh, np.abs(rows.logp - sampled), 0)
    off = gaps > GAP * (1 + np.abs(sampled))
    is_start = is_recurrent and steps.start == 0
    starts_off = is_start and gaps[0] > FIRST_GAP
    same = rows.same_observation
    has_pieces = settings.learner_connector or bool(rewriting_pieces(settings))
    after_cut = slice(max(settings.num_frames - 1, 1) if steps.start else 0)
    counts = {
        "rows": fresh.sum(),
        "off": off.sum(),
        "after cut": fresh[after_cut].sum(),
        "off after cut": off[after_cut].sum(),
        "noisy": rows.is_noisy,
        "changed": 0 if same is None else (off & ~same).sum(),
        "one side": same is None and has_pieces and off.any(),
        "suspect": is_recurrent and (same is None or not same.all()),
        "starts": is_start,
        "starts off": starts_off,
        # A filter would move every row, so three in a row that agree rule it out.
        "agreeing": is_recurrent and ((gaps < EXACT) & (sampled < -0.01))[-3:].sum() == 3,
    }
    at = 0 if starts_off else off.argmax() if off.any() else None
    place = None if at is None else (life.id, int(rows.env_t[at]))
    return _Tally(place, {name: int(n) for name, n in counts.items()}, float(gaps.max()))


class ClippedValues(_ByModule):
    """RLlib's PPO caps a value's squared error at `vf_clip_param`, and a cap has no gradient."""

    codes = ("value-clipped",)

    @staticmethod
    def note(episode: Evidence) -> Any:
        if not episode.trained or "vf_clip_param" not in episode.settings.config:
            return None
        return _ByModule.noted(_clipped(episode))

    def findings(self, run: Episodes) -> Iterator[Finding]:
        for (module, limit, is_own), account in self._accounts.items():
            rows, clipped, far = (account.counts[name] for name in ("rows", "clipped", "far"))
            if rows < MIN_CLIPPED_ROWS or (clipped < NEARLY_ALL * rows and 2 * far <= rows):
                continue
            message = (
                f"In {clipped:,} of the {rows:,} rows that the module {module!r} was trained on, "
                f"the value's squared error is above vf_clip_param={limit:g}, so they give the "
                f"value function no gradient. Targets are up to {account.worst:.3g} from the "
                "values. A policy can still learn so, but without a useful baseline."
            )
            setting = 'vf_clip_param=float("inf")'
            if is_own:
                setting += " in the module's `algorithm_config_overrides_per_module`"
            else:
                setting = f"config.training({setting})"
            fix = (
                f"Set {setting}, or scale the rewards down until returns are within about "
                f"{abs(limit) ** 0.5:.2g} of 0."
            )
            yield account.basis.finding(
                "value-clipped", "warning", message, fix, "clip", str(module)
            )


def _clipped(episode: Evidence) -> Iterator[tuple[Any, _Tally]]:
    """By the module, its limit, and whether that overrides the main config's."""
    config = episode.settings.config
    for block in blocks_of(episode):
        module = block.rows.module_id
        limit, has_critic = (
            config.get(f"modules/{module}/{name}", config.get(name))
            for name in ("vf_clip_param", "use_critic")
        )
        if has_critic and isinstance(limit, int | float) and (tally := _errors(block, limit)):
            yield (module, limit, f"modules/{module}/vf_clip_param" in config), tally


def _errors(block: PairedRows, limit: float) -> _Tally | None:
    rows, life, _, used = block
    if rows.value is None or rows.value_target is None:
        return None
    errors = rows.value_target - rows.value
    used = used & np.isfinite(errors)
    squares = np.where(used, errors * errors, 0)
    clipped = squares > limit
    counts = {"rows": used, "clipped": clipped, "far": squares > FAR * FAR * limit}
    place = (life.id, int(rows.env_t[clipped.argmax()])) if clipped.any() else None
    return _Tally(
        place, {name: int(n.sum()) for name, n in counts.items()}, float(squares.max() ** 0.5)
    )
