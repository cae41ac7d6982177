"""SGLang's own scheduler on a CPU, around a model that needs no weights.

The model stores each token as its own key, and a state's length as the state. It always samples
7, and every draft is right. It notes whatever else it finds in the cache.
"""

import json
import os
import tempfile
from array import array
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

os.environ["TRITON_INTERPRET"] = "1"

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers import io_struct as io
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput

SAMPLED = 7
SCAN = 64  # a prefill's kernel has the state after each so many tokens of its chunk
SIZES = {"hidden_size": 4, "head_dim": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
WINDOWED = LLAMA | {
    "num_hidden_layers": 2,
    "is_hybrid_swa": True,
    "hybrid_layer_pattern": [1, 0],
    "sliding_window": 32,
}
QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    **{f"linear_{size}": 1 for size in ("num_key_heads", "num_value_heads")},
    **{f"linear_{size}": 2 for size in ("key_head_dim", "value_head_dim")},
}
NO_DEVICE = {
    "distributed.bootstrap.init_parallel_runtime": None,
    "distributed.bootstrap.init_layer_runtime": None,
    "distributed.bootstrap.measure_pre_model_load_memory": 1.0,
    "mem_cache.kv_cache_configurator.get_available_gpu_memory": 1.0,
    "mem_cache.kv_cache_configurator.gc.collect": 0,
    "managers.scheduler.create_scheduler_watchdog": None,
    "managers.tp_worker.broadcast_pyobj": [0],
    "arg_groups.speculative_hook._disable_overlap_schedule_for_cpu": None,
    "arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer": True,
}


class Runner(ModelRunner):  # type: ignore[misc]
    def load_model(self) -> None:
        self.model, self.dtype = torch.nn.Identity(), torch.float32
        self.loader = self.load_config = SimpleNamespace(preloaded_weights_bytes=0)
        self.sliding_window_size = self.model_config.sliding_window_size
        self.prefill_aware_swa = False
        self.attn_backend = SimpleNamespace(update_mamba_state_after_mtp_verify=MagicMock())

    init_attention_backends = init_cuda_graphs = prewarm_sampling = MagicMock()


