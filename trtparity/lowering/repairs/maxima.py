"""Max pooling that TensorRT's layer cannot do: adaptive, dilated, or with its indices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import packet
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.repairs.pooling import per_axis
from trtparity.registry import node_repair

aten = torch.ops.aten

_ADAPTIVE = (aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)


def _windows(node: Node, axis: int, length: Any, count: Any) -> Tensor:
    """A row of places for each window. One that is short, or reaches into the padding, repeats its first."""
    numbers = torch.arange(count)[:, None]
    if packet(node) in _ADAPTIVE:
        first, end = numbers * length // count, ((numbers + 1) * length + (count - 1)) // count
        places = first + torch.arange(
            length // count + 2 if is_dynamic(length, count) else (end - first).max()
        )
    else:
        size, stride, padding, step = (
            per_axis(node, name)[axis] for name in ("kernel_size", "stride", "padding", "dilation")
        )
        start, end = numbers * stride - padding, length
        first, places = torch.where(start < 0, start % step, start), start + torch.arange(size) * step
    return torch.where((places >= first) & (places < end), places, first)


def _needs_gathering(node: Node) -> bool:
    return isinstance(node.meta["val"], tuple | list) or set(per_axis(node, "dilation")) != {1}


@node_repair(
    *_ADAPTIVE,
    *(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.max_pool2d, aten.max_pool3d),
    when=_needs_gathering,
    scope="unconverted",
)
def gather_each_window(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Any:
    """TensorRT pools only windows of one size without gaps, and does not say where a maximum is."""
    shape = pytree.tree_leaves(node.meta["val"])[0].shape
    rank = 3 if "3d" in packet(node).__name__ else 2
    indices: Any = torch.zeros([1] * x.dim(), dtype=torch.int64).expand(x.shape)
    values, span = x, 1
    for axis in range(-1, -rank - 1, -1):
        places = _windows(node, axis, x.shape[axis], shape[axis])
        windows, indices = (
            each.index_select(axis, places.flatten()).unflatten(axis, places.shape)
            for each in (values, indices)
        )
        indices = indices + places[(..., *[None] * (-1 - axis))] * span
        values, span = windows.amax(axis), span * x.shape[axis]
        is_largest = (windows == values.unsqueeze(axis)) | (windows != windows)
        indices = (indices + is_largest.logical_not().long() * span).amin(axis)  # the first of equals
    return (values, indices) if isinstance(node.meta["val"], tuple | list) else values
