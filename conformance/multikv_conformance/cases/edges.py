"""Styles of workloads that run up to a limit, for a scheduler that has `tight_settings`.

An engine's arithmetic of admission and reservation matters only where nothing is to spare.
"""

from dataclasses import replace
from itertools import product

from multikv_conformance.cases.workloads import Style

_TIGHT = Style(rate=0.04, transfers=0, tight=0.9, drafts=(0, 0, 0, 0, 1, 3))
# More requests than fit grow in step with each other, and all need a block at once.
_CROWD = replace(
    _TIGHT,
    keeps=("all", "all", "all window"),
    paces=(0.97,),
    prompts=("level",),
    outputs=("all", "all", "some"),
    parts=(1, 3, 5),
    lengths=(17, 20, 24),
    counts=range(3, 6),
    spares=(0, 1, 2),
    max_requests=(4, 8),
)
# Requests end at the last token of the context, with drafts and blocks that reach past it.
_CONTEXT = replace(
    _TIGHT,
    keeps=("all", "all", "all window", "all state"),
    requests=(1, 2),
    paces=(0.85,),
    prompts=("half", "half", "cut"),
    outputs=("all",),
    parts=(1, 2),
    lengths=(27, 31, 32, 32, 33, 36),
    counts=range(1, 3),
    drafts=(0, 1, 2, 3, 3, 5),
)
# Prompts of several chunks arrive while others hold their windows.
_CHUNKS = replace(
    _TIGHT,
    keeps=(*["all window"] * 5, "all window state"),
    paces=(0.5, 0.97),
    prompts=("half",),
    outputs=("few",),
    parts=(6, 8),
    lengths=(96,),
    counts=range(3, 5),
    spares=(2, 3, 4),
)
# Each request hits the whole of an earlier one, answer and all, and adds little.
_RESUMES = replace(
    _TIGHT,
    paces=(0,),
    opening="half",
    prompts=("next", "next", "next", "same"),
    outputs=("one", "few", "few", "edge"),
    lengths=(80,),
    counts=range(3, 5),
    caching=1,
    spares=(0, 0, 1),
)
_WINDOWS = replace(_RESUMES, keeps=("all window",), parts=(10, 16))
_STATES = replace(
    _RESUMES,
    keeps=("all state", "all state", "all window state"),
    requests=(2, 4),
    prompts=("next",),
    outputs=("few", "few", "edge"),
    parts=(1, 2, 4),
    lengths=(96,),
)

# By name: the workloads in a check, and the styles that they are drawn from.
EDGES: dict[str, tuple[int, list[Style]]] = {
    "context": (12, [replace(_CONTEXT, block_tokens=size) for size in (4, 8, 16, 16)]),
    "windows": (
        10,
        [replace(_WINDOWS, span=s, block_tokens=b) for s, b in product((17, 24), (1, 2, 4))],
    ),
    "chunks": (16, [replace(_CHUNKS, span=span) for span in (13, 17, 24)]),
    # With blocks of one token, no rounding hides a length that is one off.
    "states": (20, [replace(_STATES, block_tokens=size) for size in (None, 1, 1)]),
    "crowd": (20, [replace(_CROWD, block_tokens=size) for size in (None, 4, 4, 8)]),
}
