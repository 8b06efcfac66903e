"""A policy's whole set of views, from dicts, policies, models and modules."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

from epviz.views.requirement import ARGUMENTS, ViewRequirement


class ViewSet(dict[str, ViewRequirement]):
    """Views by output key. A recurrent policy also brings its sequence length."""

    recurrent = False
    max_seq_len: int | None = None


def merge_view_requirements(policy_views: Any, model_views: Any = None) -> ViewSet:
    """All views that a policy's input dict is built from, as a new dict.

    The model wins key by key, and views that only the policy has are kept. Each argument may be a
    dict of views (ours or RLlib's), None, or an object with `view_requirements`. A policy object
    brings its `model`'s views too, and a state view for each of its initial states.

    >>> policy = {"obs": ViewRequirement(), "prev": ViewRequirement("rewards", shift=-1)}
    >>> merge_view_requirements(policy, {"obs": ViewRequirement(shift="-1:0")})
    {'obs': ViewRequirement(shift='-1:0'), 'prev': ViewRequirement(data_col='rewards', shift=-1)}
    """
    merged, sources = ViewSet(), dict[str, Any]()
    owners = [(policy_views, "policy"), (_model_of(policy_views), "model")]
    owners += [(model_views, "model"), (_model_of(model_views), "model")]
    for owner, asked_by in owners:
        is_object = not (owner is None or isinstance(owner, Mapping))
        if is_object and not is_policy(owner):
            raise TypeError(
                "Expected a dict of ViewRequirements, or a policy or model with "
                f"`view_requirements`, got {type(owner).__name__}."
            )
        views = getattr(owner, "view_requirements", None) if is_object else owner
        for key, view in (views or {}).items():
            old, merged[key] = merged.get(key), as_requirement(key, view)
            if not (isinstance(owner, ViewSet) and asked_by == "policy"):
                merged[key]._asked_by, merged[key]._overrides = asked_by, ""
            if old is not None and view is not sources[key]:  # RLlib's policies share the model's.
                merged[key]._replace(key, old)
            sources[key] = view
        if isinstance(owner, ViewSet):
            merged.recurrent |= owner.recurrent
            merged.max_seq_len = owner.max_seq_len or merged.max_seq_len
    for owner, asked_by in reversed(owners):
        if is_policy(owner):
            _add_states(merged, owner, asked_by)
    return merged


def views_for(views: Any, module_id: Any) -> ViewSet | None:
    """The views of one module, from views that all share or from a dict by module id."""
    if is_by_module(views):
        views = modules_of(views) or views
        if module_id not in views:
            raise ValueError(
                f"There are no views for the module {module_id!r}, only for {list(views)}. Add "
                "them, or None for a module that has none."
            )
        views = None if _is_function(views[module_id]) else views[module_id]
    return None if views is None else merge_view_requirements(views)


def views_if_given(views: Any, module_id: Any) -> ViewSet | None:
    """Like `views_for`, but a module that the views leave out just has none."""
    return None if is_by_module(views) and module_id not in views else views_for(views, module_id)


def require_known_modules(views: Any, module_ids: Collection[Any]) -> None:
    """Raises if views go unused while a module has none, which is what a misspelt id looks like."""
    if not is_by_module(views):
        return
    given = modules_of(views) or views
    unused = [key for key in given if key not in module_ids and given[key] is not None]
    if unused and (without := [key for key in module_ids if key not in given]):
        raise ValueError(
            f"There are views for {unused}, but none for the episode's modules {without}. Key them "
            "by module id, with None for a module that has none."
        )


def is_by_module(views: Any) -> bool:
    """Whether `views` is a dict by module id, rather than one policy's views."""
    if not isinstance(views, Mapping) or not views:
        return bool(modules_of(views))
    return all(
        part is None
        or _is_function(part)
        or is_policy(part)
        or (isinstance(part, Mapping) and not _is_view_data(part))
        for part in views.values()
    )


def modules_of(policy: Any) -> dict[Any, Any]:
    """The modules of a `MultiRLModule` by id. Anything else has none."""
    return dict(policy.items()) if hasattr(policy, "foreach_module") else {}


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type) and not is_policy(value)


