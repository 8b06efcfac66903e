"""The map of who moves whose reward at which delay, for the Run screen and for a report."""

from __future__ import annotations

from markupsafe import Markup

from epviz.checks.causes import Causes
from epviz.checks.causes.effects import DELAYS, CauseMap, Effect, Mover
from epviz.checks.causes.suspects import Suspect, suspects_in
from epviz.engine.errors import AgentID
from epviz.report.markup import Content, bold, join, muted, paragraph, tag
from epviz.report.run_overview import share
from epviz.tables.tally import RunFacts
from epviz.wording import count, named, shorten

TITLE = "Who moves whose reward"
MAX_TRIALS = 3
_LEGEND = (
    "A figure is the share of a reward's unforeseen variance that the action explains, so many of "
    "the actor's turns later. A dot is no effect, or not enough data to show one. The frame marks "
    "an agent's own reward, at once."
)


def cause_maps(run: RunFacts, trial: str | None = None) -> Markup:
    """Each trial has models of its own, and so a map of its own."""
    summary = run.verdict(trial).summary
    if not summary.episodes:
        return Markup()
    maps = [(name, check.map) for name, check in summary.run_checks(Causes).items()]
    parts = [
        _section(causes, f" in trial {name}" if name is not None and maps[1:] else "")
        for name, causes in maps[:MAX_TRIALS]
    ]
    if more := len(maps[MAX_TRIALS:]):
        parts.append(paragraph(muted(f"{count(more, 'more trial')}: choose one to see its map.")))
    return tag("div", "epviz-causes", parts)


def _section(causes: CauseMap, where: str) -> Markup:
    title = bold(TITLE + where)
    copies = f" Left out as copies of others: {count(causes.repeats, 'episode')}."
    copies *= bool(causes.repeats)
    if causes.gap is not None:
        return paragraph(title, " ", muted(f"There is no map, since {causes.gap.value}.", copies))
    data = f"the first {count(causes.env_steps, 'sampled env step')}"
    data += f", in {count(causes.episodes, 'episode')}"
    remarks = [f"It follows the first {len(causes.actors) + len(causes.gaps)} agents."]
    remarks *= causes.has_more_agents
    remarks += [f"For {named(agent)}, {gap.value}." for agent, gap in causes.gaps.items()]
    if not any(map(_has_effect, causes.actors.values())):
        said = f"Not enough data: no effect stands out from chance in {data}."
        if not causes.rewards_vary:
            said = f"No reward varies in {data}, so there is no effect to show."
        return paragraph(title, " ", muted(" ".join([said, *remarks]), copies))
    head = paragraph(title, " ", muted(f"in {data}"))
    return join(head, _table(causes), paragraph(muted(" ".join([_LEGEND, *remarks]), copies)))


def _has_effect(actor: Mover) -> bool:
    effects = [*actor.fits.values(), *(one for some in actor.moves.values() for one in some)]
    return any(effect.stands_out for effect in effects)


def _table(causes: CauseMap) -> Markup:
    paid, suspects = list(next(iter(causes.actors.values())).moves), suspects_in(causes)
    names = [tag("th", "epviz-apart", "reward of ", _name(a), colspan=len(DELAYS)) for a in paid]
    delays = [tag("th", "epviz-apart" * (not d), f"+{d}" if d else "now") for d in DELAYS]
    seen = tag("th", "epviz-apart", "own reward fits", tag("br"), "the observation of", rowspan=2)
    rows = [
        tag("tr", "", tag("th", "", "actions of", rowspan=2), names, seen * bool(paid[1:])),
        tag("tr", "", delays * len(paid)),
    ]
    for agent, actor in causes.actors.items():
        own = [suspect for suspect in suspects if suspect.agent == agent]
        odd = {(one.other, one.delay) for one in own if one.code != "swapped-observation"}
        cells = (
            _cell(effect, delay, other == agent, (other, delay) in odd)
            for other in paid
            for delay, effect in enumerate(actor.moves[other])
        )
        fits = tag("td", "epviz-apart", _fits(agent, actor, own)) * bool(paid[1:])
        hint = count(actor.steps, "sampled action")
        rows.append(tag("tr", "", tag("th", "", _name(agent), title=hint), cells, fits))
    return tag("div", "epviz-cause-map", tag("table", "", rows))


def _name(agent: AgentID) -> Markup:
    return bold(shorten(str(agent), 16))


def _cell(effect: Effect, delay: int, is_own: bool, is_suspect: bool) -> Markup:
    kinds = {"epviz-apart": not delay, "epviz-own": is_own and not delay, "epviz-odd": is_suspect}
    kind = " ".join(name for name, applies in kinds.items() if applies)
    if not effect.stands_out:
        return tag("td", kind, muted("·"))
    hint = f"{effect.score:.1f} standard deviations from chance"
    tint = f"--ep-tint:{12 + 28 * effect.share:.0f}%"
    text = "? " * is_suspect + share(round(1000 * effect.share), 1000)
    return tag("td", kind, text, title=hint, style=tint)


def _fits(own: AgentID, actor: Mover, suspects: list[Suspect]) -> Content:
    """Agents often see the same things, so another is named only if it fits much better."""
    agent, effect = max(actor.fits.items(), key=lambda fit: fit[1].score)
    if not effect.stands_out:
        return muted("·")
    if actor.fits[own].stands_out and 2 * actor.fits[own].share > effect.share:
        agent = own
    is_suspect = any(suspect.code == "swapped-observation" for suspect in suspects)
    text = "? " * is_suspect + shorten(str(agent), 16)
    return tag("span", "epviz-is-warning" * is_suspect, text)
