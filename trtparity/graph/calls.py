"""Finds the calls of some functions in a module and in the bodies of its branches and loops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule, Node


def graph_modules(gm: GraphModule) -> list[GraphModule]:
    """The module itself, and its bodies at any depth."""
    return [each for each in gm.modules() if isinstance(each, GraphModule)]


def calls_of(gm: GraphModule, *targets: Any) -> list[Node]:
    return [node for each in graph_modules(gm) for node in each.graph.nodes if node.target in targets]


def retarget(targets: Mapping[Node, Any]) -> None:
    """Makes each node call another function, with the same arguments. The node may be a method's call."""
    for node, target in targets.items():
        node.op, node.target = "call_function", target
    for module in filter(None, {node.graph.owning_module for node in targets}):
        module.recompile()
