"""Libraries dequantize a list of blocks and reshape it. TensorRT's kernels want the matrix dequantized."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.graph.views import RESHAPES, behind_views
from trtparity.lowering.quantization.canonical import Dequantize
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE
from trtparity.quant.blocks import varying_axes


def dequantize_whole_matrices(graph: Lowering) -> None:
    for node in graph.nodes(DEQUANTIZE):
        if not node.users:
            continue
        op, last = Dequantize.of(node.args), node
        while len(last.users) == 1 and (user := next(iter(last.users))).target in RESHAPES:
            last = user
        if last is node or not _is_weight(graph, op):
            continue
        shape, block = list(value_of(last).shape), _run_length(value_of(node), value_of(op.scale))
        odd_bytes = op.format.is_packed(value_of(op.codes).dtype) and shape[-1:] and shape[-1] % 2
        if not block or len(shape) < 2 or shape[-1] % block or odd_bytes:
            continue
        if shape[-1] > block or len(shape) == 2:
            graph.replace(last, _reshaped(graph, node, shape[:-1]))


def _is_weight(graph: Lowering, op: Dequantize) -> bool:
    """With a scale that is a constant, or one under a single outer scale."""
    if not graph.constants.is_foldable(op.codes) or not value_of(op.codes).numel():
        return False
    if op.zero_point is not None and not (
        graph.constants.is_foldable(op.zero_point)
        and (
            value_of(op.zero_point).numel() == 1 or value_of(op.zero_point).shape == value_of(op.scale).shape
        )
    ):
        return False
    inner, views = behind_views(op.scale)
    if inner.target is not DEQUANTIZE:
        return graph.constants.is_foldable(op.scale)
    only_reshaped = all(view.target in RESHAPES for view in views)
    return only_reshaped and _is_weight(graph, Dequantize.of(inner.args)) and _is_single(inner.args[1])


def _is_single(parameter: Any) -> bool:
    return value_of(parameter).numel() == 1


def _run_length(data: Tensor, scale: Tensor) -> int | None:
    """How many neighbouring elements each scale serves, if its elements are neighbours."""
    last = max(varying_axes(scale.shape), default=None)
    if last is None or scale.shape[:last] != data.shape[:last]:
        return None
    return math.prod(data.shape[last:]) // scale.shape[last]


def _reshaped(graph: Lowering, node: Node, leading: list[int]) -> Node:
    def laid_out(part: Any) -> Any:
        if part is None:
            return None
        if not graph.constants.is_foldable(part):
            return _reshaped(graph, behind_views(part)[0], leading)
        is_parameter = part is not node.args[0]
        shape = [1] * (len(leading) + 1) if is_parameter and _is_single(part) else [*leading, -1]
        return graph.emit(node, torch.reshape, part, shape)

    return graph.call(node, DEQUANTIZE, *map(laid_out, node.args[:3]), *node.args[3:])
