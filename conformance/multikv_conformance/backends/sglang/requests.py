"""A workload's request, as the messages that SGLang's tokenizer would send for it."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import torch
from sglang.srt.managers import io_struct
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.sampling.sampling_params import SamplingParams

from multikv_conformance.backends.sglang.model import VOCABULARY
from multikv_conformance.backends.sglang.settings import Launch
from multikv_contract import Submit, Turn, trace

WRONG = VOCABULARY - 1  # a rejected draft, and what follows any token that was not sampled


@dataclass(eq=False)
class Client:
    """`script` is the current turn's prompt and then what the model samples for it.

    `key` is of one width for all, since SGLang aborts every id that begins with the given one.
    `kv` is SGLang's record of what it holds, and `length` the tokens that it has computed.
    """

    given: Submit
    key: str
    launch: Launch
    turn: int = -1
    prompt: tuple[int, ...] = ()
    script: tuple[int, ...] = ()
    output: list[int] = field(default_factory=list)
    aborted: bool = False
    req: Any = None
    kv: Any = None
    retractions: int = 0
    length: int = 0
    tables: dict[int, trace.Blocks] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.given.request

    @property
    def rid(self) -> str:
        return f"{self.key}-{self.turn}"

    @property
    def has_next_turn(self) -> bool:
        return self.turn < len(self.given.turns) and not self.aborted

    def token(self, position: int) -> int:
        return self.script[position] if position < len(self.script) else 0

    def line(self) -> trace.Request:
        """Its prompt has grown."""
        given = self.given
        identity = given.adapter, given.salt, given.media, given.max_hit
        return trace.Request(self.name, self.prompt, *identity)

    def next_turn(self) -> list[Any]:
        """A session of SGLang's keeps the last token of each answer."""
        given, previous, session = self.given, self.rid, self.launch.settings.get("session")
        self.turn += 1
        part = given.turns[self.turn - 1] if self.turn else Turn(given.prompt, given.output)
        self.prompt = self.script + part.prompt
        self.script = self.prompt + given.answers()[self.turn].output
        messages, fields = [], dict[str, Any]()
        if given.turns and (session == "radix" or given.max_hit is not None):
            fields = {"session_id": self.key, "input_ids": array("q", self.prompt)}
        elif given.turns:
            rid, streams = previous if self.turn else None, self.launch.streams(given)
            shares = streams and "share_history" in self.launch.settings
            shares &= not self.launch.shape.state_chunk
            fields = {
                "session_params": io_struct.SessionParams(
                    id=self.key, rid=rid, share_history=shares
                )
            }
            opening = io_struct.OpenSessionReqInput(
                capacity_of_str_len=0, session_id=self.key, streaming=streams
            )
            messages = [opening] * (not self.turn)
        if given.media and (not self.turn or "input_ids" in fields):
            fields["mm_inputs"] = _media(
                given, self.prompt, causal="causal_media" in self.launch.settings
            )
        scores = given.max_hit is not None
        fields = {
            "input_ids": array("q", part.prompt),
            "sampling_params": self._sampling(len(part.output)),
            "return_logprob": scores,
            "logprob_start_len": given.max_hit if scores else -1,
            "lora_id": given.adapter and sha256(given.adapter.encode()).hexdigest()[:32],
            str(self.launch.settings.get("salt_as", "cache_salt")): given.salt,
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids")),
            **fields,
        }
        generate = io_struct.TokenizedGenerateReqInput(
            rid=self.rid,
            priority=given.priority,
            top_logprobs_num=0,
            token_ids_logprob=None,
            stream=True,
            **fields,
        )
        return [*messages, generate]

    def abort(self) -> Any:
        self.aborted = True
        return io_struct.AbortReq(rid=self.rid)

    def leave(self) -> list[Any]:
        return [io_struct.CloseSessionReqInput(session_id=self.key)] * bool(self.given.turns)

    def _sampling(self, tokens: int) -> Any:
        stops = None if self.given.stop is None else {self.given.stop}
        sampling = SamplingParams(max_new_tokens=tokens, stop_token_ids=stops, temperature=0)
        sampling.normalize(None)
        return sampling


def _media(given: Submit, prompt: tuple[int, ...], *, causal: bool) -> Any:
    """SGLang replaces the tokens under an image, so they are made part of its pixels."""
    items = []
    for media in given.media:
        last = media.offset + media.length - 1
        pixels = torch.tensor([*media.id.encode(), *prompt[media.offset : last + 1]])
        item = MultimodalDataItem(
            modality=Modality.IMAGE, feature=pixels, offsets=[(media.offset, last)]
        )
        item.set_pad_value()
        items.append(item)
    padded = MultimodalProcessorOutput.build_padded_input_ids(list(prompt), items)
    return MultimodalProcessorOutput(
        mm_items=items, padded_input_ids=padded, causal_media_prefix=causal
    )
