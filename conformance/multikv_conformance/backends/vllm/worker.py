"""A stand-in for vLLM's model runner: it does what a `SchedulerOutput` asks, as lines of a trace.

Its tables only grow, and it counts a request's tokens itself, as the V2 model runner does. It is
far faster than the real one, in `model_runner`, which is compared with it.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

from multikv_contract import Options, Submit, Turn, trace

_WRONG = 2**20  # added to a token to make a draft that is rejected


@dataclass
class Row:
    """One request. Its state is `accepted` columns after `column`, one for each accepted draft."""

    turn: Turn
    tokens: list[int]
    prefill: int
    length: int
    tables: list[list[int]]
    column: int
    accepted: int = 0
    drafted: bool = False

    def sampled(self, start: int, count: int) -> list[int]:
        """What the model gives. A step in flight may run past the request's end."""
        first = max(0, start - len(self.turn.prompt))
        return [*self.turn.output[first : first + count], *[0] * count][:count]


@dataclass
class Pass:
    """One step's lines, and for each request its tables and the tokens that it samples.

    `updates` come before a connector's loads, and `before` after them.
    """

    updates: list[trace.Record] = field(default_factory=list)
    before: list[trace.Record] = field(default_factory=list)
    chunks: list[trace.Chunk] = field(default_factory=list)
    after: list[trace.Record] = field(default_factory=list)
    padding: list[tuple[int, int]] = field(default_factory=list)
    tables: dict[str, list[list[int]]] = field(default_factory=dict)
    sampled: dict[str, list[int]] = field(default_factory=dict)


class Worker:
    def __init__(self, vllm: Any, config: Any, header: trace.Header, options: Options) -> None:
        self._vllm, self._config, self._options = vllm, config, options
        self._states = [n for n, group in enumerate(header.groups) if group.keep == "state"]
        self._size: int = config.cache_config.mamba_block_size or 1
        self._takes = inspect.signature(vllm.compute_mamba_prefill_checkpoints).parameters
        self._turns: dict[str, Turn] = {}
        self.rows: dict[str, Row] = {}

    def update(self, output: Any, submitted: dict[str, Submit]) -> list[trace.Record]:
        """Takes in new requests and new blocks. Returns a line for each prompt that has grown."""
        for name in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
            self.rows.pop(name, None)
        lines: list[trace.Record] = []
        for new in output.scheduled_new_reqs:
            given, start = submitted[new.req_id], new.num_computed_tokens
            turns = given.answers()
            turn = next((t for t in turns if len(t.prompt) == len(new.prompt_token_ids)), turns[0])
            tokens = list(new.prefill_token_ids)
            if new.prompt_embeds is not None:  # vLLM blanks the tokens that embeddings replace
                tokens[: len(given.prompt)] = given.prompt
            if self._turns.get(new.req_id, turns[0]) != turn:
                self._turns[new.req_id] = turn
                identity = given.adapter, given.salt, given.media, given.max_hit
                lines.append(trace.Request(new.req_id, turn.prompt, *identity))
            tables = [list(table) for table in new.block_ids]
            self.rows[new.req_id] = Row(
                turn, tokens, len(tokens), start, tables, self._column(start)
            )
        cached, runs_ahead = (
            output.scheduled_cached_reqs,
            self._config.scheduler_config.async_scheduling,
        )
        for name, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            row = self.rows[name]
            row.length = min(row.length, computed) if runs_ahead else computed
            for table, more in zip(row.tables, blocks or (), strict=False):
                table += more
        return lines

    def run(self, output: Any, accept: tuple[int, ...]) -> Pass:
        done = Pass()
        if output.new_block_ids_to_zero:
            done.updates.append(trace.Zero(tuple(output.new_block_ids_to_zero)))
        done.updates += [trace.Copy(*pair) for pair in output.kv_cache_block_copies or ()]
        for place, (name, count) in enumerate(output.num_scheduled_tokens.items()):
            row, drafts = self.rows[name], len(output.scheduled_spec_decode_tokens.get(name, ()))
            start, certain = row.length, row.length + count - drafts
            right = min(accept[place % len(accept)], drafts) if accept and row.drafted else 0
            coming = row.sampled(certain, drafts + 1)
            guesses = coming[:right] + [token + _WRONG for token in coming[right:drafts]]
            tokens = (*row.tokens[start:certain], *[_WRONG] * count)[: count - drafts]
            states = self._move_states(row, start, certain, start + count, right, done)
            room = max(0, self._options.max_len - start - count)
            lookahead = min(self._config.num_lookahead_tokens, room)
            done.chunks.append(
                trace.Chunk(name, start, (*tokens, *guesses), drafts, (), (), states, lookahead)
            )
            done.after += [trace.Rollback(name, drafts - right)] if drafts else []
            row.length, row.drafted = certain + right, certain >= row.prefill
            done.tables[name] = row.tables
            done.sampled[name] = coming[: right + 1] if row.drafted else []
            if row.drafted:  # after a failed load it samples a token again
                row.tokens[certain:] = done.sampled[name]
        return done

    def state_blocks(
        self, tables: tuple[list[int], ...], length: int
    ) -> tuple[tuple[int, int], ...]:
        """In each group of states, the block of the state after `length` tokens."""
        return tuple((group, tables[group][self._column(length)]) for group in self._states)

    def _column(self, length: int) -> int:
        return (length - 1) // self._size

    def _move_states(
        self, row: Row, start: int, certain: int, end: int, right: int, done: Pass
    ) -> tuple[trace.State, ...]:
        """Before a pass the state is copied to the column of its last token.

        The columns after it receive the drafts' states. Afterwards, an accepted state that ends a
        block is copied to that block's column.
        """
        if not self._states:
            return ()
        old, column, size = row.column, self._column(end), self._size
        moves = old not in (-1, column)
        saved = self._checkpoint(start, end) if certain == end else []
        saved += [(certain + n, column + n) for n in range(end - certain + 1)]
        edge = (certain + right) // size * size
        ends_block = self._options.prefix_caching and edge >= certain
        source, target, states = column + edge - certain, edge // size - 1, []
        for group in self._states:
            table = [*row.tables[group], *[0] * (column + end - certain + 1)]  # the rest is null
            if moves:
                done.before.append(trace.Copy(table[old + row.accepted], table[column]))
            read = table[column + (0 if moves else row.accepted)]
            states.append(trace.State(group, read, tuple((n, table[c]) for n, c in saved)))
            if ends_block and source != target:
                done.after.append(trace.Copy(table[source], table[target], late=True))
        row.column, row.accepted = column, 0 if ends_block and target == column else right
        return tuple(states)

    def _checkpoint(self, start: int, end: int) -> list[tuple[int, int]]:
        """The length and column of a state that a prefill saves on its way, by vLLM's own rule."""
        if not (self._options.checkpoint_blocks and self._options.prefix_caching):
            return []
        cache = self._config.cache_config
        known = {
            "hash_block_size": cache.hash_block_size,
            "mamba_block_size": self._size,
            "checkpoint_alignment": 1,
            "cache_hit_alignment_tokens": cache.cache_hit_alignment_tokens,
            "num_hash_lookahead_tokens": self._config.num_hash_lookahead_tokens,
            "drop_eagle_block": False,
        }
        fields = {name: value for name, value in known.items() if name in self._takes}
        [offset], [column] = self._vllm.compute_mamba_prefill_checkpoints(
            [end], [end - start], **fields
        )
        return [(start + offset, column)] if offset else []
