"""`cumsum`, as the cumulative layer or, before TensorRT 10.8, as a loop."""

from __future__ import annotations

from typing import Any

import torch

from trtparity._host.builder import capabilities
from trtparity.converters.net import Net, Tensor
from trtparity.converters.scans.dtypes import Scan, check_scan
from trtparity.graph.marks import HAS_TWIN
from trtparity.registry import converter


@converter(torch.ops.aten.cumsum.default, check=check_scan)
def cumsum(ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Tensor:
    net = Net(ctx, name)
    scan = Scan.begin(net, args[0])
    if capabilities.has("cumulative"):
        net.report("native")
        return scan.finish(_sum_in_one_layer(net, scan.x, scan.axis, len(scan.shape)))
    net.report("emulated", "this TensorRT has no cumulative layer, so a loop sums; TensorRT 10.8 has one")
    if scan.is_empty:
        return scan.finish(net.add("identity", scan.x))
    return scan.finish(_sum_in_a_loop(net, scan.x, scan.axis))


def _sum_in_one_layer(net: Net, x: Tensor, axis: int, rank: int) -> Tensor:
    summed = rank - 1 if HAS_TWIN in net.node.meta else axis  # twins on one axis have different inputs
    along = net.constant(torch.tensor(summed, dtype=torch.int32))
    x = net.swap_axes(x, rank, axis, summed)
    total = net.add("cumulative", x, along, net.trt.CumulativeOperation.SUM, False, False)
    return net.swap_axes(total, rank, axis, summed)


def _sum_in_a_loop(net: Net, x: Tensor, axis: int) -> Tensor:
    length = net.reshape(net.cast(net.size(x, axis), torch.int32), [])
    # Zeros from `x < x`: they follow a dynamic shape, and leave no constant for a refit to ask about.
    zeros = net.cast(net.binary("LESS", x, x), net.dtype(x))
    start = net.add("reduce", zeros, net.trt.ReduceOperation.SUM, 1 << axis, False)

    loop = net.network.add_loop()
    net.named(loop.add_trip_limit(length, net.trt.TripLimit.COUNT), "trip_limit")
    element = net.named(loop.add_iterator(x, axis, False), "iterator").get_output(0)
    running = net.named(loop.add_recurrence(start), "recurrence")
    total = net.binary("SUM", running.get_output(0), element)
    running.set_input(1, total)
    totals = net.named(loop.add_loop_output(total, net.trt.LoopOutput.CONCATENATE, axis), "loop_output")
    totals.set_input(1, length)
    return totals.get_output(0)
