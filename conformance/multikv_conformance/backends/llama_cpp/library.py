"""llama.cpp's library, call for call. A failed assertion of llama.cpp's aborts the process."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

CacheType = Literal["f32", "f16", "q8_0"]

_SETTINGS = [*[c_int] * 4, c_bool, c_int, c_bool, c_char_p, c_char_p, c_bool]
# Each function of shim.cpp but `load`: its result, and its arguments after the model or context.
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "unload": (None, []),
    "n_swa": (c_int, []),
    "n_vocab": (c_int, []),
    "has_states": (c_bool, []),
    "open": (c_void_p, _SETTINGS),
    "close": (None, []),
    "n_ctx": (c_int, []),
    "n_ctx_seq": (c_int, []),
    "n_batch": (c_int, []),
    "n_ubatch": (c_int, []),
    "n_rs_seq": (c_int, []),
    "decode": (c_int, [c_int, *[c_void_p] * 5]),
    "seq_rm": (c_bool, [c_int, c_int, c_int]),
    "seq_cp": (None, [c_int, c_int, c_int, c_int]),
    "seq_keep": (None, [c_int]),
    "clear": (None, [c_bool]),
    "pos_min": (c_int, [c_int]),
    "pos_max": (c_int, [c_int]),
    "seq_size": (c_size_t, [c_int, c_bool]),
    "seq_save": (c_size_t, [c_void_p, c_size_t, c_int, c_bool]),
    "seq_restore": (c_size_t, [c_void_p, c_size_t, c_int, c_bool]),
    "size": (c_size_t, []),
    "save": (c_size_t, [c_void_p, c_size_t]),
    "restore": (c_size_t, [c_void_p, c_size_t]),
}


class LlamaError(Exception):
    """llama.cpp gave no model or no context. Its reason is on standard error."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """llama_context_params. llama.cpp may round or ignore one; `Context` says what it chose."""

    cells: int = 1024  # n_ctx
    sequences: int = 4  # n_seq_max
    micro_batch: int = 32  # n_ubatch
    batch: int = 2048  # n_batch
    unified: bool = True  # kv_unified
    rollback_depth: int = 0  # n_rs_seq
    swa_full: bool = False
    key_type: CacheType = "f32"
    value_type: CacheType = "f32"
    flash_attention: bool = False


@cache
def _library(shim: Path) -> ctypes.CDLL:
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or a failed assertion would start a debugger
    library = ctypes.CDLL(str(shim))
    library.shim_load.restype, library.shim_load.argtypes = c_void_p, [c_char_p]
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, f"shim_{name}")
        function.restype, function.argtypes = result, [c_void_p, *arguments]
    return library


class _Handle:
    def __init__(self, library: ctypes.CDLL, pointer: int | None) -> None:
        self._library, self._pointer = library, pointer

    def _call(self, name: str, *arguments: object) -> Any:
        if self._pointer is None:
            raise ValueError(f"the {type(self).__name__.lower()} is closed")
        return getattr(self._library, f"shim_{name}")(self._pointer, *arguments)

    def _free(self, name: str) -> None:
        if self._pointer is not None:
            self._call(name)
            self._pointer = None


class Model(_Handle):
    """A GGUF file, loaded by the library that `build` gave. A process can hold one build only."""

    def __init__(self, shim: Path, gguf: Path) -> None:
        library = _library(shim)
        super().__init__(library, library.shim_load(bytes(gguf)))
        if self._pointer is None:
            raise LlamaError(f"llama.cpp cannot load {gguf}")
        self.n_swa: int = self._call("n_swa")
        self.vocabulary: int = self._call("n_vocab")
        self.has_states: bool = self._call("has_states")  # llama.cpp's "recurrent" or "hybrid"

    def close(self) -> None:
        """Its contexts must be closed first."""
        self._free("unload")


class Context(_Handle):
    """A llama_context and its memory. A negative `start` or `end` leaves the range open."""

    def __init__(self, model: Model, settings: Settings) -> None:
        pointer = model._call(
            "open",
            *(settings.cells, settings.sequences, settings.micro_batch, settings.batch),
            *(settings.unified, settings.rollback_depth, settings.swa_full),
            *(settings.key_type.encode(), settings.value_type.encode(), settings.flash_attention),
        )
        if pointer is None:
            raise LlamaError(f"llama.cpp makes no context with {settings}")
        super().__init__(model._library, pointer)
        self.model = model
        self.cells: int = self._call("n_ctx")
        self.cells_per_sequence: int = self._call("n_ctx_seq")
        self.batch: int = self._call("n_batch")
        self.micro_batch: int = self._call("n_ubatch")
        self.rollback_depth: int = self._call("n_rs_seq")

    def decode(
        self, pieces: Sequence[tuple[int, int, Sequence[int]]], wanted: Sequence[int] = ()
    ) -> NDArray[np.float32] | int:
        """The logits [tokens, vocabulary], or the code with which llama_decode failed.

        A piece is a sequence, the position of its first token, and its tokens. `wanted` says how
        many of each piece's last tokens get logits; by default all do.
        """
        counts = wanted or [len(tokens) for *_, tokens in pieces]
        rows = [
            (token, start + number, sequence, number >= len(tokens) - count)
            for (sequence, start, tokens), count in zip(pieces, counts, strict=True)
            for number, token in enumerate(tokens)
        ]
        columns = np.array(rows, np.int32).reshape(-1, 4).T.copy()
        logits = np.empty((sum(counts), self.model.vocabulary), np.float32)
        code: int = self._call("decode", len(rows), *(a.ctypes.data for a in (*columns, logits)))
        return code or logits

    def seq_rm(self, sequence: int, start: int = -1, end: int = -1) -> bool:
        """False if llama.cpp refuses."""
        return bool(self._call("seq_rm", sequence, start, end))

    def seq_cp(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        self._call("seq_cp", source, target, start, end)

    def seq_keep(self, sequence: int) -> None:
        self._call("seq_keep", sequence)

    def clear(self, data: bool = False) -> None:
        """Forgets every sequence, and with `data` also zeroes the caches."""
        self._call("clear", data)

    def pos_min(self, sequence: int) -> int:
        """−1 for an empty sequence, as in `pos_max`."""
        return int(self._call("pos_min", sequence))

    def pos_max(self, sequence: int) -> int:
        return int(self._call("pos_max", sequence))

    def save_sequence(self, sequence: int, partial: bool = False) -> bytes:
        """Empty if llama.cpp fails. A `partial` state has only windows and recurrent states."""
        data = ctypes.create_string_buffer(self._call("seq_size", sequence, partial))
        return ctypes.string_at(data, self._call("seq_save", data, len(data), sequence, partial))

    def restore_sequence(self, sequence: int, data: bytes, partial: bool = False) -> int:
        """The number of bytes that llama.cpp read, or 0 if it fails."""
        return int(self._call("seq_restore", data, len(data), sequence, partial))

    def save(self) -> bytes:
        """The state of every sequence. Empty if llama.cpp fails."""
        data = ctypes.create_string_buffer(self._call("size"))
        return ctypes.string_at(data, self._call("save", data, len(data)))

    def restore(self, data: bytes) -> int:
        """The number of bytes that llama.cpp read, or 0 if it fails."""
        return int(self._call("restore", data, len(data)))

    def close(self) -> None:
        self._free("close")
