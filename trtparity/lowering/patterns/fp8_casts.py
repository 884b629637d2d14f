"""Activations that are divided, clamped and cast to FP8, which is how torchao writes that quantize."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import argument, value_of
from trtparity.graph.views import users_behind_views
from trtparity.lowering.frontends.parameters import broadcast, per_tensor
from trtparity.lowering.rewriting import Rewriter
from trtparity.quant import dequantize, format_stored_as, quantize

aten = torch.ops.aten


def is_cast_to_fp8(node: Node) -> bool:
    return node.target is aten._to_copy.default and node.kwargs.get("dtype") in (
        torch.float8_e4m3fn,
        torch.float8_e5m2,
    )


def recognise_fp8_casts(graph: Rewriter) -> None:
    for cast in list(filter(is_cast_to_fp8, graph.gm.graph.nodes)):
        clamp: Any = cast.args[0]
        if clamp.target is aten.clamp.default and not graph.constants.is_known(cast):
            _rewrite_cast(graph, cast, clamp)


def _rewrite_cast(graph: Rewriter, cast: Node, clamp: Any) -> None:
    format = format_stored_as(value_of(cast).dtype)
    qmin, qmax = argument(clamp, "min"), argument(clamp, "max")
    if (qmin, qmax) != (format.lowest, format.highest):
        return  # a cast that may overflow does not saturate, as TensorRT's layer does
    x, scale = clamp.args[0], 1.0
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
