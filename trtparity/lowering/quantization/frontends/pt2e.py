"""PyTorch's `quantized_decomposed` quantize and dequantize ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.lowering.quantization.frontends.fake_quantize import fake_quantize
from trtparity.lowering.quantization.frontends.parameters import (
    broadcast,
    format_of,
    narrowest,
    number,
    per_channel,
    per_tensor,
)
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import HALVES, Rounding, dequantize, quantize
from trtparity.quant.blocks import spread
from trtparity.registry import frontend


def _quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, qmin: Any, qmax: Any, dtype: torch.dtype, /, **rule: Any
) -> Tensor:
    rounding = Rounding(scaling="reciprocal", grid="integer", **rule)
    qmin, qmax = number(qmin, "quant_min"), number(qmax, "quant_max")
    return quantize(x, scale, zero_point, format=format_of(dtype), qmin=qmin, qmax=qmax, rounding=rounding)


def _dequantize(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    declared: tuple[int, int] | None = None,
) -> Tensor:
    """`((codes - zero_point) * scale).to(dtype)` with PyTorch's type promotion."""
    if zero_point is not None and not codes.is_floating_point():
        if zero_point.is_floating_point():
            scale = scale.to(torch.promote_types(scale.dtype, zero_point.dtype))
        elif zero_point.dtype == codes.dtype and codes.itemsize == 1 and _may_wrap(codes, zero_point):
            codes, zero_point = _wrapped_difference(codes, zero_point), None
    codes, zero_point, format = narrowest(codes, zero_point, declared)
    return dequantize(codes, scale, zero_point, format=format, dtype=dtype)


def _may_wrap(codes: Tensor, zero_point: Tensor) -> bool:
    if not is_constant(zero_point) or not zero_point.any():
        return not is_constant(zero_point)
    if not is_constant(codes):
        return True
    steps, limits = codes.short() - spread(zero_point, codes.shape), torch.iinfo(codes.dtype)
    return bool(steps.min() < limits.min or steps.max() > limits.max)


def _wrapped_difference(codes: Tensor, zero_point: Tensor) -> Tensor:
    """Eager subtracts a zero point of the codes' own type in that type, where it wraps."""
    if is_constant(codes) and is_constant(zero_point):
        return codes - spread(zero_point, codes.shape)
    lowest = torch.iinfo(codes.dtype).min
    steps = dequantize(codes, torch.ones([1] * codes.dim(), device=codes.device), zero_point)
    return (steps - torch.floor((steps - lowest) / 256) * 256).to(torch.int32)


@frontend("quantized_decomposed.quantize_per_tensor.default")
@frontend("quantized_decomposed.quantize_per_tensor.tensor")
@frontend("quantized_decomposed.quantize_per_tensor.tensor2")
def quantize_per_tensor(
    x: Tensor, scale: Any, zero_point: Any, quant_min: Any, quant_max: Any, dtype: torch.dtype
) -> Tensor:
    scale = per_tensor(scale, x, torch.float64)  # eager takes the reciprocal of a Python float
    scale = scale.float() if scale.dtype in HALVES else scale
    return _quantize(x, scale, per_tensor(zero_point, x, torch.int64), quant_min, quant_max, dtype)


@frontend("quantized_decomposed.dequantize_per_tensor.default")
@frontend("quantized_decomposed.dequantize_per_tensor.tensor")
@frontend("quantized_decomposed.dequantize_per_tensor.tensor2")
def dequantize_per_tensor(
    codes: Tensor,
    scale: Any,
    zero_point: Any,
    quant_min: Any,
    quant_max: Any,
    dtype: torch.dtype,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out_dtype, format = out_dtype or torch.float32, format_of(dtype)
    scale, zero_point = per_tensor(scale, codes, torch.float64), per_tensor(zero_point, codes, torch.int64)
    if out_dtype != torch.float64 and (is_constant(scale) or scale.dtype != torch.float64):
        scale = scale.float()
    if dtype.itemsize == 1 and not dtype.is_floating_point:
        return dequantize(codes, scale, zero_point, format=format, dtype=out_dtype)
    if is_constant(zero_point) and not zero_point.any() and (out_dtype not in HALVES or dtype.itemsize == 1):
        return dequantize(codes, scale, format=format, dtype=out_dtype)
    if dtype.itemsize <= 2 and out_dtype not in HALVES:
        return dequantize(codes, scale, zero_point, format=format, dtype=out_dtype)
    # Eager rounds the codes to `out_dtype`, and again after taking the zero point off.
    steps = dequantize(
        codes, torch.ones([1] * codes.dim(), device=codes.device), format=format, dtype=out_dtype
    )
    steps = steps - zero_point.float().to(out_dtype)
    return (steps.to(scale.dtype) * scale).to(out_dtype)


@frontend("quantized_decomposed.quantize_per_channel")
def quantize_per_channel(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
) -> Tensor:
    scales, zero_points = per_channel(scales, x, axis), per_channel(zero_points, x, axis)
    compute = torch.promote_types(scales.dtype, torch.float32)
    return _quantize(x, scales, zero_points, quant_min, quant_max, dtype, compute=compute)


@frontend("quantized_decomposed.dequantize_per_channel")
def dequantize_per_channel(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    zero_points = None if zero_points is None else per_channel(zero_points, codes, axis)
    return _dequantize(codes, per_channel(scales, codes, axis), zero_points, out_dtype or torch.float32)


@frontend("quantized_decomposed.fake_quant_per_channel")
def fake_quant_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    scales, zero_points = per_channel(scales.float(), x, axis), per_channel(zero_points.int(), x, axis)
    return fake_quantize(x, scales, zero_points, quant_min, quant_max)


@frontend("quantized_decomposed.quantize_per_token")
def quantize_per_token(
    x: Tensor, scales: Tensor, zero_points: Tensor, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Tensor:
    compute = torch.result_type(x, scales)
    scales, zero_points = broadcast(scales, x), broadcast(zero_points, x)
    return _quantize(
        x, scales, zero_points, quant_min, quant_max, dtype, compute=compute, zero_point="before"
    )


@frontend("quantized_decomposed.dequantize_per_token")
def dequantize_per_token(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    return _dequantize(codes, broadcast(scales, codes), broadcast(zero_points, codes), output_dtype)


def _per_group(values: Tensor, data: Tensor, group_size: int) -> Tensor:
    groups = max(data.shape[-1] // group_size, 1)
    return (
        values.reshape(1, 1)
        if isinstance(values.numel(), int) and values.numel() == 1
        else values.reshape(-1, groups)
    )


@frontend("quantized_decomposed.quantize_per_channel_group")
def quantize_per_channel_group(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    group_size: int = 128,
) -> Tensor:
    scales, zero_points = _per_group(scales, x, group_size), _per_group(zero_points, x, group_size)
    compute = torch.promote_types(x.dtype, scales.dtype)
    return _quantize(
        x, scales, zero_points, quant_min, quant_max, dtype, compute=compute, zero_point="before"
    )


@frontend("quantized_decomposed.dequantize_per_channel_group")
def dequantize_per_channel_group(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    group_size: int = 128,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    zero_points = None if zero_points is None else _per_group(zero_points, codes, group_size)
    scales = _per_group(scales, codes, group_size)
    return _dequantize(codes, scales, zero_points, output_dtype, declared=(quant_min, quant_max))


@frontend("quantized_decomposed.convert_element_type.no_fuse")
def convert_element_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)
