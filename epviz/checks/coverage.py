"""What a verdict rests on. Every tick and every "no errors" takes its words from here."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import compress

from epviz.checks.fed_steps import merged
from epviz.checks.fidelity import rewriting_pieces
from epviz.checks.findings import is_without_rllib
from epviz.engine.view import ChunkView, Provenance
from epviz.io.formats.capture import settings_of
from epviz.io.trained import Span
from epviz.rollouts.places import place_of
from epviz.sources import EpisodeRecord
from epviz.wording import count

ENV_STEPS, CHUNKS, INPUTS = "env steps", "RLlib's chunks", "model inputs"
BATCHES = "the Learner's batches"
STAGES = ENV_STEPS, CHUNKS, INPUTS, BATCHES
"""The places that a step passes on its way into training."""
STORED, TRAIN_BATCHES = "stored steps", "train batches"
OTHER_STAGES = ENV_STEPS, STORED, INPUTS, TRAIN_BATCHES
"""The same with any other trainer. A rollout, a buffer or a dataset holds stored steps."""
ENDINGS = "episode endings"

_WAITING = "RLlib has handed on nothing of {}."
_UNFINISHED = "RLlib has not handed on the last steps of {}."
_UNFED = "No Learner was seen to get {}, which may still have been on the way."
_PART_FED = "No Learner was seen to get some chunks of {}, which may still have been on the way."
_COUNTED = "Of the replayed steps of {}, only how often each was trained on was seen."
_EVALUATED = "evaluation"
_PARTED = "RLlib put steps of {} into other episodes of its own, which were not compared."
_MIDWAY = "The first steps of {} are not there."
_REPLAYED = "The chunks of {} come from a replay, and not from a real run."
_PIECES = "The run has learner pieces of its own. What they do to {} was not seen."
_REWRITTEN = "Env-to-module pieces may rewrite the observations of {}, so those were not compared."
_THINNED = "The capture left episodes out, as `every` asked, so it speaks only for {}."
_ROTATED = "The start of the run was rotated away to stay within max_bytes, so it was not checked."

_OTHER = "another trainer's"
_START_UNSEEN = "The start of {} was not seen, so some steps may be missing."
_FINAL_UNSEEN = "The final observation of {} is not stored, so the one before it stands in."
_ENDING_UNKNOWN = "The source does not say whether {} terminated or ran out of time."
_PART_STORED = "For {}, the buffer holds only some of the steps."
_UNMATCHED = "Some stored steps of {} were not found in the capture, so they were not compared."
_AMBIGUOUS = "Some stored steps of {} fit the capture in several places, and were not compared."
_RESCALED = {
    frozenset(names): f"In {{}}, the buffer's {' and '.join(names)} differ from the env's as if "
    "they were normalised, so they were not compared."
    for names in (["observations"], ["rewards"], ["observations", "rewards"])
}
_RECODED = (
    "In {}, the buffer's actions have another form than the env's, so they were not compared."
)
_OF_OTHERS = (
    _START_UNSEEN,
    _FINAL_UNSEEN,
    _ENDING_UNKNOWN,
    _PART_STORED,
    _UNMATCHED,
    _AMBIGUOUS,
    *_RESCALED.values(),
    _RECODED,
)


@dataclass
class Coverage:
    """Of one episode, or of a run as the sum of its episodes'. It counts where each fact holds."""

    episodes: int = 0
    facts: Counter[str] = field(default_factory=Counter)
    names: dict[str, bool] = field(default_factory=dict)  # Whether a step had what a rule sought.

    def add(self, other: Coverage) -> None:
        self.episodes += other.episodes
        self.facts.update(other.facts)
        for name, is_there in other.names.items():
            self.names[name] = is_there or self.names.get(name, False)

    @property
    def absent(self) -> list[str]:
        """A rule with a mistyped name matches nothing, which must not pass for an all-clear."""
        return self.absent_from("step")

    def absent_from(self, steps: str) -> list[str]:
        return [
            f"No {steps} has {name!r}." + f" Some have {later!r}." * self.names.get(later, False)
            for name, later in ((name, f"next_{name}") for name in sorted(self.names))
            if not self.names[name]
        ]

    @property
    def seen(self) -> list[str]:
        """The stages that were recorded for every episode that has reached them."""
        others = self.facts[_OTHER]
        due = self.episodes - self.facts[_WAITING] - others
        fed = due - self.facts[_UNFED] - self.facts[_EVALUATED]
        reached = {ENV_STEPS: self.episodes, CHUNKS: due, INPUTS: due + others, BATCHES: fed}
        return [s for s in self._stages if self.facts[s] >= max(reached.get(s, others), 1)]

    @property
    def _stages(self) -> tuple[str, ...]:
        if self.is_of_other_trainer:
            return OTHER_STAGES
        return (*STAGES, STORED, TRAIN_BATCHES) if self.facts[_OTHER] else STAGES

    @property
    def is_of_other_trainer(self) -> bool:
        """Whether all is from a wrapper's capture, a rollout, a buffer or a dataset."""
        return 0 < self.facts[_OTHER] == self.episodes

    @property
    def is_second_hand(self) -> bool:
        """Whether another trainer stored it, so that its resets show only beside other episodes."""
        return self.is_of_other_trainer and not self.facts[ENV_STEPS]

    @property
    def not_seen(self) -> list[str]:
        missing = [stage for stage in self._stages if stage not in self.seen]
        return missing + [ENDINGS] * (not self.facts[ENDINGS])

    @property
    def is_replay(self) -> bool:
        return bool(self.facts[_REPLAYED])

    @property
    def lacks_start(self) -> bool:
        return bool(self.facts[_MIDWAY])

    @property
    def may_lack_start(self) -> bool:
        """Whether it is not known to begin with a reset, as a rollout's first episodes are not."""
        return self.lacks_start or bool(self.facts[_START_UNSEEN])

    @property
    def is_waiting(self) -> bool:
        """Whether a capture has steps of which RLlib has made no chunk."""
        return bool(self.facts[_WAITING])

    @property
    def is_behind(self) -> bool:
        """Whether RLlib has yet to hand on some steps, or all."""
        return self.is_waiting or bool(self.facts[_UNFINISHED])

    @property
    def is_of_rllib(self) -> bool:
        """Whether it is known what RLlib made of the episode, be it nothing."""
        return bool(self.facts[CHUNKS]) or self.is_waiting or self.is_replay

    @property
    def is_of_learner(self) -> bool:
        """Whether a Learner was seen to get any steps. Only then may a verdict say "trained on"."""
        return bool(self.facts[BATCHES])

    @property
    def fate(self) -> str:
        """What can be said of a reward that is in a chunk, and was not seen at a Learner."""
        if self.is_replay:
            return "handed on in the replay"
        if self.facts[STORED]:
            return "stored"
        return "handed on" if self.is_of_rllib else "kept"

    @property
    def limits(self) -> list[str]:
        """What else could not be checked, in sentences."""
        texts = {stage: f"Seen in part: {stage}, for {{}}." for stage in self.not_seen}
        kinds = _REPLAYED, _MIDWAY, _PARTED, _WAITING, _UNFINISHED, _PIECES, _REWRITTEN, _THINNED
        texts |= {kind: kind for kind in (_ROTATED, *kinds, *_OF_OTHERS)}
        texts |= {kind: kind for kind in (_UNFED, _PART_FED, _COUNTED) if self.is_of_learner}
        found = [text.format(self._some(n)) for f, text in texts.items() if (n := self.facts[f])]
        return found + [f"A rule was not tried in full. {text}" for text in self.absent]

    def _some(self, episodes: int) -> str:
        if episodes == self.episodes:
            return "this episode" if episodes == 1 else f"these {episodes:,} episodes"
        return f"{episodes:,} of {count(self.episodes, 'episode')}"

    def sentences(self) -> list[str]:
        seen = [f"Seen: {', '.join(self.seen)}."] if self.seen else []
        return list(filter(None, [*seen, self.unseen, *self.limits]))

    @property
    def unseen(self) -> str:
        """A sentence on what no episode shows, with how to record it where one step does that."""
        if not (stages := [stage for stage in self.not_seen if not self.facts[stage]]):
            return ""
        how = {CHUNKS: " (see epviz.rllib.capture)"} if not self.is_of_rllib else {}
        if ENV_STEPS in self.seen and CHUNKS in self.seen:
            how = {INPUTS: " (capture with model_inputs=True)"}
        if self.is_of_other_trainer:
            how = {ENV_STEPS: " (see epviz.capture)"}
        return f"Not seen: {', '.join(stage + how.get(stage, '') for stage in stages)}."


