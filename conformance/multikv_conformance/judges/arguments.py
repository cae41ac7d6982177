"""Random arguments for a store, in each of the forms that the contract allows."""

import torch
from torch import Tensor

from multikv_contract import Dtype

_LARGEST_HALF = 2**12  # so that the results fit float16 too


def rounded(numbers: Tensor, dtype: Dtype) -> Tensor:
    """Floats that a store which works in `dtype` takes in without loss."""
    if dtype == "float32" or not numbers.is_floating_point():
        return numbers
    if dtype == "float16":
        numbers = numbers.float().clamp(-_LARGEST_HALF, _LARGEST_HALF).to(numbers.dtype)
    return numbers.to(getattr(torch, dtype)).to(numbers.dtype)


class Arguments:
    """Two of these draw the same numbers, which are exact in the dtype `working`.

    While `awkward`, an argument is a strided view, and if `narrows`, of its `narrow` dtype.
    """

    def __init__(self, device: str, narrows: bool) -> None:
        self.random = torch.Generator().manual_seed(0)
        self.awkward = False
        self.working: Dtype = "float32"
        self._device, self._narrows = device, narrows
        self._given: list[tuple[Tensor, Tensor]] = []

    def normal(self, *shape: int, narrow: torch.dtype | None = None) -> Tensor:
        return self.given(torch.randn(shape, generator=self.random), narrow)

    def whole(self, *shape: int, least: int = 0, narrow: torch.dtype | None = None) -> Tensor:
        numbers = torch.randint(least, least + 5, shape, generator=self.random)
        return self.given(numbers.float(), narrow)

    def given(self, numbers: Tensor, narrow: torch.dtype | None = None) -> Tensor:
        if self.awkward and self._narrows and narrow:
            numbers = rounded(numbers, self.working).to(narrow)
        numbers = rounded(numbers, self.working)
        spread = numbers.new_zeros(*numbers.shape, 1 + self.awkward, device=self._device)
        argument = spread[..., 0].copy_(numbers)
        self._given.append((argument, numbers))
        return argument

    def are_unchanged(self) -> bool:
        """Of the arguments drawn since this was last asked."""
        given, self._given = self._given, []
        return all(torch.equal(now.cpu().double(), drawn.double()) for now, drawn in given)
