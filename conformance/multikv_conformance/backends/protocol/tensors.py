"""The tensors of a message, which travel in a safetensors file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_contract.limits import MAX_TENSOR_FILE_BYTES

FLOATS = torch.float32, torch.bfloat16, torch.float16
_RULE = "A safetensors file holds the tensors that docs/protocol.md names for its request."


def tensors_bytes(tensors: Mapping[str, Tensor | None]) -> bytes:
    """A tensor that is None is left out."""
    apart = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
        if tensor is not None
    }
    return safetensors.torch.save(apart)


@dataclass(frozen=True)
class Lengths:
    """What an axis may have: `unit` or a multiple of it, up to `most`.

    >>> print(Lengths(), Lengths(most=8), Lengths(2, 8), sep="; ")
    1 or more; 1 to 8; a multiple of 2 up to 8
    """

    unit: int = 1
    most: int | None = None

    def admit(self, length: int) -> bool:
        return length > 0 and length % self.unit == 0 and (self.most is None or length <= self.most)

    def __str__(self) -> str:
        if self.unit == 1:
            return "1 or more" if self.most is None else f"1 to {self.most}"
        return f"a multiple of {self.unit}" + ("" if self.most is None else f" up to {self.most}")


class TensorFile:
    """The tensors of a file, read whole, so that the file can be written again."""

    def __init__(self, path: Path, subject: str, device: str = "cpu") -> None:
        self._subject, self._device = subject, device
        try:
            self._tensors = safetensors.torch.load(_file_bytes(path))
        except (OSError, SafetensorError, ValueError, KeyError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ProtocolError(subject, f"{path.name} cannot be read: {cause}", _RULE) from None

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ProtocolError(self._subject, f"the tensor {name} is missing", _RULE)
        return self._tensors[name].to(self._device)

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self._tensors else None

    def result(self, name: str, dtype: torch.dtype, *shape: int | None) -> Tensor:
        """A tensor that must have this dtype and shape, where None is any length."""
        return self.shaped(name, shape, [dtype])

    def shaped(
        self,
        name: str,
        shape: Sequence[int | Lengths | None],
        dtypes: Sequence[torch.dtype] = (torch.float32,),
    ) -> Tensor:
        """A tensor that must have this shape and one of these dtypes."""
        tensor = self[name]
        fits = tensor.ndim == len(shape) and all(
            wanted.admit(got) if isinstance(wanted, Lengths) else wanted in (None, got)
            for wanted, got in zip(shape, tensor.shape, strict=True)
        )
        if tensor.dtype not in dtypes or not fits:
            lengths = ", ".join("n" if n is None else str(n) for n in shape)
            expected = f"{' or '.join(map(str, dict.fromkeys(dtypes)))} [{lengths}]"
            difference = f"{name}: expected {expected}, got {tensor.dtype} {list(tensor.shape)}"
            raise ProtocolError(self._subject, difference.replace("torch.", ""), _RULE)
        return tensor


def _file_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_TENSOR_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_TENSOR_FILE_BYTES >> 20} MiB")
    if not path.is_file():
        raise ValueError("it is not a regular file")
    return path.read_bytes()