def rotated_away() -> Coverage:
    """Of an episode whose files a capture dropped after they were listed."""
    return Coverage(0, Counter([_ROTATED]))


def coverage_of(record: EpisodeRecord) -> Coverage:
    truth, handed_on = (list(map(ChunkView, side)) for side in (record.truth, record.handed_on))
    settings = settings_of(record.truth[0])
    if is_of_other_trainer(record):
        return _of_other_trainer(record, truth, handed_on)
    # Offline files and RLlib's chunks are its account of the env's steps, and not the env's own.
    second_hand = settings.handed_on or any(
        chunk.inferred or chunk.provenance.by_rllib or chunk.provenance is Provenance.IMPORTED
        for chunk in truth
    )
    replayed = record.is_replay or any(chunk.provenance.replayed for chunk in truth)
    parted = settings.parted_at is not None and not replayed
    reached = max((chunk.stop for chunk in handed_on), default=0)
    is_fed = bool(record.trained or record.reached) and not replayed
    is_due = bool(handed_on or parted) and not is_fed
    facts = {
        BATCHES: is_fed,
        _UNFED: is_due and settings.learner and not (settings.evaluation or replayed),
        _EVALUATED: is_due and settings.evaluation,
        _PART_FED: record.reached and _lacks_some(handed_on, merged(record.reached)),
        _COUNTED: is_fed and not record.reached,
        ENV_STEPS: not second_hand,
        CHUNKS: (second_hand or handed_on or parted) and not replayed,
        INPUTS: handed_on and not replayed and any(chunk.has_inputs for chunk in truth),
        ENDINGS: any(chunk.is_done for chunk in truth),
        _REPLAYED: replayed,
        _MIDWAY: truth[0].start > 0,
        _PARTED: parted,
        _WAITING: record.is_captured and not (handed_on or parted),
        _UNFINISHED: handed_on and reached < max(chunk.stop for chunk in truth) and not parted,
        _PIECES: settings.learner_connector
        and not (replayed or record.reached or settings.evaluation),
        _REWRITTEN: handed_on and rewriting_pieces(settings) and not replayed,
        _THINNED: settings.every > 1 and not replayed,
        _ROTATED: settings.rotated and not replayed,
    }
    return Coverage(1, Counter(compress(facts, facts.values())))


