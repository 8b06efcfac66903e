"""One forward pass of a restored module, with the outputs that a runner does not compute."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import tree
from gymnasium import spaces
from ray.rllib.core.rl_module.apis import QNetAPI, ValueFunctionAPI

from epviz.checks.distributions import DIST_INPUTS, LOGP

VALUE, Q_VALUES = "vf_preds", "qf_preds"
_NEVER = -1e30  # The logarithm of a probability of 0. Infinity would be reported as a fault.


def fresh(batch: Any) -> Any:
    """The same tensors in containers of their own. Masking modules take their batch apart."""
    return tree.map_structure(lambda leaf: leaf, batch)


def with_estimates(module: Any, batch: Any, outputs: Any, explore: bool) -> dict[str, Any]:
    """One module's outputs with its value, and for DQN the odds with which it acts."""
    outputs = dict(outputs)
    if not explore and DIST_INPUTS in outputs and "actions" not in outputs:
        # RLlib would give the log-probability under a distribution that has only this action.
        distribution = _distribution(module, outputs)
        outputs[LOGP] = distribution.logp(distribution.to_deterministic().sample())
    if not getattr(module, "_epviz_has_no_value", False):
        try:
            outputs = {**_estimates(module, batch, outputs, explore), **outputs}
        except Exception as error:  # A critic may need columns that only the Learner adds.
            module._epviz_has_no_value = True
            warnings.warn(
                f"{type(module).__name__} cannot compute a value from what it acts on, so none is "
                f"recorded: {type(error).__name__}: {error}",
                stacklevel=2,
            )
    return outputs


def _distribution(module: Any, outputs: Any) -> Any:
    return module.get_inference_action_dist_cls().from_logits(outputs[DIST_INPUTS])


def _estimates(module: Any, batch: Any, outputs: Any, explore: bool) -> dict[str, Any]:
    if isinstance(module, ValueFunctionAPI):
        return {VALUE: module.compute_values(fresh(batch))}
    if not isinstance(module, QNetAPI):
        return {}
    if DIST_INPUTS not in outputs:
        q_values = module.compute_q_values(fresh(batch))[Q_VALUES]
        odds = _epsilon_greedy(module, q_values, outputs["actions"], explore)
        return {Q_VALUES: q_values, VALUE: q_values.amax(-1), **odds}
    likeliest = _distribution(module, outputs).to_deterministic().sample()
    if not isinstance(module.action_space, spaces.Discrete):
        return {VALUE: module.compute_q_values({**fresh(batch), "actions": likeliest})}
    q_values = module.compute_q_values(fresh(batch), squeeze=False)
    return {Q_VALUES: q_values, VALUE: q_values.gather(-1, likeliest[..., None])[..., 0]}


def _epsilon_greedy(module: Any, q_values: Any, actions: Any, explore: bool) -> dict[str, Any]:
    """Only where the module acts as RLlib's DQN does. Of another way, the odds are not known."""
    forward = module._forward_exploration if explore else module._forward_inference
    if not forward.__module__.startswith("ray.rllib.algorithms.dqn."):
        return {}
    epsilon = float(module.epsilon_schedule.get_current_value()) if explore else 0.0
    # RLlib draws among the actions whose Q-value is neither 0 nor minus infinity.
    drawable = (q_values.nan_to_num(neginf=0.0) != 0).float()
    best = torch.nn.functional.one_hot(q_values.argmax(-1), q_values.shape[-1])
    probs = (1 - epsilon) * best + epsilon * drawable / drawable.sum(-1, True).clamp(min=1)
    logits = probs.log().clamp(min=_NEVER)
    return {DIST_INPUTS: logits, LOGP: logits.gather(-1, actions[..., None])[..., 0]}
