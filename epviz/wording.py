"""Phrases and forms of text that the messages of every layer share."""

from __future__ import annotations

from collections.abc import Hashable

LONE_AGENT = "agent"
"""What the debugger and the findings call the agent of a single-agent episode that has no id."""


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def named(agent: Hashable) -> str:
    """An agent in the middle of a sentence."""
    return "the agent" if agent in (None, LONE_AGENT) else f"agent {agent!r}"


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def about(agent: Hashable, env_t: int, problem: str) -> str:
    """Opens a message with the agent and env step that it concerns."""
    return f"{sentence(named(agent))}, env step {env_t}: {problem}"


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters. The middle goes, because ids tend to differ at their ends."""
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 3
    return f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"


def printable(text: str) -> str:
    """One line that can neither steer a terminal nor pass for more lines of a report."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
