"""Runs the frontends."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node

from trtparity import registry
from trtparity.graph.marks import VERDICT, Verdict
from trtparity.graph.nodes import value_of
from trtparity.graph.rewriting import Rewriter
from trtparity.lowering.context import Lowering

_name_of = functools.cache(str)


class FrontendError(RuntimeError):
    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"the frontend for {node.target} (node {node.name!r}) {problem}")
        self.node = node


def has_frontend(node: Node) -> bool:
    return node.op == "call_function" and _name_of(node.target) in registry.frontends


def is_ours(node: Node) -> bool:
    return node.target in registry.converters or has_frontend(node)


def apply_frontends(graph: Lowering) -> None:
    for node in list(filter(has_frontend, graph.gm.graph.nodes)):
        if graph.may_rewrite(node):
            _lower(graph, node)


def _lower(graph: Rewriter, node: Node) -> None:
    reasons = []
    for registration in registry.frontends[_name_of(node.target)]:
        try:
            result = graph.emit(node, registration.function, *node.args, **node.kwargs)
        except registry.Refusal as refusal:
            reasons.append(str(refusal))
            continue
        except Exception as error:
            raise FrontendError(node, f"raised {type(error).__name__}: {error}") from error
        _check_result(node, result)
        graph.replace(node, result)
        return
    node.meta[VERDICT] = Verdict("refused", reasons[0])


def _check_result(node: Node, result: Any) -> None:
    def describe(each: Any) -> str:
        if not isinstance(each, Node):
            return repr(each)
        return f"{value_of(each).dtype} {tuple(value_of(each).shape)}"

    wanted = node.meta["val"]
    if isinstance(wanted, torch.Tensor):
        if not isinstance(result, Node) or describe(result) != describe(node):
            raise FrontendError(node, f"returned {describe(result)} where the op returns {describe(node)}")
    elif not isinstance(result, tuple | list) or len(result) != len(wanted):
        raise FrontendError(node, f"must return {len(wanted)} tensors, as the op does")
