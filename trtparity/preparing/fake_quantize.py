"""Freezes the `FakeQuantize` modules of `torch.ao` and torchao, whose forward branches on buffers."""

from __future__ import annotations

from typing import Any

import torch

from trtparity.preparing.origins import forward_owner

_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric, torch.per_channel_affine_float_qparams)
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)


class FrozenFakeQuantize(torch.nn.Module):
    scale: torch.Tensor
    zero_point: torch.Tensor

    def __init__(
        self, scale: torch.Tensor, zero_point: torch.Tensor, axis: int | None, qmin: int, qmax: int
    ) -> None:
        super().__init__()
        self.register_buffer("scale", scale.detach().clone())
        self.register_buffer("zero_point", zero_point.detach().clone())
        self.axis, self.qmin, self.qmax = axis, qmin, qmax

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scale = self.scale.float()  # `.half()` on the model casts it too
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, scale, self.zero_point, self.qmin, self.qmax)
        return torch.fake_quantize_per_channel_affine(
            x, scale, self.zero_point, self.axis % x.dim(), self.qmin, self.qmax
        )

    def extra_repr(self) -> str:
        return f"axis={self.axis}, qmin={self.qmin}, qmax={self.qmax}"


def applies_to(module: torch.nn.Module) -> bool:
    """A subclass with its own forward is left alone."""
    owner = forward_owner(module)
    names = (
        "FakeQuantize",
        "FusedMovingAvgObsFakeQuantize",
        "LearnableFakeQuantize",
        "_LearnableFakeQuantize",
    )
    return owner.__name__ in names and owner.__module__.startswith(("torch.", "torchao."))


def prepared(module: Any) -> torch.nn.Module:
    if not module.fake_quant_enabled[0]:
        return torch.nn.Identity()
    scale, zero_point, range_source = module.scale, module.zero_point, module.activation_post_process
    if scale is None or not getattr(module, "_initialized", True):
        raise ValueError(f"a {type(module).__name__} has no scale yet; run the model on some data first")
    if isinstance(scale, torch.nn.Parameter):  # learnable: its forward clamps both first
        range_source = module
        scale = scale.clamp(min=float(module.eps)) if hasattr(module, "static_enabled") else scale
        zero_point = (
            (zero_point * (module.qscheme not in _SYMMETRIC))
            .round()
            .clamp(module.quant_min, module.quant_max)
            .int()
        )
    axis = getattr(module.activation_post_process, "ch_axis", 0) if module.qscheme in _PER_CHANNEL else None
    if (
        axis is not None
        and not getattr(module.activation_post_process, "min_val", scale).numel()
        and scale.numel() == 1
    ):
        raise ValueError(
            f"a per-channel {type(module).__name__} has seen no data; run the model on some first"
        )
    return FrozenFakeQuantize(scale, zero_point, axis, range_source.quant_min, range_source.quant_max).train(
        module.training
    )
