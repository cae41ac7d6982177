"""A workload: what clients and the world do to an engine that schedules itself.

It never says what is batched, evicted or preempted. docs/traces.md states the rules.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from multikv_contract.errors import BadInput
from multikv_contract.fields import (
    Count,
    DraftTokens,
    Name,
    Positive,
    Record,
    StepsInFlight,
    TaggedBy,
    at_most,
)
from multikv_contract.limits import MAX_EVENTS

Ability = Literal[
    "in_flight",
    "drafts",
    "lookahead",
    "adapter",
    "salt",
    "media",
    "max_hit",
    "turns",
    "load",
    "send",
    "reset",
]
Setting = bool | int | float | str


@dataclass(frozen=True)
class Media(Record):
    """The tokens from `offset` are placeholders for this image, sound or embedding."""

    id: Name
    offset: Count
    length: Positive


@dataclass(frozen=True)
class Turn(Record):
    """More input for a request that has answered. It takes the place of the last output token."""

    prompt: tuple[Count, ...]
    output: tuple[Count, ...]


@dataclass(frozen=True)
class Submit(Record):
    """A new request. The model samples `output`, which ends at its last token or at `stop`.

    adapter: the weights of its LoRA adapter, which the client calls `adapter_name`.
    priority: the lower, the more urgent.
    max_hit: the longest prefix hit that it may have, as when it asks for the prompt's logits.
    remote: how many of its tokens another machine holds, for the engine to load.
    sends: its cache goes to another machine when it has finished, and perhaps after an abort.
    """

    request: Name
    prompt: tuple[Count, ...]
    output: tuple[Count, ...]
    stop: Count | None = None
    adapter: Name | None = None
    adapter_name: Name | None = None
    salt: Name | None = None
    media: tuple[Media, ...] = ()
    priority: Count = 0
    max_hit: Count | None = None
    remote: Count = 0
    sends: bool = False
    turns: tuple[Turn, ...] = ()
    op: Literal["submit"] = "submit"

    def __post_init__(self) -> None:
        for turn in self._parts():
            if not (turn.prompt and turn.output):
                raise BadInput("is empty", "output" if turn.prompt else "prompt")
        free = 0
        for number, media in enumerate(self.media):
            if not free <= media.offset <= len(self.prompt) - media.length:
                cause = "must lie within the prompt, after the one before it"
                raise BadInput(cause, f"media[{number}]")
            free = media.offset + media.length

    def answers(self) -> list[Turn]:
        """For each turn, all the tokens before its output, and the output that the client gets.

        >>> for turn in Submit("a", (1, 2), (3, 9, 4), 9, turns=(Turn((5,), (6,)),)).answers():
        ...     print(turn)
        Turn(prompt=(1, 2), output=(3, 9))
        Turn(prompt=(1, 2, 3, 5), output=(6,))
        """
        answers: list[Turn] = []
        for turn in self._parts():
            before = answers[-1].prompt + answers[-1].output[:-1] if answers else ()
            ends = [at + 1 for at, token in enumerate(turn.output) if token == self.stop]
            answers.append(Turn(before + turn.prompt, turn.output[: min(ends, default=None)]))
        return answers

    def _parts(self) -> list[Turn]:
        return [Turn(self.prompt, self.output), *self.turns]


@dataclass(frozen=True)
class Abort(Record):
    """The client goes away. Nothing happens if the request has ended."""

    request: Name
    op: Literal["abort"] = "abort"


@dataclass(frozen=True)
class Tick(Record):
    """One turn of the engine's loop, which starts at most one step.

    accept: how many drafts are right, at most, for each of the step's requests in rotation.
    finish, fail: requests whose transfer, if one is open, now ends. Only a load can fail.
    reset: the weights have changed, so nothing that is cached may be read again.
    """

    accept: tuple[Count, ...] = ()
    finish: tuple[Name, ...] = ()
    fail: tuple[Name, ...] = ()
    reset: bool = False
    op: Literal["tick"] = "tick"


Action = Annotated[Submit | Abort | Tick, TaggedBy("op")]


@dataclass(frozen=True, kw_only=True)
class Serving(Record):
    """How an engine is started, besides its `Options`.

    lookahead: the slots after a request's last token that a drafter writes.
    transfers: whether it has a connector, for loads and sends.
    priorities: whether it goes by them, if it can.
    settings: the engine's own. It ignores those that it does not know.
    """

    steps_in_flight: StepsInFlight = 1
    max_requests: Positive = 8
    lookahead: DraftTokens = 0
    transfers: bool = False
    priorities: bool = False
    settings: dict[Name, Setting] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Workload(Record):
    """After the last action the engine is ticked, and its transfers finish, until it is idle."""

    serving: Serving = field(default_factory=Serving)
    actions: Annotated[tuple[Action, ...], at_most(MAX_EVENTS)]

    def __post_init__(self) -> None:
        names = set()
        for number, action in enumerate(self.actions):
            if isinstance(action, Submit):
                if action.request in names:
                    raise BadInput("is submitted twice", f"actions[{number}].request")
                names.add(action.request)
        if not names:
            raise BadInput("submit no request, so they check nothing", "actions")

    @property
    def requests(self) -> list[Submit]:
        return [action for action in self.actions if isinstance(action, Submit)]
