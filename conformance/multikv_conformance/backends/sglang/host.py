"""What stands for a GPU's copy engines under HiCache.

A copy to the host happens as late as SGLang allows: when it waits for it, or some turns after it
was queued. A copy from the host happens at once, as the next step waits for it, and ends as late.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch


class Copies:
    """`now` counts turns. The two transfers are those of the layout `page_first_direct`."""

    def __init__(self, delay: int) -> None:
        self.delay, self.now = delay, 0
        self.queued: list[Callable[[], None]] = []  # since the last event was recorded
        self._recorded: deque[Event] = deque()

    def event(self) -> "Event":
        return Event(self)

    def record(self, event: "Event") -> None:
        event.due, event.copies, self.queued = self.now + self.delay, self.queued, []
        if event.copies:
            self._recorded.append(event)

    def finish(self, last: "Event | None" = None) -> None:
        """In order, up to the copies of `last`."""
        while self._recorded and (last is None or last.copies):
            event = self._recorded.popleft()
            for copy in event.copies:
                copy()
            event.copies = []

    def to_host(self, src_ptrs: Sequence[Any], dst_ptrs: Sequence[Any], **slots: Any) -> None:
        layers = len(src_ptrs) // len(dst_ptrs)
        slots = {
            name: each.clone() if torch.is_tensor(each) else each for name, each in slots.items()
        }
        for number, source in enumerate(src_ptrs):
            host = dst_ptrs[number // layers][:, number % layers]
            self.queued.append(partial(_store, source, host, **slots))

    @staticmethod
    def to_device(
        src_ptrs: Sequence[Any],
        dst_ptrs: Sequence[Any],
        src_indices: Any,
        dst_indices: Any,
        layer_id: int,
        page_size: int,
    ) -> None:
        for host, target in zip(src_ptrs, dst_ptrs, strict=True):
            rows = host[src_indices // page_size, layer_id, src_indices % page_size]
            target[dst_indices] = rows.view(-1, *target.shape[1:])


class Event:
    def __init__(self, copies: Copies) -> None:
        self._engine, self.due = copies, 0
        self.copies: list[Callable[[], None]] = []

    def record(self, stream: object = None) -> None:
        self._engine.record(self)

    def query(self) -> bool:
        if self.due <= self._engine.now:
            self.wait()
        return self.due <= self._engine.now

    def wait(self, stream: object = None) -> None:
        self._engine.finish(self)

    def synchronize(self) -> None:
        self.due = 0
        self.wait()


def _store(source: Any, host: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    rows = source[src_indices].view(-1, *host.shape[2:])
    host[dst_indices // page_size, dst_indices % page_size] = rows
