"""TensorRT is reported to merge, silently, two cumulative layers on one tensor that differ only in axis."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.equal_nodes import first_equals
from trtparity.graph.marks import HAS_TWIN
from trtparity.graph.nodes import argument, packet, value_of
from trtparity.graph.views import VIEWS
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten


_NEUTRAL = {aten.add: 0, aten.sub: 0, aten.mul: 1, aten.div: 1}


def mark_twin_scans(graph: Lowering) -> None:
    scans = [node for node in graph.nodes(aten.cumsum.default) if value_of(node).dim() > 1]
    if len(scans) < 2:
        return
    equal = first_equals(graph.gm.graph.nodes, graph.constants)
    by_tensor: dict[Any, list[Node]] = {}
    for node in scans:
        by_tensor.setdefault((equal[_source(node.args[0])], str(value_of(node).shape)), []).append(node)
    for twins in by_tensor.values():
        if len({argument(node, "dim") % value_of(node).dim() for node in twins}) > 1:
            for node in twins:
                node.meta[HAS_TWIN] = True


def _source(node: Any) -> Node:
    """Skips the nodes that the builder might remove as no-ops."""
    while node.target in (*VIEWS, aten._to_copy.default, aten.flip.default) or (
        packet(node) in _NEUTRAL and node.args[1] == _NEUTRAL[packet(node)]
    ):
        node = node.args[0]
    return node
