"""`trtparity.round_to_blocks`: MX and NVFP4, where each block takes its scale from its own values.

The arithmetic here uses only ops that convert, so it is both the eager kernel and the emulation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trtparity.quant import exponents
from trtparity.quant.formats import FORMATS, Format, format_named
from trtparity.quant.ops import define, dequantize, quantize
from trtparity.quant.rounding import Rounding

FP8_RULES = ("tensorrt_fp8", "torchao_fp8", "compressed_tensors_fp8")
"""FP8 scales under one outer scale, as in NVFP4; that of compressed-tensors divides them.
The rules for E8M0 scales are `exponents.RULES`."""


class BlockScaling(NamedTuple):
    """The arguments of the op after the data."""

    outer_scale: Tensor | None
    format: Format
    block: int
    rule: str

    @staticmethod
    def of(outer_scale: Tensor | None, format: str, block: int, rule: str) -> BlockScaling:
        if rule not in (*FP8_RULES, *exponents.RULES):
            raise ValueError(f"unknown rule {rule!r}; use one of {', '.join((*FP8_RULES, *exponents.RULES))}")
        if block < 1:
            raise ValueError(f"a block cannot have {block} elements; pass a positive size")
        return BlockScaling(outer_scale, format_named(format), block, rule)

    def outer(self, like: Tensor) -> Tensor:
        if self.outer_scale is None:
            return torch.ones(1, 1, dtype=torch.float32, device=like.device)
        return self.outer_scale.float().reshape(1, 1)

    def encode(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """For a matrix with a block in each row, the codes and each row's scale: FP8, or a power of two."""
        dtype, blocks = blocks.dtype, blocks.float()
        if self.rule not in FP8_RULES:
            byte = exponents.exponent_bytes(blocks, exponents.RULES[self.rule], self.format)
            return self.codes_under(blocks, byte), exponents.powers(byte)
        outer, fp8 = self.outer(blocks), FORMATS["fp8"]
        ideal_scales = blocks.abs().amax(1, keepdim=True) / float(self.format.highest)
        if self.rule == "torchao_fp8":
            scales = quantize(ideal_scales, outer, format="fp8", qmin=fp8.smallest_normal)
            multiplier = outer.reciprocal() / dequantize(scales, torch.ones_like(outer))
            return self._codes(blocks, multiplier, Rounding(scaling="multiply")), scales
        if self.rule == "compressed_tensors_fp8":
            wanted, one = ideal_scales.to(dtype).float() * outer, torch.ones_like(outer)
            # A scale that would round to 0 becomes FP8's epsilon.
            scales = quantize(wanted.masked_fill(wanted <= 2.0**-10, 0.125), one, format="fp8")
            return self._codes(blocks, dequantize(scales, one) / outer, Rounding()), scales
        scales = quantize(ideal_scales, outer, format="fp8")
        divisor = dequantize(scales, outer)
        return self._codes(blocks, divisor.masked_fill(divisor == 0.0, 1.0), Rounding()), scales

    def codes_under(self, blocks: Tensor, byte: Tensor) -> Tensor:
        away = self.rule.startswith("fbgemm") or self.format.mantissa_bits == 0
        rounding = Rounding(scaling="multiply", ties="away" if away else "even")
        return self._codes(blocks, exponents.multipliers(byte, exponents.RULES[self.rule]), rounding)

    def _codes(self, blocks: Tensor, scale: Tensor, rounding: Rounding) -> Tensor:
        return quantize(blocks, scale, format=self.format.name, qmin=-self.format.highest, rounding=rounding)

    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if self.rule in FP8_RULES:
            outer = self.outer(codes).reshape([1] * scales.dim())
            scales = dequantize(scales, outer, divide=self.rule == "compressed_tensors_fp8")
        return dequantize(codes, scales, format=self.format.name, dtype=dtype)

    def rounded(self, x: Tensor) -> Tensor:
        def round_trip(x: Tensor) -> Tensor:
            return self.decode(*self.encode(x.reshape(-1, self.block)), x.dtype).reshape(x.shape)

        return in_whole_blocks(round_trip, x, self.block)


def padded_to_blocks(x: Tensor, block: int) -> Tensor:
    """`x` itself, or with zeros that fill its last block."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    size = x.shape[-1]
    if statically_known_true(size % block == 0):
        return x
    return torch.nn.functional.pad(x, (0, (size + block - 1) // block * block - size))


def in_whole_blocks(function: Callable[[Tensor], Tensor], x: Tensor, block: int) -> Tensor:
    """Applies a function that keeps shapes, and needs blocks that divide the last axis."""
    if isinstance(x.numel(), int) and not x.numel():
        return x.clone()
    padded = padded_to_blocks(x, block)
    return function(x) if padded is x else function(padded).narrow(-1, 0, x.shape[-1])


def _empty(x: Tensor, outer_scale: Tensor | None, format: str, block: int, rule: str) -> Tensor:
    BlockScaling.of(outer_scale, format, block, rule)
    if not x.is_floating_point() or not x.dim():
        raise ValueError(f"cannot split {x.dim()}-d {x.dtype} into blocks; pass floats with an axis")
    return x.new_empty(x.shape)


def _round_to_blocks(x: Tensor, outer_scale: Tensor | None, format: str, block: int, rule: str) -> Tensor:
    result = _empty(x, outer_scale, format, block, rule)
    return result.copy_(BlockScaling.of(outer_scale, format, block, rule).rounded(x.detach()))


ROUND_TO_BLOCKS = define(
    "round_to_blocks(Tensor x, Tensor? outer_scale, str format, int block, str rule) -> Tensor",
    _round_to_blocks,
    _empty,
)
