"""`cumprod`: int64 products, or fp32 products that carry an exponent of their own."""

from __future__ import annotations

import math
from typing import Any

import torch

from trtparity.converters.net import Net, Tensor
from trtparity.converters.scans.associative_scan import Operation, State, associative_scan
from trtparity.converters.scans.dtypes import Scan, check_scan
from trtparity.converters.scans.rows import Rows
from trtparity.registry import converter

# An exponent counts steps of 2**18, so five mantissas multiply well within fp32's range.
_HALF_STEP_BITS = 9
# Half of 14 steps is fp32's largest normal power of two whose reciprocal is normal too.
_MOST_STEPS = 14


@converter(torch.ops.aten.cumprod.default, check=check_scan)
def cumprod(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Tensor:
    net = Net(ctx, name)
    scan = Scan.begin(net, args[0])
    if scan.is_empty:
        return scan.finish(net.add("identity", scan.x))
    rows = Rows(scan)
    x = rows.flatten(scan.x, rows.length)
    if scan.result.is_floating_point:
        product = _WideProduct(rows)
        operation = Operation(product.combine, (1.0, 0), product.normalize)
        x = product.join(*associative_scan(rows, operation, product.split(x)))
    else:
        (x,) = associative_scan(rows, Operation(lambda a, b: (net.binary("PROD", a[0], b[0]),), (1,)), (x,))
    return scan.finish(rows.restore(x))


class _WideProduct:
    """Numbers as a mantissa and an exponent.

    A parallel scan multiplies stretches that eager never does. In plain fp32 their products can overflow
    while every prefix is in range, and 0 times that infinity is NaN. Here only the input makes a mantissa
    0, infinite or NaN, and scaling by powers of two adds no rounding.
    """

    def __init__(self, rows: Rows) -> None:
        net = self._net = rows.net
        # A table, because a GPU's POW need not be exact even for powers of two.
        half_steps = [2.0 ** (_HALF_STEP_BITS * each) for each in range(-_MOST_STEPS, _MOST_STEPS + 1)]
        self._half_steps = net.vector(half_steps, torch.float32)
        self._steps_per_log = rows.number(1 / (2 * _HALF_STEP_BITS * math.log(2)), torch.float32)
        self._fewest, self._most = (rows.number(each, torch.int32) for each in (-_MOST_STEPS, _MOST_STEPS))

    def split(self, x: Tensor) -> State:
        net = self._net
        steps = net.binary("PROD", net.unary("LOG", net.unary("ABS", x)), self._steps_per_log)
        # The cast of an infinity or a NaN may give anything, but no scale changes what they came from.
        exponent = self._limited(net.cast(steps, torch.int32))
        return self._scaled(x, net.binary("SUB", self._most, exponent)), exponent

    def join(self, mantissa: Tensor, exponent: Tensor) -> Tensor:
        return self._scaled(mantissa, self._net.binary("SUM", self._most, self._limited(exponent)))

    def combine(self, a: State, b: State) -> State:
        return self._net.binary("PROD", a[0], b[0]), self._net.binary("SUM", a[1], b[1])

    def normalize(self, state: State) -> State:
        mantissa, exponent = self.split(state[0])
        return mantissa, self._net.binary("SUM", state[1], exponent)

    def _limited(self, exponent: Tensor) -> Tensor:
        return self._net.binary("MIN", self._net.binary("MAX", exponent, self._fewest), self._most)

    def _scaled(self, x: Tensor, entry: Tensor) -> Tensor:
        half = self._net.add("gather", self._half_steps, entry, 0)
        return self._net.binary("PROD", self._net.binary("PROD", x, half), half)