def default_views() -> ViewSet:
    """What is shown when the user names no views."""
    views = ViewSet(
        obs=ViewRequirement(),
        prev_actions=ViewRequirement("actions", shift=-1),
        prev_rewards=ViewRequirement("rewards", shift=-1),
    )
    for view in views.values():
        view._asked_by = "default"
    return views


def as_requirement(key: Any, view: Any) -> ViewRequirement:
    """A copy of one of our requirements, of RLlib's, or of the `to_dict` of either."""
    if not isinstance(key, str):
        raise TypeError(f"Expected text as the key of a view, got {key!r}.")
    if isinstance(view, ViewRequirement):
        return copy.copy(view)
    try:
        if isinstance(view, Mapping):
            return ViewRequirement.from_dict(view)
        if hasattr(view, "data_col"):
            return ViewRequirement(*(getattr(view, name) for name in ARGUMENTS))
    except ValueError as error:
        raise ValueError(f"View {key!r}: {error}") from None
    raise TypeError(f"View {key!r}: expected a ViewRequirement, got {type(view).__name__}.")


def is_plain(key: str, view: ViewRequirement) -> bool:
    """Whether a view asks for just what the train batch has under that key anyway."""
    reads = view.data_col or key, view._offsets
    same = reads == (key, (0,)) or (key, reads) == ("new_obs", ("obs", (1,)))
    return same and view.used_for_training and view.batch_repeat_value == 1 and view.fill is None


def _is_view_data(data: Mapping[Any, Any]) -> bool:
    """Whether a dict is the `to_dict` of one view, rather than a dict of views."""
    nested = any(hasattr(value, "data_col") for value in data.values())
    return bool(data) and not nested and data.keys() <= {*ARGUMENTS, "fill"}


def is_policy(value: Any) -> bool:
    """Whether a value is a policy, a model or a torch module."""
    marks = ("view_requirements", "get_initial_state", "forward")
    return value is not None and any(hasattr(value, mark) for mark in marks)


def _model_of(policy: Any) -> Any:
    model = getattr(policy, "model", None)
    return model if hasattr(model, "view_requirements") else None


def _add_states(views: ViewSet, owner: Any, asked_by: str) -> None:
    """Adds `obs` for a model that names no views, and a view of each recurrent state.

    A list of states is RLlib's old stack (`state_in_0` and so on); anything else is one `state_in`.
    """
    if "obs" not in views and not (views and hasattr(owner, "view_requirements")):
        views["obs"] = ViewRequirement()
        views["obs"]._asked_by = "default"
    initial = owner.get_initial_state() if hasattr(owner, "get_initial_state") else None
    if initial is None or (isinstance(initial, Mapping | list | tuple) and not initial):
        return
    views.recurrent = True
    views.max_seq_len = views.max_seq_len or _max_seq_len(owner)
    states = enumerate(initial) if isinstance(initial, list) else [(None, initial)]
    for number, state in states:
        suffix = "" if number is None else f"_{number}"
        if f"state_in{suffix}" not in views:
            view = ViewRequirement(f"state_out{suffix}", state, -1, None, views.max_seq_len or 1)
            view._asked_by = asked_by
            views[f"state_in{suffix}"] = view
        for key, view in views.items():
            if (view.data_col or key).split("/")[0] == f"state_out{suffix}":
                view.space = state


def _max_seq_len(owner: Any) -> int | None:
    config = getattr(owner, "config", None) if hasattr(owner, "view_requirements") else None
    of_policy = config.get("model") if config is not None and hasattr(config, "get") else None
    for holder in (getattr(owner, "model_config", None), of_policy):
        if isinstance(holder, Mapping) and holder.get("max_seq_len"):
            return int(holder["max_seq_len"])
    return getattr(owner, "max_seq_len", None)
