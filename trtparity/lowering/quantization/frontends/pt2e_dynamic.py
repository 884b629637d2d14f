"""PyTorch's `quantized_decomposed.choose_qparams*` ops, which compute scales at run time."""

from __future__ import annotations

import torch
from torch import Tensor

from trtparity.lowering.quantization.frontends.parameters import computes_scales
from trtparity.registry import Refusal, frontend


def _extent(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The range of `x`, widened to hold 0."""
    return x.amin(axes, keepdim=True).clamp(max=0.0), x.amax(axes, keepdim=True).clamp(min=0.0)


def _whole_extent(x: Tensor) -> tuple[Tensor, Tensor]:
    lowest, highest = _extent(x if x.dim() else x.reshape(1), list(range(max(x.dim(), 1))))
    return lowest.reshape(1), highest.reshape(1)


@frontend("quantized_decomposed.choose_qparams.tensor")
@computes_scales
def choose_qparams(
    x: Tensor, quant_min: int, quant_max: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    lowest, highest = _whole_extent(x)
    scale = ((highest - lowest) / float(quant_max - quant_min)).float().clamp(min=eps)
    zero_point = (-(lowest.float() / scale).round() + float(quant_min)).clamp(
        float(quant_min), float(quant_max)
    )
    return scale.double(), zero_point.long()


@frontend("quantized_decomposed.choose_qparams_symmetric.tensor")
@computes_scales
def choose_qparams_symmetric(
    x: Tensor, quant_min: int, quant_max: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    lowest, highest = _whole_extent(x)
    scale = (torch.maximum(-lowest, highest) / ((quant_max - quant_min) / 2)).float().clamp(min=eps)
    return scale.double(), torch.full([1], 128 if dtype == torch.uint8 else 0, device=x.device)


@frontend("quantized_decomposed.choose_qparams_per_token")
@computes_scales
def choose_qparams_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Eager returns the input's float type twice, whatever the op's fake kernel says."""
    if dtype != torch.int8:
        raise Refusal(f"PyTorch chooses per-token scales only for int8, not {dtype}")
    largest = x.abs().amax([-1], keepdim=True)
    largest = largest.float() if largest.dtype == torch.float16 else largest
    scale = largest.clamp(min=1e-5) / 127.0
    return scale, (scale < 0).to(scale.dtype)  # zeros, also beside an infinite scale


@frontend("quantized_decomposed.choose_qparams_per_token_asymmetric")
@frontend("quantized_decomposed._choose_qparams_per_token_asymmetric_impl")
@computes_scales
def choose_qparams_per_token_asymmetric(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    lowest, highest = _extent(x, [-1])
    scale = ((highest - lowest) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    low_steps, high_steps = lowest / scale, highest / scale
    from_lowest = (low_steps - 128.0) + (high_steps + 127.0) > 0.0
    zero_point = torch.where(from_lowest, -low_steps - 128.0, -high_steps + 127.0)
    return scale.double(), zero_point.float().clamp(-128.0, 127.0).round().long()
