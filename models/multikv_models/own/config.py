"""Reading a user's config for the suite. It is data: what it says to load or run is dropped."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from multikv_contract import BadInput
from multikv_contract.json_text import read_json, read_text
from multikv_contract.limits import MAX_LAYERS
from multikv_models.declare import declare
from multikv_models.families import FAMILIES
from multikv_models.families.config import Config
from multikv_models.miniatures import MINIATURES, Miniature

MOST_LAYERS = 256

_DROPPED = re.compile(
    r"_.*|auto_map|custom_.*|architectures|.*_implementation|.*quantization.*|(torch_)?dtype"
    r"|num_labels|id2label|label2id|output_(attentions|hidden_states|router_logits)|return_dict"
    r"|.*(vision|audio|visual|video|image|backbone|vq).*_config"
)
_DEPTH = re.compile(
    r"(n|num)_(\w+_)?(layers?|blocks)(_per_stack)?|(en|de)coder_layers|attention_types|\w+_cycles"
)


def read_model(file: Path) -> str:
    """The config as JSON text, if it is within the limits. Raises `BadInput`."""
    if not isinstance(read_json(file), dict):
        raise BadInput("must be a JSON object")
    fields = as_data(json.loads(read_text(file)))  # to transformers, a null is no absent field
    if shipped_miniatures(fields):
        declare(fields, "model", engine="vllm.cpp", kv_dtype="float32")
    return json.dumps(fields)


def as_data(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers may be given of a config. Raises `BadInput` over the limits."""
    kept = _as_data(fields)
    _check_depth(Config(kept))
    return kept


def _as_data(fields: Mapping[str, Any]) -> dict[str, Any]:
    """
    >>> _as_data({"text_config": {"_attn_implementation": "some/kernel", "head_dim": 8}})
    {'text_config': {'head_dim': 8}}
    """
    return {
        key: _as_data(value) if isinstance(value, Mapping) else value
        for key, value in fields.items()
        if not _DROPPED.fullmatch(str(key))
    }


def model_types(fields: Mapping[str, Any]) -> list[str]:
    """The language model's own first, if it is nested."""
    outer = Config(fields)
    text = outer.section("text_config")
    named = [config.text("model_type") for config in (text, outer) if "model_type" in config]
    return named or [outer.text("model_type")]


def shipped_miniatures(fields: Mapping[str, Any]) -> list[Miniature]:
    """Those that stand for the config's family."""
    family = FAMILIES.get(model_types(fields)[0])
    standing = (miniature for miniature in MINIATURES.values() if miniature.stands_for_family)
    return [m for m in standing if FAMILIES[m.config["model_type"]] is family]


def _check_depth(config: Config, counts_layers: bool = False) -> None:
    """transformers makes lists as long as these numbers, before anything can be narrowed."""
    for key, value in config.fields.items():
        is_depth = counts_layers or bool(_DEPTH.fullmatch(key))
        if isinstance(value, Mapping):
            _check_depth(config.section(key))
        elif isinstance(value, list):
            if len(value) > MAX_LAYERS:
                raise config.error(key, f"is longer than the limit of {MAX_LAYERS:,}")
            items = {f"[{place}]": item for place, item in enumerate(value)}
            _check_depth(Config(items, config.path + key), is_depth)
        elif is_depth and isinstance(value, int | float) and value is not False:
            config.number(key, least=0, most=MOST_LAYERS)
