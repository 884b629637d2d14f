"""`logcumsumexp`, as a scan of `logaddexp`."""

from __future__ import annotations

import math
from typing import Any

import torch

from trtparity.converters.net import Net, Tensor
from trtparity.converters.scans.associative_scan import Operation, State, associative_scan
from trtparity.converters.scans.dtypes import Scan, check_scan
from trtparity.converters.scans.rows import Rows
from trtparity.registry import converter


@converter(torch.ops.aten.logcumsumexp.default, check=check_scan)
def logcumsumexp(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Tensor:
    net = Net(ctx, name)
    scan = Scan.begin(net, args[0])
    if scan.is_empty:
        return scan.finish(net.add("identity", scan.x))
    rows = Rows(scan)
    zero = rows.number(0.0, torch.float32)

    def logaddexp(earlier: State, later: State) -> State:
        (a,), (b,) = earlier, later
        # Selects keep a NaN on one side or the other, where MAX and MIN may drop it.
        falls = net.binary("GREATER", a, b)
        high, low = net.select(falls, a, b), net.select(falls, b, a)
        # The difference of two equal infinities is NaN.
        gap = net.select(net.binary("EQUAL", a, b), zero, net.binary("SUB", low, high))
        excess = net.add("activation", gap, net.trt.ActivationType.SOFTPLUS, alpha=1.0, beta=1.0)
        return (net.binary("SUM", high, excess),)

    (x,) = associative_scan(rows, Operation(logaddexp, (-math.inf,)), (rows.flatten(scan.x, rows.length),))
    return scan.finish(rows.restore(x))
