"""A workload's requests as vLLM's front end would make them."""

import zlib
from collections.abc import Mapping
from typing import Any

from multikv_contract import Submit, Turn


def vllm_request(
    vllm: Any, given: Submit, turn: Submit | Turn, settings: Mapping[str, object], **fields: Any
) -> Any:
    """A later `turn` is a streaming update. A limit on the hit is a request for prompt logits."""
    scored: dict[str, Any] = {}
    if given.max_hit is not None:
        scored = {"prompt_logprobs": 1, "prompt_logprob_start": given.max_hit}
        scored |= {"skip_reading_prefix_cache": False} if given.max_hit else {}
        if given.max_hit == 0 and len(given.prompt) % 2:
            scored = {"skip_reading_prefix_cache": True}
    transfer = {"remote": given.remote, "sends": given.sends}
    transfer["do_remote_prefill"] = (
        bool(given.remote) and settings.get("connector") == "prefill_decode"
    )
    sampling = vllm.SamplingParams(
        max_tokens=len(turn.output),
        stop_token_ids=[] if given.stop is None else [given.stop],
        extra_args={"kv_transfer_params": transfer},
        **scored,
    )
    if given.adapter is not None:  # a name keeps its id when other weights are loaded under it
        name = given.adapter_name or given.adapter
        fields["lora_request"] = vllm.LoRARequest(name, 1 + _number(name) // 4, given.adapter)
    if turn is given and given.media:
        fields |= (
            _embedded(given)
            if "prompt_embeds" in settings and not given.turns
            else _media(vllm, given)
        )
    fields = {"resumable": bool(given.turns), "cache_salt": given.salt} | fields
    return vllm.Request(
        given.request, list(turn.prompt), sampling, None, priority=given.priority, **fields
    )


def _media(vllm: Any, given: Submit) -> dict[str, Any]:
    features = [
        vllm.MultiModalFeatureSpec(
            data=None,
            modality="image",
            identifier=f"{media.id}/{media.length}",
            mm_position=vllm.PlaceholderRange(offset=media.offset, length=media.length),
        )
        for media in given.media
    ]
    return {"mm_features": features}


def _embedded(given: Submit) -> dict[str, Any]:
    import torch

    rows = [[0, 0] for _ in given.prompt]
    for media in given.media:
        for place in range(media.length):
            rows[media.offset + place] = [
                _number(media.id),
                place + 1 + 256 * given.prompt[media.offset + place],
            ]
    is_token = [not row[1] for row in rows]
    return {
        "prompt_embeds": torch.tensor(rows, dtype=torch.float64),
        "prompt_is_token_ids": is_token,
    }


def _number(name: str) -> int:
    return zlib.crc32(name.encode())
