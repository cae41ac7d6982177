"""A CPU kernel's floor: the slower of one read of its memory and its multiply-adds."""

from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from benchmarks.timing import Line, Peer, Target, Work, race, wall_time


class Floor:
    def __init__(self, memory: Tensor, multiply_adds: int) -> None:
        from benchmarks.peak import multiply_add_seconds

        self._read = memory.view(torch.int64).sum
        self._arithmetic = multiply_adds * multiply_add_seconds()

    def race(self, work: str, ours: Work, target: Target | None, *peers: Peer) -> list[Line]:
        """The line beside the floor, which says what sets it, and then one beside each peer."""
        reads = []

        def clock(side: Work) -> float:
            if side is not self._read:
                return wall_time(side)
            reads.append(wall_time(side))
            return max(reads[-1], self._arithmetic)

        # After a peer, so that the processor's cache holds as little of the memory as for ours.
        sides = peers[0], Peer("floor", self._read, target), *peers[1:]
        first, floor, *others = race(work, ours, *sides, clock=clock, least=3)
        bound = "read" if median(reads) > self._arithmetic else "arithmetic"
        return [replace(floor, peer=f"{floor.peer} ({bound})"), first, *others]
