"""The layers that TensorRT-RTX builds for Turing, and then has no kernel to run."""

from __future__ import annotations

import torch
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.layers import factors, is_convolution, is_sum_of_products, is_transposed_convolution
from trtparity.graph.marks import hold_back
from trtparity.graph.nodes import dtype_of, value_of
from trtparity.lowering.rewriter.context import Lowering

_NO_FP32 = (
    "TensorRT-RTX runs no fp32 matmul on compute capability 7.5; "
    "use fp16, as in model.half(), and no FP8 activations or zero points"
)
_NO_3D = "TensorRT-RTX runs no such 3-D convolution on compute capability 7.5; build for a newer GPU"


def multiplies(node: Node) -> bool:
    return bool(factors(node)) and not is_sum_of_products(node)


def hold_back_what_turing_cannot_run(graph: Lowering) -> None:
    if capabilities.has("fp32_matmul"):
        return
    for node in filter(multiplies, graph.gm.graph.nodes):
        is_fp32 = dtype_of(node.all_input_nodes[0]) == torch.float32
        if not is_convolution(node):
            if is_fp32:
                hold_back(node, _NO_FP32)
        elif value_of(node).dim() == 5 and (is_fp32 or not is_transposed_convolution(node)):
            hold_back(node, _NO_3D)
