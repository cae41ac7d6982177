"""SGLang's own `Scheduler`, started as its process starts it, with no socket and no device."""

import atexit
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from sglang.srt.environ import envs
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import (
    SpawnRanks,
    get_parallel,
    get_schedule,
    publish,
    reset_context,
)
from sglang.srt.server_args import ServerArgs

from multikv_conformance.backends.sglang import device
from multikv_conformance.backends.sglang.drafter import Drafter
from multikv_conformance.backends.sglang.host import Copies
from multikv_conformance.backends.sglang.model import Runner, model_path
from multikv_conformance.backends.sglang.settings import Launch

_FLAGS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "random_seed": 0,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "page_first_direct",
    "mem_fraction_static": 0.9,
    "speculative_ngram_max_bfs_breadth": 1,
}
_GROUPS = ("world", "tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_tp", "moe_dp")
_ALONE = SimpleNamespace(
    world_size=1,
    rank=0,
    rank_in_group=0,
    first_rank=0,
    ranks=[0],
    cpu_group=None,
    device_group=None,
    is_first_rank=True,
    is_last_rank=True,
)
_GIGABYTES = 1.0
_GPU = SimpleNamespace(capabilities=SimpleNamespace(supports_triton=True))


def _nothing(*_: object, **__: object) -> None:
    pass


# What is replaced while it starts, by its path under sglang.srt.
_WHILE_STARTING: dict[str, Any] = {
    "distributed.bootstrap.init_parallel_runtime": _nothing,
    "distributed.bootstrap.init_layer_runtime": _nothing,
    "distributed.bootstrap.measure_pre_model_load_memory": lambda **_: _GIGABYTES,
    "mem_cache.kv_cache_configurator.get_available_gpu_memory": lambda *_, **__: _GIGABYTES,
    "mem_cache.kv_cache_configurator.gc": SimpleNamespace(collect=_nothing),
    "mem_cache.memory_pool.copy_all_layer_kv_cache_func": _nothing,  # a warm-up
    "managers.scheduler.get_available_gpu_memory": lambda *_, **__: _GIGABYTES,
    "managers.scheduler.create_scheduler_watchdog": _nothing,
    "managers.scheduler.set_random_seed": _nothing,
    "managers.tp_worker.set_random_seed": _nothing,
    "managers.tp_worker.broadcast_pyobj": lambda data, *_, **__: data,
    "mem_cache.pool_host.common._cuda_host_register": _nothing,
    "mem_cache.pool_host.base.host_memory_preflight": lambda *_, **__: (0, 0),
    "mem_cache.pool_host.mamba.host_memory_preflight": lambda *_, **__: (0, 0),
    "model_executor.model_runner.ModelRunner": Runner,
    "arg_groups.speculative_hook._disable_overlap_schedule_for_cpu": _nothing,
    "arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer": lambda: True,
}


class Server(Scheduler):  # type: ignore[misc]
    """`inbox` and `outbox` are in the place of its sockets. The callbacks only watch."""

    before_step: Callable[[Any], None]
    before_result: Callable[[], None]

    def __init__(self, launch: Launch) -> None:
        self.inbox: list[Any] = []
        self.outbox: list[Any] = []
        self.rests = False
        for name, value in launch.environment.items():
            getattr(envs, name).clear() if value is None else getattr(envs, name).set(value)
        reset_context()
        with _starting(launch):
            path = model_path(launch.shape)
            drafter = {"speculative_draft_model_path": path}
            is_eagle = launch.flags.get("speculative_algorithm") == "EAGLE"
            flags = _FLAGS | (drafter if is_eagle else {}) | dict(launch.flags)
            arguments = ServerArgs(model_path=path, **flags)
            publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
            get_parallel().override_permanently(**{f"{name}_group": _ALONE for name in _GROUPS})
            super().__init__(arguments, SimpleNamespace(nccl_port=0))
        self._war_barrier_enabled = False
        self._patches = device.patches(launch.settings)
        self._copies = Copies(int(launch.settings.get("host_delay", 2)))
        if self.enable_hierarchical_cache:
            self.tree_cache.load_back_threshold = 1  # scaled to these requests
            atexit.unregister(self.tree_cache.shutdown)
            transfers = self.tree_cache.cache_controller.l2_transfer_engine
            self._patches += device.host_patches(self._copies, transfers)
        self.overlaps: bool = get_schedule().launches_before_result

    def turn(self) -> None:
        """Once round its event loop."""
        if self.rests and not self.inbox:
            return
        self.gracefully_exit = self.rests = False
        self._copies.now += 1
        self.session_controller._last_reap_time = -math.inf  # it ends a deferred close by the clock
        with ExitStack() as stack:
            for each in self._patches:
                stack.enter_context(each)
            self.event_loop_overlap() if self.overlaps else self.event_loop_normal()

    def recv_requests(self, local_reqs: Any = None) -> list[Any]:
        received, self.inbox, self.gracefully_exit = self.inbox, [], True
        return received

    def on_idle(self) -> None:
        """SGLang checks its pools and its tree here."""
        super().on_idle()
        self.rests = self.is_fully_idle()

    def init_ipc_channels(self, port_args: Any) -> None:
        sender = SimpleNamespace(send_output=lambda output, *_: self.outbox.append(output))
        self.ipc_channels = SimpleNamespace(
            send_to_tokenizer=sender, send_to_detokenizer=sender, send_metrics_from_scheduler=None
        )
        self.load_snapshot_writer = self.recv_from_tokenizer = None

    def init_request_receiver(self) -> None:
        self.request_receiver = SimpleNamespace(
            recv_requests=self.recv_requests, wait_for_progress=_nothing, has_pending=lambda: False
        )

    def maybe_init_draft_worker(self) -> None:
        self.draft_worker = None if self.spec_algorithm.is_none() else Drafter(self.tp_worker)
        self.external_corpus_manager = None

    def run_batch(self, batch: Any, *more: Any, **named: Any) -> Any:
        self.before_step(batch)
        return super().run_batch(batch, *more, **named)

    def process_batch_result(self, batch: Any, result: Any) -> None:
        self.before_result()
        super().process_batch_result(batch, result)


@contextmanager
def _starting(launch: Launch) -> Iterator[None]:
    with ExitStack() as stack:
        for path, replacement in _WHILE_STARTING.items():
            stack.enter_context(patch(f"sglang.srt.{path}", replacement))
        if "causal_media" in launch.settings:  # a property of some of its models
            path = "sglang.srt.mem_cache.kv_cache_builder._enable_media_prefix_tree"
            stack.enter_context(patch(path, lambda _, __, disabled: not disabled))
        if launch.settings.get("triton"):
            stack.enter_context(
                patch("sglang.srt.mem_cache.allocator.paged.current_platform", _GPU)
            )
        yield
