"""The `fake_quantize` ops that quantization-aware training leaves in a model."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from trtparity.lowering.quantization.frontends.parameters import number, per_channel, per_tensor
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import Rounding, dequantize, quantize
from trtparity.quant.formats import integer_format_for
from trtparity.registry import Refusal, frontend

aten = torch.ops.aten

LIVE_OBSERVER = (
    "its observer is still on, so its scale changes with every input; "
    "compile trtparity.prepare(model), which freezes the observers of a copy"
)


@functools.cache
def _fuses_a_float_zero_point() -> bool:
    """Whether eager adds it by a fused multiply-add, which depends on the CPU and shows at ties."""
    with _disable_current_modes():
        scale, zero_point = torch.tensor([[0.3], [-100.0]], dtype=torch.float32, device="cpu")
        x = (torch.arange(200, dtype=torch.float32, device="cpu")[None] + 0.5) * scale
        eager = torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, -128, 127)
        return not torch.equal((eager / scale + zero_point).round(), (x * (1 / scale) + zero_point).round())


def _rule(x: Tensor, zero_point: Tensor) -> Rounding:
    compute = torch.promote_types(x.dtype, torch.float32)
    if not zero_point.is_floating_point():
        return Rounding(compute, "reciprocal")
    return Rounding(compute, "reciprocal", zero_point="fused" if _fuses_a_float_zero_point() else "before")


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, qmin: int, qmax: int) -> Tensor:
    try:
        format = integer_format_for(qmin, qmax).name
    except ValueError as error:
        raise Refusal(str(error)) from error
    codes = quantize(x, scale, zero_point, format=format, qmin=qmin, qmax=qmax, rounding=_rule(x, zero_point))
    if zero_point.is_floating_point() and is_constant(scale) and is_constant(zero_point):
        scale = scale.double()  # as eager's kernel does with a float zero point
    return dequantize(codes, scale, zero_point, format=format, dtype=x.dtype)


def _with_mask(x: Tensor, scale: Tensor, zero_point: Tensor, qmin: int, qmax: int) -> tuple[Tensor, Tensor]:
    """The mask says which values were not clamped. It is dropped from the graph where nothing reads it."""
    steps = x.float() * scale.reciprocal()
    if zero_point.is_floating_point():
        steps = (steps + zero_point).round()
    else:
        steps = steps.round() + zero_point.float()
    return fake_quantize(x, scale, zero_point, qmin, qmax), (steps >= float(qmin)) & (steps <= float(qmax))


def _per_tensor(x: Tensor, scale: Any, zero_point: Any) -> tuple[Tensor, Tensor]:
    return per_tensor(scale, x, torch.float32).float(), per_tensor(zero_point, x, torch.int32).int()


def _per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    zero_point = zero_point.float() if zero_point.is_floating_point() else zero_point
    return per_channel(scale.float(), x, axis), per_channel(zero_point, x, axis)


@frontend(aten.fake_quantize_per_tensor_affine)
def per_tensor_affine(x: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    return fake_quantize(x, *_per_tensor(x, scale, zero_point), quant_min, quant_max)


@frontend(aten.fake_quantize_per_tensor_affine_cachemask)
def per_tensor_with_mask(
    x: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor]:
    return _with_mask(x, *_per_tensor(x, scale, zero_point), quant_min, quant_max)


@frontend(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def per_tensor_switched(
    x: Tensor, scale: Tensor, zero_point: Tensor, fake_quant_enabled: Tensor, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor]:
    values, mask = per_tensor_with_mask(x, scale, zero_point, quant_min, quant_max)
    return _switched(x, values, mask, fake_quant_enabled)


def _switched(x: Tensor, values: Tensor, mask: Tensor, enabled: Tensor) -> tuple[Tensor, Tensor]:
    if is_constant(enabled):
        return (values, mask) if enabled.item() else (x.clone(), mask | ~mask)
    off = per_tensor(enabled, x).int() == 0
    return torch.where(off, x, values), mask | off


@frontend(aten.fake_quantize_per_channel_affine)
def per_channel_affine(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    return fake_quantize(x, *_per_channel(x, scale, zero_point, axis), quant_min, quant_max)


@frontend(aten.fake_quantize_per_channel_affine_cachemask)
def per_channel_with_mask(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor]:
    return _with_mask(x, *_per_channel(x, scale, zero_point, axis), quant_min, quant_max)


def _learned(zero_point: Tensor, quant_min: int, quant_max: int) -> Tensor:
    return zero_point.float().round().clamp(float(quant_min), float(quant_max)).int()


@frontend(aten._fake_quantize_learnable_per_tensor_affine)
def learnable_per_tensor(
    x: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int, grad_factor: float = 1.0
) -> Tensor:
    return per_tensor_affine(x, scale, _learned(zero_point, quant_min, quant_max), quant_min, quant_max)


@frontend(aten._fake_quantize_learnable_per_channel_affine)
def learnable_per_channel(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> Tensor:
    return per_channel_affine(
        x, scale, _learned(zero_point, quant_min, quant_max), axis, quant_min, quant_max
    )


@frontend(aten._fused_moving_avg_obs_fq_helper_functional)
def fused_with_observer(
    x: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> tuple[Tensor, ...]:
    if not is_constant(observer_on) or number(observer_on, "observer switch"):
        raise Refusal(LIVE_OBSERVER)
    parameters = (
        _per_channel(x, scale, zero_point, ch_axis)
        if per_row_fake_quant
        else _per_tensor(x, scale, zero_point)
    )
    values, mask = _switched(x, *_with_mask(x, *parameters, quant_min, quant_max), fake_quant_on)
    return values, mask, *(state.clone() for state in (running_min, running_max, scale, zero_point))
