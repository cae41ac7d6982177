"""What a start-up log of vLLM says: its settings, its memory, and how the start ended."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO
from unicodedata import normalize

import click

from multikv_cli.launch.flags import JSON, MODELLED, Stated, flag_of
from multikv_cli.launch.sizing import GIB, Refused, Started
from multikv_cli.launch.unmodelled import changes_cache
from multikv_contract import BadInput, OutOfMemory
from multikv_contract.limits import MAX_TEXT_BYTES

_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\u001b|\^\[|\ufffd|\u241b)?\[[\d;]{1,20}m")
_COUNT, _GIBS = r"(\d[\d,]{0,18})", r"(-?\d{1,7}(?:\.\d{1,9})?) GiB"
_ARGUMENTS, _ENGINE = "non-default args: ", "Initializing a V1 LLM engine"

_CAPACITY = re.compile(rf"GPU KV cache size: {_COUNT} tokens")
_CONCURRENCY = re.compile(rf"concurrency for {_COUNT} tokens per request: (\d{{1,12}}\.\d{{1,9}})x")
_REFUSAL = re.compile(
    (
        rf"max seq len \({_COUNT}\), \(?{_GIBS} KV cache is needed, which is larger than the"
        rf" available KV cache memory \({_GIBS}\)(?:\. Based on the available memory, the"
        rf" estimated maximum model length is {_COUNT})?"
    ).replace(" ", r"\s+")  # the message is long, and is often wrapped
)
_NO_MEMORY = re.compile("No available memory for the cache blocks")
_OUTCOME = re.compile("|".join(each.pattern for each in (_CAPACITY, _REFUSAL, _NO_MEMORY)))

# The first of these that is there gives the memory.
_AFTER_WARM_UP = re.compile(rf"KV cache blocks \({_GIBS}\) fit within")
_MEMORIES = (
    _AFTER_WARM_UP,
    re.compile(rf"reserved {_GIBS} memory for KV Cache"),
    re.compile(rf"Available KV cache memory: {_GIBS}"),
)

# A later pattern overrides an earlier one. Of several lines, a draft model's follow the model's.
_SETTINGS = (
    ("max_model_len", r"Using max model len (\d+)"),
    ("vllm_version", r"\bversion v?(0\.\d\d\.\d[\w.+]*)"),
    ("vllm_version", rf"{_ENGINE} \(v(0\.\d\d\.\d[\w.+]*)"),
    ("max_model_len", r", max_seq_len=(\d+)"),
    ("dtype", r", dtype=torch\.(b?float16)"),
    *((name, rf", {name}=(\d+)") for name in MODELLED if name.endswith("_parallel_size")),
    ("kv_cache_dtype", r", kv_cache_dtype=(?!auto)(\w+)"),
    ("kv_cache_dtype", r"Using (fp8) (?i:kv.cache) for"),
    ("kv_cache_dtype", r"Using (fp8_ds_mla) KV cache format"),
    ("enable_prefix_caching", r", enable_prefix_caching=(True|False)"),
    ("max_num_batched_tokens", r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)"),
    ("async_scheduling", r"Asynchronous scheduling is (en|dis)abled"),
    ("async_scheduling", r"Async scheduling (?:not supported with .{0,80})?will be (dis)abled"),
    ("disable_hybrid_kv_cache_manager", r"Turning (off) hybrid kv cache manager"),
    ("block_size", r"Setting kv cache block size to (\d+)"),
    ("mamba_ssm_cache_dtype", r"Updating mamba_ssm_cache_dtype to '(\w+)'"),
)
_SWITCHED = {"en": True, "dis": False, "off": True}
_DRAFTS = re.compile(
    r"SpeculativeConfig\(method='(\w+)', model=(?:'([^']*)'|None), num_spec_tokens=(\d{1,9})"
)
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|[^'"{}()\[\],]+|.""")


@dataclass(frozen=True)
class Log:
    """`block` is a hybrid's block size. The memory may be `rounded` to a hundredth of a GiB."""

    stated: Stated
    outcome: Started | Refused
    block: int | None
    rounded: bool
    after_warm_up: bool
    unmodelled: tuple[str, ...]


