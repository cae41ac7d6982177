"""SGLang's pools in a trace's terms: the header, a request's tables, and the free counts."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from multikv_conformance.backends.sglang.memory import Watched
from multikv_conformance.backends.sglang.model import FULL_LAYER, SECOND_LAYER
from multikv_conformance.backends.sglang.settings import Launch
from multikv_conformance.trace.shadow import first_seen
from multikv_contract import trace
from multikv_contract.plan import GroupKeep


class Pools:
    """Each group has a pool of its own. A state's SSM part and its convolution are two groups."""

    def __init__(self, server: Any, launch: Launch) -> None:
        self._server, self.runner = server, server.tp_worker.model_runner
        shape, page, cache = launch.shape, server.page_size, self.runner.token_to_kv_pool
        self.is_unified: bool = server.enable_unified_memory  # its pools then share their bytes
        self.paged: dict[int, Any] = {}  # the kind of ids that each group of pages has
        self.groups: list[trace.Group] = []
        self.memory: list[Watched] = []
        for is_there, kind, layer, span in (
            (shape.full, IdSpaceKind.FULL, FULL_LAYER, None),
            (shape.span, IdSpaceKind.SLIDING_WINDOW, SECOND_LAYER, shape.span),
        ):
            if is_there:
                self.paged[number := len(self.groups)] = kind
                # Beside states SGLang leaves EAGLE's next token out of its keys, by design.
                ahead = server.spec_algorithm.is_eagle() and not (span or shape.state_chunk)
                keep: GroupKeep = "window" if span else "all"
                self.groups.append(trace.Group(keep, page, span, number, reads_ahead=ahead))
                host = self._host("swa" if span else "kv")
                parts = [host.k_buffer, host.v_buffer] if host else []
                self.memory.append(Watched(number, page, cache.get_kv_buffer(layer), parts))
        self.states = range(len(self.groups), len(self.groups) + 2 * bool(shape.state_chunk))
        for number in self.states:
            states = self.runner.token_to_kv_pool_allocator.state.pool.mamba_cache
            is_ssm, host = number == self.states[0], self._host("mamba")
            buffer = states.temporal if is_ssm else states.conv[0]
            parts = [host.temporal_buffer if is_ssm else host.conv_buffer[0]] if host else []
            self.groups.append(trace.Group("state", 1, pool=number))
            self.memory.append(Watched(number, 1, [buffer[0]], parts))
        self._spare = [0] * len(self.groups)  # the host's pages, which no request holds
        pairs = zip(self.memory, self.free().blocks, strict=True)
        self._spare = [memory.blocks - 1 - free for memory, free in pairs]

    def sizes(self) -> tuple[trace.Pool, ...]:
        """Page 0 takes what padding writes."""
        return tuple(trace.Pool(memory.blocks, (0,)) for memory in self.memory)

    def free(self) -> trace.Free:
        stats = self._server.pool_stats_observer.get_pool_stats()
        tokens = {
            "all": [(stats.full_available_size, stats.full_evictable_size)],
            "window": [(each.available_size, each.evictable_size) for each in stats.windows],
            "state": [(stats.mamba_available_size, stats.mamba_evictable_size)],
        }
        pairs = zip(self.groups, self._spare, strict=True)
        return trace.Free(tuple(sum(tokens[g.keep][0]) // g.block_tokens + n for g, n in pairs))

    def tables(self, kv: Any, row: int | None, start: int) -> Iterator[trace.Blocks]:
        """For each group, what a request holds that will next run the token at `start`.

        Its row still names pages behind a window, which are the tree's to evict.
        """
        if row is None:
            yield from (() for _ in self.groups)
            return
        for number, kind in self.paged.items():
            group = self.groups[number]
            page, rows = group.block_tokens, self.runner.req_to_token_pool.req_to_token
            first = first_seen(group, start) // page
            ids = rows[row, first * page : kv.kv_allocated_len : page].long()
            slots = self.runner.runner_ids.ids_in(kind, ids).tolist()
            yield (*[None] * first, *(max(slot, 0) // page or None for slot in slots))
        states: list[int | None] = []
        if kv.holds_mamba:
            states.append(int(kv.mamba_pool_idx))
        if kv.mamba_ping_pong_track_buffer is not None:
            slots = kv.mamba_ping_pong_track_buffer.tolist()
            pairs = zip(slots, kv.mamba_ping_pong_empty, strict=True)
            states += [None if is_empty else slot for slot, is_empty in pairs]
        if states and self.is_unified:
            space = self.runner.runner_ids.state_ids(self.runner.req_to_token_pool.state_sub_pool)
            states = [slot and int(space.ids(torch.tensor([slot]))) for slot in states]
        yield from (tuple(states) for _ in self.states)

    def _host(self, name: str) -> Any:
        if not self._server.enable_hierarchical_cache:
            return None
        return self._server.tree_cache.host_pool_group.entry_map[name].host_pool
