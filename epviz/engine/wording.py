"""Phrases that the messages of every layer share."""

from __future__ import annotations


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"
