"""Writing a scenario: its events depend on the plan, so they are recorded from the reference."""

from multikv_conformance.judges.driver import Answer, Driver
from multikv_contract import Admit, Batch, Chunk, Event, Options, Plan
from multikv_reference import ReferenceBackend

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


class Script:
    """`texts` holds what each request will go on to say. Only an `attempt` may be refused."""

    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan = plan
        self.answers: list[Answer] = []
        self.texts: dict[str, Tokens] = {}
        self._driver = Driver(plan, ReferenceBackend().allocator(plan, options))

    def do(self, *events: Event) -> None:
        for event in events:
            done = self.attempt(event)
            assert done, self.answers[-1]

    def attempt(self, event: Event) -> bool:
        """Whether the event was carried out."""
        self.answers.append(self._driver.apply(event))
        return "error" not in self.answers[-1].outcome

    def admit(self, request: str, says: Tokens, prompt: int) -> None:
        """Admits the first `prompt` tokens of `says`."""
        self.texts[request] = says
        self.do(Admit(request, says[:prompt]))

    def length(self, request: str) -> int:
        return len(self._driver.requests[request].tokens)

    def chunk(self, request: str, end: int, drafts: Tokens = ()) -> Chunk:
        """The request's text up to `end`, and then some drafts."""
        certain = self.texts[request][self.length(request) : end]
        return Chunk(request, certain + drafts, len(drafts))

    def reach(self, **ends: int) -> None:
        """One step, in which each named request grows to the given length."""
        chunks = [self.chunk(name, end) for name, end in ends.items() if end > self.length(name)]
        if chunks:
            self.do(Batch(tuple(chunks)))
