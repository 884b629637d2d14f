"""Recodes MX weights with one scale per channel, where that changes no value and reaches a kernel.

Their scales are powers of two, so a block's exponent can move into 8-bit codes. That takes twice the space
of FP4, but half that of the floats which the engine would store otherwise.
The new codes are compared with the weight, element by element, so no value changes.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.layers import layer_kind
from trtparity.graph.nodes import dtype_of, value_of
from trtparity.graph.views import users_behind_views
from trtparity.lowering.quantization.canonical import Dequantize, is_sound
from trtparity.lowering.quantization.weights.expansion import may_grow_by
from trtparity.lowering.quantization.weights.weight_kernels import has_weight_kernel
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, FORMATS, Format, dequantize


def recode_mx_per_channel(graph: Lowering) -> None:
    weights = [node for node in graph.nodes(DEQUANTIZE) if _is_mx_without_a_kernel(graph, node)]
    growth = sum(value_of(x).numel() * (8 - Dequantize.of(x.args).format.bits) // 8 for x in weights)
    if not may_grow_by(graph, growth):
        return
    for node in weights:
        op, shape = Dequantize.of(node.args), value_of(node).shape
        values = graph.constants.value(node).float()
        axis = int(value_of(op.scale).shape[0] == shape[0])  # that of the blocks
        for format in filter(has_weight_kernel, (FORMATS["int8"], FORMATS["fp8"])):
            if (found := _exactly_in(format, values, axis)) is not None:
                graph.replace(node, graph.emit(node, dequantize, *found, dtype=op.dtype))
                break


def _is_mx_without_a_kernel(graph: Lowering, node: Node) -> bool:
    op, shape = Dequantize.of(node.args), value_of(node).shape
    is_mx = dtype_of(op.scale) == torch.float8_e8m0fnu and graph.constants.is_known(node)
    if not is_mx or len(shape) != 2 or not shape.numel() or op.format.name not in ("fp4", "fp8"):
        return False
    is_multiplied = all(layer_kind(user) == "matmul" for user in users_behind_views(node))
    return is_multiplied and not capabilities.has(f"mx{op.format.name}_kernel")


def _exactly_in(format: Format, values: Tensor, axis: int) -> tuple[Tensor, Tensor] | None:
    largest = values.abs().amax(axis, keepdim=True)
    scale = (largest.masked_fill(largest == 0, 1) / format.highest).log2().ceil().exp2()
    codes = (values / scale).to(format.storage)
    return (codes, scale) if is_sound(scale) and torch.equal(codes.float() * scale, values) else None
