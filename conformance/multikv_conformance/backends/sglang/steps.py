"""A forward batch as the chunks of a step, read as SGLang's kernels would read it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from multikv_conformance.backends.sglang.model import VOCABULARY
from multikv_conformance.backends.sglang.pools import Pools
from multikv_conformance.backends.sglang.requests import Client
from multikv_contract import trace

Saved = list[list[tuple[int, int]]]  # for each row, each length and the slot that gets its state


def chunks_of(batch: Any, clients: Sequence[Client], pools: Pools) -> list[trace.Chunk]:
    """Those that verify drafts have saved no state yet."""
    mode, tokens, positions = batch.forward_mode, batch.input_ids.tolist(), batch.positions.tolist()
    is_prefill = mode.is_extend() and not mode.is_target_verify()
    width = len(tokens) // len(clients)
    edges = [
        0,
        *accumulate(batch.extend_seq_lens.tolist() if is_prefill else [width] * len(clients)),
    ]
    slots = [pools.runner.runner_ids.write_ids(batch, k).tolist() for k in pools.paged.values()]
    chunks = []
    for client, (first, last) in zip(clients, pairwise(edges), strict=True):
        start = positions[first]
        own = [
            token if token < VOCABULARY else client.token(position)  # an image's placeholder
            for position, token in enumerate(tokens[first:last], start)
        ]
        written = (*(tuple(each[first:last]) for each in slots), *(None for _ in pools.states))
        drafts = (width - 1) * mode.is_target_verify()
        chunks.append(trace.Chunk(client.name, start, tuple(own), drafts, slots=written))
    if not pools.states or mode.is_target_verify():
        return chunks
    builder = pools.runner.attn_backend.states
    metadata, ends = builder.forward_metadata, [c.start + len(c.tokens) for c in chunks]
    running = metadata.mamba_cache_indices.tolist()
    ssm: Saved = [[pair] for pair in zip(ends, running, strict=True)]
    conv: Saved = [[pair] for pair in zip(ends, running, strict=True)]
    if metadata.has_mamba_track_mask:
        rows = batch.mamba_track_mask.nonzero().flatten().tolist()
        targets = metadata.mamba_track_indices.tolist()
        if is_prefill:
            for row, last in zip(rows, metadata.track_conv_indices[:, -1].tolist(), strict=True):
                conv[row].append((positions[last] + 1, targets[row]))
            _track_prefill(ssm, chunks, metadata, builder.mamba_chunk_size)
        for row in () if is_prefill else rows:
            for saved in (ssm, conv):
                saved[row].append((ends[row], targets[row]))
    return _with_states(chunks, pools, running, ssm, conv)


def with_commit(chunks: list[trace.Chunk], pools: Pools) -> list[trace.Chunk]:
    """The states that SGLang has chosen to keep of those after each draft."""
    if not pools.states:
        return chunks
    backend = pools.runner.attn_backend
    commit = backend.commit
    slots = backend.states.forward_state_slots(len(chunks), commit["mamba_track_indices"])
    saved: Saved = [[] for _ in chunks]
    for steps, targets in (
        (commit["last_correct_step_indices"], slots.working),
        (commit["mamba_steps_to_track"], slots.track),
    ):
        for row, step in enumerate(() if targets is None else steps.tolist()):
            if step >= 0 and targets[row] >= 0:
                saved[row].append((chunks[row].start + step + 1, int(targets[row])))
    return _with_states(chunks, pools, slots.working.tolist(), saved, saved)


def _track_prefill(saved: Saved, chunks: list[trace.Chunk], metadata: Any, size: int) -> None:
    """The scan leaves the state before each `size` tokens of each row, and the last state."""
    before = [
        (row, chunk.start + offset)
        for row, chunk in enumerate(chunks)
        for offset in range(0, len(chunk.tokens), size)
    ]
    sources, targets = metadata.track_ssm_h_src.tolist(), metadata.track_ssm_h_dst.tolist()
    for source, target in zip(sources, targets, strict=True):
        row, length = before[source]
        saved[row].append((length, target))
    running = metadata.mamba_cache_indices.tolist()
    sources, targets = metadata.track_ssm_final_src.tolist(), metadata.track_ssm_final_dst.tolist()
    for source, target in zip(sources, targets, strict=True):
        row = running.index(source)
        saved[row].append((chunks[row].start + len(chunks[row].tokens), target))


def _with_states(
    chunks: list[trace.Chunk], pools: Pools, running: list[int], *saved: Saved
) -> list[trace.Chunk]:
    return [
        replace(
            chunk,
            states=tuple(
                trace.State(group, running[row], tuple(part[row]), reads_first=True)
                for group, part in zip(pools.states, saved, strict=True)
            ),
        )
        for row, chunk in enumerate(chunks)
    ]
