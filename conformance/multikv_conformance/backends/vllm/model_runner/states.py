"""A layer's convolution and recurrent states, as they lie in tagged memory.

A recurrent state is the inputs that it has seen, and a convolution's window is the last of them.
"""

from collections.abc import Sequence

import numpy as np

from multikv_conformance.backends.vllm.model_runner.kernels import Convolution, Recurrence
from multikv_conformance.backends.vllm.model_runner.memory import Memory, Words

WINDOW = 3
Input = tuple[int, int]  # a position and its token
History = tuple[Input, ...]
Window = list[History | None]  # an input in each place, none before the first, or None for garbage
_SALTS = 2**16


class States:
    """`windows` has words by block and place, and `recurrent` by block."""

    def __init__(self, memory: Memory, number: int, windows: Words, recurrent: Words) -> None:
        self._memory, self._salt = memory, number * 256
        self.windows = windows.reshape(*windows.shape[:2], -1)
        self.recurrent = recurrent.reshape(len(recurrent), -1)
        self._numbers: dict[History, int] = {}
        self._values: list[History] = []

    def history(self, block: int | None) -> History | None:
        """None if the block holds no whole recurrent state of this layer."""
        return () if block is None else self._load(self.recurrent[block])

    def window(self, block: int, offset: int | None) -> Window:
        if offset is None:
            return [()] * WINDOW
        places = self.windows[block, max(offset, 0) : offset + WINDOW]
        return ([self._load(words) for words in places] + [None] * WINDOW)[:WINDOW]

    def convolve(self, work: Convolution, inputs: Sequence[Input]) -> Window:
        """Returns the window that it read."""
        window = self.window(work.block, work.offset)
        whole = window + [(inputs[token],) for token in work.tokens]
        self._store_window(work.block, whole[1:] if work.verifies else whole[-WINDOW:])
        if work.checkpoint:
            count, block = work.checkpoint
            self._store_window(block, whole[count : count + WINDOW])
        return window

    def recur(self, work: Recurrence, inputs: Sequence[Input]) -> History | None:
        """Returns the state that it read."""
        before, own = self.history(work.read), tuple(inputs[token] for token in work.tokens)
        for count, block in work.saved:
            self._store(self.recurrent[block], None if before is None else before + own[:count])
        return before

    def load(self, block: int, tokens: Sequence[int]) -> None:
        """As a connector does."""
        history = tuple(enumerate(tokens))
        self._store(self.recurrent[block], history)
        self._store_window(block, window_after(history))

    def _store_window(self, block: int, window: Window) -> None:
        for words, value in zip(self.windows[block], window, strict=False):
            self._store(words, value)

    def _store(self, words: Words, value: History | None) -> None:
        """Each word differs, so that a copy of a part, or to another layer, holds nothing."""
        if value is not None and value not in self._numbers:
            self._values.append(value)
            self._numbers[value] = len(self._values)
        number = -1 if value is None else self._numbers[value]
        self._memory.content[words] = number * _SALTS + self._salt + np.arange(len(words))

    def _load(self, words: Words) -> History | None:
        first, *others = (self._memory.content[words] - np.arange(len(words))).tolist()
        number, salt = divmod(first, _SALTS)
        is_whole = number > 0 and salt == self._salt and all(each == first for each in others)
        return self._values[number - 1] if is_whole else None


def window_after(history: History) -> Window:
    """
    >>> window_after(((0, 7), (1, 9)))
    [(), ((0, 7),), ((1, 9),)]
    """
    start: Window = [()] * WINDOW
    return [*start, *((each,) for each in history)][-WINDOW:]


def shown(window: Window) -> str:
    """
    >>> shown([None, (), ((4, 9),)])
    '[garbage, zeros, token 4]'
    """
    places = (f"token {v[0][0]}" if v else "garbage" if v is None else "zeros" for v in window)
    return f"[{', '.join(places)}]"