class Server(Scheduler):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any], **flags: Any) -> None:
        self.inbox: list[Any] = []
        self.unfinished: list[str] = []
        self.wrong: list[str] = []
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            Path(folder, "config.json").write_text(json.dumps(config | SIZES | {"vocab_size": 64}))
            for name, answer in NO_DEVICE.items():
                stack.enter_context(patch(f"sglang.srt.{name}", return_value=answer))
            stack.enter_context(patch("sglang.srt.model_executor.model_runner.ModelRunner", Runner))
            models = {config["architectures"][0]: torch.nn.Identity}
            stack.enter_context(patch.dict(ModelRegistry.models, models))
            flags = {"max_total_tokens": 512, "max_running_requests": 4, **flags}
            flags |= {"device": "cpu", "dtype": "float32", "attention_backend": "torch_native"}
            flags |= {"grammar_backend": "none", "skip_tokenizer_init": True}
            arguments = ServerArgs(model_path=folder, mem_fraction_static=0.9, **flags)
            context.reset_context()
            context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=0))
            group = MagicMock(world_size=1, rank=0, rank_in_group=0, cpu_group=None)
            names = ("world_group", "tp_group", "pp_group", "attn_tp_group", "attn_cp_group")
            context.get_parallel().override_permanently(**dict.fromkeys(names, group))
            super().__init__(arguments, SimpleNamespace(nccl_port=0))
        self._war_barrier_enabled, self.runner = False, self.tp_worker.model_runner
        self.model_worker.forward_batch_generation = self.forward
        self.request_receiver = MagicMock(recv_requests=self.receive, has_pending=lambda: False)

    def init_ipc_channels(self, port_args: Any) -> None:
        self.ipc_channels, self.load_snapshot_writer = MagicMock(), None
        self.ipc_channels.send_to_detokenizer.send_output = self.deliver
        self.recv_from_tokenizer = self.ipc_channels.send_metrics_from_scheduler = None

    def maybe_init_draft_worker(self) -> None:
        self.draft_worker = self.external_corpus_manager = None
        if self.spec_algorithm.is_ngram():
            members = {"draft_worker": None, "target_worker": self.tp_worker}
            self.draft_worker = type("Drafter", (BaseSpecWorker,), members)()

    def open(self, session: str) -> None:
        self.inbox.append(
            io.OpenSessionReqInput(capacity_of_str_len=0, session_id=session, streaming=True)
        )

    def send(self, rid: str, prompt: list[int], new: int, session: str = "", **more: Any) -> None:
        self.unfinished.append(rid)
        sampling = SamplingParams(max_new_tokens=new, temperature=0, ignore_eos=True)
        sampling.normalize(None)
        more |= {"session_params": io.SessionParams(id=session) if session else None}
        more |= dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids"))
        more |= {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0}
        more |= {"token_ids_logprob": None, "stream": False, "sampling_params": sampling}
        self.inbox.append(
            io.TokenizedGenerateReqInput(rid=rid, input_ids=array("q", prompt), **more)
        )

    def abort(self, rid: str) -> None:
        self.inbox.append(io.AbortReq(rid=rid))

    def run(self, turns: int = 50) -> None:
        overlaps = context.get_schedule().launches_before_result
        for _ in range(turns):
            self.gracefully_exit = False
            try:
                with patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
                    self.event_loop_overlap() if overlaps else self.event_loop_normal()
            except (RuntimeError, TypeError, KeyError) as error:
                self.wrong.append(f"the scheduler crashes with {error!r}")
                return

    def faults(self) -> list[str]:
        return [*self.wrong, *(f"{rid} never finishes" for rid in self.unfinished)]

    def receive(self, **_: Any) -> list[Any]:
        received, self.inbox, self.gracefully_exit = self.inbox, [], True
        return received

    def deliver(self, output: Any) -> None:
        for rid, reason in zip(output.rids, output.finished_reasons, strict=True):
            if reason:
                self.unfinished.remove(rid)

    def forward(self, batch: Any, on_publish: Any = None, **_: Any) -> Any:
        width, lengths = context.get_spec().speculative_num_draft_tokens, batch.seq_lens
        verifies = width and batch.forward_mode.is_decode()
        self.runner._maybe_execute_deferred_mamba_cow_and_clear(batch)
        ends = lengths + width if verifies else lengths
        starts = batch.prefix_lens if batch.forward_mode.is_extend() else ends - (width or 1)
        for req, start, end in zip(batch.reqs, map(int, starts), ends.tolist(), strict=True):
            self.layers(req, start, end)
        counts = torch.full_like(lengths, width if verifies else 1)
        if batch.req_to_token_pool.holds_state_slots:
            self.track(batch, counts if verifies else None)
        tokens = torch.full((int(counts.sum()),), SAMPLED)
        result = GenerationBatchResult(LogitsProcessorOutput(None), next_token_ids=tokens)
        if width:
            result.new_seq_lens, result.accept_lens = ends, counts if verifies else None
            result.speculative_num_draft_tokens = width
            kept = torch.full((len(ends) * width,), SAMPLED)
            result.next_draft_input = NgramVerifyInput(
                draft_token_num=width, new_seq_lens=ends, accept_tokens=kept, accept_lens=counts
            )
            if on_publish:
                on_publish(ends)
        return result

    def layers(self, req: Any, start: int, end: int) -> None:
        text = [*req.origin_input_ids, *[SAMPLED] * end][:end]
        slots = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :end].long()
        keys = self.runner.token_to_kv_pool.get_key_buffer(self.model_config.num_hidden_layers - 1)
        keys[slots[start:], 0, 0] = torch.tensor(text[start:], dtype=keys.dtype)
        if (found := keys[slots, 0, 0].int().tolist()) != text:
            self.wrong.append(f"{req.rid} attends to {found}, for the tokens {text}")
        if req.kv.holds_mamba:
            if (length := int(self.states()[req.kv.mamba_pool_idx])) != start:
                self.wrong.append(f"{req.rid} goes on from {start} with the state at {length}")
            self.states()[req.kv.mamba_pool_idx] = end

    def track(self, batch: Any, accepted: Any) -> None:
        """Saves the states that SGLang asks for. No plain decode here is long enough for one."""
        if accepted is None and batch.mamba_track_mask is not None:
            for row in batch.mamba_track_mask.nonzero().flatten().tolist():
                start = batch.prefix_lens[row]
                length = start + (batch.mamba_track_seqlens[row] - start) // SCAN * SCAN
                self.states()[batch.mamba_track_indices[row]] = length
        elif accepted is not None:
            width = int(accepted[0])
            spec_utils.prepare_mamba_track_for_verify(batch)
            index = torch.arange(len(accepted) * width).view(-1, width)
            spec_utils.commit_mamba_states_after_verify(
                self.tp_worker, batch, accepted, index, width
            )
            asked = self.runner.attn_backend.update_mamba_state_after_mtp_verify.call_args.kwargs
            for row, step in enumerate(asked["mamba_steps_to_track"].tolist()):
                if step >= 0:
                    self.states()[asked["mamba_track_indices"][row]] = (
                        batch.seq_lens[row] + step + 1
                    )

    def states(self) -> Any:
        return self.token_to_kv_pool_allocator.state.pool.mamba_cache.temporal[0, :, 0, 0, 0]


def compare(control: list[str], trial: list[str]) -> int:
    """The exit status."""
    assert not control, f"the control fails too: {control[0]}"
    print(f"FAULT: {trial[0]}" if trial else "no fault")
    return int(bool(trial))
