"""What is asked of a declaration, checked, with the engine's default for all that is not."""

from multikv_contract import BadInput, Dtype
from multikv_contract.fields import dtype_name
from multikv_contract.limits import MAX_DRAFT_TOKENS
from multikv_models.families.config import Config
from multikv_models.families.gpus import H100, Gpu, gpu_named
from multikv_models.families.kv_formats import checkpoint_kv_dtype
from multikv_models.families.release import Change, Release
from multikv_models.families.serving import (
    Engine,
    Serving,
    kv_dtype_fields,
    model_dtype,
    read_dtype,
)

_ENGINES: dict[str, Engine] = {"vllm": "vllm", "vllm.cpp": "vllm.cpp"}

_FP8_ON_SM100: dict[str, Change] = {
    "glm_moe_dsa": "fp8 for GLM-5 on SM100",
    "glm5_next": "fp8 for GLM-5.3-Flash on SM100",
    "glm5_next_text": "fp8 for GLM-5.3-Flash on SM100",
}


def read_serving(options: Config, outer: Config, text: Config) -> tuple[Serving, str]:
    """How the model is served, and where its KV dtype came from."""
    engine = options.choice("engine", _ENGINES, "vllm")
    release = Release.named(options.text("vllm_version", Release().name))
    gpu = gpu_named(options.text("gpu", H100.name))
    dtype = _stated(options, "dtype") or model_dtype(outer, text)
    asked = dtype_name(options.text("kv_dtype", "auto")) != "auto"
    word, reason = (
        (options.text("kv_dtype"), "as asked") if asked else _kv_dtype(outer, text, release, gpu)
    )
    kv = kv_dtype_fields(Config({"kv_dtype": word}), "kv_dtype", dtype)
    wrapped = engine == "vllm" and bool(text.path)
    serving = Serving(
        engine=engine,
        tp=options.number("tp", 1),
        model_dtype="float32" if kv["kv_dtype"] == "float32" else dtype,
        **kv,
        kv_dtype_asked=asked,
        draft_tokens=options.number("draft_tokens", 0, least=0, most=MAX_DRAFT_TOKENS),
        block_tokens=options.number("block_tokens") if "block_tokens" in options else None,
        prefix="language_model.model.layers" if wrapped else "model.layers",
        release=release,
        gpu=gpu,
        dcp=options.number("dcp", 1),
        prefix_caching=options.flag("prefix_caching") if "prefix_caching" in options else None,
        history_dtype=_stated(options, "mamba_cache_dtype"),
        state_dtype=_stated(options, "mamba_ssm_cache_dtype"),
    )
    _check_dcp(serving, text)
    return serving, reason


def _check_dcp(serving: Serving, text: Config) -> None:
    """The ranks of decode context parallelism are those that would keep copies of one KV head."""
    copies, heads = serving.tp, "num_key_value_heads"
    if serving.dcp > 1 and "kv_lora_rank" not in text and heads in text:
        copies = max(serving.tp // text.number(heads), 1)
    if copies % serving.dcp:
        raise BadInput(f"must divide {copies}, the GPUs that hold each KV head or latent", "dcp")


def _stated(options: Config, key: str) -> Dtype | None:
    if dtype_name(options.text(key, "auto")) == "auto":
        return None
    return read_dtype(options, key, "bfloat16")


def _kv_dtype(outer: Config, text: Config, release: Release, gpu: Gpu) -> tuple[str, str]:
    for config in (outer, text):
        if word := checkpoint_kv_dtype(config, latent="kv_lora_rank" in text):
            return word, "the checkpoint's"
    change = _FP8_ON_SM100.get(text.text("model_type"))
    if change and release.has(change) and gpu.generation == 10:
        return "fp8", f"the default on a {gpu.name}"
    return "auto", "the model's"
