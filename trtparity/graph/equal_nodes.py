"""Which nodes compute the same value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node, map_arg

from trtparity.graph.constants import Constants, is_pure

_SMALL = 2**14
"""Constants up to this size are compared by value."""


def first_equals(nodes: Iterable[Node], constants: Constants) -> dict[Node, Node]:
    """For each node, the first that calls the same op on equal arguments; often the node itself."""
    first: dict[Node, Node] = {}
    by_call: dict[Any, Node] = {}
    for node in nodes:
        call: Any = node
        if node.op == "call_function" and is_pure(node):
            call = node.target, repr(map_arg((node.args, node.kwargs), first.__getitem__))
        elif node.op == "get_attr" and constants.is_known(node):
            value = constants.value(node)
            if type(value) is torch.Tensor and 0 < value.numel() <= _SMALL and value.itemsize > 1:
                call = value.dtype, value.shape, value.device, tuple(value.flatten().tolist())
        first[node] = by_call.setdefault(call, node)
    return first
