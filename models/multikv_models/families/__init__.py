"""One module for each family of models, and the parts that they share."""

from collections.abc import Callable

from multikv_models.families import (
    attention,
    deepseek_v3,
    deepseek_v4,
    gemma4,
    glm5_next,
    kimi_linear,
    llama4,
    mimo,
    nemotron_h,
    nemotron_nas,
    qwen3_5,
    qwen4_exp,
)
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared

Family = Callable[[Config, Declared], None]

FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek_v3.declare,
    "deepseek_v32": deepseek_v3.declare_indexed,
    "deepseek_v4": deepseek_v4.declare,
    "gemma2": attention.declare,
    "gemma3_text": attention.declare,
    "gemma4_text": gemma4.declare,
    "glm4_moe": attention.declare,
    "glm5_next": glm5_next.declare,
    "glm5_next_text": glm5_next.declare,
    "glm_moe_dsa": deepseek_v3.declare_indexed,
    "gpt_oss": attention.declare,
    "granite": attention.declare,
    "kimi_k2": deepseek_v3.declare,
    "kimi_linear": kimi_linear.declare,
    "llama": attention.declare,
    "llama4_text": llama4.declare,
    "mimo_v2_flash": mimo.declare,
    "mistral": attention.declare,
    "mixtral": attention.declare,
    "nemotron-nas": nemotron_nas.declare,
    "nemotron_h": nemotron_h.declare,
    "phi3": attention.declare,
    "qwen2": attention.declare,
    "qwen3": attention.declare,
    "qwen3_5_moe_text": qwen3_5.declare,
    "qwen3_5_text": qwen3_5.declare,
    "qwen3_moe": attention.declare,
    "qwen3_next": qwen3_5.declare,
    "qwen3_vl_text": attention.declare,
    "qwen4_exp_text": qwen4_exp.declare,
}
"""The family of each `model_type` that a language model's config can have."""
