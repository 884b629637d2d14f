"""Layers that read, write or produce indices."""

import math
from typing import Any

import torch
from torch import Tensor

from ..bindings import axes_of, optional_dims
from ..registry import choose, known, layer


def in_range(indices: Tensor, length: int) -> Tensor:
    """Indices as int64, the negative ones counted from the end."""
    indices = indices.long()
    if indices.numel() == 0:
        return indices
    low, high = map(int, torch.aminmax(indices))
    if low < -length or high >= length:
        raise IndexError(f"index {low if low < -length else high} is out of range for a length of {length}")
    return indices % length if low < 0 else indices


def is_inside(layer: Any, indices: Tensor, data: Tensor, axis: int) -> Tensor:
    """For a gather, which stores zero for the other indices."""
    if (indices < 0).any() and (optional_dims(layer.get_input(0), "shape") or data.shape)[axis] < 0:
        raise IndexError(
            f"TensorRT leaves a negative index ({int(indices.min())}) on a dynamic axis undefined; "
            "add the axis's length to it"
        )
    return (indices >= -data.shape[axis]) & (indices < data.shape[axis])


def flat_positions(indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Turns coordinates, listed along the last axis, into positions in the flattened `shape`."""
    positions = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for coordinate, length in zip(indices.unbind(-1), shape, strict=True):
        positions = positions * length + in_range(coordinate, length)
    return positions


@layer("GATHER")
def gather(layer: Any, data: Tensor, indices: Tensor) -> Tensor:
    indices, first = indices.long(), layer.num_elementwise_dims
    if known(layer.mode, "DEFAULT", "ELEMENT", "ND") == "ND":
        columns = [is_inside(layer, each, data, first + at) for at, each in enumerate(indices.unbind(-1))]
        inside = torch.stack(columns, -1).all(-1, keepdim=True)
    else:
        inside = is_inside(layer, indices, data, layer.axis)
    if inside.all():
        return gather_inside(layer, data, indices)
    # The same gather on marks says which of its results come from inside.
    result = gather_inside(layer, data, indices.where(inside, 0))
    axes = range(first, first + indices.shape[-1]) if layer.mode.name == "ND" else [layer.axis % data.ndim]
    marks = torch.ones_like(data, dtype=torch.bool)
    for axis in axes:
        marks = torch.cat((marks.narrow(axis, 0, 1), torch.zeros_like(marks.narrow(axis, 0, 1))), axis)
    kept = gather_inside(layer, marks, (~inside).long().expand_as(indices))
    return result.where(kept, torch.zeros_like(result))


def gather_inside(layer: Any, data: Tensor, indices: Tensor) -> Tensor:
    mode, batch_rank = layer.mode.name, layer.num_elementwise_dims
    if mode == "ND":
        return gather_nd(data, indices, batch_rank)
    axis = range(data.ndim)[layer.axis]
    indices = in_range(indices, data.shape[axis])
    if mode == "ELEMENT":
        return data.gather(axis, indices)
    if batch_rank == 0:
        return take(data, axis, indices)
    if batch_rank > 1 or axis == 0:
        raise NotImplementedError(f"{batch_rank} elementwise axes with axis {axis} are not implemented")
    batch = len(indices) if len(data) == 1 else len(data)
    pairs = zip(data.expand(batch, *data.shape[1:]), indices.expand(batch, *indices.shape[1:]), strict=True)
    return torch.stack([take(item, axis - 1, chosen) for item, chosen in pairs])


def take(data: Tensor, axis: int, indices: Tensor) -> Tensor:
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    return data.index_select(axis, indices.flatten()).reshape(shape)


def gather_nd(data: Tensor, indices: Tensor, batch_rank: int) -> Tensor:
    end = batch_rank + indices.shape[-1]
    batch, indexed = data.shape[:batch_rank], data.shape[batch_rank:end]
    items = torch.arange(math.prod(batch)).reshape((*batch, *[1] * (indices.ndim - 1 - batch_rank)))
    positions = items * math.prod(indexed) + flat_positions(indices, indexed)
    return take(data.reshape(math.prod(data.shape[:end]), *data.shape[end:]), 0, positions)


@layer("SCATTER")
def scatter(layer: Any, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if known(layer.mode, "ELEMENT", "ND") == "ELEMENT":
        return data.scatter(layer.axis, in_range(indices, data.shape[layer.axis]), updates)
    indexed, item = data.shape[: indices.shape[-1]], data.shape[indices.shape[-1] :]
    positions = flat_positions(indices, indexed).flatten()
    rows = data.reshape(math.prod(indexed), *item)
    return rows.index_put((positions,), updates.reshape(len(positions), *item)).reshape(data.shape)


@layer("TOPK")
def top_k(layer: Any, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    (axis,) = axes_of(layer.axes)
    count = layer.k if k is None else int(k)
    # TensorRT does not say which of two equal elements comes first; here it is the earlier one.
    values, indices = x.sort(dim=axis, descending=choose(layer.op, {"MAX": True, "MIN": False}), stable=True)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)


@layer("NON_ZERO")
def non_zero(layer: Any, x: Tensor) -> Tensor:
    return x.nonzero().T


@layer("ONE_HOT")
def one_hot(layer: Any, indices: Tensor, values: Tensor, depth: Tensor) -> Tensor:
    classes = int(depth)
    hot = torch.where(indices < 0, indices + classes, indices)[..., None] == torch.arange(classes)
    return torch.where(hot, values[1], values[0]).movedim(-1, layer.axis)


@layer("REVERSE_SEQUENCE")
def reverse_sequence(layer: Any, x: Tensor, lengths: Tensor) -> Tensor:
    axes = (layer.batch_axis, layer.sequence_axis)
    result = x.movedim(axes, (0, 1)).clone()
    for sequence, length in zip(result, lengths.tolist(), strict=True):
        sequence[:length] = sequence.narrow(0, 0, length).flip(0)
    return result.movedim((0, 1), axes)
