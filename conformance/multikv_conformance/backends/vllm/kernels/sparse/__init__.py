"""The kernels of sparse attention: indexers, compressors, and attention over selected rows."""

from collections.abc import Callable
from typing import Any

from multikv_conformance.backends.vllm.kernels.sparse import (
    attention,
    compressor,
    indexer,
    planar,
    ple,
    qsa,
    quantized,
    tail,
)

SPARSE: dict[str, list[Callable[..., Any]]] = {
    "write": [
        qsa.store_rows,
        qsa.prepare_ring,
        qsa.prepare_compressed,
        qsa.prepare_keys_and_values,
        compressor.save_states,
        compressor.compress_and_insert,
        quantized.insert,
        indexer.insert,
        tail.pool_and_insert,
        tail.pool_and_insert,
        tail.seed,
        tail.update,
    ],
    "pool": [qsa.compress_groups, qsa.prepare_pooled, compressor.gated_pool],
    "select": [indexer.unweighted, indexer.paged_fp8, indexer.gathered_fp8],
    "attend": [attention.grouped, attention.flat_rows, attention.latents, quantized.attend],
    "convolve": [ple.convolve, planar.convolve],
}
