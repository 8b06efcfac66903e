"""Calling a user's policy: on an observation, or on the input dict that its views describe."""

import inspect
import os
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from epviz.engine import leaves
from epviz.engine.spaces import map_with_space
from epviz.engine.values import NUMBERS, device_in, map_leaves
from epviz.engine.view import AgentView
from epviz.envs.driver import describe
from epviz.envs.masks import mask_in
from epviz.views.arrays import narrow
from epviz.views.inputs import build
from epviz.views.view_sets import ViewSet, merge_view_requirements, modules_of
from epviz.wording import named

# What a policy can ask for besides the observation, by the names of its parameters.
_EXTRAS = {"agent_id": "agent_id", "agent": "agent_id", "info": "info"}
# The parameters by which the `predict` method of a Stable-Baselines3 model is known.
_PREDICT = {"state", "episode_start"}
RAW_ACTIONS = "raw_actions"
"""The output that holds what an RLModule drew, where the env got that rescaled."""


class Choice(NamedTuple):
    """An action for the env, what else the policy put out, and what it was given."""

    action: Any
    outputs: Mapping[str, Any] | None = None
    inputs: Any = None


class Situation(NamedTuple):
    """What is known when an agent is to act."""

    agent_id: Hashable
    module_id: Any
    history: AgentView | None  # None if the episode has never heard of the agent.
    observation: Any
    info: Any
    env: Any
    episode: Any


