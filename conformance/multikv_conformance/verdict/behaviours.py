"""What a run saw an engine do, and on which kinds of model."""

from collections.abc import Sequence

from multikv_contract import Ability, Group, trace

BEHAVIOURS = (
    *("requests", "steps", "overlapped steps", "padded steps", "hits", "lost hits"),
    *("shared blocks", "evictions", "copies", "preemptions", "aborts", "rejected drafts"),
    *("lookahead slots", "zeroed blocks", "loads", "failed loads", "sends", "resets"),
)
OF_SEQUENCES = (
    *("ragged steps", "forks", "rollbacks", "restores", "reloads"),
    *("refused steps", "refused rollbacks", "tokens", "ties"),
)
CACHING = ("hits", "shared blocks", "evictions")
BY_KIND = (*CACHING, "preemptions", "rejected drafts")
BY_CHECKPOINT = ("ragged steps", "forks", "rollbacks", "restores")
OF_ABILITY: dict[Ability, str] = {
    "in_flight": "overlapped steps",
    "drafts": "rejected drafts",
    "lookahead": "lookahead slots",
    "load": "loads",
    "send": "sends",
    "reset": "resets",
}
KINDS = {
    "all": "full attention",
    "window": "windows",
    "chunk": "chunks",
    "ring": "rings",
    "state": "states",
    "unequal": "unequal blocks",
}


def kinds_of(groups: Sequence[Group] | Sequence[trace.Group]) -> list[str]:
    """
    >>> kinds_of([trace.Group("all", 4), trace.Group("state", 8)])
    ['states', 'unequal blocks']
    """
    found: set[str] = {group.keep for group in groups if group.keep != "all"} or {"all"}
    found |= {"unequal"} if len({group.block_tokens for group in groups}) > 1 else set()
    return [words for kind, words in KINDS.items() if kind in found]


def model_kind(groups: Sequence[Group]) -> str:
    """Its rarest kind of cache and its blocks, as the subject of a ratio."""
    kinds = kinds_of(groups)
    return f"with {' and '.join(kinds[-2:] if kinds[-1] == KINDS['unequal'] else kinds[-1:])}"


def on_kind(behaviour: str, kind: str) -> str:
    """The name under which it is counted."""
    return f"{behaviour} with {kind}"
