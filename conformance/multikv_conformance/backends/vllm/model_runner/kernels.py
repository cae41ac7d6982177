"""What the kernels of a layer do with their metadata: the only part of a pass that is restated.

A token is named by its place in the batch. Nothing here knows of requests.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

Tokens = Sequence[int]


@dataclass
class Attention:
    """Its tokens are the last of so many `keys`, which it finds through `table`."""

    tokens: Tokens
    keys: int
    table: list[int]


@dataclass
class Convolution:
    """It reads its window at `offset` in `block`, or starts from zeros, and leaves the new one.

    One that `verifies` drafts leaves all its tokens there. `checkpoint` is a count and a block.
    """

    tokens: Tokens
    block: int
    offset: int | None
    verifies: bool = False
    checkpoint: tuple[int, int] | None = None


@dataclass
class Recurrence:
    """It starts from the state in block `read`, or from zeros, and saves at each [count, block]."""

    tokens: Tokens
    read: int | None
    saved: list[tuple[int, int]]


Work = Iterator[Convolution | Recurrence]


def attention(metadata: Any) -> Iterator[Attention]:
    """Kernels may size their work by the two maxima, and find a token's row by bisection."""
    if (metadata.query_start_loc.diff() < 0).any():
        return
    rows = _rows(range(metadata.num_actual_tokens), metadata.query_start_loc)
    lengths, tables = metadata.seq_lens.tolist(), metadata.block_table.tolist()
    for tokens, keys, table in zip(rows, lengths, tables, strict=False):
        if tokens:
            yield Attention(
                tokens[: metadata.max_query_len], min(keys, metadata.max_seq_len), table
            )


def gdn(metadata: Any) -> Work:
    """Rows with drafts go through one kernel, and the others through another."""
    tokens: Tokens = range(metadata.num_actual_tokens)
    if metadata.spec_sequence_masks is not None:
        drafting = tokens
        if metadata.num_prefills or metadata.num_decodes:
            drafting = metadata.spec_token_indx.tolist()
            tokens = metadata.non_spec_token_indx.tolist()
        rows = _rows(drafting, metadata.spec_query_start_loc)[: metadata.num_spec_decodes]
        yield from _decodes(rows, metadata.spec_state_indices_tensor, metadata.num_accepted_tokens)
    blocks = metadata.non_spec_state_indices_tensor
    if metadata.num_prefills:
        yield from _gdn_prefills(metadata, tokens)
    elif metadata.num_decodes:
        yield from _decodes([[token] for token in tokens], blocks[:, None], None)


def _gdn_prefills(metadata: Any, tokens: Tokens) -> Work:
    """The convolution takes the decodes before them too, as prefills of one token."""
    blocks, first = metadata.non_spec_state_indices_tensor, metadata.num_decodes
    rows = _rows(tokens, metadata.non_spec_query_start_loc)
    checkpoints = _checkpoints(metadata.checkpoint)
    yield from _convolutions(metadata, rows, blocks, metadata.has_initial_state, checkpoints)
    for row, block in zip(rows[:first], blocks.tolist(), strict=False):
        yield Recurrence(row, block, [(1, block)])
    rows = _rows(tokens[metadata.num_decode_tokens :], metadata.prefill_query_start_loc)
    blocks, resumes = metadata.prefill_state_indices, metadata.prefill_has_initial_state.tolist()
    for number, (row, block) in enumerate(zip(rows, blocks.tolist(), strict=False)):
        saved = [checkpoints[first + number]] if first + number in checkpoints else []
        yield Recurrence(row, block if resumes[number] else None, [*saved, (len(row), block)])


def mamba2(metadata: Any) -> Work:
    """Decodes come first in the batch."""
    split = metadata.num_decode_tokens
    if metadata.num_prefills:
        tokens = range(split, split + metadata.num_prefill_tokens)
        rows, blocks = _rows(tokens, metadata.query_start_loc_p), metadata.state_indices_tensor_p
        checkpoints = _checkpoints(metadata.checkpoint_meta)
        yield from _convolutions(metadata, rows, blocks, metadata.has_initial_states_p, checkpoints)
        yield from _scans(metadata, tokens, checkpoints)
    if metadata.num_decodes:
        rows = [[token] for token in range(split)]
        if metadata.query_start_loc_d is not None:
            rows = _rows(range(split), metadata.query_start_loc_d)
        yield from _decodes(rows, metadata.state_indices_tensor_d, metadata.num_accepted_tokens)


def _scans(metadata: Any, tokens: Tokens, checkpoints: dict[int, tuple[int, int]]) -> Work:
    """The scan goes by chunks, and has a state only at the end of each."""
    chunks, owners = _rows(tokens, metadata.cu_chunk_seqlen_p), metadata.seq_idx_p.tolist()
    blocks, resumes = metadata.state_indices_tensor_p.tolist(), metadata.has_initial_states_p

    def through(row: int, last: int) -> list[int]:
        return [token for n in range(last + 1) if owners[n] == row for token in chunks[n]]

    for row, last in enumerate(metadata.last_chunk_indices_p.tolist()):
        own, saved = through(row, last), []
        if row in checkpoints:
            count = len(through(row, int(metadata.checkpoint_chunk_idx[row])))
            saved.append((count, checkpoints[row][1]))
        read = blocks[row] if metadata.prep_initial_states and resumes[row] else None
        yield Recurrence(own, read, [*saved, (len(own), blocks[row])])


def _convolutions(
    metadata: Any,
    rows: list[Tokens],
    blocks: Any,
    resumes: Any,
    checkpoints: dict[int, tuple[int, int]],
) -> Work:
    """The metadata lists the programs, each for one stretch of one row."""
    [(stretch, listed)] = metadata.nums_dict.items()
    columns = (listed[name][: listed["tot"]] for name in ("batch_ptr", "token_chunk_offset_ptr"))
    programs = set(zip(*(column.tolist() for column in columns), strict=True))
    for number, (row, block) in enumerate(zip(rows, blocks.tolist(), strict=False)):
        tokens = [token for n, token in enumerate(row) if (number, n // stretch) in programs]
        offset = 0 if resumes[number] else None
        yield Convolution(tokens, block, offset, checkpoint=checkpoints.get(number))


def _decodes(rows: Sequence[Tokens], blocks: Any, accepted: Any) -> Work:
    """A row reads the column of its last accepted token, and saves in one for each token."""
    counts = [1] * len(rows) if accepted is None else accepted.tolist()
    for tokens, columns, count in zip(rows, blocks.tolist(), counts, strict=False):
        if tokens:
            yield Convolution(tokens, columns[0], count - 1, verifies=accepted is not None)
            saved = list(enumerate(columns[: len(tokens)], 1))
            yield Recurrence(tokens, columns[count - 1] if count <= len(columns) else 0, saved)


def _checkpoints(metadata: Any) -> dict[int, tuple[int, int]]:
    if metadata is None:
        return {}
    pairs = zip(metadata.checkpoint_offsets.tolist(), metadata.state_indices.tolist(), strict=True)
    return {row: (count, block) for row, (count, block) in enumerate(pairs) if count and block}


def _rows(tokens: Tokens, starts: Any) -> list[Tokens]:
    return [tokens[start:end] for start, end in pairwise(starts.tolist())]
