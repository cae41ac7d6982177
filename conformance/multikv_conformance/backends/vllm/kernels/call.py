"""One call of the store, as the kernels that may serve it see it."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeVar

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import Batch
from multikv_conformance.backends.vllm.kernels.pages import Declined, Pages
from multikv_conformance.backends.vllm.known import KnownFailure
from multikv_contract import (
    Container,
    PagedCache,
    PagedSlot,
    RecurrentSlot,
    StateCache,
    Unsupported,
)

T = TypeVar("T")


class Call:
    """`names` are vLLM's functions that it has reached, and their options, for the report.

    `seen` is shared by the calls of one store.
    """

    def __init__(
        self,
        batch: Batch,
        paged: Container[PagedSlot, Pages[PagedCache]],
        states: Container[RecurrentSlot, Pages[StateCache]],
        seed: str,
        *,
        strict: bool,
        seen: Counter[str],
    ) -> None:
        self.batch, self.paged, self.states, self.strict = batch, paged, states, strict
        self.names: list[str] = []
        self.met, self._seen = 0, seen
        self._random = Random(seed)

    def require(self, condition: object, reason: str) -> None:
        """Leaves the call to another kernel. Of all refusals, the latest to come is reported."""
        if not condition:
            raise Declined(reason)
        self.met += 1

    def require_few(self, count: int, most: int = 160) -> None:
        self.require(count <= most, "the step is too long for the interpreter")

    def choose(self, *options: T) -> T:
        """One of them, and the same one when the case is run again."""
        return self._random.choice(options)

    def in_turn(self, subject: str, *options: T) -> T:
        """The next of them for this subject, so that a few steps try them all."""
        key = f"{subject} of {len(options)}"
        self._seen[key] = self._seen.get(key, self._random.randrange(len(options))) + 1
        return options[self._seen[key] % len(options)]

    def gap(self, tokens: int) -> int:
        """Between the tokens of an argument. A vast one puts them as far as a long prompt would."""
        return self.choose(0, 8, 24, 2**30 if 3 <= tokens <= 8 else 8)

    def idle_lengths(self) -> list[int]:
        """The requests that pad a batch have a token each, or none."""
        return [self.choose(0, 1, 1)] * self.batch.idle

    def shuffled(self, options: Sequence[T]) -> list[T]:
        return self._random.sample(options, len(options))

    def note(self, name: str) -> None:
        self.names += [] if name in self.names else [name]

    def kernel(self, path: str, option: str = "") -> Callable[..., Any]:
        """vLLM's function `module:name`. If it is missing or has changed, the reference serves."""
        name = path.partition(":")[2]
        return self.fitted(device.find(path), f"{name} ({option})" if option else name)

    def fitted(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """An empty `name` keeps the function out of the report."""

        def called(*arguments: Any, **named: Any) -> Any:
            try:
                inspect.signature(function).bind(*arguments, **named)
            except TypeError as error:
                what = name or getattr(function, "__qualname__", "function")
                raise Unsupported(f"this vLLM's {what} does not fit the adapter: {error}") from None
            if name:
                self.note(name)
            return function(*arguments, **named)

        return called

    def known(self, kind: str) -> None:
        """After a failure of a known kind the reference serves the call, unless it is `strict`."""
        if not self.strict:
            raise KnownFailure(kind)

    def known_once(self, kind: str) -> None:
        """For a failure that leaves a result to judge: a store gives up only one such call."""
        self._seen[kind] += 1
        if self._seen[kind] == 1:
            self.known(kind)
