"""What a capture knows of the run that a chunk comes from, and the kinds of its records."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any

from epviz.engine.chunks import Chunk
from epviz.engine.errors import AgentID

RUN, STEPS, CHUNK = "capture-run", "capture-steps", "capture-chunk"
CLOSED = "capture-closed"
"""A record with the `keys` of the episodes of which no later file has anything."""
ROWS = "capture-rows"
"""A record of what a Learner made of a chunk."""
LEARNER = "learner"
"""What a Learner's folder has in its name."""
STOP = "capture-stop"
"""A record with the fields of a `Stop`, and no value."""
NOTES = "epviz_capture"
"""The key in `custom_data` under which a captured episode or chunk has its run's settings."""
MODEL_ACTIONS = "model_actions"
"""The extra output that holds the model's action, where the env may have got another."""
STAMP = "iteration", "weights_version", "time"
"""The settings that each episode has of its own."""
PLACE = "env_index", "first_step"
"""Those that each episode of a wrapper has besides."""
PLAIN_PIECES = frozenset(
    (
        *("AddObservationsFromEpisodesToBatch", "AddStatesFromEpisodesToBatch"),
        *("AddTimeDimToBatchAndZeroPad", "AgentToModuleMapping", "BatchIndividualItems"),
        "NumpyToTensor",
    )
)
"""RLlib's default env-to-module pieces, which pass on the episode's observation as it is."""
MAX_SKIPS = 10**7
"""The most skips at the start of a time map that a file may give as a number."""

ByAgent = dict[AgentID, Any]


class Mishap(StrEnum):
    """A way in which RLlib or another loop parted from what the env did. Files hold the values."""

    # Why some steps reached no chunk
    ENOUGH_EPISODES = "enough-episodes"
    ENV_FAILED = "env-failed"
    RAISED = "raised"
    LEFT_OUT = "left-out"
    NO_OBSERVATION = "no-observation"
    # RLlib ended an episode, and the env went on
    NOT_RESET = "not-reset"
    UNSEEN_RESET = "unseen-reset"
    NO_RESET_BEFORE = "no-reset-before"  # This one is noted on RLlib's chunk.
    # The env was reset in the step that ended its episode
    LAST_OBSERVATION = "last-observation"
    FIRST_STEP = "first-step"
    # A loop went on stepping an env whose episode had ended
    STEPPED_ON = "stepped-on"


@dataclass(frozen=True)
class CaptureSettings:
    """What is known of the run that a chunk comes from. docs/capture.md explains each field.

    The defaults are those of a chunk that was not captured: None is "not known". Files and
    `custom_data` hold the settings as a plain dict, so that they open without this class.
    """

    captured: bool = False
    handed_on: bool = False
    abandoned: bool = False
    episode_lookback_horizon: int | None = None
    rollout_fragment_length: int | None = None
    batch_mode: str | None = None
    num_learners: int | None = None
    learner_connector: bool = False
    connectors: Sequence[str] = ()
    num_frames: int = 1  # Without a frame stack, the model sees one frame.
    stateful: Mapping[str, bool] = field(default_factory=dict)
    worker_index: int | None = None
    evaluation: bool = False
    ray_version: str | None = None
    every: int = 1
    model_inputs: bool = False
    learner: bool = False
    num_envs: int | None = None
    mishaps: Sequence[tuple[str, int, int]] = ()  # A `Mishap`, and from which env step to which.
    raised: str | None = None
    trial: str | None = None
    iteration: int | None = None
    weights_version: int | None = None
    time: float | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    rotated: bool = False
    render_every: int | None = None
    no_frames: str | None = None
    trainer_unknown: bool = False  # A wrapper wrote it, so no chunks and no rows are to come.
    wrapper: str | None = None  # Its tag. `env_index` and `first_step` count within one wrapper.
    autoreset: str | None = None  # Of a vector env: "next_step", "same_step" or "disabled".
    env_index: int | None = None
    first_step: int | None = None  # How many `step` calls the wrapper had before this episode's.

    @property
    def parted_at(self) -> int | None:
        """The env step after which RLlib put the episode's steps into others, if it did."""
        parts = Mishap.NOT_RESET, Mishap.UNSEEN_RESET
        return min((stop for why, _, stop in self.mishaps if why in parts), default=None)


_SETTINGS = frozenset(setting.name for setting in fields(CaptureSettings)) - {"captured"}
_NOT_CAPTURED = CaptureSettings()


def settings_of(chunk: Chunk) -> CaptureSettings:
    """The settings that a capture or a replay left on a chunk. Unknown ones are passed over."""
    if NOTES not in chunk.custom_data:
        return _NOT_CAPTURED
    stored = chunk.custom_data[NOTES] or {}
    # Each check of each episode asks, and a frozen dataclass is slow to construct field by field.
    settings = object.__new__(CaptureSettings)
    known = vars(settings)
    known.update(vars(_NOT_CAPTURED), captured=True, stateful={}, config={})
    for name, value in stored.items():
        if value is not None and name in _SETTINGS:
            known[name] = value
    return settings


def note_settings(chunk: Chunk, like: Chunk | None = None, **settings: Any) -> None:
    """Leaves settings on a chunk: a copy of those of `like`, with `settings` in their place."""
    inherited = {} if like is None else like.custom_data.get(NOTES) or {}
    chunk.custom_data[NOTES] = copy.deepcopy({**inherited, **settings})


class Scalars(dict[str, Any]):
    """A dict of plain values. It is quick to copy, as each slice does, and is stored as a dict."""

    __slots__ = ()

    def __deepcopy__(self, memo: Any) -> Scalars:
        return Scalars(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
