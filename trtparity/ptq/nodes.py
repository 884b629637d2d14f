"""Questions about single FX nodes."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph import nodes

# These rearrange values without changing them, so TensorRT moves a Q or a DQ across them.
_REARRANGING = {
    *("view", "_unsafe_view", "view_copy", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "numpy_T", "mT", "expand", "clone", "contiguous", "alias", "detach"),
}
_READING_METADATA = {"sym_size", "sym_numel", "sym_stride", "sym_storage_offset", "_assert_tensor_metadata"}


def schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def op_name(node: Node) -> str:
    """`namespace::name` without the overload, or "" for what is no operator."""
    return str(schema(node).name) if schema(node) else ""


def aten_name(node: Node) -> str:
    namespace, _, name = op_name(node).partition("::")
    return name if namespace == "aten" else ""


def argument(node: Node, name: str) -> Any:
    """None if the op has no such argument: before decomposition, ops of one kind differ in theirs."""
    try:
        return nodes.argument(node, name)
    except LookupError:
        return None


def set_argument(node: Node, name: str, value: Node) -> None:
    index = [declared.name for declared in schema(node).arguments].index(name)
    if name in node.kwargs or index > len(node.args):
        node.update_kwarg(name, value)
    else:
        node.args = (*node.args[:index], value, *node.args[index + 1 :])


def traced(node: Node) -> Any:
    """The fake tensor, or tuple of them, that tracing recorded for `node`."""
    return node.meta.get("val")


def is_float(node: object) -> bool:
    value = traced(node) if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype.itemsize > 1


def readers(node: Node) -> list[Node]:
    """The users that read values, not just a size or a dtype."""
    return [user for user in node.users if aten_name(user) not in _READING_METADATA]


def only_rearranges(node: Node) -> bool:
    if aten_name(node) == "dropout":
        return not argument(node, "train")
    return aten_name(node) in _REARRANGING and traced(node).dtype == traced(node.all_input_nodes[0]).dtype


def before_rearranging(node: Node) -> Node:
    while only_rearranges(node):
        node = node.all_input_nodes[0]
    return node


def module_paths(node: Node) -> list[str]:
    """The names of the modules whose `forward` was running, outermost first."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
