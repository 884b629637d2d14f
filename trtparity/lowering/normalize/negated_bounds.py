"""Keeps `x[-n:]` out of Torch-TensorRT's `normalize_negative_slice_stop`, unless `n` is within the axis.

That pass makes `size - n` of such a bound. If `n` is larger than the axis, the new bound is negative too, and
counts from the end a second time.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import argument, is_number, value_of
from trtparity.graph.sizes import is_at_most
from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Stage, rule

aten = torch.ops.aten


def _may_be_misread(node: Node, bound: Any) -> bool:
    if not isinstance(bound, Node) or bound.target is not operator.neg or not is_number(bound):
        return False
    size, count = value_of(node.args[0]).shape[argument(node, "dim")], -bound.meta["val"]
    return not (is_at_most(1, count) and is_at_most(count, size))


def _has_such_a_bound(node: Node) -> bool:
    return any(_may_be_misread(node, each) for each in node.args[2:4])


@rule(aten.slice.Tensor, stage=Stage.NORMALIZATION, when=_has_such_a_bound)
def multiply_in_place_of_negating(graph: Lowering, node: Node) -> Node:
    """The repairs then read the bound as PyTorch does."""

    def respelt(given: Any) -> Any:
        return graph.call(node, operator.mul, given.args[0], -1) if _may_be_misread(node, given) else given

    return graph.call(node, node.target, *map(respelt, node.args), **node.kwargs)
