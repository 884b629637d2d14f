"""torchao's affine ops. Each takes the shape of one block, and its parameters in any shape."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.lowering.quantization.frontends.parameters import (
    broadcast,
    computes_scales,
    format_of,
    narrowest,
)
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import HALVES, Rounding, dequantize, quantize
from trtparity.quant.blocks import in_blocks, split
from trtparity.registry import Refusal, frontend


def _counts(x: Tensor, block_size: Sequence[int]) -> list[int]:
    return [
        1 if statically_known_true(size == block) else size // block
        for size, block in zip(x.shape, block_size, strict=True)
    ]


def _range(dtype: torch.dtype, qmin: Any, qmax: Any) -> tuple[float, float]:
    if integer := re.fullmatch(r"torch\.(u?)int(\d+)", str(dtype)):  # iinfo lacks the sub-byte types
        span = 2 ** int(integer[2])
        lowest, highest = (0, span - 1) if integer[1] else (-span // 2, span // 2 - 1)
    else:
        lowest, highest = torch.finfo(dtype).min, torch.finfo(dtype).max
    return float(lowest if qmin is None else qmin), float(highest if qmax is None else qmax)


def _reduced(x: Tensor, counts: Sequence[int], reduce: Any) -> Tensor:
    blocks, within = split(x, counts)
    return reduce(blocks, within, keepdim=True).reshape(counts) if within else x


@frontend("torchao.choose_qparams_affine")
@computes_scales
def choose_qparams_affine(
    x: Tensor,
    mapping_type: str,
    block_size: Sequence[int],
    target_dtype: torch.dtype,
    quant_min: Any = None,
    quant_max: Any = None,
    eps: float | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_point_dtype: torch.dtype | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    (qmin, qmax), counts = _range(target_dtype, quant_min, quant_max), _counts(x, block_size)
    if all(block == 1 for block in block_size):  # a reduction over no axis is one over all
        counts = [1] * x.dim()
    lowest = _reduced(x, counts, torch.amin).clamp(max=0.0)
    highest = _reduced(x, counts, torch.amax).clamp(min=0.0)
    if mapping_type == "ASYMMETRIC":
        scale = (highest - lowest) / (qmax - qmin)
    elif mapping_type == "SYMMETRIC":
        scale = torch.maximum(-lowest, highest) / ((qmax - qmin) / 2)
    else:
        below, above = lowest / qmin, highest / qmax
        scale = torch.where(below > above, below, above)
    scale = scale.clamp(min=torch.finfo(x.dtype).smallest_normal if eps is None else eps)
    if mapping_type == "ASYMMETRIC":
        zero_point = (-(lowest / scale).round() + qmin).clamp(qmin, qmax).to(zero_point_dtype or torch.int32)
    else:
        middle = int((qmax + qmin + 1) / 2)
        zero_point = torch.full(counts, middle, dtype=x.dtype, device=x.device).to(
            zero_point_dtype or x.dtype
        )
    if not keepdim:
        kept = zip(counts, x.shape, block_size, strict=True)
        counts = [n for n, size, block in kept if _is_kept(size, block) and set(block_size) != {1}]
    return scale.to(scale_dtype or x.dtype).reshape(counts), zero_point.reshape(counts)


def _is_kept(size: int, block: int) -> bool:
    return statically_known_true(block == 1) or not statically_known_true(size == block)


@frontend("torchao.quantize_affine")
def quantize_affine(
    x: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor,
    output_dtype: torch.dtype,
    quant_min: Any = None,
    quant_max: Any = None,
) -> Tensor:
    (qmin, qmax), counts = _range(output_dtype, quant_min, quant_max), _counts(x, block_size)
    is_sub_byte = re.fullmatch(r"torch\.uint[1-7]", str(output_dtype))
    format = "uint8" if is_sub_byte else format_of(output_dtype)
    scale, zero_point = scale.reshape(counts), zero_point.reshape(counts)
    compute = torch.promote_types(x.dtype, scale.dtype)
    if (wider := torch.promote_types(compute, zero_point.dtype)) != compute:  # only the sum is that wide
        x = in_blocks(torch.mul, x, scale.reciprocal()).to(wider)
        scale, compute = torch.ones([1] * x.dim(), dtype=wider, device=x.device), wider
    rounding = Rounding(compute, "reciprocal", grid="integer")
    return quantize(x, scale, zero_point, format=format, qmin=qmin, qmax=qmax, rounding=rounding)


@frontend("torchao.dequantize_affine")
def dequantize_affine(
    codes: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    input_dtype: torch.dtype,
    quant_min: Any = None,
    quant_max: Any = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    counts = _counts(codes, block_size)
    scale = scale.reshape(counts).to(torch.promote_types(output_dtype, scale.dtype))
    if zero_point is not None:
        zero_point = _as_subtracted(zero_point.reshape(counts), output_dtype)
    is_exact = codes.itemsize == 1 and (zero_point is None or _difference_is_exact(codes, zero_point))
    codes, zero_point, format = narrowest(codes, zero_point, _range(input_dtype, quant_min, quant_max))
    if output_dtype not in HALVES or is_exact or (scale.dtype == output_dtype and codes.itemsize == 1):
        return dequantize(codes, scale, zero_point, format=format, dtype=output_dtype)
    # Eager rounds the codes to the output's type, and again after taking the zero point off.
    one = torch.ones([1] * codes.dim(), dtype=output_dtype, device=codes.device)
    steps = dequantize(codes, one, format=format, dtype=output_dtype)
    if zero_point is not None:
        steps = in_blocks(torch.sub, steps, zero_point.to(output_dtype))
    return in_blocks(torch.mul, steps.to(scale.dtype), scale).to(output_dtype)


def _as_subtracted(zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    """In the output's type, as in eager. Whole numbers go back to integers, which codes can absorb."""
    if zero_point.itemsize == 1 and not zero_point.is_floating_point():
        return zero_point
    zero_point = zero_point.to(dtype)
    is_whole = is_constant(zero_point) and torch.equal(zero_point.int().to(dtype), zero_point)
    return zero_point.int() if is_whole else zero_point


