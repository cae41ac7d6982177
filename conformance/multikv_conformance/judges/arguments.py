"""Random arguments for a store, in each of the forms that the contract allows."""

import torch
from torch import Tensor


class Arguments:
    """Two of these draw the same numbers.

    While `awkward`, an argument is a strided view, and if `narrows`, of its `narrow` dtype.
    """

    def __init__(self, device: str, narrows: bool) -> None:
        self.random = torch.Generator().manual_seed(0)
        self.awkward = False
        self._device, self._narrows = device, narrows
        self._given: list[tuple[Tensor, Tensor]] = []

    def normal(self, *shape: int, narrow: torch.dtype | None = None) -> Tensor:
        return self.given(torch.randn(shape, generator=self.random), narrow)

    def whole(self, *shape: int, least: int = 0, narrow: torch.dtype | None = None) -> Tensor:
        numbers = torch.randint(least, least + 5, shape, generator=self.random)
        return self.given(numbers.float(), narrow)

    def given(self, numbers: Tensor, narrow: torch.dtype | None = None) -> Tensor:
        if self.awkward and self._narrows and narrow:
            numbers = numbers.to(narrow)
        spread = numbers.new_zeros(*numbers.shape, 1 + self.awkward, device=self._device)
        argument = spread[..., 0].copy_(numbers)
        self._given.append((argument, numbers))
        return argument

    def are_unchanged(self) -> bool:
        """Of the arguments drawn since this was last asked."""
        given, self._given = self._given, []
        return all(torch.equal(now.cpu().double(), drawn.double()) for now, drawn in given)
