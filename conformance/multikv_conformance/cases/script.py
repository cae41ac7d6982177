"""Writing a scenario: its events depend on the plan, so they are recorded from the reference."""

from collections.abc import Sequence

from multikv_conformance.trace.driver import Answer, Driver
from multikv_contract import (
    Admit,
    Batch,
    Chunk,
    Event,
    Free,
    Options,
    Plan,
    Rollback,
    Step,
    Unsupported,
)
from multikv_reference.allocate import ListAllocator

Tokens = tuple[int, ...]


def text(number: int, length: int = 48) -> Tokens:
    """Fixed tokens below 256. Each text has Qwen's end-of-text, 7, somewhere inside it.

    >>> text(1)[:4] == text(1, 4), 7 in text(1)
    (True, True)
    """
    state, tokens = number, []
    for position in range(length):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        tokens.append(7 if position == 9 + number % 8 else state >> 56)
    return tuple(tokens)


class Script(Driver):
    """`texts` holds what each request will go on to say. Only an `attempt` may be refused."""

    def __init__(self, plan: Plan, options: Options) -> None:
        self.model = ListAllocator(plan, options)
        super().__init__(plan, self.model)
        self.plan, self.options = plan, options
        self.answers: list[Answer] = []
        self.texts: dict[str, Tokens] = {}

    def do(self, *events: Event) -> None:
        for event in events:
            done = self.attempt(event)
            if not done and self.answers[-1].outcome["error"] == "pool_full":
                raise Unsupported("the plan has too few blocks for the scenario")
            assert done, self.answers[-1]

    def attempt(self, event: Event) -> bool:
        """Whether the event was carried out."""
        self.answers.append(self.apply(event))
        return "error" not in self.answers[-1].outcome

    def admit(self, request: str, says: Tokens, prompt: int) -> None:
        """Admits the first `prompt` tokens of `says`."""
        self.texts[request] = says
        self.do(Admit(request, says[:prompt]))

    def length(self, request: str) -> int:
        return len(self.requests[request].tokens)

    def chunk(self, request: str, end: int, drafts: Tokens = ()) -> Chunk:
        """The request's text up to `end`, and then some drafts."""
        certain = self.texts[request][self.length(request) : end]
        return Chunk(request, certain + drafts, len(drafts))

    def reach(self, **ends: int) -> None:
        """One step, in which each named request grows to the given length."""
        chunks = [self.chunk(name, end) for name, end in ends.items() if end > self.length(name)]
        if chunks:
            self.do(Batch(tuple(chunks)))


class LoggedAllocator(ListAllocator):
    """The reference, keeping as `events` the calls that a scheduler makes."""

    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan, options)
        self.events: list[Event] = []

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        self.events.append(Admit(request, tuple(prompt)))
        return super().admit(request, prompt)

    def step(self, chunks: Sequence[Chunk]) -> Step:
        self.events.append(Batch(tuple(chunks)))
        return super().step(chunks)

    def rollback(self, request: str, tokens: int) -> None:
        self.events.append(Rollback(request, tokens))
        super().rollback(request, tokens)

    def free(self, request: str) -> None:
        self.events.append(Free(request))
        super().free(request)
