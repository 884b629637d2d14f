"""Interpolation to a dynamic size, such as that of a padding mask to a feature map's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import packet, value_of
from trtparity.lowering.sizes import is_dynamic, positions
from trtparity.registry import node_repair

aten = torch.ops.aten

_NEAREST = (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_LINEAR = (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_CUBIC = -0.75


def _mixes_dynamic_sizes(node: Node) -> bool:
    shape = value_of(node).shape
    return node.args[1] is not None and is_dynamic(*shape[:2]) and is_dynamic(*shape[2:])


def _cubic_weights(part: Tensor) -> dict[int, Tensor]:
    def near(x: Tensor) -> Tensor:
        return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return (((x - 5) * x + 8) * x - 4) * _CUBIC

    return {-1: far(part + 1), 0: near(part), 1: near(1 - part), 2: far(2 - part)}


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
