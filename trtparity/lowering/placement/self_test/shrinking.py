"""A node too large to compute is tried with its long static axes made short."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.node_shapes import mismatch_at, operand_values
from trtparity.graph.sizes import Point, formula

Resizing = Mapping[int, int]
"""The size that stands for a static one, in the node's shapes and in its arguments."""

_LONGEST_KEPT = 16
_SHORT = (5, 7, 9, 11, 13)
"""Distinct, so that two axes which a converter confuses still differ."""


def _values(node: Node) -> list[Any]:
    return pytree.tree_leaves((operand_values(node), node.meta["val"]))


def _long_sizes(node: Node) -> list[int]:
    sizes = (size for each in _values(node) if torch.is_tensor(each) for size in each.shape)
    return list(dict.fromkeys(size for size in sizes if isinstance(size, int) and size > _LONGEST_KEPT))


def shrinking(node: Node, example: Point) -> Resizing:
    """Only sizes that the op hands on to its result, and so not an axis that it cuts, joins or splits."""
    every = dict(zip(_long_sizes(node), _SHORT, strict=False))
    if not mismatch_at(node, example, every):
        return every
    shrunk: dict[int, int] = {}
    for size, short in every.items():
        if not mismatch_at(node, example, shrunk | {size: short}):
            shrunk[size] = short
    return shrunk


def without_long_sizes(node: Node) -> Resizing:
    """Equates the nodes that repeat at each width of a model."""
    numbers = (each for each in _values(node) if type(each) is int and each > _LONGEST_KEPT)
    return dict.fromkeys([*_long_sizes(node), *numbers], _LONGEST_KEPT + 1)


def resized_form(node: Node, resizing: Resizing) -> Any:
    """Equal for nodes that are the same once each is resized."""

    def form(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.dtype, *map(form, value.shape)
        return type(value), resizing.get(value, value) if type(value) is int else formula(value)

    is_constant = (each.op == "get_attr" for each in node.all_input_nodes)
    return node.target, *node.kwargs, *is_constant, *map(form, _values(node))