def read_log(file: BinaryIO, typed: Stated) -> Log:
    """Its last start-up that got as far as the cache. What is `typed` overrides the log."""
    data = file.read(MAX_TEXT_BYTES + 1)
    try:
        if len(data) > MAX_TEXT_BYTES:
            raise BadInput(f"is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        text = data.decode(json.detect_encoding(data), "replace").replace("\r", "\n")
        return _read(_last_start(_COLOUR.sub("", normalize("NFKC", text))), typed)
    except BadInput as error:
        raise error.in_file(str(getattr(file, "name", "the log"))) from None


def _last_start(text: str) -> str:
    """A report may quote the settings after the outcome, so a lone start-up is taken whole."""
    ends = [match.start() for match in _OUTCOME.finditer(text)]
    header = _ARGUMENTS if _ARGUMENTS in text else _ENGINE
    first = text.rfind(header, 0, ends[-1]) if ends else -1
    if first < 0:
        return text
    after = text.find(header, ends[-1])
    banner = re.findall(r"\bversion v?0\.\S+", text[:first])[-1:]  # it stands before the header
    return "\n".join([*banner, text[first : after if after >= 0 else None]])


def _read(text: str, typed: Stated) -> Log:
    arguments = dict(_arguments(text))
    settings = _settings(text, arguments)
    known = (Stated.of(settings) | typed).values
    outcome = _outcome(text, known.get("max_len"))
    exact = "memory_bytes" in known or "num_gpu_blocks_override" in known
    memory = {} if exact else _memory(text, outcome, known.get("pipeline_parallel_size", 1))
    if _NO_MEMORY.search(text) and not outcome:
        raise OutOfMemory(
            "vLLM had no memory left for the cache: the weights and activations took it all"
        )
    missing = []
    if not exact and not memory:
        missing.append("'Available KV cache memory' (or give --memory)")
    if not outcome and _CAPACITY.search(text):
        missing.append("'Maximum concurrency for ... tokens per request' (or give --max-model-len)")
    elif not outcome:
        missing.append("'GPU KV cache size' (or the refusal, '... KV cache is needed')")
    if missing or not outcome:
        raise BadInput(f"lacks the line {' and the line '.join(missing)}")
    settings["max_model_len"] = outcome.max_len
    if layout := re.search(r"Using ([LB])[LBHNC]{4} KV cache layout", text):
        settings["layout"] = "block" if layout[1] == "B" else "layer"
    unmodelled = [
        f"{flag_of(name)}, which changes vLLM's cache"
        for name, value in arguments.items()
        if changes_cache(flag_of(name), value)
    ]
    if not arguments:
        unmodelled.append("settings that the log does not show, for it lacks 'non-default args'")
    if "vllm_version" not in {*settings, *typed.values}:
        unmodelled.append("the release, which the log does not name; give --vllm-version")
    # A size that is typed with our own --memory is most likely copied from a log.
    rounded = not exact or typed.flags.get("memory_bytes") == "--memory"
    block = re.search(r"Setting attention block size to (\d{1,10}) tokens", text)
    return Log(
        Stated.of(settings) | Stated(memory) | typed,
        outcome,
        int(block[1]) if block else None,
        rounded=rounded,
        after_warm_up=bool(_AFTER_WARM_UP.search(text)),
        unmodelled=tuple(unmodelled),
    )


def _arguments(text: str) -> Iterator[tuple[str, object]]:
    """The line is a Python dict, some of whose values are no literals. It may be cut short."""
    line = re.search(rf"{_ARGUMENTS}\{{(.{{0,100000}})", text)
    depth, item = 0, ""
    for piece in _PIECE.findall(line[1] if line else ""):
        if depth == 0 and piece in ",}":
            key, _, value = item.partition(":")
            parsed: object = value.strip()
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                parsed = ast.literal_eval(value.strip())
            yield key.strip(" '"), parsed
            item = ""
        else:
            depth, item = depth + (piece in "{([") - (piece in "})]"), item + piece


def _settings(text: str, arguments: dict[str, object]) -> dict[str, Any]:
    found = {name: value for name, value in arguments.items() if name in MODELLED}
    for name, pattern in _SETTINGS:
        if match := re.search(pattern, text):
            found[name] = _SWITCHED.get(match[1], match[1])
    if "max_num_batched_tokens" in arguments:  # the line that repeats it may be a draft model's
        found["max_num_batched_tokens"] = arguments["max_num_batched_tokens"]
    if drafts := _DRAFTS.search(text):
        asked = found.get("speculative_config")
        resolved = {
            "method": drafts[1],
            "model": drafts[2],
            "num_speculative_tokens": int(drafts[3]),
        }
        found["speculative_config"] = (asked if isinstance(asked, dict) else {}) | resolved
    settings = {}
    for name, value in found.items():
        try:
            kind = MODELLED[name].kind
            plain = value if isinstance(value, dict) and kind is JSON else str(value)
            settings[name] = None if value is None else kind.convert(plain, None, None)
        except click.BadParameter as error:
            raise BadInput(error.message, name) from None
    return {name: value for name, value in settings.items() if value is not None}


def _number(text: str) -> int:
    return int(text.replace(",", ""))


def _outcome(text: str, max_len: int | None) -> Started | Refused | None:
    """Data-parallel engines each log a capacity: this is the least."""
    if (refusal := _REFUSAL.search(text)) and _number(refusal[1]):
        needed, available = float(refusal[2]), float(refusal[3])
        longest = _number(refusal[4]) if refusal[4] else None
        return Refused(_number(refusal[1]), needed, available, longest)
    tokens = min(map(_number, _CAPACITY.findall(text)), default=None)
    times = [(float(each), _number(length)) for length, each in _CONCURRENCY.findall(text)]
    concurrency, max_len = min(times, default=(None, max_len))
    return Started(tokens, max_len, concurrency) if tokens and max_len and max_len > 0 else None


def _memory(text: str, outcome: Started | Refused | None, stages: int) -> dict[str, Any]:
    """The least of any rank's; on a pipeline each stage's own, if the log has them all."""
    if isinstance(outcome, Refused):
        return {
            "memory_bytes": max(round(outcome.available * GIB), 1),
            "memory_after_block_0": True,
        }
    for pattern in _MEMORIES:
        by_stage: dict[int, int] = {}
        for match in pattern.finditer(text):
            prefix = text[max(match.start() - 400, 0) : match.start()].rpartition("\n")[2]
            stage = int(rank[1]) if (rank := re.search(r"_PP(\d{1,4})", prefix)) else 0
            size = max(round(float(match[1]) * GIB), 1)
            by_stage[stage] = min(size, by_stage.get(stage, size))
        if by_stage.keys() == set(range(stages)):
            memories = tuple(by_stage[stage] for stage in range(stages))
            return {"memory_bytes": min(memories), "stage_memories": memories}
        if by_stage:
            return {"memory_bytes": min(by_stage.values())}
    return {}
