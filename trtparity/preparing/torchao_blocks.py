"""Linear layers that torchao runs on MX or NVFP4 activations, which it computes with bit arithmetic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.preparing.linear_subclass import take_weight
from trtparity.quant import FORMATS, ROUND_TO_BLOCKS, dequantize

_FORMATS = {
    "torch.float8_e4m3fn": "fp8",
    "torch.float8_e5m2": "fp8_e5m2",
    "torch.float4_e2m1fn_x2": "fp4",
    "fp6_e2m3": "fp6_e2m3",
    "fp6_e3m2": "fp6_e3m2",
}
_NVFP4_HIGHEST = FORMATS["fp4"].highest * FORMATS["fp8"].highest


class BlockScaledLinear(torch.nn.Linear):
    codes: Tensor
    scales: Tensor
    outer_scale: Tensor | None
    input_outer_scale: Tensor | None
    weight_format: str
    weight_dtype: torch.dtype
    input_scaling: tuple[str, int, str]
    """The format, block size and scale rule."""
    measures_outer_scale: bool

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Codes and scales are stored as plain bytes, which every serializer supports."""
        storage = FORMATS[self.weight_format].storage
        codes = self.codes if self.weight_format == "fp4" else self.codes.view(storage)
        if self.outer_scale is None:
            scales = self.scales.view(torch.float8_e8m0fnu)
        else:
            scales = dequantize(self.scales.view(torch.float8_e4m3fn), self.outer_scale)
        return dequantize(codes, scales, format=self.weight_format, dtype=self.weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        outer = (
            input.abs().amax().float() / _NVFP4_HIGHEST
            if self.measures_outer_scale
            else self.input_outer_scale
        )
        rounded = ROUND_TO_BLOCKS(input, outer, *self.input_scaling)
        return torch.nn.functional.linear(rounded, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={self.weight_format}, input={self.input_scaling}"


def _quantizes_its_input(parameter: Any) -> bool:
    """By name, so that torchao is not imported."""
    is_block_scaled = type(parameter).__name__ in ("MXTensor", "NVFP4Tensor")
    return is_block_scaled and parameter.act_quant_kwargs is not None


def applies_to(module: torch.nn.Module) -> bool:
    return any(map(_quantizes_its_input, module._parameters.values()))


def prepared(module: Any) -> torch.nn.Module:
    weight = take_weight(module, BlockScaledLinear, "an MX or NVFP4 weight")
    inputs, codes, outer, input_outer = weight.act_quant_kwargs, weight.qdata, None, None
    if type(weight).__name__ == "MXTensor":
        format = _FORMATS[str(weight.elem_dtype)]
        rule = f"torchao_{inputs.scaling_mode.name.lower()}"
        module.input_scaling = (_FORMATS[str(inputs.elem_dtype)], inputs.block_size, rule)
        if format.startswith("fp6"):  # a bit pattern in each byte
            magnitudes = FORMATS[format].magnitudes().to(codes.device)
            codes = torch.cat([magnitudes, -magnitudes])[codes.int()].to(FORMATS[format].storage)
    else:
        format, module.input_scaling = "fp4", ("fp4", inputs.block_size, "torchao_fp8")
        outer, input_outer = weight.per_tensor_scale, weight.act_per_tensor_scale
        outer = torch.ones(1, 1, device=codes.device) if outer is None else outer.reshape(1, 1)
    module.weight_format, module.weight_dtype = format, weight.dtype
    module.measures_outer_scale = getattr(inputs, "use_dynamic_per_tensor_scale", False)
    module.register_buffer("codes", codes.view(torch.uint8).clone())
    module.register_buffer("scales", _unswizzled_scales(weight).clone())
    module.register_buffer("outer_scale", None if outer is None else outer.clone())
    module.register_buffer("input_outer_scale", None if input_outer is None else input_outer.clone())
    return module


def _unswizzled_scales(weight: Any) -> Tensor:
    """The scales' bytes. A GPU kernel wants them in tiles of 128 by 4, with the rows interleaved."""
    rows, columns = weight.shape[0], weight.shape[1] // weight.block_size
    scales: Tensor = weight.scale.view(torch.uint8)
    if not weight.is_swizzled_scales:
        return scales.reshape(rows, columns)
    tiles = scales.reshape(-(-rows // 128), -(-columns // 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:rows, :columns].contiguous()
