"""bitsandbytes' 4-bit linear layers, NF4 and FP4: indices into a table of 16 values, scaled by block."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from trtparity.preparing.origins import forward_owner, is_from
from trtparity.preparing.stored_weights import owned
from trtparity.quant import dequantize


class TableLinear(torch.nn.Linear):
    codes: Tensor
    """A block in each row, as packed INT4: the index less 8."""
    table: Tensor
    scales: Tensor
    weight_dtype: torch.dtype
    compute_dtype: torch.dtype | None

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._decoded(self.weight_dtype)

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        indices = dequantize(self.codes, self.scales.new_ones(1, 1), format="int4").int() + 8
        values = self.table.index_select(0, indices.flatten()).view(indices.shape) * self.scales
        size = self.out_features * self.in_features
        values = values if values.numel() == size else values.flatten()[:size]
        return values.view(self.out_features, self.in_features).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), self._decoded(dtype), bias).to(x.dtype)


def applies_to(module: torch.nn.Module) -> bool:
    return is_from(module, "bitsandbytes", "Linear4bit") and forward_owner(module).__name__ == "Linear4bit"


def prepared(module: Any) -> torch.nn.Module:
    weight = module._parameters.pop("weight")
    state = getattr(weight, "quant_state", None) or module.quant_state
    if state is None or weight.is_meta:
        raise ValueError(
            "bitsandbytes has not quantized or loaded it yet; call .to(device) on the model first"
        )
    packed, scales = _bytes_and_scales(weight.data, state)
    # bitsandbytes has the even element in the high nibble, and may end within a block.
    codes = (packed << 4 | packed >> 4) ^ 0x88
    codes = torch.nn.functional.pad(codes, (0, len(scales) * state.blocksize // 2 - len(codes)))

    module.__class__ = TableLinear
    module.weight_dtype, module.quant_state = state.dtype, None
    module.register_buffer("codes", codes.view(len(scales), -1))
    module.register_buffer("table", owned(state.code.float()))
    module.register_buffer("scales", owned(scales.float()[:, None]))
    return module


def _bytes_and_scales(data: Tensor, state: Any) -> tuple[Tensor, Tensor]:
    from bitsandbytes import functional

    scales = state.absmax
    if getattr(state, "packing_format_for_cpu", False):  # a first call on an AVX-512 CPU repacks the weight
        plain = copy.copy(state)
        plain.original_nested = False  # or it would round the scales again
        data, scales = functional._convert_weight_packed_for_cpu_inverse(data, plain)[0], scales.t()
    elif state.nested:
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    return data.flatten().view(torch.uint8), scales.flatten()
