"""Runs the frontends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trtparity import registry
from trtparity._host.builder.blaming import raised
from trtparity.graph.marks import CONVERSION, ORIGIN, WIDE_CONSTANTS, Conversion
from trtparity.graph.nodes import value_of
from trtparity.graph.sizes import example_of
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, format_named

_name_of = functools.cache(str)
_conversions: dict[Any, Conversion] = {}


class FrontendError(RuntimeError):
    """The code that was to replace a node raised, or returned something that the op does not."""

    def __init__(self, node: Node, problem: str, culprit: str = "the frontend") -> None:
        super().__init__(f"{culprit} for {node.target} (node {node.name!r}) {problem}")
        self.node = node


def has_frontend(node: Node) -> bool:
    return node.op == "call_function" and _name_of(node.target) in registry.frontends


def is_ours(node: Node) -> bool:
    return node.target in registry.converters or has_frontend(node)


def apply_frontends(graph: Lowering) -> None:
    for node in list(filter(has_frontend, graph.gm.graph.nodes)):
        if graph.may_rewrite(node):
            _lower(graph, node)


def _lower(graph: Lowering, node: Node) -> None:
    reasons = []
    for registration in registry.frontends[_name_of(node.target)]:
        try:
            with graph.collecting(node) as added:
                result = graph.emit(node, registration.function, *node.args, **node.kwargs)
        except registry.Refusal as refusal:
            reasons.append(str(refusal))
            continue
        except Exception as error:
            raise FrontendError(node, raised(error)) from error
        if problem := misfit(result, node.meta["val"]):
            raise FrontendError(node, problem)
        _mark_for_the_report(graph, registration.function, added)
        graph.replace(node, result)
        return
    node.meta[CONVERSION] = Conversion("refused", reasons[0])


def emulates(reason: str) -> Callable[[registry.Function], registry.Function]:
    """Makes the report list a frontend's nodes as emulated."""

    def note(frontend: registry.Function) -> registry.Function:
        _conversions[frontend] = Conversion("emulated", reason)
        return frontend

    return note


def _mark_for_the_report(graph: Lowering, frontend: Any, added: list[Node]) -> None:
    conversion = next((each for function, each in _conversions.items() if function is frontend), None)
    for node in added:
        if conversion:
            node.meta[CONVERSION] = conversion
        is_wide = node.target is DEQUANTIZE and format_named(str(node.args[3])).bits > 8
        if is_wide and ORIGIN in node.meta and graph.constants.is_known(node):
            graph.gm.graph.output_node().meta.setdefault(WIDE_CONSTANTS, []).append(node.meta[ORIGIN])


def misfit(result: Any, wanted: Any) -> str | None:
    """Why the nodes in `result` cannot stand for an op's value. Of several, only their count is checked."""
    if isinstance(wanted, tuple | list):
        fits = isinstance(result, tuple | list) and len(result) == len(wanted)
        return None if fits else f"must return {len(wanted)} tensors, as the op does"
    got = value_of(result) if isinstance(result, Node) else result
    # Two ways to compute one dynamic size need not give the same formula.
    if isinstance(wanted, torch.Tensor) and _described(got, example_of) != _described(wanted, example_of):
        return f"returned {_described(got)} where the op returns {_described(wanted)}"
    return None


def _described(value: Any, show: Callable[[Any], Any] = lambda size: size) -> str:
    return (
        f"{value.dtype} {tuple(map(show, value.shape))}" if isinstance(value, torch.Tensor) else repr(value)
    )
