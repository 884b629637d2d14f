"""Interpolation with antialiasing, or to a dynamic size, such as a padding mask's to a feature map's."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import packet, size_range, value_of
from trtparity.lowering.sizes import is_dynamic, positions
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_NEAREST = (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_LINEAR = (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_CUBIC, _SMOOTH_CUBIC = -0.75, -0.5


def _mixes_dynamic_sizes(node: Node) -> bool:
    shape = value_of(node).shape
    return node.args[1] is not None and is_dynamic(*shape[:2]) and is_dynamic(*shape[2:])


def _near(x: Tensor, slope: float = _CUBIC) -> Tensor:
    """The cubic filter, at a distance below 1."""
    return ((slope + 2) * x - (slope + 3)) * x * x + 1


def _far(x: Tensor, slope: float = _CUBIC) -> Tensor:
    return (((x - 5) * x + 8) * x - 4) * slope


def _cubic_weights(part: Tensor) -> dict[int, Tensor]:
    return {-1: _far(part + 1), 0: _near(part), 1: _near(1 - part), 2: _far(2 - part)}


def _resized(node: Node, x: Tensor, axis: int, length: Any) -> Tensor:
    def taken(places: Tensor) -> Tensor:
        return x.index_select(axis, places.long().clamp(0, x.shape[axis] - 1).reshape(-1))

    zero = torch.zeros([1] * x.dim(), dtype=torch.int64, device=x.device)
    old, new, steps = (
        (zero + x.shape[axis]).float(),
        (zero + length).float(),
        positions(x, axis, length).float(),
    )
    if packet(node) in _NEAREST:
        return taken(steps * (old / new))
    aligns_corners = node.args[2]
    at = steps * ((old - 1) / (new - 1).clamp(min=1)) if aligns_corners else (steps + 0.5) * (old / new) - 0.5
    start = at.floor()
    part = at - start
    weights = {0: 1 - part, 1: part} if packet(node) in _LINEAR else _cubic_weights(part)
    first, *others = (taken(start + offset) * weight for offset, weight in weights.items())
    return sum(others, first)


@node_repair(
    *(each.vec for each in (*_NEAREST, *_LINEAR, aten.upsample_bicubic2d)), when=_mixes_dynamic_sizes
)
def resize_by_gathering(node: Node, x: Tensor, sizes: list[Any], *_: Any) -> Tensor:
    """Torch-TensorRT resizes to a dynamic size only with a static batch."""
    for axis, length in enumerate(sizes, 2):
        x = _resized(node, x, axis, length)
    return x.to(value_of(node).dtype)


def _step(old: Any, new: Any, aligns_corners: bool, factor: float | None) -> Tensor:
    """How many of the input's elements lie between two of the result's."""
    zero = torch.zeros([1, 1], dtype=torch.int64)
    old, new = (zero + old).float(), (zero + new).float()
    if aligns_corners:
        return torch.where(new > 1, (old - 1) / (new - 1), 0.0)
    return old / new if factor is None else zero.float() + 1 / factor


def _smoothed_rows(x: Tensor, length: Any, reach: int, aligns_corners: bool, factor: float | None) -> Tensor:
    """Resizes the last axis but one. The filter covers `reach` steps to either side."""
    longest, shortest = size_range(x.shape[-2])[1], max(size_range(length)[0], 1 + aligns_corners)
    if longest is None and (aligns_corners or factor is None):
        raise Refusal("the width of its filter has no bound; give the Dim of each resized axis a max")
    count = math.ceil(2 * reach * max(float(_step(longest or 1, shortest, aligns_corners, factor)), 1)) + 1
    size = torch.zeros([1, 1], dtype=torch.int64) + x.shape[-2]
    step = torch.where(size == length, 1.0, _step(x.shape[-2], length, aligns_corners, factor))
    centres, width = (torch.arange(length)[:, None] + 0.5) * step, step.clamp(min=1)
    radius = torch.where(size == length, 0.5, reach * width)  # eager copies an axis that keeps its size
    places = (centres - radius + 0.5).long().clamp(min=0) + torch.arange(count)
    is_read = places < (centres + radius + 0.5).long().minimum(size)
    distances = ((places - centres + 0.5) / width).abs().clamp(max=reach)
    cubic = torch.where(distances < 1, _near(distances, _SMOOTH_CUBIC), _far(distances, _SMOOTH_CUBIC))
    weights = (1 - distances if reach == 1 else cubic).where(is_read, 0.0)
    taken = x.index_select(-2, places.minimum(size - 1).flatten()).unflatten(-2, places.shape)
    weights = weights / weights.sum(1, keepdim=True)
    return (taken.where(is_read[..., None], 0.0) * weights[..., None]).sum(-2)


@node_repair(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default, scope="unconverted")
def resize_with_antialiasing(
    node: Node, x: Tensor, sizes: list[Any], aligns_corners: bool, *factors: float | None
) -> Tensor:
    """Torch-TensorRT has no converter for it, though it is the default of torchvision's `Resize`."""
    reach, x = 1 if packet(node) is aten._upsample_bilinear2d_aa else 2, x.float()
    for length, factor in zip(sizes, (*factors, None, None), strict=False):
        x = _smoothed_rows(x, length, reach, aligns_corners, factor).mT
    return x.to(value_of(node).dtype)
