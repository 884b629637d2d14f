"""Eager's codes at ties for a source that quantizes in float64, in a TensorRT that has no float64."""

from __future__ import annotations

import functools

import torch

from trtparity.converters.net import Net, Tensor
from trtparity.converters.quantization.powers import power_below
from trtparity.converters.quantization.scales import Blocks
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.canonical import Quantize

_MOST_THRESHOLDS = 2**22


def is_tabulable(op: Quantize) -> bool:
    """`op` holds nodes."""
    parameters = [each for each in (op.scale, op.zero_point) if each is not None]
    size = (
        max(value_of(each).numel() for each in parameters)
        if all(p.op == "get_attr" for p in parameters)
        else None
    )
    return op.format.is_integer and size is not None and size * (op.qmax - op.qmin) <= _MOST_THRESHOLDS


def refuse_exact_ties(op: Quantize) -> str | None:
    """`op` holds nodes. A float64 scale that arrives at run time was truncated at the user's wish."""
    is_fp32 = op.scale.op != "get_attr" or value_of(op.scale).dtype != torch.float64
    whole = op.zero_point is None or not value_of(op.zero_point).is_floating_point()
    plain = op.rule.scaling == "reciprocal" and op.rule.zero_point != "fused" and op.format.is_integer
    if is_tabulable(op) or (is_fp32 and whole and plain):
        return None
    return (
        "exact_rounding cannot follow arithmetic that is wider than float32 here; "
        "use float32 scales and integer zero points, or turn exact_rounding off"
    )


def off_ties(net: Net, x: Tensor, steps: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """`steps`, with each value near a tie moved to the side on which float64's `x * (1 / scale)` lands.

    The fp32 `scale` is M * 2**e with M of 24 bits, so int64 holds what follows exactly. Off a true tie
    t, the side is that of `x - t * scale`. On one, the rounded reciprocal decides: it is off by
    R / 2**76, where R is the distance from 2**76 to the nearest multiple of M. That moves the product
    if it is over half a float64 step, and the move lasts if adding `zero_point` does not round it away.
    """
    binary = net.binary
    times, minus = functools.partial(binary, "PROD"), functools.partial(binary, "SUB")

    def whole(value: Tensor) -> Tensor:
        return net.cast(net.clip(value, -(2.0**60), 2.0**60), torch.int64)

    def sign(value: Tensor) -> Tensor:
        return net.unary("SIGN", net.cast(value, torch.float32))

    def modulo(value: Tensor, divisor: Tensor) -> Tensor:
        return minus(value, times(net.floor_divide(value, divisor), divisor))

    magnitude = net.unary("ABS", scale)
    unit = times(power_below(net, magnitude, 2.0**-100, 2.0**127), 2.0**-23)
    mantissa = binary("MAX", whole(binary("DIV", magnitude, unit)), 1)
    root = modulo(net.scalar(2**38, torch.int64, net.rank(scale)), mantissa)
    rest = modulo(times(root, root), mantissa)
    error = minus(times(net.floor_divide(times(rest, 2), mantissa), mantissa), rest)

    tie = binary("SUM", net.unary("FLOOR", steps), 0.5)
    quarters = whole(times(tie, 4.0))
    x_quarters = whole(times(binary("DIV", times(x, sign(scale)), unit), 4.0))
    side = sign(minus(x_quarters, times(quarters, mantissa)))

    power = power_below(net, net.unary("ABS", tie), 0.5, 2.0**23)
    drift = times(quarters, error)
    lasts = binary("GREATER", net.unary("ABS", drift), whole(times(power, 2.0**25)))
    if zero_point is not None:
        keeps_its_bits = binary("LESS", net.unary("ABS", binary("SUM", tie, zero_point)), times(power, 2.0))
        lasts = binary("AND", lasts, keeps_its_bits)
    side = net.select(binary("EQUAL", side, 0.0), times(sign(drift), net.cast(lasts, torch.float32)), side)
    is_near = binary("LESS", net.unary("ABS", minus(steps, tie)), 0.125)
    return net.select(is_near, binary("SUM", tie, times(side, 0.25)), steps)


def correct_ties(net: Net, x: Tensor, codes: Tensor, op: Quantize, blocks: Blocks) -> Tensor:
    """Moves `codes`, which are at most one off, by comparing `x` with the values at which eager's change."""
    nodes = Quantize.of(net.node.args)
    zero_point = torch.zeros_like(op.scale) if op.zero_point is None else op.zero_point
    shape = torch.broadcast_shapes(op.scale.shape, zero_point.shape)
    node = nodes.scale if shape == op.scale.shape else nodes.zero_point
    scale, zero_point = (each.expand(shape).reshape(-1, 1) for each in (op.scale, zero_point))
    sign = torch.where(scale < 0, -1.0, 1.0)
    table = _thresholds(op._replace(scale=scale.abs(), zero_point=zero_point))

    x = net.binary("PROD", x, blocks.parameter(sign.reshape(shape), node, torch.float32))
    first = (torch.arange(len(table)) * table.shape[1] - int(op.qmin)).reshape(shape)
    index = net.binary("SUM", net.cast(codes, torch.int32), blocks.parameter(first, node, torch.int32))
    index = net.binary("MAX", net.binary("MIN", index, table.numel() - 2), 0)  # a NaN's code is anything
    thresholds = net.tensor(table.flatten())
    own, following = (net.add("gather", thresholds, each, 0) for each in (index, net.binary("SUM", index, 1)))
    too_high = net.cast(net.binary("GREATER", x, own), torch.float32)
    too_low = net.cast(net.binary("GREATER", x, following), torch.float32)
    corrected = net.binary("SUM", net.binary("SUM", codes, net.binary("SUB", too_high, 1.0)), too_low)
    return net.clip(corrected, op.qmin, op.qmax)


def _thresholds(op: Quantize) -> torch.Tensor:
    """For each scale and code, the largest fp32 whose code is lower. Found by bisection on bit patterns."""

    def as_float(rank: torch.Tensor) -> torch.Tensor:
        return rank.abs().int().view(torch.float32) * rank.sign()

    wanted = torch.arange(op.qmin, op.qmax + 2, dtype=torch.float64)
    infinity = int(torch.tensor(torch.inf).view(torch.int32))
    lower = torch.full((len(op.scale), len(wanted)), -infinity)
    higher = torch.full_like(lower, infinity + 1)
    for _ in range(32):
        middle = (lower + higher) // 2
        steps = op.rule.scaled(as_float(middle), op.scale)
        reached = op.rule.codes(steps, op.zero_point, op.format, op.qmin, op.qmax) >= wanted
        lower, higher = lower.where(reached, middle), middle.where(reached, higher)
    return as_float(lower)
