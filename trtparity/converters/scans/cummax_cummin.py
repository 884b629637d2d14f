"""`cummax` and `cummin`. The later of two ties wins, and a NaN yields only to a later NaN."""

from __future__ import annotations

import math
from typing import Any

import torch

from trtparity.converters.net import Net, Tensor
from trtparity.converters.scans.associative_scan import Operation, State, associative_scan
from trtparity.converters.scans.dtypes import Scan, check_scan, readers_of
from trtparity.converters.scans.rows import Rows
from trtparity.registry import converter

aten = torch.ops.aten


@converter(aten.cummax.default, check=check_scan)
@converter(aten.cummin.default, check=check_scan)
def running_extreme(
    ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> tuple[Tensor, Tensor | None]:
    net = Net(ctx, name)
    scan = Scan.begin(net, args[0])
    if scan.is_empty:
        return scan.finish(net.add("identity", scan.x)), net.add("cast", scan.x, net.type(torch.int64))
    rows = Rows(scan)
    state = [rows.flatten(scan.x, rows.length)]
    if len(readers_of(net.node, 0)) < len(net.node.users):  # something wants the indices
        fits_int32 = rows.longest is not None and rows.longest < 2**31
        state.append(rows.positions(torch.int32 if fits_int32 else torch.int64))
    operation = _extreme(net, target is aten.cummax.default, scan.result.is_floating_point, len(state))
    values, *indices = map(rows.restore, associative_scan(rows, operation, tuple(state)))
    return scan.finish(values), net.cast(scan.shaped(indices[0]), torch.int64) if indices else None


def _extreme(net: Net, largest: bool, is_float: bool, parts: int) -> Operation:
    beats = "GREATER" if largest else "LESS"

    def combine(earlier: State, later: State) -> State:
        a, b = earlier[0], later[0]
        stays = net.binary(beats, a, b)
        if is_float:  # MAX and MIN may drop a NaN. Every comparison with one is false.
            stays = net.binary("AND", net.binary("OR", stays, net.unary("ISNAN", a)), _is_number(net, b))
        return tuple(net.select(stays, old, new) for old, new in zip(earlier, later, strict=True))

    lowest, highest = (-math.inf, math.inf) if is_float else (-(2**63), 2**63 - 1)
    return Operation(combine, (lowest if largest else highest, 0)[:parts])


def _is_number(net: Net, x: Tensor) -> Tensor:
    return net.unary("NOT", net.unary("ISNAN", x))
