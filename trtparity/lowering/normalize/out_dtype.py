"""PyTorch's `out_dtype`, in which torchao wraps its INT8 matmul on every device but the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops.out_dtype import out_dtype, out_dtype_fallback

from trtparity.graph.nodes import dtype_of, is_integral
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Stage, rule

aten = torch.ops.aten


@rule(out_dtype, stage=Stage.NORMALIZATION)
def unwrap_out_dtype(graph: Lowering, node: Any) -> Any:
    """Gives the nodes that the same model has on the CPU, which the patterns and frontends know."""
    op, dtype, *operands = node.args
    if (op, dtype, *map(dtype_of, operands)) != (aten.mm.default, torch.int32, torch.int8, torch.int8):
        return graph.emit(node, out_dtype_fallback, *node.args)
    sums = graph.call(node, aten._int_mm.default, *operands)
    # The cast that a scale's product implies is what lets the matmul reach TensorRT's INT8 kernel.
    for user in list(node.users):
        if user.target is aten.mul.Tensor and not is_integral(dtype_of(user)):
            user.replace_input_with(node, graph.call(user, aten._to_copy.default, sums, dtype=dtype_of(user)))
    return sums
