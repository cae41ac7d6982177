"""Finding, among the accesses of one launch, two programs that race on some bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multikv_optimized.kernels.batch import Array


class Access(NamedTuple):
    """One load or store. `addresses` are distinct and in order, each of `size` bytes."""

    addresses: Array
    size: int
    program: tuple[int, int, int]
    storing: bool
    argument: str
    line: str


def race(accesses: Sequence[Access], *, of_stores: bool = True) -> tuple[Access, Access] | None:
    """A store, and an access by another program to some of the same bytes.

    Without `of_stores` that access is a load.
    """
    programs = {program: n for n, program in enumerate({one.program for one in accesses})}
    stores = [one for one in accesses if one.storing]
    if len(programs) < 2 or not stores:
        return None
    starts = np.concatenate([one.addresses for one in stores])
    which = np.repeat(np.arange(len(stores)), [len(one.addresses) for one in stores])
    order = np.argsort(starts, kind="stable")
    starts, which = starts[order], which[order]
    ends = starts + np.array([one.size for one in stores])[which]
    writers = np.array([programs[one.program] for one in stores])[which]
    # For each stored number, the one up to it that reaches furthest.
    reach = np.maximum.accumulate(ends)
    furthest = np.maximum.accumulate(np.where(ends == reach, np.arange(len(ends)), 0))
    clashes = np.flatnonzero((starts[1:] < reach[:-1]) & (writers[1:] != writers[furthest[:-1]]))
    if of_stores and len(clashes):
        return stores[which[furthest[clashes[0]]]], stores[which[clashes[0] + 1]]

    for load in accesses:
        if load.storing or load.addresses[0] >= reach[-1] or load.addresses[-1] + 8 <= starts[0]:
            continue
        first = np.searchsorted(reach, load.addresses, side="right")
        count = np.searchsorted(starts, load.addresses + load.size) - first
        for nth in range(int(count.max())):
            overlapping = first[count > nth] + nth
            others = overlapping[writers[overlapping] != programs[load.program]]
            if len(others):
                return stores[which[others[0]]], load
    return None
