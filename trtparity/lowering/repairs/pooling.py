"""Average and max pooling, adaptive or not, and unpooling."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import argument, dtype_of, is_integral, packet, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.repairs.operands import cropped
from trtparity.lowering.repairs.shared import formula
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_ADAPTIVE = (aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)


@node_repair(
    *(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d),
    when=lambda node: dtype_of(node) in (torch.int32, torch.int64),
)
def refuse_integer_pooling(node: Node, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal("TensorRT has no pooling of int32 or int64; cast the input to a float type")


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
def adaptive_avg_pool_as_gather(node: Node, x: Tensor, counts: list[int]) -> Tensor:
    """Torch-TensorRT's adaptive pooling gives all windows the same length and stride."""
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


def _per_axis(node: Node, name: str) -> list[int]:
    axes = 3 if "3d" in packet(node).__name__ else 2
    given = argument(node, name) or (argument(node, "kernel_size") if name == "stride" else 0)
    given = [given] if isinstance(given, int) else list(given)
    return given * (axes // len(given))


def _padded_to_whole_windows(node: Node, x: Tensor, spans: list[int], before: list[int], value: float) -> Any:
    """Behind each axis comes what its last window overhangs, or, if dynamic, the most that it can."""
    amounts: list[int] = []
    for axis in range(-1, -len(spans) - 1, -1):
        stride, size, count = _per_axis(node, "stride")[axis], x.shape[axis], value_of(node).shape[axis]
        overhang = (count - 1) * stride + spans[axis] - before[axis] - size
        amounts += [before[axis], before[axis] + stride - 1 if is_dynamic(overhang) else max(overhang, 0)]
    return aten.constant_pad_nd(x, amounts, value) if any(amounts) else x


def _has_floats(node: Node) -> bool:
    return not is_integral(dtype_of(node))


@node_repair(aten.avg_pool2d.default, aten.avg_pool3d.default, when=_has_floats, scope="unconverted")
def pad_before_avg_pool(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
    """Torch-TensorRT's average pooling does not support `ceil_mode` or `divisor_override`."""
    kernel, stride, padding = (_per_axis(node, name) for name in ("kernel_size", "stride", "padding"))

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
    when=lambda node: _has_floats(node) and set(_per_axis(node, "dilation")) == {1},
    scope="unconverted",
)
def pad_before_max_pool(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
    """Torch-TensorRT's max pooling does not support `ceil_mode`."""
    kernel, stride, padding = (_per_axis(node, name) for name in ("kernel_size", "stride", "padding"))
    padded = _padded_to_whole_windows(node, x, kernel, padding, -math.inf)
    return cropped(packet(node)(padded, kernel, stride), value_of(node).shape)


def _lacks_static_channels(node: Node) -> bool:
    leading = value_of(node).shape[: -len(_per_axis(node, "kernel_size"))]
    return _has_floats(node) and (len(leading) == 1 or is_dynamic(leading[1]))


@node_repair(
    *(aten.max_pool2d.default, aten.max_pool3d.default, aten.avg_pool2d.default, aten.avg_pool3d.default),
    when=_lacks_static_channels,
)
def unsqueeze_pooling(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT's pooling layer needs a batch axis, and a static number of channels."""
    op: Any = node.target
    leading = x.dim() - len(_per_axis(node, "kernel_size"))
    if not is_dynamic(x.shape[leading - 1]):
        return op(x[None], *args, **kwargs)[0]
    return op(x.flatten(0, leading - 1).unsqueeze(1), *args, **kwargs).reshape(value_of(node).shape)


def _window_places(node: Node, axis: int, length: Any, count: Any) -> Tensor:
    """A row of places for each window. One that is short, or reaches into the padding, repeats its first."""
    numbers = torch.arange(count)[:, None]
    if packet(node) in _ADAPTIVE:
        first, end = numbers * length // count, ((numbers + 1) * length + (count - 1)) // count
        places = first + torch.arange(
            length // count + 2 if is_dynamic(length, count) else (end - first).max()
        )
    else:
        size, stride, padding, step = (
            _per_axis(node, name)[axis] for name in ("kernel_size", "stride", "padding", "dilation")
        )
        start, end = numbers * stride - padding, length
        first, places = torch.where(start < 0, start % step, start), start + torch.arange(size) * step
    return torch.where((places >= first) & (places < end), places, first)


def _needs_gathering(node: Node) -> bool:
    return isinstance(node.meta["val"], tuple | list) or set(_per_axis(node, "dilation")) != {1}


@node_repair(
    *_ADAPTIVE,
    *(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.max_pool2d, aten.max_pool3d),
    when=_needs_gathering,
    scope="unconverted",
)
def max_pool_as_gather(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Any:
    """TensorRT's pooling layer has no adaptive or dilated windows, and returns no indices."""
    shape = pytree.tree_leaves(node.meta["val"])[0].shape
    rank = 3 if "3d" in packet(node).__name__ else 2
    indices: Any = torch.zeros([1] * x.dim(), dtype=torch.int64).expand(x.shape)
    values, span = x, 1
    for axis in range(-1, -rank - 1, -1):
        places = _window_places(node, axis, x.shape[axis], shape[axis])
        windows, indices = (
            each.index_select(axis, places.flatten()).unflatten(axis, places.shape)
            for each in (values, indices)
        )
        indices = indices + places[(..., *[None] * (-1 - axis))] * span
        values, span = windows.amax(axis), span * x.shape[axis]
        is_largest = (windows == values.unsqueeze(axis)) | (windows != windows)
        indices = (indices + is_largest.logical_not().long() * span).amin(axis)  # the first of equals
    return (values, indices) if isinstance(node.meta["val"], tuple | list) else values


@formula(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(x: Tensor, places: Tensor, sizes: list[Any], *_: Any) -> Tensor:
    axis = x.dim() - len(sizes)
    zeros = x.new_zeros([*x.shape[:axis], math.prod(sizes)])
    return zeros.scatter(axis, places.flatten(axis), x.flatten(axis)).unflatten(axis, sizes)
