"""Narrowing a config by the names of its fields, so that a new family needs no code.

Every layer stays, with its kind, and so does the width of an attention head if rotary positions
may depend on it. A field that no rule knows is left as it is.
"""

import re
from collections.abc import Mapping
from typing import Any

from multikv_models.miniatures import RATIO, TOP_ROWS, VOCABULARY

_WIDTH, _HEADS, _SPAN, _POSITIONS = 64, 4, 12, 128

# The first pattern that matches a whole name gives the most that the field may be.
_MOST = {
    r"index(er)?_n_heads": 32,
    r"index(er)?_kv_heads": 1,
    r"index_(block_size|compression|kpool|num_local_tokens)|indexer_compress_ratio": RATIO,
    r"index_topk_blocks": TOP_ROWS,
    r"index_topk|indexer_budget|index_pool_size": TOP_ROWS * RATIO,
    r"index_num_heads|linear_num_key_heads|mamba_n_?groups|n_groups": 2,
    r"linear_\w*head_dim|\w*state_size|\w*d_state": 8,
    r"\w*heads?|num_attention_heads_per_layer|num_query_groups": _HEADS,
    r"n_group|num_expert_group|topk_group|\w*shared_experts?|zero_expert_num": 1,
    # Every expert is always chosen, so that rounding can never flip a router.
    r"\w*_experts|\w*experts_per_\w+|moe_(top_?k|k)|top_k|split_ngram_parts|\w+_iters": 2,
    r"\w*(intermediate|ffn|feed_forward)\w*_(size|dim)(_mlp)?|ffn_dim|[dn]_inner|dff|dim_ff": 32,
    r"\w+_(low)?rank|\w+_latent_size|hidden_size_per_layer_input|block_multiple_of": 16,
    r"attention_hidden_size": 2 * _WIDTH,  # Zamba's attention also sees the embedding
    r"attention_head_dim": 2 * _WIDTH // _HEADS,
    r"\w*hidden_size|d_model|n_embe?d|\w*emb(ed|edding)?_(proj_)?(dim|size)|lru_width": _WIDTH,
    r"block_(ff_)?dim|conv_dim(_out)?": _WIDTH,
    r"attention_chunk_size": _SPAN,
    r"\w*chunk_size": 16,
    r"\w*vocab\w*": VOCABULARY,
}
_WINDOWS = re.compile(r"(\w*sliding_|attention_)?window(_size)?|local_attention")
_LENGTHS = re.compile(r"max_(position_embeddings|seq_len|target_positions)|n_(positions|ctx)")
_KV_HEADS = re.compile(r"\w*(key_value|kv)_heads|kv_n_heads")
_QUERY_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads")
_TIED_TO_HEADS = re.compile(r"_head_dim|rotary|mrope|per_layer_config|kv_channels")
_FIXED = {
    "tie_word_embeddings": False,
    "use_mamba_kernels": False,
    "is_decoder": True,
    "time_step_min": 1e-9,  # transformers applies it in a prefill, and not in a decode
    "activation_sparsity_pattern": 0.0,  # a narrow layer would keep one unit, and amplify rounding
}


def narrow(fields: Mapping[str, Any]) -> dict[str, Any]:
    """
    >>> narrow({"num_hidden_layers": 61, "num_attention_heads": 64, "num_key_value_heads": 8})
    {'num_hidden_layers': 61, 'num_attention_heads': 4, 'num_key_value_heads': 2}
    """
    small = _narrowed(fields, {}, {})
    _fit_states(fields, small)
    if _heads_fill_width(fields):
        small["head_dim"] = _WIDTH // _heads(fields["num_attention_heads"])
    if "head_dim" not in fields:  # heads are then as narrow as the width makes them
        if small.get("rotary_dim"):
            small["rotary_dim"] = _WIDTH // _HEADS // 2
        if "mrope_section" in (small.get("rope_parameters") or ()):
            small["rope_parameters"]["mrope_section"] = [4, 2, 2]
    return small


def _narrowed(
    fields: Mapping[str, Any], outer: Mapping[str, Any], windows: dict[int, int]
) -> dict[str, Any]:
    if fields.get("rope_type") == "longrope":  # its factors are one for each channel
        kept = fields.keys() & {"rope_theta", "partial_rotary_factor"}
        return {"rope_type": "default"} | {key: fields[key] for key in kept}
    seen = {**outer, **fields}

    def value_of(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return _narrowed(value, seen, windows)
        if isinstance(value, list | tuple):
            return type(value)(value_of(key, item) for item in value)
        if isinstance(value, bool | float):
            return _FIXED.get(key, value)
        return _number(key, value, seen, windows) if isinstance(value, int) else value

    return {key: value_of(str(key), value) for key, value in fields.items()}


def _number(key: str, value: int, fields: Mapping[str, Any], windows: dict[int, int]) -> int:
    if value < 1:
        return value
    if key.endswith(("_token_id", "_token_ids")):
        return value % VOCABULARY
    if _LENGTHS.fullmatch(key):
        return _POSITIONS
    if _WINDOWS.fullmatch(key):  # different windows stay different
        return value if value <= _SPAN else windows.setdefault(value, _SPAN + 2 * len(windows))
    if _KV_HEADS.fullmatch(key):
        heads = next((fields[name] for name in _QUERY_HEADS if fields.get(name)), None)
        return _heads(value) if value == heads else min(value, 2)
    most = next((most for name, most in _MOST.items() if re.fullmatch(name, key)), value)
    return _heads(value) if most == _HEADS and "head" in key else min(value, most)


def _heads_fill_width(fields: Mapping[str, Any]) -> bool:
    """Some families rely on this. It is kept where no other size depends on a head's."""
    names = " ".join([*fields, str(fields.get("rope_parameters"))])
    heads, width = fields.get("num_attention_heads"), fields.get("head_dim")
    if not isinstance(heads, int) or not isinstance(width, int) or _TIED_TO_HEADS.search(names):
        return False
    return bool(heads * width == fields.get("hidden_size"))


def _heads(heads: int) -> int:
    """A number that divides the width."""
    return heads if heads <= 2 else _HEADS


def _fit_states(fields: Mapping[str, Any], small: dict[str, Any]) -> None:
    """The heads of a Mamba layer must together be as wide as the layer."""
    expand = fields.get("mamba_expand") or fields.get("expand")
    if not isinstance(expand, int):
        return
    inner = small.get("hidden_size", _WIDTH) * expand
    if fields.get("mamba_d_ssm"):
        small["mamba_d_ssm"] = inner
    for heads, width in (
        ("num_heads", "head_dim"),
        ("mamba_n_heads", "mamba_d_head"),
        ("mamba_num_heads", "mamba_head_dim"),
        ("n_mamba_heads", "mamba_headdim"),
    ):
        if small.get(heads) and width in small:
            small[width] = inner // small[heads]
