"""Labels: what agents are called, and how wide a text is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from functools import lru_cache


@lru_cache(maxsize=4096)
def text_width(text: str, size: float) -> float:
    """A generous guess at the width in pixels. The kernel does not know the page's font."""
    narrow = sum(character in " .,:;'()[]|!ilftjr-" for character in text)
    wide = sum(ord(character) > 0x2E7F for character in text)
    return size * (0.63 * len(text) - 0.27 * narrow + 0.4 * wide)


def agent_names(agents: Iterable[Hashable]) -> dict[Hashable, str]:
    """A name for each id. Ids that would read alike, such as 7 and "7", get their reprs."""
    names = {agent: str(agent) for agent in agents}
    uses = Counter(names.values())
    return {a: name if uses[name] == 1 and name.strip() else repr(a) for a, name in names.items()}


def require_among(known: Collection[Hashable], agents: Iterable[Hashable]) -> None:
    for agent in agents:
        if agent not in known:
            some = ", ".join(map(repr, list(known)[:8])) + ", …" * (len(known) > 8)
            raise ValueError(f"Expected one of the agents {some or 'none'}, got {agent!r}.")
