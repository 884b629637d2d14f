"""Shape rules for PyTorch's fake-quantize ops. Without them, export takes only static sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _like(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def _like_with_a_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


_RULES = {
    "aten::fake_quantize_per_tensor_affine_cachemask": _like_with_a_mask,
    "aten::fake_quantize_per_channel_affine_cachemask": _like_with_a_mask,
    "aten::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _like_with_a_mask,
    "aten::_fake_quantize_learnable_per_tensor_affine": _like,
    "aten::_fake_quantize_learnable_per_channel_affine": _like,
}

for _name, _rule in _RULES.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(_name, "Meta"):
        torch.library.register_fake(_name)(_rule)
