"""Stores with one fault each. They stand apart, so that the other plug-ins load without torch."""

import torch

from multikv_reference import store


class DropsStateBetweenChunks:
    class Store(store.RowStore):
        def _state(self, pages, tensor, token):
            state = super()._state(pages, tensor, token)
            is_chunk = self._step.ends[token.chunk] - token.position > 1
            return torch.zeros(state.shape) if is_chunk else state

    def store(self, *arguments):
        return self.Store(*arguments)


class ReadsPastTheEnd:
    class Store(store.RowStore):
        def attend(self, queries, readings, *arguments):
            tokens = self._tokens
            # The last token of each sequence looks one row further, if its block has one.
            size = min(self._paged[reading.slot].group.block_tokens for reading in readings)
            self._tokens = [
                token._replace(position=end) if token.position + 1 == end and end % size else token
                for token in tokens
                for end in [self._step.ends[token.chunk]]
            ]
            try:
                return super().attend(queries, readings, *arguments)
            finally:
                self._tokens = tokens

    def store(self, *arguments):
        return self.Store(*arguments)