def _difference_is_exact(codes: Tensor, zero_point: Tensor) -> bool:
    """Whether bf16 holds every difference, which it does for whole numbers up to 256."""
    if codes.is_floating_point() or zero_point.is_floating_point():
        return False
    if zero_point.dtype == codes.dtype:
        return True
    limits = torch.iinfo(codes.dtype)
    return is_constant(zero_point) and all(limits.min <= int(z) <= limits.max for z in zero_point.aminmax())


@frontend("torchao.choose_scale_float8")
@computes_scales
def choose_scale_float8(
    tensor: Tensor,
    block_size: Sequence[int],
    float8_dtype: torch.dtype = torch.float8_e4m3fn,
    scale_dtype: torch.dtype = torch.float32,
    hp_value_lb: float | None = None,
    hp_value_ub: float | None = None,
) -> Tensor:
    if scale_dtype != torch.float32:
        raise Refusal("its scale is a rounded logarithm, which may differ by device; use float32 scales")
    counts = _counts(tensor, block_size)
    largest = _reduced(tensor.abs(), counts, torch.amax)
    if hp_value_lb is not None or hp_value_ub is not None:
        largest = largest.clamp(hp_value_lb, hp_value_ub)
    return (largest / torch.finfo(float8_dtype).max).float()


@frontend("torchao.quantize_affine_float8_non_decomposed")
def quantize_float8(tensor: Tensor, scale: Tensor, float8_dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    return quantize(tensor, broadcast(scale.float(), tensor), format=format_of(float8_dtype))


@frontend("torchao.dequantize_affine_float8_non_decomposed")
def dequantize_float8(tensor: Tensor, scale: Tensor, output_dtype: torch.dtype = torch.float32) -> Tensor:
    scale = broadcast(scale.float(), tensor)
    return dequantize(tensor, scale, format=format_of(tensor.dtype), dtype=output_dtype)
