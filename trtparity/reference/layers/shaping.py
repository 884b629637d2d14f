"""Layers that rearrange a tensor according to its shape alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bindings import optional_dims
from ..registry import known, layer


def transposed(x: Tensor, permutation: Any) -> Tensor:
    return x.permute([permutation[axis] for axis in range(x.ndim)])  # a Permutation has no rank of its own


@layer("SHUFFLE")
def shuffle(layer: Any, x: Tensor, shape: Tensor | None = None) -> Tensor:
    x = transposed(x, layer.first_transpose)
    sizes = optional_dims(layer, "reshape_dims") if shape is None else tuple(shape.tolist())
    if sizes is not None:
        if 0 in sizes and layer.zero_is_placeholder:
            sizes = tuple(x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes))
        try:
            x = x.reshape(sizes)
        except RuntimeError as error:
            raise ValueError(error) from error
    return transposed(x, layer.second_transpose)


@layer("SQUEEZE")
def squeeze(layer: Any, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    dropped = axes.flatten().tolist()
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"axes {dropped} of shape {tuple(x.shape)} are not all of length 1")
    return x.squeeze(dropped)


@layer("UNSQUEEZE")
def unsqueeze(layer: Any, x: Tensor, axes: Tensor) -> Tensor:
    output_axes = range(x.ndim + axes.numel())
    for axis in sorted(output_axes[axis] for axis in axes.flatten().tolist()):
        x = x.unsqueeze(axis)
    return x


@layer("CONCATENATION")
def concatenation(layer: Any, *parts: Tensor) -> Tensor:
    return torch.cat(parts, layer.axis)


@layer("PADDING")
def padding(layer: Any, x: Tensor) -> Tensor:
    return pad(x, list(layer.pre_padding_nd), list(layer.post_padding_nd))


def pad(x: Tensor, before: list[int], after: list[int], value: float = 0.0) -> Tensor:
    """Pads the last axes. A negative amount crops."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return F.pad(x, amounts, value=value) if any(amounts) else x


@layer("SLICE")
def slice_(
    layer: Any,
    x: Tensor,
    start: Tensor | None = None,
    size: Tensor | None = None,
    stride: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    starts, sizes, strides = (
        tuple(getattr(layer, attribute)) if given is None else given.tolist()
        for attribute, given in (("start", start), ("shape", size), ("stride", stride))
    )
    sliced = (optional_dims(layer, "axes") or range(x.ndim)) if axes is None else axes.tolist()
    if not len(starts) == len(sizes) == len(strides) == len(sliced) or any(count < 0 for count in sizes):
        raise ValueError(
            f"start {starts}, size {sizes} and stride {strides} do not fit shape {tuple(x.shape)}"
        )
    if 0 in sizes:  # nothing is read, so nothing is out of bounds
        shape = list(x.shape)
        for axis, count in zip(sliced, sizes, strict=True):
            shape[axis] = count
        return x.new_empty(shape)
    for axis, first, count, step in zip(sliced, starts, sizes, strides, strict=True):
        axis = range(x.ndim)[axis]
        last = first + (count - 1) * step
        if min(first, last) < 0 or max(first, last) >= x.shape[axis]:
            x = sample_outside(x, axis, first + step * torch.arange(count), layer.mode, fill)
        elif step == 0:  # how a broadcast is written; a view keeps it free
            x = x.narrow(axis, first, 1).expand(*x.shape[:axis], count, *x.shape[axis + 1 :])
        elif step < 0:
            x = x.index_select(axis, first + step * torch.arange(count))
        elif count != x.shape[axis]:
            x = x[(*[slice(None)] * axis, slice(first, last + 1, step))]
    return x


def sample_outside(x: Tensor, axis: int, positions: Tensor, mode: Any, fill: Tensor | None) -> Tensor:
    length = x.shape[axis]
    name = known(mode, "STRICT_BOUNDS", "WRAP", "CLAMP", "REFLECT", "FILL")
    if name == "STRICT_BOUNDS":
        raise IndexError(
            f"it reads {positions[0]} to {positions[-1]} on axis {axis}, whose length is {length}"
        )
    if name == "WRAP":
        positions = positions % length
    elif name == "CLAMP":
        positions = positions.clamp(0, length - 1)
    elif name == "REFLECT":
        period = max(2 * length - 2, 1)
        positions = torch.minimum(positions % period, -positions % period)
    else:
        value = x.new_zeros(()) if fill is None else fill.to(x.dtype).reshape(())
        x = torch.cat((x, value.expand(*x.shape[:axis], 1, *x.shape[axis + 1 :])), axis)
        positions = positions.masked_fill((positions < 0) | (positions >= length), length)
    return x.index_select(axis, positions)
