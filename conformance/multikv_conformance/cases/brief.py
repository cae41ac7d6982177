"""Styles of short workloads, among which a few are chosen for an engine's slow settings."""

from dataclasses import replace

from multikv_conformance.cases.workloads import Style

_STATES = Style(
    keeps=("all state", "all state", "all state", "state", "state state", "all state state"),
    requests=(1, 2, 3),
    paces=(0.4, 0.85, 0.97),
    prompts=("short", "short", "short", "cut", "stem", "same", "next", "part"),
    outputs=("one", "few", "few", "edge"),
    parts=(1, 1, 2, 3),
    lengths=(16, 20, 24),
    counts=range(2, 7),
    rate=0.1,
    transfers=0,
    drafts=(0,),
    caching=0.8,
)
_DRAFTS = replace(_STATES, outputs=("few", "few", "edge"), counts=range(2, 6), drafts=(1, 2, 2, 3))
# Several requests decode together and end one by one, so that a batch has rows to spare.
_BATCHES = replace(
    _STATES,
    keeps=("all state", "state", "state", "state state", "all"),
    requests=(4, 5),
    paces=(0.97,),
    prompts=("short",),
    outputs=("few",),
    parts=(1,),
    counts=range(4, 6),
    rate=0,
    drafts=(0, 1, 2),
    caching=0.5,
)
_PAGES = replace(
    _STATES,
    keeps=("all", "all window", "all chunk", "window", "all all", "all ring", "window state"),
    prompts=(*_STATES.prompts, "half", "long"),
    drafts=(0, 0, 2),
)
_HITS = replace(
    _STATES,
    paces=(0, 0.15, 0.4),
    prompts=("stem", "stem", "same", "next", "part", "cut"),
    outputs=("one", "one", "few"),
    transfers=0.4,
    drafts=(0, 0, 1, 2),
    caching=1,
)
# Slots pass 32 bits in the second block.
_LARGE_SLOTS = replace(_BATCHES, keeps=("all",), outputs=("one",), block_tokens=2**30)

# By name: a style, how many workloads are drawn from it, and the cost of those that are chosen.
BRIEF: dict[str, tuple[Style, int, int]] = {
    "drafts": (_DRAFTS, 100, 700),
    "states": (_STATES, 100, 520),
    "hits": (_HITS, 100, 520),
    "batches": (_BATCHES, 50, 500),
    "pages": (_PAGES, 80, 380),
    "large-slots": (_LARGE_SLOTS, 4, 20),
}
