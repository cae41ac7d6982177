"""The blocks that one request holds in its worst step, counted from what its tokens read and write.

It shares no formula with the planners, so that it can disagree with them.
"""

from multikv_conformance.trace.shadow import first_seen
from multikv_contract import Group, Options, trace


def worst_request(group: Group, options: Options) -> int:
    """
    >>> options = Options(policy="own", layout="block", memory_bytes=1, max_len=64, step_tokens=8)
    >>> window = Group(caches=(), keep="window", span=9, block_tokens=4, blocks_per_request=0)
    >>> worst_request(window, options)  # tokens 11 to 18 see those from 3 on
    5
    """
    size, span, last = group.block_tokens, group.span or 0, options.max_len - 1
    if group.keep == "ring":
        return 1
    if group.keep == "state":
        drafts = range(min(options.draft_tokens, options.step_tokens - 1, last) + 1)
        return max(_states(size, count, options) for count in drafts)
    # The step whose first token sees furthest back into a block. For a chunk, this is the first
    # chunk's last token; docs/packing.md tells of later chunks that begin inside a block.
    start = min(last, {"all": last, "window": span + size - 2, "chunk": span - 1}[group.keep])
    first = first_seen(trace.Group(group.keep, size, group.span), start)
    return min(start + options.step_tokens - 1, last) // size - first // size + 1


def _states(size: int, drafts: int, options: Options) -> int:
    """The running state, one after each draft, and one at each boundary that the chunk passes."""
    end = min(size - 1 + options.step_tokens, options.max_len) - drafts
    passed = (end - 1) // size if options.prefix_caching else 0
    return 1 + drafts + min(passed, 1 + options.checkpoint_blocks)
