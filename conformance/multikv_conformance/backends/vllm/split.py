"""Where vLLM's scheduler ends a prefill chunk of a model with states, under prefix caching.

The scheduler cannot be imported without the rest of the engine, so its rule is restated here. A
test compares the two.
"""

from typing import Any

from multikv_conformance.backends.vllm.engine import Engine


def prefill_stop(engine: Engine, request: Any, start: int, end: int) -> int:
    """The end of a pass whose token budget reaches from `start` to `end`."""
    prefill_end, grid = max(request.num_prompt_tokens, request.num_tokens - 1), engine.split_grid
    if start >= prefill_end:
        return end
    if end < prefill_end and end // grid * grid > start:
        end = end // grid * grid
    junction = request.shared_prefix_boundary  # where other requests are known to part
    stops = [junction // grid * grid] if junction < end else []
    reusable = last_boundary(prefill_end, engine.hit_grid)
    if end < prefill_end or not engine.checkpoint(start, end, reusable, grid):
        last_block = last_boundary(request.num_tokens, grid)
        stops += [-(-start // grid) * grid, last_block]
        if engine.partial_hits:
            stops.append(max(last_block, last_boundary(request.num_prompt_tokens, engine.hit_grid)))
    return min((stop for stop in stops if start < stop < end), default=end)


def last_boundary(length: int, grid: int) -> int:
    """The last multiple of `grid` that leaves a token of `length` to compute.

    >>> last_boundary(8, 4), last_boundary(9, 4)
    (4, 8)
    """
    return (length - 1) // grid * grid
