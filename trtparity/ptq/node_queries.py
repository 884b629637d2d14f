"""What calibration asks about a node, beyond `graph.nodes`."""

from __future__ import annotations

import torch
from torch.fx import Node

from trtparity.graph.nodes import argument, dtype_of, packet, schema
from trtparity.graph.views import REARRANGEMENTS

aten = torch.ops.aten

_READING_METADATA = {
    aten.sym_size,
    aten.sym_numel,
    aten.sym_stride,
    aten.sym_storage_offset,
    aten._assert_tensor_metadata,
}
_QUANTIZATION_NAMESPACES = {
    *("fbgemm", "pt2e_quant", "quant", "quantized", "quantized_decomposed"),
    *("tensorrt", "torchao", "trtparity"),
}
_ATEN_QUANTIZATION_OPS = {
    aten.dequantize,
    aten.fake_quantize_per_channel_affine,
    aten.fake_quantize_per_channel_affine_cachemask,
    aten.fake_quantize_per_tensor_affine,
    aten.fake_quantize_per_tensor_affine_cachemask,
    aten._fake_quantize_learnable_per_channel_affine,
    aten._fake_quantize_learnable_per_tensor_affine,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams,
}


def op_name(node: Node) -> str:
    """`namespace::name`, to look up ops whose library may not be imported; "" for what is no operator."""
    return str(schema(node).name) if schema(node) else ""


def is_float(node: Node) -> bool:
    """8-bit floats are codes, and do not count."""
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_floating_point and dtype.itemsize > 1


def is_quantized(node: Node) -> bool:
    """Whether the node holds 8-bit codes, or is an op of a quantization library."""
    dtype = dtype_of(node)
    return (
        (dtype is not None and dtype.itemsize == 1 and dtype != torch.bool)
        or getattr(node.target, "namespace", None) in _QUANTIZATION_NAMESPACES
        or packet(node) in _ATEN_QUANTIZATION_OPS
    )


def value_users(node: Node) -> list[Node]:
    """The users that read values, not just a size or a dtype."""
    return [user for user in node.users if packet(user) not in _READING_METADATA]


def sole_user(node: Node) -> Node | None:
    """The one user of the node's values, if there is just one. Quick however many layers share the node."""
    users = (user for user in node.users if packet(user) not in _READING_METADATA)
    first, second = next(users, None), next(users, None)
    return None if second else first


def only_rearranges(node: Node) -> bool:
    """TensorRT moves a Q or a DQ across such a node."""
    if node.target is aten.dropout.default:
        return not argument(node, "train")
    return node.target in REARRANGEMENTS


def before_rearranging(node: Node) -> Node:
    while only_rearranges(node):
        node = node.all_input_nodes[0]
    return node


def module_paths(node: Node) -> list[str]:
    """The names of the modules whose `forward` was running, outermost first."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
