"""Pooling windows that Torch-TensorRT places wrongly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import argument, dtype_of, is_integral, packet, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.repairs.writes import cropped
from trtparity.lowering.rewriter.editor import is_constant
from trtparity.registry import node_repair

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


def _average_dynamic_windows(x: Tensor, axis: int, count: Any) -> Tensor:
    """Each window reads as many places as the longest can have, and drops those past its end."""
    length, x = x.shape[axis], x.movedim(axis, -1)
    numbers = torch.arange(count, device=x.device)[:, None]
    starts, ends = numbers * length // count, ((numbers + 1) * length + (count - 1)) // count
    places = starts + torch.arange(length // count + 2, device=x.device)
    values = x.index_select(-1, (places * (places < ends)).flatten()).unflatten(-1, places.shape)
    return (torch.where(places < ends, values, 0.0) / (ends - starts)).sum(-1).movedim(-1, axis)


@node_repair(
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
            result = _average_dynamic_windows(result, axis, count)
            continue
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


def per_axis(node: Node, name: str) -> list[int]:
    axes = 3 if "3d" in packet(node).__name__ else 2
    given = argument(node, name) or (argument(node, "kernel_size") if name == "stride" else 0)
    given = [given] if isinstance(given, int) else list(given)
    return given * (axes // len(given))


def _padded_to_whole_windows(node: Node, x: Tensor, spans: list[int], before: list[int], value: float) -> Any:
    """Behind each axis comes what its last window overhangs, or, if dynamic, the most that it can."""
    amounts: list[int] = []
    for axis in range(-1, -len(spans) - 1, -1):
        stride, size, count = per_axis(node, "stride")[axis], x.shape[axis], value_of(node).shape[axis]
        overhang = (count - 1) * stride + spans[axis] - before[axis] - size
        amounts += [before[axis], before[axis] + stride - 1 if is_dynamic(overhang) else max(overhang, 0)]
    return aten.constant_pad_nd(x, amounts, value) if any(amounts) else x


def _has_floats(node: Node) -> bool:
    return not is_integral(dtype_of(node))


@node_repair(aten.avg_pool2d.default, aten.avg_pool3d.default, when=_has_floats, scope="unconverted")
def average_over_padding(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
    """Torch-TensorRT takes neither `ceil_mode` nor `divisor_override`."""
    kernel, stride, padding = (per_axis(node, name) for name in ("kernel_size", "stride", "padding"))

    def averaged(x: Tensor, before: list[int]) -> Tensor:
        pooled = packet(node)(_padded_to_whole_windows(node, x, kernel, before, 0.0), kernel, stride)
        return cropped(pooled, [*pooled.shape[: -len(kernel)], *value_of(node).shape[-len(kernel) :]])

    result = averaged(x, padding)
    if divisor := argument(node, "divisor_override"):
        return result * (math.prod(kernel) / divisor)
    counted = padding if argument(node, "count_include_pad") else [0] * len(padding)
    sizes = [size + 2 * each for size, each in zip(x.shape[-len(kernel) :], counted, strict=True)]
    ones = torch.ones([1] * (x.dim() - len(kernel)) + sizes, device=x.device)
    share = averaged(ones, [a - b for a, b in zip(padding, counted, strict=True)])
    return result if is_constant(share) and bool((share == 1).all()) else (result / share).to(x.dtype)


@node_repair(
    *(aten.max_pool2d.default, aten.max_pool3d.default),
    when=lambda node: _has_floats(node) and set(per_axis(node, "dilation")) == {1},
    scope="unconverted",
)
def take_the_maximum_over_padding(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
    """Torch-TensorRT takes no `ceil_mode`."""
    kernel, stride, padding = (per_axis(node, name) for name in ("kernel_size", "stride", "padding"))
    padded = _padded_to_whole_windows(node, x, kernel, padding, -math.inf)
    return cropped(packet(node)(padded, kernel, stride), value_of(node).shape)


def _lacks_static_channels(node: Node) -> bool:
    leading = value_of(node).shape[: -len(per_axis(node, "kernel_size"))]
    return _has_floats(node) and (len(leading) == 1 or is_dynamic(leading[1]))


@node_repair(
    *(aten.max_pool2d.default, aten.max_pool3d.default, aten.avg_pool2d.default, aten.avg_pool3d.default),
    when=_lacks_static_channels,
)
def pool_a_batch_of_one(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT's pooling layer needs a batch axis, and a static number of channels."""
    op: Any = node.target
    leading = x.dim() - len(per_axis(node, "kernel_size"))
    if not is_dynamic(x.shape[leading - 1]):
        return op(x[None], *args, **kwargs)[0]
    return op(x.flatten(0, leading - 1).unsqueeze(1), *args, **kwargs).reshape(value_of(node).shape)