class Actor:
    """One policy. It gets input dicts if there are views, or if it has views or a state itself."""

    def __init__(self, policy: Any, views: ViewSet | None, device: leaves.Device) -> None:
        if _predicts(policy):
            policy = policy.predict
        self._policy, self._device, self._views = policy, device, views
        self._parts = {id_: Actor(part, views, device) for id_, part in modules_of(policy).items()}
        if self._parts:
            return
        torch = sys.modules.get("torch")
        self._torch = torch if torch is not None and isinstance(policy, torch.nn.Module) else None
        if hasattr(policy, "view_requirements") or hasattr(policy, "get_initial_state"):
            self._views = merge_view_requirements(views, policy)
        if self._torch is not None and device is None:
            parameter = next(policy.parameters(), None)
            self._device = self._torch.device("cpu") if parameter is None else parameter.device
        self._call = _Call(policy, policy.forward if self._torch else policy)
        self._state: Any = None  # Of a `predict` method, from one step to the next.
        self._has_acted = False

    def choose(self, situation: Situation, space: Any, rng: np.random.Generator) -> Choice:
        if self._parts:
            return self._part_for(situation).choose(situation, space, rng)
        known = {"agent_id": situation.agent_id, "info": situation.info or {}}
        predicts = self._call.spare >= _PREDICT
        if predicts:
            known["more"] = self._for_predict(situation)
        batched = self._views is not None
        converts = batched or self._device is not None
        inputs = self._converted(situation) if converts else situation.observation
        result: Any
        with self._torch.no_grad() if self._torch else nullcontext():
            if converts and hasattr(self._policy, "forward_exploration"):
                result = _unsquashed(self._explore(inputs, rng), space)
            else:
                result = self._call(observation=inputs, **known)
        if _has_state(result, space, predicts):
            result, self._state = result
            # A Discrete action comes as an array, which many envs cannot look up.
            result = result[()] if isinstance(result, np.ndarray) else result
        self._has_acted = True
        action, outputs, _ = _split(result, space)
        if converts or device_in(action) is not None:
            env_device = device_in(situation.observation)
            action = map_with_space(
                lambda leaf, part: _for_env(leaf, part, batched, env_device), action, space
            )
        if batched and outputs:
            outputs = {key: map_leaves(_first, value) for key, value in outputs.items()}
        return Choice(action, outputs, inputs)

    def _for_predict(self, situation: Situation) -> dict[str, Any]:
        """What Stable-Baselines3's own loops pass to recurrent and to maskable models."""
        more = {"state": self._state, "episode_start": np.array([not self._has_acted])}
        if "action_masks" in self._call.spare:
            env = situation.env
            own = getattr(env, "has_wrapper_attr", lambda _: False)("action_masks")
            ask = env.get_wrapper_attr("action_masks") if own else None
            mask = ask() if callable(ask) else mask_in(situation.observation, situation.info)
            more["action_masks"] = map_leaves(leaves.to_host, mask)
        return more

    def _converted(self, situation: Situation) -> Any:
        """The policy's input dict, or the observation, on its device."""
        device = device_in(situation.observation) if self._device is None else self._device
        return map_leaves(lambda leaf: _on(leaf, device), self._inputs(situation))

    def _part_for(self, situation: Situation) -> "Actor":
        module_id, name = situation.module_id, named(situation.agent_id)
        if module_id not in self._parts:
            raise ValueError(
                f"The MultiRLModule has no module {module_id!r} for {name}, only "
                f"{list(self._parts)}. Pass an agent_to_module_mapping_fn."
            )
        return self._parts[module_id]

    def _inputs(self, situation: Situation) -> Any:
        agent = situation.history
        if self._views is None:
            return situation.observation
        if agent is None or not agent.held:
            name = named(situation.agent_id)
            raise ValueError(f"The env wants an action of {name}, which has not observed.")
        return build(agent, self._views, agent.held[-1], trusting=True)

    def _explore(self, inputs: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Runs an RLModule as RLlib's runners do. If it has a state, `inputs` get a time axis."""
        module = self._policy
        timed = [key for key in inputs if key not in ("state_in", "seq_lens")]
        for key in timed if "state_in" in inputs else ():
            inputs[key] = map_leaves(lambda leaf: leaf[:, None], inputs[key])
        with seeded(self._device, int(rng.integers(2**63))):
            outputs = dict(module.forward_exploration(dict(inputs)))
            for key in outputs.keys() - {"state_out"} if "state_in" in inputs else ():
                outputs[key] = map_leaves(lambda leaf: leaf[:, 0], outputs[key])
            if "actions" not in outputs:
                kind = module.get_exploration_action_dist_cls()
                distribution = kind.from_logits(outputs["action_dist_inputs"])
                outputs["actions"] = distribution.sample()
                outputs["action_logp"] = distribution.logp(outputs["actions"])
        return outputs


@contextmanager
def seeded(device: leaves.Device, seed: int) -> Iterator[None]:
    """Seeds torch for a while. `torch.manual_seed` would reseed every other device for good."""
    torch = sys.modules["torch"]
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            getattr(torch, other.type).set_rng_state(state, other)
        yield


def _unsquashed(outputs: dict[str, Any], space: Any) -> dict[str, Any]:
    """As RLlib by default, stretches an RLModule's actions from [-1, 1] to the space's bounds."""
    stretched = []

    def stretch(leaf: Any, part: Any) -> Any:
        if not (isinstance(part, spaces.Box) and part.is_bounded() and leaf.is_floating_point()):
            return leaf
        stretched.append(part)
        low, high = (_on(bound, leaf.device) for bound in (part.low, part.high))
        leaf = leaf.reshape(1, *part.shape)
        return (low + (leaf + 1) * (high - low) / 2).clamp(low, high)

    actions = map_with_space(stretch, outputs["actions"], space)
    return (
        {**outputs, "actions": actions, RAW_ACTIONS: outputs["actions"]} if stretched else outputs
    )


def _predicts(model: Any) -> bool:
    """Whether it is a Stable-Baselines3 model, or the network inside one."""
    predict = getattr(model, "predict", None)
    return inspect.ismethod(predict) and inspect.signature(predict).parameters.keys() >= _PREDICT


def _has_state(result: Any, space: Any, predicts: bool) -> bool:
    """Whether it is `(action, state)`. Most models have no state, and give None in its place."""
    if not (isinstance(result, tuple) and len(result) == 2) or isinstance(result[1], Mapping):
        return False
    may_be_pair = getattr(space, "shape", None) is None and not isinstance(space, spaces.Dict)
    action, state = result
    whole = isinstance(action, np.ndarray) and action.shape == getattr(space, "shape", None)
    return not may_be_pair and (predicts or state is None or (whole and isinstance(state, tuple)))


def _split(result: Any, space: Any) -> Choice:
    """An action, `(action, outputs)`, or a dict of outputs with the action under "actions"."""
    if isinstance(result, Mapping) and "actions" in result:
        if not (isinstance(space, spaces.Dict) and space.keys() == result.keys()):
            return Choice(result["actions"], {k: v for k, v in result.items() if k != "actions"})
    elif isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        parts = space.spaces if isinstance(space, spaces.Tuple) else ()
        if not (len(parts) == 2 and isinstance(parts[1], spaces.Dict)):
            return Choice(*result)
    elif isinstance(result, Mapping) and space is not None and not isinstance(space, spaces.Dict):
        raise ValueError(
            f"The policy returned a dict with the keys {list(result)}. Put the action under "
            "'actions', or return `(action, extra_outputs)`."
        )
    return Choice(result)


def _on(leaf: Any, device: leaves.Device) -> Any:
    leaf = np.asarray(leaf) if type(leaf) in NUMBERS else leaf
    return leaves.move(narrow(leaf), device) if leaves.is_array(leaf) else leaf


def _first(leaf: Any) -> Any:
    """A leaf without its batch axis, if it has one."""
    return leaf[0] if leaves.is_array(leaf) and leaf.shape[:1] == (1,) else leaf


def _for_env(leaf: Any, space: Any, batched: bool, env_device: leaves.Device) -> Any:
    shape = getattr(space, "shape", None)
    if batched and leaves.is_array(leaf) and (shape is None or leaf.ndim > len(shape)):
        leaf = _first(leaf)
    return leaves.to_host(leaf)[()] if leaves.is_tensor(leaf) and env_device is None else leaf


class _Call:
    """A policy, called with what its signature asks for."""

    def __init__(self, policy: Any, declared: Any) -> None:
        if isinstance(policy, str | os.PathLike):
            raise TypeError(
                f"Expected a policy, got the path {os.fspath(policy)!r}. If it is an RLlib "
                "checkpoint, pass epviz.rllib.policy(path). That runs the checkpoint's code, so "
                "epviz never does it unasked."
            )
        if not callable(policy):
            hint = " For an RLlib Algorithm, pass epviz.rllib.policy(algorithm.save_to_path())."
            raise TypeError(
                "A policy must be a function of the observation, or None for random actions; "
                f"got {describe(policy)}." + hint * hasattr(policy, "env_runner_group")
            )
        self._policy = policy
        self._positional: list[str] = []
        self._keywords: dict[str, str] = {}
        self.spare: set[str] = set()  # The other parameters that default to None.
        try:
            signature = inspect.signature(declared)
        except ValueError:  # compiled code that shows no signature
            self._positional = ["observation"]
            return
        in_order = True
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                continue
            variadic = parameter.kind is parameter.VAR_POSITIONAL
            if name in _EXTRAS:
                role = _EXTRAS[name]
            elif "observation" not in (*self._positional, *self._keywords.values()):
                role = "observation"
            elif variadic or parameter.default is not parameter.empty:
                in_order = False
                if parameter.default is None and parameter.kind is not parameter.POSITIONAL_ONLY:
                    self.spare.add(name)
                continue
            else:
                raise TypeError(
                    f"The policy {signature} has a parameter {name!r} that record() cannot fill. "
                    "It passes the observation, and fills parameters named agent_id (or agent) "
                    "and info. Rename it, or give it a default."
                )
            if in_order and parameter.kind is not parameter.KEYWORD_ONLY:
                self._positional.append(role)
            else:
                self._keywords[name] = role

    def __call__(self, **known: Any) -> Any:
        keywords = {name: known[role] for name, role in self._keywords.items()}
        keywords.update(known.get("more", {}))
        return self._policy(*(known[role] for role in self._positional), **keywords)
