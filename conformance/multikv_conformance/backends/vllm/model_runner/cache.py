"""The real KV cache as its layers see it, and the lines that say what a call did to it."""

from collections.abc import Callable, Iterator
from typing import Any

from multikv_conformance.backends.vllm.model_runner.memory import Memory, Moves, Words
from multikv_conformance.backends.vllm.model_runner.model import PagedLayer, StateLayer
from multikv_conformance.backends.vllm.model_runner.states import States, shown, window_after
from multikv_contract import trace

Depart = Callable[[str, str], None]  # takes vLLM's call, and what it did


class Cache:
    """`pages` has each paged layer's words by block, and `states` each other layer's."""

    def __init__(
        self, runner: Any, layers: list[PagedLayer | StateLayer], dim_first: bool, depart: Depart
    ) -> None:
        self.layers, self._depart = layers, depart
        self.blocks: int = runner.kv_cache_config.num_blocks
        self._memory = memory = Memory(runner.kv_caches[0])
        self.pages: dict[str, Words] = {}
        self.states: dict[str, States] = {}
        self._starts: dict[str, list[int]] = {}  # of each kernel block, in the view that is bound
        self._parts: dict[int, dict[str, Words]] = {layer.group: {} for layer in layers}
        for number, layer in enumerate(layers):
            name, parts = layer.name, self._parts[layer.group]
            if isinstance(layer, StateLayer):
                windows, recurrent = map(memory.words_of, layer.kv_cache)
                windows = windows.swapaxes(1, 2) if dim_first else windows
                self.states[name] = states = States(memory, number, windows, recurrent)
                parts[f"the convolution state of {name}"] = states.windows
                parts[f"the recurrent state of {name}"] = states.recurrent
            else:
                words = memory.words_of(runner.kv_caches_by_layer[name])
                self.pages[name] = parts[name] = words.reshape(self.blocks, -1, *words.shape[1:])
                self._starts[name] = memory.words_of(layer.kv_cache)[:, 0, 0, 0, 0].tolist()
        for parts in self._parts.values():
            if (block := memory.claim(parts.values())) is not None:
                depart("allocate_kv_cache", f"gives block {block} bytes that have another use")

    def blocks_of(self, layer: PagedLayer, table: list[int]) -> list[int | None]:
        """A table of kernel blocks, as blocks. None where those are not one block's, in order."""
        pages, starts = self.pages[layer.name], self._starts[layer.name]
        parts = pages.shape[1] * pages.shape[3] // layer.kv_cache.shape[2]
        firsts = pages[:, :, 0, :, 0, 0].reshape(self.blocks, parts, -1)[:, :, 0].tolist()
        blocks = {tuple(words): block for block, words in enumerate(firsts)}
        words = [starts[each] if 0 <= each < len(starts) else -1 for each in table]
        return [blocks.get(tuple(words[n : n + parts])) for n in range(0, len(words), parts)]

    def lines(self, call: str, *, of_states: bool, late: bool) -> Iterator[trace.Record]:
        """What has happened to the bytes since the last time. A torn block is discarded."""
        if (moves := self._memory.moves()) is None:
            return
        for block in moves.blocks:
            copied = self._state_copy if of_states else self._block_copy
            found = copied(moves, block)
            if isinstance(found, str):
                self._depart(call, found)
                yield trace.Zero((block,), op="discard")
            elif found != block:
                yield trace.Zero((block,)) if found < 0 else trace.Copy(found, block, late=late)

    def _block_copy(self, moves: Moves, block: int) -> int | str:
        """The block's source, or -1 for zeros, or what is wrong. vLLM zeroes no states."""
        parts = {name: words for parts in self._parts.values() for name, words in parts.items()}
        sources = (moves.source(words[block]) for words in parts.values())
        if (source := next((each for each in sources if each is not None), block)) == block:
            return f"scrambles block {block}"
        for name, words in (self.pages if source < 0 else parts).items():
            if source < 0 and not moves.zeroed(words, block):
                return f"zeroes a part of block {block}, but not all of {name}"
            if source >= 0 and not moves.copied(words, source, block):
                return f"copies a part of block {source} to block {block}, but not all of {name}"
        return source

    def _state_copy(self, moves: Moves, block: int) -> int | str:
        """The recurrent state names the source. The window may come from another block."""
        for group in self._parts:
            members = {e.name: self.states.get(e.name) for e in self.layers if e.group == group}
            layers = {name: states for name, states in members.items() if states}
            if not any(states.history(block) for states in layers.values()):
                continue
            source = moves.source(next(iter(layers.values())).recurrent[block])
            source = block if source is None else source
            for name, states in layers.items():
                if source < 0 or not moves.copied(states.recurrent, source, block):
                    return f"changes block {block}, but copies no whole recurrent state of {name}"
                window, history = states.window(block, 0), states.history(block) or ()
                if window != window_after(history):
                    return (
                        f"leaves the convolution window {shown(window)} in block {block} of"
                        f" {name}, beside the recurrent state after {len(history)} tokens"
                    )
            return source
        return f"changes block {block}, and leaves no whole recurrent state in it"
