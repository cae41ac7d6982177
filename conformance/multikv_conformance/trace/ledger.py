"""What is true of each request, whichever blocks an allocator gives it."""

from dataclasses import dataclass, replace
from functools import cached_property

from multikv_contract import Admit, Batch, Event, Fork, Free, Preempt, Resume, Rollback


@dataclass(frozen=True)
class History:
    """`prompt` is what the request was started to compute."""

    tokens: tuple[int, ...] = ()
    prompt: tuple[int, ...] = ()
    drafts: int = 0
    preempted: bool = False
    hit: int = 0

    @cached_property
    def tags(self) -> tuple[int, ...]:
        """`tags[n]` names the first n tokens."""
        tags = [0]
        for token in self.tokens:
            tags.append((tags[-1] * 1_000_003 + token + 1) % (2**61 - 1))
        return tuple(tags)

    def extended(self, tokens: tuple[int, ...], drafts: int = 0) -> "History":
        return replace(self, tokens=self.tokens + tokens, drafts=drafts)

    def without(self, drafts: int) -> "History":
        return replace(self, tokens=self.tokens[: len(self.tokens) - drafts], drafts=0)


def record(requests: dict[str, History], event: Event, hit: int) -> None:
    """Brings `requests` up to date with an event that was not refused."""
    match event:
        case Admit(name, prompt):
            requests[name] = History(prompt=prompt, hit=hit).extended(prompt[:hit])
        case Resume(name):
            tokens = requests[name].tokens
            requests[name] = History(prompt=tokens, hit=hit).extended(tokens[:hit])
        case Batch(chunks):
            for chunk in chunks:
                requests[chunk.request] = requests[chunk.request].extended(
                    chunk.tokens, chunk.drafts
                )
        case Rollback(name, drafts):
            requests[name] = requests[name].without(drafts)
        case Fork(name, child):
            requests[child] = requests[name]
        case Preempt(name):
            requests[name] = replace(requests[name].without(requests[name].drafts), preempted=True)
        case Free(name):
            del requests[name]
