"""Measuring in processes that can be replaced, as a kernel's fault ruins its CUDA context."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from queue import Empty, SimpleQueue
from threading import Event

import torch

from benchmarks.gpu.line import Line, measure, words_of
from benchmarks.gpu.trial import Case, Path

_MOST_SECONDS = 300
"""For one line. vLLM's chunked delta rule compiles about a hundred variants to choose from."""


def measure_all(
    cases: Sequence[Case], path: Path, workers: int, keep: Callable[[Line], None], *, timed: bool
) -> None:
    """Hands `keep` each line when it is done. One process takes the cases that share kernels."""
    waiting: SimpleQueue[list[Case]] = SimpleQueue()
    for _, related in groupby(cases, key=lambda case: (case.kind, case.model)):
        waiting.put(list(related))
    start, stopped = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn")), Event()

    def serve() -> None:
        with suppress(Empty), ExitStack() as processes:
            worker = processes.enter_context(start())
            while True:
                for case in waiting.get_nowait():
                    try:
                        line = worker.submit(_in_worker, case, path, timed).result()
                    except BrokenProcessPool:
                        line = Line(case, failures=[f"it crashed, or took over {_MOST_SECONDS} s"])
                    if stopped.is_set():
                        return
                    keep(line)
                    if line.failures:
                        processes.close()
                        worker = processes.enter_context(start())

    with ThreadPoolExecutor(workers) as threads:
        try:
            for thread in [threads.submit(serve) for _ in range(workers)]:
                thread.result()
        finally:
            stopped.set()


def _in_worker(case: Case, path: Path, timed: bool) -> Line:
    signal.alarm(_MOST_SECONDS)  # its default action ends the process, even inside CUDA
    try:
        line = measure(case, path, timed=timed)
        torch.cuda.empty_cache()
    except Exception as error:
        line = Line(case, failures=[words_of(error, "the line")])
    signal.alarm(0)
    return line
