"""A start-up log beside our own figure, and the one setting that would account for a difference."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from multikv_cli.explain.figures import keeps, size
from multikv_cli.launch.defaults import from_config
from multikv_cli.launch.flags import Stated, flag_of
from multikv_cli.launch.log import Log
from multikv_cli.launch.sizing import GIB, Refused, Sizing, Started
from multikv_cli.subject import Input
from multikv_contract import BadInput, PlanRefused
from multikv_models.families.release import MODELLED, OLDEST, Release
from multikv_models.source import Source
from multikv_optimized import OptimizedBackend

_ROUNDING = 0.005 + 1e-9
_MOST_CAUSES = 3
_MOST_SEARCHED = 1000

# The likelier first, both of the settings and of each one's values.
_TRIED: dict[str, tuple[object, ...]] = {
    "enable_prefix_caching": (True, False),
    "kv_cache_dtype": ("fp8", "bfloat16", "fp8_ds_mla", "nvfp4"),
    "max_num_batched_tokens": (*(2**power for power in range(9, 18)), 3072, 6144, 12288),
    "async_scheduling": (False, True),
    "spec_tokens": tuple(range(1, 9)),
    "mamba_ssm_cache_dtype": ("bfloat16", "float32"),
    "tensor_parallel_size": (1, 2, 4, 8, 16),
    "decode_context_parallel_size": (2, 4, 8),
    "pipeline_parallel_size": (2, 3, 4),
    "disable_hybrid_kv_cache_manager": (True,),
    "gpu": ("A100", "B200", "RTX5090", "RTXPRO6000"),
    "block_size": (16, 32, 64, 128, 256),
}


@dataclass(frozen=True)
class Comparison:
    log: Log
    sizing: Sizing

    @classmethod
    def of(cls, log: Log, subject: Input) -> "Comparison":
        return cls(log, Sizing.of(OptimizedBackend(), subject.case, subject.release or Release()))

    @property
    def block(self) -> int:
        return max(cache.block_tokens for cache in self.sizing.case.topology.caches)

    def agrees(self) -> bool:
        """Whether some memory that rounds to the logged one gives exactly the logged figures."""
        logged, slack = self.log.outcome, int(_ROUNDING * GIB) * self.log.rounded
        if self.log.block not in (None, self.block):
            return False
        if isinstance(logged, Started):
            blocks = self.logged_blocks()
            least, most = self.sizing.num_blocks(-slack), self.sizing.num_blocks(slack)
            return blocks is not None and blocks[0] <= most and least <= blocks[-1]
        low, high = self.sizing.outcome(-slack), self.sizing.outcome(slack)
        if not isinstance(low, Refused) or abs(low.needed - logged.needed) > _ROUNDING:
            return False
        most = high.longest or 0 if isinstance(high, Refused) else high.max_len
        return logged.longest is None or (low.longest or 0) <= logged.longest <= most

    def logged_blocks(self) -> range | None:
        """The numbers of blocks that give exactly the logged capacity, if any does."""
        logged, counts = self.log.outcome, range(2**48)
        if not isinstance(logged, Started):
            return None
        first, end = (
            bisect_left(counts, tokens, key=lambda count: self.sizing.started(count).tokens)
            for tokens in (logged.tokens, logged.tokens + 1)
        )
        for count in range(first, end)[:1]:  # before 0.20 the concurrency is a second witness
            times = [self.sizing.started(each).concurrency or 0 for each in (count, end - 1)]
            if times[0] - _ROUNDING <= (logged.concurrency or times[0]) <= times[1] + _ROUNDING:
                return range(first, end)
        return None


def startup_rows(source: Source, comparison: Comparison) -> list[list[object]]:
    log, sizing = comparison.log, comparison.sizing
    block = f"; blocks of {comparison.block:,} tokens" if log.block else ""
    rows: list[list[object]] = [
        ["logged", f"{log.outcome}" + (f"; blocks of {log.block:,} tokens" if log.block else "")],
        ["ours", f"{sizing.outcome()}{block}"],
    ]
    if comparison.agrees():
        rounded = ", within the log's rounding of the memory" if log.rounded else ""
        rows.append(["verdict", f"they agree{rounded}"])
    else:
        rows.append(["verdict", "they DIFFER"])
        causes = list(_causes(source, comparison)) or [
            "no one setting that was tried accounts for it"
        ]
        rows += [["", cause] for cause in causes]
    return rows + [["because" if n == 0 else "", line] for n, line in enumerate(_sums(sizing))]


def _sums(sizing: Sizing) -> Iterator[str]:
    held: dict[str, list[int]] = {}
    for group in sizing.plans[0].groups:
        held.setdefault(keeps(group), []).append(group.blocks_per_request)
    parts = ", ".join(f"{sum(each):,} for {len(each)} x {keep}" for keep, each in held.items())
    need, max_len = sum(map(sum, held.values())), sizing.case.options.max_len
    pairs = [pair for pair in zip(sizing.memories, sizing.block_bytes(), strict=True) if pair[1]]
    memory, width = min(pairs, key=lambda pair: pair[0] // pair[1])
    yield f"{size(memory)} hold {memory // width:,} blocks of {width:,} bytes"
    yield f"a request of {max_len:,} tokens takes {need:,} blocks: {parts}"
    if sizing.request_blocks != need:
        yield f"this release counts them as {sizing.request_blocks:,}, by their bytes"
    if isinstance(sizing.outcome(), Refused):
        return
    if sizing.release.has("capacity from concurrency"):
        yield f"the capacity is {memory // width:,} / {sizing.request_blocks:,} x {max_len:,}"
    else:
        yield "this release logs blocks / groups x block size, which is no hybrid's capacity"


def _causes(source: Source, comparison: Comparison) -> Iterator[str]:
    log, sizing, found = comparison.log, comparison.sizing, 0
    releases = sorted(range(OLDEST, MODELLED + 1), key=lambda n: abs(n - sizing.release.minor))
    tried = _TRIED | {"vllm_version": tuple(f"0.{minor}" for minor in releases)}
    for name, values in tried.items() if len(sizing.case.topology.caches) <= _MOST_SEARCHED else ():
        # What the log shows is not in doubt, but a build may be ahead of its name.
        shown = Stated.of({name: values[0]}).values.keys() & log.stated.values.keys()
        if found == _MOST_CAUSES or (shown and name != "vllm_version"):
            continue
        for value in values:
            if _agrees_with(source, log, Stated.of({name: value})):
                found += 1
                yield f"{_spelt(name, value)} would account for it"
                break
    blocks = comparison.logged_blocks()
    if blocks and log.block in (None, comparison.block):
        memory = size(blocks[0] * max(sizing.block_bytes()))
        yield f"{memory} of memory would account for it: the GPU with the least decides"
    resized = sizing.release.has("sized after warm-up") and log.rounded
    if not found and resized and not log.after_warm_up and isinstance(log.outcome, Started):
        yield "this release sizes the cache again: the log lacks its line 'Memory after warmup'"


def _agrees_with(source: Source, log: Log, change: Stated) -> bool:
    with suppress(BadInput, PlanRefused):
        return Comparison.of(log, from_config(source, log.stated | change)).agrees()
    return False


def _spelt(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    return f"{flag_of(name)} {value}"
