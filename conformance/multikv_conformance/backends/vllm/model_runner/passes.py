"""A pass of the stand-in model as chunks of a trace, beside those that the stand-in runner gave."""

from dataclasses import dataclass, replace
from typing import Any

from multikv_conformance.backends.vllm.model_runner import kernels
from multikv_conformance.backends.vllm.model_runner.cache import Cache, Depart
from multikv_conformance.backends.vllm.model_runner.kernels import Convolution, Recurrence
from multikv_conformance.backends.vllm.model_runner.model import Inputs, PagedLayer, StateLayer
from multikv_conformance.backends.vllm.model_runner.states import shown, window_after
from multikv_conformance.backends.vllm.worker import Pass
from multikv_conformance.trace.shadow import first_seen
from multikv_contract import trace

_SLOTS, _TABLES = "BlockTables.compute_slot_mappings", "BlockTables.gather_block_tables"


@dataclass
class Member:
    """A request in a batch: its `tokens` there, and for each group its rows of three block tables.

    They are what the runner `gathered`, the stand-in's `tables`, and what the scheduler `held`.
    """

    tokens: range
    expected: trace.Chunk
    gathered: list[list[int]]
    tables: list[list[int]]
    held: list[list[int]]
    has_embeddings: bool

    @property
    def name(self) -> str:
        return self.expected.request


@dataclass
class Batch:
    """`spare` has the blocks in the rows of no request, in the tables that `call` gave."""

    members: list[Member]
    spare: set[int]
    call: str = _TABLES


