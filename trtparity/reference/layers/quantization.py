"""Quantize, dequantize and dynamic quantize."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..bindings import optional_dims
from ..dtypes import LARGEST, TORCH_DTYPES, round_up_to_e8m0, saturate
from ..registry import choose, known, layer
from ..slices import MOST_ELEMENTS, in_slices


def spread(layer: Any, parameter: Tensor, shape: torch.Size, rows: Any = ...) -> Tensor:
    """A scale or zero point in fp32, laid out to broadcast against these rows of data of this shape."""
    if parameter.numel() == 1:
        return parameter.float().reshape(())
    if parameter.ndim == 1 and len(shape) > 1:
        axis = range(len(shape))[layer.axis]
        if len(parameter) != shape[axis]:
            raise ValueError(f"{len(parameter)} scales do not fit axis {axis} of shape {tuple(shape)}")
        return parameter[rows if axis == 0 else ...].float().reshape(-1, *[1] * (len(shape) - axis - 1))
    mismatch = f"scales of shape {tuple(parameter.shape)} do not fit data of shape {tuple(shape)}"
    if parameter.ndim != len(shape):
        raise ValueError(mismatch)
    declared = optional_dims(layer, "block_shape") or [-1] * len(shape)
    blocks = {}
    for axis, (size, count, block) in enumerate(zip(shape, parameter.shape, declared, strict=True)):
        if count not in (1, size):
            blocks[axis] = block if block > 0 else blocks_in(size, count)
            if blocks_in(size, blocks[axis]) != count:
                raise ValueError(mismatch)
    if 0 in blocks:
        parameter = parameter.index_select(0, torch.arange(shape[0])[rows] // blocks.pop(0))
    elif len(parameter) != 1:
        parameter = parameter[rows]
    parameter = parameter.float()
    for axis, block in blocks.items():
        repeated = parameter.unsqueeze(axis + 1).expand(
            *parameter.shape[: axis + 1], block, *parameter.shape[axis + 1 :]
        )
        parameter = repeated.flatten(axis, axis + 1).narrow(axis, 0, shape[axis])
    return parameter


def by_rows(layer: Any, x: Tensor, compute: Callable[[Any], Tensor]) -> Tensor:
    """A large weight is never whole in fp32."""
    if x.numel() <= MOST_ELEMENTS:
        return compute(...)
    result = x.new_empty(x.shape, dtype=TORCH_DTYPES[layer.get_output(0).dtype.name])
    return in_slices(result, 0, x.numel(), compute)


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)


@layer("QUANTIZE")
def quantize(layer: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    target = layer.get_output(0).dtype.name

    def codes(rows: Any) -> Tensor:
        steps = x[rows].float() / spread(layer, scale, x.shape, rows)
        if zero_point is not None:
            steps = steps if target in ("FP8", "FP4") else steps.round()
            steps = steps + spread(layer, zero_point, x.shape, rows)
        return saturate(steps, target)

    return by_rows(layer, x, codes)


@layer("DEQUANTIZE")
def dequantize(layer: Any, codes: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    def values(rows: Any) -> Tensor:
        steps = codes[rows].to(torch.float32, copy=True)
        if zero_point is not None:
            steps -= spread(layer, zero_point, codes.shape, rows)
        return steps.mul_(spread(layer, scale, codes.shape, rows))

    return by_rows(layer, codes, values)


@layer("DYNAMIC_QUANTIZE")
def dynamic_quantize(layer: Any, x: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each block's scale maps its largest magnitude to the largest code. Yields the codes and the scales."""
    target = layer.get_output(0).dtype
    scale_type = known(layer.get_output(1).dtype, "FP8", "E8M0", "FLOAT", "HALF", "BF16")
    blocked = x.float().reshape([size for pair in split_into_blocks(layer, x.shape) for size in pair])
    inner = list(range(1, blocked.ndim, 2))
    outer_scale = 1.0 if global_scale is None else global_scale.float().reshape(())
    wanted = blocked.abs().amax(inner, keepdim=True) / choose(target, LARGEST) / outer_scale
    if scale_type == "E8M0":
        scales = round_up_to_e8m0(wanted)
    elif scale_type == "FP8":
        scales = saturate(wanted, "FP8")
    else:
        scales = wanted.to(
            {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16}[scale_type]
        )
    # The data is divided by the scale as stored, which is the one that dequantizing will multiply by.
    divisor = scales.float() * outer_scale
    steps = (blocked / divisor).masked_fill(divisor == 0, 0)
    return saturate(steps, target.name).reshape(x.shape), scales.squeeze(inner)


def split_into_blocks(layer: Any, shape: torch.Size) -> list[tuple[int, int]]:
    """For each axis, the number of blocks and their size."""
    blocks = list(optional_dims(layer, "block_shape") or [])
    if not blocks:
        blocks = [1] * len(shape)
        blocks[layer.axis] = layer.block_size
    blocks = [size if block == -1 else block for size, block in zip(shape, blocks, strict=True)]
    if any(size % block for size, block in zip(shape, blocks, strict=True)):
        raise ValueError(f"blocks of {tuple(blocks)} do not divide shape {tuple(shape)}")
    return [(size // block, block) for size, block in zip(shape, blocks, strict=True)]
