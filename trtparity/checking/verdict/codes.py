"""Compares quantized values, in steps."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from trtparity.checking.verdict.compare import locate, same, slices_of, widened
from trtparity.graph.marks import Lossy
from trtparity.lowering.quantization.canonical import Dequantize, Quantize
from trtparity.quant import HALVES, Format
from trtparity.quant.blocks import spread
from trtparity.quant.ops import product_dtype
from trtparity.report import Difference

_TIE_WINDOW = 2 * torch.finfo(torch.float32).eps
"""Covers the roundings of a scale, its reciprocal, the product and the added zero point."""


def _position(codes: Tensor, format: Format) -> Tensor:
    if format.is_integer:
        return codes.double()
    return torch.bucketize(codes.float().abs(), format.magnitudes()) * codes.double().sign()


def compare_codes(
    where: str, op: Quantize, got: Tensor, exact_ties: bool
) -> tuple[Difference | None, Tensor, Tensor]:
    """`op` holds tensors. Returns the difference, eager's codes, and a mask of the NaN inputs."""
    shape = op.x.shape
    zero_point = None if op.zero_point is None else spread(op.zero_point, shape)
    steps = op.rule.scaled(op.x, spread(op.scale.to(product_dtype(op.scale.dtype)), shape))

    def codes(steps: Tensor) -> Tensor:
        return op.rule.codes(steps, zero_point, op.format, op.qmin, op.qmax)

    wanted, got, unspecified = codes(steps), widened(got), steps.isnan()
    wrong = (got != wanted) & ~(unspecified if op.format.is_integer else unspecified & got.isnan())
    exact = exact_ties or op.rule.compute in HALVES
    if not exact and wrong.any():
        added_first = zero_point is not None and op.rule.zero_point != "after"
        window = _TIE_WINDOW * (
            steps.abs() + (zero_point.abs() if zero_point is not None and added_first else 0)
        )
        wrong &= ~((got >= codes(steps - window)) & (got <= codes(steps + window)))
    if not wrong.any():
        return None, wanted, unspecified
    apart = (_position(got, op.format) - _position(wanted, op.format)).abs()
    rule = "codes must match exactly" if exact else "codes must match, except by one step at a rounding tie"
    return locate(where, rule, got, wanted, wrong, apart), wanted, unspecified


def compare_dequantized(
    where: str, op: Dequantize, got: Tensor, wanted: Tensor, loss: Lossy | None, unspecified: Tensor | None
) -> Difference | None:
    """`op` holds tensors. Only a declared `loss` is allowed, whose bound follows from each value."""

    def differing(got: Tensor, wanted: Tensor) -> Tensor:
        got, wanted = widened(got), widened(wanted)
        wrong = ~same(got, wanted)
        return wrong & ~((got - wanted).abs() <= loss.bound(op, {}, wanted.to(op.dtype))) if loss else wrong

    if not any(differing(*each).any() for each in slices_of(got, wanted)):
        return None
    wrong, got, wanted = differing(got, wanted), widened(got), widened(wanted)
    if unspecified is not None:
        wrong &= ~unspecified
    difference = locate(where, "dequantized values must match exactly", got, wanted, wrong)
    if difference is None or not op.format.is_integer:
        return difference
    scale = float(spread(op.scale.double(), got.shape).expand(got.shape)[tuple(difference.index)].abs())
    error = abs(difference.got - difference.wanted)
    return replace(difference, steps=float(f"{error * scale if op.divide else error / (scale or 1):.3g}"))