class Reading:
    """Runs each layer on `inputs`, and adds to `done` the batch's chunks and its padding."""

    def __init__(
        self,
        cache: Cache,
        groups: tuple[trace.Group, ...],
        builders: dict[str, str],
        depart: Depart,
        inputs: Inputs,
        batch: Batch,
        done: Pass,
    ) -> None:
        self._cache, self._groups, self._builders, self._depart = cache, groups, builders, depart
        self._inputs, self._batch, self._done = inputs, batch, done
        self._members = members = batch.members
        self._tokens: list[int] = inputs.tokens.tolist()
        self._positions: list[int] = inputs.positions.tolist()
        self._slots: dict[str, dict[int, tuple[int | None, ...]]] = {m.name: {} for m in members}
        self._states: dict[str, dict[int, trace.State]] = {m.name: {} for m in members}

    def run(self) -> None:
        chunks = [self._chunk(member) for member in self._members]
        self._done.tables |= {m.name: [list(table) for table in m.tables] for m in self._members}
        for layer in self._cache.layers:
            if isinstance(layer, StateLayer):
                self._run_states(layer)
            else:
                self._attend(layer)
                self._write(layer)
        for chunk in chunks:
            slots = tuple(map(self._slots[chunk.request].get, range(len(self._groups))))
            states = tuple(self._states[chunk.request].values())
            self._done.chunks.append(replace(chunk, slots=slots, states=states))

    def _chunk(self, member: Member) -> trace.Chunk:
        chunk, name = member.expected, member.name
        positions = [self._positions[token] for token in member.tokens]
        tokens = tuple(self._tokens[token] for token in member.tokens)
        if member.has_embeddings:  # vLLM blanks the tokens that they replace
            tokens = tuple(own or due for own, due in zip(tokens, chunk.tokens, strict=False))
        due = list(range(chunk.start, chunk.start + len(chunk.tokens)))
        if positions != due:
            cause = f"gives {name} the positions {positions}, for {due}"
            self._depart("prepare_pos_seq_lens, with the count that post_update keeps,", cause)
        elif tokens != chunk.tokens:
            cause = f"gives {name} the tokens {list(tokens)}, for {list(chunk.tokens)}"
            self._depart("GPUModelRunner.prepare_inputs", cause)
        if len(tokens) != len(due) or min(*tokens, *positions) < 0:  # no line can say that
            return chunk
        return replace(chunk, start=positions[0], tokens=tokens)

    def _write(self, layer: PagedLayer) -> None:
        """A negative slot is not written. A model addresses its ring by itself."""
        number, group = layer.group, self._groups[layer.group]
        given, size = self._inputs.slots[layer.name].tolist(), group.block_tokens
        slots = [slot if 0 <= slot < self._cache.blocks * size else None for slot in given]
        for member in self._members if group.keep != "ring" else ():
            start, table = member.expected.start, member.tables[number]
            for position, token in enumerate(member.tokens, start):
                due = [*table[position // size :], 0][0] * size + position % size
                if given[token] != due:
                    cause = f"gives token {position} of {member.name} the slot {given[token]}"
                    self._depart(_SLOTS, f"{cause} in group {number}, for {due}")
            if len(member.tokens) == len(member.expected.tokens):
                self._slots[member.name][number] = tuple(slots[token] for token in member.tokens)
        for member in self._members if group.keep == "ring" else ():
            blocks = {given[token] // size for token in member.tokens if given[token] >= 0}
            for block in blocks - {0, *member.tables[number]}:
                self._depart(
                    _SLOTS, f"gives {member.name} a slot in block {block}, not in its ring"
                )
        for token in range(sum(len(member.tokens) for member in self._members), len(given)):
            if given[token] >= size:
                call = _SLOTS if self._members else "GPUModelRunner.prepare_dummy_attn"
                self._depart(
                    call, f"gives a padding token the slot {given[token]} in group {number}"
                )
            self._pad(number, slots[token])

    def _pad(self, group: int, slot: int | None) -> None:
        if slot is not None and (group, slot) not in self._done.padding:
            self._done.padding.append((group, slot))

    def _attend(self, layer: PagedLayer) -> None:
        rows = list(kernels.attention(self._inputs.metadata[layer.name]))
        for member in self._members:
            own = [row for row in rows if row.tokens and row.tokens[0] in member.tokens]
            if [token for row in own for token in row.tokens] != list(member.tokens):
                cause = f"has no rows for just the tokens of {member.name}"
                self._depart(self._builders[layer.name], cause)
                continue
            for row in own:
                self._read_table(layer, member, row)

    def _read_table(self, layer: PagedLayer, member: Member, row: kernels.Attention) -> None:
        """A chunked layer's row starts at its chunk. A tile may start before a window."""
        number, group, name = layer.group, self._groups[layer.group], member.name
        size, due = group.block_tokens, member.tables[number]
        start = member.expected.start + row.tokens[0] - member.tokens[0]
        end, first = start + len(row.tokens), first_seen(group, start)
        base = first if group.keep == "chunk" else 0
        if row.keys != end - base or first_seen(group, end - 1) > base > 0:
            cause = f"lets token {end - 1} of {name} see {row.keys} keys in group {number}"
            self._depart(self._builders[layer.name], f"{cause}, for {end - base}")
        last = -(-end // size) if group.keep == "chunk" else len(due)
        blocks = self._cache.blocks_of(layer, row.table)
        for column, block in zip(range(base // size, min(last, len(due))), blocks, strict=False):
            if group.keep != "ring" and column < first // size:
                if block not in (0, *member.held[number]):
                    cause = f"leaves block {block} in the table of {name}, which has released it"
                    self._depart(_TABLES, f"{cause}, in group {number}")
            elif block != due[column]:
                found = "no whole block" if block is None else f"block {block}"
                cause = f"gives {name} {found} in column {column} of group {number}"
                self._depart(self._blamed(layer, member, column), f"{cause}, for {due[column]}")
                self._done.tables[name][number][column] = block or 0

    def _blamed(self, layer: PagedLayer | StateLayer, member: Member, column: int) -> str:
        """The layer's builder, unless the table that it got was wrong from this column on."""
        due = member.tables[layer.group]
        is_right = member.gathered[layer.group][column : len(due)] == due[column:]
        return self._builders[layer.name] if is_right else f"{_TABLES}, after apply_staged_writes,"

    def _run_states(self, layer: StateLayer) -> None:
        states, metadata = self._cache.states[layer.name], self._inputs.metadata[layer.name]
        kernel = kernels.mamba2 if layer.mamba_type.name == "MAMBA2" else kernels.gdn
        inputs = list(zip(self._positions, self._tokens, strict=True))
        owners = {tuple(member.tokens): member.name for member in self._members}
        found: dict[tuple[str, type], tuple[Any, Any]] = {}
        for work in kernel(metadata):
            is_convolution = isinstance(work, Convolution)
            blocks = [work.block] if isinstance(work, Convolution) else [b for _, b in work.saved]
            owner = owners.get(tuple(work.tokens))
            if owner is None or (owner, type(work)) in found:
                for block in (block for block in blocks if block > 0 and work.tokens):
                    cause = f"lets a row of no request write block {block} in group {layer.group}"
                    is_spare = block in self._batch.spare
                    self._depart(
                        self._batch.call if is_spare else self._builders[layer.name], cause
                    )
                    self._pad(layer.group, block if block < self._cache.blocks else None)
            elif all(0 <= block < self._cache.blocks for block in blocks):
                run: Any = states.convolve if is_convolution else states.recur
                found[owner, type(work)] = work, run(work, inputs)
        for member in self._members:
            convolved, recurred = (found.get((member.name, k)) for k in (Convolution, Recurrence))
            if convolved and recurred:
                state = self._state(layer, member, *convolved, *recurred)
            else:
                cause = f"has no row in the pool for just the tokens of {member.name}"
                self._depart(self._builders[layer.name], cause)
                state = trace.State(layer.group)
            self._states[member.name].setdefault(layer.group, state)

    def _place(self, member: Member) -> str:
        """Builders go by the order of the rows, and by their tokens and drafts."""
        chunks = (each.expected for each in self._members)
        rows = (f"{len(chunk.tokens) - chunk.drafts}+{chunk.drafts}" for chunk in chunks)
        return f" (row {self._members.index(member)} of {' '.join(rows)})"

    def _state(
        self,
        layer: StateLayer,
        member: Member,
        convolution: Convolution,
        window: Any,
        recurrence: Recurrence,
        history: Any,
    ) -> trace.State:
        """A line has one block for a state, so one whose two parts do not match is discarded."""
        number, name, start = layer.group, member.name, self._positions[member.tokens[0]]
        read, builder = recurrence.read, self._builders[layer.name]
        saved = tuple((start + count, block) for count, block in recurrence.saved if block)
        due = next(state for state in member.expected.states if state.group == number)
        due_read, checkpoint = due.read if member.expected.start else None, convolution.checkpoint
        due_saved = tuple((length, block) for length, block in due.saved if block)
        if (read, saved) != (due_read, due_saved):
            self._depart(
                self._blamed(layer, member, 0),
                f"lets {name}, from token {start} in group {number}, {_told(read, saved)};"
                f" it should {_told(due_read, due_saved)}{self._place(member)}",
            )
        elif checkpoint and checkpoint[1] == convolution.block:
            cause = f"puts a checkpoint of {name} on its running state, in block {checkpoint[1]}"
            self._depart(builder, cause)
        elif history is not None and window != window_after(history):
            self._depart(
                builder,
                f"lets {name} read the convolution window {shown(window)} in block"
                f" {convolution.block} of {layer.name}, beside the state after"
                f" {len(history)} tokens",
            )
            self._done.before.append(trace.Zero((read or convolution.block,), op="discard"))
        else:
            windows = [
                *filter(None, [checkpoint]),
                (recurrence.saved[bool(checkpoint)][0], convolution.block),
            ]
            if windows != recurrence.saved[: len(windows)]:
                self._depart(builder, f"saves the two states of {name} in different blocks")
        return trace.State(number, read, saved, reads_first=not start and read is not None)


def _told(read: int | None, saved: tuple[tuple[int, int], ...]) -> str:
    """
    >>> _told(None, ((4, 2), (5, 7)))
    'start from zeros and save after 4 tokens in block 2, after 5 tokens in block 7'
    """
    saves = ", ".join(f"after {length} tokens in block {block}" for length, block in saved)
    return f"start from {'zeros' if read is None else f'block {read}'} and save {saves}"
