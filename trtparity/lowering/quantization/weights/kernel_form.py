"""The form in which a kernel reads a weight narrow, and a matmul on it.

INT8 and FP8 need one scale, or one per channel. INT4 needs blocks, with scales in the activation's type.
Both sizes must be even, and an 8-bit weight must meet more than one row. No kernel takes a zero point.

The form keeps eager's values if:

1. Its scales are positive and normal, and each is within a rounding of its own value in the matmul's type.
   Otherwise the matmul is in fp32.
2. Eager has not rounded the weight to a type that is coarser than the layer's.
3. Offsets, which a second matmul adds, cancel in a type far finer than the layer's. So both matmuls are in
   fp32, and an fp32 layer has no such form.
4. Codes and offsets add up to eager's weight, element by element. A huge input shows any weight that is near
   zero where eager's is zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtparity.lowering.quantization.canonical import is_sound
from trtparity.lowering.quantization.weights.narrow_weight import NarrowWeight
from trtparity.quant import HALVES, Format, dequantize
from trtparity.quant.blocks import blocked_axes, in_blocks, spread, varying_axes
from trtparity.quant.packing import pack

_SMALLEST_BLOCK = 4
"""With fewer elements to a scale, the scales alone move half as much as float weights."""


class KernelForm(NamedTuple):
    """A weight of outputs by inputs."""

    format: Format
    codes: Tensor
    scale: Tensor
    dtype: torch.dtype
    """Of the matmul."""
    offsets: Tensor | None
    """For each output and each group of inputs, in fp32."""
    is_exact: bool
    """It has eager's values to the last bit."""
    factor: float
    """What the product is still to be multiplied by."""
    model_format: Format
    """`format` is wider where the engine lacks this one."""
    order: Tensor | None
    """The input that each column of the codes meets, where that is not its own."""

    @property
    def is_even(self) -> bool:
        return not any(size % 2 for size in self.codes.shape[-2:])

    def layout(self) -> tuple[Any, ...] | None:
        """What weights must share to be joined; None if the scales do not go by output."""
        (outputs, inputs), (rows, blocks) = self.codes.shape, self.scale.shape
        groups = None if self.offsets is None else self.offsets.shape[1]
        by_output = rows in (1, outputs) and (self.format.bits == 4 or blocks == 1)
        order = None if self.order is None else tuple(self.order.tolist())
        return (
            (self.model_format, inputs, blocks, self.scale.dtype, self.dtype, groups, self.factor, order)
            if by_output
            else None
        )

    def dequantized(self) -> Tensor:
        """With even sizes."""
        codes, scale = self.codes.contiguous(), self.scale
        for axis in (axis for axis in (-1, -2) if codes.shape[axis] % 2):
            one_more = (0, 1) if axis == -1 else (0, 0, 0, 1)
            scale = pad(scale, one_more, value=1.0) if scale.shape[axis] == codes.shape[axis] else scale
            codes = pad(codes.view(torch.uint8), one_more).view(codes.dtype)
        codes = pack(codes, self.format) if self.format.bits == 4 else codes
        # The builder merges DQs whose constants share memory, and then fuses neither, or crashes.
        scale = scale.clone(memory_format=torch.contiguous_format)
        return dequantize(codes, scale, format=self.model_format.name, dtype=self.dtype)

    def product(self, x: Tensor, transposed: Tensor) -> Tensor:
        """`x @ weight.T` as a matrix, given the transpose of `dequantized()`."""
        outputs, inputs = self.codes.shape
        rows, factor = x.reshape(-1, inputs).to(self.dtype), self.factor
        rows = rows if self.order is None else rows.index_select(1, self.order)
        # Negating twice is exact, and joins the ops before. Without an op here, the builder moves the reshape
        # onto the weight, or joins this matmul with one on floats, and then expands the weight.
        rows, factor, correction = -rows, -factor, None
        if self.offsets is not None:
            groups = self.offsets.shape[1]
            correction = rows.reshape(-1, groups, inputs // groups).sum(2) @ -self.offsets.t().contiguous()
        is_one_row = self.format.bits == 8 and isinstance(rows.shape[0], int) and rows.shape[0] == 1
        rows = pad(rows, (0, 1)) if inputs % 2 else rows
        y = (torch.cat([rows, rows]) if is_one_row else rows) @ transposed
        y = y[:1] if is_one_row else y
        y = y[:, :outputs] if outputs % 2 else y
        if correction is None:
            return y * factor
        return correction - (y if factor == -1 else y * -factor)  # which joins the second matmul's kernel


def joined(forms: Sequence[KernelForm]) -> KernelForm:
    """Weights of one layout, as one with all their outputs."""
    if len(forms) == 1:
        return forms[0]
    offsets = [each.offsets for each in forms if each.offsets is not None]
    return forms[0]._replace(
        codes=torch.cat([each.codes for each in forms]),
        scale=torch.cat([each.scale.expand(len(each.codes), -1) for each in forms]),
        offsets=torch.cat(offsets) if offsets else None,
    )


def kernel_form(
    weight: NarrowWeight, element: Format, dtype: torch.dtype, in_float32: bool = False
) -> KernelForm | None:
    """`element` is the codes' format in the engine, and `dtype` the layer's. None if it has no such form."""
    if any(torch.finfo(each).eps > torch.finfo(dtype).eps for each in weight.roundings):
        return None
    scale = _in_blocks(weight) if element.bits == 4 else _per_channel(weight)
    if scale is None or not is_sound(scale):
        return None
    if weight.order is not None and weight.order.shape != (1, weight.codes.shape[-1]):
        return None
    order = None if weight.order is None else weight.order.flatten().int()
    is_exact = weight.is_plain and not in_float32 and weight.roundings <= {scale.dtype, dtype, torch.float32}
    codes, offsets = weight.codes, None
    if weight.has_offsets:
        if dtype not in HALVES or (found := _with_offsets(weight)) is None:
            return None
        codes, offsets = found
    dtype = torch.float32 if in_float32 or offsets is not None else dtype
    if element.bits == 4 and scale.dtype != dtype:
        error = (scale.to(dtype).double() - scale.double()).abs()
        is_exact &= not error.any() and (scale.dtype not in HALVES or dtype in HALVES)
        is_close = (error <= torch.finfo(dtype).eps * scale.double()).all()
        dtype = dtype if is_close else torch.float32  # fp16 has too few exponents for some scales
        scale = scale.to(dtype)
    factor = 1.0
    if weight.codes.dim() == 2 and (scale == 1).all():  # the builder would drop it, and then see no DQ
        scale, factor = scale / 2, 2.0
    return KernelForm(element, codes, scale, dtype, offsets, is_exact, factor, weight.format, order)


def _per_channel(weight: NarrowWeight) -> Tensor | None:
    scale, varying = weight.scale, varying_axes(weight.scale.shape)
    if len(varying) > (weight.codes.dim() == 2):
        return None
    # Blocks of whole channels, as in weights that were joined.
    return spread(scale, weight.codes.shape) if blocked_axes(weight.codes.shape, scale.shape) else scale


def _in_blocks(weight: NarrowWeight) -> Tensor | None:
    scale, (*others, outputs, inputs) = weight.scale, weight.codes.shape
    if inputs // scale.shape[-1] < _SMALLEST_BLOCK:  # then the blocks must run along the outputs
        is_blocked = _SMALLEST_BLOCK <= outputs // scale.shape[-2] < outputs and scale.shape[-1] == inputs
        return scale if is_blocked and not others and not inputs % 2 and not outputs % 2 else None
    even = inputs + inputs % 2
    if scale.shape[-1] > 1 and even != inputs:
        return None
    block = next(size for size in (128, 64, even // 2) if even % size == 0 and size < even)
    shape = (*others, outputs, scale.shape[-1] if scale.shape[-1] > 1 else even // block)
    return scale if scale.shape == shape else spread(scale, shape).expand(shape)


def _with_offsets(weight: NarrowWeight) -> tuple[Tensor, Tensor] | None:
    """The codes and the offsets. An output whose weights are all zero gets neither, and stays zero."""
    offset = weight.offsets()
    if weight.codes.dim() > 2 or not offset.isfinite().all():
        return None
    (outputs, inputs), groups = weight.codes.shape, offset.shape[1]
    if inputs // groups < _SMALLEST_BLOCK:
        return None
    offsets = spread(offset, (outputs, groups)).expand(outputs, groups)
    is_unused = torch.cat([~part.values().any(1, keepdim=True) for _, part in weight.in_slices()])
    codes = weight.codes.view(torch.uint8).masked_fill(is_unused, 0).view(weight.codes.dtype)
    return codes, offsets.masked_fill(is_unused, 0)


def adds_up_to(weight: NarrowWeight, eager: Tensor) -> bool:
    """Where eager rounds a product before it adds the offset, a small weight is mostly that rounding."""
    return all(_rows_add_up_to(part, eager[rows]) for rows, part in weight.in_slices())


def _rows_add_up_to(weight: NarrowWeight, eager: Tensor) -> bool:
    values, limits = weight.values(), torch.finfo(eager.dtype)
    values = values if weight.order is None else values.take_along_dim(weight.order.argsort(-1), -1)
    errors = values.sub_(eager).abs_().sub_(eager.abs().add_(limits.tiny), alpha=2 * limits.eps)
    noise = 4 * torch.finfo(torch.float32).eps * weight.offsets().abs()
    return bool(in_blocks(torch.le, errors, noise).all())
