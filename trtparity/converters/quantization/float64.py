"""Eager's product of codes and a constant float64 scale, in a TensorRT that has no float64."""

from __future__ import annotations

import torch

from trtparity.converters.net import Net, Tensor
from trtparity.converters.quantization.scales import Blocks
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.canonical import Dequantize


def refuse_exact_product(op: Dequantize) -> str | None:
    """`op` holds nodes."""
    zero_point = op.zero_point
    known = zero_point is None or zero_point.op == "get_attr" or not value_of(zero_point).is_floating_point()
    if op.format.is_integer and known and not op.divide:
        return None
    return "TensorRT has no float64 for this scale; use a float32 scale, or pass truncate_double=True"


def multiply_exactly(net: Net, codes: Tensor, op: Dequantize, blocks: Blocks) -> Tensor:
    """Works in int64 on the scale's mantissa, so that only the cast to fp32 rounds."""
    nodes = Dequantize.of(net.node.args)
    ordinary = op.scale.isfinite() & (op.scale != 0)
    fraction, exponent = torch.frexp(op.scale.where(ordinary, 1.0))
    bits = min(53, 61 - op.format.bits)
    mantissa = (fraction * 2.0**bits).round()
    steps = net.cast(codes, torch.int64)
    is_fractional = op.zero_point is not None and net.dtype(op.zero_point).is_floating_point
    if op.zero_point is not None and not is_fractional:
        steps = net.binary("SUB", steps, blocks.parameter(op.zero_point, nodes.zero_point, torch.int64))
    product = net.binary("PROD", steps, blocks.parameter(mantissa, nodes.scale, torch.int64))
    if is_fractional:
        offset = (op.zero_point.double() * mantissa).round()
        like = nodes.scale if offset.shape == op.scale.shape else nodes.zero_point
        product = net.binary("SUB", product, blocks.parameter(offset, like, torch.int64))
    product = net.binary("PROD", net.cast(product, torch.float32), 2.0 ** (1 - bits))
    power = torch.exp2(exponent.double() - 1).where(ordinary, op.scale)
    return net.binary("PROD", product, blocks.parameter(power, nodes.scale, torch.float32))
