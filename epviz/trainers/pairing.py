"""Giving each episode of a wrapper's capture the steps that a trainer's buffer has of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from epviz.engine import EpisodeError, MultiAgentEpisode, concat
from epviz.engine.assembly import AgentColumns, multi_agent_from
from epviz.engine.chunks import Chunk, as_multi_agent, shift_agent_steps
from epviz.engine.errors import AgentID
from epviz.engine.view import AgentView, ChunkView
from epviz.io.catalog import Entry
from epviz.io.errors import LoadError
from epviz.io.formats.capture import settings_of
from epviz.rollouts.places import place_of
from epviz.trainers.matches import Match, Pairing
from epviz.trainers.placed_columns import PlacedColumn, are_rewards_rescaled
from epviz.trainers.tapes import StoredTape, TrueSteps

Groups = dict[str, list[Entry]]
"""Each episode's entries, by its id."""


@dataclass
class _Gathering:
    """What becomes a `Pairing`."""

    matches: list[Match] = field(default_factory=list)
    unmatched: int = 0
    is_ambiguous: bool = False
    not_compared: set[str] = field(default_factory=set)

    def entry(self, id_: str) -> Entry:
        facts = self.unmatched, self.is_ambiguous, tuple(sorted(self.not_compared))
        read = partial(Pairing, tuple(self.matches), *facts)
        return Entry(id_, 0, 0, 0.0, read, handed_on=True, is_fed=True)


def paired(groups: Groups) -> Groups:
    """The same episodes, with the pieces of buffers under the true ones whose steps they have.

    A piece that matches nothing stays an episode of its own.
    """
    true_ids = [id_ for id_, entries in groups.items() if all(e.is_truth for e in entries)]
    columns = _columns(groups) if true_ids else {}
    kinds, captured = _true_steps(groups, true_ids if columns else ())
    if not captured:
        return groups
    tallies: dict[str, _Gathering] = defaultdict(
        _Gathering, {id_: _Gathering() for id_ in captured}
    )
    homes: dict[str, str] = {}  # For a piece, a true episode that has some of its steps.
    left: Counter[str] = Counter()  # For a piece, how many of its steps have no match yet.
    ambiguous = set()
    for tapes in columns.values():
        tried = [[PlacedColumn(kind, tape) for kind in kinds] for tape in tapes]
        best = [max(some, key=lambda one: one.placement.score) for some in tried]
        is_rescaled = are_rewards_rescaled(best)
        for column, some in zip(best, tried, strict=True):
            lives = column.stored.lives
            ids = [str(life.episode.id_) for life in lives]
            for piece_id, life in zip(ids, lives, strict=True):  # An episode's chunks share an id.
                left[piece_id] += len(life.steps)
            if not column.placement.legs and any(one.placement.is_ambiguous for one in some):
                ambiguous.update(ids)
            for id_, piece, match in column.matches(not is_rescaled):
                tallies[id_].matches.append(match)
                tallies[id_].not_compared.update(column.not_compared, ["rewards"] * is_rescaled)
                homes[ids[piece]] = id_
                left[ids[piece]] -= len(match.steps)
                if match.reset_follows:  # That row is no true step, and no unmatched one either.
                    ends_piece = match.steps.stop + match.offset == lives[piece].steps.stop
                    after = ids[piece + 1 if ends_piece else piece]
                    homes.setdefault(after, id_)
                    left[after] -= 1
    for piece_id, steps in left.items():
        tally = tallies[homes.get(piece_id, piece_id)]
        tally.unmatched += steps
        tally.is_ambiguous |= piece_id in ambiguous
    found = {id_: entries for id_, entries in groups.items() if id_ not in homes}
    return found | {id_: [*found[id_], tally.entry(id_)] for id_, tally in tallies.items()}


def _columns(groups: Groups) -> dict[str, list[StoredTape]]:
    """By rollout. An episode that cannot be read says so in its own turn."""
    lives: dict[tuple[str, int, AgentID], dict[int, AgentView]] = defaultdict(dict)
    for entries in groups.values():
        if any(entry.is_truth or entry.handed_on for entry in entries):
            continue
        with suppress(LoadError):
            for chunk in [entry.read() for entry in entries]:
                if place := place_of(chunk):
                    row = place.first_row + ChunkView(chunk).start
                    for life in _lives([as_multi_agent(chunk)]):
                        lives[place.rollout, place.env, life.id][row] = life
    found: dict[str, list[StoredTape]] = defaultdict(list)
    for (rollout, env, _), by_row in lives.items():
        found[rollout].append(StoredTape([by_row[row] for row in sorted(by_row)], env))
    return found


