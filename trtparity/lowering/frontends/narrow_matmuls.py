"""PyTorch's matmuls on narrow operands, as a float matmul behind dequantize nodes, which TensorRT fuses."""

from __future__ import annotations

import torch
from torch import Tensor

from trtparity.lowering.frontends.parameters import format_of
from trtparity.lowering.rewriting import is_constant
from trtparity.quant import FORMATS, dequantize
from trtparity.quant.blocks import in_blocks
from trtparity.quant.packing import pack
from trtparity.registry import Refusal, frontend

aten = torch.ops.aten

_EXACT_TERMS = 2**24 // (255 * 128)
"""fp32 adds this many products of bytes without rounding."""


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
        raise Refusal("its scales are laid out for one GPU kernel; compile trtparity.prepare(model) instead")
    if out_dtype is None or out_dtype.itemsize == 1:
        raise Refusal("its result is FP8; ask for a 16-bit or 32-bit out_dtype")
    scale_a = scale_a if scale_a.dim() == 2 else scale_a.reshape(-1, 1)
    scale_b = scale_b if scale_b.dim() == 2 else scale_b.reshape(1, -1)
    # TensorRT's layer takes only constant scales. One for each row may as well follow the matmul.
    after = not is_constant(scale_a) and scale_a.shape[1] == 1
    y = dequantized(a, None if after else scale_a) @ dequantized(b, scale_b)
    y = y * scale_a if after else y
    return (y if bias is None else y + bias.float()).to(out_dtype)


@frontend(aten._weight_int8pack_mm.default)
def int8_weight_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x @ dequantized(weight, scales.float().reshape(-1, 1), x.dtype).t()


@frontend(aten._weight_int4pack_mm_for_cpu.default)
def int4_weight_mm(x: Tensor, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    """The packing follows the CPU's vector width, so the op itself is asked for the codes."""
    if not is_constant(packed) or not is_constant(scales_and_offsets):
        raise Refusal("its packed weight is known only at run time; make it a constant of the model")
    unit = torch.tensor([1.0, 0.0], dtype=torch.float32).expand(scales_and_offsets.shape).contiguous()
    identity = torch.eye(x.shape[1], dtype=torch.float32)
    rows = (aten._weight_int4pack_mm_for_cpu(part, packed, group, unit) for part in identity.split(256))
    codes = torch.cat([each.to(torch.int8) for each in rows]).t().contiguous()
    scales, offsets = (each.t().float().contiguous() for each in scales_and_offsets.unbind(-1))
    weight = in_blocks(torch.add, dequantize(pack(codes, FORMATS["int4"]), scales, format="int4"), offsets)
    return x @ weight.to(x.dtype).t()
