"""vLLM's `KVCacheManager` for a plan, built as its engine core builds it, and its block sizes."""

from typing import Any

from multikv_conformance.backends.vllm.settings import engine_config, retention
from multikv_contract import Group, Options, Plan, Unsupported


class Engine:
    """`split_grid` is vLLM's `cache_config.block_size`. A hit is a multiple of `hit_grid`."""

    def __init__(self, vllm: Any, plan: Plan, options: Options) -> None:
        if plan.num_blocks is None:
            raise Unsupported("vLLM has one pool for all groups")
        self.vllm, self.options = vllm, options
        groups = [self._group(group) for group in plan.groups]
        config = vllm.KVCacheConfig(
            num_blocks=plan.num_blocks,
            kv_cache_tensors=[],
            kv_cache_groups=groups,
            prefix_cache_retention_interval=None,
        )
        cacheable = [group for group in groups if group.prefix_cacheable] or groups
        self.split_grid: int = min(group.block_size for group in cacheable)
        common_block, self.hash_block = vllm.resolve_kv_cache_block_sizes(
            config, engine_config(vllm, options, self.split_grid)
        )
        self.blocks = vllm.KVCacheManager(
            kv_cache_config=config,
            max_model_len=options.max_len,
            scheduler_block_size=common_block,
            hash_block_size=self.hash_block,
            max_in_flight_tokens=options.step_tokens,
            enable_caching=options.prefix_caching,
        )
        self.partial_hits: bool = getattr(
            self.blocks.coordinator, "enable_partial_hash_hits", False
        )
        self.hit_grid: int = self.hash_block if self.partial_hits else common_block
        vllm.init_none_hash(vllm.sha256)
        self._hasher = vllm.get_request_block_hasher(self.hash_block, vllm.sha256)
        self._sampling = vllm.SamplingParams(max_tokens=options.max_len)

    def request(self, name: str, tokens: tuple[int, ...], prompt_length: int) -> Any:
        """A waiting `Request`. The tokens after the prompt are its output."""
        hasher = self._hasher if self.options.prefix_caching else None
        prompt = list(tokens[:prompt_length])
        request = self.vllm.Request(name, prompt, self._sampling, None, block_hasher=hasher)
        request.append_output_token_ids(list(tokens[prompt_length:]))
        return request

    def checkpoint(self, start: int, end: int, position: int, block_size: int) -> bool:
        """Whether a pass from `start` to `end` can save the state at `position` on its way."""
        return bool(
            self.options.checkpoint_blocks
            and self.vllm.is_mamba_prefill_checkpoint_valid(
                query_start=start,
                query_end=end,
                checkpoint_position=position,
                hash_block_size=self.hash_block,
                mamba_block_size=block_size,
                checkpoint_alignment=1,
            )
        )

    def _group(self, group: Group) -> Any:
        """Allocation looks at no page, so each group gets one page of the least size."""
        import torch

        vllm, options = self.vllm, self.options
        if group.keep == "state":  # without prefix caching, vLLM makes one block span a request
            size = group.block_tokens if options.prefix_caching else options.max_len
            spec = vllm.MambaSpec(block_size=size, shapes=((1,),), dtypes=(torch.uint8,))
        else:
            spec = vllm.AttentionSpec(
                block_size=group.block_tokens, num_kv_heads=1, head_size=1, dtype=torch.uint8
            )
        layer = vllm.KVCacheLayerConfig(retention(vllm, group.keep, group.span, options), spec)
        return vllm.KVCacheGroup.from_layers(dict.fromkeys(group.caches, layer))
