"""Activations that are cast to FP8. torchao's quantize divides and clamps them first."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.marks import HELD_BACK
from trtparity.graph.nodes import argument, value_of
from trtparity.graph.views import behind_views, users_behind_views
from trtparity.lowering.quantization.frontends.parameters import broadcast, per_tensor
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import HALVES, dequantize, format_stored_as, quantize

aten = torch.ops.aten


def is_cast_to_fp8(node: Node) -> bool:
    return node.target is aten._to_copy.default and node.kwargs.get("dtype") in (
        torch.float8_e4m3fn,
        torch.float8_e5m2,
    )


def recognise_fp8_casts(graph: Lowering) -> None:
    for cast in list(filter(is_cast_to_fp8, graph.gm.graph.nodes)):
        if graph.constants.is_known(cast):
            continue
        source: Any = cast.args[0]
        format = format_stored_as(value_of(cast).dtype)
        is_clamp = source.target is aten.clamp.default
        if is_clamp and (argument(source, "min"), argument(source, "max")) == (format.lowest, format.highest):
            _rewrite_cast(graph, cast, source.args[0])
        elif value_of(source).dtype in (torch.float32, *HALVES) and HELD_BACK not in cast.meta:
            _rewrite_plain_cast(graph, cast, source)


def _rewrite_plain_cast(graph: Lowering, cast: Node, x: Node) -> None:
    """TensorRT's layer saturates. Whether eager does depends on the type and on PyTorch's release."""
    dtype = value_of(cast).dtype
    overflow = torch.tensor(math.inf).to(dtype).float().item()
    if math.isfinite(overflow):
        return _rewrite_cast(graph, cast, x)
    readers = users_behind_views(cast)
    if not all(
        each.target is aten._to_copy.default and value_of(each).is_floating_point() for each in readers
    ):
        return None
    below, highest = format_stored_as(dtype).magnitudes()[-2:].tolist()
    tie = highest + (highest - below) / 2
    ties_overflow = not torch.tensor(tie).to(dtype).float().isfinite()

    def rounded(x: Tensor) -> Tensor:
        one, x = per_tensor(1.0, x, torch.float32), x.float()
        within = dequantize(quantize(x, one, format=format_stored_as(dtype).name), one)
        return torch.where(x.abs() >= tie if ties_overflow else x.abs() > tie, x * overflow, within)

    values = graph.emit(cast, rounded, x)
    for reader in readers:
        viewed = graph.replay(reader, values, behind_views(reader.args[0])[1])
        graph.replace(reader, graph.call(reader, reader.target, viewed, **reader.kwargs))
    return None


def _rewrite_cast(graph: Lowering, cast: Node, x: Any) -> None:
    format, scale = format_stored_as(value_of(cast).dtype), 1.0
    if x.target is aten.div.Tensor and all(_is_fp32(each) for each in x.args):
        x, scale = x.args if value_of(x.args[0]).shape == value_of(x).shape else (x, scale)

    def quantized(x: Tensor, scale: Any) -> Tensor:
        scale = broadcast(scale, x) if isinstance(scale, Tensor) else per_tensor(scale, x, torch.float32)
        return quantize(x, scale, format=format.name)

    def widened(codes: Tensor, dtype: torch.dtype) -> Tensor:
        return dequantize(codes, per_tensor(1.0, codes, torch.float32), dtype=dtype)

    for reader in users_behind_views(cast):
        if reader.target is aten._to_copy.default and value_of(reader).is_floating_point():
            graph.replace(reader, graph.emit(reader, widened, reader.args[0], value_of(reader).dtype))
    graph.replace(cast, graph.emit(cast, quantized, x, scale))


def _is_fp32(operand: Any) -> bool:
    return isinstance(operand, Node) and value_of(operand).dtype == torch.float32
