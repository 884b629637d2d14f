"""An integer matmul whose sums are cast to floats, which is how torchao writes its INT8 layers."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.frontends.narrow_matmuls import dequantized
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten


def join_int_mm_and_cast(graph: Lowering) -> None:
    """A cast of the sums is what TensorRT's INT8 kernel returns, so the two become one matmul."""
    for node in filter(graph.may_rewrite, graph.nodes(aten._int_mm.default)):
        a, result = _without_unsigned_detour(graph, node)
        for cast in list(result.users):
            if cast.target is aten._to_copy.default and value_of(cast).dtype == torch.float32:
                graph.replace(
                    cast, graph.emit(node, lambda a, b: dequantized(a) @ dequantized(b), a, node.args[1])
                )


def _without_unsigned_detour(graph: Lowering, node: Any) -> tuple[Node, Node]:
    """On CPUs with VNNI, torchao adds 128 to the codes and takes its product off the sums."""
    source = node.args[0]
    steps: list[Any] = []
    while len(steps) < 3 and source.target in (aten._to_copy.default, aten.add.Tensor):
        steps.append(source.args[1:] or value_of(source).dtype)
        source = source.args[0]
    if steps == [torch.uint8, (128,), torch.int32] and value_of(source).dtype == torch.int8:
        for user in node.users:
            operands = (node.args[1], *user.args[1:])
            if user.target is aten.sub.Tensor and all(map(graph.constants.is_foldable, operands)):
                weight, offset = map(graph.constants.value, operands)
                if (offset == 128 * weight.sum(0, dtype=torch.int32)).all() and not user.kwargs:
                    return source, user
    return node.args[0], node
