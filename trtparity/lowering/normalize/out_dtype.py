"""PyTorch's `out_dtype`, in which torchao wraps its INT8 matmul on every device but the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops.out_dtype import out_dtype, out_dtype_fallback

from trtparity.graph.nodes import dtype_of, is_integral
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten

OUT_DTYPE = out_dtype


def unwrap_out_dtype(graph: Lowering) -> None:
    """Gives the nodes that the same model has on the CPU."""
    for node in filter(graph.may_rewrite, graph.nodes(OUT_DTYPE)):
        args: Any = node.args
        op, dtype, *operands = args
        if (op, dtype, *map(dtype_of, operands)) != (aten.mm.default, torch.int32, torch.int8, torch.int8):
            graph.replace(node, graph.emit(node, out_dtype_fallback, *args))
            continue
        sums = graph.call(node, aten._int_mm.default, *operands)
        graph.replace(node, sums)
        # The cast that a scale's product implies is what lets the matmul reach TensorRT's INT8 kernel.
        for user in list(sums.users):
            if user.target is aten.mul.Tensor and not is_integral(dtype_of(user)):
                user.replace_input_with(
                    sums, graph.call(user, aten._to_copy.default, sums, dtype=dtype_of(user))
                )
