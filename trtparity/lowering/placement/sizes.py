"""Computes in PyTorch the sizes that PyTorch needs. An engine would return each as an int64 vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from trtparity.graph.marks import hold_back
from trtparity.graph.nodes import is_number
from trtparity.lowering.rewriter.context import Lowering


def _is_a_number(node: Node) -> bool:
    return node.op == "call_function" and is_number(node)


def takes_a_computed_number(node: Node) -> bool:
    return node.op == "call_function" and any(map(_is_a_number, node.all_input_nodes))


def hold_back_readers_of_size_comparisons(graph: Lowering) -> None:
    for node in graph.gm.graph.nodes:
        if isinstance(node.meta.get("val"), torch.SymBool) and not graph.converts(node):
            for user in (each for each in node.users if each.op == "call_function"):
                hold_back(user, "an engine cannot take a comparison of sizes as input; compare tensors")


def compute_sizes_beside_their_users(graph: Lowering) -> None:
    copy_sizes_into_pytorch(graph.gm.graph, lambda node: not graph.converts(node))


def copy_sizes_into_pytorch(graph: Graph, is_in_pytorch: Callable[[Node], bool]) -> None:
    """Gives the nodes that stay in PyTorch their own copy of the nodes that compute their sizes."""
    copies: dict[Node, Node] = {}

    def in_pytorch(node: Node) -> Any:
        if not _is_a_number(node) or is_in_pytorch(node):
            return node
        if node not in copies:
            with graph.inserting_before(node):
                copies[node] = graph.node_copy(node, in_pytorch)
            hold_back(copies[node], "a node that stays in PyTorch takes this size")
        return copies[node]

    for node in list(filter(takes_a_computed_number, graph.nodes)):
        if is_in_pytorch(node):
            for number in node.all_input_nodes:
                node.replace_input_with(number, in_pytorch(number))
