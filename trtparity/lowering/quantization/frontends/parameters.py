"""Brings the scales and zero points of other libraries to the data's rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.lowering.rewriter.provenance import emulates
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import format_stored_as
from trtparity.registry import Refusal

computes_scales = emulates("scales are computed by ordinary layers")


def per_tensor(value: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """From a number, which becomes `dtype`, or a tensor of one element."""
    if isinstance(value, Tensor):
        return value.reshape([1] * like.dim())
    return torch.full([1] * like.dim(), number(value, "scale or zero point"), dtype=dtype, device=like.device)


def per_channel(values: Tensor, like: Tensor, axis: int) -> Tensor:
    shape = [1] * like.dim()
    shape[axis] = -1
    return values.reshape(shape)


def broadcast(values: Tensor, like: Tensor) -> Tensor:
    """From a tensor that broadcasts against the data."""
    if values.dim() > like.dim():
        return values.reshape(values.shape[values.dim() - like.dim() :])
    return (
        values
        if values.dim() == like.dim()
        else values.reshape([1] * (like.dim() - values.dim()) + [*values.shape])
    )


def number(value: Any, what: str) -> Any:
    if not is_constant(value):
        raise Refusal(f"its {what} is known only at run time; make it a constant of the model")
    return value.item() if isinstance(value, Tensor) else value


def format_of(dtype: torch.dtype) -> str:
    try:
        return format_stored_as(dtype).name
    except ValueError as error:
        raise Refusal(str(error)) from error


def narrowest(
    codes: Tensor, zero_point: Tensor | None, declared: tuple[float, float] | None
) -> tuple[Tensor, Tensor | None, str]:
    """Codes, zero point and format: INT4 for a weight that declares 4 bits and really keeps to them."""
    format = format_of(codes.dtype)
    is_byte_weight = is_constant(codes) and format in ("int8", "uint8") and codes.numel() > 0
    if declared is None or declared[1] - declared[0] > 15 or not is_byte_weight:
        return codes, zero_point, format
    lowest, highest = int(codes.min()), int(codes.max())
    shift = 0 if lowest >= -8 and highest <= 7 else int(declared[0]) + 8
    if (
        lowest - shift < -8
        or highest - shift > 7
        or (shift and zero_point is not None and zero_point.is_floating_point())
    ):
        return codes, zero_point, format
    if not shift:
        return codes.to(torch.int8), zero_point, "int4"
    zero_point = per_tensor(0, codes, torch.int32) if zero_point is None else zero_point
    return (codes.short() - shift).to(torch.int8), zero_point.int() - shift, "int4"
