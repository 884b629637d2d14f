"""PyTorch's matmuls on narrow operands, as a float matmul behind dequantize nodes, which TensorRT fuses."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from trtparity.lowering.quantization.frontends.parameters import format_of
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import FORMATS, dequantize
from trtparity.quant.blocks import in_blocks
from trtparity.quant.packing import cpu_tiled_codes, cuda_tiled_codes, pack
from trtparity.registry import Refusal, frontend

aten = torch.ops.aten

_EXACT_TERMS = 2**24 // (255 * 128)
"""fp32 adds this many products of bytes without rounding."""
_KERNEL_SPECIFIC = (
    "its scales are in a layout for a specific GPU kernel; compile trtparity.prepare(model) instead"
)


def dequantized(codes: Tensor, scale: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    if scale is None:
        scale = torch.ones(1, 1, dtype=torch.float32, device=codes.device)
    if is_constant(codes) and not codes.is_contiguous() and codes.t().is_contiguous():
        return dequantized(codes.t(), scale.t(), dtype).t()  # as stored, so that it is not copied
    return dequantize(codes, scale, format=format_of(codes.dtype), dtype=dtype)


@frontend(aten._int_mm.default)
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """Where the integers themselves are read, they are summed in pieces that fp32 holds."""
    left, right, terms = dequantized(a), dequantized(b), a.shape[1]
    if not isinstance(terms, int):
        raise Refusal("the summed axis of an integer matmul is dynamic; make it static, or cast the result")
    if terms <= _EXACT_TERMS:
        return (left @ right).int()
    pieces = [slice(start, start + _EXACT_TERMS) for start in range(0, terms, _EXACT_TERMS)]
    first, *rest = ((left[:, piece] @ right[piece]).int() for piece in pieces)
    return sum(rest, first)


@frontend(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_a.itemsize == 1 or scale_b.itemsize == 1:
        raise Refusal(_KERNEL_SPECIFIC)
    if out_dtype is None or out_dtype.itemsize == 1:
        raise Refusal("its result is FP8; ask for a 16-bit or 32-bit out_dtype")
    scale_a = scale_a if scale_a.dim() == 2 else scale_a.reshape(-1, 1)
    scale_b = scale_b if scale_b.dim() == 2 else scale_b.reshape(1, -1)
    # TensorRT's layer takes only constant scales. One for each row may as well follow the matmul.
    after = not is_constant(scale_a) and scale_a.shape[1] == 1
    y = dequantized(a, None if after else scale_a) @ dequantized(b, scale_b)
    y = y * scale_a if after else y
    return (y if bias is None else y + bias.float()).to(out_dtype)


@frontend("aten._scaled_mm_v2")
def scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scales_a: list[Tensor],
    recipes_a: list[int],
    swizzles_a: list[int],
    scales_b: list[Tensor],
    recipes_b: list[int],
    swizzles_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """What `torch.nn.functional.scaled_mm` calls. It names each scale's layout, which `_scaled_mm` infers."""
    recipes = {torch.nn.functional.ScalingType(each).name for each in (*recipes_a, *recipes_b)}
    if len(scales_a) > 1 or len(scales_b) > 1 or any((*swizzles_a, *swizzles_b)):
        raise Refusal(_KERNEL_SPECIFIC)
    if [each % 2 for each in contraction_dim] not in ([], [1, 0]):
        raise Refusal("its contraction_dim is not that of a plain matmul; transpose its operands instead")
    (scale_a,), (scale_b,) = scales_a, scales_b
    if recipes & {"BlockWise1x128", "BlockWise128x128"}:
        scale_a, scale_b = (
            _by_block(x, scale, recipe[0], is_first)
            for x, scale, recipe, is_first in ((a, scale_a, recipes_a, True), (b, scale_b, recipes_b, False))
        )
    return scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype)


def _by_block(x: Tensor, scale: Tensor, recipe: int, is_first: bool) -> Tensor:
    """Square blocks have the summed axis first, padded to a multiple of 4; rows of 128 have it last."""
    is_square = torch.nn.functional.ScalingType(recipe).name == "BlockWise128x128"
    if is_square:
        scale = scale[: x.shape[is_first] // 128]
    return scale.t() if is_square == is_first else scale


@frontend("ao.blockwise_fp8_gemm")
def blockwise_fp8_gemm(
    a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor, block_size: int = 128
) -> Tensor:
    """torchao's Triton kernel for FP8 weights in square blocks."""
    return (dequantized(a, scale_a) @ dequantized(b, scale_b).t()).bfloat16()


@frontend(aten._weight_int8pack_mm.default)
def int8_weight_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x @ dequantized(weight, scales.float().reshape(-1, 1), x.dtype).t()


@frontend(aten._weight_int4pack_mm.default)
@frontend(aten._weight_int4pack_mm_for_cpu.default)
def int4_weight_mm(x: Tensor, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    if not is_constant(packed) or not is_constant(scales_and_offsets):
        raise Refusal("its packed weight is known only at run time; make it a constant of the model")
    codes = cuda_tiled_codes(packed) if packed.dim() == 4 else cpu_tiled_codes(packed)
    scales, offsets = (each.t().float().contiguous() for each in scales_and_offsets.unbind(-1))
    weight = in_blocks(torch.add, dequantize(pack(codes, FORMATS["int4"]), scales, format="int4"), offsets)
    return x @ weight.to(x.dtype).t()
