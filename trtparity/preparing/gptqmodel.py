"""GPTQModel's linear layers, into which transformers loads GPTQ and AWQ checkpoints.

They repack their weight on the first call, for whichever kernel the machine has.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.preparing.origins import is_from
from trtparity.preparing.stored_weights import Dequantized, in_whole_blocks, store_weight
from trtparity.quant import FORMATS

_ROWS_AT_ONCE = 512


class GroupedLinear(torch.nn.Linear):
    """Its scales and bias may have another type than its input."""

    def forward(self, x: Tensor) -> Tensor:
        y = torch.nn.functional.linear(x, self.weight.to(x.dtype))
        return y if self.bias is None else (y + self.bias).to(x.dtype)


def applies_to(module: torch.nn.Module) -> bool:
    is_grouped = is_from(module, "gptqmodel", "GPTQQuantLinear", "AWQuantLinear")
    return is_grouped and not is_from(module, "gptqmodel", "TorchQuantEmbeddings")


def prepared(module: Any) -> torch.nn.Module:
    is_plain = type(module).__module__.rpartition(".")[2].startswith(("torch", "tritonv2"))
    if not is_plain or getattr(module, "scales", None) is None or module.adapter or module.scales.is_meta:
        raise ValueError(
            f"GPTQModel's {type(module).__name__} has an adapter, or keeps its weight in the layout of one "
            "kernel; load the model without adapters and with device_map='cpu'"
        )
    bias, module.bias = module.bias, None
    scales = module.scales.to(getattr(module, "_dequant_scales_dtype", module.scales.dtype)).t()
    shape, size = (module.out_features, module.in_features), module.group_size
    in_turn = torch.arange(shape[1], device=scales.device) // size
    groups, order = (in_turn if getattr(module, "g_idx", None) is None else module.g_idx).sort(stable=True)
    if not torch.equal(groups.long(), in_turn):
        raise ValueError(f"its g_idx does not form groups of {size}; quantize the model again")

    # The library's weight is `(code - zero point) * scale`, and each block's range gives a zero point.
    steps = (_library_weight(module).t()[:, order].float() / scales[:, in_turn]).nan_to_num(0).round()
    scales = in_whole_blocks(scales, shape, (1, size))
    format, blocks = (
        FORMATS["int4" if module.bits <= 4 else "int8"],
        steps.unflatten(1, (scales.shape[1], -1)),
    )
    zero_point = format.shift_to_hold(*blocks.aminmax(dim=2))
    codes = (blocks + zero_point[..., None]).flatten(1)
    if not format.holds(*map(float, codes.aminmax())):
        raise ValueError("its weight is not its codes times its scales; prepare it straight after loading")

    decoder = Dequantized(format.name, scales.dtype, scales, zero_point.short() if zero_point.any() else None)
    layer: Any = GroupedLinear(*shape[::-1], bias=False, device="meta")
    layer.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone(), requires_grad=False)
    store_weight(layer, decoder.stored(codes.to(torch.int8)), decoder, order)
    for name, value in vars(module).items():
        if name.startswith("_forward_"):  # the hooks
            setattr(layer, name, value)
    return layer.train(module.training)


def _library_weight(module: Any) -> Tensor:
    """Inputs by outputs."""
    if getattr(module, "linear_mode", None) == "inference":  # repacked, so only its kernel can read it
        dtype = torch.bfloat16 if module.scales.dtype == torch.float32 else module.scales.dtype
        identity = torch.eye(module.in_features, dtype=dtype, device=module.scales.device)
        return torch.cat([module.forward(rows) for rows in identity.split(_ROWS_AT_ONCE)])
    if is_from(module, "gptqmodel", "AWQuantLinear"):
        from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

        return dequantize_gemm(module.qweight, module.qzeros, module.scales, module.bits, module.group_size)
    return module.dequantize_weight()
