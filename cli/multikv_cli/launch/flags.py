"""The flags of `vllm serve` that are modelled, spelt and read as vLLM does."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import click

from multikv_cli.quantities import Amount
from multikv_contract import BadInput, limits
from multikv_contract.json_text import parse_json
from multikv_contract.limits import MAX_RANKS
from multikv_contract.quantities import NUMBER

F = TypeVar("F", bound=Callable[..., Any])
AUTO = -1


class _Count(Amount):
    """To vLLM `128k` is 128,000, and `128K` is 131,072."""

    def __init__(self, most: int = limits.MAX_TOKENS, *, auto: bool = False) -> None:
        super().__init__(NUMBER, 1, most)
        self._auto = auto

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        text = str(value).strip()
        if self._auto and text.lower() in ("auto", "-1"):
            return AUTO
        if match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20}(?=[kmgt]))?)([kmgtKMGT])", text):
            base = 1000 if match[2].islower() else 1024
            value = int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
        return super().convert(value, param, ctx)


class _JsonObject(click.ParamType[dict[str, Any]]):
    name = "json"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> dict[str, Any]:
        try:
            fields = parse_json(value) if isinstance(value, str) else value
        except BadInput as error:
            self.fail(error.cause, param, ctx)
        if not isinstance(fields, dict):
            self.fail("must be a JSON object", param, ctx)
        return fields


@dataclass(frozen=True)
class Flag:
    """An option of a command. A switch is `--name/--no-name`."""

    spelt: str
    kind: click.ParamType[Any] = click.BOOL
    help: str | None = None

    def __call__(self, command: F) -> F:
        if self.kind is click.BOOL:
            return click.option(f"{self.spelt}/--no-{self.spelt[2:]}", default=None)(command)
        return click.option(self.spelt, type=self.kind, help=self.help)(command)


JSON = _JsonObject()
_RANKS = Amount(NUMBER, 1, MAX_RANKS)

FOR_CACHES = (
    Flag("--vllm-version", click.STRING, "Whose defaults apply.  [default: 0.35.0]"),
    Flag("--gpu", click.STRING, "Such as A100, B200 or RTX5090.  [default: H100]"),
    Flag("--tensor-parallel-size", Amount(NUMBER), "As --tp."),
    Flag("--decode-context-parallel-size", _RANKS),
    Flag("--kv-cache-dtype", click.STRING, "As --kv-dtype."),
    Flag("--block-size", _Count(), "As --block-tokens."),
    Flag("--enable-prefix-caching"),
    Flag("--speculative-config", JSON, "Its model may be a folder, a config or a hub id."),
    Flag("--spec-method", click.STRING),
    Flag("--spec-model", click.STRING),
    Flag("--spec-tokens", Amount(NUMBER, 1, limits.MAX_DRAFT_TOKENS)),
    Flag("--dtype", click.STRING),
    Flag("--mamba-cache-dtype", click.STRING),
    Flag("--mamba-ssm-cache-dtype", click.STRING),
    Flag("--hf-overrides", JSON),
)
FOR_PLANS = (
    Flag("--pipeline-parallel-size", _RANKS),
    Flag("--max-model-len", _Count(auto=True), "As --max-len, or auto. Here 1k is 1,000."),
    Flag("--kv-cache-memory-bytes", _Count(limits.MAX_INTEGER), "As --memory."),
    Flag("--num-gpu-blocks-override", Amount(NUMBER)),
    Flag("--gpu-memory-utilization", click.FLOAT, "Only beside --memory, which takes its place."),
    Flag("--max-num-batched-tokens", _Count()),
    Flag("--max-num-seqs", _Count()),
    Flag("--performance-mode", click.Choice(["balanced", "interactivity", "throughput"])),
    Flag("--async-scheduling"),
    Flag("--async-scheduling-depth", Amount(NUMBER, 2, limits.MAX_STEPS_IN_FLIGHT)),
    Flag("--enable-chunked-prefill"),
    Flag("--disable-hybrid-kv-cache-manager"),
    Flag("--language-model-only"),
)
MODELLED = {flag.spelt[2:].replace("-", "_"): flag for flag in FOR_CACHES + FOR_PLANS}

_OURS = {
    "tensor_parallel_size": "tp",
    "decode_context_parallel_size": "dcp",
    "kv_cache_dtype": "kv_dtype",
    "block_size": "block_tokens",
    "enable_prefix_caching": "prefix_caching",
    "max_model_len": "max_len",
    "kv_cache_memory_bytes": "memory_bytes",
    "disable_hybrid_kv_cache_manager": "hybrid",
}


@dataclass(frozen=True)
class Stated:
    """The settings that were given, each under one name, and the flag that gave it."""

    values: Mapping[str, Any] = field(default_factory=dict)
    flags: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Stated":
        """From the options' own names. A value of None is not given."""
        values: dict[str, Any] = {}
        flags: dict[str, str] = {}
        for name, typed in given.items():
            if typed is None:
                continue
            key, flag = (
                _OURS.get(name, name),
                "--memory" if name == "memory_bytes" else flag_of(name),
            )
            value = not typed if name == "disable_hybrid_kv_cache_manager" else typed
            if values.setdefault(key, value) != value:
                raise BadInput(f"says otherwise than {flags[key]}; give one of them", flag)
            flags[key] = flag
        return cls(values, flags)

    def __or__(self, other: "Stated") -> "Stated":
        return Stated({**self.values, **other.values}, {**self.flags, **other.flags})

    def flag(self, key: str) -> str:
        return self.flags.get(key, flag_of(key))


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
