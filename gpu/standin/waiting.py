"""The rule that an operation only queues work: the host never waits for the device in one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpu.standin.memory import device_of, tensors_in

_operation: ContextVar[str] = ContextVar("operation", default="")
_READS_NUMBERS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def wait(cause: str) -> None:
    """Stands where CUDA would synchronize."""
    if operation := _operation.get():
        raise RuntimeError(f"{operation} waits for the device, in {cause}")


@contextmanager
def without_waiting(operation: str) -> Iterator[None]:
    token = _operation.set(operation)
    try:
        with _Operators():  # type: ignore[no-untyped-call]
            yield
    finally:
        _operation.reset(token)


class _Operators(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """torch tags each operator whose result, or its shape, the host can know only by waiting."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if _needs_numbers(operator, arguments, keywords) and any(
            map(device_of, tensors_in(arguments))
        ):
            wait(str(operator))
        return operator(*arguments, **keywords)


def _needs_numbers(operator: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    return not _READS_NUMBERS.isdisjoint(operator.tags) and keywords.get("output_size") is None
