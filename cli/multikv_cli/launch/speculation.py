"""`--speculative-config`: how many drafts a step has, and what proposes them."""

import re
from dataclasses import dataclass

from multikv_cli.launch.flags import Stated
from multikv_contract import BadInput
from multikv_contract.limits import MAX_DRAFT_TOKENS
from multikv_models.drafter import Drafter
from multikv_models.families.config import Config
from multikv_models.families.release import Release
from multikv_models.source import Source, read_source

_FLAG = "--speculative-config"
_SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_WITHOUT_CACHE = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")
_WITH_CHECKPOINT = ("draft_model", "eagle", "eagle3", "dflash", "dspark")
_UNMODELLED = ("subfolder", "prefill_context_kv_only", "draft_decode_context_parallel_size")


@dataclass(frozen=True)
class Speculation:
    """Without a `drafter`, the model's own layers propose the drafts."""

    tokens: int
    drafter: Drafter | None = None
    padded: bool = True

    def allows_async(self, release: Release) -> bool:
        """Whether vLLM turns async scheduling on by itself."""
        method = self.drafter.method if self.drafter else "mtp"
        if release.has("async with any drafter"):
            return True
        if method == "draft_model":
            return self.padded and release.has("async with a draft model")
        return self.padded and (method == "ngram_gpu" or method not in _WITHOUT_CACHE)


def read_speculation(stated: Stated) -> Speculation:
    given = stated.values
    short = {field: given[key] for key, field in _SHORTHANDS.items() if key in given}
    fields = given.get("speculative_config", {}) | short
    if not fields:
        return Speculation(given.get("draft_tokens", 0))
    config = Config(fields, f"{_FLAG} ")
    for key in filter(fields.get, _UNMODELLED):
        raise config.error(key, "changes vLLM's cache, and is not modelled")
    tokens = config.number(
        "num_speculative_tokens", given.get("draft_tokens"), most=MAX_DRAFT_TOKENS
    )
    if given.get("draft_tokens", tokens) != tokens:
        raise BadInput(f"says otherwise than {_FLAG}; give one of them", "--draft-tokens")
    return Speculation(tokens, _drafter(config), not config.flag("disable_padded_drafter_batch"))


def _drafter(config: Config) -> Drafter | None:
    method, model = config.text("method", "").strip("[]"), config.text("model", "")
    if not method and model.strip("[]") == "ngram":
        method = "ngram"
    if method in _WITHOUT_CACHE:
        return Drafter(method)
    if method.endswith("mtp") or not (method or model):
        return None
    if method and method not in _WITH_CHECKPOINT:
        raise config.error("method", f"{method[:60]!r} is not modelled")
    if not model:
        raise config.error("model", f"is missing; {method} is modelled only with a separate model")
    try:
        source = read_source(model)
    except BadInput as error:
        raise config.error("model", f"{error}; name its config with --spec-model") from None
    method = method or _method_of(source, model)
    if method == "mtp":
        return None
    tp = "draft_tensor_parallel_size"
    return Drafter(
        method,
        source,
        config.number(tp) if tp in config else None,
        config.text("kv_cache_dtype", "") or None,
    )


def _method_of(source: Source, model: str) -> str:
    """vLLM goes by the checkpoint's type, and then by its name."""
    if re.search("_(mtp|assistant)$", str(source.fields.get("model_type"))):
        return "mtp"
    said = f"{source.fields.get('speculators_model_type')} {model}".lower()
    named = (method for method in ("eagle3", "eagle", "dflash", "dspark") if method in said)
    return next(named, "draft_model")
