"""What the debugger knows about the user's models: views, sequence length and RLlib pipelines."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from epviz.checks.examiner import Examiner
from epviz.engine.chunks import Chunks
from epviz.rllib.connectors import is_for_learner
from epviz.views.inputs import modules_in
from epviz.views.requirement import ViewRequirement
from epviz.views.view_sets import ViewSet, default_views, is_by_module, views_for, views_if_given


class Models:
    """The user's objects are never changed: edits in the panel go to copies of the views.

    `version` rises with each change, so that panels can keep what they computed.
    """

    def __init__(
        self, views: Any = None, max_seq_len: Any = None, connectors: Any = None, module: Any = None
    ) -> None:
        self.version = 0
        self.max_seq_len, self.rl_module = max_seq_len, module
        self._lengths: dict[Any, int | None] = {}  # Those that were set in the panel.
        if module is None and hasattr(views, "forward_exploration"):
            self.rl_module = views
        self.use(module if views is None else views)
        given = connectors if isinstance(connectors, list | tuple) else [connectors]
        pipelines = {is_for_learner(one): one for one in given if one is not None}
        self.learner, self.env_to_module = pipelines.get(True), pipelines.get(False)

    def use(self, views: Any) -> None:
        """Replaces the views of all modules. Bad ones raise here, rather than in a panel."""
        if hasattr(views, "as_multi_rl_module") and hasattr(views, "items"):
            views = dict(views.items())
        for module_id in views if is_by_module(views) else [None]:
            views_for(views, module_id)
        self._given, self._edited = views, False
        self._by_module: dict[Any, ViewSet] = {}
        self.version += 1

    def named_views(self, chunks: Chunks) -> Any:
        """The views that the user gave or edited, for checks. The defaults are left out."""
        if not self._edited:
            return self._given
        return {module_id: self.named_views_of(module_id) for module_id in modules_in(chunks)}

    def examiner(self) -> Examiner:
        """For a whole run, with the views that `named_views` gives."""
        if not self._edited:
            return Examiner(self._given, digests=True)
        return Examiner(views_of=self.named_views, digests=True)

    def has_views(self, module_id: Any) -> bool:
        """Whether the user gave any. If not, `views_of` starts from some examples."""
        return views_if_given(self._given, module_id) is not None

    def named_views_of(self, module_id: Any) -> ViewSet:
        views = self.views_of(module_id)
        if self.has_views(module_id):
            return views
        return ViewSet({key: view for key, view in views.items() if view._asked_by == "you"})

    def views_of(self, module_id: Any) -> ViewSet:
        if module_id not in self._by_module:
            found = views_if_given(self._given, module_id)
            self._by_module[module_id] = default_views() if found is None else found
        return self._by_module[module_id]

    def put(self, module_id: Any, old_key: str | None, key: str, view: ViewRequirement) -> None:
        """Adds a view, or replaces the one under `old_key` and keeps its place."""
        views = self.views_of(module_id)
        view._asked_by = "you"
        if old_key is not None and old_key in views:
            view._replace(old_key, views[old_key])
        items = [(key, view) if name == old_key else (name, v) for name, v in views.items()]
        views.clear()
        views.update([*items, (key, view)])
        self._edited = True
        self.version += 1

    def remove(self, module_id: Any, key: str) -> None:
        del self.views_of(module_id)[key]
        self._edited = True
        self.version += 1

    def sequence_length(self, module_id: Any) -> int | None:
        if module_id in self._lengths:
            return self._lengths[module_id]
        given, own = self.max_seq_len, self.views_of(module_id).max_seq_len
        if isinstance(given, Mapping):
            return given.get(module_id, own)
        return own if given is None else given

    def set_sequence_length(self, module_id: Any, length: int | None) -> None:
        self._lengths[module_id] = self.views_of(module_id).max_seq_len = length
        self.version += 1