def is_of_other_trainer(record: EpisodeRecord) -> bool:
    """Whether it is known that no RLlib is behind an episode. A replay of it is RLlib's."""
    return not record.is_replay and is_without_rllib(record.truth[0])


def _of_other_trainer(
    record: EpisodeRecord, truth: list[ChunkView], stored: list[ChunkView]
) -> Coverage:
    settings, place = settings_of(record.truth[0]), place_of(record.truth[0])
    pairing, has_ended = record.pairing, any(chunk.is_done for chunk in truth)
    facts = {
        _OTHER: True,
        ENV_STEPS: settings.trainer_unknown,
        STORED: stored or not settings.trainer_unknown,
        ENDINGS: has_ended,
        _MIDWAY: truth[0].start > 0,
        _START_UNSEEN: place and not place.start_seen and not truth[0].start,
        _FINAL_UNSEEN: place and not place.final_seen,
        _ENDING_UNKNOWN: place and has_ended and not place.ending_known,
        _PART_STORED: stored and _lacks_some(truth, merged([(c.start, c.stop) for c in stored])),
        _UNMATCHED: pairing and pairing.unmatched and not pairing.is_ambiguous,
        _AMBIGUOUS: pairing and pairing.unmatched and pairing.is_ambiguous,
        _RECODED: pairing and "actions" in pairing.not_compared,
        _THINNED: settings.every > 1,
        _ROTATED: settings.rotated,
    }
    facts |= {
        text: pairing and names == set(pairing.not_compared) - {"actions"}
        for names, text in _RESCALED.items()
    }
    return Coverage(1, Counter(compress(facts, facts.values())))


def _lacks_some(chunks: list[ChunkView], spans: list[Span]) -> bool:
    return not all(any(a <= c.start and c.stop <= b for a, b in spans) for c in chunks if len(c))
