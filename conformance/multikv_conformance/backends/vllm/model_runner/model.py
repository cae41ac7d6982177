"""The stand-in model: layers with real attention backends and real caches, and no arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import gcd, lcm
from typing import Any

import torch

from multikv_conformance.backends.vllm.device import find
from multikv_conformance.backends.vllm.model_runner.gpu import Graph
from multikv_conformance.backends.vllm.model_runner.states import WINDOW
from multikv_contract import Options, trace

_INTERFACE, _MAMBA = "vllm.v1.kv_cache_interface", "vllm.model_executor.layers.mamba"
_LayerBase = find("vllm.model_executor.layers.attention_layer_base:AttentionLayerBase")
_MambaBase = find(f"{_MAMBA}.abstract:MambaBase")
_MambaKinds = find("vllm.v1.attention.backends.registry:MambaAttentionBackendEnum")
_AttentionSpec, _MambaSpec = find(f"{_INTERFACE}:AttentionSpec"), find(f"{_INTERFACE}:MambaSpec")
_LayerConfig, _Layout = (
    find(f"{_INTERFACE}:KVCacheLayerConfig"),
    find(f"{_INTERFACE}:KVCacheLayout"),
)
_COPIES = tuple(find(f"{_MAMBA}.mamba_utils:get_{kind}_copy_spec") for kind in ("conv", "temporal"))
_Compiled = find("vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper")
_forward_context = find("vllm.forward_context:get_forward_context")

# Odd sizes, so that no two dimensions can be confused and a copy has unaligned ends.
_CHANNELS, _RECURRENT = 10, (1, 1, 5)
_LAYERS, _MOST_ROWS = 2, 16


class PagedLayer(_LayerBase):  # type: ignore[misc, valid-type]
    num_heads = 2

    def __init__(self, name: str, group: int, config: Any, backend: Any) -> None:
        self.name, self.group, self.config, self._backend = name, group, config, backend

    def get_attn_backend(self) -> Any:
        return self._backend

    def get_kv_cache_config(self, _: Any) -> Any:
        return self.config


class StateLayer(_MambaBase):  # type: ignore[misc, valid-type]
    """vLLM's own base class binds its states and finds its backend."""

    def __init__(self, name: str, group: int, config: Any, checkpoints: bool) -> None:
        self.name, self.group, self.config, self._checkpoints = name, group, config, checkpoints

    @property
    def mamba_type(self) -> Any:
        return self.config.spec.mamba_type

    def get_state_shape(self) -> Any:
        return self.config.spec.shapes

    def get_state_dtype(self) -> Any:
        return self.config.spec.dtypes

    def get_cache_checkpoint_alignment(self) -> int | None:
        return 1 if self._checkpoints else None

    def get_kv_cache_config(self, _: Any) -> Any:
        return self.config


@dataclass
class Inputs:
    """What a pass is given. The last two are by layer."""

    tokens: torch.Tensor
    positions: torch.Tensor
    metadata: dict[str, Any]
    slots: dict[str, torch.Tensor]


class Model(torch.nn.Module):
    """It counts as compiled, so that vLLM pads for piecewise graphs."""

    def __init__(self, run: Callable[[Inputs], None]) -> None:
        super().__init__()
        self._run = run
        self.compiled = _CompiledPart()

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, **_: Any) -> torch.Tensor:
        context = _forward_context()
        inputs = Inputs(input_ids, positions, context.attn_metadata, context.slot_mapping)
        Graph.launch(partial(self._run, inputs))
        return positions[:, None].float()

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def get_mamba_state_copy_funcs(self, kinds: Any) -> dict[Any, Any]:
        return dict.fromkeys(kinds, _COPIES)


class _CompiledPart(torch.nn.Module, _Compiled):  # type: ignore[misc, valid-type]
    do_not_compile = False


def layout_of(wanted: str, groups: tuple[trace.Group, ...]) -> Any:
    """vLLM puts heads outside blocks or layers only where all pages have one shape."""
    alike = len({g.block_tokens for g in groups}) == 1 and all(g.keep != "state" for g in groups)
    return _Layout[wanted if alike else {"LHBNC": "LBHNC", "BHLNC": "BLHNC"}.get(wanted, wanted)]


def layers_of(
    groups: tuple[trace.Group, ...],
    scheduled: list[Any],
    options: Options,
    settings: dict[str, Any],
) -> list[PagedLayer | StateLayer]:
    """Two for each of the scheduler's groups. Only a block-major layout takes unequal pages."""
    layout = layout_of(settings["kv_layout"], groups)
    window = WINDOW + options.draft_tokens, _CHANNELS
    shapes = window[::-1] if settings["conv_layout"] == "DS" else window, _RECURRENT
    state = partial(
        _MambaSpec,
        shapes=shapes,
        dtypes=(torch.bfloat16, torch.float32),
        mamba_type=_MambaKinds["MAMBA2" if settings["state_builder"] == "mamba2" else "GDN_ATTN"],
    )
    page = 16 * lcm(*(_rows(group) for group in groups if group.keep != "state"))
    page *= -(-state(block_size=1).page_size_bytes // page)
    pads = settings["padded_pages"] and layout.is_block_compact
    mixed = layout.is_block_outermost and layout.is_block_compact
    layers: list[PagedLayer | StateLayer] = []
    for number, (group, its) in enumerate(zip(groups, scheduled, strict=True)):
        size, padded = group.block_tokens, page + 32 if pads else None
        for place in range(_LAYERS):
            name = f"layers.{len(layers)}.{group.keep}"
            if group.keep == "state":
                spec = state(block_size=size, page_size_padded=padded or (None if mixed else page))
                config = _LayerConfig(its.manager_config, spec)
                layers.append(StateLayer(name, number, config, options.checkpoint_blocks > 0))
                continue
            splits = settings["split_blocks"] and group.keep != "ring" and _rows(group) == size
            splits &= layout.is_block_compact and size % (4 if mixed else 2) == 0
            splits &= not mixed or place > 0
            # In a packed block vLLM splits only a compressed cache with one head.
            heads, rows = (1, size // 2) if mixed and splits else (2, _rows(group))
            dtype = its.distinct_specs[0].dtype
            spec = _AttentionSpec(
                block_size=size,
                num_kv_heads=heads,
                head_size=page // (2 * _rows(group) * 2 * dtype.itemsize),
                dtype=dtype,
                tokens_per_state=size // rows,
                page_size_padded=None if mixed and place else padded,
            )
            chunk = group.span if group.keep == "chunk" else None
            backend = _backend(size // 2 if splits else None, chunk)
            layers.append(PagedLayer(name, number, _LayerConfig(its.manager_config, spec), backend))
    return layers


def _rows(group: trace.Group) -> int:
    """A long block is compressed, to keep its page small."""
    size = group.block_tokens
    return size if size <= _MOST_ROWS else gcd(size, _MOST_ROWS)


@cache
def _backend(kernel_block: int | None, chunk: int | None) -> Any:
    """The Triton backend, for blocks of any size or for kernel blocks of one."""
    triton = find("vllm.v1.attention.backends.triton_attn:TritonAttentionBackend")
    sizes = [kernel_block or find("vllm.v1.attention.backend:MultipleOf")(1)]
    members = {"get_supported_kernel_block_sizes": staticmethod(lambda *_, **__: sizes)}
    backend = type(f"Triton{kernel_block or ''}", (triton,), members)
    local = "vllm.model_executor.layers.attention.chunked_local_attention"
    return (
        find(f"{local}:create_chunked_local_attention_backend")(backend, chunk)
        if chunk
        else backend
    )
