"""Finds the calls of some functions in a module and in the bodies of its branches and loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule, Node


def calls_of(gm: GraphModule, *targets: Any) -> list[Node]:
    graphs = (each.graph for each in gm.modules() if isinstance(each, GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.target in targets]


def retarget(targets: Mapping[Node, Any]) -> None:
    """Makes each node call another function, with the same arguments."""
    for node, target in targets.items():
        node.target = target
    for module in filter(None, {node.graph.owning_module for node in targets}):
        module.recompile()
