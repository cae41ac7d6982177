"""Where a store's bytes go. A store that misplaces a row can still read it back itself."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.dirty import NAN
from multikv_conformance.judges.tags import Ints
from multikv_conformance.judges.whereabouts import Whereabouts, located
from multikv_conformance.measures import pools_of
from multikv_conformance.verdict.finding import Finding, Mismatch, mismatch
from multikv_contract import Cache, Dtype, GroupId, KvCache, PagedCache, Plan, StateCache
from multikv_reference.pages import C, Pages, load_rows, load_tensor
from multikv_reference.rows import decode, number_bytes
from multikv_reference.sizes import DTYPE_BYTES, content_bytes, heads, row_bytes

_MOST_WATCHED = 2**26
_PLACE = "Block b of a cache is at offset + b × stride, and holds its rows in order."
_STATE = "Block b of a state is at offset + b × stride, row-major unless declared otherwise."


class Placement:
    """Watches a store's memory over each step."""

    def __init__(self, plan: Plan, memory: Tensor) -> None:
        self._plan, self._memory = plan, memory
        self._homes = {name: n for n, group in enumerate(plan.groups) for name in group.caches}
        self._before: NDArray[np.uint8] | None = None

    def watch(self) -> None:
        """Call it before a step begins."""
        if len(self._memory) <= _MOST_WATCHED:
            self._before = self._memory.cpu().numpy().copy()

    def check(self, stepped: Stepped, written: list[tuple[PagedCache, list[Ints]]]) -> None:
        """Call it after the step's writes, with each cache's rows for each request."""
        misplaced = [
            row for cache, rows in written for row in self._misplaced(cache, stepped, rows)
        ]
        # A row in the wrong place may have overwritten others, which are then nowhere.
        for _, failure in sorted(misplaced, key=lambda row: not row[0])[:1]:
            raise failure
        self._check_others(stepped)

    def check_state(
        self, stepped: Stepped, cache: StateCache, number: int, saved: list[Ints]
    ) -> None:
        """Call it once a tensor is continued, with what it holds after each token of the step."""
        step, tensor = stepped.step, cache.tensors[number]
        chunks = np.repeat(range(len(step.starts)), np.subtract(step.ends, step.starts))
        blocks = step.slots[self._homes[cache.name]].tolist()
        page, name = self._plan.pages[cache.name], cache.name
        for block, token in {block: token for token, block in enumerate(blocks) if block}.items():
            start = page.offset + block * page.stride
            has = partial(self._has_state, number, saved[token])
            if has(start, cache):
                continue
            which = f"tensor {number} of the state at {stepped.subject}"
            lines = Whereabouts(self._plan, stepped).of_chunk(name, int(chunks[token]))
            lines.append(f"the state's slot is block {block}")
            for address, shape in self._mistakes(cache, block, tensor.dtype):
                if has(address, cache):
                    field, rule = f"address of the page with {which}", shape + _STATE
                    raise located(mismatch("store", name, field, start, address, rule), lines)
            wanted, got = (
                f"{list(tensor.shape)}{', transposed' * tensor.transposed}",
                "other numbers",
            )
            if len(tensor.shape) > 1:
                turned = replace(tensor, transposed=not tensor.transposed)
                if has(start, replace(cache, tensors=(*cache.tensors[:number], turned))):
                    got = "the same with its last two axes swapped"
            raise located(mismatch("store", name, which, wanted, got, _STATE), lines)

    def holding(self, cache: PagedCache, block: int, number: int, row: Ints) -> str | None:
        """What the block holds in the place of a request's row `number`, unless it is `row`."""
        size = self._plan.groups[self._homes[cache.name]].block_tokens // cache.tokens_per_row
        page = self._plan.pages[cache.name]
        address = page.offset + block * page.stride
        if self._holds(address, cache, number % size, row):
            return None
        if (pages := self._at(cache, address)) is None:
            return "other bytes"
        data = load_rows(pages, 0, [number % size])[..., : number_bytes(cache)]
        return "other bytes" if (data != NAN).any() else "bytes that were never written"

    def _misplaced(
        self, cache: PagedCache, stepped: Stepped, rows: list[Ints]
    ) -> Iterator[tuple[bool, Mismatch]]:
        """Each chunk's last row that is not in its place, and whether it was found elsewhere."""
        number, run = self._homes[cache.name], cache.tokens_per_row
        size, page = self._plan.groups[number].block_tokens, self._plan.pages[cache.name]
        step, last = stepped.step, -1
        for index, (chunk, start, end, own) in enumerate(
            zip(stepped.chunks, step.starts, step.ends, rows, strict=True)
        ):
            last += end - start
            if start // run == end // run:
                continue
            block, place = divmod(int(step.slots[number][last - end % run]), size)
            row, start = (place // run, own[-1]), page.offset + block * page.stride
            if not block or self._holds(start, cache, *row):
                continue
            is_head_major = isinstance(cache, KvCache) and cache.head_major
            length = number_bytes(cache) if cache.scales_last else row_bytes(cache)
            inside = place // run * length * (1 if is_head_major else heads(cache))
            which = f"row {len(own) - 1} of {chunk.request} at {stepped.subject}"
            lines = Whereabouts(self._plan, stepped).of_chunk(cache.name, index)
            lines.append(f"the row's slot is in block {block}")
            for address, shape in self._mistakes(cache, block, cache.dtype):
                if self._holds(address, cache, *row):
                    field, addresses = f"address of {which}", (start + inside, address + inside)
                    failure = mismatch("store", cache.name, field, *addresses, shape + _PLACE)
                    yield True, located(failure, lines)
            if isinstance(cache, KvCache) and self._holds(
                start, replace(cache, head_major=not is_head_major), *row
            ):
                order = "token_major" if is_head_major else "head_major"
                lines.append(f"it stands where a {order} page has it, and this one is not")
            difference = f"{which} is not at its address, {start + inside}"
            yield False, Mismatch(Finding("store", cache.name, difference, _PLACE, tuple(lines)))

    def _check_others(self, stepped: Stepped) -> None:
        """A step changes no page of a block that it neither takes, writes nor copies to."""
        if self._before is None:
            return
        changed = self._before != self._memory.cpu().numpy()
        for block, name in self._pages(stepped):
            page = self._plan.pages[name]
            start = page.offset + block * page.stride
            changed[start : start + page.bytes] = False
        if changed.any():
            self._blame(stepped, np.flatnonzero(changed))

    def _at(self, cache: C, address: int) -> Pages[C] | None:
        """As block 0, the page that would begin at this address, if the pool has room for it."""
        number, page = self._homes[cache.name], self._plan.pages[cache.name]
        if not 0 <= address <= len(self._memory) - page.bytes:
            return None
        data, group = self._memory[address : address + page.bytes].cpu(), self._plan.groups[number]
        return Pages(cache, GroupId(number), group, replace(page, offset=0), data)

    def _holds(self, address: int, cache: PagedCache, place: int, row: Ints) -> bool:
        """Whether a page at this address has the row in this place. A scale may be off by a bit."""
        if (pages := self._at(cache, address)) is None:
            return False
        found = decode(cache, load_rows(pages, 0, [place]))[0].numpy()
        return bool((abs(found - row) < 1e-4).all())

    def _has_state(self, number: int, state: Ints, address: int, cache: StateCache) -> bool:
        pages = self._at(cache, address)
        return pages is not None and np.array_equal(load_tensor(pages, 0, number).double(), state)

    def _mistakes(self, cache: Cache, block: int, dtype: Dtype) -> Iterator[tuple[int, str]]:
        """Where engines have put a row instead, and why."""
        page, group = self._plan.pages[cache.name], self._plan.groups[self._homes[cache.name]]
        content = content_bytes(replace(cache, block_tokens=group.block_tokens))
        strides = {
            page.stride - page.bytes + content: "the unpadded stride",
            page.bytes: "the page's size, as a stride",
            content: "the unpadded content, as a stride",
        }
        for stride, shape in strides.items():
            yield page.offset + block * stride, f"That is {block} × {stride}, {shape}. "
        for bits in (32, 31):
            for unit in (1, DTYPE_BYTES[dtype]):
                wrapped = page.offset + block * page.stride % (unit * 2**bits)
                yield wrapped, f"The offset of block {block} has overflowed 32 bits. "

    def _touched(self, stepped: Stepped, groups: Iterable[int]) -> set[int]:
        blocks = {0, *(block for group, block in stepped.fresh if group in groups)}
        blocks |= {copy.target for copy in stepped.step.copies if copy.group.value in groups}
        for number in groups:
            group = self._plan.groups[number]
            size = 1 if group.keep == "state" else group.block_tokens
            blocks |= {slot // size for slot in stepped.step.slots[number].tolist()}
        return blocks

    def _pages(self, stepped: Stepped) -> Iterator[tuple[int, str]]:
        for number, group in enumerate(self._plan.groups):
            for block in self._touched(stepped, range(number, number + 1)):
                yield from ((block, name) for name in group.caches)

    def _blame(self, stepped: Stepped, addresses: NDArray[Any]) -> None:
        """Padding is free to change, and so are other groups' pages in a block that is written."""
        for pool in pools_of(self._plan):
            touched = list(self._touched(stepped, pool.groups))
            for name in (name for n in pool.groups for name in self._plan.groups[n].caches):
                page = self._plan.pages[name]
                blocks, places = np.divmod(addresses - page.offset, max(page.stride, 1))
                inside = (blocks >= 0) & (blocks < pool.num_blocks) & (places < page.bytes)
                for stray in np.flatnonzero(inside & ~np.isin(blocks, touched))[:1]:
                    difference = (
                        f"{stepped.subject} changed byte {places[stray]} of its page in block"
                        f" {blocks[stray]}, which the step does not write"
                    )
                    rule = "A write or a copy stays within its own page, in its own block."
                    lines = Whereabouts(self._plan, stepped).of_step(name)
                    raise Mismatch(Finding("store", name, difference, rule, tuple(lines)))
