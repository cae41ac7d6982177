"""Tags: small whole numbers, exact in every dtype, that name a cache and a prefix of tokens."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from multikv_conformance.trace.ledger import History
from multikv_contract import KvCache, PagedCache
from multikv_reference.sizes import head_width, heads

Ints = NDArray[np.int64]


def tag_numbers(name: str, prefixes: Sequence[int], width: int) -> Ints:
    """For each prefix, `width` numbers from 0 to 7 that look random: [prefixes, width]."""
    seeds = np.array(prefixes, np.uint64)[:, None] + np.uint64(zlib.crc32(name.encode()))
    mixed = seeds * np.uint64(0x2545F4914F6CDD1D) + np.arange(width, dtype=np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(61)).astype(np.int64)


def key_dim(cache: PagedCache) -> int:
    return cache.key_dim if isinstance(cache, KvCache) else cache.dim


def visible(cache: PagedCache, position: int) -> range:
    """The rows that the token at `position` sees."""
    span = cache.span or position + 1
    first = position - position % span if cache.keep == "chunk" else max(position + 1 - span, 0)
    return range(first // cache.tokens_per_row, (position + 1) // cache.tokens_per_row)


def number_bits(cache: PagedCache, max_len: int) -> int:
    """The channels at the start of a key that spell its row's number; none if it is too short."""
    bits = (max_len // cache.tokens_per_row).bit_length()
    groups = (part.scale_group for part in cache.parts if part.scale_group)
    return bits if bits < min([key_dim(cache), *groups]) else 0


def tagged_rows(cache: PagedCache, history: History, max_len: int) -> Ints:
    """Every row that the request has completed: [rows, heads, head width]."""
    prefixes = history.tags[cache.tokens_per_row :: cache.tokens_per_row]
    rows = tag_numbers(cache.name, prefixes, heads(cache) * head_width(cache))
    rows = rows.reshape(len(prefixes), heads(cache), head_width(cache))
    start = 0
    for part in cache.parts:  # the largest fp8 is 7 times a power of two, so these scales are exact
        if group := part.scale_group:
            largest = rows[..., start + group - 1 : start + part.dim : group]
            largest[:] = 7 << largest % 2
        start += part.dim
    bits = number_bits(cache, max_len)
    rows[..., :bits] = np.arange(len(rows))[:, None, None] >> np.arange(bits) & 1
    return rows
