"""`python -m benchmarks.traces`: how fast `multikv audit` is, and in how much memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from multikv_conformance.trace.lines import line_of
from multikv_contract import trace

_BLOCK, _WINDOW, _BATCH, _PROMPT, _LIFE = 16, 64, 8, 96, 50
_GROUPS = (
    trace.Group("all", _BLOCK),
    trace.Group("window", _BLOCK, _WINDOW),
    trace.Group("state", _BLOCK),
)


def _life(
    name: str, first: int, prompt: int, steps: int
) -> Iterator[tuple[list[trace.Record], trace.Chunk]]:
    """For each step of a request, the lines before it and its chunk. Its blocks follow `first`."""
    tokens = tuple(range(first, first + prompt))
    lines: list[trace.Record] = [trace.Request(name, tokens), trace.Table(name, 2, (first,))]
    start = 0
    for end in range(prompt, prompt + steps):
        new = range(-(-start // _BLOCK), -(-end // _BLOCK))
        for group in (0, 1) if new else ():
            blocks = tuple(first + 1 + 2 * column + group for column in new)
            lines.append(trace.Table(name, group, blocks, new.start))
        if new and (behind := (start - _WINDOW) // _BLOCK) > 0:
            lines.append(trace.Table(name, 1, (None,), behind - 1))
        states = (trace.State(2, first, ((end, first),)),)
        yield lines, trace.Chunk(name, start, tokens if not start else (7,), states=states)
        lines, start = [], end


def busy_trace(steps: int) -> Iterator[str]:
    """Eight requests in every step, each a prompt and then decodes, with three kinds of group."""
    each = 2 * (_PROMPT + _LIFE) // _BLOCK + 4
    yield line_of(trace.Header(pools=(trace.Pool(_BATCH * each),), groups=_GROUPS))
    for begun in range(0, steps, _LIFE):
        names = [f"r{begun}-{place}" for place in range(_BATCH)]
        count = min(_LIFE, steps - begun)
        lives = [_life(name, place * each, _PROMPT, count) for place, name in enumerate(names)]
        for batch in zip(*lives, strict=True):
            yield from (line_of(line) for lines, _ in batch for line in lines)
            yield line_of(trace.Step(tuple(chunk for _, chunk in batch)))
        yield from (line_of(trace.End(name)) for name in names)
    yield line_of(trace.Idle())


def long_request(prompt: int, steps: int) -> Iterator[str]:
    yield line_of(trace.Header(pools=(trace.Pool(prompt + steps + 8),), groups=_GROUPS))
    for lines, chunk in _life("a", 0, prompt, steps):
        yield from map(line_of, [*lines, trace.Step((chunk,))])
    yield line_of(trace.End("a"))
    yield line_of(trace.Idle())


def _audit(lines: Iterable[str]) -> tuple[float, float]:
    """The whole command's seconds, and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.jsonl")
        with path.open("w") as file:
            file.writelines(lines)
        started, command = time.perf_counter(), [sys.executable, "-m", "multikv_cli", "audit", path]
        process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the trace does not pass")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    for steps in (10_000, 100_000):
        seconds, memory = _audit(busy_trace(steps))
        rate = f"{steps / seconds:,.0f} a second"
        print(f"{steps:,} steps of 8 requests: {seconds:.1f} s, {rate}, {memory:.0f} MiB")
    for prompt in (1_000, 100_000):
        few, many = (_audit(long_request(prompt, steps))[0] for steps in (1, 50_001))
        print(
            f"a decode after a prompt of {prompt:,}: {(many - few) / 50_000 * 1e6:.0f} microseconds"
        )


if __name__ == "__main__":
    main()
