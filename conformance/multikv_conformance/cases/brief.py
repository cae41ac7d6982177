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
)
_DRAFTS = replace(_STATES, outputs=("few", "few", "edge"), counts=range(2, 6), drafts=(1, 2, 2, 3))
# By name: a style, how many workloads are drawn from it, and the cost of those that are chosen.
BRIEF: dict[str, tuple[Style, int, int]] = {
    "states": (_STATES, 80, 500),
    "drafts": (_DRAFTS, 80, 700),
    "pages": (
        replace(
            _STATES,
            keeps=(
                "all",
                "all window",
                "all chunk",
                "window",
                "all all",
                "all ring",
                "window state",
            ),
            prompts=(*_STATES.prompts, "half", "long"),
            drafts=(0, 0, 2),
        ),
        80,
        400,
    ),
    "hits": (
        replace(
            _STATES,
            paces=(0, 0.15, 0.4),
            prompts=("stem", "stem", "same", "next", "part", "cut"),
            outputs=("one", "one", "few"),
            transfers=0.4,
            drafts=(0, 0, 1, 2),
        ),
        80,
        500,
    ),
    # Slots pass 32 bits in the second block.
    "large-slots": (
        replace(
            _STATES,
            keeps=("all",),
            requests=(16,),
            outputs=("one",),
            counts=range(3, 5),
            block_tokens=2**30,
        ),
        4,
        20,
    ),
}
