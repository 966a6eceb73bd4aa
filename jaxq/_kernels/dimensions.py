"""The axes of a product of activations `x` with a weight `w`, as in `lax.dot_general`."""

from typing import NamedTuple

Axes = tuple[int, ...]


class Dimensions(NamedTuple):
    """The result has the batch axes, then the free axes of `x`, then those of `w`."""

    x_contracted: Axes
    w_contracted: Axes
    x_batch: Axes = ()
    w_batch: Axes = ()

    @property
    def numbers(self) -> tuple[tuple[Axes, Axes], tuple[Axes, Axes]]:
        return (self.x_contracted, self.w_contracted), (self.x_batch, self.w_batch)

    @property
    def swapped(self) -> "Dimensions":
        return Dimensions(self.w_contracted, self.x_contracted, self.w_batch, self.x_batch)

    def x_free(self, ndim: int) -> Axes:
        return tuple(a for a in range(ndim) if a not in self.x_contracted + self.x_batch)

    def w_free(self, ndim: int) -> Axes:
        return self.swapped.x_free(ndim)

    def unswap(self, x_ndim: int, w_ndim: int) -> Axes:
        """The transposition from the result of the swapped product to the result of this one."""
        batch, x_free, w_free = len(self.x_batch), self.x_free(x_ndim), self.w_free(w_ndim)
        middle = batch + len(w_free)
        return (*range(batch), *range(middle, middle + len(x_free)), *range(batch, middle))
