"""A tensor as rows along its scan axis, and the layers that move their elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from trtparity.converters.net import Tensor
from trtparity.converters.scans.dtypes import Scan
from trtparity.graph.sizes import size_range

Size = Any
"""An `int`, or a shape tensor of one element."""

RANK = 4


class Rows:
    """Tensors of shape (outer, length, 1, inner). That needs no transpose, whatever the axis and the rank.

    The third axis has room for the elements of a block.
    """

    def __init__(self, scan: Scan) -> None:
        self.net = scan.net
        self._sizes: list[Size] = scan.net.sizes_of(scan.x, scan.shape)
        self.length: Size = self._sizes[scan.axis]
        self.longest = size_range(scan.shape[scan.axis])[1]
        """The most that `length` can be, if there is a limit."""
        self._outer = self._product(self._sizes[: scan.axis])
        self._inner = self._product(self._sizes[scan.axis + 1 :])

    def calculate(self, operation: str, a: Size, b: Size) -> Tensor:
        """Arithmetic on sizes. Their constants are part of the shapes, so a refit never asks for them."""
        a, b = (self.net.constant(torch.tensor([each])) if isinstance(each, int) else each for each in (a, b))
        return self.net.binary(operation, a, b)

    def _product(self, sizes: Sequence[Size]) -> Size:
        static = math.prod(each for each in sizes if isinstance(each, int))
        dynamic = [each for each in sizes if not isinstance(each, int)]
        return functools.reduce(functools.partial(self.calculate, "PROD"), dynamic, static)

    def blocks(self, length: Size, width: int) -> Size:
        """How many blocks of `width` elements cover `length`."""
        if isinstance(length, int):
            return -(-length // width)
        return self.calculate("FLOOR_DIV", self.calculate("SUM", length, width - 1), width)

    def number(self, value: float, dtype: torch.dtype) -> Tensor:
        return self.net.scalar(value, dtype, RANK)

    def flatten(self, x: Tensor, *lengths: Size) -> Tensor:
        """`x` as rows, whose length is the product of `lengths`."""
        return self.net.reshape(x, [self._outer, self._product(lengths), 1, self._inner])

    def restore(self, x: Tensor) -> Tensor:
        """Whole rows in the scan's own shape."""
        return self.net.reshape(x, self._sizes)

    def take(self, x: Tensor, start: int, count: Size, step: int = 1, outside: Tensor = None) -> Tensor:
        """`count` elements of each row. Positions past its end need `outside`, a 0-d tensor.

        Their values must not matter: standard TensorRT fills no int64, so there the row repeats instead.
        """
        modes = self.net.trt.SampleMode
        mode = modes.STRICT_BOUNDS if outside is None else modes.WRAP if self.wraps(x) else modes.FILL
        return self._slice(
            x, (0, start, 0, 0), count, (1, step, 1, 1), mode, outside if mode == modes.FILL else None
        )

    def wraps(self, x: Tensor) -> bool:
        return self.net.dtype(x) == torch.int64

    def repeated(self, value: Tensor, count: Size) -> Tensor:
        """Rows of `count` copies of a 0-d tensor."""
        one = self.net.reshape(value, [1] * RANK)
        return self._slice(one, [0] * RANK, count, [0] * RANK, self.net.trt.SampleMode.STRICT_BOUNDS)

    def filled_like(self, x: Tensor, value: Tensor) -> Tensor:
        """Computed from `x`, since the builder would store `repeated` as a constant and read it."""
        never = self.net.binary("LESS", x, x)
        return self.net.select(never, x, self.net.reshape(value, [1] * RANK))

    def _slice(
        self,
        x: Tensor,
        start: Sequence[int],
        count: Size,
        step: Sequence[int],
        mode: Any,
        fill: Tensor = None,
    ) -> Tensor:
        sizes = [self._outer, count, 1, self._inner]
        inputs = {} if fill is None else {4: fill}
        if not all(isinstance(each, int) for each in sizes):
            inputs[2], sizes = self.net.sizes(sizes), [1] * RANK
        return self.net.add("slice", x, start, sizes, step, inputs=inputs, mode=mode)

    def count_up(self, length: Size, dtype: torch.dtype) -> Tensor:
        """The vector 0, 1, 2 and so on."""
        net = self.net
        is_static = isinstance(length, int)
        return net.add(
            "fill",
            (length if is_static else 1,),
            net.trt.FillOperation.LINSPACE,
            net.type(dtype),
            inputs={} if is_static else {0: length},
            alpha=0,
            beta=1,
        )

    def positions(self, dtype: torch.dtype) -> Tensor:
        """Rows in which each element is its own index."""
        row = self.net.reshape(self.count_up(self.length, dtype), [1, self.length, 1, 1])
        return self._slice(row, [0] * RANK, self.length, (0, 1, 1, 0), self.net.trt.SampleMode.STRICT_BOUNDS)
