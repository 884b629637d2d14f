"""How a right engine may round unlike eager. Each allowance comes from eager, rerun with these changes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.verdict.compare import precision_of
from trtparity.graph.nodes import packet, schema
from trtparity.lowering.replacing import has_frontend
from trtparity.quant import DEQUANTIZE, QUANTIZE, QUANTIZE_MX4, ROUND_TO_BLOCKS

aten = torch.ops.aten

FP32_NOISE = 8 * torch.finfo(torch.float32).eps

STEP_FUNCTIONS = {
    *(aten.ceil, aten.floor, aten.round, aten.sign, aten.trunc, aten.frac),
    *(aten.floor_divide, aten.fmod, aten.remainder, aten.hardshrink, aten.heaviside, aten.threshold),
}
_COMPUTED_BESIDE_ONE = {
    *(aten.log1p, aten.expm1, aten.elu, aten.celu, aten.selu, aten.gelu, aten.mish, aten.softplus),
    *(aten.logaddexp, aten.log_sigmoid_forward, aten._log_softmax, aten.logsumexp, aten.remainder),
}
"""Their usual formulas add or subtract 1, so a result near zero has an absolute error."""
_INTERPOLATIONS = {
    *(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_bicubic2d),
    *(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d),
}
"""Their weights are rounded to the dtype, and come from coordinates whose error grows with the image."""


def is_step_function(node: Node) -> bool:
    return packet(node) in STEP_FUNCTIONS or node.kwargs.get("rounding_mode") is not None


def is_quantization(node: Node) -> bool:
    return has_frontend(node) or node.target in (QUANTIZE, DEQUANTIZE, QUANTIZE_MX4, ROUND_TO_BLOCKS)


def moved(value: Any, share: float, noise: float, generator: torch.Generator) -> Any:
    """Moves each float at random, by up to that share of its magnitude plus `noise`."""
    if not precision_of(value):
        return value
    if value.is_complex():
        return torch.view_as_complex(moved(torch.view_as_real(value.resolve_conj()), share, noise, generator))
    amounts = torch.empty(value.shape).uniform_(-1, 1, generator=generator)
    result = torch.empty_like(value).copy_(value + amounts * (value.abs().float() * share + noise))
    return result if result.sum().isfinite() else result.where(result.isfinite(), value)


def formula_noise(node: Node, args: Any) -> float:
    """The absolute error of a node's usual formula."""
    is_interpolation = packet(node) in _INTERPOLATIONS
    precision = precision_of(args[0]) if is_interpolation or packet(node) in _COMPUTED_BESIDE_ONE else None
    if precision is None or not args[0].numel():
        return 0.0
    size = float(args[0].abs().nan_to_num(0, 0).max())
    if is_interpolation:
        return max(FP32_NOISE * max(args[0].shape[2:]), torch.finfo(precision).eps) / 2 * size
    is_one_layer = packet(node) in (aten.elu, aten.gelu)  # which computes in fp32
    return max(0.0 if is_one_layer else torch.finfo(precision).eps, 4 * FP32_NOISE) * min(size, 1)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def grid_noise(node: Any, args: Any, kwargs: Any) -> float:
    """The absolute error of dequantized activations whose zero point a layer takes out later, in fp32."""
    x = args[0] if args and is_quantization(node) and precision_of(_first(node.meta.get("val"))) else None
    if (
        not isinstance(x, Tensor)
        or not x.numel()
        or not (precision_of(x) or x.dtype in (torch.int8, torch.uint8))
    ):
        return 0.0

    def size_at(value: float) -> float:
        try:
            return float(_first(node.target(torch.full_like(x, value), *args[1:], **kwargs)).abs().max())
        except (RuntimeError, TypeError, ValueError):  # as an unsigned quantizer does below zero
            return 0.0

    if not x.is_floating_point():
        size = max(size_at(torch.iinfo(x.dtype).min), size_at(torch.iinfo(x.dtype).max))
    elif (size := size_at(6e4)) != size_at(3e4):  # it does not saturate, so it has no fixed grid
        return 0.0
    else:
        size = max(size, size_at(-6e4))
    return FP32_NOISE * size if size < torch.inf else 0.0


def offset_noise(result: Tensor) -> float:
    """The absolute error of a layer whose weight's zero points a second matmul takes out."""
    size = float(result.abs().nan_to_num(0, 0).max()) if result.numel() else 0.0
    return max(torch.finfo(result.dtype).eps, 4 * FP32_NOISE) * size


def shift_noise(x: Tensor, weight: Tensor) -> float:
    """The steady error of a bias that holds the input's zero point times the sum of a channel's weights."""
    if not x.numel() or not weight.numel():
        return 0.0
    matrix = weight.float().flatten(1)
    sums = torch.cat([matrix.sum(1), matrix.sum(0)]) if weight.dim() == 2 else matrix.sum(1)
    return FP32_NOISE / 4 * float(x.abs().nan_to_num(0, 0).max()) * float(sums.abs().nan_to_num(0, 0).max())


def with_rounded_numbers(node: Node, args: Any) -> Any:
    """Eager keeps a Python number in fp32, where an engine stores it in the type of the tensor beside it."""
    precision = precision_of(node.meta.get("val"))
    if precision is None or torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return args
    return [torch.tensor(each, dtype=precision).item() if type(each) is float else each for each in args]


def attention_with_fp8_softmax(node: Node, args: Any, kwargs: Any, scale: float) -> Tensor:
    """Attention on an identity matrix of values gives the softmax, whatever the masks."""
    names = [each.name for each in schema(node).arguments]
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    value = named["value"]
    named = {name: each.float() if precision_of(each) else each for name, each in named.items()}
    named["value"] = torch.eye(value.shape[-2]).expand(*value.shape[:-1], -1)
    softmax = aten.scaled_dot_product_attention(**named)
    step = torch.tensor(scale, dtype=value.dtype).float()
    softmax = (softmax / step).clamp(max=448).to(torch.float8_e4m3fn).float() * step
    if named.get("enable_gqa"):
        value = value.repeat_interleave(softmax.shape[-3] // value.shape[-3], -3)
    return (softmax @ value.float()).to(value.dtype)