def _true_steps(groups: Groups, ids: Sequence[str]) -> tuple[list[TrueSteps], list[str]]:
    """With the episodes of wrappers' captures."""
    kinds: dict[Hashable, TrueSteps] = {}
    captured = []
    for id_ in ids:
        entries = sorted(groups[id_], key=lambda entry: entry.start)
        with suppress(LoadError):
            chunks = [as_multi_agent(entry.read()) for entry in entries]
            if settings_of(chunks[0]).trainer_unknown:
                captured.append(id_)
                for life in _lives(chunks):
                    TrueSteps.add(kinds, life)
    return list(kinds.values()), captured if kinds else []


def _lives(chunks: Sequence[MultiAgentEpisode]) -> Iterator[AgentView]:
    """Each agent that has steps, in as few parts as can be."""
    if len(chunks) > 1:
        with suppress(EpisodeError):
            chunks = [concat(chunks)]
    return (life for chunk in chunks for life in ChunkView(chunk).agents.values() if life.steps)


def with_lives(
    pairing: Pairing, truth: Sequence[Any]
) -> Iterator[tuple[Match, AgentView, AgentView]]:
    """Each match with its agent in the true episode, and in the buffer's piece."""
    lives: dict[AgentID, list[AgentView]] = defaultdict(list)
    for life in _lives(truth) if pairing.matches else ():
        lives[life.id].append(life)
    views = {id(match.piece): ChunkView(match.piece) for match in pairing.matches}
    for match in pairing.matches:
        for true in lives[match.agent]:
            if true.steps.start <= match.steps.start and match.steps.stop <= true.steps.stop:
                yield match, true, views[id(match.piece)].agents[match.piece_agent]
                break


def on_true_clock(pairing: Pairing, truth: Sequence[MultiAgentEpisode]) -> list[MultiAgentEpisode]:
    """What the buffers have of an episode: a chunk for each piece, at the true env steps."""
    parts: dict[tuple[int, int], dict[AgentID, AgentColumns]] = defaultdict(dict)
    firsts: dict[tuple[int, int], dict[AgentID, int]] = defaultdict(dict)
    pieces: dict[int, Chunk] = {}
    taken: Counter[tuple[int, AgentID]] = Counter()
    for match, true, stored in with_lives(pairing, truth):
        pieces[piece := id(match.piece)] = match.piece
        key = piece, taken[piece, true.id]
        taken[piece, true.id] += 1
        parts[key][true.id], firsts[key][true.id] = _stored(match, true, stored), match.steps.start
    chunks = []
    for key, agents in parts.items():
        piece_ = ChunkView(pieces[key[0]])
        ends = all(own.terminated or own.truncated for own in agents.values())
        flags = {"terminated": ends and piece_.terminated, "truncated": ends and piece_.truncated}
        chunk = multi_agent_from(truth[0].id_, agents, [], first_agent_t=0, inferred=False, **flags)
        shift_agent_steps(chunk, firsts[key])
        chunk.custom_data.update(piece_.episode.custom_data)
        chunks.append(chunk)
    return sorted(chunks, key=lambda chunk: (chunk.env_t_started, chunk.env_t))


def _stored(match: Match, true: AgentView, stored: AgentView) -> AgentColumns:
    start, stop = match.steps.start + match.offset, match.steps.stop + match.offset
    end = stored.end if stop == stored.steps.stop else None
    return AgentColumns(
        str(true.episode.id_),
        true.module_id,
        true.observed_at(range(match.steps.start, match.steps.stop + 1)).tolist(),
        stored.observations.on_host(start, stop + 1),
        stored.infos.column(start, stop + 1).rows(),
        stored.actions.on_host(start, stop),
        stored.rewards(start, stop).pack(None).read(0, stop - start),
        {key: values.on_host(start, stop) for key, values in stored.outputs.items()},
        bool(end and end.terminated),
        bool(end and end.truncated),
    )
