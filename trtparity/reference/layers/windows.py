"""Layers that slide a window: convolution, deconvolution and pooling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dtypes import widen
from ..registry import known, layer
from ..weights import read_weights
from .shaping import pad

PADDING_MODES = ("EXPLICIT_ROUND_DOWN", "EXPLICIT_ROUND_UP", "SAME_UPPER", "SAME_LOWER")


def spans_of(layer: Any) -> list[int]:
    """How far a dilated kernel reaches along each axis."""
    return [(size - 1) * gap + 1 for size, gap in zip(layer.kernel_size_nd, layer.dilation_nd, strict=True)]


def padding_of(layer: Any, totals_if_same: list[int]) -> tuple[list[int], list[int]]:
    mode = known(layer.padding_mode, *PADDING_MODES)
    if mode.startswith("EXPLICIT"):
        return list(layer.pre_padding), list(layer.post_padding)
    smaller = [max(total, 0) // 2 for total in totals_if_same]
    larger = [(max(total, 0) + 1) // 2 for total in totals_if_same]
    return (smaller, larger) if mode == "SAME_UPPER" else (larger, smaller)


def window_padding(layer: Any, x: Tensor, spans: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The padding before and after each axis, and how far the last window overhangs even that."""
    axes = list(zip(x.shape[-len(spans) :], spans, layer.stride_nd, strict=True))
    before, after = padding_of(layer, [span - 1 - (size - 1) % stride for size, span, stride in axes])
    if layer.padding_mode.name != "EXPLICIT_ROUND_UP":
        return before, after, [0] * len(spans)
    overhang = [
        (span - size - start - end) % stride
        for (size, span, stride), start, end in zip(axes, before, after, strict=True)
    ]
    return before, after, overhang


def weights_of(layer: Any, attribute: str, given: Tensor | None) -> Tensor:
    return widen(read_weights(layer, attribute) if given is None else given)


def as_batch(x: Tensor, rank: int) -> Tensor:
    """TensorRT takes any number of batch axes before the channels; torch takes one."""
    return widen(x).reshape(math.prod(x.shape[: -rank - 1]), *x.shape[-rank - 1 :])


@layer("CONVOLUTION")
def convolution(layer: Any, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    window, groups = tuple(layer.kernel_size_nd), layer.num_groups
    rank = len(window)
    kernel = weights_of(layer, "kernel", kernel).reshape(
        layer.num_output_maps, x.shape[-rank - 1] // groups, *window
    )
    bias = weights_of(layer, "bias", bias).flatten()
    before, after, overhang = window_padding(layer, x, spans_of(layer))
    after = [end + extra for end, extra in zip(after, overhang, strict=True)]
    batch = as_batch(x, rank)
    if torch.float64 in (batch.dtype, kernel.dtype):
        batch, kernel = batch.double(), kernel.double()
    if before != after or min(before) < 0:
        batch, before = pad(batch, before, after), [0] * rank
    result: Tensor = getattr(F, f"conv{rank}d")(
        batch,
        kernel,
        bias.to(batch.dtype) if bias.numel() else None,
        tuple(layer.stride_nd),
        before,
        tuple(layer.dilation_nd),
        groups,
    )
    return result.reshape(*x.shape[: -rank - 1], *result.shape[1:])


@layer("DECONVOLUTION")
def deconvolution(layer: Any, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    window, groups, strides = tuple(layer.kernel_size_nd), layer.num_groups, tuple(layer.stride_nd)
    rank = len(window)
    kernel = weights_of(layer, "kernel", kernel).reshape(
        x.shape[-rank - 1], layer.num_output_maps // groups, *window
    )
    bias = weights_of(layer, "bias", bias)
    full = getattr(F, f"conv_transpose{rank}d")(
        as_batch(x, rank), kernel, stride=strides, groups=groups, dilation=tuple(layer.dilation_nd)
    )
    before, after = padding_of(
        layer, [span - stride for span, stride in zip(spans_of(layer), strides, strict=True)]
    )
    result = pad(full, [-amount for amount in before], [-amount for amount in after])
    if bias.numel():
        result = result + bias.reshape(-1, *[1] * rank)
    return result.reshape(*x.shape[: -rank - 1], *result.shape[1:])


@layer("POOLING")
def pooling(layer: Any, x: Tensor) -> Tensor:
    kind = known(layer.type, "MAX", "AVERAGE", "MAX_AVERAGE_BLEND")
    window, strides = list(layer.window_size_nd), list(layer.stride_nd)
    rank = len(window)
    before, after, overhang = window_padding(layer, x, window)
    beyond = [end + extra for end, extra in zip(after, overhang, strict=True)]
    planes = as_batch(widen(x), rank)

    def maximum() -> Tensor:
        pooled: Tensor = getattr(F, f"max_pool{rank}d")(
            pad(planes, before, beyond, -math.inf), window, strides
        )
        return pooled

    def total(padded: Tensor) -> Tensor:
        pooled: Tensor = getattr(F, f"avg_pool{rank}d")(padded, window, strides, divisor_override=1)
        return pooled

    def mean() -> Tensor:
        ones = torch.ones(1, 1, *x.shape[-rank:], dtype=torch.float32)
        counted = pad(ones, before, after, 0.0 if layer.average_count_excludes_padding else 1.0)
        return total(pad(planes, before, beyond)) / total(pad(counted, [0] * rank, overhang))

    if kind == "MAX_AVERAGE_BLEND":
        result = torch.lerp(maximum(), mean(), layer.blend_factor)
    else:
        result = maximum() if kind == "MAX" else mean()
    return result.reshape(*x.shape[:-rank], *result.shape[-rank:])
