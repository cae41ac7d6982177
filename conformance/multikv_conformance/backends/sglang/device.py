"""What stands for a GPU while SGLang's loop turns.

Its Triton kernels would take most of the time in the interpreter, so they run only when asked for.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.managers import overlap_utils, scheduler
from sglang.srt.mem_cache import allocation, l2_transfer
from sglang.srt.mem_cache.pool_host import mamba, mha

from multikv_conformance.backends.sglang.host import Copies, Event
from multikv_contract.workload import Setting


def patches(settings: Mapping[str, Setting]) -> list[Any]:
    found: list[Any] = [patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)]
    if every := settings.get("SGLANG_TEST_RETRACT_INTERVAL"):  # which it reads as it is imported
        found.append(patch.multiple(scheduler, TEST_RETRACT=True, TEST_RETRACT_INTERVAL=every))
    if not settings.get("triton"):
        found.append(patch.object(allocation, "assign_req_to_token_pool_func", _assign))
        found.append(patch.object(overlap_utils, "gather_spec_extras", _gather))
    return found


def host_patches(copies: Copies, transfers: Any) -> list[Any]:
    """`transfers` is SGLang's engine for them. A stream that waits for copies ends them."""
    writers = (transfers.device_to_host_stream, transfers.fenced_device_to_host_stream)

    def wait_stream(waiting: object, stream: object) -> None:
        if stream in writers and waiting not in writers:
            copies.finish()

    def wait_event(waiting: object, event: object) -> None:
        if isinstance(event, Event):
            event.wait()

    kernels: dict[str, Any] = {
        "transfer_kv_all_layer_direct_lf_pf": copies.to_host,
        "transfer_kv_per_layer_direct_pf_lf": copies.to_device,
    }
    device = SimpleNamespace(**vars(torch.cpu) | {"Event": copies.event})
    return [
        *(patch.multiple(module, create=True, **kernels) for module in (mha, mamba)),
        patch.object(l2_transfer, "device_module", device),
        patch.multiple(torch.cpu.Stream, wait_stream=wait_stream, wait_event=wait_event),
    ]


def _assign(rows: Any, table: Any, starts: Any, ends: Any, slots: Any, _: int) -> None:
    parts = slots.split((ends - starts).tolist())
    for row, start, part in zip(rows.tolist(), starts.tolist(), parts, strict=True):
        table[row, start : start + len(part)] = part


def _gather(rows: Any, *buffers: Any) -> list[Any]:
    return [None if buffer is None else buffer[rows] for buffer in buffers]
