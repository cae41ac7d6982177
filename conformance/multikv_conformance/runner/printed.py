"""Keeping what a backend prints, from Python or from C."""

import ctypes
import io
import os
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from typing import IO

_MOST_BYTES, _KEPT_BYTES, _LINES, _WIDTH = 2**20, 2**16, 30, 300
_UNBUFFERED = 2


def redirect(file: IO[bytes]) -> ExitStack:
    """Sends stdout and stderr to a file until the result is closed. Nothing waits in a buffer."""
    with suppress(OSError, ValueError, TypeError):
        library = ctypes.CDLL(None)
        library.setvbuf(ctypes.c_void_p.in_dll(library, "stdout"), None, _UNBUFFERED, 0)
    stack = ExitStack()
    _flush()
    for number, replacing in ((1, redirect_stdout), (2, redirect_stderr)):
        saved = os.dup(number)
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, number)
        os.dup2(file.fileno(), number)
        raw = io.FileIO(number, "w", closefd=False)
        text = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        stack.enter_context(replacing(text))
    stack.callback(_flush)
    return stack


def trim(file: IO[bytes]) -> None:
    """Drops all but the end of a long file, which is open for appending."""
    if os.fstat(file.fileno()).st_size > _MOST_BYTES:
        end = _end(file)
        file.truncate(0)
        file.write(end)


def last_lines(file: IO[bytes]) -> tuple[str, ...]:
    """Under a heading, if there are any."""
    lines = _end(file).decode(errors="replace").expandtabs().rstrip().splitlines()
    heading = "it printed:" if len(lines) <= _LINES else f"the last {_LINES} lines that it printed:"
    cut = [f"  {line[:_WIDTH]}{'…' * (len(line) > _WIDTH)}" for line in lines[-_LINES:]]
    return (heading, *cut) if cut else ()


def _end(file: IO[bytes]) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - _KEPT_BYTES))
    return file.read(_KEPT_BYTES)


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):
            stream.flush()
