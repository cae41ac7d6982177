"""The readers. Each spoils some input, reads it, and says what came of it, or else raises."""

from collections.abc import Callable
from pathlib import Path
from random import Random

from fuzz import files, protocol

Reader = Callable[[Random, Path], str]


def _any_of(*readers: Reader) -> Reader:
    def read(random: Random, folder: Path) -> str:
        reader = random.choice(readers)
        return f"{reader.__name__}: {reader(random, folder)}"

    return read


READERS: dict[str, Reader] = {
    "topology": _any_of(files.topology, files.topology, files.topology, files.quantity),
    "config": files.config,
    "case": _any_of(files.case, files.known_failures),
    "workload": files.workload,
    "trace": files.trace,
    "requests": protocol.requests,
    "replies": protocol.replies,
}
