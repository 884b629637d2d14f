"""Pooling windows that Torch-TensorRT places wrongly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.lowering.repairs.sizes import is_dynamic
from trtparity.registry import Refusal, general_repair

aten = torch.ops.aten


def _windows(length: int, count: int) -> list[range]:
    return [range(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]


def _are_uneven(length: Any, count: Any) -> bool:
    if is_dynamic(length, count):
        return is_dynamic(count) or count != 1
    if count >= length:
        return bool(length and count % length)
    stride = length // count if count else 0
    return _windows(length, count) != [
        range(at * stride, length - (count - 1 - at) * stride) for at in range(count)
    ]


def _has_uneven_windows(node: Node) -> bool:
    counts: Any = node.args[1]
    axes = range(-len(counts), 0)
    return any(_are_uneven(value_of(node.args[0]).shape[axis], value_of(node).shape[axis]) for axis in axes)


@general_repair(
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
    *(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d),
    when=_has_uneven_windows,
)
def average_uneven_windows(node: Node, x: Tensor, counts: list[int]) -> Tensor:
    """Torch-TensorRT gives all windows one length and one stride."""
    result = x.float()
    for axis in range(x.dim() - len(counts), x.dim()):
        length, count = x.shape[axis], value_of(node).shape[axis]
        if is_dynamic(length, count):
            raise Refusal("TensorRT's pooling windows have a fixed size; make the pooled axes static")
        windows = _windows(length, count)
        longest = max(map(len, windows))
        # Short windows are filled up from a slice of zeros behind the axis's end.
        places = torch.tensor(
            [[*each, *[length] * (longest - len(each))] for each in windows], device=x.device
        )
        padded = aten.constant_pad_nd(result, [0, 0] * (x.dim() - 1 - axis) + [0, 1], 0.0)
        sums = aten.index.Tensor(padded, [*[None] * axis, places]).sum(axis + 1)
        sizes = torch.tensor([len(each) for each in windows], dtype=torch.float32, device=x.device)
        result = sums / sizes.reshape([-1, *[1] * (x.dim() - 1 - axis)])
    return result.to(x.dtype)
