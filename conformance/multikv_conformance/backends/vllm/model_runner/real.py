"""The real model runner behind the scheduler: what it does, as lines of a trace."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from multikv_conformance.backends.vllm.model_runner import fitting
from multikv_conformance.backends.vllm.model_runner.cache import Cache
from multikv_conformance.backends.vllm.model_runner.model import Inputs, Model, layers_of, layout_of
from multikv_conformance.backends.vllm.model_runner.passes import Batch, Member, Reading
from multikv_conformance.backends.vllm.model_runner.start import stand_ins, started
from multikv_conformance.backends.vllm.worker import Pass
from multikv_contract import Options, trace
from multikv_optimized.kernels.gpu.checker import Checker

_RUNNER = "GPUModelRunner"
_ZERO, _COPY = "KVBlockZeroer.zero_block_ids", "copy_kv_cache_blocks_inplace"
_BEFORE = "precopy_mamba_align_fused_kernel, in preprocess_state,"
_AFTER = "postprocess_mamba_fused_kernel, in postprocess_state,"


class RealRunner:
    """Each step is given as the stand-in ran it, and `departures` gets whatever differs."""

    def __init__(
        self,
        scheduler: Any,
        header: trace.Header,
        options: Options,
        settings: dict[str, Any],
        departures: list[str],
    ) -> None:
        self._scheduler, self._groups, self._settings = scheduler, header.groups, settings
        self._departures, self._steps, self._during = departures, 0, "start-up"
        self._done, self._expected, self._batch = Pass(), Pass(), Batch([], set())
        self._loads: list[trace.Record] = []
        self._call = _RUNNER  # to which a change in the cache is put down
        scheduled = scheduler.kv_cache_config.kv_cache_groups
        # Layers overlay each other, so vLLM zeroes and copies some bytes twice.
        self._checker, made = Checker(stores_may_overlap=True), dict[int, torch.Tensor]()
        with stand_ins(settings, made):
            layers = layers_of(header.groups, scheduled, options, settings)
            layout = layout_of(settings["kv_layout"], header.groups)
            self._runner = runner = started(
                scheduler.vllm_config, layout, settings["graphs"], Model(self._forward), layers
            )
            self._cache = Cache(runner, layers, settings["conv_layout"] == "DS", self._depart)
            self._builders = {
                name: f"{type(group.get_metadata_builder()).__name__}.build"
                for groups in runner.attn_groups
                for group in groups
                for name in group.layer_names
            }
            self._checker.confine(made.values())
            with self._checker.watching():
                runner.capture_model()
        self._watch(runner, "update_requests", _COPY, self._updated)
        self._watch(runner, "prepare_attn", _RUNNER, self._gathered)
        self._watch(runner, "prepare_dummy_attn", _RUNNER, self._emptied)
        self._watch(runner.model_state, "preprocess_state", _BEFORE)
        self._watch(runner.model_state, "postprocess_state", _AFTER)
        if runner.kv_block_zeroer:
            self._watch(runner.kv_block_zeroer, "zero_block_ids", _ZERO)

    def run(self, output: Any, expected: Pass, loads: list[trace.Record]) -> Pass:
        """Every third step may be followed by a dummy batch, as on an idle data-parallel rank."""
        runner, done, self._steps = self._runner, Pass(), self._steps + 1
        self._during = f"step {self._steps}"
        self._done, self._expected, self._loads = done, expected, loads
        runner.sampler.coming = expected.sampled
        with fitting(), self._checker.watching(), stand_ins(self._settings):
            runner.execute_model(output)
            if expected.chunks:
                result = runner.sample_tokens(None).get_output()
                done.sampled = dict(zip(result.req_ids, result.sampled_token_ids, strict=True))
            if done.sampled != expected.sampled:
                cause = f"returns {done.sampled}, for {expected.sampled}"
                self._depart(f"{_RUNNER}.sample_tokens", cause)
            self._compare(_AFTER, done.after, expected.after)
            if self._settings["dummy_batches"] and self._steps % 3 == 2:
                self._during = f"the dummy batch after step {self._steps}"
                runner._dummy_run(runner.decode_query_len, uniform_decode=True, num_active_loras=0)
            self._note_moves()
        done.after[:0] = [line for line in expected.after if isinstance(line, trace.Rollback)]
        return done

    def _watch(
        self, owner: Any, method: str, call: str, then: Callable[..., None] | None = None
    ) -> None:
        """`then` gets the method's result and its arguments."""
        real = getattr(owner, method)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            self._note_moves()
            outer, self._call = self._call, call
            result = real(*arguments, **keywords)
            self._note_moves()
            self._call = outer
            if then:
                then(result, *arguments, *keywords.values())
            return result

        setattr(owner, method, watched)

    def _note_moves(self) -> None:
        call, done, late = self._call, self._done, bool(self._done.chunks)
        lines = list(self._cache.lines(call, of_states=call in (_BEFORE, _AFTER), late=late))
        if lines and call == _RUNNER:
            self._depart(call, "changes the cache outside its zeroing and its copies")
        (done.after if late else done.updates if call in (_ZERO, _COPY) else done.before).extend(
            lines
        )

    def _updated(self, *_: object) -> None:
        """Then come a connector's loads, and the drafts that the workload wants."""
        for call, kind in (_ZERO, trace.Zero), (_COPY, trace.Copy):
            both = self._done.updates, self._expected.updates
            self._compare(call, *([e for e in lines if isinstance(e, kind)] for lines in both))
        copied: set[int] = set()
        for line in self._done.updates:
            if isinstance(line, trace.Copy):
                copied.add(line.target)
            elif isinstance(line, trace.Zero) and copied & {*line.blocks}:
                cause = f"zeroes block {line.blocks[0]} after its copy"
                self._depart(f"{_RUNNER}.update_requests", cause)
        for load in (line for line in self._loads if isinstance(line, trace.Load)):
            tokens = self._scheduler.requests[load.request].all_token_ids[: load.end]
            for layer in self._cache.layers:
                if block := dict(load.states).get(layer.group):
                    self._cache.states[layer.name].load(block, tokens)
        requests = self._runner.req_states
        for chunk in (chunk for chunk in self._expected.chunks if chunk.drafts):
            row = requests.draft_tokens[requests.req_id_to_index[chunk.request]]
            row[: chunk.drafts] = torch.tensor(chunk.tokens[-chunk.drafts :])

    def _gathered(self, result: Any, batch: Any, *_: object) -> None:
        tables = [table.tolist() for table in result[0]]
        chunks = {chunk.request: chunk for chunk in self._expected.chunks}
        spans = pairwise(batch.query_start_loc_np.tolist())
        members = [
            Member(
                range(*span),
                chunks[name],
                [table[row] for table in tables],
                self._expected.tables[name],
                self._scheduler.kv_cache_manager.get_block_ids(name),
                self._scheduler.requests[name].prompt_embeds is not None,
            )
            for row, (name, span) in enumerate(zip(batch.req_ids, spans, strict=False))
        ]
        spare = {block for table in tables for row in table[len(members) :] for block in row}
        self._batch = Batch(members, spare)

    def _emptied(self, result: Any, *_: object) -> None:
        spare = {block for table in result[0] for block in table.flatten().tolist()}
        self._batch = Batch([], spare, "BlockTables.get_dummy_block_tables")

    def _forward(self, inputs: Inputs) -> None:
        self._note_moves()
        if self._batch.members:
            self._compare(_BEFORE, self._done.before, self._expected.before)
        given = self._cache, self._groups, self._builders, self._depart
        Reading(*given, inputs, self._batch, self._done).run()

    def _compare(self, call: str, got: Sequence[trace.Record], due: Sequence[trace.Record]) -> None:
        done, wanted = _effects(got), _effects(due)
        for effect in sorted(done - wanted):
            self._depart(call, f"should not {effect}")
        for effect in sorted(wanted - done):
            self._depart(call, f"fails to {effect}")

    def _depart(self, call: str, what: str) -> None:
        if (
            line := f"{self._during}, the real model runner: {call} {what}"
        ) not in self._departures:
            self._departures.append(line)


def _effects(lines: Sequence[trace.Record]) -> set[str]:
    """
    >>> sorted(_effects([trace.Zero((0, 3)), trace.Copy(1, 2), trace.Copy(4, 4)]))
    ['copy block 1 to block 2', 'zero block 3']
    """
    zeros = (line for line in lines if isinstance(line, trace.Zero) and line.op == "zero")
    zeroed = (block for line in zeros for block in line.blocks)
    copies = (line for line in lines if isinstance(line, trace.Copy))
    return {f"zero block {block}" for block in zeroed if block} | {
        f"copy block {copy.source} to block {copy.target}"
        for copy in copies
        if copy.target not in (0, copy.source)
    }
