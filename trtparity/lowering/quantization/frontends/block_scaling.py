"""MX and NVFP4 computed from the data: ModelOpt's op, and the one that `prepare` puts into torchao models."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import ROUND_TO_BLOCKS
from trtparity.quant.block_scaling import FP8_RULES, BlockScaling, in_whole_blocks
from trtparity.quant.packing import pack
from trtparity.registry import Refusal, frontend

# By bits and exponent bits. E1M2 is INT4 in halves, which a block's scale absorbs.
_MODELOPT_FORMATS = {
    (4, 0): "int4",
    (4, 1): "int4",
    (4, 2): "fp4",
    (4, 3): "fp4_e3m0",
    (6, 2): "fp6_e2m3",
    (6, 3): "fp6_e3m2",
    (8, 0): "int8",
    (8, 4): "fp8",
    (8, 5): "fp8_e5m2",
}


@frontend("tensorrt.dynamic_block_quantize_op.default")
@frontend("tensorrt.dynamic_block_quantize_op.overload")
def dynamic_block_quantize_op(
    x: Tensor,
    block_size: int,
    amax: Tensor | None,
    num_bits: int,
    exponent_bits: int,
    scale_num_bits: int,
    scale_exponent_bits: int,
    trt_high_precision_dtype: str | None = None,
    onnx_quantizer_type: str | None = None,
) -> Tensor:
    format = _MODELOPT_FORMATS.get((num_bits, exponent_bits))
    if format is None or scale_num_bits - scale_exponent_bits not in (1, 4):
        raise Refusal("ModelOpt has no such block format; use one of its NVFP4 or MX configurations")
    if scale_exponent_bits == 8:
        return round_to_blocks(x, None, format, block_size, "tensorrt")
    if (scale_num_bits, scale_exponent_bits) != (8, 4):
        raise Refusal("TensorRT takes block scales only as E4M3 or E8M0; set scale_bits to (4, 3) or (8, 0)")
    outer = None
    if amax is not None:
        highest = BlockScaling.of(None, format, block_size, "tensorrt_fp8").format.highest
        outer = amax.float().reshape(-1).amax(0, keepdim=True) / (448.0 * highest)
        if is_constant(outer) and not 0 <= float(outer) < torch.inf:
            raise Refusal(f"its amax is {float(amax.amax())}; calibrate the model again")
        outer = outer.masked_fill(outer == 0.0, 1.0)  # a tensor of zeros
    return round_to_blocks(x, outer, format, block_size, "tensorrt_fp8")


@frontend(ROUND_TO_BLOCKS)
def round_to_blocks(x: Tensor, outer_scale: Tensor | None, format: str, block: int, rule: str) -> Tensor:
    """Weights are quantized now. Activations keep the op until the layers around them are known."""
    if not is_constant(x) or not is_constant(outer_scale):
        return ROUND_TO_BLOCKS(x, outer_scale, format, block, rule)
    scaling = BlockScaling.of(outer_scale, format, block, rule)
    return in_whole_blocks(lambda weight: _narrow_weight(weight, scaling), x, block)


def _narrow_weight(weight: Tensor, scaling: BlockScaling) -> Tensor:
    with _disable_current_modes():  # or the scales' own dequantize would become a node
        codes, scales = scaling.encode(weight.reshape(-1, scaling.block))
    if scaling.rule in FP8_RULES:  # TensorRT's scales are positive, so the codes carry a block's zero
        vanished = scales.float() == 0
        codes = codes.view(torch.uint8).masked_fill(vanished, 0).view(codes.dtype)
        scales = scales.float().masked_fill(vanished, 1).to(scales.dtype)
    else:
        scales = scales.to(torch.float8_e8m0fnu)
    rows = weight.numel() // weight.shape[-1]
    codes = codes.reshape(rows, -1)
    if scaling.format.bits == 4 and codes.shape[1] % 2 == 0:
        codes = pack(codes, scaling.format)
    values = scaling.decode(codes, scales.reshape(rows, -1), weight.dtype)
    return values if weight.dim() == 2 else values.reshape(weight.shape)
