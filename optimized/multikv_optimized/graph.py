"""A CUDA graph that serves a whole decode, and refuses any other step before it launches."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from multikv_contract import BadInput, Step, Store, Unsupported

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")


class DecodeGraph(Generic[Result]):
    """Captures `run(positions)`: a step's operations on `store`, and any torch code between them.

    It serves each step of up to `requests` chunks, of `tokens` tokens each, that end by `longest`.
    `positions` is [requests, tokens], int64. docs/kernels.md gives the shapes of rows and runs.

    The capture is made on nothing but padding, so it changes neither the pool nor the present step.
    """

    def __init__(
        self,
        store: Store,
        run: "Callable[[torch.Tensor], Result]",
        *,
        requests: int,
        longest: int,
        tokens: int = 1,
    ) -> None:
        import numpy as np

        from multikv_optimized.kernels.batch import Room
        from multikv_optimized.kernels.geometry import LONGEST
        from multikv_optimized.store import PoolStore

        if not isinstance(store, PoolStore):
            raise BadInput("must come from OptimizedBackend", "store")
        if not hasattr(store._kernels, "captures"):
            raise Unsupported("a graph needs the path 'cuda', or 'interpreter'")
        _require("longest", longest, LONGEST)
        _require("tokens", tokens, longest)
        _require("requests", requests, LONGEST // tokens)
        self._store, self._run, self._room = store, run, Room(requests, tokens, longest)
        self._kernels = type(store._kernels)(store._memory)
        slots = [np.zeros(0, np.int64)] * store._index.num_published_groups
        self._begin(Step((), (), (), slots, ()))
        self._launch = _captured(self._work, store._memory.device)

    def replay(self) -> Result:
        """Runs the step that the store last began. The next replay overwrites the result.

        Raises `Unsupported`, with nothing changed, if the step does not fit.
        """
        self._begin(self._store._batch.step)
        return self._launch()

    def _begin(self, step: Step) -> None:
        from multikv_optimized.kernels.batch import Batch

        self._batch = Batch(step, self._store._index, self._room)
        self._kernels.begin(self._batch)

    def _work(self) -> Result:
        from multikv_optimized.kernels.batch import token_positions

        with self._store._lent(self._kernels, self._batch):
            positions = self._kernels.array((token_positions,))
            return self._run(positions.view(self._room.requests, self._room.tokens))


def _require(field: str, given: object, most: int) -> None:
    if not isinstance(given, int) or not 1 <= given <= most:
        raise BadInput(f"must be a whole number from 1 to {most}, not {given!r}", field)


def _captured(work: Callable[[], Result], device: "torch.device") -> Callable[[], Result]:
    """The interpreter has no graphs, so there each replay does the work again."""
    import torch

    work()  # compiles the kernels, and brings their arrays to the device
    if device.type != "cuda":
        return work
    with torch.cuda.device(device):
        # torch's own stream for captures is on whichever device captured first.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        with torch.cuda.graph(graph, stream=stream):
            result = work()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
