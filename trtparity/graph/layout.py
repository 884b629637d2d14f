"""How the tensors of a graph from `torch.export` or from Dynamo lie in memory."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from trtparity.graph.nodes import maker_of, schema
from trtparity.graph.sizes import example_of


def traced_value(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def sharing_memory(node: Any) -> list[Any]:
    """The node, and those that it may be a view of, back to the one that owns the memory."""
    chain = [node]
    while _may_be_a_view(chain[-1]):
        chain.append(chain[-1].args[0])
    return chain


def _may_be_a_view(node: Any) -> bool:
    pair = (node, *node.args[:1]) if isinstance(node, Node) else ()
    tensors: list[Any] = [next(iter(pytree.tree_leaves(traced_value(each))), None) for each in pair]
    if len(pair) < 2 or not all(map(torch.is_tensor, tensors)):
        return False
    if "example_value" in node.meta:
        return len({StorageWeakRef(each.untyped_storage()) for each in tensors}) == 1
    # The values of a program that was loaded share no storage.
    declared = schema(maker_of(node))
    is_an_alias = declared is not None and any(each.alias_info for each in declared.returns)
    return is_an_alias and tensors[0].dtype == tensors[1].dtype


def example_order(x: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost. None if a stride depends on data."""
    strides = list(map(example_of, x.stride()))
    return None if None in strides else sorted(range(x.dim()), key=lambda axis: -strides[axis])


def dense_order(sizes: Any, strides: Any) -> list[int] | None:
    """The same order, if at every size the axes leave no gap and do not overlap."""
    order = [axis for axis, size in enumerate(sizes) if statically_known_true(size == 1)]
    step = 1
    while rest := [axis for axis in range(len(sizes)) if axis not in order]:
        inner = next((axis for axis in rest if statically_known_true(strides[axis] == step)), None)
        if inner is None:
            return None
        order, step = [inner, *order], step * sizes[inner]
    return order


def with_axes_restored(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The reverse of `permute(order)`."""
    return x.permute([order.index(axis) for axis in range(x.dim())])
