"""The form in which a kernel reads a weight narrow, and a matmul on it.

INT8 and FP8 need one scale, or one per channel. INT4 needs blocks, with scales in the activation's type.
Both sizes must be even, and an 8-bit weight must meet more than one row. No kernel takes a zero point.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtparity.lowering.quantization.canonical import is_sound
from trtparity.lowering.quantization.narrow_weight import NarrowWeight
from trtparity.quant import HALVES, Format, dequantize
from trtparity.quant.blocks import blocked_axes, in_blocks, spread, varying_axes
from trtparity.quant.packing import pack

_SMALLEST_BLOCK = 4
"""With fewer elements to a scale, the scales alone move half as much as float weights."""
_MOST_CANCELLATION = 1.5
"""How much larger than the weight it may be without its offsets, for 16 bits to hold the difference."""


class KernelForm(NamedTuple):
    """A weight of outputs by inputs."""

    format: Format
    codes: Tensor
    scale: Tensor
    dtype: torch.dtype
    """Of the matmul."""
    offsets: Tensor | None
    """For each output: the sum of the offsets in each group of inputs, and last that of all its weights."""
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
        correction = None
        if self.offsets is not None:
            rows, correction = _with_offsets(rows, self.offsets)
        if self.offsets is None or self.dtype not in HALVES:
            # Exact, and joins the ops before. Without an op here, the builder moves the reshape onto the
            # weight, or joins this matmul with one on floats, and then expands the weight.
            rows, factor = -rows, -factor
        is_one_row = self.format.bits == 8 and isinstance(rows.shape[0], int) and rows.shape[0] == 1
        rows = pad(rows, (0, 1)) if inputs % 2 else rows
        y = (torch.cat([rows, rows]) if is_one_row else rows) @ transposed
        y = y[:1] if is_one_row else y
        y = y[:, :outputs] if outputs % 2 else y
        y = y if factor == 1 else y * factor
        return y if correction is None else y + correction


def _with_offsets(rows: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to multiply with the codes, and what the offsets add to that product."""
    groups, means = offsets.shape[1] - 1, []
    if rows.dtype in HALVES:  # a row's mean gives a large product, which the offsets would have to cancel
        means = [rows.float().mean(1, keepdim=True).to(rows.dtype)]
        rows = rows - means[0]
    by_group = rows.float().reshape(-1, groups, rows.shape[1] // groups).mean(2).to(rows.dtype)
    if not means:
        return rows, by_group @ offsets[:, :groups].t().contiguous()
    return rows, torch.cat([by_group, *means], 1) @ offsets.t()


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


def kernel_form(weight: NarrowWeight, element: Format, dtype: torch.dtype) -> KernelForm | None:
    """`element` is the codes' format in the engine. None if the weight has no such form."""
    scale = _in_blocks(weight) if element.bits == 4 else _per_channel(weight)
    if scale is None or not is_sound(scale):
        return None
    if weight.order is not None and weight.order.shape != (1, weight.codes.shape[-1]):
        return None
    order = None if weight.order is None else weight.order.flatten().int()
    is_exact = weight.is_plain and weight.roundings <= {scale.dtype, dtype, torch.float32}
    offsets = None
    if weight.offset is not None and weight.offset.any():
        if (found := _offsets(weight, weight.offset)) is None:
            return None
        offsets, cancellation = found
        fits = bool(offsets.to(dtype).isfinite().all())
        dtype = dtype if fits and cancellation <= _MOST_CANCELLATION else torch.float32
    if element.bits == 4 and scale.dtype != dtype:
        error = (scale.to(dtype).double() - scale.double()).abs()
        is_exact &= not error.any() and (scale.dtype not in HALVES or dtype in HALVES)
        is_close = (error <= torch.finfo(dtype).eps / 2 * (scale.double() + scale.double().mean())).all()
        dtype = dtype if is_close else torch.float32  # fp16 has too few exponents for some scales
        limits = torch.finfo(dtype)
        scale = scale.to(dtype).clamp(min=limits.tiny * limits.eps if dtype == torch.float16 else 0)
    offsets = None if offsets is None else offsets.to(dtype)
    factor = 1.0
    if weight.codes.dim() == 2 and (scale == 1).all():  # the builder would drop it, and then see no DQ
        scale, factor = scale / 2, 2.0
    return KernelForm(element, weight.codes, scale, dtype, offsets, is_exact, factor, weight.format, order)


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


def _offsets(weight: NarrowWeight, offset: Tensor) -> tuple[Tensor, float] | None:
    """Also says how much larger than the weight it is without them, in its worst row."""
    if weight.codes.dim() > 2 or not offset.isfinite().all():
        return None
    (outputs, inputs), groups = weight.codes.shape, offset.shape[1]
    if inputs // groups < _SMALLEST_BLOCK:
        return None
    bare = in_blocks(torch.mul, weight.codes.float(), weight.scale.float())
    whole = in_blocks(torch.add, bare, offset)
    sizes = whole.norm(dim=1)
    cancellation = (bare.norm(dim=1) / (sizes + sizes.square().mean().sqrt())).max()
    per_group = spread(offset, (outputs, groups)).expand(outputs, groups) * (inputs // groups)
    return torch.cat([per_group, whole.sum(1, keepdim=True)], 1), float(cancellation)
