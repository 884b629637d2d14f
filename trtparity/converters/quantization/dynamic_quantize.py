"""`trtparity.round_to_blocks`, where lowering left it to TensorRT's dynamic quantize layer."""

from __future__ import annotations

from typing import Any

import torch

from trtparity.converters.net import Tensor
from trtparity.converters.quantization import scales
from trtparity.quant import ROUND_TO_BLOCKS, format_named
from trtparity.quant.block_scaling import FP8_RULES
from trtparity.registry import converter


@converter(ROUND_TO_BLOCKS, check=scales.check_operands)
def round_to_blocks(
    ctx: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> Tensor:
    net, _ = scales.begin(ctx, name)
    x, outer_scale, format, block, rule = args
    x, has_fp8_scales = net.tensor(x), rule in FP8_RULES
    dtype, axis = net.dtype(x), net.rank(x) - 1
    types = net.type(str(format_named(format).tensorrt)), net.type("FP8" if has_fp8_scales else "E8M0")
    layer = net.named(net.network.add_dynamic_quantize(x, axis, block, *types), "dynamic_quantize")
    codes, scale = layer.get_output(0), layer.get_output(1)
    if not has_fp8_scales:
        return scales.typed_layer(net, "dequantize", codes, scale, dtype, axis)
    outer = scales.unit_scale(net) if outer_scale is None else net.tensor(outer_scale.float().reshape(()))
    layer.set_input(1, outer)
    scale = scales.typed_layer(net, "dequantize", scale, outer, torch.float32)
    return net.cast(scales.typed_layer(net, "dequantize", codes, scale, torch.float32, axis), dtype)
