"""`what_if`: a recorded episode, cut again by the installed RLlib with other settings."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from epviz.checks.findings import (
    JOIN_EARLIER,
    KEEP_WHOLE,
    ONE_LEARNER,
    Finding,
    Report,
    worst_first,
)
from epviz.checks.model_inputs import FRAME_STACK, enough_lookback, lookback_fix
from epviz.checks.suite import check_episode, views_by_module
from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.chunks import (
    Chunk,
    as_given,
    as_multi_agent,
    pass_on_times,
    set_inferred,
    set_provenance,
    shift_agent_steps,
)
from epviz.engine.errors import AgentID, require_int
from epviz.engine.multi_agent import default_module_for
from epviz.engine.rllib_layout.exporter import span_of
from epviz.engine.view import ChunkView, Provenance
from epviz.io.formats.capture import note_settings, settings_of
from epviz.rllib import sampling
from epviz.rllib.env_steps import Recording
from epviz.rllib.exchange import from_rllib
from epviz.rllib.versions import require_ray_for
from epviz.sources import episodes_of
from epviz.wording import count, named, shorten


@dataclass(frozen=True)
class Replay:
    """What RLlib made of an episode.

    Attributes:
        chunks: RLlib's chunks as it hands them on, in order, converted to epviz's classes.
            If RLlib raised, those that it had made until then.
        findings: What `epviz.check` says when it holds them against the episode, and RLlib's
            exceptions. The worst come first.
    """

    chunks: list[Any]
    findings: list[Finding]

    def __repr__(self) -> str:
        codes = ", ".join(dict.fromkeys(finding.code for finding in self.findings))
        return f"<Replay: {len(self.chunks):,} chunks; findings: {codes or 'none'}>"


def what_if(
    episode: Any,
    *,
    fragment_length: int,
    lookback: int = 1,
    num_learners: int = 1,
    views: Any = None,
    num_frames: int | None = None,
) -> Replay:
    """Replays an episode's env steps through the installed RLlib. No cluster is started.

    Args:
        episode: One episode or its chunks: anything that `epviz.show` takes. It is not changed.
        fragment_length: RLlib's `rollout_fragment_length`. The first fragment starts with the
            episode's first step.
        lookback: RLlib's `episode_lookback_horizon`.
        num_learners: With more than one, RLlib shares the chunks among them as one train batch.
        views: The policies' views, as for `epviz.input_dict`, to check the lookback against.
        num_frames: The length of a frame stack to check it against. By default a capture's own.

    Raises:
        ModuleNotFoundError: RLlib is not installed.
    """
    require_int("fragment_length", fragment_length, 1)
    require_int("lookback", lookback, 0)
    require_int("num_learners", num_learners, 0)
    if num_frames is not None:
        require_int("num_frames", num_frames, 1)
    episodes = episodes_of(episode)
    if len(episodes) != 1:
        raise ValueError(f"Expected one episode to replay, got {len(episodes)}. Pick one.")
    own = episodes[0]
    if not any(agent.held for chunk in own for agent in ChunkView(chunk).agents.values()):
        raise ValueError("The episode holds no observation, so there is nothing to replay.")
    require_ray_for("what_if")
    changes = {
        "rollout_fragment_length": int(fragment_length),
        "episode_lookback_horizon": int(lookback),
        "num_learners": int(num_learners),
        "batch_mode": "truncate_episodes",
        "handed_on": True,
        "model_inputs": False,  # No env-to-module piece of the user's runs, and no model.
    }
    if num_frames is not None:
        changes["num_frames"] = int(num_frames)
    model = as_given(own[0])
    note_settings(model, model, **changes)
    return _Replayer(Recording(own), model, int(fragment_length), int(lookback), views).replay()


class _Replayer:
    """One replay. `report` has the findings that only running RLlib can give.

    RLlib's chunks get the kind, the ids and the settings of `model`.
    """

    def __init__(
        self, recording: Recording, model: Chunk, fragment_length: int, lookback: int, views: Any
    ) -> None:
        self.recording, self.model, self.views = recording, model, views
        self.fragment_length, self.lookback = fragment_length, lookback
        self.single = isinstance(model, SingleAgentEpisode)
        settings = settings_of(model)
        self.learners, self.frames = settings.num_learners or 0, settings.num_frames or 1
        self.report = Report(recording.truth[0].id_)
        self.zeroed: dict[AgentID, dict[int, int]] = {}  # Lost frames, by their chunk's start.

    @cached_property
    def history_fix(self) -> str:
        """It names the same lookback as the findings of the checks do."""
        truth, settings = self.recording.truth, settings_of(self.model)
        views = views_by_module(self.views, truth, truth)
        needed = enough_lookback([ChunkView(chunk) for chunk in truth], views, settings)
        return lookback_fix(max(needed, 1), settings)

    def replay(self) -> Replay:
        recording = self.recording
        sampled = self.sample()
        lead = sampled[: recording.origin < recording.start]  # The record's lookback.
        theirs = self.share(sampled[len(lead) :])
        whole = set(map(id, sampled))
        chunks = [self.convert(chunk, id(chunk) in whole) for chunk in (*lead, *theirs)]
        checked = self.for_checks(chunks)
        for chunk in theirs:
            self.learn(chunk)
        self.name_stand_ins()
        findings = self.confirm(check_episode(recording.truth, checked, self.views))
        findings = worst_first(findings + self.report.findings())
        for chunk in () if self.single else chunks:
            shift_agent_steps(chunk, recording.first_steps)
        return Replay(chunks[len(lead) :], findings)

    def sample(self) -> list[Any]:
        kind = sampling.SingleAgentSampler if self.single else sampling.MultiAgentSampler
        sampler, stop = kind(self.recording), self.recording.stop
        chunks = []
        try:
            for chunk in sampler.chunks(self.fragment_length, self.lookback):
                chunks.append(chunk)
        except Exception as error:  # Whatever RLlib raises is the answer.
            self.raised(error, sampler.doing, None, sampler.env_t, self.fix_at(sampler.env_t))
        else:
            if sampler.env_t < stop:
                self.ended_early(sampler.env_t)
        return chunks

    def ended_early(self, env_t: int) -> None:
        """RLlib ends an episode as soon as all the agents that it knows have finished."""
        chunks = (chunk for chunk in map(ChunkView, self.recording.truth) if chunk.start < env_t)
        lives = {agent: life for chunk in chunks for agent, life in chunk.agents.items()}
        alive = (life for life in lives.values() if not life.ended_by(env_t))
        if any(life.last_step_by(env_t - 1) is not None for life in alive):
            cause, why, fix = (
                "no lookback",
                "a cut made it forget a waiting agent",
                self.history_fix,
            )
        else:
            cause, why = (
                "late newcomer",
                "all earlier agents have ended, and the next joins only in that step or later",
            )
            fix = JOIN_EARLIER
        message = (
            f"RLlib takes the episode for done at env step {env_t}, because {why}. It leaves out "
            f"the {count(self.recording.stop - env_t, 'env step')} after that."
        )
        self.report.add("lost-transition", "error", None, env_t, message, fix, "done", cause)

    def fix_at(self, env_t: int) -> str:
        for chunk in map(ChunkView, self.recording.truth):
            for violation in chunk.violations:
                if violation.env_t == env_t and not chunk.inferred:
                    return f"Change the env. {violation.message}"
        if env_t - self.recording.start < self.fragment_length:
            return "No cut came before it, so change the values that the env or the policy gives."
        return KEEP_WHOLE if self.lookback else self.history_fix

    def share(self, chunks: list[Any]) -> list[Any]:
        """The chunks after RLlib has shared them among its Learners, in order."""
        learners = self.learners
        if learners < 2 or not chunks:
            return chunks
        try:
            pieces = sampling.shards(chunks, learners, self.lookback)
            return sorted(pieces, key=lambda piece: span_of(piece)[0])
        except Exception as error:
            frames = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
            sliced = (
                names["self"] for names in frames if type(names.get("self")) is type(chunks[0])
            )
            doing = f"slicing a chunk to share the batch among {learners} Learners"
            self.raised(error, doing, None, span_of(next(sliced, chunks[0]))[0], ONE_LEARNER)
            return chunks

    def convert(self, theirs: Any, whole: bool) -> Any:
        chunk = from_rllib(theirs)
        chunk.id_ = self.report.episode_id
        set_provenance(chunk, Provenance.REPLAYED_CUT if whole else Provenance.REPLAYED_SLICE)
        note_settings(chunk, self.model)
        if self.single:
            for name in ("agent_id", "module_id", "multi_agent_episode_id"):
                setattr(chunk, name, getattr(self.model, name))
        else:
            chunk.agent_to_module_mapping_fn = default_module_for
        return chunk

    def for_checks(self, chunks: list[Any]) -> list[MultiAgentEpisode]:
        """Copies in which agents are born with the record, which knows no earlier history."""
        recording, checked = self.recording, [as_multi_agent(chunk) for chunk in chunks]
        for chunk in checked if self.single else ():
            set_inferred(chunk)  # The checks know RLlib's chunks by this.
            shift_agent_steps(chunk, dict.fromkeys(recording.first_steps, -recording.origin))
        pass_on_times(checked)
        pass_on_times(chunks)
        return checked

    def learn(self, chunk: Any) -> None:
        """Runs the learner pieces that read history, as far as the run has them."""
        recording, env_t = self.recording, span_of(chunk)[0]
        birth, frames = recording.origin if self.single else 0, self.frames
        for agent, episode in sampling.agent_episodes(chunk):
            if self.single:
                (agent,) = recording.first_steps
            try:
                doing = "stacking frames in the learner pipeline"
                if frames > 1 and (lost := sampling.zeroed_frames(episode, frames, birth)):
                    self.zeroed.setdefault(agent, {})[env_t] = lost
                doing = "looking up the recurrent state in the learner pipeline"
                recurrent = "state_out" in episode.extra_model_outputs
                if recurrent and episode.t_started > birth:
                    sampling.add_states(episode)
            except Exception as error:
                self.raised(error, doing, agent, env_t, self.history_fix)

    def confirm(self, findings: list[Finding]) -> list[Finding]:
        """Of the findings about the frame stack, keeps what running RLlib's own has shown."""
        foreseen: dict[AgentID, Finding] = {}
        kept = []
        for finding in findings:
            if finding.code == "short-lookback" and finding._topic == FRAME_STACK:
                foreseen[finding.agent_id] = finding
            else:
                kept.append(finding)
        for agent, zeroed in self.zeroed.items():
            total = sum(zeroed.values())
            seen = (
                f"RLlib's FrameStackingLearner put zeros in place of {count(total, 'real frame')} "
                f"of {named(agent)}."
            )
            if agent in foreseen:
                kept.append(replace(foreseen[agent], message=f"{foreseen[agent].message} {seen}"))
            else:
                self.report.add("short-lookback", "error", agent, zeroed, seen, self.history_fix)
        return kept

    def name_stand_ins(self) -> None:
        for agent, env_ts in self.recording.unknown.items():
            message = (
                f"RLlib had pruned the observation of {named(agent)} at env step {env_ts[0]} from "
                "the recorded chunks, so zeros stand in for it."
            )
            fix = "Replay an episode from epviz.rllib.capture or epviz.record, which is whole."
            self.report.add("chunk-gap", "info", agent, env_ts, message, fix)

    def raised(self, error: Exception, doing: str, agent: AgentID, env_t: int, fix: str) -> None:
        text = shorten(" ".join(str(error).split()), 300)
        whose = "" if agent is None else f" for {named(agent)}"
        message = f"RLlib raises {type(error).__name__} at env step {env_t}, while {doing}{whose}"
        message += f": {text}" if text else "."
        self.report.add("rllib-exception", "error", agent, env_t, message, fix, doing)
