"""Interpolation where TensorRT's resize layer would not give eager's values, and `affine_grid`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import packet, value_of
from trtparity.graph.positions import positions
from trtparity.graph.sizes import is_dynamic, size_range
from trtparity.lowering.repairs.shared import use_pytorchs_decomposition
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_NEAREST = (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_LINEAR = (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_CUBIC, _SMOOTH_CUBIC = -0.75, -0.5
_MOST_SIZES = 2**16
"""How much of a dynamic range is searched for a size that rounds otherwise."""


def _axes(node: Node) -> list[tuple[Any, Any, float | None]]:
    """The old size, the new size and the scale factor of each resized axis."""
    old, new = value_of(node.args[0]).shape[2:], value_of(node).shape[2:]
    factors: Any = node.args[-1] or [None] * len(old)
    return list(zip(old, new, factors, strict=True))


def _possible(size: Any) -> Any:
    lowest, highest = size_range(size)
    return np.arange(lowest, (highest or lowest + _MOST_SIZES) + 1)[:_MOST_SIZES]


def _may_miss_the_size(old: Any, new: Any, factor: float | None) -> bool:
    """TensorRT holds a factor in float32. In eager's float64, 90 * 0.7 is less than 63."""
    sizes, factor = _possible(old), factor or 1.0
    return bool((np.floor(sizes * factor) != np.floor(sizes.astype(np.float32) * np.float32(factor))).any())


def _may_take_another_neighbour(old: Any, new: Any, factor: float | None) -> bool:
    """Eager rounds the step to float32, and so may miss an element that a position meets exactly."""
    if factor is None and is_dynamic(old, new):
        return not any(statically_known_true(new == old * each) for each in (1, 2, 4, 8, 16, 32))
    places = np.arange(_possible(new)[-1], dtype=np.float32)
    step = np.float32(1 / factor if factor else old / new)
    exact = places / np.float32(factor) if factor else places.astype(np.int64) * old // new
    return bool((np.floor(places * step) != np.floor(exact)).any())


def _shortcuts(node: Node) -> tuple[int, ...]:
    """Eager ignores the factor where an axis grows by exactly one of these.

    Its kernels for nearest resizing disagree there, by device, size and memory format. In one and three
    dimensions these are the rules for contiguous tensors, and in two those for small images on the CPU.
    """
    if packet(node) is aten.upsample_nearest2d:
        return (1, 2)
    return (1,) if packet(node) in _LINEAR else ()


def _may_grow_by(times: int, old: Any, factor: float | None) -> bool:
    """Whether the new size may round to `times` the old one, though the factor is not `times`."""
    sizes = _possible(old)
    return factor not in (None, times) and bool((np.floor(sizes * factor) == sizes * times).any())


def _needs_gathering(node: Node) -> bool:
    shape = value_of(node).shape
    if node.args[1] is not None and is_dynamic(*shape[:2]) and is_dynamic(*shape[2:]):
        return True
    for old, new, factor in _axes(node):
        if _may_miss_the_size(old, new, factor):
            return True
        if packet(node) in _NEAREST and _may_take_another_neighbour(old, new, factor):
            return True
        # TensorRT's layer ignores the factor only at 1. It differs where just one of the two ignores it.
        ignored_by_one = {1}.symmetric_difference(_shortcuts(node))
        if any(_may_grow_by(times, old, factor) for times in ignored_by_one):
            return True
    return False


def _near(x: Tensor, slope: float = _CUBIC) -> Tensor:
    """The cubic filter, at a distance below 1."""
    return ((slope + 2) * x - (slope + 3)) * x * x + 1


def _far(x: Tensor, slope: float = _CUBIC) -> Tensor:
    return (((x - 5) * x + 8) * x - 4) * slope


def _cubic_weights(part: Tensor) -> dict[int, Tensor]:
    return {-1: _far(part + 1), 0: _near(part), 1: _near(1 - part), 2: _far(2 - part)}


def _step(old: Any, new: Any, aligns_corners: bool, factor: float | None) -> Tensor:
    """How many of the input's elements lie between two of the result's."""
    zero = torch.zeros([1, 1], dtype=torch.int64)
    old, new = (zero + old).float(), (zero + new).float()
    if aligns_corners:
        return torch.where(new > 1, (old - 1) / (new - 1), 0.0)
    return old / new if factor is None else zero.float() + 1 / factor


def _resized(node: Node, x: Tensor, axis: int, length: Any, factor: float | None) -> Tensor:
    def taken(places: Tensor) -> Tensor:
        return x.index_select(axis, places.long().clamp(0, x.shape[axis] - 1).reshape(-1))

    steps, aligns_corners = positions(x, axis, length).float(), node.args[2] is True
    step = _step(x.shape[axis], length, aligns_corners, factor)
    for times in _shortcuts(node):
        grows_so = torch.zeros([1, 1], dtype=torch.int64) + length == x.shape[axis] * times
        step = torch.where(grows_so, 1 / times, step)
    if packet(node) in _NEAREST:
        return taken(steps * step)
    at = steps * step if aligns_corners else (steps + 0.5) * step - 0.5
    start = at.floor()
    part = at - start
    weights = {0: 1 - part, 1: part} if packet(node) in _LINEAR else _cubic_weights(part)
    first, *others = (taken(start + offset) * weight for offset, weight in weights.items())
    return sum(others, first)


@node_repair(*(each.vec for each in (*_NEAREST, *_LINEAR, aten.upsample_bicubic2d)), when=_needs_gathering)
def resize_as_gather(node: Node, x: Tensor, /, *_: Any) -> Tensor:
    """TensorRT rounds sizes and positions differently, and a dynamic size needs a static batch."""
    for axis, (old, new, factor) in enumerate(_axes(node), 2):
        ignores_the_factor = 1 in _shortcuts(node) or factor in (None, 1)
        if not (ignores_the_factor and statically_known_true(old == new)):
            x = _resized(node, x, axis, new, factor)
    return x.to(value_of(node).dtype)


def _smoothed_rows(x: Tensor, length: Any, reach: int, aligns_corners: bool, factor: float | None) -> Tensor:
    """Resizes the last axis but one. The filter covers `reach` steps to either side."""
    longest, shortest = size_range(x.shape[-2])[1], max(size_range(length)[0], 2 if aligns_corners else 1)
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
    """Torch-TensorRT has no converter for antialiasing, which is the default of torchvision's `Resize`."""
    reach = 1 if packet(node) is aten._upsample_bilinear2d_aa else 2
    x = x.float()
    for length, factor in zip(sizes, (*factors, None, None), strict=False):
        x = _smoothed_rows(x, length, reach, aligns_corners, factor).mT
    return x.to(value_of(node).dtype)


use_pytorchs_decomposition(aten.affine_grid_generator.default)
