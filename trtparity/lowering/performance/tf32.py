"""Whether a model's engines may round fp32 operands to TF32. The builder has one flag for all layers."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtparity.graph.calls import graph_modules
from trtparity.graph.layers import factors, is_layer_op, layer_kind
from trtparity.graph.marks import REPAIRS
from trtparity.graph.nodes import dtype_of, packet
from trtparity.quant import DEQUANTIZE

_FLOAT32 = (torch.float32, torch.float64)
"""An engine gets float64 only under `truncate_double`."""
_WITHOUT_MATMULS = ("aten", "prims", "higher_order", "trtparity")
"""The namespaces whose converters we know. The layers among their ops are told by name."""


def allows_tf32(gm: GraphModule) -> bool:
    """Only if eager on CUDA would use it in every layer that the flag changes."""
    nodes = [node for each in graph_modules(gm) for node in each.graph.nodes]
    if any(node.target is DEQUANTIZE for node in nodes):  # zero points cancel in fp32 layers of ours
        return False
    answers = [_eager_uses_tf32(node) for node in nodes if _multiplies_in_float32(node)]
    return bool(answers) and all(answers)


def _multiplies_in_float32(node: Node) -> bool:
    is_unknown = getattr(node.target, "namespace", "aten") not in _WITHOUT_MATMULS
    if layer_kind(node) or is_unknown or packet(node) is torch.ops.aten._cdist_forward:
        return any(dtype_of(each) in _FLOAT32 for each in factors(node) or node.all_input_nodes)
    return False


def _eager_uses_tf32(node: Node) -> bool:
    if REPAIRS in node.meta and not is_layer_op(node.meta[REPAIRS][0].packet):
        return False  # such as a scatter, which rounds nothing in eager
    cudnn: Any = torch.backends.cudnn
    if layer_kind(node) == "convolution":
        return cudnn.enabled and _is_on(getattr(cudnn, "conv", cudnn))
    return _is_on(torch.backends.cuda.matmul)


def _is_on(flags: Any) -> bool:
    """From PyTorch 2.9, `fp32_precision` follows the older switches too, and those raise once it is set."""
    if hasattr(torch.backends, "fp32_precision"):
        return bool(flags.fp32_precision == "tf32")
    return bool(flags.allow_tf32)
